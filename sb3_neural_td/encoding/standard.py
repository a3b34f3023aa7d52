"""Inputs for the deep network, which has biases and normalises its own layers: each is only standardised."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_neural_td.core.problem import Inputs
from sb3_neural_td.core.simd import compiled
from sb3_neural_td.encoding.arrays import Array
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.statistics import CLIP, FAR_CLIP, Moments, bulk_moments, has_far_values

#: In spreads, the furthest point that a mean slides toward
FURTHEST_MOVE = 3


@compiled
def write_standardised(out: np.ndarray, at: int, rows: np.ndarray, mean: np.ndarray, spread: np.ndarray, clip: float) -> None:
    """``standardised`` for arrays, in one pass, into the columns of ``out`` from ``at`` on."""
    factors = np.zeros(len(spread))
    for i in range(len(spread)):
        factors[i] = 1 / spread[i] if spread[i] > 0 else 0
    for row in range(len(rows)):
        numbers, written = rows[row], out[row, at:]
        for i in range(len(numbers)):
            written[i] = min(max((numbers[i] - mean[i]) * factors[i], -CLIP), CLIP)
        if clip > CLIP:
            for i in range(len(numbers)):
                size = abs((numbers[i] - mean[i]) * factors[i])
                if size > CLIP:
                    written[i] *= min(1 + math.log(size / CLIP), clip / CLIP)


def standardised(numbers: th.Tensor, mean: th.Tensor, spread: th.Tensor, clip: th.Tensor) -> th.Tensor:
    """(x - mean) / spread, and 0 for a constant input. Beyond ±``CLIP`` it grows as a logarithm, up to ±``clip``."""
    z = (numbers - mean) / th.where(spread > 0, spread, th.inf)
    growth = 1 + (z.abs().clamp(min=CLIP) / CLIP).log()
    return (z.clamp(-CLIP, CLIP) * growth.minimum(clip.double().clamp(min=CLIP) / CLIP)).float()


def slide(mean: th.Tensor, spread: th.Tensor, toward: Moments, share: float) -> None:
    """
    Move two buffers a share of the way to new moments. An input that was constant takes its new ones at once.

    The spread moves by a factor and the mean by a few spreads at most, so that one odd sample is soon forgotten.
    """
    old = Moments(mean.cpu().numpy(), spread.cpu().numpy().clip(min=0))
    new = toward
    if share < 1:
        spreads = np.where(toward.spread > 0, old.spread ** (1 - share) * toward.spread**share, old.spread)
        move = (toward.mean - old.mean).clip(-FURTHEST_MOVE * spreads, FURTHEST_MOVE * spreads)
        varied = old.spread > 0
        new = Moments(np.where(varied, old.mean + share * move, toward.mean), np.where(varied, spreads, toward.spread))
    mean.copy_(th.from_numpy(new.mean))
    spread.copy_(th.from_numpy(new.spread))


class StandardEncoder(Encoder):
    """
    Join [standardised observation, sines of it, action, a constant, one-hot codes], each input with a spread of about 1.

    A bounded action is scaled to [-1, 1], so that its scale does not follow a policy that has settled on one action.
    """

    offsets: th.Tensor
    constants: th.Tensor
    #: ``CLIP``, until the data has shown values beyond it that must be told apart
    clip: th.Tensor
    can_leave_out = False

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space | None, n_waves: int, generator: th.Generator
    ) -> None:
        super().__init__(observation_space, action_space, n_waves, generator)
        self.register_buffer("whitening", th.zeros(0, 0), persistent=False)
        self.register_buffer("tails", th.zeros_like(self.tails), persistent=False)
        self.register_buffer("clip", th.tensor(CLIP))
        self.constants.fill_(1)
        self.n_waves = len(self.phases)
        #: Where the numbers of the action are among the inputs
        self.action_inputs = slice(self.n_observed + self.n_waves, len(self.mean) + self.n_waves)
        self.has_bounded_actions = isinstance(action_space, spaces.Box) and action_space.is_bounded()

    def _load_from_state_dict(self, state: dict[str, th.Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}n_fitted" in state:
            state.setdefault(f"{prefix}clip", th.tensor(CLIP))  # format 3 has none
        super()._load_from_state_dict(state, prefix, *args)

    def forward(self, parts: Sequence[Array], n: int, states: np.ndarray | None = None) -> tuple[Array, Array]:
        xp: ModuleType = th if isinstance(parts[0], th.Tensor) else np
        if states is not None:
            parts = [part[states] if i < self.n_parts else part for i, part in enumerate(parts)]
        values = self._values_of_tensors(parts, n) if xp is th else self._values_of_arrays(parts, n)
        offsets = self.offsets if xp is th else self.offsets.cpu().numpy()
        if not self.codes:
            return values, xp.broadcast_to(offsets, (n, 0))
        return values, self._join(parts, self.codes, xp, "int64") + offsets

    def _values_of_tensors(self, parts: Sequence[th.Tensor], n: int) -> th.Tensor:
        constants = self.constants.expand(n, -1)
        if not self.numbers:
            return constants
        numbers = standardised(self._join(parts, self.numbers, th, "float64"), self.mean, self.spread, self.clip)
        state = numbers[:, : self.n_observed]
        waves = [th.sin(self.unit * state @ self.frequencies + self.phases)] if self.n_waves else []
        return th.cat([state, *waves, numbers[:, self.n_observed :], constants], 1)

    def _values_of_arrays(self, parts: Sequence[np.ndarray], n: int) -> np.ndarray:
        values = np.empty((n, self.n_active), np.float32)
        values[:, self.action_inputs.stop :] = 1
        mean = self.mean.cpu().numpy()
        spread = self.spread.cpu().numpy()
        first = 0
        for i in self.numbers:
            size = math.prod(self.spaces[i].shape or ())
            rows = as_floats(parts[i].reshape(n, size))
            at = first if i < self.n_parts else self.action_inputs.start
            write_standardised(values, at, rows, mean[first : first + size], spread[first : first + size], self.clip.item())
            first += size
        if self.n_waves:
            angles = values[:, : self.n_observed] @ (self.unit * self.frequencies.cpu().numpy()) + self.phases.cpu().numpy()
            values[:, self.n_observed : self.action_inputs.start] = np.sin(angles)
        return values

    def action_gains(self) -> np.ndarray:
        """The slope of each input of the action in its number."""
        spread = self.spread.cpu().numpy()[self.n_observed :]
        return 1 / np.where(spread > 0, spread, np.inf)

    def encode(self, parts: list[np.ndarray]) -> Inputs:
        values, columns = self.forward(parts, len(parts[0]))
        return Inputs(values, columns)

    def _sample(self, parts: list[np.ndarray]) -> tuple[np.ndarray, Moments]:
        sample, moments = super()._sample(parts)
        moments = bulk_moments(sample, moments)
        if self.has_bounded_actions:
            low, high = (bound.ravel().astype(np.float64) for bound in (self.spaces[-1].low, self.spaces[-1].high))
            moments.mean[self.n_observed :] = (low + high) / 2
            moments.spread[self.n_observed :] = (high - low) / 2
        return sample, moments

    def fit(self, parts: list[np.ndarray], relevant: np.ndarray | None = None) -> None:
        """Take the scales from these rows. Every input is read."""
        self.n_fitted.fill_(len(parts[0]))
        self.clip.fill_(CLIP)
        self.slide(parts, 1.0)

    def slide(self, parts: list[np.ndarray], share: float) -> None:
        """Move the scales a share of the way to those of these rows."""
        if not self.numbers:
            return
        sample, moments = self._sample(parts)
        slide(self.mean, self.spread, moments, share)
        if has_far_values(sample[:, : self.n_observed]):
            self.clip.fill_(FAR_CLIP)


def as_floats(rows: np.ndarray) -> np.ndarray:
    """Contiguous rows in one of the two dtypes for which the kernel is compiled."""
    return np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64)
