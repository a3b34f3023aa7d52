"""SAC, TD3 and DDPG: SB3's actors on Neural TD critics."""

import copy
import io
import math
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from sb3_neural_td.algorithms.actors import CompiledActor, NormalizedReLU, StandardFeatures
from sb3_neural_td.algorithms.adam import descend
from sb3_neural_td.algorithms.continuous_policies import (
    ActorMixin,
    NeuralTDSACCnnPolicy,
    NeuralTDSACMultiInputPolicy,
    NeuralTDSACPolicy,
    NeuralTDTD3CnnPolicy,
    NeuralTDTD3MultiInputPolicy,
    NeuralTDTD3Policy,
)
from sb3_neural_td.algorithms.off_policy import OffPolicyMixin
from sb3_neural_td.algorithms.squashing import SquashedDraw, saturation_loss
from sb3_neural_td.core.backups import Backup
from sb3_neural_td.data.scaled_actions import mark_scaled
from sb3_neural_td.defaults import ACTOR, REPLAY, STEPS_PER_GRADIENT_STEP
from sb3_neural_td.encoding.arrays import Tree
from sb3_neural_td.training.replay import Task
from sb3_neural_td.training.replay_rows import ReplayRows

__all__ = [  # saved models name their policy's class by this module
    "DDPG",
    "SAC",
    "TD3",
    "ActorMixin",
    "NeuralTDSACCnnPolicy",
    "NeuralTDSACMultiInputPolicy",
    "NeuralTDSACPolicy",
    "NeuralTDTD3CnnPolicy",
    "NeuralTDTD3MultiInputPolicy",
    "NeuralTDTD3Policy",
]

#: So that three thirds of a step make one
ROUNDING = 1e-9


