"""The logged rows that are nearest to where a policy goes."""

from typing import NamedTuple

import numpy as np
import torch as th

N_NEAREST = 8
#: Logged rows that are searched, and that are tried against the others, at most
MOST_ROWS = 50_000
N_PROBES = 1000
#: A visit is covered within so many times the distance in which this share of the logged rows find another episode
REACH = 2.0
USUAL = 0.99
#: Beyond so many times that reach, a visit is like nothing in the logs
FAR = 5.0
#: The least reach, in standard deviations
LEAST_REACH = 0.05
#: The part of an action that the observation does not explain counts as having at least this share of the action's spread
LEAST_FREEDOM = 0.02
#: A column that never varies is given this share of its size as a spread
CONSTANT = 1e-4
CHUNK = 128


class Matches(NamedTuple):
    """
    :param shares: For each logged row, its share of the visits
    :param coverage: The share of the visits that have a logged row nearby
    :param far_share: The share that are like nothing in the logs
    """

    shares: np.ndarray
    coverage: float
    far_share: float


class Neighbours:
    """
    Distances are in standard deviations. Those of actions are what the observation leaves unexplained, so that logs in
    which the action follows from the observation cover no other.

    :param folds: Rows of different folds are of different episodes
    """

    def __init__(self, states: np.ndarray, choices: np.ndarray, folds: np.ndarray, seed: int) -> None:
        self.n_rows = len(states)
        self.rows = np.random.default_rng(seed).permutation(len(states))[:MOST_ROWS]
        logged = np.hstack([states[self.rows], choices[self.rows]])
        self.centre = logged.mean(0)
        centred = logged - self.centre
        n = states.shape[1]
        self.projection = np.eye(logged.shape[1])
        self.projection[:n, n:] = -np.linalg.lstsq(centred[:, :n], centred[:, n:], rcond=1e-5)[0]
        least = LEAST_FREEDOM * centred.std(0) + CONSTANT * (1 + np.abs(self.centre)) * (np.ptp(logged, axis=0) == 0)
        self.projection /= np.maximum((centred @ self.projection).std(0), least)
        self.points = self._place(logged)
        is_probe = th.as_tensor(folds[self.rows] == folds[self.rows[0]])
        distances = _nearest(self.points[is_probe][:N_PROBES], self.points[~is_probe])[0][:, 0]
        self.reach = max(REACH * float(np.quantile(distances, USUAL)), LEAST_REACH)

    def _place(self, pairs: np.ndarray) -> th.Tensor:
        return th.as_tensor((pairs - self.centre) @ self.projection, dtype=th.float32)

    def match(self, visits: np.ndarray) -> Matches:
        """:param visits: (s, a) as columns"""
        distances, places = _nearest(self._place(visits), self.points)
        shares = np.bincount(self.rows[places].ravel(), minlength=self.n_rows) / places.size
        reaches = distances[:, 0] / self.reach
        return Matches(shares, float(np.mean(reaches <= 1)), float(np.mean(reaches > FAR)))


def _nearest(queries: th.Tensor, points: th.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The distances and the places of each query's nearest points, the nearest first."""
    lengths = points.square().sum(1)
    k = min(N_NEAREST, len(points))
    scores = th.empty(CHUNK, len(points), dtype=points.dtype)  # reused, because the allocator would keep every new one
    found = []
    for part in queries.split(CHUNK):
        farness = th.addmm(lengths, part, points.T, alpha=-2, out=scores[: len(part)])
        found.append(farness.topk(k, largest=False).indices)
    places = th.cat(found)
    return (points[places] - queries[:, None]).norm(dim=2).numpy(), places.numpy()
