"""Reads single columns of arrays and frames as numbers, times or labels."""

import datetime
import decimal
import numbers
from collections.abc import Hashable
from typing import TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxboost.data import text

Column: TypeAlias = nw.Series | np.ndarray
"""A narwhals series, or a 1-D NumPy array."""

Factorized: TypeAlias = tuple[list[Hashable], np.ndarray]
"""What `factorize` gives."""

SAMPLE_ROWS = 4096

_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_NUMBER_OBJECTS = frozenset({float, int, bool, decimal.Decimal, type(None)})
_MIN_VECTORISED_ROWS = 256  # with fewer, a Python loop is faster than a call to the library


def natural_kind(column: Column) -> str:
    """What a column holds: "number", "time", "duration" or "category".

    Text and Python objects have no type that says so, and are judged by their values.

    Raises:
        ValueError: if the column is text that may be either measurements or categories.
    """
    if kind := _kind_of_dtype(column):
        return kind
    is_array = isinstance(column, np.ndarray)
    if not is_array and column.dtype in (nw.Categorical, nw.Enum):
        return "category"

    # Most text columns hold only words, which a sample shows without a pass over every row.
    values = factorize(sample(column))[0]
    if values and _number_objects(column) is not None:
        return "number"
    if not values or not all(map(text.is_word, values)):
        values = factorize(column)[0]
        kinds = {_kind_of_value(value) for value in values}
        if len(kinds) == 1 and kinds != {"category"}:
            return kinds.pop()
    if is_array:  # an array has only the categories that are declared
        return "number"
    if not values:
        return "category" if column.dtype in (nw.String, nw.Object) else "number"
    text.check_categories(values)
    return "category"


def as_numbers(column: Column, kind: str) -> np.ndarray:
    """Numbers with NaN for missing. Times are microseconds since 1970, and durations too."""
    found = _kind_of_dtype(column)
    if found is None:
        if kind == "number" and (objects := _number_objects(column)) is not None:
            return objects.astype(float)
        values, index = factorize(column)
        return np.array([np.nan, *(_value_as_number(value, kind) for value in values)])[index]
    if found != kind:
        if is_blank(column):
            return np.full(len(column), np.nan)
        raise ValueError(f"expected {kind}s, found {column.dtype}")
    if kind != "number":
        return _microseconds(column, kind)
    if isinstance(column, np.ndarray):
        return column
    if column.implementation.is_pandas():
        return column.to_native().to_numpy(float, na_value=np.nan)
    if column.dtype in (nw.Boolean, nw.Decimal):
        column = column.cast(nw.Float64)
    return column.to_numpy()


def is_zoned(column: Column) -> bool | None:
    """Whether a column of times has a time zone, or None if it holds no time."""
    if is_blank(column):
        return None
    if _kind_of_dtype(column) == "time":
        return getattr(column.dtype, "time_zone", None) is not None
    times = map(as_datetime, factorize(column)[0])
    zoned = {time.tzinfo is not None for time in times if time is not None}
    if len(zoned) > 1:
        raise ValueError("some of its times have a time zone and some have none")
    return zoned.pop() if zoned else None


def is_blank(column: Column) -> bool:
    """Whether every value is missing, so that the column's type says nothing."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "fmM" and bool(np.isnan(column).all())
    return column.null_count() == len(column)


def factorize(column: Column) -> Factorized:
    """The distinct values in order of first appearance, and each row's index among them.

    The index counts from 1, and is 0 where the value is missing.
    """
    if isinstance(column, np.ndarray):
        values, index = _factorize_array(column)
    elif column.dtype.is_nested():
        raise TypeError(f"each cell holds several values ({column.dtype})")
    elif column.implementation.is_pandas():
        codes, distinct = column.to_native().factorize()
        values, index = distinct.tolist(), codes + 1
    else:
        values, index = _factorize_series(column)

    present = np.array([not is_missing(value) for value in values], bool)
    if present.all():
        return values, index
    renumbered = np.append(0, np.cumsum(present) * present)
    return [value for value, kept in zip(values, present, strict=True) if kept], renumbered[index]


def as_labels(column: Column) -> tuple[list[str | None], np.ndarray]:
    """None and then the column's distinct labels, and each row's index among them."""
    values, index = factorize(column)
    return [None, *map(label_of, values)], index


def label_of(value: object) -> str:
    """One spelling for 7, 7.0 and "7", since a missing value turns integers into floats."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def is_missing(value: object) -> bool:
    """Whether a value is None, NaN, NaT or pandas's NA, whose comparisons give NA."""
    equal = value == value
    return value is None or not (equal is True or equal is np.True_)


