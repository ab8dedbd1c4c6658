"""`Fit`, the result of a fit, and the reporting of its status."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import compute_unit_scale, divide, einsum, norm, standard_promotion
from .._execution.jit_cache import cached_jit, reshape
from .._execution.sharding import run_on_mesh
from .._exported import exported_as
from .._stored import stored_as
from .alignment import UNNAMED, ColumnNames, align_rows, align_to_columns, has_member
from .batch import index_batch
from .conversion import as_numbers, as_real, is_readable, is_traced
from .inputs import Data, check_resolution, get_working_dtype, raise_for_invalid
from .penalty import Penalty
from .penalty_inputs import raise_for_invalid_penalty
from .score import score_rows
from .solution import Solution
from .status import FitWarning, Status, explain_status


@stored_as("jaxols")
@exported_as("jaxols.Fit")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted linear model: a pytree that holds no rows.

    Under `vmap` every field gains leading batch axes. The methods then take either one data set
    for the whole batch or one per element. If `X` was a dataframe, they match columns by label.

    Attributes:
        coef: (p,), or (p, k) for k targets.
        intercept: () or (k,). Zero if none was fitted.
        rank: The rank of `X`, centred if there is an intercept. A column with a ridge always
            counts. With a lasso or bounds, the largest number of free columns in any target.
            `None` from the iterative solvers.
        rss: The weighted sum of squared residuals.
        r2: Centred with an intercept, uncentred without.
        status: An integer that compares with `Status`.
        steps: Iterations, or steps of refinement beyond those that every fit takes.
        error: From the iterative solvers, the estimated relative distance to the optimum.
        stable_step: From `GradientDescent` with a `step_size`, the largest that would not diverge.

    Example:
        >>> import jaxols
        >>> line = jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
        >>> print(f"r2 {line.r2:.2f}, and {line.predict([10])[0]:.2f} at 10")
        r2 0.64, and 9.40 at 10
    """

    coef: Array
    intercept: Array
    rank: Array | None
    rss: Array
    r2: Array
    status: Array
    steps: Array
    error: Array | None = None
    stable_step: Array | None = None
    _names: ColumnNames = UNNAMED

    def predict(self, X: ArrayLike) -> Array:
        """Return `X @ coef + intercept`, for rows (..., p), one row (p,), or (n,) if p is one."""
        rows, is_one_row = self._check_rows(X, leading=True)
        predicted = _predict(rows, self.coef, self.intercept, self._has_vector_target)
        return self._drop_row_axis(predicted) if is_one_row else predicted

    def residuals(self, X: ArrayLike, y: ArrayLike) -> Array:
        """Return `y - predict(X)`."""
        if self._names.is_one_row(X):
            y = align_to_columns("y", y, self._names.y)
        else:
            X, y = align_rows(X=X, y=self._names.match_y(y))
        return self._compute_residuals(X, as_numbers("y", y), None)

    def score(self, X: Any, y: ArrayLike | None = None, weights: ArrayLike | None = None) -> Array:
        """Return each target's R² on `X` and `y`, relative to the weighted mean of this `y`.

        `X` may instead be a `Moments`, without `y` or `weights`. As in scikit-learn, R² can be
        negative, and is NaN for fewer than two rows.

        Example:
            >>> import jaxols
            >>> line = jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
            >>> print(f"{line.score([5, 6, 7], [5, 7, 7]):.3f}")
            0.700
        """
        if has_member(X, "_score_of") and y is None and weights is None:
            return X._score_of(self)
        if y is None or has_member(X, "_score_of"):
            raise TypeError(
                "score takes X and y, or else a Moments alone, which holds its weights."
            )
        X, y, weights = align_rows(X=X, y=self._names.match_y(y), weights=weights)
        rows, y = self._check_rows(X, leading=True)[0], as_numbers("y", y)
        weights = None if weights is None else as_real("weights", weights)
        residuals = self._compute_residuals(rows, y, weights)
        shape = residuals.shape if self._has_vector_target else residuals.shape[:-1]
        if weights is not None:
            weights = self._check_shape("weights", weights, shape)
        row_weights = np.True_ if weights is None else weights
        r2 = score_rows(y, residuals, row_weights, self.status.ndim, self._has_vector_target)
        is_data_unbatched = (
            rows.ndim == 2
            and np.ndim(row_weights) < 2
            and y.ndim == residuals.ndim - self.status.ndim
        )
        if is_data_unbatched and is_readable(r2) and np.isnan(np.asarray(r2)).any():
            raise_for_invalid(Data(rows, y, weights, None))
        return r2

    def __getitem__(self, index: Any) -> Fit:
        """Select batch elements by any NumPy-style `index` over the batch axes."""
        return index_batch(self, self.status.shape, index)

    def orthogonality(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """Return each column's dot product with the residual, over the norms of the column and `y`.

        The result has the shape of `coef`. It is zero, up to rounding, at an unpenalised optimum.
        """
        X, y, weights = align_rows(X=X, y=self._names.match_y(y), weights=weights)
        rows, y = self._check_rows(X)[0], as_numbers("y", y)
        weights = None if weights is None else as_real("weights", weights)
        residuals = self._compute_residuals(rows, y, weights)
        shape = residuals.shape[: self.status.ndim + 1]
        weights = np.ones(shape[-1], bool) if weights is None else weights
        weights = self._check_shape("weights", weights, shape)
        return _compute_orthogonality(rows, y, residuals, weights, self._has_vector_target)

    def check(self) -> Fit:
        """Return the fit if every status is `OK`, and otherwise raise. Not for use under `jit`.

        Raises:
            ValueError: For invalid input.
            RuntimeError: For any other failure.
        """
        if is_traced(self.status):
            raise TypeError("check() needs concrete values. Call it outside jit and vmap.")
        status = np.asarray(self.status)
        if status.any():
            error_type = ValueError if (status == Status.INVALID_INPUT).any() else RuntimeError
            raise error_type(explain_status(status, self.coef.dtype, self.error, self.stable_step))
        return self

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.name != "_names"]
        fields = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return (
            f"Fit({', '.join(f'{name}={format_briefly(a, name)}' for name, a in fields.items())})"
        )

    @property
    def _has_vector_target(self) -> bool:
        return self.coef.ndim == self.status.ndim + 1

    def _drop_row_axis(self, array: Array) -> Array:
        axis = self.status.ndim
        return reshape(array, array.shape[:axis] + array.shape[axis + 1 :])

    def _compute_residuals(self, X: Any, y: Any, weights: Any) -> Array:
        """Return `y - predict(X)`. Raise if the cast would erase `y` in rows of nonzero weight."""
        predicted = self.predict(X)
        self._check_shape("y", y, predicted.shape)
        if y.size and is_readable(y):
            columns = reshape(y, (-1,) if self._has_vector_target else (-1, y.shape[-1]))
            mask = (
                weights
                if getattr(weights, "shape", None) == y.shape[:1] == columns.shape[:1]
                else None
            )
            check_resolution("y", columns, get_working_dtype(y, predicted), mask)
        return _subtract(y, predicted)

    def _check_rows(self, X: ArrayLike, leading: bool = False) -> tuple[Any, bool]:
        """Return `X` with shape (n, p) or (*batch, n, p), and whether it was a single row.

        If `leading`, several axes may index the rows. The batch axes must then come first.
        """
        array = rows = as_numbers("X", self._names.match_X(X))
        batch, p = self.status.shape, self.coef.shape[self.status.ndim]
        is_one_row = (array.ndim == 1 and p > 1) or array.ndim == 0
        if is_one_row:
            rows = reshape(array, (1, array.size))
        elif p == 1 and array.ndim in (1, len(batch) + 1):
            has_column_axis = array.ndim > 1 and array.shape[-1] == 1
            rows = array if has_column_axis else reshape(array, (*array.shape, 1))
        batch_shape = rows.shape[:-2][: len(batch) if leading else None]
        if rows.shape[-1] != p or not _is_broadcastable(batch_shape, batch):
            axes = f", with or without the batch axes {batch}" if batch else ""
            raise ValueError(
                f"X must have shape (n, {p}){axes}, but X has shape {array.shape} and coef has "
                f"shape {self.coef.shape}."
            )
        return rows, is_one_row

    def _check_shape(self, name: str, array: Any, shape: tuple[int, ...]) -> Any:
        """Return `array` if it has `shape`, with or without the batch axes; otherwise raise."""
        element_shape = shape[self.status.ndim :]
        batch_ndim = array.ndim - len(element_shape)
        if array.shape[max(batch_ndim, 0) :] != element_shape or not _is_broadcastable(
            array.shape[:batch_ndim], self.status.shape
        ):
            raise ValueError(f"{name} has shape {array.shape}, but X and the fit require {shape}.")
        return array


