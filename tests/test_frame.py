"""Most formulas here make three columns, so that they share their compiled code."""

import decimal
import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols.frame import ols

N = 90


@pytest.fixture
def df(rng):
    data = pd.DataFrame({"x": rng.normal(size=N), "z": rng.uniform(1, 5, N)})
    data["g"], data["h"] = rng.choice(["b", "a", "c"], N), rng.choice(["no", "yes"], N)
    data["year"], data["firm"] = rng.integers(2020, 2023, N), rng.choice(list("ABCDEFGHIJ"), N)
    data["w"] = rng.uniform(0.5, 2, N)
    data["y"] = 1 + 2 * data.x + (data.g == "b") + rng.normal(size=N)
    return data


@pytest.fixture(params=["pandas", "polars"])
def kind(request):
    return pl.from_pandas if request.param == "polars" else lambda data: data


def mask_entries(df, **rows):
    return df.assign(**{name: df[name].mask(df.index.isin(index)) for name, index in rows.items()})


def assert_same_fit(result, expected):
    assert result.nobs == expected.nobs
    assert_allclose(result.params, expected.params, rtol=1e-9)
    assert_allclose(result.stderr, expected.stderr, rtol=1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + g",
        "y ~ x + C(year)",
        "y ~ x * h",
        "y ~ x:C(g)",
        "y ~ x + C(g, Treatment('c'))",
        "y ~ x + C(g, Sum)",
        "np.log(z) ~ x + I(x**2) + center(w)",
    ],
)
def test_matches_statsmodels(df, kind, formula):
    result, expected = ols(formula, kind(df), weights="w"), smf.wls(formula, df, weights=df.w).fit()
    # jaxols and statsmodels order their terms differently.
    order = [np.abs(expected.params.to_numpy() - value).argmin() for value in result.params]
    assert sorted(order) == [0, 1, 2, 3]
    assert_allclose(result.params, expected.params.iloc[order], rtol=1e-10)
    assert_allclose(result.pvalues, expected.pvalues.iloc[order], rtol=1e-8)
    assert_allclose(result.predict(kind(df[:5])), expected.predict(df[:5]), rtol=1e-10)


def test_members_stay_float64_with_x64_off_and_through_a_pickle(df):
    result = pickle.loads(pickle.dumps(ols("y ~ np.log(z) + x + center(w)", df))).check()
    expected = smf.ols(result.formula, df).fit()
    influence, predicted = expected.get_influence(), expected.get_prediction(df)
    X, y = result.matrices(df)
    assert result.names == list(expected.params.index) and not jax.config.jax_enable_x64
    for actual, expected_value in [
        (result.stderr * 1, expected.bse),
        (result.covariance, expected.cov_params()),
        (result.conf_int(0.9), expected.conf_int(0.1)),
        (result.fvalue, expected.fvalue),
        (result.aic, expected.aic),
        (result.fit.r2, expected.rsquared),
        (result.fit.residuals(X, y), expected.resid),
        (result.residuals(df), expected.resid),
        (result.mean_interval(df), predicted.conf_int()),
        (result.predict_interval(df), predicted.conf_int(obs=True)),
        (result.leverage(df), influence.hat_matrix_diag),
        (result.cooks_distance(df), influence.cooks_distance[0]),
        (result.wald("x = 2").pvalue, expected.f_test("x = 2").pvalue),
        (result.table().loc["x", "t"], expected.tvalues["x"]),
    ]:
        assert isinstance(actual, np.ndarray | np.float64) and actual.dtype == np.float64
        assert_allclose(actual, expected_value, rtol=1e-9)
    with pytest.raises(ValueError, match="linear equations in"):
        result.wald("q = 0")


