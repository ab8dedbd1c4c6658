"""Pickled results of `ols`, in the released formats and the current one."""

import pickle
import pickletools

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from stored.read import copy_by_pickle, load_pickle, parametrize_loaders
from stored.write import FORMULA, TABLE

from jaxols.frame import FrameFit, FrameInference, ols

pytestmark = pytest.mark.slow


@parametrize_loaders()
def test_a_released_result_predicts_and_tests(load):
    result, fit = load("formula"), load("formula_fit")
    expected = smf.wls(FORMULA, TABLE, weights=TABLE.w).fit()
    new_data, (X, y) = TABLE[20:].assign(u=9), result.matrices(TABLE)
    assert isinstance(result, FrameInference) and isinstance(fit, FrameFit)
    assert_allclose(result.table().stderr, expected.bse[result.names])
    assert_allclose(result.predict(new_data), expected.predict(new_data))
    assert_allclose(result.mean_interval(new_data), expected.get_prediction(new_data).conf_int())
    assert_allclose(result.wald("g[T.b] = 0").pvalue, expected.pvalues["g[T.b]"])
    assert_allclose(fit.residuals(X, y), expected.resid)
    assert f"{expected.fvalue:.5g}" in str(result.summary())
    assert_allclose(result.leverage(TABLE, "w").sum(), len(result.names))
    with pytest.raises(ValueError, match="does not know: 'd'"):
        result.predict(new_data.assign(g="d"))


def test_format_1_requires_the_weights_for_leverage():
    result = load_pickle(1, "formula")
    for duplicate in result, copy_by_pickle(result):
        with pytest.raises(ValueError, match="does not say whether its fit had weights"):
            duplicate.leverage(TABLE)


@parametrize_loaders(since=2)
def test_later_formats_reread_the_weights_column_for_leverage(load):
    result, reference = load("formula"), smf.wls(FORMULA, TABLE, weights=TABLE.w)
    expected = np.diag(reference.wexog @ np.linalg.pinv(reference.wexog))
    assert_allclose(result.leverage(TABLE), expected)


@parametrize_loaders(since=2)
def test_clusters_find_their_labels_by_column_name_or_by_index(load):
    expected = smf.ols("y ~ u + v", TABLE).fit(cov_type="cluster", cov_kwds={"groups": TABLE.id})
    # Without alignment by index, this order would put the rows in different clusters.
    table = TABLE.iloc[np.arange(24) * 5 % 24]
    for name in "covariance_cluster_column", "covariance_cluster_series":
        assert_allclose(ols("y ~ u + v", table, cov=load(name)).stderr, expected.bse)


def fitted(rows, terms):
    x = np.arange(rows) % 7.0
    data = pd.DataFrame({"x": x, "y": np.sin(np.arange(rows)), "w": 1 + x, "outside": x**2})
    context = {"pd": pd, "outside": data.outside, "data": data}
    return data, ols(f"y ~ {terms}", data[["x", "y", "w"]], weights="w", context=context)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("terms", ["pd.cut(x, [-1, 3, 9])", "0 + C(x > 3)", "I(x - data.x.mean())"])
def test_a_new_pickle_names_nothing_private_and_stays_float64(terms, x64):
    data, result = fitted(50, terms)
    stored = pickle.dumps((result, result.fit))
    strings = [arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)]
    assert {arg for arg in strings if arg.startswith("jaxols")} == {"jaxols", "jaxols.frame"}
    with jax.enable_x64(x64):
        loaded, fit = pickle.loads(stored)
    assert_array_equal(loaded.predict(data), result.predict(data))
    assert_array_equal(loaded.leverage(data), result.leverage(data))
    assert str(loaded.summary()) == str(result.summary())
    for actual, expected in (loaded.stderr, result.stderr), (fit.coef, result.fit.coef):
        assert type(actual) is np.ndarray and actual.dtype == np.float64
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "term", ["np.sqrt(outside)", "{data.x}", "I(x - data.x.mean())", "x.rank()"]
)
def test_a_pickle_holds_no_rows(term):
    small_size, large_size = (
        len(pickle.dumps(fitted(row_count, term)[1])) for row_count in (20, 250)
    )
    assert large_size < small_size + 50
