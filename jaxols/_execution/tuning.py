"""Block sizes and thresholds for each platform. The algorithm is the same on all platforms."""

import contextlib
import contextvars
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import lax

from .control import unify_branch_types


class Tuning(NamedTuple):
    uses_kernels: bool  # Whether the primitives use their Numba kernels.
    block_bytes: int  # Bytes in a block of rows.
    min_block_count: float  # A large input is split into at least this many blocks.
    tile_bytes: int  # Bytes in a tile of batch elements.
    min_tile_bytes: int  # The lower limit when a tile shrinks to stay small relative to its batch.
    summary_tile_bytes: int  # Bytes in a tile of the summaries of windows or groups.
    max_tile_length: int  # The maximum number of batch elements in a tile.
    recompute_bytes: int  # Bytes in a group of batch elements that are recomputed together.
    # Whether a branch blocks the host. If so, a fit first runs branch-free and is checked once.
    branch_syncs_host: bool
    window_count: int  # Newey-West windows that are summed at once.
    batch_entries: int  # Numbers in a batch of penalties or targets.
    # The minimum number of entries in a block of a wide matrix's columns.
    min_column_block_entries: int
    # Up to this many columns, cross-products are one reduction, with no float64 copy.
    max_fused_columns: int
    # From this many columns on, float32 data is first tried with float32 products.
    min_float32_columns: float


# A CPU is fastest with its working set in cache, and a GPU with few, large kernels.
CPU = Tuning(
    uses_kernels=True,
    block_bytes=2**22,
    min_block_count=12,
    tile_bytes=2**22,
    min_tile_bytes=2**19,
    summary_tile_bytes=2**22,
    max_tile_length=2**15,
    recompute_bytes=2**18,
    branch_syncs_host=False,
    window_count=2**11,
    batch_entries=2**19,
    min_column_block_entries=2**17,
    max_fused_columns=0,
    min_float32_columns=math.inf,
)
GPU = Tuning(
    uses_kernels=False,
    block_bytes=2**31,
    min_block_count=4.4,
    tile_bytes=2**31,
    min_tile_bytes=3 * 2**29,
    summary_tile_bytes=2**28,
    max_tile_length=2**20,
    recompute_bytes=2**27,
    branch_syncs_host=True,
    window_count=2**22,
    batch_entries=2**26,
    min_column_block_entries=3 * 2**21,
    max_fused_columns=8,
    min_float32_columns=128,
)
# These GPUs multiply float64 at half the speed of float32 or better.
_FAST_FLOAT64 = re.compile(r"\b([PVAH]100|A30|[AH]800|G?[HB]200|MI\d{3}[AX]?)\b")


_target_kind = contextvars.ContextVar("target_kind", default="")


@contextlib.contextmanager
def lowering_for(device_kind: str) -> Iterator[None]:
    """Set the target device kind for code traced in this context. Only a lowering rule knows it."""
    token = _target_kind.set(device_kind)
    try:
        yield
    finally:
        _target_kind.reset(token)


def has_fast_float64() -> bool:
    """Return whether the device of the enclosing `lowering_for` has fast float64."""
    return bool(_FAST_FLOAT64.search(_target_kind.get()))


def dispatch_by_platform[T](choose: Callable[[Tuning], Any], run: Callable[[Any], T]) -> T:
    """Return `run(choose(tuning))` for the platform that the program is lowered for."""
    cpu_choice, gpu_choice = choose(CPU), choose(GPU)
    if cpu_choice == gpu_choice:
        return run(cpu_choice)
    cpu, default = unify_branch_types([lambda: run(cpu_choice), lambda: run(gpu_choice)])
    return lax.platform_dependent(cpu=cpu, default=default)
