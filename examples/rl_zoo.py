"""RL Zoo's training script with our classes: ``python examples/rl_zoo.py --algo ppo --env CartPole-v1``."""

import rl_zoo3
from rl_zoo3.train import train

import sb3_neural_td
from sb3_neural_td import contrib

rl_zoo3.ALGOS.update({name.lower(): getattr(sb3_neural_td, name) for name in ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")})
rl_zoo3.ALGOS["trpo"] = contrib.TRPO

if __name__ == "__main__":
    train()
