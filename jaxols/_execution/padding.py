"""Pads host arrays, so that many row counts share one compiled program."""

import math
from typing import Any

import jax
import numpy as np

from .rows import allocate_aligned_zeros

_CACHE_BLOCK_ENTRIES = 2**15  # Entries that are copied at once, so that a transpose stays in cache.


def is_on_host(array: Any) -> bool:
    """Return whether `array` is on the host and uncommitted, so its result can use any device."""
    if not isinstance(array, jax.Array):
        return True
    return not array.committed and jax.default_backend() == "cpu"


def upload_arrays(arrays: Any) -> Any:
    """Transfer host `arrays` once for several programs. A CPU reads them faster in place."""
    return arrays if jax.default_backend() == "cpu" else jax.device_put(arrays)


def pad_array(array: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return a copy of the vector or matrix `array` in `dtype`, zero-padded to `shape`."""
    # XLA copies a small array faster than it can be aligned.
    if math.prod(shape) <= _CACHE_BLOCK_ENTRIES:
        result = np.zeros(shape, dtype)
        result[tuple(map(slice, array.shape))] = array
        return result
    result = allocate_aligned_zeros(shape, dtype)
    target = result[: len(array)]
    if array.ndim == 2:
        target = target[:, : array.shape[1]]
    for block in split_into_cache_blocks(target):
        target[block] = array[block]
    return result


def split_into_cache_blocks(array: np.ndarray) -> list[slice]:
    step = max(_CACHE_BLOCK_ENTRIES // max(math.prod(array.shape[1:]), 1), 256)
    return [slice(start, start + step) for start in range(0, len(array), step)]
