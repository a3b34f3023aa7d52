"""Plots of evaluations. Each draws on ``ax`` or on a new figure, and returns the figure."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import leaves, take
from sb3_neural_td.evaluation.statistics import Estimate
from sb3_neural_td.extras import naming_extras

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: States behind a value map, and its cells along each axis
N_STATES, N_CELLS = 20_000, 30


def new_axes(height: float = 4.2) -> Any:
    with naming_extras():
        from matplotlib import pyplot
    return pyplot.subplots(figsize=(6, height), layout="constrained")[1]


def held_out(predicted: np.ndarray, observed: np.ndarray, ax: Any) -> "Figure":
    ax = ax or new_axes()
    ax.scatter(predicted, observed, s=6, alpha=0.3, linewidths=0, label="One step")
    groups = np.array_split(np.argsort(predicted), min(12, len(predicted)))
    means = np.array([(predicted[group].mean(), observed[group].mean()) for group in groups])
    ax.plot(*means.T, "o-", color="C1", markersize=4, label="Mean")
    ax.axline((means[0, 0],) * 2, slope=1, color="black", linewidth=0.8, linestyle="--", label="Exact")
    ax.set(xlabel="Predicted Q(s, a)", ylabel="Observed discounted return", title="Held-out episodes")
    ax.legend()
    return ax.figure


def convergence(estimate: Estimate, returns: np.ndarray | None, trusted: bool, ax: Any) -> "Figure":
    ax, n = ax or new_axes(), len(estimate.samples)
    counts = np.unique(np.linspace(min(max(4, n // 10), n), n, 100).astype(int))
    curves = {"Value": estimate} if returns is None else {"Value": estimate, "Monte Carlo": Estimate(returns)}
    for name, curve in curves.items():
        partial = [replace(curve, samples=curve.samples[:k]) for k in counts]
        (line,) = ax.plot(counts, [part.value for part in partial], label=name)
        if trusted:
            ax.fill_between(
                counts, *np.transpose([part.interval() for part in partial]), color=line.get_color(), alpha=0.2, lw=0
            )
    title = "Convergence, with 95% intervals" if trusted else "Convergence (no interval: poor coverage)"
    ax.set(xlabel="Episodes" if returns is not None else "Logged episodes or blocks", ylabel="Discounted return", title=title)
    ax.legend()
    return ax.figure


def value_map(data: Transitions, space: Any, values: Callable, inputs: Any, grid: Any, labels: Any, ax: Any) -> "Figure":
    """The mean of ``values(observations, actions)`` in each cell. Cells that were never visited stay blank."""
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise ValueError(f"labels must be two names, got {labels!r}")
    rows = np.s_[:: 1 + len(data) // N_STATES]
    observations = take(data.observations, rows)
    if discrete := isinstance(space, spaces.Discrete):
        shape, names = _grid_shape(int(space.n), grid), ["Column", "Row"]
        y, x = np.divmod(observations - space.start, shape[1])
        bins: Any = [np.arange(size + 1) - 0.5 for size in shape[::-1]]
    else:
        x, y = _columns(observations, inputs)
        bins, names = N_CELLS, [f"Input {i}" for i in inputs]
    counts, *edges = np.histogram2d(x, y, bins)
    totals = np.histogram2d(x, y, edges, weights=values(observations, data.actions[rows]))[0]
    ax = ax or new_axes()
    mesh = ax.pcolormesh(*edges, (totals / np.where(counts > 0, counts, np.nan)).T)
    ax.figure.colorbar(mesh, ax=ax, label="V(s)")
    ax.set_title("Value of the states visited")
    for axis, name in zip((ax.xaxis, ax.yaxis), names if labels is None else labels, strict=True):
        axis.set_label_text(str(name), parse_math=False)
    if discrete:
        ax.invert_yaxis()
        ax.locator_params(integer=True, min_n_ticks=1)
    return ax.figure


def _grid_shape(n: int, grid: Any) -> tuple[int, int]:
    if grid is None:
        side = math.isqrt(n)
        return (side, side) if side**2 == n else (1, n)
    if np.shape(grid) != (2,) or min(grid) < 1 or math.prod(grid) != n:
        raise ValueError(f"grid must be (rows, columns) with {n} cells in all, got {grid!r}")
    return grid


def _columns(observations: Any, inputs: Any) -> np.ndarray:
    columns = [column for part in leaves(observations) for column in part.reshape(len(part), -1).T]
    if np.shape(inputs) != (2,) or not all(isinstance(i, int | np.integer) and 0 <= i < len(columns) for i in inputs):
        raise ValueError(f"inputs must be two places in the observation, from 0 to {len(columns) - 1}, got {inputs!r}")
    return np.array([columns[i] for i in inputs], float)


def ranking(names: list[str], values: list[float], intervals: list[tuple[float, float] | None], ax: Any) -> "Figure":
    ax = ax or new_axes(1.5 + 0.3 * len(names))
    for place, (value, interval) in enumerate(zip(values, intervals, strict=True)):
        ax.plot(value, place, "o", color="C0", fillstyle="full" if interval else "none")
        if interval:
            ax.hlines(place, *interval, color="C0")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    title = "Values with 95% intervals" + ("" if all(intervals) else " (hollow: poor coverage)")
    ax.set(xlabel="Discounted return", title=title, ylim=(len(names) - 0.5, -0.5))
    return ax.figure
