"""DQN, SAC, TD3 and DDPG against stock SB3: learning speed, custom tasks, many envs, and time per step."""

from dataclasses import replace

import numpy as np

from benchmarks import learning
from benchmarks.learning import DOCS, OURS, STOCK, Curves, Run, final_cell, row, speed_up_cell, table

SEEDS = range(100, 103)
#: Ours runs on seeds that no tuning has seen
OUR_SEEDS = range(200, 203)
DQN_TASKS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")
DISCRETE_CUSTOM_TASKS = ("Trading", "Inventory", "HiddenOrders")
#: Stock TD3, which is an improved DDPG, is the baseline of both
STOCK_ALGORITHM = {"DDPG": "TD3"}
#: Steps, and RL Zoo's learning rate for stock SAC. Its 10,000 random steps would only hold stock back in runs so short.
CONTINUOUS_TASKS = {"Pendulum-v1": (10_000, 1e-3), "LunarLanderContinuous-v3": (20_000, 7.3e-4), "Hopper-v5": (20_000, 3e-4)}


def pairs(algorithm: str) -> list[tuple[Run, Run]]:
    """Stock with its best settings, and ours with its defaults, for each task."""
    if algorithm == "DQN":
        tuned = [learning.zoo_run("DQN", env_id) for env_id in DQN_TASKS]
        return [(run, Run(OURS, "DQN", run.env_id, run.steps)) for run in tuned]
    result = []
    for env_id, (steps, learning_rate) in CONTINUOUS_TASKS.items():
        ours = Run(OURS, algorithm, env_id, steps, kwargs={"noise_std": 0.1} if algorithm != "SAC" else {})
        result.append(
            (
                replace(
                    ours,
                    library=STOCK,
                    algorithm=STOCK_ALGORITHM.get(algorithm, algorithm),
                    kwargs=ours.kwargs or {"learning_rate": learning_rate},
                ),
                ours,
            )
        )
    return result


def speed() -> None:
    table("Algorithm", "Task", "Steps", "Stock final", "Neural TD final", "Speed-up")
    panels = {}
    for algorithm in ("DQN", "SAC", "TD3", "DDPG"):
        results = []
        for stock_run, run in pairs(algorithm):
            stock = stock_run.curves(SEEDS)
            ours = run.curves(OUR_SEEDS[:2])
            row(algorithm, run.env_id, f"{run.steps:,}", final_cell(stock), final_cell(ours), speed_up_cell(stock, ours))
            panels[f"{algorithm} {run.env_id}"] = (run.steps, {"stock": stock, "Neural TD": ours})
            results.append((stock, ours))
        row(algorithm, "**median**", "", "", "", f"**{learning.median_speed_up(results):.1f}**")
    learning.plot(panels, DOCS / "off-policy.png", columns=4)


def control() -> None:
    """Our average moves faster than stock's target network. Give stock a fast one too."""
    table("SAC", "Stock with `tau=0.05`", "Neural TD", "Speed-up")
    for stock_run, run in pairs("SAC"):
        stock = replace(stock_run, kwargs=stock_run.kwargs | {"tau": 0.05}).curves(SEEDS)
        ours = run.curves(OUR_SEEDS[:2])
        row(run.env_id, final_cell(stock), final_cell(ours), speed_up_cell(stock, ours))


def lander() -> None:
    table("DQN on LunarLander-v3", "Return by 60,000 steps", "Each seed")
    run = Run(OURS, "DQN", "LunarLander-v3", 60_000)
    seeds = range(OUR_SEEDS.start, OUR_SEEDS.start + 5)
    each = ", ".join(f"{run.curves(range(seed, seed + 1)).final():.0f}" for seed in seeds)
    row("Neural TD", final_cell(run.curves(seeds)), each)


def custom_pairs() -> list[tuple[Run, Run]]:
    """Stock DQN's defaults are made for runs of millions of steps, so it gets a faster target network and step."""
    quick = {"target_update_interval": 250, "learning_rate": 5e-4}
    runs = [Run(STOCK, "DQN", f"benchmarks.custom_tasks:{name}-v0", 30_000, kwargs=quick) for name in DISCRETE_CUSTOM_TASKS]
    runs.append(Run(STOCK, "SAC", "benchmarks.custom_tasks:Battery-v0", 8000, kwargs={"learning_rate": 1e-3}))
    return [(run, replace(run, library=OURS, kwargs={})) for run in runs]


def custom() -> None:
    table("Algorithm", "Task", "Steps", "Stock final", "Neural TD final")
    for stock_run, run in custom_pairs():
        stock = stock_run.curves(SEEDS if run.algorithm == "DQN" else SEEDS[:1])
        row(run.algorithm, run.env_id.split(":")[-1], f"{run.steps:,}", final_cell(stock), final_cell(run.curves(OUR_SEEDS)))


def many_env_pairs() -> list[tuple[Run, Run]]:
    runs = [
        Run(STOCK, "DQN", "CartPole-v1", 100_000, 8),
        Run(STOCK, "DQN", "CartPole-v1", 200_000, 64),
        Run(STOCK, "SAC", "Pendulum-v1", 32_000, 8),
        Run(STOCK, "SAC", "Pendulum-v1", 128_000, 64),
    ]
    return [(run, replace(run, library=OURS)) for run in runs]


def many_envs() -> None:
    """Default arguments on both sides. The times are compared, so both sides run afresh."""
    table(
        "Algorithm",
        "Envs",
        "Steps",
        "Stock final",
        "Neural TD final",
        "Time a step, ours over stock's",
        "Share of stock's time to reach its final",
    )
    for stock_run, run in many_env_pairs():
        theirs, mine = (each.train(OUR_SEEDS[0]) for each in (stock_run, run))
        stock, ours = Curves.of([theirs]), Curves.of([mine])
        ratio = mine["seconds"] / theirs["seconds"]
        reached = np.flatnonzero((ours.counts[0] > 0) & (ours.per_seed()[0] >= stock.final()))
        share = f"{ratio * (reached[0] + 1) / learning.N_BINS:.2f}" if len(reached) else "never"
        row(run.algorithm, run.n_envs, f"{run.steps:,}", final_cell(stock), final_cell(ours), f"{ratio:.2f}", share)


def time() -> None:
    table("Algorithm", "Task", "Stock, µs a step", "Neural TD", "Ratio")
    for algorithm, steps, warm_up in (("DQN", 3072, 2048), ("SAC", 400, 600), ("TD3", 400, 600)):
        for stock, ours in pairs(algorithm):
            print(learning.time_ratio(ours, stock, steps, warm_up), flush=True)


if __name__ == "__main__":
    learning.run_command(__doc__, speed, control, lander, custom, many_envs, time)
