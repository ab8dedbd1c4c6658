"""A lasso and bounds, against the optimality conditions, enumeration and other solvers."""

import os

import data_generators
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optimum import Task, draw_problem
from programs import get_max_tensor_size, make_spec
from scipy.optimize import lsq_linear, nnls
from sklearn.linear_model import ElasticNet

import jaxols
from jaxols import Moments, Status

pytestmark = pytest.mark.slow

TALL, WIDE = (60, 8), (12, 50)
SHAPES = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
DRAWS = int(os.environ.get("JAXOLS_DRAWS", "4"))


@jax.jit
def fit(task):
    X, y, weights, ridge, lasso, *bounds = task
    return jaxols.fit(X, y, weights=weights, ridge=ridge, lasso=lasso, bounds=bounds)


def stack_tasks(tasks):
    return jax.tree.map(lambda *a: np.stack(a), *tasks)


def assert_optimal(task, result):
    coef, is_float32 = np.asarray(result.coef), task.X.dtype == np.float32
    error, violation = task.errors(coef)
    assert result.status == Status.OK
    assert error < (1e-5 if is_float32 else 1e-11) and violation < (1e-6 if is_float32 else 1e-11)
    X, y, w = (np.float64(a) for a in task[:3])
    minimiser = np.float64(task.minimise_on_active_set(coef, task.is_free(coef) & (coef != 0)))
    intercept, tolerance = np.average(y - X @ minimiser, weights=w), 1e-5 if is_float32 else 1e-9
    assert abs(result.intercept - intercept) <= tolerance * (
        abs(intercept) + np.abs(X[0]) @ np.abs(minimiser)
    )
    rss = w @ (y - X @ minimiser - intercept) ** 2
    assert_allclose(result.rss, rss, rtol=10 * tolerance, atol=tolerance**2 * (w @ y**2))


@SHAPES
@pytest.mark.parametrize("kind", data_generators.KINDS, ids=lambda kind: kind.__name__)
def test_the_optimality_conditions_hold_on_every_kind_of_data(rng, dtype, shape, kind):
    for _ in range(DRAWS):
        task = draw_problem(rng, kind(rng, *shape), dtype)
        assert_optimal(task, fit(task))


