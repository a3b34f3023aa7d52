"""``collect`` and ``SarsaBuffer``, against the log that each env keeps."""

import copy
import random
from itertools import cycle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_neural_td import SarsaBuffer, collect
from sb3_neural_td.acting.buffer import BLOCK
from tests.envs import ACTION_SPACES, LINE, OBSERVATION_SPACES, PLANE, TWO, Logged, Masked, assert_matches_log, small_critic

KINDS = ["env", *(mode.value for mode in AutoresetMode), "VecEnv", "VecNormalize"]


def make(kind, n_envs=3, cls=Logged, **arguments):
    """An env of this kind, and the logged envs inside it."""
    envs = [cls(**arguments) for _ in range(1 if kind == "env" else n_envs)]
    makers = [lambda env=env: env for env in envs]
    if kind.startswith("Vec"):
        return (VecNormalize if kind == "VecNormalize" else VecMonitor)(DummyVecEnv(makers)), envs
    return envs[0] if kind == "env" else SyncVectorEnv(makers, copy=not arguments.get("reuse"), autoreset_mode=kind), envs


def sign(observation):
    return int(observation[0] > 0)


def assert_follows(data, policy):
    going = ~data.terminated
    np.testing.assert_array_equal(data.actions, policy(data.observations))
    np.testing.assert_array_equal(data.next_actions[going], policy(data.next_observations)[going])


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_env(kind, reuse):
    env, envs = make(kind, reuse=reuse)
    data = collect(sign, env, 200, seed=0)
    assert len(data) == 200 and data.terminated.any() and (data.truncated & ~data.terminated).any()
    assert_matches_log(data, envs)
    assert_follows(data, lambda observations: observations[:, 0] > 0)
    assert getattr(env.unwrapped, "envs", envs) == envs


def test_all_ways_of_resetting_give_the_same_transitions():
    first_steps = []
    for kind in KINDS[1:]:
        env, envs = make(kind)
        data = collect(sign, env, 150, seed=0)
        rows = [list(data.rewards).index(reward) for each in envs for reward in list(each.log)[:30]]
        first_steps.append([getattr(data, name)[rows] for name in ("observations", "rewards", "next_observations")])
    for other in first_steps[1:]:
        np.testing.assert_equal(other, first_steps[0])


@pytest.mark.parametrize("kind", ["env", "SameStep"])
@pytest.mark.parametrize(("observed", "acted"), list(zip(OBSERVATION_SPACES, cycle(ACTION_SPACES))))
def test_every_space(observed, acted, kind):
    env, envs = make(kind, observation_space=OBSERVATION_SPACES[observed], action_space=ACTION_SPACES[acted])
    assert_matches_log(collect(lambda _: envs[0].action_space.sample(), env, 40, seed=0), envs)


@pytest.mark.parametrize("n_envs", [None, 4])
def test_an_id(n_envs):
    data = collect(lambda observation: int(observation[2] > 0), "CartPole-v1", 2e3, seed=0, n_envs=n_envs)
    assert len(data) == 2000 and (data.rewards == 1).all()
    assert np.sum((data.next_steps() < 0) & ~data.terminated) in range((n_envs or 2) - 1, (n_envs or 2) + 1)
    moved = data.next_observations[:, 0] - data.observations[:, 0]
    np.testing.assert_allclose(moved, 0.02 * data.observations[:, 1], atol=1e-6)
    np.testing.assert_array_equal(data.terminated, (np.abs(data.next_observations[:, ::2]) > [2.4, 0.20943951]).any(1))


MODELS = {
    "PPO": lambda env: PPO("MlpPolicy", env, seed=0),
    "gSDE": lambda env: PPO("MlpPolicy", env, use_sde=True, seed=0),
    "SAC": lambda env: SAC("MlpPolicy", env, buffer_size=10, use_sde=True, seed=0),
    "DQN": lambda env: DQN("MlpPolicy", env, buffer_size=10, seed=0),
}


