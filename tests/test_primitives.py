"""Each CPU kernel against NumPy's longdouble or exact fractions, over odd sizes and empty axes.

The sizes straddle a vector (4 or 8 numbers), a tile (4 by 12 or 24), a block of rows (16 to 128),
a panel of pivots (64), and the work from which rows are cut into pieces.
"""

import exact
import jax
import numpy as np
import pytest
from primitive_inputs import (
    DTYPES,
    EXTENDED_ROUNDOFF,
    Case,
    assert_identical,
    assert_within,
    compute_norms,
    draw_cases,
    get_element,
    make_gram,
    make_growing_gram,
    make_rows,
    make_transform,
    make_unknowns,
    requires_longdouble,
    run_kernel,
    solve_rows,
    stack_trees,
    sum_products,
    to_extended,
    transform_rows,
    weight_rows,
)

from jaxols._arrays import UNIT_ROUNDOFF
from jaxols._execution.rows import bound_reference_summation_error
from jaxols._linalg.elimination import MAX_GROWTH
from jaxols._linalg.extended import DoubleDouble
from jaxols._ops.cpu.cross_products import bound_summation_error
from jaxols._ops.cross_products import compute_gram
from jaxols._ops.factor import factor_gram, inverse_cholesky
from jaxols._ops.records import Rows, Transform
from jaxols._ops.residual_products import compute_residual_products
from jaxols._ops.row_gap import measure_row_gap

pytestmark = [pytest.mark.slow, requires_longdouble, pytest.mark.usefixtures("x64")]

# (n, p, k)
SMALL_SHAPES = [
    *[(1, 1, 1), (2, 9, 3), (3, 2, 1), (4, 3, 1), (5, 4, 4), (7, 6, 1), (8, 7, 1), (9, 8, 9)],
    *[(15, 10, 1), (16, 11, 1), (17, 12, 13), (63, 15, 2), (64, 16, 1), (65, 22, 1)],
    *[(119, 23, 1), (121, 24, 2), (127, 1, 25), (128, 3, 8), (129, 5, 7), (257, 2, 2)],
    *[(33, 47, 1), (49, 48, 3), (17, 101, 1), (385, 7, 1)],
]
LARGE_SHAPES = [
    *[(20_011, 3, 1), (9_001, 13, 2), (2_053, 35, 1), (1_031, 36, 50), (131, 97, 3)],
    *[(257, 5, 203), (40_009, 1, 1), (301, 193, 1)],
]
EMPTY_SHAPES = [(0, 3, 2), (9, 0, 2), (9, 3, 0), (0, 0, 0)] * 3
TALL_SHAPES = [
    *[(4, 1, 1), (9, 2, 2), (15, 3, 1), (17, 4, 5), (31, 6, 1), (33, 7, 1), (63, 8, 9)],
    *[(64, 10, 1), (65, 11, 2), (119, 12, 13), (121, 15, 1), (127, 16, 1), (128, 23, 1)],
    *[(129, 24, 25), (257, 31, 1), (255, 32, 2), (385, 63, 1), (383, 64, 1), (401, 65, 3)],
    *[(20_011, 3, 1), (9_001, 13, 2), (6_007, 9, 1), (9, 0, 2), (9, 3, 0), (9, 0, 1), (9, 2, 0)],
]
GRAM_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 16, 17, 23, 25, 31, 32, 33, 63, 64, 65, 129]
# Elimination takes several threads from 256 columns on.
THREADED_GRAM_SIZE = 301


def assert_sums_match(products, rows, transform):
    A, y = weight_rows(rows, transform)
    rounding = bound_summation_error(len(rows.X), A.shape[1])
    gram, cross, squares = products.sums
    assert_within(gram, A.T @ A, rounding * abs(A).T @ abs(A), "gram")
    assert_within(cross, A.T @ y, rounding * abs(A).T @ abs(y), "cross")
    assert_within(squares, (y * y).sum(0), rounding * (y * y).sum(0), "squares")
    np.testing.assert_array_equal(gram, gram.T)


@pytest.mark.parametrize("case", draw_cases(SMALL_SHAPES + LARGE_SHAPES + EMPTY_SHAPES, 0), ids=str)
def test_cross_products_with_a_given_transform(rng, case):
    rows, transform = make_rows(rng, case), make_transform(rng, case)
    products = run_kernel(sum_products, rows, transform, intercept=case.intercept)
    assert_identical(products[1:], transform[:2])
    assert_sums_match(products, rows, transform)


