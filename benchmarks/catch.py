"""A small pixel task. Its id is ``ENV_ID``, and ``LARGE_ID`` has a screen of about Atari's size."""

import gymnasium as gym
import numpy as np

ENV_ID = "benchmarks.catch:Catch-v0"
LARGE_ID = "benchmarks.catch:LargeCatch-v0"
CELLS = 10


class Catch(gym.Env):
    """A ball falls for nine steps. Move the paddle under it for +1, or miss it for -1. Chance scores -0.8."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, pixels: int = 4, channels: int = 1) -> None:
        self.pixels = pixels
        self.channels = channels
        self.observation_space = gym.spaces.Box(0, 255, (CELLS * pixels, CELLS * pixels, channels), np.uint8)

    def _screen(self) -> np.ndarray:
        grid = np.zeros((CELLS, CELLS, self.channels), np.uint8)
        grid[-1, self.paddle], grid[self.height, self.ball] = 160, 255
        return grid.repeat(self.pixels, 0).repeat(self.pixels, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 0, self.np_random.integers(CELLS, size=2)
        return self._screen(), {}

    def step(self, action):
        self.height, self.paddle = self.height + 1, min(max(self.paddle + int(action) - 1, 0), CELLS - 1)
        landed = self.height == CELLS - 1
        return self._screen(), landed * (1.0 if self.paddle == self.ball else -1.0), landed, False, {}


gym.register("Catch-v0", lambda render_mode=None: Catch(), max_episode_steps=CELLS)
gym.register("LargeCatch-v0", lambda render_mode=None: Catch(pixels=8, channels=4), max_episode_steps=CELLS)
