"""Each input format gives the correct result, or an error message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import jaxols

pytestmark = pytest.mark.slow

X = np.array([[0, 1], [1, 0], [2, 1], [3, 1], [4, 0]], "f4")
y = X @ np.array([2, -1], "f4") + 3
ONES = np.ones(5, "f4")


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "rows",
    [
        X.tolist(),
        X.astype(np.uint8),
        pd.DataFrame({"a": X[:, 0].astype(int), "b": X[:, 1] > 0}),
        pd.DataFrame(X).astype("Int64"),
        pl.DataFrame(X.astype(float)),
    ],
    ids=["list", "uint8", "pandas", "nullable", "polars"],
)
def test_containers_and_integer_types_give_the_same_fit(rows):
    fit = jaxols.fit(rows, y)
    np.testing.assert_allclose(fit.coef, [2, -1], rtol=1e-6)
    np.testing.assert_allclose(fit.predict(rows), y, rtol=1e-6)
    assert fit.coef.dtype == np.float32


def test_float32_stays_float32_with_x64_on(x64):
    shapes = jax.eval_shape(lambda: jaxols.fit(X, y, weights=np.ones(5), ridge=np.float64(1)))
    assert {a.dtype.name for a in jax.tree.leaves(shapes)} == {"float32", "int32"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"X": X[None]}, ValueError, r"X must .* \(1, 5, 2\).*y has shape \(5,\).*vmap"),
        ({"y": y[:4]}, ValueError, r"y has shape \(4,\) and X has shape \(5, 2\)"),
        ({"weights": ONES[:, None]}, ValueError, r"weights .* \(5, 1\) and X has shape \(5, 2\)"),
        ({"ridge": ONES}, ValueError, r"ridge .* \(5,\) and X has shape \(5, 2\)"),
        ({"X": [[1, 2], [3]]}, ValueError, "X is not rectangular"),
        ({"X": scipy.sparse.csr_array(X)}, TypeError, "X is sparse"),
        ({"X": pd.DataFrame({"a": y, "b": list("vwxyz")})}, TypeError, "column 'b'.* is 'v'"),
        ({"X": np.arange(5).astype("datetime64[D]")}, TypeError, "X holds dates"),
        ({"y": None}, TypeError, "y must be an array"),
        ({"weights": ONES * 1j}, TypeError, "weights must be real"),
        ({"intercept": 1.5}, TypeError, "intercept must be True or False"),
        ({"solver": "qr"}, TypeError, "solver must be an instance"),
        ({"solver": jaxols.QR}, TypeError, "solver must be an instance"),
        ({"X": replace_entry(X, (3, 1), np.inf)}, ValueError, r"X\[3, 1\] is inf.*weight of zero"),
        ({"y": replace_entry(y, 2, np.nan)}, ValueError, r"y\[2\] is nan"),
        ({"y": np.ma.masked_array(y, y == 5)}, ValueError, r"y\[1\] is nan"),
        ({"weights": replace_entry(ONES, 4, -1)}, ValueError, r"weights\[4\] is -1.*non-negative"),
        ({"ridge": np.float32(-0.01)}, ValueError, r"ridge is -0.0.*non-negative"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        jaxols.fit(**{"X": X, "y": y, "weights": ONES, "ridge": np.float32(0)} | change)


@pytest.mark.parametrize("shape", [(5, 2), (3, 7)], ids=["tall", "wide"])
def test_invalid_batch_elements_get_nan_and_do_not_affect_the_others(rng, dtype, shape):
    rows, targets = rng.normal(size=(9, *shape)), rng.normal(size=(9, shape[0]))
    weights, ridge = np.ones_like(targets), np.full(9, 0.5)
    rows[1, 2, 1], rows[2, 0, 0], targets[3, 1], targets[4, 0] = np.inf, np.nan, np.nan, -np.inf
    weights[5, 1], weights[6, 2], ridge[7], ridge[8] = -1, np.inf, -1e-3, np.nan
    fits = jax.vmap(lambda X, y, w, r: jaxols.fit(X, y, weights=w, ridge=r))(
        *(a.astype(dtype) for a in (rows, targets, weights, ridge))
    )
    assert fits.status.tolist() == [jaxols.Status.OK] + [jaxols.Status.INVALID_INPUT] * 8
    assert np.isnan(fits.coef[1:]).all() and np.isnan(fits.intercept[1:]).all()
    A = rows[0] - rows[0].mean(0)
    expected = np.linalg.solve(A.T @ A + 0.5 * np.eye(shape[1]), A.T @ targets[0])
    np.testing.assert_allclose(fits.coef[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"INVALID_INPUT in 8 of 9 members \(1, 2, 3"):
        fits.check()


def test_coefficients_that_overflow_warn():
    with pytest.warns(jaxols.FitWarning, match="INACCURATE"):
        jaxols.fit(X * np.float32(1e-30), y * np.float32(1e30))


def test_methods_name_the_shape_that_is_wrong():
    fit = jaxols.fit(X, y)
    assert fit.predict(X[3]) == pytest.approx(y[3])
    with pytest.raises(ValueError, match=r"X has shape \(2, 5\) and coef has shape \(2,\)"):
        fit.predict(X.T)
    with pytest.raises(ValueError, match=r"y has shape \(5, 1\)"):
        fit.residuals(X, y[:, None])


@pytest.mark.parametrize("rtol", [-1, 1, "tight", np.nan])
def test_an_invalid_rtol_is_refused(rtol):
    with pytest.raises(ValueError, match="rtol"):
        jaxols.NormalEquations(rtol)


def test_debug_nans_does_not_raise_on_singular_data():
    with jax.debug_nans(True):
        fit = jaxols.fit(X[:, [0, 0]], y)
        gradient = jax.grad(lambda X: jaxols.fit(X, y).coef.sum())(jnp.asarray(X[:, [0, 0]]))
        result = jaxols.infer(X[:, [0, 0]], y)
    assert fit.rank == result.fit.rank == 1 and np.isfinite(gradient).all()


def test_squared_error_is_the_objective():
    loss = jaxols.squared_error(
        [1, 1], replace_entry(X, 0, np.nan), y, intercept=2, weights=[0, 1, 2, 1, 1], ridge=[3, 4]
    )
    assert loss == 2**2 + 2 * 1**2 + 2**2 + 5**2 + 7


@pytest.mark.parametrize("kind", [np.longdouble, np.clongdouble])
def test_extended_precision_is_read_as_double(kind):
    np.testing.assert_allclose(jaxols.fit(X.astype(kind), y.astype(kind)).coef, [2, -1], rtol=1e-6)


def test_a_dict_of_columns_gets_a_short_error():
    with pytest.raises(TypeError, match=r"X must be an array .* dict.*dataframe") as error:
        jaxols.fit({"a": list(range(10_000))}, y)
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(
    "call",
    [
        jaxols.fit,
        jaxols.lstsq,
        lambda X, y: jaxols.infer(X, y).fit,
        lambda X, y: jaxols.Moments.of(X, y).merge(jaxols.Moments.of(X, y)).fit(),
        lambda X, y: jax.tree.map(lambda a: np.asarray(a)[-1], jaxols.rolling(X, y, 5)),
    ],
    ids=["fit", "lstsq", "infer", "Moments", "rolling"],
)
def test_rows_on_the_device_need_no_implicit_transfer(call):
    rows = jax.device_put((X, y - 3))
    with jax.transfer_guard_host_to_device("disallow"):
        result = call(*rows)
    coef = result[0] if isinstance(result, tuple) else result.coef
    np.testing.assert_allclose(coef, [2, -1], rtol=1e-5)


@pytest.mark.parametrize("method", ["score", "residuals", "orthogonality"])
def test_a_target_that_float32_cannot_resolve_is_refused_by_the_methods_too(method):
    with pytest.raises(ValueError, match=r"y runs from .* float32 cannot resolve"):
        getattr(jaxols.fit(X, y), method)(X, 1.7e9 + 10 * np.arange(5.0))


@pytest.mark.parametrize("name", ["ridge", "lasso", "bounds"])
def test_a_vector_of_penalties_is_refused_if_it_could_be_for_the_targets(name):
    targets, vector = np.c_[y, -y], np.float32([1, 2])
    with pytest.raises(
        ValueError, match=r"\[:, None\] for one value .*\[None, :\] for each target"
    ):
        jaxols.fit(X, targets, **{name: (None, vector) if name == "bounds" else vector})


def test_a_vector_of_penalties_is_accepted_if_labels_or_equal_entries_disambiguate_it():
    table, targets = pd.DataFrame(X, columns=["a", "b"]), np.c_[y, -y]
    for vector in pd.Series({"b": 2.0, "a": 1.0}), np.ones(2):
        expected = jaxols.fit(X, targets, ridge=np.sort(vector)[:, None]).coef
        np.testing.assert_allclose(jaxols.fit(table, targets, ridge=vector).coef, expected, 1e-6)


UNDERFLOW_CALLS = {
    "fit": jaxols.fit,
    "jit": jax.jit(jaxols.fit),
    "wide": lambda x, y: jaxols.fit(np.c_[x, x, x], y),
    "bounds": lambda x, y: jaxols.fit(x, y, bounds=(0, None)),
    "descent": lambda x, y: jaxols.fit(x, y, solver=jaxols.ConjugateGradient()),
    "Moments": lambda x, y: jaxols.Moments.of(x, y).fit(),
    "ridge_path": lambda x, y: jaxols.ridge_path(x, y, [0]),
}


@pytest.mark.filterwarnings("ignore::jaxols.FitWarning")
@pytest.mark.parametrize("call", UNDERFLOW_CALLS)
def test_a_coefficient_that_underflows_is_inaccurate(call):
    x = np.float32([0, 1e20, 2e20])
    for size, status in (1e-19, jaxols.Status.INACCURATE), (1e-17, jaxols.Status.OK):
        assert UNDERFLOW_CALLS[call](x, np.float32([0, size, 2 * size])).status == status


def test_a_float64_coefficient_that_underflows_is_inaccurate(x64):
    with pytest.warns(jaxols.FitWarning, match="rescale X and y") as caught:
        jaxols.fit(np.arange(3) * 1e200, np.arange(3) * 1e-120)
    assert "loat64" not in str(caught[0].message)


def test_r2_is_nan_where_there_are_no_rows():
    fits = [
        jaxols.fit(X, y, weights=0 * ONES),
        jaxols.fit(X[:0], y[:0]),
        jax.jit(jaxols.fit)(X, y, weights=0 * ONES),
        jaxols.Moments.of(X, y, 0 * ONES).fit(),
        jaxols.grouped(X, y, [0, 0, 0, 2, 2])[1],
    ]
    for fit in fits:
        assert np.isnan(fit.check().r2) and not fit.coef.any()


def test_an_unconfirmed_lasso_gets_no_advice_about_epochs(rng):
    rows = np.float32(rng.normal(size=(20, 2)))
    target = rows @ np.float32([1, -1])
    rows[0] = 1e25
    with pytest.warns(jaxols.FitWarning, match="far larger or heavier") as caught:
        jaxols.fit(rows, target, lasso=1.0)
    assert "epochs" not in str(caught[0].message)
