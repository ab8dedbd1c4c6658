"""The only code that reads `X`, `y` and the weights. It widens a block of rows to float64."""

from typing import Any

import jax.numpy as jnp

from ..records import Rows, Transform
from .compiler import LANES, compile_routine, inline
from .launch import Scratch, Stage
from .memory import (
    allocate_on_stack,
    as_float32_pointer,
    as_integer_pointer,
    as_pointer,
    get_address,
)
from .simd import (
    broadcast,
    fill,
    fma,
    load,
    mask,
    maximum,
    minimum,
    pad_to_lanes,
    square_root,
    store,
)
from .structs import IntegerPointer, Pointer
from .task import Task
from .widen import DTYPES, load_clipped, widen_vectors

BLOCK_ROWS = 128
_SEARCH_ROWS = 120  # A multiple of 3 and of `LANES`.


def plan_rows(rows: Rows, transform: Transform | None, is_transposed: bool) -> Stage:
    """If `is_transposed`, the kernel reads each target as a contiguous vector."""
    X, y, weights = rows
    (n, p), k = X.shape, y.shape[1]
    stride = pad_to_lanes(p + 1)
    if weights is not None and weights.dtype not in DTYPES[:2]:
        weights = weights.astype(jnp.float32)
    fields: dict[str, Any] = {
        **dict(n=n, m=p + 1, k=k, stride=stride),
        **dict(X=X, X_dtype=DTYPES.index(X.dtype), y_dtype=DTYPES[:2].index(y.dtype)),
        **dict(y=y.T, y_itemsize=y.dtype.itemsize, y_row_step=1, y_target_step=n),
        **({} if is_transposed else dict(y=y, y_row_step=k, y_target_step=1)),
        **dict.fromkeys(("scale", "shift", "origin"), Scratch(stride)),
        **dict.fromkeys(("scale_y", "shift_y"), Scratch(k)),
    }
    if weights is not None:
        fields |= dict(weights=weights, weights_dtype=DTYPES.index(weights.dtype))
    if transform is not None:
        fields |= {f"input_{name}": value for name, value in transform._asdict().items()}
    return Stage(fields, cycles=200, worker_size=BLOCK_ROWS + LANES)


@inline
def load_number(address: int, dtype: int, index: int) -> float:
    """An entry of a float32 or float64 array."""
    return as_float32_pointer(address)[index] if dtype == 0 else as_pointer(address)[index]


@compile_routine
def load_vector(
    output: Pointer, address: int, dtype: int, start: int, step: int, count: int
) -> None:
    """Widen `count` float32 or float64 numbers, `step` apart, and pad them with zeros."""
    vector_count = count // LANES if step == 1 else 0
    one, zero = broadcast(1.0), broadcast(0.0)
    widen_vectors(output, LANES, address, dtype, start, LANES, vector_count, one, zero)
    store(output, count - count % LANES, zero)
    for i in range(vector_count * LANES, count):
        output[i] = load_number(address, dtype, start + i * step)


@inline
def load_target(task: Task, target: int, start: int, count: int, output: Pointer) -> None:
    first = start * task.y_row_step + target * task.y_target_step
    load_vector(output, task.y, task.y_dtype, first, task.y_row_step, count)


@compile_routine
def load_weights(task: Task, start: int, count: int, weights: Pointer, roots: Pointer) -> None:
    """The weights of a block and their square roots, which are zero after `count` rows."""
    if task.weights != 0:
        load_vector(weights, task.weights, task.weights_dtype, start, 1, count)
        for i in range(0, count, LANES):
            store(roots, i, square_root(load(weights, i)))
        return
    fill(weights, count, 1.0)
    fill(roots, count, 1.0)
    for i in range(count, count + -count % LANES):
        weights[i] = roots[i] = 0.0


