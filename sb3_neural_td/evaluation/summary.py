"""Figures in words and columns."""

from collections.abc import Sequence

import numpy as np

from sb3_neural_td.evaluation.estimator import EPISODE_LENGTH, EPISODE_RETURN, METRIC, SUCCESS, VALUE
from sb3_neural_td.evaluation.statistics import Interval

LABELS = {
    EPISODE_RETURN: "Episode return",
    EPISODE_LENGTH: "Episode length",
    VALUE: "Discounted value",
    METRIC + SUCCESS: "Success rate",
}
#: The significant digits of a figure, at least and at most
FEWEST_DIGITS = 4
MOST_DIGITS = 7


def label(figure: str) -> str:
    return LABELS.get(figure, figure.removeprefix(METRIC))


def describe(value: float, interval: Interval | None) -> str:
    """A value and its interval, with as many digits as the interval calls for."""
    if interval is None:
        return f"{value:.{FEWEST_DIGITS}g}  (no interval)"
    low, high = interval
    size = max(abs(value), abs(low), abs(high), 1e-300)
    width = max(high - low, 1e-5 * size)
    digits = int(np.clip(np.floor(np.log10(size)) - np.floor(np.log10(width)) + 2, FEWEST_DIGITS, MOST_DIGITS))
    return f"{value:.{digits}g}  (95% interval {low:.{digits}g} to {high:.{digits}g})"


def align(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
