"""PPO and A2C with the Neural TD critic."""

import inspect
from collections.abc import Iterator
from typing import Any, ClassVar

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_neural_td.acting.collect import collect
from sb3_neural_td.algorithms.base import NeuralTDAlgorithm
from sb3_neural_td.algorithms.callback import NeuralTDCallback, feeds_critic
from sb3_neural_td.algorithms.policies import ActorCriticMixin, NeuralTDCnnPolicy, NeuralTDMultiInputPolicy, NeuralTDPolicy
from sb3_neural_td.core.learner import Report


class OnPolicyMixin(NeuralTDAlgorithm, OnPolicyAlgorithm):
    """Gives an on-policy SB3 algorithm our policies and adds ``NeuralTDCallback`` to each ``learn``."""

    policy: ActorCriticMixin
    rollout_buffer: Any
    policy_mixin = ActorCriticMixin
    stock_policy: ClassVar[type[BasePolicy]] = ActorCriticPolicy
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": NeuralTDPolicy,
        "CnnPolicy": NeuralTDCnnPolicy,
        "MultiInputPolicy": NeuralTDMultiInputPolicy,
    }
    #: A better critic allows shorter traces
    default_gae_lambda: ClassVar[float] = 0.8

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        stock_arguments = list(inspect.signature(super(NeuralTDAlgorithm, self).__init__).parameters)
        if "gae_lambda" not in stock_arguments[: len(args)]:
            kwargs.setdefault("gae_lambda", self.default_gae_lambda)
        super().__init__(*args, **kwargs)

    def _init_callback(self, callback: Any, *args: Any, **kwargs: Any) -> BaseCallback:
        if not feeds_critic(callback):
            given = callback if isinstance(callback, list) else [] if callback is None else [callback]
            callback = [
                *(item if isinstance(item, BaseCallback) else ConvertCallback(item) for item in given),
                NeuralTDCallback(),
            ]
        return super()._init_callback(callback, *args, **kwargs)

    def train(self) -> None:
        """SB3's. It asks for the values of each mini-batch in each epoch, and is given those that the buffer holds."""
        rollout, get = self.rollout_buffer, self.rollout_buffer.get

        def remembered(*args: Any, **kwargs: Any) -> Iterator[Any]:
            for self.policy.batch in get(*args, **kwargs):
                yield self.policy.batch

        rollout.get = remembered
        try:
            super().train()
        finally:
            del rollout.get
            self.policy.batch = None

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
        return self.critic.fit(collect(self, self.env, n_steps))


class PPO(OnPolicyMixin, sb3.PPO):
    """SB3's PPO with a Neural TD critic. It takes the stock arguments; ``gae_lambda`` defaults to 0.8."""


class A2C(OnPolicyMixin, sb3.A2C):
    """SB3's A2C with a Neural TD critic. It takes the stock arguments."""

    policy: Any
    default_gae_lambda = 1.0

    def _setup_model(self) -> None:
        super()._setup_model()
        critic = self.policy.new_critic(self.critic.action_space, use="a2c")
        self.critic = self.policy.critic = critic.to(self.device)
        self._share_gamma()
