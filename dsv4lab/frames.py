"""Between rows, which are stored, and DataFrames. pandas is imported only to make a frame."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dsv4lab.conclusion import Sentence
from dsv4lab.errors import BadInput

if TYPE_CHECKING:
    from pandas import DataFrame as Frame
else:
    Frame = object

__all__ = ["Frame", "Rows", "columns", "from_columns", "to_frame", "to_json", "to_rows"]
Rows = Frame | Iterable[Mapping[str, Any]]


def columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def to_frame(rows: Iterable[Mapping[str, Any]], *names: str) -> Frame:
    """The rows as a DataFrame, with all their columns or with those named."""
    rows = list(rows)
    return from_columns({name: [row.get(name) for row in rows] for name in names or columns(rows)})


def from_columns(values: dict[str, list[Any]]) -> Frame:
    """A DataFrame of these columns. Each is taken out of `values`, so that none is held twice."""
    import pandas as pd

    series = {}
    for name in list(values):
        column = values.pop(name)
        series[name] = pd.Series(column, dtype=_dtype(column))
    return pd.DataFrame(series, copy=False)


def _dtype(values: list[Any]) -> Any:
    """Left to itself, pandas makes floats of counts with gaps, and plain text of sentences."""
    kinds = set(map(type, values))
    if kinds == {int, type(None)}:
        return "Int64"
    return object if Sentence in kinds else None


def to_rows(data: Any) -> list[Any]:
    """A DataFrame, a Series or a list of dicts as rows of plain values.

    An index with names or text becomes columns, and a missing value becomes None.
    """
    if hasattr(data, "reset_index"):
        return _rows_of_a_frame(data)
    rows = list(data) if isinstance(data, Iterable) else [data]
    if not all(isinstance(row, Mapping) for row in rows):
        raise BadInput(f"A table is a DataFrame or a list of dicts, not {repr(data)[:80]}.")
    return rows


def _rows_of_a_frame(data: Any) -> list[dict[str, Any]]:
    frame = data
    if data.ndim == 1:  # a count has no name, or that of its groups
        frame = data.to_frame("value" if data.name in (None, *data.index.names) else data.name)
    elif data.columns.name:  # after a pivot, a bare 0 or True would say nothing
        frame = data.add_prefix(f"{data.columns.name} ")
    if any(data.index.names) or data.index.dtype.kind != "i":
        frame = frame.reset_index(allow_duplicates=True)
    names = [" ".join(map(str, n)).strip() if type(n) is tuple else str(n) for n in frame]
    if len(set(names)) < len(names):
        raise BadInput(f"Two columns of this table have one name: {', '.join(names)}.")
    cells = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return [dict(zip(names, map(to_json, row), strict=True)) for row in cells]


def to_json(value: Any) -> Any:
    """A value that JSON can hold. numpy's become Python's, and anything unknown becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else str(value)