def _is_broadcastable(axes: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    """Return whether `axes` is empty or broadcasts to `batch`. A subset would be ambiguous."""
    if len(axes) != len(batch):
        return not axes
    return all(a in (1, b) for a, b in zip(axes, batch, strict=True))


@cached_jit(static_argnums=3)
@standard_promotion()
def _predict(rows: Array, coef: Array, intercept: Array, vector: bool) -> Array:
    dtype = get_working_dtype(rows, coef)
    rows, coef, batch = rows.astype(dtype), coef.astype(dtype), intercept.ndim - (not vector)
    if batch:
        coef, intercept = (
            jnp.expand_dims(a, range(batch, rows.ndim - 2)) for a in (coef, intercept)
        )
    if vector:
        return einsum("...np,...p->...n", rows, coef) + intercept[..., None]
    return einsum("...np,...pk->...nk", rows, coef) + intercept[..., None, :]


@cached_jit()
@standard_promotion()
def _subtract(y: Array, predicted: Array) -> Array:
    return y - predicted


@cached_jit(static_argnums=4)
@standard_promotion()
def _compute_orthogonality(
    rows: Array, y: Array, residuals: Array, weights: Array, vector: bool
) -> Array:
    def compute_cosine(_: int, rows: Array, y: Array, residuals: Array, weights: Array) -> Array:
        sqrt_weights = jnp.sqrt(weights.astype(residuals.real.dtype))[..., None]
        rows, y, residuals = (
            jnp.where(sqrt_weights == 0, 0, a * sqrt_weights) for a in (rows, y, residuals)
        )
        rows *= compute_unit_scale(jnp.abs(rows).max(-2, keepdims=True, initial=0))
        scale_y = compute_unit_scale(jnp.abs(y).max(-2, keepdims=True, initial=0))
        products = einsum("...np,...nk->...pk", rows.conj(), residuals * scale_y)
        return divide(products, norm(rows, -2)[..., None] * norm(y * scale_y, -2)[..., None, :])

    if vector:
        return run_on_mesh(compute_cosine, rows, y[..., None], residuals[..., None], weights)[
            ..., 0
        ]
    return run_on_mesh(compute_cosine, rows, y, residuals, weights)


def format_briefly(value: Any, name: str = "") -> str:
    """Format up to six numbers in full, and a larger or traced array as its dtype and shape."""
    if not hasattr(value, "shape"):
        return repr(value)
    if is_traced(value) or not isinstance(value, Array | np.ndarray) or value.size > 6:
        return f"{value.dtype}{list(value.shape)}"
    if name == "status" and value.ndim == 0:
        return Status(int(value)).name
    formats = {"float_kind": "{:.6g}".format, "complex_kind": "{:.6g}".format}
    text = np.array2string(np.asarray(value), separator=", ", formatter=formats)  # type: ignore[arg-type]
    return " ".join(text.split())


def to_fit(solution: Solution, data: Data) -> Fit:
    """Convert `solution` to a `Fit` with the shapes of the user's arguments in `data`."""
    estimates = jax.tree.map(data.select_targets, solution.estimates)
    diagnostics = solution.status, solution.steps, solution.error, solution.stable_step
    return Fit(
        estimates.coef[: data.columns],
        estimates.intercept,
        solution.rank,
        estimates.rss,
        estimates.r2,
        *diagnostics,
    )


def report_status(
    fit: Fit,
    data: Data,
    *names: str,
    penalty: Penalty | None = None,
    stacklevel: int = 3,
    is_kernel: bool = False,
) -> None:
    """On concrete input, raise for invalid data and warn for any other failure."""
    if is_traced(fit.status) or not (status := np.asarray(fit.status)).any():
        return
    message = explain_status(status, fit.coef.dtype, fit.error, fit.stable_step, is_kernel)
    if (status == Status.INVALID_INPUT).any():
        if penalty is not None:
            raise_for_invalid_penalty(penalty, data.dtype)
        if all(is_traced(a) or is_readable(a) for a in data):
            raise_for_invalid(data, *([names] if names else []))
        raise ValueError(message)
    warnings.warn(message, FitWarning, stacklevel=stacklevel)
