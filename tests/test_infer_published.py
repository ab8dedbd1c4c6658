"""Inference against NIST's certified values, and the Stata output that statsmodels ships."""

import jax
import nist
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.regression.tests.results import results_grunfeld_ols_robust_cluster as firms
from statsmodels.regression.tests.results import results_macro_ols_robust as macro

import jaxols
from jaxols import HC, Cluster, NeweyWest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]
STATA_ORDER = [1, 2, 0]


def pad_rows(X, y, rows):
    """Insert NaN rows of weight zero in the middle, so that data sets share compiled code."""
    indices = [len(y) // 2] * (rows - len(y))
    X, y = (np.insert(a, indices, np.nan, axis=0) for a in (X, y))
    return X, y, np.isfinite(y) * 1.0


@pytest.mark.skipif(not nist.DIRECTORY, reason="JAXOLS_NIST_DIR is not set")
@pytest.mark.parametrize("name", nist.NAMES)
def test_nist_certified_statistics(name):
    X, y, certified = nist.load(name, np.float64)
    X, y, w = pad_rows(X, y, 82)
    result = jaxols.infer(X, y, weights=w, intercept=certified["intercept"])
    actual = {"stderr": result.stderr, "residual_sd": result.sigma, "r2": result.fit.r2}
    if certified["f_statistic"]:
        actual["f_statistic"] = result.fvalue
    for key, value in actual.items():
        assert nist.count_correct_digits(value, certified[key]) > (7 if name == "Filip" else 10), (
            key
        )


@pytest.fixture(scope="module")
def investment():
    data = sm.datasets.macrodata.load_pandas().data
    growth = 400 * np.diff(np.log(data[["realgdp", "realinv"]].to_numpy()), axis=0)
    return pad_rows(np.column_stack([growth[:, 0], data["realint"][:-1]]), growth[:, 1], 210)


@pytest.fixture(scope="module")
def grunfeld():
    data = sm.datasets.grunfeld.load_pandas().data[:200]
    numbers = data[["value", "capital", "invest"]].to_numpy(np.float32).astype(float)
    X, y, w = pad_rows(numbers[:, :2], numbers[:, 2], 210)
    firm, year = (np.insert(data[c].to_numpy(object), [100] * 10, None) for c in ("firm", "year"))
    return X, y, w, firm, year


def assert_matches_stata(result, stata, rtol):
    table = stata.params_table
    assert_allclose(np.asarray(result.stderr)[STATA_ORDER], table[:, 1], rtol=rtol)
    assert_allclose(np.asarray(result.pvalues)[STATA_ORDER], table[:, 3], rtol=100 * rtol)
    assert_allclose(np.asarray(result.conf_int())[STATA_ORDER], table[:, 4:6], rtol=100 * rtol)
    assert_allclose(result.fvalue, stata.F, rtol=10 * rtol)
    assert result.test_dof == stata.df_r


def test_hc1_matches_regress_robust(investment):
    X, y, w = investment
    result = jaxols.infer(X, y, weights=w, cov=HC(1))
    assert_matches_stata(result, macro.results_hc0, 1e-6)
    assert_allclose(result.log_likelihood, macro.results_hc0.ll, rtol=1e-7)


def test_newey_west_matches_newey_and_skips_rows_of_weight_zero(investment):
    X, y, w = investment
    assert_matches_stata(
        jaxols.infer(X, y, weights=w, cov=NeweyWest(4)), macro.results_newey4, 1e-6
    )


@pytest.mark.parametrize(("rows", "lags"), [(30, 1000), (7001, 10)])
def test_newey_west_follows_its_definition_for_long_lags_and_long_series(rng, rows, lags):
    x, y = rng.normal(size=(2, rows))
    design = sm.add_constant(x)
    inverse = np.linalg.pinv(design)
    scores = inverse * (y - design @ (inverse @ y))
    variance = (scores**2).sum(1) + 2 * sum(
        (1 - lag / (lags + 1)) * (scores[:, lag:] * scores[:, :-lag]).sum(1)
        for lag in range(1, lags + 1)
    )
    result = jaxols.infer(x, y, cov=NeweyWest(lags, small_sample=False))
    assert_allclose(result.stderr, variance**0.5, rtol=1e-9)


def test_clusters_of_text_match_regress_cluster_with_and_without_weights(grunfeld):
    X, y, w, firm, _ = grunfeld
    result = jaxols.infer(X, y, weights=w, cov=Cluster(firm))
    assert_matches_stata(result, firms.results_cluster, 1e-10)
    assert "with 10 clusters" in str(result.summary())
    weighted = jaxols.infer(X, y, weights=np.nan_to_num(1 / X[:, 0]), cov=Cluster(firm))
    assert_matches_stata(weighted, firms.results_cluster_wls_small, 1e-6)


def test_two_way_clusters_match_ivreg2(grunfeld):
    X, y, w, firm, year = grunfeld
    result = jaxols.infer(X, y, weights=w, cov=Cluster(firm, year, small_sample=False))
    expected = firms.results_cluster_2groups_large.params_table[:, 1]
    assert_allclose(np.asarray(result.stderr)[STATA_ORDER], expected, rtol=1e-10)
    assert result.test_dof == 9


def test_each_two_way_term_has_its_own_count_and_labels_may_be_traced(rng, grunfeld):
    X, y, w, _, _ = grunfeld
    first, second = rng.choice([-5, 0, 7, 10**9], 210), rng.integers(0, 12, 210)
    two_way = jax.jit(lambda a, b: jaxols.infer(X, y, weights=w, cov=Cluster(a, b)))(first, second)
    one_way = [
        jaxols.infer(X, y, weights=w, cov=Cluster(labels)).covariance
        for labels in (first, second, 12 * first + second)
    ]
    assert_allclose(two_way.covariance, one_way[0] + one_way[1] - one_way[2], rtol=1e-10)


def test_a_single_cluster_or_a_missing_label_is_named(grunfeld):
    X, y, w, firm, _ = grunfeld
    with pytest.raises(ValueError, match="single cluster"):
        jaxols.infer(X, y, weights=w * (firm == firm[0]), cov=Cluster(firm))
    with pytest.raises(ValueError, match=r"labels\[3\] is missing"):
        jaxols.infer(X, y, weights=w, cov=Cluster([*firm[:3], np.nan, *firm[4:]]))


def test_two_clusters_cannot_test_two_restrictions(grunfeld):
    X, y, w, _, _ = grunfeld
    result = jaxols.infer(X, y, weights=w, cov=Cluster(np.arange(210) % 2))
    assert np.isnan(result.fvalue)
    assert "no overall F test" in str(result.summary())