@pytest.mark.parametrize("name", MODELS)
def test_sb3_models(name):
    env, envs = make("VecEnv", action_space=TWO if name == "DQN" else spaces.Box(-1, 3, (2,)))
    model = MODELS[name](env)
    model.exploration_rate = 0.5

    def state():
        return (
            random.getstate(),
            np.random.get_state(),
            th.get_rng_state().numpy(),
            env.action_space.np_random.bit_generator.state,
        )

    before, data = state(), collect(model, env, 60, seed=1)
    assert_matches_log(data, envs)
    np.testing.assert_equal(state(), before)
    np.testing.assert_array_equal(collect(model, env, 60, seed=1).actions, data.actions)
    assert not np.isin(collect(model, env, 60, seed=2).rewards, data.rewards).any()
    assert not np.allclose(data.actions, model.predict(data.observations, deterministic=True)[0])
    data = collect(model.policy, env, 60, deterministic=True)
    np.testing.assert_allclose(data.actions, model.predict(data.observations, deterministic=True)[0], atol=1e-5)


def test_gsde_draws_new_noise_for_each_row_and_leaves_the_model_alone():
    env, _ = make("VecEnv", observation_space=spaces.Discrete(1), action_space=spaces.Box(-100, 100, (1,)))
    model = MODELS["gSDE"](env)
    before = model.predict(0)[0]
    assert len(np.unique(collect(model, env, 60, seed=0).actions)) == 60
    np.testing.assert_array_equal(model.predict(0)[0], before)


def test_a_plain_function_is_seeded():
    env = Logged()
    for policy in (lambda _: env.action_space.sample(), lambda _: np.random.randint(2), lambda _: random.randrange(2)):
        first, again, other = (collect(policy, env, 50, seed=seed).actions.tolist() for seed in (0, 0, 1))
        assert first == again != other


def test_a_policy_may_write_into_its_input():
    class Careless:
        def predict(self, observations, deterministic):
            observations *= 0
            return np.zeros(len(observations)), None

    env, envs = make("NextStep")
    assert_matches_log(collect(Careless(), env, 30), envs)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_are_passed_on(kind):
    env, envs = make(kind, cls=Masked)
    data = collect(MaskablePPO("MlpPolicy", Masked(), seed=0), env, 90, seed=0)
    assert_matches_log(data, envs)
    np.testing.assert_array_equal(data.actions, data.observations[:, 0] > 0)
    shown = ~data.terminated & (~data.truncated | (kind in ("env", "NextStep", "Disabled")))
    np.testing.assert_array_equal(data.next_actions[shown], data.next_observations[shown, 0] > 0)


def test_masks_are_never_silently_left_out():
    model = MaskablePPO("MlpPolicy", Masked())
    for env in (Logged(), make("NextStep")[0], make("VecEnv")[0]):
        with pytest.raises(ValueError, match="the env has no action_masks method"):
            collect(model, env, 10)
    with pytest.raises(ValueError, match="takes action masks"):
        small_critic().advantages(collect(model, Masked(), 10), policy=model)


@pytest.mark.parametrize("given", ["normalized", "raw"])
def test_vec_normalize_is_frozen_and_feeds_only_the_policy(given):
    env, envs = make("VecNormalize", observation_space=spaces.Box(10, 20, (2,)))
    model = PPO("MlpPolicy", env, n_steps=16, batch_size=48, n_epochs=1, seed=0).learn(1)
    statistics = copy.deepcopy([vars(env.obs_rms), vars(env.ret_rms)])
    data = collect(model, env if given == "normalized" else envs[0], 100, deterministic=True, seed=1)
    assert_matches_log(data, envs)
    assert_follows(data, lambda observations: model.predict(env.normalize_obs(observations), deterministic=True)[0])
    assert 0.1 < data.actions.mean() < 0.9
    np.testing.assert_equal([vars(env.obs_rms), vars(env.ret_rms)], statistics)
    assert env.training and env.norm_obs and env.norm_reward


def test_advantages_give_a_model_the_observations_that_it_was_trained_on():
    env, _ = make("VecNormalize", observation_space=spaces.Box(10, 20, (2,)))
    model = DQN("MlpPolicy", env, buffer_size=10, learning_starts=1000, seed=0).learn(60)
    model.exploration_rate = 0
    data, critic = collect(model, env, 30, seed=1), small_critic()
    critic.fit(data)
    expected = critic.advantages(data, policy=lambda s: model.predict(env.normalize_obs(s))[0])
    np.testing.assert_allclose(critic.advantages(data, policy=model), expected, atol=1e-6)
    assert not np.allclose(critic.advantages(data, policy=model.policy), expected, atol=1e-3)


