"""The kernel that sums, in double-double arithmetic, every window that ends in a chunk of rows.

A window merges a head of earlier rows, a core of whole chunks, and a tail from its own chunk. The
merge is that of `_model/summary.py`, on records whose columns are `[1 X y]`. A record holds the
high parts and then the low parts of these rows, each of `extended_width` numbers:

    0           the means
    1 to m - 1  the products of that column of `X` with the later columns, about the means
    m           the squares of each column, about the means
    m + 1       one vector, with the total weight in each lane
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..records import CrossProducts, Rows
from .compiler import LANES, compile_routine
from .double_double import add, multiply
from .extended_products import describe_extended_sums, to_extended_sums
from .launch import Output, Scratch, Stage, launch
from .memory import as_pointer, get_address
from .rows import load_number, pack_rows, plan_rows, prepare_scales
from .simd import broadcast, fill, fma, load, mask, pad_to_lanes, store
from .structs import Pointer
from .task import Task

# The records in `Task.records`. The heads follow, one for each window of the chunk.
_ROW, _TAIL, _WINDOW, _HEADS = range(4)


@compile_routine
def add_outer_product(task: Task, output: Pointer, a: Pointer, b: Pointer, weight: Pointer) -> None:
    """Set the products of `output` to those of `a` and `b`, plus `weight` times those of `work`.

    `work` holds the high parts of one row and then its low parts, and `weight` two such numbers.
    `b` may be null.
    """
    m, width, low, row = task.m, task.extended_width, task.record_size // 2, task.work
    factor, factor_low = broadcast(weight[0]), broadcast(weight[1])
    for i in range(1, m + 1):
        start = i - i % LANES
        left, left_low = multiply(factor, factor_low, broadcast(row[i]), broadcast(row[width + i]))
        for j in range(start, width, LANES):
            right, right_low, index = load(row, j), load(row, width + j), i * width + j
            if i == m:
                left, left_low = multiply(factor, factor_low, right, right_low)
            value, value_low = multiply(left, left_low, right, right_low)
            value, value_low = add(value, value_low, load(a, index), load(a, low + index))
            if get_address(b) != 0:
                value, value_low = add(value, value_low, load(b, index), load(b, low + index))
            store(output, index, value)
            store(output, low + index, value_low)


@compile_routine
def merge_records(task: Task, output: Pointer, a: Pointer, b: Pointer) -> None:
    """Write the record of the rows of `a` and `b`. `output` may be either of them."""
    width, low, gaps = task.extended_width, task.record_size // 2, task.work
    index, factor = (task.m + 1) * width, task.work + 2 * task.extended_width
    if b[index] > a[index]:  # Update the means with more weight, so that they lose no digits.
        a, b = b, a
    weight_a, weight_a_low = load(a, index), load(a, low + index)
    weight_b, weight_b_low = load(b, index), load(b, low + index)
    weight, weight_low = add(weight_a, weight_a_low, weight_b, weight_b_low)
    reciprocal = mask(weight, broadcast(1.0) / weight)
    fraction = weight_b * reciprocal
    remainder = fma(-fraction, weight_low, fma(-fraction, weight, weight_b) + weight_b_low)
    fraction_low = remainder * reciprocal
    for j in range(0, width, LANES):
        mean, mean_low = load(a, j), load(a, low + j)
        gap, gap_low = add(load(b, j), load(b, low + j), -mean, -mean_low)
        change, change_low = multiply(gap, gap_low, fraction, fraction_low)
        mean, mean_low = add(mean, mean_low, change, change_low)
        store(gaps, j, gap)
        store(gaps, width + j, gap_low)
        store(output, j, mean)
        store(output, low + j, mean_low)
    store(output, index, weight)
    store(output, low + index, weight_low)
    product, product_low = multiply(weight_a, weight_a_low, fraction, fraction_low)
    store(factor, 0, product)
    store(factor, 1, product_low)
    add_outer_product(task, output, a, b, factor)


@compile_routine
def add_row(task: Task, output: Pointer, record: Pointer, row: int) -> None:
    """Merge `record` with one row. A row that is out of range or has no weight is empty."""
    m, values, weight = task.m, task.records + _ROW * task.record_size, 0.0
    if 0 <= row < task.n:
        weight = load_number(task.weights, task.weights_dtype, row)
    if weight == 0:
        fill(values, task.extended_width, 0.0)
    else:
        pack_rows(task, row, 1, task.origin, values, task.stride)
        for target in range(task.k):
            values[m + target] = load_number(task.y, task.y_dtype, row * task.k + target)
    store(values, (m + 1) * task.extended_width, broadcast(weight))
    merge_records(task, output, record, values)


@compile_routine
def store_window(task: Task, record: Pointer, index: int) -> None:
    """Write the sums of `record` about its rounded means, or about zero with no intercept."""
    m, k, width, low = task.m, task.k, task.extended_width, task.record_size // 2
    offsets, weight = task.work, task.work + 2 * task.extended_width
    sums = task.records + _WINDOW * task.record_size
    for j in range(m + k):
        is_shifted = task.has_intercept != 0 and j > 0
        shift = record[j] if is_shifted else 0.0
        offsets[j] = record[low + j] if is_shifted else record[j]
        offsets[width + j] = 0.0 if is_shifted else record[low + j]
        if j >= m:
            task.output_shift_y[index * k + j - m] = shift
        elif j > 0:
            task.output_shift_x[index * (m - 1) + j - 1] = shift
    weight[0], weight[1] = record[(m + 1) * width], record[low + (m + 1) * width]
    add_outer_product(task, sums, record, as_pointer(0), weight)
    for j in range(0, width, LANES):  # The totals are the products with the column of ones.
        total, total_low = multiply(
            broadcast(weight[0]), broadcast(weight[1]), load(offsets, j), load(offsets, width + j)
        )
        store(sums, j, total)
        store(sums, low + j, total_low)
    for i in range(m):
        for j in range(m):
            source, entry = min(i, j) * width + max(i, j), (index * m + i) * m + j
            task.output_matrix[entry] = sums[source]
            task.output_matrix_low[entry] = sums[low + source]
        for target in range(k):
            source, entry = i * width + m + target, (index * m + i) * k + target
            task.output_high[entry], task.output_low[entry] = sums[source], sums[low + source]
    for target in range(k):
        task.output_targets[index * k + target] = sums[m * width + m + target]
        task.output_targets_low[index * k + target] = sums[low + m * width + m + target]


def window_sums(task: Task) -> None:
    """Sum the windows that end in one chunk, or only that chunk if `output_columns` is given."""
    size, length, chunk = task.record_size, task.chunk_length, int(task.input_segment[0])
    tail, heads = task.records + _TAIL * size, task.records + _HEADS * size
    window, first = task.records + _WINDOW * size, chunk * length
    prepare_scales(task)
    if get_address(task.output_columns) != 0:
        fill(task.output_columns, size, 0.0)
        for row in range(first, first + length):
            add_row(task, task.output_columns, task.output_columns, row)
        return
    core_start = chunk - (task.window // length - 1) if task.window else 0
    fill(tail, size, 0.0)
    for index in range(max(core_start, 0), chunk):
        merge_records(task, tail, tail, task.input_records + index * size)
    if task.window:
        head, head_start = heads + (length - 1) * size, first + length - task.window
        fill(head, size, 0.0)
        for row in range(head_start, core_start * length):
            add_row(task, head, head, row)
        for i in range(1, length):
            add_row(task, head + -i * size, head + (1 - i) * size, head_start - i)
    for i in range(length):
        add_row(task, tail, tail, first + i)
        if task.window:
            merge_records(task, window, tail, heads + i * size)
        store_window(task, window if task.window else tail, i)


def _plan_windows(rows: Rows, length: int, chunk: Array, head_count: int) -> Stage:
    m, k = rows.sizes[1] + 1, rows.sizes[2]
    width = pad_to_lanes(m + k)
    size = 2 * ((m + 1) * width + LANES)
    fields = dict(extended_width=width, record_size=size, chunk_length=length)
    scratch = dict(
        records=Scratch((_HEADS + head_count) * size), work=Scratch(2 * width + 2 * LANES)
    )
    segment = dict(input_segment=jnp.pad(chunk[None], (0, 3)))
    return plan_rows(rows, None, False) | Stage(fields | scratch | segment, 10 * length * size)


def summarise_chunks(rows: Rows, length: int) -> Array:
    """Return the record of each chunk of `length` rows. `rows` must have weights."""

    def summarise_chunk(chunk: Array) -> Array:
        stage = _plan_windows(rows, length, chunk, 0)
        output = Stage(dict(output_columns=Output((stage.fields["record_size"],))))
        return launch(window_sums, stage | output)["output_columns"]

    return jax.vmap(summarise_chunk)(jnp.arange(-(-len(rows.X) // length)))


def sum_windows(
    rows: Rows,
    records: Array | None,
    chunk: Array,
    window: int | None,
    length: int,
    intercept: bool,
) -> CrossProducts:
    """Return the sums of the `length` windows that end in `chunk`, along a leading axis.

    Args:
        records: The result of `summarise_chunks`. It may be `None` if `window < 2 * length`.
        window: The rows in a window, at least `length`, or `None` for all rows so far.
    """
    _, p, k = rows.sizes
    fields: dict[str, Any] = dict(window=window, has_intercept=intercept, input_records=records)
    fields |= describe_extended_sums(p + 1, k, length)
    fields |= dict(output_shift_x=Output((length, p)), output_shift_y=Output((length, k)))
    stage = _plan_windows(rows, length, chunk, length if window else 0) | Stage(fields)
    outputs = launch(window_sums, stage)
    return CrossProducts(
        to_extended_sums(outputs), outputs["output_shift_x"], outputs["output_shift_y"]
    )
