"""A Q critic of one policy, fitted to the logs of another."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import extremes, leaves, take
from sb3_neural_td.encoding.encoder import count_numbers
from sb3_neural_td.encoding.spaces import subspaces
from sb3_neural_td.evaluation.estimator import Settings
from sb3_neural_td.evaluation.weights import N_SAMPLE, action_ratios

UPDATES_PER_ROW = 80
MIN_UPDATES = 1_500_000
#: Stands in for a discount of 1 under a horizon, at most
LONGEST_GAMMA = 0.99
#: Off-policy traces are cut within a few steps, and values travel faster by bootstrapping from the live weights
OPTIONS = {"td_lambda": 0.0, "tolerance": 0.003}
#: After a fit has diverged: a smoother network in a small ball, then with these shares of a' taken from the logs
CAUTIOUS = {"fourier_features": 0, "radius": 15}
LOGGED_SHARES = (0.0, 0.1, 0.3, 1.0)
#: A fit has diverged if this share of its values passes what the rewards can sum to, by this share of that sum
MAX_IMPOSSIBLE = 0.02
SLACK = 0.1
#: Rows are repeated in order to weigh them: on average at most so often, and up to so many bytes
MOST_REPEATS = 3
FEWEST_REPEATS = 0.9
MAX_REPEATED = 2**26
#: The weight that a row keeps however unlike the policy its action is
BASE_WEIGHT = 0.1


class Fitted(NamedTuple):
    critic: NeuralTDCritic
    has_diverged: bool


def critic_gamma(settings: Settings) -> float:
    """A critic knows no time limit, so without a discount its values could be endless."""
    if settings.gamma < 1 or settings.horizon is None:
        return settings.gamma
    return min(1 - 1 / settings.horizon, LONGEST_GAMMA)


def thorough_critic(data: Transitions, actor: BatchPolicy, settings: Settings) -> NeuralTDCritic:
    """For ``q`` and ``v``, which need more work than one value does."""
    with actor.borrowed(settings.seed):
        ratios = action_ratios(data, actor, actor.is_random(Situations(data.observations)))
    return fit_critic(data, ratios, actor, settings).critic


def fit_critic(
    data: Transitions, ratios: np.ndarray, actor: BatchPolicy, settings: Settings, most_updates: float = math.inf
) -> Fitted:
    """
    Off-policy TD can run away. In a small ball it does so less, and on the logger's own actions it does not.

    :param ratios: From ``action_ratios``
    """
    work = int(min(max(UPDATES_PER_ROW * len(data), MIN_UPDATES), most_updates))
    settings = replace(settings, gamma=critic_gamma(settings))
    critic = _fit_once(data, ratios, actor, replace(settings, critic_kwargs={**OPTIONS, **settings.critic_kwargs}), work)
    if _is_possible(critic, data):
        return Fitted(critic, has_diverged=False)
    cautious = replace(settings, critic_kwargs={**OPTIONS, **CAUTIOUS, **settings.critic_kwargs})
    for share in LOGGED_SHARES:
        mixed = _with_logged_actions(data, share, settings.seed) if share else data
        critic = _fit_once(mixed, ratios, actor, cautious, work)
        if _is_possible(critic, data):
            break
    return Fitted(critic, has_diverged=True)


def _fit_once(data: Transitions, ratios: np.ndarray, actor: BatchPolicy, settings: Settings, work: int) -> NeuralTDCritic:
    critic = settings.make_critic(actor, of_actions=True, work=work)
    reads_numbers = count_numbers(subspaces(critic.observation_space)) > 0 and not critic.reads_images
    if isinstance(actor.action_space, spaces.Discrete) and reads_numbers:
        data = _weighted(data, ratios)  # spend the network on the policy's own actions
    critic.fit(data)
    return critic


def _is_possible(critic: NeuralTDCritic, data: Transitions) -> bool:
    low, high = possible_values(data, critic.gamma)
    slack = SLACK * max(-low, high) + 1e-9
    probes = np.s_[:: 1 + len(data) // N_SAMPLE]
    q = critic.predict(take(data.observations, probes), data.actions[probes])
    return bool(np.mean((q < low - slack) | (q > high + slack)) < MAX_IMPOSSIBLE)


def _weighted(data: Transitions, ratios: np.ndarray) -> Transitions:
    """Rows repeated in proportion to ``ratios``."""
    n_bytes = 2 * sum(leaf.nbytes for leaf in leaves(data.observations)) + 64 * len(data)
    repeats = np.clip(MAX_REPEATED / n_bytes, FEWEST_REPEATS, MOST_REPEATS)
    totals = np.floor(repeats * np.cumsum(ratios / ratios.mean() + BASE_WEIGHT)).astype(int)
    return data[np.repeat(np.arange(len(data)), np.diff(totals, prepend=0))]


def _with_logged_actions(data: Transitions, share: float, seed: int) -> Transitions:
    links = data.next_steps()
    swapped = (np.random.default_rng(seed).random(len(data)) < share) & (links >= 0)
    next_actions = data.next_actions.copy()
    next_actions[swapped] = data.actions[links[swapped]]
    return replace(data, next_actions=next_actions, next_probabilities=None)


def possible_values(data: Transitions, gamma: float) -> tuple[float, float]:
    """The bounds on any return that is made of the logged rewards."""
    horizon = 1 / max(1 - gamma, 1e-12)
    low, high = extremes(data.rewards, 0.0)
    return low * horizon, high * horizon
