"""A stock SB3 script. Only the import of PPO has changed."""

import argparse

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_neural_td import PPO  # was: from stable_baselines3 import PPO

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60_000)
args = parser.parse_args()

env = make_vec_env("Pendulum-v1", n_envs=8, seed=0)
model = PPO("MlpPolicy", env, seed=0).learn(args.steps)
mean, spread = evaluate_policy(model, env)
print(f"Return: {mean:.0f} ± {spread:.0f}")
print("V(upright), V(hanging):", model.critic.predict([[1, 0, 0], [-1, 0, 0]]).round())
