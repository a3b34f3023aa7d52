"""Logged experience, in the forms that users hold it: transitions, tables, SB3 replay buffers and Minari datasets."""

import os
import pickle
import re
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_neural_td.data.table import USUAL_NAMES
from sb3_neural_td.data.table_files import is_table_file
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, concatenate, take, tree_map
from sb3_neural_td.extras import naming_extras
from sb3_neural_td.storage.files import reading

#: If more than this share of a buffer's rows do not lead to the next, its order is not SB3's
BROKEN_LINKS = 0.5
#: SB3 begins with random actions, some of which it stores beyond this on both sides
NEAR_BOUND = 0.9
ROUNDING = 1e-5
UNCLEAR_UNITS = (
    "The buffer's actions could be scaled to [-1, 1], as SB3 stores them and as they were read, or be in the env's units. "
    "Pass them as Transitions, in the env's units, to get an interval."
)
#: Whole numbers that are stored as floats are categories if they lie within so many of zero, and quantities otherwise
MOST_FLOAT_CODES = 4096
MINARI_ID = re.compile(r"[\w/-]+-v\d+")


@dataclass(frozen=True)
class Logs:
    """
    Transitions in the env's units, and what their source knows about them.

    :param notes: What a reader of results should know about the source
    :param doubts: Why no interval can be given from it
    """

    transitions: Transitions
    observation_space: Any = None
    action_space: Any = None
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()


def read_logs(source: object) -> Logs:
    """
    :param source: ``Transitions``, an SB3 ``ReplayBuffer``, a table with the usual names of columns, a file of one of these,
        or a Minari dataset or the id of a local one. Loading a replay buffer's file can run code.
    """
    if isinstance(source, str | os.PathLike):
        source = _load(source)
    if isinstance(source, Mapping) or hasattr(type(source), "iloc"):
        source = _from_table(source)
    if isinstance(source, Transitions):
        return Logs(source)
    if isinstance(source, ReplayBuffer):
        return read_replay_buffer(source)
    if "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset):
        return read_minari(source)
    raise ValueError(
        f"data must be Transitions, a ReplayBuffer, a table, a Minari dataset or a file of one, got {type(source).__name__}"
    )


def _load(source: str | os.PathLike) -> object:
    path = next((path for path in (Path(source), Path(f"{source}.pkl")) if path.is_file()), None)  # SB3 adds the suffix
    if path is None and MINARI_ID.fullmatch(str(source)):
        with naming_extras():
            import minari
        return minari.load_dataset(str(source), download=False)
    if path is None:
        raise FileNotFoundError(f"There is no data file {source}")
    if is_table_file(path) and not _holds_transitions(path):
        return _from_table(path)
    if zipfile.is_zipfile(path):
        return Transitions.load(path)
    with reading(path, "a saved replay buffer") as file:
        return pickle.load(file)


