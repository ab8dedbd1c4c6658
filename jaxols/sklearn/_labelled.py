"""Checks for dataframes whose labels disagree with their positions. scikit-learn uses positions."""

from typing import Any

from .._model.alignment import Labels, get_column_labels, get_row_index, select_columns


def require_same_index(**arguments: Any) -> None:
    """Raise if the row indexes differ, because users expect pairing by position or by label."""
    indexes = [
        (name, get_row_index(a)) for name, a in arguments.items() if get_row_index(a) is not None
    ]
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if len(index) == len(first_index) and not index.equals(first_index):
            raise ValueError(
                f"The index of {name} differs from that of {first_name}, so it is unclear which "
                "rows belong together: scikit-learn pairs them by position, and pandas by label. "
                f"Give both the same index, as in {name}.loc[{first_name}.index], or pass "
                f"{name}.to_numpy() to pair them by position."
            )


def match_columns(name: str, table: Any, expected: Labels) -> Any:
    """Reorder the columns of `table` to `expected`. Shape checks report a wrong column count."""
    same_width = len(get_column_labels(table) or ()) == len(expected or ())
    return select_columns(name, table, expected) if same_width else table


def has_text_labels(table: Any) -> bool:
    """Return whether scikit-learn uses the column labels of `table` as feature names."""
    return get_row_index(table) is None or all(
        isinstance(a, str) for a in getattr(table, "columns", ())
    )