class ContinuousMixin(OffPolicyMixin):
    """
    The critics train themselves, then the actor climbs them. Subclasses say how a' is drawn and what the actor's loss is.

    A plain actor runs on the compiled kernel. Any other runs in torch, so each subclass has its loss in both forms.
    """

    policy: ActorMixin
    actor: sac.Actor | td3.Actor
    action_space: spaces.Box
    policy_mixin = ActorMixin
    steps_per_gradient_step = STEPS_PER_GRADIENT_STEP["sac"]
    policy_delay = 1
    #: Actor's steps that were earned and not yet taken
    _actor_owed = 0.0
    _compiled: CompiledActor | None = None

    @property
    def actor_target(self) -> sac.Actor | td3.Actor:
        """A copy of the actor as it is now. There is no target actor, so writing to this does nothing."""
        return copy.deepcopy(self.actor)

    def _create_aliases(self) -> None:
        self.actor = self.policy.actor
        self.critic = self.policy.critic
        self.critic_target = self.policy.critic  # it has no parameters, so a copy to it does nothing

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_compiled"]

    def _takes_default_actor(self) -> bool:
        """A policy class or an extractor of the user's own, images and gSDE keep SB3's defaults."""
        stock_classes = [base for ours in self.policy_aliases.values() for base in (ours, *ours.__bases__)]
        return (
            self.policy_class in stock_classes
            and StandardFeatures.suits(self.observation_space)
            and not self.policy_kwargs.keys() & {"features_extractor_class", "features_extractor_kwargs"}
            and not self.use_sde
        )

    def _default_policy_kwargs(self) -> dict[str, Any]:
        if not self._takes_default_actor():
            return {}
        return {"net_arch": list(ACTOR.layers), "activation_fn": NormalizedReLU, "features_extractor_class": StandardFeatures}

    def _default_arguments(self) -> dict[str, tuple[object, object]]:
        """For each argument that has another default with the default actor: SB3's, and ours."""
        return {"batch_size": (256, ACTOR.batch_size)}

    def _setup_model(self) -> None:
        if not self._from_file and self._takes_default_actor():
            for name, (stock_default, ours) in self._default_arguments().items():
                if self._is_silent_on(name, stock_default):
                    setattr(self, name, ours)
        super()._setup_model()
        mark_scaled(self.replay_buffer)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As in SB3."""
        super().load_replay_buffer(path, truncate_last_traj)
        mark_scaled(self.replay_buffer)

    def _compiled_actor(self) -> CompiledActor | None:
        if self._compiled is None or not self._compiled.is_current(self.actor):
            self._compiled = CompiledActor.of(self.actor)
        return self._compiled

    @abstractmethod
    def _compiled_actions(self, heads: np.ndarray) -> np.ndarray:
        """The policy's actions in [-1, 1]."""

    @abstractmethod
    def _next_actions(self, observations: Tree) -> tuple[np.ndarray, np.ndarray | float]:
        """a' in [-1, 1] for observations as the actor sees them, and a bonus to add to its value."""

    @abstractmethod
    def _actor_loss(self, observations: PyTorchObs) -> th.Tensor: ...

    @abstractmethod
    def _actor_slopes(self, raw: Tree, heads: np.ndarray) -> tuple[float, np.ndarray]:
        """``_actor_loss`` from the compiled actor's outputs, and the slopes of each row's loss in them."""

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's, on the compiled actor unless a script has its own way to predict."""
        plain = (
            type(self.policy) in self.policy_aliases.values()
            and getattr(self.predict, "__func__", None) is sb3.SAC.predict
            and not vars(self.policy).keys() & {"predict", "_predict"}
        )
        actor = self._compiled_actor() if plain and self.num_timesteps >= learning_starts else None
        if actor is None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        scaled = self._compiled_actions(actor.heads(actor.features(self._last_obs))).reshape(-1, *self.action_space.shape)
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        return self.policy.unscale_action(actions.reshape(-1, *self.action_space.shape))

    def _task(self) -> Task:
        return Task(self._parts, self._score, self.gamma, self._trace_length())

    def _score(self, next_observations: Tree) -> tuple[np.ndarray, Backup]:
        units = self.policy.units
        actions, bonus = self._next_actions(units.normalize_obs(next_observations))
        parts = [*self.policy.observed(next_observations), self._env_actions(actions)]
        return self.trainer.score_actions(parts, bonus * units.reward_scale.item())

    def _lowest_critic(self, raw: Tree, actions: np.ndarray, n_critics: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The lowest Q at actions in [-1, 1], and its gradient in them, in the algorithm's units."""
        values, slopes = self.trainer.action_slopes([*self.policy.observed(raw), self._env_actions(actions)], n_critics)
        lowest = values.argmin(0), np.arange(len(actions))
        scale = self.policy.units.reward_scale.item()
        half_range = (self.action_space.high - self.action_space.low).ravel() / 2
        return values[lowest] / scale, slopes[lowest] * (half_range / scale)

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.actor.optimizer]

    def _is_frozen(self) -> bool:
        return not any(weights.requires_grad for weights in self.actor.parameters())

    def _follow_inputs(self, rows: ReplayRows) -> None:
        """Renew the actor's statistics, unless the script holds the actor still."""
        extractor = self.actor.features_extractor
        first_layer_learns = next(self.actor.parameters()).requires_grad and self.lr_schedule(self._current_progress_remaining)
        if isinstance(extractor, StandardFeatures) and first_layer_learns:
            sample = rows.draw_observations(REPLAY.slide_rows, self.trainer.schedule.actor_rng())
            extractor.follow(self.policy.units.normalize_obs(sample), self.actor)

    def _count_actor_steps(self, gradient_steps: int, n_new: float, pace: float) -> int:
        """``gradient_steps`` if the script set it, and otherwise one step for every few env steps."""
        if self._is_silent_on("gradient_steps", 1) and gradient_steps == 1 and self.policy_defaults:
            earned = n_new / (self.policy_delay if "policy_delay" in (self.given_arguments or ()) else ACTOR.delay)
            together = ACTOR.steps_together
        else:
            earned = gradient_steps / self.policy_delay
            together = 1
        self._actor_owed += earned * pace
        n_steps = together * math.floor(self._actor_owed / together + ROUNDING)
        self._actor_owed -= n_steps
        return n_steps

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """
        Do the critics' work for the env steps since the last call, and then train the actor.

        :param gradient_steps: As in SB3, it sets the number of the actor's steps. If there were no new env steps, as when
            you call this by hand, the critics do the work of this many.
        :param batch_size: The number of observations in each of the actor's steps
        """
        rows = self._rows()
        schedule = self.trainer.schedule
        work = self._plan_work(gradient_steps)
        pace = schedule.pace(rows)
        n_checks = schedule.n_checks
        self._train_critics(rows, work)
        if schedule.n_checks > n_checks and pace == 1:
            self._follow_inputs(rows)
        self._update_learning_rate(self._optimizers())
        n_actor_steps = self._count_actor_steps(gradient_steps, work.n_steps, pace)
        if n_actor_steps:
            rng = schedule.actor_rng()
            compiled = self._compiled_actor()
            for _ in range(n_actor_steps):
                loss = self._train_actor(rows.draw_observations(batch_size, rng), compiled)
                self.logger.record_mean("train/actor_loss", loss)
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _train_actor(self, raw: Tree, compiled: CompiledActor | None) -> float:
        """Take one step at arrays of raw observations, and return the loss."""
        seen = self.policy.units.normalize_obs(raw)
        if compiled is not None:
            features = compiled.features(seen)
            value, slopes = self._actor_slopes(raw, compiled.heads(features))
            compiled.descend(features, slopes)
            return value
        self.policy.set_training_mode(True)
        loss = self._actor_loss(obs_as_tensor(seen, self.device))
        if not self._is_frozen():
            self.actor.optimizer.zero_grad()
            loss.backward()
            self.actor.optimizer.step()
        return loss.item()


