"""Calls a Triton kernel from a primitive's CUDA lowering, once for a whole batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
from jax import Array
from jax.custom_batching import custom_vmap

from . import support

# Triton's default PTX version can be newer than the `ptxas` that XLA finds.
_PTX_VERSION = 80


def launch_kernel(
    kernel: Any,
    *operands: Any,
    output_shapes: list[Any],
    program_count: int,
    warp_count: int,
    fuse_multiply_add: bool = True,
    **constants: Any,
) -> list[Array]:
    """Run `kernel(*operands, *outputs, **constants)`, and return its float64 outputs.

    The grid has one axis: CUDA allows 2**31 - 1 programs on the first, and 65,535 on the others.
    """
    return jax_triton.triton_call(
        *operands,
        kernel=kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float64) for shape in output_shapes],
        grid=program_count,
        name=kernel.__name__,
        compute_capability=support.get_compute_capability(),
        num_warps=warp_count,
        backend_options={"ptx_version": _PTX_VERSION, "enable_fp_fusion": fuse_multiply_add},
        **constants,
    )


def call_with_batch_axis[T](function: Callable[..., T], *operands: Any) -> T:
    """Apply a `function` of batches to one element. Any nesting of `vmap` joins that one batch.

    Each array that `function` takes has a leading axis: the batch, or 1 if the batch shares it.
    """
    call = custom_vmap(function)

    @call.def_vmap
    def merge_batch_axes(outer_size: int, is_batched: Any, *operands: Any) -> tuple[T, Any]:
        operands = jax.tree.map(lambda a, flag: a if flag else a[None], operands, tuple(is_batched))
        inner_size = max(a.shape[1] for a in jax.tree.leaves(operands))

        def merge(a: Array) -> Array:
            if a.shape[:2] == (1, 1):
                return a[0]
            return jnp.broadcast_to(a, (outer_size, inner_size, *a.shape[2:])).reshape(
                outer_size * inner_size, *a.shape[2:]
            )

        results = call(*jax.tree.map(merge, operands))
        results = jax.tree.map(lambda a: a.reshape(outer_size, inner_size, *a.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return jax.tree.map(lambda a: a[0], call(*jax.tree.map(lambda a: a[None], operands)))


def get_batch_size(*operands: Any) -> int:
    return max(len(a) for a in jax.tree.leaves(operands))


def to_kernel_layout(array: Array, batch_size: int, is_batch_last: bool) -> Array:
    """Broadcast a small operand to the batch, and move the batch axis if `is_batch_last`."""
    array = jnp.broadcast_to(array.astype(jnp.float64), (batch_size, *array.shape[1:]))
    return jnp.moveaxis(array, 0, -1) if is_batch_last else array
