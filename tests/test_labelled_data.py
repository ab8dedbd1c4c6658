"""Labelled data is matched by label or refused, at every entry point."""

import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import Cluster, Moments, plot
from jaxols._model.labels import MISSING, encode_labels

pytestmark = pytest.mark.slow

D = pd.DataFrame({"x": [0, 1, 2, 3, 4.0], "y": [1, 3, 2, 5, 4.0], "g": [0, 0, 1, 1, 2]})
D["w"] = [1, 2, 3, 1, 5.0]
TABLE = pd.DataFrame({"u": D.x, "v": [3, 1, 4, 1, 5.0]})
PLANE_Y = 1 + 2 * TABLE.u + 10 * TABLE.v
NEW_ROW = {"v": [1.0], "u": [5.0]}
CLUSTERED_STDERR = [0.3487119, 0.24]

SLOPES = {
    "fit": lambda x, y, w: jaxols.fit(x, y, weights=w).coef,
    "infer": lambda x, y, w: jaxols.infer(x, y, weights=w).params[1],
    "ridge_path": lambda x, y, w: jaxols.ridge_path(x, y, [0], weights=w).best().coef,
    "Moments": lambda x, y, w: Moments.of(x, y, w).fit().coef,
    "fit_stream": lambda x, y, w: jaxols.fit_stream([(x, y, w)]).coef,
    "rolling": lambda x, y, w: jaxols.rolling(x, y, 5, weights=w).coef[-1],
    "grouped": lambda x, y, w: jaxols.grouped(x, y, [0] * 5, weights=w).coef[0],
    "descent_path": lambda x, y, w: jaxols.descent_path(x, y, 999, weights=w).coef[-1],
}


@pytest.mark.parametrize("entry", SLOPES)
def test_rows_are_matched_by_their_index_or_refused(entry):
    fit_slope = SLOPES[entry]
    expected = np.polyfit(D.x, D.y, 1, w=D.w**0.5)[0]
    assert_allclose(fit_slope(D.x, D.y[::-1], D.w.iloc[[2, 0, 1, 4, 3]]), expected, rtol=1e-5)
    assert_allclose(fit_slope(D.x.to_numpy(), D.y, D.w[::-1]), expected, rtol=1e-5)
    duplicated = D.set_axis([7, 7, 8, 8, 9])
    assert_allclose(fit_slope(duplicated.x, duplicated.y, duplicated.w), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"index of weights.*occur twice.*to_numpy"):
        fit_slope(duplicated.x, duplicated.y, duplicated.w[::-1])
    with pytest.raises(ValueError, match=r"index of y.*no row labelled 0.*to_numpy"):
        fit_slope(D.x, D.y.set_axis(range(1, 6)), D.w)


def test_functions_and_methods_of_a_result_match_rows_too():
    reversed_data, result = D[::-1], jaxols.infer(D.x, D.y, weights=D.w)
    assert_allclose(jaxols.lstsq(D[["x"]], reversed_data.y)[0], 19 / 15, rtol=1e-6)
    assert (
        jaxols.squared_error([1.0], D.x, reversed_data.y, weights=reversed_data.w)
        == 1 + 8 + 0 + 4 + 0
    )
    for method in (
        lambda y, w: result.fit.residuals(D.x, y),
        lambda y, w: result.fit.orthogonality(D.x, y, w),
        lambda y, w: result.leverage(D.x, w),
        lambda y, w: result.cooks_distance(D.x, y, w),
        lambda y, w: result.predict_interval(D.x, weights=w),
    ):
        assert_array_equal(
            method(reversed_data.y, reversed_data.w), method(D.y.to_numpy(), D.w.to_numpy())
        )


def test_clusters_folds_and_groups_are_matched_by_index():
    reversed_data = D[::-1]
    assert_allclose(
        jaxols.infer(reversed_data.x, reversed_data.y, cov=Cluster(D.g)).stderr,
        CLUSTERED_STDERR,
        rtol=1e-6,
    )
    assert_array_equal(Cluster(D.g, reversed_data.g).codes[1], D.g)
    assert_allclose(jaxols.grouped(D.x, D.y, reversed_data.g).coef[:, 0], [2, 3, 0], atol=1e-6)
    errors = [jaxols.ridge_path(D.x, D.y, [0], folds=g).cv_error for g in (reversed_data.g, [*D.g])]
    assert_array_equal(*errors)


def test_plots_match_rows_by_their_index():
    plt.switch_backend("agg")
    ax = plot.fit(D.x, D.y[::-1], cov=Cluster(D.g[::-1]))
    assert ax.get_legend_handles_labels()[1][0] == "y = 0.8 x + 1.4"
    band = plot.fit(D.x, D.y, cov=Cluster([*D.g])).collections[1].get_paths()[0].vertices
    assert_allclose(ax.collections[1].get_paths()[0].vertices, band)
    plt.close("all")


FITS = {
    "fit": lambda X: jaxols.fit(X, PLANE_Y),
    "infer": lambda X: jaxols.infer(X, PLANE_Y).fit,
    "ridge_path": lambda X: jaxols.ridge_path(X, PLANE_Y, [0]).best(),
    "Moments": lambda X: Moments.of(X, PLANE_Y).decay(0.5).merge(Moments.of(X, PLANE_Y)).fit(),
    "fit_stream": lambda X: jaxols.fit_stream([(X, PLANE_Y)]),
    "rolling": lambda X: jax.tree.map(lambda a: a[-1], jaxols.rolling(X, PLANE_Y, 5)),
    "grouped": lambda X: jaxols.grouped(X, PLANE_Y, [0] * 5),
}


