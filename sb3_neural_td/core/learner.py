"""The one learner: it keeps a network in standard units and trains it toward λ-returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core.kernel import backups
from sb3_neural_td.core.network import Network
from sb3_neural_td.core.options import Options
from sb3_neural_td.core.problem import Inputs, Problem, lambda_returns

#: Rows whose returns are computed at once, which bounds the memory of the intermediate arrays
CHUNK = 2**17
#: A stream's average spans at most ``averaging`` times the updates made for this many steps
STREAM_MEMORY = 2000


@dataclass(frozen=True)
class Report:
    """
    What a call of ``fit`` or ``update`` did.

    :param n_updates: Rows trained on, repeats counted
    :param td_error: Root mean square of r + γ Q(s', a') - Q(s, a) in reward units; after ``fit``, before ``update``
    :param explained_variance: The share of the λ-returns' variance that the values explain, at the same moment
    :param distance: ‖W̄ - W(0)‖, to be compared with the radius
    :param bound_fraction: The share of projections that found the weights outside the ball
    :param converged: Whether ``fit`` stopped on its test and not on its limit; None for ``update``
    """

    n_updates: int
    td_error: float
    explained_variance: float
    distance: float
    bound_fraction: float
    converged: bool | None = None


class Learner(nn.Module):
    """A network whose output f stands for the value ``shift + scale * f``."""

    def __init__(self, network: Network, options: Options, seed: int) -> None:
        super().__init__()
        self.network, self.options, self.seed = network, options, seed
        self.shift, self.scale, self.n_updates = 0.0, 1.0, 0

    def get_extra_state(self) -> th.Tensor:
        numbers = [self.shift, self.scale, self.n_updates, *divmod(self.seed, 2**32)]
        return th.tensor(numbers, dtype=th.float64)

    def set_extra_state(self, state: Any) -> None:
        self.shift, self.scale, n_updates, high, low = state.tolist()
        self.n_updates, self.seed = int(n_updates), int(high) * 2**32 + int(low)

    def rng(self) -> np.random.Generator:
        """A generator that depends only on the seed and the work done, so that it needs no saving."""
        return np.random.default_rng([self.seed, self.n_updates])

    def forward(self, inputs: Inputs) -> th.Tensor:
        return self.shift + self.scale * self.network(inputs)

    def values(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        if not self.scale:  # while ``start`` looks for the units
            return np.full(len(rows), self.shift)
        return self.shift + self.scale * self.network.outputs(inputs, rows).astype(np.float64)

    def choice_values(self, inputs: Inputs, k: int) -> np.ndarray:
        return self.shift + self.scale * self.network.choice_outputs(inputs, k).astype(np.float64)

    def back_up(self, problem: Problem, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """r + γ V(s') and the candidates' scores."""
        scores = self.values(problem.inputs, problem.next_rows[rows].ravel()).reshape(len(rows), -1)
        next_values = scores[:, 0] if scores.shape[1] == 1 else backups(scores, problem.probabilities[rows], problem.beta)
        return problem.rewards[rows] + problem.discounts[rows] * next_values, scores

    def compute_returns(self, problem: Problem, rows: np.ndarray, td_lambda: float) -> np.ndarray:
        """Renew the λ-returns of ``rows`` (oldest first) with the averaged network; return their one-step targets."""
        if len(rows) > CHUNK:
            newest_first = [self.compute_returns(problem, part, td_lambda) for part in _chunks(rows)[::-1]]
            return np.concatenate(newest_first[::-1])
        one_step, scores = self.back_up(problem, rows)
        following = scores[:, 0].copy()
        if scores.shape[1] > 1 and (linked := problem.successors[rows] >= 0).any():
            following[linked] = self.values(problem.inputs, problem.successors[rows[linked]])
        lambda_returns(problem.returns, rows, one_step, following, problem.discounts, problem.successors, td_lambda)
        return one_step

    def set_targets(self, problem: Problem, rows: np.ndarray) -> None:
        """Aim ``rows`` at their λ-returns. Those with no successor, and all at λ = 0, bootstrap from the live weights."""
        if len(rows) > CHUNK:
            for part in _chunks(rows):
                self.set_targets(problem, part)
            return
        live = (problem.successors[rows] < 0) | (self.options.td_lambda == 0)
        discounts = problem.discounts[rows] * live
        known = np.where(live, problem.rewards[rows], problem.returns[rows])
        problem.targets[rows] = (known - (1 - discounts) * self.shift) / self.scale
        problem.live_discounts[rows] = discounts

    def learn(self, problem: Problem, order: np.ndarray, span: float) -> float:
        """Train on the rows in ``order``, averaging over a share of the last ``span`` updates."""
        self.n_updates += len(order)
        return self.network.learn(problem, order, problem.beta * self.scale, self.options.averaging * span)

    def stream_span(self, n_updates: int) -> float:
        """A bounded span, so that the average keeps up with a changing policy."""
        return max(n_updates, min(self.n_updates, STREAM_MEMORY * self.options.updates_per_step))

    def start(self, problem: Problem, rows: np.ndarray, optimistic: bool = False) -> None:
        """
        Forget everything, and take the units from the observed returns, bootstrapped with the best constant value.

        :param optimistic: If most steps only cost the same, start from 0 instead. That constant would be exact and leave
            an actor no advantages to follow; values that sink from 0 sink last where it has seldom been.
        """
        self.network.reset()
        ending = np.sum(1 - problem.discounts[rows])
        self.shift, self.scale, self.n_updates = float(problem.rewards[rows].sum() / ending) if ending else 0.0, 0.0, 0
        self.compute_returns(problem, rows, td_lambda=1.0)
        flat = optimistic and problem.returns[rows].std() < -0.01 * self.shift
        if flat and np.isclose(problem.rewards[rows], np.median(problem.rewards[rows]), 1e-5, 0).mean() > 0.5:
            self.shift = 0.0
            self.compute_returns(problem, rows, td_lambda=1.0)
        self.shift, self.scale = units_of(problem.returns[rows])

    def change_units(self, inputs: Inputs, values: np.ndarray, shift: float, scale: float) -> None:
        """Adopt new units, then refit the network so that it gives the old ``values`` at the first rows of ``inputs``."""
        factor = self.scale / scale
        if factor < 0.01:  # next to the new scale there is nothing to keep, and tiny weights learn slowly
            self.network.reset()
        else:
            self.network.multiply_output(min(factor, 1))  # doubled again and again, the weights would fill the ball
        self.shift, self.scale = shift, scale
        problem, size = Problem.regression(inputs, values), int(np.ceil(len(values) * min(self.options.updates_per_step, 50)))
        self.set_targets(problem, np.arange(len(values)))
        self.learn(problem, self.rng().integers(len(values), size=size, dtype=np.int32), size)

    def errors(self, problem: Problem, rows: np.ndarray, one_step: np.ndarray) -> tuple[float, float]:
        """The ``td_error`` and ``explained_variance`` of a report. Constant returns that are met count as explained."""
        values, returns = self.values(problem.inputs, rows), problem.returns[rows]
        explained = 1 - np.var(returns - values) / max(np.var(returns), (1e-2 * self.scale) ** 2)
        return rms(one_step - values), float(explained)


def units_of(values: np.ndarray) -> tuple[float, float]:
    """Mean and spread. The spread of constant values is kept above their rounding error."""
    mean = float(values.mean())
    return mean, max(float(values.std()), 1e-6 * abs(mean), 1e-20)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[at : at + CHUNK] for at in range(0, len(rows), CHUNK)]


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
