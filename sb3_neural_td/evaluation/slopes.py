"""
A second estimate of the advantage of continuous actions: (a - E a) · g(s), with g fitted to the critic's TD errors.

In locomotion, one action moves Q by a thousandth of its range, which is less than the critic's own error. A regression
that models nothing else can still find that effect. Whatever g is, the term has mean zero under the policy.
"""

import math

import numpy as np
from gymnasium import spaces

from sb3_neural_td.core.problem import lambda_returns
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import leaves, take

#: g is linear in at most so many mixtures of the observation, and in so many sines of it
N_LINEAR, N_WAVES, FREQUENCY = 48, 32, 1.5
MAX_ACTIONS = 32
GAE_LAMBDA, RIDGE = 0.95, 100.0
#: Rows handled at once, and rows from which the observation is standardised
CHUNK, N_SAMPLE = 4096, 8192


def has_slopes(critic: NeuralTDCritic) -> bool:
    space = critic.action_space
    return isinstance(space, spaces.Box) and space.low.size <= MAX_ACTIONS and not critic.encoder.images


def linear_advantages(
    critics: list[NeuralTDCritic],
    data: Transitions,
    mean_actions: np.ndarray,
    folds: np.ndarray,
    weights: np.ndarray,
    seed: int,
) -> np.ndarray:
    """
    The term for each row, with g fitted on the other folds.

    :param mean_actions: E a for each row, from fresh draws
    :param folds: Which critic has not seen the row; -1 leaves the row out
    :param weights: How much each row matters to the return
    """
    noise = (data.actions - mean_actions).reshape(len(data), -1)
    noise = (noise / np.maximum(noise[folds >= 0].std(0), 1e-12)).astype(np.float32)
    features, root = _StateFeatures(data, seed), np.sqrt(weights / weights[folds >= 0].mean(), dtype=np.float32)[:, None]
    targets = np.column_stack([_advantages(critic, data, mean_actions).astype(np.float32) for critic in critics])
    size = noise.shape[1] * features(np.arange(1)).shape[1]
    grams, moments = np.zeros((len(critics), size, size)), np.zeros((len(critics), size, len(critics)))
    members = (np.flatnonzero(folds == fold) for fold in range(len(critics)))
    batches = [np.split(member, range(CHUNK, len(member), CHUNK)) for member in members]
    for fold, batch in enumerate(batches):
        for rows in batch:
            x = ((noise[rows] * root[rows])[:, :, None] * features(rows)[:, None, :]).reshape(len(rows), size)
            grams[fold] += x.T @ x
            moments[fold] += x.T @ (targets[rows] * root[rows])
    result = np.zeros(len(data))
    for fold, batch in enumerate(batches):
        gram, moment = np.delete(grams, fold, 0).sum(0), np.delete(moments, fold, 0).sum(0)[:, fold]
        slopes = np.linalg.solve(gram + RIDGE * np.eye(size), moment).reshape(noise.shape[1], -1)
        for rows in batch:
            result[rows] = np.sum(noise[rows] * (features(rows) @ slopes.T), axis=1)
    return result


class _StateFeatures:
    """A constant, the standardised observation, and sines of it. They are computed for a few rows at a time."""

    def __init__(self, data: Transitions, seed: int) -> None:
        rng, self.observations = np.random.default_rng(seed), data.observations
        sample = self._flat(np.random.default_rng(0).choice(len(data), min(len(data), N_SAMPLE), replace=False))
        self.mean, self.spread, d = sample.mean(0), np.maximum(sample.std(0), 1e-12), sample.shape[1]
        self.frequencies = FREQUENCY * rng.standard_normal((d, N_WAVES), np.float32)
        self.phases = rng.uniform(0, 2 * np.pi, N_WAVES).astype(np.float32)
        self.mixing = rng.standard_normal((d, N_LINEAR), np.float32) / N_LINEAR**0.5 if d > N_LINEAR else np.eye(d, dtype="f")

    def _flat(self, rows: np.ndarray) -> np.ndarray:
        return np.hstack([part[rows].reshape(len(rows), math.prod(part.shape[1:])) for part in leaves(self.observations)])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        z = (((self._flat(rows) - self.mean) / self.spread).clip(-5, 5) / len(self.mean) ** 0.5).astype(np.float32)
        waves = np.sin(z @ self.frequencies + self.phases) * (2 / N_WAVES) ** 0.5
        return np.hstack([np.ones((len(z), 1)), z @ self.mixing, waves], dtype=np.float32)


def _advantages(critic: NeuralTDCritic, data: Transitions, mean_actions: np.ndarray) -> np.ndarray:
    """GAE, with Q(s, E a) standing in for V(s)."""
    values, ends = critic.predict(data.observations, mean_actions), np.flatnonzero(data.successors < 0)
    following, discounts, returns = values[data.successors], critic.gamma * ~data.terminated, np.zeros(len(data))
    following[ends] = critic.predict(take(data.next_observations, ends), data.next_actions[ends])
    one_step = data.rewards + discounts * following
    lambda_returns(returns, np.arange(len(data)), one_step, following, discounts, data.successors, GAE_LAMBDA)
    return returns - values
