import functools

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import Status
from jaxols._paths.folds import Folds

pytestmark = pytest.mark.slow

RIDGES = np.array([10, 0, 2.0**-20, 0.5, 2.0**20])
TALL, WIDE = (11, 3), (6, 7)
KINDS = "plain", "units", "offset", "collinear", "equal columns", "equal rows", "dummy"
FOLDS = pytest.mark.parametrize(
    ("folds", "numbers"),
    [(3, [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2]), (list("abcabcaaadb"), list(b"abcabcaaadb"))],
    ids=["count", "labels"],
)


def draw(rng, shape, kind="plain", dtype=np.float64):
    """Draw two targets and a zero-weight NaN row. Tests share shapes to reuse compiled code."""
    n, p = shape
    X = (
        exact.draw_conditioned_matrix(rng, n, p, 1e4)
        if kind == "collinear"
        else rng.normal(size=shape)
    )
    y = X @ rng.normal(size=(p, 2)) + rng.normal(size=(n, 2)) * [0.3, 5]
    if kind == "units":
        X *= rng.permutation(np.geomspace(1e-6, 1e6, p))
    elif kind == "offset":
        X += 1000
    elif kind == "equal columns":
        X[:, 1] = 2 * X[:, 0]
    elif kind == "equal rows":
        X[3] = X[2]
    elif kind == "dummy":
        X[:, 1] = np.arange(n) == 3
    w = rng.integers(1, 5, n) / 2
    X[1], w[1] = np.nan, 0
    return X.astype(dtype), y.astype(dtype), w.astype(dtype)


def compute_exact_cv_error(X, y, w, folds, ridge):
    """Return the held-out mean squared error of exact refits without each fold."""
    X, y, w, folds = (np.asarray(a, float)[w > 0] for a in (X, y, w, folds))
    errors = np.zeros(len(y))
    for fold in np.unique(folds):
        fit = exact.solve(X, y, weights=w * (folds != fold), ridge=ridge)
        errors[folds == fold] = (y - X @ fit.coef - fit.intercept)[folds == fold]
    return np.average(errors**2, weights=w)


