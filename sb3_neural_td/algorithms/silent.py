"""What PPO and A2C choose where the script is silent. They do so only for a plain actor on vectors, where it was measured."""

import math

import numpy as np
from gymnasium import spaces

from sb3_neural_td.defaults import ON_POLICY


def ppo_steps(n_envs: int, batch_size: int | None, stock: int) -> int:
    """The shortest rollout that is long enough and holds whole mini-batches, if that is shorter than ``stock``."""
    if not batch_size:
        return stock
    least = max(ON_POLICY.ppo_fewest_steps, ON_POLICY.ppo_batches * batch_size / n_envs)
    multiple = batch_size // math.gcd(batch_size, n_envs)
    return min(multiple * math.ceil(least / multiple), stock)


def ppo_clip_range(n_rows: int, stock: float) -> float:
    """:param n_rows: What the actor has learned from since its random start"""
    return stock + ON_POLICY.clip_excess * math.exp(-n_rows / ON_POLICY.clip_fade)


def a2c_steps(n_envs: int) -> int:
    return max(ON_POLICY.a2c_fewest_steps, math.ceil(ON_POLICY.a2c_rows / n_envs))


def first_noise(action_space: spaces.Space) -> dict[str, float]:
    """The policy's argument that keeps most of the first actions within their bounds, if stock's noise would not."""
    if not isinstance(action_space, spaces.Box):
        return {}
    spread = ON_POLICY.noise_share * float(np.abs([action_space.low, action_space.high]).max())
    return {"log_std_init": math.log(spread)} if 0 < spread < 1 else {}
