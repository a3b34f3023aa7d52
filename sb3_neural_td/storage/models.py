"""
What a saved policy says about its critics, and the migrations of older ones. docs/architecture.md lists the formats.

A ``state`` is a policy's state dict, under ``prefix`` if the policy is part of a larger module.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_neural_td.defaults import Use
from sb3_neural_td.signatures import parameters_of
from sb3_neural_td.storage.files import FORMAT_VERSION, check_version
from sb3_neural_td.storage.migrations import critic_format, legacy_gamma, legacy_options, upgrade_critic_state

type State = dict[str, th.Tensor]
type OptimizerState = dict[str, Any]

#: The header's key in the metadata of a state dict, which torch saves with it but does not count among its entries
HEADER = "neural_td"


class Header(TypedDict):
    """All that it takes to build a policy's critics again, whatever the defaults are."""

    format: int
    gamma: float
    n_critics: int
    options: dict[str, object]


def is_legacy(state: State, prefix: str = "") -> bool:
    """Whether the policy has format 1 or 2."""
    return f"{prefix}critic._extra_state" in state


def critic_prefixes(n_critics: int, prefix: str = "") -> list[str]:
    return [f"{prefix}critic.", *(f"{prefix}twins.{i}." for i in range(n_critics - 1))]


def read_header(
    state: State, prefix: str, metadata: Mapping[str, Any], given: Mapping[str, object], space: spaces.Space, use: Use
) -> Header | None:
    """
    The header that was saved, or that an older file implies. A state that was put together by hand has none.

    :param given: The user's options for the critic, which win over the saved ones
    """
    if is_legacy(state, prefix):
        version = critic_format(state, f"{prefix}critic.")
        assert version is not None
        check_version(version, "The saved policy")
        options = legacy_options(given, space, use)
        n_critics = sum(name.startswith(prefix) and name.endswith("learner._extra_state") for name in state)
        if use == "dqn" and options["network"] == "wide":
            n_critics = 2  # format 1 has no twin
        return Header(format=version, gamma=legacy_gamma(state, f"{prefix}critic."), n_critics=n_critics, options=options)
    header: Header | None = metadata.get(HEADER)
    if header is None or critic_format(state, f"{prefix}critic.") is None:
        return None
    check_version(header["format"], "The saved policy")
    present = {name: value for name, value in given.items() if value is not None}
    options = header["options"] | present
    if options["radius"] != header["options"]["radius"] and "radius_growth" not in present:
        options["radius_growth"] = 0.0  # as whenever a radius is given
    return Header(format=FORMAT_VERSION, gamma=header["gamma"], n_critics=header["n_critics"], options=options)


def upgrade_policy_state(state: State, prefix: str, policy: BasePolicy, critics: list[nn.Module], fresh_units: State) -> None:
    """
    Rewrite a policy of format 1 or 2 as today's, in place.

    :param critics: Those that will load it, in the order of ``critic_prefixes``
    :param fresh_units: The state of ``Units`` that change nothing
    """
    if not is_legacy(state, prefix):
        return
    prefixes = critic_prefixes(len(critics), prefix)
    if critic_format(state, prefixes[0]) == 1:
        _add_value_head(state, prefix, policy)
        _add_twins(state, prefixes)
    _upgrade_units(state, f"{prefix}units.", fresh_units, policy.observation_space)
    for critic_prefix, critic in zip(prefixes, critics, strict=True):
        upgrade_critic_state(state, critic_prefix, critic)


def _in_value_head(policy: BasePolicy, name: str) -> bool:
    """Whether a weight is one of the stock value network's, which format 1 never kept."""
    is_plain = type(getattr(policy, "mlp_extractor", None)) is MlpExtractor
    return name.startswith("value_net.") or (is_plain and name.startswith("mlp_extractor.value_net."))


def _add_value_head(state: State, prefix: str, policy: BasePolicy) -> None:
    for name, weights in policy.state_dict().items():
        if _in_value_head(policy, name):
            state[prefix + name] = weights


def _add_twins(state: State, prefixes: list[str]) -> None:
    """Format 1's DQN has no twin, so its critic is its own."""
    first = {name.removeprefix(prefixes[0]): entry for name, entry in state.items() if name.startswith(prefixes[0])}
    for prefix in prefixes[1:]:
        if critic_format(state, prefix) is None:
            state.update({prefix + name: entry for name, entry in first.items()})


def _upgrade_units(state: State, prefix: str, fresh: State, observation_space: spaces.Space) -> None:
    """A Box of bytes had no statistics, the other Boxes were counted, and zeros meant no normalisation."""
    parts = list(observation_space.values()) if isinstance(observation_space, spaces.Dict) else [observation_space]
    counted = [i for i, part in enumerate(parts) if isinstance(part, spaces.Box) and part.dtype != np.uint8]
    for name, entry in fresh.items():
        state.setdefault(prefix + name, entry)
    for count, index in enumerate(counted):
        moments = state.pop(f"{prefix}moments_{count}", None)
        if moments is not None and moments[1].any():
            state[f"{prefix}statistics_{index}"] = moments


def upgrade_optimizer_state(policy: BasePolicy, optimizer: th.optim.Optimizer, saved: OptimizerState) -> OptimizerState:
    """Renumber the weights of an on-policy optimizer of format 1, which held no value network."""
    names = [name for name, _ in policy.named_parameters()]
    places = [i for i, name in enumerate(names) if not _in_value_head(policy, name)]
    if _group_sizes(saved) != [len(places)] or _group_sizes(optimizer.state_dict()) != [len(names)]:
        return saved
    return {
        "state": {places[i]: moments for i, moments in saved["state"].items()},
        "param_groups": [saved["param_groups"][0] | {"params": list(range(len(names)))}],
    }


def _group_sizes(state: OptimizerState) -> list[int]:
    return [len(group["params"]) for group in state["param_groups"]]


def upgrade_parameters(parameters: dict[str, Any], policy: BasePolicy) -> dict[str, Any]:
    """Formats 1 and 2 hold the stock optimizer's state even where a policy builds its own, which then starts afresh."""
    if "policy.optimizer" not in parameters or not is_legacy(parameters.get("policy", {})):
        return parameters
    optimizer = policy.optimizer
    n_weights = len(list(policy.parameters()))
    if type(optimizer) is policy.optimizer_class and _group_sizes(optimizer.state_dict()) == [n_weights]:
        return parameters
    return parameters | {"policy.optimizer": optimizer.state_dict()}


def rebuild_policy(data: Mapping[str, Any], state: State) -> BasePolicy:
    """The policy of any SB3 model, from the settings in its zip and the state under "policy"."""
    policy_class = data["policy_class"]
    arguments = data.get("policy_defaults", {}) | data["policy_kwargs"]
    if data.get("use_sde"):
        arguments["use_sde"] = True
    if {"lr_schedule", "args"} & parameters_of(policy_class).keys():
        arguments["lr_schedule"] = BasePolicy._dummy_schedule
    policy = policy_class(data["observation_space"], data["action_space"], **arguments)
    policy.load_state_dict(state)
    return policy
