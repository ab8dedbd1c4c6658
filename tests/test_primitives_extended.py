"""The double-double kernels against exact rational arithmetic."""

import operator
from fractions import Fraction

import jax
import numpy as np
import pytest
from primitive_inputs import (
    Case,
    draw_cases,
    make_rows,
    make_transform,
    run_kernel,
    sum_precisely,
    transform_rows,
)

from jaxols._execution.rows import bound_reference_summation_error
from jaxols._linalg.extended import DOUBLE_DOUBLE_ROUNDOFF, DoubleDouble
from jaxols._ops.cpu import windows
from jaxols._ops.extended_products import (
    SPLIT_ERROR_RATIO,
    compute_extended_products,
    multiply_extended,
)
from jaxols._ops.records import Rows, Transform

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

# (n, p, k). The last has the longest blocks, and several pieces.
SHAPES = [
    *[(1, 1, 1), (7, 3, 1), (9, 4, 4), (33, 7, 5), (17, 8, 9), (21, 17, 1), (0, 3, 2)],
    *[(9, 0, 2), (9, 3, 0), (1_031, 2, 1), (5, 37, 2), (3, 2, 259), (16_411, 1, 1)],
]
to_fractions = np.vectorize(Fraction, [object])


def to_exact(a):
    return to_fractions(a.high) + to_fractions(a.low)


def assert_sums_are_exact(sums, rows, transform, roundings=1):
    """The weights must have exact square roots."""
    A, y, weights = transform_rows(rows, transform, to_fractions)
    weighted = A.T * weights
    expected = weighted @ A, weighted @ y, weights @ (y * y)
    x_norms, y_norms = (np.sqrt(np.float64(weights @ (a * a))) for a in (A, y))
    magnitudes = np.outer(x_norms, x_norms), np.outer(x_norms, y_norms), y_norms**2
    for actual, exact, magnitude in zip(sums, expected, magnitudes, strict=True):
        errors = abs(to_exact(actual) - exact).astype(float)
        assert (errors <= roundings * DOUBLE_DOUBLE_ROUNDOFF * magnitude).all()


@pytest.mark.parametrize("case", draw_cases(SHAPES, 0), ids=str)
def test_extended_products_have_twice_the_digits_of_float64(rng, case):
    rows, transform = make_rows(rng, case), make_transform(rng, case)
    if case.weighting == "weights":
        rows = rows._replace(weights=np.round(4 * rows.weights) ** 2)
    assert_sums_are_exact(run_kernel(sum_precisely, rows, transform), rows, transform)


@pytest.mark.parametrize(
    "case", draw_cases([(1, 1, 1), (131, 27, 9), (65, 3, 1), (1_031, 2, 1)], 1), ids=str
)
def test_split_products_are_within_their_bound(rng, case):
    rows, transform = make_rows(rng, case), make_transform(rng, case)
    if case.weighting == "weights":
        rows = rows._replace(weights=np.round(4 * rows.weights) ** 2)
    sums = run_kernel(compute_extended_products, rows, transform, devices=1, is_split=True)
    bound = SPLIT_ERROR_RATIO * bound_reference_summation_error(case.n, case.p)
    assert_sums_are_exact(sums, rows, transform, bound / DOUBLE_DOUBLE_ROUNDOFF)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 9, 3), (37, 16, 1)], ids=str)
def test_extended_matrix_products(rng, shape):
    n, m, k = shape
    highs = rng.normal(size=(n, m)), rng.normal(size=(n, k))
    matrix, vectors = (DoubleDouble(a, a * rng.uniform(-1, 1, a.shape) * 2.0**-54) for a in highs)
    actual = run_kernel(multiply_extended, matrix, vectors)
    errors = abs(to_exact(actual) - to_exact(matrix).T @ to_exact(vectors)).astype(float)
    assert (errors <= DOUBLE_DOUBLE_ROUNDOFF * abs(highs[0]).T @ abs(highs[1])).all()


@pytest.mark.parametrize(
    ("case", "window", "length"),
    [
        (Case(23, 2, 1, np.float64, "weights"), 5, 5),
        (Case(23, 3, 6, np.float32, "weights", intercept=False), 14, 4),
        (Case(19, 9, 1, np.float64, "weights"), None, 3),
    ],
    ids=["no_core", "core_and_extra_rows", "expanding"],
)
def test_window_sums_are_those_of_each_windows_rows(rng, case, window, length):
    rows = make_rows(rng, case)

    def sum_all_windows(rows):
        records, chunks = windows.summarise_chunks(rows, length), np.arange(-(-case.n // length))
        return jax.vmap(
            lambda chunk: windows.sum_windows(rows, records, chunk, window, length, case.intercept)
        )(chunks)

    products = run_kernel(sum_all_windows, rows)
    for end in range(case.n):
        sums, *shifts = jax.tree.map(operator.itemgetter(divmod(end, length)), products)
        assert case.intercept or not np.hstack(shifts).any()
        start = max(end + 1 - (window or case.n), 0)
        window_rows = Rows._make(a[start : end + 1] for a in rows)
        assert_sums_are_exact(sums, window_rows, Transform(*shifts), roundings=16)
