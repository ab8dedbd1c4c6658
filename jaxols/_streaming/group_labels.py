"""Converts the labels passed to `grouped` into a group index for each row."""

import numbers
from typing import Any

import jax
import numpy as np

from .._model.conversion import is_readable, unwrap_array
from .._model.inputs import Data
from .._model.labels import MISSING, check_length, encode_user_labels, raise_for_missing
from .._model.options import check_count


def check_labels(groups: Any, num_groups: Any, data: Data) -> tuple[Any, int]:
    """Return the group index of each row, as an integer array (n,), and the number of groups."""
    groups = unwrap_array(groups)
    if num_groups is not None:
        check_count("num_groups", num_groups, minimum=0)
    if not is_readable(groups):
        check_length("groups", groups, data.X.shape)
        return _check_device_labels(groups, num_groups), int(num_groups)

    codes, levels = encode_user_labels("groups", groups)
    check_length("groups", codes, data.X.shape)
    weights = data.weights
    has_weight = weights is None or (is_readable(weights) and np.asarray(weights) != 0)
    raise_for_missing("groups", codes, has_weight)
    group_indices = levels if _are_whole_numbers(levels) else np.arange(len(levels))
    group_count = (
        _infer_group_count(group_indices, len(codes)) if num_groups is None else int(num_groups)
    )
    # Missing labels index the appended last entry.
    group_indices = np.where(
        (group_indices >= 0) & (group_indices < group_count), group_indices, MISSING
    ).astype(np.int32)
    group_indices = np.append(group_indices, np.int32(MISSING))[codes]
    if (out_of_range := has_weight & (group_indices == MISSING)).any():
        row = out_of_range.argmax()
        raise ValueError(
            f"groups[{row}] is {levels[codes[row]]}, but labels must be at least 0 and less than "
            f"num_groups, which is {group_count}. To leave a row out, give it a weight of zero."
        )
    return jax.device_put(group_indices, groups.sharding) if _is_sharded(
        groups
    ) else group_indices, group_count


def _is_sharded(groups: Any) -> bool:
    return isinstance(groups, jax.Array) and len(groups.devices()) > 1


def _check_device_labels(groups: Any, num_groups: Any) -> Any:
    if num_groups is None:
        raise TypeError(
            "num_groups is needed when groups is traced or spread over hosts. Pass it as a "
            "static integer."
        )
    if groups.dtype.kind not in "biu":
        raise TypeError(
            f"groups must hold integers when it is traced or spread over hosts, but has dtype "
            f"{groups.dtype}. Number the labels first, with np.unique(labels, return_inverse=True)."
        )
    return groups if groups.dtype.itemsize >= 4 else groups.astype(np.int32)


def _are_whole_numbers(levels: np.ndarray) -> bool:
    """Test values, not the dtype: a dataframe converts integers to floats if one is missing."""
    if levels.dtype.kind == "O":
        return all(isinstance(a, numbers.Real | np.bool_) and a % 1 == 0 for a in levels)
    return levels.dtype.kind in "biu" or (levels.dtype.kind == "f" and not (levels % 1).any())


def _infer_group_count(group_indices: np.ndarray, rows: int) -> int:
    group_count = max(int(group_indices[-1]) + 1, 0) if len(group_indices) else 0
    if group_count > max(16 * rows, 2**20):
        raise ValueError(
            f"The largest label in groups is {group_count - 1}, which asks for that many fits from "
            f"{rows} rows. Number them with `names, groups = np.unique(labels, "
            "return_inverse=True)`. To fit them all, pass num_groups."
        )
    return group_count
