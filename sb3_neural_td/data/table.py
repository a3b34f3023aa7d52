"""Transitions from a table with a row for each step. D4RL's and d3rlpy's layouts are such tables."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_neural_td.data.table_cells import Cells, whole_if_possible
from sb3_neural_td.data.table_files import Table, open_table, plain
from sb3_neural_td.data.transitions import Columns, Transitions
from sb3_neural_td.encoding.arrays import LARGEST, Tree, leaves, n_rows, take

#: The columns that are taken where none is named. Those of a vector may be numbered, as in obs_0, obs_1.
USUAL_NAMES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "act"),
    "rewards": ("rewards", "reward"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "terminated": ("terminated", "terminations", "terminals", "terminal"),
    "truncated": ("truncated", "truncations", "timeouts", "timeout", "episode_terminals"),
    "episodes": ("episode", "episodes", "episode_id", "episode_index"),
    "time": ("step", "t", "timestep", "time"),
}
VECTORS = ("observations", "actions", "next_observations")
REQUIRED = ("observations", "actions", "rewards")
#: Such a column is true at any end, whether a termination or a time limit
ANY_END = ("done", "dones")
#: Step numbers further apart than this many times the usual have steps missing between them
GAP = 1.5
#: Episodes share a calendar if so many rows have each date, on average
SHARED_DATES = 1.5
#: With fewer steps, a column could look like a counter by chance
FEWEST_COUNTED = 10

#: The columns of one argument of ``from_table``, or those of each key of a Dict space
Names = list[str] | dict[str, list[str]]


class Order(NamedTuple):
    """
    The table's rows, episode by episode. The flags are in that order.

    :param is_first: The row is the first that the table has of its episode
    :param after_gap: Steps are missing just before the row
    :param end_together: All the episodes stop at the same time, so it is the table that ends them
    """

    rows: np.ndarray
    is_first: np.ndarray
    after_gap: np.ndarray
    end_together: bool = False


def read_table(source: object, named: Mapping[str, Columns | None]) -> Transitions:
    """:param named: The arguments of ``Transitions.from_table``"""
    reward = named.get("rewards")
    table = open_table(source, [reward] if isinstance(reward, str) else USUAL_NAMES["rewards"])
    names = _choose_columns(table, named)
    cells = Cells(table, [name for role in (*VECTORS, "rewards") for name in _flat(names[role])])
    n = _count_rows(table, names)
    terminated, truncated = _read_ends(cells, names, n)
    if names["next_observations"] and not names["episodes"] and not names["time"]:  # the observations show the links
        columns = {role: _gather(cells, names[role], np.arange(n)) for role in (*VECTORS, "rewards")}
        return Transitions(**columns, terminated=terminated, truncated=truncated)
    order = _find_order(cells, names, n)
    _refuse_unmarked_ends(names, order)
    return _link(cells, names, order, terminated[order.rows], truncated[order.rows])


def _link(
    cells: Cells, names: Mapping[str, Names], order: Order, terminated: np.ndarray, truncated: np.ndarray
) -> Transitions:
    """Without next observations, a row is kept only if the next row shows its s' or it needs none."""
    truncated = (truncated | np.r_[order.is_first[1:], True]) & ~terminated
    goes_on = ~(terminated | truncated)
    is_linked = goes_on & ~np.roll(order.after_gap, -1)
    if names["next_observations"]:
        kept = np.ones(len(goes_on), bool)
        next_observations = _gather(cells, names["next_observations"], order.rows)
    else:
        kept = is_linked | terminated
        if not kept.any():
            raise ValueError("The table has no next observations, and no row is followed by the next step of its episode")
        following = np.where(is_linked, np.roll(order.rows, -1), order.rows)
        next_observations = _gather(cells, names["observations"], following[kept])
        truncated = is_linked & np.roll(truncated, -1)
    midway = order.after_gap | np.roll(goes_on, 1)
    return Transitions(
        **{role: _gather(cells, names[role], order.rows[kept]) for role in REQUIRED},
        next_observations=next_observations,
        terminated=terminated[kept],
        truncated=truncated[kept],
        successors=np.where(is_linked & np.roll(kept, -1), np.cumsum(kept), -1)[kept],
        midway=midway[kept],
    )


def _flat(names: Names) -> list[str]:
    return [name for part in names.values() for name in part] if isinstance(names, dict) else names


