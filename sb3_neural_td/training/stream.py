"""Learning from a stream: bounded work for each new row, and scales that follow the data."""

import math
from collections.abc import Iterator

import numpy as np

from sb3_neural_td.core.learner import Learner, Report, units_of
from sb3_neural_td.core.problem import Problem
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.training.rows import Rows
from sb3_neural_td.training.window import Window

#: New rows for each renewal of the λ-returns
ROUND = 320
#: The window grows to hold a long batch, but not beyond about this many bytes
MAX_GROWTH = 2**27


class Stream:
    """What a critic remembers between calls of ``update``. It is not saved: after loading, the window fills again."""

    def __init__(self, encoder: Encoder, learner: Learner) -> None:
        self.encoder, self.learner = encoder, learner
        self.window: Window | None = None
        self.n_unchecked = 0

    def batches(self, rows: Rows) -> Iterator[Rows]:
        """The rows, in batches that the window can grow to hold."""
        return rows.split(max(self.learner.options.window, MAX_GROWTH // rows.bytes_each(self.encoder)))

    def update(self, rows: Rows) -> Report:
        """Add the rows to the window, and train on random rows of all of it."""
        learner, options, n = self.learner, self.learner.options, len(rows.rewards)
        if self.window is None or not self.window.accepts(rows):
            # With room to spare, a slightly longer batch does not empty the window.
            self.window = Window(max(options.window, n + n // 4), rows, self.encoder)
        window, problem = self.window, self.window.problem
        if first := learner.n_updates == 0:
            self.encoder.fit(rows.parts)
        new = window.add(rows, self.encoder)
        if first:
            learner.start(problem, new, optimistic=True)
        errors = learner.errors(problem, new, learner.compute_returns(problem, new, options.td_lambda))
        self.n_unchecked += n
        if self._outgrown(problem.returns[new]) or self.n_unchecked >= min(int(self.encoder.n_fitted), window.capacity // 2):
            self.n_unchecked = 0
            if self.follow(window.parts(), problem.returns[: window.size], window.capacity):
                new = window.oldest_first()
                window.encode(new, self.encoder)
        learner.set_targets(problem, new)

        total, bound = math.ceil(n * options.updates_per_step), []
        n_rounds = math.ceil(n / ROUND)
        for size in np.diff(np.linspace(0, total, min(n_rounds, total) + 1).astype(int)):
            stale = window.next_stale(max(size // 2, 1))
            learner.compute_returns(problem, stale, options.td_lambda)
            learner.set_targets(problem, stale)
            order = learner.rng().integers(window.size, size=size, dtype=np.int32)
            bound.append(learner.learn(problem, order, learner.stream_span(total)))
        return Report(total, *errors, learner.network.distance(), float(np.mean(bound)))

    def _outgrown(self, targets: np.ndarray) -> bool:
        return bool(np.mean((targets - self.learner.shift) ** 2) > (4 * self.learner.scale) ** 2)

    def follow(self, parts: list[np.ndarray], targets: np.ndarray, usual_size: int) -> bool:
        """
        Take new scales from a sample if it has drifted from the present ones, keeping what was learned at its rows.

        A sample smaller than the one that gave the present scales, as just after loading, can only widen the value scale.

        :return: Whether anything changed
        """
        encoder, learner = self.encoder, self.learner
        shift, scale = units_of(targets)
        trusted = len(targets) >= min(int(encoder.n_fitted), usual_size)
        moved = abs(shift - learner.shift) > max(scale, learner.scale) or scale > 2 * learner.scale
        if trusted:
            inputs_moved, moved = encoder.has_drifted(parts), moved or scale < learner.scale / 8
            encoder.n_fitted.fill_(len(targets))
        else:
            inputs_moved, moved, scale = False, self._outgrown(targets), max(scale, learner.scale)
        if not (moved or inputs_moved):
            return False
        inputs = encoder.encode(parts)
        values = learner.values(inputs, np.arange(len(targets)))
        if inputs_moved:
            encoder.fit(parts)
            inputs = encoder.encode(parts)
        # The old values must fit the new units too, and a scale that shrinks slowly keeps the weights near their start.
        scale = max(scale, float(np.sqrt(np.mean((values - shift) ** 2))), learner.scale / 2)
        learner.change_units(inputs, values, shift, scale)
        return True

    def regress(self, parts: list[np.ndarray], targets: np.ndarray, span: float) -> Report:
        """One update a row toward given targets, for algorithms that make their own. Errors are those of a few rows."""
        learner, rows = self.learner, np.arange(len(targets))
        if learner.n_updates == 0:
            self.encoder.fit(parts)
            learner.shift, learner.scale = units_of(targets)
        elif self._outgrown(targets):
            self.follow(parts, targets, len(targets))
        problem = Problem.regression(self.encoder.encode(parts), targets)
        learner.set_targets(problem, rows)
        problem.returns, few = targets, rows[: max(len(rows) // 8, 8)]
        errors = learner.errors(problem, few, targets[few])
        bound = learner.learn(problem, rows, min(learner.n_updates, span))
        return Report(len(rows), *errors, learner.network.distance(), bound)
