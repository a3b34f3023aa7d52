"""Logs as every estimator takes them: checked against the spaces, with their episodes and the policy's a'."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.acting.agent import LOST, Agent
from sb3_neural_td.acting.batches import Situations, read_all
from sb3_neural_td.acting.player import depends_on_history
from sb3_neural_td.acting.policies import BatchPolicy, refuse_recurrent
from sb3_neural_td.data.logs import Logs, infer_space
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, take, tree_map
from sb3_neural_td.encoding.spaces import read

#: Actions drawn at each s', where they are Discrete and where they are not
DISCRETE_DRAWS = 16
OTHER_DRAWS = 4


class Choice(NamedTuple):
    """An action for each row, and its share of π(·|s') there."""

    actions: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Logged:
    """
    :param data: With a' drawn from the evaluated policy
    :param choices: π(·|s')
    :param numbers: Each row's episode
    :param starts: The first observations to average over
    :param owners: Each start's episode, if the starts are those of the logs
    :param is_random: Whether the policy draws its actions
    """

    data: Transitions
    choices: list[Choice]
    numbers: np.ndarray
    starts: Tree
    owners: np.ndarray | None
    is_random: bool


def make_actor(agent: Agent, logs: Logs, deterministic: bool) -> BatchPolicy:
    """Take the spaces from the logs, else from the policy, else from the arrays."""
    data = logs.transitions
    if data.actions is None:
        raise ValueError("The data has no actions, which evaluating a policy needs")
    if agent.needs_statistics and agent.statistics is None:
        raise ValueError(LOST)
    refuse_recurrent(agent.policy)
    normalize = None if agent.statistics is None else agent.statistics.normalize_obs
    observation_space = _declared_space("observation_space", logs, agent)
    if observation_space is None:
        observation_space = infer_space(data.observations, data.next_observations)
    action_space = _declared_space("action_space", logs, agent)
    if action_space is None:
        action_space = infer_space(data.actions)
        if isinstance(action_space, spaces.Discrete):  # the policy may choose actions that the logs lack
            any_action = spaces.Discrete(2**32, start=-(2**31))
            probe = BatchPolicy(agent.policy, observation_space, any_action, deterministic, normalize)
            action_space = infer_space(
                data.actions, probe(read_all(probe.observation_space, data.observations, "observations"))
            )
    agent.check_spaces(observation_space, action_space, "data")
    actor = BatchPolicy(agent.policy, observation_space, action_space, deterministic, normalize)
    if actor.uses_masks:
        raise ValueError(
            "Logs hold no action masks: wrap the policy in a function that works out the mask from the observation"
        )
    return actor


def _declared_space(name: str, logs: Logs, agent: Agent) -> spaces.Space | None:
    declared = (getattr(owner, name, None) for owner in (logs, agent.policy))
    return next((space for space in declared if space is not None), None)


def prepare(logs: Logs, starts: object, actor: BatchPolicy) -> Logged:
    data = _conform(logs.transitions, actor)
    if depends_on_history(actor, Situations(data.observations)):
        raise ValueError("The policy keeps state between steps, so single logged rows cannot tell what it does: use an env")
    numbers, first_rows = replace(logs, transitions=data).episodes()
    owners = None
    if starts is not None:
        starts = read(actor.observation_space, starts, "starts")
    elif len(first_rows):
        starts = take(data.observations, first_rows)
        owners = numbers[first_rows]
    else:
        raise ValueError(
            "The data does not show where episodes start, being shuffled or cut: pass first observations as starts="
        )
    is_random = actor.is_random(Situations(data.next_observations))
    data, choices = _draw_next_actions(data, actor, is_random)
    return Logged(data, choices, numbers, starts, owners, is_random)


def _conform(data: Transitions, actor: BatchPolicy) -> Transitions:
    """Checked against the spaces and in their layout, without what the logging policy did next."""
    observations = read(actor.observation_space, data.observations, "observations")
    following = read(actor.observation_space, data.next_observations, "next_observations")

    def stand_in(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A final state has no value, and the policy need not know what to do there."""
        return np.where(data.terminated.reshape(-1, *[1] * (after.ndim - 1)), before, after)

    return replace(
        data,
        observations=observations,
        next_observations=tree_map(stand_in, observations, following),
        actions=read(actor.action_space, data.actions, "actions", bounded=True),
        next_actions=None,
        next_probabilities=None,
    )


def _draw_next_actions(data: Transitions, actor: BatchPolicy, is_random: bool) -> tuple[Transitions, list[Choice]]:
    space = actor.action_space
    n = len(data)
    first = actor(data.next_observations)
    if not (is_random and isinstance(space, spaces.Discrete) and space.n <= DISCRETE_DRAWS):
        draws = [first, *(actor(data.next_observations) for _ in range(OTHER_DRAWS - 1 if is_random else 0))]
        return replace(data, next_actions=first), [Choice(actions, np.broadcast_to(1 / len(draws), n)) for actions in draws]
    shares = np.zeros((n, space.n), np.float32)
    for index in range(DISCRETE_DRAWS):
        drawn = actor(data.next_observations) if index else first
        shares[np.arange(n), drawn - space.start] += 1 / DISCRETE_DRAWS
    choices = [Choice(np.broadcast_to(space.start + index, n), column) for index, column in enumerate(shares.T)]
    return replace(data, next_actions=first, next_probabilities=shares), choices
