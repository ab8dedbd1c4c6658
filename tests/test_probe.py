"""Standardising, a ridge for each target, scores, and choosing a ridge from summaries."""

import pickle

import data_generators
import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import r2_score

import jaxols
from jaxols import Moments, Status
from jaxols._paths import k_fold

pytestmark = pytest.mark.slow

RIDGES = np.array([10, 0, 2.0**-10, 2.0**10])


def fit_reference(X, y, w, ridge, standardize=False, intercept=True):
    """Return `(coef, intercept)` by a float64 SVD of the rows, augmented with the ridge rows."""
    X, y, w = (np.float64(a) for a in (X, y, w))
    mean_x, mean_y = (np.average(a, 0, w) for a in (X, y))
    std = np.sqrt(np.average((X - mean_x) ** 2, 0, w))
    std = np.where(std > 1e-6 * np.abs(mean_x), std, 1) if standardize else 1 + 0 * std
    A, b = (((a - intercept * m).T * np.sqrt(w)).T for a, m in ((X, mean_x), (y, mean_y)))
    A = np.vstack([A, np.diag(np.sqrt(ridge) * std)])
    norms = np.linalg.norm(A, axis=0) + (~A.any(0))
    coef = ((np.linalg.pinv(A / norms, 1e-13)[:, : len(b)] @ b).T / norms).T
    return coef, intercept * (mean_y - mean_x @ coef)


def draw(rng, n, p, dtype, kind=data_generators.tabular, noise=1.0):
    X = kind(rng, n, p).astype(dtype)
    y = (X / X.std(0)) @ rng.normal(size=(p, 2)) + noise * rng.normal(size=(n, 2))
    return X, y.astype(dtype), rng.choice([0.5, 1, 2], n).astype(dtype)


def assert_coef_close(actual, expected, X, rtol):
    std = np.float64(X).std(0) + 1e-30
    assert np.linalg.norm((np.float64(actual) - expected).T * std) < rtol * np.linalg.norm(
        expected.T * std
    )


def compute_rss(fit, X, y, w):
    return np.float64(w) @ (y - np.float64(X) @ fit[0] - fit[1]) ** 2


@pytest.mark.parametrize(
    ("shape", "source", "intercept"),
    [
        ((80, 6), "rows", True),
        ((80, 6), "moments", False),
        ((9, 14), "rows", False),
        ((80, 40), "rows", True),
        ((80, 40), "moments", True),
    ],
    ids=str,
)
def test_a_standardised_ridge_for_each_target_matches_refits(rng, shape, source, intercept):
    X, y, w = draw(rng, *shape, np.float32)
    X[:, 2] = np.where(np.arange(len(X)) % 2, 0.1, np.nextafter(np.float32(0.1), 1))
    options = {"ridge": np.array([[0.3, 200]]), "standardize": True, "intercept": intercept}
    actual = (
        jaxols.fit(X, y, weights=w, **options)
        if source == "rows"
        else Moments.of(X, y, w).fit(**options)
    )
    for j, ridge in enumerate([0.3, 200]):
        expected = fit_reference(X, y[:, j], w, ridge, True, intercept)
        assert_coef_close(actual.coef[:, j], expected[0], X, 1e-5)
        assert_allclose(actual.intercept[j], expected[1], rtol=1e-4)
        assert_allclose(actual.rss[j], compute_rss(expected, X, y[:, j], w), rtol=1e-5)


def test_windows_take_a_ridge_for_each_column_and_target(rng):
    X, y, w = draw(rng, 30, 2, np.float32, data_generators.correlated)
    ridge = np.array([[0, 9], [3, 1]])
    actual = jaxols.rolling(X, y, 10, weights=w, ridge=ridge)[-1]
    for j in range(2):
        assert_coef_close(
            actual.coef[:, j], fit_reference(X[20:], y[20:, j], w[20:], ridge[:, j])[0], X, 1e-6
        )


def test_a_standardised_ridge_out_of_range_is_not_ok(rng):
    X, y, _ = draw(rng, 20, 2, np.float32, data_generators.gaussian)
    for unit in 1e-25, 1e25:
        with pytest.warns(jaxols.FitWarning, match="INACCURATE"):
            jaxols.fit(X * np.float32(unit), y, ridge=1, standardize=True)


def test_ambiguous_shapes_raise_with_the_remedy():
    X, y = np.ones((4, 5, 3)), np.ones((20, 2))
    with pytest.raises(ValueError, match=r"reshape\(-1, X.shape\[-1\]\).*vmap"):
        jaxols.fit(X, y)
    with pytest.raises(ValueError, match=r"ridge must .*2-D.*shape \(1, 2\)"):
        jaxols.fit(X.reshape(20, 3), y, ridge=[1, 2])


