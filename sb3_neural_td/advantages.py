"""Generalized advantage estimation (Schulman et al. 2016) with a critic's values."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.agent import trained_statistics
from sb3_neural_td.acting.policies import BatchPolicy, Predictor
from sb3_neural_td.acting.seeding import seeded
from sb3_neural_td.core.learner import Learner
from sb3_neural_td.core.options import checked
from sb3_neural_td.core.problem import lambda_returns
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, take
from sb3_neural_td.training.rows import Rows, check_rows

#: A model, or a function of one observation
Actor: TypeAlias = Predictor | Callable[..., object]


class Critic(Protocol):
    """What is read of a ``NeuralTDCritic``."""

    observation_space: spaces.Space
    action_space: spaces.Space | None
    gamma: float
    learner: Learner

    def predict(self, observations: Tree, actions: Tree = None) -> np.ndarray: ...

    def values(self, parts: list[np.ndarray]) -> np.ndarray: ...


def estimate_advantages(critic: Critic, data: Transitions, gae_lambda: float, policy: Actor | None) -> np.ndarray:
    """``NeuralTDCritic.advantages``, with one entry for each row."""
    gae_lambda = checked("gae_lambda", gae_lambda)
    rows = check_rows(data, critic.observation_space, None, checked("gamma", critic.gamma), "policy", 1.0)
    values, next_values = _state_values(critic, data, rows, policy)
    returns = np.zeros(len(data))
    one_step = rows.rewards + rows.discounts * next_values
    lambda_returns(returns, np.arange(len(data)), one_step, next_values, rows.discounts, rows.successors, gae_lambda)
    return returns - values


def _state_values(critic: Critic, data: Transitions, rows: Rows, policy: Actor | None) -> tuple[np.ndarray, np.ndarray]:
    """V(s) and V(s') of each row."""
    ends = np.flatnonzero(rows.successors < 0)
    if critic.action_space is None:
        values = critic.values(rows.parts)
        last = critic.values([part[ends] for part in rows.next_parts])
    elif policy is None:
        raise ValueError("Advantages need V, so a Q critic needs the policy to average over: pass policy=")
    else:
        normalizer = trained_statistics(policy)
        normalize = normalizer.normalize_obs if normalizer else None
        actor = BatchPolicy(policy, critic.observation_space, critic.action_space, normalize=normalize)
        with seeded(critic.learner.seed, policy):
            values = actor.expectation(critic.predict, data.observations)
            last = actor.expectation(critic.predict, take(data.next_observations, ends))
    next_values = values[rows.successors]
    next_values[ends] = last
    return values, next_values
