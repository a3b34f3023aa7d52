"""
Exact Algorithm 1: ``paper.neural_td`` against a jitted JAX scan and torch autograd, on one thread.

Times are process CPU time, the best of a few turns. Ours includes checking and copying the data; JAX's starts with
the data on its device. Each baseline must return the same weights as ours.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
os.environ["NPROC"] = os.environ["PJRT_NPROC"] = "1"  # the size of XLA's thread pool
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch as th

from sb3_neural_td import paper
from sb3_neural_td.core.simd import LANES, load, splat, total

WIDTHS, INPUTS = (128, 256, 1024, 4096), (4, 8, 16, 64)
GAMMA, STEP_SIZE = 0.9, 0.1
#: The first radius is never reached. The second is shorter than a typical step.
RADII = {"free": 1000.0, "binding": 0.02}


@partial(jax.jit, static_argnames="layout")
def jax_td(x, r, next_x, w0, b, radius, layout):
    """One scan with the gradient written by hand. ``layout`` is the order of the weights' axes, "md" or "dm"."""
    w0, signs = jnp.einsum(f"md->{layout}", w0), b / len(b) ** 0.5

    def update(carry, row):
        (w, mean), (x, r, next_x, rate) = carry, row
        z, next_z = jnp.einsum(f"{layout},d->m", w, x), jnp.einsum(f"{layout},d->m", w, next_x)
        delta = signs @ (jax.nn.relu(z) - GAMMA * jax.nn.relu(next_z)) - r
        offset = w - w0 - jnp.einsum(f"m,d->{layout}", jnp.where(z > 0, STEP_SIZE * delta * signs, 0), x)
        w = w0 + offset * jnp.minimum(1, radius * jax.lax.rsqrt(jnp.sum(offset**2)))
        return (w, mean + rate * (w - mean)), None

    (_, mean), _ = jax.lax.scan(update, (w0, w0), (x, r, next_x, 1 / (jnp.arange(len(r)) + 2.0)))
    return jnp.einsum(f"{layout}->md", mean)


def autograd_td(x, r, next_x, w0, b, radius):
    x, r, next_x, w0, b = map(th.as_tensor, (x, r, next_x, w0, b))
    w, mean, signs = w0.clone().requires_grad_(), w0.clone(), b / len(b) ** 0.5
    for t in range(len(r)):
        q = (w @ x[t]).relu() @ signs
        (gradient,) = th.autograd.grad(q, w)
        with th.no_grad():
            w.sub_(gradient, alpha=STEP_SIZE * float(q - r[t] - GAMMA * ((w @ next_x[t]).relu() @ signs)))
            if (distance := float(th.dist(w, w0))) > radius:
                w.lerp_(w0, 1 - radius / distance)
            mean.lerp_(w, 1 / (t + 2))
    return mean.numpy()


def our_td(x, r, next_x, w0, b, radius):
    return paper.neural_td(x, r, next_x, w0, b, gamma=GAMMA, radius=radius, step_size=STEP_SIZE)


@numba.njit
def two_chains(numbers, n):
    factor, term, a, b = splat(numbers[0, 0]), splat(numbers[0, 1]), load(numbers, 1), load(numbers, 2)
    for _ in range(n):
        a, b = a * factor + term, b * factor + term
    return total(a + b)


@numba.njit
def four_chains(numbers, n):
    factor, term = splat(numbers[0, 0]), splat(numbers[0, 1])
    a, b, c, d = load(numbers, 1), load(numbers, 2), load(numbers, 3), load(numbers, 4)
    for _ in range(n):
        a, b, c, d = a * factor + term, b * factor + term, c * factor + term, d * factor + term
    return total(a + b + c + d)


def seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def peak_flops(n: int = 10**7) -> float:
    """Independent fused multiply-adds in registers. How many chains fill the core without spilling depends on the core."""
    numbers = np.full((5, LANES), 0.5, np.float32)
    return max(2 * LANES * k * n / seconds(partial(loop, numbers, n), 4) for k, loop in ((2, two_chains), (4, four_chains)))


def draw(n: int, m: int, d: int) -> list[np.ndarray]:
    """x, r, next_x, w0 and b."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n + 1, d))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return [array.astype(np.float32) for array in (x[:-1], 1 + x[:-1, 0], x[1:], *paper.initialize(m, d, seed=1))]


def baseline_seconds(td: Callable[..., np.ndarray], convert: Callable, m: int, d: int, radius: float, budget: float) -> float:
    """A baseline's time for one update, once it has been seen to compute what ours does."""
    data = draw(n := int(budget / (m * d + 8000)), m, d)
    arguments = [*map(convert, data), radius]
    theirs, ours = np.asarray(td(*arguments)), our_td(*data, radius)
    # Rounding flips a gate now and then, after which two runs differ a little.
    if not np.linalg.norm(theirs - ours) < 0.05 * np.linalg.norm(ours - data[3]):
        raise RuntimeError(f"a baseline disagrees with paper.neural_td at width {m}, {d} inputs, radius {radius}")
    return seconds(lambda: np.asarray(td(*arguments)), 3) / n


def table_row(m: int, d: int, ball: str, peak: float) -> str:
    radius, n = RADII[ball], min(10**9 // (m * d), 200_000)
    scan = min(baseline_seconds(partial(jax_td, layout=layout), jnp.asarray, m, d, radius, 8e7) for layout in ("md", "dm"))
    ours = seconds(partial(our_td, *draw(n, m, d), radius), 3) / n
    autograd = ["", ""]
    if m == 256:
        slow = baseline_seconds(autograd_td, np.asarray, m, d, radius, 8e6)
        autograd = [f"{slow * 1e6:.0f}", f"{slow / ours:.0f}x"]
    # For each weight: two products with an input, the step (2 each), the distance and the average (3 each).
    share = 12 * m * d / ours / peak
    cells = [m, d, ball, f"{ours * 1e6:.3f}", f"{scan * 1e6:.2f}", f"{scan / ours:.1f}x", *autograd, f"{share:.0%}"]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--inputs", type=int, nargs="+", default=INPUTS)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    peak = peak_flops()
    print(f"Peak of one core: {peak / 1e9:.0f} GFLOP/s in float32. An update is counted as 12 operations a weight.\n")
    print("| Width | Inputs | Ball | Ours, µs | JAX, µs | Speed-up | Autograd, µs | Speed-up | Share of peak |")
    print("|---" * 9 + "|")
    for m in arguments.widths:
        for d in arguments.inputs:
            for ball in RADII:
                print(table_row(m, d, ball, peak), flush=True)


if __name__ == "__main__":
    main()
