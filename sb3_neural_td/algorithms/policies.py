"""Actor-critic policies whose values come from a Neural TD critic."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor
from torch import nn

from sb3_neural_td.algorithms.base import WithCritic
from sb3_neural_td.encoding.arrays import tree_map
from sb3_neural_td.encoding.spaces import arrange, is_image, subspaces

#: Fixed quantiles of π over which a Q critic is averaged, where the actions cannot be listed
N_QUANTILES = 8


class _NoValues(nn.Module):
    """Stands in for the stock value head. Code that calls it directly gets NaN, not a plausible number."""

    def forward(self, latent: th.Tensor) -> th.Tensor:
        return latent.new_full((latent.shape[0], 1), th.nan)


if TYPE_CHECKING:  # MaskablePPO's policy has the same methods, but not this base
    _ActorCritic = ActorCriticPolicy
else:
    _ActorCritic = BasePolicy


class ActorCriticMixin(WithCritic, _ActorCritic):
    """
    Replaces the value network of an ``ActorCriticPolicy``. The actor starts exactly as the stock one does.

    If that network shares the features of images with the actor, it stays, but only for SB3's value loss. On the
    policy gradient alone, a CNN's features grow until the policy stops exploring.

    :param critic_type: "V" learns V(s). "Q" learns the paper's Q(s, a), and V is its expectation under the policy.
    """

    learns_from_replay = False
    quantiles: th.Tensor
    optimizer: Any
    share_features_extractor: bool
    vf_features_extractor: Any
    value_net: Any
    #: The mini-batch of the rollout buffer that SB3 is training on
    batch: Any = None
    #: Set by the callback during ``learn``, so that SB3's value loss is that of a stock value network that was kept
    trains_head = False

    def __init__(self, *args: Any, critic_type: str = "V", **kwargs: Any) -> None:
        if critic_type not in ("V", "Q"):
            raise ValueError(f'critic_type must be "V" or "Q", got {critic_type!r}')
        super().__init__(*args, **kwargs)
        self.critic_type = critic_type
        has_images = any(map(is_image, subspaces(self.observation_space)))
        self.learns_pixels = has_images and bool(list(self.features_extractor.parameters()))
        self.keeps_head = self.learns_pixels and self.share_features_extractor
        if not self.keeps_head:
            self.value_net = _NoValues()
            if type(self.mlp_extractor) is MlpExtractor:
                self.mlp_extractor.value_net = nn.Sequential()
                self.share_features_extractor, self.vf_features_extractor = True, self.features_extractor
        self.optimizer = self.new_optimizer(self, self.optimizer.param_groups[0]["lr"])
        self.optimizer.register_load_state_dict_pre_hook(self._admit_head)
        self.critic = self.new_critic(self.action_space if critic_type == "Q" else None)
        size, generator = spaces.flatdim(self.action_space), th.Generator().manual_seed(0)
        ranks = th.rand(N_QUANTILES, size, generator=generator).argsort(0)  # a Latin hypercube
        self.register_buffer("quantiles", (ranks + 0.5) / N_QUANTILES, persistent=False)
        #: Set by the callback for SB3's next call in a rollout, whose values it will fill in later in one batch
        self.defer_values = False
        #: How far a rollout has come without reaching the critic: 1 once it has acted, 2 once it has asked for values
        self.unfed = 0

    def __getattr__(self, name: str) -> Any:
        if name == "lstm_actor":  # the first thing that RecurrentPPO asks of its policy
            raise AttributeError("RecurrentPPO is not supported: the Neural TD critic cannot see a hidden state")
        return super().__getattr__(name)

    def _in_head(self, name: str) -> bool:
        """Whether a weight is one of the stock value network's, which format 1 never kept."""
        plain = type(self.mlp_extractor) is MlpExtractor
        return name.startswith("value_net.") or (plain and name.startswith("mlp_extractor.value_net."))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if state.get(f"{prefix}critic._extra_state", [None])[0] == 1:
            state.update({prefix + name: part for name, part in self.state_dict().items() if self._in_head(name)})
        super()._load_from_state_dict(state, prefix, *args)

    def _admit_head(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Renumber an optimizer's state of format 1."""
        names, (group, *others) = [name for name, _ in self.named_parameters()], saved["param_groups"]
        places = [i for i, name in enumerate(names) if not self._in_head(name)]
        if others or len(group["params"]) != len(places):
            return saved
        state = {places[i]: moments for i, moments in saved["state"].items()}
        return {"state": state, "param_groups": [group | {"params": list(range(len(names)))}]}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        apart = {"share_features_extractor": False} if self.learns_pixels and not self.keeps_head else {}  # SB3 forgets it
        return super()._get_constructor_parameters() | {"critic_type": self.critic_type} | apart

    def set_training_mode(self, mode: bool) -> None:
        unfed, self.unfed, self.defer_values = self.unfed, 0, False
        if mode and unfed == 2:
            raise RuntimeError(
                "The Neural TD critic was not given this rollout, so it would never learn. Use the algorithm from "
                "sb3_neural_td (also to load a model), or pass callback=NeuralTDCallback() to learn."
            )
        super().set_training_mode(mode)

    def forward(self, obs: Any, *args: Any, **kwargs: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        deferred, self.defer_values = self.defer_values, False
        actions, values, log_prob = super().forward(obs, *args, **kwargs)
        if deferred:
            return actions, th.zeros_like(values), log_prob
        self.unfed = 1
        return actions, self.state_values(obs), log_prob

    def evaluate_actions(self, obs: Any, *args: Any, **kwargs: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        values, log_prob, entropy = super().evaluate_actions(obs, *args, **kwargs)
        return values if self.trains_head and self.training else self.state_values(obs), log_prob, entropy

    def predict_values(self, obs: Any) -> th.Tensor:
        """V(s), shape (n, 1), for observations and in the reward units that the algorithm sees."""
        self.unfed = 2 if self.unfed else 0
        values = self.state_values(obs)
        # TRPO calls backward on its value loss, which must have something to reach.
        return values.requires_grad_() if th.is_grad_enabled() and not th.compiler.is_compiling() else values

    def state_values(self, obs: Any) -> th.Tensor:
        if self.batch is not None and obs is self.batch.observations:
            return self.batch.old_values[:, None]
        if self.critic_type == "V":
            parts = arrange(self.critic.observation_space, obs)
            if th.compiler.is_compiling() or th.jit.is_tracing() or any(p.requires_grad or not p.is_cpu for p in parts):
                return self.critic(self.units.raw(obs))[:, None] / self.units.reward_scale
            # SB3 asks for each mini-batch's values. The kernel gives them in a fraction of torch's time.
            raw = self.units.raw(tree_map(th.Tensor.numpy, obs))
            values = self.critic.values(arrange(self.critic.observation_space, raw)) / float(self.units.reward_scale)
            return th.from_numpy(values.astype(np.float32)[:, None])
        with th.no_grad():
            actions, weights = self._representative_actions(obs)
        repeated = tree_map(lambda part: th.cat([part] * len(actions)), self.units.raw(obs))
        q = self.critic(repeated, actions.flatten(0, 1)).reshape(len(actions), -1)
        return (weights * q).sum(0)[:, None] / self.units.reward_scale

    def _representative_actions(self, obs: Any) -> tuple[th.Tensor, th.Tensor | float]:
        """(k, n, ...) actions in the env's units, and their weights. Nothing is sampled, so values repeat and export."""
        outer, space = self.get_distribution(obs), self.action_space
        inner: Any = outer.distribution
        levels = self.quantiles[:, None, :]
        if isinstance(space, spaces.Discrete):
            return th.arange(int(space.n), device=levels.device)[:, None].expand_as(inner.probs.T), inner.probs.T
        if isinstance(space, spaces.Box):
            actions = inner.loc + inner.scale * th.special.ndtri(levels)
            low, high = (actions.new_tensor(bound).flatten() for bound in (space.low, space.high))
            actions = low + (actions.tanh() + 1) / 2 * (high - low) if self.squash_output else actions.clamp(low, high)
        elif isinstance(space, spaces.MultiBinary):
            actions = (levels < inner.probs).float()
        else:
            actions = th.stack([(part.probs.cumsum(1) < levels[..., i, None]).sum(2) for i, part in enumerate(inner)], 2)
        return actions, 1 / N_QUANTILES


class NeuralTDPolicy(ActorCriticMixin, ActorCriticPolicy):
    """
    ``ActorCriticPolicy`` with a Neural TD critic. With a stock algorithm, pass ``NeuralTDCallback()`` to ``learn``.

    Beside the stock arguments it takes ``critic_kwargs`` and ``critic_type``. Dict observations need no other class.
    """

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        if isinstance(observation_space, spaces.Dict):
            kwargs.setdefault("features_extractor_class", CombinedExtractor)
        super().__init__(observation_space, *args, **kwargs)


class NeuralTDCnnPolicy(ActorCriticMixin, ActorCriticCnnPolicy):
    """``ActorCriticCnnPolicy`` with a Neural TD critic."""


class NeuralTDMultiInputPolicy(ActorCriticMixin, MultiInputActorCriticPolicy):
    """``MultiInputActorCriticPolicy`` with a Neural TD critic."""
