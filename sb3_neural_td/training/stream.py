"""Learning from a stream: bounded work for each new row, and scales that follow the data."""

import math
from statistics import fmean

import numpy as np

from sb3_neural_td.core.learner import Report, observed_units, rms
from sb3_neural_td.training.credit import CreditTest
from sb3_neural_td.training.rows import Rows
from sb3_neural_td.training.scales import Scales
from sb3_neural_td.training.screening import can_screen, screen
from sb3_neural_td.training.window import Window

#: New rows for each renewal of the λ-returns
ROUND = 320
#: The window grows to hold a long batch, but not beyond about this many bytes
MAX_GROWTH = 2**27
#: An outlier has left the window if the largest reward has shrunk by the first factor, and the value scale is the second
#: factor above the spread of the returns that remain. Lesser events, such as a rare fall, are worth remembering.
OUTLIER = 500
INFLATED = 4
#: While all inputs are read, they are screened each time the stream has doubled, but at least once in so many windows
SCREEN_EVERY = 16


class Stream:
    """What a critic remembers between calls of ``update``. It is not saved: after loading, the window fills again."""

    def __init__(self, scales: Scales) -> None:
        self.scales = scales
        self.encoder = scales.encoder
        self.learner = scales.learner
        self.window: Window | None = None
        #: What ``gae_lambda="auto"`` has gathered
        self.credit = CreditTest()
        self.n_unchecked = 0
        self.n_seen = 0
        self.screen_at = 0

    def update(self, rows: Rows) -> Report:
        """Learn from the rows, in batches that the window can grow to hold."""
        longest = max(self.learner.options.window, MAX_GROWTH // rows.bytes_each(self.encoder))
        try:
            reports = [self._update(batch) for batch in rows.split(longest)]
        except KeyboardInterrupt, MemoryError:
            self.window = None  # it may hold half a batch
            raise
        return reports[0] if len(reports) == 1 else _joined(reports)

    def _update(self, rows: Rows) -> Report:
        """Add the rows to the window, and train on random rows of all of it."""
        learner = self.learner
        window = self._window_for(rows)
        problem = window.problem
        first = learner.n_updates == 0
        if first:
            self.encoder.fit(rows.parts)
        largest_before = np.abs(window.rewards).max(initial=0)
        new = window.add(rows, self.encoder)
        if first:
            learner.start(problem, new, optimistic=True)
        # The bound forgets half of its range in each turn of the window, but always holds the window's rewards.
        learner.bound.fade(0.5 ** (len(new) / window.capacity))
        learner.bound.observe(window.rewards)
        errors = learner.errors(problem, new, learner.compute_returns(problem, new, learner.options.td_lambda))
        if self._outlier_has_left(window, largest_before):
            self._relearn(window)
        rescaled = self._follow_scales(window, new)
        learner.set_targets(problem, window.oldest_first() if rescaled else new)
        n_updates, bound_fraction = self._train(window, len(new))
        return Report(n_updates, *errors, learner.network.distance(), bound_fraction)

    def _outlier_has_left(self, window: Window, largest_before: float) -> bool:
        """Whether the scale and the values are those of a reward that the window no longer holds."""
        if not 0 < np.abs(window.rewards).max() < largest_before / OUTLIER:
            return False
        return self.learner.units.scale > INFLATED * observed_units(window.problem, window.oldest_first()).scale

    def _relearn(self, window: Window) -> None:
        """Start again from the window. What an outlier has added to the values would take much longer to fade."""
        n_updates = self.learner.n_updates
        self.learner.start(window.problem, window.oldest_first())
        self.learner.set_targets(window.problem, window.oldest_first())
        self._train(window, window.size)
        self.learner.work.add_(n_updates)

    def _window_for(self, rows: Rows) -> Window:
        if self.window is None or not self.window.accepts(rows, self.encoder):
            n = len(rows.rewards)
            # With room to spare, a slightly longer batch does not empty the window.
            self.window = Window(max(self.learner.options.window, n + n // 4), rows, self.encoder)
        return self.window

    def _follow_scales(self, window: Window, new: np.ndarray) -> bool:
        """Check the scales against the window if that is due; return whether they changed."""
        returns = window.problem.returns
        self.n_unchecked += len(new)
        self.n_seen += len(new)
        due = self.n_unchecked >= min(self.encoder.n_rows_fitted, window.capacity // 2)
        if not due and not self.scales.outgrown(returns[new]):
            return False
        self.n_unchecked = 0
        relevant = self._screen(window) if due else None
        changed = self.scales.follow(window.parts(), returns[: window.size], window.capacity, relevant)
        if changed:
            window.encode(window.oldest_first(), self.encoder)
        return changed

    def _screen(self, window: Window) -> np.ndarray:
        """Which numbers of the observation to read from now on."""
        relevant = self.encoder.relevant
        if not can_screen(self.encoder, window.size) or (relevant.all() and self.n_seen < self.screen_at):
            return relevant
        self.screen_at = self.n_seen + min(self.n_seen, SCREEN_EVERY * window.capacity)
        return screen(window.rows(), self.encoder, relevant)

    def _train(self, window: Window, n_steps: int) -> tuple[int, float]:
        """
        Do the work of so many steps. Each round renews the returns of as many old rows as it can afford.

        :return: The report's ``n_updates`` and ``bound_fraction``
        """
        learner = self.learner
        n_updates = math.ceil(n_steps * learner.options.updates_per_step)
        n_rounds = math.ceil(n_steps / ROUND)
        bound_fractions = []
        for size in np.diff(np.linspace(0, n_updates, min(n_rounds, n_updates) + 1).astype(int)):
            stale = window.next_stale(max(size // 2, 1))
            learner.compute_returns(window.problem, stale, learner.options.td_lambda)
            learner.set_targets(window.problem, stale)
            order = learner.rng().integers(window.size, size=size, dtype=np.int32)
            bound_fractions.append(learner.learn(window.problem, order, learner.stream_span(n_updates)))
        return n_updates, fmean(bound_fractions)


def _joined(reports: list[Report]) -> Report:
    """One report for batches of equal length."""
    return Report(
        n_updates=sum(report.n_updates for report in reports),
        td_error=rms(np.array([report.td_error for report in reports])),
        explained_variance=fmean(report.explained_variance for report in reports),
        distance=reports[-1].distance,
        bound_fraction=fmean(report.bound_fraction for report in reports),
    )
