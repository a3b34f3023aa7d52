"""
Everything that a critic saved by an earlier release needs in order to load. docs/architecture.md lists the formats.

A ``state`` is a state dict that holds a critic's entries under ``prefix``, such as "critic." in a policy's.
"""

from collections.abc import Mapping, MutableMapping
from typing import cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_neural_td.defaults import Use
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.spaces import count_numbers, is_image, select_keys, subspaces
from sb3_neural_td.storage.files import FORMAT_VERSION, check_version

#: The integer entries that are now held as floats. Any other is a constant of an extractor, and is no longer saved.
_COUNTS = ("encoder.n_fitted", "num_batches_tracked")


def critic_format(state: Mapping[str, th.Tensor], prefix: str = "") -> int | None:
    """The format of the critic under ``prefix``, or None if the state holds no entry of one there."""
    if f"{prefix}_extra_state" in state:
        return round(state[f"{prefix}_extra_state"][0].item())
    if any(name.startswith((f"{prefix}learner.", f"{prefix}encoder.")) for name in state):
        return FORMAT_VERSION
    return None


def legacy_gamma(state: Mapping[str, th.Tensor], prefix: str = "") -> float:
    """The discount, which formats 1 and 2 kept in the state."""
    return state[f"{prefix}_extra_state"][1].item()


def upgrade_critic_state(state: MutableMapping[str, th.Tensor], prefix: str, critic: nn.Module) -> None:
    """
    Rewrite the entries of a critic of format 1 or 2 as today's, in place. Today's are left as they are.

    :param critic: The critic that will load them. It is read only for the shapes of the entries that they lack.
    """
    version = critic_format(state, prefix)
    if version is None or version == FORMAT_VERSION:
        return
    check_version(version, "The saved critic")
    reward_range = state.pop(f"{prefix}_extra_state")[2:]
    state[f"{prefix}learner.bound.extremes"] = reward_range if len(reward_range) else reward_range.new_zeros(2)
    numbers = state.pop(f"{prefix}learner._extra_state")
    state[f"{prefix}learner.shift_and_scale"] = numbers[:2]
    state[f"{prefix}learner.work"] = numbers[2]
    state[f"{prefix}learner.seed_halves"] = numbers[3:]
    for name in [name for name in state if name.startswith(prefix)]:
        if name.endswith(_COUNTS):
            state[name] = state[name].double()
        elif not state[name].is_floating_point() or state[name].numel() == 0:
            del state[name]
    _upgrade_encoder(state, f"{prefix}encoder.", cast(Encoder, critic.encoder))


def _upgrade_encoder(state: MutableMapping[str, th.Tensor], prefix: str, encoder: Encoder) -> None:
    """Add the scales under which the encoder works as it did: all inputs read, no heavy tails, and pixels only divided."""
    state[f"{prefix}gains"] = th.ones_like(encoder.gains)
    if encoder.numbers:
        state[f"{prefix}tails"] = th.zeros_like(encoder.tails)
    if not encoder.images:
        return
    ranges = state.pop(f"{prefix}ranges", th.zeros(len(encoder.images)))  # format 1 has none
    divisors = []
    for largest, space in zip(ranges.tolist(), encoder.image_spaces(), strict=True):
        by_dtype = 255.0 if space.dtype == np.uint8 else 1.0
        divisors += [largest or by_dtype] * space.shape[0]
    state[f"{prefix}pixels"] = th.tensor([[0.0] * len(divisors), divisors])


def upgrade_critic_file(
    state: Mapping[str, th.Tensor], options: Mapping[str, object], observation_space: spaces.Space
) -> dict[str, object]:
    """The entries of a file from ``NeuralTDCritic.save`` that format 1 or 2 lacks, or holds only in part."""
    if critic_format(state) not in (1, 2):
        return {}
    # These files leave out a ``radius_growth`` that is off, and always name the radius.
    return {"gamma": legacy_gamma(state), "options": legacy_options(options, observation_space)}


def legacy_options(given: Mapping[str, object], observation_space: spaces.Space, use: Use = "values") -> dict[str, object]:
    """
    The keyword arguments of a critic that release 0.1.0 or 0.2.0 built from ``given``, with every option filled in.

    Their files hold only what was given, so these defaults are part of formats 1 and 2. Never tune them.
    """
    keys = cast(list[str] | None, given.get("observation_keys"))
    observed = subspaces(select_keys(observation_space, keys))
    n_numbers = count_numbers(observed)
    has_images = any(map(is_image, observed))
    present = {name: value for name, value in given.items() if value is not None or name == "seed"}
    mini_batches = has_images or "batch_size" in present or present.get("depth", 1) != 1

    options: dict[str, object] = {"network": "wide", "width": 256, "depth": 1, "fourier_features": 0, "batch_size": None}
    options |= {"radius": 400, "radius_growth": 0, "step_size": 1, "td_lambda": 0.9, "averaging": 0.25}
    options |= {"tolerance": 0.01, "max_updates": None, "updates_per_step": 50, "window": 4096}
    table: list[tuple[bool, dict[str, object]]] = [
        (0 < n_numbers <= 8, {"step_size": 2, "fourier_features": 16}),
        (n_numbers > 64, {"width": 128, "updates_per_step": 10}),
        (n_numbers == 0 and not has_images, {"td_lambda": 0}),
        (n_numbers > 0 and not mini_batches and "radius" not in present, {"radius_growth": 1.25}),
        (use == "dqn", {"updates_per_step": 128}),
        (use in ("sac", "td3"), {"updates_per_step": 256}),
        (use in ("dqn", "td3"), {"step_size": 0.5}),
        (mini_batches, {"network": "torch", "radius": 100, "step_size": 1e-3, "batch_size": 256, "updates_per_step": 10}),
        (has_images, {"width": 128, "batch_size": 64, "updates_per_step": 4 if use == "a2c" else 2}),
        (mini_batches and use in ("dqn", "sac", "td3"), {"updates_per_step": 8 if has_images else 64}),
    ]
    for applies, row in table:
        if applies:
            options |= row
    return options | present
