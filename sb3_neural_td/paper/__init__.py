"""
Cai, Yang, Lee and Wang, "Neural Temporal-Difference Learning Converges to Global Optima" (2019), to the letter.

These are plain functions of arrays, with no scaling, λ-returns or tuned defaults, so values are in the units of the rewards.
In the shapes, n counts the rows, d the numbers in an input, and m the neurons.
"""

from sb3_neural_td.paper.algorithms import (
    neural_q_learning,
    neural_td,
    population_step_size,
    population_td,
    stochastic_step_size,
)
from sb3_neural_td.paper.finite import FiniteProblem
from sb3_neural_td.paper.model import initialize, linearized_network, network

__all__ = [
    "FiniteProblem",
    "initialize",
    "linearized_network",
    "network",
    "neural_q_learning",
    "neural_td",
    "population_step_size",
    "population_td",
    "stochastic_step_size",
]
