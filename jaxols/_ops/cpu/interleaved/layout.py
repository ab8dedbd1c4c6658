"""The interleaved arrays, in a thread's scratch memory. Each entry is a vector of `LANES` numbers.

Offsets count numbers, so entry `j` of a row is at `j * LANES`, and a row has `m * LANES`.
"""

from ..compiler import LANES, inline
from ..memory import get_address
from ..outputs import FACTOR, TARGET_ROW_COUNT
from ..structs import Pointer
from ..task import Task, as_task

ROW_GROUP = 4  # Rows that share one loop. Each matrix has this many spare rows.
# Rows with one entry for each column. The first seven are as in `Task`.
SHIFT, RIDGE, MEAN, SPREAD, NORM, TOLERANCE, INDEPENDENT = range(7)
FLOOR, NULL, PROBE, GRADIENT, WHITENED, CHANGE, _ROW_COUNT = range(7, 14)
# Offsets of the scalars that follow the `FactorNorms`. The first three describe the dependence.
PIVOT, DEPENDENT_NORM, MIX, NEEDS_PIVOTING, ENERGY, _SCALARS_SIZE = (
    (len(FACTOR) + i) * LANES for i in range(6)
)


def get_scratch_size(m: int, k: int) -> int:
    row_count = _ROW_COUNT + 2 * k + 2 * (m + ROW_GROUP)
    return _SCALARS_SIZE + (row_count * m + TARGET_ROW_COUNT * k) * LANES


@inline
def get_lane_task(task: Task, lane: int) -> Task:
    """Lanes after the last element repeat it."""
    return as_task(get_address(task) + min(lane, task.element_count - 1) * task.task_bytes)


@inline
def get_row(task: Task, row: int) -> Pointer:
    return task.worker_scratch + (_SCALARS_SIZE + row * task.m * LANES)


@inline
def get_target_rows(task: Task, target: int) -> tuple[Pointer, Pointer]:
    """A target's `A.T @ y`, and its unknowns."""
    return get_row(task, _ROW_COUNT + 2 * target), get_row(task, _ROW_COUNT + 2 * target + 1)


@inline
def get_matrices(task: Task) -> tuple[Pointer, Pointer, Pointer]:
    """The lower triangle of the Gram matrix, its inverse factor `W`, and `Task.output_targets`."""
    first, height = _ROW_COUNT + 2 * task.k, task.m + ROW_GROUP
    return get_row(task, first), get_row(task, first + height), get_row(task, first + 2 * height)
