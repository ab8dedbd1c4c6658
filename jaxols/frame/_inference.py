"""The result types of `ols`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.utils.constraints import LinearConstraints

import jaxols

from .._stored import publish_as, stored_as
from ._columns import TableSource, read_weights
from ._design import FormulaDesign, Matrices

_MEMBERS = [
    name
    for name in {*dir(jaxols.Inference), *(f.name for f in dataclasses.fields(jaxols.Inference))}
    if not name.startswith("_")
]


def _wrap_in_float64(function: Callable) -> Callable:
    """Wrap `function` to run with x64 and return NumPy arrays, which JAX cannot narrow on use."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            result = function(*args, **kwargs)
        return jax.tree.map(lambda a: np.array(a)[()] if isinstance(a, jax.Array) else a, result)

    return wrapper


@publish_as("jaxols.frame")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FrameFit(jaxols.Fit):
    """A `Fit` whose members and results are float64 NumPy arrays, whatever the x64 flag.

    Example:
        >>> from jaxols.frame import ols
        >>> line = ols("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 5, 4]}).fit
        >>> print(line.coef, line.coef.dtype)
        [0.8] float64
    """

    predict = _wrap_in_float64(jaxols.Fit.predict)
    residuals = _wrap_in_float64(jaxols.Fit.residuals)
    score = _wrap_in_float64(jaxols.Fit.score)
    orthogonality = _wrap_in_float64(jaxols.Fit.orthogonality)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        vars(self).update(jax.device_get(vars(self)))


