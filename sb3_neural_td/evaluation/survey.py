"""What is learned from logs once, whichever policy is then evaluated."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_neural_td.data.logs import Logs
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, take, tree_map
from sb3_neural_td.encoding.spaces import read
from sb3_neural_td.evaluation.columns import width_of
from sb3_neural_td.evaluation.dynamics import N_MEMBERS, Dynamics
from sb3_neural_td.evaluation.empirical import Counts, is_table
from sb3_neural_td.evaluation.estimator import Settings
from sb3_neural_td.evaluation.history import LEAST_GAIN, gain_from_history
from sb3_neural_td.evaluation.neighbours import Neighbours
from sb3_neural_td.evaluation.starts import episode_numbers, find_starts, linked

#: A model needs so many rows, and reads at most so many columns and so many numbers in all
FEWEST_ROWS = 40
MOST_COLUMNS = 512
MOST_NUMBERS = 2**23
#: The episodes, end to end, are cut into so many blocks, which are dealt to the model's members
N_BLOCKS = 40
NO_STARTS = (
    "The data does not show where episodes start, being shuffled or cut: pass first observations as starts=, "
    "or give Transitions.from_table an episode id"
)
ONE_START = "The logs show only one start, so the value is that of this start. Others can be passed as starts=."


class World(NamedTuple):
    """:param rows: Those of the logs that the model and the neighbours know, which number them from 0"""

    model: Dynamics
    neighbours: Neighbours
    rows: np.ndarray


@dataclass(frozen=True)
class Survey:
    """
    :param logs: With both spaces. Its rows are in their layout, linked, and without what the logger did next.
    :param numbers: Each row's episode
    :param starts: The first observations to average over
    :param owners: Each start's episode, if the starts are those of the logs
    :param late_allowance: For starts that were taken a step late
    :param world: None for images, and for very few rows or very many columns
    :param hidden_share: The share of an outcome's variance that only earlier steps explain
    """

    logs: Logs
    numbers: np.ndarray
    starts: Tree
    owners: np.ndarray | None
    late_allowance: float = 0.0
    world: World | Counts | None = None
    hidden_share: float = 0.0

    @property
    def data(self) -> Transitions:
        return self.logs.transitions

    @property
    def has_hidden_state(self) -> bool:
        return self.hidden_share > LEAST_GAIN


def outline(logs: Logs, starts: object) -> Survey:
    """The episodes and the starts, which are quick to find. ``logs`` must have both spaces."""
    data = linked(_conform(logs))
    numbers = episode_numbers(data.successors)
    found = find_starts(data, may_begin_midway=logs.transitions.successors is None)
    logs = replace(logs, transitions=data)
    if starts is not None:
        return Survey(logs, numbers, read(logs.observation_space, starts, "starts"), owners=None)
    if not len(found.rows):
        raise ValueError(NO_STARTS)
    if len(found.rows) == 1:
        logs = replace(logs, notes=(*logs.notes, ONE_START))
    late_allowance = found.late_share * float(np.abs(data.rewards[found.rows]).mean())
    return Survey(logs, numbers, take(data.observations, found.rows), numbers[found.rows], late_allowance)


def _conform(logs: Logs) -> Transitions:
    data = logs.transitions
    observations = read(logs.observation_space, data.observations, "observations")
    following = read(logs.observation_space, data.next_observations, "next_observations")

    def stand_in(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A final state has no value, and the policy need not know what to do there."""
        return np.where(data.terminated.reshape(-1, *[1] * (after.ndim - 1)), before, after)

    return replace(
        data,
        observations=observations,
        next_observations=tree_map(stand_in, observations, following),
        actions=read(logs.action_space, data.actions, "actions", bounded=True),
        next_actions=None,
        next_probabilities=None,
    )


def with_world(survey: Survey, settings: Settings) -> Survey:
    """Fit the model, and test whether the observation is the whole state."""
    data = survey.data
    both_spaces = (survey.logs.observation_space, survey.logs.action_space)
    width = sum(map(width_of, both_spaces))
    if width < np.inf and is_table(data, *both_spaces):
        table = Counts(data, survey.starts)
        gain = gain_from_history(table.traces(settings.seed), data.successors, places_of(survey.numbers), settings.seed)
        return replace(survey, world=table, hidden_share=gain)
    if width > MOST_COLUMNS or len(data) < FEWEST_ROWS:
        return survey
    rows = _sample_episodes(survey.numbers, int(MOST_NUMBERS // width), settings.seed)
    model, gain = _fit_model(data[rows] if len(rows) < len(data) else data, both_spaces, survey.numbers[rows], settings)
    neighbours = Neighbours(model.states, model.choices, model.folds, settings.seed)
    return replace(survey, world=World(model, neighbours, rows), hidden_share=gain)


def _fit_model(
    data: Transitions, both_spaces: tuple[spaces.Space, spaces.Space], numbers: np.ndarray, settings: Settings
) -> tuple[Dynamics, float]:
    """The model reads the history only if the history explains the errors of one that does not."""
    places = places_of(numbers)
    folds = places * N_BLOCKS // len(places) % N_MEMBERS
    model = Dynamics(data, both_spaces, folds, settings)
    gain = gain_from_history(model.traces(data.rewards), data.successors, places, settings.seed)
    if gain > LEAST_GAIN:
        del model  # two would take twice the memory
        model = Dynamics(data, both_spaces, folds, settings, with_history=True)
    return model, gain


def places_of(numbers: np.ndarray) -> np.ndarray:
    """Each row's place when the episodes are laid end to end."""
    return np.argsort(np.argsort(numbers, kind="stable"))


def _sample_episodes(numbers: np.ndarray, most_rows: int, seed: int) -> np.ndarray:
    shuffled = np.random.default_rng(seed).permutation(numbers.max() + 1)[numbers]
    return np.flatnonzero(places_of(shuffled) < most_rows)
