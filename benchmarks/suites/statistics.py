"""Standard errors against statsmodels, and leave-one-out ridge against scikit-learn."""

import functools

import jax
import numpy as np

import jaxols

from ..fits import format_title, import_lazily, make_columns
from ..harness import JAXOLS, Case, prepare_jitted, prepare_plain

RIDGES = np.geomspace(1e-2, 1e5, 50)


def _make_regressions(shape):
    rng = np.random.default_rng(0)
    X = make_columns(rng, shape)
    noise = rng.standard_normal(shape[:-1]) * (1 + np.abs(X[..., 0]))
    return X, 0.1 * X.sum(-1) + noise, np.insert(X, 0, 1, axis=-1)


def _make_robust_data(shape):
    X, y, design = _make_regressions(shape)
    inverse = np.linalg.inv(design.T @ design) @ design.T
    residuals = (y - design @ (inverse @ y)) / (1 - (design * inverse.T).sum(1))
    return {"X": X, "y": y, "expected": np.linalg.norm(inverse * residuals, axis=1)}


def _make_batch_data(shape):
    X, y, design = _make_regressions(shape)
    inverse, dof = np.linalg.inv(design.mT @ design), shape[1] - shape[2] - 1
    params = inverse @ (design.mT @ y[..., None])
    variance = ((y[..., None] - design @ params) ** 2).sum(1) / dof
    t = params[..., 0] / np.sqrt(variance * inverse.diagonal(0, 1, 2))
    return {"X": X, "y": y, "expected": 2 * import_lazily("scipy.stats").t.sf(np.abs(t), dof)}


def _prepare_statsmodels(read):
    """The column of ones is added before the clock starts."""

    def prepare(X, y):
        OLS, design = import_lazily("statsmodels.api").OLS, np.insert(X, 0, 1, axis=-1)
        if X.ndim == 2:
            return lambda: read(OLS(y, design))
        return lambda: np.array([read(OLS(*pair)) for pair in zip(y, design, strict=True)])

    return prepare


def _make_ridge_data(shape, targets, dtype):
    """`expected` holds the best penalty's coefficients."""
    rng = np.random.default_rng(0)
    n, p = shape
    X = make_columns(rng, shape).astype(dtype)
    y = X @ rng.standard_normal((p, targets), dtype)
    y += rng.standard_normal(y.shape, dtype)
    A, b = (a - a.mean(0, float) for a in (X, y))
    squares, vectors = np.linalg.eigh(A.T @ A if n > p else A @ A.T)
    left = A @ vectors / np.sqrt(squares) if n > p else vectors
    effects = left.T @ b

    def leave_one_out(ridge):
        retained = squares / (squares + ridge)
        errors = (b - (left * retained) @ effects) / (1 - 1 / n - left**2 @ retained)[:, None]
        return np.vdot(errors, errors)

    dual = left / (squares + min(RIDGES, key=leave_one_out))
    return {"X": X, "y": y, "expected": (A.T @ dual) @ effects}


def _fit_jaxols_ridge(X, y):
    return jaxols.ridge_path(X, y, RIDGES).best().coef


def _fit_ridge_cv(X, y):
    return import_lazily("sklearn.linear_model").RidgeCV(RIDGES).fit(X, y).coef_.T


def _make_ridge_case(shape, targets):
    return Case(
        f"Leave-one-out, {format_title(shape)}, {targets:,} targets, 50 penalties",
        "float32",
        functools.partial(_make_ridge_data, shape, targets, "float32"),
        {JAXOLS: prepare_jitted(_fit_jaxols_ridge), "RidgeCV": prepare_plain(_fit_ridge_cv)},
    )


CASES = [
    Case(
        "HC3 errors, 200,003 x 19, correlated",
        "float64",
        functools.partial(_make_robust_data, (200_003, 19)),
        {
            JAXOLS: prepare_jitted(lambda X, y: jaxols.infer(X, y, cov=jaxols.HC(3)).stderr),
            "statsmodels": _prepare_statsmodels(lambda model: model.fit(cov_type="HC3").bse),
        },
    ),
    Case(
        "p values, 3,001 fits of 200 x 5, correlated",
        "float64",
        functools.partial(_make_batch_data, (3001, 200, 5)),
        {
            JAXOLS: prepare_jitted(lambda X, y: jax.vmap(jaxols.infer)(X, y).pvalues),
            "statsmodels": _prepare_statsmodels(lambda model: model.fit().pvalues),
        },
    ),
    _make_ridge_case((10_007, 250), 16),
]
