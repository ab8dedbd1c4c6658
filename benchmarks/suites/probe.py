"""Choosing a ridge for a probe on activations, and kernel ridge regression."""

import functools
import warnings

import numpy as np

import jaxols

from .. import fits
from ..activations import activations, load_layers
from ..harness import JAXOLS, Case, prepare_jitted, prepare_plain

ROWS, HELD_OUT, COLUMNS, TARGETS, FOLDS, CHUNK = 16_384, 4096, 768, 50, 4, 1024
RIDGES, KERNEL_ROWS = np.geomspace(1e-1, 1e5, 13), 3000
KERNEL_RIDGES = np.geomspace(1e-2, 1e3, 20)
NUMPY = "NumPy, float64: fold sums and eigh"
RIDGE_CV = "scikit-learn's RidgeCV"
KERNEL_RIDGE = "scikit-learn's KernelRidge"
HIMALAYA = "himalaya's KernelRidgeCV"
IN_MEMORY = f"{RIDGE_CV}, in memory"


def _make_targets(X, k):
    rng = np.random.default_rng(0)
    y = (X - X.mean(0)) / X.std(0) @ rng.normal(size=(X.shape[1], k))
    return np.float32(y / y.std(0) + rng.normal(size=y.shape) / 2)


def _make_probe_rows():
    X = np.float32(activations(np.random.default_rng(0), ROWS, COLUMNS))
    return X, _make_targets(X, TARGETS)


def _compute_sums(X, y):
    A = np.column_stack([np.ones(len(X)), X, y])
    return A.T @ A


def _compute_errors(train, test):
    """(L, k): the squared errors of each ridge, from the `_compute_sums` of two sets of rows."""
    x, y, mean = slice(1, COLUMNS + 1), slice(COLUMNS + 1, None), train[0] / train[0, 0]
    centred = train - np.outer(train[0], mean)
    values, vectors = np.linalg.eigh(centred[x, x])
    effects, errors = vectors.T @ centred[x, y], []
    for ridge in RIDGES:
        coef = vectors @ (effects / (values + ridge)[:, None])
        z = np.vstack([mean[y] - mean[x] @ coef, coef, -np.eye(TARGETS)])
        errors.append((z * (test @ z)).sum(0))
    return np.array(errors)


def _cross_validate_from_sums(X, y):
    sums = [*map(_compute_sums, np.split(X, FOLDS), np.split(y, FOLDS), strict=True)]
    return sum(_compute_errors(sum(sums) - fold, fold) for fold in sums) / len(X)


def _fit_ridge_cv(X, y, **options):
    with warnings.catch_warnings(action="ignore"):  # It calls most of its fits ill-conditioned.
        return fits.import_lazily("sklearn.linear_model").RidgeCV(RIDGES, **options).fit(X, y)


def _make_folds_data():
    X, y = _make_probe_rows()
    return {"X": X, "y": y, "expected": _cross_validate_from_sums(X - X.mean(0, float), y)}


def _make_leave_one_out_data():
    X, y = _make_probe_rows()
    left, values, _ = np.linalg.svd(X - X.mean(0, float), full_matrices=False)
    b, errors = y - y.mean(0, float), []
    for ridge in RIDGES:
        fractions = values**2 / (values**2 + ridge)
        gaps = 1 - 1 / len(X) - left**2 @ fractions
        errors.append(
            (((b - left @ (fractions[:, None] * (left.T @ b))) / gaps[:, None]) ** 2).mean(0)
        )
    return {"X": X, "y": y, "expected": np.array(errors)}


def _compute_selection_error(actual, expected):
    """Of all the held-out errors or, from a peer that keeps only the best, of that."""
    if actual.ndim:
        return np.abs(actual / expected - 1).max()
    return abs(actual / expected.mean(1).min() - 1)


def _make_layers_data():
    X = load_layers()[:, : ROWS + HELD_OUT]
    y = _make_targets(X[3], TARGETS)
    tss, scores = HELD_OUT * y[ROWS:].var(0, float), []
    for rows in X:
        rows = rows - rows.mean(0, float)
        errors = _compute_errors(
            _compute_sums(rows[:ROWS], y[:ROWS]), _compute_sums(rows[ROWS:], y[ROWS:])
        )
        scores.append(1 - errors[errors.mean(1).argmin()] / tss)
    return {"X": X, "y": y, "expected": np.array(scores)}


def _score_streamed(X, y):
    train, test = (
        jaxols.Moments.of_stream(
            (X[:, i : i + CHUNK], y[i : i + CHUNK]) for i in range(*ends, CHUNK)
        )
        for ends in ((0, ROWS), (ROWS, ROWS + HELD_OUT))
    )
    return train.ridge_path(RIDGES, test).best().score(test)


