"""Tiny tasks with known values, for the algorithms' tests."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

UNIT, PICTURE = spaces.Box(-1, 1, (1,)), spaces.Box(0, 255, (1, 8, 8), np.uint8)


class Steady(gym.Env):
    """Random observations and the same reward at every step, so V = reward / (1 - gamma)."""

    def __init__(self, observation_space=UNIT, action_space=UNIT, reward=1.0, breaks_at=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.reward, self.breaks_at, self.t = reward, breaks_at, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), np.nan if self.t == self.breaks_at else self.reward, False, False, {}

    def action_masks(self):
        return np.arange(self.action_space.n) > 0


class Flip(gym.Env):
    """Two observations in turn, of which the second pays 1. So V = (gamma, 1) / (1 - gamma²)."""

    def __init__(self, observation_space=UNIT, action_space=UNIT, shown=([-0.5], [0.5])):
        self.observation_space, self.action_space, self.shown = observation_space, action_space, shown

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.shown[0], {}

    def step(self, action):
        reward, self.state = float(self.state), 1 - self.state
        return self.shown[self.state], reward, False, False, {}


class Guess(gym.Env):
    """One step paying ``scale * (s - (a - s)²)`` for s in [-1, 1], shown as ``100 + 20 s``. Discrete a is -1, 0 or 1."""

    observation_space = spaces.Box(80, 120, (1,))

    def __init__(self, action_space=UNIT, scale=1.0):
        self.action_space, self.scale = action_space, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s = self.np_random.uniform(-1, 1)
        return np.float32([100 + 20 * self.s]), {}

    def step(self, action):
        a = float(np.sum(action)) - isinstance(self.action_space, spaces.Discrete)
        return np.float32([100]), self.scale * (self.s - (a - self.s) ** 2), True, False, {}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.linear = th.nn.Linear(spaces.flatdim(observation_space), 3)

    def forward(self, observations):
        return self.linear(observations.flatten(1))


def steady(n_envs=2, limit=10, **kwargs):
    return make_vec_env(lambda: gym.wrappers.TimeLimit(Steady(**kwargs), limit), n_envs, seed=0)


def flip(n_envs=2, **kwargs):
    return make_vec_env(lambda: gym.wrappers.TimeLimit(Flip(**kwargs), 9), n_envs, seed=0)


def guess(n_envs=4, **kwargs):
    return make_vec_env(lambda: Guess(**kwargs), n_envs, seed=0)


def same(first, second):
    """Whether two state dicts are bit-identical."""
    return first.keys() == second.keys() and all((first[name] == second[name]).all() for name in first)


class Hook(BaseCallback):
    def __init__(self, step=None, rollout_end=None):
        super().__init__()
        self.step, self.rollout_end = step, rollout_end

    def _on_step(self):
        return self.step is None or self.step(self) is not False

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self)


def values(model, obs):
    with th.no_grad():
        return model.policy.predict_values(model.policy.obs_to_tensor(obs)[0]).numpy()[:, 0]
