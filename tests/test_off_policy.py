import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.tabular import Table
from sb3_neural_td import DDPG, DQN, SAC, TD3, collect
from tests.envs import one_step
from tests.toys import UNIT, guess, same, steady

TWO, THREE = spaces.Discrete(2), spaces.Discrete(3)


def small():
    return {"buffer_size": 10_000, "seed": 0, "policy_kwargs": {"net_arch": [32]}}


def test_dqn_learns_cartpole():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10_000, seed=0).learn(4000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-10:]) > 120


@pytest.mark.parametrize("temperature", [None, 0.05])
def test_dqn_finds_the_values_of_value_iteration(temperature):
    table = Table("FrozenLake-v1", gamma=0.9, is_slippery=False)
    kwargs = {"exploration_final_eps": 1.0, "policy_kwargs": {"temperature": temperature}, "gamma": 0.9, "seed": 0}
    model = DQN("MlpPolicy", make_vec_env(lambda: gym.make(table.env.spec), 8), buffer_size=10_000, **kwargs).learn(6000)
    states = [0, 1, 2, 4, 6, 8, 9, 10]
    exact = table.optimal_q(temperature or 0.0)[states]
    assert model.critic.action_values(states) == pytest.approx(exact, abs=0.04)
    assert model.q_net(th.tensor(states)).numpy() == pytest.approx(exact, abs=0.04)


def test_dqn_scores_each_critics_choice_with_the_other():
    model, obs = DQN("MlpPolicy", guess(action_space=THREE), seed=0), np.float32([[100], [110]] * 3)
    for critic, values in zip(model.policy.critics, ([9, 1, 0], [2, 7, 0]), strict=True):
        critic.fit(one_step(obs, np.repeat(values, 2), np.repeat([0, 1, 2], 2)))
    scores, backup = model._task().score(obs)
    assert backup(scores) == pytest.approx((1 + 2) / 2, abs=0.05)


def test_soft_dqn_draws_from_the_boltzmann_distribution():
    model = DQN("MlpPolicy", guess(action_space=THREE), policy_kwargs={"temperature": 0.5}, seed=0).learn(400)
    obs = np.full((5000, 1), 106, np.float32)
    weights = np.exp(model.critic.action_values(obs[0])[0] / 0.5)
    assert np.bincount(model.policy.predict(obs)[0]) / 5000 == pytest.approx(weights / weights.sum(), abs=0.03)
    assert model.predict(obs[0], deterministic=True)[0] == 1


@pytest.mark.parametrize("algorithm", [SAC, TD3, DDPG])
def test_the_actor_climbs_the_critic_in_the_envs_units(algorithm):
    env = VecNormalize(guess(action_space=spaces.Box(-2, 3, (1,)), scale=100), clip_reward=1e6)
    extra = (
        {"ent_coef": "auto_0.01"} if algorithm is SAC else {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.3))}
    )
    model = algorithm("MlpPolicy", env, learning_rate=1e-2, batch_size=64, **small(), **extra).learn(1000)
    raw = np.float32([[90], [110]])
    assert model.predict(env.normalize_obs(raw), deterministic=True)[0][:, 0] == pytest.approx([-0.5, 0.5], abs=0.2)
    assert model.critic.predict(raw, [[0.0], [1.5]]) == pytest.approx([-75, -50], abs=15)
    assert len(model.policy.critics) == (1 if algorithm is DDPG else 2)


@pytest.mark.parametrize(
    ("algorithm", "env_kwargs", "kwargs"),
    [
        (DQN, {"action_space": TWO}, {}),
        (DQN, {"action_space": TWO}, {"n_steps": 3, "train_freq": 32, "gradient_steps": -1}),
        (DQN, {"action_space": TWO, "observation_space": spaces.Dict({"a": UNIT, "b": THREE})}, {}),
        (TD3, {"observation_space": spaces.Dict({"a": UNIT, "b": THREE})}, {}),
        (DDPG, {}, {"n_steps": 3}),
        (SAC, {}, {"ent_coef": 0.0, "use_sde": True}),
    ],
)
def test_time_limits_and_n_step_discounts(algorithm, env_kwargs, kwargs):
    env = steady(n_envs=8, **env_kwargs)
    policy = "MultiInputPolicy" if "observation_space" in env_kwargs else "MlpPolicy"
    model = algorithm(policy, env, gamma=0.5, batch_size=16, **small(), **kwargs).learn(1000)
    obs = env.reset()
    assert model.critic.predict(obs, model.predict(obs)[0]) == pytest.approx(2, rel=0.02)


