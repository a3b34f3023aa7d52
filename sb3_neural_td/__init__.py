"""A Neural TD critic for Stable-Baselines3."""

from sb3_neural_td.core.learner import Report
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.data.buffer import SarsaBuffer
from sb3_neural_td.data.collect import collect
from sb3_neural_td.data.transitions import Transitions

__all__ = ["NeuralTDCritic", "Report", "SarsaBuffer", "Transitions", "collect"]
