"""Random rows of a replay buffer, each with the rewards of the steps that follow it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from stable_baselines3.common import buffers

from sb3_neural_td.core.simd import compiled
from sb3_neural_td.defaults import REPLAY
from sb3_neural_td.encoding.arrays import Tree, as_array, as_column, as_flags, as_tree, leaves, n_rows, take, tree_map

#: Buffers whose arrays are read directly. Any other class is asked for samples, because it may relabel or weigh them.
PLAIN_BUFFERS = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)
#: The keys of plain arrays, as ``Transitions`` names them. "truncated" may be given too.
ARRAY_NAMES = ("observations", "actions", "rewards", "next_observations", "terminated")

type Follows = Callable[[Tree, np.ndarray], np.ndarray]


class Batch(NamedTuple):
    """
    Rows whose targets are ``rewards + discounts * V(next_observations)``.

    :param mean_rewards: The reward of one of a row's steps, on average
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    next_observations: Tree
    mean_rewards: np.ndarray


@dataclass(frozen=True)
class Trace:
    """
    How the steps after a row are summed.

    :param length: The most steps. A fraction is the chance of one more.
    :param largest_reward: Each reward is cut to ± this
    :param follows: Says of each (s, a) whether the policy takes a. If given, a trace ends before a step that it does not.
    """

    length: float
    gamma: float
    largest_reward: float = np.inf
    follows: Follows | None = None


class ReplayRows(ABC):
    """A view of a buffer as it is now. It holds ``size`` rows, and has room for ``capacity``."""

    size: int
    capacity: float
    #: The place after the newest row
    end: int

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator, trace: Trace, n_newest: int = 0) -> Batch:
        """Random rows. The first ``n_newest`` are the newest ones, up to ``count_new``."""

    @abstractmethod
    def count_new(self, earlier_end: int) -> int:
        """How many rows are known to have come since ``end`` was at that place."""

    @abstractmethod
    def draw_observations(self, n: int, rng: np.random.Generator) -> Tree: ...

    @abstractmethod
    def stored_rewards(self) -> np.ndarray: ...

    @abstractmethod
    def terminated_share(self, n: int) -> float:
        """Of the episodes that ended in the latest ``n`` rows, the share that terminated and did not meet a time limit."""

    @abstractmethod
    def is_flat(self) -> bool:
        """Whether all the rewards are equal, and no episode has terminated."""


