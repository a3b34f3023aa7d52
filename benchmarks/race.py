"""Training return against CPU time, beside stock SB3 and SBX. Each agent gets the same seconds of one core."""

import os
from dataclasses import replace

import numpy as np
import torch as th
from matplotlib.figure import Figure

from benchmarks import on_policy
from benchmarks.learning import DOCS, OURS, STOCK, Curves, Run, row, table
from examples.demo import Clock

SEEDS = range(100, 102)
SBX = "sbx"
LABELS = {OURS: "Neural TD", STOCK: "stock SB3", SBX: "SBX"}
COLORS = {OURS: "tab:orange", STOCK: "0.45", SBX: "tab:blue"}
SECONDS = {"PPO": 40, "SAC": 100}
#: Steps before the clock starts, in which ours and SBX compile
WARM_UP = {"PPO": 4096, "SAC": 300}
N_BINS = 20
ENDLESS = 10**9


def runs(algorithm: str) -> list[Run]:
    """Ours has its defaults. The others have PPO's control settings, or the faster target network that helps SAC early on."""
    if algorithm == "PPO":
        baseline = replace(on_policy.control("PPO", "Walker2d-v5"), steps=ENDLESS)
    else:
        baseline = Run(STOCK, "SAC", "HalfCheetah-v5", ENDLESS, kwargs={"tau": 0.05})
    return [replace(baseline, library=OURS, normalize=False, kwargs={}), baseline, replace(baseline, library=SBX)]


def result(run: Run, seed: int) -> dict:
    seconds = SECONDS[run.algorithm]
    stored = run.stored_as(f"race-{run.algorithm}")
    if stored.get(seed) is None:
        model = run.build(seed).learn(WARM_UP[run.algorithm])
        clock = Clock(seconds)
        model.learn(ENDLESS, clock, reset_num_timesteps=False)
        bins = np.linspace(0, seconds, N_BINS + 1)
        sums = np.histogram(clock.ends, bins, weights=clock.returns)[0].round(1).tolist()
        stored.put(seed, {"sum": sums, "count": np.histogram(clock.ends, bins)[0].tolist(), "steps": model.num_timesteps})
    return stored.get(seed)


def main() -> None:
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    th.set_num_threads(1)
    figure = Figure(figsize=(8.5, 2.9), layout="constrained")
    table("Algorithm", "Task", "CPU seconds", "Library", "Steps taken", "Final return")
    for axes, (algorithm, seconds) in zip(figure.subplots(1, len(SECONDS)), SECONDS.items(), strict=True):
        for run in runs(algorithm):
            results = [result(run, seed) for seed in SEEDS]
            curves = Curves.of(results)
            steps = np.mean([each["steps"] for each in results])
            final = curves.per_seed()[:, -N_BINS // 5 :].mean()  # a slow agent may end no episode in the last fifth
            row(algorithm, run.env_id, seconds, LABELS[run.library], f"{round(steps, -2):,.0f}", f"{final:,.0f}")
            times = (np.arange(N_BINS) + 0.5) * seconds / N_BINS
            axes.plot(times, curves.per_seed().T, color=COLORS[run.library], alpha=0.25, linewidth=0.8)
            axes.plot(times, curves.per_seed().mean(0), color=COLORS[run.library], label=LABELS[run.library])
            axes.set(title=f"{algorithm} on {run.env_id}", xlabel="CPU seconds", ylabel="training return")
    figure.axes[0].legend(frameon=False)
    figure.savefig(DOCS / "race.png", dpi=110)


if __name__ == "__main__":
    main()