def _score_in_memory(X, y):
    """Leave-one-out is scikit-learn's quickest way to choose."""
    r2 = functools.partial(fits.import_lazily("sklearn.metrics").r2_score, multioutput="raw_values")
    return np.array([r2(y[ROWS:], _fit_ridge_cv(a[:ROWS], y[:ROWS]).predict(a[ROWS:])) for a in X])


def _make_kernel(k):
    X = activations(np.random.default_rng(0), KERNEL_ROWS, COLUMNS)
    X = (X - X.mean(0)) / X.std(0)
    K = fits.import_lazily("sklearn.metrics.pairwise").rbf_kernel(X)
    return np.float32(K), _make_targets(X, k)


def _make_kernel_fit_data():
    K, y = _make_kernel(TARGETS)
    return {"K": K, "y": y, "expected": np.linalg.solve(K + np.eye(len(K)), np.float64(y))}


def _make_kernel_path_data():
    K, y = _make_kernel(1000)
    values, vectors = np.linalg.eigh(np.float64(K))
    effects, errors = vectors.T @ y, []
    for ridge in KERNEL_RIDGES:
        inverse = 1 / (values + ridge)
        residuals = vectors @ (inverse[:, None] * effects) / (vectors**2 @ inverse)[:, None]
        errors.append((residuals**2).mean(0))
    return {"K": K, "y": y, "expected": np.array(errors)}


def _fit_himalaya(K, y):
    """It scores five folds, its default."""
    model = fits.import_lazily("himalaya.kernel_ridge").KernelRidgeCV(
        KERNEL_RIDGES, kernel="precomputed", warn=False
    )
    return -model.fit(K, y).cv_scores_.mean()


def _fit_kernel_ridge(K, y):
    return (
        fits.import_lazily("sklearn.kernel_ridge")
        .KernelRidge(kernel="precomputed")
        .fit(K, y)
        .dual_coef_
    )


PROBE = (
    f"{len(RIDGES)} ridges, {fits.format_title((ROWS, COLUMNS), activations)}, {TARGETS} targets"
)
CASES = [
    Case(
        f"{FOLDS} folds, {PROBE}",
        "float32",
        _make_folds_data,
        {
            JAXOLS: prepare_jitted(
                lambda X, y: jaxols.ridge_path(X, y, RIDGES, folds=FOLDS).cv_error
            ),
            NUMPY: prepare_plain(_cross_validate_from_sums),
            RIDGE_CV: prepare_plain(
                lambda X, y: (
                    -_fit_ridge_cv(X, y, cv=FOLDS, scoring="neg_mean_squared_error").best_score_
                )
            ),
        },
        against=(NUMPY, RIDGE_CV),
        error=_compute_selection_error,
    ),
    Case(
        f"Leave-one-out, {PROBE}",
        "float32",
        _make_leave_one_out_data,
        {
            JAXOLS: prepare_jitted(lambda X, y: jaxols.ridge_path(X, y, RIDGES).cv_error),
            RIDGE_CV: prepare_plain(lambda X, y: -_fit_ridge_cv(X, y).best_score_),
        },
        error=_compute_selection_error,
    ),
    Case(
        f"7 layers from a stream to a held-out score, {PROBE}",
        "float32",
        _make_layers_data,
        {JAXOLS: prepare_plain(_score_streamed), IN_MEMORY: prepare_plain(_score_in_memory)},
        unlike=(IN_MEMORY,),
    ),
    Case(
        f"`fit_kernel`, {KERNEL_ROWS:,} rows, {TARGETS} targets",
        "float32",
        _make_kernel_fit_data,
        {
            JAXOLS: prepare_jitted(
                lambda K, y: jaxols.fit_kernel(K, y, ridge=1.0, intercept=False)
            ),
            KERNEL_RIDGE: prepare_plain(_fit_kernel_ridge),
        },
    ),
    Case(
        f"`kernel_path`, {KERNEL_ROWS:,} rows, 1,000 targets, {len(KERNEL_RIDGES)} ridges",
        "float32",
        _make_kernel_path_data,
        {
            JAXOLS: prepare_jitted(
                lambda K, y: jaxols.kernel_path(K, y, KERNEL_RIDGES, intercept=False).cv_error
            ),
            HIMALAYA: prepare_plain(_fit_himalaya),
        },
        unlike=(HIMALAYA,),
        error=_compute_selection_error,
    ),
]
