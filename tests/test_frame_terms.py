"""Edge cases of tables and formulas. Most make one or two columns, to share compiled code."""

import threading
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxols
from jaxols.frame import ols

pytestmark = pytest.mark.slow

D = pd.DataFrame({"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 5, 4], "g": [0, 0, 1, 1, 2]})
D["b"] = [True, False, True, False, True]
COLUMNS = D.to_dict("list")
CLUSTER_SE = [0.3487119, 0.24]
LEVERAGE = [0.6, 0.3, 0.2, 0.3, 0.6]
IDS = [2**60 + offset for offset in (0, 0, 1000, 1000, 1001)]
WEIGHTS = pd.Series([1.0, 2, 3, 4, 5])

TABLES = {
    "dict": dict,
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "nullable": lambda columns: pd.DataFrame({name: pd.array(a) for name, a in columns.items()}),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "dict of polars": lambda columns: {name: pl.Series(a) for name, a in columns.items()},
    "dict of arrow": lambda columns: {name: pa.array(a) for name, a in columns.items()},
}


@pytest.fixture(params=TABLES)
def table(request):
    return TABLES[request.param]


def append_row(columns, **row):
    return {name: [*values, row.get(name, values[0])] for name, values in columns.items()}


def test_series_are_aligned_by_index():
    outside, other = D.x, D[["x"]]  # noqa: F841
    expected = ols("y ~ x", D, weights=WEIGHTS).params
    assert_allclose(ols("y ~ x", D[::-1], cov=jaxols.Cluster(D.g)).stderr, CLUSTER_SE, rtol=1e-6)
    for term in "x", "outside", "I(outside + 0)", "{other.x}", "I(other['x'])", "other":
        assert_allclose(ols(f"y ~ {term}", D[::-1], weights=WEIGHTS).params, expected)
    data = {"y": D.y[::-1], "x": D.x, "w": WEIGHTS.to_numpy()[::-1]}
    result = ols("y ~ x", data, weights="w")
    assert_allclose(result.params, expected)
    assert_allclose(result.leverage(D[::-1], WEIGHTS), result.leverage(data))
    assert_allclose(result.residuals(data), result.residuals(D)[::-1])


@pytest.mark.parametrize("index", [[0, 0, 1, 1, 2], [5, 6, 7, 8, 9]])
def test_series_whose_labels_do_not_match_are_refused(index):
    data, odd = D.set_axis([2, 1, 1, 0, 0]), WEIGHTS.set_axis(index)
    frame = odd.to_frame("w")
    for call in (
        lambda: ols("y ~ x", data, weights=odd),
        lambda: ols("y ~ x", data, cov=jaxols.Cluster(odd)),
        lambda: ols("y ~ np.log(odd)", data, context={"odd": odd}),
        lambda: ols("y ~ np.log(frame.w)", data, context={"frame": frame}),
        lambda: ols("y ~ x", {"y": data.y, "x": odd}),
        lambda: ols("y ~ x", D).predict_interval(data, weights=odd),
    ):
        with pytest.raises(ValueError, match="Give both the same index"):
            call()
    assert_allclose(ols("y ~ x", data, cov=jaxols.Cluster(data.g)).stderr, CLUSTER_SE, rtol=1e-6)


def test_a_callers_rows_are_not_reused_for_new_data():
    result = ols("y ~ I(outside + 0)", D, context={"outside": D.x})
    assert_allclose(result.predict({"outside": [5]}), [5.4])
    with pytest.raises(ValueError, match="Make it a column of data"):
        result.predict(D[::-1])
    with pytest.raises(ValueError, match="has 5 rows and data has 4"):
        ols("y ~ I(x * outside)", D[1:], context={"outside": D.x})


@pytest.mark.parametrize("term", ["x.map(by_label)", "I(by_place[x.astype(int)] + 0 * D.x.mean())"])
def test_a_lookup_table_may_have_as_many_entries_as_there_are_rows(term):
    context = {"by_label": D.x[::-1], "by_place": np.arange(5.0), "D": D}
    assert_allclose(ols(f"y ~ {term}", D, context=context).predict({"x": [4]}), [4.6])


@pytest.mark.parametrize("name", ["x", "`a b`"])
def test_a_transform_can_be_used_twice_in_one_term(name):
    result = ols(f"y ~ x + I(center({name}) * center({name}))", D.assign(**{"a b": D.x}))
    assert_allclose(result.predict({"x": 5, "a b": 5}), [4.4])


@pytest.mark.parametrize(
    "term",
    ["x - np.mean(x)", "(x - x.mean()) / x.std()", "x / max(x)", "x - np.quantile(x, [0, 1])[1]"],
)
def test_statistics_are_those_of_the_fitted_rows(term):
    result = ols(f"y ~ I({term})", append_row(COLUMNS, x=99, y=None))
    assert_allclose(result.params, ols(f"y ~ I({term})", D).params)
    assert_allclose(result.predict({"x": [3, 4]}), [3.8, 4.6])
    assert_allclose(result.predict({"x": 3}), [3.8])


def test_a_missing_value_in_new_data_is_filled_with_the_fitted_mean():
    assert_allclose(ols("y ~ {x.fillna(x.mean())}", D).predict({"x": [None, 4]}), [3, 4.6])


@pytest.mark.parametrize(
    "term",
    [
        "x.rank()",
        "x.cumsum()",
        "np.arange(len(x))",
        "I(x / len(x))",
        "demeaned(x)",
        "capped(x)",
        "center(demeaned(x))",
        "I(x - x.groupby(g).transform('mean'))",
        "{x.astype('category').cat.codes}",
        "I(np.c_[x, x**2] - np.c_[x, x**2].mean(0))",
        "pd.qcut(x, 2)",
        "pd.cut(x, 2)",
    ],
)
def test_other_terms_that_depend_on_the_other_rows_refuse_new_ones(term):
    context = {"demeaned": lambda x: x - x.mean(), "pd": pd}
    context["capped"] = lambda x: x.clip(upper=x.quantile(0.9))
    result = ols(f"y ~ {term}", D, context=context)
    assert_allclose(np.sum(result.residuals(pl.from_pandas(D)) ** 2), result.fit.rss)
    for rows in D[3:], D[4:], D.assign(x=D.x + 1):
        with pytest.raises(ValueError, match=r"depends on the other rows.*Compute it as a column"):
            result.predict(rows)


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("lag(x)", lambda d: d.x.shift()),
        ("x.diff()", lambda d: d.x.diff()),
        ("{x.rolling(2).mean()}", lambda d: d.x.rolling(2).mean()),
        ("{x.groupby(g).shift()}", lambda d: d.x.groupby(d.g).shift()),
        ("center(lag(x))", lambda d: d.x.shift()),
        ("lag(center(x))", lambda d: d.x.shift()),
        ("previous(x)", lambda d: d.x.shift()),
        ("I(lag(x) > 0)", lambda d: np.sign(d.x.shift())),
    ],
)
def test_window_terms_include_the_dropped_rows(rng, term, column):
    data = pd.DataFrame({"x": rng.normal(size=20), "y": rng.normal(size=20), "g": [0, 1] * 10})
    data.loc[7, "y"] = np.nan
    result = ols(f"y ~ {term}", data, context={"previous": lambda x: x.shift()})
    expected = ols("y ~ z", data.assign(z=column))
    assert_allclose(result.predict(data[5:]), expected.predict(data[5:].assign(z=column)))


