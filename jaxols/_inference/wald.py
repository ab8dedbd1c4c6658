"""F tests of several restrictions at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import (
    adjoint_matmul,
    compute_unit_scale,
    divide,
    get_epsilon,
    matmul,
    sqrt,
    to_float64,
)
from .._execution.batches import run_in_float64
from .._exported import exported_as
from .._linalg.orthogonal import reveal_column_rank
from .._linalg.whiten import compute_whitener
from .._model.conversion import is_traced
from .._stored import stored_as
from .distributions import compute_log_tail
from .sandwich import Sandwich


@stored_as("jaxols")
@exported_as("jaxols.WaldTest")
class WaldTest(NamedTuple):
    """An F test. The first three fields have one entry for each target.

    Attributes:
        fvalue: The statistic.
        pvalue: The probability of a larger statistic, if the restrictions hold.
        log_pvalue: The natural logarithm of `pvalue`, which does not underflow.
        restrictions: The numerator's degrees of freedom: how many restrictions are independent.
        dof: The denominator's degrees of freedom.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> test = result.wald([[0, 1]], 1)  # Is the slope one?
        >>> print(f"F = {test.fvalue:.2f}, p = {test.pvalue:.2f}")
        F = 0.33, p = 0.60
    """

    fvalue: Array
    pvalue: Array
    log_pvalue: Array
    restrictions: Array
    dof: Array


def _compute_f_test(
    effects: Array, meat: Array | None, active: Array, sandwich: Sandwich
) -> WaldTest:
    """Test that `effects`, (k, m), are zero. Their covariance is `meat` in the `active` entries."""

    def whiten_effects(effects: Array, meat: Array, noise: Array) -> Array:
        trial_whitener = compute_whitener(lax.stop_gradient(meat), active)
        max_entry = lax.stop_gradient(jnp.abs(meat).max())
        is_definite = (32 * get_epsilon(meat.dtype) * max_entry + noise) * (
            trial_whitener * trial_whitener
        ).sum(1).max() < 1
        whitener = compute_whitener(jnp.where(is_definite, meat, jnp.diag(active)), active)
        return jnp.where(is_definite, matmul(effects[None], whitener)[0], jnp.nan)

    exact_fit_term = jnp.where(sandwich.sigma == 0, jnp.where(effects.any(1), jnp.inf, jnp.nan), 0)
    if meat is not None:
        noise = (
            jnp.zeros_like(exact_fit_term) if sandwich.meat.noise is None else sandwich.meat.noise
        )
        effects = jax.vmap(whiten_effects)(effects, meat, noise)
    restriction_count = active.sum(dtype=jnp.int32)
    fvalue = (
        divide((effects * effects).sum(1), restriction_count.astype(effects.dtype)) + exact_fit_term
    )
    fvalue = jnp.where(restriction_count > 0, fvalue, jnp.nan)
    log_pvalue = compute_log_tail(sqrt(fvalue), restriction_count, sandwich.meat.dof)
    return WaldTest(fvalue, jnp.exp(log_pvalue), log_pvalue, restriction_count, sandwich.meat.dof)


def compute_overall_test(sandwich: Sandwich) -> WaldTest:
    """Test that all coefficients except the intercept are zero."""
    meat = sandwich.meat.matrix
    active = (sandwich.basis[1:, 1:] != 0).any(0)
    return _compute_f_test(
        sandwich.effects, None if meat is None else meat[:, 1:, 1:], active, sandwich
    )


def compute_restriction_test(
    sandwich: Sandwich, c: Array, x: Array, differences: Array, term_magnitudes: Array
) -> tuple[WaldTest, Array, Array]:
    """Test the restrictions `(c, x)`. `differences`, (m, k), are estimated minus tested values.

    `term_magnitudes` bounds the terms that cancel in `differences`. Returns the test, which rows
    are identified, and whether the redundant rows are consistent with the others.
    """
    loadings, identified = sandwich.compute_loadings(c, x)
    combinations, redundant = _find_independent_rows(lax.stop_gradient(jnp.concatenate([c, x], 1)))
    inconsistency = jnp.abs(adjoint_matmul(redundant, differences))
    consistent = ~jnp.any(
        inconsistency
        > 64 * get_epsilon(differences.dtype) * adjoint_matmul(jnp.abs(redundant), term_magnitudes)
    )

    active = (combinations != 0).any(0)
    combinations = _orthonormalise_loadings(lax.stop_gradient(loadings), combinations)
    combinations = matmul(
        combinations,
        compute_whitener(_compute_gram(adjoint_matmul(combinations, loadings)), active),
    )
    loadings, meat = adjoint_matmul(combinations, loadings), sandwich.meat.matrix
    if meat is not None:
        meat = matmul(matmul(loadings, meat), loadings.T)
    effects = adjoint_matmul(combinations, differences) / jnp.where(
        sandwich.sigma == 0, 1, sandwich.sigma
    )
    test = _compute_f_test(effects.T, meat, active, sandwich)
    testable = identified.all() & consistent
    return test._replace(**_mask_untestable(testable, test)), identified, consistent


def _mask_untestable(testable: Array, test: WaldTest) -> dict[str, Array]:
    names = "fvalue", "pvalue", "log_pvalue"
    return {name: jnp.where(testable, getattr(test, name), jnp.nan) for name in names}


def _compute_gram(rows: Array) -> Array:
    return matmul(rows, rows.T)


@run_in_float64
def _find_independent_rows(rows: Array) -> tuple[Array, Array]:
    """Return a matrix that selects independent `rows`, and the combinations of rows that vanish."""
    columns = to_float64(rows * compute_unit_scale(jnp.abs(rows).max(0))).T
    basis = reveal_column_rank(
        columns, (16 * get_epsilon(rows.dtype)) ** 2 * (columns * columns).sum(0)
    )
    return jnp.diag(basis.independent).astype(rows.dtype), basis.null.astype(rows.dtype)


@run_in_float64
def _orthonormalise_loadings(loadings: Array, selection: Array) -> Array:
    """Return nearly orthonormal combinations of the loadings that `selection` selects."""
    return reveal_column_rank(to_float64(adjoint_matmul(loadings, selection))).whitener.astype(
        loadings.dtype
    )


def raise_for_restrictions(R: Any, q: Any, identified: Array, consistent: Array) -> None:
    for name, values in (("R", R), ("q", q)):
        if not is_traced(values) and not np.isfinite(values).all():
            raise ValueError(f"{name} holds NaN or infinity. It must be finite.")
    if not (identified_rows := np.asarray(identified)).all():
        raise ValueError(
            f"Row {identified_rows.argmin()} of R is not identified, because columns of X depend "
            "on each other. Drop the redundant columns, or test a combination of them."
        )
    if not consistent:
        raise ValueError("The rows of R and q contradict each other: no params satisfy them all.")
