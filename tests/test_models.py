"""What holds for every algorithm: saving, loading, exporting, faults and images."""

import copy
import pickle
import subprocess
import sys

import ale_py
import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from benchmarks import catch
from sb3_neural_td import A2C, DDPG, DQN, PPO, SAC, TD3, contrib
from tests.toys import UNIT, guess, same, steady

ALGORITHMS = [PPO, A2C, contrib.TRPO, DQN, SAC, TD3, DDPG]


def action_space(algorithm):
    return spaces.Discrete(3) if algorithm is DQN else UNIT


def step_size(algorithm):
    """Not the default, and fit for the algorithm's network."""
    return 2e-3 if algorithm in (DQN, SAC, TD3, DDPG) else 0.7


def make(algorithm, env=None, **policy_kwargs):
    kwargs = {"buffer_size": 1000, "learning_starts": 20} if algorithm in (DQN, SAC, TD3, DDPG) else {"n_steps": 32}
    env = env or VecNormalize(guess(action_space=action_space(algorithm)))
    policy_kwargs |= {"net_arch": [8], "critic_kwargs": {"width": 64, "step_size": step_size(algorithm)}}
    return algorithm("MlpPolicy", env, learning_rate=lambda left: 1e-3 * left, policy_kwargs=policy_kwargs, seed=0, **kwargs)


def probe(critic, observation=110):
    return critic.predict([observation], None if critic.action_space is None else [1]).item()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_save_load_and_resume(algorithm, tmp_path):
    model = make(algorithm).learn(128)
    assert probe(model.critic) > probe(model.critic, 85) + 0.1
    state = copy.deepcopy(model.policy.state_dict())
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, other = algorithm.load(tmp_path / "model"), make(algorithm)
    other.set_parameters(model.get_parameters())
    for policy in (loaded.policy, other.policy, type(model.policy).load(tmp_path / "policy")):
        assert same(policy.state_dict(), state)
        assert probe(policy.critic) == probe(model.critic) != 0
        assert policy.units.raw(np.zeros(1)) == pytest.approx(model.env.obs_rms.mean)
    resumed = algorithm.load(tmp_path / "model", model.env, gamma=0.5).learn(128, reset_num_timesteps=False)
    assert resumed.critic.n_updates > model.critic.n_updates
    assert (resumed.critic.gamma, resumed.critic.learner.network.step_size) == (0.5, step_size(algorithm))


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_the_same_seed_gives_the_same_model(algorithm):
    assert same(*(make(algorithm).learn(128).policy.state_dict() for _ in range(2)))


def test_resume_in_a_new_process(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(128)
    model.save(tmp_path / "model")
    script = (
        "import gymnasium, sb3_neural_td; model = sb3_neural_td.PPO.load('model', gymnasium.make('CartPole-v1'));"
        "print(model.critic.predict([0, 0, 0, 0]).item(), model.learn(64, reset_num_timesteps=False).num_timesteps)"
    )
    output = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True).stdout
    assert list(map(float, output.split())) == [model.critic.predict([0, 0, 0, 0]).item(), 192]


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_a_misplaced_option_is_pointed_to_critic_kwargs(algorithm):
    with pytest.raises(TypeError, match="radius is an option of the critic"):
        make(algorithm, radius=10)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    model = make(PPO)
    model.save(tmp_path / "model")
    before, model.unsaveable = (tmp_path / "model.zip").read_bytes(), (item for item in ())
    with pytest.raises(TypeError):
        model.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_damaged_or_newer_model_gets_a_clear_error(tmp_path):
    model = make(PPO)
    model.save(tmp_path / "model")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:5000])
    with pytest.raises(ValueError, match="wasn't a zip"):
        PPO.load(tmp_path / "cut")
    parameters = model.get_parameters()
    parameters["policy"]._metadata[""]["neural_td"]["format"] = 98
    with pytest.raises(ValueError, match="format 98"):
        model.set_parameters(parameters)
    parameters = model.get_parameters()
    parameters["policy"]["critic._extra_state"] = th.tensor([99.0])
    with pytest.raises(ValueError, match="format 99"):
        model.set_parameters(parameters)


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
@pytest.mark.parametrize("normalize", [False, True])
def test_an_env_that_emits_nan_is_named_and_poisons_nothing(algorithm, normalize):
    env = steady(n_envs=4, action_space=action_space(algorithm), breaks_at=45)
    model = make(algorithm, VecNormalize(env) if normalize else env)
    with pytest.raises(ValueError, match="env's rewards: row 0 holds nan"):
        model.learn(400)
    assert all(tensor.isfinite().all() for tensor in model.policy.state_dict().values())
    assert 0 < probe(model.critic) < 101