def test_leave_one_out_is_right_at_a_penalty_of_zero_for_integers():
    path = jaxols.ridge_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [0, 1, 10])
    assert_allclose(path.cv_error, [1.8114796, 1.6967147, 2.1018333], rtol=2e-6)
    assert path.best_ridge() == 1
    assert_allclose(path.best().coef, [8 / 11], rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
def test_errors_and_coefficients_match_exact_refits(rng, dtype, shape, kind):
    X, y, w = draw(rng, shape, kind, dtype)
    path = jaxols.ridge_path(X, y, RIDGES, weights=w)
    rtol = 1e-5 if dtype == np.float32 else 1e-10
    assert path.cv_error.dtype == dtype
    results = map(np.asarray, (path.cv_error, path.coef, path.intercept))
    for ridge, error, coef, intercept in zip(RIDGES, *results, strict=True):
        assert_allclose(
            error[0], compute_exact_cv_error(X, y[:, 0], w, np.arange(len(y)), ridge), rtol=rtol
        )
        expected = exact.solve(X, y[:, 0], weights=w, ridge=ridge)
        assert exact.compute_scaled_error(coef[:, 0], intercept[0], expected, X[w > 0]) < rtol
        assert np.linalg.norm(coef[:, 0] - expected.coef) < rtol * np.linalg.norm(expected.coef)


def test_many_columns_of_very_different_sizes_keep_their_digits(rng, x64):
    units = rng.permutation(np.geomspace(1e-9, 1e9, 40))
    unscaled, y = rng.normal(size=(60, 40)), rng.normal(size=60) + 1j * rng.normal(size=60)
    unscaled = unscaled + 1j * rng.normal(size=unscaled.shape)
    ridges = np.array([0, 1e-12, 1, 1e12])
    path = jaxols.ridge_path(unscaled * units, y, ridges, intercept=False)
    for ridge, error, coef in zip(ridges, path.cv_error, np.asarray(path.coef), strict=True):
        inverse = (
            np.linalg.inv(unscaled.conj().T @ unscaled + np.diag(ridge / units**2))
            @ unscaled.conj().T
        )
        hat = unscaled @ inverse
        assert_allclose(error, np.mean(np.abs((y - hat @ y) / (1 - np.diag(hat))) ** 2), rtol=1e-11)
        assert_allclose(coef * units, inverse @ y, atol=1e-11 * np.abs(inverse @ y).max())


@pytest.mark.parametrize("per_target", [False, True])
def test_best_is_the_fit_with_the_least_error(rng, x64, per_target):
    X, y, w = draw(rng, TALL)
    y[:, 1] = 1e-3 * X[:, 0]
    path = jaxols.ridge_path(X, y, RIDGES, weights=w)
    errors, best = np.asarray(path.cv_error), path.best(per_target)
    assert len(set(errors.argmin(0))) == 2
    ridges = RIDGES[errors.argmin(0) if per_target else errors.mean(1).argmin()]
    assert_array_equal(path.best_ridge(per_target), ridges)
    for j, ridge in enumerate(np.broadcast_to(ridges, 2)):
        expected = exact.solve(X, y[:, j], weights=w, ridge=ridge)
        # Without a penalty the second target fits exactly: its zeros are only the rounding of y.
        rounding = np.finfo(float).eps * np.linalg.norm(y[w > 0, j]) * (j == 1 and ridge == 0)
        assert_allclose(best.coef[:, j], expected.coef, rtol=1e-9, atol=4 * rounding)
        assert_allclose(best.rss[j], expected.rss, rtol=1e-9, atol=(4 * rounding) ** 2)
        assert_allclose(best.r2[j], 1 - expected.rss / expected.tss, atol=1e-12)
    assert best.rank == 3


@pytest.mark.parametrize("kind", ["plain", "units", "dummy"])
@FOLDS
def test_k_fold_errors_match_exact_refits(rng, x64, folds, numbers, kind):
    X, y, w = draw(rng, TALL, kind)
    path = jaxols.ridge_path(X, y, RIDGES, weights=w, folds=folds)
    expected = [compute_exact_cv_error(X, y[:, 1], w, numbers, ridge) for ridge in RIDGES]
    assert_allclose(path.cv_error[:, 1], expected, rtol=1e-10)


def test_a_fold_count_splits_the_present_rows_into_contiguous_folds():
    is_present = np.arange(11) != 1
    fold_indices = jax.jit(Folds.from_argument(3, TALL).assign)(is_present)
    assert_array_equal(np.asarray(fold_indices)[is_present], [0, 0, 0, 0, 1, 1, 1, 2, 2, 2])


def reduce_to_scalar(cv_error, coef, intercept):
    return sum(jnp.sum(jnp.sin(a)) for a in (cv_error, jnp.log(cv_error), coef, intercept))


def loss(X, y, w, ridges):
    path = jaxols.ridge_path(X, y, ridges, weights=w)
    return reduce_to_scalar(path.cv_error, path.coef, path.intercept)


def compute_exact_loss(X, y, w, ridges):
    pairs = [(target, ridge) for target in y.T for ridge in ridges]
    errors = [
        compute_exact_cv_error(X, target, w, np.arange(len(y)), ridge) for target, ridge in pairs
    ]
    fits = [exact.solve(X, target, weights=w, ridge=ridge) for target, ridge in pairs]
    return reduce_to_scalar(
        *map(np.array, (errors, [f.coef for f in fits], [f.intercept for f in fits]))
    )


gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3)))


@pytest.mark.parametrize("kind", ["plain", "tied", "equal columns", "equal rows", "dummy"])
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
def test_gradients_match_finite_differences(rng, x64, shape, kind):
    X, y, w = draw(rng, shape, kind)
    if kind == "tied":
        X, w = np.eye(*shape), np.ones_like(w)
    point = X, y, w, RIDGES + 0.1
    steps = [1e-6 * rng.normal(size=a.shape) * (a != 0 if a is w else 1) for a in point]
    shifted = [[a + s * d for a, d in zip(point, steps, strict=True)] for s in (1, -1)]
    actual = sum(map(np.vdot, gradient(*point), steps, strict=True))
    assert_allclose(actual, (loss(*shifted[0]) - loss(*shifted[1])) / 2, rtol=1e-5, atol=1e-8)
    assert_allclose(
        actual, (compute_exact_loss(*shifted[0]) - compute_exact_loss(*shifted[1])) / 2, rtol=1e-5
    )


@pytest.mark.parametrize("distance", [1e-3, 1e-6, 1e-9, 1e-12])
@pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])
def test_penalised_cv_error_is_accurate_for_nearly_equal_rows(rng, x64, shape, distance):
    X, y, w = draw(rng, shape, "equal rows")
    X[3] += distance * rng.normal(size=shape[1])
    path = jaxols.ridge_path(X, y, RIDGES + 0.1, weights=w)
    expected = [
        compute_exact_cv_error(X, y[:, 0], w, np.arange(len(y)), ridge) for ridge in RIDGES + 0.1
    ]
    assert_allclose(path.cv_error[:, 0], expected, rtol=1e-12)


