"""Rows of (s, a, r, s', a')."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy

from sb3_neural_td.data.envs import Env
from sb3_neural_td.data.scaled_actions import rollout_actions
from sb3_neural_td.encoding import arrays
from sb3_neural_td.encoding.arrays import (
    Array,
    Parts,
    Tree,
    as_column,
    as_flags,
    as_tree,
    named_leaves,
    refuse_rows,
    take,
    tree_map,
)
from sb3_neural_td.storage.files import atomic_write, check_version, reading

if TYPE_CHECKING:
    from sb3_neural_td.data.rollouts import RolloutTransitions

#: Earlier releases can still read files of transitions, unless they have ``midway`` rows
FORMAT_VERSION = 2
#: How far a row of probabilities may be from adding up to 1
SLACK = 1e-3
#: Numbers that are compared at a time
CHUNK = 2**22
#: The number of interleaved envs, up to 1,024, is found from where the first rows' s' occur among so many more
N_ENDS = 256
N_STARTS = N_ENDS + 1024
_TREES = ("observations", "next_observations", "actions", "next_actions", "next_probabilities")
#: A column of a table, several of them, or those of each key of a Dict space
type Columns = str | Sequence[str] | Mapping[str, str | Sequence[str]]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Transitions:
    """
    Rows of (s, a, r, s', a'). Each field takes arrays, tensors or lists; observations may be dicts or tuples of them.

    :param observations: ``(n, ...)`` raw observations, as the env gave them
    :param rewards: ``(n,)`` in the env's units
    :param next_observations: ``(n, ...)`` the true s', also at the end of an episode
    :param terminated: ``(n,)`` flags: the episode ended, so s' has no value. It wins over ``truncated``.
    :param truncated: ``(n,)`` flags: a time limit cut the episode, so s' keeps its value
    :param actions: ``(n, ...)`` in the env's units. Only a Q critic needs them.
    :param next_actions: ``(n, ...)`` what the evaluated policy does at s'. Only a Q critic needs them.
    :param next_probabilities: (n, number of actions) π(· | s'), with which a Q critic backs up the expectation over a'
    :param successors: ``(n,)`` the row of the same episode's next step, or -1. By default they are found from the
        observations, in rows of one env after another or of several envs step by step.
    :param midway: ``(n,)`` flags: the row does not begin an episode, although the step before it is missing. Choosing
        rows sets it.
    """

    observations: Tree
    rewards: Array
    next_observations: Tree
    terminated: Array
    truncated: Array = None
    actions: Tree = None
    next_actions: Tree = None
    next_probabilities: Array = None
    successors: Array = None
    midway: Array = None

    def __post_init__(self) -> None:
        clean = {"rewards": as_column(self.rewards, "rewards"), "terminated": as_flags(self.terminated, "terminated")}
        n = len(clean["rewards"])
        if n == 0:
            raise ValueError("rewards has no rows")
        clean["truncated"] = np.zeros(n, bool) if self.truncated is None else as_flags(self.truncated, "truncated")
        for name in _TREES:
            if getattr(self, name) is not None or name.endswith("observations"):
                clean[name] = as_tree(getattr(self, name), name, n)
        if self.successors is not None:
            clean["successors"] = as_column(self.successors, "successors")
        if self.midway is not None:
            clean["midway"] = as_flags(self.midway, "midway")
        for name, tree in clean.items():
            for label, leaf in named_leaves(tree, name):
                if leaf.shape[:1] != (n,):
                    raise ValueError(f"{label} has {len(leaf) if leaf.ndim else 'no'} rows, but rewards has {n}")
                arrays.check_finite(leaf, label)
            object.__setattr__(self, name, tree)
        _check_alike(self.next_observations, self.observations)
        if self.successors is not None:
            object.__setattr__(self, "successors", _checked_successors(self.successors))
        if self.next_probabilities is not None:
            _check_probabilities(self.next_probabilities)

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows, {self.terminated.sum()} terminated, {self.truncated.sum()} truncated)"

    def __getitem__(self, rows: ArrayLike | slice) -> Transitions:
        """The rows chosen by a slice, a mask or indices. Steps that still come in order stay linked."""
        chosen = np.atleast_1d(np.arange(len(self))[cast(np.ndarray, rows)])
        parts = {
            field.name: take(getattr(self, field.name), rows if isinstance(rows, slice) else chosen)
            for field in fields(Transitions)
        }
        place = np.full(len(self) + 1, -1)
        place[chosen] = np.arange(len(chosen))
        all_links = self.next_steps()
        links = place[all_links[chosen]]
        parts["successors"] = np.where(links > np.arange(len(chosen)), links, -1)
        cut_off = has_predecessor(all_links)[chosen] & ~has_predecessor(parts["successors"])
        if cut_off.any():
            parts["midway"] = cut_off if self.midway is None else cut_off | parts["midway"]
        return Transitions(**parts)

    def next_steps(self) -> np.ndarray:
        """For each row, the row of the same episode's next step, or -1. The shape is ``(n,)``."""
        links = self.successors
        if links is None:
            links = np.arange(len(self)) + _stride(self.observations, self.next_observations)
        links = np.where(self.terminated | self.truncated | (links >= len(self)), -1, links)
        return keep_equal(links, self.next_observations, self.observations)

    def save(self, path: str | os.PathLike) -> None:
        """Write all the fields to one .npz file."""
        stored: dict[str, Array] = {}

        def store(array: np.ndarray) -> str:
            key = f"array_{len(stored)}"
            stored[key] = array
            return key

        layout = {field.name: tree_map(store, getattr(self, field.name)) for field in fields(Transitions)}
        if self.midway is None:  # earlier releases do not know the field
            del layout["midway"]
        with atomic_write(path) as file:
            np.savez(file, format_version=FORMAT_VERSION, layout=json.dumps(layout), **stored)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Transitions:
        """Read a file from ``save``, or from ``np.savez`` with the fields' names as keys."""

        def fetch(node: Tree) -> Tree:
            if isinstance(node, dict):
                return {key: fetch(part) for key, part in node.items()}
            return Parts(map(fetch, node)) if isinstance(node, list) else node and stored[node]

        with reading(path, "an .npz file of transitions") as file, np.load(file) as stored:
            if "layout" in stored:
                check_version(int(stored["format_version"]), path)
                found = fetch(json.loads(stored["layout"].item()))
            else:
                found = {field.name: stored[field.name] for field in fields(cls) if field.name in stored}
        missing = [field.name for field in fields(cls) if field.default is MISSING and field.name not in found]
        if missing:
            raise ValueError(f"{path} is not an .npz file of transitions: it lacks the arrays {missing}")
        return cls(**found)

    @classmethod
    def from_table(
        cls,
        table: object,
        *,
        observations: Columns | None = None,
        actions: str | Sequence[str] | None = None,
        rewards: str | None = None,
        next_observations: Columns | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        episodes: str | Sequence[str] | None = None,
        time: str | None = None,
    ) -> Transitions:
        """
        Read a table that has one row for each step.

        Each argument names columns. Where one is left out, a column with a usual name is taken, such as ``reward`` or
        ``obs_0``.

        :param table: A DataFrame, a dict of columns, or a CSV, Parquet, HDF5 or .npz file
        :param observations: One column, which gives shape ``(n,)`` unless its cells are vectors; a list of k, which gives
            ``(n, k)``; or a dict of either, for a ``Dict`` space
        :param actions: One column or a list, in the env's units
        :param rewards: The reward for the row's action, in raw units
        :param next_observations: Without them, s' is the observation of the episode's next row, and a row that has no next one
            is left out unless it terminates
        :param terminated: True where the episode ended, so that s' has no value
        :param truncated: True where a time limit cut the episode
        :param episodes: The episode's id, in one column or several. Episodes may then be interleaved.
        :param time: A step number or a date. Rows may then come in any order, and missing steps are noticed.
        """
        from sb3_neural_td.data.table import read_table  # it builds on this class

        named = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "next_observations": next_observations,
            "terminated": terminated,
            "truncated": truncated,
            "episodes": episodes,
            "time": time,
        }
        return read_table(table, named)

    @staticmethod
    def from_rollout(
        env: Env | AutoresetMode,
        observations: Tree,
        actions: Tree,
        rewards: Array,
        dones: Array,
        next_observation: Tree,
        next_done: Array,
        *,
        terminated: Array,
        final_observations: Tree = None,
    ) -> "RolloutTransitions":
        """
        Read the tensors or arrays of a rollout, as CleanRL's ``ppo.py`` stores them. They are copied.

        ``NeuralTDCritic.advantages`` gives the result's advantages in the shape ``(steps, envs)``. A step that only reset
        its env is no row, and is false in the result's ``kept``, which has that shape too.

        :param env: The env that was stepped, from which only the number of envs and the autoreset mode are read.
            For an env of another library, pass the ``gymnasium.vector.AutoresetMode`` that it follows.
        :param observations: ``(steps, envs, ...)``, what each action was chosen from. It may be a dict of such tensors.
        :param actions: ``(steps, envs, ...)``
        :param rewards: ``(steps, envs)``, what each step returned
        :param dones: ``(steps, envs)``, the flag that came with each observation: the step *before* ended an episode
        :param next_observation: ``(envs, ...)``, the observation that the last step returned
        :param next_done: ``(envs,)``, whether the last step ended an episode
        :param terminated: ``(steps, envs)``, the terminations that each step returned. Any other end is a time limit.
        :param final_observations: Shaped like ``observations``, and read only at the steps that hit a time limit, where it
            holds the episode's last observation. Gymnasium's default, next-step autoreset, needs none.
        """
        from sb3_neural_td.data.rollouts import read_rollout  # it builds on this class

        given = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "dones": dones,
            "next_observation": next_observation,
            "next_done": next_done,
            "terminated": terminated,
            "final_observations": final_observations,
        }
        return read_rollout(env, given)

    @classmethod
    def from_rollout_buffer(cls, buffer: RolloutBuffer, policy: BasePolicy | None = None) -> Transitions:
        """
        Read SB3's full ``RolloutBuffer``, before or after ``train``. Rows come step by step, as the buffer was filled.

        Every episode end counts as terminated, because SB3 has already added the time-limit bootstrap to that reward.
        The last step is dropped, because the buffer lacks its s'. Box actions are as the env received them.

        :param buffer: The model's ``rollout_buffer``
        :param policy: The model's ``policy``, which says whether Box actions were clipped or, with ``squash_output``, scaled
        """
        if not isinstance(buffer, RolloutBuffer) or hasattr(buffer, "hidden_states_pi"):
            raise ValueError(
                f"buffer must be the RolloutBuffer of a policy that is not recurrent, got {type(buffer).__name__}"
            )
        steps = buffer.buffer_size
        n_envs = buffer.n_envs
        if not buffer.full or steps < 2:
            raise ValueError(f"The rollout buffer must be full and hold two steps or more; it holds {buffer.pos} of {steps}")

        def time_major(array: np.ndarray) -> np.ndarray:
            if buffer.generator_ready:  # train() has flattened it env by env
                array = array.reshape(n_envs, steps, *array.shape[1:]).swapaxes(0, 1)
            return array.reshape(steps * n_envs, *array.shape[2:]).copy()

        observations = tree_map(time_major, buffer.observations)
        actions = time_major(buffer.actions).reshape(-1, *buffer.action_space.shape or ())
        if isinstance(buffer.action_space, spaces.Box):
            actions = rollout_actions(actions, buffer.action_space, policy)
        n = (steps - 1) * n_envs
        return cls(
            observations=take(observations, np.s_[:n]),
            actions=actions[:n],
            rewards=buffer.rewards.flatten()[:n],
            next_observations=take(observations, np.s_[n_envs:]),
            next_actions=actions[n_envs:],
            terminated=buffer.episode_starts.flatten()[n_envs:],
            successors=np.where(np.arange(n) + n_envs < n, np.arange(n) + n_envs, -1),
        )


