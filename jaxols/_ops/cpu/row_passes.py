"""The layout of the passes that multiply the rows by a few vectors."""

from .compiler import LANES
from .launch import Scratch, Stage, count_pieces
from .simd import pad_to_lanes
from .threads import MIN_PARALLEL_CYCLES

_MAX_BLOCK_ROWS = 64
ROW_VECTOR_SIZE = _MAX_BLOCK_ROWS + LANES  # One number for each row of a block, with padding.
ROW_VECTOR_COUNT = 6
ROW_SUMS_SIZE = _MAX_BLOCK_ROWS * LANES  # One vector for each row, before its lanes are added.


def plan_row_passes(n: int, m: int, vector_count: int) -> Stage:
    """For passes with up to `vector_count` vectors. Its `cycles` are those of one vector."""
    stride, cycles = pad_to_lanes(m), n * (3 * m + 10)
    piece_count = count_pieces(min(cycles / MIN_PARALLEL_CYCLES, n / (48 * max(vector_count, 1))))
    block_rows = min(max(1536 // stride // 8 * 8, 16), _MAX_BLOCK_ROWS)  # To fit in the L1 cache.
    partial_size = max(vector_count, 1) * (2 * stride + LANES)
    fields = dict(
        pass_piece_count=piece_count,
        pass_block_rows=block_rows,
        pass_partials=Scratch(piece_count * partial_size),
        pass_partial_size=partial_size,
        gradient=Scratch(vector_count * stride),
        residual_squares=Scratch(vector_count),
    )
    worker_size = (
        (2 * block_rows + 1) * stride + ROW_VECTOR_COUNT * ROW_VECTOR_SIZE + 2 * ROW_SUMS_SIZE
    )
    return Stage(fields, cycles, worker_size, piece_count)
