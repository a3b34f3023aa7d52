"""From the steps of SB3's on-policy loop to the critic's rows, and from the critic to the rollout's values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_neural_td.acting.buffer import Record, SarsaBuffer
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
from sb3_neural_td.algorithms.steps import StepLog
from sb3_neural_td.core.learner import Report
from sb3_neural_td.data.transitions import Transitions
from sb3_neural_td.encoding.arrays import check_finite, concatenate, take, tree_map
from sb3_neural_td.encoding.spaces import arrange, subspaces
from sb3_neural_td.training.credit import as_numbers, missed_by_short_trace

#: Shorter rollouts gather until they have so many rows, because each update has a fixed cost of dozens of rows
FEWEST_ROWS = 128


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

    rows: Record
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
        self.log = StepLog(policy.observation_space, model.n_envs)
        #: The rows that the critic has yet to learn from
        self.waiting: SarsaBuffer | None = None
        if model.env is not None:
            self.open_rollout()

    def open_rollout(self) -> None:
        """Look at the env anew, because a callback may have replaced or reset it."""
        env = self.model.env
        assert env is not None
        self.normalizers = find_normalizers(env)
        normalizer = find_normalizer(env)
        self.undone = normalizer if can_undo(normalizer, env.observation_space) else None
        self.log = StepLog(env.observation_space, env.num_envs)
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
        check_finite(step.rewards, "the env's rewards")
        if observations is not self.seen:  # a callback has reset the env
            self._observe(observations)
        before = self.raw
        self._observe(step.new_obs)
        self.log.add(before, np.array(step.actions), self.raw, reward_scale(self.normalizers))
        if not np.count_nonzero(step.dones):
            return rewards
        infos = step.infos if self.undone is None else raw_infos(self.undone, step.infos, step.dones)
        cut = self.log.end_episodes(step.dones, infos)
        return self._without_bootstraps(rewards, step, cut) if cut else rewards

    def _without_bootstraps(self, rewards: np.ndarray, step: Step, cut: list[int]) -> np.ndarray:
        """Since the step was announced, SB3 has added γ V(final observation), and later callbacks may have added more."""
        rewards = np.array(rewards, dtype=np.float64)
        bootstrapped = step.rewards.copy()
        for i in cut:
            final = step.infos[i].get("terminal_observation")
            if final is None or rewards[i] == step.rewards[i]:
                continue
            with th.no_grad():
                bootstrapped[i] += self.model.gamma * self.policy.predict_values(self.policy.obs_to_tensor(final)[0])[0]
            rewards[i] = step.rewards[i] + (rewards[i] - bootstrapped[i])
        return rewards.astype(np.float32)

    def has_steps(self) -> bool:
        return len(self.log) > 0

    def _rows(self) -> Record:
        """The recorded steps, with the rewards and the ends of episodes that the buffer now holds."""
        buffer = self.model.rollout_buffer
        log = self.log
        self.log = StepLog(log.observation_space, log.n_envs)
        rows = log.rows(buffer.rewards)
        check_finite(rows["rewards"], "The rollout buffer's rewards")
        ended = np.flatnonzero(buffer.episode_starts[1:])
        rows["terminated"][ended] = ~rows["truncated"][ended]
        return rows

    def _gather(self, rows: Record) -> None:
        """Train the critic once enough rows wait. A new critic has no values to give, so it does not wait."""
        if self.waiting is None:
            self.waiting = self._new_buffer()
        self.waiting.extend(rows)
        if len(self.waiting) >= FEWEST_ROWS or self.policy.critic.n_updates == 0:
            self.learn_waiting_rows()

    def _new_buffer(self) -> SarsaBuffer:
        env = self.model.env
        assert env is not None
        if self.policy.critic_type == "V":
            return SarsaBuffer(env)
        policy = self.policy
        return SarsaBuffer(
            env, BatchPolicy(policy, policy.observation_space, env.action_space, normalize=policy.units.normalize_obs)
        )

    def learn_waiting_rows(self) -> None:
        if self.waiting is not None:
            data = self.waiting.get()
            self.waiting = None
            self._update(data)

    def _update(self, data: Transitions) -> None:
        critic = self.policy.critic
        critic.gamma = self.model.gamma
        log_report(self.model.logger, critic.update(data), critic.n_updates)

    def learn(self) -> Rollout:
        """Give the critic the full buffer. Return values, and rewards with bootstraps, in the present reward scale."""
        rows = self._rows()
        self.policy.units.follow(self.model.env)
        if not self.expects_bonus:
            self._gather(rows)
        n = len(rows["rewards"])
        n_envs = self.model.rollout_buffer.n_envs
        scale = float(self.policy.units.reward_scale)
        cut = np.flatnonzero(rows["truncated"])
        ends = np.concatenate([cut, np.arange(n - n_envs, n)])
        values = self.policy.raw_values(concatenate([rows["observations"], take(rows["next_observations"], ends)])) / scale
        rewards = rows["rewards"] / scale
        rewards[cut] += self.model.gamma * values[n:-n_envs]
        rewards = rewards.astype(np.float32).reshape(-1, n_envs)
        self.rollout = Rollout(rows, values[:n].reshape(-1, n_envs), rewards, values[-n_envs:], self.expects_bonus)
        if self.gae_lambda() is not None:
            self._test_credit(self.rollout)
        return self.rollout

    def gae_lambda(self) -> float | None:
        """The one that the data calls for, or None if the buffer's own must stay."""
        is_free = getattr(self.model, "chooses_gae_lambda", False)  # a stock algorithm never does
        if not is_free or self.expects_bonus:  # the TD errors lack a bonus that is yet to be added
            return None
        return self.policy.critic.stream.credit.gae_lambda(self.model.gae_lambda)

    def _test_credit(self, rollout: Rollout) -> None:
        rows = rollout.rows
        n = rollout.values.size
        goes_on = ~(rows["terminated"] | rows["truncated"])
        discounts = self.model.gamma * goes_on
        following = np.append(rollout.values[1:], rollout.last_values)
        td_errors = rollout.rewards.ravel() + discounts * following - rollout.values.ravel()
        successors = np.arange(n) + len(rollout.last_values)
        later_errors = missed_by_short_trace(td_errors, discounts, np.where(goes_on & (successors < n), successors, -1))
        space = self.policy.observation_space
        states = as_numbers(subspaces(space), arrange(space, rows["observations"]))
        actions = as_numbers([self.policy.action_space], [rows["actions"]])
        self.policy.critic.stream.credit.observe(states, actions, later_errors)

    def learn_from_buffer(self) -> None:
        """Train the critic on a buffer that a script has filled itself. Its values and advantages stay, as in stock."""
        buffer = self.model.rollout_buffer
        units = self.policy.units
        if self.model.env is not None:
            units.follow(self.model.env)
        seen = Transitions.from_rollout_buffer(buffer, self.policy)
        data = replace(
            seen,
            observations=units.raw(seen.observations),
            next_observations=units.raw(seen.next_observations),
            rewards=seen.rewards * float(units.reward_scale),
        )
        self._update(data)
        self.rollout = Rollout(vars(data), buffer.values, buffer.rewards.copy(), np.zeros(0), waits_for_bonus=False)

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
            self._gather(rollout.rows | {"rewards": rollout.rows["rewards"] + bonus})

    def close_rollout(self) -> None:
        """The buffer is about to be emptied."""
        self.learn_bonus()
        self.rollout = None
