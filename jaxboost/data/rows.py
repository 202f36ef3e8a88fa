"""Checks and tidies everything that comes with one entry per row."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxboost.data.alignment import check_aligned
from jaxboost.data.columns import as_labels, is_missing
from jaxboost.data.precision import score_dtype
from jaxboost.data.sparse import SparseTable
from jaxboost.data.tables import Table, as_table, from_native

if TYPE_CHECKING:
    import jax

Targets: TypeAlias = np.ndarray | dict[Any, np.ndarray] | None
Selection: TypeAlias = slice | np.ndarray

_ALL = slice(None)
_HOW_TO_MASK = (
    " To train on a row's other targets, fill the gaps and pass a mask, as in "
    'y={"value": np.nan_to_num(Y), "known": ~np.isnan(Y)} with the loss '
    'jnp.sum(y["known"] * (y["value"] - f) ** 2).'
)


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of positive weight. The others count for nothing, and are dropped here.

    Attributes:
        source: the `table`, or a JAX array that is fetched as one only if that is asked for.
        y: an array, a dict of arrays or None. Each array is bool, int64, float32 or float64.
        group: codes 0…groups−1.
        group_names: each group's label, by code.
        y_fields: if y came as a frame or a record array, its columns' names and dtypes. `y` is
            then the matrix of those columns, and `named_y` the dict of them.
        kept: each row's number among those given, if any were dropped.
    """

    source: "Table | jax.Array"
    y: Any
    weight: np.ndarray | None
    margin: np.ndarray | None
    group: np.ndarray | None
    group_names: list[str]
    y_fields: dict[str, np.dtype] | None = None
    kept: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        base_margin: Any = None,
        group: Any = None,
        *,
        copy: bool = False,
        stays_on_device: bool = False,
    ) -> Self:
        """The rows as given. Only the table may share the caller's memory, and not with `copy`."""
        table = X if stays_on_device else as_table(X)
        n = len(table)
        if not n:
            raise ValueError("X has no rows.")
        check_aligned(X=X, y=y, sample_weight=sample_weight, base_margin=base_margin, group=group)

        weight = None if sample_weight is None else read_weights(sample_weight, n)
        keep: Selection = _ALL
        if weight is not None and not weight.all():
            keep = np.flatnonzero(weight)
            table, weight = table[keep], weight[keep]
        elif copy and not (isinstance(X, np.memmap) and X.mode == "r"):
            table = X.copy() if stays_on_device else _copy(table)

        y, y_fields = _read_targets(y, n, keep)
        margin = None if base_margin is None else read_margin(base_margin, n, keep)
        codes, group_names = (None, []) if group is None else _read_groups(group, n, keep)
        kept = None if isinstance(keep, slice) else keep
        return cls(table, y, weight, margin, codes, group_names, y_fields, kept)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def table(self) -> Table:
        return self.source if isinstance(self.source, Table) else np.asarray(self.source)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The default precision of scores: float32 if y's floats are, and it resolves them."""
        return score_dtype(target_arrays(self.named_y), self.margin)

    @property
    def named_y(self) -> Targets:
        """y, as a dict of columns if it came as a frame."""
        if self.y_fields is None:
            return self.y
        fields = enumerate(self.y_fields.items())
        return {name: self.y[:, j].astype(dtype) for j, (name, dtype) in fields}

    def by_label(self, max_labels: int) -> Self | None:
        """One row for each label, with its rows' total weight and no features.

        None unless y is one column of integers, in a range of at most `max_labels`.
        """
        y = self.y
        if not (isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "bi"):
            return None
        least = int(y.min())
        if int(y.max()) - least >= max_labels:
            return None
        weight = np.bincount(y - least, self.weight)
        seen = np.flatnonzero(weight)
        labels = (least + seen).astype(y.dtype)
        return self.of(np.zeros((len(seen), 0)), labels, weight[seen])

    def ordered_like(self, train: "Rows") -> Self:
        """These held-out rows, with the columns of a frame y in the training rows' order."""
        if self.y_fields is None or train.y_fields is None:
            return self
        names = list(self.y_fields)
        if len(names) == len(train.y_fields) == 1:
            return self
        if missing := [name for name in train.y_fields if name not in names]:
            raise ValueError(f"y lacks columns that the training y has: {missing}.")
        y = self.y[:, [names.index(name) for name in train.y_fields]]
        y_fields = {name: self.y_fields[name] for name in train.y_fields}
        return dataclasses.replace(self, y=y, y_fields=y_fields)


