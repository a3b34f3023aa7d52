"""
How far advantages must look ahead, judged from the data.

If the observation is the whole state and the critic is right, later TD errors say nothing about an earlier action, and a
long trace adds only noise. If they do say something, a short trace would miss it. So a linear rule learns to predict
them from the action's surprise, and is scored on each new batch before it learns from it.
"""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_neural_td.core.problem import lambda_returns
from sb3_neural_td.encoding.spaces import categories, is_categorical
from sb3_neural_td.encoding.statistics import standardise

SHORT_LAMBDA = 0.8
#: PPO's default. What this trace counts beyond the short one is tested.
USUAL_LAMBDA = 0.95
LONG_LAMBDA = 0.98
#: The evidence, in standard errors, that calls for the short trace, the usual one and the long one
EVIDENCE = (0.5, 2.5, 6.0)
#: The trace is no shorter than the usual one before so many rows are scored
FEWEST_ROWS = 4096
#: Rows are scored at least so many at a time, and a long rollout in at most so many batches
BATCH = 256
MOST_BATCHES = 8
#: In rows: one memory soon notices a strong effect, and the other in time a weak one
MEMORIES = (8192, 131_072)
#: More inputs than this are mixed down to so many
MOST_INPUTS = 64
#: The regression of actions on states remembers so many rows, and is damped by this many imagined ones
POLICY_MEMORY = 2048
RIDGE = 4.0
#: In radians for each unit of an action
ACTION_WAVES = np.array([0.8, 2.0])
TINY = 1e-30


@dataclass
class Evidence:
    """A score whose terms have mean 0 if actions do not predict later TD errors, whatever else is true of the data."""

    memory: float
    #: (actions, inputs): the sum of surprise × state × later TD errors
    effects: np.ndarray
    total: float = 0.0
    variance: float = 0.0

    def add(self, states: np.ndarray, products: np.ndarray) -> None:
        """:param products: (n, actions), each row's surprise times its later TD errors"""
        kept = np.exp(-len(states) / self.memory)
        terms = np.sum(products * (states @ self.effects.T), axis=1)
        self.total = kept * self.total + terms.sum()
        self.variance = kept**2 * self.variance + terms @ terms
        self.effects = kept * self.effects + products.T @ states

    @property
    def standard_errors(self) -> float:
        return self.total / np.sqrt(self.variance + TINY)


