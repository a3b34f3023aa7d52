"""With a GPU, which SB3 takes by default wherever there is one. Run ``pytest --gpu tests/test_gpu.py``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import catch
from sb3_neural_td import A2C, DQN, PPO, SAC, TD3, NeuralTDCritic, ReplayTrainer, collect, evaluate
from tests.test_evaluate_state import Echo, InPlace
from tests.test_models import ALGORITHMS, action_space, probe
from tests.toys import PICTURE, UNIT, Extractor, flip, guess

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU and --gpu"),
    pytest.mark.filterwarnings("ignore:You are trying to run"),
]
NETWORKS = ("wide", "deep", "torch")
SHORT = {PPO: {"n_steps": 32}, A2C: {}, DQN: {"buffer_size": 2000}, SAC: {"buffer_size": 2000}, TD3: {"buffer_size": 2000}}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_learns_and_moves_between_devices(algorithm, tmp_path):
    arguments = {"n_steps": 64} if algorithm.__name__ == "TRPO" else {}
    model = algorithm("MlpPolicy", guess(action_space=action_space(algorithm)), device="cuda", seed=0, **arguments)
    model.learn(3000).save(tmp_path / "gpu")
    observations = np.float32([[82], [118]])
    low, high = model.predict(observations, deterministic=True)[0]
    assert high - low > 0.5

    on_cpu = algorithm.load(tmp_path / "gpu", model.env, device="cpu")
    assert probe(on_cpu.critic) == pytest.approx(probe(model.critic), abs=1e-3)
    on_cpu.learn(200).save(tmp_path / "cpu")
    back = algorithm.load(tmp_path / "cpu", model.env, device="cuda")
    assert probe(back.critic) == pytest.approx(probe(on_cpu.critic), abs=1e-3)
    assert back.learn(200).critic.n_updates > on_cpu.critic.n_updates


@pytest.mark.parametrize("network", NETWORKS)
def test_each_network_finds_the_values(network):
    options = {"critic_kwargs": {"network": network}}
    model = PPO("MlpPolicy", flip(), gamma=0.5, n_steps=64, n_epochs=1, device="cuda", policy_kwargs=options, seed=0)
    assert model.learn(4096).critic.predict([[-0.5], [0.5]]) == pytest.approx([2 / 3, 4 / 3], abs=0.1)


@pytest.mark.parametrize("algorithm", SHORT)
def test_the_critic_of_images_finds_the_values(algorithm, tmp_path):
    shown = [np.full(PICTURE.shape, level, np.uint8) for level in (40, 200)]
    env = flip(observation_space=PICTURE, action_space=spaces.Discrete(2) if algorithm is DQN else UNIT, shown=shown)
    arguments = SHORT[algorithm] | ({"ent_coef": 1e-4} if algorithm is SAC else {})
    options = {"features_extractor_class": Extractor}
    model = algorithm("CnnPolicy", env, gamma=0.5, device="cuda", policy_kwargs=options, seed=0, **arguments).learn(2000)
    actions = None if model.critic.action_space is None else [0, 0]
    assert model.critic.device.type == "cuda"
    assert model.critic.predict(shown, actions) == pytest.approx([2 / 3, 4 / 3], abs=0.15)
    model.save(tmp_path / "model")
    on_cpu = algorithm.load(tmp_path / "model", device="cpu")
    assert on_cpu.critic.predict(shown, actions) == pytest.approx(model.critic.predict(shown, actions), abs=0.01)


@pytest.mark.parametrize(("policy", "env_id"), [("MlpPolicy", "CartPole-v1"), ("CnnPolicy", catch.ENV_ID)])
def test_evaluate_agrees_with_the_cpu(policy, env_id, tmp_path):
    model = PPO(policy, make_vec_env(env_id, 4), n_steps=64, device="cuda", seed=0).learn(256)
    model.save(tmp_path / "model")
    state = th.cuda.get_rng_state()
    on_gpu, on_cpu = (
        evaluate(each, env_id, n_episodes=30, deterministic=True, use_critic=True, seed=0)
        for each in (model, tmp_path / "model.zip")
    )
    assert on_gpu.episode_return.samples.mean() == pytest.approx(on_cpu.episode_return.samples.mean(), rel=0.05)
    assert (th.cuda.get_rng_state() == state).all()


def test_a_memory_on_the_gpu_is_kept_for_each_episode():
    policy = InPlace(lambda n: th.zeros(n, device="cuda"))
    assert evaluate(policy, Echo, n_episodes=15, seed=0, use_critic=False).data.rewards.all()


@pytest.mark.parametrize("network", NETWORKS)
def test_a_critic_on_the_gpu_fits_and_has_gradients(network):
    env = flip()
    critic = NeuralTDCritic(env.observation_space, gamma=0.5, network=network, seed=0).to("cuda")
    critic.fit(collect(lambda _: np.zeros(1, np.float32), env, 500, seed=0))
    observations = th.tensor([[-0.5], [0.5]], device="cuda", requires_grad=True)
    values = critic(observations)
    values.sum().backward()
    assert values.flatten().tolist() == pytest.approx([2 / 3, 4 / 3], abs=0.05)
    assert critic.predict(observations.detach()).tolist() == pytest.approx(values.flatten().tolist(), abs=1e-3)
    assert observations.grad.isfinite().all()


@pytest.mark.parametrize("critic_device", ["cpu", "cuda"])
def test_a_trainer_teaches_an_actor_on_the_gpu(critic_device):
    env = gym.make("Pendulum-v1")
    data = collect(lambda _: env.action_space.sample(), env, 1000, seed=0)
    trainer = ReplayTrainer(env.observation_space, env.action_space, gamma=0.9, seed=0)
    trainer.critics.to(critic_device)
    actor = th.nn.Sequential(th.nn.Linear(3, 1), th.nn.Tanh()).cuda()

    def policy(observations):
        return 2 * actor(observations.cuda())

    for _ in range(20):
        trainer.update(data, policy, n_new=2)
    observations = trainer.sample_observations(data, 128)
    values = trainer.q_values(observations, policy(observations))
    values.mean().backward()
    assert observations.device.type == critic_device and values.is_cuda
    assert values.mean() < -1 and actor[0].weight.grad.abs().sum() > 0
