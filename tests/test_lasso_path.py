import pickle

import data_generators
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optimum import Task
from sklearn.linear_model import Lasso

import jaxols

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", [(90, 12), (14, 60)], ids=["tall", "wide"])
def test_an_automatic_grid_starts_at_the_all_zero_fit_and_every_fit_is_optimal(rng, dtype, shape):
    n, p = shape
    for kind in data_generators.KINDS:
        X = kind(rng, n, p).astype(dtype)
        y = ((X / X.std(0).max())[:, :5].sum(1) + 0.1 * rng.normal(size=n)).astype(dtype)
        path = jaxols.lasso_path(X, y, 9)
        max_lasso = 2 * np.abs((X - X.mean(0, float)).T @ y).max()
        assert_allclose(path.lassos, max_lasso * np.geomspace(1, 1e-3, 9), rtol=2e-6)
        assert not path.coef[0].any() and path.coef[1].any()
        for lasso, coef in zip(np.asarray(path.lassos), np.asarray(path.coef), strict=True):
            terms = (np.full(p, a) for a in (0, lasso, -np.inf, np.inf))
            assert max(Task(X, y, np.ones(n), *terms).errors(coef)) < (
                1e-6 if dtype == np.float32 else 1e-11
            )


def fit_lasso(X, y, w, lasso):
    """Return `(coef, intercept)` of scikit-learn's non-negative lasso on standardised columns."""
    std = np.sqrt(np.cov(X.T, aweights=w, bias=True).diagonal())
    model = Lasso(lasso / 2 / w.sum(), positive=True, tol=1e-14, max_iter=10**6).fit(X / std, y, w)
    return model.coef_ / std, model.intercept_


def test_folds_match_refits_and_choose_for_each_target(rng):
    X = np.float32(data_generators.one_factor(rng, 50, 4) * [1, 10, 0.1, 1] + 100)
    y = np.float32(X[:, :1] * [1, -1] + rng.normal(size=(50, 2)) * 0.1)
    w, folds, lassos = np.float32(rng.uniform(0.5, 2, 50)), np.arange(50) % 3, [5, 0.1, 60]
    options = {"weights": w, "folds": folds, "bounds": (0, None), "standardize": True}
    path = pickle.loads(pickle.dumps(jaxols.lasso_path(X, y, lassos, **options)))
    X, y, w, expected = np.float64(X), np.float64(y), np.float64(w), np.zeros((3, 2))
    for i, j, fold in np.ndindex(3, 2, 3):
        test = folds == fold
        coef, intercept = fit_lasso(X[~test], y[~test, j], w[~test], lassos[i])
        expected[i, j] += w[test] @ (y[test, j] - X[test] @ coef - intercept) ** 2 / w.sum()
    assert_allclose(path.cv_error, expected, rtol=1e-5)
    assert path.best_lasso() == np.float32(lassos[expected.mean(1).argmin()])
    assert_array_equal(path.best_lasso(True), np.float32(lassos)[expected.argmin(0)])
    assert len(set(expected.argmin(0))) == 2
    for j, best_index in enumerate(expected.argmin(0)):
        coef = fit_lasso(X, y[:, j], w, lassos[best_index])[0]
        assert_allclose(path.check().best(True).coef[:, j], coef, atol=1e-6)
        assert_allclose(path.coef[best_index, :, j], coef, atol=1e-6)


def test_the_cv_error_gradient_includes_the_automatic_grid(rng):
    def compute_loss(X, y):
        return jnp.log(jaxols.lasso_path(X, y, 4, folds=2).cv_error[1:]).sum()

    def compute_refit_loss(X, y):
        total, halves = 0, (np.arange(30) < 15, np.arange(30) >= 15)
        for lasso in 2 * np.abs((X - X.mean(0)).T @ y).max() * np.array([0.1, 0.01, 0.001]):
            fits = (Lasso(lasso / 30, tol=1e-15, max_iter=10**6).fit(X[a], y[a]) for a in halves)
            total += np.log(
                sum(
                    ((y - fit.predict(X))[~a] ** 2).sum()
                    for fit, a in zip(fits, halves, strict=True)
                )
            )
        return total

    X, direction = rng.normal(size=(2, 30, 3))
    y = X[:, 0] + rng.normal(size=30)
    actual = np.vdot(jax.jit(jax.grad(compute_loss))(np.float32(X), np.float32(y)), direction)
    assert_allclose(
        actual,
        (compute_refit_loss(X + 1e-6 * direction, y) - compute_refit_loss(X - 1e-6 * direction, y))
        / 2e-6,
        rtol=1e-3,
    )


def test_bad_arguments_are_named():
    data = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]
    with pytest.raises(ValueError, match=r"lassos\[1\] is -1"):
        jaxols.lasso_path(*data, [2, -1, 0])
    with pytest.raises(ValueError, match="lassos must be an integer of at least 1"):
        jaxols.lasso_path(*data, 0)
    with pytest.raises(TypeError, match="static"):
        jax.jit(jaxols.lasso_path)(*map(np.float32, data), 5)
    with pytest.raises(ValueError, match="Pass folds"):
        jaxols.lasso_path(*data, [20, 8, 0]).best()


def test_each_target_is_chosen_from_the_grid_that_it_would_have_alone(rng):
    X = np.float32(rng.normal(size=(30, 4)))
    y = np.float32(X @ [2, 0, -1, 0] + rng.normal(size=30))
    targets = np.c_[1e4 * y, y]
    path = pickle.loads(pickle.dumps(jaxols.lasso_path(X, targets, 10, folds=3)))
    for j, target in enumerate(targets.T):
        single = jaxols.lasso_path(X, target, 10, folds=3)
        assert_allclose(path.best_lasso(per_target=True)[j], single.best_lasso(), rtol=1e-5)
        assert_allclose(path.best(per_target=True).coef[:, j], single.best().coef, rtol=1e-4)
        assert single.best().coef[0] > target.std() / 4
    assert_allclose(path.best().coef, path.coef[path.cv_error.sum(1).argmin()])
