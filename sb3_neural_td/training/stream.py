"""Learning from a stream: bounded work for each new row, and scales that follow the data."""

import math
from statistics import fmean

import numpy as np

from sb3_neural_td.core.learner import Report, rms
from sb3_neural_td.training.rows import Rows
from sb3_neural_td.training.scales import Scales
from sb3_neural_td.training.window import Window

#: New rows for each renewal of the λ-returns
ROUND = 320
#: The window grows to hold a long batch, but not beyond about this many bytes
MAX_GROWTH = 2**27


class Stream:
    """What a critic remembers between calls of ``update``. It is not saved: after loading, the window fills again."""

    def __init__(self, scales: Scales) -> None:
        self.scales = scales
        self.encoder = scales.encoder
        self.learner = scales.learner
        self.window: Window | None = None
        self.n_unchecked = 0

    def update(self, rows: Rows) -> Report:
        """Learn from the rows, in batches that the window can grow to hold."""
        longest = max(self.learner.options.window, MAX_GROWTH // rows.bytes_each(self.encoder))
        try:
            reports = [self._update(batch) for batch in rows.split(longest)]
        except (KeyboardInterrupt, MemoryError):
            self.window = None  # it may hold half a batch
            raise
        self.learner.bound.observe(rows.rewards)
        return reports[0] if len(reports) == 1 else _joined(reports)

    def _update(self, rows: Rows) -> Report:
        """Add the rows to the window, and train on random rows of all of it."""
        learner = self.learner
        window = self._window_for(rows)
        problem = window.problem
        first = learner.n_updates == 0
        if first:
            self.encoder.fit(rows.parts)
        new = window.add(rows, self.encoder)
        if first:
            learner.start(problem, new, optimistic=True)
        errors = learner.errors(problem, new, learner.compute_returns(problem, new, learner.options.td_lambda))
        rescaled = self._follow_scales(window, new)
        learner.set_targets(problem, window.oldest_first() if rescaled else new)
        n_updates = math.ceil(len(new) * learner.options.updates_per_step)
        bound_fraction = self._train(window, n_updates, n_rounds=math.ceil(len(new) / ROUND))
        return Report(n_updates, *errors, learner.network.distance(), bound_fraction)

    def _window_for(self, rows: Rows) -> Window:
        if self.window is None or not self.window.accepts(rows):
            n = len(rows.rewards)
            # With room to spare, a slightly longer batch does not empty the window.
            self.window = Window(max(self.learner.options.window, n + n // 4), rows, self.encoder)
        return self.window

    def _follow_scales(self, window: Window, new: np.ndarray) -> bool:
        """Check the scales against the window if that is due; return whether they changed."""
        returns = window.problem.returns
        self.n_unchecked += len(new)
        due = self.n_unchecked >= min(self.encoder.n_rows_fitted, window.capacity // 2)
        if not due and not self.scales.outgrown(returns[new]):
            return False
        self.n_unchecked = 0
        changed = self.scales.follow(window.parts(), returns[: window.size], window.capacity)
        if changed:
            window.encode(window.oldest_first(), self.encoder)
        return changed

    def _train(self, window: Window, n_updates: int, n_rounds: int) -> float:
        """Each round renews the returns of as many old rows as it can afford. Returns the ``bound_fraction``."""
        learner = self.learner
        bound_fractions = []
        for size in np.diff(np.linspace(0, n_updates, min(n_rounds, n_updates) + 1).astype(int)):
            stale = window.next_stale(max(size // 2, 1))
            learner.compute_returns(window.problem, stale, learner.options.td_lambda)
            learner.set_targets(window.problem, stale)
            order = learner.rng().integers(window.size, size=size, dtype=np.int32)
            bound_fractions.append(learner.learn(window.problem, order, learner.stream_span(n_updates)))
        return fmean(bound_fractions)


def _joined(reports: list[Report]) -> Report:
    """One report for batches of equal length."""
    return Report(
        n_updates=sum(report.n_updates for report in reports),
        td_error=rms(np.array([report.td_error for report in reports])),
        explained_variance=fmean(report.explained_variance for report in reports),
        distance=reports[-1].distance,
        bound_fraction=fmean(report.bound_fraction for report in reports),
    )
