"""Reads single columns of arrays and frames as numbers, times or labels."""

import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

Column = Any
"""A narwhals series, or a 1-D NumPy array."""


def natural_kind(column: Column) -> str:
    """What a column's type makes it: "number", "time", "duration" or "category"."""
    if isinstance(column, np.ndarray):
        return {"M": "time", "m": "duration"}.get(column.dtype.kind, "number")
    if column.dtype in (nw.Datetime, nw.Date):
        return "time"
    if column.dtype == nw.Duration:
        return "duration"
    if column.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Object):
        return "category"
    return "number"


def as_numbers(column: Column, kind: str) -> np.ndarray:
    """Floats with NaN for missing. Times are microseconds since 1970 in UTC; durations are microseconds."""
    found = natural_kind(column)
    if isinstance(column, np.ndarray):
        present, values = np.ones(len(column), bool), column
    else:
        present = ~np.asarray(column.is_null().to_numpy(), bool)
        if not present.any():
            return np.full(len(column), np.nan)
        values = _present(column, present)
        if values.dtype == nw.Datetime and values.dtype.time_zone:
            values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        values = values.to_numpy()
    if found != kind and (found, kind) != ("category", "number"):
        raise ValueError(f"expected {kind}s, found {column.dtype}")
    if values.dtype.kind == "c":
        raise ValueError("complex numbers have no order")
    if kind != "number":
        values = (
            values.astype("M8[us]") - np.datetime64(0, "us")
            if kind == "time"
            else values.astype("m8[us]")
        )
        values = values / np.timedelta64(1, "us")
    numbers = np.full(len(column), np.nan)
    numbers[present] = values
    return numbers


def as_labels(column: Column) -> tuple[list[str | None], np.ndarray]:
    """The column's distinct labels as text, with None for missing, and each row's index among them."""
    index = np.zeros(len(column), np.intp)
    if isinstance(column, np.ndarray):
        present, values = np.ones(len(column), bool), column.tolist()
    else:
        present = ~np.asarray(column.is_null().to_numpy(), bool)
        values = _present(column, present).to_list()
    distinct = {value: i for i, value in enumerate(dict.fromkeys(values), 1)}
    index[present] = np.fromiter(map(distinct.__getitem__, values), np.intp, len(values))
    return [None, *map(_text, distinct)], index


def is_blank(column: Column) -> bool:
    """Whether every value is missing, so that the column's type says nothing."""
    return not isinstance(column, np.ndarray) and bool(column.is_null().all())


def _present(series: Column, present: np.ndarray) -> Column:
    return series if present.all() else series[np.flatnonzero(present)]


def _text(label: Any) -> str | None:
    """One spelling for each label: 7, 7.0 and "7" are the same, since a gap turns integers into floats."""
    if label is None or (isinstance(label, numbers.Real) and label != label):
        return None
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)
