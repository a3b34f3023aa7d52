"""The tanh at the end of an actor: SAC's squashed Gaussian with its gradients, and TD3's guard against saturation."""

import math

import numpy as np
import torch as th
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

from sb3_neural_td.defaults import ACTOR
from sb3_neural_td.encoding.arrays import Array

#: SB3 adds this to the tanh's slope before it takes the logarithm
SLOPE_EPSILON = 1e-6


class SquashedDraw:
    """
    a = tanh(mean + std × noise), as SB3's ``SquashedDiagGaussianDistribution`` draws it, from torch's generator.

    :param heads: (n, 2 × actions) the means, and then the logarithms of the standard deviations
    """

    def __init__(self, heads: np.ndarray) -> None:
        n_actions = heads.shape[1] // 2
        self.unclipped = heads[:, n_actions:]
        self.log_std = np.minimum(np.maximum(self.unclipped, LOG_STD_MIN), LOG_STD_MAX)
        self.noise = th.randn(self.log_std.shape).numpy()
        self.offsets = np.exp(self.log_std) * self.noise
        self.actions = np.tanh(heads[:, :n_actions] + self.offsets)

    def log_prob(self) -> np.ndarray:
        gaussian = -(self.noise**2) / 2 - self.log_std - math.log(2 * math.pi) / 2
        return (gaussian - np.log(1 - self.actions**2 + SLOPE_EPSILON)).sum(1)

    def slopes(self, coefficient: float, action_slopes: np.ndarray) -> np.ndarray:
        """The slopes in the heads of ``coefficient`` × log π(a) + f(a), where f has ``action_slopes``."""
        tanh_slope = 1 - self.actions**2
        in_mean = (action_slopes + coefficient * 2 * self.actions / (tanh_slope + SLOPE_EPSILON)) * tanh_slope
        in_log_std = (in_mean * self.offsets - coefficient) * (self.unclipped == self.log_std)
        return np.concatenate([in_mean, in_log_std], 1)


def saturation_loss(inputs: Array, value_scale: float) -> tuple[Array, Array]:
    """
    A loss that pulls back the (n, actions) inputs of a deterministic actor's tanh, and each row's slopes in them.

    A young critic has a clear slope at once, and would drive the tanh to where it has no gradient left.
    """
    excess = inputs - inputs.clip(-ACTOR.saturated, ACTOR.saturated)
    weight = ACTOR.pull * value_scale
    return weight * (excess**2).mean(), 2 * weight * excess / inputs.shape[1]
