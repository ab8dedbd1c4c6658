"""Derivatives of a `Spectrum` with respect to its rows: a fixed basis and a varying `coupling`."""

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays import adjoint_matmul, matmul
from .decompose import project_out
from .spectrum import Spectrum


def extract_tangent(a: Array) -> Array:
    """Return zeros that have the derivatives of `a`."""
    return a - lax.stop_gradient(a)


def differentiate_directions(
    s: Spectrum, gram: Array, correction: Array, normal_tangent: Array
) -> Spectrum:
    """Return `s` with derivatives attached to `directions`, which must be orthonormal.

    Args:
        gram: (r, r), the Gram matrix of the differentiable rows times the constant `Q / values`.
            Its primal value is the identity.
        correction: (r, r), the whitener of `gram`.
        normal_tangent: (p, r), the tangent of the rows' adjoint, times `U / values`.
    """
    within_rank, values = s.within_rank, s.values
    vectors = s.directions.mT.conj() * within_rank
    normal_tangent = project_out(vectors, normal_tangent) * (s.rank < len(vectors))
    span_tangent = extract_tangent(jnp.tril(matmul(gram, correction)))
    span_tangent *= jnp.tril(values[:, None] / values) * (within_rank & within_rank[:, None])
    directions = s.directions + (matmul(vectors, span_tangent) + normal_tangent).mT.conj()
    coupling = span_tangent + span_tangent.mT.conj() + adjoint_matmul(span_tangent, span_tangent)
    return s._replace(
        directions=directions,
        coupling=coupling
        + adjoint_matmul(normal_tangent * within_rank, normal_tangent * within_rank),
    )
