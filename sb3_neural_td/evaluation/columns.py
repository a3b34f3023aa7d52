"""Observations and actions as the columns of one matrix, and back."""

import math

import numpy as np
from gymnasium import spaces

from sb3_neural_td.encoding.arrays import Tree, leaves, take, tree_map
from sb3_neural_td.encoding.spaces import categories, is_categorical, is_image, subspaces

#: A column with at most so many distinct values, each seen so often on average, takes no others
MOST_LEVELS = 128
ROWS_PER_LEVEL = 20
#: Decoded numbers may pass the logged range by this share of it
MARGIN = 0.25


def width_of(space: spaces.Space) -> float:
    """The number of columns; infinite with images."""
    parts = subspaces(space)
    if any(map(is_image, parts)):
        return math.inf
    return sum(int(categories(part)[1].sum()) if is_categorical(part) else math.prod(part.shape) for part in parts)


class Columns:
    """
    Numbers as they are, and categories as one-hot codes.

    :param batch: Logged values, which show the range of each column and whether it has only a few levels
    """

    def __init__(self, space: spaces.Space, batch: Tree) -> None:
        self.parts = subspaces(space)
        self.template = take(batch, np.s_[:1])
        matrix = self.encode(batch)
        self.low = matrix.min(0)
        self.high = matrix.max(0)
        #: Columns with two values, whose next value is a matter of chance and not of distance
        self.is_binary = ((matrix == self.low) | (matrix == self.high)).all(0) & (self.high > self.low)
        most_levels = min(MOST_LEVELS, len(matrix) // ROWS_PER_LEVEL)
        self.levels = {place: seen for place, seen in enumerate(map(np.unique, matrix.T)) if 2 < len(seen) <= most_levels}
        self.groups: list[slice] = []
        floors: list[float] = []
        ceilings: list[float] = []
        for part in self.parts:
            if is_categorical(part):
                for size in categories(part)[1]:
                    self.groups.append(np.s_[len(floors) : len(floors) + size])
                    floors += [0] * size
                    ceilings += [1] * size
            else:
                floors += np.broadcast_to(getattr(part, "low", 0), part.shape).ravel().tolist()
                ceilings += np.broadcast_to(getattr(part, "high", 1), part.shape).ravel().tolist()
        margin = MARGIN * (self.high - self.low)
        self.floor = np.clip(floors, self.low - margin, self.low)
        self.ceiling = np.clip(ceilings, self.high, self.high + margin)

    def encode(self, batch: Tree) -> np.ndarray:
        blocks = []
        for part, leaf in zip(self.parts, leaves(batch), strict=True):
            rows = leaf.reshape(len(leaf), -1)
            if is_categorical(part):
                blocks += [
                    codes[:, None] == start + np.arange(size)
                    for codes, start, size in zip(rows.T, *categories(part), strict=True)
                ]
            else:
                blocks.append(rows)
        return np.hstack(blocks, dtype=np.float64)

    def settle(self, matrix: np.ndarray) -> np.ndarray:
        """The nearest values that the columns can take."""
        matrix = matrix.clip(self.floor, self.ceiling)
        for place, levels in self.levels.items():
            matrix[:, place] = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, matrix[:, place])]
        return matrix

    def decode(self, matrix: np.ndarray) -> Tree:
        arrays = []
        first = 0
        for part, example in zip(self.parts, leaves(self.template), strict=True):
            if is_categorical(part):
                starts, sizes = categories(part)
                codes = np.split(matrix[:, first : first + sizes.sum()], np.cumsum(sizes)[:-1], axis=1)
                block = starts + np.column_stack([code.argmax(1) for code in codes])
                first += sizes.sum()
            else:
                block = matrix[:, first : first + example.size]
                first += example.size
            block = block if example.dtype.kind == "f" else block.round()
            arrays.append(block.astype(example.dtype).reshape(-1, *example.shape[1:]))
        remaining = iter(arrays)
        return tree_map(lambda _: next(remaining), self.template)
