import copy
import pickle

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.tabular import Table
from sb3_neural_td import DDPG, DQN, SAC, TD3, NeuralTDCritic, ReplayTrainer, collect
from sb3_neural_td.algorithms.actors import CompiledActor
from tests.envs import one_step
from tests.toys import UNIT, Hook, guess, same, steady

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
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"critic_kwargs": {"step_size": 100.0}}, seed=0)
    logged = []
    model.learn(1500, Hook(lambda hook: logged.append(hook.logger.name_to_value["critic/bound_fraction"])), log_interval=None)
    scores, learner = model.critic.action_values(model.replay_buffer.observations[:1000, 0]), model.critic.learner
    assert np.mean(logged) > 0.1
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


@pytest.mark.parametrize("algorithm", [SAC, TD3])
@pytest.mark.parametrize("policy_kwargs", [{}, {"activation_fn": th.nn.ReLU, "optimizer_class": th.optim.SGD}])
def test_the_compiled_actor_takes_the_steps_of_autograd(algorithm, policy_kwargs, monkeypatch):
    def train(n_steps):
        env = VecNormalize(guess(action_space=spaces.Box(np.float32([-2, 0]), np.float32([3, 1]))))
        model = algorithm("MlpPolicy", env, buffer_size=500, seed=0, policy_kwargs={"net_arch": [16, 16]} | policy_kwargs)
        model.learn(n_steps)
        return model, th.cat([weights.detach().flatten() for weights in model.actor.parameters()])

    start, (model, compiled) = train(0)[1], train(140)
    assert model._compiled is not None
    monkeypatch.setattr(CompiledActor, "of", lambda _: None)
    other, by_autograd = train(140)
    assert (compiled - by_autograd).norm() < 0.01 * (compiled - start).norm()
    for name in ("train/actor_loss", "train/ent_coef"):
        assert model.logger.name_to_value[name] == pytest.approx(other.logger.name_to_value[name], rel=0.01)


def test_what_the_script_sets_is_kept():
    silent = SAC("MlpPolicy", guess(), buffer_size=100)
    assert (silent.batch_size, silent.target_entropy, silent.actor.net_arch) == (128, -0.5, [128, 128])
    assert silent.policy_kwargs == {"use_sde": False}
    given = {"batch_size": 256, "target_entropy": "auto", "ent_coef": "auto", "gradient_steps": 1, "n_steps": 1}
    model = SAC("MlpPolicy", guess(), 3e-4, 500, policy_kwargs={"net_arch": [8], "activation_fn": th.nn.Tanh}, **given)
    assert (model.batch_size, model.target_entropy, model.learning_rate, model.log_ent_coef.item()) == (256, -1, 3e-4, 0)
    model.learn(140)
    assert [type(layer) for layer in model.actor.latent_pi] == [th.nn.Linear, th.nn.Tanh]
    assert (
        model.actor.optimizer.state[model.actor.mu.weight]["step"] == 10 and model.logger.name_to_value["critic/n_steps"] == 1
    )


def test_hooks_and_a_freeze_in_mid_run_take_effect():
    model, calls = SAC("MlpPolicy", guess(), **small()).learn(120), []
    handle = model.actor.mu.register_forward_hook(lambda *_: calls.append(1))
    model.learn(20, reset_num_timesteps=False)
    assert calls
    handle.remove()
    model.learn(20, reset_num_timesteps=False).actor.requires_grad_(False)
    before, work = copy.deepcopy(model.actor.state_dict()), model.critic.n_updates
    model.learn(100, reset_num_timesteps=False)
    assert same(model.actor.state_dict(), before) and model.critic.n_updates > work


def test_an_actor_that_was_cloned_on_raw_inputs_is_not_standardised_later():
    fresh, cloned = (TD3("MlpPolicy", guess(), **small()) for _ in range(2))
    cloned.actor.mu[0].weight.data *= 1.1
    assert fresh.learn(120).actor.features_extractor.mean.item() == pytest.approx(100, abs=5)
    assert cloned.learn(120).actor.features_extractor(th.tensor([[110.0]])).item() == 110


def test_a_stock_actor_replaces_the_default_one():
    stock, model = sb3.SAC("MlpPolicy", guess(), buffer_size=100), SAC("MlpPolicy", guess(), buffer_size=500)
    model.set_parameters(stock.get_parameters())
    assert model.predict([110.0], deterministic=True)[0] == stock.predict([110.0], deterministic=True)[0]
    assert model.learn(120).critic.n_updates


