"""Images on a GPU: the time of a step and the return, beside stock SB3's."""

import time as clock
from dataclasses import replace

import torch as th

from benchmarks import catch, large_inputs, learning
from benchmarks.learning import OURS, STOCK, Curves, Run, final_cell, row, table

ON_GPU = {"device": "cuda"}
RUNS = [replace(run, kwargs=run.kwargs | ON_GPU) for run in large_inputs.RUNS if run.env_id == catch.ENV_ID]
TIMED_STEPS = 2048


def seconds_per_step(run: Run) -> float:
    """By the wall clock, because CPU time leaves out the GPU's."""
    model = run.build(seed=0).learn(TIMED_STEPS)
    th.cuda.synchronize()
    first, start = model.num_timesteps, clock.perf_counter()
    model.learn(TIMED_STEPS, reset_num_timesteps=False)
    th.cuda.synchronize()
    return (clock.perf_counter() - start) / (model.num_timesteps - first)


def time() -> None:
    table("Algorithm", "Screen", "Stock, µs a step", "Neural TD", "Ratio")
    for env_id, screen in ((catch.ENV_ID, "40 x 40"), (catch.LARGE_ID, "80 x 80 x 4")):
        for run in RUNS:
            theirs, mine = (1e6 * seconds_per_step(replace(run, library=each, env_id=env_id)) for each in (STOCK, OURS))
            row(run.algorithm, screen, f"{theirs:.0f}", f"{mine:.0f}", f"{mine / theirs:.2f}")


def returns() -> None:
    """Nothing is cached, because a GPU's runs do not repeat."""
    table("Algorithm", "Steps", "Stock final", "Neural TD final")
    for run in RUNS:
        curves = (Curves.of([replace(run, library=each).train(large_inputs.SEEDS[0])]) for each in (STOCK, OURS))
        row(run.algorithm, f"{run.steps:,}", *map(final_cell, curves))


if __name__ == "__main__":
    learning.run_command(__doc__, time, returns)
