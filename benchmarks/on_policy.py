"""PPO and A2C with only the import changed, against stock SB3 and against a carefully set up stock SB3."""

from dataclasses import replace

import numpy as np

from benchmarks import learning
from benchmarks.learning import DOCS, OURS, STOCK, Curves, Run, final_cell, row, table

CUSTOM = "benchmarks.custom_tasks:"
STEPS = {
    "CartPole-v1": 40_000,
    "Acrobot-v1": 40_000,
    "Pendulum-v1": 150_000,
    "LunarLander-v3": 150_000,
    "Hopper-v5": 150_000,
    "HalfCheetah-v5": 150_000,
    "Walker2d-v5": 150_000,
} | {f"{CUSTOM}{name}-v0": 60_000 for name in ("Trading", "Inventory", "HiddenOrders", "Battery", "DoorKey")}
UNTUNED = ("Acrobot-v1", "LunarLander-v3", "Walker2d-v5", f"{CUSTOM}Inventory-v0", f"{CUSTOM}Battery-v0")
ZOO_STEPS = {"CartPole-v1": 100_000, "Acrobot-v1": 150_000, "Pendulum-v1": 100_000, "MountainCar-v0": 300_000}
ABLATION_TASKS = ("Pendulum-v1", "HalfCheetah-v5", f"{CUSTOM}Trading-v0", f"{CUSTOM}HiddenOrders-v0")
ABLATION_STEPS = 40_000
LONG_TASKS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5")
LONG_STEPS = 1_000_000
N_ENVS = 8
#: The defaults were tuned on seeds below 10
SEEDS = range(100, 105)
#: No default has changed since ours was first run on these
OUR_SEEDS = {"PPO": range(200, 205), "A2C": SEEDS}
#: The control's settings are chosen on these
FIRST_SEEDS = SEEDS[:2]
#: Stock's rollouts. PPO's has the 2,048 rows of its default, which with 8 envs would be 8 times longer and learn more slowly.
STOCK_ROLLOUT = {"PPO": {"n_steps": 256}, "A2C": {}}
#: What the control may take in place of its own settings
OUR_ROLLOUT = {"PPO": {"n_steps": 64}, "A2C": {"n_steps": 16}}
SHORT_LAMBDA = {"gae_lambda": 0.8}
#: The aggregate counts no task's speed-up as more than this, or as less than its inverse
MOST_SPEED_UP = 8.0


def ours(algorithm: str, env_id: str) -> Run:
    return Run(OURS, algorithm, env_id, STEPS[env_id], N_ENVS)


def stock(algorithm: str, env_id: str) -> Run:
    return replace(ours(algorithm, env_id), library=STOCK, kwargs=STOCK_ROLLOUT[algorithm])


def control(algorithm: str, env_id: str) -> Run:
    """Stock with VecNormalize. It takes the short gae_lambda, and then our rollout, where that raises its mean return."""
    best = replace(stock(algorithm, env_id), normalize=True)
    for change in (SHORT_LAMBDA, OUR_ROLLOUT[algorithm]):
        candidates = (best, replace(best, kwargs=best.kwargs | change))
        best = max(candidates, key=lambda run: run.curves(FIRST_SEEDS).per_seed().mean())
    return best


def name_of(env_id: str) -> str:
    return env_id.removeprefix(CUSTOM).removesuffix("-v0")


def counted_speed_up(baseline: Curves, mine: Curves) -> float:
    """A speed-up for any task. If only one side learns it gets the limit. If ours never catches up, the roles swap."""
    if not learning.learns(baseline):
        return MOST_SPEED_UP if learning.learns(mine) and mine.final() > baseline.final() else 1.0
    if not learning.learns(mine):
        return 1 / MOST_SPEED_UP
    ratio = learning.speed_up(baseline, mine) or min(1 / max(learning.speed_up(mine, baseline), 1 / MOST_SPEED_UP), 1)
    return float(np.clip(ratio, 1 / MOST_SPEED_UP, MOST_SPEED_UP))


def median_cell(pairs: list[tuple[Curves, Curves]]) -> str:
    """The median speed-up over the tasks. Its interval resamples the seeds within each task."""

    def median(*curves: Curves) -> float:
        return float(np.median([counted_speed_up(*curves[at : at + 2]) for at in range(0, len(curves), 2)]))

    flat = [curves for pair in pairs for curves in pair]
    return "**{:.1f}** [{:.1f}, {:.1f}]".format(median(*flat), *learning.interval(median, *flat))


def verdict(mine: Curves, *baselines: Curves) -> str:
    """Our final return beside the best baseline's, beyond the seeds' noise."""
    best = max(baselines, key=Curves.final)
    low, high = learning.interval(lambda first, second: first.final() - second.final(), mine, best)
    return "above" if low > 0 else "**below**" if high < 0 else "level"


