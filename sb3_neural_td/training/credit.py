"""
How far advantages must look ahead, judged from the data.

If the observation is the whole state and the critic is right, later TD errors say nothing about an earlier action, and a
long trace adds only noise. If they do say something, a short trace would miss it. So a linear rule learns to predict
them from the action's surprise, and is scored on each new batch before it learns from it.
"""

from dataclasses import dataclass

import numpy as np

from sb3_neural_td.core.problem import lambda_returns

SHORT_LAMBDA = 0.8
#: The trace whose excess over the short one is tested
TESTED_LAMBDA = 0.95
LONG_LAMBDA = 0.98
#: The evidence, in standard errors, that calls for the short trace, the usual one and the long one
EVIDENCE = (0.5, 2.5, 6.0)
#: The trace is no shorter than the usual one before so many rows are scored
FEWEST_ROWS = 4096
#: Rows that are scored together
BATCH = 256
#: In rows: one memory soon notices a strong effect, and the other in time a weak one
MEMORIES = (8192, 131_072)
#: More inputs than this are mixed down to so many
MOST_INPUTS = 64
#: The regression of actions on states remembers so many rows, and is damped by this many imagined ones
POLICY_MEMORY = 2048
RIDGE = 4.0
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

    def __init__(self, n_inputs: int, n_actions: int) -> None:
        self.gram = np.zeros((n_inputs, n_inputs))
        self.moments = np.zeros((n_inputs, n_actions))

    def of(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """(n, actions), with a root mean square of 1. Column 0 of ``states`` is constant."""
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
        :param states: (n, inputs), centred and scaled
        :param actions: (n, numbers), with categories as one-hot codes
        :param later_errors: (n,), from ``missed_by_short_trace``
        """
        self.waiting.append((states, actions, later_errors))
        if sum(len(errors) for *_, errors in self.waiting) < BATCH:
            return
        columns = [np.concatenate(column, dtype=np.float64) for column in zip(*self.waiting, strict=True)]
        self.waiting = []
        n_batches = len(columns[0]) // BATCH
        for batch in zip(*(np.array_split(column, n_batches) for column in columns), strict=True):
            self._score(*batch)

    def _score(self, states: np.ndarray, actions: np.ndarray, later_errors: np.ndarray) -> None:
        if not later_errors.any():  # as when every rollout is one step long
            return
        # The constant weighs as much as all the inputs together.
        states = np.column_stack([np.ones(len(states)), _unit(_mixed_down(states)) / np.sqrt(min(states.shape[1], MOST_INPUTS) or 1)])
        if self.surprises is None:
            self.surprises = Surprises(states.shape[1], actions.shape[1])
            self.evidence = [Evidence(memory, np.zeros((actions.shape[1], states.shape[1]))) for memory in MEMORIES]
        products = self.surprises.of(states, actions) * _unit(later_errors - later_errors.mean())[:, None]
        for evidence in self.evidence:
            evidence.add(states, products)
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
    lambda_returns(long, rows, td_errors, np.zeros(len(rows)), discounts, successors, TESTED_LAMBDA)
    lambda_returns(short, rows, td_errors, np.zeros(len(rows)), discounts, successors, SHORT_LAMBDA)
    return long - short


def _mixed_down(states: np.ndarray) -> np.ndarray:
    if states.shape[1] <= MOST_INPUTS:
        return states
    return states @ np.random.default_rng(0).standard_normal((states.shape[1], MOST_INPUTS))


def _unit(array: np.ndarray) -> np.ndarray:
    return array / np.sqrt(np.sum(array**2) / max(array.size, 1) + TINY)
