"""The paper's network and its linearisation, in float64."""

import numpy as np

from sb3_neural_td.core.options import checked, count
from sb3_neural_td.encoding.arrays import Numbers
from sb3_neural_td.paper.checks import as_shaped, as_weights


def initialize(width: int, n_inputs: int, seed: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """
    Draw W_j(0) from N(0, I/d) and b_j uniformly from {-1, +1}, as Algorithm 1 does.

    :param width: m, the number of neurons
    :param n_inputs: d, the numbers in an input
    :param seed: Seeds both draws
    :return: W(0), (m, d), and b, (m,)
    """
    m = count("width", width)
    d = count("n_inputs", n_inputs)
    rng = np.random.default_rng(None if seed is None else checked("seed", seed))
    return rng.normal(size=(m, d)) / d**0.5, rng.choice([-1.0, 1.0], size=m)


def network(x: Numbers, w: Numbers, b: Numbers) -> np.ndarray:
    """
    Q(x; W) = m^(-1/2) Σ_j b_j relu(W_j · x).

    :param x: (n, d) inputs
    :param w: (m, d) weights
    :param b: (m,) signs, -1 or +1
    :return: (n,) values
    """
    x = as_shaped(x, "x", "n", "d")
    w, b = as_weights(w, b, x.shape[1], "w")
    return np.maximum(x @ w.T, 0) @ b / len(b) ** 0.5


def linearized_network(x: Numbers, w: Numbers, w0: Numbers, b: Numbers) -> np.ndarray:
    """
    Q0(x; W) = m^(-1/2) Σ_j b_j 1{W_j(0) · x > 0} W_j · x: the network with its gates frozen, which is linear in W.

    :param x: (n, d) inputs
    :param w: (m, d) weights
    :param w0: (m, d) the initial weights, which set the gates
    :param b: (m,) signs, -1 or +1
    :return: (n,) values
    """
    x = as_shaped(x, "x", "n", "d")
    w0, b = as_weights(w0, b, x.shape[1])
    return np.sum(gates(x, w0, b) * (x @ as_shaped(w, "w", *w0.shape).T), axis=1)


def gates(x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
    """m^(-1/2) b_j 1{W_j · x > 0}, shape (n, m). Row j of ∇Q(x; W) is this number times x."""
    return (x @ w.T > 0) * (b / len(b) ** 0.5)
