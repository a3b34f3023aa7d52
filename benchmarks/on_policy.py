"""PPO and A2C against stock SB3: learning speed, RL Zoo's settings, an ablation, and time per step."""

from dataclasses import replace

import numpy as np
import stable_baselines3 as sb3
import torch as th

from benchmarks import learning
from benchmarks.learning import DOCS, OURS, STOCK, Curves, Run, final_cell, row, speed_up_cell, table

STEPS = {
    "CartPole-v1": 40_000,
    "Acrobot-v1": 40_000,
    "Pendulum-v1": 150_000,
    "LunarLander-v3": 150_000,
    "Hopper-v5": 150_000,
    "HalfCheetah-v5": 150_000,
}
#: The defaults were tuned on seeds below 10
SEEDS = range(100, 105)
ALGORITHMS = ("PPO", "A2C")
#: The other `gae_lambda` that the control may take
SHORT_LAMBDA = 0.8


def make(library: str, algorithm: str, env_id: str, normalize: bool = False, **kwargs) -> Run:
    return Run(
        library, algorithm, env_id, STEPS[env_id], 8, normalize, ({"n_steps": 256} if algorithm == "PPO" else {}) | kwargs
    )


def baselines(algorithm: str, env_id: str) -> dict[str, Curves]:
    """The control is stock with VecNormalize, and whichever gae_lambda gives the larger area under its curve."""
    controls = [make(STOCK, algorithm, env_id, True).curves(SEEDS)]
    if algorithm == "PPO":
        controls.append(make(STOCK, algorithm, env_id, True, gae_lambda=SHORT_LAMBDA).curves(SEEDS))
    return {
        "stock": make(STOCK, algorithm, env_id).curves(SEEDS),
        "control": max(controls, key=lambda curves: curves.per_seed().mean()),
    }


def agents(algorithm: str, env_id: str) -> dict[str, Curves]:
    return baselines(algorithm, env_id) | {
        "Neural TD": make(OURS, algorithm, env_id).curves(SEEDS),
        "Neural TD with VecNormalize": make(OURS, algorithm, env_id, True).curves(SEEDS),
    }


def speed() -> None:
    pairs = {
        "against stock": ("stock", "Neural TD"),
        "against the control": ("control", "Neural TD with VecNormalize"),
    }
    for algorithm in ALGORITHMS:
        results = {env_id: agents(algorithm, env_id) for env_id in STEPS}
        table(f"{algorithm} speed-up", *pairs)
        for env_id, curves in results.items():
            row(env_id, *(speed_up_cell(curves[a], curves[b]) for a, b in pairs.values()))
        medians = (learning.median_speed_up([(c[a], c[b]) for c in results.values()]) for a, b in pairs.values())
        row("**median**", *(f"**{median:.1f}**" for median in medians))
        names = ("stock", "Neural TD", "control", "Neural TD with VecNormalize")
        table(f"{algorithm} final return", *names)
        for env_id, curves in results.items():
            row(env_id, *(final_cell(curves[name]) for name in names))
        panels = {env_id: (STEPS[env_id], curves) for env_id, curves in results.items()}
        learning.plot(panels, DOCS / f"{algorithm.lower()}.png")


def alone() -> None:
    """PPO with the import changed and nothing else, on two seeds."""
    table("PPO", "Stock final", "Control final", "Neural TD final", "Speed-up against stock", "against the control")
    panels, results = {}, []
    for env_id, steps in STEPS.items():
        stock, control = baselines("PPO", env_id).values()
        ours = make(OURS, "PPO", env_id).curves(SEEDS[:2])
        finals = map(final_cell, (stock, control, ours))
        row(env_id, *finals, speed_up_cell(stock, ours), speed_up_cell(control, ours))
        panels[env_id] = (steps, {"stock": stock, "control": control, "Neural TD": ours})
        results.append((stock, control, ours))
    medians = (learning.median_speed_up([(curves[i], curves[2]) for curves in results]) for i in (0, 1))
    row("**median**", "", "", "", *(f"**{median:.1f}**" for median in medians))
    learning.plot(panels, DOCS / "ppo.png")


