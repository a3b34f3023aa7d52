"""Scales that a glitch cannot set. A ``sample`` is in float64 and has shape (rows, inputs)."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch as th

from sb3_neural_td.encoding.arrays import Array

#: A value is an outlier if it is ``FAR`` times further from the median than this share of the values are.
#: For normal data that is 13 standard deviations.
USUAL = 0.99
FAR = 5.0
#: Tails are heavy if the standard deviation is ``HEAVY`` times the distance from the median that holds this share
BULK = 0.9
HEAVY = 4.0
#: Differences below this share of a value's size are rounding error
ROUNDING = 1e-12
#: Numbers that are sorted at a time, which bounds the memory of the copies
BLOCK = 2**18
#: Standardised inputs are cut here
CLIP = 10.0
#: Where rare values beyond that must be told apart, they grow as a logarithm instead, and are cut here
FAR_CLIP = 100.0
#: Added to the correlation matrix, so that whitening does not blow up directions that hold only noise
RIDGE = 0.03
#: Moments have drifted once they have changed by so many spreads in root mean square, or in any one input
DRIFT_OF_ALL = 0.5
DRIFT_OF_ONE = 1.5


class Moments(NamedTuple):
    """The mean and the standard deviation of each input. A constant input has a spread of exactly 0."""

    mean: np.ndarray
    spread: np.ndarray

    def at(self, inputs: np.ndarray) -> Moments:
        return Moments(self.mean[inputs], self.spread[inputs])

    def far_from(self, old: Moments) -> bool:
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
    median, usual = _median_and_distance(sample, USUAL)
    limit = np.maximum(FAR * usual, ROUNDING * np.abs(median))
    kept = (sample >= median - limit) & (sample <= median + limit)
    if kept.all():
        mean, spread = sample.mean(0), sample.std(0)
    else:
        mean, spread = sample.mean(0, where=kept), sample.std(0, where=kept)
    return Moments(mean, np.where(spread > ROUNDING * np.abs(mean), spread, 0.0))


def inliers(distances: np.ndarray) -> np.ndarray:
    """Which distances from the median are not outliers. Only those above 0 are compared, so a rare flag is no outlier."""
    return distances <= FAR * _quantile_above_zero(distances.T, USUAL)


def bulk_of(sample: np.ndarray) -> Moments:
    """The median, and the median distance from it of the values that differ from it."""
    return Moments(*_median_and_distance(sample, 0.5))


def _find_heavy(sample: np.ndarray) -> tuple[np.ndarray, Moments]:
    """Which inputs have heavy tails; and each one's median, and the distance from it that holds ``BULK`` of the values."""
    median, bulk = _median_and_distance(sample, BULK)
    return (bulk > 0) & (sample.std(0) > HEAVY * bulk), Moments(median, bulk)


def bulk_moments(sample: np.ndarray, moments: Moments) -> Moments:
    """``moments``, but where tails are heavy those of the bulk, so that ``standardise`` resolves it and cuts the tails."""
    heavy, bulk = _find_heavy(sample)
    return Moments(np.where(heavy, bulk.mean, moments.mean), np.where(heavy, bulk.spread, moments.spread))


def has_far_values(sample: np.ndarray) -> bool:
    """Whether an input has heavy tails, and under ``bulk_moments`` a cut at ±``CLIP`` would make different values alike."""
    heavy, bulk = _find_heavy(sample)
    z = (sample[:, heavy] - bulk.mean[heavy]) / bulk.spread[heavy]
    return any(len(np.unique(side[side > CLIP])) > 1 for side in (*z.T, *-z.T))


def heavy_tails(sample: np.ndarray) -> Tails:
    """Find the inputs with heavy tails, such as prices or a sensor that often reports -9999."""
    heavy, _ = _find_heavy(sample)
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
    exporting = xp is th and (th.compiler.is_compiling() or th.jit.is_tracing())
    if tails is None or not (exporting or tails.any()):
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


def _median_and_distance(sample: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Each input's median, and the distance from it that holds this share of the values that differ from it."""
    medians, distances = np.empty((2, sample.shape[1]))
    size = 1 + BLOCK // len(sample)
    for first in range(0, sample.shape[1], size):
        inputs = slice(first, first + size)
        block = np.ascontiguousarray(sample[:, inputs].T)
        median = np.median(block, axis=1, keepdims=True)
        block = np.abs(block - median)
        block[block <= ROUNDING * np.abs(median)] = 0
        medians[inputs] = median[:, 0]
        distances[inputs] = _quantile_above_zero(block, share)
    return medians, distances


def _quantile_above_zero(rows: np.ndarray, share: float) -> np.ndarray:
    """A quantile of each row's positive entries. For a share below 1, it is never the largest of several."""
    ordered = np.sort(rows, axis=1)
    n_positive = np.count_nonzero(ordered, axis=1).clip(min=1)
    places = rows.shape[1] - n_positive + (share * (n_positive - 1)).astype(int)
    return ordered[np.arange(len(rows)), places]
