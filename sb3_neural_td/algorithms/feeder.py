"""From the steps of SB3's on-policy loop to the critic's rows, and from the critic to the rollout's values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_neural_td.acting.buffer import SarsaBuffer
from sb3_neural_td.acting.normalization import (
    Info,
    Observations,
    can_undo,
    find_normalizer,
    find_normalizers,
    raw_infos,
    raw_observations,
    reward_scale,
)
from sb3_neural_td.acting.policies import BatchPolicy
from sb3_neural_td.algorithms.policies import ActorCriticMixin
from sb3_neural_td.core.learner import Report
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import check_finite, concatenate, take, tree_map


def log_report(logger: Logger, report: Report, n_updates: int) -> None:
    for name in ("td_error", "explained_variance", "distance", "bound_fraction"):
        logger.record(f"critic/{name}", getattr(report, name))
    logger.record("critic/n_updates", n_updates)


class Step(NamedTuple):
    """What SB3's loop knows of a step, and does not give its buffer."""

    actions: np.ndarray
    new_obs: Observations
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[Info]


@dataclass
class Rollout:
    """A full rollout: its rows in raw units, and what was written to the buffer, each (steps, envs)."""

    data: Transitions
    values: np.ndarray
    rewards: np.ndarray
    last_values: np.ndarray
    #: The critic has yet to learn from it, with the bonus that others will add
    waits_for_bonus: bool
    returns: np.ndarray | None = None