def pendulum() -> None:
    table("PPO on Pendulum", "Return by 90,000 steps")
    for library in (STOCK, OURS):
        curves = make(library, "PPO", "Pendulum-v1").curves(SEEDS)
        last_fifth = np.s_[:, 24:30]  # bins of 3,000 steps
        row(library, f"{np.mean(curves.sums[last_fifth].sum(1) / curves.counts[last_fifth].sum(1)):.0f}")


def zoo() -> None:
    """The Zoo's million-step runs, which have no schedules, are cut short."""
    table("RL Zoo's PPO settings", "Steps", "Stock", "Neural TD", "Speed-up")
    for env_id, steps in {
        "CartPole-v1": 100_000,
        "Acrobot-v1": 150_000,
        "Pendulum-v1": 100_000,
        "MountainCar-v0": 300_000,
    }.items():
        run = replace(learning.zoo_run("PPO", env_id), steps=steps)
        stock, ours = (replace(run, library=library).curves(SEEDS[:3]) for library in (STOCK, OURS))
        row(env_id, f"{steps:,}", final_cell(stock), final_cell(ours), speed_up_cell(stock, ours))


class SeparateClipPPO(sb3.PPO):
    """Stock PPO, but the actor's and the critic's gradients are clipped apart."""

    def _setup_model(self) -> None:
        super()._setup_model()
        limit, self.max_grad_norm, named = self.max_grad_norm, np.inf, list(self.policy.named_parameters())

        def clip(*_) -> None:
            for is_critic in (False, True):
                th.nn.utils.clip_grad_norm_([p for name, p in named if ("value" in name) == is_critic], limit)

        self.policy.optimizer.register_step_pre_hook(clip)


def ablation() -> None:
    """Mean return over the whole of a short run, which rises with the speed of learning."""
    tasks = {"CartPole-v1": 20_000, "Pendulum-v1": 50_000}
    options = {
        "defaults": {},
        "no projection (`radius=1e9`)": {"radius": 1e9},
        "`radius=10`": {"radius": 10},
        "no averaging (`averaging=0`)": {"averaging": 0},
        "`updates_per_step=5`": {"updates_per_step": 5},
    }
    variants = {name: (OURS, "PPO", {"policy_kwargs": {"critic_kwargs": given}}) for name, given in options.items()}
    variants['`critic_type="Q"`'] = (OURS, "PPO", {"policy_kwargs": {"critic_type": "Q"}})
    variants["stock, `gae_lambda=0.8`"] = (STOCK, "PPO", {"gae_lambda": 0.8})
    variants["the same, gradients clipped apart"] = ("benchmarks.on_policy", "SeparateClipPPO", {"gae_lambda": 0.8})
    table("PPO", *(f"{env_id}, {steps:,} steps" for env_id, steps in tasks.items()))
    for name, (library, algorithm, kwargs) in variants.items():
        runs = [Run(library, algorithm, env_id, steps, 8, False, {"n_steps": 256} | kwargs) for env_id, steps in tasks.items()]
        areas = [run.curves(SEEDS[:3]).per_seed().mean(1) for run in runs]
        row(name, *(f"{area.mean():.0f} ± {area.std(ddof=1) / np.sqrt(len(area)):.0f}" for area in areas))


def time() -> None:
    table("Algorithm", "Task", "Stock, µs a step", "Neural TD", "Ratio")
    for algorithm in ALGORITHMS:
        for env_id in ("CartPole-v1", "Pendulum-v1", "HalfCheetah-v5"):
            print(learning.time_ratio(make(OURS, algorithm, env_id), make(STOCK, algorithm, env_id), 16_384, 8192), flush=True)
    single = learning.time_ratio(*(Run(library, "PPO", "CartPole-v1", 0) for library in (OURS, STOCK)), 8192, 8192)
    print(single.replace("-v1", "-v1, one env"))


if __name__ == "__main__":
    learning.run_command(__doc__, alone, speed, pendulum, zoo, ablation, time)
