"""Geometric plots of a fit: as an orthogonal projection, and as the minimum of the loss surface."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

import jaxols

from .._model.alignment import align_to_columns, get_column_labels
from ._common import DATA, ERROR, MODEL, PlotData, get_axes, read_plot_data


def projection(X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw `y`, the plane of two columns, the projection of `y` onto it, and the residual.

    For any row count, the three vectors span at most three dimensions, so all angles are preserved.
    The columns are rescaled to fit the plot.

    Args:
        X: (n, 2), or (n,) for a column of ones and that column.
        y: (n,).
        ax: Axes with `projection="3d"`. By default, in a new figure.

    Example:
        >>> from jaxols import plot
        >>> plot.projection([[1, 0], [0, 1], [0, 0]], [1, 2, 3]).name
        '3d'
    """
    if ax is not None and ax.name != "3d":
        raise TypeError("ax must be three-dimensional: figure.add_subplot(projection='3d').")
    table = read_plot_data(X, y, None)
    if table.X.shape[1] not in (1, 2):
        raise ValueError(f"X must have one or two columns, but has shape {table.X.shape}.")
    first, second, target = _compute_coordinates(table).T
    projected = target * [1, 1, 0]
    columns = [
        v * np.clip(1, 0.35 / _compute_norm(v), 0.6 / _compute_norm(v)) for v in (first, second)
    ]
    corners = np.array([np.zeros(3), projected, *columns])
    low, high = corners.min(0) - 0.15, corners.max(0) + np.array([0.3, 0.15, 0])

    axes_3d = get_axes(ax, projection="3d")
    axes_3d.computed_zorder = False
    plane = [(low[0], low[1], 0), (high[0], low[1], 0), (high[0], high[1], 0), (low[0], high[1], 0)]
    colors = {"facecolor": (DATA, 0.12), "edgecolor": (DATA, 0.4)}
    axes_3d.add_collection3d(Poly3DCollection([plane], clip_on=False, **colors))
    for column, name in zip(columns, ["1", *table.columns][-2:], strict=True):
        _draw_arrow(axes_3d, column, DATA, name)
    _draw_arrow(axes_3d, projected, MODEL, "projection")
    _draw_arrow(axes_3d, target, "0.1", table.target)
    axes_3d.plot(*np.array([projected, target]).T, color=ERROR, linestyle="--", label="residual")
    if target[2] > 0.02:
        axes_3d.text(*(0.35 * projected + 0.65 * target), "  residual", color=ERROR, va="center")
    if (size := min(0.07, target[2] / 2, _compute_norm(projected) / 2)) > 0.005:
        back, up = (-size * projected / _compute_norm(projected), np.array([0, 0, size]))
        axes_3d.plot(*(projected + np.array([back, back + up, up])).T, color=ERROR, linewidth=1)

    axes_3d.view_init(elev=24, azim=-78)
    low[2], high[2] = 0, max(target[2], 0.3)
    axes_3d.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), zlim=(low[2], high[2]))
    axes_3d.set_box_aspect(high - low, zoom=1.08)
    axes_3d.set_proj_type("ortho")
    axes_3d.set_axis_off()
    return axes_3d


def _compute_norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector))


def _compute_coordinates(table: PlotData) -> np.ndarray:
    """Return the two columns and `y` as the columns of a (3, 3) matrix, in an orthonormal basis.

    The first two axes span the columns, and all three vectors are divided by the norm of `y`.
    """
    ones = [np.ones(len(table.y))] * (table.X.shape[1] == 1)
    vectors = np.column_stack([*ones, table.X, table.y])
    if (invalid := ~np.isfinite(vectors).all(1)).any():
        raise ValueError(f"Row {invalid.argmax()} of X or y holds NaN or infinity. Drop that row.")
    r_factor = np.linalg.qr(np.pad(vectors, ((0, 3), (0, 0)))).R
    r_factor *= np.where(r_factor.diagonal() < 0, -1, 1)[:, None]
    if not r_factor[0, 0] or r_factor[1, 1] <= 1e-14 * _compute_norm(r_factor[:, 1]):
        raise ValueError("The two columns lie on one line, so they span no plane to draw.")
    # With the projection along the first axis, one viewpoint always shows the right angle.
    angle = np.arctan2(r_factor[1, 2], r_factor[0, 2])
    r_factor[:2] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] @ r_factor[:2]
    return r_factor / (_compute_norm(r_factor[:, 2]) or 1)


