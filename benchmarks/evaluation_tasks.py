"""Policies whose values are known, and other policies to log data with."""

import copy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.vector.utils import batch_space

from benchmarks.tabular import Table, TablePolicy
from benchmarks.tasks import GAMMA


class Regulator(gym.vector.VectorEnv):
    """A noisy double integrator with quadratic costs, whose value under a linear Gaussian policy has a closed form."""

    A, B, NOISE, LIMIT = np.array([[1.0, 0.2], [0.0, 1.0]]), np.array([0.0, 0.2]), 0.05, 40

    def __init__(self, num_envs: int = 32) -> None:
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.single_action_space = gym.spaces.Box(-100, 100, (1,), np.float64)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, self.np_random.normal(size=(self.num_envs, 2))
        return self.x, {}

    def step(self, actions):
        never = np.zeros(self.num_envs, bool)
        if self.time == self.LIMIT:
            return self.reset()[0], np.zeros(self.num_envs), never, never, {}
        rewards = -np.sum(self.x**2, axis=1) - 0.5 * actions[:, 0] ** 2
        self.x = self.x @ self.A.T + actions * self.B + self.NOISE * self.np_random.normal(size=self.x.shape)
        self.time += 1
        return self.x, rewards, never, never | (self.time == self.LIMIT), {}


@dataclass
class Linear:
    """a = -gain · x + noise."""

    gain: tuple[float, float] = (0.8, 1.5)
    noise: float = 0.5

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        mean = -(observation @ self.gain)[:, None]
        return mean + (not deterministic) * self.noise * np.random.normal(size=mean.shape), None

    def value(self, gamma: float, horizon: int) -> float:
        """On ``Regulator``, by following the state's covariance."""
        gain, b, covariance, total = np.array(self.gain), Regulator.B, np.eye(2), 0.0
        closed = Regulator.A - np.outer(b, gain)
        for t in range(horizon):
            total -= gamma**t * (np.trace(covariance) + 0.5 * (gain @ covariance @ gain + self.noise**2))
            covariance = closed @ covariance @ closed.T + self.noise**2 * np.outer(b, b) + Regulator.NOISE**2 * np.eye(2)
        return total


def table_value(table: Table, probabilities: np.ndarray, horizon: int) -> float:
    """The exact discounted return of the first ``horizon`` steps."""
    v = np.zeros(table.shape[0])
    for _ in range(horizon):
        v = np.sum(probabilities * (table.rewards + table.gamma * table.moves @ v).reshape(table.shape), axis=1)
    return float(table.env.unwrapped.initial_state_distrib @ v)


class Reporting(gym.Wrapper):
    """A toy-text env whose info counts the steps that stall in their state, and calls a last reward above 0 a success."""

    def step(self, action):
        before = self.unwrapped.s
        state, reward, terminated, truncated, _ = self.env.step(action)
        return state, reward, terminated, truncated, {"stalls": state == before, "is_success": reward > 0}


def table_figures(table: Table, probabilities: np.ndarray) -> dict[str, float]:
    """The exact figures of ``Reporting``, within the env's time limit."""
    outcomes, limit = table.env.unwrapped.P, table.env.spec.max_episode_steps
    terms = {
        "episode_return": lambda state, following, reward: reward,
        "episode_length": lambda state, following, reward: 1,
        "is_success": lambda state, following, reward: reward > 0,
        "stalls": lambda state, following, reward: state == following,
    }
    figures = {"value": table_value(table, probabilities, limit)}
    for figure, term in terms.items():
        summed = copy.copy(table)
        summed.gamma = 1.0
        summed.rewards = np.array(
            [sum(p * term(s, following, r) for p, following, r, _ in outcomes[s][a]) for s, a in np.ndindex(table.shape)]
        )
        figures[figure] = table_value(summed, probabilities, limit)
    return figures


def native_cartpole_figures(policy: Any, n: int) -> dict[str, float]:
    """The mean figures of n episodes of Gymnasium's batched CartPole, by a plain loop."""
    env, lengths, alive = gym.make_vec("CartPole-v1", n), np.zeros(n), np.ones(n, bool)
    observations = env.reset(seed=0)[0]
    while alive.any():
        actions = np.zeros(n, int)
        actions[alive] = policy.predict(observations[alive])[0]
        observations, _, terminated, truncated, _ = env.step(actions)
        lengths += alive
        alive &= ~(terminated | truncated)
    return {
        "episode_return": lengths.mean(),
        "episode_length": lengths.mean(),
        "value": np.mean(1 - GAMMA**lengths) / (1 - GAMMA),
    }


@dataclass
class Exact:
    """:param value: With no time limit"""

    env: Any
    policy: Any
    logger: Any
    gamma: float
    value: float


def exact_task(name: str) -> Exact:
    """The "Regulator", or a toy-text env with an ε-greedy policy. Its logger is more random."""
    if name == "Regulator":
        return Exact(Regulator(), Linear(), Linear((0.5, 1.0), 1.0), 0.95, Linear().value(0.95, 2000))
    table = Table(name)
    chances = table.epsilon_greedy(0.1)
    return Exact(name, TablePolicy(chances), TablePolicy(table.epsilon_greedy(0.4)), GAMMA, table_value(table, chances, 3000))


@dataclass
class Sloppy:
    """Another policy, but with a uniformly random action at a share of the steps."""

    policy: Any
    space: Any
    rate: float = 0.3

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        actions = self.policy.predict(observation, deterministic=deterministic)[0]
        if isinstance(self.space, gym.spaces.Discrete):
            random = np.random.randint(self.space.n, size=actions.shape)
        else:
            random = np.random.uniform(self.space.low, self.space.high, actions.shape).astype(actions.dtype)
        chosen = np.random.random(len(actions)) < self.rate
        actions[chosen] = random[chosen]
        return actions, None


def endless_value(policy: Any, env_id: str, n: int, deterministic: bool = False, starts: Any = None) -> tuple[float, float]:
    """
    The mean discounted return of n episodes of CartPole or Pendulum with no time limit, and its standard error.

    :param starts: First observations to go through evenly, in place of the env's own
    """
    n_starts = 1 if starts is None else len(starts)
    if starts is not None:
        starts = np.tile(starts, (n // n_starts, 1)).astype(float)
        n = len(starts)
    if env_id == "Pendulum-v1":  # its dynamics take a batch as they are
        pendulum = PendulumEnv()
        pendulum.state = np.random.default_rng(0).uniform([-np.pi, -1], [np.pi, 1], (n, 2)).T
        if starts is not None:
            pendulum.state = np.array([np.arctan2(starts[:, 1], starts[:, 0]), starts[:, 2]])
        observations = pendulum._get_obs().T
    else:
        env = gym.make_vec(env_id, n, max_episode_steps=10**6)
        observations = env.reset(seed=0)[0]
        if starts is not None:
            observations, env.state = starts, starts.T.copy()
    returns, alive = np.zeros(n), np.ones(n, bool)
    for t in range(900):
        actions = policy.predict(observations, deterministic=deterministic)[0]
        observations, rewards, ended = (
            (np.transpose(x) for x in pendulum.step(actions.T)[:3]) if env_id == "Pendulum-v1" else env.step(actions)[:3]
        )
        returns += GAMMA**t * rewards * alive
        if not (alive := alive & ~ended).any():
            break
    by_start = returns.reshape(-1, n_starts)
    return float(returns.mean()), float(np.sqrt(by_start.var(0).mean() / n))
