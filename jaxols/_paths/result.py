"""The result type of `ridge_path`, `kernel_path` and `Moments.ridge_path`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import argmax, divide
from .._execution.batches import map_in_batches
from .._exported import exported_as
from .._model import penalty
from .._model.alignment import UNNAMED, ColumnNames
from .._model.batch import index_batch
from .._model.compiled import compile_method, map_over_status_axes
from .._model.conversion import as_real
from .._model.inputs import Data, check_flag
from .._model.problem import static_field
from .._model.result import Fit, format_briefly, to_fit
from .._model.status import Status
from .._solvers.spectral.kernel import KernelSpectrum
from .._solvers.spectral.leave_one_out import Analysis
from .._solvers.spectral.spectrum import Spectrum, combine_status, evaluate_spectrum
from .._stored import stored_as


@stored_as("jaxols")
@exported_as("jaxols.RidgePath")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RidgePath:
    """Ridge fits for L penalties: a pytree that holds one decomposition, and not the L fits.

    Under `vmap` every field gains leading batch axes, and the methods still work.

    Attributes:
        ridges: (L,), in the order given.
        cv_error: (L,) or (L, k). The weighted mean of the squared errors on held-out rows.
        status: An integer that compares with `Status`.

    Example:
        >>> import jaxols
        >>> path = jaxols.ridge_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [0, 1, 10])
        >>> print(*(f"{slope:.2f}" for slope in path.coef[:, 0]))
        0.80 0.73 0.40
    """

    ridges: Array
    cv_error: Array
    status: Array
    _spectrum: Spectrum | KernelSpectrum
    _scale_y: Array  # `_spectrum`, `_rss` and `_errors` are those of `y * _scale_y`.
    _rss: Array
    _errors: Array
    _columns: int = static_field()
    _names: ColumnNames = UNNAMED

    @property
    @compile_method
    def coef(self) -> Array:
        """(L, p) or (L, p, k): the coefficients for every penalty, computed on each access."""
        return map_over_status_axes(
            self.status, lambda path: jax.vmap(path._fit)(path.ridges).coef
        )(self)

    @property
    @compile_method
    def intercept(self) -> Array:
        """(L,) or (L, k): the intercepts that go with `coef`."""

        def compute_intercepts(path: RidgePath) -> Array:
            size = path._spectrum.effects.size
            return map_in_batches(lambda ridge: path._fit(ridge).intercept, path.ridges, size)

        return map_over_status_axes(self.status, compute_intercepts)(self)

    def best_ridge(self, per_target: bool = False) -> Array:
        """Return the first ridge of minimum `cv_error`: overall, or (k,) if `per_target`."""
        return self._find_best_ridges()[check_flag("per_target", per_target)]

    def best(self, per_target: bool = False) -> Fit:
        """Return the `Fit` to all rows with `best_ridge(per_target)`."""
        return self._names.attach_to(self._fit_batch(self.best_ridge(per_target)))

    def check(self) -> RidgePath:
        """Return the path if every batch element's status is `OK`, and otherwise raise."""
        self.best().check()
        return self

    def __getitem__(self, index: Any) -> RidgePath:
        """Select batch elements. Any NumPy-style index over the batch axes works."""
        return index_batch(self, self.status.shape, index)

    def __repr__(self) -> str:
        fields = (
            f"{n}={format_briefly(getattr(self, n), n)}" for n in ("ridges", "cv_error", "status")
        )
        return f"RidgePath({', '.join(fields)})"

    @property
    def _shapes(self) -> Data:
        """A `Data` with no rows and with the input's column and target dimensions."""
        X, y = np.empty((0, self._columns)), np.empty((0, *self.cv_error.shape[1:]))
        return Data(X, y, None, None)

    def _fit(self, ridge: Array) -> Fit:
        ridges = jnp.resize(ridge, self._scale_y.shape)
        solution = evaluate_spectrum(ridges, self._spectrum, self._rss, self._scale_y, self.status)
        fit = to_fit(solution, self._shapes)
        return dataclasses.replace(fit, rank=jnp.clip(jnp.asarray(fit.rank), max=self._columns))

    @compile_method
    def _fit_batch(self, ridge: Array) -> Fit:
        return map_over_status_axes(self.status, RidgePath._fit)(self, ridge)

    @compile_method
    def _find_best_ridges(self) -> tuple[Array, Array]:
        """Return the best ridge over all targets, and the best for each target."""

        def select_ridges(path: RidgePath) -> tuple[Array, Array]:
            best = path.ridges[find_best_indices(path._errors, path._scale_y)]
            best = jnp.where(path.status == Status.INVALID_INPUT.value, jnp.nan, best)
            return best[0], path._shapes.select_targets(best[1:])

        return map_over_status_axes(self.status, select_ridges)(self)


def to_path(
    analysis: Analysis, ridges: Array, scale_y: Array, weight: Array, data: Data
) -> RidgePath:
    """Build a `RidgePath` from the errors of `y * scale_y`, over rows of total weight `weight`."""
    spectrum, rss, errors, valid, accurate = analysis
    assert errors is not None
    valid &= penalty.is_valid_penalty(ridges)
    cv_error = divide(errors, weight.astype(ridges.dtype)) / scale_y / scale_y
    status = combine_status(
        valid, accurate & jnp.isfinite(errors).any(0).all() & ~jnp.isnan(errors).any()
    )
    best = jnp.resize(ridges[find_best_indices(errors, scale_y)[0]], scale_y.shape)
    status = evaluate_spectrum(*lax.stop_gradient((best, spectrum, rss, scale_y)), status).status
    cv_error = data.select_targets(jnp.where(valid, cv_error, jnp.nan))
    return RidgePath(ridges, cv_error, status, spectrum, scale_y, rss, errors, data.columns)


def find_best_indices(errors: Array, scale_y: Array) -> Array:
    """Return the argmin of the `errors`, (L, k), of `y * scale_y`: overall, then per target."""
    errors = lax.stop_gradient(errors)
    # A constant target has zero error, and must not determine the common scale.
    scale = jnp.where(errors.any(0), scale_y, scale_y.max())
    overall = (errors * (scale.min() / scale) ** 2).sum(1, keepdims=True)
    return jax.vmap(argmax, 1)(-jnp.concatenate([overall, errors], 1))


def check_penalties(name: str, values: Any) -> Any:
    """Validate the penalties in `values`, and return them as a vector."""
    penalties = as_real(name, values)
    if penalties.ndim > 1 or not penalties.size:
        raise ValueError(
            f"{name} must have shape (L,), one or more penalties to try, but has shape "
            f"{penalties.shape}. For a penalty on each column, rescale the columns."
        )
    return penalties.reshape(-1)
