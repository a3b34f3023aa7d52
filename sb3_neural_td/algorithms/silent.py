"""What PPO and A2C choose where the script is silent. They do so only for a plain actor on vectors, where it was measured."""

import math
from abc import abstractmethod

import numpy as np
from gymnasium import spaces

from sb3_neural_td.algorithms.base import PolicyKwargs
from sb3_neural_td.algorithms.on_policy import OnPolicyMixin
from sb3_neural_td.encoding.spaces import is_image, subspaces

#: The first standard deviation of a Box action, as a share of its largest bound
NOISE_SHARE = 0.55


def first_noise(action_space: spaces.Space) -> dict[str, float]:
    """The policy's argument that keeps most of the first actions within their bounds, if stock's noise would not."""
    if not isinstance(action_space, spaces.Box):
        return {}
    spread = NOISE_SHARE * float(np.abs([action_space.low, action_space.high]).max())
    return {"log_std_init": math.log(spread)} if 0 < spread < 1 else {}


class ChoosesSettings(OnPolicyMixin):
    """Where the script is silent, a new model with a plain actor on vectors takes the settings that measure best."""

    def _has_plain_actor(self) -> bool:
        own_parts = self.use_sde or "features_extractor_class" in self.policy_kwargs
        return self._has_default_policy() and not own_parts and not any(map(is_image, subspaces(self.observation_space)))

    @abstractmethod
    def _settings(self) -> dict[str, object]:
        """Our value of each argument that we choose."""

    def _default_policy_kwargs(self) -> PolicyKwargs:
        return first_noise(self.action_space) if self._has_plain_actor() else {}

    def _setup_model(self) -> None:
        if not self._from_file and self._has_plain_actor():
            vars(self).update({name: value for name, value in self._settings().items() if self._is_free(name)})
        super()._setup_model()
