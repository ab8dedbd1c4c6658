"""Indexing of, and mapping over, results with leading batch axes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._execution.jit_cache import cached_jit
from .conversion import is_traced


def index_batch[T](result: T, batch: tuple[int, ...], index: Any) -> T:
    """Apply a NumPy-style `index` to the leading axes of `result`, which have shape `batch`."""
    if not batch:
        raise TypeError(
            f"This {type(result).__name__} is not a batch, so it has no members to index."
        )
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(np.asarray(a) if isinstance(a, list | range) else a for a in parts)
    # Validate with NumPy: JAX clamps out-of-range indices and applies extra ones to non-batch axes.
    concrete_parts = (np.zeros(a.shape, a.dtype) if is_traced(a) else a for a in parts)
    np.broadcast_to(False, batch)[tuple(concrete_parts)]
    leaves = jax.tree.leaves(result)
    if any(map(is_traced, (*leaves, *parts))) or not all(isinstance(a, jax.Array) for a in leaves):
        return jax.tree.map(lambda a: a[(*parts, *[slice(None)] * (a.ndim - len(batch)))], result)
    grids = np.indices(batch, np.int32, sparse=True)
    return _gather_elements(result, tuple(np.broadcast_to(grid, batch)[parts] for grid in grids))


@cached_jit()
def _gather_elements[T](result: T, coordinates: tuple[jax.Array, ...]) -> T:
    return jax.tree.map(lambda a: a[coordinates], result)


def map_over_batch[T](function: Callable[..., T], **batches: tuple[int, ...]) -> Callable[..., T]:
    """Return `function` vectorised over `batches`, the batch shape of each argument by name.

    An argument whose batch shape is `()` is shared by all batch elements.
    """
    shapes = {shape for shape in batches.values() if shape}
    if len(shapes) > 1:
        shape_list = " and ".join(f"{name} has {shape}" for name, shape in batches.items() if shape)
        raise ValueError(f"The batch shapes must be equal, but {shape_list}. Index one of them.")
    for _ in next(iter(shapes), ()):
        function = jax.vmap(function, [0 if shape else None for shape in batches.values()])
    return function