def _choose_columns(table: Table, named: Mapping[str, Columns | None]) -> dict[str, Names]:
    names: dict[str, Names] = {role: _find_named(table, given, role) for role, given in named.items() if given is not None}
    taken = {name for found in names.values() for name in _flat(found)}
    free = [name for name in table.columns if name not in taken]
    for role, usual in USUAL_NAMES.items():
        names.setdefault(role, _find_usual(free, usual, role in VECTORS))
        if role in REQUIRED and not names[role]:
            numbered = f" (several to {usual[0]}_0, {usual[0]}_1 and so on)" if role in VECTORS else ""
            raise ValueError(
                f"The table lacks a column named {role!r}. Its columns are {list(table.columns)}. "
                f"Rename the right one to any of {list(usual)}{numbered}, or name it in Transitions.from_table."
            )
    if named.get("time") is None and not names["episodes"] and list(map(plain, names["time"])) == ["time"]:
        names["time"] = []  # it could be the time of day, whose return to 0 begins no episode
    any_end = _find_usual(free, ANY_END, is_vector=False)
    if any_end and not names["terminated"] and not names["truncated"]:
        raise ValueError(
            f"Column {any_end[0]!r} could mark terminations or time limits, which give different values. "
            "Rename it, or pass it to Transitions.from_table, as terminated or truncated."
        )
    names["terminated"] = names["terminated"] or any_end
    return names


def _find_named(table: Table, given: Columns, role: str) -> Names:
    if isinstance(given, Mapping):
        return {key: _flat(_find_named(table, part, role)) for key, part in given.items()}
    found = []
    for name in [given] if isinstance(given, str | int) else given:
        matches = [str(name)] if str(name) in table.columns else [own for own in table.columns if plain(own) == plain(name)]
        if len(matches) != 1:
            problem = f"could be any of {matches}" if matches else f"is not among the columns {list(table.columns)}"
            raise ValueError(f"{role} names {name!r}, which {problem}")
        found += matches
    return found


def _find_usual(columns: list[str], usual: tuple[str, ...], is_vector: bool) -> list[str]:
    for stem in map(plain, usual):
        exact = [name for name in columns if plain(name) == stem]
        if len(exact) > 1:
            raise ValueError(f"The columns {exact} have the same meaning: name one in Transitions.from_table")
        numbered = [name for name in columns if is_vector and re.fullmatch(rf"{stem}\d+", plain(name))]
        if exact or numbered:
            return exact or sorted(numbered, key=lambda name: int(plain(name).removeprefix(stem)))
    return []


def _count_rows(table: Table, names: Mapping[str, Names]) -> int:
    def length(column: Tree) -> int:
        if isinstance(column, Mapping):
            return length(next(iter(column.values())))
        return len(column) if getattr(column, "ndim", 1) and hasattr(column, "__len__") else 0

    lengths = {name: length(table.columns[name]) for found in names.values() for name in _flat(found)}
    reward = _flat(names["rewards"])[0]
    if not lengths[reward]:
        raise ValueError("The table has no rows")
    for name, n in lengths.items():
        if n != lengths[reward]:
            raise ValueError(f"Column {name!r} has {n} rows, but column {reward!r} has {lengths[reward]}")
    return lengths[reward]


def _read_ends(cells: Cells, names: Mapping[str, Names], n: int) -> tuple[np.ndarray, np.ndarray]:
    terminated, truncated = (
        cells.flags(_flat(names[role])[0]) if names[role] else np.zeros(n, bool) for role in ("terminated", "truncated")
    )
    marks_any_end = any(plain(name) in ANY_END for name in names["terminated"])
    return terminated & ~truncated if marks_any_end else terminated, truncated


def _find_order(cells: Cells, names: Mapping[str, Names], n: int) -> Order:
    episodes = np.zeros(n, int)
    if names["episodes"]:
        ids = np.column_stack([cells.ids(name) for name in names["episodes"]])
        _, first_rows, places = np.unique(ids, axis=0, return_index=True, return_inverse=True)
        episodes = first_rows[places.ravel()]
    if not names["time"]:
        rows = np.argsort(episodes, kind="stable")
        is_first = np.diff(episodes[rows], prepend=-1) != 0
        _refuse_disorder(cells, names, rows, is_first)
        return Order(rows, is_first, np.zeros(n, bool))
    name = _flat(names["time"])[0]
    times = cells.times(name)
    if not names["episodes"] and len(np.unique(times)) < n:  # the clock starts again with each episode
        episodes = np.cumsum(np.r_[False, times[1:] < times[:-1]])
    rows = np.lexsort((times, episodes))
    is_first = np.diff(episodes[rows], prepend=-1) != 0
    is_repeated = (times[rows] == np.roll(times[rows], 1)) & ~is_first
    if is_repeated.any():
        row = rows[is_repeated.argmax()]
        cells.table.refuse(name, row, f"the time {times[row]} comes twice in one episode. Remove the row, or name episodes.")
    last_times = times[rows][np.roll(is_first, -1)]
    return Order(rows, is_first, _find_gaps(times[rows], is_first), end_together=len(np.unique(last_times)) == 1)