@pytest.mark.parametrize("terms", ["x + x**2", "x^2", "(x)**2 + g", "x*x", "g:x:x", "I(x^2)"])
def test_a_power_that_formula_syntax_would_ignore_is_refused(terms):
    with pytest.raises(ValueError, match=r"I\(x\*\*2\)|write \*\*"):
        ols(f"y ~ {terms}", D)


def test_a_power_of_a_sum_makes_interactions():
    assert ols("y ~ (x + g)**2 - x:g", D).names == ["Intercept", "x", "g"]


@pytest.mark.parametrize("response", ["center(y)", "Q('y')", "{y.abs()}", "scale(`y`)"])
def test_a_dot_leaves_out_the_response(response):
    assert ols(f"{response} ~ .", D[["x", "y"]]).fit.r2 == pytest.approx(0.64)


@pytest.mark.parametrize("formula", ["y ~ x + y", "y ~ x * Q('y')"])
def test_the_response_is_refused_as_a_term(formula):
    with pytest.raises(ValueError, match="would explain itself"):
        ols(formula, D)


@pytest.mark.parametrize("symbol", "-*/")
def test_bare_arithmetic_in_the_response_is_refused(symbol):
    with pytest.raises(ValueError, match="does no arithmetic"):
        ols(f"y {symbol} x ~ g", D)


@pytest.mark.parametrize("name", [0, 1, "1", 2.5])
def test_a_column_may_be_named_by_a_number(name):
    data = D[["x", "y"]].rename(columns={"x": name})
    for formula in "y ~ .", f"y ~ `{name}`", f"y ~ (`{name}`)":
        result = ols(formula, data)
        assert result.names == ["Intercept", str(name)]
        assert_allclose(result.params, [1.4, 0.8])
        assert_allclose(result.predict({name: 5}), [5.4])
        assert_allclose(result.wald(f"`{name}` = 1").fvalue, 1 / 3)


