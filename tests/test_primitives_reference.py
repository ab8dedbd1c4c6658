"""Each CPU kernel against its JAX reference. A tolerance is the sum of their two error bounds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from primitive_inputs import (
    COMPILER_OPTIONS,
    Case,
    assert_identical,
    assert_within,
    compute_norms,
    find_kernel_calls,
    get_element,
    make_gram,
    make_growing_gram,
    make_operands,
    make_rows,
    measure_gap,
    run_kernel,
    solve_rows,
    stack_trees,
    sum_precisely,
    sum_products,
    to_extended,
    weight_rows,
)

from jaxols._arrays import UNIT_ROUNDOFF
from jaxols._execution import tuning
from jaxols._execution.rows import bound_reference_summation_error
from jaxols._linalg.extended import DOUBLE_DOUBLE_ROUNDOFF, DoubleDouble
from jaxols._ops.cross_products import compute_gram
from jaxols._ops.factor import factor_gram, inverse_cholesky
from jaxols._ops.records import Transform
from jaxols._ops.residual_products import compute_residual_products

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

CASES = [
    Case(37, 5, 2, np.float32),
    Case(131, 13, 1, np.float64, "weights", is_scaled=True),
    Case(2_051, 3, 3, jnp.bfloat16, "mask"),
    Case(9, 8, 1, np.float16, "weights", intercept=False),
]


def run_reference(function, *args, **options):
    """Return `function(*args, **options)` from a program in which no primitive calls a kernel.

    Lowerings are cached by function, so a new one makes the primitives read `tuning.CPU` again.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "CPU", tuning.CPU._replace(uses_kernels=False))
        lowered = jax.jit(functools.partial(function, **options)).lower(*args)
    assert not find_kernel_calls(lowered.as_text())
    return jax.device_get(lowered.compile(COMPILER_OPTIONS)(*args))


def run_both(function, *args, **options):
    return run_kernel(function, *args, **options), run_reference(function, *args, **options)


@pytest.mark.parametrize("case", [*CASES, Case(9, 0, 2), Case(9, 3, 0)], ids=str)
def test_cross_products(rng, case):
    rows, transform, _ = make_operands(rng, case)
    transform = transform if case.is_scaled else None
    actual, reference = run_both(sum_products, rows, transform, intercept=case.intercept)
    assert_identical(actual[1:], reference[1:])
    A, y = map(abs, weight_rows(rows, transform or Transform(*actual[1:])))
    magnitudes = A.T @ A, A.T @ y, (y * y).sum(0)
    for a, b, magnitude in zip(actual.sums, reference.sums, magnitudes, strict=True):
        assert_within(a, b, 2 * bound_reference_summation_error(case.n, case.p) * magnitude)


@pytest.mark.parametrize("case", CASES[1:3], ids=str)
def test_extended_products(rng, case):
    rows, transform, _ = make_operands(rng, case)
    x_norms, y_norms = (compute_norms(a).astype(float) for a in weight_rows(rows, transform))
    magnitudes = np.outer(x_norms, x_norms), np.outer(x_norms, y_norms), y_norms**2
    for a, b, magnitude in zip(*run_both(sum_precisely, rows, transform), magnitudes, strict=True):
        difference = (a.high - b.high) + (a.low - b.low)
        assert_within(difference, 0 * magnitude, 2 * DOUBLE_DOUBLE_ROUNDOFF * magnitude)


@pytest.mark.parametrize("n", [1, 2, 4, 121, 245])
def test_shifts_come_from_the_same_rows_for_any_weights(rng, n):
    """The batch has tied, dominant and zero weights."""
    rows = make_rows(rng, Case(n, 3, 2))
    weights = rng.choice(np.float32([0, 1, 1.5, 2, 5]), (60, n), p=[0.6, 0.2, 0.1, 0.07, 0.03])
    weights[0], weights[30:] = 0, weights[30:] * (rng.random((30, n)) < 5 / n)
    select_shifts = jax.vmap(lambda weights: sum_products(rows._replace(weights=weights))[1:])
    assert_identical(*run_both(select_shifts, weights))


