"""Learning from a replay buffer: draw rows, back them up with the averaged weights, and make one update a row."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch as th

from sb3_neural_td.core.backups import Backup
from sb3_neural_td.core.learner import Report, rms
from sb3_neural_td.core.options import Options
from sb3_neural_td.defaults import REPLAY
from sb3_neural_td.encoding.arrays import Tree, check_finite
from sb3_neural_td.training.noise import NoiseGauge
from sb3_neural_td.training.replay_rows import Batch, Follows, ReplayRows, Trace
from sb3_neural_td.training.scales import Scales

#: The most rows that are backed up at a time, and in a check of the scales
LARGEST_BLOCK = 4096
SMALLEST_BLOCK = 256
#: Such a check takes so many blocks
CHECK_BLOCKS = 8
#: At most one row in so many of a block is there because it is new
UNSEEN_SHARE = 16
#: A reward is a glitch if it is so many times larger than every other one stored, and there are at least so many others
GLITCH_FACTOR = 100
FEWEST_OTHERS = 2
#: A report is renewed after so many env steps at the latest. At the usual pace, a check has done that long before.
OLDEST_REPORT = 2 * REPLAY.check_every


@dataclass(frozen=True)
class Task:
    """
    What the critics are to learn from a buffer.

    :param parts: Gives the arrays of a batch's (s, a), as ``Encoder`` takes them
    :param score: Gives the critics' scores of the candidate actions at some s', and their backup
    :param n_steps: The length of the traces, or None to let the data decide
    :param largest_reward: Each step's reward is cut to ± this
    :param follows: As for ``Trace``. It makes a trace of any length right, whoever made the data.
    :param spares_noise: Do less than ``updates_per_step`` while the deep network is learning noise by heart
    :param env_share: The share of the env's steps for which work is done. It is below 1 where many envs share their work.
    """

    parts: Callable[[Batch], list[np.ndarray]]
    score: Callable[[Tree], tuple[np.ndarray, Backup]]
    gamma: float
    n_steps: int | None = None
    largest_reward: float = np.inf
    follows: Follows | None = None
    spares_noise: bool = False
    env_share: float = 1.0


class Replay:
    """The schedule of some critics that learn side by side from the same targets. Nothing of it needs saving."""

    def __init__(self, critics: Sequence[Scales]) -> None:
        self.critics = list(critics)
        self.learner = critics[0].learner
        self.encoder = critics[0].encoder
        options = self.learner.options
        self.updates_per_step = options.updates_per_step
        self.block = _block_size(options)
        self.report: Report | None = None
        #: Of the blocks since that report
        self.bound_fractions: list[float] = []
        self.steps_since_report = 0.0
        self.owed = 0.0
        #: The count of updates at which the scales and the traces are next looked at
        self.check_at = 0.0
        self.checked_at = 0
        self.n_checks = 0
        self.chosen_length = 1.0
        #: That of the latest task's traces
        self.length = 1.0
        self.glitch = np.inf
        self.novelty_weight = 0.0
        self.n_actor_draws = 0
        self.noise = NoiseGauge()
        #: Where the buffer ended at the latest call, and at the latest block
        self.asked_end: int | None = None
        self.seen_end: int | None = None

    def pace(self, rows: ReplayRows) -> float:
        """
        The share of the usual work to do. It is small while the buffer holds far less than the critics once learned from.

        After a resume without the buffer, the usual work on the first few rows would overwrite all that they do not show.
        """
        wanted = min(self.encoder.n_rows_fitted, rows.capacity, REPLAY.refill)
        return min(rows.size / max(wanted, 1), 1.0) ** 2

    def actor_rng(self) -> np.random.Generator:
        """A generator for an actor's rows, which differs at each call."""
        self.n_actor_draws += 1
        return np.random.default_rng([self.learner.seed, self.learner.n_updates, self.n_actor_draws])

    def _is_check_due(self) -> bool:
        """Whether the next block begins with a look at the scales and the traces. Loading weights can set the count back."""
        return not self.checked_at <= self.learner.n_updates < self.check_at

    def trace(self, task: Task) -> Trace:
        return Trace(task.n_steps or self.chosen_length, task.gamma, min(task.largest_reward, self.glitch), task.follows)

    def train(self, rows: ReplayRows, task: Task, n_steps: float) -> Report | None:
        """Do the work owed for ``n_steps`` env steps, in whole blocks. Return the latest report."""
        share = self.noise.work_share if rows.end != self.asked_end else 1.0  # work without new rows is asked for on purpose
        self.asked_end = rows.end
        self.steps_since_report += n_steps
        owed = self.owed + n_steps * self.updates_per_step * self.pace(rows) * share
        while owed > 0:
            self._train_block(rows, task)
            owed -= self.block
        self.owed = owed
        self.length = self.trace(task).length
        return self.report

    def regress(self, parts: list[np.ndarray], targets: np.ndarray) -> Report:
        """Make one update a row toward the caller's own targets."""
        if self._is_check_due():
            self._plan_check()
            self._follow(parts, targets, len(targets))
        return self._measure_and_regress(parts, targets, env_share=1.0)

    def _train_block(self, rows: ReplayRows, task: Task) -> None:
        rng = self.learner.rng()
        checks = self._is_check_due()
        if checks:
            self._check(rows, task, rng)
        n_unseen = 0
        if task.spares_noise and self.seen_end is not None and self.learner.options.network == "deep":
            n_unseen = min(rows.count_new(self.seen_end), self.block // UNSEEN_SHARE)
        batch = rows.draw(self.block, rng, self.trace(task), n_unseen)
        parts, targets = self._backed_up(batch, task)
        self.seen_end = rows.end
        if n_unseen > 1:
            rows_measured = slice(2 * n_unseen)
            errors = targets[rows_measured] - self.critics[0].values([part[rows_measured] for part in parts])
            scale = max(self.learner.units.scale, rms(batch.mean_rewards))
            self.noise.observe(errors[:n_unseen] / scale, errors[n_unseen:] / scale, batch.mean_rewards / scale)
        # Checks are spaced by updates, so they are rare while the work is cut down.
        if checks or self.steps_since_report >= OLDEST_REPORT:
            self.report = self._measure_and_regress(parts, targets, task.env_share)
            self.steps_since_report = 0.0
        else:
            self.bound_fractions.append(self._regress(parts, targets, task.env_share))

    def _backed_up(self, batch: Batch, task: Task) -> tuple[list[np.ndarray], np.ndarray]:
        check_finite(batch.rewards, "A sample of the replay buffer's rewards")
        parts = task.parts(batch)
        scores, backup = task.score(batch.next_observations)
        check_finite(scores[0], "The values at a sample of the replay buffer's next observations")
        bonus = self.novelty_weight * self.critics[0].novelty(parts) if self.novelty_weight else 0.0
        bound = self.learner.bound
        return parts, backup.targets(
            scores, batch.rewards + bonus, batch.discounts, bound, task.gamma, batch.mean_rewards + bonus
        )

    def _check(self, rows: ReplayRows, task: Task, rng: np.random.Generator) -> None:
        self._plan_check()
        self.chosen_length = _trace_length(rows, task)
        self.novelty_weight = _novelty_weight(rows)
        self.glitch = _glitch_size(rows.stored_rewards())
        if self.pace(rows) == 1 or not self.learner.n_updates:
            batch = rows.draw(min(CHECK_BLOCKS * self.block, LARGEST_BLOCK), rng, self.trace(task))
            self._follow(*self._backed_up(batch, task), rows.size)

    def _follow(self, parts: list[np.ndarray], targets: np.ndarray, n_stored: int) -> None:
        """Bring the scales up to date, and note how many rows the critics have had to learn from."""
        most_stored = n_stored if self.learner.n_updates == 0 else max(n_stored, self.encoder.n_rows_fitted)
        for critic in self.critics:
            critic.follow_replay(parts, targets)
            critic.encoder.n_fitted.fill_(most_stored)

    def _plan_check(self) -> None:
        """Checks come often at first, and then at a fixed interval."""
        done = self.learner.n_updates
        self.checked_at = done
        self.n_checks += 1
        self.check_at = done + np.clip(done / 2, 1, REPLAY.check_every * self.updates_per_step)

    def _measure_and_regress(self, parts: list[np.ndarray], targets: np.ndarray, env_share: float) -> Report:
        errors = self.critics[0].errors(parts, targets)
        bound_fraction = fmean([*self.bound_fractions, self._regress(parts, targets, env_share)])
        self.bound_fractions.clear()
        return Report(len(targets), *errors, self.learner.network.distance(), bound_fraction)

    def _span(self, env_share: float) -> float:
        """The updates that the average looks back on. Its upper limit is in env steps, however little work each one gets."""
        fewest, most = REPLAY.memory_limits
        steps = REPLAY.memory_share * self.learner.n_updates / self.updates_per_step
        steps = max(min(steps, most * env_share), fewest)
        return float(steps * self.updates_per_step * math.sqrt(self.noise.work_share))

    def _regress(self, parts: list[np.ndarray], targets: np.ndarray, env_share: float) -> float:
        """Each critic is on its own here, so threads change no result. Return the first one's ``bound_fraction``."""
        span = self._span(env_share)
        first, *twins = self.critics
        if not twins or th.get_num_threads() == 1 or self.learner.options.network == "torch":
            for twin in twins:
                twin.regress(parts, targets, span)
            return first.regress(parts, targets, span)
        with ThreadPoolExecutor(min(len(twins), th.get_num_threads() - 1)) as pool:
            pending = [pool.submit(twin.regress, parts, targets, span) for twin in twins]
            bound_fraction = first.regress(parts, targets, span)
        for each in pending:
            each.result()
        return bound_fraction


def _trace_length(rows: ReplayRows, task: Task) -> float:
    """
    One-step targets are right whoever made the data. Longer ones follow the logged actions, but lean less on the critic.

    The critic errs most where terminations make the values steep, so that is where they are worth their bias.
    """
    if task.follows is not None:
        return REPLAY.longest_trace
    return 1 + (REPLAY.longest_trace - 1) * rows.terminated_share(REPLAY.trace_memory)


def _novelty_weight(rows: ReplayRows) -> float:
    """With equal rewards and no termination, all policies are as good. So a tiny bonus is enough to make one explore."""
    if not rows.is_flat():
        return 0.0
    return REPLAY.novelty_bonus * (abs(float(rows.stored_rewards()[0])) or 1.0)


def _block_size(options: Options) -> int:
    """Whole batches. Torch's are costly, so it backs up each on its own."""
    batch_size = options.batch_size or 1
    if options.network == "torch":
        return batch_size
    wanted = min(REPLAY.block_steps * options.updates_per_step, LARGEST_BLOCK)
    return batch_size * math.ceil(max(wanted, SMALLEST_BLOCK) / batch_size)


def _glitch_size(rewards: np.ndarray) -> float:
    """The size beyond which a reward is cut, until a second one like it shows that it is real."""
    sizes = np.abs(rewards[np.isfinite(rewards) & (rewards != 0)], dtype=np.float64)
    if len(sizes) <= FEWEST_OTHERS:
        return np.inf
    return GLITCH_FACTOR * float(np.partition(sizes, -2)[-2])
