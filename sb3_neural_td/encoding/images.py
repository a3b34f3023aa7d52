"""The layout and the scales of images. The scales come from the pixels, never from their dtype."""

import numpy as np
from gymnasium import spaces

from sb3_neural_td.encoding.arrays import Array
from sb3_neural_td.encoding.statistics import inliers

#: About the pixels from which the medians are estimated
N_PIXELS = 2**20
#: A channel has drifted once its reach has grown by the first factor or shrunk by the second
GROWN = 2
SHRUNK = 8


def channels_first(images: Array, space: spaces.Box) -> Array:
    """A view of one image or of a batch as (n, channels, height, width). The shortest axis holds the channels."""
    shape = images.shape[-3:] if images.ndim >= 3 else space.shape
    stack = images.reshape(-1, *shape)
    return stack if np.argmin(shape) == 0 else stack.swapaxes(1, 3).swapaxes(2, 3)


def channels_first_space(space: spaces.Box) -> spaces.Box:
    shape = space.shape if np.argmin(space.shape) == 0 else (space.shape[2], *space.shape[:2])
    return spaces.Box(space.low.min(), space.high.max(), shape, space.dtype.type)


def pixel_scales(stack: np.ndarray) -> np.ndarray:
    """
    (2, channels): each channel's median, and the furthest that its pixels reach from it, leaving out frames that are outliers.

    :param stack: (n, channels, height, width)
    """
    some_frames = stack[:: 1 + stack.size // N_PIXELS]
    medians = np.median(some_frames.astype(np.float64), axis=(0, 2, 3))
    reaches = np.empty(stack.shape[:2])
    for channel, median in enumerate(medians):
        pixels = stack[:, channel]
        reaches[:, channel] = np.maximum(pixels.max((1, 2)) - median, median - pixels.min((1, 2)))
    return np.stack([medians, reaches.max(0, where=inliers(reaches), initial=0)])


def pixels_have_drifted(old: np.ndarray, new: np.ndarray) -> bool:
    """Compare two results of ``pixel_scales``. A channel that has gone blank keeps its scales."""
    (old_median, old_reach), (median, reach) = old, new
    moved = (np.abs(median - old_median) > old_reach) | (reach > GROWN * old_reach) | (reach < old_reach / SHRUNK)
    return bool(np.any(moved & (reach > 0)))
