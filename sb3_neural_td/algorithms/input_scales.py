"""
Standardised inputs for an on-policy actor, with the statistics folded into its first layer.

While the actor trains, that layer reads standardised inputs. At all other times it is a plain layer that gives the same
outputs from raw ones. So the policy has stock's layers and weights, whichever way it is saved, copied or exported.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn

from sb3_neural_td.encoding.spaces import count_numbers, is_image, subspaces
from sb3_neural_td.encoding.statistics import CLIP, Moments, bulk_of, robust_moments

#: The statistics are those of an even sample of the run, of so many rows, or of about so many numbers if that is fewer
SAMPLE_ROWS = 2048
SAMPLE_NUMBERS = 2**21
#: They are renewed whenever the run has grown by this share, and at least once in so many rows
RENEWAL_SHARE = 0.25
RENEWAL_ROWS = 16_384
#: A spread below this share of the mean is lost in float32
ROUNDING = 1e-5
#: A smaller spread is taken for rounding noise. Weights that were sized to it would make a tiny change in the input decisive.
NOISE = 1e-6
#: No input is magnified more than ``VecNormalize`` would
LEAST_SPREAD = 1e-4
#: Weights that were sized for a narrow input would saturate the layer once it widens, so they shrink with any greater growth
MOST_GROWTH = 3.0


def first_layer(policy: ActorCriticPolicy) -> nn.Linear | None:
    """The actor's first layer, if it reads the observation's numbers as they are."""
    parts = subspaces(policy.observation_space)
    if any(map(is_image, parts)) or not count_numbers(parts):
        return None
    extractor = policy.pi_features_extractor
    if type(extractor) not in (FlattenExtractor, CombinedExtractor) or list(extractor.parameters()):
        return None
    if type(policy.mlp_extractor) is not MlpExtractor:
        return None
    shares_inputs = getattr(policy, "use_sde", False)  # with no hidden layer, gSDE's noise reads the same inputs as the head
    layer = next(iter(policy.mlp_extractor.policy_net), None if shares_inputs else policy.action_net)
    return layer if type(layer) is nn.Linear and layer.bias is not None else None


class InputScales:
    """
    The statistics for one model. They are not saved: the weights mean the same without them, and they gather again.

    :param policy: A policy that was just built
    :param is_random: Whether its weights are known to be a random start, which may be sized to the inputs
    """

    def __init__(self, policy: ActorCriticPolicy, is_random: bool) -> None:
        self.rng = np.random.default_rng(0)
        self.sample: np.ndarray | None = None
        self.n_rows = 0
        self.renew_at = 0.0
        self.moments: Moments | None = None
        self.random_start = _weights_of(policy) if is_random and first_layer(policy) is not None else None
        #: Whether the first layer was sized to the inputs here. An actor from elsewhere is never changed but by training.
        self.was_sized = False

    def _observe(self, features: np.ndarray) -> None:
        """Reservoir sampling (Vitter 1985)."""
        size = min(SAMPLE_ROWS, 1 + SAMPLE_NUMBERS // features.shape[1])
        held = features[:0] if self.sample is None else self.sample
        free = size - len(held)
        self.sample = np.concatenate([held, features[:free]]) if free else held
        later = features[free:]
        places = self.rng.integers(self.n_rows + free + 1 + np.arange(len(later)))
        self.sample[places[places < size]] = later[places < size]
        self.n_rows += len(features)

    def _measure(self) -> Moments:
        assert self.sample is not None
        sample = self.sample.astype(np.float64)
        self.renew_at = self.n_rows + min(RENEWAL_SHARE * self.n_rows, RENEWAL_ROWS)
        mean, spread = robust_moments(sample)
        spread = np.maximum(spread, bulk_of(sample).spread / CLIP)  # so that a rare flag is not huge
        varies = spread > np.maximum(ROUNDING * np.abs(mean), NOISE)
        return Moments(mean, np.where(varies, np.maximum(spread, LEAST_SPREAD), 0.0))

    def follow(self, policy: ActorCriticPolicy, layer: nn.Linear, features: np.ndarray) -> np.ndarray:
        """
        Take in a rollout's (n, inputs) features. If the actor is still its random start, size its first layer to them.

        :return: Factors for the layer's columns that should follow this rollout's update
        """
        self._observe(features)
        factors = np.ones(features.shape[1])
        if self.n_rows < self.renew_at:
            return factors
        old = self.moments
        new = self.moments = self._measure()
        if self.random_start is not None and new.spread.any():
            self.was_sized = th.equal(self.random_start, _weights_of(policy))
            self.random_start = None
            if self.was_sized:
                _write(layer, *_to_raw(_read(layer), new, constant_gain=0.0))
        elif self.was_sized and old is not None:
            grown = (old.spread > 0) & (new.spread > MOST_GROWTH * old.spread)
            factors[grown] = MOST_GROWTH * old.spread[grown] / new.spread[grown]
        return factors

    def standardise(self, features: th.Tensor) -> th.Tensor:
        assert self.moments is not None
        mean, gains = (th.as_tensor(part, dtype=features.dtype, device=features.device) for part in _affine(self.moments))
        return (features - mean) * gains

    @contextmanager
    def applied(self, layer: nn.Linear, factors: np.ndarray) -> Iterator[None]:
        """In this block the layer takes ``standardise``'s outputs, and gives what it gave for the raw inputs."""
        assert self.moments is not None
        mean, gains = _affine(self.moments)
        weight, bias = _read(layer)
        _write(layer, weight / gains, bias + weight @ mean)
        try:
            yield
        finally:
            weight, bias = _read(layer)
            _write(layer, *_to_raw((weight * factors, bias), self.moments))


def _affine(moments: Moments, constant_gain: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract, and then to multiply by."""
    varies = moments.spread > 0
    return moments.mean, np.where(varies, 1 / np.where(varies, moments.spread, 1), constant_gain)


def _to_raw(
    layer: tuple[np.ndarray, np.ndarray], moments: Moments, constant_gain: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    mean, gains = _affine(moments, constant_gain)
    weight = layer[0] * gains
    return weight, layer[1] - weight @ mean


def _read(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.numpy(force=True).astype(np.float64), layer.bias.numpy(force=True).astype(np.float64)


def _write(layer: nn.Linear, weight: np.ndarray, bias: np.ndarray) -> None:
    layer.weight.detach().copy_(th.from_numpy(weight))
    layer.bias.detach().copy_(th.from_numpy(bias))


def _weights_of(policy: ActorCriticPolicy) -> th.Tensor:
    """A copy of all but the exploration noise and the head's bias, which a script may set without training."""
    head = [weights for name, weights in policy.action_net.named_parameters() if name != "bias"]
    return th.cat(
        [weights.detach().flatten().cpu().float() for weights in (*policy.mlp_extractor.policy_net.parameters(), *head)]
    )