def draw_degenerate_task(rng, shape):
    """Draw small integers, which cause ties, with equal, dependent, constant and zero columns."""
    X = rng.integers(-2, 3, shape) * 1.0
    for j in rng.permutation(shape[1])[: shape[1] // 2]:
        X[:, j] = [X[:, j - 1], -X[:, j - 2], X[:, j - 1] + X[:, j - 2], 0, 7][rng.integers(5)]
    p, variant = shape[1], rng.integers(3)
    y = X @ rng.integers(-1, 2, p) + rng.integers(2) * rng.integers(-1, 2, len(X))
    lower, upper = [(0, np.inf), (-np.inf, np.inf), (-1, 1)][variant]
    column_terms = 0, rng.choice([0, 1, 4]), lower, upper
    return Task(X, y, np.ones(len(X)), *(np.full(p, a, float) for a in column_terms))


@SHAPES
def test_ties_and_dependent_columns_converge_to_an_optimum(rng, dtype, shape):
    for _ in range(10 * DRAWS):
        task = Task._make(a.astype(dtype) for a in draw_degenerate_task(rng, shape))
        result = fit(task)
        assert_optimal(task, result)
        coef = np.asarray(result.coef)
        free_columns = np.float64(task.rows()[0][:, task.is_free(coef) & (np.abs(coef) > 1e-9)])
        assert np.linalg.matrix_rank(free_columns) == free_columns.shape[1] <= result.rank


def test_a_batch_has_the_least_objective_of_all_active_sets_and_isolates_bad_members(rng, x64):
    tasks = [draw_problem(rng, kind(rng, 12, 3)) for kind in data_generators.KINDS]
    tasks += [draw_degenerate_task(rng, (12, 3)) for _ in range(14)]
    valid_task, minus_ones, nan = tasks[0], -np.ones(3), np.full(3, np.nan)
    invalid_tasks = [
        valid_task._replace(lasso=minus_ones),
        valid_task._replace(lower=1 - minus_ones, upper=minus_ones),
    ]
    invalid_tasks += [valid_task._replace(lower=nan), valid_task._replace(y=valid_task.y * np.nan)]
    fits = jax.vmap(fit)(stack_tasks(tasks + invalid_tasks))
    assert fits.status.tolist() == [Status.OK] * len(tasks) + [Status.INVALID_INPUT] * len(
        invalid_tasks
    )
    assert np.isnan(fits.coef[len(tasks) :]).all()
    for task, coef in zip(tasks, np.asarray(fits.coef), strict=False):
        assert_allclose(
            task.objective(coef), task.minimise_by_enumeration(), rtol=1e-11, atol=1e-20
        )


def test_many_targets_match_scipy_with_exact_zeros(rng, dtype):
    X = data_generators.lognormal(rng, 40, 6).astype(dtype)
    y = (X @ rng.normal(size=(6, 33)) + rng.normal(size=(40, 33))).astype(dtype)
    upper = np.where(np.arange(33) % 2, np.inf, rng.uniform(0.1, 1, (6, 33))).astype(dtype)
    upper[2, 4] = 0
    actual = np.asarray(jaxols.fit(X, y, intercept=False, bounds=(0, upper)).coef)
    for j, (coef, b, limit) in enumerate(
        zip(actual.T, np.float64(y.T), np.float64(upper.T), strict=True)
    ):
        A, expected = np.float64(X[:, limit > 0]), np.zeros(6)
        expected[limit > 0] = (
            nnls(A, b)[0] if j % 2 else lsq_linear(A, b, (0, limit[limit > 0]), "bvls").x
        )
        assert_allclose(coef, expected, atol=1e-6 if dtype == np.float32 else 1e-12)
        assert_array_equal(coef == 0, np.abs(expected) < 1e-14)


@SHAPES
@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0.01])
def test_elastic_net_matches_scikit_learn(rng, x64, shape, l1_ratio):
    X, (n, p) = data_generators.one_factor(rng, *shape), shape
    y = X[:, :3].sum(1) + rng.normal(size=n)
    expected = ElasticNet(0.03, l1_ratio=l1_ratio, tol=1e-15, max_iter=10**6).fit(X, y)
    column_terms = n * 0.03 * (1 - l1_ratio), 2 * n * 0.03 * l1_ratio, -np.inf, np.inf
    actual = fit(Task(X, y, np.ones(n), *(np.full(p, a) for a in column_terms)))
    assert_allclose(actual.coef, expected.coef_, atol=1e-9)
    assert_allclose(actual.intercept, expected.intercept_, atol=1e-9)
    assert_array_equal(np.asarray(actual.coef) == 0, expected.coef_ == 0)


def test_of_two_equal_columns_the_first_is_used(rng, x64):
    task = draw_problem(rng, rng.normal(size=TALL))
    task.X[:, 5] = task.X[:, 2]
    ones = np.ones(8)
    task = Task(task.X, task.X[:, 2], task.weights, 0 * ones, ones, -np.inf * ones, np.inf * ones)
    assert np.flatnonzero(fit(task).coef).tolist() == [2]


def reduce_to_scalar(result):
    return jnp.sin(result.coef).sum() + jnp.sin(result.intercept) + jnp.log(result.rss) + result.r2


def draw_generic_task(rng, shape, ridge):
    n, p = shape
    X = data_generators.one_factor(rng, n, p) + 2
    bounds = -rng.uniform(0.05, 0.4, p), rng.uniform(0.05, 2, p)
    terms = np.full(p, ridge), rng.uniform(0.1, 0.3, p) * (10 if n > p else 1), *bounds
    bounds[0][1], bounds[1][2], terms[1][5] = 0.3, 0.05, 1000
    bounds[1][1] = 1
    return Task(X, X[:, :4] @ [1, -1, 2, 0.5] + rng.normal(size=n), rng.uniform(0.5, 2, n), *terms)


