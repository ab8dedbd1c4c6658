"""The inverse Cholesky factor of a Gram matrix, with derivatives."""

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import adjoint_matmul, double_precision, matmul, standard_promotion
from .._ops.factor import inverse_cholesky


@jax.custom_jvp
def _invert_cholesky(gram: Array) -> Array:
    with double_precision():
        return inverse_cholesky(gram)


@_invert_cholesky.defjvp
@standard_promotion()
def _invert_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    whitener = _invert_cholesky(*primals)
    d_gram = adjoint_matmul(whitener, matmul(tangents[0], whitener))
    return whitener, -matmul(whitener, jnp.triu(d_gram) - jnp.diag(jnp.diag(d_gram)) / 2)


def compute_whitener(gram: Array, mask: Array) -> Array:
    """Return the triangular `W` with `W^H gram W = I` on the columns in `mask`, zero elsewhere."""
    return _invert_cholesky(jnp.where(mask & mask[:, None], gram, jnp.diag(~mask))) * mask
