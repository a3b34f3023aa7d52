"""Whether a critic is learning noise by heart, from its errors at rows that it has and has not seen."""

import numpy as np

from sb3_neural_td.defaults import REPLAY

#: The error at new rows is a mean over about so many, and its excess over that at old rows, which is noisier, over so many
ERROR_MEMORY = 200
EXCESS_MEMORY = 1000
#: Squared errors are cut here, so that a rare surprise does not count as noise
LARGEST_SQUARE = 4.0
#: If the rewards' variance is below this share of the error's, the error is more likely something still to be learned
LEAST_REWARD_SHARE = 0.03


class NoiseGauge:
    """Where targets are mostly noise, each further pass over a row makes the values at new rows worse."""

    def __init__(self) -> None:
        self.unexplained = 0.0
        self.excess = 0.0
        self.reward_variance = 0.0
        self.n_rows = 0

    def observe(self, new_errors: np.ndarray, old_errors: np.ndarray, rewards: np.ndarray) -> None:
        """Take in the errors at two or more new rows and as many old ones, and rewards, in units of the targets' spread."""
        n = len(new_errors)
        self.n_rows += n
        self.reward_variance = _variance(rewards)
        unexplained = _variance(new_errors)
        excess = unexplained - _variance(old_errors)
        self.unexplained += (unexplained - self.unexplained) * n / min(self.n_rows, ERROR_MEMORY + n)
        self.excess += (excess - self.excess) * n / min(self.n_rows, EXCESS_MEMORY + n)

    @property
    def work_share(self) -> float:
        """The share of the usual work to do. It falls only if new rows' errors are large, and larger than old rows'."""
        if self.reward_variance < LEAST_REWARD_SHARE * self.unexplained:
            return 1.0
        overfit = min(self.unexplained / REPLAY.harmless_noise, self.excess / REPLAY.harmless_excess)
        return max(max(overfit, 1.0) ** -3, REPLAY.least_work)


def _variance(errors: np.ndarray) -> float:
    """What the errors have in common is the critic's lag, and is left out."""
    return float(np.minimum(np.square(errors - errors.mean()), LARGEST_SQUARE).mean())
