"""``model.critic`` of SAC, TD3 and DDPG, which scripts call as they call SB3's ``ContinuousCritic``."""

from typing import TYPE_CHECKING

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_neural_td.critic import NeuralTDCritic

if TYPE_CHECKING:
    from sb3_neural_td.algorithms.continuous_policies import ActorMixin


class CriticView(NeuralTDCritic):
    """A policy's first critic in all but its call, which is SB3's. The two share every attribute."""

    __slots__ = ("_policy", "viewed")  # outside the shared attributes, so that neither becomes a submodule of the critic
    _policy: "ActorMixin"
    viewed: NeuralTDCritic

    def __init__(self, policy: "ActorMixin") -> None:
        self.__setstate__((policy, policy.critics[0]))

    def __getstate__(self) -> tuple["ActorMixin", NeuralTDCritic]:
        return self._policy, self.viewed

    def __setstate__(self, state: tuple["ActorMixin", NeuralTDCritic]) -> None:
        policy, viewed = state
        object.__setattr__(self, "_policy", policy)
        object.__setattr__(self, "viewed", viewed)
        object.__setattr__(self, "__dict__", vars(viewed))

    def forward(self, obs: PyTorchObs, actions: th.Tensor) -> tuple[th.Tensor, ...]:  # type: ignore[override]
        """The policy's ``q_values``, as one (n, 1) tensor for each critic."""
        return self._policy.q_values(obs, actions).split(1, dim=1)

    def q1_forward(self, obs: PyTorchObs, actions: th.Tensor) -> th.Tensor:
        """The first of those."""
        return self._policy.q_values(obs, actions, n_critics=1)