@pytest.mark.parametrize("by_name", [True, False])
def test_incomplete_rows_are_dropped_from_the_design_weights_and_clusters(df, kind, by_name):
    data = mask_entries(df, y=[0], x=[0, 7], g=[11], w=[20], firm=[30, 31], z=[40])
    weights, firm = ("w", "firm") if by_name else (data.w.to_numpy(), data.firm)
    result = ols("y ~ x + g", kind(data), weights=weights, cov=jaxols.Cluster(firm))
    rows = data.drop(columns="z").dropna()
    groups = {"groups": pd.factorize(rows.firm)[0]}
    expected = smf.wls("y ~ x + g", rows, weights=rows.w).fit(cov_type="cluster", cov_kwds=groups)
    assert_allclose(result.stderr, expected.bse[result.names], rtol=1e-10)
    assert (result.nobs, result.dropped, result.test_dof) == (N - 6, 6, 9)
    assert "Dropped 6 of 90 rows for missing values (y: 1, x: 2, g: 1," in str(result.summary())


def test_two_way_clusters_are_named_by_column(df):
    result = ols("y ~ x + g", df, cov=jaxols.Cluster("firm", "year"))
    groups = {"groups": np.c_[pd.factorize(df.firm)[0], df.year]}
    expected = smf.ols("y ~ x + g", df).fit(cov_type="cluster", cov_kwds=groups)
    assert_allclose(result.covariance, expected.cov_params().loc[result.names, result.names])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ center(x) + scale(z) + w",
        "y ~ poly(x, 3)",
        "y ~ bs(x, df=3)",
        "y ~ I(x > 0) + g",
        "y ~ C(np.where(x > 0, 'up', 'down')) + g",
        "y ~ cr(x, df=3, constraints='center')",
        "y ~ x + C(year)",
    ],
)
def test_missing_values_give_the_fit_to_the_complete_rows(df, kind, formula):
    data = mask_entries(df.astype({"year": "Int64"}), x=[3, 4], y=[9])
    data.loc[3, "year"] = pd.NA
    result, expected = ols(formula, kind(data)), ols(formula, df.drop([3, 4, 9]))
    assert_same_fit(result, expected)
    assert result.names == expected.names


def test_terms_that_handle_missing_values_keep_their_rows(df):
    data = mask_entries(df, x=[3, 4], y=[9])
    expected = data.assign(a=data.x.fillna(0), b=data.x.isna(), c=data.y.shift(1))
    result = ols("y ~ {x.fillna(0)} + {x.isna()} + lag(y)", data)
    assert_same_fit(result, ols("y ~ a + b + c", expected))
    assert "(y: 1, a term is NaN: 2)" in " ".join(str(result.summary()).split())


def test_levels_without_rows_get_no_parameter_and_the_rest_keep_their_order(df):
    data = df.assign(g=pd.Categorical(df.g, ["unused", "c", "gone", "b", "a"]))
    data.loc[0, ["g", "x"]] = "gone", np.nan
    enum = pl.from_pandas(data).cast({"g": pl.Enum(list(data.g.cat.categories))})
    for table in data, enum:
        assert ols("y ~ x + g", table).names == ["Intercept", "x", "g[T.b]", "g[T.a]"]


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype(object),
        lambda d: d.astype({"g": "category"}),
        lambda d: d.assign(x=[None if v != v else decimal.Decimal(v) for v in d.x]),
        lambda d: d.set_axis([0] * N),
        lambda d: d.set_index(["firm", "year"]),
        lambda d: d.to_dict("list"),
        lambda d: d.to_records(),
        lambda d: pl.from_pandas(d, nan_to_null=False),
        lambda d: pl.from_pandas(d).cast({"g": pl.Categorical}),
        lambda d: pl.from_pandas(d).to_arrow(),
    ],
)
def test_how_a_table_is_stored_does_not_matter(df, change):
    data = mask_entries(df, x=[3], g=[5])
    assert_same_fit(ols("y ~ x + g", change(data)), ols("y ~ x + g", df.drop([3, 5])))


