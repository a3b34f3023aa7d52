"""Give stock SB3 and Neural TD the same script and the same CPU time, plot both, and evaluate the agents."""

import argparse
import time
from pathlib import Path

import stable_baselines3
import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import sb3_neural_td

LIBRARIES = {"stock": stable_baselines3, "Neural TD": sb3_neural_td}
#: The algorithm, the task, and the number of envs
RACES = [("PPO", "MountainCar-v0", 8), ("SAC", "Pendulum-v1", 1)]


class Clock(BaseCallback):
    """Keep each episode's return with the CPU time at its end, and stop when the time is up."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.start = time.process_time()
        self.ends: list[float] = []
        self.returns: list[float] = []

    def _on_step(self) -> bool:
        now = time.process_time() - self.start
        for info in self.locals["infos"]:
            if "episode" in info:
                self.ends.append(now)
                self.returns.append(info["episode"]["r"])
        return now < self.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="CPU time for each agent")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    th.set_num_threads(1)

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    agents = []
    for axes, (algorithm, env_id, n_envs) in zip(figure.subplots(1, len(RACES)), RACES, strict=True):
        for name, library in LIBRARIES.items():
            print(f"Training {name} {algorithm} on {env_id} for {args.seconds:g} seconds", flush=True)
            build = getattr(library, algorithm)
            if library is sb3_neural_td:  # the first use compiles, which is not part of the race
                build("MlpPolicy", env_id).learn(200)
            model = build("MlpPolicy", make_vec_env(env_id, n_envs, seed=0), seed=0)
            clock = Clock(args.seconds)
            model.learn(10**9, clock)
            axes.plot(clock.ends, clock.returns, ".", markersize=3, label=name)
            agents.append((f"{name} {algorithm}", env_id, model))
        axes.set(title=f"{algorithm} on {env_id}", xlabel="CPU seconds", ylabel="return of each training episode")
        axes.legend(markerscale=3)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "demo.png")
    print(f"Saved {args.out / 'demo.png'}\n\nThe return of 100 new episodes, with its 95% interval:")

    for name, env_id, model in agents:
        found = sb3_neural_td.evaluate(model, env_id, n_episodes=100, deterministic=True, seed=1).episode_return
        low, high = found.interval
        print(f"{name} on {env_id}, after {model.num_timesteps:,} steps: {found.value:.0f} [{low:.0f}, {high:.0f}]")


if __name__ == "__main__":
    main()
