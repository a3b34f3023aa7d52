"""The steps of a pool, kept as exact (s, a, r, s', a') rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sb3_neural_td.acting.batches import Situations
from sb3_neural_td.acting.buffer import BLOCK
from sb3_neural_td.acting.pools import Step
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import Tree, concatenate, leaves


class _Columns(NamedTuple):
    """:param envs: The copy that made the step"""

    observations: Tree
    masks: np.ndarray | None
    first: np.ndarray
    intended: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Tree
    next_masks: np.ndarray | None
    terminated: np.ndarray
    truncated: np.ndarray
    envs: np.ndarray


@dataclass(frozen=True)
class Recording:
    """:param situations: What the policy was shown in each row, with the keys that ``data`` cannot hold"""

    data: Transitions
    situations: Situations


class Recorder:
    """Rows come step by step, and env by env within a step. Once they fill ``max_bytes``, no more are kept."""

    def __init__(self) -> None:
        self.n_rows = 0
        self.max_bytes = math.inf
        #: Whether every step was kept
        self.is_complete = True
        self._n_bytes = 0
        self._blocks: list[_Columns] = []
        self._steps: list[_Columns] = []

    def add(self, situations: Situations, intended: np.ndarray, actions: np.ndarray, step: Step) -> None:
        """:param intended: What the policy chose, which exploration may have replaced with other ``actions``"""
        if self._n_bytes > self.max_bytes:
            self.is_complete = False
            return
        outcome = (step.rewards, step.observations, step.masks, step.terminated, step.truncated)
        self._steps.append(_Columns(*situations, intended, actions, *outcome, step.envs))  # type: ignore[arg-type]
        self.n_rows += len(actions)
        self._n_bytes += 2 * sum(leaf.nbytes for leaf in leaves(step.observations)) + 2 * actions.nbytes
        if len(self._steps) == BLOCK:
            self._blocks.append(_Columns(*concatenate(self._steps)))
            self._steps = []

    def get(self, act: Callable[[Situations], np.ndarray] | None) -> Recording:
        """
        All the rows so far.

        :param act: Draws a' where the env never got one. A policy with a memory cannot be asked: its last action stands in.
        """
        columns = _Columns(*concatenate(self._blocks + self._steps))
        self._blocks = [columns]
        self._steps = []
        successors = _successors(columns.envs, columns.first)
        next_actions = columns.intended[np.where(successors < 0, np.arange(self.n_rows), successors)]
        missing = np.flatnonzero((successors < 0) & ~columns.terminated)
        if act is not None and len(missing):
            next_actions[missing] = act(Situations(columns.next_observations, columns.next_masks).take(missing))
        observations, next_observations = _numbers_only(columns.observations, columns.next_observations)
        data = Transitions(
            observations=observations,
            actions=columns.actions,
            rewards=columns.rewards,
            next_observations=next_observations,
            next_actions=next_actions,
            terminated=columns.terminated,
            truncated=columns.truncated,
            successors=successors,
        )
        return Recording(data, Situations(columns.observations, columns.masks, columns.first))


def _successors(envs: np.ndarray, first: np.ndarray) -> np.ndarray:
    """For each row, the next one of the same copy, or -1 if there is none or it begins an episode."""
    by_env = np.argsort(envs, kind="stable")
    earlier = by_env[:-1]
    later = by_env[1:]
    follows = (envs[earlier] == envs[later]) & ~first[later]
    successors = np.full(len(envs), -1)
    successors[earlier[follows]] = later[follows]
    return successors


def _numbers_only(*batches: Tree) -> tuple[Tree, ...]:
    """The batches without the keys that hold anything but finite numbers. The keys that are read have been checked."""
    if not isinstance(batches[0], dict):
        return batches
    keys = [key for key in batches[0] if all(_is_finite(leaf) for batch in batches for leaf in leaves(batch[key]))]
    return tuple({key: batch[key] for key in keys} for batch in batches)


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu" or (array.dtype.kind == "f" and bool(np.isfinite(array).all()))