@dataclass
class Ring(ReplayRows):
    """
    Flat arrays that were filled step by step, and env by env within a step.

    :param next_observations: None if they are the observations of the following step
    :param ends: Says which of the rows at some places terminated, and which met a time limit
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Tree | None
    ends: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    size: int
    capacity: float
    end: int
    n_envs: int = 1

    def _places(self, ages: np.ndarray) -> np.ndarray:
        """Where the rows are that have so many newer ones."""
        return (self.end - 1 - ages) % len(self.rewards)

    def _draw_ages(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Some from all the rows and the others from the recent ones, in random order."""
        n_recent = min(self.size, max(REPLAY.recent_part * self.size, REPLAY.fewest_recent))
        chances = rng.random((2, n))
        return (chances[0] * np.where(chances[1] < REPLAY.recent_share, n_recent, self.size)).astype(np.int64)

    def draw_observations(self, n: int, rng: np.random.Generator) -> Tree:
        return take(self.observations, self._places(self._draw_ages(n, rng)))

    def draw(self, n: int, rng: np.random.Generator, trace: Trace, n_newest: int = 0) -> Batch:
        ages = self._draw_ages(n, rng)
        ages[:n_newest] = np.arange(n_newest)
        first = self._places(ages)
        lengths = (trace.length + rng.random(n)).astype(np.int64)
        last = first
        going_on = np.ones(n, bool)
        rewards = self._rewards(first, trace)
        discounts = np.full(n, trace.gamma)
        weights = np.ones(n)
        for step in range(1, lengths.max()):
            ages = ages - self.n_envs
            following = self._places(ages)
            going_on &= (step < lengths) & (ages >= 0)
            self._keep_linked(going_on, last, following)
            if trace.follows is not None and going_on.any():
                steps = following[going_on]
                going_on[going_on] = trace.follows(take(self.observations, steps), self.actions[steps])
            last = np.where(going_on, following, last)
            weight = going_on * discounts
            rewards += weight * self._rewards(last, trace)
            weights += weight
            discounts[going_on] *= trace.gamma
        discounts[self.ends(last)[0]] = 0
        if self.next_observations is None:
            next_observations = take(self.observations, (last + self.n_envs) % len(self.rewards))
        else:
            next_observations = take(self.next_observations, last)
        return Batch(
            take(self.observations, first), self.actions[first], rewards, discounts, next_observations, rewards / weights
        )

    def count_new(self, earlier_end: int) -> int:
        return min((self.end - earlier_end) % len(self.rewards), self.size)

    def _rewards(self, places: np.ndarray, trace: Trace) -> np.ndarray:
        return cut_rewards(self.rewards[places].astype(np.float64), trace.largest_reward)

    def _keep_linked(self, going_on: np.ndarray, places: np.ndarray, following: np.ndarray) -> None:
        """Clear ``going_on`` where the episode ended, or where the following row starts elsewhere, as after a reset."""
        terminated, truncated = self.ends(places)
        going_on &= ~(terminated | truncated)
        if self.next_observations is not None:
            for ends, starts in zip(leaves(self.next_observations), leaves(self.observations), strict=True):
                if ends.dtype == starts.dtype and ends.flags.c_contiguous and starts.flags.c_contiguous:
                    _keep_equal(going_on, _as_bytes(ends), places, _as_bytes(starts), following)
                else:
                    equal = ends[places].astype(np.float32) == starts[following].astype(np.float32)
                    going_on &= equal.reshape(len(places), -1).all(1)

    def stored_rewards(self) -> np.ndarray:
        return self.rewards if self.size > self.end else self.rewards[: self.end]

    def terminated_share(self, n: int) -> float:
        terminated, truncated = self.ends(self._places(np.arange(min(n, self.size))))
        return float(terminated.sum() / max((terminated | truncated).sum(), 1))

    def is_flat(self) -> bool:
        rewards = self.stored_rewards()
        return bool((rewards == rewards[0]).all()) and not self.terminated_share(self.size)


def cut_rewards(rewards: np.ndarray, largest: float) -> np.ndarray:
    """Finite rewards within ±``largest``. The others stay as they are, to be refused."""
    return np.where(np.isfinite(rewards), rewards.clip(-largest, largest), rewards)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).view(np.uint8)


@compiled
def _keep_equal(kept: np.ndarray, first: np.ndarray, rows: np.ndarray, second: np.ndarray, others: np.ndarray) -> None:
    """Clear ``kept`` where ``first[rows]`` and ``second[others]`` differ, without copying them."""
    for i in range(len(kept)):
        if kept[i]:
            one, other = first[rows[i]], second[others[i]]
            difference = np.uint8(0)
            for at in range(len(one)):
                difference |= one[at] ^ other[at]
            kept[i] = difference == 0


class _RawUnits:
    """Stands in for ``VecNormalize`` in ``sample``, so that a buffer cuts each step's reward wherever it would scale it."""

    def __init__(self, largest_reward: float) -> None:
        self.largest_reward = largest_reward

    def normalize_obs(self, observations: Tree) -> Tree:
        return observations

    def normalize_reward(self, rewards: np.ndarray) -> np.ndarray:
        return cut_rewards(rewards, self.largest_reward)


