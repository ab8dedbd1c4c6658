"""Converts columns of any dataframe to the few pandas dtypes that formulaic handles correctly."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from .._model.alignment import RowLabels, get_row_index
from .._model.conversion import unwrap_array
from .._model.labels import warn_of_similar_labels

MAX_EXACT_INTEGER = 2**53  # From this magnitude, distinct integers can round to the same float64.
_SAMPLE_SIZE = 1000
_NUMBER_KINDS = "floating", "integer", "integer-na", "mixed-integer-float", "decimal", "empty"
# Also matches spreadsheet formats: 1,234.5 or 1 234,5 or $3 or 12% or (7).
_NUMBER_PATTERN = re.compile(r"[\s(+\-−$€£¥]*[.,]?\d[\d\s.,']*([eE][+-]?\d+)?[\s)%$€£¥]*")


class TableSource:
    """The user's table. Columns are converted on demand."""

    def __init__(self, data: Any) -> None:
        self.labels = RowLabels.find(data=data)
        if isinstance(data, Mapping):
            data, self.labels = _convert_mapping(data)
        elif isinstance(data, np.ndarray) and data.dtype.names:
            data = pd.DataFrame(data)
        if not isinstance(data, pd.DataFrame):
            frame = nw.from_native(data, pass_through=True)
            if not isinstance(frame, nw.DataFrame):
                remedy = " Call its collect() first." * isinstance(frame, nw.LazyFrame)
                raise TypeError(
                    "data must be a pandas or polars DataFrame, or a dict of columns, but is a "
                    f"{type(data).__name__}.{remedy}"
                )
            data = frame
        self._data, self.rows = data, len(data)
        self.names = [str(name) for name in data.columns]

    def column(self, name: str, role: str) -> pd.Series:
        if name not in self.names:
            raise self.build_missing_error(name, role)
        if self.names.count(name) > 1:
            raise ValueError(f"data has more than one column named {name!r}. Rename one of them.")
        if isinstance(self._data, pd.DataFrame):
            return normalise_series(self._data.iloc[:, self.names.index(name)])
        return normalise_series(_convert_to_pandas(self._data[name]))

    def align_rows(self, name: str, values: Any) -> Any:
        """Align `values` to the table's index. If it has none, adopt that of `values`."""
        if self.labels.index is None and get_row_index(values) is not None:
            self.labels = RowLabels.find(**{name: values})
        return self.labels.align_rows(name, values)

    def vector(self, values: Any, role: str) -> pd.Series:
        """Return the external `values`, one per row, as a Series aligned to the table."""
        values = unwrap_array(values)
        if np.ndim(values) != 1 or len(values) != self.rows:
            raise ValueError(
                f"{role} must be the name of a column or have shape ({self.rows},), one value for "
                f"each row of data, but has shape {np.shape(values)}."
            )
        return normalise_series(to_series(self.align_rows(role, values)))

    def build_missing_error(self, name: str, role: str) -> ValueError:
        normalised_names = {other.strip().lower(): other for other in self.names}
        if matches := difflib.get_close_matches(name.lower(), normalised_names, 1):
            hint = f"Did you mean {normalised_names[matches[0]]!r}?"
        else:
            hint = f"Its columns are {self.names[:20]}{' and more' * (len(self.names) > 20)}."
        return ValueError(f"{role} uses {name!r}, but data has no such column. {hint}")


def read_weights(
    source: TableSource, argument: Any
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """Return the weights, (n,) or `None`, and a dict from their name to their missing mask."""
    if argument is None:
        return None, {}
    argument = unwrap_array(argument)
    if isinstance(argument, str):
        name, values = argument, source.column(argument, "weights")
    else:
        argument = np.full(source.rows, argument) if np.ndim(argument) == 0 else argument
        name, values = "weights", source.vector(argument, "weights")
    if not is_numeric(values):
        raise TypeError(f"The weights must be numbers, but {name!r} has dtype {values.dtype}.")
    weights = to_float_series(values).to_numpy()
    if (is_invalid := (weights < 0) | (weights == np.inf)).any():
        raise ValueError(
            f"The weights must be finite and non-negative, but {name!r} is "
            f"{weights[is_invalid.argmax()]} in row {is_invalid.argmax()}, counting from 0."
        )
    return weights, {name: np.isnan(weights)}


def _convert_mapping(data: Mapping) -> tuple[pd.DataFrame, RowLabels]:
    """Return the dict of columns `data` as a DataFrame, and its row labels.

    The columns are aligned here because pandas would join their indexes, and then add the
    unindexed columns by position.
    """
    data = {
        name: pd.Series(a) if isinstance(a, Mapping) else unwrap_array(a)
        for name, a in data.items()
    }
    names = {name: f"data[{name!r}]" for name in data}
    labels = RowLabels.find(**{names[name]: values for name, values in data.items()})
    columns = {
        name: to_series(labels.align_rows(names[name], values)).reset_index(drop=True)
        for name, values in data.items()
        if not pd.api.types.is_scalar(values)
    }
    if len(lengths := {len(values): name for name, values in columns.items()}) > 1:
        length_text = " and ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise ValueError(f"The columns of data need the same number of rows, but {length_text}.")
    index = pd.RangeIndex(next(iter(lengths), 1))
    return pd.DataFrame(data | columns, index, copy=False), labels


def to_series(values: Any) -> pd.Series:
    """Convert any kind of vector to a Series, without rounding large integers to floats."""
    values = unwrap_array(values)
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values, copy=False)
    if isinstance(
        native := nw.from_native(values, allow_series=True, pass_through=True), nw.Series
    ):
        return _convert_to_pandas(native)
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    elif isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        is_narrow_float = array.dtype.kind == "V" and not array.dtype.names  # As bfloat16 is.
        return pd.Series(array.astype(np.float32) if is_narrow_float else array, copy=False)
    series = pd.Series(values)
    return (
        pd.Series(values, dtype=object)
        if series.dtype.kind == "f" and has_large_integers(series)
        else series
    )


