"""Detects an implicit intercept: a linear combination of the columns that is constant."""

from typing import Any

import numpy as np

import jaxols

_SAMPLE_SIZE = 1000
_SAMPLE_TOLERANCE = 1e-6  # Loose, because the rank of the fit with an intercept decides.
_ROUNDING_TOLERANCE = 64 * np.finfo(np.float64).eps


def centre_statistics_if_constant(
    inference: jaxols.Inference, X: np.ndarray, y: np.ndarray, weights: np.ndarray, cov: Any
) -> jaxols.Inference:
    """Return `inference` with the centred R² and F test if a constant is in the span of `X`.

    Those are the statistics of a fit with an intercept, which `inference` lacks.
    The rows of weight zero come last.
    """
    rows = X[: np.count_nonzero(weights)]
    sample = rows[:: max(len(rows) // max(_SAMPLE_SIZE, 2 * X.shape[1]), 1)]
    column_scales = np.abs(sample).max(0)
    column_scales[column_scales == 0] = 1
    scaled_coef = np.linalg.lstsq(sample / column_scales, np.ones(len(sample)))[0]
    if np.abs(sample @ (scaled_coef / column_scales) - 1).max() > _SAMPLE_TOLERANCE:
        return inference
    if np.abs(rows @ (scaled_coef / column_scales) - 1).max() < _ROUNDING_TOLERANCE:
        # Replacing one column of the combination by the intercept keeps full rank, which is faster.
        X = np.delete(X, np.abs(scaled_coef).argmax(), axis=1)
    elif int(inference.dof) == 1 and _intercept_exhausts_dof(X, y, weights, inference):
        return inference
    centred = jaxols.infer(X, y, weights=weights, cov=cov)
    return inference._with_overall_test(centred) if centred.dof == inference.dof else inference


def _intercept_exhausts_dof(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray, inference: jaxols.Inference
) -> bool:
    """Return whether an intercept would use the last degree of freedom, so `infer` would raise."""
    return bool(jaxols.fit(X, y, weights=weights).rank == inference.fit.rank)
