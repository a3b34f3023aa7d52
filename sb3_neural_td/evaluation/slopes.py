"""
The advantage of a continuous action, as (a - E a) · g(s), with g fitted to a V critic's advantages.

In locomotion, one action moves Q by a thousandth of its range, which is less than a Q critic's own error. A regression
that models nothing else can still find that effect. Whatever g is, the term has mean zero under the policy.
"""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import take
from sb3_neural_td.evaluation.features import CHUNK, Features

#: The entries of an action. A single one moves Q enough for a Q critic, which then does better.
MIN_ACTIONS = 2
MAX_ACTIONS = 32
#: The features of g: about so many weights over all the entries of an action, within these bounds for each
N_WEIGHTS = 384
FEWEST_FEATURES = 48
MOST_FEATURES = 128
GAE_LAMBDA = 0.95
RIDGE = 20.0
#: Advantages are clipped at this quantile of their size. A few falls would otherwise set the slopes.
CLIPPED = 0.99


def has_slopes(action_space: spaces.Space) -> bool:
    return isinstance(action_space, spaces.Box) and MIN_ACTIONS <= action_space.low.size <= MAX_ACTIONS


def linear_advantages(
    critics: Sequence[NeuralTDCritic], data: Transitions, noise: np.ndarray, folds: np.ndarray, weights: np.ndarray, seed: int
) -> np.ndarray:
    """
    The term for each row, with g fitted on the other folds.

    :param noise: a - E a for each row, with E a from fresh draws
    :param folds: Which critic has not seen the row
    :param weights: How much each row matters to the return
    """
    noise = noise.reshape(len(data), -1)
    noise = (noise / np.maximum(noise.std(0), 1e-12)).astype(np.float32)
    n_features = int(np.clip(N_WEIGHTS // noise.shape[1], FEWEST_FEATURES, MOST_FEATURES))
    features = Features(critics[0], data.observations, None, seed, n_features)
    size = noise.shape[1] * n_features

    def regressors(rows: np.ndarray) -> np.ndarray:
        return (noise[rows, :, None] * features(take(data.observations, rows))[:, None, :]).reshape(len(rows), size)

    roots = np.sqrt(weights / weights.mean(), dtype=np.float32)[:, None]
    targets = roots * np.column_stack([_clipped(critic.advantages(data, GAE_LAMBDA)) for critic in critics])
    members = [np.flatnonzero(folds == fold) for fold in range(len(critics))]
    batches = [np.split(rows, range(CHUNK, len(rows), CHUNK)) for rows in members]
    grams = np.zeros((len(critics), size, size))
    moments = np.zeros((len(critics), size, len(critics)))
    for fold, batch in enumerate(batches):
        for rows in batch:
            weighted = th.from_numpy(roots[rows] * regressors(rows))
            grams[fold] += (weighted.T @ weighted).numpy()
            moments[fold] += weighted.numpy().T @ targets[rows]
    advantages = np.zeros(len(data))
    for fold, batch in enumerate(batches):
        gram = np.delete(grams, fold, 0).sum(0) + RIDGE * np.eye(size)
        slopes = np.linalg.solve(gram, np.delete(moments, fold, 0).sum(0)[:, fold]).astype(np.float32)
        for rows in batch:
            advantages[rows] = regressors(rows) @ slopes
    return advantages


def _clipped(advantages: np.ndarray) -> np.ndarray:
    largest = np.quantile(np.abs(advantages), CLIPPED)
    return advantages.clip(-largest, largest).astype(np.float32)
