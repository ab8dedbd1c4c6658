"""Checks on the estimators' penalties."""

from typing import Any

import numpy as np


def check_alphas(name: str, value: Any) -> np.ndarray:
    """Validate one or more penalties, and return them as a float64 vector."""
    penalties = np.atleast_1d(value)
    if penalties.dtype.kind not in "iuf" or penalties.ndim != 1 or not penalties.size:
        raise ValueError(f"{name} must be a number or a list of numbers, but is {value!r}.")
    if not np.all((penalties >= 0) & (penalties < np.inf)):
        raise ValueError(f"{name} must be finite and non-negative, but is {value!r}.")
    return penalties.astype(np.float64)


def check_target_alphas(alpha: Any, targets: int) -> np.ndarray:
    """Validate `alpha`, and return it with shape (1,) or (targets,)."""
    penalties = check_alphas("alpha", alpha)
    if len(penalties) not in (1, targets):
        raise ValueError(
            f"alpha must be one number or one for each of the {targets} targets, but has "
            f"{len(penalties)}. To choose among several, use RidgeCV, LassoCV or a search."
        )
    return penalties