def assert_matches_differences(function, derivative, rng, task, rtol=1e-5):
    """Compare `derivative` with central differences in a random direction for each field."""
    for i, actual in enumerate(derivative(task)):
        step = 1e-6 * rng.normal(size=actual.shape) * (task[i] != 0)
        shifted_values = (
            function(type(task)(*task[:i], task[i] + d, *task[i + 1 :])) for d in (step, -step)
        )
        assert_allclose(
            np.vdot(actual, step), np.subtract(*shifted_values) / 2, rtol=rtol, atol=1e-12
        )


gradient = jax.jit(jax.grad(lambda task: reduce_to_scalar(fit(task))))


@pytest.mark.parametrize(
    ("shape", "ridge"), [(TALL, 0.5), (WIDE, 0.0), (WIDE, 20.0)], ids=["tall", "wide", "dense"]
)
def test_gradients_match_finite_differences(rng, x64, shape, ridge):
    task = draw_generic_task(rng, shape, ridge)
    coef = np.asarray(fit(task).coef)
    assert (coef == 0).any() and (coef == task.lower).any() and (coef == task.upper).any()
    assert (task.is_free(coef).sum() > 28) == (ridge > 1)  # More than a working set holds.
    assert_matches_differences(lambda task: reduce_to_scalar(fit(task)), gradient, rng, task)


def test_second_derivatives_match_differences_of_the_gradient(rng, x64):
    task = draw_generic_task(rng, TALL, 0.5)
    direction = Task._make(rng.normal(size=actual.shape) for actual in task)
    hvp = jax.jit(lambda task: jax.jvp(gradient, (task,), (direction,))[1])(task)
    shifted_gradients = [
        gradient(jax.tree.map(lambda actual, d, h=h: actual + h * d, task, direction))
        for h in (1e-6, -1e-6)
    ]
    for actual, forward, backward in zip(hvp, *shifted_gradients, strict=True):
        assert_allclose(actual, (forward - backward) / 2e-6, atol=1e-6 * np.abs(actual).max())


@pytest.mark.parametrize("source", ["rows", "moments"])
def test_float32_gradients_match_those_in_float64(rng, source):
    def compute_moments_loss(task):
        moments = Moments.of(*task[:3])
        return reduce_to_scalar(moments.fit(ridge=task.ridge, lasso=task.lasso, bounds=task[-2:]))

    task = Task._make(np.float32(a) for a in draw_generic_task(rng, TALL, 0.5))
    actual = (gradient if source == "rows" else jax.jit(jax.grad(compute_moments_loss)))(task)
    with jax.enable_x64(True):
        expected = jax.device_get(gradient(Task._make(np.float64(a) for a in task)))
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


def test_moments_give_the_optimum_of_their_rows(rng, dtype):
    for kind in data_generators.KINDS:
        task = draw_problem(rng, kind(rng, *TALL), dtype)
        options = {"ridge": task.ridge, "lasso": task.lasso, "bounds": task[-2:]}
        assert_optimal(task, Moments.of(*task[:3]).fit(**options))
    assert_optimal(task, jaxols.fit_stream([task[:3]], **options))


