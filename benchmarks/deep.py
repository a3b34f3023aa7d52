"""
The speed of the deep network's update, beside the core's peak and torch's autograd.

For AVX2 alone, run it with NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma.
"""

import time
from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks.kernel import peak_flops, seconds
from benchmarks.learning import row, table
from sb3_neural_td import NeuralTDCritic, ReplayTrainer
from sb3_neural_td.algorithms.actors import NormalizedReLU
from sb3_neural_td.core.problem import Problem

N_ROWS = 2**15
BATCH = 128


def autograd_updates(inputs: th.Tensor, network: th.nn.Module, optimizer: th.optim.Optimizer) -> None:
    """Adam's steps alone, without the projection and the average."""
    for batch in inputs.split(BATCH):
        optimizer.zero_grad()
        (network(batch)[:, 0] - batch[:, 0]).square().mean().backward()
        optimizer.step()


def update_row(width: int, n_inputs: int, peak: float) -> None:
    x = np.random.default_rng(0).normal(size=(N_ROWS, n_inputs)).astype(np.float32)
    critic = NeuralTDCritic(spaces.Box(-9, 9, (n_inputs,)), seed=0, network="deep", width=width, fourier_features=0)
    problem = Problem.regression(critic.encoder.encode([x]), x[:, 0])
    problem.targets[:] = x[:, 0]
    ours = seconds(partial(critic.learner.learn, problem, np.arange(N_ROWS), N_ROWS), 8) / N_ROWS
    linear = th.nn.Linear
    network = th.nn.Sequential(
        linear(n_inputs, width), NormalizedReLU(), linear(width, width), NormalizedReLU(), linear(width, 1)
    )
    optimizer = th.optim.Adam(network.parameters(), fused=True)
    theirs = seconds(partial(autograd_updates, th.as_tensor(x), network, optimizer), 2) / N_ROWS
    # Only the matrix products count: three for each layer but the first, which needs no gradient in its inputs.
    operations = 2 * (2 * n_inputs * width + 3 * width * width + 3 * width)
    row(
        width, n_inputs, f"{ours * 1e6:.2f}", f"{theirs * 1e6:.2f}", f"{theirs / ours:.1f}x", f"{operations / ours / peak:.0%}"
    )


def twins_wall_seconds(n_threads: int) -> float:
    th.set_num_threads(n_threads)
    trainer = ReplayTrainer(spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,)), seed=0)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N_ROWS, 17))
    rows = {"observations": x, "next_observations": x, "actions": rng.uniform(-1, 1, (N_ROWS, 6))}
    rows |= {"rewards": x[:, 0], "terminated": np.ones(N_ROWS)}
    update = partial(trainer.update, rows, lambda observations: th.zeros(len(observations), 6), n_new=1000)
    update()
    start = time.perf_counter()
    update()
    return time.perf_counter() - start


def main() -> None:
    th.set_num_threads(1)
    peak = peak_flops()
    print(f"Peak of one core: {peak / 1e9:.0f} GFLOP/s in float32")
    table("Width", "Inputs", "Ours, µs a row", "Autograd", "Speed-up", "Share of peak")
    for width, n_inputs in ((64, 8), (128, 23), (128, 393), (256, 23)):
        update_row(width, n_inputs, peak)
    speed_up = twins_wall_seconds(1) / twins_wall_seconds(2)
    print(f"\nReplayTrainer.update on two threads is {speed_up:.2f} times as fast as on one.")


if __name__ == "__main__":
    main()