@functools.partial(jax.jit, static_argnums=1)
def compute_k_fold_gradient(point, folds):
    def sum_log_errors(X, y, w, ridges):
        return jnp.log(jaxols.ridge_path(X, y, ridges, weights=w, folds=folds).cv_error).sum()

    return jax.grad(sum_log_errors, (0, 1, 2, 3))(*point)


@pytest.mark.parametrize("kind", ["plain", "equal columns", "equal rows", "dummy"])
@pytest.mark.parametrize(
    ("shape", "folds", "numbers"),
    [(TALL, 3, [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2]), (WIDE, tuple("abcabb"), list(b"abcabb"))],
    ids=["tall", "wide"],
)
def test_k_fold_gradients_match_differences_of_exact_refits(rng, x64, shape, folds, numbers, kind):
    X, y, w = draw(rng, shape, kind)
    point = X, y, w, RIDGES + 0.1

    def sum_log_errors(X, y, w, ridges):
        return np.log(
            [compute_exact_cv_error(X, t, w, numbers, ridge) for t in y.T for ridge in ridges]
        ).sum()

    for i, actual in enumerate(compute_k_fold_gradient(point, folds)):
        step = 1e-6 * rng.normal(size=actual.shape) * (point[i] != 0 if point[i] is w else 1)
        forward, backward = (
            sum_log_errors(*point[:i], point[i] + d, *point[i + 1 :]) for d in (step, -step)
        )
        assert_allclose(np.vdot(actual, step), (forward - backward) / 2, rtol=1e-6)


@pytest.mark.parametrize("distance", [1e-3, 1e-6])
def test_penalised_cv_error_is_accurate_for_nearly_equal_rows_of_leverage_one(rng, x64, distance):
    X, y, w = draw(rng, TALL, "equal rows")
    X[3] += distance * rng.normal(size=3)
    w[5:] = 0
    path = jaxols.ridge_path(X, y, RIDGES + 0.1, weights=w)
    expected = [
        compute_exact_cv_error(X, y[:, 0], w, np.arange(len(y)), ridge) for ridge in RIDGES + 0.1
    ]
    assert_allclose(path.cv_error[:, 0], expected, rtol=1e-12)


def test_a_batch_matches_its_members_and_isolates_the_invalid_ones(rng, x64):
    problems = [draw(rng, TALL, kind) for kind in ("plain", "equal columns", "plain")]
    X, y, w = map(np.stack, zip(*problems, strict=True))
    X[2, 0, 0] = np.inf
    batch = jax.vmap(lambda X, y, w: jaxols.ridge_path(X, y, RIDGES, weights=w))(X, y, w)
    assert_array_equal(batch.status, [0, 0, Status.INVALID_INPUT])
    assert np.isnan(batch.cv_error[2]).all()
    assert np.isnan(batch.best().coef[2]).all()
    for i in range(2):
        single_path = jaxols.ridge_path(X[i], y[i], RIDGES, weights=w[i])
        assert_allclose(batch.cv_error[i], single_path.cv_error, rtol=1e-10)
        assert_allclose(batch.best(True).coef[i], single_path.best(True).coef, rtol=1e-10)


def test_memory_does_not_grow_with_rows_times_targets_times_penalties():
    X, y, ridges = (jax.ShapeDtypeStruct(s, "float32") for s in [(500, 8), (500, 10_000), (100,)])
    compiled = jax.jit(jaxols.ridge_path).lower(X, y, ridges).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 12 * y.size * 4


def test_bad_values_are_named(rng, x64):
    X, y, w = draw(rng, TALL)
    for overrides, message in [
        ({"ridges": -RIDGES}, r"ridges\[0\] is -10"),
        ({"ridges": []}, "ridges must have shape"),
        ({"weights": w + 1}, r"X\[1, 0\] is nan"),
        ({"weights": w * (np.arange(11) < 2)}, "at least 2 rows"),
        ({"folds": 1}, "folds must be an integer of at least 2"),
        ({"folds": 12}, "only 11 rows"),
        ({"folds": [0, 1]}, r"folds must have shape \(11,\)"),
        ({"folds": ["a"] * 11}, "single fold"),
        ({"folds": [None, *range(10)]}, r"folds\[0\] is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxols.ridge_path(X, y, **{"ridges": RIDGES, "weights": w} | overrides)
