"""The link between a policy, which sees what ``VecNormalize`` gives it, and its critic, which works in raw units."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_neural_td.acting.normalization import can_undo, find_normalizer


class Units(nn.Module):
    """
    A copy of ``VecNormalize``'s statistics that is saved with the policy. Without that wrapper it changes nothing.

    Because the critic stays in raw units, the drift of these statistics does not disturb it.
    """

    reward_scale: th.Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__()
        parts = dict(observation_space.items()) if isinstance(observation_space, spaces.Dict) else {None: observation_space}
        boxes = {key: part for key, part in parts.items() if isinstance(part, spaces.Box) and part.dtype != np.uint8}
        self.names = {key: f"moments_{i}" for i, key in enumerate(boxes)}
        for key, box in boxes.items():  # the mean, the spread and the clip of each entry
            self.register_buffer(self.names[key], th.zeros(3, *box.shape, dtype=th.float64))
        self.register_buffer("reward_scale", th.ones(()))
        #: The keys that are normalised; None stands for an observation that is not a dict
        self.keys: list[str | None] = []
        self.register_load_state_dict_post_hook(_find_keys)

    def follow(self, env: Any) -> None:
        """Copy the present statistics of the env's ``VecNormalize``."""
        normalizer = find_normalizer(env)
        scales_rewards = normalizer is not None and normalizer.norm_reward
        self.reward_scale.fill_(float(normalizer.unnormalize_reward(np.ones(()))) if normalizer and scales_rewards else 1.0)
        statistics: Any = normalizer.obs_rms if normalizer and can_undo(normalizer, env) else {}
        statistics = statistics if isinstance(statistics, dict) else {None: statistics}
        self.keys = [key for key in self.names if key in statistics]
        for key, name in self.names.items():
            if normalizer and key in statistics:
                mean, variance = statistics[key].mean, statistics[key].var + normalizer.epsilon
                moments = np.stack([mean, np.sqrt(variance), np.full_like(mean, normalizer.clip_obs)])
                getattr(self, name).copy_(th.as_tensor(moments))
            else:
                getattr(self, name).zero_()

    def _apply_to(self, observations: Any, function: Callable[..., Any]) -> Any:
        if not self.keys:
            return observations
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key in self.keys:
            moments = getattr(self, self.names[key])
            parts[key] = function(parts[key], *(moments if isinstance(parts[key], th.Tensor) else moments.cpu().numpy()))
        return parts.get(None, parts)

    def raw(self, observations: Any) -> Any:
        """From what the policy sees to the env's units, for arrays or tensors."""
        return self._apply_to(observations, lambda x, mean, spread, _: x * spread + mean)

    def normalize_obs(self, observations: Any) -> Any:
        """From the env's units to what the policy sees."""
        return self._apply_to(observations, lambda x, mean, spread, clip: ((x - mean) / spread).clip(-clip, clip))


def _find_keys(units: Any, _: Any) -> None:
    units.keys = [key for key, name in units.names.items() if getattr(units, name)[1].any()]
