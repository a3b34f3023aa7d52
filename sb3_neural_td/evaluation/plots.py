"""Plots of evaluations. Each draws on ``ax`` or on a new figure, and returns the figure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
from gymnasium import spaces

from sb3_neural_td.encoding.arrays import Tree, leaves, n_rows, take
from sb3_neural_td.evaluation.statistics import Estimate, Interval
from sb3_neural_td.extras import naming_extras

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: States behind a value map, and its cells along each axis
N_STATES = 20_000
N_CELLS = 30


def new_axes(height: float = 4.2) -> "Axes":
    with naming_extras():
        from matplotlib import pyplot
    return pyplot.subplots(figsize=(6, height), layout="constrained")[1]


def _finish(ax: "Axes", title: str, x_label: str, y_label: str) -> "Figure":
    """A label may be a user's text, which must not be read as maths."""
    ax.set_title(title)
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    return cast("Figure", ax.figure)


def held_out(predicted: np.ndarray, observed: np.ndarray, ax: "Axes | None") -> "Figure":
    ax = ax or new_axes()
    ax.scatter(predicted, observed, s=6, alpha=0.3, linewidths=0, label="One step")
    groups = np.array_split(np.argsort(predicted), min(12, len(predicted)))
    means = np.array([(predicted[group].mean(), observed[group].mean()) for group in groups])
    ax.plot(*means.T, "o-", color="C1", markersize=4, label="Mean")
    ax.axline((means[0, 0],) * 2, slope=1, color="black", linewidth=0.8, linestyle="--", label="Exact")
    ax.legend()
    return _finish(ax, "Held-out episodes", "Predicted V(s)", "Observed discounted return")


def convergence(curves: Mapping[str, Estimate], has_intervals: bool, labels: tuple[str, str], ax: "Axes | None") -> "Figure":
    ax = ax or new_axes()
    for name, curve in curves.items():
        n = len(curve.samples)
        counts = np.unique(np.linspace(min(max(4, n // 10), n), n, 100).astype(int))
        partial = [replace(curve, samples=curve.samples[:count]) for count in counts]
        (line,) = ax.plot(counts, [part.value for part in partial], label=name)
        if has_intervals:
            lows, highs = np.transpose([part.interval() for part in partial])
            ax.fill_between(counts, lows, highs, color=line.get_color(), alpha=0.2, lw=0)
    ax.legend()
    title = "Convergence, with 95% intervals" if has_intervals else "Convergence (no interval: poor coverage)"
    return _finish(ax, title, *labels)


def value_map(
    observations: Tree,
    space: spaces.Space,
    values: Callable[[slice], np.ndarray],
    inputs: Sequence[int],
    grid: Sequence[int] | None,
    labels: Sequence[str] | None,
    ax: "Axes | None",
) -> "Figure":
    """The mean of ``values(rows)`` in each cell. Cells that were never visited stay blank."""
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise ValueError(f"labels must be two names, got {labels!r}")
    rows = np.s_[:: 1 + n_rows(observations) // N_STATES]
    if isinstance(space, spaces.Discrete):
        n_grid_rows, n_columns = _grid_shape(int(space.n), grid)
        y, x = np.divmod(take(observations, rows) - space.start, n_columns)
        edges = [np.arange(size + 1) - 0.5 for size in (n_columns, n_grid_rows)]
        names = ["Column", "Row"]
    else:
        x, y = _columns(take(observations, rows), inputs)
        edges = [np.histogram_bin_edges(column, N_CELLS) for column in (x, y)]
        names = [f"Input {place}" for place in inputs]
    counts = np.histogram2d(x, y, edges)[0]
    totals = np.histogram2d(x, y, edges, weights=values(rows))[0]
    ax = ax or new_axes()
    mesh = ax.pcolormesh(*edges, (totals / np.where(counts > 0, counts, np.nan)).T)
    ax.figure.colorbar(mesh, ax=ax, label="V(s)")
    if isinstance(space, spaces.Discrete):
        ax.invert_yaxis()
        ax.locator_params(integer=True, min_n_ticks=1)
    return _finish(ax, "Value of the states visited", *map(str, names if labels is None else labels))


def _grid_shape(n: int, grid: Sequence[int] | None) -> Sequence[int]:
    if grid is None:
        side = math.isqrt(n)
        return (side, side) if side**2 == n else (1, n)
    if np.shape(grid) != (2,) or min(grid) < 1 or math.prod(grid) != n:
        raise ValueError(f"grid must be (rows, columns) with {n} cells in all, got {grid!r}")
    return grid


def _columns(observations: Tree, inputs: Sequence[int]) -> np.ndarray:
    columns = [column for part in leaves(observations) for column in part.reshape(len(part), -1).T]
    if len(columns) < 2:
        raise ValueError("A map needs two numbers, and the observation has only one. Plot v(observations) against it instead.")
    if np.shape(inputs) != (2,) or not all(isinstance(i, int | np.integer) and 0 <= i < len(columns) for i in inputs):
        raise ValueError(f"inputs must be two places in the observation, from 0 to {len(columns) - 1}, got {inputs!r}")
    return np.array([columns[i] for i in inputs], float)


def ranking(
    names: Sequence[str], values: Sequence[float], intervals: Sequence[Interval | None], label: str, ax: "Axes | None"
) -> "Figure":
    ax = ax or new_axes(1.5 + 0.3 * len(names))
    for place, (value, interval) in enumerate(zip(values, intervals, strict=True)):
        ax.plot(value, place, "o", color="C0", fillstyle="full" if interval else "none")
        if interval:
            ax.hlines(place, *interval, color="C0")
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    title = "Estimates with 95% intervals" + ("" if all(intervals) else " (hollow: no interval)")
    return _finish(ax, title, label, "")
