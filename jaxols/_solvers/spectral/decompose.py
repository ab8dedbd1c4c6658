"""Computes a `Spectrum` from the eigenvectors of a Gram matrix or, if they lose digits, by QR."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from ..._arrays import (
    UNIT_ROUNDOFF,
    abs2,
    adjoint_matmul,
    divide,
    get_epsilon,
    is_double,
    matmul,
    norm,
    round_to_dtype,
)
from ..._execution.batches import compute_if_any
from ..._linalg.graded import compute_graded_svd
from ..._linalg.orthogonal import reveal_column_rank
from ..._linalg.probes import estimate_norm_bound
from ..._linalg.small import MAX_FUSED_SIZE, get_diagonal
from ..._linalg.whiten import compute_whitener
from ..._model.design import Design
from ..._model.dual import DualSpace
from ..._model.problem import Problem
from ..._model.solution import SolveOptions
from ..._model.status import Status
from ..._model.summary import CentredSummary, compute_column_noise
from ..._model.whitening import rewhiten_basis
from ..._ops.dense import decompose_symmetric
from ..direct import tall, wide
from .spectrum import Spectrum

_MIN_SQUARE = 1e-150  # Products of squares above this do not underflow.
# A graded matrix can resolve eigenvalues down to this fraction of its largest one's rounding error.
_GRADED_RESOLUTION = 1e-12


class Decomposition(NamedTuple):
    spectrum: Spectrum
    left: Array  # `U` for a wide problem. For a tall one, `U = centred_rows @ left`.
    weight: Array
    rounding: Array  # A bound on the rounding error of a leverage.
    sensitivity: Array  # (r,): how much each column of `U` amplifies rounding error, or zeros.
    resolved: Array  # Whether the rank is reliable.
    accurate: Array
    valid: Array


class RidgeRange(NamedTuple):
    """The penalties for which a decomposition must be accurate."""

    min_ridge: Any = 0.0  # The minimum ridge. Eigenvalues far below it need not be resolved.
    deviations: Array | None = None  # (p,): the penalty is on the coefficients times these.
    rtol: Any = None  # The fits' relative tolerance, if they must be as accurate as `fit`.

    @property
    def factors(self) -> Array | None:
        return None if self.deviations is None else 1 / self.deviations

    def get_error_limit(self, dtype: Any) -> Any:
        """Return the largest error at which an eigendecomposition is accepted."""
        return (
            get_leverage_tolerance(dtype)
            if self.rtol is None
            else jnp.minimum(self.rtol, get_leverage_tolerance(dtype))
        )

    def scale_columns(self, columns: Array) -> Array:
        return columns if self.deviations is None else columns / self.deviations


def build_spectrum(
    values: Array, effects: Array, directions: Array, mix: Any, *mean_offset: Any
) -> Spectrum:
    coupling = jnp.zeros((len(values), len(values)), directions.dtype)
    return Spectrum(values, effects, directions, mix, coupling, *mean_offset)


def compute_eigenpairs(gram: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of `gram`, in descending order.

    A non-finite `gram` is replaced by zeros, since LAPACK must not receive an infinity.
    """
    squares, rows = decompose_symmetric(jnp.where(jnp.isfinite(gram).all(), gram, 0))
    return squares[::-1], rows[::-1].mT


def get_leverage_tolerance(dtype: Any) -> float:
    """Return the largest leverage error allowed for eigenvectors, which lose twice QR's digits."""
    return 1e-10 if is_double(dtype) else 5e-6


def decompose_by_eigenvectors(problem: Problem, scope: RidgeRange) -> Decomposition:
    """Decompose the float64 Gram matrix. `accurate` is judged at the ridge `scope.min_ridge`."""
    design, dtype = Design.from_problem(problem), problem.dtype
    if problem.is_wide:
        return _decompose_wide_gram(design, scope)
    return decompose_gram(design.summarise_centred(), dtype, scope)


