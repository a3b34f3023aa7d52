"""On a GPU, beside stock SB3: the time of a step on images and on vectors, and the return on images."""

import time
from dataclasses import replace

import torch as th

from benchmarks import catch, large_inputs, learning
from benchmarks.learning import OURS, STOCK, Curves, Run, final_cell, row, table

ON_GPU = {"device": "cuda"}
RUNS = [replace(run, kwargs=run.kwargs | ON_GPU) for run in large_inputs.RUNS if run.env_id == catch.ENV_ID]
IMAGE_STEPS = 1024
#: With default arguments. The steps are those that are timed.
ON_VECTORS = [
    Run(STOCK, "PPO", "Pendulum-v1", 16_384, 8),
    Run(STOCK, "DQN", "CartPole-v1", 2048),
    Run(STOCK, "SAC", "Pendulum-v1", 400),
]


def microseconds(run: Run, steps: int) -> float:
    """A step's time by the wall clock, because CPU time leaves out the GPU's."""
    model = run.build(seed=0).learn(steps)
    th.cuda.synchronize()
    first, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    th.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / (model.num_timesteps - first)


def images() -> None:
    table("Algorithm", "Screen", "Stock, µs a step", "Neural TD", "Ratio")
    for env_id, screen in ((catch.ENV_ID, "40 x 40"), (catch.LARGE_ID, "80 x 80 x 4")):
        for run in RUNS:
            theirs, mine = (microseconds(replace(run, library=each, env_id=env_id), IMAGE_STEPS) for each in (STOCK, OURS))
            row(run.algorithm, screen, f"{theirs:.0f}", f"{mine:.0f}", f"{mine / theirs:.2f}")


def vectors() -> None:
    table("Algorithm", "Task", "Stock, GPU", "Neural TD, GPU", "Stock, CPU", "Neural TD, CPU")
    for run in ON_VECTORS:
        runs = [replace(run, library=each, kwargs={"device": device}) for device in ("cuda", "cpu") for each in (STOCK, OURS)]
        row(run.algorithm, run.env_id, *(f"{microseconds(each, run.steps):.0f}" for each in runs))


def returns() -> None:
    """Nothing is cached, because a GPU's runs do not repeat."""
    table("Algorithm", "Steps", "Stock final", "Neural TD final")
    for run in RUNS:
        curves = (Curves.of([replace(run, library=each).train(large_inputs.SEEDS[0])]) for each in (STOCK, OURS))
        row(run.algorithm, f"{run.steps:,}", *map(final_cell, curves))


if __name__ == "__main__":
    learning.run_command(__doc__, images, vectors, returns)
