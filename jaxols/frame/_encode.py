"""Encodes evaluated factors as matrix columns. formulaic chooses the contrasts and the names."""

import ast
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.materializers import PandasMaterializer
from formulaic.materializers.types import EvaluatedFactor
from formulaic.transforms import C

from ._categories import build_unknown_category_error, encode_levels, locate_levels
from ._formula import Side
from ._usage import find_names, get_callee_name
from ._values import Category, has_encoder, split_columns

MAX_COLUMNS = 10_000
_MATRIX_COPY_COUNT = 3  # formulaic's columns, the matrix made of them, and the fit's working space.


def encode_side(
    side: Side, trees: Mapping[str, ast.expr], values: Mapping[str, Any], rows: int
) -> tuple[dict[str, np.ndarray], Side]:
    """Return the columns by name, without the intercept, and `side` with their encoding."""
    materializer, widths = PandasMaterializer(pd.DataFrame(index=pd.RangeIndex(rows))), {}
    terms = side.build_terms()
    for factor in {factor for term in terms for factor in term.factors if factor in trees}:
        name = factor.expr
        value, widths[name] = _prepare_factor(
            name, trees[name], values[name], side.levels.get(name)
        )
        # With its cache filled, formulaic evaluates nothing and drops no rows.
        materializer.factor_cache[name] = EvaluatedFactor(factor, value, set())
    _check_matrix_size(side, widths, rows)
    spec = ModelSpec(SimpleFormula(terms, _ordering="none"), output="pandas")
    matrix: Any = materializer.get_model_matrix(spec)
    if not side.columns:
        states = matrix.model_spec.encoder_state.items()
        is_category = {name: kind.value == "categorical" for name, (kind, _) in states}
        levels = {name: a["categories"] for name, (_, a) in states if "categories" in a}
        side = Side(side.terms, list(matrix.columns), is_category, levels)
    if len(side.columns) != matrix.shape[1]:
        raise ValueError(
            f"The formula makes {matrix.shape[1]} columns from these rows, but made "
            f"{len(side.columns)} in the fit. Give each term the same shape as it had there."
        )
    names = side.columns[side.has_intercept :]
    columns = [values.to_numpy() for _, values in matrix.items()][side.has_intercept :]
    return dict(zip(names, columns, strict=True)), side


def _prepare_factor(
    name: str, tree: ast.expr, value: Any, levels: list[Any] | None
) -> tuple[Any, int]:
    """Return `value` in the form that formulaic accepts, and its maximum column count."""
    if not isinstance(value, Category) and not has_encoder(value):
        return value, len(split_columns(value))
    labels = split_columns(value)[0]
    if levels is None and isinstance(value, Category) and value.levels is not None:
        levels = list(value.levels)
    if levels is None:
        codes, levels = encode_levels(labels)
    else:
        codes, unknown = locate_levels(labels, levels)
        if unknown:
            calls = set(map(get_callee_name, ast.walk(tree))) | {"np", "pd", "contr"}
            columns = [column for column in find_names(tree) if column not in calls]
            raise build_unknown_category_error(columns[:1], name, unknown)
    if not isinstance(value, Category):
        return value, max(levels) + 1 if get_callee_name(tree) == "hashed" else len(levels)
    if len(set(map(str, levels))) < len(levels):
        raise ValueError(
            f"The term {name} has different labels that read the same, such as 1 and '1'. Give "
            "them one type."
        )
    ordered = pd.Series(pd.Categorical.from_codes(codes, pd.Index(levels, tupleize_cols=False)))
    factor = C(ordered, value.contrasts, levels=levels, spans_intercept=value.spans_intercept)
    return factor, len(levels)


def _check_matrix_size(side: Side, widths: dict[str, int], rows: int) -> None:
    term_widths = {
        term: math.prod(widths.get(f.expr, 1) for f in term.factors) for term in side.build_terms()
    }
    columns, memory = (len(side.columns) or sum(term_widths.values()), _get_physical_memory())
    if columns > MAX_COLUMNS and not side.columns:
        limit = f"The limit is {MAX_COLUMNS:,} columns"
    elif 8 * rows * columns * _MATRIX_COPY_COUNT > memory:
        limit = (
            f"With {rows:,} rows they are too large, at {8 * rows * columns / 2**30:.1f} GiB. The "
            "limit is a third of this machine's memory, "
            f"{memory / _MATRIX_COPY_COUNT / 2**30:.1f} GiB"
        )
    else:
        return
    widest_term = max(term_widths, key=term_widths.__getitem__)
    raise ValueError(
        f"The formula makes up to {columns:,} columns, {term_widths[widest_term]:,} of them for "
        f"{widest_term}. {limit}. Merge rare levels, leave the term out, or subtract each level's "
        "mean from the other columns in its place."
    )


def _get_physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except AttributeError, ValueError, OSError:
        return math.inf
