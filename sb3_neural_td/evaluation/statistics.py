"""Control variates and 95% intervals, as pure functions of arrays."""

from dataclasses import dataclass

import numpy as np

type Interval = tuple[float, float]

#: The chance that is left outside an interval on each side
TAIL = 0.025
#: With fewer episodes, fitted coefficients add more variance than they remove
MIN_FOR_CONTROLS = 10
#: A control that varies by less than this share of the returns' spread is only rounding error
ROUNDING = 1e-6


def quantile(dof: float, tail: float = TAIL) -> float:
    """Of Student's t, by default for a two-sided 95% interval."""
    from scipy.special import stdtrit

    return float(stdtrit(dof, 1 - tail))


def rarest_seen(n_episodes: int) -> float:
    """An outcome with a greater chance than this shows in so many episodes 95 times in 100. It is about 3 / n."""
    return 1 - (2 * TAIL) ** (1 / n_episodes)


def control_coefficients(returns: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """
    For each episode, the regression of the returns on the controls over all the other episodes, (n, k).

    Leaving the episode out keeps ``returns - coefficients · controls`` unbiased, and its spread honest. Each coefficient
    is shrunk by its own uncertainty, so that a control with nothing to offer costs next to nothing.

    :param controls: (n, k) terms whose true mean is zero
    """
    n, k = controls.shape
    if n < MIN_FOR_CONTROLS or np.ptp(returns) == 0:
        return np.zeros((n, k))
    spread = np.where(controls.std(0) > ROUNDING * np.abs(controls).max(0), controls.std(0), np.inf)
    z = np.column_stack([(controls - controls.mean(0)) / spread, (returns - returns.mean()) / returns.std()])
    moments = z.T @ z - z[:, :, None] * z[:, None, :] * n / (n - 1)  # centred sums of products, without each row
    inverse = np.linalg.inv(moments[:, :k, :k] + 1e-3 * np.eye(k))
    slopes = np.einsum("nij,nj->ni", inverse, moments[:, :k, k])
    noise = np.maximum(moments[:, k, k] - np.sum(slopes * moments[:, :k, k], axis=1), 0) / (n - 2 - k)
    doubt = noise[:, None] * np.einsum("nii->ni", inverse)
    shrinkage = np.clip(1 - doubt / np.maximum(slopes**2, 1e-30), 0, 1)
    return slopes * shrinkage * returns.std() / spread


@dataclass(frozen=True)
class Estimate:
    """
    A value and all that is known of its error.

    :param samples: One number for each episode. Their mean is the value, and their spread gives its standard error.
    :param other_variance: Of errors that are independent of the episodes
    :param bias: An allowance for bias, added to each side of the interval
    :param keys: Samples of two estimates that have the same key share their luck. By default the key is the place.
    :param extent: How far apart the episodes' own figures lie, where luck has been subtracted from ``samples``
    """

    samples: np.ndarray
    other_variance: float = 0.0
    bias: float = 0.0
    keys: np.ndarray | None = None
    extent: float | None = None

    @property
    def value(self) -> float:
        return float(self.samples.mean())

    @property
    def standard_error(self) -> float:
        if len(self.samples) < 2:
            return np.inf
        return float(np.sqrt(self.samples.var(ddof=1) / len(self.samples) + self.other_variance))

    def margins(self) -> np.ndarray:
        """How far the interval reaches below and above the value, before the allowance for bias."""
        n = len(self.samples)
        return _margins((self.samples - self.value) / n, self.standard_error, n - 1)

    def interval(self) -> Interval:
        below, above = self.margins() + self.bias
        return self.value - float(below), self.value + float(above)


class Rate(Estimate):
    """The share of episodes in which something happened, with the exact binomial interval of Clopper and Pearson."""

    def margins(self) -> np.ndarray:
        from scipy.special import betaincinv

        hits = self.samples.sum()
        misses = len(self.samples) - hits
        low = betaincinv(hits, misses + 1, TAIL) if hits else 0.0
        high = betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1.0
        return np.array([self.value - low, high - self.value])


def _margins(influences: np.ndarray, error: float, dof: int) -> np.ndarray:
    """
    Student's margins, below and above, for an estimate whose error is the sum of ``influences``.

    Returns are often skewed, by a rare failure or a rare success. The side of the long tail is then widened by the
    first term of the Cornish-Fisher expansion of the t statistic. That term sees only as much of the tail as the episodes
    do, so the side also gets room for one more episode as lopsided as the farthest. The other side is left as it is.
    """
    if error in (0, np.inf):
        return np.full(2, error)
    skew = np.sum((influences / error) ** 3)
    shift = skew * (2 * quantile(np.inf) ** 2 + 1) / 6
    lopsided = influences.max() + influences.min()
    return error * (quantile(dof) + np.maximum([-shift, shift], 0)) + np.maximum([-lopsided, lopsided], 0)


def paired_influences(first: Estimate, second: Estimate) -> np.ndarray:
    """What each key adds to the error of ``first - second``. Their squares sum to its variance."""
    keys = [np.arange(len(each.samples)) if each.keys is None else each.keys for each in (first, second)]
    places = np.unique(np.concatenate(keys), return_inverse=True)[1]
    terms = [
        sign * (each.samples - each.value) / np.sqrt(len(each.samples) * (len(each.samples) - 1))
        for sign, each in ((1, first), (-1, second))
    ]
    return np.bincount(places, np.concatenate(terms))


def difference_interval(first: Estimate, second: Estimate) -> Interval:
    """For ``first - second``. Episodes with the same key are paired, and the others count as independent."""
    dof = min(len(first.samples), len(second.samples)) - 1
    if first is second:
        margins = np.zeros(2)
    elif dof < 1 or isinstance(first, Rate) or isinstance(second, Rate):  # pairs that all agree would claim certainty
        margins = np.hypot(first.margins(), second.margins()[::-1])
    else:
        influences = paired_influences(first, second)
        error = np.sqrt(np.sum(influences**2) + first.other_variance + second.other_variance)
        margins = _margins(influences, float(error), dof)
    below, above = margins + first.bias + second.bias
    gap = first.value - second.value
    return gap - float(below), gap + float(above)
