"""The rollout buffer that trains an on-policy critic and takes its values."""

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs, RolloutBufferSamples

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.encoding.arrays import leaves

if TYPE_CHECKING:
    from sb3_neural_td.algorithms.feeder import CriticFeeder


def stored_values(observations: PyTorchObs) -> th.Tensor | None:
    """The values of a mini-batch that came from a ``CriticBuffer``. The critic has not changed since it gave them."""
    return getattr(leaves(observations)[0], "_stored_values", None)


class CriticBuffer(RolloutBuffer):
    """
    A mixin for any rollout buffer. The critic learns the rewards that the buffer holds when it is full.

    Until then they lack SB3's bootstraps at time limits, which are added afterwards from the trained critic.
    """

    feeder: "CriticFeeder"
    #: The class that this one was mixed with
    plain_class: type[RolloutBuffer]

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        """A copy is a plain buffer, without its link to the model."""
        state = {name: value for name, value in vars(self).items() if name != "feeder"}
        return _blank, (self.plain_class,), state

    def reset(self) -> None:
        self.feeder.policy.buffer_is_full = False
        self.feeder.policy.buffer_awaits_action = True
        self.feeder.close_rollout()
        super().reset()

    def add(self, obs: np.ndarray, action: np.ndarray, reward: np.ndarray, *args: Any, **kwargs: Any) -> None:
        super().add(obs, action, self.feeder.record(obs, reward), *args, **kwargs)
        self.feeder.policy.buffer_awaits_action = True
        if self.full:
            self.feeder.policy.buffer_is_full = True

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        self.feeder.policy.buffer_is_full = False
        if not self.feeder.has_steps():  # someone computes them again, after changing the rewards
            self._compute(last_values, dones)
            return
        rollout = self.feeder.learn()
        self.values[:] = rollout.values
        self.rewards[:] = rollout.rewards
        # In place, because callbacks find this tensor in their locals.
        last_values.detach().copy_(th.as_tensor(rollout.last_values).reshape(last_values.shape))
        self._compute(last_values, dones)
        rollout.returns = self.returns.copy()

    def _compute(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        chosen = self.feeder.gae_lambda()
        if chosen is None:
            super().compute_returns_and_advantage(last_values, dones)
            return
        self.feeder.model.logger.record("train/gae_lambda", chosen)
        with set_for_now(self, gae_lambda=chosen):
            super().compute_returns_and_advantage(last_values, dones)

    def get(self, *args: Any, **kwargs: Any) -> Generator[RolloutBufferSamples]:
        for batch in super().get(*args, **kwargs):
            leaves(batch.observations)[0]._stored_values = batch.old_values
            yield batch


def _blank(buffer_class: type[RolloutBuffer]) -> RolloutBuffer:
    return object.__new__(buffer_class)


@functools.cache
def _mixed(plain_class: type[RolloutBuffer]) -> type[CriticBuffer]:
    return type(f"NeuralTD{plain_class.__name__}", (CriticBuffer, plain_class), {"plain_class": plain_class})


def link(buffer: RolloutBuffer, feeder: "CriticFeeder") -> None:
    """Make ``buffer`` a ``CriticBuffer``. It stays the same object, because a script may hold it already."""
    if not isinstance(buffer, RolloutBuffer):
        raise ValueError(f"The rollout buffer must derive from SB3's RolloutBuffer, got a {type(buffer).__name__}")
    if not isinstance(buffer, CriticBuffer):
        buffer.__class__ = _mixed(type(buffer))
    vars(buffer)["feeder"] = feeder


def feeds_critic(buffer: object) -> bool:
    """Whether the critic was given the rollout that ``buffer`` holds."""
    return isinstance(buffer, CriticBuffer) and buffer.feeder.rollout is not None
