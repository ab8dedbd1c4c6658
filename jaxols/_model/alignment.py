"""Aligns the rows and columns of labelled data by label. A mismatch raises an error."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._exported import exported_as

Labels = tuple[str, ...] | None

_POSITIONAL_MATCH_HINT = "To match them by position instead, pass {}.to_numpy()."


def has_member(value: Any, name: str) -> bool:
    """Return whether `type(value)` defines `name`. `hasattr` would also match a pandas column."""
    return hasattr(type(value), name)


def get_row_index(value: Any) -> Any:
    """Return the index of a pandas object, or `None` for any other `value`."""
    return value.index if has_member(value, "iloc") else None


def find_row_order(name: str, index: Any, expected: Any, owner: str) -> np.ndarray | None:
    """Return the positions of `expected` labels in `index`, or `None` if no reordering applies.

    The result is also `None` if either index is missing or their lengths differ; the caller reports
    a wrong length. `name` and `owner` name the two arguments in error messages.
    """
    if index is None or expected is None or len(index) != len(expected) or index.equals(expected):
        return None
    if not (index.is_unique and expected.is_unique):
        cause = "some labels occur twice"
    elif ((order := index.get_indexer(expected)) < 0).any():
        cause = f"{name} has no row labelled {expected[order < 0].tolist()[0]!r}"
    else:
        return order
    raise ValueError(
        f"The index of {name} differs from that of {owner}, and {cause}, so their rows cannot be "
        f"matched. Give both the same index. {_POSITIONAL_MATCH_HINT.format(name)}"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class RowLabels:
    """The first pandas index among a call's arguments. The other arguments are aligned to it."""

    owner: str = ""  # The name of the argument that has `index`.
    index: Any = None

    @staticmethod
    def find(**arguments: Any) -> RowLabels:
        indexed = (RowLabels(name, get_row_index(a)) for name, a in arguments.items())
        return next((labels for labels in indexed if labels.index is not None), RowLabels())

    def align_rows(self, name: str, value: Any) -> Any:
        order = find_row_order(name, get_row_index(value), self.index, self.owner)
        return value if order is None else value.iloc[order]


def align_rows(**arguments: Any) -> list[Any]:
    """Return the values of `arguments`, with rows in the order of the first pandas index."""
    labels = RowLabels.find(**arguments)
    return [labels.align_rows(name, value) for name, value in arguments.items()]


def get_column_labels(table: Any) -> Labels:
    """Return the column labels of a pandas, polars or Arrow table, or else `None`."""
    for name in "column_names", "columns":
        if has_member(table, name) and has_member(table, "shape"):
            return tuple(map(str, getattr(table, name)))
    return None


def _find_column_order(name: str, labels: Labels, expected: Labels) -> list[int] | None:
    if labels is None or expected is None or labels == expected:
        return None
    positions = {label: i for i, label in enumerate(labels)}
    if len(positions) < len(labels) or len(set(expected)) < len(expected):
        cause = "some occur twice"
    elif missing := [label for label in expected if label not in positions]:
        cause = f"it has no {missing[0]!r}"
    else:
        return [positions[label] for label in expected]
    preview = f"{list(expected[:8])}{' and more' * (len(expected) > 8)}"
    raise ValueError(
        f"The labels of {name} must be those of the columns {preview}, but {cause}. Rename them. "
        + _POSITIONAL_MATCH_HINT.format(name)
    )


def select_columns(name: str, table: Any, expected: Labels) -> Any:
    """Return the columns of `table` that have the `expected` labels, in that order."""
    order = _find_column_order(name, get_column_labels(table), expected)
    if order is None:
        return table
    if has_member(table, "iloc"):
        return table.iloc[:, order]
    return table.select(list(expected or ()))


def align_to_columns(name: str, values: Any, expected: Labels) -> Any:
    """Reorder pandas `values`, indexed by column label, to match the `expected` labels."""
    index = get_row_index(values)
    order = _find_column_order(name, None if index is None else tuple(map(str, index)), expected)
    return values if order is None else values.iloc[order]


@exported_as("jaxols.Names")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ColumnNames:
    """The column labels of `X` and `y`, which a result stores to align later inputs."""

    X: Labels = None
    y: Labels = None

    @staticmethod
    def from_tables(X: Any, y: Any) -> ColumnNames:
        return ColumnNames(get_column_labels(X), get_column_labels(y))

    def is_one_row(self, X: Any) -> bool:
        """Return whether `X` is one row: a Series, when the fit has several labelled columns."""
        return get_row_index(X) is not None and X.ndim == 1 and len(self.X or ()) > 1

    def match_X(self, X: Any) -> Any:
        return (align_to_columns if self.is_one_row(X) else select_columns)("X", X, self.X)

    def match_y(self, y: Any) -> Any:
        return select_columns("y", y, self.y)

    def require_same(self, name: str, other: ColumnNames) -> None:
        """Raise if these labels differ from `other`, the labels of the argument `name`."""
        for side, labels, other_labels in (("X", self.X, other.X), ("y", self.y, other.y)):
            for j, (a, b) in enumerate(zip(labels or (), other_labels or (), strict=False)):
                if a != b:
                    raise ValueError(
                        f"Column {j} of {side} is {a!r} here, but {b!r} in {name}. Give both the "
                        "same columns, in the same order."
                    )

    def fill_missing(self, other: ColumnNames) -> ColumnNames:
        """Return these labels, falling back to those of `other` where they are missing."""
        return ColumnNames(self.X or other.X, self.y or other.y)

    def attach_to[T](self, result: T) -> T:
        """Return `result` with these labels."""
        return result if self == UNNAMED else replace_names(result, self)


UNNAMED = ColumnNames()


def replace_names[T](tree: T, names: ColumnNames = UNNAMED) -> T:
    """Return `tree` with each `ColumnNames` replaced by `names`.

    Labels are static, so they are removed before `jit`: each new set would cause a recompilation.
    """

    def is_names(node: Any) -> bool:
        return isinstance(node, ColumnNames)

    return jax.tree.map(lambda node: names if is_names(node) else node, tree, is_leaf=is_names)