def _convert_to_pandas(series: nw.Series) -> pd.Series:
    """Convert `series` to pandas without pyarrow, which narwhals's conversion requires."""
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        if isinstance(dtype, nw.Enum):
            levels = list(dtype.categories)
        else:
            levels = sorted(series.drop_nulls().unique().to_list())
        if not levels:
            return pd.Series(np.full(len(series), np.nan))
        level_codes = range(len(levels))
        encoded = series.cast(nw.String).replace_strict(levels, level_codes, return_dtype=nw.Int32)
        codes = encoded.fill_null(-1).to_numpy()
        if dtype == nw.String:
            return pd.Series(pd.Series(levels).array.take(codes, allow_fill=True))
        return pd.Series(pd.Categorical.from_codes(codes, levels))
    if dtype == nw.Int128 or dtype == nw.UInt128:
        return pd.Series(series.to_list(), dtype=object)
    if dtype.is_integer() and series.null_count():
        integers, is_missing = series.fill_null(0).to_numpy(), series.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(integers, is_missing))
    return pd.Series(series.to_numpy(), copy=False)


def normalise_series(values: pd.Series) -> pd.Series:
    """Return `values` indexed by position, with numbers and text in their proper dtypes.

    Numbers stay objects only if no dtype would hold them exactly.
    """
    values = values.reset_index(drop=True)
    if isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return pd.Series(unwrap_array(values.to_numpy()), name=values.name)
    if isinstance(dtype, pd.ArrowDtype) and dtype.kind in "iub":
        return values.astype({"i": "Int64", "u": "UInt64", "b": "boolean"}[dtype.kind])
    if dtype.kind in "iubfcmM" or dtype in ("str", "category"):
        return values
    values = values.astype(object)
    kind = pd.api.types.infer_dtype(values, skipna=True)
    if kind == "boolean":
        return values.astype("boolean")
    if kind not in _NUMBER_KINDS or has_large_integers(floats := to_float_series(values)):
        return values
    return floats.astype("Int64") if kind.startswith("integer") else floats


def is_numeric(values: pd.Series) -> bool:
    if values.dtype == object:
        return pd.api.types.infer_dtype(values, skipna=True) in _NUMBER_KINDS
    return pd.api.types.is_numeric_dtype(values.dtype)


def has_large_integers(numbers: pd.Series) -> bool:
    return bool((np.abs(to_float_series(numbers).to_numpy()) >= MAX_EXACT_INTEGER).any())


def is_text(values: pd.Series) -> bool:
    return values.dtype in (object, "str") and not is_numeric(values)


def to_float_series(values: pd.Series) -> pd.Series:
    if values.dtype == np.float64:
        return values
    if values.dtype.kind == "c":
        raise TypeError(f"Column {values.name!r} is complex, but t and F tests need real data.")
    return pd.Series(values.to_numpy(np.float64, na_value=np.nan), copy=False)


def sample_values(values: pd.Series) -> pd.Series:
    return values.iloc[:: len(values) // _SAMPLE_SIZE + 1].dropna()


def reject_numeric_strings(name: str, values: pd.Series) -> None:
    """Raise if `values` is mostly numeric strings, which would silently become one level each."""
    distinct = [str(value) for value in sample_values(values).unique()] if is_text(values) else []
    numbers = [text for text in distinct if _NUMBER_PATTERN.fullmatch(text)]
    if 2 * len(numbers) <= len(distinct):
        return
    present = values.dropna()
    unparsable = present[pd.to_numeric(present, errors="coerce").isna()]
    hint = (
        f" Row {unparsable.index[0]} has {unparsable.iloc[0]!r}, which needs cleaning."
        if len(unparsable)
        else ""
    )
    raise TypeError(
        f"Column {name!r} holds numbers stored as text, such as {numbers[0]!r}.{hint} Convert "
        f"the column to numbers or, if its values are labels, write C({quote_name(name)})."
    )


def check_text_labels(name: str, values: pd.Series, remedy: str) -> None:
    if is_text(values):
        warn_of_similar_labels(f"Column {name!r}", values.unique(), remedy)


def quote_name(name: str) -> str:
    """Return `name` as written in a formula: in backticks unless it is an identifier."""
    return name if name.isidentifier() else f"`{name}`"
