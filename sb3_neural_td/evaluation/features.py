"""Evaluation's one feature map. Coverage, the weights of logged rows and the slopes of actions are all linear in it."""

import math

import numpy as np
import torch as th
from scipy import sparse

from sb3_neural_td.acting.batches import chunks
from sb3_neural_td.core.network import first_layer
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import Tree, n_rows, take
from sb3_neural_td.encoding.encoder import Encoder, is_categorical
from sb3_neural_td.encoding.spaces import arrange, categories, subspaces

#: (rows, features), sparse for a table
type Matrix = np.ndarray | sparse.csr_array

N_FEATURES = 256
#: A space with at most this many (s, a) pairs is treated as a table
MAX_CELLS = 2**20
#: Added to the features' sums of squares, to which one row adds about 1
RIDGE = 1e-2
#: Images are pooled to this many pixels a side, and centred on about this many of them
POOLED = 12
N_IMAGES = 512
#: Lets the units tell discrete actions well apart
ACTION_GAIN = 2.0
#: Rows of features that are held at once
CHUNK = 4096


class Features:
    """
    One-hot codes for a table of (s, a). Otherwise a constant and random ReLU units of the encoded input.

    :param critic: Only its spaces and options are read. Those of a V critic give features of the observation alone.
    :param observations: With ``actions``, the rows from which the scales are taken
    """

    def __init__(
        self, critic: NeuralTDCritic, observations: Tree, actions: np.ndarray | None, seed: int, size: int = N_FEATURES
    ) -> None:
        self.observation_space = critic.observation_space
        action_space = critic.action_space
        simple_spaces = [*subspaces(self.observation_space), action_space]
        self.is_table = all(map(is_categorical, simple_spaces))
        if self.is_table:
            self.lowest = np.concatenate([categories(space)[0] for space in simple_spaces])
            self.sizes = np.concatenate([categories(space)[1] for space in simple_spaces])
            self.size = math.prod(self.sizes.tolist())
            self.is_table = self.size <= MAX_CELLS
        if self.is_table:
            return
        self.size = size
        generator = th.Generator().manual_seed(seed)
        self.encoder = Encoder(self.observation_space, action_space, critic.options.fourier_features, generator)
        self.encoder.fit(self._parts(observations, actions))
        self.weights = th.randn(self.encoder.n_inputs, size, generator=generator)
        if is_categorical(action_space):
            self.weights[-int(categories(action_space)[1].sum()) :] *= ACTION_GAIN / self.encoder.unit
        self.reads_images = critic.reads_images
        if self.reads_images:
            pixels = self._pixels(self._parts(take(observations, np.s_[:: 1 + n_rows(observations) // N_IMAGES]), None))
            self.centre = pixels.mean(0)
            spread = pixels.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
            self.projection = th.randn(pixels.shape[1], size, generator=generator) / spread

    def _parts(self, observations: Tree, actions: np.ndarray | None) -> list[np.ndarray]:
        return arrange(self.observation_space, observations) + ([] if actions is None else [actions])

    def _pixels(self, parts: list[np.ndarray]) -> th.Tensor:
        stacks = (th.as_tensor(np.array(stack, np.float32)) for stack in self.encoder.channels_first(parts))
        return th.cat([th.nn.functional.adaptive_avg_pool2d(stack, POOLED).flatten(1) for stack in stacks], 1)

    def __call__(self, observations: Tree, actions: np.ndarray | None = None) -> Matrix:
        parts = self._parts(observations, actions)
        n = len(parts[0])
        if self.is_table:
            codes = np.hstack([part.reshape(n, -1) for part in parts]) - self.lowest
            cells = np.ravel_multi_index(codes.T, self.sizes).astype(np.int32)
            return sparse.csr_array((np.ones(n), cells, np.arange(n + 1, dtype=np.int32)), (n, self.size))
        inputs = self.encoder.encode(parts)
        units = first_layer(self.weights, th.as_tensor(inputs.values), th.as_tensor(inputs.columns))
        if self.reads_images:
            units += (self._pixels(parts) - self.centre) @ self.projection
        units.relu_().mul_((2 / self.size) ** 0.5)
        units[:, 0] = 1
        return units.numpy()

    def chunks(self, observations: Tree) -> list[slice]:
        return [np.s_[:]] if self.is_table else chunks(observations, CHUNK)


class Support:
    """
    Which (s, a) the data says something about: those whose leverage φ (Σ φφ)⁻¹ φ is at most that of a lone row.

    In a table, these are the pairs that occur.
    """

    def __init__(self, features: Features, observations: Tree, actions: np.ndarray) -> None:
        self.features = features
        batches = (features(take(observations, rows), actions[rows]) for rows in features.chunks(observations))
        if features.is_table:
            self.seen = next(batches).sum(0) > 0
        else:
            variances, axes = np.linalg.eigh(sum(gram_of(batch, batch) for batch in batches))
            self.whitening = (axes / np.sqrt(variances.clip(0) + RIDGE)).astype(np.float32)

    def covers(self, observations: Tree, actions: np.ndarray) -> np.ndarray:
        batches = (self.features(take(observations, rows), actions[rows]) for rows in self.features.chunks(observations))
        if self.features.is_table:
            return next(batches) @ self.seen > 0
        return np.concatenate([np.square(batch @ self.whitening).sum(1) <= 1 for batch in batches])


def gram_of(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.T.astype(np.float64) @ right.astype(np.float64)
