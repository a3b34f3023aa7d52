"""
How often a policy would come by each logged row.

The weights w are those that balance the policy's discounted flow in a set of features φ,

    Σ_i w_i (φ(s_i, a_i) - γ φ(s'_i, π)) = E φ(s_0, π),

which needs no knowledge of the logging policy. In a table they are the visits of the empirical model. Where the policy
goes beyond the logs, the flow either leaves their support or can be balanced only with negative weights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse
from scipy.sparse.linalg import spsolve

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import take
from sb3_neural_td.evaluation.features import Features, Support, gram_of

#: Rows on which coverage is measured
N_SAMPLE = 4000
#: For ``action_ratios``: draws of the usual action, bins of the distance from it, and the least ratio
N_DRAWS, N_BINS, FLOOR = 4, 5, 0.03
#: On-policy, the flow decays no slower than 1 - γ. Modes far slower, below this share of that, are damped as noise.
SLOWEST = 0.05


def action_ratios(data: Transitions, actor: BatchPolicy, random: bool) -> np.ndarray:
    """
    A rough π(a|s) / logger(a|s) for each row: how much more often the policy than the logs is this far from its usual action.

    The weights are this times a smooth function, which alone could not single out the policy's actions.
    """
    own, *draws = (actor(data.observations).reshape(len(data), -1) for _ in range(1 + (N_DRAWS if random else 1)))
    logged = data.actions.reshape(own.shape)
    if isinstance(actor.action_space, spaces.Box):
        centre, spread = np.mean(draws, axis=0), np.maximum(logged.std(0), 1e-12)
        theirs, ours = (np.square((actions - centre) / spread).sum(1) for actions in (logged, own))
    else:
        theirs, ours = (np.not_equal(draws, actions).sum((0, 2)) for actions in (logged, own))
    edges = np.r_[np.quantile(theirs, np.arange(1, N_BINS) / N_BINS), np.quantile(ours, [0.9, 0.99])]
    edges = np.unique(edges.clip(edges[0]))
    bins, own_bins = np.searchsorted(edges, theirs), np.searchsorted(edges, ours)
    return FLOOR + (1 - FLOOR) * np.bincount(own_bins, minlength=len(edges) + 1)[bins] / np.bincount(bins)[bins]


@dataclass
class Flow:
    """
    A policy's way through the logs.

    :param choices: π(·|s') as a list of (an action for each row, its share for each row)
    :param starts: First observations, and the policy's actions there
    :param ratios: From ``action_ratios``; a table does not use them
    """

    data: Transitions
    features: Features
    gamma: float
    choices: list[tuple[np.ndarray, np.ndarray]]
    starts: tuple[Any, np.ndarray]
    ratios: np.ndarray

    def __post_init__(self) -> None:
        data, features = self.data, self.features
        self.discounts = self.gamma * ~data.terminated
        self.support = Support(features, data.observations, data.actions)
        matrix: Any = sum(self._net_outflow(rows) for rows in features.chunks(len(data)))
        n = len(self.starts[1])
        source = sum(features(*take(self.starts, rows)).sum(0) for rows in features.chunks(n)) / n
        if features.is_table:  # flow into a pair that the logs lack ends there
            coefficients = spsolve((matrix.T + sparse.diags(1e-9 + ~self.support.seen)).tocsc(), source)
        else:
            whitening = self.support.whitening.astype(np.float64)
            left, rates, right = np.linalg.svd(whitening.T @ matrix.T @ whitening)
            gains = rates / np.maximum(rates, SLOWEST * max(1 - self.gamma, 1e-3)) ** 2
            coefficients = whitening @ right.T @ (gains * (left.T @ whitening.T @ source))
        self.weights = np.concatenate([self._phi(rows) @ coefficients for rows in features.chunks(len(data))])
        self.weights *= 1.0 if features.is_table else self.ratios

    def _phi(self, rows: slice) -> Any:
        return self.features(take(self.data.observations, rows), self.data.actions[rows])

    def _net_outflow(self, rows: slice) -> Any:
        """Σ ratio φ (φ - γ φ') over these rows."""
        here, states = self._phi(rows), take(self.data.next_observations, rows)
        change = here.copy()
        for actions, share in self.choices:
            change -= self.features(states, actions[rows]) * (self.discounts * share)[rows, None].astype(here.dtype)
        return here.T @ change if self.features.is_table else gram_of(here * self.ratios[rows, None], change)

    def coverage(self, seed: int) -> float:
        """
        In a table, the discounted chance of staying within the logs. Otherwise the share of the policy's steps that are
        within them, and that are reached without negative weights.
        """
        data, at_start = self.data, self.support.covers(*self.starts).mean()
        onward = self.weights.clip(0) * self.discounts
        if self.features.is_table:
            lost = sum(share * ~self.support.covers(data.next_observations, actions) for actions, share in self.choices)
            return float(np.clip(at_start - onward @ lost, 0, 1))
        shares = [at_start, 1 + self.weights.clip(max=0).sum() / max(self.weights.clip(0).sum(), 1e-300)]
        if onward.any():
            rows = np.random.default_rng(seed).choice(len(onward), N_SAMPLE, p=onward / onward.sum())
            shares.append(self.support.covers(take(data.next_observations, rows), data.next_actions[rows]).mean())
        return float(max(min(shares), 0))

    def effective_episodes(self) -> float:
        """How many of the policy's own episodes the logs are worth: Kish's sample size, over the steps of one episode."""
        return float(max(self.weights.sum(), 0) / max(np.sum(self.weights**2), 1e-300))