def test_copies_are_independent():
    model = make(DQN).learn(64)
    copies, before = [copy.deepcopy(model.policy), pickle.loads(pickle.dumps(model.critic))], probe(model.critic)
    model.learn(64)
    assert probe(copies[0].critic) == probe(copies[1]) == before != probe(model.critic)


class Values(th.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, obs):
        return self.policy.predict_values(obs)


def test_onnx_export_of_the_values(tmp_path):
    module, obs = Values(make(PPO).learn(128).policy).eval(), th.linspace(-1, 1, 5)[:, None]
    th.onnx.export(module, (obs[:2],), tmp_path / "v.onnx", dynamic_shapes={"obs": {0: "batch"}}, dynamo=True, verbose=False)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "v.onnx").run(None, {"obs": obs.numpy()})
    assert exported == pytest.approx(module(obs).detach().numpy(), abs=1e-4)


def test_a_pixel_task_is_learned():
    model = DQN(
        "CnnPolicy", make_vec_env(catch.ENV_ID, 8, seed=0), buffer_size=8000, gamma=0.9, gradient_steps=-1, seed=0
    ).learn(8000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0  # chance is -0.8
    assert model.replay_buffer.observations.dtype == np.uint8


@pytest.mark.parametrize(("options", "expected"), [({}, 64), ({"width": 32}, 32)])
def test_a2c_has_a_narrower_image_critic_unless_told_otherwise(options, expected):
    model = A2C("CnnPolicy", make_vec_env(catch.ENV_ID, 8), policy_kwargs={"critic_kwargs": options}).learn(40)
    assert (model.critic.options.width, model.critic.n_updates) == (expected, 80)


@pytest.mark.parametrize(("algorithm", "kwargs"), [(PPO, {"n_steps": 64, "n_epochs": 1}), (DQN, {"buffer_size": 500})])
def test_images_under_vec_normalize_reach_the_critic_raw(algorithm, kwargs):
    env = VecNormalize(VecTransposeImage(make_vec_env(catch.ENV_ID, 4, seed=0)), clip_obs=1e3)
    model = algorithm("CnnPolicy", env, policy_kwargs={"normalize_images": False}, seed=0, **kwargs).learn(256)
    env.training = False
    seen, raw = th.as_tensor(env.reset()), env.get_original_obs()
    values = model.q_net(seen) if algorithm is DQN else model.policy.predict_values(seen)
    expected = model.critic.action_values(raw) if algorithm is DQN else model.critic.predict(raw)[:, None]
    assert model.critic.encoder.pixels[1].item() == pytest.approx(255) and np.abs(expected).max() < 2
    assert (values * model.policy.units.reward_scale).detach().numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"), [(PPO, {"n_steps": 64, "n_epochs": 1}), (A2C, {}), (DQN, {"buffer_size": 200})]
)
def test_atari_end_to_end(algorithm, kwargs, tmp_path):
    gym.register_envs(ale_py)

    def make_env():  # 105 x 80 grey pixels
        env = gym.make("ALE/Pong-v5", obs_type="grayscale")
        return gym.wrappers.TransformObservation(
            env, lambda obs: obs[::2, ::2, None], spaces.Box(0, 255, (105, 80, 1), np.uint8)
        )

    env = VecFrameStack(make_vec_env(make_env, 2, seed=0), 2)
    model = algorithm("CnnPolicy", env, seed=0, **kwargs).learn(250)
    model.save(tmp_path / "model")
    obs, actions = env.reset(), [0, 1] if algorithm is DQN else None
    assert model.critic.learner.network.distance() > 0
    assert (algorithm.load(tmp_path / "model").critic.predict(obs, actions) == model.critic.predict(obs, actions)).all()
