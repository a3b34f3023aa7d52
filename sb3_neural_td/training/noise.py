"""How much of the targets is noise, measured on rows that the critic has not yet seen."""

import numpy as np

from sb3_neural_td.defaults import REPLAY

#: The measure is a mean over about so many rows
MEMORY = 200
#: Squared errors are cut here, so that a rare surprise does not count as noise
LARGEST_SQUARE = 4.0


class NoiseGauge:
    """Where targets are mostly noise, each further pass over a row only learns that noise by heart."""

    def __init__(self) -> None:
        self.unexplained = 0.0
        self.n_rows = 0

    def observe(self, errors: np.ndarray, scale: float) -> None:
        """
        Take in the errors at two or more new rows. What they have in common is the critic's lag, and is left out.

        :param scale: The size of the targets' spread, or of the rewards if that is more
        """
        self.n_rows = min(self.n_rows + len(errors), MEMORY + len(errors))
        squares = np.minimum(np.square((errors - errors.mean()) / scale), LARGEST_SQUARE)
        self.unexplained += (float(squares.mean()) - self.unexplained) * len(errors) / self.n_rows

    @property
    def work_share(self) -> float:
        """The share of the usual work that such targets are worth."""
        if self.unexplained <= REPLAY.harmless_noise:
            return 1.0
        return max((REPLAY.harmless_noise / self.unexplained) ** 3, REPLAY.least_work)
