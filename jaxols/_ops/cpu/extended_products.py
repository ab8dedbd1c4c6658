"""The kernels of `compute_extended_products` and `multiply_extended`.

A block's sums start from an offset, as in `residual_products.py`. Each piece of the rows has three
arrays with the layout of `Task.gram`: the high parts, the low parts, and their rounding errors.
The sums are within about 2**-106 of the column norms, which a factor of dependent columns needs.

Split sums take half of the time. Each entry is a head, whose products add up exactly in a block,
plus a tail of at most 2**-26 of its column's norm, whose products are rounded.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import tree

from ..._execution.tiles import Tiles, choose_tile_length
from ..._linalg.cross import Sums
from ..._linalg.extended import DoubleDouble
from ..primitive import Batching
from ..records import Rows, Transform
from .compiler import LANES, compile_routine, inline
from .cross_products import plan_gram, run_pieces, split_item, store_sums
from .double_double import accumulate, add_product, multiply
from .launch import Output, Scratch, Stage, count_pieces, launch
from .memory import get_address
from .rows import load_vector, load_weights, pack_rows, plan_rows, prepare_transform
from .simd import (
    Vector,
    broadcast,
    fill,
    fma,
    load,
    mask,
    pad_to_lanes,
    square_root,
    store,
    two_sum,
)
from .structs import Pointer
from .task import Task
from .threads import MIN_PARALLEL_CYCLES
from .tile import TILE_COLUMNS, TILE_ROWS, multiply_tile
from .widen import FLOAT64, load_clipped

_MAX_BLOCK_ROWS = 32
_MIN_PIECE_ROWS = 512
_MIN_TILE_TARGETS = 256  # More are summed a tile at a time, so that a block stays in cache.
_SPLIT_BLOCK_ROWS = 64
_VECTOR_SIZE = _SPLIT_BLOCK_ROWS + LANES  # One number for each row of a block, with padding.
_TILE_ROWS = 4  # Independent sums, so that no addition waits for the previous one.
_TILE_SIZE = TILE_ROWS * TILE_COLUMNS
_OUTPUT_NAMES = (
    ("output_matrix", "output_matrix_low"),
    ("output_high", "output_low"),
    ("output_targets", "output_targets_low"),
)


@compile_routine
def pack_extended_rows(task: Task, start: int, count: int, scratch: Pointer) -> None:
    """Write 1.5 times the norm of each column of a block, and its rows `[A y]` as `[high, low]`."""
    stride, width, zero = task.stride, task.extended_width, broadcast(0.0)
    roots, values, norms = scratch, scratch + _VECTOR_SIZE, scratch + 2 * _VECTOR_SIZE
    rows, step = norms + width, task.extended_step
    load_weights(task, start, count, values, roots)
    pack_rows(task, start, count, task.origin, rows, step)
    for row in range(count):
        targets, first = rows + (row * step + stride), (start + row) * task.y_row_step
        load_vector(targets, task.y, task.y_dtype, first, task.y_target_step, task.k)
    for column in range(0, width, LANES):
        if column < stride:  # The ones are in `rows` already, and `shift[0]` would add them again.
            scale, shift = broadcast(1.0), load(task.origin, column) - load(task.shift, column)
        else:
            scale = load_clipped(get_address(task.scale_y), FLOAT64, column - stride, task.k)
            shift = -load_clipped(get_address(task.shift_y), FLOAT64, column - stride, task.k)
        squares = zero
        for row in range(count):
            entry, root = rows + (row * step + column), broadcast(roots[row])
            high, low = two_sum(scale * load(entry, 0), shift)
            high, low = multiply(mask(root, high), mask(root, low), root, zero)
            store(entry, 0, high)
            store(entry, width, low)
            squares = fma(high, high, squares)
        store(norms, column, broadcast(1.5) * square_root(squares))


@inline
def add_entry(
    sums: tuple[Vector, Vector], entry: Pointer, width: int, high: Vector, low: Vector
) -> tuple[Vector, Vector]:
    return add_product(sums[0], sums[1], broadcast(entry[0]), broadcast(entry[width]), high, low)


@inline
def add_to_sums(sums: Pointer, size: int, value: Vector, value_low: Vector) -> None:
    """Add a double-double vector to the sum whose three parts are `size` apart, from `sums`."""
    high, carry = two_sum(load(sums, 0), value)
    low, first_error = two_sum(load(sums, size), carry)
    low, second_error = two_sum(low, value_low)
    store(sums, 0, high)
    store(sums, size, low)
    store(sums, 2 * size, load(sums, 2 * size) + (first_error + second_error))


@compile_routine
def multiply_extended_block(
    task: Task, sums: Pointer, norms: Pointer, count: int, group: int
) -> None:
    """Add the products of the `count` packed rows after `norms` to one group of rows of `sums`."""
    stride, width, step, zero = task.stride, task.extended_width, task.extended_step, broadcast(0.0)
    rows, gram_size = norms + width, task.gram_size
    for top in range(group * _TILE_ROWS, stride + task.k, task.group_count * _TILE_ROWS):
        left = 0 if top >= stride else top - top % LANES if top < task.m else stride
        for column in range(left, stride, LANES):
            norm = load(norms, column)
            offsets = (
                norm * broadcast(norms[top]),
                norm * broadcast(norms[top + 1]),
                norm * broadcast(norms[top + 2]),
                norm * broadcast(norms[top + 3]),
            )
            a, b = (offsets[0], zero), (offsets[1], zero)
            c, d = (offsets[2], zero), (offsets[3], zero)
            for index in range(0, count * step, step):
                high, low = load(rows, index + column), load(rows, index + width + column)
                a = add_entry(a, rows + (index + top), width, high, low)
                b = add_entry(b, rows + (index + top + 1), width, high, low)
                c = add_entry(c, rows + (index + top + 2), width, high, low)
                d = add_entry(d, rows + (index + top + 3), width, high, low)
            tile = sums + (top * stride + column)
            add_to_sums(tile, gram_size, a[0] - offsets[0], a[1])
            add_to_sums(tile + stride, gram_size, b[0] - offsets[1], b[1])
            add_to_sums(tile + 2 * stride, gram_size, c[0] - offsets[2], c[1])
            add_to_sums(tile + 3 * stride, gram_size, d[0] - offsets[3], d[1])


@compile_routine
def multiply_split_block(
    task: Task, sums: Pointer, norms: Pointer, count: int, group: int, ahead: int
) -> None:
    """Like `multiply_extended_block`, for split sums. The tiles prefetch from `ahead` on.

    For heads `H` and tails `T`, the products are `H^T H + M^T T + T^T M`, with `M = H + T / 2`.
    """
    stride, width, step = task.stride, task.extended_width, task.extended_step
    heads, pair_count, size = norms + width, (count + 1) // 2, task.gram_size
    tails, middles, tile = (
        heads + width,
        heads + 2 * width,
        heads + (task.pass_block_rows + 1) * step,
    )
    prefetch_step = task.prefetch_step
    fill(heads + count * step, step, 0.0)
    for start in range(0, count * step, step):
        for column in range(0, width, LANES):
            index, offset = start + column, broadcast(2.0**27 / 1.5) * load(norms, column)
            head = (load(heads, index) + offset) - offset
            tail = (load(heads, index) - head) + load(tails, index)
            store(heads, index, head)
            store(tails, index, tail)
            store(middles, index, fma(broadcast(0.5), tail, head))
    for column in range(group * TILE_COLUMNS, stride, task.group_count * TILE_COLUMNS):
        end = min(column + TILE_COLUMNS, stride)
        for top in range(0, width, TILE_ROWS):
            if end <= top < stride:  # The tile is below the diagonal.
                continue
            first = max(top, column) if top < stride else column
            fill(tile, 2 * _TILE_SIZE, 0.0)
            for term in range(3):
                left = heads + (term * width + top)
                right = heads + (-term % 3 * width + first)
                output, length = tile + min(term, 1) * _TILE_SIZE, end - first
                multiply_tile(
                    output,
                    TILE_COLUMNS,
                    left,
                    right,
                    step,
                    pair_count,
                    length,
                    1.0,
                    ahead,
                    prefetch_step,
                )
                ahead += pair_count * prefetch_step
            for row in range(TILE_ROWS):
                parts, output = tile + row * TILE_COLUMNS, sums + ((top + row) * stride + first)
                for j in range(0, end - first, LANES):
                    accumulate(
                        output, output + size, j, load(parts, j), load(parts, _TILE_SIZE + j)
                    )


@compile_routine
def accumulate_extended_piece(task: Task, item: int, worker: int) -> None:
    """Add one piece of the rows to its partial sums, for one group of the entries of `gram`."""
    stride, width, step, zero = task.stride, task.extended_width, task.extended_step, broadcast(0.0)
    piece, group, first, end = split_item(task, item, task.n)
    sums, gram_size = task.gram + 3 * piece * task.gram_size, task.gram_size
    scratch = task.worker_scratch + worker * task.worker_size
    norms, rows = scratch + 2 * _VECTOR_SIZE, scratch + (2 * _VECTOR_SIZE + width)
    for start in range(first, end, task.pass_block_rows):
        count = min(task.pass_block_rows, end - start)
        pack_extended_rows(task, start, count, scratch)
        for column in range(stride, width if group == 0 else 0, LANES):
            total = offset = load(norms, column) * load(norms, column)
            error = zero
            for index in range(column, count * step, step):
                high, low = load(rows, index), load(rows, index + width)
                total, error = add_product(total, error, high, low, high, low)
            squares = sums + (task.squares_offset + column - stride)
            add_to_sums(squares, gram_size, total - offset, error)
        if task.is_split:
            ahead = task.X + (start + count) * task.row_bytes
            multiply_split_block(task, sums, norms, count, group, ahead)
        else:
            multiply_extended_block(task, sums, norms, count, group)


def extended_products(task: Task) -> None:
    size, sums = task.gram_size, task.gram
    prepare_transform(task)
    run_pieces(task, get_address(accumulate_extended_piece), 3 * size)
    for piece in range(1, task.piece_count):
        part = sums + 3 * piece * size
        for i in range(0, size, LANES):
            add_to_sums(sums + i, size, load(part, i), load(part, size + i))
            store(sums, 2 * size + i, load(sums, 2 * size + i) + load(part, 2 * size + i))
    for i in range(0, size, LANES):
        high, low = two_sum(load(sums, i), load(sums, size + i))
        store(sums, i, high)
        store(sums, size + i, low + load(sums, 2 * size + i))
    store_sums(task, sums, task.output_matrix, task.output_high, task.output_targets)
    store_sums(task, sums + size, task.output_matrix_low, task.output_low, task.output_targets_low)


def describe_extended_sums(m: int, k: int, *batch: int) -> dict[str, Output]:
    shapes = (m, m), (m, k), (k,)
    pairs = zip(_OUTPUT_NAMES, shapes, strict=True)
    return {name: Output((*batch, *shape)) for names, shape in pairs for name in names}


def to_extended_sums(outputs: dict[str, Any]) -> Sums:
    return Sums._make(DoubleDouble(outputs[high], outputs[low]) for high, low in _OUTPUT_NAMES)


def compute_extended_products(
    rows: Rows, transform: Transform, batching: Batching, is_split: bool = False, **_: Any
) -> Sums:
    p, k = rows.sizes[1:]
    tiles = Tiles(k, choose_tile_length(max(k, 1), max(_MIN_TILE_TARGETS, 4 * p)))

    def sum_targets(select: Callable[[Any], Any]) -> Sums:
        y, shift, scale = select((rows.y, transform.shift_y, transform.scale_y))
        selected = transform._replace(shift_y=shift, scale_y=scale)
        return _launch_sums(rows._replace(y=y), selected, batching, is_split)

    if tiles.count <= 1:
        return _launch_sums(rows, transform, batching, is_split)
    gram = sum_targets(partial(tree.map, lambda a: a[..., :0])).gram
    products = tiles.map(
        lambda start: sum_targets(partial(tiles.slice, start=start, axis=-1))[1:], -1
    )
    return Sums(gram, *products)


def _launch_sums(rows: Rows, transform: Transform, batching: Batching, is_split: bool) -> Sums:
    (n, p, k), m = rows.sizes, rows.sizes[1] + 1
    width = pad_to_lanes(m) + pad_to_lanes(k)
    # The pieces' partial sums take at most a sixth of the rows' memory.
    piece_count = count_pieces(min(n / (18 * m), n / _MIN_PIECE_ROWS))
    cycles = n * (m + 8) * (m + 8 + 2 * k) // 4
    group_count = count_pieces(min((p + k) / 32, cycles / MIN_PARALLEL_CYCLES))
    gram = plan_gram(m, pad_to_lanes(k), piece_count)
    outputs = describe_extended_sums(m, k)
    # A block's rounding errors are added in float64. The error of that averages out over the
    # blocks, to about `4 * block_rows / sqrt(n)` times 2**-106 of the norms.
    block_rows = min(max(math.isqrt(n) // 4, 1), _MAX_BLOCK_ROWS)
    block_rows = _SPLIT_BLOCK_ROWS if is_split else block_rows
    # An odd number of vectors in a row spreads a column over all of the cache's sets.
    step = ((2 + is_split) * width // LANES | 1) * LANES
    fields = dict(extended_width=width, max_group_count=group_count, pass_block_rows=block_rows)
    fields |= dict(extended_step=step, is_split=is_split)
    row_bytes, tile_count = p * rows.X.dtype.itemsize, 3 * width**2 // (2 * _TILE_SIZE) + 1
    fields |= dict(row_bytes=row_bytes, prefetch_step=-(-2 * row_bytes // tile_count))
    scratch = dict(gram=Scratch(3 * gram.fields["gram"].size))
    worker_size = 2 * _VECTOR_SIZE + width + (block_rows + 1) * step + 2 * _TILE_SIZE
    stage = plan_rows(rows, transform, batching.is_transposed) | gram
    stage |= Stage(fields | scratch | outputs, cycles, worker_size, piece_count * group_count)
    return to_extended_sums(launch(extended_products, stage))


def extended_adjoint_product(task: Task) -> None:
    n, m, k = task.n, task.m, task.k
    totals, errors = task.worker_scratch, task.worker_scratch + task.stride
    for target in range(k):
        fill(totals, 2 * task.stride, 0.0)
        for row in range(n):
            factor = broadcast(task.input_vectors[row * k + target])
            factor_low = broadcast(task.input_vectors_low[row * k + target])
            for j in range(0, m, LANES):
                entry = load_clipped(task.X, FLOAT64, row * m + j, n * m)
                entry_low = load_clipped(task.X_low, FLOAT64, row * m + j, n * m)
                product, product_low = multiply(entry, entry_low, factor, factor_low)
                accumulate(totals, errors, j, product, product_low)
        for j in range(m):
            task.output_high[j * k + target], task.output_low[j * k + target] = totals[j], errors[j]


def multiply_extended(matrix: DoubleDouble, vectors: DoubleDouble, **_: Any) -> DoubleDouble:
    (n, m), k = matrix.high.shape, vectors.high.shape[1]
    fields: dict[str, Any] = dict(n=n, m=m, k=k, column_count=m, stride=pad_to_lanes(m))
    fields |= dict(X=matrix.high.astype(jnp.float64), X_low=matrix.low.astype(jnp.float64))
    fields |= dict(input_vectors=vectors.high, input_vectors_low=vectors.low)
    fields |= dict(output_high=Output((m, k)), output_low=Output((m, k)))
    stage = Stage(fields, n * (m + LANES) * k, 2 * pad_to_lanes(m))
    return DoubleDouble(*launch(extended_adjoint_product, stage).values())
