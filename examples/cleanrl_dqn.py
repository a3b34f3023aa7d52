"""DQN in one file, in the manner of CleanRL, on plain arrays. ``ReplayTrainer`` replaces its networks and its loss."""

import argparse

import gymnasium as gym
import numpy as np

from sb3_neural_td import ReplayTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env-id", default="CartPole-v1")
parser.add_argument("--total-timesteps", type=int, default=10_000)
parser.add_argument("--learning-starts", type=int, default=200)
parser.add_argument("--train-frequency", type=int, default=8)
parser.add_argument("--exploration-fraction", type=float, default=0.1)
parser.add_argument("--end-e", type=float, default=0.05)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

rng = np.random.default_rng(args.seed)
env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))
trainer = ReplayTrainer(env.observation_space, env.action_space, gamma=0.99, seed=args.seed)
n = args.total_timesteps
buffer = {
    "observations": np.zeros((n, *env.observation_space.shape), np.float32),
    "actions": np.zeros(n, np.int64),
    "rewards": np.zeros(n),
    "next_observations": np.zeros((n, *env.observation_space.shape), np.float32),
    "terminated": np.zeros(n, bool),
    "truncated": np.zeros(n, bool),
}

obs, _ = env.reset(seed=args.seed)
for step in range(1, n + 1):
    epsilon = max(1 - step / (args.exploration_fraction * n), args.end_e)
    action = rng.integers(env.action_space.n) if rng.random() < epsilon else trainer.action_values(obs).argmax()
    next_obs, reward, terminated, truncated, info = env.step(action)
    for column, entry in zip(buffer.values(), (obs, action, reward, next_obs, terminated, truncated), strict=True):
        column[step - 1] = entry
    obs = next_obs
    if terminated or truncated:
        print(f"step {step}: return {info['episode']['r']:.0f}")
        obs, _ = env.reset()

    if step > args.learning_starts and step % args.train_frequency == 0:
        trainer.update({name: column[:step] for name, column in buffer.items()}, n_new=args.train_frequency)
