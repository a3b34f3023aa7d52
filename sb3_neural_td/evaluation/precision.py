"""When to stop adding episodes, if the user has asked for a precision."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sb3_neural_td.evaluation.estimator import EPISODE_RETURN, VALUE, find_figure
from sb3_neural_td.evaluation.statistics import Estimate, Rate

#: The episodes before the first look. An interval from fewer is often narrow by luck, and a rule would stop on just those.
FIRST_LOOK = 50
#: Each later look comes after this many times the episodes, at least and at most. Few looks give luck few chances.
LEAST_GROWTH = 1.3
MOST_GROWTH = 4.0
#: The most episodes that are run only in case an outcome has not shown yet
MAX_WATCHED = 300

#: A half-width by the name of the figure; None stands for the episode return
Targets = Mapping[str | None, float]


def next_look(targets: Targets, estimates: Mapping[str, Estimate]) -> int | None:
    """
    After how many episodes to look again, or None to stop.

    The figures must be precise enough now, and must have been so one look earlier. The episodes since then were not chosen
    for being alike, and they dilute the luck of those that were.
    """
    n = len(estimates[VALUE].samples)
    needed = _most_needed(targets, estimates, n)
    n_before = int(n / LEAST_GROWTH)
    if needed <= n and n_before > 1 and _most_needed(targets, estimates, n_before) <= n_before:
        return None
    return math.ceil(np.clip(needed, LEAST_GROWTH * n, MOST_GROWTH * n))


def _most_needed(targets: Targets, estimates: Mapping[str, Estimate], n: int) -> float:
    """As the first n episodes show it."""
    chosen = [(estimates[_figure(name, estimates)], width) for name, width in targets.items()]
    return max(_episodes_needed(replace(estimate, samples=estimate.samples[:n]), width) for estimate, width in chosen)


def is_precise(targets: Targets, estimates: Mapping[str, Estimate]) -> bool:
    n = len(estimates[VALUE].samples)
    return _most_needed(targets, estimates, n) <= n


def _figure(name: str | None, estimates: Mapping[str, Estimate]) -> str:
    if name is None:
        return EPISODE_RETURN if EPISODE_RETURN in estimates else VALUE
    return find_figure(name, estimates, "precision")


def _episodes_needed(estimate: Estimate, half_width: float) -> float:
    """
    Enough for the interval to be that narrow, and for an outcome that has not shown yet to matter less than that.

    After n episodes such an outcome can still have a chance of 3 / n. It is taken to lie as far off as the known ones lie
    apart or, if they are all the same, as far as zero. If they are all zero, it could lie anywhere. The critic cannot be
    counted on to foresee it.
    """
    low, high = estimate.interval()
    needed = len(estimate.samples) * ((high - low) / (2 * half_width)) ** 2
    if isinstance(estimate, Rate):
        return needed
    distance = estimate.extent or np.ptp(estimate.samples) or abs(estimate.value) or math.inf
    return max(needed, min(3 * distance / half_width, MAX_WATCHED))