def test_sac_backs_up_the_entropy():
    model = SAC("MlpPolicy", steady(n_envs=8, reward=0.0), gamma=0.5, ent_coef=1.0, learning_rate=0.0, **small()).learn(1000)
    entropy = -model.actor.action_log_prob(th.rand(5000, 1) * 2 - 1)[1].mean().item()
    assert model.critic.predict([0.0], [0.0]) == pytest.approx(entropy, rel=0.1)  # γ / (1 - γ) = 1


def test_her_solves_bit_flipping():
    env = BitFlippingEnv(4, max_steps=4)
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, exploration_fraction=0.7, gamma=0.9, **small())
    assert evaluate_policy(model.learn(1500), model.get_env(), 30)[0] > -1.8  # random play scores about -3.2


def test_a_hundred_times_the_step_size_stays_in_the_ball():
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"critic_kwargs": {"step_size": 100.0}}, seed=0).learn(1500)
    scores, learner = model.critic.action_values(model.replay_buffer.observations[:1000, 0]), model.critic.learner
    assert model.logger.name_to_value["critic/bound_fraction"] > 0.1
    assert np.abs(scores - learner.units.shift).max() <= learner.units.scale * model.critic.options.radius
    assert (
        max(abs(learner.units.shift), learner.units.scale) <= 101
    )  # so the bound cannot drift: no CartPole value exceeds 100


def test_training_on_a_loaded_replay_buffer(tmp_path):
    sb3.DQN("MlpPolicy", steady(action_space=TWO), **small()).learn(200).save_replay_buffer(tmp_path / "buffer")
    model = DQN("MlpPolicy", steady(action_space=TWO), gamma=0.5, **small()).learn(0)
    model.load_replay_buffer(tmp_path / "buffer")
    model.train(gradient_steps=1000)
    assert model.critic.action_values([0.0]) == pytest.approx(2, rel=0.02)


def test_a_custom_q_network_is_not_silently_dropped():
    class Dueling(sb3.dqn.MlpPolicy):
        def make_q_net(self):
            raise NotImplementedError

    with pytest.raises(ValueError, match="make_q_net"):
        DQN(Dueling, "CartPole-v1")


def test_stock_checkpoints(tmp_path):
    stock = sb3.SAC("MlpPolicy", guess(), **small()).learn(120)
    stock.save(tmp_path / "sac")
    model = SAC.load(tmp_path / "sac", guess())
    model.save(tmp_path / "ours")
    with pytest.raises(AttributeError, match="from sb3_neural_td"):
        sb3.SAC.load(tmp_path / "ours")
    assert same(model.actor.state_dict(), stock.actor.state_dict())
    assert model.learn(120).critic.predict([110], [0.0]) != 0
    sb3.DQN("MlpPolicy", "CartPole-v1").save(tmp_path / "dqn")
    with pytest.raises(ValueError, match="no actor"):
        DQN.load(tmp_path / "dqn")


def test_values_fitted_on_logs_outlast_a_start_without_rewards(tmp_path):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    model, data = (
        DQN("MlpPolicy", env, gamma=0.9, buffer_size=1000, seed=0),
        collect(lambda _: env.action_space.sample(), env, 5000, seed=0),
    )
    for critic in model.policy.critics:
        critic.fit(data, backup="greedy")
    model.save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", env, exploration_initial_eps=1.0, exploration_final_eps=1.0).learn(120)
    assert not model.replay_buffer.rewards.any()
    assert model.critic.action_values(0).max() == pytest.approx(0.9**5, abs=0.1)


def test_a_deterministic_actor_keeps_its_gradient_at_the_bounds():
    model = TD3("MlpPolicy", guess(action_space=spaces.Box(-9, -8, (1,))), learning_rate=1e-2, batch_size=32, **small()).learn(
        600
    )
    before_tanh = model.actor.mu[:-1](th.tensor([[90.0], [110.0]]))  # the highest action is always the best
    assert 2 < before_tanh.min() < before_tanh.max() < 5
