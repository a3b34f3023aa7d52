"""What DQN, SAC, TD3 and DDPG share: critics that train themselves from SB3's replay buffer."""

import io
import os
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.algorithms.base import NeuralTDAlgorithm
from sb3_neural_td.algorithms.feeder import log_report
from sb3_neural_td.algorithms.with_critic import WithCritic
from sb3_neural_td.critic import NeuralTDCritic
from sb3_neural_td.defaults import DQN_CRITICS, REPLAY, Use
from sb3_neural_td.encoding.arrays import Tree, check_finite, named_leaves
from sb3_neural_td.encoding.spaces import arrange
from sb3_neural_td.storage.files import atomic_write
from sb3_neural_td.trainer import ReplayTrainer
from sb3_neural_td.training.replay import Task
from sb3_neural_td.training.replay_rows import Batch, ReplayRows, buffer_rows


class Work(NamedTuple):
    """A call of ``train`` does the work of ``n_steps`` env steps, and ``n_new`` were taken since the last call."""

    n_steps: float
    n_new: int


class ReplayPolicy(WithCritic):
    """A mixin for an off-policy policy: Q critics, and no target network."""

    twins: th.nn.ModuleList

    def __getattr__(self, name: str) -> Any:
        if name in ("q_net_target", "critic_target", "actor_target") and name not in self._modules:
            raise AttributeError(
                f"A Neural TD policy has no {name}: use the algorithm from sb3_neural_td, also to load a model"
            )
        return super().__getattr__(name)

    @abstractmethod
    def _plan_critics(self) -> tuple[Use, int | None]:
        """Whose defaults the critics take, and how many to build. None is as many as DQN has by default."""

    def build_critics(self) -> None:
        use, n_critics = self._plan_critics()
        self.critic = self.new_critic(self.action_space, use=use)
        indices = range(1, n_critics or DQN_CRITICS[self.critic.options.network])
        self.twins = th.nn.ModuleList(self.new_critic(self.action_space, index, use) for index in indices)

    @property
    def critics(self) -> list[NeuralTDCritic]:
        """All the Q critics. Each works in the env's raw units."""
        return [self._modules["critic"], *self.twins]  # type: ignore[list-item]

    def observed(self, observations: Tree) -> list[np.ndarray]:
        """The arrays that the critics read, from a batch of raw observations."""
        return arrange(self.critics[0].observation_space, observations)

    def refuse_own(self, method: str, stock: type) -> None:
        """Raise if the user's class has its own way to make a network that the critics replace."""
        if getattr(type(self), method) is not getattr(stock, method):
            raise ValueError(f"This policy has its own {method}, which the critic would replace: use stable_baselines3 for it")


class OffPolicyMixin(NeuralTDAlgorithm, OffPolicyAlgorithm):
    """Replaces the critic's part of ``train`` with a ``ReplayTrainer``. Its work follows the env's steps."""

    policy: ReplayPolicy
    #: With many envs, one of SB3's gradient steps pays for so many env steps of the critic's work
    steps_per_gradient_step: ClassVar[int]
    #: ``num_timesteps`` at the last ``train``
    _trained_at = 0
    _trainer: ReplayTrainer | None = None

    def _setup_model(self) -> None:
        n_steps = self.n_steps
        gets_dict_buffer = self.replay_buffer_class is None and isinstance(self.observation_space, spaces.Dict)
        if gets_dict_buffer or self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer):
            n_steps = 1  # SB3 would refuse or warn, but the critics read the steps from a plain buffer
        with set_for_now(self, n_steps=n_steps):
            super()._setup_model()

    @property
    def trainer(self) -> ReplayTrainer:
        """The :class:`ReplayTrainer` that trains the policy's critics."""
        if self._trainer is None or list(self._trainer.critics) != self.policy.critics:
            self._trainer = ReplayTrainer.of(self.policy.critics)
        return self._trainer

    def _link_critics(self) -> None:
        super()._link_critics()
        self._trainer = None  # it holds the networks that the critics had before

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_trainer"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, tensors = super()._get_torch_save_params()
        return [name for name in state_dicts if name not in ("critic.optimizer", "policy.optimizer")], tensors

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """As in SB3, but a save that fails leaves the old file whole."""
        if not isinstance(path, str | os.PathLike):
            return super().save_replay_buffer(path)
        with atomic_write(path if Path(path).suffix else f"{path}.pkl") as file:
            super().save_replay_buffer(file)  # type: ignore[arg-type]

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Tree,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        finals = [("final observation", infos[i].get("terminal_observation")) for i in np.flatnonzero(dones)]
        for name, tree in [("rewards", reward), ("observations", new_obs), *finals]:
            for label, leaf in named_leaves(tree, f"At step {self.num_timesteps}, the env's {name}"):
                check_finite(np.atleast_1d(leaf), label)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    @abstractmethod
    def _task(self) -> Task:
        """What the critics are to learn, in raw units."""

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        """From the replay buffer's units to the env's."""
        return actions

    def _parts(self, batch: Batch) -> list[np.ndarray]:
        parts = [*self.policy.observed(batch.observations), self._env_actions(batch.actions)]
        for part in parts:
            check_finite(part, "A sample of the replay buffer's observations and actions")
        return parts

    def _trace_length(self) -> int | None:
        if isinstance(self.replay_buffer, NStepReplayBuffer):
            return self.replay_buffer.n_steps
        return None if self._is_silent_on("n_steps", 1) else self.n_steps

    def _largest_reward(self) -> float:
        """``VecNormalize``'s clip, in raw units."""
        normalizer = self._vec_normalize_env
        if normalizer is None or not normalizer.norm_reward:
            return np.inf
        return float(normalizer.unnormalize_reward(np.array(normalizer.clip_reward, np.float64)))

    def _is_work_given(self) -> bool:
        return self.policy.critic_options.get("updates_per_step") is not None

    def _plan_work(self, gradient_steps: int) -> Work:
        """Called by hand, ``train`` does the work of ``gradient_steps`` env steps."""
        since = self._trained_at if self._trained_at <= self.num_timesteps else 0
        self._trained_at = self.num_timesteps
        n_new = self.num_timesteps - max(since, self.learning_starts)
        if n_new <= 0:
            return Work(gradient_steps, n_new=0)
        if self._is_work_given():
            return Work(n_new, n_new)
        envs_sharing = min(self.n_envs, REPLAY.most_envs_sharing)
        paid_for = max(n_new / envs_sharing, gradient_steps * self.steps_per_gradient_step)
        return Work(min(n_new, paid_for), n_new)

    def _rows(self) -> ReplayRows:
        assert self.replay_buffer is not None
        rows = buffer_rows(self.replay_buffer)
        if not rows.size:
            raise ValueError("The replay buffer is empty, so there is nothing to train on")
        return rows

    def _train_critics(self, rows: ReplayRows, work: Work) -> None:
        self.policy.units.follow(self.env)
        self._share_gamma()
        schedule = self.trainer.schedule
        task = replace(self._task(), largest_reward=self._largest_reward(), spares_noise=not self._is_work_given())
        if work.n_new:
            task = replace(task, env_share=work.n_steps / work.n_new)
        elif task.n_steps is None and task.follows is None:
            task = replace(task, n_steps=1)  # the rows may be another policy's, and a longer trace would give its values
        report = schedule.train(rows, task, work.n_steps)
        if report is not None:
            log_report(self.logger, report, self.critic.n_updates)
            self.logger.record("critic/work_share", schedule.noise.work_share)
            self.logger.record("critic/n_steps", schedule.length)
