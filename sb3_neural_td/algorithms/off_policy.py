"""What DQN, SAC, TD3 and DDPG share: critics that fit themselves from SB3's replay buffer."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from sb3_neural_td.algorithms.base import NeuralTDAlgorithm, WithCritic
from sb3_neural_td.algorithms.callback import log_report
from sb3_neural_td.defaults import DQN_CRITICS, Use
from sb3_neural_td.encoding.arrays import as_array, check_finite, extremes, named_leaves
from sb3_neural_td.encoding.spaces import arrange

#: Replay rows backed up at a time
BATCH = 1024
#: The average of the weights spans ``averaging`` times this share of the work so far, but of so many steps at least and
#: at most. It is short at first so that values travel fast, and longer later so that they are less noisy.
MEMORY_SHARE, MIN_MEMORY, MAX_MEMORY = 0.02, 30, 400
#: Steps between two checks of the scales, once as many have passed
CHECK_EVERY = 1000
#: The rows of such a check, in batches
CHECK_BATCHES = 8


class ReplayPolicy(WithCritic):
    """A mixin for an off-policy policy: Q critics, and no target network."""

    def __getattr__(self, name: str) -> Any:
        if name in ("q_net_target", "critic_target", "actor_target"):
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
        twins = [
            self.new_critic(self.action_space, i, use) for i in range(1, n_critics or DQN_CRITICS[self.critic.options.network])
        ]
        self.twins = th.nn.ModuleList(twins)

    @property
    def critics(self) -> list[Any]:
        return [self.critic, *self.twins]

    def observed(self, observations: Any) -> list[np.ndarray]:
        """The arrays that the critics read, from a batch of raw observations."""
        return [as_array(part, "observations") for part in arrange(self.critic.observation_space, observations)]


class OffPolicyMixin(NeuralTDAlgorithm):
    """
    Replaces the critic's part of ``train``: draw replay rows, back them up with the averaged weights, one update a row.

    The work follows the env's steps and the critic's ``updates_per_step``, not ``gradient_steps`` or ``batch_size``.
    """

    replay_buffer: Any
    _fitted_at = 0
    _owed = 0.0
    _check_at = 1
    _reward_range = (0.0, 0.0)

    @abstractmethod
    def _next_values(self, next_observations: Any) -> tuple[np.ndarray, Any]:
        """The backup at tensors of raw observations, in raw units: a part that is some Q(s', a'), and an entropy bonus."""

    def _env_actions(self, actions: np.ndarray) -> np.ndarray:
        """From the replay buffer's units to the env's."""
        return actions

    def _store_transition(self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any) -> None:
        finals = [infos[i].get("terminal_observation") for i in np.flatnonzero(dones)]
        for name, tree in [
            ("rewards", reward),
            ("observations", new_obs),
            *(("final observation", final) for final in finals),
        ]:
            for label, leaf in named_leaves(tree, f"At step {self.num_timesteps}, the env's {name}"):
                check_finite(np.atleast_1d(leaf), label)
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)

    def _backed_up(self, n_rows: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Random rows of the replay buffer in raw units, and their targets."""
        rows: ReplayBufferSamples = self.replay_buffer.sample(n_rows)
        rewards, dones, actions = (tensor.cpu().numpy() for tensor in (rows.rewards, rows.dones, rows.actions))
        discounts = self.gamma if getattr(rows, "discounts", None) is None else rows.discounts.cpu().numpy()  # type: ignore[union-attr]
        if normalizer := self._vec_normalize_env:  # keep its clip
            rewards = normalizer.unnormalize_reward(normalizer.normalize_reward(rewards))
        with th.no_grad():
            values, bonus = self._next_values(rows.next_observations)
        discounts = ((1 - dones) * discounts)[:, 0]
        rewards = rewards[:, 0] + discounts * bonus
        check_finite(rewards, "The replay buffer's rewards")
        # No true value is beyond the extreme rewards' sums. The scales follow the targets, so this keeps the ball meaningful.
        low, high = self._reward_range = extremes(rewards, *self._reward_range, *self.critic.reward_range)
        horizon = 1 / max(1 - self.gamma, 1 / self.replay_buffer.buffer_size)
        targets = rewards + discounts * values.clip(low * horizon, high * horizon)
        return [*self.policy.observed(rows.observations), self._env_actions(actions)], targets

    def _fit_critics(self, gradient_steps: int) -> None:
        """Do the work owed for the steps since the last call, or for ``gradient_steps`` steps if there were none."""
        critics, options = self.policy.critics, self.critic.options
        self.policy.units.follow(self.env)
        self._share_gamma()
        new_steps = min(self.num_timesteps - self._fitted_at, self.replay_buffer.size() * self.n_envs)
        self._fitted_at = self.num_timesteps
        self._owed += (new_steps if new_steps > 0 else gradient_steps) * options.updates_per_step
        size = options.batch_size or BATCH
        while self._owed > 0:
            self._owed -= size
            if (done := self.critic.n_updates) >= self._check_at:
                parts, targets = self._backed_up(CHECK_BATCHES * size)
                for critic in critics:
                    critic.scales.follow(parts, targets, len(targets))
                self._check_at = self.critic.n_updates + min(done, CHECK_EVERY * options.updates_per_step)
            parts, targets = self._backed_up(size)
            span = np.clip(MEMORY_SHARE * done / options.updates_per_step, MIN_MEMORY, MAX_MEMORY) * options.updates_per_step
            for critic in critics:
                report = critic.scales.regress(parts, targets, span)
            log_report(self.logger, report, self.critic.n_updates)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, tensors = super()._get_torch_save_params()
        return [name for name in state_dicts if name not in ("critic.optimizer", "policy.optimizer")], tensors
