"""An LLVM intrinsic that Numba lacks: a register tile of a matrix product.

The grid's matrices are too small for BLAS, which would spend as long packing them as multiplying.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

SIMD_LANES = 8
_INT32 = ir.IntType(32)
_intrinsic: Any = intrinsic  # its own type keeps the typing context, which callers do not pass


def build_tile_kernel(row_count: int, vector_count: int) -> Any:
    """Return a kernel that holds `row_count` by `vector_count` vectors of out = a @ b in registers.

    Its arguments are flat arrays, each followed by (offset, strides), then the range of the inner index
    and the number of rows that exist. Rows past that number repeat the last one.
    """

    @_intrinsic
    def kernel(
        _: Any, out: Any, out_layout: Any, a: Any, a_layout: Any, b: Any, b_layout: Any, extent: Any
    ) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def get_pointer_and_strides(position: int) -> list[Any]:
                array = context.make_array(signature.args[position])(context, builder, values[position])
                offset, *strides = cgutils.unpack_tuple(builder, values[position + 1])
                return [builder.gep(array.data, [offset]), *strides]

            (out, out_row), (a, a_row, a_step), (b, b_step) = (
                get_pointer_and_strides(0),
                get_pointer_and_strides(2),
                get_pointer_and_strides(4),
            )
            first, stop, valid_row_count = cgutils.unpack_tuple(builder, values[6])
            vector, bits = ir.VectorType(context.get_value_type(a_type), SIMD_LANES), a_type.bitwidth
            multiply_add = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{SIMD_LANES}f{bits}"
            )

            def offset_pointer(base: Any, index: Any, stride: Any) -> Any:
                return builder.gep(base, [builder.mul(index, stride)])

            def get_vector_pointer(base: Any, column: int) -> Any:
                return builder.bitcast(
                    builder.gep(base, [first.type(column * SIMD_LANES)]), vector.as_pointer()
                )

            last = builder.sub(valid_row_count, valid_row_count.type(1))
            rows = [last.type(row) for row in range(row_count)]
            rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
            sums = [
                [cgutils.alloca_once_value(builder, vector(None)) for _ in range(vector_count)] for _ in rows
            ]
            with cgutils.for_range(builder, stop, start=first) as loop:
                right = [
                    builder.load(get_vector_pointer(offset_pointer(b, loop.index, b_step), v), align=4)
                    for v in range(vector_count)
                ]
                for row, totals in zip(rows, sums, strict=True):
                    scalar = builder.load(offset_pointer(offset_pointer(a, row, a_row), loop.index, a_step))
                    left = builder.insert_element(vector(None), scalar, _INT32(0))
                    left = builder.shuffle_vector(left, left, ir.VectorType(_INT32, SIMD_LANES)(None))
                    for factor, total in zip(right, totals, strict=True):
                        builder.store(builder.call(multiply_add, [left, factor, builder.load(total)]), total)
            for row, totals in zip(rows, sums, strict=True):
                for column, total in enumerate(totals):
                    builder.store(
                        builder.load(total),
                        get_vector_pointer(offset_pointer(out, row, out_row), column),
                        align=4,
                    )

        a_type = a.dtype
        return types.void(out, out_layout, a, a_layout, b, b_layout, extent), generate_code

    return kernel
