"""``evaluate`` with SB3's models and their zips."""

import copy
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.save_util import load_from_zip_file, save_to_zip_file

import sb3_neural_td
import sb3_neural_td.contrib
from sb3_neural_td.evaluation import evaluate
from tests.toys import Extractor

QUICK = {"n_steps": 60, "seed": 0, "critic_kwargs": {"max_updates": 20, "width": 32}}
OURS = [
    sb3_neural_td.PPO,
    sb3_neural_td.A2C,
    sb3_neural_td.SAC,
    sb3_neural_td.TD3,
    sb3_neural_td.DDPG,
    sb3_neural_td.contrib.TRPO,
]
THEIRS = [sb3.PPO, sb3.A2C, sb3.SAC, sb3.TD3, sb3_contrib.TRPO, sb3_contrib.TQC, sb3_contrib.CrossQ, sb3_contrib.ARS]


def short(env_id="Pendulum-v1"):
    return gym.make(env_id, max_episode_steps=10)


@pytest.mark.parametrize(
    "algorithm, env_id, options",
    [
        *((algorithm, "Pendulum-v1", {}) for algorithm in OURS + THEIRS),
        *((algorithm, "CartPole-v1", {}) for algorithm in (sb3.DQN, sb3_contrib.QRDQN, sb3_neural_td.DQN)),
        *((algorithm, "Pendulum-v1", {"use_sde": True}) for algorithm in (sb3.PPO, sb3.SAC)),
    ],
)
def test_a_zip_gives_the_same_result_as_its_model(algorithm, env_id, options, tmp_path):
    options = options if algorithm is sb3_contrib.ARS else options | {"gamma": 0.9}
    model = algorithm("MlpPolicy", env_id, policy_kwargs={"net_arch": [8]}, **options)
    if env_id == "CartPole-v1":
        model.exploration_rate = 0.5
    model.save(tmp_path / "model")
    weights, mode, state = copy.deepcopy(model.policy.state_dict()), model.policy.training, th.get_rng_state()
    live, saved = (evaluate(policy, short(env_id), **QUICK) for policy in (model, tmp_path / "model"))
    assert live.to_dict() == saved.to_dict() and np.array_equal(live.data.actions, saved.data.actions)
    assert live.gamma == options.get("gamma", 0.99)
    assert all(th.equal(weights[name], tensor) for name, tensor in model.policy.state_dict().items())
    assert model.policy.training == mode and model.get_env() is not None and th.equal(state, th.get_rng_state())


def test_dqn_explores_in_each_env_on_its_own():
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    model.exploration_rate = 0.4
    data = evaluate(model, gym.make_vec("CartPole-v1", 200), **QUICK).data
    differs = data.actions != model.predict(data.observations, deterministic=True)[0]
    assert differs[:1000].reshape(5, 200).mean(1) == pytest.approx([0.2] * 5, abs=0.1)
    data = evaluate(model, "CartPole-v1", deterministic=True, **QUICK).data
    assert np.array_equal(data.actions, model.predict(data.observations, deterministic=True)[0])


@pytest.mark.parametrize("algorithm", [sb3_contrib.MaskablePPO, sb3_neural_td.contrib.MaskablePPO])
def test_masks_are_passed_on(algorithm, tmp_path):
    """The env pays 1 for one action, and the mask leaves no other."""
    env = InvalidActionEnvDiscrete(dim=3, ep_length=5, n_invalid_actions=2)
    algorithm("MlpPolicy", env).save(tmp_path / "model.zip")
    result = evaluate(tmp_path / "model.zip", env, gamma=0.5, exploration=0.5, **QUICK)
    assert result.value == pytest.approx(1.9375) and result.data.rewards.min() == 1
    assert result.v(1, action_masks=[False, True, False]) == pytest.approx(result.q(1, 1))
    with pytest.raises(ValueError, match="action_masks must be given"):
        result.v(1)
    with pytest.raises(ValueError, match="no action masks"):
        evaluate(tmp_path / "model.zip", data=result.data)


@pytest.mark.parametrize("env", [InvalidActionEnvMultiDiscrete([2, 3], 5, 3), InvalidActionEnvMultiBinary(2, 5, 2)])
def test_exploration_obeys_masks_of_several_parts(env):
    result = evaluate(sb3_contrib.MaskablePPO("MlpPolicy", env), env, exploration=1.0, **QUICK)
    assert result.data.rewards.min() == 1


def test_dict_and_image_observations():
    for policy, env in (
        ("MultiInputPolicy", SimpleMultiObsEnv()),
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36)),
    ):
        result = evaluate(sb3.A2C(policy, env), env, gamma=0.8, **QUICK)
        assert result.interval[0] <= result.value <= result.interval[1]
        assert result.v(env.reset()[0], n_draws=2).shape == (1,)


def test_a_wrong_env_is_refused():
    with pytest.raises(ValueError, match="observation space"):
        evaluate(sb3.A2C("MlpPolicy", "CartPole-v1"), "Pendulum-v1")


def rewritten(path, change):
    """The zip, after ``change(data, parameters)``."""
    data, parameters, variables = load_from_zip_file(path)
    change(data, parameters)
    save_to_zip_file(path, data, parameters, variables)
    return path


def test_a_zip_of_an_early_sb3_opens(tmp_path):
    """It has its device and a list of layers among the policy's arguments, and one name for its extractor."""
    arguments = {"net_arch": {"pi": [8], "vf": [8]}, "features_extractor_class": Extractor}
    model = sb3.A2C("MlpPolicy", short(), policy_kwargs=arguments)
    model.save(tmp_path / "model.zip")

    def age(data, parameters):
        data["policy_kwargs"] |= {"device": "cuda", "net_arch": [arguments["net_arch"]]}
        parameters["policy"] = {name: part for name, part in parameters["policy"].items() if name[2:4] != "_f"}

    saved = evaluate(rewritten(tmp_path / "model.zip", age), short(), **QUICK)
    assert saved.to_dict() == evaluate(model, short(), **QUICK).to_dict()


def test_only_a_damaged_zip_is_called_damaged(tmp_path, monkeypatch):
    path = tmp_path / "model.zip"
    module = types.ModuleType("users_layers")
    module.Own = type("Own", (Extractor,), {"__module__": "users_layers"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "users_layers", module)
        sb3.A2C("MlpPolicy", short(), policy_kwargs={"features_extractor_class": module.Own}).save(path)
        model = sb3.A2C("MlpPolicy", short())
        model.unrelated = module.Own
        model.save(tmp_path / "unrelated.zip")
    with pytest.raises(ImportError, match=r"cannot be imported here.*users_layers"):
        evaluate(path, short())
    assert evaluate(tmp_path / "unrelated.zip", short(), n_episodes=2).episode_length.value == 10
    model = sb3.A2C("MlpPolicy", short())
    model.save(path)
    with pytest.raises(ValueError, match="cannot be rebuilt") as error:
        evaluate(rewritten(path, lambda data, _: data["policy_kwargs"].update(net_arch=[3])), short())
    assert "damaged" not in str(error.value).replace(str(path), "")
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="it is damaged"):
        evaluate(path, short())


def test_a_policy_is_never_asked_about_a_final_state():
    path, env = {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}, gym.make_vec("FrozenLake-v1", 2, is_slippery=False)
    result = evaluate(path.__getitem__, env, gamma=0.9, n_steps=200, seed=0)
    assert result.value == pytest.approx(0.9**5)
    assert evaluate(path.__getitem__, data=result.data, gamma=0.9, seed=0).value == pytest.approx(0.9**5, abs=0.01)
