"""Products of a large matrix with one column, in forms that XLA runs and differentiates well."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._arrays import adjoint_matmul, matmul, standard_promotion
from .._execution.xla_hints import isolate_reduction

Product = Callable[[Array, Array], Array]


def _define_bilinear_jvp(elementwise: Product) -> Callable[[Product], Product]:
    """Return a decorator that differentiates in the matrix with the equivalent `elementwise`.

    In reverse mode XLA then fuses every term of a gradient as large as the matrix into one array.
    """

    def decorate(product: Product) -> Product:
        function = jax.custom_jvp(product)

        @functools.partial(function.defjvp, symbolic_zeros=True)
        @standard_promotion()
        def jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
            (rows, v), (d_rows, d_v) = primals, tangents
            terms = [] if isinstance(d_v, SymbolicZero) else [product(rows, d_v)]
            if not isinstance(d_rows, SymbolicZero):
                terms.append((elementwise if v.shape[1] == 1 else product)(d_rows, v))
            return function(rows, v), functools.reduce(jnp.add, terms)

        return function

    return decorate


@_define_bilinear_jvp(
    lambda rows, v: isolate_reduction((rows * isolate_reduction(v[:, 0])).sum(1))[:, None]
)
def multiply_rows(rows: Array, v: Array) -> Array:
    return matmul(rows, v)


@_define_bilinear_jvp(
    lambda rows, v: isolate_reduction((rows.conj() * isolate_reduction(v)).sum(0))[:, None]
)
def multiply_adjoint_rows(rows: Array, v: Array) -> Array:
    return adjoint_matmul(rows, v)


def multiply_adjoint_skinny(rows: Array, v: Array) -> Array:
    """Return `adjoint_matmul(rows, v)` in XLA's fastest form: `v` on the left, 2 or more wide."""
    k = v.shape[1]
    return isolate_reduction(adjoint_matmul(jnp.pad(v, ((0, 0), (0, int(k == 1)))), rows))[
        :k
    ].mT.conj()
