"""The paper's network, trained one row at a time by the compiled kernel."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core import kernel
from sb3_neural_td.core.problem import Inputs, Problem
from sb3_neural_td.core.simd import LANES

#: Weights visited in one call of the kernel. Between calls, Python can see Ctrl-C.
WORK_PER_CALL = 2**29
#: A round of ``fit`` trains on as many rows as the data has, within these limits, or on a quarter of them if that is more
SMALLEST_ROUND = 2**15
LARGEST_ROUND = 2**17
#: Next to a scale that has grown by more than this factor there is nothing to keep, and tiny weights learn slowly
LARGEST_GROWTH = 100
#: Adam has no momentum if a larger share of the rows bootstraps from the live weights
LIVE_SHARE = 0.25
MOMENTUM = 0.9


class ValueUnits(NamedTuple):
    """A network's output f stands for the value ``shift + scale * f``."""

    shift: float
    scale: float

    def values(self, outputs: np.ndarray) -> np.ndarray:
        return self.shift + self.scale * outputs.astype(np.float64)


class Network(nn.Module, ABC):
    """
    Three sets of weights: the ``initial`` ones, the ``live`` ones that learn in a ball around them, and their ``average``.

    They are buffers, so they are saved and moved with a policy but no optimizer of the policy sees them.
    """

    initial: th.Tensor
    live: th.Tensor
    average: th.Tensor
    signs: th.Tensor
    #: Whether ``fit`` should encode a sample for each round, because a round trains on a small share of the rows
    fits_on_samples: ClassVar[bool] = False

    def __init__(self, weights: th.Tensor, signs: th.Tensor, step_size: float, radius: float) -> None:
        super().__init__()
        self.step_size = float(step_size)
        self.radius = float(radius)
        for name in ("initial", "live", "average"):
            self.register_buffer(name, weights.clone(memory_format=th.contiguous_format))
        self.register_buffer("signs", signs.contiguous())

    def reset(self) -> None:
        self.live.copy_(self.initial)
        self.average.copy_(self.initial)

    @abstractmethod
    def balls(self, weights: th.Tensor) -> list[th.Tensor]:
        """Views of ``weights``, one for each ball. The output is proportional to the last."""

    @abstractmethod
    def outputs(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """The averaged network at some rows of a NumPy table."""

    @abstractmethod
    def choice_outputs(self, inputs: Inputs, k: int) -> np.ndarray:
        """(n, k) ``outputs`` of every row, with its last one-hot input moved on by 0 to k - 1."""

    @abstractmethod
    def learn(self, problem: Problem, order: np.ndarray, horizon: float) -> float:
        """
        Make one TD update for each row in ``order``, toward the targets that ``Problem`` describes.

        :param horizon: About how many updates the average remembers
        :return: The share of projections that found the weights outside a ball
        """

    def outputs_with(self, weights: th.Tensor, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        """``outputs`` with other weights in the place of the averaged ones."""
        average = self.average
        self.average = weights
        try:
            return self.outputs(inputs, rows)
        finally:
            self.average = average

    def live_targets(self, problem: Problem, rows: np.ndarray) -> np.ndarray:
        """The rows' whole targets, with the backup of the live weights added where they bootstrap from those."""
        targets = problem.targets[rows]
        bootstraps = np.flatnonzero(problem.live_discounts[rows])
        live_rows = rows[bootstraps]
        if len(live_rows):
            scores = self.outputs_with(self.live, problem.inputs, problem.next_rows[live_rows].ravel())
            scores = scores.clip(*problem.live_limits).reshape(len(live_rows), -1)
            values = kernel.backups(scores, problem.probabilities[live_rows], math.inf)
            targets[bootstraps] += problem.live_discounts[live_rows] * values
        return targets

    def round_size(self, n_rows: int) -> int:
        """The updates in one round of ``fit`` on so many rows."""
        return max(SMALLEST_ROUND, min(n_rows, LARGEST_ROUND), n_rows // 4)

    def change_units(self, old: ValueUnits, new: ValueUnits) -> bool:
        """Move toward the outputs that stand for the same values in new units. Return whether that was exact."""
        factor = old.scale / new.scale
        if factor < 1 / LARGEST_GROWTH:
            self.reset()
        else:
            self.multiply_output(min(factor, 1))  # doubled again and again, the weights would fill the ball
        return False

    def distance(self) -> float:
        """The largest distance of the averaged weights from the centre of their ball."""
        return max(float(offset.norm()) for offset in self.balls(self.average - self.initial))

    def project(self, weights: th.Tensor) -> bool:
        """Move ``weights`` to the nearest point of each ball; return whether they were outside one."""
        bound = False
        for part, centre in zip(self.balls(weights), self.balls(self.initial), strict=True):
            distance = float(th.dist(part, centre))
            if distance > self.radius:
                th.lerp(centre, part, self.radius / distance, out=part)
                bound = True
        return bound

    def multiply_output(self, factor: float, *others: th.Tensor) -> None:
        """
        Scale W - W(0) in the live, the averaged and any ``others`` weights. This is exact where no gate changes.

        Scaling W itself would be exact everywhere, but small weights are switched off for good by the first large error.
        """
        for weights in (self.live, self.average, *others):
            self.balls(weights)[-1].lerp_(self.balls(self.initial)[-1], 1 - factor)
            self.project(weights)


def momentum_for(problem: Problem, rows: np.ndarray) -> float:
    """Adam's. TD from the live weights is no gradient descent: where episodes go round in cycles, momentum spirals out."""
    return 0.0 if np.count_nonzero(problem.live_discounts[rows]) > LIVE_SHARE * len(rows) else MOMENTUM


def first_layer(weights: th.Tensor, values: th.Tensor, columns: th.Tensor) -> th.Tensor:
    """x W for (d, m) weights and inputs laid out as in ``Inputs``."""
    dense = values.shape[1] - columns.shape[1]
    z = values[:, :dense] @ weights[:dense]
    for i in range(columns.shape[1]):
        z = z + values[:, dense + i, None] * nn.functional.embedding(columns[:, i], weights)
    return z


class WideNetwork(Network):
    """
    Q(x; W) = m^(-1/2) Σ_j b_j relu(W_j · x).

    :param weights: (d, m) W(0)
    :param signs: (m,) b
    :param period: Updates between two projections
    """

    def __init__(self, weights: th.Tensor, signs: th.Tensor, step_size: float, radius: float, period: int) -> None:
        d, m = weights.shape
        padding = (0, -m % LANES)  # neurons with b = 0 neither count nor learn
        blocks = nn.functional.pad(weights.float(), padding).reshape(d, -1, LANES).transpose(0, 1).reshape(-1, LANES)
        super().__init__(blocks, nn.functional.pad(signs.float() / m**0.5, padding).reshape(-1, LANES), step_size, radius)
        self.width = m
        self.period = period
        #: A bound on |Q| inside the ball
        self.largest = float(weights.norm()) + self.radius

    def matrix(self) -> th.Tensor:
        """The averaged weights, (d, m)."""
        blocks = self.average.reshape(self.signs.shape[0], -1, LANES)
        return blocks.transpose(0, 1).flatten(1)[:, : self.width]

    def balls(self, weights: th.Tensor) -> list[th.Tensor]:
        return [weights]

    def forward(self, inputs: Inputs) -> th.Tensor:
        return first_layer(self.matrix(), inputs.values, inputs.columns).relu() @ self.signs.flatten()[: self.width]

    def _rows_per_call(self, inputs: Inputs) -> int:
        return self.period * max(1, WORK_PER_CALL // (self.period * self.width * max(inputs.values.shape[1], 8)))

    def outputs(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        arguments = (self.average.cpu().numpy(), self.signs.cpu().numpy(), inputs.values, inputs.columns)
        rows = rows.astype(np.int32, copy=False)
        size = self._rows_per_call(inputs)
        return np.concatenate([kernel.outputs(*arguments, rows[at : at + size]) for at in range(0, len(rows), size)])

    def choice_outputs(self, inputs: Inputs, k: int) -> np.ndarray:
        return kernel.choice_outputs(self.average.cpu().numpy(), self.signs.cpu().numpy(), inputs.values, inputs.columns, k)

    def learn(self, problem: Problem, order: np.ndarray, horizon: float) -> float:
        rates = np.full(math.ceil(len(order) / self.period), self.period / (self.period + horizon))
        return self.run(problem, order, math.inf, rates)

    def run(self, problem: Problem, order: np.ndarray, beta: float, rates: np.ndarray, largest: float = 0.0) -> float:
        """
        ``learn`` with a rate of averaging for each projection.

        :param beta: That of a soft maximum over the live weights, as in the paper, or inf
        :param largest: Raises the kernel's bound on |Q|
        """
        # The kernel runs on the CPU wherever the module is. There, these are the buffers themselves.
        live, initial, average, signs = (tensor.cpu() for tensor in (self.live, self.initial, self.average, self.signs))
        arrays: tuple[np.ndarray, ...] = (live.numpy(), initial.numpy(), average.numpy(), signs.numpy(), *problem.inputs[:2])
        arrays += (problem.targets, problem.live_discounts, problem.next_rows, problem.probabilities)
        settings = (self.step_size, self.radius, max(self.largest, largest), *problem.live_limits, self.period)
        order = order.astype(np.int32, copy=False)
        size = self._rows_per_call(problem.inputs)
        n_bound = 0
        for at in range(0, len(order), size):
            n_bound += kernel.td_updates(*arrays, float(beta), order[at : at + size], *settings, rates[at // self.period :])
        self.live.copy_(live)
        self.average.copy_(average)
        return n_bound / len(rates)
