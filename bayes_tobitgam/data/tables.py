"""Converting tables and columns from Polars, Arrow and dicts to pandas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ..exceptions import DataError
from ..utils.validation import format_value

# A pandas DataFrame, a dict of columns, or any table that offers Arrow's stream interface.
Table: TypeAlias = Any

# Integers in a column with nulls stay integers: as floats, long identifiers would collide.
_ARROW_OPTIONS = {"date_as_object": False, "integer_object_nulls": True}


@dataclass(frozen=True)
class _UnconvertedCell:
    """A placeholder in a column that pandas cannot represent. Reading that column is an error."""

    reason: str


def to_dataframe(data: Table, name: str) -> pd.DataFrame:
    """Return `data` as a pandas DataFrame. `name` is its parameter, for error messages."""
    if isinstance(data, pd.DataFrame):
        return _decode_dictionaries(data)
    if hasattr(data, "collect"):
        raise DataError(
            f"{name} is a {type(data).__name__}, which has not been evaluated. "
            f"Pass {name}.collect()."
        )
    try:
        if isinstance(data, Mapping):
            columns = {
                header: _convert_column(values).array if _is_arrow(values) else values
                for header, values in data.items()
            }
            return _decode_dictionaries(pd.DataFrame(columns))
        if _is_arrow(data):
            return _convert_table(data)
    except (ValueError, TypeError) as error:
        raise DataError(
            f"{name} cannot be read as a table ({error}). Pass named columns of equal length."
        ) from error
    raise DataError(
        f"{name} must be a pandas or Polars DataFrame, an Arrow table or a dict of columns; got a "
        f"{type(data).__name__}. Build one with pd.DataFrame(...) or pd.read_csv(...)."
    )


def to_series(values: Any) -> pd.Series:
    """Return an array, a list or a column of any supported library as a pandas Series."""
    if _is_arrow(values):
        series = _convert_column(values).rename(getattr(values, "name", None) or None)
        require_supported_dtype(series)
        return series
    series = values if isinstance(values, pd.Series) else pd.Series(values)
    return _decode_dictionary(series) if _is_dictionary(series.dtype) else series


def require_supported_dtype(series: pd.Series) -> None:
    """Raise DataError if the column had an Arrow type that could not be converted."""
    if series.dtype != object or series.empty:
        return
    cell = series.iloc[0]
    if isinstance(cell, _UnconvertedCell):
        subject = "The column" if series.name is None else f"Column {format_value(series.name)}"
        raise DataError(
            f"{subject} has a data type that cannot be read ({cell.reason}). Cast it to numbers, "
            "text or datetimes with one value in each cell, as with .cast(pl.Float64)."
        )


def _convert_table(data: Table) -> pd.DataFrame:
    """Return the table in pandas, converting each column independently of the others."""
    import pyarrow as pa

    if hasattr(data, "get_columns"):
        # Arrow rejects a whole Polars table for one column of a type that it lacks, as Int128.
        return pd.DataFrame(
            {column.name: _convert_column(column) for column in data.get_columns()}, copy=False
        )
    arrow_table = pa.table(data)
    # A table that came from pandas lists its index: column names, or the description of a range.
    index_levels = (arrow_table.schema.pandas_metadata or {}).get("index_columns", [])
    index_names = [name for name in arrow_table.column_names if name in index_levels]
    index = arrow_table.select(index_names).to_pandas().index
    arrow_table = arrow_table.drop_columns(index_names)
    columns = dict(enumerate(_convert_column(column).array for column in arrow_table.columns))
    return pd.DataFrame(columns, index, copy=False).set_axis(arrow_table.column_names, axis=1)


def _convert_column(values: Any) -> pd.Series:
    """Return an Arrow column in pandas, filled with `_UnconvertedCell` if that is not possible."""
    import pyarrow as pa

    try:
        array = pa.chunked_array(values)
        if not pa.types.is_nested(array.type):
            return _sort_unordered_categories(array.to_pandas(**_ARROW_OPTIONS))
        reason = f"{array.type} holds lists or other containers"
    except (pa.ArrowException, ValueError) as error:
        reason = f"{getattr(values, 'dtype', None) or values.type}: {error}"
    return pd.Series(np.full(len(values), _UnconvertedCell(reason)))


def _is_dictionary(dtype: object) -> bool:
    """Return whether `dtype` is Arrow's dictionary type, its equivalent of a categorical."""
    return isinstance(dtype, pd.ArrowDtype) and dtype.type is pd.CategoricalDtype.type


def _decode_dictionary(series: pd.Series) -> pd.Series:
    """Return an Arrow-backed categorical as a pandas categorical, in its order if it has one."""
    categorical = _convert_column(series.array.__arrow_array__())
    return categorical.set_axis(series.index).rename(series.name)


def _decode_dictionaries(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with pandas categoricals for Arrow-backed ones. `frame` is unchanged."""
    positions = [index for index, dtype in enumerate(frame.dtypes) if _is_dictionary(dtype)]
    if not positions:
        return frame
    frame = frame.copy(deep=False)
    for position in positions:
        frame.isetitem(position, _decode_dictionary(frame.iloc[:, position]).array)
    return frame


def _is_arrow(values: object) -> bool:
    """Return whether `values` implements Arrow's C interface, and is not a pandas Series."""
    has_interface = hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__")
    return has_interface and not isinstance(values, pd.Series)


def _sort_unordered_categories(series: pd.Series) -> pd.Series:
    """Return `series` with its categories sorted, if it is an unordered categorical.

    Arrow lists them in order of appearance, which must not determine the reference level.
    """
    if not isinstance(series.dtype, pd.CategoricalDtype) or series.cat.ordered:
        return series
    return series.cat.reorder_categories(series.cat.categories.sort_values())
