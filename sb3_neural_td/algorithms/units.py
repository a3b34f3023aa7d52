"""The link between a policy, which sees what ``VecNormalize`` gives it, and its critic, which works in raw units."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_neural_td.acting.normalization import (
    Key,
    can_undo,
    find_normalizers,
    has_own_formula,
    reward_scale,
    running_moments,
    space_parts,
)

#: An array, a tensor, or a dict of either

#: The mean, the spread and the clip that change nothing
IDENTITY = (0.0, 1.0, 1e30)


class Units(nn.Module):
    """
    A copy of ``VecNormalize``'s statistics that is saved with the policy. Without that wrapper it changes nothing.

    Because the critic stays in raw units, the drift of these statistics does not disturb it.

    :param outermost_only: Undo only the outermost ``VecNormalize``, as SB3 does for a replay buffer
    """

    reward_scale: th.Tensor
    #: It is part of the spread
    epsilon = 0.0

    def __init__(self, observation_space: spaces.Space, outermost_only: bool = False) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.outermost_only = outermost_only
        #: The name of the buffer of each part that ``VecNormalize`` can normalise
        self.names: dict[Key, str] = {}
        for index, (key, part) in enumerate(space_parts(observation_space).items()):
            # When VecNormalize takes an image it declares another space, so what is still an image is not normalised.
            if isinstance(part, spaces.Box) and not is_image_space(part):
                self.names[key] = f"statistics_{index}"
                self.register_buffer(self.names[key], _identity(part.shape))
        self.register_buffer("reward_scale", th.ones(()))
        #: The parts that are normalised
        self.keys: list[Key] = []
        self.register_load_state_dict_post_hook(Units._find_keys)

    def _statistics(self, key: Key) -> th.Tensor:
        """The mean, the spread and the clip of each entry, stacked."""
        return getattr(self, self.names[key])

    def _find_keys(self, _: object) -> None:
        stacks = {key: self._statistics(key).cpu() for key in self.names}
        self.keys = [key for key, stack in stacks.items() if not th.equal(stack, _identity(stack.shape[1:]))]

    def follow(self, env: VecEnv | None) -> None:
        """Copy the present statistics of the env's ``VecNormalize`` wrappers."""
        normalizers = find_normalizers(env)
        if not normalizers and not self.keys and self.reward_scale.item() == 1:
            return
        if self.outermost_only:
            normalizers = normalizers[:1]
        self.reward_scale.fill_(reward_scale(normalizers))
        keys = []
        normalizer = next((each for each in normalizers if each.norm_obs), None)
        if normalizer is not None and can_undo(normalizer, self.observation_space):
            if self.outermost_only and has_own_formula(normalizer):
                raise ValueError(
                    f"{type(normalizer).__name__} overrides how observations are normalised, which an off-policy critic "
                    "cannot undo: transform them in a wrapper inside a plain VecNormalize"
                )
            for key, moments in running_moments(normalizer).items():
                stack = np.empty((3, *moments.mean.shape))
                stack[0] = moments.mean
                stack[1] = np.sqrt(moments.var + normalizer.epsilon)
                stack[2] = min(normalizer.clip_obs, IDENTITY[2])
                self._statistics(key).copy_(th.from_numpy(stack))
                keys.append(key)
        for key in self.keys:
            if key not in keys:
                self._statistics(key).copy_(_identity(self._statistics(key).shape[1:]))
        self.keys[:] = keys

    def _apply_to(self, observations: Any, function: Callable[..., object]) -> Any:
        if not self.keys:
            return observations
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key in self.keys:
            stack = self._statistics(key)
            parts[key] = function(parts[key], *(stack if isinstance(parts[key], th.Tensor) else stack.cpu().numpy()))
        return parts.get(None, parts)

    def raw[Batch](self, observations: Batch) -> Batch:
        """From what the policy sees to the env's units."""
        return self._apply_to(observations, lambda x, mean, spread, _: x * spread + mean)

    def normalize_obs[Batch](self, obs: Batch) -> Batch:
        """From the env's units to what the policy sees."""
        return self._apply_to(obs, lambda x, mean, spread, clip: ((x - mean) / spread).clip(-clip, clip))

    @property
    def clip_obs(self) -> float:
        return float(self._statistics(self.keys[0])[2].max()) if self.keys else IDENTITY[2]

    @property
    def obs_rms(self) -> RunningMeanStd | dict[str, RunningMeanStd]:
        """The statistics as ``VecNormalize`` holds them."""
        found = {}
        for key in self.keys:
            mean, spread, _ = self._statistics(key).cpu().numpy()
            moments = RunningMeanStd()
            moments.mean = mean
            moments.var = spread**2
            if key is None:
                return moments
            found[key] = moments
        return found


def _identity(shape: tuple[int, ...]) -> th.Tensor:
    return th.stack([th.full(shape, value, dtype=th.float64) for value in IDENTITY])
