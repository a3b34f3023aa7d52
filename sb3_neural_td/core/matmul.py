"""
A matrix product with 64 columns on the right, in registers.

At these sizes it is faster than BLAS, and its speed does not depend on which BLAS is installed or how it is set up.
Numba's disk cache does not notice edits to this file: after one, touch ``dense.py``.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.cpu import CPUContext
from numba.core.typing import Signature

from sb3_neural_td.core.simd import LANES, compiled, intrinsic

#: Rows of the result that are summed at once, so that each load of the right matrix serves several
TILE_ROWS = 4
#: Columns that are summed at once without AVX-512, which alone has the registers for all of them
NARROW_TILE = 16
_INT = ir.IntType(32)


def _tile(n_rows: int) -> Callable[[np.ndarray, np.ndarray, np.ndarray, int], None]:
    """A compiled function that writes ``n_rows`` rows of ``left @ right`` into ``out``, from a given row on."""

    def generate(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        arrays = [context.make_array(kind)(context, builder, arg) for kind, arg in zip(signature.args[:3], args, strict=False)]
        features = context.codegen().magic_tuple()[2]
        vector = ir.VectorType(ir.FloatType(), LANES if "+avx512f" in features else NARROW_TILE)
        rows = [builder.add(args[3], cgutils.intp_t(i)) for i in range(n_rows)]
        depth = builder.extract_value(arrays[1].shape, 1)

        def address(which: int, row: ir.Value, column: ir.Value, kind: ir.Type) -> ir.Value:
            pointer = cgutils.get_item_pointer(context, builder, signature.args[which], arrays[which], [row, column])
            return builder.bitcast(pointer, kind.as_pointer())

        for column in map(cgutils.intp_t, range(0, LANES, vector.count)):
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
            with cgutils.for_range(builder, depth) as loop:
                right = builder.load(address(2, loop.index, column, vector), typ=vector, align=4)
                for row, partial in zip(rows, sums, strict=True):
                    factor = builder.load(address(1, row, loop.index, vector.element))
                    copies = builder.insert_element(vector(None), factor, _INT(0))
                    copies = builder.shuffle_vector(copies, copies, ir.VectorType(_INT, vector.count)(None))
                    product = builder.fmul(copies, right, flags=["contract"])
                    builder.store(builder.fadd(builder.load(partial), product, flags=["contract"]), partial)
            for row, partial in zip(rows, sums, strict=True):
                builder.store(builder.load(partial), address(0, row, column, vector), align=4)

    return intrinsic(lambda _, out, left, right, row: (types.void(out, left, right, types.intp), generate))


_several_rows = _tile(TILE_ROWS)
_one_row = _tile(1)


@compiled
def multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """
    ``out[:m] = left @ right[:k]``, in float32.

    :param left: (m, k), with any strides
    :param right: (k or more, 64), contiguous like ``out``
    """
    whole = len(left) - len(left) % TILE_ROWS
    for row in range(0, whole, TILE_ROWS):
        _several_rows(out, left, right, row)
    for row in range(whole, len(left)):
        _one_row(out, left, right, row)