def _holds_transitions(path: Path) -> bool:
    """Whether it is an .npz from ``Transitions.save``, or one with their fields and no id of episodes or time."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist()}
    of_tables = {*USUAL_NAMES["truncated"], *USUAL_NAMES["episodes"], *USUAL_NAMES["time"]} - {"truncated"}
    return "layout" in names or ({"next_observations", "terminated"} <= names and not names & of_tables)


def _from_table(table: object) -> Transitions:
    """d3rlpy keeps Discrete actions as a column of shape (n, 1)."""
    data = Transitions.from_table(table)
    is_column = isinstance(data.actions, np.ndarray) and data.actions.dtype.kind in "iu" and data.actions.shape[1:] == (1,)
    return replace(data, actions=data.actions[:, 0]) if is_column else data


def read_replay_buffer(buffer: ReplayBuffer) -> Logs:
    """Oldest rows first. SB3 stores Box actions scaled to [-1, 1], and the rest in raw units."""
    size = buffer.buffer_size
    n_envs = buffer.n_envs
    shared = buffer.optimize_memory_usage
    # With shared memory, the observation at ``pos`` has been overwritten by the newest s'.
    steps = (buffer.pos + np.arange(int(shared), size)) % size if buffer.full else np.arange(buffer.pos)
    if not len(steps):
        raise ValueError("The replay buffer is empty. A model's zip does not hold it: use save_replay_buffer.")

    def rows(tree: Tree, at: np.ndarray = steps) -> Tree:
        return tree_map(lambda array: array[at].reshape(-1, *array.shape[2:]), tree)

    space = buffer.action_space
    actions = rows(buffer.actions).reshape(-1, *space.shape or ())
    doubts: tuple[str, ...] = ()
    if isinstance(space, spaces.Box):
        actions, doubts = _in_env_units(actions, space)
    done = rows(buffer.dones) > 0
    timeouts = rows(buffer.timeouts) > 0
    following = np.arange(len(actions)) + n_envs
    has_wrapped = buffer.full and (buffer.pos > 0 or shared or done.sum() > n_envs)
    data = Transitions(
        observations=rows(buffer.observations),
        actions=actions,
        rewards=rows(buffer.rewards),
        next_observations=rows(buffer.observations, (steps + 1) % size) if shared else rows(buffer.next_observations),
        terminated=done & ~timeouts,
        truncated=done & timeouts,
        successors=np.where(following < len(actions), following, -1),
        midway=np.arange(len(actions)) < n_envs if has_wrapped else None,
    )
    if np.mean((data.next_steps() < 0) & ~done) > BROKEN_LINKS:  # filled by hand, with the rows of several envs in turn
        data = replace(data, successors=None)
    notes = ("The buffer does not record time limits, so every episode end counts as a termination.",)
    return Logs(data, buffer.observation_space, space, () if buffer.handle_timeout_termination else notes, doubts)


def _in_env_units(actions: np.ndarray, space: spaces.Box) -> tuple[np.ndarray, tuple[str, ...]]:
    """A buffer that was filled by hand holds them in those units already. Their range tells which, or a doubt is returned."""
    could_be_scaled = space.is_bounded() and np.abs(actions).max() <= 1 + ROUNDING
    could_be_raw = ((actions >= space.low - ROUNDING) & (actions <= space.high + ROUNDING)).all()
    is_small_box = space.low.min() >= -1 and space.high.max() <= 1  # scaled actions would have left it
    if not could_be_scaled or (could_be_raw and is_small_box):
        return actions, ()
    is_unclear = could_be_raw and (actions.min() > -NEAR_BOUND or actions.max() < NEAR_BOUND)
    unscaled = (space.low + 0.5 * (actions + 1) * (space.high - space.low)).clip(space.low, space.high)
    return unscaled, (UNCLEAR_UNITS,) if is_unclear else ()


def read_minari(dataset: Any) -> Logs:
    """An episode of T steps holds T + 1 observations."""
    episodes = list(dataset.iterate_episodes())
    if not episodes:
        raise ValueError("The Minari dataset has no episodes")
    ends = np.cumsum([len(episode.rewards) for episode in episodes])
    successors = np.arange(ends[-1]) + 1
    successors[ends - 1] = -1
    space = dataset.observation_space
    observed = [episode.observations for episode in episodes]
    if isinstance(space, spaces.Dict):  # rows hold numbers, so a key such as a text mission is left out
        space = spaces.Dict([(key, part) for key, part in space.items() if not isinstance(part, spaces.Text)])
        observed = [{key: observations[key] for key in space} for observations in observed]
    data = Transitions(
        observations=concatenate([take(observations, np.s_[:-1]) for observations in observed]),
        actions=concatenate([episode.actions for episode in episodes]),
        rewards=np.concatenate([episode.rewards for episode in episodes]),
        next_observations=concatenate([take(observations, np.s_[1:]) for observations in observed]),
        terminated=np.concatenate([episode.terminations for episode in episodes]),
        truncated=np.concatenate([episode.truncations for episode in episodes]),
        successors=successors,
    )
    return Logs(data, space, dataset.action_space)


def infer_space(*batches: Tree) -> spaces.Space:
    """The space that these batches of the same layout most plainly come from: single whole numbers are Discrete."""
    first = batches[0]
    if isinstance(first, dict):
        return spaces.Dict({key: infer_space(*(batch[key] for batch in batches)) for key in first})
    if isinstance(first, tuple):
        return spaces.Tuple([infer_space(*parts) for parts in zip(*batches, strict=True)])
    if first.ndim == 1 and all(map(_holds_codes, batches)):
        low = min(0, *(int(batch.min()) for batch in batches))
        high = max(int(batch.max()) for batch in batches)
        return spaces.Discrete(high - low + 1, start=low)
    if first.dtype == np.uint8:
        return spaces.Box(0, 255, first.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, first.shape[1:] or (1,), np.float64)


def _holds_codes(batch: np.ndarray) -> bool:
    return batch.dtype.kind in "biu" or bool(np.all((batch == np.round(batch)) & (np.abs(batch) < MOST_FLOAT_CODES)))
