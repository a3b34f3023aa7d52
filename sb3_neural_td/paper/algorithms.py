"""The paper's algorithms, on the same two updates that train the critic."""

import math
from numbers import Real

import numpy as np
import torch as th

from sb3_neural_td.core.minibatch import TorchNetwork
from sb3_neural_td.core.network import WideNetwork
from sb3_neural_td.core.options import checked, count
from sb3_neural_td.core.problem import Inputs, Problem
from sb3_neural_td.encoding.arrays import LARGEST, Numbers
from sb3_neural_td.paper.checks import as_discounts, as_order, as_radius, as_shaped, as_weights
from sb3_neural_td.paper.finite import FiniteProblem

#: Updates averaged in float32. Over many more, 1/t of a difference would round to nothing and the average would stall.
STRETCH = 2**14


def neural_td(
    x: Numbers,
    r: Numbers,
    next_x: Numbers,
    w0: Numbers,
    b: Numbers,
    *,
    gamma: Numbers,
    radius: float,
    step_size: float,
    order: Numbers | None = None,
) -> np.ndarray:
    """
    Algorithm 1 of Cai et al. (2019). From W̄ = W = W(0), for t = 0, 1, ... with one row each::

        δ = Q(x; W) - r - γ Q(x'; W)
        W = the nearest point of {‖W - W(0)‖ ≤ B} to W - η δ ∇Q(x; W)
        W̄ = (t + 1) / (t + 2) W̄ + 1 / (t + 2) W

    :param x: (n, d) inputs. The theorems assume ‖x‖ = 1; nothing is scaled here.
    :param r: (n,) rewards
    :param next_x: (n, d) the inputs that follow
    :param w0: (m, d) W(0)
    :param b: (m,) signs, -1 or +1
    :param gamma: γ, or (n,) discounts with 0 on terminal rows
    :param radius: B, the radius of the ball; inf for no projection
    :param step_size: η
    :param order: The rows to visit, repeats allowed; by default each row once, in order
    :return: (m, d) the averaged weights W̄
    """
    x = as_shaped(x, "x", "n", "d")
    problem = _transitions(x, r, as_shaped(next_x, "next_x", *x.shape)[:, None], gamma)
    return _per_sample(problem, w0, b, radius, step_size, order)


def neural_q_learning(
    x: Numbers,
    r: Numbers,
    next_x: Numbers,
    w0: Numbers,
    b: Numbers,
    *,
    gamma: Numbers,
    radius: float,
    step_size: float,
    beta: float = math.inf,
    order: Numbers | None = None,
) -> np.ndarray:
    """
    Neural Q-learning and neural soft Q-learning (Cai et al. 2019, full version, arXiv 1905.10027).

    This is ``neural_td``, with the same arguments and result, and δ = Q(x; W) - r - γ V(s').

    :param next_x: (n, K, d) the next state paired with each of K actions
    :param beta: inf for V(s') = max_a Q(s', a; W); otherwise V(s') = log Σ_a exp(β Q(s', a; W)) / β
    """
    x = as_shaped(x, "x", "n", "d")
    problem = _transitions(x, r, as_shaped(next_x, "next_x", len(x), "K", x.shape[1]), gamma)
    problem.beta = checked("beta", beta, (Real, 1e-30, math.inf))
    return _per_sample(problem, w0, b, radius, step_size, order)


def population_td(
    problem: FiniteProblem, w0: Numbers, b: Numbers, *, radius: float, step_size: float, n_updates: int
) -> np.ndarray:
    """
    Algorithm 1 with the population update: E_μ[δ ∇Q] takes the place of δ ∇Q. Computed in float64.

    :param problem: The chain over which the expectation is taken
    :param w0: (m, d) W(0)
    :param b: (m,) signs, -1 or +1
    :param radius: B; inf for no projection
    :param step_size: η
    :param n_updates: T - 1, where T counts the averaged iterates
    :return: (m, d) W̄
    """
    w0, b = as_weights(w0, b, problem.x.shape[1])
    net = TorchNetwork([th.tensor(w0.T)], th.tensor(b), checked("step_size", step_size), as_radius(radius), adaptive=False)
    batch = Problem.regression(_dense(problem.x), problem.r)
    rows = np.arange(len(problem.r))
    for t in range(count("n_updates", n_updates)):
        # Every successor is itself a row, so one pass of the network gives all the expected targets.
        batch.targets = problem.bellman(_finite(net.outputs_with(net.live, batch.inputs, rows)))
        net.step(batch, rows, 1 / (t + 2), shares=problem.distribution)
    return _finite(net.balls(net.average)[0].numpy().T.copy())


def population_step_size(gamma: float) -> float:
    """η = (1 - γ) / 8, the step size of Theorem 4.4."""
    gamma = checked("gamma", gamma)
    if gamma == 1:
        raise ValueError("gamma must be below 1 for the theorems' step sizes, got 1")
    return (1 - gamma) / 8


def stochastic_step_size(gamma: float, n_iterations: int) -> float:
    """η = min{(1 - γ) / 8, T^(-1/2)}, the step size of Theorem 4.6 for a run of T iterations."""
    return min(population_step_size(gamma), count("n_iterations", n_iterations) ** -0.5)


def _dense(values: np.ndarray) -> Inputs:
    return Inputs(values, np.zeros((len(values), 0), np.int32))


def _transitions(x: np.ndarray, r: Numbers, candidates: np.ndarray, gamma: Numbers) -> Problem:
    """One table of inputs: the n rows of ``x``, then the (n, K, d) ``candidates``."""
    n, k, d = candidates.shape
    r = as_shaped(r, "r", n)
    discounts = as_discounts(gamma, n)
    values = np.empty((n + n * k, d), np.float32)
    values[:n] = x
    values[n:] = candidates.reshape(-1, d)
    next_rows = np.arange(n, len(values), dtype=np.int32).reshape(n, k)
    problem = Problem(_dense(values), r, discounts, next_rows, np.zeros((n, 0), np.float32), np.full(n, -1))
    problem.targets[:] = r
    problem.live_discounts[:] = discounts
    return problem


def _per_sample(
    problem: Problem, w0: Numbers, b: Numbers, radius: float, step_size: float, order: Numbers | None
) -> np.ndarray:
    """W̄ is the mean of W(0), W(1) and so on. The kernel averages each stretch, and the stretches add up in float64."""
    w0, b = as_weights(w0, b, problem.inputs.values.shape[1])
    net = WideNetwork(th.tensor(w0.T), th.tensor(b), checked("step_size", step_size), as_radius(radius), period=1)
    order = as_order(order, len(problem.rewards))
    start = net.matrix().double()
    moved = th.zeros_like(start)
    rates = 1 / np.arange(1, min(STRETCH, len(order)) + 1)
    for at in range(0, len(order), STRETCH):
        rows = order[at : at + STRETCH]
        net.run(problem, rows, problem.beta, rates[: len(rows)], largest=math.inf)
        moved += len(rows) * (net.matrix() - start)
    return _finite(w0 + moved.numpy().T / (len(order) + 1))


def _finite(result: np.ndarray) -> np.ndarray:
    if not np.abs(result).max() <= LARGEST:
        raise ValueError("the weights overflowed: use a smaller step_size or radius, or scale x to length 1 and r to about 1")
    return result