def test_long_identifiers_stay_distinct(table):
    data = table(append_row(COLUMNS | {"id": IDS}, id=None))
    assert_allclose(ols("y ~ x", data, cov=jaxols.Cluster("id")).stderr, CLUSTER_SE, rtol=1e-6)
    assert_allclose(
        ols("y ~ x", data, cov=jaxols.Cluster(data["id"])).stderr, CLUSTER_SE, rtol=1e-6
    )
    result = ols("y ~ C(id)", data)
    assert result.names[1:] == [f"C(id)[T.{IDS[2]}]", f"C(id)[T.{IDS[4]}]"]
    assert_allclose(result.predict(data), [2, 2, 3.5, 3.5, 4, np.nan])
    assert_allclose(ols(f"y ~ I(id == {IDS[4]})", data).params, [2.75, 1.25])
    assert_allclose(ols("y ~ I(id % 2)", data).params, [2.75, 1.25])
    as_category = ols("y ~ id", D.assign(id=pd.Categorical(IDS)))
    assert_allclose(as_category.predict(data), result.predict(data))
    with pytest.raises(ValueError, match="is a float"):
        result.predict({"id": [float(IDS[0])]})


@pytest.mark.parametrize("term", ["C(b)", "b", "I(~b)", "I(b + b)", "I(b & b)", "C(~b)"])
def test_booleans_may_change_their_dtype(table, term):
    expected = [7 / 3, 4, np.nan]
    for data in D, table(append_row(COLUMNS, b=None)):
        result = ols(f"y ~ {term}", data)
        assert_allclose(result.predict(table({"b": [True, False, None]})), expected)
        assert_allclose(result.predict(table({"b": [1, 0, None]})), expected)
        assert_allclose(result.predict(D)[:2], expected[:2])


@pytest.mark.parametrize("term", ["g", "C(g)"])
def test_categories_and_integers_are_the_same_labels(table, term):
    result = ols(f"y ~ {term}", D.astype({"g": "category"}))
    assert_allclose(result.predict(table({"g": [2, 0, None]})), [4, 2, np.nan])
    assert_allclose(result.predict(table({"g": [2.0]})), [4])
    result = ols(f"y ~ {term}", table(COLUMNS))
    assert_allclose(result.predict({"g": pd.Categorical(D.g, [2, 1, 0])}), result.predict(D))


def test_dates_and_timestamps_are_the_same_labels(table):
    days = pd.to_datetime(D.g, unit="D")
    result = ols("y ~ C(day)", D.assign(day=days))
    assert_allclose(result.predict(table({"day": days.dt.date.tolist()})), [2, 2, 3.5, 3.5, 4])


@pytest.mark.parametrize("term", ["{g.cat.codes}", "I(g > 'low')"])
def test_expressions_use_the_fitted_order_of_categories(term):
    data = D.assign(g=pd.Categorical.from_codes(D.g, ["low", "mid", "high"], ordered=True))
    result = ols(f"y ~ {term}", data)
    assert_allclose(result.predict({"g": ["high", "low"]}), result.predict(data)[[4, 0]])


def test_a_prediction_that_the_data_do_not_identify_is_nan():
    data = {"a": [*"ppppqq"], "b": [*"uuvvuu"], "y": [1, 3, 2, 5, 4, 6]}
    new_data = {"a": [*"pqq"], "b": [*"vuv"], "y": [0, 0, 0]}
    for formula in "y ~ a * b", "y ~ C(a, Treatment('q')) * b":
        result = ols(formula, data)
        assert_allclose(result.predict(new_data), [3.5, 5, np.nan])
        assert_allclose(result.residuals(new_data), [-3.5, -5, np.nan])


def test_methods_reuse_the_fitted_weights_column():
    data, unweighted = D.assign(w=0.1), ols("y ~ x", D)
    result = ols("y ~ x", data, weights="w")
    assert_allclose(result.leverage(data), LEVERAGE)
    assert_allclose(result.cooks_distance(data), unweighted.cooks_distance(D))
    assert_allclose(result.predict_interval(data), unweighted.predict_interval(D))
    assert_allclose(result.predict_interval(D), result.predict_interval(data, weights=1))
    with pytest.raises(ValueError, match="weights uses 'w'"):
        result.leverage(D)
    result = ols("y ~ x", data, weights=data.w)
    for method in result.leverage, result.cooks_distance:
        with pytest.raises(ValueError, match="Pass the same weights"):
            method(data)


def test_rows_that_the_fit_did_not_use_have_no_leverage():
    data = append_row(append_row(COLUMNS | {"w": [1] * 5}, g=None), w=0)
    result = ols("y ~ x", data, weights="w", cov=jaxols.Cluster("g"))
    assert_allclose(result.leverage(data), [*LEVERAGE, np.nan, 0])