def test_the_first_train_does_not_pay_for_learning_starts_and_many_envs_share_work():
    assert DQN("MlpPolicy", "CartPole-v1", learning_starts=2000, **small()).learn(2008).critic.n_updates == 8 * 128
    for given, share in (({}, 1 / 16), ({"updates_per_step": 128}, 1)):
        model = DQN("MlpPolicy", steady(64, action_space=TWO), learning_starts=0, policy_kwargs={"critic_kwargs": given})
        assert model.learn(512).critic.n_updates == 512 * 128 * share


@pytest.mark.parametrize("buffer", [{}, {"n_steps": 3}, {"replay_buffer_class": type("Own", (ReplayBuffer,), {})}])
def test_rewards_are_clipped_step_by_step_under_every_buffer(buffer):
    env = VecNormalize(steady(n_envs=8, action_space=TWO, reward=5.0), training=False, clip_reward=2.0, norm_obs=False)
    model = DQN("MlpPolicy", env, gamma=0.5, gradient_steps=-1, **small(), **buffer).learn(600)
    assert model.critic.action_values([0.0]) == pytest.approx(4, rel=0.03)


def test_a_policys_own_predict_takes_effect():
    class Masked(sb3.dqn.MlpPolicy):
        def _predict(self, obs, deterministic=True):
            return self.q_net(obs)[:, :2].argmax(1)

    model = DQN(Masked, guess(action_space=THREE), **small()).learn(400)
    assert model.critic.action_values([119.0]).argmax() == 2
    assert model.predict([119.0], deterministic=True)[0] == 1


@pytest.mark.parametrize("owner", ["policy", "q_net"])
def test_copying_a_dqns_parameters_copies_it(owner):
    model, other = (DQN("MlpPolicy", guess(action_space=THREE), buffer_size=500, seed=seed) for seed in (0, 1))
    polyak_update(getattr(model.learn(200), owner).parameters(), getattr(other, owner).parameters(), 1.0)
    polyak_update(other.q_net.parameters(), other.q_net_target.parameters(), 1.0)
    assert other.critic.action_values([110.0]) == pytest.approx(model.critic.action_values([110.0]))
    assert np.ptp(model.critic.action_values([110.0])) > 0.1


def test_writing_to_the_target_actor_leaves_the_actor_and_a_trained_policy_copies():
    model = TD3("MlpPolicy", guess(), **small())
    before = copy.deepcopy(model.actor.state_dict())
    polyak_update(model.actor.parameters(), model.actor_target.parameters(), 1.0)
    assert same(model.actor.state_dict(), before)
    trained = SAC("MlpPolicy", guess(), buffer_size=500, policy_kwargs={"activation_fn": th.nn.Tanh}).learn(120)
    assert same(copy.deepcopy(trained.policy).state_dict(), trained.policy.state_dict())


def test_a_failed_save_of_the_buffer_leaves_the_old_file(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100)
    model.save_replay_buffer(tmp_path / "buffer")
    before, model.replay_buffer.unsaveable = (tmp_path / "buffer.pkl").read_bytes(), (item for item in ())
    with pytest.raises(TypeError):
        model.save_replay_buffer(tmp_path / "buffer")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_step_size_of_the_wide_network_selects_it():
    for step_size, network in ((0.7, "wide"), (3e-4, "deep")):
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=10, policy_kwargs={"critic_kwargs": {"step_size": step_size}})
        assert model.critic.options.network == network


@pytest.mark.learning
def test_before_the_first_reward_the_greedy_policy_seeks_unusual_observations():
    model = DQN("MlpPolicy", steady(action_space=TWO), gamma=0.5, **small())
    trainer, rng = model.trainer, np.random.default_rng(0)
    actions = rng.integers(2, size=2000)
    x = np.r_[0, actions * rng.choice([-1, 1], 2000) * (rng.random(2000) < 0.3)].astype(np.float32)  # only action 1 moves
    rows = {"observations": x[:-1], "next_observations": x[1:], "actions": actions, "rewards": -np.ones(2000)}
    trainer.update(rows | {"terminated": np.zeros(2000)}, n_new=3000)
    stay, move = trainer.action_values([0.0])[0]
    assert stay == pytest.approx(-2, rel=0.01) and 1e-4 < move - stay < 1e-3


