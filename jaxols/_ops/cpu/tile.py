"""The register tiles that do nearly all of the multiplications."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .compiler import LANES, define_intrinsic
from .memory import INT64
from .simd import VECTOR, call_llvm, load, splat, store
from .structs import Pointer

# The accumulators take 12 of the 16 registers of AVX2, and 24 of the 32 of AVX-512.
TILE_ROWS = LANES
TILE_COLUMNS = 3 * LANES
# With fewer accumulators than this, each addition would wait for the one before it.
_MIN_ACCUMULATORS = 8


def _prefetch(builder: Any, address: Any) -> None:
    """Ask for the cache line at `address`, in the L2 cache. An invalid address is ignored."""
    pointer, int32 = builder.inttoptr(address, cgutils.voidptr_t), cgutils.int32_t
    declaration = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
    builder.call(function, [pointer, int32(0), int32(2), int32(1)])


def define_tile(row_count: int, left_step: int | None = None) -> Any:
    """Return an intrinsic that adds `sign * left.T @ right` to `row_count` rows of `output`.

    `right` has `2 * pair_count` rows, `stride` apart. Its `width` is rounded up to whole vectors,
    and capped at `TILE_COLUMNS`. `left` has the same layout or, with a `left_step`, contiguous
    columns that are so far apart. Each pair of rows prefetches `prefetch_step` more bytes.
    """

    def multiply_tile(
        builder: Any,
        output: Pointer,
        output_stride: int,
        left: Pointer,
        right: Pointer,
        stride: int,
        pair_count: int,
        width: int,
        sign: float,
        prefetch_address: int,
        prefetch_step: int,
    ) -> None:
        def offset(base: Any, count: Any, step: Any) -> Any:
            return builder.add(base, builder.mul(count, step))

        def multiply_add(*operands: Any) -> Any:
            return call_llvm(builder, f"fmuladd.v{LANES}f64", *operands)

        def emit(vector_count: int) -> None:
            columns = [INT64(LANES * vector) for vector in range(vector_count)]
            entries = [(row, vector) for row in range(row_count) for vector in range(vector_count)]
            sums = [
                {entry: cgutils.alloca_once_value(builder, VECTOR(None)) for entry in entries}
                for _ in range(2 if len(entries) < _MIN_ACCUMULATORS else 1)
            ]
            with cgutils.for_range(builder, pair_count) as loop:
                _prefetch(builder, offset(prefetch_address, loop.index, prefetch_step))
                for parity, totals in enumerate((sums[0], sums[-1])):
                    depth = offset(INT64(parity), loop.index, INT64(2))
                    vectors = [load(builder, right, offset(j, depth, stride)) for j in columns]
                    for row in range(row_count):
                        start, step = (row * left_step, INT64(1)) if left_step else (row, stride)
                        scalar = builder.load(
                            builder.gep(left, [offset(INT64(start), depth, step)])
                        )
                        factor = splat(builder, scalar)
                        for j, vector in enumerate(vectors):
                            total = totals[row, j]
                            builder.store(multiply_add(factor, vector, builder.load(total)), total)
            for row, j in entries:
                index = offset(columns[j], INT64(row), output_stride)
                total = load(builder, output, index)
                for totals in sums:
                    total = multiply_add(splat(builder, sign), builder.load(totals[row, j]), total)
                store(builder, output, index, total)

        with builder.if_else(builder.icmp_signed(">", width, INT64(2 * LANES))) as (wide, other):
            with wide:
                emit(3)
            with other, builder.if_else(builder.icmp_signed(">", width, INT64(LANES))) as branches:
                for branch, vector_count in zip(branches, (2, 1), strict=True):
                    with branch:
                        emit(vector_count)

    return define_intrinsic(multiply_tile)


multiply_tile = define_tile(TILE_ROWS)