def target_arrays(y: Targets) -> list[np.ndarray]:
    """The arrays in y; a dict's in the order of its keys."""
    if isinstance(y, dict):
        return [y[key] for key in sorted(y)]
    return [] if y is None else [y]


def numeric(name: str, values: Any, n: int, keep: Selection = _ALL) -> np.ndarray:
    """The kept ones of n entries, in a new array of bool, int64, float32 or float64."""
    values = from_native(name, values)
    if isinstance(values, nw.DataFrame):
        return np.column_stack([numeric(name, column, n, keep) for column in values.iter_columns()])
    try:
        array = _as_array(values)
    except ValueError as error:
        raise TypeError(f"{name} must be an array of numbers ({error}).") from error
    if array.shape[:1] != (n,):
        raise ValueError(
            f"{name} must have one entry for each of the {n} rows of X; got shape {array.shape}."
        )
    # Rows are dropped first, so that a gap in one of them does not turn labels into floats.
    try:
        return _as_numeric(array[keep])
    except (TypeError, ValueError) as error:
        advice = " Encode class labels as 0…K−1, or use JaxBoostClassifier."
        if array.dtype.kind in "mM":
            advice = " Divide a duration by its unit, such as np.timedelta64(1, 'D')."
        elif not name.startswith("y"):
            advice = ""
        raise TypeError(f"{name} must be numbers ({error}).{advice}") from error


def read_weights(sample_weight: Any, n: int) -> np.ndarray:
    """One float64 weight for each of n rows."""
    weight = numeric("sample_weight", sample_weight, n).astype(float, copy=False)
    if weight.size != n:
        raise ValueError(f"sample_weight must have one number per row; got shape {weight.shape}.")
    weight = weight.reshape(n)
    bad = np.flatnonzero(~np.isfinite(weight) | (weight < 0))
    if len(bad):
        raise ValueError(
            f"sample_weight must be finite and not negative; row {bad[0]} has {weight[bad[0]]}."
        )
    if not weight.any():
        raise ValueError(
            "sample_weight is zero in every row; at least one weight must be positive."
        )
    return weight


def read_margin(base_margin: Any, n: int, keep: Selection = _ALL) -> np.ndarray:
    """Offsets as [rows] or [rows, outputs], or as one number for every score."""
    if np.isscalar(base_margin) or getattr(base_margin, "ndim", None) == 0:
        margin = numeric("base_margin", [base_margin], 1).reshape(())
    else:
        margin = numeric("base_margin", base_margin, n, keep)
    if not np.isfinite(margin).all():
        raise ValueError("base_margin must be finite, but holds NaN or infinity.")
    return margin if margin.dtype.kind == "f" else margin.astype(float)


def margin_scores(margin: np.ndarray | None, n: int, n_outputs: int) -> np.ndarray:
    """Offsets as [rows, outputs]."""
    if margin is None or margin.ndim == 0:
        return np.broadcast_to(0.0 if margin is None else margin, (n, n_outputs))
    if margin.shape != (n, n_outputs) and (margin.ndim, n_outputs) != (1, 1):
        raise ValueError(
            f"base_margin must have shape {(n, n_outputs)} for this loss; got {margin.shape}."
        )
    return margin.reshape(n, n_outputs)


def _copy(table: Table) -> Table:
    if isinstance(table, np.ndarray):
        return table.copy(order="K")
    if isinstance(table, SparseTable):
        return table.copy()
    if table.implementation.is_pandas():
        return table.clone()
    return table[np.arange(len(table))]  # a clone would still share a NumPy array's memory