@compile_routine
def pack_rows(
    task: Task, start: int, count: int, shifts: Pointer, packed: Pointer, panel_width: int
) -> None:
    """Write `[1, scale * X - shifts]` for `count` rows, as `packed[panel, row, column]`.

    A panel has `BLOCK_ROWS` rows. A vector's lanes that belong to other rows have a zero `scale`.
    """
    X, dtype, p = task.X, task.X_dtype, task.m - 1
    panel, panel_column, size = packed, 0, task.n * p
    for column in range(0, p + 1, LANES):
        scale, shift = load(task.scale, column), load(shifts, column)
        index, output = start * p + column - 1, panel + panel_column
        first, end = 0, count
        while first < end and (index + first * p < 0 or index + (end - 1) * p + LANES > size):
            if index + first * p < 0:
                row, first = first, first + 1
            else:
                row, end = end - 1, end - 1
            values = mask(scale, load_clipped(X, dtype, index + row * p, size))
            store(output, row * panel_width, fma(values, scale, -shift))
        output, index = output + first * panel_width, index + first * p
        widen_vectors(output, panel_width, X, dtype, index, p, end - first, scale, shift)
        panel_column += LANES
        if panel_column == panel_width:
            panel, panel_column = panel + BLOCK_ROWS * panel_width, 0


@compile_routine
def find_shift_rows(task: Task, rows: IntegerPointer) -> bool:
    """Write three of the heaviest `rows`. Return whether any row has a weight."""
    weights, largest = task.worker_scratch, as_pointer(allocate_on_stack())
    for start in range(0, task.n, _SEARCH_ROWS):
        count = min(_SEARCH_ROWS, task.n - start)
        load_vector(weights, task.weights, task.weights_dtype, start, 1, count)
        for residue in range(3):
            for i in range(residue, count, 3):
                if weights[i] > largest[residue]:
                    largest[residue], rows[residue] = weights[i], start + i
    heaviest = 0 if largest[0] >= largest[1] else 1
    heaviest = heaviest if largest[heaviest] >= largest[2] else 2
    for residue in range(3):
        if not largest[residue] > largest[heaviest] / 2:
            rows[residue] = rows[heaviest]
    return largest[heaviest] > 0


@compile_routine
def prepare_scales(task: Task) -> None:
    """Fill the padded scales and shifts: from the operands, or else with ones and zeros."""
    p, has_shifts = task.m - 1, get_address(task.input_shift_x) != 0
    has_scales = get_address(task.input_scale_x) != 0
    if has_shifts or task.origin[0] == 0:  # Otherwise, the thread's last element set them.
        task.shift[0] = task.origin[0] = -1.0
        for j in range(p):
            task.scale[j + 1] = task.input_scale_x[j] if has_scales else 1.0
            task.shift[j + 1] = task.input_shift_x[j] if has_shifts else 0.0
        for target in range(task.k):
            task.scale_y[target] = task.input_scale_y[target] if has_scales else 1.0
            task.shift_y[target] = task.input_shift_y[target] if has_shifts else 0.0


@compile_routine
def prepare_transform(task: Task) -> None:
    """Apply `prepare_scales`. Without shifts as operands, select them as `select_shifts` does."""
    p = task.m - 1
    prepare_scales(task)
    if get_address(task.input_shift_x) != 0 or not task.has_intercept:
        return
    rows, values = as_integer_pointer(allocate_on_stack()), task.worker_scratch
    rows[0], rows[1], rows[2] = 0, task.n // 2, task.n - 1
    has_rows = task.n > 0 if task.weights == 0 else find_shift_rows(task, rows) != 0
    size = task.n * p if has_rows else 0
    for j in range(0, p + 1, LANES):
        for i in range(3):
            store(values, i * LANES, load_clipped(task.X, task.X_dtype, rows[i] * p + j - 1, size))
        a, b, c = load(values, 0), load(values, LANES), load(values, 2 * LANES)
        median = minimum(maximum(b, minimum(a, c)), maximum(a, c))
        store(task.shift, j, mask(load(task.scale, j), median) + load(task.origin, j))
    for target in range(task.k):
        for i in range(3):
            index = rows[i] * task.y_row_step + target * task.y_target_step
            values[i] = load_number(task.y, task.y_dtype, index) if has_rows else 0.0
        low, high = min(values[0], values[2]), max(values[0], values[2])
        task.shift_y[target] = min(max(values[1], low), high)
