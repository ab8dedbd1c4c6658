"""Inside `shard_map`, with its default checks, and across named axes.

One device is enough for the checks. `tests/sharded_fits.py` runs on several.
"""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from programs import make_spec

import jaxols
from jaxols import Moments, Status

pytestmark = pytest.mark.slow

LABELS, RIDGES = np.arange(60) % 5, np.float32([0.1, 1, 10])


def by(solver):
    return lambda X, y: jaxols.fit(X, y, solver=solver).coef


def compute_statistics(X, y):
    result = jaxols.infer(X, y, cov=jaxols.NeweyWest(2))
    test = result.wald(np.eye(X.shape[1] + 1, dtype=np.float32)[1:])
    return test.pvalue + result.conf_int().sum() + result.cooks_distance(X, y)


ENTRY_POINTS = {
    "fit": lambda X, y: jaxols.fit(X, y, weights=y * y, ridge=0.1).orthogonality(X, y),
    "wide": lambda X, y: jaxols.fit(X[:3], y[:3]).coef,
    "lstsq": lambda X, y: jaxols.lstsq(X, y, 1e-3)[0],
    "descent": by(jaxols.GradientDescent()),
    "SGD": by(jaxols.SGD(optax.sgd(0.1), jax.random.key(0), 8, 2)),
    "descent_path": lambda X, y: jaxols.descent_path(X, y, 5).loss,
    "infer": compute_statistics,
    "folds": lambda X, y: jaxols.ridge_path(X, y, RIDGES, folds=3).cv_error,
    "wide path": lambda X, y: jaxols.ridge_path(X[:3], y[:3], RIDGES).cv_error,
    "lasso": lambda X, y: jaxols.fit(X, X, lasso=y[0] ** 2, standardize=True).score(X, X),
    "wide lasso": lambda X, y: jaxols.lasso_path(X.T, y[:3], 2, ridge=0.1).coef,
    "kernel": lambda X, y: jaxols.fit_kernel(X @ X.T, y, ridge=1.0).coef,
    "kernel path": lambda X, y: jaxols.kernel_path(X @ X.T, y, RIDGES, folds=2).cv_error,
    "probe": lambda X, y: (a := Moments.of(X, y)).ridge_path(RIDGES, a).best().score(a),
    "Moments": lambda X, y: Moments.of(X, y).decay(0.5).fit().coef,
    "rolling": lambda X, y: jaxols.rolling(X, y, 20).coef[19:],
    "grouped": lambda X, y: jaxols.grouped(X, y, LABELS, 5).coef,
}


def apply_shard_map(function):
    mesh = jax.make_mesh((1,), ("devices",))
    specs = jax.P("devices")
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs), mesh


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_entry_point_and_its_gradient_pass_the_checks(name):
    function, mesh = apply_shard_map(jax.grad(lambda X, y: ENTRY_POINTS[name](X, y).sum(), (0, 1)))
    rows = jax.NamedSharding(mesh, jax.P("devices"))
    args = make_spec(60, 3).update(sharding=rows), make_spec(60).update(sharding=rows)
    assert [a.shape for a in jax.eval_shape(function, *args)] == [(60, 3), (60,)]


@pytest.mark.parametrize("name", ["infer", "folds", "Moments", "lasso", "kernel", "probe"])
def test_vmap_keeps_the_float64_products_of_a_function_that_is_already_traced(name):
    program = jax.make_jaxpr(jax.vmap(jax.jit(ENTRY_POINTS[name])))(
        make_spec(2, 60, 40), make_spec(2, 60)
    )
    assert "preferred_element_type=float64" in str(program)


@pytest.fixture
def parts(rng):
    """Five sets of rows, whose consecutive means differ by 100."""
    X = rng.normal(size=(5, 30, 2)) + 100 * np.arange(5)[:, None, None]
    return X.astype("f4"), (X @ [1, -2] + rng.normal(size=(5, 30))).astype("f4")


def test_merging_across_a_named_axis_gives_the_fit_of_all_rows_and_its_gradient(parts):
    def fit_slope(X, y):
        return Moments.of(X, y).merge_across("parts").fit().coef[0]

    X, y = parts
    fit_slopes = jax.vmap(fit_slope, axis_name="parts")
    actual, gradient = jax.jit(jax.value_and_grad(lambda y: fit_slopes(X, y).mean()))(y)
    rows = X.reshape(-1, 2).astype(float)
    expected = np.linalg.pinv(rows - rows.mean(0))[0]
    assert_allclose(actual, expected @ y.ravel(), rtol=1e-6)
    assert_allclose(gradient.ravel(), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("add", [np.sum, np.mean])
def test_a_sum_of_moments_is_invalid_and_stays_so(parts, add):
    summaries = [Moments.of(*rows) for rows in zip(*parts, strict=True)]
    total = jax.tree.map(lambda *leaves: add(leaves, 0), *summaries)
    with pytest.raises(ValueError, match=r"added up.*merge_across"):
        total.fit()
    merged_fit = jax.jit(Moments.fit)(summaries[0].merge(total))
    assert merged_fit.status == Status.INVALID_INPUT and np.isnan(merged_fit.coef).all()
    with pytest.raises(ValueError, match="merge_across"):
        merged_fit.check()


def test_merging_across_works_under_pmap(parts):
    X, y = (a[:1] for a in parts)
    actual = jax.pmap(lambda *a: Moments.of(*a).merge_across("d").fit().coef, "d")(X, y)
    assert_allclose(actual[0], np.linalg.pinv(X[0] - X[0].mean(0, float)) @ y[0], rtol=1e-6)
