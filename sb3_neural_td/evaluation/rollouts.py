"""A policy's episodes in the model."""

import math
from typing import NamedTuple

import numpy as np

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.encoding.arrays import Tree, n_rows, take
from sb3_neural_td.evaluation.dynamics import N_MEMBERS, Dynamics

#: Episodes in each member, at least
N_EPISODES = 96
#: Without a time limit, the steps that are left with this share of the weight are taken to pay what the last ones did
NEGLIGIBLE = 0.01
MOST_STEPS = 5000
#: An episode that is still going with this chance has ended
ENDED = 1e-4
N_VISITS = 2000


class Rollouts(NamedTuple):
    """
    :param rewards: (steps, members, episodes) each times the chance that the episode has lasted
    :param alive: That chance
    :param starts: Each episode's start
    :param visits: A sample of (s, a) as columns, drawn in proportion to their weight in the value
    :param last_states: Where each episode stands after the last step, as columns
    :param last_alive: The chance that it gets there
    """

    rewards: np.ndarray
    alive: np.ndarray
    starts: np.ndarray
    visits: np.ndarray
    last_states: np.ndarray
    last_alive: np.ndarray

    def total(self, per_step: np.ndarray, gamma: float, horizon: int | None) -> np.ndarray:
        """The discounted sum of ``rewards`` or ``alive``, (members, episodes). Steps that were not run are like the last."""
        n_steps = len(per_step)
        total = np.tensordot(gamma ** np.arange(n_steps), per_step, 1)
        if n_steps == horizon or not self.last_alive.any():
            return total
        latest = np.s_[-1 - n_steps // 10 :]
        survival = (self.last_alive.sum() / self.alive[latest][0].sum()) ** (1 / len(self.alive[latest]))
        decay = min(gamma * survival, 1 - 1e-12)
        weight = gamma**n_steps * (1 - decay ** ((horizon or math.inf) - n_steps)) / (1 - decay)
        rates = per_step[latest].sum(0) / self.alive[latest].sum(0).clip(ENDED)
        return total + weight * rates * self.last_alive.reshape(rates.shape)


def steps_needed(gamma: float, horizon: int | None) -> int:
    fading = MOST_STEPS if gamma == 1 else math.ceil(math.log(NEGLIGIBLE) / math.log(max(gamma, 1e-9)))
    return min(fading, horizon or MOST_STEPS, MOST_STEPS)


def roll_out(model: Dynamics, actor: BatchPolicy, starts: Tree, weights: np.ndarray, seed: int) -> Rollouts:
    """
    Every member runs from the same starts. An episode is not ended by a draw: its weight falls by the chance of an end.

    :param weights: Of each step that is to be run, in the value
    """
    rng = np.random.default_rng(seed)
    n_starts = n_rows(starts)
    chosen = np.tile(np.arange(n_starts), math.ceil(N_EPISODES / n_starts))
    members = np.repeat(np.arange(N_MEMBERS), len(chosen))
    states = model.observations.encode(take(starts, np.tile(chosen, N_MEMBERS)))
    history = np.zeros((len(states), model.history.shape[1]))
    alive = np.ones(len(states))
    record = np.zeros((2, len(weights), len(states)), np.float32)
    sample = _Sample(np.random.default_rng([seed, 1]))
    for time, weight in enumerate(weights):
        going = np.flatnonzero(alive)
        if not len(going):
            break
        here = states[going]
        choices = model.actions.encode(actor(model.observations.decode(here)))
        step = model.step(here, choices, history[going], members[going], rng)
        record[:, time, going] = alive[going] * step.mean_rewards, alive[going]
        sample.offer(np.hstack([here, choices]), weight * alive[going])
        if model.n_lags:
            history[going] = np.hstack([step.states - here, choices, history[going]])[:, : history.shape[1]]
        states[going] = step.states
        alive[going] *= 1 - step.ends
        alive[alive < ENDED] = 0
    rewards, chances = record[:, : time + 1].reshape(2, time + 1, N_MEMBERS, -1)
    return Rollouts(rewards, chances, chosen, sample.draw(), states, alive)


class _Sample:
    """Keeps a few rows of each step, and in the end draws from them by weight."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.rows: list[np.ndarray] = []
        self.weights: list[np.ndarray] = []

    def offer(self, rows: np.ndarray, weights: np.ndarray) -> None:
        stride = 1 + len(rows) * len(self.rows) // (8 * N_VISITS)
        kept = np.s_[self.rng.integers(stride) :: stride]
        self.rows.append(rows[kept].copy())  # a view would keep all the rows
        self.weights.append(weights[kept] * stride)

    def draw(self) -> np.ndarray:
        totals = np.cumsum(np.concatenate(self.weights))
        marks = (np.arange(N_VISITS) + self.rng.random(N_VISITS)) / N_VISITS * totals[-1]
        return np.concatenate(self.rows)[np.searchsorted(totals, marks)]