@stored_as("jaxols.frame")
class FrameInference:
    """The members of `jaxols.Inference` as float64 NumPy arrays, and the formula's encoding.

    Methods take a dataframe instead of arrays, and return NaN for rows with missing values.

    Attributes:
        formula: The formula text passed to `ols`.
        names: The name of each entry of `params`, with "Intercept" first.
        dropped: The number of rows dropped for missing values.

    Example:
        >>> from jaxols.frame import ols
        >>> result = ols("y ~ x", {"x": [0, 1, 2, 3, 4], "y": [1, 3, 2, 5, 4]})
        >>> print(result.predict({"x": [10, None]}))
        [9.4 nan]
    """

    _design: FormulaDesign
    _weighted: bool | None = None  # `None` if a stored result does not record it.
    _weights_column: str | None = None
    _cluster_columns: tuple[str, ...] = ()

    def __init__(
        self,
        inference: jaxols.Inference,
        design: FormulaDesign,
        formula: str,
        dropped: int,
        note: str,
        weights: Any,
        cluster_columns: tuple[str, ...],
    ) -> None:
        self._inference, self._design = jax.device_get(inference), design
        self.formula, self.names, self.dropped = formula, design.names, dropped
        self._weighted, self._cluster_columns = weights is not None, cluster_columns
        self._weights_column = weights if isinstance(weights, str) else None
        self._notes = [f"Formula: {formula}"] + [note] * bool(note)

    def __getattr__(self, name: str) -> Any:
        if name not in _MEMBERS:
            raise AttributeError(f"FrameInference has no attribute {name!r}.")
        value = _wrap_in_float64(getattr)(self._inference, name)
        return value[()] if isinstance(value, np.ndarray) else value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_MEMBERS]

    def __repr__(self) -> str:
        return f"FrameInference({self.formula!r}, nobs={self.nobs}, dropped={self.dropped})"

    @property
    def fit(self) -> jaxols.Fit:
        """The `Fit`. Its methods take the arrays that `matrices` returns."""
        return FrameFit(**vars(jax.device_get(self._inference.fit)))

    def check(self) -> FrameInference:
        """Return the result if its status is `OK`, and otherwise raise."""
        self._inference.check()
        return self

    @_wrap_in_float64
    def conf_int(self, level: float = 0.95) -> Any:
        """Return each parameter's confidence interval at `level`: (q, 2) or (q, k, 2)."""
        return self._inference.conf_int(level)

    @_wrap_in_float64
    def wald(self, R: Any, q: Any = 0.0) -> jaxols.WaldTest:
        """Return the F test of `R @ params == q`, or of text `R` such as `"x = 0, z = 2 * w"`."""
        if isinstance(R, str):
            try:
                constraints = _parse_constraints(R, self.names)
            except (KeyError, FormulaicError, RuntimeError) as error:
                raise ValueError(
                    f"R must hold linear equations in {self.names}, but is {R!r}. Put a name that "
                    "is not a Python name in backticks."
                ) from error
            R, q = constraints.constraint_matrix, constraints.constraint_values
        return self._inference.wald(R, q)

    def summary(self, names: Iterable[Any] | None = None, notes: Iterable[str] = ()) -> Any:
        """Return a table that renders as text or HTML. Its footnotes count the dropped rows."""
        notes = [*self._notes, *([notes] if isinstance(notes, str) else notes)]
        with jax.enable_x64(True):
            return self._inference.summary(self.names if names is None else names, notes)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return the values of `summary` as a DataFrame, with a row per parameter and response."""
        index = pd.Index(self.names)
        if self.params.ndim == 2:
            index = pd.MultiIndex.from_product([index, self._design.responses])
        low, high = np.moveaxis(self.conf_int(level), -1, 0)
        columns = {"coef": self.params, "stderr": self.stderr, "t": self.tvalues}
        columns |= {"p": self.pvalues, "low": low, "high": high}
        return pd.DataFrame({name: a.ravel() for name, a in columns.items()}, index)

    def matrices(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `X`, without an intercept column, and `y`, for the complete rows of `data`."""
        matrices = self._design.apply(TableSource(data), True, {})
        X, y, _ = matrices.arrays(None)
        return X[: matrices.rows], y[: matrices.rows]

    def predict(self, data: Any) -> np.ndarray:
        """Return the predictions, (n,) or (n, k), at the rows of `data`, which needs no response.

        A prediction that is not identified is NaN, as in an empty cell of an interaction.
        """
        return self._compute_per_row(
            TableSource(data), None, False, lambda X, y, w: self._predict(X)
        )

    def residuals(self, data: Any) -> np.ndarray:
        """Return the response minus `predict(data)`: (n,) or (n, k)."""
        return self._compute_per_row(
            TableSource(data), None, True, lambda X, y, w: y - self._predict(X)
        )

    def mean_interval(self, data: Any, level: float = 0.95) -> np.ndarray:
        """Return confidence intervals for the mean response at each row: (n, 2) or (n, k, 2)."""
        interval = self._inference.mean_interval
        return self._compute_per_row(
            TableSource(data), None, False, lambda X, y, w: interval(X, level)
        )

    def predict_interval(
        self, data: Any, level: float = 0.95, *, weights: Any = None
    ) -> np.ndarray:
        """Return prediction intervals for a new response at each row: (n, 2) or (n, k, 2).

        `weights` defaults to the fit's weights column if `data` has it, and otherwise to one.
        """
        source, interval = TableSource(data), self._inference.predict_interval
        if weights is None and self._weights_column in source.names:
            weights = self._weights_column
        return self._compute_per_row(
            source, weights, False, lambda X, y, w: interval(X, level, weights=w)
        )

    def leverage(self, data: Any, weights: Any = None) -> np.ndarray:
        """Return the diagonal of the hat matrix, (n,). `data` must be the fitted table.

        Pass the fit's `weights` again, unless they were the name of a column.
        """
        return self._compute_influence(
            data, weights, lambda X, y, w: self._inference.leverage(X, w)
        )

    def cooks_distance(self, data: Any, weights: Any = None) -> np.ndarray:
        """Return each row's Cook's distance, (n,) or (n, k). Arguments are as for `leverage`."""
        return self._compute_influence(data, weights, self._inference.cooks_distance)

    def _predict(self, X: np.ndarray) -> np.ndarray:
        fit = self.fit
        predicted = X @ fit.coef + fit.intercept
        if self.identified.all():
            return predicted
        return np.where(np.isinf(self._inference.mean_interval(X)[..., 0]), np.nan, predicted)

    def _compute_per_row(
        self, source: TableSource, weights: Any, response: bool, compute: Callable
    ) -> np.ndarray:
        weights, missing = read_weights(source, weights)
        return _compute_and_scatter(self._design.apply(source, response, missing), weights, compute)

    def _compute_influence(self, data: Any, argument: Any, compute: Callable) -> np.ndarray:
        """Return `compute(X, y, weights)` per row: NaN if dropped, and zero at weight zero."""
        source = TableSource(data)
        weights, missing = read_weights(
            source, self._weights_column if argument is None else argument
        )
        if weights is None and self._weighted:
            raise ValueError(
                "The fit had weights, which a result does not keep. Pass the same weights here."
            )
        for name in self._cluster_columns:
            if name in source.names:
                missing[name] = source.column(name, "cov").isna().to_numpy()
        weightless = np.zeros(source.rows, bool) if weights is None else weights == 0
        matrices = self._design.apply(source, True, missing, weightless)
        if weights is None and self._weighted is None:
            self._require_unweighted(matrices)
        result = _compute_and_scatter(matrices, weights, compute)
        result[~np.logical_or.reduce([~weightless, *matrices.missing.values()])] = 0
        return result

    def _require_unweighted(self, matrices: Matrices) -> None:
        """Raise unless the unweighted leverages sum to the rank, as with the fit's weights."""
        X, _, ones = matrices.arrays(None)
        if not np.isclose(
            _wrap_in_float64(self._inference.leverage)(X, ones).sum(), self.nobs - self.dof
        ):
            raise ValueError(
                "This stored result does not say whether its fit had weights. Pass them here, or "
                "weights=1 if it had none."
            )


def _compute_and_scatter(
    matrices: Matrices, weights: np.ndarray | None, compute: Callable
) -> np.ndarray:
    """Return `compute(X, y, weights)` at the rows in `matrices.kept`, and NaN at the others."""
    values = _wrap_in_float64(compute)(*matrices.arrays(weights))
    result = np.full((len(matrices.row_mask), *values.shape[1:]), np.nan)
    result[matrices.row_mask] = values[: matrices.rows]
    return result


def _parse_constraints(text: str, names: list[str]) -> LinearConstraints:
    """Parse `text`, escaping numeric `names` such as `1`, which formulaic reads as literals."""
    text = re.sub(r"`(\d[\d.]*)`", r"`#\1`", text)
    return LinearConstraints.from_spec(text, [re.sub(r"^(\d[\d.]*)$", r"#\1", n) for n in names])
