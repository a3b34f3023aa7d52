"""The mini-batch update in torch: any depth, device or feature extractor, with the same projection and averaging."""

import threading
from collections.abc import Iterator

import numpy as np
import torch as th
from torch import nn
from torch.optim.adam import adam

from sb3_neural_td.core.network import Network, first_layer, momentum_for
from sb3_neural_td.core.problem import Inputs, Problem

#: ``functional_call`` swaps weights into a module and out again, which two threads must not do at once
_SWAPPING = threading.Lock()
#: About the pixels in one pass without gradients. More would leave the cache, and be paged in afresh each time.
PIXELS = 2**19
#: A round of ``fit`` is this many times shorter than the wide network's, but holds at least ``FEWEST_BATCHES``
ROUND_DIVISOR = 8
IMAGE_ROUND_DIVISOR = 64
FEWEST_BATCHES = 8
#: Scaled pixels, which usually lie within ±1, are cut here
BRIGHTEST = 10.0
#: The rows in one pass without gradients: of numbers, and the fewest and the most of images
PASS_ROWS = 1024
FEWEST_IMAGES = 16
MOST_IMAGES = 256


class TorchNetwork(Network):
    """
    ReLU layers under the fixed output m^(-1/2) b, with one ball a layer. One layer is the paper's network.

    :param layers: The initial weights, (d, m) and then (m, m) each
    :param signs: (m,) b
    :param adaptive: Adam steps, or the paper's plain ones
    :param gain: A factor on the inputs
    :param extractors: A module for each stack of images. Their features enter through the last rows of the first layer.
        Their parameters become weights of this network.
    """

    moments: th.Tensor
    n_steps: th.Tensor
    fits_on_samples = True

    def __init__(
        self,
        layers: list[th.Tensor],
        signs: th.Tensor,
        step_size: float,
        radius: float,
        batch_size: int = 256,
        adaptive: bool = True,
        gain: float = 1.0,
        extractors: tuple[nn.Module, ...] = (),
    ) -> None:
        parameters = [dict(extractor.named_parameters()) for extractor in extractors]
        tensors = [tensor.detach() for named in parameters for tensor in named.values()] + layers
        super().__init__(th.cat([tensor.flatten() for tensor in tensors]), signs / len(signs) ** 0.5, step_size, radius)
        self.shapes = [tensor.shape for tensor in tensors]
        self.names = [list(named) for named in parameters]
        self.batch_size = batch_size
        self.adaptive = adaptive
        self.gain = gain
        self.register_buffer("moments", self.initial.new_zeros(2, len(self.initial)))
        self.register_buffer("n_steps", th.zeros(()))
        self.extractors = nn.ModuleList(extractors).eval()  # a value must not depend on the rest of its batch
        for module in self.extractors.modules():
            _strip(module)

    def round_size(self, n_rows: int) -> int:
        divisor = IMAGE_ROUND_DIVISOR if self.extractors else ROUND_DIVISOR
        return max(FEWEST_BATCHES * self.batch_size, super().round_size(n_rows) // divisor)

    def reset(self) -> None:
        super().reset()
        self.moments.zero_()
        self.n_steps.zero_()

    def balls(self, weights: th.Tensor) -> list[th.Tensor]:
        parts = weights.split([shape.numel() for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def forward(self, inputs: Inputs, weights: th.Tensor | None = None) -> th.Tensor:
        tensors = iter(self.balls(self.average if weights is None else weights))
        features = [
            _extract(extractor, {name: next(tensors) for name in names}, pixels)
            for extractor, names, pixels in zip(self.extractors, self.names, _scaled_images(inputs), strict=True)
        ]
        first, *hidden = tensors
        if features:  # one split, because the gradient of each slice would be as large as the whole layer
            sizes = [part.shape[1] for part in features]
            first, *blocks = first.split([first.shape[0] - sum(sizes), *sizes])
            features = [(part @ block)[inputs.frames] for part, block in zip(features, blocks, strict=True)]
        z = sum(features, first_layer(first, inputs.values * self.gain, inputs.columns))
        for layer in hidden:
            z = z.relu() @ layer
        return z.relu() @ self.signs

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.live.device)

    def _gather(self, inputs: Inputs, rows: np.ndarray) -> Inputs:
        batch = Inputs(self._tensor(inputs.values[rows]), self._tensor(inputs.columns[rows]))
        if not inputs.images:
            return batch
        used, frames = np.unique(inputs.frames[rows], return_inverse=True)
        images = tuple(self._tensor(stack[used]) for stack in inputs.images)
        return batch._replace(images=images, frames=self._tensor(frames), pixel_scales=self._tensor(inputs.pixel_scales))

    @th.no_grad()
    def outputs(self, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        n_pixels = sum(stack[:1].size for stack in inputs.images)
        size = min(max(PIXELS // n_pixels, FEWEST_IMAGES), MOST_IMAGES) if n_pixels else PASS_ROWS
        parts = [self(self._gather(inputs, rows[at : at + size])) for at in range(0, len(rows), size)]
        return th.cat(parts).cpu().numpy()

    def choice_outputs(self, inputs: Inputs, k: int) -> np.ndarray:
        rows = np.repeat(np.arange(len(inputs.values)), k)
        choices = inputs.take(rows)
        choices.columns[:, -1] += np.arange(len(rows)) % k
        return self.outputs(choices, np.arange(len(rows))).reshape(-1, k)

    def learn(self, problem: Problem, order: np.ndarray, horizon: float) -> float:
        self.moments[1].clamp_(min=0)  # a user may have added noise to the state
        self.n_steps.clamp_(min=0)
        batches = np.array_split(order, max(round(len(order) / self.batch_size), 1))
        return float(np.mean([self.step(problem, rows, len(rows) / (len(rows) + horizon)) for rows in batches]))

    def step(self, problem: Problem, rows: np.ndarray, rate: float, shares: np.ndarray | None = None) -> bool:
        """
        One update along the mean of δ∇Q over ``rows``, then the projection and the average.

        :param rate: The share of the way that the average moves to the live weights
        :param shares: The rows' weights in that mean, equal by default
        :return: Whether a ball bound
        """
        targets = self.live_targets(problem, rows)
        with th.enable_grad():
            weights = self.live.detach().requires_grad_()
            q = self(self._gather(problem.inputs, rows), weights)
            errors = (q.detach() - self._tensor(targets)) * (1 / len(rows) if shares is None else self._tensor(shares))
            (gradient,) = th.autograd.grad(q, weights, errors.to(q.dtype))
        if self.adaptive:
            state: tuple[list[th.Tensor], ...] = ([self.moments[0]], [self.moments[1]], [], [self.n_steps])
            momentum = momentum_for(problem, rows)
            settings = {"beta1": momentum, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "lr": self.step_size}
            adam([self.live], [gradient], *state, fused=True, amsgrad=False, maximize=False, **settings)  # type: ignore[arg-type, misc]
        else:
            self.live.sub_(gradient, alpha=self.step_size)
        bound = self.project(self.live)
        self.average.lerp_(self.live, rate)
        return bound


def _strip(module: nn.Module) -> None:
    """Take a module's parameters away, and leave only floating-point tensors in its state dict."""
    for name, _ in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        module.register_buffer(name, th.empty(0), persistent=False)
    for name, buffer in list(module.named_buffers(recurse=False)):
        if name == "num_batches_tracked":  # batch normalisation insists on loading it
            module.register_buffer(name, buffer.double())
        elif not buffer.is_floating_point() or buffer.numel() == 0:
            module.register_buffer(name, buffer, persistent=False)


def _scaled_images(inputs: Inputs) -> Iterator[th.Tensor]:
    """Each stack in standard units. A channel that has never varied is left out."""
    first = 0
    for stack in inputs.images:
        scales = inputs.pixel_scales[:, first : first + stack.shape[1], None, None]
        first += stack.shape[1]
        divisor = th.where(scales[1] > 0, scales[1], th.inf)
        yield stack.to(th.float32, copy=True).sub_(scales[0]).div_(divisor).clamp_(-BRIGHTEST, BRIGHTEST)


def _extract(extractor: nn.Module, weights: dict[str, th.Tensor], pixels: th.Tensor) -> th.Tensor:
    with _SWAPPING:
        return th.func.functional_call(extractor, weights, pixels, tie_weights=False)
