"""The codes and labels with which an exported XGBoost model knows a column's categories.

XGBoost takes the numbers in a matrix as codes. For a frame, it looks each label up in a table that
the model holds, and takes the label's position there as the code. A level may have a code for each.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxboost.model import numeric

_MAX_CODE = 2**24 - 1
_INT64 = 15  # XGBoost's tag for the type of a column's labels
# A numeric label below this is its own position in the table, so the table must be as long as it.
_MAX_DENSE_LABEL = 2**17
# Larger labels get positions from here on, clear of the small numbers that often mean "unknown".
_FIRST_SPARE_CODE = 2**12


class Categories(NamedTuple):
    """One column's codes. Code `codes[i]` stands for level `levels[i]`."""

    codes: np.ndarray
    levels: np.ndarray
    table: list[int] | list[bytes]  # the label at each position

    @classmethod
    def by_position(cls, n_levels: int) -> Self:
        """Each level's position as its code, with no labels."""
        return cls(np.arange(n_levels), np.arange(n_levels), [])

    @classmethod
    def of(cls, name: str, labels: tuple[str, ...]) -> Self:
        """Codes that serve both a frame and the matrix that `Model.encode` gives."""
        numbers = numeric.labels_as_numbers(labels)
        if labels and numbers is not None:
            return cls._of_numbers(name, numbers)
        return cls._of_text(labels)

    @classmethod
    def _of_numbers(cls, name: str, numbers: np.ndarray) -> Self:
        if not ((numbers >= 0) & (numbers <= _MAX_CODE) & (numbers == numbers.round())).all():
            raise ValueError(
                f"XGBoost's categories are whole numbers from 0 to {_MAX_CODE:,}, and {name!r} has "
                "other numbers as labels. Use to_onnx(), or recode that feature and fit again."
            )
        labels = numbers.astype(int)
        large = np.flatnonzero(labels >= _MAX_DENSE_LABEL)
        n_dense = np.delete(labels, large).max(initial=0) + 1
        if len(large):
            n_dense = max(n_dense, _FIRST_SPARE_CODE)
        spare = np.setdiff1d(np.arange(n_dense, n_dense + 2 * len(large)), labels)[: len(large)]
        table = np.arange(spare.max(initial=n_dense - 1) + 1)
        # A large label that the table reaches after all needs no second code.
        moved = labels[large] >= len(table)
        large, spare = large[moved], spare[moved]
        table[spare] = labels[large]
        levels = np.append(np.arange(len(labels)), large)
        return cls(np.append(labels, spare), levels, table.tolist())

    @classmethod
    def _of_text(cls, labels: tuple[str, ...]) -> Self:
        level_of = {_utf8(label): level for level, label in enumerate(labels)}
        in_order = sorted(labels)
        for label, misread in zip(in_order, _as_xgboost_3_2_reads(in_order), strict=True):
            level_of.setdefault(misread, level_of[_utf8(label)])
        return cls(np.arange(len(level_of)), np.array([*level_of.values()], int), list(level_of))


def label_tables(columns: Sequence[Categories]) -> dict[str, object]:
    """The "cats" entry of XGBoost's JSON."""
    encodings: list[dict[str, object]] = []
    order: list[int] = []
    for column in columns:
        texts = [label for label in column.table if isinstance(label, bytes)]
        if len(texts) < len(column.table):
            encodings.append({"type": _INT64, "values": column.table})
            order += np.argsort(column.table).tolist()
            continue
        # XGBoost compares labels as signed bytes, which puts "Zürich" before "Zug".
        signed = [np.frombuffer(text, np.int8).tolist() for text in texts]
        offsets = [0, *itertools.accumulate(map(len, texts))] if texts else []
        encodings.append({"offsets": offsets, "values": list(itertools.chain(*signed))})
        order += sorted(range(len(signed)), key=signed.__getitem__)
    segments = [0, *itertools.accumulate(len(column.table) for column in columns)]
    return {"enc": encodings, "feature_segments": segments, "sorted_idx": order}


def _as_xgboost_3_2_reads(labels: Sequence[str]) -> list[bytes]:
    """XGBoost 3.2 cuts the UTF-8 of a pandas column's labels at offsets counted in characters.

    It is the last release for Python 3.11. Drop this when XGBoost 3.4 can be required.
    """
    joined = _utf8("".join(labels))
    offsets = [0, *itertools.accumulate(map(len, labels))]
    return [joined[start:end] for start, end in itertools.pairwise(offsets)]


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