def _checked_successors(links: np.ndarray) -> np.ndarray:
    n = len(links)
    whole = links.clip(-2, n).astype(np.int64) if links.dtype.kind == "f" else links.astype(np.int64, copy=False)
    later = (np.arange(n) < whole) & (whole < n)
    refuse_rows((whole != links) | ~(later | (whole == -1)), links, "successors", "but a successor must be a later row or -1")
    return whole


def _check_probabilities(chances: Tree) -> None:
    if getattr(chances, "ndim", 0) != 2:
        raise ValueError("next_probabilities must be an array of shape (n, number of actions)")
    sums = chances.sum(1)
    refuse_rows(chances < 0, chances, "next_probabilities", "which is negative")
    refuse_rows(np.abs(sums - 1) > SLACK, sums, "the sum of next_probabilities", "but it must be 1")


def _check_alike(next_observations: Tree, observations: Tree) -> None:
    ends, starts = (dict(named_leaves(tree)) for tree in (next_observations, observations))
    for label in starts | ends:
        if label not in ends or label not in starts or ends[label].size != starts[label].size:
            shapes = " and ".join(str(side[label].shape) if label in side else "nothing" for side in (ends, starts))
            raise ValueError(f"next_observations{label} must have the shape of observations{label}, got {shapes}")


