"""The public, mergeable summary of any number of rows."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._arrays import get_real_dtype, is_double, standard_promotion
from .._execution.fallbacks import defer_fallbacks
from .._execution.jit_cache import cached_jit
from .._execution.sharding import reduce_across_axis, run_on_mesh
from .._exported import exported_as
from .._model.alignment import UNNAMED, ColumnNames, replace_names
from .._model.batch import index_batch, map_over_batch
from .._model.conversion import as_real, is_readable, is_traced
from .._model.inputs import Data, check_data, check_flag, raise_for_invalid
from .._model.penalty import Penalty
from .._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty
from .._model.problem import static_field
from .._model.result import Fit, report_status, to_fit
from .._model.status import Status
from .._paths.result import RidgePath, check_penalties, to_path
from .._stored import stored_as
from . import cast_error, fits, packed
from .packed import Packed


@stored_as("jaxols")
@exported_as("jaxols.Moments")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Moments:
    """The sufficient statistics of a set of rows: a pytree whose size depends only on p and k.

    It holds means and cross-products in twice the precision of the data, so a fit from it is as
    accurate as QR on the rows. Its methods return new values, and work under `jit`, `vmap`,
    `grad` and `lax.scan`. `Moments.of(X[:0], y[:0])` is the summary of no rows.

    A batched `Moments`, from `vmap` or from a stream of layers, can be indexed. Its methods return
    one result for each batch element.

    Attributes:
        columns: The number of columns of `X`, p.
        targets: The shape of one row of `y`: () or (k,).

    Example:
        >>> import jaxols
        >>> first = jaxols.Moments.of([0.0, 1.0], [1.0, 3.0])
        >>> both = first.merge(jaxols.Moments.of([2.0, 3.0, 4.0], [2.0, 5.0, 4.0]))
        >>> print(both.count, f"{both.fit().coef[0]:.2f}")
        5 0.80
    """

    _packed: Packed
    _rounding: cast_error.CastError
    columns: int = static_field()
    targets: tuple[int, ...] = static_field()
    _names: ColumnNames = UNNAMED

    @staticmethod
    def of(X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Moments:
        """Summarise `X`, (n, p) or (n,), and `y`, (n,) or (n, k). `weights` are as for `fit`."""
        data = check_data(X, y, weights)
        moments = summarise_data(data)
        if moments.is_invalid() and all(map(is_readable, data)):
            raise_for_invalid(data)
        return ColumnNames.from_tables(X, y).attach_to(moments)

    @staticmethod
    def of_stream(chunks: Iterable[tuple], progress: bool | None = None) -> Moments:
        """Summarise all the rows that `chunks` yields, in one pass and in constant memory.

        Args:
            chunks: Yields `(X, y)` or `(X, y, weights)`, as for `fit_stream`. If `X` is (layers, n,
                p), the result is a batch. `y` and `weights` may then have that axis too.
            progress: As for `fit_stream`.

        Example:
            >>> import jaxols
            >>> chunks = [([0.0, 1.0], [1.0, 3.0]), ([2.0, 3.0, 4.0], [2.0, 5.0, 4.0])]
            >>> print(jaxols.Moments.of_stream(chunks).count)
            5
        """
        from .stream import summarise_stream  # noqa: PLC0415

        return summarise_stream(chunks, progress, "of_stream")

    def merge(self, other: Moments) -> Moments:
        """Return the summary of the rows of `self` and `other`. The merge order does not matter."""
        self._require_alike("other", other)
        with self._enable_precision():
            merged = merge_moments(*replace_names((self, other)))
        return self._names.fill_missing(other._names).attach_to(merged)

    def merge_across(self, axis_name: Hashable) -> Moments:
        """Merge the summaries along `axis_name`. Every device or batch element gets the result.

        Call it inside `shard_map`, `pmap` or a named `vmap`. Summaries cannot be added with `psum`.

        Example:
            >>> import jax, jax.numpy as jnp, jaxols
            >>> x, y = jnp.array([[0.0, 1], [2, 3]]), jnp.array([[1.0, 3], [5, 7]])
            >>> def slope(x, y):
            ...     return jaxols.Moments.of(x, y).merge_across("parts").fit().coef[0]
            >>> print(jax.vmap(slope, axis_name="parts")(x, y))
            [2. 2.]
        """
        with self._enable_precision():
            return self._names.attach_to(
                reduce_across_axis(merge_moments, replace_names(self), axis_name)
            )

    def decay(self, factor: ArrayLike) -> Moments:
        """Multiply every row's weight by the non-negative scalar `factor`, to discount old rows."""
        factor = as_real("factor", factor)
        if factor.shape != ():
            raise ValueError(f"factor must be a scalar, but has shape {factor.shape}.")
        if not is_traced(factor) and not 0 <= float(factor) < np.inf:
            raise ValueError(f"factor is {factor}. It must be finite and non-negative.")
        with self._enable_precision():
            return self._names.attach_to(_decay_moments(replace_names(self), factor))

    def fit(
        self,
        intercept: bool = True,
        ridge: ArrayLike = NO_PENALTY,
        *,
        lasso: ArrayLike = NO_PENALTY,
        bounds: Bounds = None,
        standardize: bool = False,
    ) -> Fit:
        """Return the fit of the summarised rows. The arguments are as for `jaxols.fit`."""
        return self._fit_for_caller(intercept, ridge, lasso, bounds, standardize)

    def ridge_path(
        self,
        ridges: ArrayLike,
        held_out: Moments | None = None,
        *,
        intercept: bool = True,
        standardize: bool = False,
    ) -> RidgePath:
        """Score `fit(ridge=ridge)` for each of `ridges`, (L,), from one decomposition.

        `cv_error` is the mean squared error on the rows of `held_out`. If that is `None`, it is
        the generalised cross-validation error, an estimate of the leave-one-out error.

        Example:
            >>> import jaxols
            >>> train = jaxols.Moments.of([0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
            >>> path = train.ridge_path([0, 10], jaxols.Moments.of([5, 6, 7], [5, 7, 7]))
            >>> print(*(f"{error:.3f}" for error in path.cv_error))
            0.267 3.467
        """
        if held_out is not None:
            self._require_alike("held_out", held_out)
        ridges = check_penalties("ridges", ridges)
        flags = check_flag("intercept", intercept), check_flag("standardize", standardize)
        with self._enable_precision():
            path = _compute_ridge_path(*replace_names((self, held_out)), ridges, *flags)
            if not is_traced(path.status) and np.asarray(path.status).any():
                raise_for_invalid(
                    self._no_rows._replace(ridge=ridges), ("X", "y", "weights", "ridges")
                )
                for name, rows in ("This Moments", self), ("held_out", held_out or self):
                    rows._raise_if_invalid()
                    if not is_traced(rows._packed.rows) and not np.all(rows.weight != 0):
                        raise ValueError(
                            f"{name} has no rows of non-zero weight to score a ridge on."
                        )
                report_status(path.best(), self._no_rows)
        return self._names.fill_missing((held_out or self)._names).attach_to(path)

    def gram(self, intercept: bool = True) -> np.ndarray:
        """Return `X' W X` as a float64 NumPy array (p, p), with `X` centred if `intercept`."""
        if is_traced(self._packed.rows):
            raise TypeError("gram() needs concrete values. Call it outside jit and vmap.")
        intercept = check_flag("intercept", intercept)
        with jax.enable_x64(True):
            matrix = _compute_gram(replace_names(self), intercept)
            return np.asarray(matrix)[..., : self.columns, : self.columns]

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape: () for a single summary."""
        return self._packed.rows.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the data and of the fit."""
        return self._packed.dtype

    @property
    def count(self) -> Any:
        """The exact number of rows of non-zero weight, ignoring decay. Unavailable under `jit`."""
        count = self._sum_on_host("count", self._packed.rows)
        return np.vectorize(int, [np.int64])(count) if self.shape else int(count)

    @property
    def weight(self) -> Any:
        """The sum of the rows' weights, after decay. Unavailable under `jit`."""
        weight = self._sum_on_host("weight", self._packed.words.weight)
        return weight if self.shape else float(weight)

    def is_invalid(self) -> bool:
        """Return whether a row had NaN, infinity or a negative weight. False if traced."""
        count = self._packed.rows
        return not is_traced(count) and bool(np.isnan(np.asarray(count)).any())

    def __getitem__(self, index: Any) -> Moments:
        """Select batch elements with any NumPy-style `index` over the batch axes."""
        with self._enable_precision():
            return index_batch(self, self.shape, index)

    def __repr__(self) -> str:
        count = self._packed.rows
        is_concrete_scalar = (
            isinstance(count, np.ndarray | Array) and not is_traced(count) and count.ndim == 1
        )
        rows = f", count={self.count}" if is_concrete_scalar and not self.is_invalid() else ""
        if getattr(count, "ndim", 0) > 1:
            rows = f", shape={self.shape}"
        return f"Moments(columns={self.columns}, targets={self.targets}{rows})"

    def _fit_for_caller(self, intercept: bool, *penalty_args: Any) -> Fit:
        """Run `fit`, and attribute any warning to the caller's caller."""
        penalty = check_penalty(self._no_rows, self._names, *penalty_args)
        intercept = check_flag("intercept", intercept)
        with self._enable_precision():
            result = _fit_moments(replace_names(self), penalty, intercept)
            if not is_traced(result.status) and Status.INVALID_INPUT in np.asarray(result.status):
                self._raise_if_invalid()
            report_status(result, self._no_rows, penalty=penalty, stacklevel=4)
        return self._names.attach_to(result)

    def _score_of(self, fit: Fit) -> Array:
        """Compute `Fit.score` of `fit` on the summarised rows."""
        shape = fit.coef.shape[fit.status.ndim :]
        if shape != (self.columns, *self.targets):
            raise ValueError(
                f"This Moments summarises {self._shapes}, but coef has shape {shape}. Summarise "
                "the same columns and targets."
            )
        self._names.require_same("the fit", fit._names)
        with self._enable_precision():
            return _score_moments(replace_names(self), fit.coef, fit.intercept, fit.status.shape)

    def _require_alike(self, name: str, other: Any) -> None:
        if not isinstance(other, Moments):
            raise TypeError(
                f"{name} must be a Moments, but is a {type(other).__name__}. Summarise rows with "
                "Moments.of(X, y) first."
            )
        if (self.columns, self.targets) != (other.columns, other.targets):
            raise ValueError(
                f"{name} summarises {other._shapes}, but this summarises {self._shapes}. They "
                "must have the same columns."
            )
        if self.dtype != other.dtype:
            raise TypeError(
                f"{name} summarises {other.dtype} data, but this summarises {self.dtype} data. "
                "Cast all rows to one dtype."
            )
        self._names.require_same(name, other._names)

    def _raise_if_invalid(self) -> None:
        """Raise `ValueError` if the arrays were added or scaled, or a column was lost in a cast."""
        if is_traced(self._packed.rows):
            return
        was_added_up, is_unresolved = jax.device_get(_find_invalid_states(replace_names(self)))
        if was_added_up.any():
            raise ValueError(
                "The arrays of this Moments were added up or scaled, as by lax.psum, which "
                "gives no summary. Use merge_across(axis_name), merge or decay."
            )
        cast_error.raise_for_unresolved(
            is_unresolved.any(tuple(range(len(self.shape)))), self.columns, self.dtype
        )

    def _has_unresolved_columns(self) -> Array:
        return cast_error.find_unresolved_columns(self._rounding, self._packed)

    @property
    def _checked(self) -> Packed:
        """`_packed`, marked invalid if a column's variation is lost in its cast error."""
        return self._packed._replace(
            rows=jnp.where(self._has_unresolved_columns().any(), jnp.nan, self._packed.rows)
        )

    def _map_elements(self, function: Callable, *shared: Any) -> Any:
        """Return `function(element, *shared)` for each batch element, through `run_on_mesh`."""

        def map_elements(_: int, moments: Moments, *shared: Any) -> Any:
            return map_over_batch(lambda element: function(element, *shared), this=self.shape)(
                moments
            )

        return run_on_mesh(map_elements, self, *shared)

    def _sum_on_host(self, name: str, words: Array) -> np.ndarray:
        if is_traced(words):
            raise TypeError(f"{name} needs concrete values. Read it outside jit and vmap.")
        return np.asarray(words, np.float64).sum(-1)

    def _enable_precision(self) -> contextlib.AbstractContextManager:
        """Return a context that enables x64 for a float64 summary, whatever the global setting."""
        return jax.enable_x64(True) if is_double(self.dtype) else contextlib.nullcontext()

    @property
    def _no_rows(self) -> Data:
        X, y = (np.empty((0, *shape), self.dtype) for shape in ((self.columns,), self.targets))
        return Data(X, y, None, None)

    @property
    def _shapes(self) -> str:
        targets = f"(n, {self.targets[0]})" if self.targets else "(n,)"
        return f"X of shape (n, {self.columns}) and y of shape {targets}"