class SampledBuffer(ReplayRows):
    """A buffer with its own way of sampling, such as ``HerReplayBuffer``. Its rows are as long as it makes them."""

    def __init__(self, buffer: buffers.ReplayBuffer) -> None:
        self.buffer = buffer
        self.size = buffer.size() * buffer.n_envs
        self.capacity = buffer.buffer_size * buffer.n_envs
        self.end = buffer.pos * buffer.n_envs

    def count_new(self, earlier_end: int) -> int:
        return 0

    def draw(self, n: int, rng: np.random.Generator, trace: Trace, n_newest: int = 0) -> Batch:
        samples = self.buffer.sample(n, env=_RawUnits(trace.largest_reward))  # type: ignore[arg-type]
        given = getattr(samples, "discounts", None)
        fields = (samples.observations, samples.actions, samples.rewards, samples.dones, given, samples.next_observations)
        order = rng.permutation(len(samples.rewards))  # HER puts its relabelled rows last
        observations, actions, rewards, dones, discounts, next_observations = tree_map(
            lambda tensor: as_array(tensor, "The replay buffer's samples")[order], fields
        )
        rewards = rewards.ravel().astype(np.float64)
        discounts = (1 - dones.ravel()) * np.float64(trace.gamma if discounts is None else discounts.ravel())
        return Batch(observations, actions, rewards, discounts, next_observations, rewards)

    def draw_observations(self, n: int, rng: np.random.Generator) -> Tree:
        return tree_map(lambda tensor: as_array(tensor, "observations"), self.buffer.sample(n).observations)

    def stored_rewards(self) -> np.ndarray:
        return self.buffer.rewards[: self.buffer.size()].ravel()

    def terminated_share(self, n: int) -> float:
        return 0.0

    def is_flat(self) -> bool:
        return False  # its samples may have other rewards


def buffer_rows(buffer: buffers.ReplayBuffer) -> ReplayRows:
    """The rows of an SB3 buffer."""
    if type(buffer) not in PLAIN_BUFFERS or "sample" in vars(buffer):
        return SampledBuffer(buffer)

    def flat(tree: Tree) -> Tree:
        return tree_map(lambda array: array.reshape(-1, *array.shape[2:]), tree)

    def ends(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truncated = buffer.timeouts.ravel()[places] != 0
        return (buffer.dones.ravel()[places] != 0) & ~truncated, truncated

    shared = buffer.optimize_memory_usage
    # With shared memory, the oldest observation has been overwritten by the newest s'.
    capacity = (buffer.buffer_size - shared) * buffer.n_envs
    return Ring(
        observations=flat(buffer.observations),
        actions=flat(buffer.actions),
        rewards=flat(buffer.rewards),
        next_observations=None if shared else flat(buffer.next_observations),
        ends=ends,
        size=min(buffer.size() * buffer.n_envs, capacity),
        capacity=capacity,
        end=buffer.pos * buffer.n_envs,
        n_envs=buffer.n_envs,
    )


def array_rows(arrays: Mapping[str, object]) -> ReplayRows:
    """The rows of plain arrays, oldest first. Only the rows that are drawn are checked, so the cost is not their number."""
    unknown = sorted(arrays.keys() - {*ARRAY_NAMES, "truncated"})
    missing = [name for name in ARRAY_NAMES if arrays.get(name) is None]
    if missing or unknown:
        fault = f"{missing} are missing" if missing else f"{unknown} are unknown"
        raise ValueError(f"The arrays must have the keys {list(ARRAY_NAMES)}, and may have 'truncated'; {fault}")
    given = [name for name in (*ARRAY_NAMES, "truncated") if arrays.get(name) is not None]
    columns = {name: _as_tree(arrays[name], name) for name in given}
    size = len(columns["rewards"])
    for name, column in columns.items():
        if n_rows(column) != size:
            raise ValueError(f"{name} has {n_rows(column)} rows, but rewards has {size}")
    if size:
        as_column(columns["rewards"][:1], "rewards")

    def ends(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terminated = as_flags(columns["terminated"][places], "A sample of terminated")
        if "truncated" not in columns:
            return terminated, np.zeros(len(places), bool)
        return terminated, as_flags(columns["truncated"][places], "A sample of truncated")

    return Ring(
        observations=columns["observations"],
        actions=columns["actions"],
        rewards=columns["rewards"].reshape(size),
        next_observations=columns["next_observations"],
        ends=ends,
        size=size,
        capacity=np.inf,
        end=size,
    )


def _as_tree(column: object, name: str) -> Tree:
    if isinstance(column, list):
        return as_tree(column, name, len(column))
    return tree_map(lambda part: np.atleast_1d(as_array(part, name)), column)