@pytest.mark.parametrize("layout", ["rolling", "grouped"])
def test_windows_and_groups_are_each_standardised_and_optimal(rng, layout):
    X = np.float32(data_generators.random_walks(rng, 60, 3) * [1, 100, 0.01])
    y = np.float32(X @ [[1, -1], [0.01, 0], [-50, 9]] + rng.normal(size=(60, 2)))
    options = {"lasso": [[3, 9]], "ridge": 0.5, "bounds": (-20, None), "standardize": True}
    if layout == "rolling":
        fits = jaxols.rolling(X, y, 20, **options)[19::20]
    else:
        fits = jaxols.grouped(X, y, np.arange(60) // 20, **options)
    for rows, targets, coef in zip(
        np.split(X, 3), np.split(y, 3), np.asarray(fits.coef), strict=True
    ):
        std, ones = np.float64(rows).std(0), np.ones(3)
        for j, lasso in enumerate([3, 9]):
            terms = 0.5 * std**2, lasso * std, -20 * ones, np.inf * ones
            assert max(Task(rows, targets[:, j], np.ones(20), *terms).errors(coef[:, j])) < 1e-6


@pytest.mark.parametrize("ridge", [{}, {"ridge": 1.0}], ids=["lasso", "elastic net"])
def test_a_wide_fit_forms_nothing_larger_than_its_rows(ridge):
    function = jax.grad(lambda X, y: jaxols.fit(X, y, lasso=1.0, **ridge).coef.sum())
    assert (
        get_max_tensor_size(jax.jit(function).lower(make_spec(20, 9000), make_spec(20)).as_text())
        < 25 * 9000
    )


def test_zero_lasso_and_infinite_bounds_trace_the_unconstrained_program():
    def trace_fit(**options):
        return str(
            jax.make_jaxpr(lambda X, y: jaxols.fit(X, y, **options))(make_spec(9, 2), make_spec(9))
        )

    assert trace_fit() == trace_fit(lasso=0, bounds=(None, np.inf), standardize=True)
    assert "fit_penalised" not in trace_fit() and "fit_penalised" in trace_fit(bounds=(0, None))


D = pd.DataFrame({"a": [0.0, 1, 2, 3, 4], "b": [3.0, 1, 4, 1, 5]}), [1, 3, 2, 5, 4]


def test_bounds_follow_the_labels_of_columns_and_may_be_partly_open():
    result = jaxols.fit(*D, bounds=(pd.Series({"b": 0, "a": -9}), [None, 0]))
    assert_allclose(result.coef, [0.8, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bounds": ([0, 2], [1, 1])}, ValueError, r"bounds of coef\[1\] are \(2.0, 1.0\)"),
        ({"bounds": ([np.nan, 0], [1, 1])}, ValueError, r"bounds of coef\[0\] are \(nan"),
        ({"lasso": -1}, ValueError, "lasso is -1.0. It must be non-negative"),
        ({"bounds": 0}, TypeError, r"bounds must be a pair"),
        ({"lasso": np.ones(3)}, ValueError, r"lasso must .* \(3,\)"),
        ({"lasso": 1, "y": np.ones(5) * 1j}, TypeError, "need real data"),
        ({"lasso": 1, "solver": jaxols.GradientDescent()}, ValueError, "takes no lasso or bounds"),
    ],
)
def test_invalid_lasso_or_bounds_are_named_in_the_error(options, error, message):
    with pytest.raises(error, match=message):
        jaxols.fit(**{"X": D[0], "y": D[1]} | options)


def test_the_squared_error_counts_the_lasso():
    assert jaxols.squared_error([1.0], [0.0, 1, 2], [1.0, 1, 4], ridge=[[2]], lasso=3) == 10


@SHAPES
@pytest.mark.parametrize("heavy", ["weight", "row"])
def test_one_dominant_row_gives_the_optimum_or_not_converged(rng, dtype, shape, heavy):
    """As its scale grows, row 4 acts as an equality constraint, so the optimum converges."""
    (n, p), X = shape, rng.normal(size=shape)
    y = X[:, :3] @ [1, 2, 3] + 0.1 * rng.normal(size=n)

    def make_task(size):
        row_scales = np.where(np.arange(n) == 4, size, 1)
        columns = (np.full(p, a) for a in (0, 1, 0, np.inf))
        rows = (
            (X, y, row_scales**2)
            if heavy == "weight"
            else (X * row_scales[:, None], y * row_scales, np.ones(n))
        )
        return Task._make(a.astype(dtype) for a in (*rows, *columns))

    limit = fit(make_task(1e4)).check()
    assert make_task(1e4).errors(np.asarray(limit.coef))[1] < 1e-13
    for size in 1e5, 1e6, 1e7, 1e8, 1e12:
        result = fit(make_task(size))
        if result.status != Status.NOT_CONVERGED:
            assert_allclose(result.coef, limit.coef, atol=1e-2)
