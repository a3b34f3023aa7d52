"""RL Zoo's command with our classes: ``python examples/rl_zoo.py train --algo ppo --env CartPole-v1``, or ``enjoy``."""

import sys

import rl_zoo3
from rl_zoo3.enjoy import enjoy
from rl_zoo3.train import train

import sb3_neural_td
from sb3_neural_td import contrib

rl_zoo3.ALGOS.update({name.lower(): getattr(sb3_neural_td, name) for name in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")})
rl_zoo3.ALGOS["trpo"] = contrib.TRPO

if __name__ == "__main__":
    commands = {"train": train, "enjoy": enjoy}
    name = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in commands else "train"
    commands[name]()
