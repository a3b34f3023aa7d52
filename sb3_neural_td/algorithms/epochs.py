"""PPO's epochs on the compiled kernel. They take the steps that SB3's ``train`` would, on the same mini-batches."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import explained_variance
from torch import nn

from sb3_neural_td.algorithms.adam import descend
from sb3_neural_td.algorithms.layers import CompiledLayers, are_plain, is_altered, is_plain
from sb3_neural_td.core import dense
from sb3_neural_td.core.simd import compiled

ACTIVATIONS: dict[type, int] = {nn.Tanh: dense.TANH, nn.ReLU: dense.RELU}
#: SB3's constants: what keeps two divisions finite, and how far ``target_kl`` may be passed
SPREAD_EPSILON = 1e-8
NORM_EPSILON = 1e-6
KL_MARGIN = 1.5
LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class Batch(NamedTuple):
    features: np.ndarray
    actions: np.ndarray
    old_log_probs: np.ndarray
    advantages: np.ndarray
    squared_errors: np.ndarray


class Losses(NamedTuple):
    """A mini-batch's means, under SB3's names for them."""

    policy_gradient_loss: float
    entropy_loss: float
    clip_fraction: float
    approx_kl: float
    value_loss: float


@compiled
def _categorical(logits: np.ndarray, action: int, score: np.ndarray, entropy_slopes: np.ndarray) -> tuple[float, float]:
    """One row's log-probability and entropy. Their slopes in the logits are written to the last two arguments."""
    highest = logits.max()
    total = 0.0
    for logit in logits:
        total += math.exp(logit - highest)
    shift = highest + math.log(total)
    entropy = 0.0
    for i in range(len(logits)):
        score[i] = -math.exp(logits[i] - shift)
        entropy += score[i] * (logits[i] - shift)
    for i in range(len(logits)):
        entropy_slopes[i] = score[i] * (logits[i] - shift + entropy)
    score[action] += 1
    return logits[action] - shift, entropy


@compiled
def _normal(
    means: np.ndarray, log_std: np.ndarray, action: np.ndarray, score: np.ndarray, entropy_slopes: np.ndarray
) -> tuple[float, float]:
    """As ``_categorical``, with the slopes in the means and then in ``log_std``."""
    n = len(means)
    log_prob = 0.0
    entropy = 0.0
    for i in range(n):
        precision = math.exp(-log_std[i])
        z = (action[i] - means[i]) * precision
        log_prob -= 0.5 * z * z + log_std[i] + LOG_ROOT_TAU
        entropy += 0.5 + log_std[i] + LOG_ROOT_TAU
        score[i] = z * precision
        score[n + i] = z * z - 1
        entropy_slopes[n + i] = 1
    return log_prob, entropy


@compiled
def _surrogate(
    heads: np.ndarray, log_std: np.ndarray, batch: Batch, normalize: bool, clip_range: float, ent_coef: float
) -> tuple[np.ndarray, np.ndarray, Losses]:
    """The slopes of PPO's loss in the (n, outputs) heads and in ``log_std``, which is empty for categories."""
    n, n_heads = heads.shape
    advantages = batch.advantages.astype(np.float64)
    if normalize and n > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() * math.sqrt(n / (n - 1)) + SPREAD_EPSILON)
    slopes = np.empty((n, n_heads), np.float32)
    std_slopes = np.zeros(len(log_std), np.float32)
    score = np.zeros(n_heads + len(log_std))
    entropy_slopes = np.zeros(len(score))
    gain = entropies = n_clipped = divergence = 0.0
    for row in range(n):
        if len(log_std):
            log_prob, entropy = _normal(heads[row], log_std, batch.actions[row], score, entropy_slopes)
        else:
            log_prob, entropy = _categorical(heads[row], int(batch.actions[row, 0]), score, entropy_slopes)
        log_ratio = log_prob - batch.old_log_probs[row]
        ratio = math.exp(log_ratio)
        free = advantages[row] * ratio
        clipped = advantages[row] * min(max(ratio, 1 - clip_range), 1 + clip_range)
        weight = 0.0 if clipped < free else free
        for i in range(len(score)):
            slope = -(weight * score[i] + ent_coef * entropy_slopes[i]) / n
            if i < n_heads:
                slopes[row, i] = slope
            else:
                std_slopes[i - n_heads] += slope
        gain += min(free, clipped)
        entropies += entropy
        n_clipped += abs(ratio - 1) > clip_range
        divergence += ratio - 1 - log_ratio
    return slopes, std_slopes, Losses(-gain / n, -entropies / n, n_clipped / n, divergence / n, batch.squared_errors.mean())