def test_scores_match_scikit_learn_on_rows_and_on_their_moments(rng, dtype):
    X, y, w = draw(rng, 80, 6, dtype)
    fit, w[50], X[50] = jaxols.fit(X[:40], y[:40]), 0, np.nan
    predicted = np.nan_to_num(np.float64(X[40:])) @ np.float64(fit.coef) + np.float64(fit.intercept)
    for targets in y[40:], np.full_like(y[40:], 0.1):
        expected = r2_score(
            np.float64(targets), predicted, sample_weight=w[40:], multioutput="raw_values"
        )
        expected *= np.ptp(targets) > 0
        assert_allclose(fit.score(X[40:], targets, w[40:]), expected, rtol=1e-5)
        assert_allclose(fit.score(Moments.of(X[40:], targets, w[40:])), expected, rtol=1e-6)
    sequences = (a[40:].reshape(4, 10, *a.shape[1:]) for a in (X, y, w))
    assert_allclose(fit.score(*sequences), fit.score(X[40:], y[40:], w[40:]), rtol=1e-5)
    with pytest.raises(ValueError, match=r"X\[10, 0\] is nan"):
        fit.score(X[40:], y[40:])
    with pytest.raises(TypeError, match="X and y"):
        fit.score(X)


def test_a_batch_of_fits_is_indexed_and_predicts_over_leading_axes(rng):
    coef, intercept = np.float32(rng.normal(size=(2, 3, 4))), np.float32(rng.normal(size=(2, 3)))
    fits = jaxols.Fit(
        *map(
            jnp.asarray,
            (coef, intercept, 0 * intercept, intercept, intercept, 0 * intercept, intercept),
        )
    )
    for index in 1, -1, (0, 2), np.s_[:, ::2], np.s_[..., 1], [1, 0], intercept > 0, np.s_[None, 1]:
        assert_array_equal(fits[index].intercept, intercept[index])
        assert_array_equal(fits[index].coef[..., 3], coef[..., 3][index])
    assert_array_equal(jax.jit(lambda i: fits[i, 1].coef)(1), coef[1, 1])
    assert len(list(fits)) == 2
    for index, error in (2, IndexError), ((0, 0, 0), IndexError):
        with pytest.raises(error):
            fits[index]
    with pytest.raises(TypeError, match="not a batch"):
        fits[0, 0][0]
    X = np.float32(rng.normal(size=(3, 5, 6, 4)))
    assert_allclose(fits[0, 1].predict(X), X @ coef[0, 1] + intercept[0, 1], atol=1e-5)
    expected = np.einsum("lbtp,lp->lbt", X, coef[0]) + intercept[0, :, None, None]
    assert_allclose(fits[0].predict(X), expected, atol=1e-5)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_path_from_moments_matches_refits_on_every_kind_of_data(rng, dtype, standardize):
    is_float32 = dtype == np.float32
    for kind in data_generators.KINDS:
        X, y, w = draw(rng, 80, 6, dtype, kind, rng.choice([1, 1e-4 if is_float32 else 1e-8]))
        ridges = RIDGES + (data_generators.dependence(kind, 6) is not None)
        order = rng.permutation(80)
        train, test = ([a[rows] for a in (X, y, w)] for rows in np.split(order, 2))
        if np.linalg.matrix_rank(train[0] - train[0][0]) < 6:
            ridges = ridges + 1
        path = Moments.of(*train).ridge_path(ridges, Moments.of(*test), standardize=standardize)
        for i, ridge in enumerate(ridges):
            expected = fit_reference(*train, ridge, standardize)
            assert_coef_close(path.coef[i], expected[0], X, 1e-5 if is_float32 else 1e-9)
            assert_allclose(
                path.cv_error[i], compute_rss(expected, *test) / test[2].sum(), rtol=1e-5
            )
        expected = fit_reference(*train, float(path.best_ridge()), standardize)
        assert_allclose(path.best().rss, compute_rss(expected, *train), rtol=1e-5)


