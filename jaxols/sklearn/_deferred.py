"""The summary of a few rows, which costs more than their fit and is rarely used after it."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

import jaxols


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredMoments:
    """Padded copies of the rows, with the members of a `Moments` that a first fit uses."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    target_count: int  # Without the padding.

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.weights))

    @property
    def weight(self) -> float:
        return float(self.weights.sum(dtype=np.float64))

    def fit(self, intercept: bool, **terms: Any) -> jaxols.Fit:
        # Padding repeats the targets: `fit` would have to check that zeros are not underflow.
        width = 1 if self.target_count == 1 else self.y.shape[1]
        y = self.y[:, np.arange(width) % self.target_count]
        return jaxols.fit(self.X, y, intercept=intercept, weights=self.weights, **terms)

    @functools.cached_property
    def stored_value(self) -> jaxols.Moments:
        """The summary. A pickle holds it in place of the rows."""
        with jax.enable_x64(True):
            return jaxols.Moments.of(self.X, self.y, self.weights)


type AnyMoments = jaxols.Moments | DeferredMoments


def resolve_moments(moments: Any) -> Any:
    return moments.stored_value if isinstance(moments, DeferredMoments) else moments
