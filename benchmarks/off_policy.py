"""DQN, SAC and TD3 against stock SB3: learning speed, one long run, and time per step."""

from dataclasses import replace

from benchmarks import learning
from benchmarks.learning import DOCS, OURS, STOCK, Run, final_cell, row, speed_up_cell, table

#: The defaults were tuned on seeds below 10
SEEDS = range(100, 103)
DQN_TASKS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3")
#: Steps, and RL Zoo's learning rate for stock SAC. Its 10,000 random steps would only hold stock back in runs so short.
CONTINUOUS_TASKS = {"Pendulum-v1": (10_000, 1e-3), "LunarLanderContinuous-v3": (20_000, 7.3e-4), "Hopper-v5": (20_000, 3e-4)}


def pairs(algorithm: str) -> list[tuple[Run, Run]]:
    """Stock with its best settings, and ours with its defaults, for each task."""
    if algorithm == "DQN":
        tuned = [learning.zoo_run("DQN", env_id) for env_id in DQN_TASKS]
        return [(run, Run(OURS, "DQN", run.env_id, run.steps)) for run in tuned]
    result = []
    for env_id, (steps, learning_rate) in CONTINUOUS_TASKS.items():
        ours = Run(OURS, algorithm, env_id, steps, kwargs={"noise_std": 0.1} if algorithm == "TD3" else {})
        result.append((replace(ours, library=STOCK, kwargs=ours.kwargs or {"learning_rate": learning_rate}), ours))
    return result


def speed() -> None:
    table("Algorithm", "Task", "Steps", "Stock final", "Neural TD final", "Speed-up")
    panels = {}
    for algorithm in ("DQN", "SAC", "TD3"):
        results = []
        for stock_run, run in pairs(algorithm):
            stock, ours = stock_run.curves(SEEDS), run.curves(SEEDS)
            row(algorithm, run.env_id, f"{run.steps:,}", final_cell(stock), final_cell(ours), speed_up_cell(stock, ours))
            panels[f"{algorithm} {run.env_id}"] = (run.steps, {"stock": stock, "Neural TD": ours})
            results.append((stock, ours))
        row(algorithm, "**median**", "", "", "", f"**{learning.median_speed_up(results):.1f}**")
    learning.plot(panels, DOCS / "off-policy.png", columns=4)


def control() -> None:
    """Our average moves faster than stock's target network. Give stock a fast one too."""
    table("SAC", "Stock with `tau=0.05`", "Neural TD", "Speed-up")
    for stock_run, run in pairs("SAC"):
        stock, ours = replace(stock_run, kwargs=stock_run.kwargs | {"tau": 0.05}).curves(SEEDS), run.curves(SEEDS)
        row(run.env_id, final_cell(stock), final_cell(ours), speed_up_cell(stock, ours))


def short() -> None:
    table("DQN", "Steps", "Return")
    for env_id, steps in {"CartPole-v1": 20_000, "Acrobot-v1": 15_000}.items():
        row(env_id, f"{steps:,}", final_cell(Run(OURS, "DQN", env_id, steps).curves(SEEDS)))


def long() -> None:
    table("SAC on HalfCheetah-v5", *(f"to {steps},000" for steps in range(20, 101, 20)))
    for library in (STOCK, OURS):
        curve = Run(library, "SAC", "HalfCheetah-v5", 100_000).curves(SEEDS[:1]).per_seed()
        row(library, *(f"{part.mean():.0f}" for part in curve.reshape(5, -1)))


def time() -> None:
    table("Algorithm", "Task", "Stock, µs a step", "Neural TD", "Ratio")
    for algorithm, steps, warm_up in (("DQN", 3072, 2048), ("SAC", 500, 600), ("TD3", 500, 600)):
        for stock, ours in pairs(algorithm):
            print(learning.time_ratio(ours, stock, steps, warm_up), flush=True)


if __name__ == "__main__":
    learning.run_command(__doc__, speed, control, short, long, time)
