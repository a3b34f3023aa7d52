"""SAC, TD3 and DDPG: SB3's actors on Neural TD critics."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from sb3_neural_td.algorithms.off_policy import OffPolicyMixin, ReplayPolicy
from sb3_neural_td.defaults import Use

#: A young critic has a clear slope at once, and would drive a deterministic actor's tanh to where it has no gradient left.
#: So inputs of the tanh beyond this one, which gives 0.987, are pulled back, with this weight in units of the values' spread.
SATURATED, PULL = 2.5, 0.01


class ActorMixin(ReplayPolicy):
    """Replaces the critics and the target networks of a ``SACPolicy`` or a ``TD3Policy``."""

    critic_kwargs: dict[str, Any]  # the stock policy's, for its own critics

    def _build(self, lr_schedule: Any) -> None:
        self.actor = self.make_actor()
        self.actor.optimizer = self.new_optimizer(self.actor, lr_schedule(1))
        self.build_critics()

    def _plan_critics(self) -> tuple[Use, int | None]:
        return "sac" if isinstance(self, sac.SACPolicy) else "td3", self.critic_kwargs["n_critics"]

    def q_values(self, obs: Any, actions: th.Tensor, n_critics: int | None = None) -> th.Tensor:
        """Shape (n, critics), in the algorithm's units: observations as the actor sees them, and actions in [-1, 1]."""
        low, high = (actions.new_tensor(bound).flatten() for bound in (self.action_space.low, self.action_space.high))
        raw, actions = self.units.raw(obs), low + (actions + 1) / 2 * (high - low)
        return th.stack([critic(raw, actions) for critic in self.critics[:n_critics]], 1) / self.units.reward_scale

    def set_training_mode(self, mode: bool) -> None:
        if mode != self.actor.training:
            self.actor.set_training_mode(mode)
        self.training = mode


class NeuralTDSACPolicy(ActorMixin, sac.SACPolicy):
    """SAC's "MlpPolicy" with Neural TD critics."""


class NeuralTDSACCnnPolicy(ActorMixin, sac.CnnPolicy):
    """SAC's "CnnPolicy" with Neural TD critics."""


class NeuralTDSACMultiInputPolicy(ActorMixin, sac.MultiInputPolicy):
    """SAC's "MultiInputPolicy" with Neural TD critics."""


class NeuralTDTD3Policy(ActorMixin, td3.TD3Policy):
    """TD3's and DDPG's "MlpPolicy" with Neural TD critics."""


class NeuralTDTD3CnnPolicy(ActorMixin, td3.CnnPolicy):
    """TD3's and DDPG's "CnnPolicy" with Neural TD critics."""


class NeuralTDTD3MultiInputPolicy(ActorMixin, td3.MultiInputPolicy):
    """TD3's and DDPG's "MultiInputPolicy" with Neural TD critics."""


class ContinuousMixin(OffPolicyMixin):
    """The critics fit themselves, then the actor climbs them. Subclasses say how a' is drawn and what the actor's loss is."""

    policy_mixin = ActorMixin
    policy_delay = 1
    critic_target: Any

    def _create_aliases(self) -> None:
        # SB3 looks for batch-norm statistics under the targets' names.
        self.actor = self.actor_target = self.policy.actor
        self.critic = self.critic_target = self.policy.critic

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "actor_target"]

    @abstractmethod
    def _next_actions(self, observations: Any) -> tuple[th.Tensor, Any]:
        """a' in [-1, 1], and a bonus to add to its value."""

    @abstractmethod
    def _actor_loss(self, observations: Any) -> th.Tensor: ...

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        return self.policy.unscale_action(actions.reshape(-1, *self.policy.action_space.shape))

    def _next_values(self, next_observations: Any) -> tuple[np.ndarray, Any]:
        units = self.policy.units
        actions, bonus = self._next_actions(units.normalize_obs(next_observations))
        parts = [*self.policy.observed(next_observations), self._env_actions(actions.cpu().numpy())]
        return np.min([critic.values(parts) for critic in self.policy.critics], 0), (bonus * units.reward_scale).cpu().numpy()

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.actor.optimizer]

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self._fit_critics(gradient_steps)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self._optimizers())
        for _ in range(gradient_steps):
            self._n_updates += 1
            if self._n_updates % self.policy_delay == 0:
                loss = self._actor_loss(self.replay_buffer.sample(batch_size, env=self._vec_normalize_env).observations)
                _descend(self.actor.optimizer, loss)
                self.logger.record_mean("train/actor_loss", loss.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def _descend(optimizer: th.optim.Optimizer, loss: th.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class SAC(ContinuousMixin, sb3.SAC):
    """SB3's SAC with twin Neural TD critics and no target network. It takes the stock arguments."""

    policy: Any
    stock_policy = sac.SACPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDSACPolicy,
        "CnnPolicy": NeuralTDSACCnnPolicy,
        "MultiInputPolicy": NeuralTDSACMultiInputPolicy,
    }

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return super()._optimizers() + ([self.ent_coef_optimizer] if self.ent_coef_optimizer else [])

    def _entropy_coefficient(self) -> th.Tensor:
        return self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()

    def _sample(self, observations: Any) -> tuple[th.Tensor, th.Tensor]:
        if self.use_sde:
            self.actor.reset_noise()
        return self.actor.action_log_prob(observations)

    def _next_actions(self, observations: Any) -> tuple[th.Tensor, Any]:
        actions, log_prob = self._sample(observations)
        return actions, -self._entropy_coefficient() * log_prob

    def _actor_loss(self, observations: Any) -> th.Tensor:
        """Also takes the entropy coefficient's step, which uses the same draws."""
        (actions, log_prob), coefficient = self._sample(observations), self._entropy_coefficient()
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:
            loss = -self.log_ent_coef.sum() * (log_prob.mean().item() + float(self.target_entropy))
            _descend(self.ent_coef_optimizer, loss)
            self.logger.record("train/ent_coef_loss", loss.item())
        self.logger.record("train/ent_coef", coefficient.item())
        return (coefficient * log_prob - self.policy.q_values(observations, actions).amin(1)).mean()


class DeterministicMixin(ContinuousMixin):
    """What TD3 and DDPG share. DDPG is TD3 with one critic, no delay and no smoothing."""

    stock_policy = td3.TD3Policy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDTD3Policy,
        "CnnPolicy": NeuralTDTD3CnnPolicy,
        "MultiInputPolicy": NeuralTDTD3MultiInputPolicy,
    }
    target_policy_noise: float
    target_noise_clip: float

    def _next_actions(self, observations: Any) -> tuple[th.Tensor, Any]:
        actions = self.actor(observations)
        noise = (self.target_policy_noise * th.randn_like(actions)).clamp(-self.target_noise_clip, self.target_noise_clip)
        return (actions + noise).clamp(-1, 1), 0.0

    def _actor_loss(self, observations: Any) -> th.Tensor:
        *_, last = self.actor.modules()
        inputs: list[th.Tensor] = []
        with last.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
            loss = -self.policy.q_values(observations, self.actor(observations), n_critics=1).mean()
        if isinstance(last, th.nn.Tanh) and inputs:  # a user's own actor may end otherwise
            scale = self.critic.value_scale / self.policy.units.reward_scale
            loss = loss + PULL * scale * (inputs[-1].abs() - SATURATED).relu().square().mean()
        return loss


class TD3(DeterministicMixin, sb3.TD3):
    """SB3's TD3 with twin Neural TD critics and no target networks. It takes the stock arguments."""


class DDPG(DeterministicMixin, sb3.DDPG):
    """SB3's DDPG with a Neural TD critic and no target networks. It takes the stock arguments."""