def decompose_gram(s: CentredSummary, dtype: Any, scope: RidgeRange) -> Decomposition:
    """Decompose `s.xx`, summed from rows of `dtype`, and measure the error against `s.xx`."""
    gram = scope.scale_columns(
        s.xx if scope.deviations is None else s.xx / scope.deviations[:, None]
    )
    eigenvalues, rows = _compute_row_eigenvectors(gram)
    # An eigenvalue that is lost to rounding must stay large enough to divide by.
    min_eigenvalue = jnp.maximum(4 * UNIT_ROUNDOFF * eigenvalues[0], _MIN_SQUARE)
    values = jnp.sqrt(
        jnp.where(eigenvalues > _GRADED_RESOLUTION * min_eigenvalue, eigenvalues, min_eigenvalue)
    )
    damped = rows * lax.rsqrt(values**2 + scope.min_ridge)[:, None]

    def apply_error(probes: Array) -> Array:
        z = adjoint_matmul(probes, damped)
        return matmul(damped, (matmul(z, gram) + scope.min_ridge * z).mT.conj()) - probes

    # Weight each column's error by its contribution to the smallest singular directions.
    inflation = abs2(scope.scale_columns(damped)).sum(0)
    rounding = (
        estimate_norm_bound(apply_error, damped)
        + 8 * UNIT_ROUNDOFF * (s.squares_x * inflation).sum()
    )
    directions, means = scope.scale_columns(rows), (s.shift_x, s.rest_x, s.shift_y, s.rest_y)
    effects, basis = matmul(directions, s.xy) / values[:, None], directions.mT.conj() / values
    spectrum = build_spectrum(values, effects, directions, None, jnp.int32(len(values)), *means)
    # The smallest singular value must also be within the range of `dtype`.
    in_range = values[-1] > jnp.maximum(jnp.finfo(dtype).tiny ** 0.75, 2 * _MIN_SQUARE**0.5)
    resolved = ((s.compute_noise(dtype) * inflation).sum() < 1 / 4) & in_range
    return _build_decomposition(
        spectrum, basis, s.weight, rounding, resolved, scope.get_error_limit(dtype)
    )


def _compute_row_eigenvectors(gram: Array) -> tuple[Array, Array]:
    """Return eigenpairs with the vectors as rows, which avoids transposing LAPACK's output."""
    if len(gram) > MAX_FUSED_SIZE:
        eigenvalues, vectors = compute_eigenpairs(gram)
        return eigenvalues, vectors.mT.conj()
    # Sorting by descending column norm keeps a small matrix's smallest eigenvalues accurate.
    order = jnp.argsort(-get_diagonal(gram))
    eigenvalues, vectors = compute_eigenpairs(gram[order][:, order])
    return eigenvalues, vectors[jnp.argsort(order)].mT.conj()


def _build_decomposition(
    spectrum: Spectrum, left: Array, weight: Array, rounding: Array, resolved: Array, limit: Any
) -> Decomposition:
    valid = jnp.isfinite(norm(spectrum.effects, None) + abs2(spectrum.mean_y).sum())
    resolved &= valid & (spectrum.values[0] < 1e75)
    flags = resolved, resolved & (rounding < limit), valid
    return Decomposition(spectrum, left, weight, rounding, 0 * spectrum.values, *flags)


def _decompose_wide_gram(design: Design, scope: RidgeRange) -> Decomposition:
    problem, ((x, y, sqrt_weights), offset_x, offset_y) = design.problem, design.centre_rows()
    x, dtype = scope.scale_columns(x), problem.dtype
    gram, weight = matmul(x, x.mT.conj()), (sqrt_weights * sqrt_weights).sum()
    space = DualSpace.from_problem(problem, sqrt_weights)
    # The directions outside `space` get negative eigenvalues, which sort last.
    eigenvalues, vectors = compute_eigenpairs(gram - get_diagonal(gram).max() * space.complement)
    rank = space.dimension
    within_rank = jnp.arange(len(sqrt_weights), dtype=jnp.int32) < rank
    values = jnp.sqrt(jnp.where(within_rank & (eigenvalues > 0), eigenvalues, 1))
    left = vectors * within_rank
    means = design.shift_x, offset_x, design.shift_y, offset_y
    spectrum = build_spectrum(
        values, adjoint_matmul(left, y), scope.scale_columns(x), left / values, rank, *means
    )
    mean_squares = abs2(sqrt_weights) * abs2(scope.scale_columns(design.shift_x + offset_x)).sum()
    noise = compute_column_noise(dtype, get_diagonal(gram), mean_squares).sum()
    min_eigenvalue = eigenvalues[rank - 1]
    rounding = divide((sum(x.shape) + 8) * UNIT_ROUNDOFF * eigenvalues[0], min_eigenvalue)
    spectrum = spectrum if is_double(dtype) else expand_directions(spectrum)
    return _build_decomposition(
        spectrum,
        left,
        weight,
        rounding,
        min_eigenvalue > jnp.maximum(4 * noise, _MIN_SQUARE),
        scope.get_error_limit(dtype),
    )


def expand_directions(spectrum: Spectrum) -> Spectrum:
    """Multiply `mix` into `directions`: an explicit `Q` can be rounded at any condition number."""
    if spectrum.mix is None:
        return spectrum
    identity = jnp.eye(len(spectrum.mix), dtype=spectrum.mix.dtype)
    return spectrum._replace(
        directions=adjoint_matmul(spectrum.mix, spectrum.directions), mix=identity
    )