class SAC(ContinuousMixin, sb3.SAC):  # type: ignore[misc]
    """
    SB3's SAC with twin Neural TD critics and no target network.

    It takes the stock arguments. ``learning_rate``, ``batch_size`` and ``net_arch`` apply to the actor alone, and have other
    defaults than in SB3. ``tau`` and ``target_update_interval`` have no effect.

    :param policy_kwargs: It may also hold ``critic_kwargs``, a dict of options for :class:`NeuralTDCritic`.
    """

    policy: ActorMixin  # type: ignore[assignment]
    actor: sac.Actor
    stock_policy = sac.SACPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDSACPolicy,
        "CnnPolicy": NeuralTDSACCnnPolicy,
        "MultiInputPolicy": NeuralTDSACMultiInputPolicy,
    }

    def _default_arguments(self) -> dict[str, tuple[object, object]]:
        return super()._default_arguments() | {
            "learning_rate": (3e-4, ACTOR.learning_rate),
            "target_entropy": ("auto", ACTOR.entropy_per_action * math.prod(self.action_space.shape)),
        }

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return super()._optimizers() + ([self.ent_coef_optimizer] if self.ent_coef_optimizer else [])

    def _entropy_coefficient(self) -> float:
        return self.ent_coef_tensor.item() if self.log_ent_coef is None else math.exp(self.log_ent_coef.item())

    def _tune_entropy(self, log_prob: float) -> float:
        """Take the coefficient's step for a mean log-probability, and return the coefficient from before it."""
        coefficient = self._entropy_coefficient()
        self.logger.record("train/ent_coef", coefficient)
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:
            slope = -(log_prob + float(self.target_entropy))
            self.logger.record("train/ent_coef_loss", slope * self.log_ent_coef.item())
            if self.log_ent_coef.requires_grad:
                descend(self.ent_coef_optimizer, [self.log_ent_coef], [np.full(1, slope, np.float32)])
        return coefficient

    def _sample(self, observations: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        if self.use_sde:
            self.actor.reset_noise()
        actions, log_prob = self.actor.action_log_prob(observations)
        # The distribution keeps its last tensors, and a policy that holds a graph cannot be copied.
        vars(self.actor.action_dist).update(distribution=None, gaussian_actions=None)
        return actions, log_prob

    def _compiled_actions(self, heads: np.ndarray) -> np.ndarray:
        return SquashedDraw(heads).actions

    def _next_actions(self, observations: Tree) -> tuple[np.ndarray, np.ndarray | float]:
        compiled = self._compiled_actor()
        if compiled is not None:
            draw = SquashedDraw(compiled.heads(compiled.features(observations)))
            return draw.actions, -self._entropy_coefficient() * draw.log_prob()
        with th.no_grad():
            actions, log_prob = self._sample(obs_as_tensor(observations, self.device))
        return actions.cpu().numpy(), -self._entropy_coefficient() * log_prob.cpu().numpy()

    def _actor_loss(self, observations: PyTorchObs) -> th.Tensor:
        actions, log_prob = self._sample(observations)
        coefficient = self._tune_entropy(log_prob.mean().item())
        return (coefficient * log_prob - self.policy.q_values(observations, actions).amin(1)).mean()

    def _actor_slopes(self, raw: Tree, heads: np.ndarray) -> tuple[float, np.ndarray]:
        draw = SquashedDraw(heads)
        log_prob = float(draw.log_prob().mean())
        coefficient = self._tune_entropy(log_prob)
        values, slopes = self._lowest_critic(raw, draw.actions)
        return coefficient * log_prob - float(values.mean()), draw.slopes(coefficient, -slopes)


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

    def _compiled_actions(self, heads: np.ndarray) -> np.ndarray:
        return np.tanh(heads)

    def _next_actions(self, observations: Tree) -> tuple[np.ndarray, np.ndarray | float]:
        compiled = self._compiled_actor()
        if compiled is not None:
            actions = np.tanh(compiled.heads(compiled.features(observations)))
        else:
            with th.no_grad():
                actions = self.actor(obs_as_tensor(observations, self.device)).cpu().numpy()
        noise = self.target_policy_noise * th.randn(actions.shape).numpy()
        return (actions + noise.clip(-self.target_noise_clip, self.target_noise_clip)).clip(-1, 1), 0.0

    def _value_scale(self) -> float:
        return self.critic.value_scale / self.policy.units.reward_scale.item()

    def _actor_loss(self, observations: PyTorchObs) -> th.Tensor:
        *_, last = self.actor.modules()
        inputs: list[th.Tensor] = []
        with last.register_forward_pre_hook(lambda _, given: inputs.extend(given)):
            loss = -self.policy.q_values(observations, self.actor(observations), n_critics=1).mean()
        if isinstance(last, th.nn.Tanh) and inputs:  # a user's own actor may end otherwise
            loss = loss + saturation_loss(inputs[-1], self._value_scale())[0]
        return loss

    def _actor_slopes(self, raw: Tree, heads: np.ndarray) -> tuple[float, np.ndarray]:
        actions = np.tanh(heads)
        values, slopes = self._lowest_critic(raw, actions, n_critics=1)
        penalty, pull = saturation_loss(heads, self._value_scale())
        return float(penalty - values.mean()), pull - slopes * (1 - actions**2)


class TD3(DeterministicMixin, sb3.TD3):  # type: ignore[misc]
    """SB3's TD3 with twin Neural TD critics and no target networks. It treats the stock arguments as :class:`SAC` does."""

    policy: ActorMixin  # type: ignore[assignment]


class DDPG(DeterministicMixin, sb3.DDPG):  # type: ignore[misc]
    """SB3's DDPG with one Neural TD critic and no target networks. It treats the stock arguments as :class:`SAC` does."""

    policy: ActorMixin  # type: ignore[assignment]
