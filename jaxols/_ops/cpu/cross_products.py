"""The kernel of `compute_cross_products`.

The rows are cut into pieces by the shape alone, and the pieces' sums are added in order. Threads
that are left over take groups of columns, which changes no sum.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF
from ..._linalg.cross import Sums
from ..._linalg.extended import DoubleDouble
from ..primitive import Batching
from ..records import CrossProducts, Rows, Transform
from .compiler import LANES, compile_routine, inline
from .launch import Output, Scratch, Stage, count_pieces, launch
from .memory import get_address
from .rows import BLOCK_ROWS, load_target, load_weights, pack_rows, plan_rows, prepare_transform
from .simd import add_scaled, broadcast, fill, fma, load, mask, pad_to_lanes, store, sum_lanes
from .structs import Pointer
from .task import Task
from .threads import MIN_PARALLEL_CYCLES, run_in_parallel
from .tile import TILE_COLUMNS, TILE_ROWS, define_tile, multiply_tile

PANEL_SIZE = BLOCK_ROWS * TILE_COLUMNS
_MAX_PIECE_BLOCKS = 4096
_ROW_VECTOR_SIZE = BLOCK_ROWS + LANES  # One number for each row of a block, with padding.
_BLOCK_TARGETS = 16  # A multiple of `TILE_ROWS`.

_multiply_targets = define_tile(TILE_ROWS, left_step=_ROW_VECTOR_SIZE)
_multiply_target = define_tile(1, left_step=_ROW_VECTOR_SIZE)


def _estimate_cycles(n: int, m: int, k: int) -> int:
    return n * ((m + 4) * (m + 4 + 2 * k) // 16 + k)


def _count_row_pieces(n: int, m: int) -> int:
    """The pieces' sums take at most a sixth of the memory of float32 rows, unless n is huge."""
    by_time = _estimate_cycles(n, m, 1) / MIN_PARALLEL_CYCLES
    return max(count_pieces(min(n / (12 * m), by_time)), -(-n // (BLOCK_ROWS * _MAX_PIECE_BLOCKS)))


def bound_summation_error(n: Any, m: int, piece_count: Any = None) -> Any:
    """The error of a cross-product, over the sum of the magnitudes of its terms.

    A term goes through the sum of a block, that of a piece's blocks, and that of the pieces. The 8
    is for forming it: a shift, a weight and its root on each side, and their product.
    """
    piece_count = _count_row_pieces(n, m) if piece_count is None else piece_count
    minimum = jnp.minimum if isinstance(n, Array) else min
    # The first term of each later sum is added to zero.
    later_sums = -minimum(-n // (piece_count * BLOCK_ROWS) + 1, 0) + piece_count - 1
    return (minimum(n, BLOCK_ROWS) + later_sums + 8) * UNIT_ROUNDOFF


def plan_gram(m: int, k: int, piece_count: int = 1) -> Stage:
    """The layout of `Task.gram`."""
    cross_offset = (m + -m % TILE_ROWS) * pad_to_lanes(m)
    squares_offset = cross_offset + k * pad_to_lanes(m)
    gram_size = squares_offset + pad_to_lanes(k)
    fields = dict(gram_size=gram_size, cross_offset=cross_offset, squares_offset=squares_offset)
    return Stage(fields | dict(gram=Scratch(piece_count * gram_size), piece_count=piece_count))


def plan_sums(sums: Sums) -> Stage:
    """For `sums` that are operands, in float64 or as `DoubleDouble`s."""
    fields: dict[str, Any] = {}
    for name, value in sums._asdict().items():
        high, low = (value.high, value.low) if isinstance(value, DoubleDouble) else (value, None)
        fields |= {f"input_{name}": high, f"input_{name}_low": low}
    return Stage(fields)


def plan_panels(n: int, m: int, k: int) -> Stage:
    """For the products of `m` packed columns of length `n`, and of `k` targets."""
    piece_count, cycles = _count_row_pieces(n, m), _estimate_cycles(n, m, k)
    group_count = count_pieces(min((m + k) / (4 * TILE_COLUMNS), cycles / MIN_PARALLEL_CYCLES))
    worker_size, fields = -(-m // TILE_COLUMNS) * PANEL_SIZE, dict(max_group_count=group_count)
    stage = Stage(fields, cycles, worker_size, piece_count * group_count)
    return plan_gram(m, k, piece_count) | stage


def plan_cross_products(rows: Rows) -> Stage:
    n, m, k = len(rows.X), rows.X.shape[1] + 1, rows.y.shape[1]
    panels, row_bytes = plan_panels(n, m, k), (m - 1) * rows.X.dtype.itemsize
    tile_count = sum(
        -(-min(left + TILE_COLUMNS, m) // TILE_ROWS) for left in range(0, m, TILE_COLUMNS)
    )
    fields = dict(row_bytes=row_bytes, prefetch_step=-(-2 * row_bytes // tile_count))
    worker_size = panels.worker_size + (2 + _BLOCK_TARGETS) * _ROW_VECTOR_SIZE
    return panels | Stage(fields, worker_size=worker_size)


@inline
def split_item(task: Task, item: int, length: int) -> tuple[int, int, int, int]:
    """The piece and the group of an `item`, and the piece's range within `length`."""
    if task.piece_count == 1:
        return 0, item, 0, length
    piece, count = item // task.group_count, task.piece_count
    return piece, item % task.group_count, piece * length // count, (piece + 1) * length // count


@compile_routine
def multiply_panels(
    task: Task, sums: Pointer, packed: Pointer, count: int, group: int, ahead: int
) -> None:
    """Add one `group` of columns of the upper triangle of `packed.T @ packed` to `sums`.

    If `count` is odd, the next row of `packed` must be zero. The tiles prefetch from `ahead` on.
    """
    m, stride, step = task.m, task.stride, task.prefetch_step
    column, pair_count = group * TILE_COLUMNS, (count + 1) // 2
    while column < m:
        for top in range(0, min(column + TILE_COLUMNS, m), TILE_ROWS):
            skipped = max(top - top % LANES - column, 0)  # The columns below the diagonal.
            output = sums + (top * stride + column + skipped)
            left = packed + (top // TILE_COLUMNS * PANEL_SIZE + top % TILE_COLUMNS)
            right = packed + (column * BLOCK_ROWS + skipped)
            width = min(m - column, TILE_COLUMNS) - skipped
            multiply_tile(
                output, stride, left, right, TILE_COLUMNS, pair_count, width, 1.0, ahead, step
            )
            ahead += pair_count * step
        column += task.group_count * TILE_COLUMNS


@compile_routine
def accumulate_targets(
    task: Task, sums: Pointer, first: int, start: int, count: int, roots: Pointer
) -> None:
    """Add the products of a block of rows with up to `_BLOCK_TARGETS` targets from `first` on."""
    stride, end = task.stride, min(first + _BLOCK_TARGETS, task.k)
    targets = roots + _ROW_VECTOR_SIZE
    packed, pair_count = targets + _BLOCK_TARGETS * _ROW_VECTOR_SIZE, (count + 1) // 2
    for target in range(first, end):
        values = targets + (target - first) * _ROW_VECTOR_SIZE
        load_target(task, target, start, count, values)
        scale, shift = broadcast(task.scale_y[target]), broadcast(task.shift_y[target])
        squares = broadcast(0.0)
        for row in range(0, count, LANES):
            root = load(roots, row)
            value = mask(root, root * fma(load(values, row), scale, -shift))
            store(values, row, value)
            squares = fma(value, value, squares)
        sums[task.squares_offset + target] += sum_lanes(squares)
    for column in range(0, task.m, TILE_COLUMNS):
        panel, width, target = packed + column * BLOCK_ROWS, task.m - column, first
        while target < end:
            output = sums + (task.cross_offset + target * stride + column)
            left = targets + (target - first) * _ROW_VECTOR_SIZE
            next_index = (start + count) * task.y_row_step + target * task.y_target_step
            ahead = task.y + next_index * task.y_itemsize
            step = 2 * task.y_row_step * task.y_itemsize
            if target + TILE_ROWS <= end:
                _multiply_targets(
                    output, stride, left, panel, TILE_COLUMNS, pair_count, width, 1.0, ahead, step
                )
                target += TILE_ROWS
            else:
                _multiply_target(
                    output, stride, left, panel, TILE_COLUMNS, pair_count, width, 1.0, ahead, step
                )
                target += 1


@compile_routine
def accumulate_piece(task: Task, item: int, worker: int) -> None:
    """Add one piece of the rows to its partial sums, for one group of columns and targets."""
    m, (piece, group, first, end) = task.m, split_item(task, item, task.n)
    sums = task.gram + piece * task.gram_size
    weights = task.worker_scratch + worker * task.worker_size
    roots, packed = weights + _ROW_VECTOR_SIZE, weights + (2 + _BLOCK_TARGETS) * _ROW_VECTOR_SIZE
    for start in range(first, end, BLOCK_ROWS):
        count = min(BLOCK_ROWS, end - start)
        if task.weights != 0 or start == first or count < BLOCK_ROWS:
            load_weights(task, start, count, weights, roots)
        pack_rows(task, start, count, task.shift, packed, TILE_COLUMNS)
        # Tiles take rows in pairs. The root after the last row is zero, and clears that row.
        pair_count = (count + 1) // 2
        first_weighted = 0 if task.weights != 0 else count
        for column in range(0, m if first_weighted < 2 * pair_count else 0, LANES):
            vectors = packed + (column // TILE_COLUMNS * PANEL_SIZE + column % TILE_COLUMNS)
            for row in range(first_weighted, 2 * pair_count):
                root, index = broadcast(roots[row]), row * TILE_COLUMNS
                store(vectors, index, mask(root, root * load(vectors, index)))

        # The tiles fetch the rows after this block, which in a batch may be the next element's.
        multiply_panels(task, sums, packed, count, group, task.X + (start + count) * task.row_bytes)
        target = group * _BLOCK_TARGETS
        while target < task.k:
            accumulate_targets(task, sums, target, start, count, roots)
            target += task.group_count * _BLOCK_TARGETS


@compile_routine
def run_pieces(task: Task, function: int, piece_size: int) -> None:
    """Clear the `piece_size` sums of each piece, and run `function` on each piece and group."""
    fill(task.gram, task.piece_count * piece_size, 0.0)
    task.group_count = 1
    if task.thread_count > task.piece_count:
        task.group_count = min(-(-task.thread_count // task.piece_count), task.max_group_count)
    item_count = task.piece_count * task.group_count
    run_in_parallel(task.frame, task.thread_count, function, get_address(task), item_count)


@compile_routine
def accumulate_gram(task: Task, function: int) -> None:
    """Run `function` on each piece and group, and add the pieces' sums up in `task.gram`."""
    run_pieces(task, function, task.gram_size)
    for piece in range(1, task.piece_count):
        add_scaled(task.gram, 1.0, task.gram + piece * task.gram_size, task.gram_size)


@compile_routine
def store_sums(task: Task, sums: Pointer, gram: Pointer, cross: Pointer, squares: Pointer) -> None:
    """Write `sums`, which have the layout of `Task.gram`, to three unpadded outputs."""
    m, k, stride = task.m, task.k, task.stride
    for i in range(m):
        for j in range(m):
            gram[i * m + j] = sums[min(i, j) * stride + max(i, j)]
        for target in range(k):
            cross[i * k + target] = sums[task.cross_offset + target * stride + i]
    for target in range(k):
        squares[target] = sums[task.squares_offset + target]


def cross_products(task: Task) -> None:
    prepare_transform(task)
    accumulate_gram(task, get_address(accumulate_piece))
    store_sums(task, task.gram, task.output_matrix, task.output_high, task.output_targets)
    for j in range(task.m - 1):
        task.output_shift_x[j] = task.shift[j + 1]
    for target in range(task.k):
        task.output_shift_y[target] = task.shift_y[target]


def compute_cross_products(
    rows: Rows, transform: Transform | None, *, intercept: bool, batching: Batching, **_: Any
) -> CrossProducts:
    p, k = rows.X.shape[1], rows.y.shape[1]
    outputs = dict(
        output_matrix=Output((p + 1, p + 1)),
        output_high=Output((p + 1, k)),
        output_targets=Output((k,)),
        output_shift_x=Output((p,)),
        output_shift_y=Output((k,)),
    )
    stage = plan_rows(rows, transform, batching.is_transposed) | plan_cross_products(rows)
    stage |= Stage(outputs | dict(has_intercept=intercept))
    gram, cross, squares, *shifts = launch(cross_products, stage).values()
    return CrossProducts(Sums(gram, cross, squares), *shifts)


def compute_gram(matrix: Array, batching: Batching) -> Array:
    rows = Rows(matrix, jnp.zeros((len(matrix), 0), matrix.dtype), None)
    return compute_cross_products(rows, None, intercept=False, batching=batching).sums.gram[1:, 1:]
