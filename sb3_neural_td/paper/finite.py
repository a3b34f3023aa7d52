"""A problem small enough for exact expectations: its true values, Bellman errors, and the theorems' target W*."""

import numpy as np

from sb3_neural_td.core.options import checked
from sb3_neural_td.encoding.arrays import Numbers, refuse_rows
from sb3_neural_td.paper.checks import as_radius, as_shaped, as_weights
from sb3_neural_td.paper.model import gates, linearized_network, network

#: How far probabilities may be from adding up to 1, which leaves room for float32
_SLACK = 1e-5
#: Directions of the weights that move the values this much less than the strongest one, in squares, are rounding error
_NEGLIGIBLE = 1e-13


class FiniteProblem:
    """
    A Markov chain over n state-action pairs, in float64. Below, ‖q‖² means Σ_i μ_i q_i².

    :param x: (n, d) the input of each pair
    :param r: (n,) expected rewards
    :param transitions: (n, n) P, the chance of each next pair. What a row lacks of 1 is its chance of terminating.
    :param gamma: γ
    :param distribution: (n,) μ. By default the stationary one, where an episode that ends restarts at a uniform pair.
    """

    def __init__(
        self, x: Numbers, r: Numbers, transitions: Numbers, gamma: float, distribution: Numbers | None = None
    ) -> None:
        self.x = as_shaped(x, "x", "n", "d").astype(np.float64)
        n = len(self.x)
        self.r = as_shaped(r, "r", n).astype(np.float64)
        self.gamma = checked("gamma", gamma)
        self.transitions = _chances(transitions, "transitions", n, n)
        sums = self.transitions.sum(axis=1)
        refuse_rows(sums > 1 + _SLACK, sums, "transitions", "but the chances in a row must add up to at most 1")
        self.distribution = (
            _stationary(self.transitions) if distribution is None else _chances(distribution, "distribution", n)
        )
        if abs(self.distribution.sum() - 1) > _SLACK:
            raise ValueError(f"distribution must add up to 1, got {self.distribution.sum():g}")

    def _as_values(self, q: Numbers, name: str = "q") -> np.ndarray:
        return as_shaped(q, name, len(self.r)).astype(np.float64)

    def bellman(self, q: Numbers) -> np.ndarray:
        """The Bellman operator T q = r + γ P q, from (n,) values to (n,) values."""
        return self.r + self.gamma * (self.transitions @ self._as_values(q))

    def true_values(self) -> np.ndarray:
        """The exact values Q^π = (I - γP)^(-1) r, shape (n,)."""
        system = np.eye(len(self.r)) - self.gamma * self.transitions
        if self.gamma == 1 and np.linalg.matrix_rank(system, tol=_SLACK / len(self.r)) < len(self.r):
            raise ValueError("gamma = 1 needs transitions under which every episode ends")
        return np.linalg.solve(system, self.r)

    def mse(self, q: Numbers, target: Numbers) -> float:
        """‖q - target‖², the error that the theorems bound, for two sets of (n,) values."""
        return float(self.distribution @ (self._as_values(q) - self._as_values(target, "target")) ** 2)

    def msbe(self, q: Numbers) -> float:
        """The mean-squared Bellman error ‖q - T q‖² of (n,) values."""
        return self.mse(q, self.bellman(q))

    def mspbe(self, q: Numbers, w0: Numbers, b: Numbers, *, radius: float) -> float:
        """The mean-squared projected Bellman error ‖q - Π T q‖² of (n,) values, where Π is ``project``."""
        return self.mse(q, self.project(self.bellman(q), w0, b, radius=radius))

    def project(self, q: Numbers, w0: Numbers, b: Numbers, *, radius: float) -> np.ndarray:
        """
        Π q: the nearest member of {Q0(·; W): ‖W - W(0)‖ ≤ B} to (n,) values, as (n,) values.

        :param w0: (m, d) W(0)
        :param b: (m,) signs, -1 or +1
        :param radius: B
        """
        return linearized_network(self.x, self._solve(self._as_values(q), 0.0, w0, b, radius), w0, b)

    def fixed_point(self, w0: Numbers, b: Numbers, *, radius: float) -> np.ndarray:
        """
        W*, for which Q0(·; W*) = Π T Q0(·; W*) (Definition 4.1, Lemma 4.2). Of several, the nearest to W(0).

        With Φ the gradients at W(0) and D = diag(μ), it solves Φᵀ D ((I - γP) Φ W - r) + λ (W - W(0)) = 0,
        where the ball's multiplier λ is 0 or puts W on the boundary. The work grows as n³ + n²m.

        :param w0: (m, d) W(0)
        :param b: (m,) signs, -1 or +1
        :param radius: B
        :return: (m, d) weights
        """
        return self._solve(self.r, self.gamma, w0, b, radius)

    def _solve(self, r: np.ndarray, gamma: float, w0: Numbers, b: Numbers, radius: float) -> np.ndarray:
        """The system of ``fixed_point`` in an orthonormal basis Φᵀ C of the gradients' span, so that Φ is never formed."""
        w0, b = as_weights(w0, b, self.x.shape[1])
        open_gates = gates(self.x, w0, b)
        root = np.sqrt(self.distribution)[:, None]
        gram = (open_gates @ open_gates.T) * (self.x @ self.x.T)
        strengths, vectors = np.linalg.eigh(root * gram * root.T)
        kept = strengths > _NEGLIGIBLE * strengths[-1]
        basis = root * vectors[:, kept] / np.sqrt(strengths[kept])
        features = gram @ basis
        start = network(self.x, w0, b)
        weighted = features.T * self.distribution
        matrix = weighted @ (features - gamma * (self.transitions @ features))
        offset = _solve_in_ball(matrix, weighted @ (r + gamma * (self.transitions @ start) - start), as_radius(radius))
        return w0 + open_gates.T @ ((basis @ offset)[:, None] * self.x)


def _solve_in_ball(matrix: np.ndarray, vector: np.ndarray, radius: float) -> np.ndarray:
    """(A + λI)^(-1) v, with λ ≥ 0 no larger than it must be for a length within ``radius``. A need not be symmetric."""
    from scipy.optimize import brentq  # slow to import

    def solution(log_ridge: float) -> np.ndarray:
        return np.linalg.solve(matrix + np.exp(log_ridge) * np.eye(len(vector)), vector)

    if not vector.any():
        return vector
    size = np.linalg.norm(matrix)
    low = np.log(1e-16 * size + 1e-100)  # not quite 0, because A can be singular at γ = 1
    free = solution(low)
    if np.linalg.norm(free) <= radius:
        return free
    high = np.log(size + 2 * np.linalg.norm(vector) / radius)  # here the length is at most half the radius
    return solution(brentq(lambda log_ridge: radius / np.linalg.norm(solution(log_ridge)) - 1, low, high))


def _chances(data: Numbers, name: str, *shape: int) -> np.ndarray:
    array = as_shaped(data, name, *shape).astype(np.float64)
    refuse_rows(array < 0, array, name, "but a chance cannot be negative")
    return array


def _stationary(transitions: np.ndarray) -> np.ndarray:
    """μ = μP with Σμ = 1. For a chain that falls apart, least squares gives a mixture of the parts' distributions."""
    n = len(transitions)
    restarting = transitions + (1 - transitions.sum(axis=1, keepdims=True)) / n
    system = np.vstack([restarting.T - np.eye(n), np.ones(n)])
    solution = np.linalg.lstsq(system, np.append(np.zeros(n), 1), rcond=None)[0]
    return np.where(solution > 1e-14, solution, 0)
