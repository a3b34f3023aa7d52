"""One policy on the logs: the spaces that they share, and what the policy would do at each s'."""

from collections.abc import Sequence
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
from sb3_neural_td.evaluation.estimator import Settings
from sb3_neural_td.evaluation.statistics import Estimate, quantile
from sb3_neural_td.evaluation.survey import Survey, places_of

#: With fewer logged episodes, the errors of this many blocks of rows are taken as independent
N_BLOCKS = 30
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
    :param is_random: Whether the policy draws its actions
    """

    survey: Survey
    data: Transitions
    choices: list[Choice]
    is_random: bool

    @property
    def _has_many_episodes(self) -> bool:
        return self.survey.numbers.max() + 1 >= N_BLOCKS

    def groups(self) -> np.ndarray:
        """For each row, a number that it shares with the rows whose errors may be like its own."""
        numbers = self.survey.numbers
        return numbers if self._has_many_episodes else places_of(numbers) * min(N_BLOCKS, len(numbers)) // len(numbers)

    def estimate(self, value: float, start_values: np.ndarray, terms: np.ndarray, variance: float, bias: float) -> Estimate:
        """
        ``value``, with the errors that come from the logs gathered by episode, so that two policies' can be paired.

        :param start_values: The value of each start, or of every k-th as ``some_starts`` has them
        :param terms: What each row adds to the error
        :param variance: Of errors that have nothing to do with the rows
        """
        influence: np.ndarray = np.bincount(self.groups(), terms - terms.mean())
        owners = self.survey.owners if self._has_many_episodes else None
        n_starts = len(start_values)
        if owners is not None:
            owners = owners[some_starts(len(owners), n_starts)]
            influence += np.bincount(owners, start_values - start_values.mean(), len(influence)) / n_starts
        elif n_starts > 1:
            widening = quantile(n_starts - 1) / quantile(np.inf)
            luck = widening * (start_values - start_values.mean()) / np.sqrt(n_starts * (n_starts - 1))
            influence = np.r_[influence, luck]
        return Estimate(value + len(influence) * influence, variance, bias + self.survey.late_allowance)


def some_starts(n_starts: int, most: int) -> np.ndarray:
    """Places spread evenly over the starts."""
    return np.arange(min(most, n_starts)) * n_starts // min(most, n_starts)


def with_spaces(logs: Logs, agents: Sequence[Agent], settings: Settings) -> Logs:
    """Take the spaces from the logs, else from a policy, else from the arrays."""
    data = logs.transitions
    if data.actions is None:
        raise ValueError("The data has no actions, which evaluating a policy needs")
    observation_space = _declared_space("observation_space", logs, agents)
    if observation_space is None:
        observation_space = infer_space(data.observations, data.next_observations)
    action_space = _declared_space("action_space", logs, agents)
    if action_space is None:
        action_space = _infer_action_space(data, agents, observation_space, settings)
    actors = [make_actor(agent, observation_space, action_space, settings.deterministic) for agent in agents]
    for agent in agents:
        agent.check_spaces(observation_space, action_space, "data")
    return replace(logs, observation_space=actors[0].observation_space, action_space=action_space)


def _declared_space(name: str, logs: Logs, agents: Sequence[Agent]) -> spaces.Space | None:
    declared = (getattr(owner, name, None) for owner in (logs, *(agent.policy for agent in agents)))
    return next((space for space in declared if space is not None), None)


def _infer_action_space(
    data: Transitions, agents: Sequence[Agent], observation_space: spaces.Space, settings: Settings
) -> spaces.Space:
    """Single whole numbers are Discrete, as a column too, unless a policy chooses one between them."""
    is_column = getattr(data.actions, "shape", ())[1:] == (1,)
    logged = data.actions[:, 0] if is_column else data.actions
    if not isinstance(infer_space(logged), spaces.Discrete):
        return infer_space(logged)
    return infer_space(logged, *(_try_out(agent, data, observation_space, settings) for agent in agents))


def _try_out(agent: Agent, data: Transitions, observation_space: spaces.Space, settings: Settings) -> np.ndarray:
    """The policy's actions of one number at the logged observations, shape (n,). The logs may lack some of them."""
    actor = make_actor(agent, observation_space, spaces.Box(-np.inf, np.inf, (1,), np.float64), settings.deterministic)
    with actor.borrowed(settings.seed):
        return actor(read_all(actor.observation_space, data.observations, "observations"))[:, 0]


def make_actor(agent: Agent, observation_space: spaces.Space, action_space: spaces.Space, deterministic: bool) -> BatchPolicy:
    if agent.needs_statistics and agent.statistics is None:
        raise ValueError(LOST)
    refuse_recurrent(agent.policy)
    normalize = None if agent.statistics is None else agent.statistics.normalize_obs
    actor = BatchPolicy(agent.policy, observation_space, action_space, deterministic, normalize)
    if actor.uses_masks:
        raise ValueError(
            "Logs hold no action masks: wrap the policy in a function that works out the mask from the observation"
        )
    return actor


def prepare(survey: Survey, actor: BatchPolicy) -> Logged:
    data = survey.data
    if depends_on_history(actor, Situations(data.observations)):
        raise ValueError("The policy keeps state between steps, so single logged rows cannot tell what it does: use an env")
    is_random = actor.is_random(Situations(data.next_observations))
    return Logged(survey, *_draw_next_actions(data, actor, is_random), is_random)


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
