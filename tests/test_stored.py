"""Pickles and exported functions of every format, including the current one, load and work."""

import copy
import itertools
import pickle
import re
import subprocess
import sys
import warnings

import chex
import exact
import jax
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from stored.read import (
    DIRECTORY,
    FORMATS,
    copy_by_public_pickle,
    get_formats,
    load_pickle,
    parametrize_loaders,
)
from stored.write import (
    BOUNDS,
    EXPORTED_ARGUMENTS,
    FOLD_COUNT,
    KERNEL,
    LASSOS,
    RIDGES,
    ROWS,
    SEEN,
    TABLE,
    TARGETS,
    WEIGHTS,
    X,
    Y,
)

import jaxols

pytestmark = pytest.mark.slow

FILES = sorted(DIRECTORY.glob("*/*.pickle"))
ROWS_SEEN, Y_SEEN = X[SEEN], Y[SEEN]
FOLDS = np.split(ROWS[SEEN], FOLD_COUNT)
SOLVERS = {
    "solver_normal_equations": jaxols.NormalEquations(),
    "solver_normal_equations_rtol": jaxols.NormalEquations(rtol=1e-6),
    "solver_qr": jaxols.QR(),
    "solver_svd": jaxols.SVD(),
    "solver_gradient_descent": jaxols.GradientDescent(1e-4, 5000, momentum=False),
    "solver_conjugate_gradient": jaxols.ConjugateGradient(1e-4, 50),
}
# The `cov_type` and `cov_kwds` of statsmodels.
COVARIANCES = {
    "covariance_classical": ("nonrobust", None),
    "covariance_hc": ("HC1", None),
    "covariance_newey_west": ("HAC", {"maxlags": 2, "use_correction": False}),
    "covariance_cluster": ("cluster", {"groups": ROWS[SEEN] % 5, "use_correction": False}),
    "covariance_cluster_two_way": ("cluster", {"groups": np.c_[ROWS % 5, ROWS // 4][SEEN]}),
}


def assert_fits(fit, X, y, rtol=1e-5, **options):
    expected = exact.solve(X, y, **options)
    assert_allclose(fit.check().predict(X), X @ expected.coef + expected.intercept, rtol=rtol)
    assert_allclose(fit.rss, expected.rss, rtol=10 * rtol)


def assert_fits_targets(fit, rows):
    """Check a fit of `TARGETS[rows]` to the columns `u` and `v`, which it must match by label."""
    actual = np.asarray(fit.check().predict(TABLE[["v", "u"]]))
    expected = linear_model.LinearRegression().fit(X[rows, :2], TARGETS[rows]).predict(X[:, :2])
    assert_allclose(actual, expected, rtol=1e-5)


def predict_ridge(ridge, rows=SEEN):
    """Return the predictions at `X` of an exact fit to `X[rows]`."""
    expected = exact.solve(X[rows], Y[rows], ridge=ridge)
    return X @ expected.coef + expected.intercept


def predict_lasso(lasso, rows=SEEN):
    """Return the predictions at `X` of scikit-learn's fit to `X[rows]`."""
    model = linear_model.Lasso(lasso / (2 * len(Y[rows])), tol=1e-12)
    return model.fit(X[rows], Y[rows]).predict(X)


def compute_cv_errors(predict, penalties, folds):
    """Return the mean squared error on the held-out `folds` of `SEEN`, for each penalty."""
    errors = [
        [(Y - predict(penalty, np.delete(ROWS[SEEN], fold)))[fold] for fold in folds]
        for penalty in penalties
    ]
    return np.mean(np.square(errors), axis=(1, 2))


def load_exported(version, name):
    # Deserialisation needs the result classes, and some are imported on first use.
    for class_name in "DescentPath", "Inference", "LassoPath", "Moments", "RidgePath", "WaldTest":
        getattr(jaxols, class_name)
    serialized = (DIRECTORY / str(version) / f"{name}.exported").read_bytes()
    return jax.export.deserialize(bytearray(serialized))


@parametrize_loaders()
def test_fits_predict(load):
    assert_fits(load("fit"), ROWS_SEEN, Y_SEEN)
    assert_fits(load("descent"), ROWS_SEEN, Y_SEEN, rtol=1e-3)
    assert_fits(jax.tree.map(lambda a: a[1], load("fits")), X[1::2], Y[1::2])
    assert load("fit").rank == 3 and load("descent").error < 1e-4
    assert load("status") is jaxols.Status.INACCURATE
    assert_allclose(load("descent_path").loss[0], Y_SEEN @ Y_SEEN, rtol=1e-6)


@parametrize_loaders()
def test_moments_merge_and_decay(load, dtype):
    moments = load("moments" if dtype == np.float32 else "moments64")
    merged = moments.decay(0.5).merge(jaxols.Moments.of(X[16:], Y[16:]))
    rtol = 1e-5 if dtype == np.float32 else 1e-12
    assert_fits(merged.fit(), X, Y, rtol, weights=np.where(ROWS < 16, 0.5, 1))
    assert (merged.count, merged.weight, merged.dtype) == (24, 16, dtype)


@parametrize_loaders()
def test_inferences_give_tests_and_intervals(load):
    design, weights = sm.add_constant(ROWS_SEEN), WEIGHTS[SEEN]
    robust = sm.WLS(Y_SEEN, design, weights).fit(cov_type="HC3", use_t=True)
    groups = {"groups": ROWS[SEEN] % 5}
    clustered = sm.OLS(Y_SEEN, design).fit(cov_type="cluster", cov_kwds=groups, use_t=True)
    for result, expected in [(load("inference"), robust), (load("clustered"), clustered)]:
        assert_allclose(result.conf_int(), expected.conf_int(), rtol=1e-5, atol=1e-6)
        assert_allclose(result.tvalues, expected.tvalues, rtol=1e-4)
        assert_allclose(
            result.wald([0, 1, 1, 0]).fvalue, expected.f_test([0, 1, 1, 0]).fvalue, 1e-4
        )
        assert_allclose(result.mean_interval(X).mean(1), expected.predict(sm.add_constant(X)), 1e-5)
        assert f"{expected.rsquared:.4f}"[:-1] in str(result.summary())
    assert_allclose(load("inference").leverage(ROWS_SEEN, weights).sum(), 4, rtol=1e-5)
    assert_allclose(load("wald").fvalue, sm.OLS(Y_SEEN, design).fit().fvalue, rtol=1e-4)
    assert "C(id)[T.3]" in str(load("summary")) and "<table>" in load("summary")._repr_html_()


@pytest.mark.parametrize(("name", "rows"), [("ridge_path", 16), ("wide_ridge_path", 3)])
@parametrize_loaders()
def test_ridge_paths_give_their_fits(load, name, rows):
    path = load(name)
    expected = [exact.solve(X[:rows], Y[:rows], ridge=ridge).coef for ridge in RIDGES]
    assert_allclose(path.coef, expected, atol=1e-5)
    assert_fits(path.best(), X[:rows], Y[:rows], ridge=float(path.best_ridge()))


@parametrize_loaders(since=2)
def test_labelled_fits_and_moments_match_columns_by_label(load):
    assert_fits_targets(load("labelled_fit"), SEEN)
    new_moments = jaxols.Moments.of(TABLE[["u", "v"]][16:], TARGETS[16:])
    assert_fits_targets(load("labelled_moments").merge(new_moments).fit(), slice(None))


@parametrize_loaders(since=2)
def test_batched_moments_merge(load):
    batch = load("batched_moments")
    assert batch.shape == (3,)
    assert_fits(batch[0].merge(batch[2]).fit(), X[ROWS // 8 != 1], Y[ROWS // 8 != 1])


@parametrize_loaders(since=2)
def test_lasso_and_bounded_fits_predict(load):
    assert_allclose(load("lasso_fit").check().predict(X), predict_lasso(LASSOS[1]), rtol=1e-5)
    mean_x, mean_y = ROWS_SEEN.mean(0), Y_SEEN.mean()
    coef = scipy.optimize.lsq_linear(ROWS_SEEN - mean_x, Y_SEEN - mean_y, BOUNDS, "bvls").x
    assert coef.min() == BOUNDS[0]
    assert_allclose(load("bounded_fit").check().predict(X), (X - mean_x) @ coef + mean_y, 1e-5)


@parametrize_loaders(since=2)
def test_lasso_paths_select_their_best_fit(load):
    path, errors = load("lasso_path").check(), compute_cv_errors(predict_lasso, LASSOS, FOLDS)
    expected = np.array([predict_lasso(lasso) for lasso in LASSOS])
    assert_allclose(np.asarray(path.coef) @ X.T + np.c_[path.intercept], expected, rtol=1e-5)
    assert_allclose(path.cv_error, errors, rtol=1e-4)
    assert path.best_lasso() == LASSOS[errors.argmin()]
    assert_allclose(path.best().predict(X), expected[errors.argmin()], rtol=1e-5)


@parametrize_loaders(since=2)
def test_k_fold_ridge_paths_select_their_best_fit(load):
    path, errors = load("k_fold_ridge_path"), compute_cv_errors(predict_ridge, RIDGES, FOLDS)
    assert_allclose(path.cv_error, errors, rtol=1e-4)
    assert_fits(path.best(), ROWS_SEEN, Y_SEEN, ridge=RIDGES[errors.argmin()])


@parametrize_loaders(since=2)
def test_kernel_fits_and_paths_predict(load):
    path, kernel = load("kernel_path").check(), KERNEL[:, SEEN]
    errors = compute_cv_errors(predict_ridge, RIDGES, ROWS[SEEN, None])
    assert_allclose(load("kernel_fit").check().predict(kernel), predict_ridge(RIDGES[1]), 1e-5)
    assert_allclose(path.cv_error, errors, rtol=1e-4)
    assert_allclose(path.best().predict(kernel), predict_ridge(RIDGES[errors.argmin()]), 1e-4)


@parametrize_loaders(since=2)
@pytest.mark.parametrize("name", SOLVERS)
def test_solvers_keep_their_options_and_solve(load, name):
    solver = load(name)
    assert solver == SOLVERS[name]
    rtol = 1e-3 if "gradient" in name else 1e-5
    assert_fits(jaxols.fit(ROWS_SEEN, Y_SEEN, solver=solver), ROWS_SEEN, Y_SEEN, rtol)


@parametrize_loaders(since=2)
def test_sgd_keeps_its_options_and_solves(load):
    solver = load("solver_sgd")
    assert type(solver) is jaxols.SGD
    assert (solver.batch_size, solver.epochs, solver.rtol) == (16, 500, 1e-3)
    assert_array_equal(solver.key, [0, 7])
    assert_fits(jaxols.fit(ROWS_SEEN, Y_SEEN, solver=solver), ROWS_SEEN, Y_SEEN, rtol=1e-3)


@parametrize_loaders(since=2)
@pytest.mark.parametrize("name", COVARIANCES)
def test_covariances_give_standard_errors(load, name):
    cov_type, options = COVARIANCES[name]
    expected = sm.OLS(Y_SEEN, sm.add_constant(ROWS_SEEN)).fit(cov_type=cov_type, cov_kwds=options)
    assert_allclose(jaxols.infer(ROWS_SEEN, Y_SEEN, cov=load(name)).stderr, expected.bse, 1e-4)


@parametrize_loaders(since=2)
def test_fit_warnings_keep_their_category_and_message(load):
    with pytest.warns(jaxols.FitWarning, match="NOT_CONVERGED: the solver did not converge"):
        warnings.warn(load("fit_warning"), stacklevel=1)


@pytest.mark.parametrize("version", get_formats(since=2))
def test_an_exported_function_returns_a_fit(version):
    rows, y, weights = (np.float32(array) for array in (X, Y[::-1], WEIGHTS))
    fit = load_exported(version, "fit").call(rows, y, weights)
    assert type(fit) is jaxols.Fit
    assert_fits(fit, rows, y, weights=weights, ridge=RIDGES[1])


@pytest.mark.parametrize("version", get_formats(since=2))
def test_an_exported_function_takes_and_returns_every_result(version):
    inputs = {name: load_pickle(version, name) for name in EXPORTED_ARGUMENTS}
    # Results that the current code computes must be valid arguments too.
    inputs["moments"] = jaxols.Moments.of(X[16:], Y[16:])
    inputs["inference"] = jaxols.infer(ROWS_SEEN, Y_SEEN, weights=WEIGHTS[SEEN], cov=jaxols.HC(3))
    results, values = load_exported(version, "results").call(inputs)
    chex.assert_trees_all_equal(results, inputs)

    robust = sm.WLS(Y_SEEN, sm.add_constant(ROWS_SEEN), WEIGHTS[SEEN]).fit(
        cov_type="HC3", use_t=True
    )
    interval = robust.get_prediction(sm.add_constant(X)).conf_int()
    assert_allclose(values["mean_interval"], interval, rtol=1e-5)
    assert_allclose(results["inference"].mean_interval(X), interval, rtol=1e-5)
    coef = [exact.solve(ROWS_SEEN, Y_SEEN, ridge=ridge).coef for ridge in RIDGES]
    assert_allclose(values["ridge_coef"], coef, atol=1e-5)
    assert values["best_lasso"] == LASSOS[compute_cv_errors(predict_lasso, LASSOS, FOLDS).argmin()]
    merged = values["decayed_moments"].merge(load_pickle(version, "moments"))
    assert_fits(merged.fit(), X, Y, weights=np.where(ROWS < 16, 1, 0.5))
    assert_fits_targets(results["labelled_fit"], SEEN)


def test_the_formats_are_consecutive_and_each_has_the_files_of_the_previous():
    assert len(FORMATS) >= 2 and list(range(1, len(FORMATS) + 1)) == FORMATS
    names = [{file.name for file in (DIRECTORY / str(version)).iterdir()} for version in FORMATS]
    assert all(earlier <= later for earlier, later in itertools.pairwise(names))


def test_no_file_contains_the_path_of_a_source_file():
    for file in DIRECTORY.glob("[0-9]*/*"):
        assert not re.search(rb"site-packages|/\w+\.py", file.read_bytes()), file


def test_every_file_opens_in_a_process_that_has_not_imported_jaxols():
    script = "import pickle, sys; [pickle.load(open(name, 'rb')) for name in sys.argv[1:]]"
    # The working directory makes `stored.optimizer` importable.
    subprocess.run([sys.executable, "-c", script, *FILES], check=True, cwd=DIRECTORY.parent)


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_new_pickles_name_nothing_private(file):
    result = pickle.loads(file.read_bytes())
    assert type(copy_by_public_pickle(result)) is type(result)


def test_labels_and_float64_survive_a_pickle_and_a_copy_with_x64_off():
    with jax.enable_x64(True):
        fit = jaxols.fit(TABLE[["u", "v"]], Y)
        expected = np.asarray(fit.predict(X[:, :2]))
    for copied in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert_array_equal(copied.coef, fit.coef, strict=True)
        assert_allclose(copied.predict(TABLE[["v", "u"]]), expected, rtol=1e-6)


@parametrize_loaders()
def test_a_pickle_from_a_later_release_asks_for_an_upgrade(monkeypatch, load):
    fit = load("fit")
    with monkeypatch.context() as patch:
        patch.setattr("jaxols._stored.FORMAT", 99)
        future_pickle = pickle.dumps(fit)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade jaxols"):
        pickle.loads(future_pickle)
