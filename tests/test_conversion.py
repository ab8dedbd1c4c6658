"""Arrays and tables of other libraries give the fit of their numbers, in every entry point."""

import datetime
import importlib.util
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
lazy import torch

import jaxols
from jaxols import Moments, plot
from jaxols._model.conversion import as_numbers
from jaxols.frame import ols
from jaxols.sklearn import KernelRidge, LassoCV, Ridge

pytestmark = pytest.mark.slow

X, Y = np.float32([[0], [1], [2], [3], [4]]), np.float32([1, 3, 2, 5, 4])
ONES = np.ones(5, np.float32)
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


class ArrayWrapper:
    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return jnp.asarray(self.array)


CONTAINERS = [
    pytest.param(ArrayWrapper, id="__jax_array__"),
    pytest.param(lambda a: a.astype(">f4"), id="big-endian"),
    pytest.param(lambda a: jnp.asarray(a, jnp.bfloat16), id="bfloat16"),
    pytest.param(lambda a: torch.tensor(a, requires_grad=True), id="torch", marks=needs_torch),
    pytest.param(lambda a: torch.tensor(a).bfloat16(), id="torch bfloat16", marks=needs_torch),
]


@pytest.mark.parametrize("wrap", CONTAINERS)
def test_every_entry_point_reads_the_numbers(wrap):
    rows, y, weights, zero = map(wrap, (X, Y, ONES, np.zeros(1, np.float32)))
    fit = jaxols.fit(rows, y, weights=weights, ridge=zero)
    slopes = [
        fit.coef,
        jaxols.fit_stream([(rows, y, weights)]).coef,
        jaxols.grouped(rows, y, wrap(0 * ONES)).coef,
        Ridge(0).fit(rows, y, weights).coef_,
        ols("y ~ x", {"x": wrap(X[:, 0]), "y": y}, weights=weights).params[1],
    ]
    assert_allclose([np.ravel(slope)[0] for slope in slopes], 0.8, rtol=1e-6)
    assert_allclose(fit.score(rows, y, weights), 0.64, rtol=1e-5)
    assert_allclose(Ridge(0).fit(rows, y).score(rows, y), 0.64, rtol=1e-5)
    assert_allclose(KernelRidge(alpha=2).fit(rows, y).predict(rows), X[:, 0] * 38 / 32, atol=1e-5)
    assert_array_equal(plot.fit(rows, y).collections[0].get_offsets(), np.c_[X, Y])
    plt.close("all")


@needs_torch
def test_torch_input_works_with_array_api_dispatch(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    rows, y = torch.tensor(X), torch.tensor(Y)
    with sys.modules["sklearn"].config_context(array_api_dispatch=True):
        for estimator in Ridge(0), LassoCV(alphas=[0], cv=2):
            assert_allclose(estimator.fit(rows, y).score(rows, y), 0.64, rtol=1e-5)


@pytest.mark.parametrize("name", ["num_rows", "todense", "_score_of", "is_fully_addressable"])
def test_a_column_is_never_mistaken_for_an_attribute(name):
    table = pd.DataFrame({name: X[:, 0], "other": [3.0, 1, 4, 1, 5]})
    y = 2 * table[name] + 10 * table.other
    fit = jaxols.fit(table, y)
    assert_allclose(fit.predict(table.iloc[:, ::-1]), y, rtol=1e-5)
    assert_allclose(fit.score(table.iloc[:, ::-1], y), 1, rtol=1e-5)


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "make_value",
    [
        lambda i: datetime.datetime(2020, 1, 1 + i),
        lambda i: datetime.datetime(2020, 1, 1 + i, tzinfo=datetime.UTC),
        lambda i: datetime.date(2020, 1, 1 + i),
        datetime.timedelta,
        datetime.time,
    ],
    ids=["datetime", "time zone", "date", "duration", "time"],
)
def test_dates_beside_numbers_are_refused(make_table, make_value):
    table = make_table({"x": X[:, 0], "when": [*map(make_value, range(5))]})
    with pytest.raises(TypeError, match=r"\(column 'when'\) holds dates or durations"):
        Moments.of(table, Y)


@pytest.mark.parametrize("kind", ["boolean column", "Float64", "float64[pyarrow]"])
def test_mixed_tables_convert_with_no_call_for_each_entry(rng, kind):
    numbers = rng.normal(size=(5000, 4))
    numbers[:, 3] = numbers[:, 3] > 0
    numbers[7, 1] = np.nan
    table = pd.DataFrame(numbers).astype({3: bool} if kind == "boolean column" else kind)
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        actual = as_numbers("X", table)
    finally:
        sys.setprofile(None)
    assert_array_equal(actual, numbers, strict=True)
    assert len(calls) < len(table)


def test_the_error_for_a_callable_says_to_pass_its_result():
    with pytest.raises(TypeError, match=r"X must be an array .* callable .* pass its result"):
        jaxols.fit(lambda v: v, Y)
