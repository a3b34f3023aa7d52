"""Batches as users hold them, turned into NumPy arrays or into dicts and tuples of arrays ("trees")."""

from collections.abc import Callable, KeysView, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch as th
from numpy.typing import ArrayLike

from sb3_neural_td.core.problem import Array as Array

#: An array, or dicts and tuples of arrays that follow a space. Only the space tells which, so the checker cannot.
type Tree = Any
#: What ``as_array`` reads
type Numbers = ArrayLike | th.Tensor | Sequence[th.Tensor]

#: Beyond this, squares overflow
LARGEST = 1e30


class Parts(tuple):
    """A batch from a Tuple space, one entry for each subspace. A plain tuple could also be a sequence of rows."""


def tree_map(function: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Apply ``function`` to the arrays at the same place in each tree."""
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if isinstance(tree, Mapping):
        return {key: tree_map(function, tree[key], *(other[key] for other in others)) for key in tree}
    if isinstance(tree, tuple):
        return Parts(tree_map(function, *parts) for parts in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def named_leaves(tree: Tree, name: str = "") -> list[tuple[str, Array]]:
    if isinstance(tree, Mapping | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return [leaf for key, part in items for leaf in named_leaves(part, f"{name}[{key!r}]")]
    return [] if tree is None else [(name, tree)]


def leaves(tree: Tree) -> list[Array]:
    return [tree] if isinstance(tree, (np.ndarray, th.Tensor)) else [leaf for _, leaf in named_leaves(tree)]


def take(tree: Tree, rows: np.ndarray | slice | SupportsIndex) -> Tree:
    return tree_map(lambda array: array[rows], tree)


def concatenate(trees: list[Tree]) -> Tree:
    if type(trees[0]) is np.ndarray:
        return np.concatenate(trees)
    return tree_map(lambda *arrays: np.concatenate(arrays), *trees)


def n_rows(tree: Tree) -> int:
    return len(leaves(tree)[0])


def extremes(array: np.ndarray, *others: float) -> tuple[float, float]:
    return min(float(array.min()), *others), max(float(array.max()), *others)


def as_array(data: Tree, name: str) -> np.ndarray:
    """An array of real numbers from an array, a tensor, or nested lists of either."""
    if isinstance(data, th.Tensor):
        data = (data.float() if data.dtype == th.bfloat16 else data).numpy(force=True)
    elif isinstance(data, list | tuple) and len(data) and isinstance(data[0], th.Tensor):
        data = [as_array(row, name) for row in data]
    try:
        array = np.asarray(data)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        shapes = [np.shape(np.array(row, dtype=object)) for row in data]
        row = next((i for i, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise ValueError(f"{name}: row {row} has shape {shapes[row]}, but all rows must have one regular shape") from None
    if array.dtype.kind not in "biuf":
        kinds = (np.array(np.array(item).tolist()).dtype.kind for item in (data if array.ndim else []))
        row = next((i for i, kind in enumerate(kinds) if kind not in "biuf"), 0)
        raise ValueError(f"{name}: row {row} does not hold real numbers")
    return array


def as_tree(data: Tree, name: str, n: int) -> Tree:
    """A batch of ``n`` rows, read without knowing its space."""
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()
    if isinstance(data, Mapping):
        return {key: as_tree(part, f"{name}[{key!r}]", n) for key, part in data.items()}
    if isinstance(data, list | tuple) and len(data):
        by_part = isinstance(data, tuple) and len(data) != n and all(_has_rows(part, n) for part in data)
        if by_part or isinstance(data, Parts):
            return Parts(as_tree(part, f"{name}[{i}]", n) for i, part in enumerate(data))
        if isinstance(data[0], Mapping) or (isinstance(data[0], tuple) and any(map(_is_sized, data[0]))):
            return as_tree(transpose(data, name), name, n)
    return as_array(data, name)


def _has_rows(item: Tree, n: int) -> bool:
    if isinstance(item, Mapping):
        return all(_has_rows(part, n) for part in item.values())
    if not _is_sized(item):
        return False
    return len(item) == n or (isinstance(item, tuple) and all(_has_rows(part, n) for part in item))


def _is_sized(item: object) -> bool:
    return isinstance(item, Mapping | list | tuple) or getattr(item, "ndim", 0) > 0


def transpose(rows: Tree, name: str) -> Tree:
    """A dict of lists from a list of dicts, or ``Parts`` of lists from a list of tuples."""

    def keys(row: Tree) -> KeysView[str] | int | None:
        if isinstance(row, Mapping):
            return row.keys()
        return len(row) if _is_sized(row) else None

    for i, row in enumerate(rows):
        if keys(row) is None or keys(row) != keys(rows[0]):
            raise ValueError(f"{name}: row {i} does not have the entries that each row needs")
    if isinstance(rows[0], Mapping):
        return {key: [row[key] for row in rows] for key in rows[0]}
    return Parts(map(list, zip(*rows, strict=True)))


def refuse_rows(bad: np.ndarray, array: np.ndarray, name: str, reason: str) -> None:
    """Raise for the first true entry of ``bad``, which has the shape of ``array``."""
    if bad.any():
        where = np.unravel_index(bad.argmax(), bad.shape)
        raise ValueError(f"{name}: row {where[0]} holds {array[where]}, {reason}")


def check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind == "f" and array.size and not -LARGEST <= float(array.min()) <= float(array.max()) <= LARGEST:
        bad = ~(np.abs(array, dtype=np.float64) <= LARGEST)
        refuse_rows(bad, array, name, f"but numbers must be finite and within ±{LARGEST:g}")


def as_column(data: Tree, name: str) -> np.ndarray:
    """One finite number a row, shape (n,)."""
    array = as_array(data, name)
    if array.ndim > 2 or (array.ndim == 2 and array.shape[1] != 1):
        raise ValueError(f"{name} must have one number a row, shape (n,) or (n, 1), got {array.shape}")
    array = array.reshape(-1)
    check_finite(array, name)
    return array


def as_flags(data: Tree, name: str) -> np.ndarray:
    array = as_column(data, name)
    if array.dtype != bool:
        refuse_rows((array != 0) & (array != 1), array, name, "but a flag must be 0 or 1")
    return array.astype(bool, copy=False)