def plain_layers(policy: ActorCriticPolicy) -> CompiledLayers | None:
    """The actor for the kernel, or None if it has any part, hook or setting that the kernel would miss."""
    if type(policy.mlp_extractor) is not MlpExtractor:
        return None
    body = list(policy.mlp_extractor.policy_net)
    layers = [*body[::2], policy.action_net]
    activations = {ACTIVATIONS.get(type(module)) for module in body[1::2]}
    if len(body) % 2 or len(activations) != 1 or not are_plain(layers):
        return None
    (activation,) = activations
    parameters = list(policy.parameters())
    modules = [policy, *policy.features_extractor.modules(), *policy.mlp_extractor.modules(), policy.action_net]
    plain = (
        type(policy.features_extractor) in (FlattenExtractor, CombinedExtractor)
        and type(policy.action_dist) in (CategoricalDistribution, DiagGaussianDistribution)
        and len(parameters) == 2 * len(layers) + hasattr(policy, "log_std")
        and all(map(is_plain, parameters))
        and not any(map(is_altered, modules))
        and not any(callable(getattr(type(policy), name, None)) for name in vars(policy))
    )
    if activation is None or not plain:
        return None
    return CompiledLayers([[cast(nn.Linear, layer)] for layer in layers], activation)


class Epochs:
    """
    One call of PPO's ``train``.

    :param read: Gives the first layer's inputs from the extractor's features
    """

    def __init__(self, model: sb3.PPO, layers: CompiledLayers, read: Callable[[th.Tensor], th.Tensor]) -> None:
        self.model = model
        self.layers = layers
        self.read = read
        self.clip_range = float(cast(Schedule, model.clip_range)(model._current_progress_remaining))
        noise = [model.policy.log_std] if hasattr(model.policy, "log_std") else []
        self.log_std = noise[0].detach().numpy() if noise else np.zeros(0, np.float32)
        self.parameters = [*layers.parameters, *noise]
        self.last_gradient: np.ndarray | None = None

    def run(self) -> None:
        model = self.model
        model.policy.set_training_mode(True)
        model._update_learning_rate(model.policy.optimizer)
        epochs = []
        for epoch in range(model.n_epochs):
            epochs.append(self._epoch())
            model._n_updates += 1
            if self._went_too_far(epochs[-1][-1]):
                if model.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {epochs[-1][-1].approx_kl:.2f}")
                break
        self._log(epochs)

    def _went_too_far(self, losses: Losses) -> bool:
        return self.model.target_kl is not None and losses.approx_kl > KL_MARGIN * self.model.target_kl

    def _batches(self) -> Iterator[Batch]:
        rows = next(self.model.rollout_buffer.get(None))
        features = cast(th.Tensor, self.model.policy.extract_features(rows.observations))
        errors = rows.returns - rows.old_values
        columns = (self.read(features), rows.actions, rows.old_log_prob, rows.advantages, errors**2)
        arrays = [np.ascontiguousarray(column.numpy(), np.float32) for column in columns]
        size = self.model.batch_size or len(features)
        return (Batch(*[array[at : at + size] for array in arrays]) for at in range(0, len(features), size))

    def _epoch(self) -> list[Losses]:
        model = self.model
        settings = (bool(model.normalize_advantage), self.clip_range, float(model.ent_coef))
        found = []
        for batch in self._batches():
            slopes, std_slopes, losses = _surrogate(self.layers.heads(batch.features), self.log_std, batch, *settings)
            found.append(losses)
            if self._went_too_far(losses):
                break
            self._step(np.concatenate([self.layers.gradient(batch.features, slopes), std_slopes]))
        return found

    def _step(self, gradient: np.ndarray) -> None:
        gradient *= min(self.model.max_grad_norm / (math.sqrt(gradient @ gradient) + NORM_EPSILON), 1)
        self.last_gradient = gradient.copy()
        descend(self.model.policy.optimizer, self.parameters, self._split(gradient))

    def _split(self, gradient: np.ndarray) -> list[np.ndarray]:
        """A flat view for each of ``parameters``."""
        return self.layers.split(gradient) + ([gradient[-len(self.log_std) :]] if len(self.log_std) else [])

    def _log(self, epochs: list[list[Losses]]) -> None:
        model = self.model
        if self.last_gradient is not None:  # for callbacks that log gradients
            for weights, gradient in zip(self.parameters, self._split(self.last_gradient), strict=True):
                weights.grad = th.from_numpy(gradient).reshape(weights.shape)
        last = epochs[-1][-1]
        buffer = model.rollout_buffer
        figures = Losses(*np.concatenate(epochs).mean(0))._asdict()
        figures["approx_kl"] = np.mean([losses.approx_kl for losses in epochs[-1]])
        figures["loss"] = last.policy_gradient_loss + model.ent_coef * last.entropy_loss + model.vf_coef * last.value_loss
        figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
        figures["clip_range"] = self.clip_range
        if len(self.log_std):
            figures["std"] = np.exp(self.log_std).mean()
        if model.clip_range_vf is not None:
            figures["clip_range_vf"] = cast(Schedule, model.clip_range_vf)(model._current_progress_remaining)
        for name, figure in figures.items():
            model.logger.record(f"train/{name}", float(figure))
        model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
