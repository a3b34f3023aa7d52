"""A small network of several normalised layers, trained in mini-batches by the compiled kernel."""

import math
from itertools import pairwise

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core import dense
from sb3_neural_td.core.network import Network, ValueUnits, momentum_for
from sb3_neural_td.core.problem import Inputs, Problem

#: Rows that are gathered for the kernel at a time.
BLOCK = 1024
#: A round of ``fit`` trains on half as many rows as the data has, within these limits, or on an eighth if that is more
FEWEST_BATCHES = 16
LARGEST_ROUND = 2**16


def normalised_relu(sums: th.Tensor) -> th.Tensor:
    """Scale each row to a root mean square of 1, then apply the ReLU."""
    return (sums * (sums.square().mean(-1, keepdim=True) + dense.NORM_EPSILON).rsqrt()).relu()


class DeepNetwork(Network):
    """
    Hidden layers of ``normalised_relu`` under a trained linear output, with one ball a layer. Its output starts at 0.

    :param n_inputs: One-hot codes included, but not those of ``n_choices``
    :param n_choices: If not 0, the last one-hot input has so many values and is not fed in. It chooses among the outputs
        of a dueling head (Wang et al. 2016), Q(s, a) = V(s) + A(s, a) - the mean of A(s, ·).
    """

    #: (choices, outputs) the weights with which the last layer's outputs are summed for each choice
    signs: th.Tensor
    moments: th.Tensor
    n_steps: th.Tensor

    def __init__(
        self,
        n_inputs: int,
        hidden: list[int],
        n_choices: int,
        step_size: float,
        radius: float,
        batch_size: int,
        generator: th.Generator,
    ) -> None:
        sizes = [n_inputs, *hidden, 1 + n_choices]
        layers = [(2 * th.rand((n + 1) * m, generator=generator) - 1) / n**0.5 for n, m in pairwise(sizes)]
        layers[-1].zero_()
        advantages = th.eye(n_choices) - 1 / n_choices if n_choices else th.zeros(1, 0)
        readouts = th.cat([th.ones(len(advantages), 1), advantages], 1)
        super().__init__(th.cat(layers), readouts, step_size, radius)
        self.sizes = np.array(sizes)
        self.shapes = [(m, n) for n, m in pairwise(sizes)]
        self.n_inputs = n_inputs
        self.n_choices = n_choices
        self.batch_size = batch_size
        self.register_buffer("moments", th.zeros(2, len(self.initial)))
        self.register_buffer("n_steps", th.zeros((), dtype=th.float64))

    def reset(self) -> None:
        super().reset()
        self.moments.zero_()
        self.n_steps.zero_()

    def balls(self, weights: th.Tensor) -> list[th.Tensor]:
        return list(weights.split([(n + 1) * m for m, n in self.shapes]))

    def forward(self, inputs: Inputs) -> th.Tensor:
        n_codes = inputs.columns.shape[1] - min(self.n_choices, 1)
        n_dense = inputs.values.shape[1] - inputs.columns.shape[1]
        (matrix, biases), *layers = (
            (ball[: m * n].view(m, n), ball[m * n :])
            for ball, (m, n) in zip(self.balls(self.average), self.shapes, strict=True)
        )
        sums = inputs.values[:, :n_dense] @ matrix.T[:n_dense] + biases
        for i in range(n_codes):
            sums = sums + inputs.values[:, n_dense + i, None] * nn.functional.embedding(inputs.columns[:, i], matrix.T)
        for matrix, biases in layers:
            sums = nn.functional.linear(normalised_relu(sums), matrix, biases)
        if not self.n_choices:
            return sums[:, 0]
        return (sums * nn.functional.embedding(inputs.columns[:, -1] - self.n_inputs, self.signs)).sum(1)

    def _rows(self, inputs: Inputs, rows: np.ndarray | slice) -> np.ndarray:
        """Rows as the kernel takes them, with their one-hot codes written out."""
        values = inputs.values[rows]
        n_codes = inputs.columns.shape[1] - min(self.n_choices, 1)
        if not n_codes:
            return values
        n_dense = values.shape[1] - inputs.columns.shape[1]
        written = np.zeros((len(values), self.n_inputs), np.float32)
        written[:, :n_dense] = values[:, :n_dense]
        np.put_along_axis(written, inputs.columns[rows, :n_codes], values[:, n_dense : n_dense + n_codes], 1)
        return written

    def _choices(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        if not self.n_choices:
            return np.zeros(len(rows), np.int32)
        return (inputs.columns[rows, -1] - self.n_inputs).astype(np.int32, copy=False)

    def outputs(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        array = _array(self.average)
        result = np.empty(len(rows), np.float32)
        for at in range(0, len(rows), BLOCK):
            block = rows[at : at + BLOCK]
            found = dense.outputs(array, self.sizes, dense.NORMALISED_RELU, self._rows(inputs, block))
            if self.n_choices:
                found = np.einsum("ij,ij->i", found, _array(self.signs)[self._choices(inputs, block)])
            result[at : at + BLOCK] = found.ravel()
        return result

    def choice_outputs(self, inputs: Inputs, k: int) -> np.ndarray:
        found = dense.outputs(_array(self.average), self.sizes, dense.NORMALISED_RELU, self._rows(inputs, slice(None)))
        return np.einsum("ij,kj->ik", found, _array(self.signs))

    def slopes(self, inputs: Inputs, among: slice) -> tuple[np.ndarray, np.ndarray]:
        """The averaged network at every row, and its gradient in some dense inputs. It must have no choices."""
        rows = self._rows(inputs, slice(None))
        return dense.input_slopes(_array(self.average), self.sizes, dense.NORMALISED_RELU, rows, among.start, among.stop)

    def round_size(self, n_rows: int) -> int:
        return max(FEWEST_BATCHES * self.batch_size, min(n_rows // 2, LARGEST_ROUND), n_rows // 8)

    def change_units(self, old: ValueUnits, new: ValueUnits) -> bool:
        n_outputs, width = self.shapes[-1]
        for weights in (self.live, self.average):
            array = _array(weights)
            array[-(width + 1) * n_outputs :] *= old.scale / new.scale
            array[-n_outputs] += (old.shift - new.shift) / new.scale
            _write_back(weights, array)
        return True

    def learn(self, problem: Problem, order: np.ndarray, horizon: float) -> float:
        momentum = momentum_for(problem, order)
        # Stale bootstraps would spiral out as momentum does, so where it is off they are renewed for each batch.
        size = self.batch_size * (math.ceil(BLOCK / self.batch_size) if momentum else 1)
        n_bound = 0
        for at in range(0, len(order), size):
            rows = order[at : at + size]
            n_bound += self._updates(problem.inputs, rows, self.live_targets(problem, rows), momentum, horizon)
        return n_bound / math.ceil(len(order) / self.batch_size)

    def _updates(self, inputs: Inputs, rows: np.ndarray, targets: np.ndarray, momentum: float, horizon: float) -> int:
        """Train on consecutive batches of ``rows``; return how many ended outside a ball."""
        live, average, moments = _array(self.live), _array(self.average), _array(self.moments)
        n_steps = max(self.n_steps.item(), 0.0)
        batch_size = min(self.batch_size, len(rows))
        n_bound = dense.updates(
            live,
            _array(self.initial),
            average,
            moments,
            n_steps,
            self.sizes,
            _array(self.signs),
            self._rows(inputs, rows),
            self._choices(inputs, rows),
            targets,
            batch_size,
            self.step_size,
            momentum,
            self.radius,
            batch_size / (batch_size + horizon),
        )
        self.n_steps.fill_(n_steps + math.ceil(len(rows) / batch_size))
        _write_back(self.live, live)
        _write_back(self.average, average)
        _write_back(self.moments, moments)
        return n_bound


def _array(buffer: th.Tensor) -> np.ndarray:
    """The kernel runs on the CPU wherever the module is. There, this is the buffer itself."""
    return buffer.cpu().numpy()


def _write_back(buffer: th.Tensor, array: np.ndarray) -> None:
    if not buffer.is_cpu:
        buffer.copy_(th.from_numpy(array))
