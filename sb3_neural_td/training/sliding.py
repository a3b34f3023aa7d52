"""The scales of the deep network in replay. They move a little all the time, so it never needs a refit."""

import math

import numpy as np

from sb3_neural_td.core.learner import ROUNDING, SMALLEST_SCALE, Learner, rms
from sb3_neural_td.core.network import ValueUnits
from sb3_neural_td.defaults import REPLAY
from sb3_neural_td.encoding.encoder import Encoder
from sb3_neural_td.encoding.standard import StandardEncoder
from sb3_neural_td.training.scales import Scales

#: The value scale is the mean over about so many of the latest targets
VALUE_MEMORY = 50_000


class SlidingScales(Scales):
    """The output layer is rescaled exactly with the targets, as in PopArt (van Hasselt et al. 2016)."""

    encoder: StandardEncoder

    def follow_replay(self, parts: list[np.ndarray], targets: np.ndarray) -> None:
        sample = [part[: REPLAY.slide_rows] for part in parts]
        self.encoder.slide(sample, REPLAY.slide if self.learner.n_updates else 1.0)

    def novelty(self, parts: list[np.ndarray]) -> np.ndarray | float:
        """The distance from the mean observation, in spreads. This network soon gives unseen states the common value too."""
        if not self.encoder.n_observed:
            return 0.0
        state = self.encoder.encode(parts).values[:, : self.encoder.n_observed]
        distances = np.sqrt(np.square(state, dtype=np.float64).mean(1))
        return distances - distances.mean()

    def make_room(self, parts: list[np.ndarray], targets: np.ndarray) -> None:
        old = self.learner.units
        share = len(targets) / (len(targets) + min(self.learner.n_updates, VALUE_MEMORY))
        shift = old.shift + share * (float(targets.mean()) - old.shift)
        scale = math.sqrt((1 - share) * old.scale**2 + share * rms(targets - old.shift) ** 2)
        new = ValueUnits(shift, max(scale, ROUNDING * abs(shift), SMALLEST_SCALE))
        if self.learner.n_updates:
            self.learner.network.change_units(old, new)
        self.learner.set_units(new)


def scales_of(encoder: Encoder, learner: Learner) -> Scales:
    return (SlidingScales if isinstance(encoder, StandardEncoder) else Scales)(encoder, learner)
