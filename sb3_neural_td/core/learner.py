"""The one learner: it keeps a network in standard units and trains it toward λ-returns."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core.backups import ValueBound
from sb3_neural_td.core.network import Network, ValueUnits
from sb3_neural_td.core.options import Options
from sb3_neural_td.core.problem import Inputs, Problem, lambda_returns

#: Rows whose returns are computed at once, which bounds the memory of the intermediate arrays
CHUNK = 2**17
#: A stream's average spans at most ``averaging`` times the updates made for this many steps
STREAM_MEMORY = 2000
SMALLEST_SCALE = 1e-20
#: The spread of constant values is kept above their rounding error, at this share of their size
ROUNDING = 1e-6
#: Returns that vary by less than this share of the scale, or of their mean, count as constant
FLAT = 0.01
#: After a change of units, the network is refitted with at most so many updates a row
MAX_REFITS = 50
#: Without a maximum, errors do not add up, and cutting those at the bound would bias the values there. So such backups
#: are cut only this share of the bound's range beyond it.
MARGIN = 0.25
#: Under a maximum, the live weights score the next states once in so many updates
HELD_FOR = 1024


@dataclass(frozen=True)
class Report:
    """
    What a call of ``fit`` or ``update`` did.

    :ivar n_updates: The number of rows trained on, repeats counted
    :ivar td_error: The root mean square of r + γ Q(s', a') - Q(s, a), or of the same with V, in reward units. ``fit``
        measures it after training, and ``update`` on the new rows before it trains on them.
    :ivar explained_variance: The share of the λ-returns' variance that the values explain, at the same moment. 1 is
        perfect, and 0 is no better than a constant.
    :ivar distance: How far the averaged weights are from the initial ones, to be compared with the option ``radius``
    :ivar bound_fraction: The share of projections that found the weights outside the ball, from 0 to 1
    :ivar converged: Whether ``fit`` met its test, with values that are neither diverged nor wrongly constant. None for
        ``update``.
    """

    n_updates: int
    td_error: float
    explained_variance: float
    distance: float
    bound_fraction: float
    converged: bool | None = None


class Learner(nn.Module):
    """
    A network whose output f stands for the value ``shift + scale * f``.

    All its state is in floating-point buffers, on which users may do arithmetic. So each is made valid as it is read.
    """

    shift_and_scale: th.Tensor
    work: th.Tensor
    seed_halves: th.Tensor

    def __init__(self, network: Network, options: Options, seed: int) -> None:
        super().__init__()
        self.network = network
        self.options = options
        self.bound = ValueBound()
        self.register_buffer("shift_and_scale", th.tensor([0, 1], dtype=th.float64))
        self.register_buffer("work", th.zeros((), dtype=th.float64))
        self.register_buffer("seed_halves", th.tensor(divmod(seed, 2**32), dtype=th.float64))

    @property
    def units(self) -> ValueUnits:
        shift, scale = self.shift_and_scale.tolist()
        return ValueUnits(shift, max(abs(scale), SMALLEST_SCALE))

    def set_units(self, units: ValueUnits) -> None:
        """Give the network's output another meaning. ``change_units`` keeps the values instead."""
        self.shift_and_scale.copy_(th.tensor(units, dtype=th.float64))

    @property
    def n_updates(self) -> int:
        return whole(self.work.item())

    @property
    def seed(self) -> int:
        high, low = map(whole, self.seed_halves.tolist())
        return (high * 2**32 + low) % 2**64

    def rng(self) -> np.random.Generator:
        """A generator that depends only on the seed and the work done, so that it needs no saving."""
        return np.random.default_rng([self.seed, self.n_updates])

    def forward(self, inputs: Inputs) -> th.Tensor:
        outputs = self.network(inputs)
        shift, scale = self.shift_and_scale.to(outputs.dtype).unbind()
        return shift + scale.abs() * outputs

    def values(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        return self.units.values(self.network.outputs(inputs, rows))

    def choice_values(self, inputs: Inputs, k: int) -> np.ndarray:
        return self.units.values(self.network.choice_outputs(inputs, k))

    def limits(self, problem: Problem) -> tuple[float, float]:
        """The range to which values are cut before they are backed up."""
        gamma = float(problem.discounts.max())
        if problem.maximises:
            return self.bound.limits(gamma, bonus=math.log(problem.next_rows.shape[1]) / problem.beta)
        low, high = self.bound.limits(gamma)
        margin = MARGIN * (high - low)
        return low - margin, high + margin

    def _bounded_values(self, problem: Problem) -> Callable[[np.ndarray], np.ndarray]:
        low, high = self.limits(problem)
        return lambda rows: self.values(problem.inputs, rows).clip(low, high)

    def compute_returns(self, problem: Problem, rows: np.ndarray, td_lambda: float) -> np.ndarray:
        """Renew the λ-returns of ``rows`` (oldest first) with the averaged network; return their one-step targets."""
        return _renew_returns(problem, rows, td_lambda, self._bounded_values(problem))

    def one_step_targets(self, problem: Problem, rows: np.ndarray, bounded: bool = True) -> np.ndarray:
        """r + γ V(s') by the averaged network."""
        values = self._bounded_values(problem) if bounded else partial(self.values, problem.inputs)
        return _back_up(problem, rows, values)[0]

    def set_targets(self, problem: Problem, rows: np.ndarray) -> None:
        """Aim ``rows`` at their λ-returns. Those with no successor, and all at λ = 0, bootstrap from the live weights."""
        shift, scale = self.units
        low, high = self.limits(problem)
        problem.live_limits = (low - shift) / scale, (high - shift) / scale
        for part in _chunks(rows):
            live = (problem.successors[part] < 0) | (self.options.td_lambda == 0)
            discounts = problem.discounts[part] * live
            known = np.where(live, problem.rewards[part], problem.returns[part])
            if problem.maximises:
                known += discounts * problem.bonuses[part]
            problem.targets[part] = (known - (1 - discounts) * shift) / scale
            problem.live_discounts[part] = discounts

    def learn(self, problem: Problem, order: np.ndarray, span: float) -> float:
        """Train on the rows in ``order``, averaging over a share of the last ``span`` updates."""
        self.work.fill_(self.n_updates + len(order))
        horizon = self.options.averaging * span
        if problem.maximises:
            return self._learn_double_q(problem, order, horizon)
        return self.network.learn(problem, order, horizon)

    def _learn_double_q(self, problem: Problem, order: np.ndarray, horizon: float) -> float:
        """
        A maximum over the live weights would add their noise to every value. So they only score the candidate that the
        averaged weights preferred. And they do so ahead of each batch, so that a row does not chase its own target.
        """
        network = self.network
        held = copy.copy(problem)
        held.targets = np.empty_like(problem.targets)
        held.live_discounts = np.zeros(len(problem.targets), np.float32)
        bound_fractions = []
        for rows in np.array_split(order, max(len(order) // HELD_FOR, 1)):
            scores = network.outputs_with(network.live, problem.inputs, problem.preferred_rows[rows])
            held.targets[rows] = problem.targets[rows] + problem.live_discounts[rows] * scores.clip(*problem.live_limits)
            bound_fractions.append(network.learn(held, rows, horizon))
        return fmean(bound_fractions)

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
        self.work.zero_()
        rewards = problem.rewards[rows]
        self.bound.reset()
        self.bound.observe(rewards)
        constant = best_constant(rewards, problem.discounts[rows])
        returns = _observed_returns(problem, rows, constant)
        if optimistic and returns.std() < -FLAT * constant and _mostly_equal(rewards):
            returns = _observed_returns(problem, rows, 0.0)
        self.set_units(units_of(returns))

    def change_units(self, inputs: Inputs, values: np.ndarray, units: ValueUnits, inputs_moved: bool) -> None:
        """
        Adopt new units, and keep giving the old ``values`` at the first rows of ``inputs``.

        :param inputs_moved: Whether those rows are encoded with other scales than the network has learned on
        """
        exact = self.network.change_units(self.units, units)
        self.set_units(units)
        if exact and not inputs_moved:
            return
        problem = Problem.regression(inputs, values)
        self.set_targets(problem, np.arange(len(values)))
        size = math.ceil(len(values) * min(self.options.updates_per_step, MAX_REFITS))
        self.learn(problem, self.rng().integers(len(values), size=size, dtype=np.int32), size)

    def errors(self, problem: Problem, rows: np.ndarray, one_step: np.ndarray) -> tuple[float, float]:
        """The ``td_error`` and ``explained_variance`` of a report. Constant returns that are met count as explained."""
        values = self.values(problem.inputs, rows)
        returns = problem.returns[rows]
        variance = max(np.var(returns), (FLAT * self.units.scale) ** 2)
        return rms(one_step - values), float(1 - np.var(returns - values) / variance)


def units_of(values: np.ndarray) -> ValueUnits:
    """Mean and spread."""
    mean = float(values.mean())
    return ValueUnits(mean, max(float(values.std()), ROUNDING * abs(mean), SMALLEST_SCALE))


def observed_units(problem: Problem, rows: np.ndarray) -> ValueUnits:
    """The units that ``start`` would take from these rows. The problem is not changed."""
    constant = best_constant(problem.rewards[rows], problem.discounts[rows])
    return units_of(_observed_returns(replace(problem), rows, constant))


def best_constant(rewards: np.ndarray, discounts: np.ndarray) -> float:
    """The one value for all states at which the mean TD error is 0."""
    ending = np.sum(1 - discounts)
    return float(rewards.sum() / ending) if ending else 0.0


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def whole(number: float) -> int:
    """The count that a floating-point buffer stands for."""
    return max(round(number), 0) if math.isfinite(number) else 0


def _back_up(problem: Problem, rows: np.ndarray, values: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """r + γ V(s') and the candidates' scores, where ``values`` scores rows of the problem's table."""
    scores = values(problem.next_rows[rows].ravel()).reshape(len(rows), -1)
    return problem.rewards[rows] + problem.discounts[rows] * problem.backup(rows)(scores[None]), scores


def _renew_returns(
    problem: Problem, rows: np.ndarray, td_lambda: float, values: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Write the λ-returns of ``rows`` under ``values``, and return their one-step targets."""
    newest_first = []
    for part in reversed(_chunks(rows)):
        one_step, scores = _back_up(problem, part, values)
        if problem.maximises:
            problem.preferred_rows[part] = problem.next_rows[part, scores.argmax(1)]
            problem.bonuses[part] = problem.backup(part).bonus(scores[None])
        following = scores[:, 0].copy()
        linked = problem.successors[part] >= 0
        if scores.shape[1] > 1 and linked.any():
            following[linked] = values(problem.successors[part[linked]])
        lambda_returns(problem.returns, part, one_step, following, problem.discounts, problem.successors, td_lambda)
        newest_first.append(one_step)
    return np.concatenate(newest_first[::-1])


def _observed_returns(problem: Problem, rows: np.ndarray, constant: float) -> np.ndarray:
    """The discounted sums of the rewards, with a constant value where the data stops."""
    _renew_returns(problem, rows, 1.0, lambda at: np.full(len(at), constant))
    return problem.returns[rows]


def _mostly_equal(rewards: np.ndarray) -> bool:
    return bool(np.isclose(rewards, np.median(rewards), rtol=1e-5, atol=0).mean() > 0.5)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[at : at + CHUNK] for at in range(0, len(rows), CHUNK)]
