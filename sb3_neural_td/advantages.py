"""Generalized advantage estimation (Schulman et al. 2016) with a critic's values."""

from collections.abc import Callable
from typing import Literal, Protocol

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
from sb3_neural_td.encoding.spaces import subspaces
from sb3_neural_td.training.credit import USUAL_LAMBDA, action_numbers, as_numbers, missed_by_short_trace
from sb3_neural_td.training.rows import Rows, check_rows
from sb3_neural_td.training.stream import Stream

#: A model, or a function of one observation
type Actor = Predictor | Callable[..., object]
type GaeLambda = float | Literal["auto"]


class Critic(Protocol):
    """What is read of a ``NeuralTDCritic``."""

    observation_space: spaces.Space
    action_space: spaces.Space | None
    gamma: float
    learner: Learner
    stream: Stream

    @property
    def reads_images(self) -> bool: ...

    def predict(self, observations: Tree, actions: Tree = None) -> np.ndarray: ...

    def values(self, parts: list[np.ndarray]) -> np.ndarray: ...


def estimate_advantages(critic: Critic, data: Transitions, gae_lambda: GaeLambda, policy: Actor | None) -> np.ndarray:
    """``NeuralTDCritic.advantages``, with one entry for each row."""
    given = None if isinstance(gae_lambda, str) and gae_lambda == "auto" else checked("gae_lambda", gae_lambda)
    rows = check_rows(data, critic.observation_space, None, checked("gamma", critic.gamma), "policy", 1.0)
    values, next_values = _state_values(critic, data, rows, policy)
    returns = np.zeros(len(data))
    one_step = rows.rewards + rows.discounts * next_values
    chosen = _choose_lambda(critic, data, rows, one_step - values) if given is None else given
    lambda_returns(returns, np.arange(len(data)), one_step, next_values, rows.discounts, rows.successors, chosen)
    return returns - values


def _choose_lambda(critic: Critic, data: Transitions, rows: Rows, td_errors: np.ndarray) -> float:
    if data.actions is None:
        raise ValueError('gae_lambda="auto" needs the actions in the data')
    credit = critic.stream.credit
    if not critic.reads_images:
        states = as_numbers(subspaces(critic.observation_space), rows.parts)
        later_errors = missed_by_short_trace(td_errors, rows.discounts, rows.successors)
        credit.observe(states, action_numbers(data.actions), later_errors)
    return credit.gae_lambda(USUAL_LAMBDA)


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
