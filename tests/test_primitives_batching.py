"""The CPU kernels under `vmap`: no element or target affects the bits of another."""

import functools
import re

import jax
import numpy as np
import pytest
from primitive_inputs import (
    DTYPES,
    ROW_OPERATIONS,
    Case,
    assert_identical,
    get_element,
    jit_unoptimized,
    make_gram,
    make_growing_gram,
    make_operands,
    run_kernel,
    solve_rows,
    stack_trees,
)

import jaxols
from jaxols._ops.cross_products import compute_gram
from jaxols._ops.factor import factor_gram, inverse_cholesky
from jaxols._ops.records import Rows, Transform

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


TARGET_OPERATIONS = [name for name in ROW_OPERATIONS if name != "row_gap"]
CASES = [Case(37, 5, 2, np.float32, "mask", is_scaled=True), Case(131, 9, 3, np.float64, "weights")]


def make_elements(rng, case, count):
    """Operands that alternate between full rank, a constant column and a dependent column."""
    elements = [make_operands(rng, case) for _ in range(count)]
    for rows, *_ in elements[1::3]:
        rows.X[:, 1] = 2
    for rows, *_ in elements[2::3]:
        rows.X[:, 3] = rows.X[:, 0]
    return elements


def round_rows(rows):
    """Integers, with weights that are squares, so that cross-products are exact in any order."""
    is_mask = rows.weights.dtype == bool
    weights = rows.weights if is_mask else np.ceil(rows.weights) ** 2
    return Rows(np.round(4 * rows.X), np.round(4 * rows.y), weights)


def add_non_finite_value(rng, operands):
    """Write NaN, infinity or the largest number into a row of nonzero weight, or into `z`."""
    rows, _, z = operands
    index = rng.choice(np.flatnonzero(rows.weights))
    arrays = [rows.X[index], rows.y[index], jax.tree.leaves(z)[0][1]]
    arrays += [] if rows.weights.dtype == bool else [rows.weights[index : index + 1]]
    array = arrays[rng.integers(len(arrays))]
    array[rng.integers(len(array))] = rng.choice([np.nan, np.inf, np.finfo(array.dtype).max])


def assert_neighbours_have_no_effect(rng, function, elements):
    """Add a non-finite value to every second element, and compare the results of the others.

    Consecutive elements are adjacent in memory, and share vectors or a thread's scratch memory.
    """
    run_batch = jit_unoptimized(jax.vmap(function))
    expected = jax.device_get(run_batch(*stack_trees(elements)))
    for operands in elements[::2]:
        add_non_finite_value(rng, operands)
    actual = run_batch(*stack_trees(elements))
    assert_identical(*get_element((actual, expected), np.s_[1::2]))


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_batch_element_is_unaffected_by_non_finite_neighbours(rng, name, case):
    assert_neighbours_have_no_effect(rng, ROW_OPERATIONS[name], make_elements(rng, case, 241))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_element_with_a_tiny_column_is_unaffected_by_non_finite_neighbours(rng, dtype):
    """In float64 its squares underflow, and a pass over the rows tells it from a constant."""
    elements = make_elements(rng, Case(37, 5, 1, dtype, "weights"), 241)
    for rows, *_ in elements[1::2]:
        rows.X[:, 2] *= np.finfo(dtype).tiny ** 0.75
    assert_neighbours_have_no_effect(rng, ROW_OPERATIONS["solve"], elements)


@pytest.mark.parametrize("m", [5, 13, 33])
def test_factor_is_unaffected_by_its_neighbours(rng, m):
    generators = [make_gram, functools.partial(make_gram, dependent=[3], zero=[2])]
    elements = [[*generators, make_growing_gram][i % 3](rng, m) for i in range(36)]
    for gram, _ in elements[::2]:
        i, j = rng.integers(m, size=2)
        gram[i, j] = gram[j, i] = rng.choice([np.nan, np.inf, -1e300])
    actual = run_kernel(jax.vmap(factor_gram), *stack_trees(elements))
    expected = stack_trees([factor_gram(*operands) for operands in elements[1::2]])
    assert_identical(get_element(actual, slice(1, None, 2)), expected)


def test_fit_that_needs_a_correction_is_unaffected_by_a_nan_target_of_its_neighbour(rng):
    X, y = rng.normal(size=(12, 40, 4)), rng.normal(size=(12, 40, 2))
    X[..., 1] = X[..., 0] + 1e-5 * X[..., 1]
    X, y = X.astype(np.float32), y.astype(np.float32)
    fit_batch = jit_unoptimized(jax.vmap(jaxols.fit))
    expected = fit_batch(X, y)
    assert (np.asarray(expected.status) == jaxols.Status.OK).all()
    y[::2, 7, 0] = np.nan
    actual = fit_batch(X, y)
    assert (np.asarray(actual.status)[::2] == jaxols.Status.INVALID_INPUT).all()
    assert_identical(*(get_element((a.coef, a.status), np.s_[1::2]) for a in (actual, expected)))