def test_without_held_out_rows_the_error_is_generalised_cross_validation(rng):
    X, y, w = draw(rng, 40, 6, np.float32, data_generators.all_dummies)
    path = Moments.of(X, y, w).ridge_path(RIDGES)
    values = np.linalg.svd((X - np.average(np.float64(X), 0, w)) * np.sqrt(np.float64(w))[:, None])[
        1
    ][:5]
    for ridge, error in zip(RIDGES, path.cv_error, strict=True):
        dof_fraction = 1 - (1 + (values**2 / (values**2 + ridge)).sum()) / 40
        rss = compute_rss(fit_reference(X, y, w, ridge), X, y, w)
        assert_allclose(error, rss / w.sum() / dof_fraction**2, rtol=1e-5)
    assert_allclose(path.coef[1, :, 0], exact.solve(X, y[:, 0], weights=w).coef, rtol=1e-5)


@pytest.mark.parametrize("held_out", [True, False])
def test_gradients_through_moments_match_differences_of_refits(rng, held_out):
    def compute_loss(X, y, w, ridges):
        train, test = (Moments.of(X[a], y[a], w[a]) for a in (np.s_[:40], np.s_[40:]))
        path = train.ridge_path(ridges, test if held_out else None, standardize=True)
        return jnp.log(path.cv_error).sum() + path.best().score(test).sum() + path.intercept.sum()

    def compute_reference_loss(X, y, w, ridges):
        train, test = ([a[rows] for a in (X, y, w)] for rows in (np.s_[:40], np.s_[40:]))
        fits = [fit_reference(*train, ridge, True) for ridge in ridges]
        rows = test if held_out else train
        errors = np.array([compute_rss(fit, *rows) / rows[2].sum() for fit in fits])
        if not held_out:
            values = np.linalg.eigvalsh(compute_correlations(*train[::2])) * w[:40].sum()
            errors /= (
                1 - (1 + (values / (values + ridges[:, None])).sum(1, keepdims=True)) / 40
            ) ** 2
        best = fits[errors.mean(1).argmin()]
        tss = test[2] @ (test[1] - np.average(test[1], 0, test[2])) ** 2
        return (
            np.log(errors).sum()
            - (compute_rss(best, *test) / tss).sum()
            + sum(a[1].sum() for a in fits)
        )

    def compute_correlations(X, w):
        covariance = np.cov(X.T, aweights=w)
        return covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2))

    inputs = (*draw(rng, 80, 6, np.float32, data_generators.all_dummies), np.float32([1, 30]))
    for i, gradient in enumerate(jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))(*inputs)):
        step, args = 1e-6 * rng.normal(size=gradient.shape), [np.float64(a) for a in inputs]
        forward, backward = (
            compute_reference_loss(*args[:i], args[i] + d, *args[i + 1 :]) for d in (step, -step)
        )
        assert abs(np.vdot(gradient, step) - (forward - backward) / 2) < 1e-9 * np.linalg.norm(
            gradient
        )


def test_a_stream_of_layers_gives_a_batch_that_chooses_and_scores(rng):
    X, y, w = draw(rng, 80, 6, np.float32)
    layers = np.stack([X, np.sqrt(X), X[::-1]])

    def iter_chunks(boundaries, is_per_layer):
        for rows in np.split(np.arange(80), boundaries)[1:-1]:
            yield (
                layers[:, rows],
                *(np.stack([a[rows]] * 3) if is_per_layer else a[rows] for a in (y, w)),
            )

    train = Moments.of_stream(iter_chunks([0, 3, 50], False))
    test = Moments.of_stream(iter_chunks([50, 51, 80], True))
    train = pickle.loads(pickle.dumps(train))
    assert train.shape == (3,) and train.count.tolist() == [50] * 3 and train[1].count == 50
    assert train.merge(test[0]).decay(0.5).weight.tolist() == [w.sum() / 2] * 3
    path = train.ridge_path(RIDGES, test)
    best, unpenalised = path.best(per_target=True), train.fit()
    for i, rows in enumerate(layers):
        fits = [fit_reference(rows[:50], y[:50], w[:50], ridge) for ridge in RIDGES]
        errors = np.array([compute_rss(fit, rows[50:], y[50:], w[50:]) for fit in fits])
        assert_allclose(path[i].cv_error, errors / w[50:].sum(), rtol=1e-5)
        tss = w[50:] @ (y[50:] - np.average(np.float64(y[50:]), 0, w[50:])) ** 2
        assert_allclose(best.score(test)[i], 1 - errors.min(0) / tss, rtol=1e-5, atol=1e-6)
        assert_coef_close(unpenalised[i].coef, fits[1][0], rows, 1e-6)
    assert_allclose(best.score(layers[:, 50:], y[50:], w[50:]), best.score(test), atol=1e-5)


