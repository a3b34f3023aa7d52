"""``evaluate`` with SB3's models, their zips and ``VecNormalize``."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecNormalize

import sb3_neural_td
import sb3_neural_td.contrib
from sb3_neural_td.evaluation import evaluate
from tests.toys import guess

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


def test_recurrent_models_and_wrong_envs_are_refused(tmp_path):
    sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"lstm_hidden_size": 4}).save(tmp_path / "model")
    with pytest.raises(ValueError, match="Recurrent"):
        evaluate(tmp_path / "model.zip", "CartPole-v1")
    with pytest.raises(ValueError, match="observation space"):
        evaluate(sb3.A2C("MlpPolicy", "CartPole-v1"), "Pendulum-v1")


def normalized_model(algorithm):
    env = VecNormalize(make_vec_env(short))
    model = algorithm("MlpPolicy", env, seed=0).learn(20)
    model.policy.action_net.weight.data *= 100  # so that the actions depend on what the policy sees
    return model, env


def test_vec_normalize_is_frozen_applied_once_and_kept_out_of_the_units(tmp_path):
    model, env = normalized_model(sb3.A2C)
    model.save(zipped := tmp_path / "model.zip")
    env.save(saved := tmp_path / "statistics.pkl")
    statistics, options = pickle.dumps((env.obs_rms, env.ret_rms)), QUICK | {"deterministic": True}
    by_hand = evaluate(lambda raw: model.predict(env.normalize_obs(raw), deterministic=True)[0], short(), **options)
    for result in (
        evaluate(model, env, **options),
        evaluate(model, short(), **options),
        evaluate(zipped, short(), vec_normalize=saved, **options),
    ):
        assert result.monte_carlo == pytest.approx(by_hand.monte_carlo, rel=1e-5)
        assert not any("VecNormalize" in note for note in result.notes)
    assert pickle.dumps((env.obs_rms, env.ret_rms)) == statistics and env.training and env.norm_reward and env.norm_obs
    forgotten = evaluate(zipped, short(), **options)
    assert forgotten.monte_carlo != pytest.approx(by_hand.monte_carlo, rel=1e-3) and "VecNormalize" in str(forgotten)
    for twice in ({"env": VecNormalize(env)}, {"env": env, "vec_normalize": saved}):
        with pytest.raises(ValueError, match="twice"):
            evaluate(model, **twice)


def test_our_zips_carry_their_own_statistics(tmp_path):
    model, env = normalized_model(sb3_neural_td.A2C)
    model.save(tmp_path / "model.zip")
    result = evaluate(tmp_path / "model.zip", short(), deterministic=True, **QUICK)
    expected = model.predict(env.normalize_obs(result.data.observations), deterministic=True)[0]
    assert result.data.actions == pytest.approx(expected, abs=1e-4)


def test_the_models_statistics_win_over_a_fresh_wrapper(tmp_path):
    model = sb3_neural_td.PPO("MlpPolicy", VecNormalize(guess()), n_steps=32, learning_rate=0.01, seed=0).learn(512)
    model.save(tmp_path / "model")
    options = {"n_steps": 400, "deterministic": True, "seed": 0}
    expected = evaluate(model, guess(), **options).monte_carlo
    for policy in (model, tmp_path / "model.zip"):
        assert evaluate(policy, VecNormalize(guess()), **options).monte_carlo == pytest.approx(expected, abs=0.01)
    assert evaluate(lambda obs: model.predict(obs, deterministic=True)[0], guess(), **options).monte_carlo < expected - 0.2


def test_a_policy_is_never_asked_about_a_final_state():
    path, env = {0: 1, 4: 1, 8: 2, 9: 1, 13: 2, 14: 2}, gym.make_vec("FrozenLake-v1", 2, is_slippery=False)
    result = evaluate(path.__getitem__, env, gamma=0.9, n_steps=200, seed=0)
    assert result.value == pytest.approx(0.9**5)
    assert evaluate(path.__getitem__, data=result.data, gamma=0.9, seed=0).value == pytest.approx(0.9**5, abs=0.01)
