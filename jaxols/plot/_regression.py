"""The fitted line, and the diagnostics of a fit."""

import statistics
from typing import Any, Literal

import jax
import numpy as np
from matplotlib.axes import Axes

import jaxols

from .._adapters import round_up_row_count
from .._execution.padding import pad_array
from ._common import (
    ERROR,
    GUIDE,
    MAX_POINTS,
    MODEL,
    PlotData,
    draw_points,
    get_axes,
    read_plot_data,
)

_DEFAULT_COVARIANCE = jaxols.Classical()
_MAX_RESIDUAL_LINES = 200
_KINDS = "fitted", "quantiles", "scale", "leverage"
_STANDARDISED_LABEL = "standardised residual"


def _pad_rows(table: PlotData) -> list[np.ndarray]:
    rows = round_up_row_count(*table.X.shape)
    return [pad_array(a, (rows, *a.shape[1:]), np.float64) for a in table[:3]]


def fit(
    x: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    cov: Any = _DEFAULT_COVARIANCE,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the points, the fitted line, its confidence band and, up to 200 points, the residuals.

    Args:
        x, y: (n,).
        intercept, weights, cov: As for `jaxols.infer`.
        level: The confidence level of the band, which is for the mean of `y`.
        ax: Where to draw. By default, in a new figure.

    Example:
        >>> from jaxols import plot
        >>> plot.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).get_legend_handles_labels()[1]
        ['y = 0.8 x + 1.4', '95% band', 'residuals']
    """
    table = read_plot_data(x, y, weights)
    if table.X.shape[1] != 1:
        raise ValueError(
            f"x must be one column, but has shape {table.X.shape}. For several, use plot.residuals."
        )
    x, y = table.X[table.weights != 0, 0], table.y[table.weights != 0]
    if isinstance(cov, jaxols.Cluster):
        # `cov` has one label per input row, so the rows cannot be padded.
        X = table.X
        target = table.y
        weights = table.weights
        cov = cov.align_to_rows(table.row_labels)
    else:
        X, target, weights = _pad_rows(table)
    with jax.enable_x64(True):
        result = jaxols.infer(X, target, intercept=intercept, weights=weights, cov=cov)
        grid = np.linspace(x.min(), x.max(), 100)
        band = np.asarray(result.mean_interval(grid, level))
        slope, offset = float(result.fit.coef[0]), float(result.fit.intercept)

    ax = get_axes(ax)
    draw_points(ax, x, y)
    intercept_text = f" {'-' if offset < 0 else '+'} {abs(offset):.4g}" * intercept
    equation = f"{table.target} = {slope:.4g} {table.columns[0]}{intercept_text}"
    handles = [
        *ax.plot(grid, slope * grid + offset, color=MODEL, linewidth=2, zorder=3, label=equation),
        ax.fill_between(
            grid, *band.T, color=MODEL, alpha=0.25, linewidth=0, label=f"{100 * level:g}% band"
        ),
    ]
    if len(x) <= _MAX_RESIDUAL_LINES:
        endpoints = y, slope * x + offset
        handles += [
            ax.vlines(x, *endpoints, color=GUIDE, linewidth=0.7, zorder=1, label="residuals")
        ]
    ax.set(xlabel=table.columns[0], ylabel=table.target)
    ax.legend(handles=handles, loc="upper left" if slope >= 0 else "upper right")
    return ax


def residuals(
    X: Any,
    y: Any,
    kind: Literal["fitted", "quantiles", "scale", "leverage"] = "fitted",
    *,
    intercept: bool = True,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one of the four standard diagnostic plots for the fit of `y`, (n,), to `X`, (n, p).

    Args:
        kind: "fitted" shows curvature, "quantiles" heavy tails, "scale" unequal variance, and
            "leverage" the rows that the fit depends on most, with their row indices.
        intercept, weights: As for `jaxols.infer`. Residuals are scaled by `sqrt(weights)`.
        ax: Where to draw. By default, in a new figure.

    Example:
        >>> from jaxols import plot
        >>> plot.residuals([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], "quantiles").get_xlabel()
        'normal quantile'
    """
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, but is {kind!r}.")
    table = read_plot_data(X, y, weights)
    rows = np.flatnonzero(table.weights)
    X, y, weights = _pad_rows(table)
    with jax.enable_x64(True):
        result = jaxols.infer(X, y, intercept=intercept, weights=weights)
        fitted = np.asarray(result.fit.predict(X))[rows]
        leverage = np.asarray(result.leverage(X, weights))[rows]
        sigma, parameter_count = float(result.sigma), int(result.nobs - result.dof)
    weighted_residuals = (y[rows] - fitted) * np.sqrt(weights[rows])
    # A row with a leverage of one has no residual to standardise.
    residual_std = sigma * np.sqrt(np.where(leverage < 1 - 1e-10, 1 - leverage, np.nan))
    standardised = weighted_residuals / residual_std if sigma else np.zeros_like(weighted_residuals)

    ax = get_axes(ax)
    if kind == "fitted":
        ax.axhline(0, color=GUIDE, linewidth=0.8)
        _draw_with_trend(ax, fitted, weighted_residuals, "residual")
    elif kind == "scale":
        _draw_with_trend(ax, fitted, np.sqrt(np.abs(standardised)), f"√|{_STANDARDISED_LABEL}|")
    elif kind == "quantiles":
        _draw_quantiles(ax, standardised)
    else:
        _draw_influence(ax, leverage, standardised, rows, max(parameter_count, 1))
    return ax


