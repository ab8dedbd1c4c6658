"""The scikit-learn and dataframe interfaces against the libraries they stand in for.

Both sides start from the user's arrays or table on the host, so checks and transfers are timed.
"""

import functools

import numpy as np

import jaxols

from ..fits import format_title, import_lazily, make_columns
from ..harness import JAXOLS, Case, prepare_plain

NUMBERS = "y ~ x0 + x1 + x2 + x3 + x4 + np.log(z) + x0:x1"
SLOPES = [f"x{j}" for j in range(5)]
LEVELS = np.array([f"region {letter}" for letter in "abcdefghij"])


def _fit_estimator(module, name, options, X, y):
    return getattr(import_lazily(module), name)(**options).fit(X, y).coef_


def _make_arrays(name, options, shape, dtype):
    """`expected` is scikit-learn's answer in float64, at a tight tolerance where it has one."""
    rng = np.random.default_rng(0)
    X = make_columns(rng, shape).astype(dtype)
    target_shape = np.shape(options.get("alpha"))
    y = X @ rng.standard_normal((shape[1], *target_shape), dtype)
    y += rng.standard_normal(y.shape, dtype)
    options = options | ({"tol": 1e-14, "max_iter": 10**6} if name == "Lasso" else {})
    expected = _fit_estimator("sklearn.linear_model", name, options, np.float64(X), np.float64(y))
    return {"X": X, "y": y, "expected": expected}


def _make_estimator_case(name, shape, dtype="float64", note="", **options):
    modules = {JAXOLS: "jaxols.sklearn", "scikit-learn": "sklearn.linear_model"}
    return Case(
        f"{name}, {format_title(shape)}{note}",
        dtype,
        functools.partial(_make_arrays, name, options, shape, dtype),
        {
            contender: prepare_plain(functools.partial(_fit_estimator, module, name, options))
            for contender, module in modules.items()
        },
    )


def _get_formula(clustered):
    """The clustered case also has a category, and missing values."""
    return NUMBERS + " + C(g)" * clustered


def _make_table_columns(rows, clustered):
    """`expected` holds the standard errors of the slopes."""
    rng = np.random.default_rng(0)
    x, z = make_columns(rng, (rows, 5)).T.copy(), rng.uniform(1, 9, rows)
    g, firm = rng.integers(len(LEVELS), size=rows), rng.integers(5000, size=rows)
    y = x.sum(0) + np.log(z) + g + rng.standard_normal(rows)
    y[rng.random(rows) < 0.02 * clustered] = np.nan
    retained = ~np.isnan(y)
    constants = np.eye(len(LEVELS))[g] if clustered else np.ones(rows)
    design = np.c_[x.T, np.log(z), x[0] * x[1], constants][retained]
    inverse, (n, p) = np.linalg.inv(design.T @ design), design.shape
    residuals = y[retained] - design @ (inverse @ (design.T @ y[retained]))
    covariance = inverse * (residuals @ residuals) / (n - p)
    if clustered:
        scores = inverse @ [np.bincount(firm[retained], column * residuals) for column in design.T]
        covariance = scores @ scores.T * 5000 / 4999 * (n - 1) / (n - p)
    return {
        "x": x,
        "z": z,
        "g": g,
        "firm": firm,
        "y": y,
        "expected": covariance.diagonal()[:5] ** 0.5,
    }


def _prepare_table(library, run, clustered):
    def prepare(x, g, **others):
        named = dict(zip(SLOPES, x, strict=True)) | others | {"g": LEVELS[g].tolist()}
        table = import_lazily(library).DataFrame(named)
        return lambda: run(table, clustered)

    return prepare


def _fit_jaxols_formula(table, clustered):
    cov = jaxols.Cluster("firm") if clustered else jaxols.Classical()
    return import_lazily("jaxols.frame").ols(_get_formula(clustered), table, cov=cov).stderr[1:6]


def _fit_statsmodels_formula(table, clustered):
    model = import_lazily("statsmodels.formula.api").ols(_get_formula(clustered), table)
    if not clustered:
        return model.fit().bse[SLOPES].to_numpy()
    groups = table["firm"].loc[model.data.row_labels]
    return model.fit(cov_type="cluster", cov_kwds={"groups": groups}).bse[SLOPES].to_numpy()


def _make_formula_case(library, clustered):
    shape = "16, a category, clusters, 2% missing" if clustered else "7"
    return Case(
        f"Formula on {library}, 300,007 x {shape}, correlated",
        "float64",
        functools.partial(_make_table_columns, 300_007, clustered),
        {
            JAXOLS: _prepare_table(library, _fit_jaxols_formula, clustered),
            "statsmodels": _prepare_table("pandas", _fit_statsmodels_formula, clustered),
        },
    )


CASES = [
    _make_estimator_case("LinearRegression", (300_007, 31), "float32"),
    _make_estimator_case("LinearRegression", (503, 10)),
    _make_estimator_case("Ridge", (503, 10)),
    _make_estimator_case("Lasso", (503, 10), alpha=0.01, tol=1e-8),
    _make_estimator_case("RidgeCV", (503, 10)),
    _make_estimator_case(
        "Ridge",
        (1500, 80),
        note=", an alpha for each of 150 targets",
        alpha=np.geomspace(0.1, 100, 150),
    ),
    _make_formula_case("polars", clustered=True),
]
