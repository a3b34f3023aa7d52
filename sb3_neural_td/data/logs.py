"""Logged experience, in the forms that users hold it: transitions, SB3 replay buffers and Minari datasets."""

import os
import pickle
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, concatenate, take, tree_map
from sb3_neural_td.extras import naming_extras
from sb3_neural_td.storage.files import reading

#: Rows are out of order if more than this share of those that do not end an episode have no successor
BROKEN_LINKS = 0.25
MINARI_ID = re.compile(r"[\w/-]+-v\d+")


@dataclass(frozen=True)
class Logs:
    """
    Transitions in the env's units, and what their source knows about them.

    :param midway: Rows that follow no other row, and yet do not begin an episode
    :param notes: What a reader of results should know about the source
    """

    transitions: Transitions
    observation_space: Any = None
    action_space: Any = None
    midway: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()

    def episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's episode, numbered from 0, and the rows that begin one: none, if the rows are not in order."""
        data = self.transitions
        links = data.next_steps()
        heads = np.arange(len(data))
        heads[links[links >= 0]] = np.flatnonzero(links >= 0)
        while not np.array_equal(heads, heads[heads]):
            heads = heads[heads]
        starts, numbers = np.unique(heads, return_inverse=True)
        going_on = ~(data.terminated | data.truncated)
        shuffled = np.sum(going_on & (links < 0)) > BROKEN_LINKS * going_on.sum()
        return numbers, starts[:0] if shuffled else np.setdiff1d(starts, self.midway)


def read_logs(source: object) -> Logs:
    """
    :param source: ``Transitions`` or their .npz file, an SB3 ``ReplayBuffer`` or its file, or a Minari dataset or the id of
        a local one. Loading a replay buffer's file can run code.
    """
    if isinstance(source, str | os.PathLike):
        source = _load(source)
    if isinstance(source, Logs):
        return source
    if isinstance(source, Transitions):
        return Logs(source)
    if isinstance(source, ReplayBuffer):
        return read_replay_buffer(source)
    if "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset):
        return read_minari(source)
    raise ValueError(
        f"data must be Transitions, a ReplayBuffer, a Minari dataset or a file of one, got {type(source).__name__}"
    )


def _load(source: str | os.PathLike) -> object:
    path = next((path for path in (Path(source), Path(f"{source}.pkl")) if path.is_file()), None)  # SB3 adds the suffix
    if path is None and MINARI_ID.fullmatch(str(source)):
        with naming_extras():
            import minari
        return minari.load_dataset(str(source), download=False)
    if path is None:
        raise FileNotFoundError(f"There is no data file {source}")
    if path.suffix == ".npz" or zipfile.is_zipfile(path):
        return Transitions.load(path)
    with reading(path, "a saved replay buffer") as file:
        return pickle.load(file)


def read_replay_buffer(buffer: ReplayBuffer) -> Logs:
    """Oldest rows first, with Box actions scaled back from [-1, 1]. SB3 stores the rest in raw units."""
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
    if isinstance(space, spaces.Box):
        actions = (space.low + 0.5 * (actions + 1) * (space.high - space.low)).clip(space.low, space.high)
    done = rows(buffer.dones) > 0
    timeouts = rows(buffer.timeouts) > 0
    following = np.arange(len(actions)) + n_envs
    data = Transitions(
        observations=rows(buffer.observations),
        actions=actions,
        rewards=rows(buffer.rewards),
        next_observations=rows(buffer.observations, (steps + 1) % size) if shared else rows(buffer.next_observations),
        terminated=done & ~timeouts,
        truncated=done & timeouts,
        successors=np.where(following < len(actions), following, -1),
    )
    wrapped = buffer.full and (buffer.pos > 0 or shared or done.sum() > n_envs)
    notes = ("The buffer does not record time limits, so every episode end counts as a termination.",)
    midway = tuple(range(n_envs)) if wrapped else ()
    return Logs(data, buffer.observation_space, space, midway, () if buffer.handle_timeout_termination else notes)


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
    if first.dtype.kind in "biu" and first.ndim == 1:
        low = min(0, *(int(batch.min()) for batch in batches))
        high = max(int(batch.max()) for batch in batches)
        return spaces.Discrete(high - low + 1, start=low)
    if first.dtype == np.uint8:
        return spaces.Box(0, 255, first.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, first.shape[1:] or (1,), np.float64)
