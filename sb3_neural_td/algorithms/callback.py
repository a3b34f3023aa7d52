"""The callback that feeds an on-policy critic."""

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_neural_td.acting.policies import refuse_recurrent
from sb3_neural_td.algorithms.feeder import CriticFeeder, Step
from sb3_neural_td.algorithms.policies import ActorCriticMixin, uncompiled
from sb3_neural_td.algorithms.rollout import CriticBuffer, link


class NeuralTDCallback(BaseCallback):
    """
    Trains the critic of a ``NeuralTDPolicy`` on each rollout, and fills in the rollout's values and advantages.

    This package's ``PPO`` and ``A2C`` add it themselves. Pass it to ``learn`` if you use a stock class. The critic learns in
    the env's raw units, and the buffer's values, of shape ``(n_steps, n_envs)``, are in the units that the algorithm sees.
    Short rollouts gather until the critic has 128 rows to learn from.

    Its place among other callbacks does not matter. The critic learns the rewards that reach the rollout buffer, and the
    advantages are real before any ``on_rollout_end``. A bonus that is added to the buffer there is learned as a reward.
    """

    model: OnPolicyAlgorithm

    def _init_callback(self) -> None:
        refuse_recurrent(self.model)
        policy = uncompiled(self.model.policy)
        if not isinstance(policy, ActorCriticMixin):
            raise ValueError(f"NeuralTDCallback needs a NeuralTDPolicy, but the model has a {type(policy).__name__}")
        link(self.model.rollout_buffer, CriticFeeder(self.model, policy))
        if policy.keeps_head and hasattr(self.model, "clip_range_vf"):
            self.model.clip_range_vf = None  # clipped around the critic's values, the stock network would get no gradient

    @property
    def feeder(self) -> CriticFeeder:
        """It is the buffer's, so that a second ``NeuralTDCallback`` changes nothing."""
        if not isinstance(self.model.rollout_buffer, CriticBuffer):  # another callback has replaced it
            self._init_callback()
        return vars(self.model.rollout_buffer)["feeder"]

    def _on_rollout_start(self) -> None:
        self.feeder.open_rollout()

    def _on_step(self) -> bool:
        self.feeder.step = Step(
            actions=self.locals.get("clipped_actions", self.locals["actions"]),
            new_obs=self.locals["new_obs"],
            rewards=np.array(self.locals["rewards"]),  # SB3 goes on to change them in place
            dones=self.locals["dones"],
            infos=self.locals["infos"],
        )
        return True

    def _on_training_end(self) -> None:
        feeder = self.feeder
        feeder.learn_bonus()
        feeder.learn_waiting_rows()
        if feeder.step is not None:  # stopped in mid-rollout, where SB3 would resume from the observation before the last
            self.model._last_obs = feeder.step.new_obs
            self.model._last_episode_starts = feeder.step.dones
            feeder.step = None
        feeder.policy.set_training_mode(False)
