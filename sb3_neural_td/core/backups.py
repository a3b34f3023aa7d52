"""
How the value of s' is made from the scores of its candidate actions, and the range that it must stay in.

Scores have shape (critics, rows, candidates), and each result has shape (rows,). All are in reward units.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core import kernel


class ValueBound(nn.Module):
    """
    What the rewards seen can sum to. No true value lies outside it.

    The scales follow the targets, so without it they would follow a divergence too, and the ball would hold nothing.
    """

    extremes: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("extremes", th.zeros(2, dtype=th.float64))

    @property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest reward. 0 counts as one, because that is what an ended episode pays."""
        low, high = self.extremes.tolist()
        return min(low, 0.0), max(high, 0.0)

    def reset(self) -> None:
        self.extremes.zero_()

    def fade(self, factor: float) -> None:
        """Narrow the range, so that rewards that are not observed again are forgotten."""
        self.extremes.mul_(factor)

    def observe(self, rewards: np.ndarray) -> None:
        """Widen the range to hold these rewards."""
        low, high = self.reward_range
        self.extremes.copy_(th.from_numpy(np.array([min(low, float(rewards.min())), max(high, float(rewards.max()))])))

    def limits(self, gamma: float, bonus: float = 0.0) -> tuple[float, float]:
        """
        The lowest and the highest possible value.

        :param bonus: The most that a step adds to its reward, if the rewards were observed without it
        """
        horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
        low, high = self.reward_range
        high += bonus
        return low * horizon if low else 0.0, high * horizon if high else 0.0


class Backup(ABC):
    """V(s') is some Q(s', a') or a mean of them, plus a bonus for entropy."""

    @abstractmethod
    def q_values(self, scores: np.ndarray) -> np.ndarray:
        """V(s') without the bonus."""

    def bonus(self, scores: np.ndarray) -> np.ndarray | float:
        return 0.0

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """V(s')."""
        return self.q_values(scores) + self.bonus(scores)

    def targets(
        self,
        scores: np.ndarray,
        rewards: np.ndarray,
        discounts: np.ndarray,
        bound: ValueBound,
        gamma: float,
        mean_rewards: np.ndarray,
    ) -> np.ndarray:
        """
        r + discount × V(s'), within ``bound``. The bound first observes the rewards, with the bonus counted as one.

        :param mean_rewards: The mean reward of each row's steps, of which ``rewards`` is the discounted sum
        """
        bonus = discounts * self.bonus(scores)
        bound.observe(mean_rewards + bonus)
        return rewards + bonus + discounts * self.q_values(scores).clip(*bound.limits(gamma))


class Sampled(Backup):
    """Q(s', a') for the one candidate, which the policy drew; or V(s') of a critic without actions."""

    def q_values(self, scores: np.ndarray) -> np.ndarray:
        return _mean_critic(scores)[:, 0]


@dataclass(frozen=True)
class Expectation(Backup):
    """Σ_a π(a | s') Q(s', a), for ``probabilities`` of shape (rows, candidates)."""

    probabilities: np.ndarray

    def q_values(self, scores: np.ndarray) -> np.ndarray:
        return kernel.backups(_mean_critic(scores), self.probabilities, math.inf)


@dataclass(frozen=True)
class Max(Backup):
    """Q-learning: max_a Q(s', a)."""

    def q_values(self, scores: np.ndarray) -> np.ndarray:
        return _mean_critic(scores).max(1)


@dataclass(frozen=True)
class LogSumExp(Max):
    """Soft Q-learning: T log Σ_a exp(Q(s', a) / T). What it adds to the maximum is the bonus."""

    temperature: float

    def bonus(self, scores: np.ndarray) -> np.ndarray:
        mean = _mean_critic(scores)
        no_probabilities = np.zeros((len(mean), 0), np.float32)
        return kernel.backups(mean, no_probabilities, 1 / self.temperature) - mean.max(1)


@dataclass(frozen=True)
class DoubleQ(Backup):
    """
    Each of two critics scores the action that the other prefers (van Hasselt 2010). One critic is its own other.

    :param temperature: If given, the bonus of ``LogSumExp`` is added
    """

    temperature: float | None = None

    def q_values(self, scores: np.ndarray) -> np.ndarray:
        preferred = scores[::-1].argmax(2)
        return np.take_along_axis(scores, preferred[..., None], 2).mean((0, 2))

    def bonus(self, scores: np.ndarray) -> np.ndarray | float:
        return 0.0 if self.temperature is None else LogSumExp(self.temperature).bonus(scores)


@dataclass(frozen=True)
class TwinMinimum(Backup):
    """
    The lowest of the critics' Q(s', a'), as in TD3 and SAC.

    :param entropy_bonus: -α log π(a' | s') for each row
    """

    entropy_bonus: np.ndarray | float = 0.0

    def q_values(self, scores: np.ndarray) -> np.ndarray:
        return scores.min(0)[:, 0]

    def bonus(self, scores: np.ndarray) -> np.ndarray | float:
        return self.entropy_bonus


def _mean_critic(scores: np.ndarray) -> np.ndarray:
    return scores[0] if len(scores) == 1 else scores.mean(0)
