"""Where the same few states recur, the model is the logs' own table of counts, and the value is worked out exactly in it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, concatenate, take
from sb3_neural_td.encoding.spaces import categories, is_categorical, subspaces
from sb3_neural_td.evaluation.features import MAX_CELLS
from sb3_neural_td.evaluation.history import Traces
from sb3_neural_td.evaluation.reasons import NEVER_ENDS
from sb3_neural_td.evaluation.starts import state_codes

#: Other observations than categories make a table if each occurs so often on average, and few rows have one of their own
ROWS_PER_STATE = 50
MOST_LONE = 0.002
#: Actions drawn in each state, and more for each time that it was logged
FEWEST_DRAWS = 64
DRAWS_PER_VISIT = 4
DRAWS_AT_ONCE = 2**14
#: Steps are followed until this much of the weight is left, or up to so many
NEGLIGIBLE = 1e-6
MOST_STEPS = 200_000
#: The standard error takes the values as constant within each of so many stretches of time
N_STRETCHES = 32
#: The logger avoids an action that it would have taken so many times, at the rate at which it tries others
EXPECTED_TRIES = 8
#: Columns of the random codes that stand for states and actions in the test of history
N_CODES = 12


def is_table(data: Transitions, observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    parts = [*subspaces(observation_space), action_space]
    if all(map(is_categorical, parts)):
        return math.prod(size for part in parts for size in categories(part)[1].tolist()) <= MAX_CELLS
    if not is_categorical(action_space):
        return False
    counts = np.bincount(state_codes(data.observations)[0])
    return len(counts) * ROWS_PER_STATE <= len(data) and np.sum(counts == 1) <= MOST_LONE * len(data)


class Solution(NamedTuple):
    """
    :param start_values: Of each start
    :param terms: What each row adds to the error of the value
    :param draw_variance: From knowing the policy only by its draws
    :param missing: The discounted chance of an action that the logs lack in that state
    :param avoided: The part of that in which the logger keeps clear of the action
    :param value_range: Of the values of the logged pairs, and 0
    """

    start_values: np.ndarray
    terms: np.ndarray
    draw_variance: float
    missing: float
    avoided: float
    value_range: float
    n_effective: float


class Counts:
    """
    The logged pairs of (s, a), called cells, with their mean rewards and the frequencies of their s'.

    :param starts: They may hold states that the logs lack
    """

    def __init__(self, data: Transitions, starts: Tree) -> None:
        self.data = data
        batches = [data.observations, data.next_observations, starts]
        codes = state_codes(*batches)
        self.states, self.next_states, self.starts = codes
        first_rows = np.unique(np.concatenate(codes), return_index=True)[1]
        self.observations = take(concatenate(batches), first_rows)
        self.n_states = len(first_rows)
        (self.actions,) = state_codes(data.actions)
        #: One of each, in the order of their codes
        self.logged_actions = data.actions[np.unique(self.actions, return_index=True)[1]]
        self.keys, self.cells, self.counts = np.unique(
            self.actions * self.n_states + self.states, return_inverse=True, return_counts=True
        )
        self.owners = self.keys % self.n_states
        self.visits = np.bincount(self.states, minlength=self.n_states)
        self.rewards = np.bincount(self.cells, data.rewards) / self.counts
        shares = ~data.terminated / self.counts[self.cells]
        self.moves = sparse.csr_array((shares, (self.cells, self.next_states)), (len(self.keys), self.n_states))

    def traces(self, seed: int) -> Traces:
        """For the test of history. Random codes stand for the states and the actions."""
        rng = np.random.default_rng(seed)
        of_states = rng.normal(size=(self.n_states, N_CODES))
        of_actions = rng.normal(size=(self.actions.max() + 1, N_CODES))

        def present(rows: np.ndarray) -> np.ndarray:
            return np.hstack([of_states[self.states[rows]], of_actions[self.actions[rows]]])

        def steps(rows: np.ndarray) -> np.ndarray:
            return np.column_stack([present(rows), self.data.rewards[rows]])

        def errors(rows: np.ndarray) -> np.ndarray:
            return np.column_stack([self._errors(outcome, rows) for outcome in self._outcomes(of_states)])

        return Traces(present, steps, errors)

    def _outcomes(self, of_states: np.ndarray) -> Iterator[np.ndarray]:
        """Each column of the code of s', the reward and the end, for all the rows."""
        for code in of_states.T:
            yield code[self.next_states] * ~self.data.terminated
        yield self.data.rewards.astype(np.float64)
        yield self.data.terminated.astype(np.float64)

    def _errors(self, outcome: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How far the outcome lies from its cell's mean at ``rows``, in units of its spread."""
        means = np.bincount(self.cells, outcome) / self.counts
        spread = outcome.std() + 1e-6 * np.abs(outcome).max() + 1e-30
        return (outcome[rows] - means[self.cells[rows]]) / spread

    def chances(self, actor: BatchPolicy, n_draws: np.ndarray) -> np.ndarray:
        """π(a|s) of each cell, from so many draws in each state."""
        states = np.repeat(np.arange(self.n_states), n_draws)
        hits = np.zeros(len(self.keys))
        for part in np.array_split(states, 1 + len(states) // DRAWS_AT_ONCE):
            drawn = actor(take(self.observations, part)).reshape(len(part), -1)
            distinct, places = np.unique(drawn, axis=0, return_inverse=True)
            actions = state_codes(self.logged_actions, distinct)[1][places.ravel()]
            keys = actions * self.n_states + part
            cells = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            np.add.at(hits, cells, self.keys[cells] == keys)
        return hits / n_draws[self.owners]

    def is_well_tried(self) -> np.ndarray:
        """The states in which an action is missing by the logger's choice, and not by chance."""
        rarest = np.full(self.n_states, np.inf)
        np.minimum.at(rarest, self.owners, self.counts / self.visits[self.owners])
        return self.visits * np.median(rarest[self.states]) >= EXPECTED_TRIES


class Walk:
    """
    A policy in the table. In place of an action that the logs lack it takes the logger's, and from a state that they lack
    it goes on as from any logged row.
    """

    def __init__(self, table: Counts, actor: BatchPolicy, is_random: bool, gamma: float) -> None:
        self.table = table
        self.gamma = gamma
        self.n_draws = FEWEST_DRAWS + DRAWS_PER_VISIT * table.visits if is_random else np.ones(table.n_states, int)
        chances = table.chances(actor, self.n_draws)
        self.lacking = (1 - np.bincount(table.owners, chances, table.n_states)).round(12)
        self.chances = chances + self.lacking[table.owners] * table.counts / table.visits[table.owners]
        self.usual = table.counts / table.counts.sum()
        self.arrivals = table.moves.T.tocsr()

    def _forward(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each step, the discounted chance of each state and of each cell."""
        table = self.table
        states = np.bincount(table.starts, minlength=table.n_states) / len(table.starts)
        while states.sum() > NEGLIGIBLE:
            cells = states[table.owners] * self.chances + states[table.visits == 0].sum() * self.usual
            yield states, cells
            states = self.gamma * (self.arrivals @ cells)

    def _state_values(self, q: np.ndarray) -> np.ndarray:
        table = self.table
        return np.where(table.visits > 0, np.bincount(table.owners, self.chances * q, table.n_states), self.usual @ q)

    def solve(self, horizon: int | None) -> Solution:
        table = self.table
        n_steps = sum(1 for _ in zip(range(horizon or MOST_STEPS), self._forward(), strict=False))
        if horizon is None and n_steps == MOST_STEPS:
            raise ValueError(NEVER_ENDS)
        stretches = np.arange(n_steps) * min(N_STRETCHES, n_steps) // n_steps
        in_states = np.zeros((stretches[-1] + 1, table.n_states))
        in_cells = np.zeros((stretches[-1] + 1, len(table.keys)))
        for stretch, (states, cells) in zip(stretches, self._forward(), strict=False):
            in_states[stretch] += states
            in_cells[stretch] += cells
        later_values = np.zeros(in_states.shape)
        values = np.zeros(table.n_states)
        for stretch in stretches[::-1]:
            later_values[stretch] = values
            q = table.rewards + self.gamma * (table.moves @ values)
            values = self._state_values(q)
        terms, draw_variance = self._errors(in_states, in_cells, later_values)
        missing = in_states.sum(0) * self.lacking
        weights = (in_cells.sum(0) / table.counts)[table.cells]
        return Solution(
            values[table.starts],
            terms,
            draw_variance,
            missing=float(missing.sum()),
            avoided=float(missing @ table.is_well_tried()),
            value_range=float(np.ptp(np.r_[q, 0])),
            n_effective=float(weights.sum() / np.sum(weights**2)),
        )

    def _errors(self, in_states: np.ndarray, in_cells: np.ndarray, later_values: np.ndarray) -> tuple[np.ndarray, float]:
        """Each row's TD error times how often the policy comes by it, and likewise the variance of the drawn actions."""
        table = self.table
        terms = np.zeros(len(table.data))
        advantages = np.zeros(len(table.keys))
        for states, cells, values in zip(in_states, in_cells, later_values, strict=True):
            q = table.rewards + self.gamma * (table.moves @ values)
            targets = table.data.rewards + self.gamma * ~table.data.terminated * values[table.next_states]
            terms += (cells / table.counts)[table.cells] * (targets - q[table.cells])
            advantages += states[table.owners] * (q - self._state_values(q)[table.owners])
        is_drawn = self.n_draws[table.owners] > 1
        return terms, float(np.sum(is_drawn * self.chances * advantages**2 / self.n_draws[table.owners]))
