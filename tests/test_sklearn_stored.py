"""Pickled estimators: those of every stored format, and new ones."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge, linear_model
from sklearn.base import clone
from stored.read import (
    DIRECTORY,
    FORMATS,
    copy_by_pickle,
    copy_by_public_pickle,
    parametrize_loaders,
)
from stored.write import FOLD_COUNT, RIDGES, SEEN, TABLE, X, Y
from test_sklearn import ESTIMATORS, reference, regression

from jaxols.sklearn import LinearRegression, Ridge, RidgeCV

pytestmark = pytest.mark.slow

UNSEEN = slice(SEEN.stop, None)


@parametrize_loaders(round_trip=copy_by_public_pickle)
class TestReleased:
    @pytest.mark.parametrize(
        ("name", "rows", "rtol"),
        [
            ("linear_regression", X, 1e-10),
            ("linear_regression32", X.astype("f4"), 1e-5),
            ("ridge", TABLE[["u", "v"]], 1e-10),
        ],
    )
    def test_predicts_and_goes_on_learning(self, name, rows, rtol, load):
        model = load(name)
        for seen_rows in SEEN, slice(None):
            expected = reference(model).fit(rows[seen_rows].astype(float), Y[seen_rows])
            assert_allclose(model.predict(rows), expected.predict(rows), rtol, 100 * rtol)
            if isinstance(model, LinearRegression):
                assert_allclose(model.singular_, expected.singular_, rtol)
            model.partial_fit(rows[UNSEEN], Y[UNSEEN])

    def test_keeps_its_feature_names(self, load):
        with pytest.raises(ValueError, match="has no 'u'"):
            load("ridge").predict(pd.DataFrame(X[:, :2]))

    def test_wide_linear_regression(self, load):
        model, rows = load("wide_linear_regression"), np.eye(3, 300)
        expected = linear_model.LinearRegression().fit(rows, Y[:3])
        assert_allclose(model.predict(2 * rows), expected.predict(2 * rows))
        assert_allclose(model.singular_, expected.singular_, atol=1e-12)

    def test_ridge_cv(self, load):
        model = load("ridge_cv")
        assert_allclose(model.predict(X), reference(model).fit(X[SEEN], Y[SEEN]).predict(X))
        model.partial_fit(X[UNSEEN], Y[UNSEEN])
        refitted = RidgeCV(RIDGES).fit(X[SEEN], Y[SEEN]).partial_fit(X[UNSEEN], Y[UNSEEN])
        assert model.best_score_ == pytest.approx(refitted.best_score_)
        assert_allclose(model.coef_, linear_model.Ridge(refitted.alpha_).fit(X, Y).coef_)


@parametrize_loaders(since=2, round_trip=copy_by_public_pickle)
class TestReleasedSinceFormat2:
    @pytest.mark.parametrize(("name", "l1_ratio"), [("lasso", 1.0), ("elastic_net", 0.3)])
    def test_l1_models_predict_and_continue_fitting(self, name, l1_ratio, load):
        model, expected = load(name), linear_model.ElasticNet(2.0, l1_ratio=l1_ratio, tol=1e-14)
        assert_allclose(model.predict(X), expected.fit(X[SEEN], Y[SEEN]).predict(X))
        model.partial_fit(X[UNSEEN], Y[UNSEEN])
        assert_allclose(model.predict(X), expected.fit(X, Y).predict(X))

    def test_lasso_cv(self, load):
        model = load("lasso_cv")
        expected = linear_model.LassoCV(alphas=5, cv=FOLD_COUNT, tol=1e-14).fit(X[SEEN], Y[SEEN])
        assert model.alpha_ == pytest.approx(expected.alpha_)
        assert_allclose(model.mse_path_, expected.mse_path_)
        assert_allclose(model.predict(X), expected.predict(X))

    def test_kernel_ridge(self, load):
        model, table = load("kernel_ridge"), TABLE[["u", "v"]]
        expected = kernel_ridge.KernelRidge(0.5, kernel="rbf", gamma=0.02).fit(table[SEEN], Y[SEEN])
        assert_allclose(model.predict(table), expected.predict(table))
        assert list(model.feature_names_in_) == ["u", "v"]


@pytest.mark.parametrize("version", FORMATS)
def test_a_released_pickle_opens_before_jaxols_is_imported(version):
    script = "import pickle, sys; assert pickle.load(open(sys.argv[1], 'rb')).singular_.all()"
    file = DIRECTORY / str(version) / "linear_regression.pickle"
    subprocess.run([sys.executable, "-c", script, file], check=True)


class Tagged(LinearRegression):
    def __init__(self, format="csv"):
        super().__init__()
        self.format = format


class WithoutCache(Ridge):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "cache"}


@pytest.mark.parametrize("duplicate", [copy_by_public_pickle, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("estimator", [*ESTIMATORS, Tagged(), WithoutCache()], ids=repr)
def test_copies_keep_the_class_the_settings_and_the_fit(rng, estimator, duplicate):
    if duplicate is copy_by_public_pickle and isinstance(estimator, WithoutCache):
        duplicate = copy_by_pickle
    unfitted = duplicate(estimator)
    assert type(unfitted) is type(estimator) and vars(unfitted) == vars(estimator)
    rows, y, _ = regression(rng)
    rows = pd.DataFrame(rows)
    model = clone(unfitted).fit(rows, y)
    copied = duplicate(model)
    assert vars(copied).keys() == vars(model).keys()
    assert_allclose(copied.predict(rows.iloc[:, ::-1]), model.predict(rows))
    assert_array_equal(copied.partial_fit(rows, -y).coef_, model.partial_fit(rows, -y).coef_)


@pytest.mark.parametrize("shape", [(60, 5), (40, 300)], ids=["summarised", "wide"])
def test_singular_values_are_those_of_the_fit_after_a_pickle(rng, shape):
    rows, y, _ = regression(rng, *shape)
    model = copy_by_public_pickle(LinearRegression().fit(rows, y).set_params(fit_intercept=False))
    expected = linear_model.LinearRegression().fit(rows, y).singular_
    assert_allclose(model.singular_, expected, atol=1e-12)


def test_a_small_fit_keeps_neither_a_view_of_its_rows_nor_a_copy_in_its_pickle(rng):
    rows, targets = rng.normal(size=(60, 3)), rng.normal(size=(60, 2))
    expected, first_rows = linear_model.Ridge().fit(rows, targets), rows[:40].copy()
    model = Ridge().fit(first_rows, targets[:40])
    first_rows[:] = 0
    stored = pickle.dumps(model)
    assert not any(value.tobytes() in stored for value in rows[1:20].flat)
    for continued in pickle.loads(stored), model:
        assert_allclose(continued.partial_fit(rows[40:], targets[40:]).coef_, expected.coef_, 1e-12)
