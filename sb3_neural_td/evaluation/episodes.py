"""Whole episodes within a budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from tqdm import tqdm

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.collect import USUAL_LENGTH
from sb3_neural_td.acting.pools import Step
from sb3_neural_td.acting.runner import Override, Runner
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import concatenate
from sb3_neural_td.evaluation.outcomes import Outcomes, Tally

#: In an env that has shown that its episodes need not end, one is cut once γ^t is below this
NEGLIGIBLE = 1e-4
#: The fewest episodes under a budget of steps, and the most that run before anything is known of their length
MIN_EPISODES = 4
#: An episode is taken to be endless after this many steps or more. The episodes that run share the budget's worth.
MIN_PATIENCE = 10_000
#: The steps that stand for the budget there, if it is one of episodes
USUAL_STEPS = 100_000
#: With γ = 1 an episode cannot be cut, so it is waited for this many times as long
UNDISCOUNTED_PATIENCE = 10
#: The copies of an env that are always worth making, and about how many calls of the policy cost as much as one more
FIRST_COPIES = 8
CALLS_PER_COPY = 16


@dataclass(frozen=True)
class Budget:
    """No more episodes are begun once either is used up."""

    n_steps: float = math.inf
    n_episodes: float = math.inf


@dataclass(frozen=True)
class Episodes:
    """
    The episodes of a policy, and the steps that were recorded. The arrays have one entry for each row of ``data``.

    :param situations: What the policy was shown
    :param numbers: The row's episode, or -1 for a step that is good only for training a critic
    :param times: t within the episode
    :param is_complete: Whether ``data`` has every step
    :param can_replay: Whether the policy can be asked again about a row
    """

    outcomes: Outcomes
    data: Transitions
    situations: Situations
    numbers: np.ndarray
    times: np.ndarray
    is_complete: bool
    can_replay: bool

    @classmethod
    def join(cls, runs: Sequence[Episodes]) -> Episodes:
        """Runs with different seeds, as one."""
        names = [field.name for field in fields(Transitions) if field.name != "midway"]
        columns = {name: concatenate([getattr(run.data, name) for run in runs]) for name in names}
        columns["successors"] = _renumber([run.data.successors for run in runs], [len(run.data) for run in runs])
        return cls(
            Outcomes.join([run.outcomes for run in runs]),
            Transitions(**columns),
            Situations(*concatenate([run.situations for run in runs])),
            _renumber([run.numbers for run in runs], [len(run.outcomes) for run in runs]),
            np.concatenate([run.times for run in runs]),
            all(run.is_complete for run in runs),
            all(run.can_replay for run in runs),
        )


def _renumber(parts: list[np.ndarray], sizes: list[int]) -> np.ndarray:
    """Join lists of places, each within a part of this size. -1 stays."""
    offsets = np.cumsum(sizes) - sizes
    return np.concatenate([np.where(part < 0, -1, part + offset) for part, offset in zip(parts, offsets, strict=True)])


class Ledger:
    """
    Runs episodes and decides which count. That is settled as each one begins, and each is then run to its end.

    Keeping those that happen to finish within the budget would favour short ones.

    :param on_step: Called after each step of the envs
    """

    def __init__(self, runner: Runner, gamma: float, metrics: Sequence[str], on_step: Callable[[], object] | None) -> None:
        self.runner = runner
        self.pool = runner.pool
        self.tally = Tally(self.pool.n_envs, gamma, metrics)
        self.on_step = on_step
        self.n_steps = 0
        self._keys: list[int] = []
        #: The episode that each env is in, or -1 if that does not count
        self._numbers = np.full(self.pool.n_envs, -1, np.int32)
        self._labels: list[np.ndarray] = []
        self._n_closed = 0
        self._counted_steps = 0
        #: The steps that were spent on finding out that episodes do not end. The budget does not pay for them.
        self._waited = 0
        self._longest = 0
        self._cut_at = math.inf

    @property
    def _n_running(self) -> int:
        return len(self._keys) - self._n_closed

    def run(self, budget: Budget, bar: tqdm) -> None:
        """Add episodes until all that were run so far have used up the budget. The bar counts episodes if that does."""
        while self._n_running or self._wants_more(budget):
            if not self._n_running and not self.pool.fresh.any():
                self.runner.refresh()
            if np.count_nonzero(self.pool.fresh):
                self._begin_episodes(budget)
            n_closed = self._n_closed
            step = self._step(self._numbers >= 0)
            self._close_episodes(step)
            self._cut_endless_episodes(budget)
            bar.update(len(step.envs) if budget.n_episodes == math.inf else self._n_closed - n_closed)

    def explore(self, n_steps: int, override: Override, bar: tqdm) -> None:
        """Make steps that belong to no episode, with other actions than the policy's."""
        n_envs = self.pool.n_envs
        if self.pool.can_idle:  # few enough to reach the late states too
            n_envs = int(np.clip(n_steps // (2 * (self.pool.time_limit or USUAL_LENGTH)), 1, n_envs))
        wanted = np.arange(self.pool.n_envs) < n_envs
        while self.n_steps < n_steps:
            for env in np.flatnonzero(self.pool.fresh & wanted).tolist():
                self.runner.begin(env)
            bar.update(len(self._step(wanted, override).envs))
        self.runner.refresh()

    def episodes(self) -> Episodes:
        recording = self.runner.recording()
        data = recording.data
        if self.tally.gamma == 1:  # past the time limit, an undiscounted value may be infinite
            data = replace(data, terminated=data.terminated | data.truncated)
        numbers, times = np.concatenate(self._labels, axis=1)
        is_complete = self.runner.recorder.is_complete
        return Episodes(self.outcomes(), data, recording.situations, numbers, times, is_complete, self.runner.can_replay)

    def outcomes(self) -> Outcomes:
        return self.tally.outcomes(self._keys, self.n_steps)

    def _step(self, wanted: np.ndarray, override: Override | None = None) -> Step:
        step = self.runner.step(wanted, override)
        numbers = self._numbers[step.envs]
        if self.runner.recorder.is_complete:
            self._labels.append(np.array([numbers, self.tally.times[step.envs]], np.int32))
        self.tally.add(step)
        self.n_steps += len(step.envs)
        self._counted_steps += int(np.count_nonzero(numbers >= 0))
        if self.on_step is not None:
            self.on_step()
        return step

    def _wants_more(self, budget: Budget) -> bool:
        n_begun = len(self._keys)
        if n_begun >= budget.n_episodes:
            return False
        if n_begun < MIN_EPISODES:
            return True
        spent = self.n_steps - self._waited
        if not self.pool.can_idle:  # room for most of another long episode, during which all the envs are stepped
            return spent + 0.75 * self.pool.n_envs * self._longest < budget.n_steps
        other_steps = spent - self._counted_steps
        return other_steps + (n_begun + 0.5) * self._expected_length() < budget.n_steps

    def _expected_length(self) -> float:
        """The steps of the episodes that still run count too, or the short ones that end first would set it."""
        limit = self.pool.time_limit or math.inf
        return min(self._counted_steps / self._n_closed, limit, self._cut_at) if self._n_closed else limit

    def _copies_worth_having(self, budget: Budget) -> float:
        """Making n copies costs in proportion to n, and the calls of the policy in proportion to the steps over n."""
        length = self._expected_length() if self._n_closed else max(self._longest, 1)
        n_steps = min(budget.n_steps, budget.n_episodes * length)
        return max(self.pool.n_made, FIRST_COPIES, math.sqrt(n_steps / CALLS_PER_COPY))

    def _begin_episodes(self, budget: Budget) -> None:
        n_copies = int(self._copies_worth_having(budget))
        for env in np.flatnonzero(self.pool.fresh[:n_copies]).tolist():
            if not self._wants_more(budget):
                return
            self._numbers[env] = len(self._keys)
            self._keys.append(self.runner.begin(env))
            self.tally.begin(env)

    def _close_episodes(self, step: Step) -> None:
        self._longest = max(self._longest, *self.tally.times[self._numbers >= 0].tolist())
        for row in step.over.nonzero()[0].tolist():
            env = step.envs[row]
            if self._numbers[env] >= 0:
                self.tally.close(env, self._numbers[env], step.infos(row))
                self._numbers[env] = -1
                self._n_closed += 1

    def _cut_endless_episodes(self, budget: Budget) -> None:
        if self._cut_at == math.inf and self._longest >= MIN_PATIENCE:
            self._watch_patience(budget)
        if self._longest < self._cut_at:
            return
        overdue = np.flatnonzero((self._numbers >= 0) & (self.tally.times >= self._cut_at))
        for env in overdue.tolist():
            wait = self.tally.times[env] - int(self._cut_at)
            self._counted_steps -= wait
            self._waited += wait
            self.tally.cut(env, self._numbers[env])
        self.pool.abandon(overdue)
        self._numbers[overdue] = -1
        self._n_closed += len(overdue)
        self._longest = min(self._longest, int(self._cut_at))

    def _watch_patience(self, budget: Budget) -> None:
        """Once an episode has outlasted all patience, decide where episodes are cut from now on."""
        running = self._numbers >= 0
        if not running.any():
            return
        gamma = self.tally.gamma
        steps = max(budget.n_steps if budget.n_episodes == math.inf else USUAL_STEPS, MIN_PATIENCE)
        steps *= UNDISCOUNTED_PATIENCE if gamma == 1 else 1
        known_length = max(self.pool.time_limit or 0, self.tally.longest)
        time = self.tally.times[running].max()
        if time < max(steps / running.sum(), MIN_PATIENCE, 2 * known_length):
            return
        if gamma == 1:
            raise ValueError(
                f"An episode has not ended after {time:,} steps, and its rewards still count: "
                "use a smaller gamma, a time limit or a larger n_steps"
            )
        horizon = math.ceil(math.log(NEGLIGIBLE) / math.log(max(gamma, NEGLIGIBLE)))
        self._cut_at = max(horizon, 2 * known_length)
