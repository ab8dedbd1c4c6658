"""Encodes row labels of any type as integer group codes.

Clusters, folds, groups and a formula's categories are all encoded here.
"""

import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._execution.jit_cache import cached_jit
from .alignment import has_member
from .conversion import is_traced, unwrap_array

MISSING = -1


class EncodedLabels(NamedTuple):
    """Row `i` has the label `levels[codes[i]]`, unless its code is `MISSING`."""

    codes: Any  # (n,) int32.
    levels: Any  # The distinct labels, sorted if they have an order. `None` if they are traced.


def encode_labels(name: str, labels: Any) -> EncodedLabels:
    """Encode distinct `labels` as 0, 1, ... Missing ones (`None`, NaN, NA) become `MISSING`."""
    labels = unwrap_array(labels)
    labels = labels if is_traced(labels) else _to_label_array(labels)
    if labels.ndim != 1:
        raise ValueError(
            f"{name} must have shape (n,), a label for each row, but has shape {labels.shape}."
        )
    if is_traced(labels):
        return EncodedLabels(_encode_traced(labels), None)
    if labels.dtype.kind in "OT":
        return _encode_objects(labels.tolist())
    if labels.dtype.kind == "i" and len(labels) and 0 <= labels.min() <= labels.max() < len(labels):
        # Counting is ten times as fast as sorting.
        is_used = np.bincount(labels) > 0
        return EncodedLabels(
            (np.cumsum(is_used, dtype=np.int32) - 1)[labels], np.flatnonzero(is_used)
        )
    codes, is_labelled = np.full(len(labels), MISSING, np.int32), labels == labels
    levels, codes[is_labelled] = np.unique(labels[is_labelled], return_inverse=True)
    return EncodedLabels(codes, levels)


def encode_user_labels(name: str, labels: Any) -> EncodedLabels:
    """Call `encode_labels`, and warn of similar strings unless `labels` is categorical."""
    encoded = encode_labels(name, labels)
    dtype = str(getattr(labels, "dtype" if has_member(labels, "dtype") else "type", "")).lower()
    is_categorical = dtype.startswith(("categor", "enum", "dictionary"))
    if encoded.levels is not None and encoded.levels.dtype.kind in "OUT" and not is_categorical:
        warn_of_similar_labels(name, encoded.levels.tolist(), "give it a categorical dtype")
    return encoded


def warn_of_similar_labels(name: str, levels: Iterable[Any], remedy: str) -> None:
    """Warn of the first two `levels` that differ only in case, whitespace or Unicode form."""
    by_normal_form: dict[str, str] = {}
    for level in (level for level in levels if isinstance(level, str)):
        normal_form = " ".join(unicodedata.normalize("NFKC", level).casefold().split())
        if (other := by_normal_form.setdefault(normal_form, level)) != level:
            warnings.warn(
                f"{name} has the labels {other!r} and {level!r}, which differ only in case, spaces "
                f"or Unicode form, and count as two. Make them equal or, to keep both, {remedy}.",
                skip_file_prefixes=(str(Path(__file__).parents[1]),),
                stacklevel=2,
            )
            return


def _to_label_array(labels: Any) -> np.ndarray:
    """Convert `labels` to an array in which distinct labels stay distinct."""
    if isinstance(labels, list | tuple):
        # NumPy would turn 1 and "1" into the same text, and tuples into a second axis.
        is_nested = any(isinstance(label, list | np.ndarray) for label in labels[:1])
        return np.array(labels, object) if is_nested else np.fromiter(labels, object, len(labels))
    if isinstance(labels, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(labels), None, labels.data.astype(object))  # type: ignore[call-overload]
    array = np.asarray(labels)
    # A dataframe's integers become floats if any is missing, which merges those beyond 2**53.
    if array.dtype.kind == "f" and array.ndim == 1 and (np.abs(array) >= 2**53).any():
        for method in ("to_pylist", "to_list", "tolist"):
            if has_member(labels, method):
                return _to_label_array(getattr(labels, method)())
    return array


def _encode_objects(labels: list) -> EncodedLabels:
    levels = [label for label in dict.fromkeys(labels) if not _is_missing(label)]
    try:
        levels = sorted(levels)
    except TypeError:
        levels = sorted(levels, key=lambda label: (type(label).__name__, str(label)))
    code_by_label = dict.fromkeys(labels, MISSING) | {label: i for i, label in enumerate(levels)}
    codes = np.fromiter(map(code_by_label.__getitem__, labels), np.int32, len(labels))
    return EncodedLabels(codes, np.fromiter(levels, object, len(levels)))


def _is_missing(label: Any) -> bool:
    return label is None or type(label).__name__ == "NAType" or label != label


def intersect_groups(first: Any, second: Any) -> Any:
    """Return one group code for each distinct pair of codes in `first` and `second`."""
    if is_traced(first) or is_traced(second):
        return _encode_traced(first, second)
    return encode_labels("labels", first.astype(np.int64) * (len(second) + 1) + second).codes


@cached_jit()
def _encode_traced(*keys: Array) -> Array:
    keys = lax.stop_gradient(keys)
    rows = jnp.arange(len(keys[0]), dtype=jnp.int32)
    *sorted_keys, order = lax.sort((*keys, rows), num_keys=len(keys))
    is_group_start = jnp.stack([key != jnp.roll(key, 1) for key in sorted_keys]).any(0) & (rows > 0)
    codes = jnp.zeros_like(rows).at[order].set(jnp.cumsum(is_group_start, dtype=jnp.int32))
    return jnp.where(keys[0] == keys[0], codes, MISSING)


def check_length(name: str, codes: Any, shape: tuple[int, ...]) -> None:
    if codes.shape != shape[:1]:
        raise ValueError(
            f"{name} must have shape {shape[:1]}, one for each row of X, but has shape "
            f"{codes.shape} and X has shape {shape}."
        )


def count_groups(codes: Array, present: Array) -> Array:
    """Count the groups with a `present` row. Return zero if such a row's code is `MISSING`."""
    is_used = jnp.zeros(len(codes), bool).at[jnp.where(present, codes, len(codes))].set(True)
    return jnp.where(jnp.any(present & (codes == MISSING)), 0, is_used.sum(dtype=jnp.int32))


def read_weights_on_host(weights: Any) -> np.ndarray | None:
    """Return `weights` as a NumPy array, even under differentiation."""
    return None if weights is None else np.asarray(lax.stop_gradient(weights))


def raise_for_missing(name: str, codes: np.ndarray, present: Any) -> None:
    if (missing := present & (codes == MISSING)).any():
        raise ValueError(
            f"{name}[{missing.argmax()}] is missing. Give that row a label, or a weight of zero."
        )


def raise_for_groups(name: str, codes: Any, weights: Any, kind: str) -> None:
    """Raise for a missing label or fewer than two groups. `kind` is the noun for a group."""
    codes = np.asarray(codes)
    present = np.ones(len(codes), bool) if weights is None else np.asarray(weights) != 0
    raise_for_missing(name, codes, present)
    if len(np.unique(codes[present])) < 2:
        raise ValueError(
            f"{name} puts every row in a single {kind}, not counting rows of weight zero. "
            f"At least two {kind}s are needed."
        )