@pytest.mark.parametrize("case", draw_cases(SMALL_SHAPES[::-2] + EMPTY_SHAPES[:8], 1), ids=str)
def test_cross_products_select_shifts_from_rows_of_nonzero_weight(rng, case):
    rows = make_rows(rng, case)
    products = run_kernel(sum_products, rows, intercept=case.intercept)
    values, shifts = np.hstack([a.astype(float) for a in rows[:2]]), np.hstack(products[1:])
    if not (case.intercept and case.n):
        np.testing.assert_array_equal(shifts, 0)
    elif rows.weights is None:
        np.testing.assert_array_equal(shifts, np.median(values[[0, case.n // 2, -1]], 0))
    else:
        assert (values[rows.weights > rows.weights.max() / 2] == shifts).any(0).all()
    assert_sums_match(products, rows, Transform(*products[1:]))


def test_cross_products_are_zero_if_every_weight_is_zero():
    rows = Rows(np.full((131, 5), np.nan), np.full((131, 2), np.nan), np.zeros(131))
    products = run_kernel(sum_products, rows)
    assert not any(a.any() for a in (*products.sums, *products[1:]))


@pytest.mark.parametrize("dtype", DTYPES[2:])
def test_every_finite_half_precision_number_is_widened_exactly(dtype):
    """With `y` the identity, `cross` is `X.T`. XLA's threads flush subnormal float32 numbers."""
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(float)
    values[~np.isfinite(values) | (abs(values) < np.finfo(np.float32).tiny)] = 0
    X = values.reshape(256, 256)
    rows = Rows(X.astype(dtype), np.eye(256, dtype=np.float32), None)
    products = run_kernel(sum_products, rows, intercept=False)
    np.testing.assert_array_equal(products.sums.cross[1:], X.T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("column", [0, 4])
def test_nan_in_one_column_leaves_the_products_of_the_others_unchanged(rng, dtype, column):
    """A vector that is loaded from one row also holds the ends of the rows on either side."""
    rows = make_rows(rng, Case(37, 5, 2, dtype))
    expected = sum_products(rows).sums
    rows.X[:, column] = np.nan
    gram, cross, _ = map(np.asarray, sum_products(rows).sums)
    others = np.flatnonzero(np.arange(6) != column + 1)
    assert np.isnan(gram[column + 1]).all()
    assert_identical(gram[others][:, others], np.asarray(expected.gram)[others][:, others])
    assert_identical(cross[others], np.asarray(expected.cross)[others])


@pytest.mark.parametrize(
    "shape", [(1, 1), (7, 3), (129, 11), (127, 12), (5, 24), (4_099, 23), (0, 3), (3, 0)], ids=str
)
def test_gram(rng, shape):
    matrix = rng.normal(size=shape)
    A, rounding = to_extended(matrix), bound_summation_error(shape[0], shape[1] + 1)
    assert_within(np.asarray(compute_gram(matrix)), A.T @ A, rounding * abs(A).T @ abs(A))


@pytest.mark.parametrize(
    "case", draw_cases([*SMALL_SHAPES, (12_007, 2, 1), *EMPTY_SHAPES[:4]], 2), ids=str
)
def test_double_double_residual_products_have_33_more_bits(rng, case):
    """`z` is the least-squares solution, so the terms of `gradient` cancel."""
    rows, transform = make_rows(rng, case), make_transform(rng, case)
    A, y = weight_rows(rows, transform)
    A[:, 0] *= case.intercept
    high = np.linalg.lstsq(A.astype(float), y.astype(float))[0]
    high[0] *= case.intercept
    z = DoubleDouble(high, high * rng.uniform(-0.5, 0.5, high.shape) * UNIT_ROUNDOFF)
    norms = compute_norms(A).astype(float)
    actual = run_kernel(compute_residual_products, rows, transform, z, norms**2, devices=1)

    columns, targets, weights = transform_rows(rows, transform, exact.rational)
    residual = targets - columns @ (exact.rational(z.high) + exact.rational(z.low))
    gradient = (columns.T @ (weights[:, None] * residual)).astype(float)
    squares = (weights @ residual**2).astype(float)
    rounding = bound_reference_summation_error(case.n, case.p)
    residual_error = 2.0**-33 * UNIT_ROUNDOFF * (compute_norms(y) + norms @ abs(high))
    bound = 2 * UNIT_ROUNDOFF * abs(gradient) + norms[:, None] * residual_error
    first = int(not case.intercept)  # The first row is unspecified if there is no intercept.
    assert_within(actual.gradient[first:], gradient[first:], bound[first:])
    bound = rounding * squares + residual_error * (2 * np.sqrt(squares) + residual_error)
    assert_within(actual.squares, squares, bound)


@pytest.mark.parametrize(
    "case",
    draw_cases([s for s in LARGE_SHAPES + SMALL_SHAPES[::2] + EMPTY_SHAPES[:4] if s[2] <= 8], 3),
    ids=str,
)
def test_float64_residual_products(rng, case):
    rows, transform = make_rows(rng, case), make_transform(rng, case)
    (A, y), z = weight_rows(rows, transform), make_unknowns(rng, case, is_double=False)
    column_squares = (A * A).sum(0).astype(float)
    actual = run_kernel(compute_residual_products, rows, transform, z, column_squares, devices=1)
    residual, terms = y - A @ z, abs(y) + abs(A) @ abs(z)
    rounding = bound_reference_summation_error(case.n, case.p) + (case.p + 2) * UNIT_ROUNDOFF
    assert_within(actual.gradient, A.T @ residual, rounding * abs(A).T @ terms)
    assert_within(actual.squares, (residual**2).sum(0), 2 * rounding * (terms**2).sum(0))


@pytest.mark.parametrize(
    "case", draw_cases(SMALL_SHAPES[::2] + LARGE_SHAPES[:3] + EMPTY_SHAPES[:2] * 3, 4), ids=str
)
def test_row_gap(rng, case):
    (X, _, weights), scale = make_rows(rng, case), make_transform(rng, case).scale_x
    direction, margins = rng.normal(size=case.p), rng.uniform(0, 0.1, case.p)
    operands = X, weights, scale, direction, margins
    actual = run_kernel(measure_row_gap, *operands, intercept=case.intercept, devices=1)
    X = to_extended(X if weights is None else X[weights != 0]) * (1 if scale is None else scale)
    if len(X) == 0:
        assert actual == -np.inf
        return
    along, margin = X @ direction, abs(X) @ margins
    ends = (along - margin).max(), (-along - margin).max()
    bound = 2 * (case.p + 2) * UNIT_ROUNDOFF * (abs(X) @ (abs(direction) + margins)).max()
    assert_within(actual, sum(ends) if case.intercept else max(ends), bound)


def assert_basis_matches(columns, independent, gram):
    """`columns.T @ gram @ columns` is `diag(independent)`, within the error of Cholesky's method.

    That is `m + 1` roundings for the factor, and `m` for each of its two inverses.
    """
    amplified, combinations = np.sqrt(np.diag(gram)) @ abs(columns), to_extended(columns)
    bound = (3 * len(gram) + 1) * UNIT_ROUNDOFF * np.outer(amplified, amplified)
    assert_within(combinations.T @ to_extended(gram) @ combinations, np.diag(independent), bound)
    np.testing.assert_array_equal(np.diag(columns)[~independent], 1)


@pytest.mark.parametrize("m", [0, *GRAM_SIZES, THREADED_GRAM_SIZE])
def test_factor_of_a_regular_gram_matrix_is_its_inverse_cholesky_factor(rng, m):
    gram, noise = make_gram(rng, m)
    columns, independent = map(np.asarray, factor_gram(gram, noise))
    assert independent.shape == (m,) and independent.all()
    assert (np.diag(columns) > 0).all() and not np.tril(columns, -1).any()
    assert_basis_matches(columns, independent, gram)
    assert_identical(inverse_cholesky(gram), columns)


@pytest.mark.parametrize("m", GRAM_SIZES[4:])
def test_factor_excludes_dependent_and_zero_columns(rng, m):
    excluded = rng.choice(np.arange(2, m), 2 + m // 8, replace=False)
    gram, noise = make_gram(rng, m, dependent=excluded[1:], zero=excluded[:1])
    columns, independent = run_kernel(factor_gram, gram, noise)
    assert set(np.flatnonzero(~independent)) == set(excluded)
    assert_basis_matches(columns, independent, gram)


@pytest.mark.parametrize("m", [3, 8, 13, 65])
def test_factor_restarts_with_pivoting_if_a_dependence_grows(rng, m):
    gram, noise = make_growing_gram(rng, m)
    columns, independent = run_kernel(factor_gram, gram, noise)
    (index,), squares = np.flatnonzero(~independent), np.diag(gram)
    assert index in (m - 3, m - 2)
    assert squares @ columns[:, index] ** 2 <= MAX_GROWTH * m * squares[index]
    assert_basis_matches(columns, independent, gram)


@pytest.mark.parametrize(("pivot", "is_independent"), [(2.0**-37, True), (2.0**-41, False)])
def test_factor_compares_a_small_pivot_with_the_noise_of_its_combination(pivot, is_independent):
    """Column 1 less column 0 has the squared norm `pivot`, and the noise `2**-39`."""
    gram = np.eye(5)
    gram[:2, :2] = [[1, 1], [1, 1 + pivot]]
    columns, independent = map(np.asarray, factor_gram(gram, np.full(5, 2.0**-40)))
    assert independent.tolist() == [True, is_independent, True, True, True]
    if is_independent:
        assert_basis_matches(columns, independent, gram)


@pytest.mark.parametrize("entry", [0, -1, np.nan])
def test_inverse_cholesky_is_nan_unless_the_matrix_is_positive_definite(entry):
    assert np.isnan(inverse_cholesky(np.diag([1.0, 2, 3, entry, 5]))).all()


def solve_in_extended_precision(A, y, penalties, intercept):
    """Return the `z` of least norm in `z[1:]`, and a float64 `W` with `z = W @ W.T @ A.T @ y`."""
    weight, m = (A[:, 0] ** 2).sum(), A.shape[1]
    means = (A[:, 0] @ A[:, 1:] / weight if intercept else np.zeros(m - 1)).astype(float)
    centred = np.vstack([A[:, 1:] - A[:, :1] * means, np.diag(np.sqrt(penalties[1:]))])
    _, singular_values, directions = np.linalg.svd(centred.astype(float), full_matrices=False)
    is_kept = singular_values > 1e-10 * singular_values.max(initial=0)
    whitener = directions[is_kept].T / singular_values[is_kept]
    whitener[~centred.any(0)] = 0
    ones = np.eye(m, 1) / np.sqrt(float(weight)) if intercept else np.zeros((m, 1))
    whitener = np.hstack([ones, np.vstack([-means @ whitener, whitener])])
    z = np.zeros((m, y.shape[1]), np.longdouble)
    for _ in range(3):
        z += whitener @ (whitener.T @ (A.T @ (y - A @ z) - penalties[:, None] * z))
    return z, whitener


def assert_attempt_matches(attempt, rows, ridge, intercept, is_corrected):
    """Check the solution against the bounds of `bound_factor`, and the norms that enter them."""
    shift_x, shift_y = run_kernel(sum_products, rows, intercept=intercept)[1:]
    (A, y), m = weight_rows(rows, Transform(shift_x, shift_y)), rows.X.shape[1] + 1
    A[:, 0] *= intercept
    penalties = np.pad(np.broadcast_to(0.0 if ridge is None else ridge, m - 1), (1, 0))
    z, whitener = solve_in_extended_precision(A, y, penalties, intercept)
    factor, rounding = attempt.factor, attempt.rounding
    norms = np.sqrt((A * A).sum(0) + penalties)
    rank = whitener.shape[1] - 1
    assert (factor.rank, factor.dependence_count) == (rank, (norms[1:] > 0).sum() - rank)
    assert m * UNIT_ROUNDOFF < rounding <= bound_summation_error(len(rows.X), m) + m * UNIT_ROUNDOFF
    contraction = rounding * factor.growth**2
    assert contraction < 1e-8, "The case must be well conditioned for the bounds to be tight."

    terms = compute_norms(y) + norms @ abs(z)
    # A correction leaves the error of `z` above, or of the two float64 bases of the null space.
    roundoff = UNIT_ROUNDOFF if factor.dependence_count else EXTENDED_ROUNDOFF
    is_double = isinstance(attempt.z, DoubleDouble)
    error = (4 * roundoff if is_double else rounding) * factor.growth * terms
    error += contraction * attempt.step.correction * is_corrected
    # The penalty's part of the gradient is in float64, with three roundings.
    error += 3 * UNIT_ROUNDOFF * compute_norms(abs(whitener).T @ (penalties[:, None] * abs(z)))
    # A computed null space is off by this angle, and the least norm moves `z` along it.
    angle = (4 * UNIT_ROUNDOFF if is_double else rounding) * norms.max() * np.linalg.norm(whitener)
    angle *= factor.dependence_count > 0
    null_error = angle * compute_norms(z)
    bound = compute_norms(whitener.T)[:, None] * error + roundoff * abs(z) + null_error
    assert_within(to_extended(attempt.z), z, bound, "z")
    shift = np.append(-1, shift_x)
    expected = shift_y - shift @ z
    bound = np.linalg.norm(shift @ whitener) * error + 2 * UNIT_ROUNDOFF * abs(expected)
    bound += np.linalg.norm(shift) * null_error
    assert_within(attempt.intercept, expected, bound, "intercept")

    rss, squares = ((y - A @ z) ** 2).sum(0), (y * y).sum(0)
    tss = squares - ((A[:, 0] @ y) ** 2 / norms[0] ** 2 if intercept else 0)
    bound = rounding * np.maximum(terms, attempt.step.changed_terms) ** 2 + 2 * error * terms
    assert_within(attempt.step.rss, rss, bound, "rss")
    assert_within(attempt.tss, tss, 4 * rounding * squares, "tss")
    assert_within(attempt.step.target_squares, squares, rounding * squares, "target_squares")
    assert_within(attempt.step.terms, terms, 2 * contraction * terms + rounding * terms, "terms")
    assert_within(factor.norm_sum, norms.sum(), rounding * norms.sum(), "norm_sum")

    basis, *parts = attempt.inverse
    inverse = whitener @ whitener.T
    actual, scales = np.where(basis.independent, basis.columns, 0), np.sqrt(np.diag(inverse))
    bound = contraction * np.outer(scales, scales) + 2 * angle * scales.max() ** 2
    assert_within(actual @ actual.T, inverse, bound, "inverse")
    assert_within(factor.growth, np.linalg.norm(norms @ abs(actual)), rounding * factor.growth)
    assert_identical(parts[0], shift_x)
    assert_within(parts[1], A[:, 0] @ A, rounding * norms[0] * norms, "totals")
    assert_within(parts[2], (A * A).sum(0), rounding * norms**2, "diagonal")


def make_ridge(rng, case):
    """None, a scalar or a vector with zeros, depending on `case.n`."""
    return [None, np.float64(2.5), rng.uniform(0, 9, case.p) * (np.arange(case.p) % 2)][case.n % 3]


@pytest.mark.parametrize("case", draw_cases(TALL_SHAPES, 5), ids=str)
def test_normal_equations(rng, case):
    rows, ridge = make_rows(rng, case), make_ridge(rng, case)
    attempt = run_kernel(solve_rows, rows, None, ridge, intercept=case.intercept)
    assert_attempt_matches(attempt, rows, ridge, case.intercept, case.dtype == np.float64)
    assert attempt.checks.gap == 0


@pytest.mark.parametrize(
    ("case", "size"),
    [
        (Case(9, 4, 1), 1),
        (Case(15, 5, 3, DTYPES[2], "mask"), 3),
        (Case(33, 6, 1, DTYPES[3], "weights", intercept=False), 5),
        (Case(40, 7, 2, DTYPES[0], "weights"), 9),
        (Case(65, 12, 5, DTYPES[1], "mask"), 7),
        (Case(131, 37, 2), 4),
        (Case(131, 39, 1), 3),
        (Case(9, 0, 1), 3),
        (Case(9, 4, 0), 3),
    ],
    ids=str,
)
def test_normal_equations_in_a_batch(rng, case, size):
    """Small elements share vectors. Some have a dependent column, and some a column of zeros."""
    elements, ridge = [make_rows(rng, case) for _ in range(size)], make_ridge(rng, case)
    for index, rows in enumerate(elements if case.p else []):
        if index % 3:
            rows.X[:, 2] = rows.X[:, 0] if index % 3 == 1 else 0
    solve = jax.vmap(lambda rows: solve_rows(rows, None, ridge, intercept=case.intercept))
    attempts = run_kernel(solve, stack_trees(elements))
    for index, rows in enumerate(elements):
        attempt = get_element(attempts, index)
        assert_attempt_matches(attempt, rows, ridge, case.intercept, case.dtype == np.float64)


@pytest.mark.parametrize("case", draw_cases(TALL_SHAPES[1:22:4], 6), ids=str)
def test_normal_equations_give_the_same_bits_from_stored_products(rng, case):
    rows, ridge = make_rows(rng, case), make_ridge(rng, case)
    products = sum_products(rows, intercept=case.intercept)
    assert_identical(
        solve_rows(rows, products, ridge, intercept=case.intercept),
        solve_rows(rows, None, ridge, intercept=case.intercept),
    )


@pytest.mark.parametrize("case", draw_cases(TALL_SHAPES[2:22:3], 7), ids=str)
def test_normal_equations_correct_a_given_solution(rng, case):
    rows, ridge = make_rows(rng, case), make_ridge(rng, case)
    z = make_unknowns(rng, case, case.dtype == np.float64)
    attempt = run_kernel(solve_rows, rows, None, ridge, z, intercept=case.intercept)
    assert_attempt_matches(attempt, rows, ridge, case.intercept, is_corrected=True)


@pytest.mark.parametrize("case", draw_cases(TALL_SHAPES[4:15] + TALL_SHAPES[17:21:3], 8), ids=str)
def test_normal_equations_give_the_least_norm_for_dependent_and_constant_columns(rng, case):
    rows = make_rows(rng, case)
    first, copy, second, double, zero, constant = rng.permutation(case.p)[:6]
    rows.X[:, copy], rows.X[:, double] = rows.X[:, first], -2 * rows.X[:, second].astype(float)
    rows.X[:, zero], rows.X[:, constant] = 0, 3
    attempt = run_kernel(solve_rows, rows, intercept=case.intercept)
    assert attempt.factor.dependence_count == 2
    assert_attempt_matches(attempt, rows, None, case.intercept, case.dtype == np.float64)
    assert attempt.checks.gap <= 0 and attempt.checks.null_ratio <= 1


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_normal_equations_restart_with_pivoting_if_a_dependence_grows(rng, dtype):
    rows = make_rows(rng, Case(67, 5, 2, dtype))
    rows.X[:] = rng.integers(-9, 10, rows.X.shape)
    rows.X[:, 3] = 32 * rows.X[:, 2] + rows.X[:, 4]
    attempt = run_kernel(solve_rows, rows)
    assert attempt.inverse.basis.independent[1 + 4] and attempt.factor.rank == 4
    assert_attempt_matches(attempt, rows, None, True, dtype == np.float64)


@pytest.mark.parametrize("case", [Case(0, 3, 2), Case(0, 3, 2, np.float64, "weights")], ids=str)
def test_normal_equations_of_no_rows_have_the_solution_zero(rng, case):
    attempt = run_kernel(solve_rows, make_rows(rng, case))
    assert_within(to_extended(attempt.z), np.zeros((4, 2)), 0)
    assert attempt.factor.rank == 0 and not attempt.step.rss.any() and not attempt.tss.any()


@pytest.mark.parametrize("p", [0, 1, 2, 3, 7, 12, 50, 111, 511, 512, 513, 700, 4_000, 30_000])
def test_kernel_summation_bound_is_within_the_general_one_and_stays_small(p):
    """The solvers that call `compute_cross_products` assume `bound_reference_summation_error`."""
    lengths = {*range(4_200), *np.geomspace(4_200, 2e9, 3_000).astype(int).tolist()}
    lengths |= {2**power + offset for power in range(12, 31) for offset in (-1, 0, 1)}
    bounds = {n: bound_summation_error(n, p + 1) for n in sorted(lengths)}
    assert [n for n, bound in bounds.items() if bound > bound_reference_summation_error(n, p)][
        :5
    ] == []
    assert max(bounds.values()) < 1e4 * UNIT_ROUNDOFF
