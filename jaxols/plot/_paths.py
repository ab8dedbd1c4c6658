"""Plots of the coefficients and the held-out error against the penalty."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

import jaxols

from .._model.alignment import get_row_index
from ._common import DATA, GUIDE, PlotData, get_axes, read_plot_data

_MAX_LEGEND_LINES = 8
_MAX_LINES = 200


def ridge_path(
    X: Any, y: Any = None, ridges: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw the coefficients and the cross-validated error against the ridge, and mark the best.

    At most the 200 largest coefficients are drawn.

    Args:
        X, y: As for `jaxols.ridge_path`. Or pass a `RidgePath` alone.
        ridges: By default, 50 values, from almost no shrinkage to almost full shrinkage.
        ax: Where to draw. By default, in a new figure. The error gets a second vertical axis.
        options: `intercept`, `weights`, `folds` and `standardize`, for `jaxols.ridge_path`.

    Example:
        >>> from jaxols import plot
        >>> plot.ridge_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).get_xscale()
        'log'
    """
    with jax.enable_x64(True):
        if isinstance(X, jaxols.RidgePath):
            path, names = X, _check_path_and_get_names(X, y, ridges, options)
        else:
            table, options = _read_path_data(X, y, options)
            ridges = (
                _build_ridge_grid(table, options.get("intercept", True), options.get("standardize"))
                if ridges is None
                else ridges
            )
            path, names = jaxols.ridge_path(table.X, table.y, ridges, **options), table.columns
        return _draw_path(
            ax, "ridge", names, path.ridges, path.coef, path.cv_error, path.best_ridge()
        )


def lasso_path(
    X: Any, y: Any = None, lassos: Any = None, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw the coefficients against the lasso and, with `folds`, the held-out error and best lasso.

    Args:
        X, y, lassos: As for `jaxols.lasso_path`. Or pass a `LassoPath` alone.
        ax: Where to draw. By default, in a new figure.
        options: The other arguments of `jaxols.lasso_path`.

    Example:
        >>> from jaxols import plot
        >>> plot.lasso_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).get_xlabel()
        'lasso'
    """
    with jax.enable_x64(True):
        if isinstance(X, jaxols.LassoPath):
            path, names = X, _check_path_and_get_names(X, y, lassos, options)
        else:
            table, options = _read_path_data(X, y, options)
            options |= {} if lassos is None else {"lassos": lassos}
            # A dataframe keeps its labels, which a penalty for each column may be matched to.
            columns = X if table.X.ndim == np.ndim(X) and get_row_index(X) is not None else table.X
            path, names = jaxols.lasso_path(columns, table.y, **options), table.columns
        best = None if path.cv_error is None else path.best_lasso()
        return _draw_path(ax, "lasso", names, path.lassos, path.coef, path.cv_error, best)


def _check_path_and_get_names(path: Any, y: Any, penalties: Any, options: dict) -> list[str]:
    if y is not None or penalties is not None or options or path.status.ndim:
        raise TypeError(
            f"A {type(path).__name__} is drawn alone: not in a batch, and with no data."
        )
    return [f"x{j}" for j in range(path.coef.shape[1])]


def _read_path_data(X: Any, y: Any, options: dict) -> tuple[PlotData, dict]:
    """Return the plot data, and `options` with `weights` and `folds` aligned to its rows."""
    table = read_plot_data(X, y, options.get("weights"), several_targets=True)
    options = options | ({"weights": table.weights} if "weights" in options else {})
    return table, options | {"folds": table.row_labels.align_rows("folds", options.get("folds"))}


def _draw_path(
    ax: Axes | None, label: str, names: list[str], penalties: Any, coef: Any, error: Any, best: Any
) -> Axes:
    order = np.argsort(np.asarray(penalties))
    penalties, coef = (np.asarray(a)[order] for a in (penalties, coef))
    ax = get_axes(ax)
    if penalties[0] > 0:
        ax.set_xscale("log")
    elif penalties[-1] > 0:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0][0], linscale=0.5)
    ax.axhline(0, color=GUIDE, linewidth=0.5)
    lines = coef.reshape(len(penalties), -1).T
    if len(lines) == len(names) <= _MAX_LEGEND_LINES:
        handles = [
            ax.plot(penalties, line, label=n)[0] for line, n in zip(lines, names, strict=True)
        ]
    else:
        largest = lines[np.argsort(-np.abs(lines).max(1))[:_MAX_LINES]]
        curves = [np.column_stack([penalties, line]) for line in largest]
        ax.add_collection(LineCollection(curves, colors=DATA, linewidths=0.8, alpha=0.5))
        ax.autoscale_view()
        handles = []
    ax.set(xlabel=label, ylabel="coefficient")
    if error is not None:
        error_axes = ax.twinx()
        mean_error = np.asarray(error)[order].reshape(len(penalties), -1).mean(1)
        handles += error_axes.plot(penalties, mean_error, "--", color="0.1", label="held-out error")
        handles += [
            error_axes.axvline(
                float(best), color=GUIDE, linestyle=":", label=f"best: {float(best):.3g}"
            )
        ]
        error_axes.set_ylabel("held-out mean squared error")
    legend_options = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
    if handles:
        ax.legend(handles=handles, ncols=4, fontsize="small", **legend_options)
    return ax


def _build_ridge_grid(table: PlotData, intercept: bool, standardize: Any) -> np.ndarray:
    """Return 50 ridges around the columns' sums of squares, the size that halves a coefficient."""
    weighted_rows = np.flatnonzero(table.weights)
    sample = table.X[weighted_rows[:: len(weighted_rows) // 1000 + 1]]
    squares = (sample.var(0) if intercept else (sample**2).mean(0)) * table.weights.sum()
    squares = np.full(len(squares), table.weights.sum()) if standardize else squares
    squares = squares[(squares > 0) & (squares < np.inf)]
    low, high = (squares.min(), squares.sum()) if len(squares) else (1, 1)
    return np.geomspace(1e-4 * low, 1e2 * high, 50)
