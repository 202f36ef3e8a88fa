"""Takes a user's X as a table, and reads its columns and cells, whichever library holds them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxboost.data.columns import Column
from jaxboost.data.sparse import SparseTable, is_sparse

Table: TypeAlias = nw.DataFrame | np.ndarray | SparseTable
"""A narwhals frame, a 2-D NumPy array or a sparse matrix."""


def as_table(X: Any) -> Table:
    """A user's X as a table, with no copy where it already is one."""
    if type(X) is np.ndarray and X.ndim == 2:
        return X
    if isinstance(X, SparseTable):
        return X
    if is_sparse(X):
        return SparseTable.of(X)
    table = from_native("X", X)
    if isinstance(table, nw.DataFrame):
        return table
    if isinstance(table, nw.Series):
        raise ValueError("X must be 2-D, but is a Series. For one feature, pass X.to_frame().")
    table = np.ma.filled(X.astype(float), np.nan) if np.ma.is_masked(X) else np.asarray(X)
    if table.ndim != 2:
        raise ValueError(
            f"X must be a 2-D array or a pandas or polars DataFrame; got {type(X).__name__} of "
            f"shape {table.shape}. For one feature use X.reshape(-1, 1), and for one row "
            "X.reshape(1, -1)."
        )
    return table


def as_dense_table(X: Any) -> Table:
    """For work whose result has a number for each of X's cells, so that sparsity saves nothing."""
    table = as_table(X)
    return table.matrix.toarray() if isinstance(table, SparseTable) else table


def from_native(name: str, values: Any) -> Any:
    """A frame or a series wrapped by narwhals, and anything else as it is."""
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            f"{name} is a lazy frame ({type(values).__name__}), which holds no rows yet. "
            f"Collect it first, as in {name}.collect()."
        )
    return wrapped


def plain_columns(table: Table) -> np.ndarray:
    """Which columns have one of NumPy's types of number, so that many can be read at once."""
    if isinstance(table, SparseTable):
        return np.ones(table.shape[1], bool)
    if isinstance(table, np.ndarray):
        return np.full(table.shape[1], table.dtype.kind in "biuf")
    if not table.implementation.is_pandas():
        return np.zeros(table.shape[1], bool)
    dtypes = table.to_native().dtypes
    return np.array([isinstance(x, np.dtype) and x.kind in "biuf" for x in dtypes], bool)


def plain_values(table: nw.DataFrame | np.ndarray, positions: list[int]) -> np.ndarray:
    if not positions:
        return np.zeros((len(table), 0))
    if isinstance(table, np.ndarray):
        return table[:, positions]
    return table.to_native().iloc[:, positions].to_numpy(float)


def column_at(table: Table, position: int) -> Column:
    if isinstance(table, SparseTable):
        return table.dense_columns([position])[:, 0]
    if isinstance(table, np.ndarray):
        return table[:, position]
    if table.implementation.is_pandas():
        return nw.from_native(table.to_native().iloc[:, position], series_only=True)
    return table[:, position]


def cells_of(table: nw.DataFrame | np.ndarray) -> Sequence[Sequence[Any]]:
    """Every cell as a Python object."""
    if isinstance(table, np.ndarray):
        # tolist would turn times in nanoseconds into integers.
        return list(table) if table.dtype.kind in "mM" else table.tolist()
    if table.implementation.is_pandas():
        frame = table.to_native()
        return [frame.iloc[0].tolist()] if len(frame) == 1 else frame.to_numpy(object).tolist()
    return table.rows()
