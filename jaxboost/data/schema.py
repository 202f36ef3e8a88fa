"""What a table's columns are, and how any table with those columns becomes a matrix of numbers."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse

from jaxboost.data.columns import Column, as_labels, as_numbers, natural_kind

MOST_LEVELS = 65_535
KINDS = ("number", "time", "duration", "category")

Table = Any
"""A narwhals frame, or a 2-D NumPy array."""


def as_table(X: Any) -> Table:
    if scipy.sparse.issparse(X):
        raise TypeError(
            "X is a SciPy sparse matrix, and sparse input is not supported. Pass X.toarray()."
        )
    table = nw.from_native(X, eager_only=True, pass_through=True)
    if isinstance(table, nw.DataFrame):
        return table
    table = np.ma.filled(X.astype(float), np.nan) if np.ma.is_masked(X) else np.asarray(X)
    if table.ndim != 2:
        raise ValueError(
            f"X must be a 2-D array or a pandas or polars DataFrame; got {type(X).__name__} of shape "
            f"{table.shape}. For one feature use X.reshape(-1, 1), and for one row X.reshape(1, -1)."
        )
    return table


@dataclasses.dataclass(frozen=True)
class Schema:
    names: tuple[str, ...] | None  # None if the table was an array
    kinds: tuple[str, ...]  # each one of KINDS
    levels: tuple[tuple[str, ...], ...]  # a category's labels in code order; empty for other kinds

    @classmethod
    def of(cls, table: Table, categorical: Iterable[int | str] = ()) -> Self:
        """The columns' names and kinds, with no levels yet."""
        width = table.shape[1]
        if not width:
            raise ValueError("X has no columns.")
        names = None if isinstance(table, np.ndarray) else tuple(map(str, table.columns))
        if names and len(set(names)) < width:
            raise ValueError(f"X has columns whose names read the same: {names}. Rename them.")
        schema = cls(names, ("number",) * width, ((),) * width)
        listed = {schema.position(column, "categorical_features") for column in categorical}
        kinds = (
            "category" if j in listed else natural_kind(c)
            for j, c in enumerate(schema.columns(table))
        )
        return dataclasses.replace(schema, kinds=tuple(kinds))

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each column, also for an array's."""
        return self.names or tuple(f"x{j}" for j in range(len(self.kinds)))

    @property
    def categorical(self) -> np.ndarray:
        return np.array([kind == "category" for kind in self.kinds])

    def position(self, column: int | str, option: str) -> int:
        """Where a column lies that an option gave by name or by position."""
        if self.names and str(column) in self.names:
            return self.names.index(str(column))
        if (
            isinstance(column, numbers.Integral)
            and not isinstance(column, bool)
            and 0 <= column < len(self.kinds)
        ):
            return int(column)
        known = f"one of {list(self.names)} or " if self.names else ""
        raise ValueError(
            f"{option} names the column {column!r}, which X lacks. Give {known}a position from 0 to "
            f"{len(self.kinds) - 1}."
        )

    def learn_levels(self, table: Table) -> Self:
        """With the table's labels added after those already known, so that known codes stay the same."""
        levels = list(self.levels)
        for j, column in enumerate(self.columns(table)):
            if self.kinds[j] == "category":
                with self._blame(j):
                    found = {label for label in as_labels(column)[0] if label is not None}
                levels[j] += tuple(sorted(found - set(levels[j])))
                if len(levels[j]) > MOST_LEVELS:
                    with self._blame(j):
                        raise ValueError(
                            f"it has {len(levels[j]):,} categories, and the limit is {MOST_LEVELS:,}"
                        )
        return dataclasses.replace(self, levels=tuple(levels))

    def encode(self, table: Table) -> np.ndarray:
        """Numbers [rows, columns]: categories as their codes, and NaN for missing or unseen."""
        columns = self.columns(table)
        if (
            isinstance(table, np.ndarray)
            and table.dtype.kind in "biuf"
            and "category" not in self.kinds
        ):
            return table
        matrix = np.empty((len(table), len(self.kinds)), order="F")
        for j, column in enumerate(columns):
            with self._blame(j):
                if self.kinds[j] == "category":
                    labels, index = as_labels(column)
                    code: dict[str | None, int] = {
                        label: i for i, label in enumerate(self.levels[j])
                    }
                    matrix[:, j] = np.array([code.get(label, np.nan) for label in labels])[index]
                else:
                    matrix[:, j] = as_numbers(column, self.kinds[j])
        return matrix

    def columns(self, table: Table) -> Iterable[Column]:
        """The table's columns in this schema's order: by name where both have names, else by position."""
        if self.names and not isinstance(table, np.ndarray):
            own = {str(name): name for name in table.columns}
            if missing := [name for name in self.names if name not in own]:
                raise ValueError(f"X lacks columns that the model was trained on: {missing}.")
            return (table.get_column(own[name]) for name in self.names)
        if table.shape[1] != len(self.kinds):
            raise ValueError(
                f"X has {table.shape[1]} columns, but the model was trained on {len(self.kinds)}."
            )
        return table.T if isinstance(table, np.ndarray) else table.iter_columns()

    @contextlib.contextmanager
    def _blame(self, j: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            advice = "Convert or drop it" + (
                ", or list it in categorical_features" * (self.kinds[j] == "number")
            )
            name = self.names[j] if self.names else j
            raise type(error)(f"Column {name!r} of X cannot be used: {error}. {advice}.") from error
