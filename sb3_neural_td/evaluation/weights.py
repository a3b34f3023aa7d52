"""
How often a policy would come by each logged row.

The weights w are those that balance the policy's discounted flow in a set of features φ,

    Σ_i w_i (φ(s_i, a_i) - γ φ(s'_i, π)) = E φ(s_0, π),

which needs no knowledge of the logging policy. Where the policy
goes beyond the logs, the flow either leaves their support or can be balanced only with negative weights.
"""

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, take
from sb3_neural_td.evaluation.features import Features, Matrix, Support, gram_of
from sb3_neural_td.evaluation.logged import Choice

#: Rows on which coverage is measured
N_SAMPLE = 4000
#: For ``action_ratios``: draws of the usual action, bins of the distance from it, and the least ratio
N_DRAWS = 4
N_BINS = 5
FLOOR = 0.03
#: On-policy, the flow decays no slower than 1 - γ. Modes far slower, below this share of that, are damped as noise.
SLOWEST = 0.05
#: An action is beyond the logs once it passes their range by this share of it
MARGIN = 0.1


def action_ratios(data: Transitions, actor: BatchPolicy, is_random: bool) -> np.ndarray:
    """
    A rough π(a|s) / logger(a|s) for each row: how much more often the policy than the logs is this far from its usual action.

    The weights are this times a smooth function, which alone could not single out the policy's actions.
    """
    own = actor(data.observations).reshape(len(data), -1)
    draws = [actor(data.observations).reshape(own.shape) for _ in range(N_DRAWS if is_random else 1)]
    logged = data.actions.reshape(own.shape)

    def distances(actions: np.ndarray) -> np.ndarray:
        if not isinstance(actor.action_space, spaces.Box):
            return np.not_equal(draws, actions).sum((0, 2))
        return np.square((actions - np.mean(draws, axis=0)) / np.maximum(logged.std(0), 1e-12)).sum(1)

    theirs = distances(logged)
    ours = distances(own)
    edges = np.r_[np.quantile(theirs, np.arange(1, N_BINS) / N_BINS), np.quantile(ours, [0.9, 0.99])]
    edges = np.unique(edges.clip(edges[0]))
    bins = np.searchsorted(edges, theirs)
    own_counts = np.bincount(np.searchsorted(edges, ours), minlength=len(edges) + 1)
    return FLOOR + (1 - FLOOR) * own_counts[bins] / np.bincount(bins)[bins]


def _share_in_range(actions: np.ndarray, logged: np.ndarray) -> float:
    """Features cannot show an action that the logs never vary, because they take their scales from the logs."""
    low = logged.min(0).astype(np.float64)
    high = logged.max(0).astype(np.float64)
    is_outside = np.maximum(low - actions, actions - high) > MARGIN * (high - low) + 1e-6 * np.abs(high)
    return 1 - float(is_outside.reshape(len(actions), -1).any(1).mean())


class Flow:
    """
    A policy's way through the logs.

    :param choices: π(·|s')
    :param starts: First observations, and the policy's actions there
    :param ratios: From ``action_ratios``
    """

    def __init__(
        self,
        data: Transitions,
        features: Features,
        gamma: float,
        choices: list[Choice],
        starts: tuple[Tree, np.ndarray],
        ratios: np.ndarray,
    ) -> None:
        self.data = data
        self.features = features
        self.choices = choices
        self.starts = starts
        self.ratios = ratios
        self.discounts = gamma * ~data.terminated
        self.support = Support(features, data.observations, data.actions)
        self.weights = self._balance(gamma)

    def _balance(self, gamma: float) -> np.ndarray:
        features = self.features
        chunks = features.chunks(self.data.observations)
        outflow: Matrix = sum(self._net_outflow(rows) for rows in chunks)
        inflow = sum(features(*take(self.starts, rows)).sum(0) for rows in features.chunks(self.starts[0]))
        inflow = inflow / len(self.starts[1])
        whitening = self.support.whitening.astype(np.float64)
        left, rates, right = np.linalg.svd(whitening.T @ outflow.T @ whitening)
        gains = rates / np.maximum(rates, SLOWEST * max(1 - gamma, 1e-3)) ** 2
        coefficients = whitening @ right.T @ (gains * (left.T @ whitening.T @ inflow))
        return self.ratios * np.concatenate([self._phi(rows) @ coefficients for rows in chunks])

    def _phi(self, rows: slice) -> Matrix:
        return self.features(take(self.data.observations, rows), self.data.actions[rows])

    def _net_outflow(self, rows: slice) -> Matrix:
        """Σ ratio φ (φ - γ φ') over these rows."""
        here = self._phi(rows)
        states = take(self.data.next_observations, rows)
        change = here.copy()
        for actions, shares in self.choices:
            change -= self.features(states, actions[rows]) * (self.discounts * shares)[rows, None].astype(here.dtype)
        return gram_of(here * self.ratios[rows, None], change)

    def coverage(self, seed: int) -> float:
        """The share of the policy's steps that are within the logs, and that are reached without negative weights."""
        data = self.data
        at_start = self.support.covers(*self.starts).mean()
        onward = self.weights.clip(0) * self.discounts
        shares = [at_start, 1 + self.weights.clip(max=0).sum() / max(self.weights.clip(0).sum(), 1e-300)]
        shares.append(_share_in_range(data.next_actions, data.actions))
        if onward.any():
            rows = np.random.default_rng(seed).choice(len(onward), N_SAMPLE, p=onward / onward.sum())
            shares.append(self.support.covers(take(data.next_observations, rows), data.next_actions[rows]).mean())
        return float(max(min(shares), 0))

    def effective_episodes(self) -> float:
        """How many of the policy's own episodes the logs are worth: Kish's sample size, over the steps of one episode."""
        return float(max(self.weights.sum(), 0) / max(np.sum(self.weights**2), 1e-300))
