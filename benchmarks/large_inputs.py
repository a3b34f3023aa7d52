"""Hundreds of inputs, and images."""

from dataclasses import replace

from benchmarks import catch, learning
from benchmarks.learning import OURS, STOCK, Run, final_cell, row, table

SEEDS = range(100, 103)
#: Stock's defaults are made for runs of millions of steps. Ours ignores all but the first.
QUICK_DQN = {"buffer_size": 30_000, "target_update_interval": 250, "learning_rate": 5e-4}
RUNS = [
    Run(STOCK, "PPO", "Ant-v5", 300_000, 8, True, {"n_steps": 256}),
    Run(STOCK, "PPO", "Humanoid-v5", 100_000, 8, True, {"n_steps": 256}),
    Run(STOCK, "PPO", catch.ENV_ID, 50_000, 8, False, {"policy": "CnnPolicy", "n_steps": 128}),
    Run(STOCK, "A2C", catch.ENV_ID, 120_000, 8, False, {"policy": "CnnPolicy"}),
    Run(STOCK, "DQN", catch.ENV_ID, 30_000, 1, False, {"policy": "CnnPolicy"} | QUICK_DQN),
]


def ours(run: Run) -> Run:
    """On vectors, ours has no wrapper and no arguments."""
    mine = replace(run, library=OURS)
    return mine if run.env_id == catch.ENV_ID else replace(mine, normalize=False, kwargs={})


def returns() -> None:
    table("Algorithm", "Task", "Steps", "Stock final", "Neural TD final")
    for run in RUNS:
        finals = (final_cell(each.curves(SEEDS)) for each in (run, ours(run)))
        row(run.algorithm, run.env_id.split(":")[-1], f"{run.steps:,}", *finals)


def time() -> None:
    table("Algorithm", "Task", "Stock, µs a step", "Neural TD", "Ratio")
    for run in RUNS:
        steps = 2048 if run.env_id == catch.ENV_ID else 8192
        print(learning.time_ratio(ours(run), run, steps, steps), flush=True)


if __name__ == "__main__":
    learning.run_command(__doc__, returns, time)
