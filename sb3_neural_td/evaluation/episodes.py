"""Whole episodes within a budget of steps."""

import copy
import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.collect import Runner
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import concatenate, take

#: An episode is cut once γ^t is below this, which is how envs that never end are handled
NEGLIGIBLE = 1e-4
MIN_EPISODES = 4


@dataclass(frozen=True)
class Episodes:
    """
    All the steps that were run. Each array has one entry a row.

    :param numbers: The row's episode, in order of starting, or -1 for a step that is good only for training a critic
    :param times: t within the episode
    :param masks: The action masks, for a policy that takes them
    """

    data: Transitions
    numbers: np.ndarray
    times: np.ndarray
    masks: Any

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1


def join(parts: list[Episodes]) -> Episodes:
    if len(parts) == 1:
        return parts[0]
    columns = {field.name: concatenate([getattr(part.data, field.name) for part in parts]) for field in fields(Transitions)}
    sizes = [len(part.data) for part in parts]
    columns["successors"] += np.repeat(np.cumsum(sizes) - sizes, sizes) * (columns["successors"] >= 0)
    return Episodes(Transitions(**columns), *concatenate([(part.numbers, part.times, part.masks) for part in parts]))


class _Ledger:
    """
    Decides which episodes count. That is settled as each one starts, and each is then run to its end.

    Keeping those that happen to finish within the budget would favour short ones.
    """

    def __init__(self, n_envs: int, n_steps: int, horizon: float) -> None:
        self.n_steps, self.horizon = n_steps, horizon
        self.numbers, self.times = np.full(n_envs, -1, np.int32), np.zeros(n_envs, np.int32)
        self.n_started = self.all_steps = self.longest = 0

    def wants_more(self) -> bool:
        """Whether the budget has room for most of another long episode, during which all the envs are stepped."""
        return self.n_started < MIN_EPISODES or self.all_steps + 0.75 * len(self.times) * self.longest < self.n_steps

    def start(self, envs: np.ndarray) -> None:
        self.times[envs] = 0
        if self.wants_more():
            self.numbers[envs] = self.n_started + np.arange(len(envs))
            self.n_started += len(envs)

    def advance(self, kept: np.ndarray, done: np.ndarray) -> None:
        self.times += kept
        self.all_steps += int(kept.sum())
        self.longest = max(self.longest, int(self.times[self.numbers >= 0].max()))
        self.numbers[done | (self.times >= self.horizon)] = -1
        self.start(np.flatnonzero(done))
        if self.all_steps > 10 * max(self.n_steps, 1000 * len(self.times), 10_000):
            raise ValueError(
                f"An episode has not ended after {self.times.max():,} steps, and its rewards still count: "
                "use a smaller gamma, a time limit or a larger n_steps"
            )


def run_episodes(runner: Runner, n_steps: int, gamma: float, progress: Any) -> Episodes:
    """Run about ``n_steps`` steps from a freshly reset ``runner``, and leave it reset."""
    horizon = math.inf if gamma == 1 else math.ceil(math.log(NEGLIGIBLE) / math.log(max(gamma, NEGLIGIBLE)))
    ledger, waves = _Ledger(runner.buffer.n_envs, n_steps, horizon), []
    while ledger.wants_more():
        ledger.start(np.arange(runner.buffer.n_envs))
        labels = []
        while ledger.numbers.max() >= 0:
            labels.append((ledger.numbers.copy(), ledger.times.copy(), runner.masks))
            record = runner.step()
            ledger.advance(record["kept"], record["kept"] & (record["terminated"] | record["truncated"]))
            progress.update(int(record["kept"].sum()))
        data = runner.buffer.get()
        waves.append(Episodes(data, *take(concatenate(labels), runner.buffer.kept.ravel())))
        runner.reset()
    return join(waves)


def explore(runner: Runner, n_steps: int, rate: float, seed: int, progress: Any) -> Episodes:
    """Steps in which a random action replaces the policy's with probability ``rate``. Each a' is still the policy's."""
    space, rng, labels = seeded_copy(runner.policy.action_space, seed), np.random.default_rng(seed), []
    while len(runner.buffer) < n_steps:
        actions = runner.policy(runner.observations, runner.masks)
        labels.append((actions.copy(), runner.masks))
        for env in np.flatnonzero(rng.random(len(actions)) < rate):
            actions[env] = random_action(space, take(runner.masks, env))
        progress.update(int(runner.step(actions)["kept"].sum()))
    data = runner.buffer.get()
    intended, masks = take(concatenate(labels), runner.buffer.kept.ravel())
    next_actions, linked = data.next_actions.copy(), data.successors >= 0
    next_actions[linked] = intended[data.successors[linked]]
    runner.reset()
    return Episodes(replace(data, next_actions=next_actions), np.full(len(data), -1), np.zeros(len(data), int), masks)


def seeded_copy(space: spaces.Space, seed: int) -> spaces.Space:
    space = copy.deepcopy(space)
    space.seed(seed)
    return space


def random_action(space: Any, mask: np.ndarray | None) -> Any:
    """A uniform draw among the actions that a mask in sb3-contrib's layout allows."""
    if mask is None:
        return space.sample()
    allowed = mask.astype(np.int8).ravel()
    if isinstance(space, spaces.MultiDiscrete):
        return space.sample(tuple(np.split(allowed, np.cumsum(space.nvec)[:-1])))
    if isinstance(space, spaces.MultiBinary):  # Gymnasium reads 0 and 1 as forced, and 2 as free
        return space.sample(allowed[1::2] + allowed[::2] * allowed[1::2])
    return space.sample(allowed)


def sample_starts(runner: Runner, n: int) -> tuple[Any, Any]:
    """At least n first observations, and their masks."""
    drawn = []
    for _ in range(-(-n // runner.buffer.n_envs)):
        runner.reset()
        drawn.append((runner.observations, runner.masks))
    return concatenate(drawn)
