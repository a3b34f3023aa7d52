"""The critic's options, their ranges, and the network that they describe."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, cast

import torch as th
from torch import nn

from sb3_neural_td.core.minibatch import DeepNetwork
from sb3_neural_td.core.network import Network, WideNetwork

MAX_WEIGHTS = 2**26
#: With long steps, noisy targets can switch off every neuron at an input, and then nothing is learned there again.
#: So one pair in so many starts with weights that are so much larger, and whose gates hardly move.
STURDY_EVERY, STURDY_GAIN = 8, 16.0

#: name: (type, lowest, highest)
_RANGES = {
    "gamma": (Real, 0, 1),
    "seed": (Integral, 0, 2**64 - 1),
    "width": (Integral, 2, 2**16),
    "depth": (Integral, 1, 16),
    "radius": (Real, 1e-9, 1e9),
    "radius_growth": (Real, 0, 1e9),
    "step_size": (Real, 1e-12, 1e6),
    "td_lambda": (Real, 0, 1),
    "gae_lambda": (Real, 0, 1),
    "averaging": (Real, 0, 1),
    "tolerance": (Real, 0, 1),
    "max_updates": (Integral, 1, math.inf),
    "updates_per_step": (Real, 1e-3, 1e6),
    "window": (Integral, 1, 2**26),
    "batch_size": (Integral, 1, 2**26),
    "fourier_features": (Integral, 0, 4096),
    "temperature": (Real, 1e-30, 1e30),
}


def checked(name: str, value: Any, allowed: tuple[type, float, float] | None = None) -> Any:
    """Return ``value`` as a Python number, or raise if it is outside ``allowed`` (by default, the option's range)."""
    kind, low, high = allowed or _RANGES[name]
    number: Any = int(value) if kind is Integral and isinstance(value, float) and value.is_integer() else value  # as in 1e5
    if isinstance(value, bool) or not (isinstance(number, kind) and low <= cast(float, number) <= high):
        noun = "an integer" if kind is Integral else "a number"
        raise ValueError(f"{name} must be {noun} from {low:g} to {high:g}, got {value!r}")
    return (int if kind is Integral else float)(cast(float, number))


def count(name: str, value: Any) -> int:
    """A positive whole number."""
    return checked(name, value, (Integral, 1, 2**31 - 1))


@dataclass(frozen=True)
class Options:
    """The keyword options of ``NeuralTDCritic``; docs/options.md describes each. None is chosen from the spaces."""

    width: Any = None
    depth: Any = None
    radius: Any = None
    radius_growth: Any = None
    step_size: Any = None
    td_lambda: Any = None
    averaging: Any = None
    tolerance: Any = None
    max_updates: Any = None
    updates_per_step: Any = None
    window: Any = None
    batch_size: Any = None
    fourier_features: Any = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, checked(name, value))
        if self.width is not None and self.width % 2:
            raise ValueError(f"width must be even, because neurons come in pairs, got {self.width}")

    def given(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if getattr(self, field.name) is not None}

    def completed(self, n_numbers: int, has_images: bool) -> "Options":
        """Fill in the defaults for observations with so many real numbers."""
        defaults = Options(width=256, depth=1, radius=400, step_size=1.0, td_lambda=0.9, averaging=0.25, tolerance=0.01)
        defaults = replace(defaults, updates_per_step=50, window=4096, fourier_features=0)
        if 0 < n_numbers <= 8:  # few inputs: the data is dense enough to resolve sharp features
            defaults = replace(defaults, step_size=2.0, fourier_features=16)
        elif n_numbers > 64:  # many: an update costs more, and repeating a row mostly fits its noise
            defaults = replace(defaults, width=128, updates_per_step=10)
        if has_images or self.batch_size or (self.depth or 1) > 1:
            defaults = replace(defaults, radius=100, step_size=1e-3, batch_size=256, updates_per_step=10)
        if has_images:
            defaults = replace(defaults, width=128, batch_size=64, updates_per_step=2)
        elif n_numbers == 0:
            # The network can hold any table, and on a table the TD(0) solution has the least variance.
            defaults = replace(defaults, td_lambda=0.0)
        if self.radius is None and n_numbers and not defaults.batch_size:
            defaults = replace(defaults, radius_growth=1.25)
        return replace(defaults, **self.given())


def make_network(
    options: Options, n_inputs: int, n_active: int, extractors: tuple[nn.Module, ...], generator: th.Generator
) -> Network:
    """
    Draw a network whose output starts at 0: its last layer holds each neuron twice, with opposite signs.

    :param n_inputs: d, image features included
    :param n_active: How many inputs are not zeros of a one-hot code
    """
    m = options.width
    if (n_weights := m * (n_inputs + m * (options.depth - 1))) > MAX_WEIGHTS:
        raise ValueError(
            f"{n_inputs:,} inputs at width {m} and depth {options.depth} make {n_weights:,} weights; the limit is "
            f"{MAX_WEIGHTS:,}. Use a smaller width or a smaller space."
        )
    layers = [th.randn(n_inputs, m, generator=generator) / n_active**0.5]
    layers += [th.randn(m, m, generator=generator) * (2 / m) ** 0.5 for _ in range(options.depth - 1)]
    if options.batch_size is None:
        layers[0][:, :: 2 * STURDY_EVERY] *= STURDY_GAIN
    layers[-1][:, 1::2] = layers[-1][:, ::2]
    signs = th.tensor([1.0, -1.0]).repeat(m // 2)
    if options.batch_size is None:
        # A projection visits all the weights and an update only the active ones: keep its share of the time small.
        return WideNetwork(layers[0], signs, options.step_size, options.radius, period=64 * n_inputs // n_active)
    return DeepNetwork(layers, signs, options.step_size, options.radius, options.batch_size, True, n_active**0.5, extractors)
