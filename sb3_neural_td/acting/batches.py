"""Batches of an env's observations. Keys that hold no numbers, such as a text mission, are carried along unread."""

import copy
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.encoding.arrays import Parts, Tree, leaves, n_rows, take
from sb3_neural_td.encoding.spaces import SIMPLE, read

type Rows = np.ndarray | slice

#: Numbers of observation that are copied at once
CHUNK = 2**22


class Situations(NamedTuple):
    """
    All that a policy without a memory is shown, with a row for each decision.

    :param masks: The action masks, for a policy that takes them
    :param first: Whether the row begins an episode; by default none does
    """

    observations: Tree
    masks: np.ndarray | None = None
    first: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return n_rows(self.observations)

    def take(self, rows: Rows) -> Situations:
        masks = None if self.masks is None else self.masks[rows]
        first = None if self.first is None else self.first[rows]
        return Situations(take(self.observations, rows), masks, first)


def chunks(batch: Tree, most: int = 2**16, n: int | None = None) -> list[slice]:
    """Slices of the batch, or of ``n`` rows like its own, that are small enough to copy."""
    row_size = sum(leaf[:1].size for leaf in leaves(batch))
    size = int(np.clip(CHUNK // row_size, 256, most))
    n = n_rows(batch) if n is None else n
    return [np.s_[at : min(at + size, n)] for at in range(0, n, size)]


def is_numeric(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(is_numeric, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(is_numeric, space))
    return isinstance(space, SIMPLE)


def readable(space: spaces.Space, keys: Collection[str] | None = None) -> spaces.Space:
    """The part of an observation that is checked and that a critic reads: these keys, or else all that hold numbers."""
    if isinstance(space, spaces.Dict) and (keys is not None or not is_numeric(space)):
        kept = [(key, part) for key, part in space.items() if is_numeric(part) and (keys is None or key in keys)]
        if kept:
            return spaces.Dict(kept)
    if not is_numeric(space):
        raise ValueError(f"Observations must hold numbers, in a Box, Discrete, MultiDiscrete or MultiBinary, got {space}")
    return space


def read_all(space: spaces.Space, observations: object, name: str) -> Tree:
    """As ``read``, for the keys that ``space`` has. Any others stay, unchecked, because the policy may need them."""
    batch = read(space, observations, name)
    if not isinstance(observations, Mapping):
        return batch
    is_single = np.shape(leaves(batch)[0]) != np.shape(leaves({key: observations[key] for key in batch})[0])
    unread = {key: _unread([part] if is_single else part) for key, part in observations.items() if key not in batch}
    return unread | batch


def _unread(rows: Tree) -> Tree:
    if isinstance(rows, np.ndarray | Mapping):
        return rows
    return np.array(rows) if isinstance(rows[0], np.ndarray) else np.fromiter(rows, object, len(rows))


def allocate(space: spaces.Space, n: int) -> Tree:
    if type(space) is spaces.Box:  # the usual case, before the slow tests for abstract classes
        return np.zeros((n, *space.shape), space.dtype)
    if isinstance(space, spaces.Dict):
        return {key: allocate(part, n) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return Parts(allocate(part, n) for part in space)
    return np.zeros((n, *(space.shape or ())), space.dtype) if is_numeric(space) else np.empty(n, object)


def copy_of(space: spaces.Space, observations: Tree) -> Tree:
    """A vector env's observations, in arrays that it will not write into again."""
    if isinstance(space, spaces.Dict):
        return {key: copy_of(part, observations[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return Parts(copy_of(part, rows) for part, rows in zip(space, observations, strict=True))
    if is_numeric(space):
        return np.array(observations).reshape(-1, *(space.shape or ()))
    return np.fromiter(observations, object, len(observations))


def put(batch: Tree, row: Rows | int, observation: Tree) -> None:
    """Write one observation into a batch. It is cast and broadcast as in SB3's ``DummyVecEnv``."""
    try:
        _put(batch, row, observation)
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise ValueError(f"The env gave an observation that does not fit its observation_space: {error}") from error


def _put(batch: Tree, row: Rows | int, observation: Tree) -> None:
    if isinstance(batch, np.ndarray):
        batch[row] = copy.deepcopy(observation) if batch.dtype == object else observation
        return
    for key in batch if isinstance(batch, dict) else range(len(batch)):
        _put(batch[key], row, observation[key])
