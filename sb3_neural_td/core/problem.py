"""What the learner is given: a table of inputs, and transitions that point into it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_neural_td.core.backups import Backup, Expectation, LogSumExp, Max, Sampled
from sb3_neural_td.core.simd import compiled

#: A NumPy array or a tensor, in code whose lines serve both
type Array = Any


class Inputs(NamedTuple):
    """
    A table of network inputs, in NumPy arrays or in tensors.

    :param values: (n, k) numbers. The last c of a row belong to the inputs that ``columns`` names.
    :param columns: (n, c) which one-hot inputs are on
    :param images: Stacks of channel-first images, in their own dtype
    :param frames: (n,) each row's place in those stacks, so that the actions of a state share its image
    :param pixel_scales: (2, channels of all stacks) what is taken from each channel, and what it is then divided by
    """

    values: Array
    columns: Array
    images: tuple[Array, ...] = ()
    frames: Array = None
    pixel_scales: Array = None

    def take(self, rows: np.ndarray) -> Inputs:
        """A copy of some rows, which shares the images."""
        return self._replace(
            values=self.values[rows], columns=self.columns[rows], frames=self.frames[rows] if self.images else None
        )


@dataclass
class Problem:
    """
    n transitions, in the caller's units. Transition i starts at row i of ``inputs``.

    :param discounts: (n,) γ, or 0 where the episode terminated
    :param next_rows: (n, K) the rows of ``inputs`` that hold s' with each candidate a'
    :param probabilities: (n, K) the candidates' probabilities, or (n, 0) to back up by ``beta``
    :param successors: (n,) the transition that starts where this one ends, or -1
    :param beta: inf for the best candidate, else the β of a soft maximum
    """

    inputs: Inputs
    rewards: np.ndarray
    discounts: np.ndarray
    next_rows: np.ndarray
    probabilities: np.ndarray
    successors: np.ndarray
    beta: float = np.inf
    #: The latest λ-returns, in the caller's units
    returns: np.ndarray = field(init=False)
    #: In the network's units, a row is trained toward ``targets + live_discounts * (backup of the live weights)``
    targets: np.ndarray = field(init=False)
    live_discounts: np.ndarray = field(init=False)
    #: The live outputs are cut to this range before they are backed up
    live_limits: tuple[float, float] = (-math.inf, math.inf)
    #: Where the backup ``maximises``: (n,) the row of the candidate that the averaged weights prefer, and the bonus
    preferred_rows: np.ndarray = field(init=False)
    bonuses: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        n = len(self.rewards)
        self.returns = np.zeros(n)
        self.targets = np.zeros(n, np.float32)
        self.live_discounts = np.zeros(n, np.float32)
        self.preferred_rows = self.next_rows[: n if self.maximises else 0, 0].copy()
        self.bonuses = np.zeros(len(self.preferred_rows))

    @property
    def maximises(self) -> bool:
        """Whether the backup is a hard or a soft maximum."""
        return self.next_rows.shape[1] > 1 and self.probabilities.shape[1] == 0

    def backup(self, rows: np.ndarray) -> Backup:
        """How these rows are backed up. The kernel reads the same choice from ``probabilities`` and ``beta``."""
        if self.next_rows.shape[1] == 1:
            return Sampled()
        if not self.maximises:
            return Expectation(self.probabilities[rows])
        return Max() if self.beta == np.inf else LogSumExp(1 / self.beta)

    @classmethod
    def regression(cls, inputs: Inputs, targets: np.ndarray) -> Problem:
        """Transitions that end at once, so that their values are their rewards."""
        n = len(targets)
        return cls(inputs, targets, np.zeros(n), np.zeros((n, 1), np.int32), np.zeros((n, 0), np.float32), np.full(n, -1))


@compiled
def lambda_returns(
    returns: np.ndarray,
    rows: np.ndarray,
    one_step: np.ndarray,
    successor_values: np.ndarray,
    discounts: np.ndarray,
    successors: np.ndarray,
    td_lambda: float,
) -> None:
    """
    Write G_i = r_i + γ_i V(s'_i) + γ_i λ (G_j - Q(x_j)) into ``returns``, where j is the successor of i.

    The last term is 0 without a successor. With V(s') = Q(x_j) this is the usual λ-return (Sutton and Barto, 12.10).

    :param rows: The transitions to compute, oldest first. A successor outside them lends its stored return.
    :param one_step: r + γ V(s') for each of ``rows``
    :param successor_values: Q(x_j) for each of ``rows``
    """
    for at in range(len(rows) - 1, -1, -1):
        row = rows[at]
        returns[row] = one_step[at]
        if successors[row] >= 0:
            returns[row] += discounts[row] * td_lambda * (returns[successors[row]] - successor_values[at])
