"""From observations and actions to points of the unit sphere."""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_neural_td.core.learner import whole
from sb3_neural_td.core.problem import Inputs
from sb3_neural_td.encoding.arrays import Array
from sb3_neural_td.encoding.images import channels_first, channels_first_space, pixel_scales, pixels_have_drifted
from sb3_neural_td.encoding.spaces import SimpleSpace, categories, count_numbers, is_categorical, is_image, subspaces
from sb3_neural_td.encoding.statistics import CLIP, Moments, bulk_of, heavy_tails, robust_moments, standardise, whitening_of

MAX_INPUTS = 2**16
#: Numbers in one table of encoded rows, at four bytes each
MAX_TABLE = 2**31
#: Numbers that are encoded at a time
CHUNK = 2**18
#: Whitening costs the square of the inputs' number for each row. More inputs than this are only standardised.
MAX_WHITENED = 128
#: The scales are estimated from at most so many rows, and so many numbers
SAMPLE_ROWS = 20_000
SAMPLE_NUMBERS = 2**23
# Lengths of the parts of an input, where the observation has length 1. An action input counts for half of another.
CONSTANT = 0.7
WAVES = 0.6
ACTION = 0.5
FREQUENCY = 2.5


class Encoder(nn.Module):
    """
    Join [whitened observation, sines of it, standardised action, a constant, one-hot codes] and scale to length 1.

    The constant keeps the observation's magnitude, which x / ‖x‖ alone would lose.
    Methods take ``parts``: the observation's arrays in the order of ``subspaces``, then the actions if there are any.
    """

    mean: th.Tensor
    spread: th.Tensor
    #: (3, numbers) the fields of ``Tails``
    tails: th.Tensor
    whitening: th.Tensor
    #: A factor on each of the joined inputs. It is 0 for a number of the observation that is left out as irrelevant.
    gains: th.Tensor
    frequencies: th.Tensor
    phases: th.Tensor
    n_fitted: th.Tensor
    #: (2, channels of all images) as ``pixel_scales`` gives them
    pixels: th.Tensor
    #: Whether ``fit`` heeds ``relevant``
    can_leave_out: ClassVar[bool] = True

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space | None, n_waves: int, generator: th.Generator
    ) -> None:
        super().__init__()
        observed = subspaces(observation_space)
        self.spaces: list[SimpleSpace] = observed + ([] if action_space is None else [action_space])
        self.n_parts = len(observed)
        #: The real numbers in an observation
        self.n_observed = count_numbers(observed)
        # Which parts hold numbers, categories and images
        self.numbers = [i for i, space in enumerate(self.spaces) if count_numbers([space])]
        self.codes = [i for i, space in enumerate(self.spaces) if is_categorical(space)]
        self.images = [i for i, space in enumerate(observed) if is_image(space)]

        n_numbers = count_numbers(self.spaces)
        n_waves = n_waves if self.n_observed else 0
        self._lay_out_codes(n_dense=n_numbers + n_waves + 1)
        n_channels = sum(space.shape[0] for space in self.image_spaces())
        saved = {
            "mean": th.zeros(n_numbers, dtype=th.float64),
            "spread": th.ones(n_numbers, dtype=th.float64),
            "tails": th.zeros(3, n_numbers, dtype=th.float64),
            "whitening": th.eye(self.n_observed if self.n_observed <= MAX_WHITENED else 0),
            "gains": th.ones(self.n_active),
            "frequencies": FREQUENCY * th.randn(self.n_observed, n_waves, generator=generator),
            "phases": 2 * math.pi * th.rand(n_waves, generator=generator),
            "n_fitted": th.zeros((), dtype=th.float64),
            "pixels": th.stack([th.zeros(n_channels), th.ones(n_channels)]),
        }
        for name, tensor in saved.items():
            self.register_buffer(name, tensor, persistent=tensor.numel() > 0)

    def _lay_out_codes(self, n_dense: int) -> None:
        """Place the one-hot codes after the ``n_dense`` other inputs, and give each input its length."""
        coded = [categories(self.spaces[i]) for i in self.codes]
        starts = np.concatenate([[], *(start for start, _ in coded)]).astype(int)
        sizes = np.concatenate([[], *(size for _, size in coded)]).astype(int)
        self.n_active = n_dense + len(sizes)
        self.n_inputs = n_dense + sum(sizes.tolist())
        if self.n_inputs > MAX_INPUTS:
            raise ValueError(
                f"The spaces encode to {self.n_inputs:,} inputs, one-hot codes included; the limit is {MAX_INPUTS:,}"
            )
        self.n_codes = len(sizes)
        self.n_observed_codes = sum(len(categories(self.spaces[i])[0]) for i in self.codes if i < self.n_parts)
        #: The length of one input of the observation
        self.unit = max(self.n_observed + self.n_observed_codes, 1) ** -0.5
        code_values = [self.unit] * self.n_observed_codes + [ACTION * self.unit] * (self.n_codes - self.n_observed_codes)
        self.register_buffer("offsets", th.as_tensor(n_dense + np.cumsum(sizes) - sizes - starts), persistent=False)
        self.register_buffer("constants", th.tensor([CONSTANT, *code_values]), persistent=False)

    @property
    def n_rows_fitted(self) -> int:
        """The size of the latest sample that gave the scales or confirmed them."""
        return whole(self.n_fitted.item())

    @property
    def row_size(self) -> int:
        """The numbers in one encoded row."""
        return self.n_active + self.n_codes

    @property
    def relevant(self) -> np.ndarray:
        """Which numbers of the observation are read."""
        return self.gains[: self.n_observed].cpu().numpy() != 0

    def fingerprint(self) -> bytes:
        """Changes whenever the scales of the numbers do."""
        return b"".join(buffer.cpu().numpy().tobytes() for buffer in (self.mean, self.spread, self.gains))

    def image_spaces(self) -> list[spaces.Box]:
        """The space of each image, with its channels first."""
        return [channels_first_space(self.spaces[i]) for i in self.images]

    def forward(self, parts: Sequence[Array], n: int, states: np.ndarray | None = None) -> tuple[Array, Array]:
        """
        The ``values`` and ``columns`` of ``n`` rows. Images are not read.

        The same lines serve tensors, differentiably, and NumPy arrays, which cost less in small batches.

        :param states: The observation of each row, so that one with many actions is encoded once
        """
        xp: ModuleType = th if isinstance(parts[0], th.Tensor) else np
        own: Mapping[str, Array] = self._buffers if xp is th else self._arrays()
        rows = slice(None) if states is None else states
        pieces = []
        if self.n_observed:
            which = [i for i in self.numbers if i < self.n_parts]
            state = self._standardised(self._join(parts, which, xp, "float64"), slice(self.n_observed), own, xp)
            if len(own["whitening"]):
                state = state @ own["whitening"]
            pieces.append(state[rows])
            if len(own["phases"]):
                waves = xp.sin((state * own["gains"][: self.n_observed]) @ own["frequencies"] + own["phases"])
                pieces.append((waves * (WAVES * (2 / len(own["phases"])) ** 0.5))[rows])
        if self.n_parts in self.numbers:
            actions = self._join(parts, [self.n_parts], xp, "float64")
            pieces.append(self._standardised(actions, slice(self.n_observed, None), own, xp) * ACTION)
        pieces.append(xp.broadcast_to(own["constants"], (n, 1 + self.n_codes)))
        values = xp.concatenate(pieces, 1) * own["gains"]
        lengths = xp.sqrt(xp.einsum("ij,ij->i", values, values)).clip(min=1e-20)

        codes = [xp.broadcast_to(own["offsets"][:0], (n, 0))]
        codes += [self._join(parts, [i], xp, "int64")[rows if i < self.n_parts else slice(None)] for i in self.codes]
        return values / lengths[:, None], xp.concatenate(codes, 1) + own["offsets"]

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: buffer.numpy(force=not buffer.is_cpu) for name, buffer in self._buffers.items() if buffer is not None}

    def _join(self, parts: Sequence[Array], which: list[int], xp: ModuleType, dtype: str) -> Array:
        """Some parts side by side, (n, their entries)."""
        flat = [_cast(parts[i].reshape(-1, math.prod(self.spaces[i].shape)), dtype) for i in which]
        return flat[0] if len(flat) == 1 else xp.concatenate(flat, 1)

    def _standardised(self, numbers: Array, inputs: slice, own: Mapping[str, Array], xp: ModuleType) -> Array:
        """``numbers`` are in float64, so that a large offset does not swallow the signal."""
        z = standardise(numbers, own["mean"][inputs], own["spread"][inputs], own["tails"][:, inputs], xp)
        return _cast(z, "float32") * self.unit

    def channels_first(self, parts: Sequence[Array]) -> tuple[Array, ...]:
        """Views of the images, arrays or tensors, as (n, channels, height, width)."""
        return tuple(channels_first(parts[i], self.spaces[i]) for i in self.images)

    def with_images(self, table: Inputs, stacks: tuple[np.ndarray, ...], frames: np.ndarray) -> Inputs:
        return table._replace(images=stacks, frames=frames, pixel_scales=self.pixels.cpu().numpy().copy())

    def empty(self, n: int) -> Inputs:
        if n * self.row_size > MAX_TABLE:
            raise ValueError(
                f"{n:,} encoded rows, next inputs included, hold {n * self.row_size:,} numbers; the limit is {MAX_TABLE:,}. "
                "Use a smaller window."
            )
        return Inputs(np.zeros((n, self.n_active), np.float32), np.zeros((n, self.n_codes), np.int32))

    def write(self, table: Inputs, at: int | np.ndarray, parts: list[np.ndarray], states: np.ndarray | None = None) -> None:
        """
        Encode NumPy rows into ``table``, a few at a time so that the memory used stays small.

        :param at: The first row to write, or all of them
        :param states: The observation of each row, where they are not simply in order. Actions always come one a row.
        """
        n = len(parts[0] if states is None else states)
        size = 1 + CHUNK // self.n_active
        for first in range(0, n, size):
            rows = slice(first, min(first + size, n))
            observed = parts[: self.n_parts]
            shared = None if states is None else states[rows]
            if shared is None or len(parts[0]) > len(shared):  # picking the rows costs less than encoding all
                chosen = rows if shared is None else shared
                observed = [part[:0] if i in self.images else part[chosen] for i, part in enumerate(observed)]
                shared = None
            actions = [part[rows] for part in parts[self.n_parts :]]
            values, columns = self.forward(observed + actions, rows.stop - first, shared)
            where = slice(at + first, at + rows.stop) if isinstance(at, int) else at[rows]
            table.values[where] = values
            table.columns[where] = columns

    def encode(self, parts: list[np.ndarray]) -> Inputs:
        table = self.empty(len(parts[0]))
        self.write(table, 0, parts)
        return self.with_images(table, self.channels_first(parts), np.arange(len(parts[0]))) if self.images else table

    def _sample(self, parts: list[np.ndarray]) -> tuple[np.ndarray, Moments]:
        """Some rows of numbers, and their moments."""
        n = len(parts[0])
        limit = min(SAMPLE_ROWS, SAMPLE_NUMBERS // len(self.mean))
        rows = slice(None) if n <= limit else np.sort(np.random.default_rng(0).choice(n, limit, replace=False))
        sample = np.hstack([parts[i][rows].reshape(min(n, limit), -1) for i in self.numbers], dtype=np.float64)
        mean, spread = robust_moments(sample)
        if n > limit:  # an input that is rarely on may be missing from the sample
            extent = np.hstack([parts[i].max(0).ravel().astype(float) - parts[i].min(0).ravel() for i in self.numbers])
            spread = np.where(np.ptp(sample, axis=0) > 0, spread, extent / CLIP)
        return sample, Moments(mean, spread)

    def _pixel_scales(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.hstack([pixel_scales(stack) for stack in self.channels_first(parts)])

    def fit(self, parts: list[np.ndarray], relevant: np.ndarray | None = None) -> None:
        """
        Take the scales from these rows.

        :param relevant: Which numbers of the observation to read; all by default
        """
        self.n_fitted.fill_(len(parts[0]))
        relevant = np.ones(self.n_observed, bool) if relevant is None else relevant
        self.gains.copy_(th.as_tensor(self._gains(relevant)))
        if self.images:
            self.pixels.copy_(th.as_tensor(self._pixel_scales(parts)))
        if not self.numbers:
            return
        sample, moments = self._sample(parts)
        tails = np.stack(heavy_tails(sample))
        self.mean.copy_(th.as_tensor(moments.mean))
        self.spread.copy_(th.as_tensor(moments.spread))
        self.tails.copy_(th.as_tensor(tails))
        if len(self.whitening) and relevant.any():
            z = standardise(sample, *moments, tails)[:, : self.n_observed]
            whitening = np.zeros(self.whitening.shape)
            whitening[np.ix_(relevant, relevant)] = whitening_of(z[:, relevant])
            self.whitening.copy_(th.as_tensor(whitening))

    def _gains(self, relevant: np.ndarray) -> np.ndarray:
        """Factors under which each input is as long as it would be if the irrelevant ones did not exist."""
        n_read = max(int(relevant.sum()) + self.n_observed_codes, 1)
        gains = np.full(self.n_active, n_read**-0.5 / self.unit)
        gains[: self.n_observed] *= relevant
        gains[self.n_observed : self.n_observed + len(self.phases)] = 1  # the waves
        gains[self.n_active - self.n_codes - 1] = 1  # the constant
        return gains

    def has_drifted(self, parts: list[np.ndarray]) -> bool:
        """Whether these rows are far from standardised."""
        own = self._arrays()
        if self.images and pixels_have_drifted(own["pixels"], self._pixel_scales(parts)):
            return True
        if not self.numbers:
            return False
        sample, moments = self._sample(parts)
        read = np.ones(len(self.mean), bool)
        read[: self.n_observed] = self.relevant
        if moments.at(read).far_from(Moments(own["mean"], own["spread"]).at(read)):
            return True
        centre, knee, weight = own["tails"]
        heavy = read & (weight > 0)
        return bool(heavy.any()) and bulk_of(sample[:, heavy]).far_from(Moments(centre, knee).at(heavy))


def _cast(array: Array, dtype: str) -> Array:
    return array.to(getattr(th, dtype)) if isinstance(array, th.Tensor) else array.astype(dtype, copy=False)