@pytest.mark.parametrize("shape", [(131, 13), (0, 3), (3, 0)], ids=str)
def test_gram(rng, shape):
    matrix = rng.normal(size=shape)
    bound = 2 * bound_reference_summation_error(*shape) * abs(matrix).T @ abs(matrix)
    assert_within(*run_both(compute_gram, matrix), bound)


@pytest.mark.parametrize("case", [*CASES, Case(37, 5, 2, np.float64, "mask")], ids=str)
def test_residual_products(rng, case):
    rows, transform, z = make_operands(rng, case)
    A, y = weight_rows(rows, transform)
    if is_double := isinstance(z, DoubleDouble):
        z = DoubleDouble.from_array(np.linalg.lstsq(A.astype(float), y.astype(float))[0])
    norms = compute_norms(A).astype(float)
    actual, reference = run_both(compute_residual_products, rows, transform, z, norms**2, devices=1)
    rounding = 2 * (bound_reference_summation_error(case.n, case.p) + (case.p + 2) * UNIT_ROUNDOFF)
    terms = compute_norms(y) + norms @ abs(to_extended(z))
    bound = rounding * (2.0**-33 if is_double else 1) * np.outer(norms, terms)
    assert_within(actual.gradient, reference.gradient, bound + rounding * abs(reference.gradient))
    assert_within(actual.squares, reference.squares, 2 * rounding * terms * actual.squares**0.5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_row_gap(rng, case):
    rows, transform, _ = make_operands(rng, case)
    transform = transform._replace(shift_x=rng.normal(size=case.p))
    actual, reference = run_both(measure_gap, rows, transform, intercept=case.intercept)
    X = np.nan_to_num(rows.X.astype(float), posinf=0) * (transform.scale_x if case.is_scaled else 1)
    magnitude = 9 / 8 * (abs(X) @ abs(transform.shift_x)).max()
    assert_within(actual, reference, 4 * (case.p + 2) * UNIT_ROUNDOFF * magnitude)


def assert_combinations_match(actual, reference, independent, gram):
    """Each has the forward error of Cholesky's method, with the columns scaled to unit norm."""
    norms = np.sqrt(np.diag(gram))
    growth = np.linalg.norm(norms @ abs(reference[:, independent]))
    actual, reference = norms[:, None] * actual, norms[:, None] * reference
    bound = 2 * (3 * len(gram) + 1) * UNIT_ROUNDOFF * growth**2 * compute_norms(reference)
    assert_within(actual, reference, bound)


@pytest.mark.parametrize("m", [5, 67])
def test_factor_gram(rng, m):
    elements = [make_gram(rng, m), make_gram(rng, m, [3], [2]), make_gram(rng, m, zero=[0])]
    actual, reference = run_both(jax.vmap(factor_gram), *stack_trees(elements))
    assert_identical(actual.independent, reference.independent)
    for index, (gram, _) in enumerate(elements):
        assert_combinations_match(actual.columns[index], *get_element(reference, index), gram)


def test_factor_gram_restarts_with_the_same_pivots(rng):
    """The noise differs between columns, so that rounding does not decide between pivots."""
    gram, noise = make_growing_gram(rng, 9)
    actual, reference = run_both(factor_gram, gram, noise * rng.uniform(1, 4, 9))
    assert reference.independent[-1] and reference.independent.sum() == 8
    assert_identical(actual.independent, reference.independent)
    assert_combinations_match(actual.columns, *reference, gram)


def test_inverse_cholesky(rng):
    gram = make_gram(rng, 13)[0]
    actual, reference = run_both(jax.vmap(inverse_cholesky), np.stack([gram, -gram]))
    assert_combinations_match(actual[0], reference[0], np.ones(13, bool), gram)
    assert np.isnan(actual[1]).all() and np.isnan(reference[1]).all()


def assert_attempts_match(actual, reference):
    """Every field has at most the relative error `contraction`, of the scale given below."""
    contraction = (actual.rounding + reference.rounding) * reference.factor.growth**2
    assert contraction < 1e-9, "The case must be well conditioned for the bounds to be tight."
    for name, a, b in zip(actual.factor._fields, actual.factor, reference.factor, strict=True):
        assert_within(a, b, contraction * b, name)

    terms = np.maximum(reference.step.terms, reference.step.changed_terms)
    inverses = [(a := x.inverse.basis.whitener) @ a.T for x in (actual, reference)]
    sensitivities = np.sqrt(np.diag(inverses[1]))
    assert_identical(actual.inverse.basis.independent, reference.inverse.basis.independent)
    assert_within(*inverses, contraction * sensitivities.max() ** 2, "inverse")
    assert_identical(actual.inverse.shift_x, reference.inverse.shift_x)
    diagonal = reference.inverse.diagonal
    assert_within(actual.inverse.diagonal, diagonal, contraction * diagonal)
    bound = contraction * np.sqrt(diagonal[0] * diagonal)
    assert_within(actual.inverse.totals, reference.inverse.totals, bound)

    z_error = contraction / reference.factor.growth * terms * sensitivities.max()
    assert_within(to_extended(actual.z), to_extended(reference.z), z_error, "z")
    bound = z_error * (1 + abs(reference.inverse.shift_x).sum())
    assert_within(actual.intercept, reference.intercept, bound, "intercept")
    assert_within(actual.tss, reference.tss, contraction * reference.step.target_squares, "tss")
    for name, a, b in zip(actual.step._fields, actual.step, reference.step, strict=True):
        scale = terms**2 if name in ("rss", "target_squares") else terms
        assert_within(a, b, contraction * (scale + b), name)

    for name in ("min_squares", "max_squares"):
        a, b = (getattr(x.checks, name) for x in (actual, reference))
        assert a == b or abs(a - b) <= contraction * b, name
    # These are differences of rounding errors, and are only compared with thresholds.
    for checks in (actual.checks, reference.checks):
        assert checks.null_ratio <= 1 and checks.unrefined_null_ratio <= 1
    assert_within(actual.checks.gap, reference.checks.gap, contraction * reference.factor.growth)


@pytest.mark.parametrize(
    ("case", "has_ridge", "is_corrected"),
    [
        (Case(37, 5, 2, np.float32, "weights"), False, False),
        (Case(67, 7, 2, np.float64, "mask"), False, False),
        (Case(131, 13, 1, jnp.bfloat16, intercept=False), True, True),
    ],
    ids=str,
)
def test_normal_equations(rng, case, has_ridge, is_corrected):
    """The batch has elements of full rank, with a dependent column, and with a constant one."""
    elements = [make_operands(rng, case) for _ in range(3)]
    elements[1][0].X[:, 3], elements[2][0].X[:, 2] = elements[1][0].X[:, 0], 2
    rows, _, z = stack_trees(elements)
    ridge = np.arange(case.p) % 3 * 1.5 if has_ridge else None
    solve = jax.vmap(lambda rows, z: solve_rows(rows, None, ridge, z, case.intercept))
    attempts = run_both(solve, rows, z if is_corrected else None)
    assert attempts[1].factor.dependence_count.tolist() == [0, 1, 0]
    for index in range(3):
        assert_attempts_match(*get_element(attempts, index))


def test_operand_of_the_wrong_size_never_reaches_a_kernel(rng):
    rows = make_rows(rng, Case(9, 3))
    transform = Transform(np.zeros(3), np.zeros(1), np.float64(2), np.ones(1))
    with pytest.raises(ValueError, match=r"scale_x must have 3 entries"):
        sum_products(rows, transform)
