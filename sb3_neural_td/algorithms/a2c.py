"""A2C with the Neural TD critic."""

import math

import stable_baselines3 as sb3

from sb3_neural_td.algorithms.silent import ChoosesSettings

#: Where the script is silent, a rollout holds so many rows, and at least so many steps of each env
ROLLOUT_ROWS = 128
FEWEST_STEPS = 16
LEARNING_RATE = 1.5e-3


class A2C(ChoosesSettings, sb3.A2C):
    """
    SB3's A2C with a Neural TD critic. It takes the stock arguments, and keeps each one that you give.

    Where you give none, it chooses ``gae_lambda`` from the data, and for a plain actor on vectors also ``log_std_init`` and
    ``n_steps``, with the ``learning_rate`` and ``normalize_advantage`` that suit that rollout. ``policy_kwargs`` and
    ``model.critic`` are as in :class:`PPO`.
    """

    def _settings(self) -> dict[str, object]:
        """The longer rollout and the longer step suit only each other, so a script that gives either keeps stock's other."""
        if not (self._is_free("n_steps") and self._is_free("learning_rate")):
            return {}
        return {
            "n_steps": max(FEWEST_STEPS, math.ceil(ROLLOUT_ROWS / self.n_envs)),
            "learning_rate": LEARNING_RATE,
            "normalize_advantage": True,
        }

    def _setup_model(self) -> None:
        super()._setup_model()
        # A policy does not know its algorithm, so it has built a critic with the common defaults.
        self.policy.critic = self.policy.new_critic(self.critic.action_space, use="a2c").to(self.device)
        self._link_critics()