def summarise_data(data: Data) -> Moments:
    with jax.transfer_guard_host_to_device("allow"):  # For the cast error, which is on the host.
        return _build_moments(data, cast_error.measure_cast_error(data))


@cached_jit()
@standard_promotion()
def _build_moments(data: Data, rounding: cast_error.CastError) -> Moments:
    summary = run_on_mesh(
        lambda devices, data: packed.pack_problem(data.to_problem(True, devices)), data
    )
    return Moments(summary, rounding, data.columns, data.y.shape[1:])


@cached_jit()
@standard_promotion()
def merge_moments(a: Moments, b: Moments) -> Moments:
    def merge(a: Moments, b: Moments) -> Moments:
        weights = a._packed.words.weight[0], b._packed.words.weight[0]
        rounding = cast_error.merge_cast_errors(a._rounding, b._rounding, *weights)
        return Moments(packed.merge_packed(a._packed, b._packed), rounding, a.columns, a.targets)

    merge_each = map_over_batch(merge, this=a.shape, other=b.shape)
    return run_on_mesh(lambda _, *args: merge_each(*args), a, b)


@cached_jit()
@standard_promotion()
def _decay_moments(moments: Moments, factor: Array) -> Moments:
    def decay(element: Moments, factor: Array) -> Moments:
        return dataclasses.replace(element, _packed=packed.decay_packed(element._packed, factor))

    return moments._map_elements(decay, factor.astype(get_real_dtype(moments.dtype)))