def test_bad_streams_and_summaries_are_named(rng):
    X, y, w = draw(rng, 40, 6, np.float32)
    layers, nan_layers = np.stack([X, X]), np.stack([X, X * np.float32([1, 1, np.nan, 1, 1, 1])])
    for chunks, message in [
        ([(layers, y), (X, y)], "In chunk 1: .* had 2 layers"),
        ([(layers, y[:7])], r"read as \(layers, n, p\).*reshape"),
        ([(layers[:, :2], y[:2])], r"may be \(layers, n\) or \(n, k\)"),
        ([(layers, y), (nan_layers, y)], r"In layer 1 of chunk 1: X\[0, 2\] is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            Moments.of_stream(chunks)
    train = Moments.of(X, y, w)
    with pytest.raises(ValueError, match=r"ridges\[0\] is -10"):
        train.ridge_path(-RIDGES)
    with pytest.raises(ValueError, match="held_out has no rows"):
        train.ridge_path(RIDGES, Moments.of(X, y, 0 * w))
    with pytest.raises(TypeError, match="held_out must be a Moments"):
        train.ridge_path(RIDGES, (X, y))
    assert jax.jit(Moments.ridge_path)(train, -RIDGES).status == Status.INVALID_INPUT


@pytest.mark.parametrize("shape", [(80, 6), (12, 20)], ids=["tall", "wide"])
def test_standardised_folds_match_refits_on_every_kind_of_data(rng, shape):
    n, folds = shape[0], np.arange(shape[0]) % 4
    for kind in data_generators.KINDS:
        X, y, w = draw(rng, *shape, np.float32, kind, rng.choice([1, 1e-6]))
        ridges = RIDGES + (data_generators.dependence(kind, 6) is not None or n < 20) / 8
        path = jaxols.ridge_path(X, y, ridges, weights=w, folds=folds, standardize=True)
        for ridge, error, coef in zip(ridges, path.cv_error, path.coef, strict=True):
            fits = [fit_reference(X, y, w * (folds != fold), ridge, True) for fold in range(4)]
            expected = sum(compute_rss(fit, X, y, w * (folds == i)) for i, fit in enumerate(fits))
            assert_allclose(error, expected / w.sum(), rtol=1e-5)
            assert_coef_close(coef, fit_reference(X, y, w, ridge, True)[0], X, 1e-5)


def test_standardised_leave_one_out_and_its_gradient_are_those_of_scaled_columns(rng):
    def compute_loss(X):
        return jnp.log(
            jaxols.ridge_path(X, y, RIDGES + 0.1, weights=w, standardize=True).cv_error
        ).sum()

    def compute_reference_loss(X):
        X, rows = X / np.sqrt(np.cov(X.T, aweights=w, bias=True).diagonal()), np.eye(len(X))
        errors = [
            [compute_rss(fit_reference(X, y, w * (1 - a), ridge), X, y, w * a) for a in rows]
            for ridge in RIDGES + 0.1
        ]
        return np.log(np.sum(errors, 1) / w.sum()).sum()

    X, y, w = draw(rng, 20, 4, np.float32, data_generators.all_dummies)
    X *= np.float32([1, 64, 1 / 64, 1])
    value, gradient = jax.jit(jax.value_and_grad(compute_loss))(X)
    step = 1e-6 * rng.normal(size=X.shape) * X.std(0)
    assert_allclose(value, compute_reference_loss(np.float64(X)), atol=1e-5)
    assert_allclose(
        np.vdot(gradient, step),
        (compute_reference_loss(X + step) - compute_reference_loss(X - step)) / 2,
        rtol=1e-3,
    )


def test_layer_normalised_folds_with_a_ridge_need_no_second_pass(rng, monkeypatch):
    def analyse_as_invalid(*args):
        result = analyse(*args)
        return result[0]._replace(
            rss=result[0].rss * jnp.nan, valid=result[0].valid & False
        ), result[1]

    analyse = k_fold.analyse_in_float64
    monkeypatch.setattr("jaxols._paths.k_fold.analyse_in_float64", analyse_as_invalid)
    monkeypatch.setattr(
        "jaxols._paths.folds.FoldBlocks.sum_errors", lambda *a: jnp.full((2, 2), jnp.nan)
    )
    X, y, _ = draw(rng, 303, 20, np.float32, data_generators.layer_normalised)
    path, folds = jaxols.ridge_path(X, y, [1e-3, 1], folds=3), np.arange(303) // 101
    expected = sum(
        compute_rss(fit_reference(X, y, folds != i, 1e-3), X, y, folds == i) for i in range(3)
    )
    assert_allclose(path.cv_error[0], expected / 303, rtol=1e-5)
