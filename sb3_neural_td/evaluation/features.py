"""Features of (s, a), in which the data's coverage is measured and the critic's TD errors are weighed."""

from typing import Any

import numpy as np
import torch as th
from scipy import sparse

from sb3_neural_td.core.network import first_layer
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import take
from sb3_neural_td.encoding.spaces import arrange, categories
from sb3_neural_td.evaluation.agent import chunks

N_FEATURES = 256
#: A space with at most this many (s, a) pairs is treated as a table
MAX_CELLS = 2**20
#: Added to the features' sums of squares, to which one row adds about 1
RIDGE = 1e-2
#: Images are pooled to this many pixels a side
POOLED = 12
ACTION_GAIN = 2.0


class Features:
    """One-hot codes for a table. Otherwise a constant and random ReLU units of the critic's inputs."""

    def __init__(self, critic: NeuralTDCritic, observations: Any, actions: np.ndarray, seed: int) -> None:
        self.encoder = encoder = critic.encoder
        self.observation_space = critic.observation_space
        self.is_table = len(encoder.codes) == len(encoder.spaces)
        if self.is_table:
            self.lowest, self.sizes = map(np.concatenate, zip(*map(categories, encoder.spaces), strict=True))
            self.size = int(min(np.prod(self.sizes, dtype=float), MAX_CELLS + 1))
            self.is_table = self.size <= MAX_CELLS
        if self.is_table:
            return
        self.size, generator = N_FEATURES, th.Generator().manual_seed(seed)
        self.weights = th.randn(encoder.n_inputs, self.size, generator=generator)
        if encoder.n_parts in encoder.codes:  # let the units tell discrete actions well apart
            self.weights[-int(categories(critic.action_space)[1].sum()) :] *= ACTION_GAIN / encoder.unit
        if encoder.images:
            pixels = self._pixels(arrange(self.observation_space, take(observations, np.s_[:: 1 + len(actions) // 512])))
            self.centre, spread = pixels.mean(0), pixels.var(0, correction=0).sum().sqrt()
            self.projection = th.randn(pixels.shape[1], self.size, generator=generator) / spread.clamp(min=1e-6)

    def _pixels(self, parts: list[np.ndarray]) -> th.Tensor:
        stacks = (th.as_tensor(np.array(stack, np.float32)) for stack in self.encoder.channels_first(parts))
        return th.cat([th.nn.functional.adaptive_avg_pool2d(stack, POOLED).flatten(1) for stack in stacks], 1)

    def __call__(self, observations: Any, actions: np.ndarray) -> Any:
        """(n, size), sparse for a table."""
        parts, n = [*arrange(self.observation_space, observations), actions], len(actions)
        if self.is_table:
            codes = np.hstack([part.reshape(n, -1) for part in parts]) - self.lowest
            cells = np.ravel_multi_index(codes.T, self.sizes).astype(np.int32)  # SciPy 1.11 solves with no other indices
            return sparse.csr_array((np.ones(n), cells, np.arange(n + 1, dtype=np.int32)), (n, self.size))
        inputs = self.encoder.encode(parts)
        z = first_layer(self.weights, th.as_tensor(inputs.values), th.as_tensor(inputs.columns))
        if self.encoder.images:
            z += (self._pixels(parts) - self.centre) @ self.projection
        z.relu_().mul_((2 / self.size) ** 0.5)
        z[:, 0] = 1
        return z.numpy()

    def chunks(self, n: int) -> list[slice]:
        return [np.s_[:n]] if self.is_table else chunks(self.observation_space, n, most=4096)


class Support:
    """
    Which (s, a) the data says something about: those whose leverage φ (Σ φφ)⁻¹ φ is at most that of a lone row.

    In a table, these are the pairs that occur.
    """

    def __init__(self, features: Features, observations: Any, actions: np.ndarray) -> None:
        self.features = features
        batches = (features(take(observations, rows), actions[rows]) for rows in features.chunks(len(actions)))
        if features.is_table:
            self.seen = next(batches).sum(0) > 0
        else:
            gram = sum(gram_of(batch, batch) for batch in batches)
            variances, axes = np.linalg.eigh(gram)
            self.whitening = (axes / np.sqrt(variances.clip(0) + RIDGE)).astype(np.float32)

    def covers(self, observations: Any, actions: np.ndarray) -> np.ndarray:
        batches = (self.features(take(observations, rows), actions[rows]) for rows in self.features.chunks(len(actions)))
        if self.features.is_table:
            return next(batches) @ self.seen > 0
        return np.concatenate([np.square(batch @ self.whitening).sum(1) <= 1 for batch in batches])


def gram_of(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.T.astype(np.float64) @ right.astype(np.float64)