def decompose_by_factor(problem: Problem, scope: RidgeRange) -> Decomposition:
    """Decompose in float64, from the factor and rank that `fit` finds, at any column scale."""
    dtype = problem.dtype
    design = Design.from_problem(problem)
    index = jnp.arange(problem.shape[not problem.is_wide], dtype=jnp.int32)
    if problem.is_wide:
        (x, y, sqrt_weights), mean, mean_y = design.centre_rows()
        basis = wide.find_independent_rows(problem)
        span, rank = _remove_constant(basis.whitener, sqrt_weights, problem), basis.rank
        within_rank = index < rank
        vectors, values, rotation = compute_graded_svd(
            adjoint_matmul(scope.scale_columns(x), span), rank, dtype
        )
        left, weight = matmul(span + basis.null, rotation), (sqrt_weights * sqrt_weights).sum()
        effects = adjoint_matmul(left, y)
        vectors = vectors * within_rank
        mix = jnp.eye(len(x), dtype=x.dtype)
        error_gain, sensitivity = jnp.ones((), weight.dtype), jnp.zeros_like(values)
        is_fit_accurate = jnp.array(True)
    else:
        options = SolveOptions.from_dtype(dtype)
        outcome = tall.solve_tall_problem(problem, options)
        solution, inverse = outcome.build_solution(options), outcome.build_inverse()
        design = dataclasses.replace(
            design, shift_x=round_to_dtype(dtype, inverse.shift + inverse.mean_offset)
        )
        initial_basis = inverse.scale[:, None] * inverse.whitener
        if scope.deviations is not None:  # Minimise the norm of the scaled coefficients.
            deviations = scope.deviations[:, None]
            null_basis = deviations * inverse.scale[:, None] * inverse.null_basis
            null_basis = matmul(null_basis, reveal_column_rank(null_basis).whitener)
            initial_basis = project_out(null_basis, deviations * initial_basis) / deviations
        whitened, rank = rewhiten_basis(design, initial_basis), cast(Array, solution.rank)
        within_rank = index < rank
        vectors, values, rotation = decompose_whitener(whitened.basis, rank, dtype, scope)
        left, effects = matmul(whitened.basis, rotation), adjoint_matmul(rotation, whitened.effects)
        is_fit_accurate = solution.status == Status.OK.value
        mean, mean_y, weight, mix = whitened.rest_x, whitened.rest_y, whitened.weight, None
        error_gain = jnp.sqrt(whitened.inflation.sum())
        sensitivity = jnp.sqrt(abs2(left * jnp.sqrt(whitened.squares_x)[:, None]).sum(0))

    means = design.shift_x, mean, design.shift_y, mean_y
    values = jnp.where(within_rank, values, 1)
    spectrum = build_spectrum(
        values, effects, scope.scale_columns(vectors.mT.conj()), mix, rank, *means
    )
    rounding = 32 * get_epsilon(values.dtype) * (error_gain + len(values) ** 0.5)
    valid = jnp.isfinite(abs2(mean).sum() + abs2(mean_y).sum() + weight)
    return Decomposition(
        spectrum, left, weight, rounding, sensitivity, valid, valid & is_fit_accurate, valid
    )


def decompose_whitener(
    whitener: Array, rank: Array, dtype: Any, scope: RidgeRange
) -> tuple[Array, ...]:
    """Return the scaled rows' right singular vectors, their singular values and a `rotation`.

    The rows times `whitener @ rotation` are the left singular vectors.
    """
    deviations = 1 if scope.deviations is None else scope.deviations[:, None]
    vectors, values, rotation = compute_graded_svd(deviations * whitener, rank, dtype)
    # These are the singular values of the inverse, so the order is reversed.
    index = jnp.arange(len(values), dtype=jnp.int32)
    order = jnp.where(index < rank, rank - 1 - index, index)
    values = jnp.where(index < rank, divide(1, values[order]), 1)
    return vectors[:, order], values, rotation[:, order] * (index < rank)


def _remove_constant(span: Array, sqrt_weights: Array, problem: Problem) -> Array:
    """Remove rounding error outside the centred subspace from the orthonormal basis `span`.

    A small singular direction has components along the constant vector and the zero-weight rows, of
    size rounding error times the condition number. Leverages would include them at any penalty.
    """
    space = DualSpace.from_problem(problem, sqrt_weights)
    span = space.project(space.project(span))  # Twice, to remove cancellation error.
    return matmul(span, compute_whitener(adjoint_matmul(span, span), (span != 0).any(0)))


def project_out(orthonormal: Array, vectors: Array) -> Array:
    """Project the span of `orthonormal` out of `vectors`, twice to remove cancellation error."""
    for _ in range(2):
        vectors -= matmul(orthonormal, adjoint_matmul(orthonormal, vectors))
    return vectors


def decompose_in_float64(problem: Problem) -> Decomposition:
    """Decompose with the accuracy of QR, at any condition number."""
    if is_double(problem.dtype):
        return decompose_by_factor(problem, RidgeRange())
    decomposition = decompose_by_eigenvectors(problem, RidgeRange())
    return compute_if_any(
        ~decomposition.accurate | (decomposition.rounding > 1e-9),
        lambda: decompose_by_factor(problem, RidgeRange()),
        decomposition,
    )