def _refuse_disorder(cells: Cells, names: Mapping[str, Names], rows: np.ndarray, is_first: np.ndarray) -> None:
    """Without a time, each episode's rows must be in order. Raise if an unused column counts its steps in another."""
    used = {name for found in names.values() for name in _flat(found)}
    episodes = np.cumsum(is_first)
    within = ~is_first[1:]
    for name in cells.table.columns.keys() - used:
        if np.shape(cells.table.columns[name]) != (len(rows),) or within.sum() < FEWEST_COUNTED:
            continue
        try:
            times = cells.times(name)[rows]
        except ValueError, TypeError:  # it is no time
            continue
        intervals = np.diff(times[np.lexsort((times, episodes))].astype(np.float64))[within]
        is_counter = intervals.min() > 0 and np.mean(intervals == intervals.min()) > 0.5
        rises = (times[1:] > times[:-1])[within]
        if is_counter and rises.any() and not rises.all():
            raise ValueError(
                f"Column {name!r} seems to count the steps, and the rows are not in its order. "
                "Pass it to Transitions.from_table as time, or drop it."
            )


def _find_gaps(times: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Only evenly spaced times show that steps are missing, because events come when they do."""
    if times.dtype.kind == "M":
        return _find_missing_dates(times, is_first)
    if times.dtype.kind not in "iuf" or is_first.all():
        return np.zeros(len(times), bool)
    intervals = np.diff(times.astype(np.float64), prepend=0)
    usual = np.median(intervals[~is_first])
    if np.mean(np.isclose(intervals[~is_first], usual, rtol=0.01)) <= 0.5:
        return np.zeros(len(times), bool)
    first_time = times[is_first].min()
    counts_steps = first_time <= usual and np.mean(times[is_first] == first_time) >= 0.5
    return np.where(is_first, counts_steps & (times > first_time), intervals > GAP * usual)


def _find_missing_dates(dates: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """A date is missing if the episodes share a calendar that has it. One that they all skip, such as a Sunday, is not."""
    calendar, places = np.unique(dates, return_inverse=True)
    intervals = np.diff(places, prepend=0)
    is_shared = SHARED_DATES * len(calendar) <= len(dates) and np.sum(intervals[~is_first] == 1) > 0.5 * np.sum(~is_first)
    return is_shared & ~is_first & (intervals > 1)


def _refuse_unmarked_ends(names: Mapping[str, Names], order: Order) -> None:
    """Episodes that all stop at one length or at one time were cut short. So may the last one be."""
    lengths = np.diff(np.flatnonzero(np.r_[order.is_first, True]))
    if not names["terminated"] and not names["truncated"] and len(set(lengths[:-1])) > 1 and not order.end_together:
        raise ValueError(
            "The episodes differ in length, and no column says whether they ended or were cut short, which give different "
            "values. Add a column named 'terminated' that is true where an episode really ended, and false elsewhere."
        )


def _gather(cells: Cells, names: Names, rows: np.ndarray) -> Tree:
    """These rows of one column, or of several side by side."""
    if isinstance(names, dict):
        return {key: _gather(cells, part, rows) for key, part in names.items()}
    parts = [_filled(cells, name, rows) for name in names]
    if len(parts) > 1:
        return np.hstack([part.reshape(len(rows), -1) for part in parts])
    return parts[0]


def _filled(cells: Cells, name: str, rows: np.ndarray) -> Tree:
    values = take(cells.numbers(name), rows)
    for leaf in leaves(values):
        if leaf.dtype.kind == "f":
            bad = ~(np.abs(leaf) <= LARGEST).reshape(n_rows(leaf), -1).all(1)
            if bad.any():
                cells.table.refuse(name, rows[bad].min(), "a number is missing or not finite")
    return whole_if_possible(values) if cells.is_text(name) else values
