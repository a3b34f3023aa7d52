"""Leaving out the inputs that the values do not depend on, whose noise the network would otherwise learn by heart."""

import copy

import numpy as np
import torch as th

from sb3_neural_td.core.build import make_network
from sb3_neural_td.core.learner import Learner, best_constant, rms, units_of
from sb3_neural_td.core.options import resolve
from sb3_neural_td.core.problem import Problem, lambda_returns
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.relevance import FEWEST_LEFT_OUT, Evidence, find_relevant
from sb3_neural_td.encoding.statistics import heavy_tails, robust_moments, standardise
from sb3_neural_td.training.rows import Rows

#: Fewer rows say too little
FEWEST_ROWS = 1000
#: The search reads at most so many numbers
MAX_NUMBERS = 2**20
#: If so many rows already show that all the inputs should be read, no more are looked at
FIRST_LOOK = 8192
#: λ of the returns that it reads, which are bootstrapped with a constant
TD_LAMBDA = 0.9
#: A category stands in the search as sines of its number, at these frequencies
CODE_FREQUENCIES = (1.0, 2.3, 4.1)
#: The trial that confirms a choice: the share of the rows that it trains on, its updates a row, and its network
TRAINED_SHARE = 0.75
TRIAL_PASSES = 10
TRIAL_OPTIONS = resolve({"network": "wide", "width": 128, "step_size": 0.5}, frozenset())


def can_screen(encoder: Encoder, n_rows: int) -> bool:
    """Whether there are numbers to leave out, and enough rows to tell. Beside an image, any number may matter."""
    enough_rows = min(n_rows, MAX_NUMBERS // encoder.n_active) >= FEWEST_ROWS
    return enough_rows and encoder.can_leave_out and encoder.n_observed >= FEWEST_LEFT_OUT and not encoder.images


def screen(rows: Rows, encoder: Encoder, present: np.ndarray) -> np.ndarray:
    """
    Which numbers of the observation to read.

    Tests of dependence propose a choice. They can miss one, so an input is dropped only if a trial shows a gain from it.

    :param present: The choice so far
    """
    if not can_screen(encoder, len(rows.rewards)):
        return present
    n_affordable = MAX_NUMBERS // encoder.n_active
    favoured = present & ~present.all()
    for size in sorted({min(FIRST_LOOK, n_affordable), n_affordable}):
        sample = rows.take(_stretches(len(rows.rewards), size))
        returns = _short_returns(sample)
        proposed = find_relevant(_evidence(sample, returns, encoder), favoured)
        if proposed.all() or len(returns) == len(rows.rewards):
            break
    if not (present & ~proposed).any():
        return proposed
    error_without, error_with = (_held_out_error(sample, returns, encoder, read) for read in (proposed, present | proposed))
    return proposed if error_without < error_with else present | proposed


def _stretches(n_rows: int, size: int, n_stretches: int = 16) -> np.ndarray:
    """About ``size`` places, in runs of consecutive rows from all over the data."""
    if n_rows <= size:
        return np.arange(n_rows)
    length = size // n_stretches
    starts = np.linspace(0, n_rows - length, n_stretches).astype(int)
    return np.unique(starts[:, None] + np.arange(length))


def _short_returns(rows: Rows) -> np.ndarray:
    n = len(rows.rewards)
    values = np.full(n, best_constant(rows.rewards, rows.discounts))
    returns = np.zeros(n)
    one_step = rows.rewards + rows.discounts * values
    lambda_returns(returns, np.arange(n), one_step, values, rows.discounts, rows.successors, TD_LAMBDA)
    return returns


def _evidence(rows: Rows, returns: np.ndarray, encoder: Encoder) -> Evidence:
    def join(parts: list[np.ndarray], which: list[int]) -> np.ndarray:
        return np.hstack([np.zeros((len(returns), 0)), *(parts[i].reshape(len(returns), -1) for i in which)])

    def standardised(sample: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
        scales = (*robust_moments(sample), np.stack(heavy_tails(sample)))
        return [standardise(numbers, *scales).astype(np.float32) for numbers in (sample, *others)]

    observed = [i for i in encoder.numbers if i < encoder.n_parts]
    inputs, next_inputs = standardised(join(rows.parts, observed), join(rows.next_parts, observed))
    codes = join(rows.parts, encoder.codes)
    actions = join(rows.parts, [i for i in encoder.numbers if i == encoder.n_parts])
    (context,) = standardised(np.hstack([actions, *(np.sin(frequency * codes) for frequency in CODE_FREQUENCIES)]))
    (outcomes,) = standardised(np.stack([rows.rewards, rows.discounts, returns], 1))
    return Evidence(inputs, next_inputs, context, outcomes, rows.successors)


def _held_out_error(rows: Rows, returns: np.ndarray, like: Encoder, relevant: np.ndarray) -> float:
    """Train a small network on the earlier rows, reading only some inputs, and score it on the later ones."""
    encoder = copy.deepcopy(like)
    encoder.fit(rows.parts, relevant)
    network = make_network(TRIAL_OPTIONS, encoder.n_inputs, encoder.n_active, 0, (), th.Generator().manual_seed(0))
    learner = Learner(network, TRIAL_OPTIONS, seed=0)
    learner.set_units(units_of(returns))
    problem = Problem.regression(encoder.encode(rows.parts), returns)
    n_trained = int(TRAINED_SHARE * len(returns))
    learner.set_targets(problem, np.arange(n_trained))
    order = learner.rng().integers(n_trained, size=TRIAL_PASSES * n_trained, dtype=np.int32)
    learner.learn(problem, order, len(order))
    held_out = np.arange(n_trained, len(returns))
    return rms(learner.values(problem.inputs, held_out) - returns[held_out])