@pytest.mark.parametrize("what", ["observation", "reward", "reset"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_env_that_emits_nan_is_named(kind, what):
    env, _ = make(kind, spoil=(what, 12))
    with pytest.raises(ValueError, match=r"(the env's|of env \d).*: row \d holds nan"):
        collect(PPO("MlpPolicy", Logged()), env, 200, seed=0)
    assert getattr(env, "training", True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collect("model.zip", Logged(), 9), "policy must have SB3's predict"),
        (lambda: collect(lambda _: 2, Logged(), 9), "the policy's actions: row 0 holds 2"),
        (lambda: collect(lambda _: [np.nan], Logged(action_space=LINE), 9), "the policy's actions: row 0 holds nan"),
        (lambda: collect(lambda _: 0, make("VecEnv", 3, action_space=PLANE)[0], 9), "the policy's actions has shape"),
        (lambda: collect(sign, dict, 9), "env must be a Gymnasium env"),
        (lambda: collect(sign, Logged(), 0), "n_steps must be"),
        (lambda: collect(sign, Logged(), 2.5), "n_steps must be"),
        (lambda: collect(sign, Logged(), 9, seed=-1), "seed must be"),
        (lambda: collect(sign, Logged(), 9, n_envs=4), "needs an env id"),
        (lambda: SarsaBuffer(Logged()).get(), "no rows"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def play(env, buffer, observations, n_steps):
    """A user's own loop; returns the observations to go on from."""
    for _ in range(n_steps):
        actions = (observations[..., 0] > 0).astype(int)
        buffer.add(observations, actions, step := env.step(actions))
        observations = step[0]
        if len(step) == 5 and buffer.mode == AutoresetMode.DISABLED and np.any(done := step[2] | step[3]):
            observations = env.reset(options={"reset_mask": done})[0]
    return observations


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_buffer_loses_no_step_between_calls(kind):
    env, envs = make(kind, 2)
    observations, buffer, total = env.reset() if kind == "VecEnv" else env.reset(seed=0)[0], SarsaBuffer(env, sign), 0
    for n_steps in (2, 3, 2, 2 * BLOCK + 1, 2, 5):
        observations = play(env, buffer, observations, n_steps)
        size, data = len(buffer), buffer.get()
        assert size == len(data) == buffer.kept.sum() and len(buffer) == 0
        assert_matches_log(data, envs)
        assert_follows(data, lambda observations: observations[:, 0] > 0)
        total += size
    assert total == sum(len(each.log) for each in envs)


def test_a_reset_in_mid_episode_cuts_the_link():
    env = Logged(ending=0)
    buffer = SarsaBuffer(env, sign)
    for seed in range(10):
        play(env, buffer, env.reset(seed=seed)[0], 2)
    assert_matches_log(data := buffer.get(), [env])
    assert_follows(data, lambda observations: observations[:, 0] > 0)


def test_a_buffer_without_a_policy_serves_a_v_critic():
    env = Logged()
    play(env, buffer := SarsaBuffer(env), env.reset(seed=0)[0], 20)
    data = buffer.get()
    assert data.next_actions is None
    assert small_critic(action_space=None).update(data).n_updates > 0
    with pytest.raises(ValueError, match="needs next_actions"):
        small_critic().update(data)


def test_a_refused_step_or_a_failing_policy_loses_no_rows():
    env, actions = Logged(ending=0), [5]
    buffer = SarsaBuffer(env, lambda _: actions[0])
    state = play(env, buffer, env.reset(seed=0)[0], 3)
    good = (state + 0, 0.0, False, False, {})
    for arguments, message in [
        ((state, 0, good[:4]), "whole tuple that env.step returned"),
        ((state, 2, good), "actions: row 0 holds 2"),
        (([state, state], 0, good), "observations has 2 rows, but there are 1 envs"),
        ((state, 0, (good[0], np.inf, *good[2:])), "the env's rewards: row 0 holds inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add(*arguments)
    with pytest.raises(ValueError, match="the policy's actions"):
        buffer.get()
    actions[0] = 1
    data = buffer.get()
    assert len(data) == 3
    assert_matches_log(data, [env])


def test_an_observation_that_the_step_overwrote_is_refused():
    env = Logged(reuse=True)
    with pytest.raises(ValueError, match=r"copied if the env reuses"):
        play(env, SarsaBuffer(env), env.reset()[0], 1)


def test_the_env_of_the_caller_stays_open():
    env = gym.Wrapper(Logged())
    env.close, metadata = lambda: pytest.fail("closed"), dict(env.metadata)
    collect(sign, env, 5)
    assert env.metadata == metadata