def _draw_arrow(axes_3d: Any, tip: np.ndarray, color: str, label: str) -> None:
    if (length := _compute_norm(tip)) < 1e-3:
        return
    head_ratio = min(0.06 / length, 0.4)
    axes_3d.quiver(
        0, 0, 0, *tip, color=color, linewidth=2, arrow_length_ratio=head_ratio, label=label
    )
    alignment = "left" if tip[0] >= 0 else "right"
    axes_3d.text(*tip * (1 + 0.02 / length), label, color=color, ha=alignment, va="center")


def descent(
    X: Any,
    y: Any,
    steps: int = 50,
    *,
    intercept: bool = True,
    weights: Any = None,
    ridge: Any = 0.0,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the gradient descent iterates over the loss contours, and the loss curve in an inset.

    The inset shows the excess of the loss over its minimum.

    Args:
        X: (n,) with an intercept, or (n, 2) without, so that there are two parameters.
        y: (n,).
        steps, intercept, weights, ridge: As for `jaxols.descent_path`.
        ax: Where to draw. By default, in a new figure.
        options: `step_size`, `momentum` and `init`, for `jaxols.descent_path`.

    Example:
        >>> from jaxols import plot
        >>> plot.descent([0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).get_xlabel()
        'intercept'
    """
    table = read_plot_data(X, y, weights)
    ridge = align_to_columns("ridge", ridge, get_column_labels(X))
    if table.X.shape[1] + intercept != 2:
        raise ValueError(
            f"The picture needs two parameters, but X has shape {table.X.shape} and intercept is "
            f"{intercept}. Pass one column, or two with intercept=False."
        )
    problem = {"intercept": intercept, "weights": table.weights, "ridge": ridge}
    with jax.enable_x64(True):
        path = jax.device_get(jaxols.descent_path(table.X, table.y, steps, **problem, **options))
        exact = jax.device_get(jaxols.fit(table.X, table.y, **problem))
    iterates = np.column_stack([path.intercept] * intercept + [path.coef])
    optimum = np.hstack([exact.intercept] * intercept + [exact.coef])
    # Truncate a diverging descent, whose later iterates would make the contours too small to see.
    iterates = iterates[np.logical_and.accumulate(path.loss <= 30 * path.loss[0])]

    ax = get_axes(ax)
    _draw_contours(ax, _compute_half_hessian(table, intercept, ridge), optimum, iterates)
    ax.plot(*iterates.T, "o-", color=MODEL, markersize=3.5, linewidth=1.2, label="gradient descent")
    ax.plot(*optimum, "*", color=ERROR, markersize=13, label="closed form")
    names = ["intercept", *(f"coefficient of {name}" for name in table.columns)][-2:]
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.legend(loc="upper left")
    _draw_loss_curve(ax, np.asarray(path.loss), float(exact.rss + np.sum(ridge * exact.coef**2)))
    return ax


def _compute_half_hessian(table: PlotData, intercept: bool, ridge: Any) -> np.ndarray:
    has_weight = table.weights != 0
    design = np.column_stack([np.ones(has_weight.sum())] * intercept + [table.X[has_weight]])
    penalty = np.broadcast_to(ridge, 2) * [not intercept, 1]
    return (design.T * table.weights[has_weight]) @ design + np.diag(penalty)


def _draw_contours(
    ax: Axes, half_hessian: np.ndarray, optimum: np.ndarray, iterates: np.ndarray
) -> None:
    """Draw evenly spaced loss contours, with a margin above `iterates` for the inset."""
    points = np.vstack([iterates, optimum])
    span = np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    low, high = points.min(0) - span * [0.15, 0.2], points.max(0) + span * [0.3, 0.75]
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 200).T), -1)
    excess = np.einsum("...i,ij,...j", grid - optimum, half_hessian, grid - optimum)
    levels = (np.arange(0.3, 14) / 14) ** 2 * (excess.max() or 1)
    ax.contour(grid[..., 0], grid[..., 1], excess, levels, colors=DATA, linewidths=0.7, alpha=0.6)


def _draw_loss_curve(ax: Axes, losses: np.ndarray, min_loss: float) -> None:
    """Draw `losses - least` on a log scale in an inset, omitting values at rounding level."""
    inset, excess = ax.inset_axes((0.68, 0.74, 0.3, 0.24)), losses - min_loss
    visible = (excess > 1e-12 * min_loss) & (excess > 1e-24 * losses[0]) & (excess < 1e100)
    inset.plot(np.where(visible, excess, np.nan), color=MODEL)
    inset.set_yscale("log" if visible.any() else "linear")
    inset.tick_params(which="both", labelsize="x-small")
    inset.text(0.96, 0.93, "excess loss", transform=inset.transAxes, ha="right", va="top", size=9)
    inset.set_xlabel("step", size="x-small", labelpad=0)
