"""PPO and A2C with the Neural TD critic."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_neural_td.acting.collect import collect
from sb3_neural_td.acting.normalization import find_normalizer, has_own_formula, set_for_now
from sb3_neural_td.algorithms.base import NeuralTDAlgorithm
from sb3_neural_td.algorithms.callback import NeuralTDCallback
from sb3_neural_td.algorithms.feeder import CriticFeeder
from sb3_neural_td.algorithms.policies import (
    ActorCriticMixin,
    NeuralTDCnnPolicy,
    NeuralTDMultiInputPolicy,
    NeuralTDPolicy,
    uncompiled,
)
from sb3_neural_td.algorithms.rollout import feeds_critic, link
from sb3_neural_td.algorithms.value_head import own_values_class
from sb3_neural_td.core.learner import Report

T = TypeVar("T")

#: Where the rollout buffers are that only store the values they are given
STOCK_BUFFERS = ("stable_baselines3.common.buffers", "sb3_contrib.common.maskable.buffers")


class _WithRealValues(CallbackList):
    """Callbacks for which the policy gives values, although it only acts for the loop around them."""

    def __init__(self, callbacks: list[BaseCallback], model: "OnPolicyMixin") -> None:
        super().__init__(callbacks)
        self.model = model
        self.policy = uncompiled(model.policy)

    def _with_values(self, hook: Callable[[], T]) -> T:
        with set_for_now(self.policy, acts_only=False):
            return hook()

    def _on_rollout_start(self) -> None:
        self._with_values(super()._on_rollout_start)

    def _on_step(self) -> bool:
        return self._with_values(super()._on_step)

    def _on_rollout_end(self) -> None:
        self._with_values(super()._on_rollout_end)


class OnPolicyMixin(NeuralTDAlgorithm, OnPolicyAlgorithm):
    """Gives an on-policy SB3 algorithm our policies and adds ``NeuralTDCallback`` to each ``learn``."""

    policy: ActorCriticMixin
    policy_mixin = ActorCriticMixin
    stock_policy: ClassVar[type[BasePolicy]] = ActorCriticPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDPolicy,
        "CnnPolicy": NeuralTDCnnPolicy,
        "MultiInputPolicy": NeuralTDMultiInputPolicy,
    }

    def _setup_model(self) -> None:
        super()._setup_model()
        owner = own_values_class(self.policy, ActorCriticMixin, self.stock_policy)
        if owner is None:
            return
        message = (
            f"{owner.__name__}.predict_values computes values of its own, which the Neural TD critic replaces. "
            "Remove the method, or derive the policy from NeuralTDPolicy to change the critic's values in it."
        )
        if not self._from_file:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)  # a saved model must still open

    def _maybe_recommend_cpu(self, mlp_class_name: str = NeuralTDPolicy.__name__) -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        ours = NeuralTDCallback()
        ours.init_callback(self)
        if callback is None and not progress_bar:
            return ours
        return _WithRealValues([super()._init_callback(callback, progress_bar), ours], self)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        """SB3's. The values of each step are not computed, because the trained critic gives them all in one batch."""
        is_stock = getattr(self.rollout_buffer, "plain_class", object).__module__ in STOCK_BUFFERS
        with set_for_now(uncompiled(self.policy), acts_only=is_stock):
            return super().collect_rollouts(*args, **kwargs)

    def train(self) -> None:
        """SB3's. If a script has filled the buffer itself, the critic first learns from that."""
        if not feeds_critic(self.rollout_buffer):
            feeder = CriticFeeder(self, uncompiled(self.policy))
            link(self.rollout_buffer, feeder)
            feeder.learn_from_buffer()
        super().train()

    def warm_up_critic(self, n_steps: int = 10_000) -> Report:
        """
        Fit the critic afresh on ``n_steps`` steps of the present actor, as after behaviour cloning or loading a stock model.

        The actor, ``num_timesteps`` and the statistics of ``VecNormalize`` do not change. The env is reset.
        """
        if self.env is None:
            raise ValueError("warm_up_critic needs an env: pass one to load, or call set_env")
        self._last_obs = None
        self._share_gamma()
        self.policy.units.follow(self.env)
        data = collect(self, self.env, n_steps)
        normalizer = find_normalizer(self.env)
        if normalizer is not None and self.policy.units.keys and has_own_formula(normalizer):
            # The critic takes what the policy sees, with the plain formula inverted.
            data = replace(
                data,
                observations=self.policy.units.raw(normalizer.normalize_obs(data.observations)),
                next_observations=self.policy.units.raw(normalizer.normalize_obs(data.next_observations)),
            )
        return self.critic.fit(data)


class PPO(OnPolicyMixin, sb3.PPO):
    """SB3's PPO with a Neural TD critic. It takes the stock arguments."""


class A2C(OnPolicyMixin, sb3.A2C):
    """SB3's A2C with a Neural TD critic. It takes the stock arguments."""

    def _setup_model(self) -> None:
        super()._setup_model()
        # A policy does not know its algorithm, so it has built a critic with the common defaults.
        self.policy.critic = self.policy.new_critic(self.critic.action_space, use="a2c").to(self.device)
        self._link_critics()