def compare(algorithm: str) -> None:
    table(algorithm, "Stock", "With `VecNormalize`", "Control", "Neural TD", "Ours is", "Speed-up", "The control's settings")
    results = {}
    for env_id in STEPS:
        chosen = control(algorithm, env_id)
        plain, careful = (run.curves(SEEDS) for run in (stock(algorithm, env_id), chosen))
        mine = ours(algorithm, env_id).curves(OUR_SEEDS[algorithm])
        settings = ", ".join(f"`{name}={value}`" for name, value in chosen.kwargs.items())
        wrapped = replace(stock(algorithm, env_id), normalize=True).curves(SEEDS)  # it may end above the control
        finals = map(final_cell, (plain, wrapped, careful, mine))
        row(
            name_of(env_id),
            *finals,
            verdict(mine, plain, wrapped, careful),
            f"{counted_speed_up(careful, mine):.1f}",
            settings,
        )
        results[env_id] = {"stock": plain, "control": careful, "Neural TD": mine}
    for title, baseline, tasks in (
        ("against the control", "control", STEPS),
        ("on the untuned tasks", "control", UNTUNED),
        ("against stock", "stock", STEPS),
    ):
        pairs = [(results[env_id][baseline], results[env_id]["Neural TD"]) for env_id in tasks]
        row(f"**median {title}**", "", "", "", "", "", median_cell(pairs), "")
    panels = {name_of(env_id): (STEPS[env_id], curves) for env_id, curves in results.items()}
    learning.plot(panels, DOCS / f"{algorithm.lower()}.png", columns=4)


def ppo() -> None:
    compare("PPO")


def a2c() -> None:
    compare("A2C")


def long_runs(env_id: str) -> tuple[Run, Run]:
    """The control has SB3's own rollout, which is made for long runs, and the gae_lambda that the short runs chose."""
    kwargs = control("PPO", env_id).kwargs | STOCK_ROLLOUT["PPO"]
    return Run(STOCK, "PPO", env_id, LONG_STEPS, N_ENVS, True, kwargs), replace(ours("PPO", env_id), steps=LONG_STEPS)


def long() -> None:
    table("PPO, 1,000,000 steps", "Control final", "Neural TD final", "Ratio", "Speed-up")
    panels = {}
    for env_id in LONG_TASKS:
        baseline, run = long_runs(env_id)
        careful = baseline.curves(SEEDS)
        mine = run.curves(OUR_SEEDS["PPO"])
        ratio = mine.final() / careful.final()
        row(env_id, final_cell(careful), final_cell(mine), f"{ratio:.2f}", f"{counted_speed_up(careful, mine):.1f}")
        panels[env_id] = (LONG_STEPS, {"control": careful, "Neural TD": mine})
    learning.plot(panels, DOCS / "ppo-long.png")


def zoo() -> None:
    """The Zoo's million-step runs, which have no schedules, are cut short."""
    table("RL Zoo's PPO settings", "Steps", "Stock", "Neural TD", "Speed-up")
    for env_id, steps in ZOO_STEPS.items():
        run = replace(learning.zoo_run("PPO", env_id), steps=steps)
        plain, mine = (replace(run, library=library).curves(SEEDS[:3]) for library in (STOCK, OURS))
        row(env_id, f"{steps:,}", final_cell(plain), final_cell(mine), f"{counted_speed_up(plain, mine):.1f}")


def ablation() -> None:
    """Mean return over the whole of a short run, which rises with the speed of learning."""
    variants = {
        "defaults": {},
        "`gae_lambda=0.95`": {"gae_lambda": 0.95},
        "`gae_lambda=0.8`": {"gae_lambda": 0.8},
        "`n_steps=256`": {"n_steps": 256},
        "`log_std_init=0`": {"policy_kwargs": {"log_std_init": 0}},
        '`critic_type="Q"`': {"policy_kwargs": {"critic_type": "Q"}},
        "no ball (`radius=1e9`)": {"policy_kwargs": {"critic_kwargs": {"radius": 1e9}}},
        "no average (`averaging=0`)": {"policy_kwargs": {"critic_kwargs": {"averaging": 0}}},
    }
    table("PPO", *map(name_of, ABLATION_TASKS))
    for name, kwargs in variants.items():
        runs = [Run(OURS, "PPO", env_id, ABLATION_STEPS, N_ENVS, False, kwargs) for env_id in ABLATION_TASKS]
        areas = [run.curves(SEEDS[:3]).per_seed().mean(1) for run in runs]
        row(name, *(f"{area.mean():.0f} ± {area.std(ddof=1) / np.sqrt(len(area)):.0f}" for area in areas))


def time() -> None:
    """Default arguments on both sides."""
    table("Algorithm", "Task", "Stock, µs a step", "Neural TD", "Ratio")
    for algorithm in STOCK_ROLLOUT:
        for env_id, n_envs in (("CartPole-v1", 1), ("CartPole-v1", 8), ("Pendulum-v1", 8), ("HalfCheetah-v5", 8)):
            runs = [Run(library, algorithm, env_id, 0, n_envs) for library in (OURS, STOCK)]
            line = learning.time_ratio(*runs, steps=16_384, warm_up=2048)
            print(line.replace(env_id, f"{env_id}, {n_envs} envs" if n_envs > 1 else f"{env_id}, one env"), flush=True)


if __name__ == "__main__":
    learning.run_command(__doc__, ppo, a2c, long, zoo, ablation, time)