def as_datetime(value: object) -> datetime.datetime | None:
    """The time that a value stands for, if it is one."""
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]").item()
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    if isinstance(value, str):
        return text.parse_time(value)
    return getattr(value, "start_time", None)  # of a pandas Period


def since_1970(time: datetime.datetime) -> int:
    """The microseconds since 1970, in UTC if the time has a zone."""
    return (time - (_EPOCH if time.tzinfo is None else _EPOCH_UTC)) // _MICROSECOND


def sample(column: Column) -> Column:
    """At most SAMPLE_ROWS rows, always the same ones."""
    if len(column) <= SAMPLE_ROWS:
        return column
    return column[np.random.default_rng(0).integers(len(column), size=SAMPLE_ROWS)]


def _kind_of_dtype(column: Column) -> str | None:
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "biuf":
            return "number"
        return {"M": "time", "m": "duration"}.get(column.dtype.kind)
    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        return "number"
    if dtype in (nw.Datetime, nw.Date):
        return "time"
    return "duration" if dtype == nw.Duration else None


def _number_objects(column: Column) -> np.ndarray | None:
    """The column's Python objects, if they are all numbers that NumPy can convert in one call."""
    if not isinstance(column, np.ndarray):
        if column.dtype != nw.Object:
            return None
        column = column.to_numpy()
    if column.dtype == object and _NUMBER_OBJECTS.issuperset(map(type, column)):
        return column
    return None


def _kind_of_value(value: object) -> str:
    if isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        return "duration"
    if isinstance(value, numbers.Complex | decimal.Decimal | np.bool_):
        return "number"
    return "category" if as_datetime(value) is None else "time"


def _value_as_number(value: object, kind: str) -> float:
    if kind == "time" and (time := as_datetime(value)) is not None:
        return since_1970(time)
    if kind == "duration":
        if isinstance(value, datetime.time):  # the time since midnight
            value = datetime.datetime.combine(_EPOCH, value) - _EPOCH
        if isinstance(value, np.timedelta64):
            value = value.astype("m8[us]").item()
        if isinstance(value, datetime.timedelta):
            return value // _MICROSECOND
    if kind == "number":
        if isinstance(value, complex | np.complexfloating):
            raise ValueError("complex numbers have no order")
        if isinstance(value, numbers.Real | decimal.Decimal | np.bool_ | str | bytes):
            return float(value)
    raise ValueError(f"expected {kind}s, found {value!r}")


def _microseconds(column: Column, kind: str) -> np.ndarray:
    present: slice | np.ndarray = slice(None)
    result = np.full(len(column), np.nan)
    if not isinstance(column, np.ndarray):
        if column.null_count():
            present = ~np.asarray(column.is_null().to_numpy(), bool)
            column = column.drop_nulls()
        if getattr(column.dtype, "time_zone", None):
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        column = column.to_numpy()
    if kind == "time":
        column = column.astype("M8[us]") - np.datetime64(0, "us")
    result[present] = column.astype("m8[us]") / np.timedelta64(1, "us")
    return result


def _factorize_array(array: np.ndarray) -> Factorized:
    if array.dtype.kind not in "biuf" or len(array) < _MIN_VECTORISED_ROWS:
        return _factorize_list(array.tolist())
    distinct, first, index = np.unique(array, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return distinct[order].tolist(), (np.argsort(order) + 1)[index]


def _factorize_series(series: nw.Series) -> Factorized:
    dtype = series.dtype
    if dtype.is_float():
        return _factorize_array(series.to_numpy())
    is_text = dtype in (nw.String, nw.Categorical, nw.Enum)
    if len(series) < _MIN_VECTORISED_ROWS or not (is_text or dtype.is_integer()):
        return _factorize_list(series.to_list())
    if is_text:
        series = series.cast(nw.String)
    values = series.drop_nulls().unique(maintain_order=True).to_list()
    if not values:
        return [], np.zeros(len(series), np.intp)
    codes = list(range(1, len(values) + 1))
    index = series.replace_strict(values, codes, return_dtype=nw.Int64).fill_null(0)
    return values, index.to_numpy()


def _factorize_list(values: list[Hashable]) -> Factorized:
    try:
        distinct = dict.fromkeys(values)
    except TypeError as error:
        # scikit-learn's estimator checks look for this wording.
        message = f"each cell of the argument must be a string, a number or a time ({error})"
        raise TypeError(message) from error
    codes = {value: code for code, value in enumerate(distinct, 1)}
    return list(codes), np.fromiter(map(codes.__getitem__, values), np.intp, len(values))