@pytest.mark.parametrize("entry", FITS)
def test_a_result_matches_columns_by_their_labels(entry):
    for table in (TABLE, pl.from_pandas(TABLE)):
        fit = FITS[entry](table)
        for new_row in (
            pd.DataFrame(NEW_ROW),
            pl.DataFrame(NEW_ROW),
            pa.table(NEW_ROW),
            pd.DataFrame(NEW_ROW).iloc[0],
        ):
            assert_allclose(fit.predict(new_row), 21, rtol=1e-5)
        assert_allclose(fit.predict(pd.DataFrame(NEW_ROW | {"note": ["text"]})), 21, rtol=1e-5)
        assert_allclose(fit.predict([5, 1]), 21, rtol=1e-5)
        with pytest.raises(ValueError, match=r"columns \['u', 'v'\], but it has no 'v'.*to_numpy"):
            fit.predict(pd.DataFrame({"u": [5], "w": [1]}))


def test_chunks_and_summaries_with_columns_in_another_order():
    swapped = TABLE[["v", "u"]]
    fit = jaxols.fit_stream([(TABLE[:2], PLANE_Y[:2]), (swapped[2:], PLANE_Y[2:])])
    assert_allclose(fit.coef, [2, 10], rtol=1e-5)
    with pytest.raises(ValueError, match="Column 0 of X is 'u' here, but 'v' in other"):
        Moments.of(TABLE, PLANE_Y).merge(Moments.of(swapped, PLANE_Y))
    with pytest.raises(ValueError, match="Column 0 of X is 'v' here, but 'u' in init"):
        jaxols.descent_path(swapped, PLANE_Y, 1, init=fit)


def test_targets_penalties_coefficients_and_restrictions_are_matched_by_label():
    targets = pd.DataFrame({"a": PLANE_Y, "b": -PLANE_Y})
    assert_allclose(jaxols.fit(TABLE, targets).residuals(TABLE, targets[["b", "a"]]), 0, atol=1e-4)
    ridge = pd.Series({"v": 1e12, "u": 0})
    for fit in (jaxols.fit(TABLE, D.y, ridge=ridge), Moments.of(TABLE, D.y).fit(ridge=ridge)):
        assert_allclose(fit.coef, [0.8, 0], atol=1e-6)
    assert jaxols.squared_error(pd.Series({"v": 10, "u": 2}), TABLE, PLANE_Y, intercept=1) == 0
    result = jaxols.infer(TABLE, D.y)
    by_label = result.wald(pd.DataFrame({"v": [1], "u": [0], "intercept": [0]}))
    assert_allclose(by_label.pvalue, result.pvalues[2], rtol=1e-5)
    assert_array_equal(result.mean_interval(pd.DataFrame(NEW_ROW)), result.mean_interval([[5, 1]]))
    assert "\nv  " in str(result.summary())


def test_new_labels_do_not_recompile(caplog):
    def infer_and_predict(table):
        return jaxols.infer(table, D.y).pvalues, Moments.of(table, D.y).fit().predict(table)

    infer_and_predict(TABLE)
    with jax.log_compiles():
        infer_and_predict(TABLE.set_axis(["a", "b"], axis=1))
    assert not caplog.records


LARGE_IDS = [2**60, 2**60, 2**60 + 2, 2**60 + 2, 2**60 + 1, None]


@pytest.mark.parametrize(
    "labels",
    [
        LARGE_IDS,
        pl.Series(LARGE_IDS),
        pa.array(LARGE_IDS),
        pd.Series(LARGE_IDS, dtype="Int64"),
        pd.Series(LARGE_IDS, dtype="int64[pyarrow]"),
        pd.Series(LARGE_IDS, dtype=object),
        pd.Series(LARGE_IDS, dtype="Int64").astype("category"),
        np.ma.masked_equal([*LARGE_IDS[:5], 0], 0),
        pd.Series([*"aaccb", None]),
        pl.Series([*"aaccb", None], dtype=pl.Categorical),
        pd.to_datetime(pd.Series(["2020", "2020", "2022", "2022", "2021", None])),
        [(0, 1), (0, 1), (1, 0), (1, 0), (0, 2), None],
    ],
    ids=lambda labels: f"{type(labels).__name__} {getattr(labels, 'dtype', '')}",
)
def test_labels_of_any_kind_stay_distinct_and_are_numbered_in_sorted_order(labels):
    assert_array_equal(encode_labels("labels", labels).codes, [0, 0, 2, 2, 1, MISSING])


def test_long_identifiers_do_not_merge_clusters():
    cov, weights = Cluster(pl.Series(LARGE_IDS)), np.arange(6) < 5
    result = jaxols.infer([*D.x, 9], [*D.y, 9], weights=weights, cov=cov)
    assert_allclose(result.stderr, CLUSTERED_STDERR, rtol=1e-6)


def test_groups_may_be_strings_and_integer_groups_index_the_result():
    assert_allclose(jaxols.grouped(D.x, D.y, [*"bbaac"]).coef[:, 0], [3, 2, 0], atol=1e-6)
    fits = jaxols.grouped(D.x, D.y, [2, 2, 0, 0, np.nan], weights=[1.0, 1, 1, 1, 0])
    assert_allclose(fits.coef[:, 0], [3, 0, 2], atol=1e-6)


@pytest.mark.parametrize("other", ["north ", "NORTH", "Ｎorth"])
def test_labels_that_differ_only_in_form_are_reported_unless_they_are_categorical(other):
    labels = pd.Series(["North", "North", other, "South", "South"])
    with pytest.warns(UserWarning, match="differ only in case") as caught:
        Cluster(labels)
    assert all(repr(label) in str(caught[0].message) for label in ("North", other))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="groups has the labels"):
        jaxols.grouped(D.x, D.y, labels)
    with warnings.catch_warnings(action="error"):
        Cluster(labels.astype("category")), Cluster(pl.Series(labels, dtype=pl.Categorical))
