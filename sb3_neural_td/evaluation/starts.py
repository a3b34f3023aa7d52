"""The episodes of logged rows, and which rows begin one. A row that follows no other may only have lost its predecessor."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sb3_neural_td.data.transitions import Transitions, has_predecessor
from sb3_neural_td.encoding.arrays import Tree, leaves, take

#: Rows that lack more than this share of their next steps are in no useful order
MOST_MISSING = 0.25
#: A start must be found after at least this share of the episodes' ends
FEWEST_FOUND = 0.1
#: An observation that occurs more than once is followed within so many rounds of the envs
ROUNDS = 3
#: With so many later starts, the first rows must look like them: within their range, widened by this share
ENOUGH_STARTS = 10
MARGIN = 0.25


class Starts(NamedTuple):
    """
    :param rows: Those that begin an episode; none if the logs do not show them
    :param late_share: About how many of them come a step late, because the true first row is missing
    """

    rows: np.ndarray
    late_share: float = 0.0


def state_codes(*batches: Tree) -> list[np.ndarray]:
    """For each batch, a number for each row. Equal rows have equal numbers, which count from 0 over all the batches."""
    common = [np.result_type(*alike) for alike in zip(*map(leaves, batches), strict=True)]
    kinds = [np.dtype(np.float32) if kind.kind == "f" else kind for kind in common]
    hashes = []
    for batch in batches:
        parts = [leaf.reshape(len(leaf), -1).astype(kind, copy=False) for leaf, kind in zip(leaves(batch), kinds, strict=True)]
        parts = [part + np.float32(0) if part.dtype.kind == "f" else part for part in parts]  # so that -0 is 0
        rows = (b"".join(map(np.ndarray.tobytes, row)) for row in zip(*parts, strict=True))
        hashes.append(np.fromiter(map(hash, rows), np.int64, len(parts[0])))
    _, first_rows, codes = np.unique(np.concatenate(hashes), return_index=True, return_inverse=True)
    in_order = np.argsort(np.argsort(first_rows))  # hashes differ between processes
    return np.split(in_order[codes], np.cumsum([len(each) for each in hashes])[:-1])


def linked(data: Transitions) -> Transitions:
    """With successors. Unless they were given, rows out of step are joined to the next row that starts where they end."""
    links = data.next_steps()
    is_loose = (links < 0) & ~(data.terminated | data.truncated)
    if data.successors is None and is_loose[:-1].any():
        codes, next_codes = state_codes(data.observations, data.next_observations)
        is_head = ~has_predecessor(links) & ~_midway(data)
        is_unique = np.bincount(codes)[codes] == 1
        reach = ROUNDS * _stride(links)
        waiting: defaultdict[int, deque[int]] = defaultdict(deque)
        for row in np.flatnonzero(is_loose | is_head).tolist():
            queue = waiting[codes[row]]
            while queue and not is_unique[row] and row - queue[0] > reach:
                queue.popleft()
            if queue and is_head[row]:
                links[queue.popleft()] = row
            if is_loose[row]:
                waiting[next_codes[row]].append(row)
    return replace(data, successors=links)


def episode_numbers(links: np.ndarray) -> np.ndarray:
    """Each row's unbroken run of steps, numbered from 0."""
    heads = np.arange(len(links))
    heads[links[links >= 0]] = np.flatnonzero(links >= 0)
    while not np.array_equal(heads, heads[heads]):
        heads = heads[heads]
    return np.unique(heads, return_inverse=True)[1]


def find_starts(data: Transitions, may_begin_midway: bool) -> Starts:
    """
    :param data: From ``linked``
    :param may_begin_midway: Whether nothing vouches for the very first rows
    """
    links = data.successors
    is_head = ~has_predecessor(links)
    candidates = np.flatnonzero(is_head & ~_midway(data))
    ended = data.terminated | data.truncated | _unmarked_limits(data)
    is_loose = (links < 0) & ~ended
    spans = (links - np.arange(len(links)))[links >= 0]
    n_gaps = is_loose[: max(len(links) - ROUNDS * spans.max(initial=1), 0)].sum()
    is_first = candidates < min(links[links >= 0].min(initial=len(links)), np.r_[ended, True].argmax() + _stride(links))
    if may_begin_midway and _are_strangers(data.observations, candidates[is_first], candidates[~is_first]):
        candidates = candidates[~is_first]
        is_first = is_first[~is_first]
    n_marked = np.sum(is_head & _midway(data))
    missing_share = is_loose.sum() / max(np.sum(~ended), 1)
    is_disordered = missing_share > MOST_MISSING and is_loose.sum() > ENOUGH_STARTS
    if 2 * n_marked >= (is_loose.sum() if is_disordered else n_gaps):
        return Starts(candidates)
    follows_end = np.isin(candidates, _after_ends(links, ended))
    if is_disordered or follows_end.sum() < FEWEST_FOUND * (ended.sum() - _stride(links)):
        return Starts(candidates[:0])
    return Starts(candidates[follows_end | is_first], float(missing_share))


def _midway(data: Transitions) -> np.ndarray:
    return np.zeros(len(data), bool) if data.midway is None else data.midway


def _stride(links: np.ndarray) -> int:
    """About how many episodes run side by side."""
    rows = np.flatnonzero(links >= 0)
    return int(np.median(links[rows] - rows)) if len(rows) else 1


def _unmarked_limits(data: Transitions) -> np.ndarray:
    """Where most runs that break off do so at one length, and none is longer, a time limit has cut them."""
    numbers = episode_numbers(data.successors)
    lengths = np.bincount(numbers)[numbers]
    is_loose = (data.successors < 0) & ~(data.terminated | data.truncated)
    at_limit = is_loose & (lengths == lengths.max())
    is_limit = lengths.max() > 1 and at_limit.sum() >= max(2, (is_loose.sum() - _stride(data.successors)) / 2)
    return at_limit & is_limit


def _after_ends(links: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """The rows that take the place of an episode that has ended, in rows of one env or of several step by step."""
    stride = _stride(links)
    ends = np.flatnonzero(ended)
    runs = np.cumsum(np.diff(ends, prepend=-2) > 1)
    together = np.bincount(runs)[runs]
    found = [(ends + np.minimum(together, stride))[2 * together > stride]]
    if stride > 1:  # follow the envs on both sides, for two steps because some envs spend one on the reset
        padded = np.r_[links, -1, -1]
        left = ends - 1
        right = ends + 1
        for _ in range(2):
            left = padded[left]
            right = padded[right]
            found.append(left[(left >= 0) & (right == left + 2)] + 1)
    return np.concatenate(found)


def _are_strangers(observations: Tree, first_rows: np.ndarray, later_rows: np.ndarray) -> bool:
    if len(later_rows) < ENOUGH_STARTS or not len(first_rows):
        return False
    is_outside = np.zeros(len(first_rows), bool)
    for first, later in zip(leaves(take(observations, first_rows)), leaves(take(observations, later_rows)), strict=True):
        low = later.min(0).astype(np.float64)
        high = later.max(0).astype(np.float64)
        beyond = np.maximum(low - first, first - high) > MARGIN * (high - low)
        is_outside |= beyond.reshape(len(first), -1).any(1)
    return bool(is_outside.mean() > 0.5)