def test_arguments_of_load_count_as_given(tmp_path):
    SAC("MlpPolicy", guess(), **small()).save(tmp_path / "model")
    model = SAC.load(tmp_path / "model", guess(), gradient_steps=1, custom_objects={"n_steps": 1}).learn(140)
    assert model.actor.optimizer.state[model.actor.mu.weight]["step"] == 10
    assert model.logger.name_to_value["critic/n_steps"] == 1


@pytest.mark.filterwarnings("ignore")
def test_a_dqn_can_be_traced(tmp_path):
    model, obs = DQN("MlpPolicy", guess(action_space=THREE), **small()).learn(200), th.linspace(80, 120, 9)[:, None]
    expected = model.critic.action_values(obs)
    th.onnx.export(model.q_net, obs[:2], tmp_path / "q.onnx", input_names=["obs"], dynamic_axes={"obs": [0]}, dynamo=False)
    (values,) = onnxruntime.InferenceSession(tmp_path / "q.onnx").run(None, {"obs": obs.numpy()})
    assert values == pytest.approx(expected, abs=1e-4) and np.ptp(expected) > 1


@pytest.mark.learning
def test_values_travel_as_fast_where_many_envs_share_their_work():
    env = steady(256, observation_space=spaces.Discrete(1), action_space=TWO)
    model = DQN("MlpPolicy", env, buffer_size=10_000, train_freq=1, seed=0, policy_kwargs={"critic_kwargs": {"width": 64}})
    assert model.learn(30_000).critic.action_values(0).max() == pytest.approx(100, rel=0.1)


def test_the_critic_is_called_as_stocks_is_and_is_otherwise_the_first_one():
    env = VecNormalize(guess(action_space=spaces.Box(-2, 3, (1,)), scale=100))
    model = SAC("MlpPolicy", env, **small()).learn(150)
    raw, actions = np.float32([[90], [100], [110]]), np.float32([[-2], [0], [3]])
    inputs = th.as_tensor(env.normalize_obs(raw)), th.as_tensor(model.policy.scale_action(actions))
    expected = np.stack([env.normalize_reward(critic.predict(raw, actions))[:, None] for critic in model.policy.critics])
    copies = [copy.deepcopy(model.critic), pickle.loads(pickle.dumps(model.critic))]
    for critic in (model.critic, model.critic_target, model.policy.critic, *copies):
        np.testing.assert_allclose(th.stack(critic(*inputs)), expected, atol=1e-4)
        np.testing.assert_allclose(critic.q1_forward(*inputs), expected[0], atol=1e-4)
        assert isinstance(critic, NeuralTDCritic) and same(critic.state_dict(), model.policy.critics[0].state_dict())


@pytest.mark.learning
@pytest.mark.parametrize(("low", "high"), [(-2, 6), (-1, 1)])
def test_a_trainer_reads_sacs_scaled_actions_in_its_own_space(low, high):
    model = SAC("MlpPolicy", guess(action_space=spaces.Box(-2, 6, (1,))), **small()).learn(100)
    model.replay_buffer.rewards[:] = model.replay_buffer.actions[..., 0]
    trainer = ReplayTrainer(model.observation_space, spaces.Box(low, high, (1,)), gamma=0, seed=0, width=32)
    trainer.update(model.replay_buffer, th.zeros_like, n_new=200)
    np.testing.assert_allclose(trainer.q_values([[100.0]], th.tensor([[low + 0.75 * (high - low)]])), 0.5, atol=0.1)


def test_traces_are_long_where_episodes_terminate_but_not_in_training_by_hand():
    assert TD3("MlpPolicy", steady(), **small()).learn(120).trainer.trace_length == 1
    model = TD3("MlpPolicy", guess(), **small()).learn(120)
    assert model.trainer.trace_length == 3
    model.train(gradient_steps=8)
    assert model.trainer.trace_length == 1


def test_the_default_actor_tells_far_inputs_apart_if_the_data_has_them():
    model = TD3("MlpPolicy", guess(), **small())
    extractor, far = model.actor.features_extractor, np.float32([[100], [200]])
    usual = np.linspace(-1, 1, 100)[:, None]
    extractor.follow(usual, model.actor)
    assert extractor(th.as_tensor(far)).ravel().tolist() == [10, 10]
    extractor.follow(np.r_[usual, far], model.actor)
    expected = 10 * (1 + np.log((far - extractor.mean.item()) / extractor.spread.item() / 10))
    np.testing.assert_allclose(extractor(th.as_tensor(far)), expected, rtol=1e-5)
    np.testing.assert_allclose(CompiledActor.of(model.actor).features(far), expected, rtol=1e-5)
