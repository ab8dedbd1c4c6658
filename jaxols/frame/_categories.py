"""Encodes cluster and category labels as integers, and matches new labels to fitted levels."""

import datetime
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from .._model.labels import MISSING, encode_labels
from ._columns import MAX_EXACT_INTEGER


def encode_levels(labels: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each row's code, and the levels that occur: sorted, or in a categorical's order."""
    if labels.dtype == "category":
        codes, used = encode_labels("labels", labels.cat.codes.to_numpy(np.int32) + 1)
        offset = int(len(used) > 0 and used[0] == 0)
        return codes - offset, labels.cat.categories[used[offset:].astype(int) - 1].tolist()
    if getattr(labels.dtype, "storage", None) == "pyarrow" and labels.dtype == "str":
        # Making a Python string for each row would take longer than the fit.
        categorical = labels.astype("category").cat
        codes, levels = encode_labels("labels", categorical.categories.to_numpy(object))
        return np.append(codes, np.int32(MISSING))[categorical.codes.to_numpy()], levels.tolist()
    codes, present = np.full(len(labels), MISSING, np.int32), labels.notna().to_numpy()
    valid = labels if present.all() else labels[present]
    dtype = valid.dtype.numpy_dtype if valid.dtype in ("Int64", "UInt64", "boolean") else None
    codes[present], levels = encode_labels("labels", valid.to_numpy(dtype))
    return codes, pd.Series(levels, dtype=levels.dtype).tolist()


def locate_levels(labels: pd.Series, levels: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index in `levels`, or `MISSING`, and the labels that are not in `levels`.

    Labels match by value, so `True`, 1 and 1.0 are one label.
    """
    indices = {_get_label_key(level): index for index, level in enumerate(levels)}
    codes, uniques = encode_levels(labels)
    if any(
        isinstance(level, numbers.Integral) and abs(int(level)) >= MAX_EXACT_INTEGER
        for level in indices
    ):
        for label in uniques:
            if isinstance(label, float) and abs(label) >= MAX_EXACT_INTEGER:
                raise ValueError(
                    f"The label {label!r} is a float, which cannot tell such long integers apart. "
                    "Give the column an integer dtype, such as Int64."
                )
    lookup = np.array(
        [*(indices.get(_get_label_key(label), MISSING) for label in uniques), MISSING], np.int32
    )
    return lookup[codes], [label for label in uniques if _get_label_key(label) not in indices]


def _get_label_key(label: Any) -> Any:
    """Convert a date to a timestamp: the two never compare equal, and tables may use either."""
    return pd.Timestamp(label) if type(label) is datetime.date else label


def build_unknown_category_error(columns: list[str], term: str, labels: list[Any]) -> ValueError:
    label_text = ", ".join(map(repr, labels[:50]))[:200]
    return ValueError(
        f"Column {', '.join(map(repr, columns))} has categories that the term {term} does not "
        f"know: {label_text}. Drop or relabel those rows."
    )


def apply_fitted_categories(name: str, labels: pd.Series, fitted: pd.CategoricalDtype) -> pd.Series:
    """Return `labels` with the category order of `fitted`, and any new labels last.

    Comparisons and codes depend on that order. If `fitted` is ordered, a new label raises.
    """
    new_labels = locate_levels(labels, fitted.categories)[1]
    if new_labels and fitted.ordered:
        raise build_unknown_category_error([name], name, new_labels)
    levels = [*fitted.categories, *new_labels]
    dtype = pd.CategoricalDtype(levels) if new_labels else fitted
    return pd.Series(pd.Categorical.from_codes(locate_levels(labels, levels)[0], dtype=dtype))
