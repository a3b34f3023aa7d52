"""What the on-policy algorithms share."""

import functools
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_neural_td.acting.collect import collect
from sb3_neural_td.acting.normalization import find_normalizer, has_own_formula, set_for_now
from sb3_neural_td.algorithms.base import NeuralTDAlgorithm
from sb3_neural_td.algorithms.callback import NeuralTDCallback
from sb3_neural_td.algorithms.feeder import CriticFeeder
from sb3_neural_td.algorithms.input_scales import InputScales, first_layer
from sb3_neural_td.algorithms.policies import (
    ActorCriticMixin,
    NeuralTDCnnPolicy,
    NeuralTDMultiInputPolicy,
    NeuralTDPolicy,
    uncompiled,
)
from sb3_neural_td.algorithms.real_values import WithRealValues
from sb3_neural_td.algorithms.rollout import feeds_critic, link
from sb3_neural_td.algorithms.value_head import own_values_class
from sb3_neural_td.core.learner import Report
from sb3_neural_td.encoding.arrays import tree_map
from sb3_neural_td.encoding.spaces import is_image, subspaces
from sb3_neural_td.signatures import parameters_of

#: Where the rollout buffers are that only store the values they are given
STOCK_BUFFERS = ("stable_baselines3.common.buffers", "sb3_contrib.common.maskable.buffers")


@functools.cache
def stock_default(algorithm: type, name: str) -> Any:
    """The default of an argument in the stock class that an algorithm derives from."""
    stock = next(kind for kind in algorithm.__mro__ if kind.__module__.startswith(("stable_baselines3.", "sb3_contrib.")))
    return parameters_of(stock)[name].default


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
    #: The script has passed ``gae_lambda="auto"``
    asks_for_lambda = False

    def _setup_model(self) -> None:
        if self.gae_lambda == "auto":
            self.asks_for_lambda = True
            self.gae_lambda = stock_default(type(self), "gae_lambda")
        super()._setup_model()
        self._input_scales = InputScales(self.policy, is_random=self._has_default_policy())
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

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_input_scales"]

    def _has_default_policy(self) -> bool:
        return self._with_critic(self.policy_class) in self.policy_aliases.values()

    def _has_stock_buffer(self) -> bool:
        return getattr(self.rollout_buffer, "plain_class", object).__module__ in STOCK_BUFFERS

    def _was_given(self, name: str) -> bool:
        return self.given_arguments is None or name in self.given_arguments

    def _is_free(self, name: str) -> bool:
        return self._is_silent_on(name, stock_default(type(self), name))

    @property
    def chooses_gae_lambda(self) -> bool:
        """Whether ``gae_lambda`` follows the data. It does unless the script gives or changes it, or there are images."""
        is_ours = self.asks_for_lambda or self._is_free("gae_lambda")
        is_unchanged = self.gae_lambda == self.rollout_buffer.gae_lambda == stock_default(type(self), "gae_lambda")
        return is_ours and is_unchanged and not any(map(is_image, subspaces(self.observation_space)))

    def _maybe_recommend_cpu(self, mlp_class_name: str = NeuralTDPolicy.__name__) -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        ours = NeuralTDCallback()
        ours.init_callback(self)
        if callback is None and not progress_bar:
            return ours
        return WithRealValues([super()._init_callback(callback, progress_bar), ours], self)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
        """SB3's. The values of each step are not computed, because the trained critic gives them all in one batch."""
        with set_for_now(uncompiled(self.policy), acts_only=self._has_stock_buffer()):
            return super().collect_rollouts(*args, **kwargs)

    def train(self) -> None:
        """SB3's. If a script has filled the buffer itself, the critic first learns from that."""
        if not feeds_critic(self.rollout_buffer):
            feeder = CriticFeeder(self, uncompiled(self.policy))
            link(self.rollout_buffer, feeder)
            feeder.learn_from_buffer()
        policy = uncompiled(self.policy)
        layer = first_layer(policy)
        is_normalized = bool(policy.units.keys)  # by VecNormalize
        if layer is None or is_normalized or not self._trains(layer):
            self._train_actor(None)
            return
        factors = self._input_scales.follow(policy, layer, self._rollout_features().numpy(force=True))
        with self._input_scales.applied(layer, factors):
            self._train_actor(layer)

    def _trains(self, layer: nn.Linear) -> bool:
        """Whether the optimizer may change the layer. If not, nothing else may."""
        held = {weights for group in self.policy.optimizer.param_groups for weights in group["params"]}
        is_free = all(weights.requires_grad and weights in held for weights in (layer.weight, layer.bias))
        return is_free and self.lr_schedule(self._current_progress_remaining) > 0

    def _rollout_features(self) -> th.Tensor:
        """What the actor's first layer reads at each row of the rollout, (n, inputs)."""
        buffer = self.rollout_buffer
        n_axes = 1 if buffer.generator_ready else 2
        rows = tree_map(lambda part: part.reshape(-1, *part.shape[n_axes:]), buffer.observations)
        return BasePolicy.extract_features(self.policy, obs_as_tensor(rows, self.device), self.policy.pi_features_extractor)

    def _train_actor(self, layer: nn.Linear | None) -> None:
        """:param layer: The first layer, if it now takes standardised inputs"""
        with ExitStack() as stack:
            if layer is not None:
                standardise = self._input_scales.standardise
                stack.enter_context(layer.register_forward_pre_hook(lambda _, inputs: standardise(*inputs)))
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
