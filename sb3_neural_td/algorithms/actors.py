"""The default actor of SAC, TD3 and DDPG, and the compiled way to run and train a plain one."""

from collections.abc import Mapping

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3
from torch import nn

from sb3_neural_td.algorithms.adam import descend
from sb3_neural_td.algorithms.layers import CompiledLayers, are_plain, is_altered, is_plain
from sb3_neural_td.core import dense
from sb3_neural_td.core.deep import normalised_relu
from sb3_neural_td.defaults import REPLAY
from sb3_neural_td.encoding.arrays import Tree
from sb3_neural_td.encoding.spaces import arrange, count_numbers, is_image, subspaces
from sb3_neural_td.encoding.standard import as_floats, slide, standardised, write_standardised
from sb3_neural_td.encoding.statistics import CLIP, FAR_CLIP, bulk_moments, has_far_values, robust_moments

#: The clip of an extractor that has no statistics yet
NO_CLIP = 1e30


class NormalizedReLU(nn.Module):
    """An ``activation_fn`` that scales a layer to a root mean square of 1, and then applies the ReLU."""

    def forward(self, sums: th.Tensor) -> th.Tensor:
        return normalised_relu(sums)


class StandardFeatures(BaseFeaturesExtractor):
    """
    Flattens a Box or a Dict of them, and standardises it with statistics that are saved with the policy.

    It changes nothing until ``follow`` is first called.
    """

    mean: th.Tensor
    spread: th.Tensor
    clip: th.Tensor
    #: The sum of the actor's first weights when it was built
    fresh_sum: th.Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, count_numbers(subspaces(observation_space)))
        self.register_buffer("mean", th.zeros(self.features_dim, dtype=th.float64))
        self.register_buffer("spread", th.ones(self.features_dim, dtype=th.float64))
        self.register_buffer("clip", th.tensor(NO_CLIP))
        self.register_buffer("fresh_sum", th.zeros(()))

    @staticmethod
    def suits(observation_space: spaces.Space) -> bool:
        parts = subspaces(observation_space)
        return all(
            isinstance(part, spaces.Box | spaces.MultiBinary) and not is_image(part) and not is_image_space(part)
            for part in parts
        )

    @property
    def has_statistics(self) -> bool:
        return self.clip.item() < NO_CLIP / 2

    def forward(self, observations: th.Tensor | Mapping[str, th.Tensor]) -> th.Tensor:
        flat = th.cat([part.reshape(part.shape[0], -1) for part in arrange(self._observation_space, observations)], 1)
        standard = standardised(flat, self.mean, self.spread, self.clip)
        return th.where(self.clip < NO_CLIP / 2, standard, flat.float())

    def mark_fresh(self, actor: nn.Module) -> None:
        self.fresh_sum.copy_(_first_sum(actor))

    def follow(self, observations: Tree, actor: nn.Module) -> None:
        """Move the statistics toward those of a sample. An actor that was trained on raw inputs, as by cloning, keeps them."""
        if self.has_statistics or th.isclose(self.fresh_sum, _first_sum(actor)):
            sample = flatten(self._observation_space, observations).astype(np.float64)
            moments = bulk_moments(sample, robust_moments(sample))
            slide(self.mean, self.spread, moments, REPLAY.slide if self.has_statistics else 1.0)
            if not self.has_statistics:
                self.clip.fill_(CLIP)
            if has_far_values(sample):
                self.clip.fill_(FAR_CLIP)


def _first_sum(actor: nn.Module) -> th.Tensor:
    return next(actor.parameters()).detach().abs().sum()


def flatten(space: spaces.Space, observations: Tree) -> np.ndarray:
    """A batch of arrays as (n, numbers)."""
    parts = [part.reshape(len(part), -1) for part in arrange(space, observations)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


class CompiledActor:
    """
    An SB3 actor of plain layers, run and differentiated by the compiled kernel. ``of`` makes one.

    The weights stay the module's, and its own optimizer still takes the steps.

    :param groups: The layers in order. The last group holds all the heads, whose outputs are joined.
    """

    def __init__(self, actor: sac.Actor | td3.Actor, groups: list[list[nn.Linear]], normalised: bool) -> None:
        self.actor = actor
        self.layers = CompiledLayers(groups, dense.NORMALISED_RELU if normalised else dense.RELU)
        self.layout = _layout(actor)

    @classmethod
    def of(cls, actor: nn.Module) -> CompiledActor | None:
        """None if the actor has any part, hook or setting that the kernel would miss."""
        if type(actor) is sac.Actor and not actor.use_sde:
            body, heads = list(actor.latent_pi), [actor.mu, actor.log_std]
        elif type(actor) is td3.Actor and type(actor.mu[-1]) is nn.Tanh:
            *body, head, _ = actor.mu
            heads = [head]
        else:
            return None
        layers, activations = body[::2], {type(module) for module in body[1::2]}
        plain = (
            type(actor.features_extractor) in (FlattenExtractor, StandardFeatures)
            and StandardFeatures.suits(actor.observation_space)
            and len(body) % 2 == 0
            and activations in ({nn.ReLU}, {NormalizedReLU}, set())
            and are_plain([*layers, *heads])
            and all(map(is_plain, actor.parameters()))
            and not any(is_altered(module) for module in actor.modules())
        )
        groups = [*([layer] for layer in layers), heads]
        return cls(actor, groups, NormalizedReLU in activations) if plain else None  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[object, ...]:
        """A copy must view the weights of the actor's copy."""
        return CompiledActor.of, (self.actor,)

    def is_current(self, actor: nn.Module) -> bool:
        """Whether the actor is still as it was when this was made."""
        return _layout(actor) == self.layout

    def features(self, observations: Tree) -> np.ndarray:
        """The first layer's inputs, for arrays of observations as the actor sees them."""
        flat = flatten(self.actor.observation_space, observations)
        extractor = self.actor.features_extractor
        if not (isinstance(extractor, StandardFeatures) and extractor.has_statistics):
            return np.ascontiguousarray(flat, np.float32)
        features = np.empty(flat.shape, np.float32)
        write_standardised(
            features, 0, as_floats(flat), extractor.mean.numpy(), extractor.spread.numpy(), extractor.clip.item()
        )
        return features

    def heads(self, features: np.ndarray) -> np.ndarray:
        """The last layer's outputs, before any tanh."""
        return self.layers.heads(features)

    def descend(self, features: np.ndarray, slopes: np.ndarray) -> None:
        """Take the optimizer's step on the mean of a loss that has these ``slopes`` in the ``heads``."""
        gradient = self.layers.gradient(features, (slopes / len(slopes)).astype(np.float32))
        descend(self.actor.optimizer, self.layers.parameters, self.layers.split(gradient))


def _layout(module: nn.Module) -> list[object]:
    """What ``CompiledActor.of`` looks at and a script may change in mid-run. It is quick to list."""
    found: list[object] = [id(module), is_altered(module)]
    for weights in module._parameters.values():
        if weights is not None:
            found += [weights.data_ptr(), weights.requires_grad]
    for child in module._modules.values():
        if child is not None:
            found += _layout(child)
    return found
