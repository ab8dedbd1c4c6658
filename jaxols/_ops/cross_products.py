"""The sums over the rows that a closed-form fit is made from."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._arrays import adjoint_matmul
from .._execution.rows import reduce_rows
from .._linalg.cross import Sums, sum_block_products
from .blocks import build_block, select_shifts
from .gpu import support
from .primitive import Operation, describe_float64, describe_real
from .records import CrossProducts, Rows, Transform


def _sum_blocks(
    rows: Rows, transform: Transform | None, *, intercept: bool, devices: int
) -> CrossProducts:
    """`A^H A`, `A^H y` and the squares of `y`. With no `transform`, `select_shifts` gives one."""
    chosen = transform or Transform(*select_shifts(rows, intercept, devices, jnp.float64))
    sums = reduce_rows(
        lambda *block: sum_block_products(*build_block(chosen, *block)),
        rows[:2],
        rows.weights,
        devices,
        copies=8 // jnp.finfo(rows.y.dtype).dtype.itemsize,
    )
    return CrossProducts(sums, chosen.shift_x, chosen.shift_y)


def _describe(rows: Rows, **_: Any) -> Any:
    p, k, y = rows.X.shape[1], rows.y.shape[1], rows.y
    sums: Any = describe_float64(y, p + 1, p + 1), describe_float64(y, p + 1, k), describe_real(k)
    return CrossProducts._make([Sums(*sums), describe_float64(y, p), describe_float64(y, k)])


def _multiply(matrix: Array) -> Array:
    """`matrix^H matrix`, for a float64 block that is already in memory."""
    return adjoint_matmul(matrix, matrix)


compute_cross_products = Operation(
    "cross_products",
    _sum_blocks,
    _describe,
    "jaxols._ops.cpu.cross_products:compute_cross_products",
    merges_targets=True,
    cuda="jaxols._ops.gpu.lowerings:compute_cross_products",
    prefers_cuda=support.supports_cross_products,
)
compute_gram = Operation(
    "gram",
    _multiply,
    lambda matrix: describe_float64(matrix, matrix.shape[1], matrix.shape[1]),
    "jaxols._ops.cpu.cross_products:compute_gram",
)
