"""Scales that follow the data, and regression on given targets. The stream and the replay schedule share both."""

import numpy as np

from sb3_neural_td.core.learner import Learner, rms, units_of
from sb3_neural_td.core.network import ValueUnits
from sb3_neural_td.core.problem import Problem
from sb3_neural_td.encoding.encoder import Encoder

#: Targets this many scales from the shift, in root mean square, cannot wait for the next regular check
OUTGROWN = 4
#: The value scale is renewed when the targets' spread has grown by the first factor or shrunk by the second
GROWN = 2
SHRUNK = 8
#: A value scale shrinks by at most this factor at a time, which keeps the weights near their start
SLOWEST_SHRINK = 2


class Scales:
    """A critic's encoder and learner, kept in units that suit the data. Its methods take ``parts`` as ``Encoder`` does."""

    def __init__(self, encoder: Encoder, learner: Learner) -> None:
        self.encoder = encoder
        self.learner = learner

    def outgrown(self, targets: np.ndarray) -> bool:
        """Whether these targets are far too large for the present units."""
        shift, scale = self.learner.units
        return rms(targets - shift) > OUTGROWN * scale

    def follow(
        self, parts: list[np.ndarray], targets: np.ndarray, usual_size: int, relevant: np.ndarray | None = None
    ) -> bool:
        """
        Take new scales from a sample if it has drifted from the present ones, keeping what was learned at its rows.

        A sample smaller than the one that gave the present scales, as just after loading, can only widen the value scale.

        :param usual_size: A sample of this size is always large enough
        :param relevant: Which numbers of the observation to read from now on; by default, the same as before
        :return: Whether anything changed
        """
        old = self.learner.units
        new = units_of(targets)
        relevant = self.encoder.relevant if relevant is None else relevant
        if len(targets) >= min(self.encoder.n_rows_fitted, usual_size):
            inputs_moved = not np.array_equal(relevant, self.encoder.relevant) or self.encoder.has_drifted(parts)
            values_moved = _far_apart(old, new)
            self.encoder.n_fitted.fill_(len(targets))
        else:
            inputs_moved = False
            values_moved = self.outgrown(targets)
            new = new._replace(scale=max(new.scale, old.scale))
        if values_moved or inputs_moved:
            self._adopt(parts, new, relevant if inputs_moved else None)
        return values_moved or inputs_moved

    def _adopt(self, parts: list[np.ndarray], units: ValueUnits, relevant: np.ndarray | None) -> None:
        """:param relevant: None keeps the scales of the inputs"""
        inputs = self.encoder.encode(parts)
        values = self.learner.values(inputs, np.arange(len(parts[0])))
        if relevant is not None:
            self.encoder.fit(parts, relevant)
            inputs = self.encoder.encode(parts)
        # The old values must fit the new units too.
        scale = max(units.scale, rms(values - units.shift), self.learner.units.scale / SLOWEST_SHRINK)
        self.learner.change_units(inputs, values, ValueUnits(units.shift, scale), inputs_moved=relevant is not None)

    def follow_replay(self, parts: list[np.ndarray], targets: np.ndarray) -> None:
        """Take the first scales, or ``follow``, from a sample of a replay buffer."""
        if self.learner.n_updates:
            self.follow(parts, targets, len(targets))
        else:
            self.encoder.fit(parts)
            self.learner.set_units(units_of(targets))

    def make_room(self, parts: list[np.ndarray], targets: np.ndarray) -> None:
        """See that the value scale suits the targets that are about to be learned."""
        if self.outgrown(targets):
            self.follow(parts, targets, len(targets))

    def regress(self, parts: list[np.ndarray], targets: np.ndarray, span: float) -> float:
        """
        Make one update a row toward given targets, for a schedule that makes its own.

        :param span: The average of the weights spans the ``averaging`` share of this many updates
        :return: The share of projections that found the weights outside a ball
        """
        self.make_room(parts, targets)
        rows = np.arange(len(targets))
        problem = Problem.regression(self.encoder.encode(parts), targets)
        self.learner.set_targets(problem, rows)
        return self.learner.learn(problem, rows, min(self.learner.n_updates, span))

    def values(self, parts: list[np.ndarray]) -> np.ndarray:
        return self.learner.values(self.encoder.encode(parts), np.arange(len(parts[0])))

    def novelty(self, parts: list[np.ndarray]) -> np.ndarray | float:
        """A bonus for unusual observations, with a mean near 0. Values that stay high where it has not been serve instead."""
        return 0.0

    def errors(self, parts: list[np.ndarray], targets: np.ndarray) -> tuple[float, float]:
        """The ``td_error`` and ``explained_variance`` of a report, for given targets."""
        problem = Problem.regression(self.encoder.encode(parts), targets)
        problem.returns = targets
        return self.learner.errors(problem, np.arange(len(targets)), targets)


def _far_apart(old: ValueUnits, new: ValueUnits) -> bool:
    shifted = abs(new.shift - old.shift) > max(new.scale, old.scale)
    return shifted or not old.scale / SHRUNK <= new.scale <= GROWN * old.scale
