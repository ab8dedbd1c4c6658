"""`ols`, which fits a formula to a table and returns a `FrameInference`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from formulaic.utils.context import capture_context

import jaxols

from .._execution.padding import pad_array
from ._categories import encode_levels
from ._columns import TableSource, check_text_labels, read_weights
from ._constant import centre_statistics_if_constant
from ._design import Matrices, describe_missing, fit_design
from ._formula import get_factor_trees, parse_formula
from ._inference import FrameInference
from ._variables import resolve_variables

_DEFAULT_COVARIANCE = jaxols.Classical()


def ols(
    formula: str,
    data: Any,
    *,
    weights: Any = None,
    cov: Any = _DEFAULT_COVARIANCE,
    context: Mapping[str, Any] | None = None,
) -> FrameInference:
    """Run `jaxols.infer` on a formula and a dataframe, in float64 regardless of the x64 flag.

    A row is dropped if a column of the formula, its weight or its cluster is missing. A formula is
    Python code and runs as such, so never pass one from an untrusted source.

    Args:
        formula: In formulaic's language, such as `"np.log(wage) ~ age * sex + C(year)"`.
        data: A pandas or polars DataFrame, or a dict of columns.
        weights: The name of a column of precision weights, or one for each row. A pandas Series,
            here or anywhere else, is matched to the rows by its index.
        cov: As for `infer`. `Cluster` also takes names of columns: `Cluster("firm", "year")`.
        context: The values of the formula's non-column names. By default, the caller's variables.

    Example:
        >>> from jaxols.frame import ols
        >>> result = ols("y ~ x", {"x": [0, 1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4, None]})
        >>> print(result.names, result.params, result.dropped)
        ['Intercept', 'x'] [1.4 0.8] 1
    """
    source = TableSource(data)
    weight, missing = read_weights(source, weights)
    sides = parse_formula(formula, source.names)
    scope = capture_context(1) if context is None else context
    variables = resolve_variables([*get_factor_trees(*sides).values()], source, scope or {})
    clusters = _read_clusters(source, cov)
    missing |= {name: codes < 0 for name, codes in clusters}
    weightless = np.zeros(source.rows, bool) if weight is None else weight == 0
    design, matrices = fit_design(sides, variables, missing, weightless)
    # A row of weight zero is not used, but is only counted as dropped if it lacks a value.
    is_complete = matrices.row_mask | ~np.logical_or.reduce(
        [~weightless, *matrices.missing.values()]
    )
    note = describe_missing(matrices.missing, is_complete)
    cluster_columns = cov.columns if clusters else ()
    X, y, weight = matrices.arrays(weight)
    if clusters:
        labels = (pad_array(codes[matrices.row_mask], (len(X),), np.int32) for _, codes in clusters)
        cov = jaxols.Cluster(*labels, small_sample=cov.small_sample)
    try:
        with jax.enable_x64(True):
            inference = jaxols.infer(X, y, intercept=design.intercept, weights=weight, cov=cov)
    except ValueError as error:
        _raise_for_infinity(matrices)
        raise ValueError(f"{error} {note}".strip()) from None
    if not design.intercept:
        with jax.enable_x64(True):
            inference = centre_statistics_if_constant(inference, X, y, weight, cov)
    dropped_count = source.rows - int(np.count_nonzero(is_complete))
    return FrameInference(inference, design, formula, dropped_count, note, weights, cluster_columns)


def _read_clusters(source: TableSource, cov: Any) -> list[tuple[str, np.ndarray]]:
    """Return `(name, codes)` for each clustering of `cov`. Missing labels have negative codes."""
    if not isinstance(cov, jaxols.Cluster):
        return []
    if cov.columns:
        columns = [(name, source.column(name, "cov")) for name in cov.columns]
        for name, labels in columns:
            check_text_labels(name, labels, "give it a categorical dtype")
        return [(name, encode_levels(labels)[0]) for name, labels in columns]
    pairs = zip(cov.NAMES, cov.align_to_rows(source.labels).codes, strict=False)
    return [(name, source.vector(codes, name).to_numpy()) for name, codes in pairs]


def _raise_for_infinity(matrices: Matrices) -> None:
    for name, values in (matrices.y | matrices.X).items():
        if (is_nonfinite := ~np.isfinite(values)).any():
            row = np.flatnonzero(matrices.row_mask)[is_nonfinite.argmax()]
            raise ValueError(
                f"{name} is {values[is_nonfinite.argmax()]} in row {row} of data, counting from 0. "
                "Replace the value or drop the row."
            ) from None
