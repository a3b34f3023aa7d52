"""From checked transitions to the learner's ``Problem``."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from gymnasium import spaces

from sb3_neural_td.core.options import checked
from sb3_neural_td.core.problem import Problem
from sb3_neural_td.data.transitions import Transitions, keep_equal
from sb3_neural_td.encoding.arrays import check_finite, leaves
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.spaces import read

BACKUPS = ("policy", "greedy", "soft")


@dataclass
class Rows:
    """
    Transitions checked against the spaces, with a backup chosen. See ``Problem`` for the fields they share.

    :param parts: The arrays of (s, a), as ``Encoder`` takes them
    :param next_parts: Those of (s', a'). With ``candidates`` they hold s' alone.
    :param candidates: The actions that are scored at every s'
    :param unfinished: Which rows could have a successor in later data
    """

    parts: list[np.ndarray]
    next_parts: list[np.ndarray]
    candidates: np.ndarray | None
    rewards: np.ndarray
    discounts: np.ndarray
    probabilities: np.ndarray
    successors: np.ndarray
    unfinished: np.ndarray
    beta: float

    @property
    def n_next(self) -> int:
        return 1 if self.candidates is None else len(self.candidates)

    def bytes_each(self, encoder: Encoder) -> int:
        """About the memory that a row takes, raw and encoded."""
        return 2 * sum(part[:1].nbytes for part in self.parts) + 4 * (1 + self.n_next) * (encoder.row_size + 4) + 64

    def unshared(self) -> np.ndarray:
        """The rows whose next inputs have a value, and are not some row's input."""
        return np.flatnonzero((self.discounts > 0) & ((self.successors < 0) | (self.candidates is not None)))

    def take(self, places: np.ndarray) -> Rows:
        """The rows at some ascending places. One whose successor is left out is unfinished."""
        links = self.successors[places]
        found = np.searchsorted(places, links).clip(max=len(places) - 1)
        kept = places[found] == links
        return replace(
            self,
            parts=[part[places] for part in self.parts],
            next_parts=[part[places] for part in self.next_parts],
            successors=np.where(kept, found, -1),
            unfinished=self.unfinished[places] | ((links >= 0) & ~kept & (self.candidates is None)),
            **{name: getattr(self, name)[places] for name in ("rewards", "discounts", "probabilities")},
        )

    def split(self, longest: int) -> Iterator[Rows]:
        """Consecutive batches of equal length, as if the stream had brought them one by one."""
        n = len(self.rewards)
        if n <= longest:
            yield self
            return
        for start, stop in pairwise(np.linspace(0, n, 1 + math.ceil(n / longest)).astype(int)):
            yield self.take(np.arange(start, stop))

    def next_inputs(self, rows: np.ndarray, n_parts: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The ``parts`` and ``states`` with which ``Encoder`` encodes each candidate (s', a') of ``rows``."""
        if self.candidates is not None:
            return [*self.next_parts, np.tile(self.candidates, len(rows))], np.repeat(rows, self.n_next)
        return [*self.next_parts[:n_parts], *(actions[rows] for actions in self.next_parts[n_parts:])], rows


def check_rows(
    data: Transitions,
    observation_space: spaces.Space,
    action_space: spaces.Space | None,
    gamma: float,
    backup: str,
    temperature: float,
) -> Rows:
    """Raise ``ValueError`` for anything that the critic cannot learn from."""
    if not isinstance(data, Transitions):
        raise ValueError(f"data must be Transitions, got {type(data).__name__}")
    if backup not in BACKUPS:
        raise ValueError(f"backup must be one of {BACKUPS}, got {backup!r}")
    successors = data.next_steps()
    rows = Rows(
        parts=_field(data, "observations", observation_space),
        next_parts=_field(data, "next_observations", observation_space),
        candidates=None,
        rewards=np.ascontiguousarray(data.rewards, np.float64),
        discounts=gamma * ~data.terminated,
        probabilities=np.zeros((len(data), 0), np.float32),
        successors=successors,
        unfinished=(successors < 0) & ~(data.terminated | data.truncated),
        beta=1 / checked("temperature", temperature) if backup == "soft" else np.inf,
    )
    check_finite(rows.rewards, "rewards")  # Transitions holds the caller's arrays, which may have changed since
    if backup != "policy" or (action_space is not None and data.next_probabilities is not None):
        _add_candidates(rows, action_space, data.next_probabilities if backup == "policy" else None)
    if action_space is not None:
        follows_next_actions = backup == "policy" and (rows.candidates is None or data.next_actions is not None)
        _add_actions(rows, data, action_space, follows_next_actions)
    return rows


def _field(data: Transitions, name: str, space: spaces.Space) -> list[np.ndarray]:
    if getattr(data, name) is None:
        raise ValueError(f"A Q critic needs {name}. A SarsaBuffer gives next_actions if it has a policy to draw them from.")
    arrays = leaves(read(space, getattr(data, name), name, bounded=name.endswith("actions")))
    if len(arrays[0]) != len(data):
        raise ValueError(f"{name} holds {len(arrays[0])} samples of {space}, but rewards has {len(data)} rows")
    return arrays


def _add_candidates(rows: Rows, action_space: spaces.Space | None, probabilities: np.ndarray | None) -> None:
    """Back up over all the actions: their expectation if there are probabilities, and otherwise their maximum."""
    if not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"A backup over all actions needs a Q critic with Discrete actions, got {action_space}")
    rows.candidates = action_space.start + np.arange(action_space.n)
    rows.unfinished[:] = False
    if probabilities is not None:
        shape = len(rows.rewards), rows.n_next
        if probabilities.shape != shape:
            raise ValueError(f"next_probabilities must have shape {shape}, got {probabilities.shape}")
        rows.probabilities = np.ascontiguousarray(probabilities, np.float32)


def _add_actions(rows: Rows, data: Transitions, action_space: spaces.Space, follows_next_actions: bool) -> None:
    """A trace goes on only where the evaluated policy is known to do what the data did."""
    (actions,) = _field(data, "actions", action_space)
    rows.parts.append(actions)
    if not follows_next_actions:
        rows.successors = np.full(len(data), -1)
        return
    (next_actions,) = _field(data, "next_actions", action_space)
    rows.successors = keep_equal(rows.successors, next_actions, actions)
    if rows.candidates is None:
        rows.next_parts.append(next_actions)


def tabulate(rows: Rows, encoder: Encoder) -> Problem:
    """Encode fixed data. A next input that is some row's input, or has no value, is not stored again."""
    n = len(rows.rewards)
    k = rows.n_next
    extra = rows.unshared()
    table = encoder.empty(n + len(extra) * k)
    next_rows = np.repeat(rows.successors.clip(0).astype(np.int32)[:, None], k, axis=1)
    next_rows[extra] = np.arange(n, len(table.values), dtype=np.int32).reshape(-1, k)
    encoder.write(table, 0, rows.parts)
    encoder.write(table, n, *rows.next_inputs(extra, encoder.n_parts))
    if encoder.images:
        stacks = zip(encoder.channels_first(rows.parts), encoder.channels_first(rows.next_parts), strict=True)
        images = tuple(np.concatenate([first, second[extra]]) for first, second in stacks)
        table = encoder.with_images(table, images, np.r_[:n, n + np.repeat(np.arange(len(extra)), k)])
    return Problem(table, rows.rewards, rows.discounts, next_rows, rows.probabilities, rows.successors, rows.beta)
