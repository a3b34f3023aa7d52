"""Torch's linear layers, run and differentiated by the compiled kernel."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch as th
from torch import nn

from sb3_neural_td.core import dense


class CompiledLayers:
    """
    The weights stay the modules', and are read in place.

    :param groups: The layers in order. The last group holds all the heads, whose outputs are joined.
    :param activation: One of the kinds in ``dense``
    """

    def __init__(self, groups: list[list[nn.Linear]], activation: int) -> None:
        self.activation = activation
        self.sizes = np.array([groups[0][0].in_features, *(sum(layer.out_features for layer in group) for group in groups)])
        self.parameters = [getattr(layer, name) for group in groups for name in ("weight", "bias") for layer in group]
        self.views = [weights.detach().numpy().reshape(-1) for weights in self.parameters]
        ends = np.cumsum([0, *map(len, self.views)])
        #: Where each of the parameters is among the kernel's flat weights
        self.places = [slice(start, stop) for start, stop in pairwise(ends.tolist())]

    def heads(self, features: np.ndarray) -> np.ndarray:
        """The last layer's outputs, (n, outputs)."""
        return dense.outputs(np.concatenate(self.views), self.sizes, self.activation, features)

    def gradient(self, features: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The flat gradient of a loss that has these float32 ``slopes`` in the ``heads``."""
        weights = np.concatenate(self.views)
        gradient = np.empty_like(weights)
        dense.weight_gradient(gradient, weights, self.sizes, self.activation, features, slopes)
        return gradient

    def split(self, gradient: np.ndarray) -> list[np.ndarray]:
        """A flat view for each of ``parameters``."""
        return [gradient[place] for place in self.places]


def are_plain(layers: Sequence[object]) -> bool:
    """Whether the kernel can train all these layers."""
    return all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)


def is_plain(weights: th.Tensor) -> bool:
    return weights.is_cpu and weights.dtype == th.float32 and weights.is_contiguous() and weights.requires_grad


def is_altered(module: nn.Module) -> bool:
    """Whether a module has hooks, hooks on its weights' gradients, or a ``forward`` of its own."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module):
        return True
    return any(weights._backward_hooks for weights in module._parameters.values() if weights is not None)