def _draw_with_trend(ax: Axes, fitted: np.ndarray, values: np.ndarray, label: str) -> None:
    """Draw `values` against `fitted`, with a trend line through the means of equal-size groups."""
    draw_points(ax, fitted, values)
    fitted, values = fitted[np.isfinite(values)], values[np.isfinite(values)]
    if (group_count := min(int(len(fitted) ** 0.4), 30)) > 2:
        groups = np.array_split(np.argsort(fitted), group_count)
        means = np.array([(fitted[group].mean(), values[group].mean()) for group in groups])
        ax.plot(*means.T, color=MODEL, linewidth=2, zorder=3)
    ax.set(xlabel="fitted value", ylabel=label)


def _draw_quantiles(ax: Axes, standardised: np.ndarray) -> None:
    ordered = np.sort(standardised[np.isfinite(standardised)])
    ranks = np.arange(n := len(ordered))
    if n > MAX_POINTS:
        # Subsample geometrically: every rank in the tails, and fewer towards the median.
        lower = np.unique(np.geomspace(1, n / 2, 1000).astype(int)) - 1
        ranks = np.concatenate([lower, n - 1 - lower[::-1]])
    quantile = statistics.NormalDist().inv_cdf
    draw_points(ax, np.array([quantile((rank + 0.5) / n) for rank in ranks]), ordered[ranks])
    ax.axline((0, 0), slope=1, color=MODEL, linewidth=1.5, zorder=1)
    ax.set(xlabel="normal quantile", ylabel=_STANDARDISED_LABEL)


def _draw_influence(
    ax: Axes, leverage: np.ndarray, standardised: np.ndarray, rows: np.ndarray, parameter_count: int
) -> None:
    draw_points(ax, leverage, standardised)
    ax.axhline(0, color=GUIDE, linewidth=0.8)
    influence = np.nan_to_num(standardised**2 * leverage / np.maximum(1 - leverage, 1e-10))
    for i in np.argpartition(-influence, min(3, len(rows) - 1))[:3]:
        position = leverage[i], standardised[i]
        ax.annotate(str(rows[i]), position, (4, 0), textcoords="offset points", va="center", size=8)
    ax.margins(0.1)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim(), xlabel="leverage", ylabel=_STANDARDISED_LABEL)
    grid = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    bound = np.sqrt(0.5 * parameter_count * (1 - grid) / grid)
    if bound[-1] < np.abs(ax.get_ylim()).max():
        lines = ax.plot(grid, bound, grid, -bound, color=ERROR, linestyle="--", linewidth=1)
        ax.legend(lines[:1], ["Cook's distance 0.5"])
