"""Helpers shared by the optional modules: the error for a missing extra, and row padding.

Every new shape costs seconds of compilation, so rows of weight zero pad the data to one of a few
sizes.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from ._execution.padding import split_into_cache_blocks
from ._execution.rows import allocate_aligned_zeros

_MIN_PADDED_ROWS = 256
# Up to this many multiplications, the cost of doubling the work is negligible.
_NEGLIGIBLE_MULTIPLICATIONS = 2**26


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a `ModuleNotFoundError` in this context with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"jaxols.{extra} needs {error.name}, which is not installed. Install the extra: "
            f"pip install 'jaxols[{extra}]'.",
            name=error.name,
        ) from error


def round_up_row_count(rows: int, columns: int) -> int:
    """Round `rows` up to a power of two for small data, or by at most an eighth for large data."""
    power = max(1 << (rows - 1).bit_length(), _MIN_PADDED_ROWS)
    if power * max(columns, 32) ** 2 <= _NEGLIGIBLE_MULTIPLICATIONS:
        return power
    step = 1 << max(rows.bit_length() - 4, 0)
    return -(-rows // step) * step


def stack_columns(columns: list[np.ndarray], length: int, rows: int) -> np.ndarray:
    """Stack `columns` of this `length` into a float64 matrix, zero-padded to `rows` rows."""
    result = allocate_aligned_zeros((rows, len(columns)), np.float64)
    target = result[:length]
    for block in split_into_cache_blocks(target) if columns else ():
        target[block] = np.array([column[block] for column in columns]).T
    return result
