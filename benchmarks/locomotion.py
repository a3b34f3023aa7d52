"""SAC on five MuJoCo tasks, beside published results: scores, long runs and an ablation."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks import learning
from benchmarks.learning import DOCS, N_BINS, OURS, Run, row, table

#: No tuning has seen these
SEEDS = range(200, 203)
STEPS = 100_000
#: The returns that score 0 and 1: a random policy's, and TD3's after a million steps
LEVELS = {
    "Hopper-v4": (18.8, 3226),
    "Walker2d-v4": (2.8, 3946),
    "HalfCheetah-v4": (-289.4, 10574),
    "Ant-v4": (-70.3, 3942),
    "Humanoid-v4": (120.4, 5165),
}
#: Deterministic returns at 100,000 steps, from the results folders of dojeon-ai/SimbaV2 and danielpalenicek/xqc
PUBLISHED = {
    "SAC": (1100, 700, 6200, 700, 600),
    "CrossQ": (2800, 3900, 8100, 2300, 2600),
    "SimbaV2": (2800, 3000, 7300, 3900, 1300),
}
LONG_STEPS = 300_000
#: Published SAC after so many
LONG_TASKS = {"Walker2d-v4": 2500}


def sac(env_id: str, steps: int = STEPS, **kwargs) -> Run:
    return Run(OURS, "SAC", env_id, steps, kwargs=kwargs)


def score(returns: np.ndarray) -> np.ndarray:
    """The mean over the tasks, which are the last axis, of the share of the way from random to TD3."""
    low, high = np.array(list(LEVELS.values())).T
    return ((returns - low) / (high - low)).mean(-1)


def seeds_of(env_id: str) -> range:
    """A run of Humanoid costs as much as three of another task."""
    return SEEDS[:2] if env_id == "Humanoid-v4" else SEEDS


def scores() -> None:
    results = [[sac(env_id).result(seed) for seed in seeds_of(env_id)] for env_id in LEVELS]
    returns = [[result["tests"][0] for result in task] for task in results]
    means = np.array([np.mean(task) for task in returns])
    seconds = np.array([np.mean([result["seconds"] for result in task]) for task in results])
    table("At 100,000 steps", *LEVELS, "Score")
    row("**Neural TD**", *(f"**{value:,.0f}**" for value in means), f"**{score(means):.2f}**")
    row("each seed", *("; ".join(f"{value:,.0f}" for value in task) for task in returns), "")
    row("CPU seconds", *(f"{value:.0f}" for value in seconds), "")
    for name, published in PUBLISHED.items():
        row(f"Published {name}", *(f"{value:,}" for value in published), f"{score(np.array(published)):.2f}")
    _plot(seconds)


def _plot(seconds: np.ndarray) -> None:
    """Each seed's training return, against steps below and CPU seconds above."""
    figure = Figure(figsize=(13, 3), layout="constrained")
    thousands = (np.arange(N_BINS) + 0.5) * STEPS / N_BINS / 1000
    for i, (axes, env_id) in enumerate(zip(figure.subplots(1, len(LEVELS)), LEVELS, strict=True)):
        curves = sac(env_id).curves(seeds_of(env_id)).per_seed()
        axes.plot(thousands, curves.T, color="tab:orange", alpha=0.25, linewidth=0.8)
        axes.plot(thousands, curves.mean(0), color="tab:orange", label="Neural TD SAC, training return")
        for (name, published), marker in zip(PUBLISHED.items(), "os^", strict=True):
            axes.plot(
                STEPS / 1000, published[i], marker, color="0.35", fillstyle="none", label=f"published {name}, deterministic"
            )
        rate = seconds[i] / (STEPS / 1000)
        top = axes.secondary_xaxis("top", functions=(lambda x, rate=rate: x * rate, lambda x, rate=rate: x / rate))
        top.set_xlabel(f"{env_id}: CPU seconds")
        axes.set_xlabel("thousands of steps")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS / "locomotion.png", dpi=90)


def long() -> None:
    table("One seed", "100,000 steps", "200,000", "300,000", "Published SAC at 300,000", "CPU minutes")
    for env_id, published in LONG_TASKS.items():
        result = sac(env_id, LONG_STEPS).result(SEEDS.stop)
        row(env_id, *(f"{value:,.0f}" for value in result["tests"]), f"{published:,}", f"{result['seconds'] / 60:.0f}")


def ablation_runs() -> dict[str, Run]:
    critics = {
        "one layer (`depth=1`)": {"network": "deep", "depth": 1},
        "no ball (`radius=1e9`)": {"radius": 1e9},
        "no average (`averaging=0`)": {"averaging": 0},
    }
    variants = {name: {"policy_kwargs": {"critic_kwargs": options}} for name, options in critics.items()}
    variants = {"defaults": {}} | variants | {"no trace (`n_steps=1`)": {"n_steps": 1}}
    return {name: sac("Walker2d-v4", 40_000, **kwargs) for name, kwargs in variants.items()}


def ablation() -> None:
    table("SAC on Walker2d-v4", "Return by 40,000 steps")
    for name, run in ablation_runs().items():
        row(name, learning.final_cell(run.curves(SEEDS[:1])))


if __name__ == "__main__":
    learning.run_command(__doc__, scores, long, ablation)
