"""Train stock PPO and ours on Pendulum, print both returns, and plot the learning curves."""

import argparse
from pathlib import Path

import numpy as np
import stable_baselines3
import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env

import sb3_neural_td

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=90_000)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
th.set_num_threads(1)

figure = Figure(layout="constrained")
axes = figure.add_subplot(title="PPO on Pendulum-v1", xlabel="steps", ylabel="training return, mean of 8 envs")
for name, library in {"stock PPO": stable_baselines3, "Neural TD PPO": sb3_neural_td}.items():
    env = make_vec_env("Pendulum-v1", n_envs=8, seed=0)
    library.PPO("MlpPolicy", env, n_steps=256, seed=0).learn(args.steps, progress_bar=True)
    returns = np.mean(env.env_method("get_episode_rewards"), axis=0)
    steps = np.sum(env.env_method("get_episode_lengths"), axis=0).cumsum()
    print(f"{name}: return {returns[steps > 0.8 * steps[-1]].mean():.0f} over the last fifth of {args.steps:,} steps")
    axes.plot(steps, returns, label=name)
axes.legend()
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "demo.png")
print(f"Saved {args.out / 'demo.png'}")