def test_wide_fit_is_unaffected_by_non_finite_neighbours(rng):
    def fit_rows(rows, *_):
        result = jaxols.fit(rows.X, rows.y, weights=rows.weights, ridge=0.5)
        return result.coef, result.intercept, result.status

    elements = make_elements(rng, Case(7, 37, 2, np.float32, "weights"), 121)
    assert_neighbours_have_no_effect(rng, fit_rows, elements)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", TARGET_OPERATIONS)
def test_batch_of_y_becomes_independent_targets_of_one_call(rng, name, case):
    """The order of a sum depends on the number of targets, so the data make every sum exact."""
    rows, transform, z = make_elements(rng, case, 3)[2]
    rows, transform = round_rows(rows), Transform(*map(np.round, transform[:2]), *transform[2:])
    # With more than 8 targets in all, a plain `z` would take the reference.
    targets = rng.integers(-9, 10, (case.n, 4, case.k)).astype(rows.y.dtype)
    targets[:, 0, -1], targets[:, 2, 0] = np.nan, np.inf

    def run_targets(y):
        return ROW_OPERATIONS[name](rows._replace(y=y), transform, z)

    lowered = jit_unoptimized(jax.vmap(run_targets, in_axes=1)).lower(targets)
    calls = re.findall(r"custom_call @jaxols_.*", lowered.as_text())
    assert calls and all(f"tensor<{case.n}x{case.p}xf" in call for call in calls)
    actual, run_alone = lowered.compile()(targets), jit_unoptimized(run_targets)
    for index in (1, 3):
        assert_identical(get_element(actual, index), run_alone(targets[:, index]))


@jax.jit(static_argnums=0)
def run_on_small_rows(name, X, y, weights):
    _, transform, z = make_operands(np.random.default_rng(0), Case(19, 5, 2, np.float64))
    return ROW_OPERATIONS[name](Rows(X, y, weights), transform, z)


@pytest.mark.parametrize(
    ("outer_axes", "inner_axes"),
    [
        ((0, None, None), (None, 0, None)),
        ((None, 0, None), (0, None, None)),
        ((None, None, 0), (0, 0, None)),
        ((0, 0, 0), (None, 0, 0)),
        ((None, 0, None), (None, 0, None)),
    ],
    ids=["X,y", "y,X", "weights,X_y", "all,y_weights", "y,y"],
)
@pytest.mark.parametrize("name", ["cross_products", "residual_products", "solve"])
def test_nested_vmap_with_shared_operands(rng, name, outer_axes, inner_axes):
    """The axes are those of `(X, y, weights)`. The outer batch has 2 elements, and the inner 3."""
    arrays = [
        rng.uniform(0.5, 4, (2,) * (outer == 0) + (3,) * (inner == 0) + shape)
        for outer, inner, shape in zip(
            outer_axes, inner_axes, [(19, 5), (19, 2), (19,)], strict=True
        )
    ]
    arrays, run_element = round_rows(Rows(*arrays)), functools.partial(run_on_small_rows, name)

    def select_operands(arrays, axes, index):
        return [a if axis is None else a[index] for a, axis in zip(arrays, axes, strict=True)]

    actual = run_kernel(jax.vmap(jax.vmap(run_element, inner_axes), outer_axes), *arrays)
    for i, j in np.ndindex(2, 3):
        operands = select_operands(select_operands(arrays, outer_axes, i), inner_axes, j)
        assert_identical(get_element(actual, (i, j)), run_element(*operands))


def test_three_batch_axes_that_each_map_one_operand(rng):
    X, ridges = rng.normal(size=(19, 5, 2)), rng.uniform(size=(4, 5))
    y, weights = rng.normal(size=(19, 2)), rng.uniform(size=(3, 19))

    @jax.jit
    def solve_element(X, weights, ridge):
        return solve_rows(Rows(X, y, weights), ridge=ridge)

    batched = jax.vmap(jax.vmap(solve_element, (None, None, 0)), (None, 0, None))
    actual = run_kernel(jax.vmap(batched, (2, None, None)), X, weights, ridges)
    for i, j, k in np.ndindex(2, 3, 4):
        expected = solve_element(X[..., i], weights[j], ridges[k])
        assert_identical(get_element(actual, (i, j, k)), expected)


def assert_empty_batch_has_empty_results(function, operands, in_axes=0):
    def make_empty(axis, tree):
        if axis is None:
            return tree
        return jax.tree.map(lambda a: np.zeros((0, *a.shape), a.dtype), tree)

    batch = jax.tree.map(make_empty, in_axes, operands, is_leaf=lambda axis: axis is None)
    actual = jax.jit(jax.vmap(function, in_axes))(*batch)
    assert_identical(actual, make_empty(0, jax.eval_shape(function, *operands)))


@pytest.mark.parametrize("rows_axes", [0, Rows(None, 0, None)], ids=["all", "y"])
@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_empty_batch_of_rows(rng, name, rows_axes):
    operands = make_operands(rng, CASES[1])
    assert_empty_batch_has_empty_results(ROW_OPERATIONS[name], operands, (rows_axes, None, None))


def test_empty_batch_of_matrices(rng):
    gram, noise = make_gram(rng, 5)
    assert_empty_batch_has_empty_results(factor_gram, (gram, noise))
    assert_empty_batch_has_empty_results(inverse_cholesky, (gram,))
    assert_empty_batch_has_empty_results(compute_gram, (gram,))
