"""From observations and actions to points of the unit sphere."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_neural_td.core.learner import whole
from sb3_neural_td.core.problem import Inputs
from sb3_neural_td.encoding.arrays import extremes
from sb3_neural_td.encoding.spaces import categories, count_numbers, is_categorical, is_image, subspaces

MAX_INPUTS = 2**16
#: Numbers in one table of encoded rows, at four bytes each
MAX_TABLE = 2**31
#: Whitening costs the square of the inputs' number for each row. More inputs than this are only standardised.
MAX_WHITENED = 128
#: Rows from which the scales are estimated
N_SAMPLE = 20_000
#: Added to the correlation matrix, so that whitening does not blow up directions that hold only noise
RIDGE = 0.03
#: Standardised inputs are cut here
CLIP = 10.0
# Lengths of the parts of an input, where the observation has length 1. An action input counts for half of another.
CONSTANT, WAVES, ACTION = 0.7, 0.6, 0.5
FREQUENCY = 2.5


class Encoder(nn.Module):
    """
    Join [whitened observation, sines of it, standardised action, a constant, one-hot codes] and scale to length 1.

    The constant keeps the observation's magnitude, which x / ‖x‖ alone would lose.
    Methods take ``parts``: the observation's arrays in the order of ``subspaces``, then the actions if there are any.
    """

    mean: th.Tensor
    spread: th.Tensor
    whitening: th.Tensor
    frequencies: th.Tensor
    phases: th.Tensor
    offsets: th.Tensor
    n_fitted: th.Tensor
    ranges: th.Tensor

    def __init__(self, observation_space: spaces.Space, action_space: Any, n_waves: int, generator: th.Generator) -> None:
        super().__init__()
        observed = subspaces(observation_space)
        self.spaces = observed + ([] if action_space is None else [action_space])
        self.n_parts, self.n_observed, n_numbers = len(observed), count_numbers(observed), count_numbers(self.spaces)
        self.numbers = [i for i, space in enumerate(self.spaces) if count_numbers([space])]
        self.codes = [i for i, space in enumerate(self.spaces) if is_categorical(space)]
        self.images = [i for i, space in enumerate(observed) if is_image(space)]
        starts, sizes = (
            np.concatenate([[], *(categories(self.spaces[i])[k] for i in self.codes)]).astype(int) for k in (0, 1)
        )
        n_waves = n_waves if self.n_observed else 0
        n_dense = n_numbers + n_waves + 1
        self.n_active, self.n_inputs = n_dense + len(sizes), n_dense + sum(sizes.tolist())
        if self.n_inputs > MAX_INPUTS:
            raise ValueError(
                f"The spaces encode to {self.n_inputs:,} inputs, one-hot codes included; the limit is {MAX_INPUTS:,}"
            )

        n_action_codes = len(categories(action_space)[0]) if is_categorical(action_space) else 0
        self.unit = max(self.n_observed + len(sizes) - n_action_codes, 1) ** -0.5
        self.code_values = [self.unit] * (len(sizes) - n_action_codes) + [ACTION * self.unit] * n_action_codes
        self.register_buffer("offsets", th.as_tensor(n_dense + np.cumsum(sizes) - sizes - starts), persistent=False)
        self.register_buffer("constants", th.tensor([CONSTANT, *self.code_values]), persistent=False)
        saved = {
            "mean": th.zeros(n_numbers, dtype=th.float64),
            "spread": th.ones(n_numbers, dtype=th.float64),
            "whitening": th.eye(self.n_observed if self.n_observed <= MAX_WHITENED else 0),
            "frequencies": FREQUENCY * th.randn(self.n_observed, n_waves, generator=generator),
            "phases": 2 * math.pi * th.rand(n_waves, generator=generator),
            "n_fitted": th.zeros((), dtype=th.float64),
            "ranges": th.zeros(len(self.images)),
        }
        for name, tensor in saved.items():
            self.register_buffer(name, tensor, persistent=tensor.numel() > 0)

    @property
    def n_rows_fitted(self) -> int:
        """The size of the latest sample that gave the scales or confirmed them."""
        return whole(self.n_fitted.item())

    def forward(self, parts: list[Any], n: Any, states: Any = None) -> tuple[Any, Any]:
        """
        The ``values`` and ``columns`` of ``n`` rows. Images are not read.

        The same lines serve tensors, differentiably, and NumPy arrays, which cost less in small batches.

        :param states: The observation of each row, so that one with many actions is encoded once
        """
        xp: Any = th if isinstance(parts[0], th.Tensor) else np
        own: Any = self._buffers if xp is th else {name: b.cpu().numpy() for name, b in self._buffers.items()}  # type: ignore[union-attr]

        def cast(array: Any, dtype: Any) -> Any:
            return array.to(dtype) if xp is th else array.astype(dtype, copy=False)

        def join(which: list[int], dtype: Any) -> Any:
            flat = [cast(parts[i].reshape(-1, math.prod(self.spaces[i].shape)), dtype) for i in which]
            return flat[0] if len(flat) == 1 else xp.concatenate(flat, 1)

        def standardised(which: list[int], inputs: slice) -> Any:
            # Centre in float64, so that a large offset does not swallow the signal. A constant input is left out.
            spread = xp.where(own["spread"][inputs] > 0, own["spread"][inputs], math.inf)
            return cast(((join(which, xp.float64) - own["mean"][inputs]) / spread).clip(-CLIP, CLIP), xp.float32) * self.unit

        rows, pieces = slice(None) if states is None else states, []
        codes = [xp.broadcast_to(own["offsets"][:0], (n, 0))]
        if self.n_observed:
            state = standardised([i for i in self.numbers if i < self.n_parts], slice(self.n_observed))
            state = state @ own["whitening"] if len(own["whitening"]) else state
            waves = xp.sin(state @ own["frequencies"] + own["phases"]) * (WAVES * (2 / max(len(own["phases"]), 1)) ** 0.5)
            pieces += [state[rows], waves[rows]]
        if self.n_parts in self.numbers:
            pieces.append(standardised([self.n_parts], slice(self.n_observed, None)) * ACTION)
        codes += [join([i], xp.int64)[rows if i < self.n_parts else slice(None)] for i in self.codes]
        values = xp.concatenate([*pieces, xp.broadcast_to(own["constants"], (n, len(own["constants"])))], 1)
        return values / xp.sqrt(xp.einsum("ij,ij->i", values, values))[:, None], xp.concatenate(codes, 1) + own["offsets"]

    def channels_first(self, parts: list[Any]) -> tuple[Any, ...]:
        """Views of the images, arrays or tensors, as (n, channels, height, width)."""
        shapes = [parts[i].shape[-3:] if parts[i].ndim >= 3 else self.spaces[i].shape for i in self.images]
        stacks = [parts[i].reshape(-1, *shape) for i, shape in zip(self.images, shapes, strict=True)]
        return tuple(x if np.argmin(x.shape[1:]) == 0 else x.swapaxes(1, 3).swapaxes(2, 3) for x in stacks)

    def with_images(self, table: Inputs, stacks: tuple[np.ndarray, ...], frames: np.ndarray) -> Inputs:
        return table._replace(images=stacks, frames=frames, ranges=self.ranges.cpu().numpy().copy())

    def _ranges(self, parts: list[Any]) -> list[float]:
        """The largest magnitude in each stack of images, or 0 where the space is uint8."""
        return [0.0 if self.spaces[i].dtype == np.uint8 else max(map(abs, extremes(parts[i], 0.0))) for i in self.images]

    @property
    def row_size(self) -> int:
        """The numbers in one encoded row."""
        return self.n_active + len(self.code_values)

    def empty(self, n: int) -> Inputs:
        if n * self.row_size > MAX_TABLE:
            raise ValueError(
                f"{n:,} encoded rows, next inputs included, hold {n * self.row_size:,} numbers; the limit is {MAX_TABLE:,}. "
                "Use a smaller window."
            )
        return Inputs(np.zeros((n, self.n_active), np.float32), np.zeros((n, len(self.code_values)), np.int32))

    def write(self, table: Inputs, at: Any, parts: list[Any], states: np.ndarray | None = None) -> None:
        """
        Encode NumPy rows into ``table``, a few at a time so that the memory used stays small.

        :param at: The first row to write, or all of them
        :param states: The observation of each row, where they are not simply in order. Actions always come one a row.
        """
        n, size = len(parts[0] if states is None else states), 1 + 2**18 // self.n_active
        for first in range(0, n, size):
            rows = np.s_[first : min(first + size, n)]
            observed, shared = parts[: self.n_parts], None if states is None else states[rows]
            if shared is None or len(parts[0]) > len(shared):
                chosen, shared = rows if shared is None else shared, None
                observed = [part[:0] if i in self.images else part[chosen] for i, part in enumerate(observed)]
            values, columns = self.forward(
                observed + [part[rows] for part in parts[self.n_parts :]], rows.stop - first, shared
            )
            where = np.s_[at + first : at + rows.stop] if isinstance(at, int) else at[rows]
            table.values[where], table.columns[where] = values, columns

    def encode(self, parts: list[Any]) -> Inputs:
        table = self.empty(len(parts[0]))
        self.write(table, 0, parts)
        return self.with_images(table, self.channels_first(parts), np.arange(len(parts[0]))) if self.images else table

    def _sample(self, parts: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Some rows of numbers, and the mean and spread of each column. Rounding error does not count as spread."""
        n = len(parts[0])
        limit = min(N_SAMPLE, 2**23 // len(self.mean))
        rows = np.s_[:] if n <= limit else np.sort(np.random.default_rng(0).choice(n, limit, replace=False))
        sample = np.hstack([parts[i][rows].reshape(min(n, limit), -1) for i in self.numbers], dtype=np.float64)
        mean, spread = sample.mean(0), sample.std(0)
        if n > limit:  # an input that is rarely on may be missing from the sample
            extent = np.hstack([parts[i].max(0).ravel().astype(float) - parts[i].min(0).ravel() for i in self.numbers])
            spread = np.where(np.ptp(sample, axis=0) > 0, spread, extent / CLIP)
        return sample, mean, np.where(spread > 1e-12 * np.abs(mean), spread, 0.0)

    def fit(self, parts: list[Any]) -> None:
        """Take the scales from these rows."""
        self.n_fitted.fill_(len(parts[0]))
        self.ranges.copy_(th.tensor(self._ranges(parts)))
        if not self.numbers:
            return
        sample, mean, spread = self._sample(parts)
        self.mean.copy_(th.as_tensor(mean))
        self.spread.copy_(th.as_tensor(spread))
        if p := len(self.whitening):
            z = ((sample - mean) / np.where(spread > 0, spread, np.inf)).clip(-CLIP, CLIP)[:, :p]
            variances, axes = np.linalg.eigh(z.T @ z / len(z))
            gains = (variances.clip(0) + RIDGE + p / len(z)) ** -0.5  # few rows say little about correlations
            gains /= np.sqrt(max(np.mean(variances * gains**2), 0.1))
            self.whitening.copy_(th.as_tensor(axes * gains @ axes.T))

    def has_drifted(self, parts: list[Any]) -> bool:
        """Whether these rows are far from standardised, on the whole or in any one input."""
        if any(new > 2 * old for new, old in zip(self._ranges(parts), self.ranges.tolist(), strict=True)):
            return True
        if not self.numbers:
            return False
        _, mean, spread = self._sample(parts)
        old_mean, old_spread = self.mean.cpu().numpy(), self.spread.cpu().numpy()
        if np.any((old_spread == 0) & (spread > 0)):
            return True
        both = (old_spread > 0) & (spread > 0)
        change = np.hypot((mean - old_mean)[both] / old_spread[both], np.log(spread[both] / old_spread[both]))
        return bool(both.any() and (np.sqrt(np.mean(change**2)) > 0.5 or change.max() > 1.5))

    def image_spaces(self) -> list[spaces.Box]:
        """The space of each image, with its channels first."""
        made = []
        for space in (self.spaces[i] for i in self.images):
            shape = space.shape if np.argmin(space.shape) == 0 else (space.shape[2], *space.shape[:2])
            made.append(spaces.Box(space.low.min(), space.high.max(), shape, space.dtype))
        return made
