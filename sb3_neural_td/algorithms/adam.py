"""Steps of torch's Adam, taken in place on the optimizer's own state. On a small network its ``step`` is mostly overhead."""

from collections.abc import Sequence

import numpy as np
import torch as th

from sb3_neural_td.core import dense

#: Settings under which a step is not plain Adam's
_VARIANTS = ("weight_decay", "amsgrad", "maximize", "differentiable", "capturable")
#: Settings that choose how torch computes a step
_BACK_ENDS = ("fused", "foreach", "capturable", "differentiable")


def fuse(optimizer: th.optim.Optimizer) -> None:
    """Let plain Adam run fused, which makes the same steps in less time."""
    if type(optimizer) is th.optim.Adam:
        for group in optimizer.param_groups:
            if group["fused"] is None and not any(group[name] for name in _BACK_ENDS):
                group["fused"] = True


def descend(optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor], gradients: Sequence[np.ndarray]) -> None:
    """Take the optimizer's step along flat float32 gradients. Any but a plain Adam on the CPU takes it itself."""
    if not _is_plain(optimizer, parameters):
        for weights, gradient in zip(parameters, gradients, strict=True):
            weights.grad = th.from_numpy(gradient).reshape(weights.shape).to(weights)
        optimizer.step()
        return
    (group,) = optimizer.param_groups
    settings = (float(group["lr"]), *map(float, group["betas"]), float(group["eps"]))
    for weights, gradient in zip(parameters, gradients, strict=True):
        state = optimizer.state[weights]
        n_steps = state["step"].numpy()
        n_steps += 1
        moments = (state["exp_avg"].numpy().reshape(-1), state["exp_avg_sq"].numpy().reshape(-1))
        dense.adam(weights.detach().numpy().reshape(-1), gradient, *moments, float(n_steps), *settings)


def _is_plain(optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor]) -> bool:
    """Its first step is its own too, because that makes its state."""
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) != 1 or "step" in vars(optimizer):
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    (group,) = optimizer.param_groups
    if any(group[name] for name in _VARIANTS) or len(group["params"]) != len(parameters):
        return False
    return all(optimizer.state.get(weights) and weights.is_cpu and weights.is_contiguous() for weights in parameters)
