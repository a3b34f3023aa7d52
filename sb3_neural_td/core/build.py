"""From options to a network with its initial weights."""

import torch as th
from torch import nn

from sb3_neural_td.core.deep import DeepNetwork
from sb3_neural_td.core.minibatch import TorchNetwork
from sb3_neural_td.core.network import Network, WideNetwork
from sb3_neural_td.core.options import Options

MAX_WEIGHTS = 2**26
#: With long steps, noisy targets can switch off every neuron at an input, and then nothing is learned there again.
#: So one pair in so many starts with weights that are so much larger, and whose gates hardly move.
STURDY_EVERY = 8
STURDY_GAIN = 16.0
#: Updates between two projections of the wide network, if all its inputs are dense
PERIOD = 64


def make_network(
    options: Options, n_inputs: int, n_active: int, n_choices: int, extractors: tuple[nn.Module, ...], generator: th.Generator
) -> Network:
    """
    Draw the network that ``options.network`` names. Its output starts at 0.

    :param n_inputs: d, image features included
    :param n_active: How many inputs are not zeros of a one-hot code
    :param n_choices: The number of Discrete actions, whose one-hot code comes last, or 0
    """
    n_weights = options.width * (n_inputs + options.width * (options.depth - 1))
    if n_weights > MAX_WEIGHTS:
        raise ValueError(
            f"{n_inputs:,} inputs at width {options.width} and depth {options.depth} make {n_weights:,} weights; "
            f"the limit is {MAX_WEIGHTS:,}. Use a smaller width or a smaller space."
        )
    if options.network == "deep":
        hidden = [options.width] * options.depth
        batch_size = options.batch_size or 1
        return DeepNetwork(n_inputs - n_choices, hidden, n_choices, options.step_size, options.radius, batch_size, generator)
    layers, signs = _paired_layers(options, n_inputs, n_active, generator)
    if options.network == "wide":
        (weights,) = layers
        weights[:, :: 2 * STURDY_EVERY] *= STURDY_GAIN
        weights[:, 1 :: 2 * STURDY_EVERY] *= STURDY_GAIN
        # A projection visits all the weights and an update only the active ones: keep its share of the time small.
        return WideNetwork(weights, signs, options.step_size, options.radius, period=PERIOD * n_inputs // n_active)
    return TorchNetwork(
        layers, signs, options.step_size, options.radius, options.batch_size or 1, gain=n_active**0.5, extractors=extractors
    )


def _paired_layers(
    options: Options, n_inputs: int, n_active: int, generator: th.Generator
) -> tuple[list[th.Tensor], th.Tensor]:
    """Layers whose last holds each neuron twice, and output signs under which the two cancel."""
    m = options.width
    layers = [th.randn(n_inputs, m, generator=generator) / n_active**0.5]
    layers += [th.randn(m, m, generator=generator) * (2 / m) ** 0.5 for _ in range(options.depth - 1)]
    layers[-1][:, 1::2] = layers[-1][:, ::2]
    return layers, th.tensor([1.0, -1.0]).repeat(m // 2)
