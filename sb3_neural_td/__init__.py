"""A Neural TD critic for Stable-Baselines3."""

from sb3_neural_td import paper
from sb3_neural_td.acting.buffer import SarsaBuffer
from sb3_neural_td.acting.collect import collect
from sb3_neural_td.algorithms.a2c import A2C
from sb3_neural_td.algorithms.callback import NeuralTDCallback
from sb3_neural_td.algorithms.continuous import DDPG, SAC, TD3
from sb3_neural_td.algorithms.dqn import DQN
from sb3_neural_td.algorithms.policies import NeuralTDPolicy
from sb3_neural_td.algorithms.ppo import PPO
from sb3_neural_td.core.learner import Report
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.evaluation import Comparison, Evaluation, Measurement, NeuralTDEvalCallback, compare, evaluate
from sb3_neural_td.trainer import ReplayTrainer

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "Comparison",
    "Evaluation",
    "Measurement",
    "NeuralTDCallback",
    "NeuralTDCritic",
    "NeuralTDEvalCallback",
    "NeuralTDPolicy",
    "ReplayTrainer",
    "Report",
    "SarsaBuffer",
    "Transitions",
    "collect",
    "compare",
    "evaluate",
    "paper",
]
