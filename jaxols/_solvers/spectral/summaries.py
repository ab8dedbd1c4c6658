"""A `Spectrum`, and the errors of its fits, from summaries alone."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax, tree

from ..._arrays import abs2, adjoint_matmul, matmul
from ..._autodiff import attach_tangents
from ..._execution.batches import map_in_batches
from ..._execution.fallbacks import fall_back_if_any
from ..._linalg.extended import round_to_float64
from ..._linalg.whiten import compute_whitener
from ..._model.solution import SolveOptions
from ..._model.summary import (
    CentredSummary,
    ColumnScales,
    Summary,
    compute_squared_errors,
    multiply_gram,
)
from ..direct.data_access import access_summary
from ..direct.equations import Equations
from ..direct.solve import solve_equations
from .decompose import RidgeRange, build_spectrum, decompose_gram, decompose_whitener
from .spectrum import Spectrum
from .tangents import differentiate_directions, extract_tangent


def decompose_summary(
    s: CentredSummary, dtype: Any, scope: RidgeRange, error: Any, typical_squares: Array
) -> tuple[Spectrum, Array]:
    """Return the `Spectrum` of the summary `s`, and a flag that is false if the rank is uncertain.

    `s` is about its means or about zero, with twice the digits of `dtype`. `scope.deviations` must
    not be `None`.
    """
    eigen_result = decompose_gram(round_to_float64(s), dtype, scope)

    def factorise_summary() -> tuple[Spectrum, Array]:
        # With these scales, the minimum-norm solution minimises the norm that the penalty uses.
        column_scales = ColumnScales(scope.deviations, jnp.ones(round_to_float64(s.yy).shape))  # type: ignore[arg-type]
        options = SolveOptions.from_dtype(dtype)
        summary = Summary.from_centred(s, True, column_scales, error)
        equations = Equations.from_summary(summary, None, True, options)
        access = access_summary(summary.sums, equations, dtype, lambda: typical_squares)
        outcome = solve_equations(equations, access, options)
        inverse, rank = outcome.build_inverse(), outcome.factor.bounds.rank
        basis = scope.scale_columns(inverse.scale)[:, None] * inverse.whitener
        basis = matmul(
            basis,
            compute_whitener(
                adjoint_matmul(basis, round_to_float64(multiply_gram(s, basis))),
                (basis != 0).any(0),
            ),
        )
        vectors, values, rotation = decompose_whitener(basis, rank, dtype, scope)
        effects = adjoint_matmul(rotation, adjoint_matmul(basis, round_to_float64(s.xy)))
        directions, means = scope.scale_columns(vectors.mT.conj()), eigen_result.spectrum[-4:]
        return build_spectrum(
            values, effects, directions, None, rank, *means
        ), outcome.build_solution(options).status == 0

    return fall_back_if_any(
        ~eigen_result.accurate, factorise_summary, (eigen_result.spectrum, eigen_result.accurate)
    )


def compute_path_errors(
    spectrum: Spectrum, ridges: Array, rows: CentredSummary
) -> tuple[Array, Array]:
    """Return each ridge's squared errors, (L, k), on `rows`, a summary about its means.

    The second result is the squared magnitude of the terms that cancel in those errors.
    """
    mean_difference_x = (rows.shift_x - spectrum.shift) + (rows.rest_x - spectrum.mean)
    mean_difference_y = (rows.shift_y - spectrum.shift_y) + (rows.rest_y - spectrum.mean_y)
    norms = jnp.sqrt(lax.stop_gradient(round_to_float64(rows).squares_x))[:, None]

    def compute_ridge_errors(ridge: Array) -> tuple[Array, Array]:
        coef = spectrum.compute_parameters(jnp.full(spectrum.effects.shape[1], ridge))[0]
        terms = abs2(norms * coef).sum(0) + round_to_float64(rows.yy)
        return compute_squared_errors(rows, coef, mean_difference_x, mean_difference_y), terms

    return map_in_batches(compute_ridge_errors, ridges, spectrum.effects.size)


def compute_unpenalised_rss(spectrum: Spectrum, rss: Array, ridge: Array) -> Array:
    """Return the unpenalised `rss`, given the `rss` at a `ridge` where `spectrum` is accurate."""
    return rss - spectrum.compute_rss_increase(jnp.full(len(rss), ridge))


def differentiate_spectrum(
    primal: Spectrum, s: CentredSummary, scope: RidgeRange
) -> tuple[Spectrum, Array]:
    """Return `primal` with the derivatives of `s`, and a differentiable unpenalised `rss`."""
    primal = primal.scale_by(lax.stop_gradient(scope.deviations))
    within_rank, values = primal.within_rank, primal.values
    basis = primal.directions.mT.conj() * within_rank / values
    xx, xy = tree.map(
        extract_tangent,
        (scope.scale_columns(scope.scale_columns(s.xx).T).T, scope.scale_columns(s.xy.T).T),
    )
    gram = jnp.diag(within_rank) + adjoint_matmul(basis, matmul(xx, basis))
    correction = compute_whitener(gram, within_rank)
    effects = adjoint_matmul(correction, primal.effects + adjoint_matmul(basis, xy))
    # A perturbation that raises the rank lets a penalised fit explain part of the residual.
    null_space_effects = matmul(
        primal.directions * ~within_rank[:, None], xy - matmul(xx, matmul(basis, primal.effects))
    )
    spectrum = differentiate_directions(
        primal, gram, correction, matmul(xx, matmul(basis, correction)) / values
    )
    spectrum = spectrum._replace(
        effects=attach_tangents(primal.effects, effects + null_space_effects),
        mean=primal.mean + extract_tangent(s.shift_x) + extract_tangent(s.rest_x),
        mean_y=primal.mean_y + extract_tangent(s.shift_y) + extract_tangent(s.rest_y),
    )
    return spectrum.scale_by(scope.factors), s.yy - abs2(effects).sum(0)