class Surprises:
    """The part of each action that a linear function of the state does not explain."""

    def __init__(self, n_numbers: int, n_actions: int) -> None:
        self.scales = RunningMeanStd(epsilon=TINY, shape=(n_numbers,))
        self.mixing = None
        if n_numbers > MOST_INPUTS:
            self.mixing = np.random.default_rng(0).standard_normal((n_numbers, MOST_INPUTS))
        self.n_inputs = 1 + min(n_numbers, MOST_INPUTS)
        self.gram = np.zeros((self.n_inputs, self.n_inputs))
        self.moments = np.zeros((self.n_inputs, n_actions))

    def inputs(self, states: np.ndarray) -> np.ndarray:
        """A constant, and then the standardised states, which together weigh as much as it does."""
        self.scales.update(states)
        standard = standardise(states, self.scales.mean, np.sqrt(self.scales.var))
        mixed = standard if self.mixing is None else standard @ self.mixing
        return np.column_stack([np.ones(len(states)), _unit(mixed) / np.sqrt(mixed.shape[1])])

    def of(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(n, actions), with a root mean square of 1. ``states`` are those of ``inputs``."""
        kept = np.exp(-len(states) / POLICY_MEMORY)
        self.gram = kept * self.gram + states.T @ states
        self.moments = kept * self.moments + states.T @ actions
        damping = np.full(len(self.gram), RIDGE / len(self.gram))
        damping[0] = 0
        left = actions - states @ np.linalg.solve(self.gram + np.diag(damping), self.moments)
        return _unit(left - left.mean(0))


class CreditTest:
    """Chooses ``gae_lambda`` from a stream of on-policy rows. It is not saved: after loading, the evidence gathers again."""

    def __init__(self) -> None:
        self.waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.surprises: Surprises | None = None
        self.evidence: list[Evidence] = []
        self.n_rows = 0

    def observe(self, states: np.ndarray, actions: np.ndarray, later_errors: np.ndarray) -> None:
        """
        :param states: (n, numbers), from ``as_numbers``
        :param actions: (n, numbers), likewise
        :param later_errors: (n,), from ``missed_by_short_trace``
        """
        self.waiting.append((states, actions, later_errors))
        if sum(len(errors) for *_, errors in self.waiting) < BATCH:
            return
        columns = [np.concatenate(column, dtype=np.float64) for column in zip(*self.waiting, strict=True)]
        self.waiting = []
        n_batches = min(len(columns[0]) // BATCH, MOST_BATCHES)
        for batch in zip(*(np.array_split(column, n_batches) for column in columns), strict=True):
            self._score(*batch)

    def _score(self, states: np.ndarray, actions: np.ndarray, later_errors: np.ndarray) -> None:
        if not later_errors.any():  # as when every rollout is one step long
            return
        if self.surprises is None:
            self.surprises = Surprises(states.shape[1], actions.shape[1])
            self.evidence = [Evidence(memory, np.zeros((actions.shape[1], self.surprises.n_inputs))) for memory in MEMORIES]
        inputs = self.surprises.inputs(states)
        products = self.surprises.of(inputs, actions) * _unit(later_errors - later_errors.mean())[:, None]
        for evidence in self.evidence:
            evidence.add(inputs, products)
        self.n_rows += len(states)

    def gae_lambda(self, usual: float) -> float:
        """:param usual: The algorithm's own default"""
        strongest = max((evidence.standard_errors for evidence in self.evidence), default=0.0)
        chosen = float(np.interp(strongest, EVIDENCE, (SHORT_LAMBDA, usual, max(usual, LONG_LAMBDA))))
        return chosen if self.n_rows >= FEWEST_ROWS else max(chosen, usual)


def missed_by_short_trace(td_errors: np.ndarray, discounts: np.ndarray, successors: np.ndarray) -> np.ndarray:
    """For each row, the later TD errors that a long trace counts and a short one does not."""
    long, short = np.zeros((2, len(td_errors)))
    rows = np.arange(len(td_errors))
    lambda_returns(long, rows, td_errors, np.zeros(len(rows)), discounts, successors, USUAL_LAMBDA)
    lambda_returns(short, rows, td_errors, np.zeros(len(rows)), discounts, successors, SHORT_LAMBDA)
    return long - short


def as_numbers(simple_spaces: list[spaces.Space], arrays: list[np.ndarray]) -> np.ndarray:
    """(n, numbers) for spaces without images. Categories are one-hot, and share their places if there are very many."""
    columns = []
    for part, array in zip(simple_spaces, arrays, strict=True):
        flat = array.reshape(len(array), -1)
        if not is_categorical(part):
            columns.append(flat)
            continue
        for codes, size in zip(flat.T, categories(part)[1], strict=True):
            n_places = min(size, MOST_INPUTS)
            columns.append(codes[:, None] % n_places == np.arange(n_places))
    return np.concatenate(columns, 1, dtype=np.float64)


def action_numbers(actions: np.ndarray) -> np.ndarray:
    """
    (n, numbers) for actions whose space is not known, and that may be categories stored as floats.

    Each entry is standardised, and comes with waves of it, which tell categories apart where the number only orders them.
    """
    flat = actions.reshape(len(actions), -1).astype(np.float64)
    angles = (flat[:, :, None] * ACTION_WAVES).reshape(len(flat), -1)
    waves = np.concatenate([np.sin(angles), np.cos(angles)], 1) / np.sqrt(len(ACTION_WAVES))
    return np.concatenate([standardise(flat, flat.mean(0), flat.std(0)), waves], 1)


def _unit(array: np.ndarray) -> np.ndarray:
    return array / np.sqrt(np.sum(array**2) / max(array.size, 1) + TINY)