def has_predecessor(links: np.ndarray) -> np.ndarray:
    """Whether each row is the successor of another."""
    return np.bincount(links[links >= 0], minlength=len(links)) > 0


def renumbered(links: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """``links`` to rows, in the numbers that these have among the ``kept`` ones."""
    return np.where(links < 0, -1, np.cumsum(kept)[links] - 1)


def keep_equal(links: np.ndarray, ends: Tree, starts: Tree) -> np.ndarray:
    """``links``, with -1 wherever row i of ``ends`` differs from row ``links[i]`` of ``starts``."""
    same = links >= 0
    ending = dict(named_leaves(ends))
    for label, start in named_leaves(starts):
        end = ending[label]
        size = 1 + CHUNK // max(start[0].size, 1)
        for at in range(0, len(links), size):
            rows = np.s_[at : at + size]
            a = end[rows].reshape(len(same[rows]), -1)
            b = start[links[rows]].reshape(len(a), -1)
            if a.dtype != b.dtype:  # one side was stored as float32
                a, b = a.astype(np.float32), b.astype(np.float32)
            same[rows] &= (a == b).all(1)
    return np.where(same, links, -1)


def _stride(observations: Tree, next_observations: Tree) -> int:
    """The most common distance from a row to one that starts where it ends: the number of interleaved envs."""

    def keys(tree: Tree, n: int) -> list[int]:
        parts = [leaf[:n] for _, leaf in sorted(named_leaves(tree))]
        return [hash(b"".join(part.astype(np.float32).tobytes() for part in row)) for row in zip(*parts, strict=True)]

    starts = defaultdict(list)
    for row, key in enumerate(keys(observations, N_STARTS)):
        starts[key].append(row)
    votes = Counter(
        later - row for row, key in enumerate(keys(next_observations, N_ENDS)) for later in starts[key] if later > row
    )
    return min(votes, key=lambda stride: (-votes[stride], stride), default=1)