def _as_array(values: Any) -> np.ndarray:
    """An array, of objects where NumPy has no type for the values or for their gaps."""
    if not isinstance(values, nw.Series):
        return values if np.ma.is_masked(values) else np.asarray(values)
    dtype = values.dtype
    is_exact = dtype.is_integer() or dtype == nw.Boolean or dtype == nw.Categorical
    if is_exact and values.null_count():
        return np.array(values.to_list(), object)
    return np.asarray(values.to_numpy())


def _as_numeric(array: np.ndarray) -> np.ndarray:
    if np.ma.is_masked(array):
        return np.ma.filled(array.astype(float), np.nan)
    array = np.asarray(array)
    if array.dtype == object:
        cells = [np.nan if np.ndim(cell) == 0 and is_missing(cell) else cell for cell in array.flat]
        if words := [cell for cell in cells if isinstance(cell, str)]:
            raise ValueError(f"found the text {words[0]!r}")
        unpacked = np.array(cells)  # a cell may itself be a list
        array = unpacked.reshape(array.shape + unpacked.shape[1:])
    if array.dtype.kind not in "biufO":
        raise ValueError(f"found {array.dtype}")
    if array.dtype.kind == "b" or array.dtype.name == "float32":
        return array.astype(array.dtype.name)
    is_integer = array.dtype.kind == "i" or (array.dtype.kind == "u" and (array < 2**63).all())
    return array.astype(np.int64 if is_integer else np.float64)


def _read_targets(y: Any, n: int, keep: Selection) -> tuple[Targets, dict[str, np.dtype] | None]:
    """y, and its columns' names and dtypes if it is a frame or a record array."""
    if y is None:
        return None, None
    if isinstance(y, Mapping):
        return _read_columns(y, n, keep), None
    y = from_native("y", y)
    if isinstance(y, nw.DataFrame):
        given = {str(column.name): column for column in y.iter_columns()}
    elif isinstance(y, np.ndarray) and y.dtype.names:
        given = {name: y[name] for name in y.dtype.names}
    else:
        return _read_target("y", y, n, keep, is_one_of_several=False), None

    columns = _read_columns(given, n, keep)
    if not columns or any(column.ndim != 1 for column in columns.values()):
        raise ValueError("A frame y needs columns of single numbers. Pass a dict of arrays.")
    y_fields = {name: column.dtype for name, column in columns.items()}
    return np.column_stack(list(columns.values())), y_fields


def _read_columns(y: Mapping[Any, Any], n: int, keep: Selection) -> dict[Any, np.ndarray]:
    return {
        key: _read_target(f"y[{key!r}]", values, n, keep, is_one_of_several=len(y) > 1)
        for key, values in y.items()
    }


def _read_target(
    name: str, values: Any, n: int, keep: Selection, is_one_of_several: bool
) -> np.ndarray:
    """NaN is refused even beside other targets: a loss that compares with it gets False."""
    array = numeric(name, values, n, keep)
    if array.dtype.kind == "f" and np.isnan(array).any():
        row = np.arange(n)[keep][np.argwhere(np.isnan(array))[0, 0]]
        message = f"{name} is NaN in row {row}. Drop such rows, or give them sample_weight 0."
        if is_one_of_several or array[0].size > 1:
            message += _HOW_TO_MASK
        raise ValueError(message)
    return array


def _read_groups(group: Any, n: int, keep: Selection) -> tuple[np.ndarray, list[str]]:
    column = from_native("group", group)
    if not isinstance(column, nw.Series):
        column = np.asarray(column)
    if column.shape != (n,):
        raise ValueError(
            f"group must give each of the {n} rows its group's id; got shape {column.shape}. "
            "From group sizes, use np.repeat(np.arange(len(sizes)), sizes)."
        )
    labels, index = as_labels(column)
    present, codes = np.unique(index[keep], return_inverse=True)
    if present[0] == 0:
        raise ValueError("group has missing values; give every row a group.")
    return codes, [str(labels[i]) for i in present]