def test_integers_do_not_overflow(df):
    data = df.assign(k=(df.z * 25).astype(np.int8), big=(df.w * 1e10).astype(np.int64))
    formula = "y ~ k + I(k**2) + I(big**2)"
    assert_same_fit(ols(formula, data), ols(formula, data.astype({"k": float, "big": float})))


def test_column_names_need_not_be_identifiers(df, kind):
    names = {"y": "net pay (€)", "x": "Sepal.Length", "z": "class", "w": "2nd", "h": "C"}
    data = kind(df.rename(columns=names).assign(**{"a b": df.h}))
    expected = ols("y ~ x + np.log(z) + w", df)
    result = ols("`net pay (€)` ~ Sepal.Length + np.log(`class`) + `2nd`", data)
    assert_same_fit(result, expected)
    assert_allclose(result.predict(data), expected.predict(df))
    assert_same_fit(ols("`2nd` ~ class * C(`a b`)", data), ols("w ~ z * h", df))


def test_transforms_tell_apart_names_that_differ_only_in_punctuation(df):
    data = df.rename(columns={"x": "a b", "z": "a-b", "w": "a_b"})
    result = ols("y ~ center(`a b`) + scale(`a-b`) + center(a_b)", data)
    expected = ols("y ~ center(x) + scale(z) + center(w)", df)
    assert_same_fit(result, expected)
    assert_allclose(result.predict(data[:3]), expected.predict(df)[:3])


def test_a_dot_is_every_other_column(df):
    assert_same_fit(ols("y ~ .", df[["x", "y", "g"]]), ols("y ~ x + g", df))


def test_formulas_see_the_callers_variables_and_keep_them_for_predictions(df):
    def fit_with_locals():
        power, outside, I = 3, df.w[::-1], np.eye(2)  # noqa: E741, F841

        def half(values):
            return values / 2

        return ols("y ~ I(x**power) + half(z) + outside", df)

    result = fit_with_locals()
    expected = ols("y ~ I(x**k) + I(z / 2) + w", df, context={"k": 3})
    assert_same_fit(result, expected)
    assert_allclose(result.predict(df.assign(outside=df.w)), expected.predict(df))


def test_predictions_reuse_the_encoding_and_are_nan_for_incomplete_rows(df, kind):
    result = ols("y ~ scale(x) + g", df)
    new_data = mask_entries(df[df.g == "c"].drop(columns="y").reset_index(drop=True), x=[1], g=[2])
    expected = result.predict(df)[df.g == "c"]
    expected[1:3] = np.nan
    assert_allclose(result.predict(kind(new_data)), expected)
    assert_array_equal(result.predict(kind(new_data[1:3])), [np.nan] * 2)
    assert_allclose(result.predict({"x": new_data.x[0], "g": "c"}), expected[:1])
    assert result.predict(kind(new_data[:0])).shape == (0,)


def test_several_responses_and_no_intercept(df):
    result = ols("y + z ~ 0 + g", df)
    means = df.groupby("g")[["y", "z"]].mean()
    assert result.names == ["g[a]", "g[b]", "g[c]"]
    assert_allclose(result.params, means)
    assert result.table().loc[("g[b]", "z"), "coef"] == pytest.approx(means.loc["b", "z"])


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ np.log(x)", "y ~ I(x * 2)", "x ~ y"])
@pytest.mark.parametrize("style", ["{:.2f}", "${:,.0f}", "{:.1f} %"])
def test_numbers_stored_as_text_are_named(df, kind, formula, style):
    with pytest.raises(TypeError, match="Column 'x' holds numbers stored as text"):
        ols(formula, kind(df.assign(x=(df.z * 1000).map(style.format))))