@cached_jit(static_argnums=1)
@standard_promotion()
def _compute_gram(moments: Moments, intercept: bool) -> Array:
    return moments._map_elements(lambda element: packed.unpack_gram(element._packed, intercept))


@cached_jit()
@standard_promotion()
def _find_invalid_states(moments: Moments) -> tuple[Array, Array]:
    """Return `was_added_up` and the mask of unresolved columns for each batch element."""
    return moments._map_elements(
        lambda element: (
            packed.is_sum_of_summaries(element._packed),
            element._has_unresolved_columns(),
        )
    )


@defer_fallbacks
@cached_jit(static_argnums=2)
@standard_promotion()
def _fit_moments(moments: Moments, penalty: Penalty, intercept: bool) -> Fit:
    def solve(element: Moments, penalty: Penalty) -> Fit:
        solution = fits.solve_packed(element._checked, penalty.cast(element.dtype), intercept)
        return to_fit(solution, element._no_rows)

    return moments._map_elements(solve, penalty)


@defer_fallbacks
@cached_jit(static_argnums=(3, 4))
@standard_promotion()
def _compute_ridge_path(
    train: Moments, held_out: Moments | None, ridges: Array, intercept: bool, standardize: bool
) -> RidgePath:
    def compute_path(train: Moments, held_out: Moments | None, ridges: Array) -> RidgePath:
        ridges = ridges.astype(get_real_dtype(train.dtype))
        held_out_packed = None if held_out is None else held_out._checked
        analysis = fits.analyse_packed(
            train._checked, held_out_packed, ridges, intercept, standardize
        )
        weight = (held_out or train)._packed.words.weight.sum()
        analysis = analysis._replace(valid=analysis.valid & (weight > 0) & train._packed.rows.any())
        return to_path(analysis, ridges, train._packed.units.y, weight, train._no_rows)

    compute_paths = map_over_batch(
        compute_path, this=train.shape, held_out=(held_out or train).shape, ridges=()
    )
    return run_on_mesh(lambda _, *args: compute_paths(*args), train, held_out, ridges)


@cached_jit(static_argnums=3)
@standard_promotion()
def _score_moments(
    moments: Moments, coef: Array, intercept: Array, fit_shape: tuple[int, ...]
) -> Array:
    def score_element(moments: Moments, coef: Array, intercept: Array) -> Array:
        p, k = map(len, moments._packed.sizes)
        coef = coef.reshape(moments.columns, *(moments.targets or (1,)))
        coef = jnp.pad(coef, ((0, p - coef.shape[0]), (0, k - coef.shape[1])))
        return moments._no_rows.select_targets(
            fits.score_packed(moments._checked, coef, jnp.resize(intercept, (k,)))
        )

    score_batch = map_over_batch(
        score_element, moments=moments.shape, coef=fit_shape, intercept=fit_shape
    )
    return run_on_mesh(lambda _, *args: score_batch(*args), moments, coef, intercept)
