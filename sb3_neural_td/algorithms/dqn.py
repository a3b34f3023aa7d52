"""DQN on a Neural TD critic."""

from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn import policies as stock

from sb3_neural_td.algorithms.off_policy import OffPolicyMixin, ReplayPolicy
from sb3_neural_td.core.kernel import backups
from sb3_neural_td.core.options import checked
from sb3_neural_td.defaults import Use
from sb3_neural_td.encoding.arrays import tree_map


class QScores(th.nn.Module):
    """One score per action, shape (n, actions), for observations and in the reward units that the algorithm sees."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.critic, self.units, self.n_actions = policy.critic, policy.units, int(policy.action_space.n)

    def forward(self, obs: Any) -> th.Tensor:
        repeated = tree_map(lambda part: part.repeat_interleave(self.n_actions, 0), self.units.raw(obs))
        first = next(iter(repeated.values())) if isinstance(repeated, dict) else repeated
        actions = th.arange(first.shape[0], device=first.device) % self.n_actions
        return self.critic(repeated, actions).reshape(-1, self.n_actions) / self.units.reward_scale


class DQNMixin(ReplayPolicy):
    """
    Replaces the networks of a ``DQNPolicy``.

    :param temperature: If given, soft Q-learning: the backup is T log Σ exp(Q / T) and actions are drawn in proportion to
        exp(Q / T). T is in the env's reward units.
    """

    def __init__(self, *args: Any, temperature: float | None = None, **kwargs: Any) -> None:
        self.temperature = None if temperature is None else checked("temperature", temperature)
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "q_net", QScores(self))  # a view, not a submodule, so that the weights are saved once

    def _build(self, lr_schedule: Any) -> None:
        if type(self).make_q_net is not stock.DQNPolicy.make_q_net:
            raise ValueError(
                "This policy has its own make_q_net, which the critic would replace: use stable_baselines3.DQN for it"
            )
        self.build_critics()

    def _plan_critics(self) -> tuple[Use, int | None]:
        return "dqn", None

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"temperature": self.temperature}

    @property
    def device(self) -> th.device:
        return self.critic.device

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode

    def forward(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        return self._choose(self.q_net(obs) * self.units.reward_scale, deterministic)

    def _predict(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        return self._choose(th.as_tensor(self.critic.action_values(self.units.raw(obs))), deterministic)

    def _choose(self, scores: th.Tensor, deterministic: bool) -> th.Tensor:
        if deterministic or self.temperature is None:
            return scores.argmax(1)
        return th.multinomial((scores / self.temperature).softmax(1), 1)[:, 0]


class NeuralTDDQNPolicy(DQNMixin, stock.DQNPolicy):
    """DQN's "MlpPolicy" with a Neural TD critic."""


class NeuralTDDQNCnnPolicy(DQNMixin, stock.CnnPolicy):
    """DQN's "CnnPolicy" with a Neural TD critic."""


class NeuralTDDQNMultiInputPolicy(DQNMixin, stock.MultiInputPolicy):
    """DQN's "MultiInputPolicy" with a Neural TD critic."""


class DQN(OffPolicyMixin, sb3.DQN):
    """SB3's DQN, learning by double neural Q-learning with no target network. It takes the stock arguments."""

    policy: Any
    policy_mixin = DQNMixin
    stock_policy = stock.DQNPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDDQNPolicy,
        "CnnPolicy": NeuralTDDQNCnnPolicy,
        "MultiInputPolicy": NeuralTDDQNMultiInputPolicy,
    }

    def _create_aliases(self) -> None:
        # It has no parameters, so SB3's copy to the target does nothing.
        self.q_net = self.q_net_target = self.policy.q_net

    def _next_values(self, next_observations: Any) -> tuple[np.ndarray, Any]:
        """Double Q-learning: each critic scores the action that the other prefers."""
        scores = np.stack([critic.action_values(next_observations) for critic in self.policy.critics])
        values = np.take_along_axis(scores, scores[::-1].argmax(2)[..., None], 2).mean((0, 2))
        if self.policy.temperature is None:
            return values, 0.0
        mean = scores.mean(0)
        return values, backups(mean, np.zeros((len(mean), 0), np.float32), 1 / self.policy.temperature) - mean.max(1)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._fit_critics(gradient_steps)
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
