"""Migrations of the policies in older model zips and policy files. docs/architecture.md lists the formats."""

from typing import TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces

State: TypeAlias = dict[str, th.Tensor]


def upgrade_units(state: State, current: State, observation_space: spaces.Space) -> None:
    """
    Before format 3, a Box of bytes had no statistics, the other Boxes were counted, and zeros meant no normalisation.

    :param current: The statistics that change nothing, under today's names
    """
    parts = list(observation_space.values()) if isinstance(observation_space, spaces.Dict) else [observation_space]
    counted = [i for i, part in enumerate(parts) if isinstance(part, spaces.Box) and part.dtype != np.uint8]
    for name, identity in current.items():
        state.setdefault(name, identity)
    for count, index in enumerate(counted):
        moments = state.pop(f"units.moments_{count}", None)
        if moments is not None and moments[1].any():
            state[f"units.statistics_{index}"] = moments
