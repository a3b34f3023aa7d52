"""Random actions: to teach Q those that the policy avoids, and to measure how many of them the data covers."""

import copy

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.runner import Override
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.encoding.arrays import take
from sb3_neural_td.evaluation.episodes import Episodes
from sb3_neural_td.evaluation.features import Features, Support

#: Rows on which coverage is measured
N_SAMPLE = 2000


def sometimes_random(action_space: spaces.Space, rate: float, seed: int) -> Override:
    """Replaces each of the policy's actions with a random one, with probability ``rate``."""
    space = _seeded_copy(action_space, seed)
    rng = np.random.default_rng([seed, 1])

    def override(actions: np.ndarray, situations: Situations) -> np.ndarray:
        for row in np.flatnonzero(rng.random(len(actions)) < rate):
            actions[row] = _random_action(space, take(situations.masks, row))
        return actions

    return override


def action_coverage(critic: NeuralTDCritic, action_space: spaces.Space, episodes: Episodes, seed: int) -> float:
    """The share of uniformly random actions, at the states visited, that the data covers. The critic need not be fitted."""
    data = episodes.data
    space = _seeded_copy(action_space, seed)
    rows = np.random.default_rng([seed, 1]).integers(len(data), size=N_SAMPLE)
    actions = np.array([_random_action(space, take(episodes.situations.masks, row)) for row in rows])
    support = Support(Features(critic, data.observations, data.actions, seed), data.observations, data.actions)
    return float(support.covers(take(data.observations, rows), actions).mean())


def _seeded_copy(space: spaces.Space, seed: int) -> spaces.Space:
    space = copy.deepcopy(space)
    space.seed(seed)
    return space


def _random_action(space: spaces.Space, mask: np.ndarray | None) -> np.ndarray:
    """A uniform draw among the actions that a mask in sb3-contrib's layout allows."""
    if mask is None:
        return space.sample()
    allowed = mask.astype(np.int8).ravel()
    if isinstance(space, spaces.MultiDiscrete):
        return space.sample(tuple(np.split(allowed, np.cumsum(space.nvec)[:-1])))
    if isinstance(space, spaces.MultiBinary):  # Gymnasium reads 0 and 1 as forced, and 2 as free
        return space.sample(allowed[1::2] + allowed[::2] * allowed[1::2])
    return space.sample(allowed)
