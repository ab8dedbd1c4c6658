"""Helpers shared by the plots: reading data, getting axes, and drawing any number of points."""

from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm

from .._model.alignment import RowLabels, get_column_labels
from .._model.conversion import as_numbers

DATA, MODEL, ERROR, GUIDE = "C0", "C1", "C3", "0.45"
MAX_POINTS = 5000
_BIN_COUNTS = 160, 120


class PlotData(NamedTuple):
    """`X` (n, p), `y` (n,) or (n, k) and `weights` (n,) in float64, with their labels."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    columns: list[str]
    target: str
    row_labels: RowLabels


def read_plot_data(X: Any, y: Any, weights: Any, several_targets: bool = False) -> PlotData:
    """Convert the inputs to `PlotData` and check their shapes. The fit checks their values."""
    labels = RowLabels.find(X=X, y=y, weights=weights)
    y, weights = labels.align_rows("y", y), labels.align_rows("weights", weights)
    features, target = _to_float_array("X", X), _to_float_array("y", y)
    if features.ndim not in (1, 2) or target.ndim not in (1, 2) or len(features) != len(target):
        raise ValueError(
            f"X must have shape (n, p) or (n,) and y shape (n,), but X has shape {features.shape} "
            f"and y has shape {target.shape}."
        )
    if not len(features):
        raise ValueError("X has no rows, so there is nothing to draw.")
    if target.ndim == 2 and not several_targets:
        if target.shape[1] != 1:
            raise ValueError(f"y has shape {target.shape}, but this draws one target. Pick one.")
        target = target[:, 0]
    weights = np.ones(len(features)) if weights is None else _to_float_array("weights", weights)
    if weights.shape != (len(features),):
        raise ValueError(
            f"weights must have shape ({len(features)},), one for each row of X, but has shape "
            f"{weights.shape}."
        )
    features = features.reshape(len(features), -1)
    default_names = ["x"] if features.shape[1] == 1 else [f"x{j}" for j in range(features.shape[1])]
    return PlotData(
        features,
        target,
        weights,
        _get_escaped_names(X) or default_names,
        (_get_escaped_names(y) or ["y"])[0],
        labels,
    )


def _to_float_array(name: str, value: Any) -> np.ndarray:
    with jax.enable_x64(True):  # Integers of 64 bits are then not checked against float32.
        array = np.asarray(as_numbers(name, value))
    if array.dtype.kind == "c":
        raise TypeError(f"{name} has dtype {array.dtype}. Convert it to real numbers to draw it.")
    return array.astype(np.float64, copy=False)


def _get_escaped_names(value: Any) -> list[str]:
    """Return the column names of `value`, escaping `$`, which would start matplotlib's mathtext."""
    names = get_column_labels(value) or [getattr(value, "name", None)]
    return [str(name).replace("$", r"\$") for name in names if name not in (None, "")]


def get_axes(ax: Axes | None, **options: Any) -> Any:
    return plt.figure(layout="constrained").add_subplot(**options) if ax is None else ax


def draw_points(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw a scatter plot or, above `MAX_POINTS`, a log density that still shows outliers."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= MAX_POINTS:
        size, alpha = (18, 0.9) if len(x) <= 300 else (6, 0.4)
        ax.scatter(x, y, s=size, color=DATA, alpha=alpha, linewidths=0, zorder=2)
        return
    column, x_edges = _assign_bins(x, _BIN_COUNTS[0])
    row, y_edges = _assign_bins(y, _BIN_COUNTS[1])
    counts = np.bincount(row * _BIN_COUNTS[0] + column, minlength=np.prod(_BIN_COUNTS))
    counts = np.ma.masked_equal(counts.reshape(_BIN_COUNTS[::-1]), 0)
    colormap = LinearSegmentedColormap.from_list("density", ["#8fbbdb", "#08306b"])
    ax.pcolormesh(x_edges, y_edges, counts, cmap=colormap, norm=LogNorm(), rasterized=True)
    ax.use_sticky_edges = False


def _assign_bins(values: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the bin index of each of `values`, and the `bin_count + 1` bin edges."""
    edges = np.histogram_bin_edges([values.min(), values.max()], bin_count)
    index = ((values - edges[0]) * (bin_count / (edges[-1] - edges[0]))).astype(np.intp)
    return np.minimum(index, bin_count - 1), edges
