"""Toy problems, and checks that several test files share."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_neural_td import NeuralTDCritic, Transitions

LINE = spaces.Box(-1, 1, (1,))
PLANE = spaces.Box(-1, 1, (2,))
TWO = spaces.Discrete(2)
IMAGE = spaces.Box(0, 255, (12, 10, 3), np.uint8)
OBSERVATION_SPACES = {
    "box": PLANE,
    "scalar": spaces.Box(-1, 1, ()),
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "integers": spaces.Box(-3, 3, (2,), np.int32),
    "discrete": spaces.Discrete(4, start=-1),
    "multi-discrete": spaces.MultiDiscrete([3, 2], start=[1, 0]),
    "multi-binary": spaces.MultiBinary(3),
    "dict": spaces.Dict(position=LINE, room=spaces.Discrete(3)),
    "tuple": spaces.Tuple([spaces.Discrete(3), PLANE]),
    "nested": spaces.Tuple([spaces.Dict(a=LINE, b=spaces.Tuple([TWO, TWO])), spaces.MultiBinary(2)]),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=1),
    "box": spaces.Box(-2, 2, (2,)),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(2),
}


class Logged(gym.Env):
    """
    Random observations, endings and rewards. It logs each step under its reward, which no other step has.

    :param reuse: Write every observation into the same array
    :param spoil: ("observation", "reward" or "reset", a number of steps): emit NaN there from that step on
    """

    def __init__(self, observation_space=PLANE, action_space=TWO, limit=5, ending=0.15, reuse=False, spoil=None):
        self.observation_space, self.action_space = observation_space, copy.deepcopy(action_space)
        self.limit, self.ending, self.spoil = limit, ending, spoil
        self.source, self.array = copy.deepcopy(observation_space), observation_space.sample() if reuse else None
        self.log = {}

    def _spoiled(self, what):
        return self.spoil is not None and self.spoil[0] == what and len(self.log) >= self.spoil[1]

    def _observe(self, what):
        self.state = self.source.sample() * np.nan if self._spoiled(what) else self.source.sample()
        if self.array is None:
            return copy.deepcopy(self.state)
        self.array[:] = self.state
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.source.seed(int(self.np_random.integers(2**31)))
        self.clock, self.previous = 0, {}
        return self._observe("reset"), {}

    def step(self, action):
        self.clock += 1
        reward = np.nan if self._spoiled("reward") else float(np.float32(self.np_random.normal()))
        entry = {"observations": self.state, "actions": np.copy(action), "following": None}
        observation = self._observe("observation")
        entry |= {"terminated": self.np_random.random() < self.ending, "truncated": self.clock == self.limit}
        self.previous["following"] = reward
        self.log[reward] = self.previous = entry | {"next_observations": self.state}
        return observation, reward, entry["terminated"], entry["truncated"], {}


class Masked(Logged):
    """The sign of the first input decides which of the two actions is allowed."""

    def action_masks(self):
        return np.arange(2) == (self.state[0] > 0)


def pick(batch, row):
    if isinstance(batch, dict):
        return {key: pick(part, row) for key, part in batch.items()}
    return tuple(pick(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def assert_matches_log(data, envs):
    """Every row is a logged step, none comes twice, and each is linked to the step that the env took next."""
    log = {reward: entry for env in envs for reward, entry in env.log.items()}
    rows, successors = {float(reward): row for row, reward in enumerate(data.rewards)}, data.next_steps()
    assert len(rows) == len(data)
    for reward, row in rows.items():
        entry = log[reward]
        for name in ("observations", "actions", "next_observations", "terminated"):
            np.testing.assert_equal(pick(getattr(data, name), row), entry[name], err_msg=f"{name}, row {row}")
        assert entry["terminated"] or data.truncated[row] == entry["truncated"]
        assert successors[row] == rows.get(entry["following"], -1)
        if successors[row] >= 0 and data.next_actions is not None:
            np.testing.assert_equal(data.next_actions[row], log[entry["following"]]["actions"])


def decay(n_steps=50, n_envs=8, seed=0):
    """
    Fields of ``Transitions``, step by step: s' = 0.8 s + noise in the plane, r = s[0] + a / 2, and a is a fair coin.

    At γ = 0.9, V(s) = s[0] / 0.28 + 2.5 and Q(s, a) = V(s) + a / 2 - 1 / 4.
    """
    rng = np.random.default_rng(seed)
    states = rng.normal(0, 0.2, (n_steps + 1, n_envs, 2))
    for t in range(n_steps):
        states[t + 1] += 0.8 * states[t]
    states, actions = states.reshape(-1, 2).astype(np.float32), rng.integers(2, size=(n_steps + 1) * n_envs)
    return {
        "observations": states[:-n_envs].copy(),
        "actions": actions[:-n_envs].copy(),
        "rewards": states[:-n_envs, 0] + actions[:-n_envs] / 2,
        "next_observations": states[n_envs:].copy(),
        "next_actions": actions[n_envs:].copy(),
        "terminated": np.zeros(n_steps * n_envs, bool),
    }


def decay_values(observations, actions=0.5):
    return observations[:, 0] / 0.28 + 2.25 + actions / 2


def one_step(observations, rewards, actions=None):
    """Episodes of one step, whose values are their rewards."""
    return Transitions(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=observations,
        next_actions=actions,
        terminated=np.ones(len(rewards)),
    )


def small_critic(observation_space=PLANE, action_space=TWO, gamma=0.9, seed=0, **options):
    return NeuralTDCritic(observation_space, action_space, gamma, seed, **{"width": 64, "max_updates": 20_000} | options)


def relative_error(values, truth):
    return np.sqrt(np.mean((values - truth) ** 2)) / np.std(truth)


def assert_same_state(first, second):
    th.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
