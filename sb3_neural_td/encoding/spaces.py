"""Gymnasium spaces: checking batches against them, and describing them in plain data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from sb3_neural_td.encoding.arrays import Array, Parts, Tree, as_array, check_finite, named_leaves, refuse_rows, transpose

SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
#: One of ``SIMPLE``. Which one is known from its place among an encoder's parts, which the checker cannot follow.
type SimpleSpace = Any
#: An image has at least so many pixels a side
SMALLEST_IMAGE = 8
#: An action may pass its bounds by this share, which rescaling can add
SLACK = 1e-5


def subspaces(space: spaces.Space) -> list[SimpleSpace]:
    """The simple spaces inside ``space``, in the order of ``leaves(read(space, ...))``."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        return [leaf for part in (space.values() if isinstance(space, spaces.Dict) else space) for leaf in subspaces(part)]
    if not isinstance(space, SIMPLE) or 0 in (space.shape or ()):
        raise ValueError(f"Expected a non-empty Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple space, got {space!r}")
    return [space]


def arrange(space: spaces.Space, tree: Tree) -> list[Array]:
    """The arrays or tensors of a tree, in the order of ``subspaces``."""
    if isinstance(space, spaces.Dict):
        return [leaf for key, part in space.items() for leaf in arrange(part, tree[key])]
    if isinstance(space, spaces.Tuple):
        items = tree.swapaxes(0, 1) if getattr(tree, "ndim", 0) > 1 else tree  # rows of plain numbers, as in Blackjack
        return [leaf for part, item in zip(space, items, strict=True) for leaf in arrange(part, item)]
    return [tree]


def is_image(space: spaces.Space) -> bool:
    """A Box with three axes and at least 8 x 8 pixels."""
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and sorted(space.shape)[1] >= SMALLEST_IMAGE


def is_categorical(space: spaces.Space | None) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def count_numbers(simple_spaces: Sequence[spaces.Space]) -> int:
    """How many real numbers these spaces hold, outside of images."""
    return sum(math.prod(space.shape or ()) for space in simple_spaces if not is_categorical(space) and not is_image(space))


def select_keys(space: spaces.Space, keys: Sequence[str] | None) -> spaces.Space:
    """The part of a Dict space that ``observation_keys`` names."""
    if keys is None:
        return space
    if not isinstance(space, spaces.Dict) or isinstance(keys, str) or not keys or not set(keys) <= set(space.keys()):
        raise ValueError(f"observation_keys must be a list of keys of a Dict space, got {keys!r} for {space}")
    return spaces.Dict([(key, part) for key, part in space.items() if key in keys])


