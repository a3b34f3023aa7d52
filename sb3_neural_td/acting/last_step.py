"""
Whether a stock off-policy model was trained under ``VecNormalize``, which its zip does not record.

It keeps two observations of each env. ``_last_original_obs`` is always a raw one. ``_last_obs`` is the raw one that came
next or, under ``VecNormalize``, the same one normalised. Real transitions tell which.
"""

from dataclasses import dataclass

import numpy as np

from sb3_neural_td.data.transitions import Transitions, has_predecessor

#: The real rows that are read, and the columns, at most
MOST_ROWS = 5000
MOST_COLUMNS = 128
#: The real rows and episodes that it takes to judge
FEWEST_ROWS = 20
FEWEST_EPISODES = 3
#: An observation is foreign if it lies so many times as far from the real ones as any of them does
FOREIGN = 30.0
#: Directions in which the real rows spread by less than this many standard deviations count as having this spread
LEAST_SPREAD = 1e-4
#: It is out of reach if it lies so many of the largest steps from the observation before, and from the starts
REACH = 3.0
#: Fewer starts do not show how far apart they can lie
FEWEST_STARTS = 8


@dataclass(frozen=True)
class LastStep:
    """
    One float32 ``Box`` of a model's last observations, with a row for each env.

    :param key: Its key in a Dict observation, or None
    """

    key: str | None
    original: np.ndarray
    seen: np.ndarray

    def was_normalized(self, data: Transitions) -> bool:
        """Whether ``seen`` can be no observation of the env that gave ``data``, in most of the model's envs."""
        if len(data) < FEWEST_ROWS or (self.key is not None and self.key not in data.observations):
            return False
        rows = np.s_[:: 1 + len(data) // MOST_ROWS]
        observations, following = (
            side if self.key is None else side[self.key] for side in (data.observations, data.next_observations)
        )
        before = _as_matrix(observations[rows])
        after = _as_matrix(following[rows])
        starts = _as_matrix(observations[~has_predecessor(data.next_steps())][:MOST_ROWS])
        steps = np.abs(after - before).max(0)
        moving = steps > 0  # a column that no step has changed, such as a goal or a rare flag, proves nothing
        if len(starts) < FEWEST_EPISODES or not moving.any():
            return False
        original = _as_matrix(self.original)[:, moving]
        seen = _as_matrix(self.seen)[:, moving]
        real = np.vstack([before, after, starts])[:, moving]
        if _repeats_a_raw_number(seen, np.vstack([real, original])):
            return False
        is_foreign = _is_foreign(seen, original, real)
        is_no_step = _is_no_step(seen, original, real, steps[moving])
        is_no_start = _is_no_start(seen, original, starts[:, moving], steps[moving])
        return bool(np.mean(is_foreign | (is_no_step & is_no_start)) > 0.5)


def _as_matrix(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(len(batch), -1)[:, :MOST_COLUMNS].astype(np.float64)


def _repeats_a_raw_number(seen: np.ndarray, raw: np.ndarray) -> bool:
    """Counts and flags recur exactly, as normalised numbers do not. A column that never varies is normalised to 0."""
    return any(np.isin(column[column != 0], known).any() for column, known in zip(seen.T, raw.T, strict=True))


def _is_foreign(seen: np.ndarray, original: np.ndarray, real: np.ndarray) -> np.ndarray:
    """
    By the Mahalanobis distance of the columns and their squares, which also notices cos² + sin² ≠ 1 and a flag of 0.3.

    ``original`` is known to be real, so it shows how far from these rows the training may have been.
    """
    standardized = (np.vstack([real, original, seen]) - real.mean(0)) / real.std(0)
    features = np.hstack([standardized, standardized**2])
    features -= features[: len(real)].mean(0)
    variances, directions = np.linalg.eigh(np.cov(features[: len(real)].T))
    distances = np.linalg.norm(features @ directions / np.sqrt(variances.clip(LEAST_SPREAD**2)), axis=1)
    return distances[-len(seen) :] > FOREIGN * distances[: -len(seen)].max()


def _is_no_step(seen: np.ndarray, original: np.ndarray, real: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Where ``original`` lies beyond the real rows, its steps are allowed to be larger in proportion."""
    half_range = np.ptp(real, axis=0) / 2
    excess = np.abs(original - real.min(0) - half_range) / half_range
    return (np.abs(seen - original) > REACH * steps * max(excess.max(), 1)).any(1)


def _is_no_start(seen: np.ndarray, original: np.ndarray, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    centre = starts.mean(0)
    spread = np.maximum(np.ptp(starts, axis=0), steps)
    if len(starts) < FEWEST_STARTS:
        spread = np.maximum(spread, np.abs(original - centre).max(0))
    return (np.abs(seen - centre) > REACH * spread).any(1)
