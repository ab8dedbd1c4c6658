"""The active-set kernel with no fallback, against the optimality conditions."""

import data_generators
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from optimum import Task, draw_problem
from primitive_inputs import run_kernel

import jaxols
from jaxols import Status
from jaxols._execution import fallbacks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_fallbacks():
    with fallbacks._skip_setting(True):
        yield


def fit_task(task):
    X, y, weights, ridge, lasso, *bounds = task
    return jaxols.fit(X, y, weights=weights, ridge=ridge, lasso=lasso, bounds=bounds)


def assert_optimal(task, coef):
    assert max(task.errors(coef)) < (2e-7 if task.X.dtype == np.float32 else 1e-13)


def test_each_element_of_a_batch_is_optimal_or_flagged_alone(rng, dtype):
    tasks = [draw_problem(rng, data_generators.correlated(rng, 70, 9), dtype) for _ in range(40)]
    tasks[3].X[tasks[3].weights > 0, 2] = np.nan
    tasks[5].X[:, 2] = tasks[5].X[:, 1]
    for terms, value in zip(tasks[5][3:], (0, 0, -np.inf, np.inf), strict=True):
        terms[:] = value
    fits = run_kernel(jax.vmap(fit_task), jax.tree.map(lambda *a: np.stack(a), *tasks))
    expected = np.zeros(len(tasks))
    expected[[3, 5]] = Status.INVALID_INPUT, Status.NOT_CONVERGED
    assert_array_equal(fits.status, expected)
    for index in np.flatnonzero(expected == 0):
        assert_optimal(tasks[index], fits.coef[index])


@pytest.mark.parametrize("shape", [(300, 29), (900, 401)], ids=["split_sums", "parallel_sweeps"])
def test_a_float64_path_is_optimal(rng, x64, shape):
    """Two columns are so close that some fits need a second correction, from their own start."""
    X = data_generators.correlated(rng, *shape)
    X[:, 1] = X[:, 0] + 0.02 * X[:, 1]
    y = X @ rng.normal(size=shape[1]) + rng.normal(size=len(X))
    path = run_kernel(lambda X, y: jaxols.lasso_path(X, y, np.geomspace(10, 1e-5, 9)), X, y)
    assert path.status == Status.OK and path.fits.steps.any()
    for lasso, coef in list(zip(path.lassos, path.coef, strict=True))[::4]:
        terms = (np.full(shape[1], a) for a in (0.0, lasso, -np.inf, np.inf))
        assert_optimal(Task(X, y, np.ones(len(X)), *terms), coef)


def test_many_targets_each_have_their_own_bounds(rng, x64):
    X, y, upper = rng.normal(size=(40, 5)), rng.normal(size=(40, 301)), rng.random((5, 301)) / 4
    fit = run_kernel(lambda X, y, upper: jaxols.fit(X, y, bounds=(0, upper)), X, y, upper)
    assert fit.status == Status.OK
    for j in range(0, 301, 25):
        assert_optimal(
            Task(X, y[:, j], np.ones(40), *np.zeros((3, 5)), upper[:, j]), fit.coef[:, j]
        )
