"""Scales that a glitch cannot set. A ``sample`` is in float64 and has shape (rows, inputs)."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from sb3_neural_td.encoding.arrays import Array

#: A value is an outlier if it is ``FAR`` times further from the median than this share of the values are.
#: For normal data that is 13 standard deviations.
USUAL = 0.99
FAR = 5.0
#: Tails are heavy if the standard deviation is ``HEAVY`` times the distance from the median that holds this share
BULK = 0.9
HEAVY = 2.0
#: Differences below this share of a value's size are rounding error
ROUNDING = 1e-12
#: Standardised inputs are cut here
CLIP = 10.0
#: Added to the correlation matrix, so that whitening does not blow up directions that hold only noise
RIDGE = 0.03
#: Moments have drifted once they have changed by so many spreads in root mean square, or in any one input
DRIFT_OF_ALL = 0.5
DRIFT_OF_ONE = 1.5


class Moments(NamedTuple):
    """The mean and the standard deviation of each input. A constant input has a spread of exactly 0."""

    mean: np.ndarray
    spread: np.ndarray

    def at(self, inputs: np.ndarray) -> "Moments":
        return Moments(self.mean[inputs], self.spread[inputs])

    def far_from(self, old: "Moments") -> bool:
        """Whether an input has begun to vary, or those that vary have drifted."""
        if np.any((old.spread <= 0) & (self.spread > 0)):
            return True
        both = (old.spread > 0) & (self.spread > 0)
        if not both.any():
            return False
        change = np.hypot((self.mean - old.mean)[both] / old.spread[both], np.log(self.spread[both] / old.spread[both]))
        return bool(np.sqrt(np.mean(change**2)) > DRIFT_OF_ALL or change.max() > DRIFT_OF_ONE)


class Tails(NamedTuple):
    """
    For each input, the term ``weight * signed_log((x - centre) / knee)``, whose spread is about 1 where tails are heavy.

    It resolves the bulk of an input whose standard deviation is set by its rare values. Other inputs have weight 0.
    """

    centre: np.ndarray
    knee: np.ndarray
    weight: np.ndarray


def robust_moments(sample: np.ndarray) -> Moments:
    """The mean and the spread without the outliers. Where there are none, these are NumPy's ``mean`` and ``std``."""
    kept = inliers(_distances(sample, np.median(sample, axis=0)))
    if kept.all():
        mean, spread = sample.mean(0), sample.std(0)
    else:
        mean, spread = sample.mean(0, where=kept), sample.std(0, where=kept)
    return Moments(mean, np.where(spread > ROUNDING * np.abs(mean), spread, 0.0))


def inliers(distances: np.ndarray) -> np.ndarray:
    """Which distances from the median are not outliers. Only those above 0 are compared, so a rare flag is no outlier."""
    (usual,) = _quantiles_above_zero(distances, USUAL)
    return distances <= FAR * usual


def bulk_of(sample: np.ndarray) -> Moments:
    """The median, and the median distance from it of the values that differ from it."""
    median = np.median(sample, axis=0)
    (distance,) = _quantiles_above_zero(_distances(sample, median), 0.5)
    return Moments(median, distance)


def heavy_tails(sample: np.ndarray) -> Tails:
    """Find the inputs with heavy tails, such as prices or a sensor that often reports -9999."""
    (bulk,) = _quantiles_above_zero(_distances(sample, np.median(sample, axis=0)), BULK)
    heavy = (bulk > 0) & (sample.std(0) > HEAVY * bulk)
    tails = Tails(*np.zeros((3, len(heavy))))
    if heavy.any():
        centre, knee = bulk_of(sample[:, heavy])
        tails.centre[heavy] = centre
        tails.knee[heavy] = knee
        tails.weight[heavy] = 1 / np.log1p(np.abs(sample[:, heavy] - centre) / knee).std(0).clip(min=1)
    return tails


def standardise(x: Array, mean: Array, spread: Array, tails: Array | None = None, xp: ModuleType = np) -> Array:
    """
    (x - mean) / spread, cut at ±``CLIP``, and 0 for a constant input. One with heavy tails is half that and half its term.

    :param tails: (3, inputs) the fields of ``Tails``
    :param xp: ``numpy`` for arrays, ``torch`` for tensors
    """
    z = ((x - mean) / xp.where(spread > 0, spread, math.inf)).clip(-CLIP, CLIP)
    if tails is None:
        return z
    centre, knee, weight = tails[0], tails[1], tails[2]
    scaled = (x - centre) / xp.where(knee > 0, knee, math.inf)
    signed_log = xp.log(1 + scaled.clip(min=0)) - xp.log(1 - scaled.clip(max=0))
    return xp.where(weight > 0, (z + weight * signed_log) / 2, z)


def whitening_of(z: np.ndarray) -> np.ndarray:
    """The symmetric matrix that decorrelates standardised rows, as far as their number allows."""
    n_rows, n_inputs = z.shape
    variances, axes = np.linalg.eigh(z.T @ z / n_rows)
    gains = (variances.clip(0) + RIDGE + n_inputs / n_rows) ** -0.5
    gains /= np.sqrt(max(np.mean(variances * gains**2), 0.1))
    return axes * gains @ axes.T


def _distances(sample: np.ndarray, median: np.ndarray) -> np.ndarray:
    distances = np.abs(sample - median)
    distances[distances <= ROUNDING * np.abs(median)] = 0
    return distances


def _quantiles_above_zero(distances: np.ndarray, *shares: float) -> list[np.ndarray]:
    """For each share below 1, a quantile of each column's positive entries that is never the largest of several."""
    n_rows, n_columns = distances.shape
    ordered = np.sort(np.ascontiguousarray(distances.T), axis=1)
    n_positive = np.count_nonzero(ordered, axis=1).clip(min=1)
    places = [n_rows - n_positive + (share * (n_positive - 1)).astype(int) for share in shares]
    return [ordered[np.arange(n_columns), place] for place in places]
