"""DQN on a Neural TD critic."""

import copy
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as stock

from sb3_neural_td.algorithms.off_policy import OffPolicyMixin, ReplayPolicy
from sb3_neural_td.core.options import checked
from sb3_neural_td.defaults import STEPS_PER_GRADIENT_STEP, Use
from sb3_neural_td.encoding.arrays import leaves, tree_map
from sb3_neural_td.training.replay import Task


class QScores(th.nn.Module):
    """
    One score per action, shape (n, actions), for observations and in the reward units that the algorithm sees.

    It is a view of the policy's critic. Its ``parameters`` are all the critic's state, so that copying them copies it.
    """

    def __init__(self, policy: DQNMixin) -> None:
        super().__init__()
        assert isinstance(policy.action_space, spaces.Discrete)
        self.critic = policy.critic
        self.units = policy.units
        self.n_actions = int(policy.action_space.n)
        self.temperature = policy.temperature

    def parameters(self, recurse: bool = True) -> Iterator[th.nn.Parameter]:
        return iter(self.state_dict(keep_vars=True).values())

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        repeated = tree_map(lambda part: part.repeat_interleave(self.n_actions, 0), self.units.raw(obs))
        first = leaves(repeated)[0]
        actions = th.arange(first.shape[0], device=first.device) % self.n_actions
        return self.critic(repeated, actions).reshape(-1, self.n_actions) / self.units.reward_scale

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        if th.compiler.is_compiling() or th.jit.is_tracing():
            scores = self(observation) * self.units.reward_scale
        else:
            scores = th.as_tensor(self.critic.action_values(self.units.raw(observation)), device=self.critic.device)
        if deterministic or self.temperature is None:
            return scores.argmax(1)
        return th.multinomial((scores / self.temperature).softmax(1), 1)[:, 0]

    def save(self, path: object) -> None:
        raise NotImplementedError("q_net is only a view of the critic: use model.policy.save or model.critic.save")

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode


class DQNMixin(ReplayPolicy):
    """
    Replaces the networks of a ``DQNPolicy``.

    :param temperature: If given, soft Q-learning: the backup is T log Σ exp(Q / T) and actions are drawn in proportion to
        exp(Q / T). T is in the env's reward units.
    """

    def __init__(self, *args: Any, temperature: float | None = None, **kwargs: Any) -> None:
        self.temperature = None if temperature is None else checked("temperature", temperature)
        super().__init__(*args, **kwargs)

    @property
    def q_net(self) -> QScores:
        """A view, not a submodule, so that the weights are saved once."""
        view = vars(self).get("_view")
        if view is None or view.critic is not self.critic or view.temperature != self.temperature:
            view = vars(self)["_view"] = QScores(self)
        return view

    def _build(self, lr_schedule: Schedule) -> None:
        self.refuse_own("make_q_net", stock.DQNPolicy)
        if super()._build.__func__ is not stock.DQNPolicy._build:  # type: ignore[misc]
            raise ValueError("This policy has its own _build, which the critic would replace: use stable_baselines3 for it")
        self.build_critics()

    def _plan_critics(self) -> tuple[Use, int | None]:
        return "dqn", None

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"temperature": self.temperature}

    @property
    def device(self) -> th.device:
        return self.critic.device

    def parameters(self, recurse: bool = True) -> Iterator[th.nn.Parameter]:
        """All the critics' state, so that copying or blending parameters works as with stock. None has a gradient."""
        return iter(self.state_dict(keep_vars=True).values())

    def load_from_vector(self, vector: np.ndarray) -> None:
        """As in SB3, but each tensor keeps its dtype."""
        tensors = list(self.parameters())
        for tensor, part in zip(tensors, th.as_tensor(vector).split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.reshape(tensor.shape))

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode


class NeuralTDDQNPolicy(DQNMixin, stock.DQNPolicy):  # type: ignore[misc]
    """DQN's "MlpPolicy" with a Neural TD critic."""


class NeuralTDDQNCnnPolicy(DQNMixin, stock.CnnPolicy):  # type: ignore[misc]
    """DQN's "CnnPolicy" with a Neural TD critic."""


class NeuralTDDQNMultiInputPolicy(DQNMixin, stock.MultiInputPolicy):  # type: ignore[misc]
    """DQN's "MultiInputPolicy" with a Neural TD critic."""


class DQN(OffPolicyMixin, sb3.DQN):
    """
    SB3's DQN with Neural TD critics, which learn by double Q-learning and need no target network.

    It takes the stock arguments. ``learning_rate``, ``batch_size``, ``tau``, ``target_update_interval``, ``max_grad_norm``
    and ``net_arch`` have no effect, because the critics train themselves.

    :param policy_kwargs: It may also hold ``critic_kwargs``, a dict of options for :class:`NeuralTDCritic`, and a
        ``temperature`` in raw reward units, which turns on soft Q-learning.
    """

    policy: DQNMixin  # type: ignore[assignment]
    policy_mixin = DQNMixin
    stock_policy = stock.DQNPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDDQNPolicy,
        "CnnPolicy": NeuralTDDQNCnnPolicy,
        "MultiInputPolicy": NeuralTDDQNMultiInputPolicy,
    }
    steps_per_gradient_step = STEPS_PER_GRADIENT_STEP["dqn"]

    @property
    def q_net(self) -> QScores:  # type: ignore[override]
        """
        A module that gives Q for every action, shape (n, number of actions), from tensors of n observations.

        As in SB3, observations and values are in the units that the algorithm sees: normalised under ``VecNormalize``.
        """
        return self.policy.q_net

    @property
    def q_net_target(self) -> QScores:  # type: ignore[override]
        """A copy of ``q_net`` as it is now. The averaged weights do a target network's job, so writing to it does nothing."""
        return copy.deepcopy(self.q_net)

    def _create_aliases(self) -> None:
        """Both are properties."""

    def _on_step(self) -> None:
        """SB3's, without the copy to the target network."""
        self._n_calls += 1
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _task(self) -> Task:
        return self.trainer.greedy_task(self._parts, self.gamma, self._trace_length(), self.policy.temperature)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """
        Do the critics' work for the env steps since the last call.

        :param gradient_steps: If there were no such steps, as when you call this by hand, do the work of this many
        :param batch_size: Not used
        """
        self._train_critics(self._rows(), self._plan_work(gradient_steps))
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
