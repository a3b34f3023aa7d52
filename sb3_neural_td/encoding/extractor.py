"""The critic's default feature extractor for images."""

import math

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

#: About the patches along an image's shorter side
PATCHES = 12


class SmallCNN(BaseFeaturesExtractor):
    """
    Two convolutions: patches that do not overlap, then 3 x 3 with stride 2.

    It costs a small share of SB3's ``NatureCNN``, so the critic can have its own beside the actor's.
    """

    def __init__(self, observation_space: spaces.Box) -> None:
        channels, height, width = observation_space.shape
        patch = max(1, min(height, width) // PATCHES)
        rows, columns = (math.ceil(side / patch) for side in (height, width))
        super().__init__(observation_space, features_dim=32 * math.ceil(rows / 2) * math.ceil(columns / 2))
        self.layers = nn.Sequential(
            nn.ZeroPad2d((0, -width % patch, 0, -height % patch)),
            nn.Conv2d(channels, 16, patch, stride=patch),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)
