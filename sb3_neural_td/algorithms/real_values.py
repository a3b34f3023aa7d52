"""While it collects, an on-policy loop leaves the values out. This gives the real ones to any callback that asks."""

import functools
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch as th
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_neural_td.acting.normalization import set_for_now
from sb3_neural_td.algorithms.policies import uncompiled


@dataclass(frozen=True)
class _Deferred:
    compute: Callable[[], th.Tensor]


class _Locals(UserDict[str, Any]):
    """The loop's variables. One that is deferred is computed when it is first read."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(self.data[name], _Deferred):
            self.data[name] = self.data[name].compute()
        return self.data[name]

    def update(self, *others: Any, **named: Any) -> None:
        """SB3 calls it several times a step, and ``UserDict`` would set one entry at a time."""
        self.data.update(*others, **named)


class WithRealValues(CallbackList):
    """Callbacks for which the policy gives values, although it only acts for the loop around them."""

    model: OnPolicyAlgorithm

    def __init__(self, callbacks: list[BaseCallback], model: OnPolicyAlgorithm) -> None:
        super().__init__(callbacks)
        self.model = model
        self.policy = uncompiled(model.policy)

    def on_training_start(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """All the callbacks share the mapping that is passed on here."""
        super().on_training_start(cast(dict[str, Any], _Locals(locals_)), globals_)

    def update_locals(self, locals_: dict[str, Any]) -> None:
        super().update_locals(locals_)
        if self.policy.acts_only and {"values", "obs_tensor", "new_obs"} <= locals_.keys():
            # At the end of a rollout, SB3's "values" are those of the last observations.
            is_over = self.model.rollout_buffer.full
            observations = obs_as_tensor(locals_["new_obs"], self.model.device) if is_over else locals_["obs_tensor"]
            self.locals["values"] = _Deferred(functools.partial(self._values, observations))

    @th.no_grad()
    def _values(self, observations: PyTorchObs) -> th.Tensor:
        return self._with_values(lambda: self.policy.predict_values(observations))

    def _with_values[T](self, hook: Callable[[], T]) -> T:
        with set_for_now(self.policy, acts_only=False):
            return hook()

    def _on_rollout_start(self) -> None:
        self._with_values(super()._on_rollout_start)

    def _on_step(self) -> bool:
        return self._with_values(super()._on_step)

    def _on_rollout_end(self) -> None:
        self._with_values(super()._on_rollout_end)