class CriticFeeder:
    """Serves one call of ``learn``. ``NeuralTDCallback`` announces each step, and the ``CriticBuffer`` does the rest."""

    def __init__(self, model: OnPolicyAlgorithm, policy: ActorCriticMixin) -> None:
        self.model = model
        self.policy = policy
        #: The step that the env has made and the buffer has yet to get
        self.step: Step | None = None
        #: The rollout that the buffer holds, once it is full
        self.rollout: Rollout | None = None
        #: Someone has added to a full buffer's rewards or returns, and is taken to do so each time
        self.expects_bonus = False
        #: For each recorded step, what its rewards were divided by
        self.reward_scales: list[float] = []
        if model.env is not None:
            self.open_rollout()

    def open_rollout(self) -> None:
        """Look at the env anew, because a callback may have replaced or reset it."""
        env = self.model.env
        assert env is not None
        self.normalizers = find_normalizers(env)
        normalizer = find_normalizer(env)
        self.undone = normalizer if can_undo(normalizer, env.observation_space) else None
        actor = None
        if self.policy.critic_type == "Q":
            actor = BatchPolicy(
                self.policy, self.policy.observation_space, env.action_space, normalize=self.policy.units.normalize_obs
            )
        self.steps = SarsaBuffer(env, actor)
        self.reward_scales = []
        self._observe(self.model._last_obs)

    def _observe(self, seen: Observations | None) -> None:
        """Keep the observations on which the policy acts next: as it sees them, and a copy in raw units."""
        self.seen = seen
        self.raw = tree_map(np.array, seen) if self.undone is None or seen is None else raw_observations(self.undone, seen)

    def record(self, observations: Observations, rewards: np.ndarray) -> np.ndarray:
        """Make rows of the announced step, and return its rewards without SB3's bootstraps."""
        step = self.step
        if step is None:  # the buffer is being filled by hand
            return rewards
        self.step = None
        if observations is not self.seen:  # a callback has reset the env
            self._observe(observations)
        before = self.raw
        self._observe(step.new_obs)
        infos = step.infos if self.undone is None else raw_infos(self.undone, step.infos, step.dones)
        scale = reward_scale(self.normalizers)
        raw_rewards = step.rewards.astype(np.float64) * scale if self.normalizers else step.rewards.astype(np.float32)
        row = self.steps.add(before, step.actions, (self.raw, raw_rewards, step.dones, infos))
        self.reward_scales.append(scale)
        return self._without_bootstraps(rewards, step, row["truncated"]) if row["truncated"].any() else rewards

    def _without_bootstraps(self, rewards: np.ndarray, step: Step, truncated: np.ndarray) -> np.ndarray:
        """Since the step was announced, SB3 has added γ V(final observation), and later callbacks may have added more."""
        rewards = np.array(rewards, dtype=np.float64)
        bootstrapped = step.rewards.copy()
        for i in np.flatnonzero(truncated):
            final = step.infos[i].get("terminal_observation")
            if final is None or rewards[i] == step.rewards[i]:
                continue
            with th.no_grad():
                bootstrapped[i] += self.model.gamma * self.policy.predict_values(self.policy.obs_to_tensor(final)[0])[0]
            rewards[i] = step.rewards[i] + (rewards[i] - bootstrapped[i])
        return rewards.astype(np.float32)

    def has_steps(self) -> bool:
        return bool(self.reward_scales)

    def _rows(self) -> Transitions:
        """The recorded steps, with the rewards and the ends of episodes that the buffer now holds."""
        buffer = self.model.rollout_buffer
        data = self.steps.get()
        if len(data) != buffer.rewards.size:
            raise ValueError(
                f"The rollout buffer has {buffer.rewards.size} rows for {len(data)} steps: the critic needs one for each"
            )
        rewards = buffer.rewards * np.array(self.reward_scales)[:, None]
        self.reward_scales = []
        ended = np.append(buffer.episode_starts[1:] != 0, np.zeros(buffer.n_envs, bool))
        # In place, because new Transitions would check all the rows again.
        check_finite(rewards.ravel(), "The rollout buffer's rewards")
        data.rewards[:] = rewards.ravel()
        data.terminated[ended & ~data.truncated] = True
        return data

    def _update(self, data: Transitions) -> None:
        critic = self.policy.critic
        critic.gamma = self.model.gamma
        log_report(self.model.logger, critic.update(data), critic.n_updates)

    def learn(self) -> Rollout:
        """Train the critic on the full buffer. Give values, and rewards with bootstraps, in the present reward scale."""
        self.policy.units.follow(self.model.env)
        data = self._rows()
        if not self.expects_bonus:
            self._update(data)
        n_envs = self.model.rollout_buffer.n_envs
        scale = float(self.policy.units.reward_scale)
        cut = np.flatnonzero(data.truncated)
        ends = np.concatenate([cut, np.arange(len(data) - n_envs, len(data))])
        all_values = self.policy.raw_values(concatenate([data.observations, take(data.next_observations, ends)])) / scale
        values, cut_values, last_values = np.split(all_values, [len(data), len(data) + len(cut)])
        rewards = data.rewards / scale
        rewards[cut] += self.model.gamma * cut_values
        rewards = rewards.astype(np.float32).reshape(-1, n_envs)
        self.rollout = Rollout(data, values.reshape(-1, n_envs), rewards, last_values, self.expects_bonus)
        return self.rollout

    def learn_from_buffer(self) -> None:
        """Train the critic on a buffer that a script has filled itself. Its values and advantages stay, as in stock."""
        buffer = self.model.rollout_buffer
        units = self.policy.units
        if self.model.env is not None:
            units.follow(self.model.env)
        seen = Transitions.from_rollout_buffer(buffer)
        data = replace(
            seen,
            observations=units.raw(seen.observations),
            next_observations=units.raw(seen.next_observations),
            rewards=seen.rewards * float(units.reward_scale),
        )
        self._update(data)
        self.rollout = Rollout(data, buffer.values, buffer.rewards.copy(), np.zeros(0), waits_for_bonus=False)

    def _bonus(self, rollout: Rollout) -> np.ndarray:
        """What was added to the full buffer's rewards, or else to its returns."""
        buffer = self.model.rollout_buffer
        bonus = buffer.rewards.reshape(rollout.rewards.shape) - rollout.rewards
        if bonus.any() or rollout.returns is None:
            return bonus
        # For mini-batches SB3 lays the returns out env by env.
        returns = buffer.returns.reshape(buffer.n_envs, -1).T if buffer.generator_ready else buffer.returns
        return returns - rollout.returns

    def learn_bonus(self) -> None:
        """Once the actor has trained, learn from the rollout if that was put off."""
        rollout = self.rollout
        if rollout is None:
            return
        bonus = self._bonus(rollout).ravel() * float(self.policy.units.reward_scale)
        self.expects_bonus |= bool(bonus.any())
        if rollout.waits_for_bonus:
            rollout.waits_for_bonus = False
            self._update(replace(rollout.data, rewards=rollout.data.rewards + bonus))

    def close_rollout(self) -> None:
        """The buffer is about to be emptied."""
        self.learn_bonus()
        self.rollout = None
