"""
A vector of 64 floats for Numba.

Left to itself, the compiler keeps a layer's running sums in memory. An explicit vector type keeps them in registers,
and LLVM splits it into whatever the processor has (four AVX-512 registers, eight AVX2, sixteen NEON).

Numba's disk cache does not notice edits to this file: after one, touch ``kernel.py`` and ``dense.py``.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

LANES = 64
#: For a loop that holds five vectors at once. Only AVX-512 has the registers for so many of the full width.
NARROW_LANES = LANES if binding.get_host_cpu_features().get("avx512f") else 16
_INT = ir.IntType(32)
#: Callers leave out an intrinsic's first argument, which Numba's own annotations do not show
intrinsic: Callable[[Any], Any] = extending.intrinsic


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first use, without the GIL, and cache on disk where some cache folder is writable."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


@numba.njit(inline="always")
def vectors(n: int) -> np.ndarray:
    """(n, 64) zeros that start on a cache line. Numba's own arrays may start halfway, which splits every access in two."""
    spare = np.zeros(n * LANES + 16, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + n * LANES].reshape(n, LANES)


class _Lanes(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"lanes{count}")
        self.count = count


def _vector(lanes: _Lanes) -> Any:
    return ir.VectorType(ir.FloatType(), lanes.count)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _vector(numba_type))


def _address(context: Any, builder: Any, signature: Any, args: Any, checked: bool = True) -> Any:
    """Address of ``array[row, 0]``, where the array and the row are the first two arguments."""
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    index = [context.cast(builder, args[1], signature.args[1], types.intp)]
    index += [context.get_constant(types.intp, 0)] * (kind.ndim - 1)
    return cgutils.get_item_pointer(context, builder, kind, array, index, boundscheck=checked and context.enable_boundscheck)


def _vector_address(context: Any, builder: Any, signature: Any, args: Any, lanes: _Lanes) -> Any:
    return builder.bitcast(_address(context, builder, signature, args), _vector(lanes).as_pointer())


def _loader(lanes: _Lanes) -> Any:
    @intrinsic
    def load(_: Any, array: Any, row: Any) -> Any:
        """``array[row]`` of a float32 array with a column for each lane."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(_vector_address(context, builder, signature, args, lanes), typ=_vector(lanes), align=4)

        return lanes(array, row), generate

    return load


@intrinsic
def store(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """``array[row] = vector``."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_address(context, builder, signature, args, vector), align=4)

    return types.void(array, row, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, row: Any) -> Any:
    """Start moving ``array[row]`` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args, checked=False), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *map(_INT, (0, 3, 1))]
        )

    return types.void(array, row), generate


def _splatter(lanes: _Lanes) -> Any:
    @intrinsic
    def splat(_: Any, value: Any) -> Any:
        """A vector of copies of one number."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = builder.insert_element(_vector(lanes)(None), context.cast(builder, args[0], value, types.float32), _INT(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes.count)(None))

        return lanes(value), generate

    return splat


load = _loader(_Lanes(LANES))
splat = _splatter(_Lanes(LANES))
load_narrow = _loader(_Lanes(NARROW_LANES))
splat_narrow = _splatter(_Lanes(NARROW_LANES))


@intrinsic
def where_positive(_: Any, gate: Any, vector: Any) -> Any:
    """``vector`` in the lanes where ``gate`` > 0, and 0 in the others."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = _vector(gate)(None)
        return builder.select(builder.fcmp_ordered(">", args[0], zeros), args[1], zeros)

    return gate(gate, vector), generate


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, by adding halves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while (half := value.type.count // 2) > 0:
            masks = (ir.VectorType(_INT, half)(list(range(start, start + half))) for start in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, _INT(0))

    return types.float32(vector), generate


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        # "contract" lets a product and a sum become one fused instruction.
        return left(left, right), lambda _, builder, __, args: getattr(builder, instruction)(*args, flags=["contract"])

    @overload(symbol)
    def for_lanes(left, right):  # type: ignore[no-untyped-def]  # Numba wants the signatures equal
        return (lambda left, right: apply(left, right)) if isinstance(left, _Lanes) and left == right else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
