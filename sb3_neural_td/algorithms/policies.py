"""Actor-critic policies whose values come from a Neural TD critic."""

import inspect
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, BasePolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_neural_td.acting.normalization import Observations
from sb3_neural_td.algorithms.adam import fuse
from sb3_neural_td.algorithms.rollout import feeds_critic, stored_values
from sb3_neural_td.algorithms.value_head import remove_value_network
from sb3_neural_td.algorithms.with_critic import WithCritic
from sb3_neural_td.encoding.arrays import leaves, n_rows, take, tree_map
from sb3_neural_td.encoding.spaces import arrange, is_image, subspaces
from sb3_neural_td.storage.models import upgrade_optimizer_state

#: Rows whose values torch computes at a time
BATCH = 512
#: Fixed quantiles of π over which a Q critic is averaged, where the actions cannot be listed
N_QUANTILES = 8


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
    #: While SB3's loop collects steps, ``forward`` gives zeros for the values, which the buffer replaces
    acts_only = False
    #: From the buffer's last step until it takes its values. SB3 asks for one more value in between, which is replaced too.
    buffer_is_full = False
    #: From each of the buffer's steps until the loop's next call of ``forward``
    buffer_awaits_action = False

    def __init__(self, *args: object, critic_type: str = "V", **kwargs: Any) -> None:
        if critic_type not in ("V", "Q"):
            raise ValueError(f'critic_type must be "V" or "Q", got {critic_type!r}')
        super().__init__(*args, **kwargs)
        self.critic_type = critic_type
        has_images = any(map(is_image, subspaces(self.observation_space)))
        self.learns_pixels = has_images and bool(list(self.features_extractor.parameters()))
        self.keeps_head = self.learns_pixels and self.share_features_extractor
        if not self.keeps_head:
            remove_value_network(self)
        fuse(self.optimizer)
        self.optimizer.register_load_state_dict_pre_hook(partial(upgrade_optimizer_state, self))
        self.critic = self.new_critic(self.action_space if critic_type == "Q" else None)
        generator = th.Generator().manual_seed(0)
        ranks = th.rand(N_QUANTILES, spaces.flatdim(self.action_space), generator=generator).argsort(0)  # a Latin hypercube
        self.register_buffer("quantiles", (ranks + 0.5) / N_QUANTILES, persistent=False)

    def __getattr__(self, name: str) -> th.Tensor | th.nn.Module:
        if name == "lstm_actor":  # the first thing that RecurrentPPO asks of its policy
            raise AttributeError("RecurrentPPO is not supported: the Neural TD critic cannot see a hidden state")
        return super().__getattr__(name)

    def _get_constructor_parameters(self) -> dict[str, object]:
        apart = {"share_features_extractor": False} if self.learns_pixels and not self.keeps_head else {}  # SB3 forgets it
        return super()._get_constructor_parameters() | {"critic_type": self.critic_type} | apart

    def set_training_mode(self, mode: bool) -> None:
        model = _training_model(self) if mode else None
        if model is not None and not feeds_critic(model.rollout_buffer):
            raise RuntimeError(
                "The Neural TD critic was not given this rollout, so it would never learn. Use the algorithm from "
                "sb3_neural_td (also to load a model), or pass callback=NeuralTDCallback() to learn."
            )
        super().set_training_mode(mode)

    def forward(self, obs: PyTorchObs, *args: Any, **kwargs: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        actions, values, log_prob = super().forward(obs, *args, **kwargs)  # type: ignore[arg-type]
        if not (self.acts_only and self.buffer_awaits_action):
            return actions, self.state_values(obs), log_prob
        self.buffer_awaits_action = False  # any further call in this step is the env's, which may use the values
        return actions, th.zeros_like(values), log_prob

    def evaluate_actions(self, obs: PyTorchObs, *args: Any, **kwargs: Any) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """
        As in SB3. In training, a stock value network that was kept for images gives its own values, for its loss.

        :param obs: A batch of n observations as the algorithm sees them, followed by SB3's other arguments
        :return: Values ``(n, 1)`` in the reward units that the algorithm sees, log-probabilities ``(n,)``, entropies ``(n,)``
        """
        values, log_prob, entropy = super().evaluate_actions(obs, *args, **kwargs)
        if self.keeps_head and self.training and th.is_grad_enabled():
            return values, log_prob, entropy
        values = self.state_values(obs)
        return values if log_prob.requires_grad else _reachable(values), log_prob, entropy

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        """
        The critic's V(s).

        :param obs: A batch of n observations as the algorithm sees them, so normalised under ``VecNormalize``
        :return: Values in the reward units that the algorithm sees, shape ``(n, 1)``
        """
        if self.acts_only and self.buffer_is_full:
            return th.zeros(len(leaves(obs)[0]), 1, device=leaves(obs)[0].device)
        return _reachable(self.state_values(obs))

    def state_values(self, obs: PyTorchObs) -> th.Tensor:
        """The critic's part of ``forward``, ``evaluate_actions`` and ``predict_values``."""
        exporting = th.compiler.is_compiling() or th.jit.is_tracing()
        needs_torch = exporting or any(part.requires_grad for part in leaves(obs))
        stored = None if needs_torch else stored_values(obs)
        if stored is not None:
            return stored[:, None]
        if self.critic_type == "Q":
            return self._expected_q(obs)
        if needs_torch or not leaves(obs)[0].is_cpu:
            return self.critic(self.units.raw(obs))[:, None] / self.units.reward_scale
        # The kernel takes a fraction of torch's time.
        raw = self.units.raw(tree_map(th.Tensor.numpy, obs))
        values = self.critic.values(arrange(self.critic.observation_space, raw)) / float(self.units.reward_scale)
        return th.from_numpy(values.astype(np.float32)[:, None])

    def raw_values(self, observations: Observations) -> np.ndarray:
        """``predict_values`` in the env's raw units, shape (n,), for a batch of raw observations."""
        if self.critic_type == "V" and type(self).predict_values is ActorCriticMixin.predict_values:
            return self.critic.predict(observations)
        seen = self.units.normalize_obs(observations)
        batches = (take(seen, np.s_[at : at + BATCH]) for at in range(0, n_rows(seen), BATCH))
        with th.no_grad():
            values = th.cat([self.predict_values(obs_as_tensor(batch, self.device)) for batch in batches])
        return (values * self.units.reward_scale).cpu().numpy()[:, 0]

    def _expected_q(self, obs: PyTorchObs) -> th.Tensor:
        with th.no_grad():
            actions, weights = self._representative_actions(obs)
        repeated = tree_map(lambda part: th.cat([part] * len(actions)), self.units.raw(obs))
        q = self.critic(repeated, actions.flatten(0, 1)).reshape(len(actions), -1)
        return (weights * q).sum(0)[:, None] / self.units.reward_scale

    def _representative_actions(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor | float]:
        """(k, n, ...) actions in the env's units, and their weights. Nothing is sampled, so values repeat and export."""
        distribution: Any = self.get_distribution(obs).distribution
        space = self.action_space
        levels = self.quantiles[:, None, :]
        if isinstance(space, spaces.Discrete):
            chances = distribution.probs.T
            return th.arange(int(space.n), device=levels.device)[:, None].expand_as(chances), chances
        if isinstance(space, spaces.Box):
            actions = distribution.loc + distribution.scale * th.special.ndtri(levels)
            low, high = (actions.new_tensor(bound).flatten() for bound in (space.low, space.high))
            actions = low + (actions.tanh() + 1) / 2 * (high - low) if self.squash_output else actions.clamp(low, high)
        elif isinstance(space, spaces.MultiBinary):
            actions = (levels < distribution.probs).float()
        else:
            columns = [(part.probs.cumsum(1) < levels[..., i, None]).sum(2) for i, part in enumerate(distribution)]
            actions = th.stack(columns, 2)
        return actions, 1 / N_QUANTILES


def _reachable(values: th.Tensor) -> th.Tensor:
    """SB3 calls ``backward`` on a loss that may hold nothing else with a gradient: TRPO's, or that of a frozen actor."""
    if values.requires_grad or not th.is_grad_enabled() or th.compiler.is_compiling():
        return values
    return values.detach().requires_grad_()


def _training_model(policy: ActorCriticMixin) -> OnPolicyAlgorithm | None:
    """The algorithm whose ``train`` is running on this policy. SB3 never tells a policy whose it is."""
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self") if frame.f_code.co_name == "train" else None
        if isinstance(model, OnPolicyAlgorithm) and uncompiled(model.policy) is policy:
            return model
        frame = frame.f_back
    return None


def uncompiled[Policy](policy: Policy) -> Policy:
    """The policy inside ``torch.compile``'s wrapper."""
    return getattr(policy, "_orig_mod", policy)


class NeuralTDPolicy(ActorCriticMixin, ActorCriticPolicy):
    """
    ``ActorCriticPolicy`` with a Neural TD critic. With a stock algorithm, pass ``NeuralTDCallback()`` to ``learn``.

    It takes the stock arguments and the two below. Dict observations need no other class. Its methods work in the units
    that the algorithm sees, and its ``critic`` works in the env's raw units.

    :param critic_kwargs: Options of ``NeuralTDCritic``
    :param critic_type: "V" learns V(s). "Q" learns Q(s, a), and V is its expectation under the policy.
    """

    def __init__(self, observation_space: spaces.Space, *args: object, **kwargs: Any) -> None:
        if isinstance(observation_space, spaces.Dict):
            kwargs.setdefault("features_extractor_class", CombinedExtractor)
        super().__init__(observation_space, *args, **kwargs)


class NeuralTDCnnPolicy(ActorCriticMixin, ActorCriticCnnPolicy):
    """``ActorCriticCnnPolicy`` with a Neural TD critic."""


class NeuralTDMultiInputPolicy(ActorCriticMixin, MultiInputActorCriticPolicy):
    """``MultiInputActorCriticPolicy`` with a Neural TD critic."""
