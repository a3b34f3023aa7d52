"""PPO with the Neural TD critic."""

import math
from typing import cast

import stable_baselines3 as sb3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.ppo import ppo as stock_ppo
from torch import nn

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.algorithms.epochs import Epochs, plain_layers
from sb3_neural_td.algorithms.on_policy import OnPolicyMixin, stock_default
from sb3_neural_td.algorithms.silent import ChoosesSettings

#: Where the script is silent, the first rollouts hold so many mini-batches, and at least so many steps of each env
FIRST_BATCHES = 8
FEWEST_STEPS = 64
#: The better the actor, the more rows it takes to improve it. So the rollout doubles after so many of one length.
ROLLOUTS_PER_LENGTH = 100
#: A random actor has far to go, so the clip range starts wider by this much. The excess fades over so many rows.
CLIP_EXCESS = 0.4
CLIP_FADE = 30_000


def first_steps(n_envs: int, batch_size: int | None, stock: int) -> int:
    """The shortest rollout that is long enough and holds whole mini-batches, if that is shorter than ``stock``."""
    if not batch_size:
        return stock
    least = max(FEWEST_STEPS, FIRST_BATCHES * batch_size / n_envs)
    multiple = batch_size // math.gcd(batch_size, n_envs)
    return min(multiple * math.ceil(least / multiple), stock)


class PPO(ChoosesSettings, sb3.PPO):
    """
    SB3's PPO with a Neural TD critic. It takes the stock arguments, and keeps each one that you give.

    Where you give none, it chooses ``gae_lambda`` from the data, and for a plain actor on vectors also ``n_steps``,
    ``clip_range`` and ``log_std_init``. ``policy_kwargs`` also takes ``critic_kwargs`` and ``critic_type``, as in
    :class:`NeuralTDPolicy`. ``model.critic`` is a :class:`NeuralTDCritic` in the env's raw units.
    """

    #: The ``n_steps`` that we last chose, and how many rollouts have had it. Any other length is the script's.
    _chosen_steps: int | None = None
    _n_rollouts = 0
    #: The rows that the actor has trained on, if it is known to have begun at random
    _rows_since_random: int | None = None

    def _settings(self) -> dict[str, object]:
        self._chosen_steps = first_steps(self.n_envs, self.batch_size, stock=self.n_steps)
        return {"n_steps": self._chosen_steps}

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """SB3's. If the script leaves ``n_steps`` to us, it grows as the run goes on, up to stock's default."""
        is_usual_call = rollout_buffer is self.rollout_buffer and n_rollout_steps == self.n_steps
        if is_usual_call and self._chooses_steps():
            self._count_rollout()
            n_rollout_steps = self.n_steps
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def _chooses_steps(self) -> bool:
        is_unchanged = self.n_steps == self._chosen_steps == self.rollout_buffer.buffer_size
        return is_unchanged and not self._was_given("n_steps") and self._has_stock_buffer()

    def _count_rollout(self) -> None:
        """SB3 resets the buffer before each rollout, which gives its arrays the new size."""
        doubled = 2 * self.n_steps
        if self._n_rollouts >= ROLLOUTS_PER_LENGTH and doubled <= stock_default(type(self), "n_steps"):
            self.n_steps = self._chosen_steps = self.rollout_buffer.buffer_size = doubled
            self._n_rollouts = 0
        self._n_rollouts += 1

    def _clip_schedule(self) -> Schedule:
        """Wider than stock's at first, if the script is silent and the actor is known to have begun at random."""
        schedule = cast(Schedule, self.clip_range)
        stock = stock_default(type(self), "clip_range")
        is_silent = not self._was_given("clip_range") and schedule(0) == schedule(1) == stock
        if is_silent and self._rows_since_random is not None and self._has_plain_actor():
            return FloatSchedule(stock + CLIP_EXCESS * math.exp(-self._rows_since_random / CLIP_FADE))
        return schedule

    def _count_rows(self) -> None:
        """The count is saved with the model, which the inputs' statistics are not."""
        if self._rows_since_random is not None:
            self._rows_since_random += self.rollout_buffer.buffer_size * self.rollout_buffer.n_envs
        elif self._input_scales.was_sized:
            self._rows_since_random = self._input_scales.n_rows

    def _train_actor(self, layer: nn.Linear | None) -> None:
        self._count_rows()
        with set_for_now(self, clip_range=self._clip_schedule()):
            self._run_epochs(layer)

    def _run_epochs(self, layer: nn.Linear | None) -> None:
        """On the compiled kernel, unless a subclass, the policy or the buffer has parts that it would miss."""
        trains_as_stock = getattr(super(OnPolicyMixin, self).train, "__globals__", None) is vars(stock_ppo)
        is_stock = trains_as_stock and type(self.policy) in self.policy_aliases.values() and self._has_stock_buffer()
        layers = plain_layers(self.policy) if is_stock and self.n_epochs > 0 else None
        if layers is None:
            super()._train_actor(layer)
        else:
            Epochs(self, layers, (lambda features: features) if layer is None else self._input_scales.standardise).run()
