"""The policies of SAC, TD3 and DDPG: SB3's actors beside Neural TD critics."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from sb3_neural_td.algorithms.actors import StandardFeatures
from sb3_neural_td.algorithms.adam import fuse
from sb3_neural_td.algorithms.critic_view import CriticView
from sb3_neural_td.algorithms.off_policy import ReplayPolicy
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.defaults import Use


class ActorMixin(ReplayPolicy):
    """Replaces the critics and the target networks of a ``SACPolicy`` or a ``TD3Policy``."""

    actor: sac.Actor | td3.Actor
    action_space: spaces.Box
    critic_kwargs: dict[str, Any]  # the stock policy's, for its own critics

    def _build(self, lr_schedule: Schedule) -> None:
        """The class that this is mixed with builds its networks first, so that a user's own actor and optimizer stay."""
        self.refuse_own("make_critic", sac.SACPolicy if isinstance(self, sac.SACPolicy) else td3.TD3Policy)
        super()._build(lr_schedule)  # type: ignore[misc]
        for name in ("critic", "critic_target", "actor_target"):
            self._modules.pop(name, None)
        fuse(self.actor.optimizer)
        if isinstance(self.actor.features_extractor, StandardFeatures):
            self.actor.features_extractor.mark_fresh(self.actor)
        self.build_critics()

    @property
    def critic(self) -> NeuralTDCritic:  # type: ignore[override]
        """The first critic. Calling it is as in SB3, and gives a tuple with the ``q_values`` of each critic."""
        held = th.nn.Module.__getattr__(self, "critic")
        if not isinstance(held, NeuralTDCritic):
            return held  # type: ignore[return-value]  # SB3's own, while it builds the policy
        view = vars(self).get("_view")
        if view is None or view.viewed is not held:
            view = vars(self)["_view"] = CriticView(self)
        return view

    def _plan_critics(self) -> tuple[Use, int | None]:
        return "sac" if isinstance(self, sac.SACPolicy) else "td3", self.critic_kwargs["n_critics"]

    def q_values(self, obs: PyTorchObs, actions: th.Tensor, n_critics: int | None = None) -> th.Tensor:
        """
        Q(s, a) according to each critic, differentiable in both inputs.

        :param obs: A batch of n observations as the actor sees them: normalised under ``VecNormalize``
        :param actions: Shape (n, action size), scaled to [-1, 1]
        :param n_critics: How many of the critics to ask; all by default
        :return: Shape (n, number of critics), in the reward units that the algorithm sees
        """
        low = actions.new_tensor(self.action_space.low).flatten()
        high = actions.new_tensor(self.action_space.high).flatten()
        raw = self.units.raw(obs)
        env_actions = low + (actions + 1) / 2 * (high - low)
        return th.stack([critic(raw, env_actions) for critic in self.critics[:n_critics]], 1) / self.units.reward_scale

    def set_training_mode(self, mode: bool) -> None:
        if mode != self.actor.training:
            self.actor.set_training_mode(mode)
        self.training = mode


class NeuralTDSACPolicy(ActorMixin, sac.SACPolicy):  # type: ignore[misc]
    """SAC's "MlpPolicy" with Neural TD critics. The other policies of SAC, TD3 and DDPG have the same members."""


class NeuralTDSACCnnPolicy(ActorMixin, sac.CnnPolicy):  # type: ignore[misc]
    """SAC's "CnnPolicy" with Neural TD critics."""


class NeuralTDSACMultiInputPolicy(ActorMixin, sac.MultiInputPolicy):  # type: ignore[misc]
    """SAC's "MultiInputPolicy" with Neural TD critics."""


class NeuralTDTD3Policy(ActorMixin, td3.TD3Policy):  # type: ignore[misc]
    """TD3's and DDPG's "MlpPolicy" with Neural TD critics."""


class NeuralTDTD3CnnPolicy(ActorMixin, td3.CnnPolicy):  # type: ignore[misc]
    """TD3's and DDPG's "CnnPolicy" with Neural TD critics."""


class NeuralTDTD3MultiInputPolicy(ActorMixin, td3.MultiInputPolicy):  # type: ignore[misc]
    """TD3's and DDPG's "MultiInputPolicy" with Neural TD critics."""
