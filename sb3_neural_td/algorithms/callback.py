"""The callback that feeds an on-policy critic."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import obs_as_tensor

from sb3_neural_td.acting.buffer import SarsaBuffer
from sb3_neural_td.acting.normalization import can_undo, find_normalizer, find_normalizers, raw_infos, raw_observations
from sb3_neural_td.acting.policies import BatchPolicy, refuse_recurrent
from sb3_neural_td.algorithms.policies import ActorCriticMixin
from sb3_neural_td.core.learner import Report
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import concatenate, n_rows, take


def log_report(logger: Logger, report: Report, n_updates: int) -> None:
    for name in ("td_error", "explained_variance", "distance", "bound_fraction"):
        logger.record(f"critic/{name}", getattr(report, name))
    logger.record("critic/n_updates", n_updates)


def feeds_critic(callback: Any) -> bool:
    """Whether ``callback`` is a ``NeuralTDCallback`` or a list with one inside."""
    children = callback.callbacks if isinstance(callback, CallbackList) else callback if isinstance(callback, list) else []
    return isinstance(callback, NeuralTDCallback) or any(map(feeds_critic, children))


class _AtRolloutEnd(BaseCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self.function = function

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.function()


class NeuralTDCallback(BaseCallback):
    """
    Records each rollout, trains the critic of a ``NeuralTDPolicy`` on it, and fills in its values and advantages.

    Among other callbacks it goes last at each step, to see the rewards that they edit, and first at the end of a
    rollout, so that they see real advantages. A bonus that they then add to the buffer is learned as a reward.
    """

    model: Any

    def _init_callback(self) -> None:
        refuse_recurrent(self.model)
        self.policy = getattr(self.model.policy, "_orig_mod", self.model.policy)  # under torch.compile
        if not isinstance(self.policy, ActorCriticMixin):
            raise ValueError(f"NeuralTDCallback needs a NeuralTDPolicy, but the model has a {type(self.policy).__name__}")
        env, actor = self.model.env, None
        self.normalizer = find_normalizer(env)
        self.undo = self.normalizer if can_undo(self.normalizer, env.observation_space) else None
        if self.policy.critic_type == "Q":
            actor = BatchPolicy(self.policy, env.observation_space, env.action_space, False, self.policy.units.normalize_obs)
        self.buffer = SarsaBuffer(env, actor)
        self.n_left, self.expects_bonus, self.last = 0, False, _AtRolloutEnd(self._learn_bonus)

    def _take_place(self, callback: Any, first: bool) -> None:
        if isinstance(callback, CallbackList):
            # A new list, because the old one is being walked.
            callback.callbacks = sorted(callback.callbacks, key=feeds_critic, reverse=first)
            self._take_place(callback.callbacks[0 if first else -1], first)

    def _raw(self, observations: Any) -> Any:
        """The env's latest observations, as they were before ``VecNormalize``."""
        return raw_observations(self.undo, observations) if self.undo else observations

    def _on_training_start(self) -> None:
        self._step_back()
        self.policy.trains_head = self.policy.keeps_head
        if self.policy.keeps_head and hasattr(self.model, "clip_range_vf"):
            self.model.clip_range_vf = None  # clipped around the critic's values, the stock network would get no gradient

    def _on_rollout_start(self) -> None:
        self.buffer.reset()
        self.observations = self._raw(self.model._last_obs)
        self.n_left, self.policy.defer_values = self.model.rollout_buffer.buffer_size, True

    def _on_step(self) -> bool:
        observations, rewards, dones, infos = (self.locals[name] for name in ("new_obs", "rewards", "dones", "infos"))
        for normalizer in find_normalizers(self.model.env):
            rewards = normalizer.unnormalize_reward(rewards)
        if self.undo:
            observations, infos = self._raw(observations), raw_infos(self.undo, infos, dones)
        actions = self.locals.get("clipped_actions", self.locals["actions"])
        self.buffer.add(self.observations, actions, (observations, rewards, dones, infos))
        self.observations, self.n_left = observations, self.n_left - 1
        self.policy.defer_values = self.n_left > 0
        if not self.n_left:
            self._take_place(root := self.locals["callback"], first=True)
            if isinstance(root, CallbackList):
                root.callbacks.append(self.last)
        return True

    def _on_rollout_end(self) -> None:
        self._step_back()
        self.policy.critic.gamma, self.policy.unfed = self.model.gamma, 0
        self.policy.units.follow(self.model.env)
        self.data, rollout = self.buffer.get(), self.model.rollout_buffer
        if not self.expects_bonus:
            self._update(self.data)
        self._fill_in(self.data)
        self.written = rollout.rewards.copy(), rollout.returns.copy()

    def _step_back(self) -> None:
        if isinstance(root := self.locals["callback"], CallbackList):
            root.callbacks = [callback for callback in root.callbacks if not isinstance(callback, _AtRolloutEnd)]
        self._take_place(root, first=False)

    def _update(self, data: Transitions) -> None:
        log_report(self.logger, self.policy.critic.update(data), self.policy.critic.n_updates)

    def _learn_bonus(self) -> None:
        """Once another callback has added to the buffer's rewards or returns, the critic waits for it in each rollout."""
        rollout = self.model.rollout_buffer
        bonus = rollout.rewards - self.written[0]
        bonus = (bonus if bonus.any() else rollout.returns - self.written[1]).ravel()
        if self.expects_bonus:
            self._update(replace(self.data, rewards=self.data.rewards + bonus * float(self.policy.units.reward_scale)))
        self.expects_bonus |= bool(bonus.any())

    def _on_training_end(self) -> None:
        self._step_back()
        self.policy.defer_values = self.policy.trains_head = False
        if len(self.buffer):  # stopped in mid-rollout, where SB3 would resume from the observation before the last
            self.model._last_obs, self.model._last_episode_starts = self.locals["new_obs"], self.locals["dones"]

    def _values(self, observations: Any) -> np.ndarray:
        """V in raw units, for raw observations."""
        if self.policy.critic_type == "V":
            return self.policy.critic.predict(observations)
        seen, size = self.policy.units.normalize_obs(observations), 512
        with th.no_grad():
            batches = [
                obs_as_tensor(take(seen, np.s_[at : at + size]), self.model.device) for at in range(0, n_rows(seen), size)
            ]
            return (
                (th.cat([self.policy.state_values(batch) for batch in batches]) * self.policy.units.reward_scale)
                .cpu()
                .numpy()[:, 0]
            )

    def _fill_in(self, data: Transitions) -> None:
        """Write values, rewards and time-limit bootstraps, all in the present reward scale, and let SB3 compute GAE."""
        rollout, n, scale = self.model.rollout_buffer, len(data), float(self.policy.units.reward_scale)
        cut = np.flatnonzero(data.truncated)
        ends = np.concatenate([cut, np.arange(n - rollout.n_envs, n)])
        values = self._values(concatenate([data.observations, take(data.next_observations, ends)])) / scale
        rewards = data.rewards / scale
        rewards[cut] += self.model.gamma * values[n : n + len(cut)]
        rollout.values[:], rollout.rewards[:] = (array.reshape(-1, rollout.n_envs) for array in (values[:n], rewards))
        last_values = th.as_tensor(values[-rollout.n_envs :], dtype=th.float32)
        rollout.compute_returns_and_advantage(last_values=last_values, dones=self.locals["dones"])
