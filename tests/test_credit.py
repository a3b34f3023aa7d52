"""``gae_lambda`` follows the data: short where later TD errors say nothing about an action, and long where they do."""

from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_neural_td import A2C, PPO, NeuralTDCritic, Transitions
from sb3_neural_td.training.credit import missed_by_short_trace
from tests.toys import PICTURE, UNIT, Hook, steady

N_STEPS, N_ENVS = 64, 8


class Delayed(gym.Env):
    """Action 1 costs 0.5 now, and pays 1 after ``delay`` steps. Nothing shows what is on its way."""

    observation_space = UNIT
    action_space = spaces.Discrete(2)

    def __init__(self, delay):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pending = deque([0] * self.delay)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.pending.append(int(action))
        reward = self.pending.popleft() - 0.5 * action + 0.1 * self.np_random.standard_normal()
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), reward, False, False, {}


def delayed(delay):
    return make_vec_env(lambda: gym.wrappers.TimeLimit(Delayed(delay), 200), N_ENVS, seed=0)


def rollouts(reward_of, draw, n=20):
    """Random observations, and rewards that depend on the (steps, envs) observations and actions."""
    rng = np.random.default_rng(0)
    for _ in range(n):
        states = rng.uniform(-1, 1, (N_STEPS + 1, N_ENVS))
        actions = draw(rng, states[:-1])
        yield Transitions(
            observations=states[:-1].reshape(-1, 1),
            next_observations=states[1:].reshape(-1, 1),
            actions=actions.ravel(),
            rewards=(reward_of(states[:-1], actions) + 0.3 * rng.standard_normal(actions.shape)).ravel(),
            terminated=np.zeros(actions.size, bool),
        )


def normal(rng, states):
    return states + rng.standard_normal(states.shape)


def late(rewards):
    return np.roll(rewards, 6, axis=0)


def test_what_a_short_trace_misses_is_the_difference_of_two_sums():
    errors, successors = np.array([1.0, 2, 4, 8]), np.array([1, 2, -1, -1])
    expected = [0.5 * 0.15 * 2 + 0.25 * (0.95**2 - 0.8**2) * 4, 0.5 * 0.15 * 4, 0, 0]
    assert missed_by_short_trace(errors, np.full(4, 0.5), successors) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reward_of", "draw", "is_delayed"),
    [
        (lambda s, a: a, normal, False),
        (lambda s, a: late(a), normal, True),
        (lambda s, a: late((a - s) * s), normal, True),  # the effect is 0 on average over the states
        (lambda s, a: late(a / 1e4), lambda rng, s: 1e4 * normal(rng, s), True),
        (lambda s, a: late(a == 1), lambda rng, s: rng.integers(3, size=s.shape), True),  # not linear in the code
    ],
)
def test_auto_is_long_only_if_actions_have_late_effects(reward_of, draw, is_delayed):
    critic = NeuralTDCritic(UNIT, gamma=0.95, seed=0, width=64, updates_per_step=5)
    chosen = []
    for data in rollouts(reward_of, draw):
        critic.update(data)
        advantages = critic.advantages(data, "auto")
        chosen.append(critic.gae_lambda)
    assert min(chosen[:7]) >= 0.95
    assert np.mean(chosen[10:]) > 0.95 if is_delayed else np.mean(chosen[10:]) < 0.85
    np.testing.assert_array_equal(advantages, critic.advantages(data, critic.gae_lambda))


def test_auto_needs_actions():
    data = Transitions(observations=[[0.0]], next_observations=[[1.0]], rewards=[1], terminated=[True])
    with pytest.raises(ValueError, match="needs the actions"):
        NeuralTDCritic(UNIT).advantages(data, "auto")


@pytest.mark.parametrize(("algorithm", "delay"), [(PPO, 6), (A2C, 4)])
def test_a_hidden_delay_gets_a_long_trace_and_is_learned(algorithm, delay):
    model = algorithm("MlpPolicy", delayed(delay), seed=0).learn(10_000, log_interval=None)
    assert model.logger.name_to_value["train/gae_lambda"] >= 0.97
    assert model.rollout_buffer.actions.mean() > 0.7  # a trace of 0.8 would see a loss: 0.8 ** 4 < 0.5


def test_the_buffer_uses_the_logged_lambda():
    used = []

    def check(hook):
        buffer = hook.model.rollout_buffer
        errors = buffer.rewards[:-1] + 0.99 * buffer.values[1:] - buffer.values[:-1]
        goes_on = buffer.episode_starts[1:] == 0
        slope = np.polyfit(buffer.advantages[1:][goes_on], (buffer.advantages[:-1] - errors)[goes_on], 1)[0]
        used.append(hook.logger.name_to_value["train/gae_lambda"])
        assert slope == pytest.approx(0.99 * used[-1], abs=1e-3)

    PPO("MlpPolicy", delayed(0), n_epochs=1, seed=0).learn(8192, Hook(rollout_end=check))
    assert used[0] == 0.95 and min(used) < 0.9


def test_a_lambda_that_the_script_gives_is_kept(tmp_path):
    model = PPO("MlpPolicy", steady())
    model.save(tmp_path / "model")
    assert model.chooses_gae_lambda and PPO.load(tmp_path / "model").chooses_gae_lambda
    assert not PPO.load(tmp_path / "model", gae_lambda=0.95).chooses_gae_lambda
    stable_baselines3.A2C("MlpPolicy", steady()).save(tmp_path / "stock")
    assert not A2C.load(tmp_path / "stock").chooses_gae_lambda
    assert A2C.load(tmp_path / "stock", steady(), gae_lambda="auto").learn(10).chooses_gae_lambda
    assert not PPO("MlpPolicy", steady(observation_space=PICTURE)).chooses_gae_lambda
    model.rollout_buffer.gae_lambda = 0.9
    assert not model.chooses_gae_lambda
    given = PPO("MlpPolicy", steady(), gae_lambda=0.95).learn(1)
    assert "train/gae_lambda" not in given.logger.name_to_value