@pytest.mark.parametrize("terms", ["C(g) + x", "p + q + x", "two + x + p"])
@pytest.mark.parametrize("cov", [jaxols.Classical(), jaxols.HC(1)])
def test_an_implicit_constant_centres_r2_and_f(rng, terms, cov):
    data = pd.DataFrame(rng.uniform(1, 2, (30, 4)), columns=[*"xypw"])
    data = data.assign(g=[0, 1] * 15, q=3 - data.p, two=2)
    result = ols(f"y ~ 0 + {terms}", data, weights="w", cov=cov)
    cov_type = "HC1" if isinstance(cov, jaxols.HC) else "nonrobust"
    equivalent_terms = terms if "g" in terms else "x + p"
    expected = smf.wls(f"y ~ {equivalent_terms}", data, weights=data.w).fit(cov_type=cov_type)
    actual = result.fit.r2, result.r2_adjusted, result.fvalue, result.f_pvalue
    assert_allclose(
        actual, [expected.rsquared, expected.rsquared_adj, expected.fvalue, expected.f_pvalue]
    )
    summary = str(result.summary())
    assert "F(2, 27)" in summary and f"{expected.rsquared:.5g}" in summary
    assert "uncentred" not in summary


@pytest.mark.parametrize("offset", [0, 1e8])
def test_without_a_constant_r2_stays_uncentred(offset):
    data = D.assign(x=D.x + offset)
    result = ols("y ~ 0 + x", data)
    assert_allclose(result.fit.r2, (data.x @ data.y) ** 2 / (data.x @ data.x) / 55)
    assert "uncentred" in str(result.summary())


@pytest.mark.parametrize("cause", [{"y": None}, {"w": None}, {"w": 0}, {"y": -1}])
@pytest.mark.parametrize(
    "term", ["bs(x, df=3)", "scale(x)", "poly(x, 2)", "C(x // 3)", "pd.cut(x, 2)", "x.rank()"]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_row_that_is_not_used_changes_nothing(term, cause):
    columns, formula = COLUMNS | {"w": [1] * 5}, f"np.sqrt(y) ~ {term}"
    result = ols(formula, append_row(columns, x=99, **cause), weights="w")
    expected = ols(formula, D)
    assert (result.names, result.dropped) == (expected.names, cause != {"w": 0})
    assert_allclose(result.params, expected.params)
    assert_allclose(result.leverage(append_row(columns, x=99, **cause))[:5], expected.leverage(D))


def test_a_level_whose_rows_have_zero_weight_predicts_nan():
    data = append_row(COLUMNS | {"w": [1] * 5}, g=-1, w=0)
    assert_allclose(ols("y ~ C(g)", data, weights="w").predict(data), [2, 2, 3.5, 3.5, 4, np.nan])


@pytest.mark.parametrize(
    "term",
    [
        "np.where(x > 1, 'a', 'b')",
        "np.select([x > 1], ['a'], 'b')",
        "pd.cut(x, [-1, 1, 9])",
        "{['a' if v > 1 else 'b' for v in x]}",
        "x.map(lambda v: v > 1)",
        "C(x.gt(1).astype('string'))",
        "hashed(x > 1, levels=7)",
    ],
)
def test_row_wise_categorical_terms_predict_new_data(term):
    result = ols(f"y ~ {term}", append_row(COLUMNS, y=None))
    assert_allclose(result.predict({"x": [4, 0]}), [11 / 3, 2])


def test_exp10_is_a_power_of_ten():
    assert_allclose(ols("y ~ exp10(x)", D).params, ols("y ~ I(10**x)", D).params)


def test_an_unseen_category_is_an_error_whatever_other_threads_do():
    def disarming(values):
        """Reset the warning filters, as another thread would on leaving `catch_warnings`."""
        thread = threading.Thread(target=warnings.simplefilter, args=["ignore"])
        thread.start()
        thread.join()
        return values

    result = ols("y ~ C(disarming(g))", D)
    with warnings.catch_warnings(), pytest.raises(ValueError, match=r"Column 'g' .* know: 7"):
        result.predict({"g": [7]})


@pytest.mark.parametrize("terms", ["C(many)", "C(a):C(b)", "C(a) * C(b)"])
def test_a_design_with_too_many_columns_is_refused(terms):
    rows = np.arange(100_000)
    data = {"y": rows, "many": rows // 2, "a": rows % 300, "b": rows % 301}
    with pytest.raises(ValueError, match="The limit is 10,000 columns"):
        ols(f"y ~ {terms}", data)


def test_a_design_that_would_not_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 2**10)
    rows = np.arange(10_000)
    with pytest.raises(ValueError, match="a third of this machine's memory"):
        ols("y ~ C(g)", {"y": rows, "g": rows % 100})