def test_the_text_that_blocks_a_conversion_is_shown(df):
    with pytest.raises(TypeError, match=r"Row 4 has 'n/a'"):
        ols("y ~ x", df.assign(x=df.x.astype(object).mask(df.index == 4, "n/a")))
    assert_same_fit(ols("y ~ x + C(year)", df.astype({"year": str})), ols("y ~ x + C(year)", df))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ yaer", {}, "uses 'yaer', but data has no such column. Did you mean 'year'"),
        ("y ~ np.log(Z)", {}, "uses 'Z'.*Did you mean 'z'"),
        ("y ~ scale", {}, "uses 'scale'.*Its columns are"),
        ("y ~ x", {"weights": "wt"}, "weights uses 'wt'"),
        ("y ~ x", {"weights": "x"}, "non-negative, but 'x' is -"),
        ("y ~ x", {"weights": "g"}, "must be numbers, but 'g'"),
        ("y ~ x", {"weights": [1, 2]}, r"weights must be the name of a column or have shape \(90"),
        ("y ~ x", {"cov": jaxols.Cluster("frim")}, "cov uses 'frim'.*Did you mean 'firm'"),
        ("y ~ x", {"cov": "HC3"}, "cov must be"),
        ("g ~ x", {}, "The response 'g' holds text"),
        ("y ~ when", {}, "Column 'when' holds dates"),
        ("y ~ empty", {}, r"No row is complete.*\(empty: 90\)"),
        ("y ~ x + z + I(1 / (year - 2020))", {}, r"I\(1 / \(year - 2020\)\) is inf in row"),
        ("y ~ C(g, levels=['a', 'b'])", {}, "Column 'g' has categories.*'c'"),
        ("y ~ nothing(x)", {}, "nothing"),
        ("y ~ net pay", {}, "backticks"),
        ("y ~ 0", {}, "leaves nothing to estimate"),
        ("x + z", {}, "response ~ terms"),
        ("y ~ x | g", {}, "response ~ terms"),
    ],
)
def test_invalid_formulas_and_options_are_named(df, formula, options, message):
    data = df.assign(when=pd.date_range("2020", periods=N), empty=None)
    with pytest.raises((ValueError, TypeError), match=message):
        ols(formula, data, **options)


def test_unusable_tables_are_refused(df):
    with pytest.raises(TypeError, match="collect"):
        ols("y ~ x", pl.from_pandas(df).lazy())
    with pytest.raises(ValueError, match="more than one column named 'x'"):
        ols("y ~ x", df.rename(columns={"z": "x"}))
    with pytest.raises(ValueError, match="Column 'name' has a different text in every row"):
        ols("y ~ name", {"y": np.arange(5000), "name": [f"p{i}" for i in range(5000)]})


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ x + g", {"g": "d"}, "Column 'g' has categories that the term g does not know: 'd'"),
        ("y ~ x + C(year)", {"year": 1999}, r"Column 'year' .* C\(year\) does not know: 1999\."),
        ("y ~ x + g", {"x": "1.5"}, "Column 'x' held numbers"),
        ("y ~ x + g", {"g": 1}, "Column 'g' held no numbers"),
    ],
)
def test_new_data_that_does_not_fit_the_encoding_is_named(df, kind, formula, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ols(formula, df).predict(kind(df.assign(**change)))


def test_a_column_that_new_data_lacks_is_not_taken_from_the_caller(df):
    x = df.x  # noqa: F841
    with pytest.raises(ValueError, match="uses 'x', but data has no such column"):
        ols("y ~ x + g", df).predict(df.drop(columns="x"))


def test_labels_that_differ_only_in_form_warn_unless_they_are_declared_categories(df, kind):
    df["h"] = df.h.where(df.index > 0, "Yes ")
    with pytest.warns(UserWarning, match=r"'h' has the labels .*'Yes '.*write C\(h\)") as caught:
        ols("y ~ h", kind(df))
    assert "'yes'" in str(caught[0].message)
    with warnings.catch_warnings(action="error"):
        ols("y ~ C(h)", kind(df)), ols("y ~ h", kind(df.astype({"h": "category"})))


def test_the_score_of_a_formula_is_in_float64(df):
    df["y"] += 1.7e9
    result = ols("y ~ x + z", df)
    assert_allclose(result.fit.score(*result.matrices(df)), result.fit.r2, rtol=1e-6)
