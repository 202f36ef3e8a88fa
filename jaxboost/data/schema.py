"""What a table's columns are, and how any table with those columns becomes a matrix of numbers."""

import contextlib
import dataclasses
import datetime
import functools
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np

from jaxboost.data.columns import (
    Column,
    Factorized,
    as_numbers,
    factorize,
    is_missing,
    is_zoned,
    label_of,
    natural_kind,
    since_1970,
)
from jaxboost.data.levels import Levels
from jaxboost.data.sparse import Matrix, SparseTable
from jaxboost.data.tables import Table, cells_of, column_at, plain_columns, plain_values

MAX_LEVELS = 65_535
KINDS = ("number", "time", "duration", "category")

ClassLabel: TypeAlias = str | int | float | bool

SPARSE_REFUSED = (
    "X is a sparse matrix, which linear learners, linear leaves, a mesh, cart, replay and apply "
    "do not take. Pass X.toarray()."
)

_BLOCK_VALUES = 2**21  # that are read from a frame in one call
_MAX_CELLWISE_ROWS = 200  # up to here, a loop over cells is faster than reading each column
_NUMBER_TYPES = frozenset(
    {float, int, bool, np.float64, np.float32, np.int64, np.bool_, type(None)}
)

_CONVERT_OR_DECLARE = (
    "Convert it, with NaN or null for what is missing; or list it in categorical_features if it "
    "holds categories; or drop it"
)
_SPELL_AS_TRAINED = "Give its values the type and the spelling that they had in training"


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a model reads its data.

    Attributes:
        names: the columns' names, or None if the table was an array.
        kinds: for each column, one of KINDS.
        levels: for each column, a category's labels in code order; empty for other kinds.
        zoned: for each column, whether its times had a time zone; None if unknown or no time.
        classes: the labels that a classifier's targets 0…K−1 stand for, if they are known.
    """

    names: tuple[str, ...] | None
    kinds: tuple[str, ...]
    levels: tuple[tuple[str, ...], ...]
    zoned: tuple[bool | None, ...] = ()
    classes: tuple[ClassLabel, ...] | None = None

    def __post_init__(self) -> None:
        if not self.zoned:
            object.__setattr__(self, "zoned", (None,) * len(self.kinds))

    @classmethod
    def of(cls, table: Table, categorical: Iterable[int | str] = ()) -> Self:
        """The columns' names and kinds. `learn_levels` adds the levels and the time zones."""
        width = table.shape[1]
        if not width:
            raise ValueError("X has no columns.")
        names = tuple(map(str, table.columns)) if isinstance(table, nw.DataFrame) else None
        if names and len(set(names)) < width:
            raise ValueError(f"X has columns whose names read the same: {names}. Rename them.")
        schema = cls(names, ("number",) * width, ((),) * width)
        declared = set(schema.positions(categorical, "categorical_features"))
        kinds = ["category" if j in declared else "number" for j in range(width)]
        for j in np.flatnonzero(~plain_columns(table)).tolist():
            if j not in declared:
                with schema._errors_name_column(j, _CONVERT_OR_DECLARE):
                    kinds[j] = natural_kind(column_at(table, j))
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
        is_integer = isinstance(column, numbers.Integral) and not isinstance(column, bool)
        if is_integer and 0 <= int(column) < len(self.kinds):
            return int(column)
        known = f"one of {list(self.names)} or " if self.names else ""
        raise ValueError(
            f"{option} names the column {column!r}, which X lacks. Give {known}a position from 0 "
            f"to {len(self.kinds) - 1}."
        )

    def positions(self, columns: Iterable[int | str], option: str) -> list[int]:
        """Where the columns lie that an option gave by name, by position or as a boolean mask."""
        columns, width = list(columns), len(self.kinds)
        if columns and all(isinstance(column, bool | np.bool_) for column in columns):
            if len(columns) != width:
                raise ValueError(
                    f"{option} is a boolean mask of {len(columns)} entries, but X has {width} "
                    "columns. Give one entry for each column."
                )
            return [j for j, chosen in enumerate(columns) if chosen]
        if len(columns) == width > 2 and all(column in (0, 1) for column in columns):
            raise ValueError(
                f"{option} holds only 0 and 1, which would be read as positions. For a mask, "
                "write False and True."
            )
        return [self.position(column, option) for column in columns]

    def learn_levels(self, table: Table) -> Self:
        """With the table's new levels after the known ones, so that known codes stay the same.

        It also records whether times have a zone, where that is not yet known.
        """
        return self._learn(table, keeps_rows=False)[0]

    def learn_and_encode(self, table: Table) -> tuple[Self, Matrix]:
        """`learn_levels` and then `encode_for_trees`, with one pass over each column of labels."""
        if isinstance(table, SparseTable):
            schema = self.learn_levels(table)
            return schema, schema.encode_for_trees(table)
        schema, factorized = self._learn(table, keeps_rows=True)
        return schema, schema._encode(table, factorized)

    def _learn(self, table: Table, keeps_rows: bool) -> tuple[Self, dict[int, Factorized]]:
        levels, zoned, factorized = list(self.levels), list(self.zoned), {}
        for j, position in enumerate(self._positions_in(table)):
            if self.kinds[j] == "number":
                continue
            with self._errors_name_column(j):
                if self.kinds[j] == "category":
                    values, index = factorize(column_at(table, position))
                    levels[j] += self._new_levels(j, values)
                    if keeps_rows:
                        factorized[j] = values, index.astype(np.min_scalar_type(len(values)))
                elif self.kinds[j] == "time" and zoned[j] is None:
                    zoned[j] = is_zoned(column_at(table, position))
        return dataclasses.replace(self, levels=tuple(levels), zoned=tuple(zoned)), factorized

    def encode(self, table: Table) -> np.ndarray:
        """Numbers [rows, columns]: categories as their codes, and NaN for missing or unseen."""
        if isinstance(table, SparseTable):
            raise TypeError(SPARSE_REFUSED)
        return self._encode(table, {})

    def _encode(
        self, table: nw.DataFrame | np.ndarray, factorized: dict[int, Factorized]
    ) -> np.ndarray:
        positions = self._positions_in(table)
        if isinstance(table, np.ndarray) and table.dtype.kind in "biuf" and self._all_numbers:
            return table
        n_rows = len(table)
        if 0 < n_rows <= _MAX_CELLWISE_ROWS:
            return self._encode_cells(table, positions)
        matrix = np.empty((n_rows, len(positions)), order="F")
        plain = plain_columns(table)[positions] & np.equal(self.kinds, "number")
        size, columns = max(1, _BLOCK_VALUES // max(1, n_rows)), np.flatnonzero(plain)
        for block in np.split(columns, range(size, len(columns), size)):
            matrix[:, block] = plain_values(table, [positions[j] for j in block])
        for j in np.flatnonzero(~plain).tolist():
            if j in factorized:
                matrix[:, j] = self._codes(j, *factorized[j])
            else:
                matrix[:, j] = self._encode_column(j, column_at(table, positions[j]))
        return matrix

    def encode_for_trees(self, table: Table) -> Matrix:
        """As `encode`, but a sparse table stays sparse."""
        if not isinstance(table, SparseTable):
            return self.encode(table)
        positions = self._positions_in(table)
        if self._all_numbers:
            return table
        others = [j for j in positions if self.kinds[j] != "number"]
        return table.with_columns({j: self._encode_column(j, column_at(table, j)) for j in others})

    def columns(self, table: Table) -> Iterable[Column]:
        """The table's columns in this schema's order: by name if both have names."""
        return (column_at(table, position) for position in self._positions_in(table))

    def to_json(self) -> dict[str, object]:
        """The fields, without the cached look-up tables."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    __getstate__ = to_json

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_json`. `zoned` and `classes` are optional."""
        names, classes = fields["names"], fields.get("classes")
        return cls(
            names=None if names is None else tuple(names),
            kinds=tuple(fields["kinds"]),
            levels=tuple(map(tuple, fields["levels"])),
            zoned=tuple(fields.get("zoned", ())),
            classes=None if classes is None else tuple(classes),
        )

    @functools.cached_property
    def _all_numbers(self) -> bool:
        return set(self.kinds) == {"number"}

    @functools.cached_property
    def _levels(self) -> dict[int, Levels]:
        return {j: Levels(self.levels[j]) for j in np.flatnonzero(self.categorical).tolist()}

    def _positions_in(self, table: Table) -> Sequence[int]:
        """The position in the table of each of this schema's columns."""
        if self.names and isinstance(table, nw.DataFrame):
            names = table.columns
            if tuple(names) == self.names:
                return range(len(names))
            position = {str(name): j for j, name in enumerate(names)}
            if missing := [name for name in self.names if name not in position]:
                raise ValueError(f"X lacks columns that the model was trained on: {missing}.")
            return [position[name] for name in self.names]
        if table.shape[1] != len(self.kinds):
            raise ValueError(
                f"X has {table.shape[1]} columns, but the model was trained on {len(self.kinds)}."
            )
        return range(len(self.kinds))

    def _new_levels(self, j: int, values: list[Hashable]) -> tuple[str, ...]:
        codes = self._levels[j].codes(values)
        new = {label_of(value) for value, code in zip(values, codes, strict=True) if code is None}
        if (total := len(self.levels[j]) + len(new)) > MAX_LEVELS:
            raise ValueError(f"it has {total:,} categories, and the limit is {MAX_LEVELS:,}")
        return tuple(sorted(new))

    def _codes(self, j: int, values: list[Hashable], index: np.ndarray) -> np.ndarray:
        return np.array([None, *self._levels[j].codes(values)], float)[index]

    def _encode_column(self, j: int, column: Column) -> np.ndarray:
        with self._errors_name_column(j):
            if self.kinds[j] == "category":
                return self._codes(j, *factorize(column))
            encoded = as_numbers(column, self.kinds[j])
            zoned = is_zoned(column) if self.kinds[j] == "time" else None
        if None not in (zoned, self.zoned[j]) and zoned != self.zoned[j]:
            found, expected = ("a", "none") if zoned else ("no", "one")
            raise ValueError(
                f"Column {self._name(j)!r} of X has {found} time zone, but in training it had "
                f"{expected}, so its times could be off by hours. Set or remove the zone, with "
                ".dt.tz_localize in pandas or .dt.replace_time_zone in polars."
            )
        return encoded

    def _encode_cells(
        self, table: nw.DataFrame | np.ndarray, positions: Sequence[int]
    ) -> np.ndarray:
        """`encode` for a few rows, where taking a column out of a frame costs more than reading it.

        Plain numbers, times and known levels are read here, and any other column as usual.
        """
        cells = cells_of(table)
        columns: list[Sequence[float | None] | np.ndarray] = []
        for j, position in enumerate(positions):
            kind = self.kinds[j]
            if kind == "category":
                column = [_known_code(row[position], self._levels[j]) for row in cells]
                is_plain = None not in column
            elif kind == "time":
                column = [_plain_time(row[position], self.zoned[j]) for row in cells]
                is_plain = None not in column
            else:
                column = [row[position] for row in cells]
                is_plain = kind == "number" and _NUMBER_TYPES.issuperset(map(type, column))
            columns.append(
                column if is_plain else self._encode_column(j, column_at(table, position))
            )
        return np.array(columns, float).T

    def _name(self, j: int) -> str | int:
        return self.names[j] if self.names else j

    @contextlib.contextmanager
    def _errors_name_column(self, j: int, remedy: str | None = None) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if remedy is None and self.kinds[j] == "number":
                remedy = _CONVERT_OR_DECLARE
            elif remedy is None:
                remedy = _SPELL_AS_TRAINED if self.levels[j] else "Convert or drop it"
            message = f"Column {self._name(j)!r} of X cannot be used: {error}. {remedy}."
            raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from error


def _known_code(cell: Any, levels: Levels) -> float | None:
    """A plain cell's code, NaN if it is missing, and None if it needs a closer look."""
    if type(cell) is str:
        return levels.code_of_label.get(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return math.nan
    # pandas turns a row's integers into floats if it also has floats, which rounds the largest.
    if type(cell) in _NUMBER_TYPES and abs(cell) < 2**53:
        return levels.code_of_integer.get(cell)
    return None


def _plain_time(cell: object, zoned: bool | None) -> float | None:
    """A time in microseconds if it is zoned as in training, and None if it needs a closer look."""
    if not isinstance(cell, datetime.datetime) or is_missing(cell):
        return None
    return since_1970(cell) if (cell.tzinfo is not None) == zoned else None
