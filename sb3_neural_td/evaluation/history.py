"""Whether the observation is the whole state: if it is, the steps before it cannot explain a model's errors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch as th

#: The steps that are looked back on
N_LAGS = 8
#: Rows and columns of the history that the test reads, at most
MOST_ROWS = 20_000
MOST_COLUMNS = 192
N_UNITS = 96
#: Of the ridge regression, for each column
RIDGE = 0.1
#: The history must explain this share of an outcome's variance, by so many standard errors
LEAST_GAIN = 0.025
LEAST_SCORE = 4.0
N_BLOCKS = 40

#: From the numbers of some rows to a matrix with a row for each. Only the rows that are asked for take memory.
type Reader = Callable[[np.ndarray], np.ndarray]


class Traces(NamedTuple):
    """
    :param present: (s, a) as columns
    :param steps: What a row tells later ones
    :param errors: Of predictions from the present, in units of each outcome's spread
    """

    present: Reader
    steps: Reader
    errors: Reader


def recent_steps(steps: Reader, links: np.ndarray, n_lags: int, rows: np.ndarray) -> np.ndarray:
    """For each of ``rows``, the steps that came before it, side by side and latest first; zeros where there are none."""
    previous = np.full(len(links) + 1, -1)
    previous[links[links >= 0]] = np.flatnonzero(links >= 0)
    lags = [np.zeros((len(rows), 0), np.float32)]
    for _ in range(n_lags):
        rows = previous[rows]
        lags.append((steps(rows) * (rows >= 0)[:, None]).astype(np.float32))
    return np.hstack(lags)


def gain_from_history(traces: Traces, links: np.ndarray, places: np.ndarray, seed: int) -> float:
    """
    The largest share of an outcome's variance that earlier steps clearly explain, and the present does not; else 0.

    :param places: Each row's place when they are sorted by episode
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(links))[:MOST_ROWS]
    if len(rows) < 4 * N_BLOCKS or (links < 0).all():
        return 0.0
    blocks = places[rows] * N_BLOCKS // len(places)
    targets = traces.errors(rows)
    with_history, n_present = _features(traces, links, rows, rng)
    is_even = blocks % 2 == 0
    without = _held_out_squares(with_history[:, :n_present], targets, is_even)
    gains = without - _held_out_squares(with_history, targets, is_even)
    by_block = np.array([gains[blocks == block].mean(0) for block in np.unique(blocks)])
    is_clear = by_block.mean(0) > LEAST_SCORE * by_block.std(0) / np.sqrt(len(by_block))
    is_clear |= np.sign(by_block).mean(0) > LEAST_SCORE / np.sqrt(len(by_block))  # a few wild episodes do not sway this
    return float(np.max(gains.mean(0) * is_clear))


def _features(traces: Traces, links: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """The regression's inputs at ``rows``, and how many of the first ones read only the present."""
    now = _standardised(traces.present(rows))
    step_width = traces.steps(rows[:1]).shape[1]
    n_lags = min(N_LAGS, math.ceil(MOST_COLUMNS / step_width))
    before = _standardised(recent_steps(traces.steps, links, n_lags, rows))
    latest = before[:, :step_width]
    of_present = [np.ones((len(rows), 1)), now[:, :MOST_COLUMNS], _units(now, rng)]
    of_history = [before[:, :MOST_COLUMNS], _units(np.hstack([now, latest]), rng)]
    return np.hstack(of_present + of_history), sum(block.shape[1] for block in of_present)


def _standardised(matrix: np.ndarray) -> np.ndarray:
    spreads = matrix.std(0) + 1e-30
    standard = matrix - matrix.mean(0)
    standard /= spreads
    return standard.clip(-5, 5, out=standard)


def _units(inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random ReLU features."""
    weights = rng.normal(size=(inputs.shape[1], N_UNITS)) / np.sqrt(inputs.shape[1])
    return np.maximum(inputs @ weights + 0.5 * rng.normal(size=N_UNITS), 0)


def _held_out_squares(features: np.ndarray, targets: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """The squared errors of a ridge regression that is fitted to each half of the rows and tried on the other."""
    squares = np.empty(targets.shape)
    for half in (is_first, ~is_first):
        design = th.as_tensor(features[half])
        gram = (design.T @ design).numpy() + RIDGE * features.shape[1] * np.eye(features.shape[1])
        coefficients = np.linalg.solve(gram, design.numpy().T @ targets[half])
        squares[~half] = (targets[~half] - features[~half] @ coefficients) ** 2
    return squares
