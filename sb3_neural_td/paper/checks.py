"""The paper's arguments as checked NumPy arrays."""

import math
from numbers import Real

import numpy as np

from sb3_neural_td.core.options import checked
from sb3_neural_td.encoding.arrays import Numbers, as_array, as_column, check_finite, refuse_rows


def as_shaped(data: Numbers, name: str, *shape: int | str) -> np.ndarray:
    """A finite array that is not empty. A number in ``shape`` is a required size, and a letter stands for any size."""
    array = as_array(data, name)
    if array.shape[:1] == (0,):
        raise ValueError(f"{name} has no rows")
    if len(shape) == 1:
        array = as_column(array, name)
    fits = (size > 0 if isinstance(wanted, str) else size == wanted for size, wanted in zip(array.shape, shape, strict=True))
    if array.ndim != len(shape) or not all(fits):
        written = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise ValueError(f"{name} must have shape ({written}), got {array.shape}")
    check_finite(array, name)
    return array


def as_weights(w: Numbers, b: Numbers, d: int, name: str = "w0") -> tuple[np.ndarray, np.ndarray]:
    """Float64 copies of the (m, d) weights and the (m,) signs."""
    w = as_shaped(w, name, "m", d)
    b = as_shaped(b, "b", len(w))
    refuse_rows(np.abs(b) != 1, b, "b", "but each sign must be -1 or +1")
    return w.astype(np.float64), b.astype(np.float64)


def as_discounts(gamma: Numbers, n: int) -> np.ndarray:
    """(n,) discounts from one number or from one for each row."""
    array = as_array(gamma, "gamma")
    if array.ndim == 0:
        return np.full(n, checked("gamma", array.item()))
    array = as_shaped(array, "gamma", n)
    refuse_rows((array < 0) | (array > 1), array, "gamma", "but a discount must be from 0 to 1")
    return array


def as_order(order: Numbers | None, n: int) -> np.ndarray:
    """Row numbers below ``n``; by default each once."""
    if order is None:
        return np.arange(n, dtype=np.int32)
    array = as_shaped(order, "order", "T")
    if array.dtype == bool:
        raise ValueError("order must hold row numbers, not a mask")
    refuse_rows((array < 0) | (array >= n) | (array % 1 != 0), array, "order", f"but rows are numbered from 0 to {n - 1}")
    return array.astype(np.int32)


def as_radius(radius: Numbers) -> float:
    """B, where inf means no ball."""
    return checked("radius", radius, (Real, 1e-9, math.inf))