def categories(space: SimpleSpace) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each entry of a Discrete or MultiDiscrete space."""
    return np.ravel(space.start), np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def read(space: spaces.Space, data: Tree, name: str, bounded: bool = False) -> Tree:
    """
    Check one sample or a batch, and return it as a batch.

    :param bounded: Also refuse numbers outside a Box. Observations often leave theirs, under ``VecNormalize`` for one.
    """
    tree = _read(space, data, name, bounded)
    if not isinstance(tree, np.ndarray):
        (first, reference), *others = named_leaves(tree, name)
        for other, leaf in others:
            if len(leaf) != len(reference):
                raise ValueError(f"{other} has {len(leaf)} rows, but {first} has {len(reference)}")
    return tree


def _read(space: spaces.Space, data: Tree, name: str, bounded: bool) -> Tree:
    if isinstance(space, spaces.Dict):
        if isinstance(data, list | tuple | np.ndarray) and len(data) and isinstance(data[0], Mapping):
            data = transpose(data, name)
        missing = [key for key in space if not isinstance(data, Mapping) or key not in data]
        if missing:
            raise ValueError(f"{name} must be a dict with the keys {list(space)}; {missing} are missing")
        return {key: _read(part, data[key], f"{name}[{key!r}]", bounded) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        by_row = isinstance(data, list) or (type(data) is tuple and len(data) != len(space))
        if by_row and data and isinstance(data[0], tuple):
            data = transpose(data, name)
        elif not isinstance(data, tuple):
            data = np.atleast_2d(as_array(data, name)).swapaxes(0, 1)
        if len(data) != len(space):
            raise ValueError(f"{name} has {len(data)} parts, but {space} has {len(space)}")
        return Parts(_read(part, data[i], f"{name}[{i}]", bounded) for i, part in enumerate(space))
    array = as_array(data, name)
    if isinstance(data, Parts):  # rows of nested tuples, split before their space was known
        array = np.moveaxis(array, 0, min(1, array.ndim - 1))
    array = _as_batch(space, array, name)
    check_finite(array, name)
    return _check_members(space, array, name, bounded)


def _as_batch(space: SimpleSpace, array: np.ndarray, name: str) -> np.ndarray:
    shape = space.shape
    size = math.prod(shape)
    if array.size == 0:
        raise ValueError(f"{name} has no rows")
    if array.shape == shape:
        return array[None]
    if array.shape[1:] in (shape, (size,)) or (size == 1 and array.ndim <= 1):
        return array.reshape(-1, *shape)
    if is_image(space) and array.ndim <= 4 and array.shape[-3:] == (*shape[1:], shape[0]):  # SB3 moves the channels first
        return np.moveaxis(array, -1, -3).reshape(-1, *shape)
    raise ValueError(f"{name} has shape {array.shape}, but a row of {space} has shape {shape}")


def _check_members(space: SimpleSpace, array: np.ndarray, name: str, bounded: bool) -> np.ndarray:
    outside = "which is outside the space"
    if isinstance(space, spaces.MultiBinary):
        if array.dtype.kind == "f" or array.min() < 0 or array.max() > 1:
            refuse_rows((array != 0) & (array != 1), array, name, outside)
    elif not isinstance(space, spaces.Box):
        start, sizes = (part.reshape(space.shape) for part in categories(space))
        bad = (array < start) | (array >= start + sizes)
        refuse_rows(bad | (array != np.round(array)) if array.dtype.kind == "f" else bad, array, name, outside)
        return array.astype(np.int64, copy=False)
    elif is_image(space) and space.dtype == np.uint8 and array.dtype != np.uint8:
        refuse_rows((array < 0) | (array > 255) | (array != np.round(array)), array, name, "but pixels are whole, 0 to 255")
        return array.astype(np.uint8)
    elif bounded and ((array < space.low) | (array > space.high)).any():
        slack = SLACK * np.maximum(np.abs(array, dtype=np.float64), 1)
        refuse_rows((array + slack < space.low) | (array - slack > space.high), array, name, outside)
    return array


def describe(space: spaces.Space | None) -> list[object] | None:
    """A space in lists, strings and numbers, which load without running code."""
    if space is None:
        return None
    if isinstance(space, spaces.Dict):
        return ["Dict", [[key, describe(part)] for key, part in space.items()]]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [describe(part) for part in space]]
    if isinstance(space, spaces.Box):
        bounds = [
            bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist() for bound in (space.low, space.high)
        ]
        return ["Box", *bounds, list(space.shape), space.dtype.name]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    return ["MultiBinary", np.array(cast(spaces.MultiBinary, space).n).tolist()]


def rebuild(description: Tree) -> Any:
    """The inverse of ``describe``."""
    match description:
        case None:
            return None
        case ["Dict", parts]:
            return spaces.Dict([(key, rebuild(part)) for key, part in parts])
        case ["Tuple", parts]:
            return spaces.Tuple(map(rebuild, parts))
        case ["Box", low, high, shape, dtype]:
            return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), tuple(shape), dtype)
        case ["Discrete", n, start]:
            return spaces.Discrete(n, start=start)
        case ["MultiDiscrete", sizes, start]:
            return spaces.MultiDiscrete(sizes, start=start)
        case ["MultiBinary", n]:
            return spaces.MultiBinary(n)
    raise ValueError(f"Unknown space {description!r}")
