"""Matches a column's values to the levels that a model knows, however they are spelt."""

import collections
import datetime
import decimal
import functools
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np

from jaxboost.data import text
from jaxboost.data.columns import label_of

_BOOLEANS = {"false": 0, "true": 1}
_MAX_EXPONENT = 38  # of float32; beyond it, text such as "12e345" is an identifier


class Levels:
    """One categorical column's levels.

    The same file gives "01" to one reader and 1 to another, or True and 1. So a value whose label
    is not a level is matched by its meaning, and is new only if that fails too.
    """

    def __init__(self, labels: tuple[str, ...]) -> None:
        self.labels = labels
        self.code_of_label = {label: code for code, label in enumerate(labels)}

    def codes(self, values: Sequence[Hashable]) -> list[int | None]:
        """The code of each of a column's distinct values, or None for a new level.

        Raises:
            ValueError: if the values are of another type than the levels, or one is ambiguous.
        """
        if not self.labels:
            return [None] * len(values)
        codes = [self._code(value) for value in values]
        if codes and all(code is None for code in codes):
            self._check_type(values)
        return codes

    @functools.cached_property
    def code_of_integer(self) -> dict[int, int]:
        """The codes of the integers that match exactly one level."""
        return {
            meaning: codes[0]
            for meaning, codes in self._codes_of_meaning.items()
            if isinstance(meaning, int) and len(codes) == 1
        }

    @functools.cached_property
    def _codes_of_meaning(self) -> dict[Hashable, list[int]]:
        codes = collections.defaultdict(list)
        for code, label in enumerate(self.labels):
            codes[_meaning(label)].append(code)
        return dict(codes)

    @functools.cached_property
    def _types(self) -> set[str]:
        return set(map(_type_of, self._codes_of_meaning))

    def _code(self, value: Hashable) -> int | None:
        label = label_of(value)
        exact = self.code_of_label.get(label)
        is_text = isinstance(value, str)
        if is_text and exact is not None:
            return exact
        # Where two levels differ only in spelling, as "01" and "1" do, spelling tells levels apart.
        if is_text and len(self._codes_of_meaning) < len(self.labels):
            return None

        meaning = _meaning(label)
        matches = self._codes_of_meaning.get(meaning, [])
        if not matches or (exact is not None and not isinstance(meaning, int)):
            return exact
        known = self.labels[matches[0]]
        # "1.10" may be the number 1.1, or the version after "1.9".
        is_respelt = is_text and isinstance(meaning, float) and label.strip() != known.strip()
        if len(matches) > 1 or is_respelt:
            candidates = " or ".join(repr(self.labels[code]) for code in matches)
            raise ValueError(f"its value {value!r} may or may not be the level {candidates}")
        return matches[0]

    def _check_type(self, values: Sequence[Hashable]) -> None:
        """Values of a type that no level has are the old levels recoded, and not new ones."""
        if any(isinstance(value, str) for value in values):
            fits = not set(self.labels) <= {"False", "True"} or all(
                _meaning(label_of(value)) in (0, 1) for value in values
            )
        else:
            fits = any(_type_of(_meaning(label_of(value))) in self._types for value in values)
        if not fits:
            raise ValueError(
                f"it holds values such as {values[0]!r}, and the model was trained on levels "
                f"such as {self.labels[0]!r}"
            )


def _meaning(label: str) -> Hashable:
    """The number or time that a label spells, or else its text in a normal form."""
    label = unicodedata.normalize("NFC", label.strip())
    if label.lower() in _BOOLEANS:
        return _BOOLEANS[label.lower()]
    # "1e3" is more often an identifier than a number. Python's floats have a signed exponent.
    is_identifier = label.isalnum() and not label.isdigit()
    if is_identifier or not text.is_number(label):
        return text.parse_time(label) or label
    number = decimal.Decimal(label)
    if abs(number.adjusted()) >= _MAX_EXPONENT:
        return label
    if number == number.to_integral_value():
        return int(number)
    rounded = float(np.float32(number))  # so that 0.1 is one level in both precisions
    return float(number) if rounded.is_integer() else rounded


def _type_of(meaning: Hashable) -> str:
    if isinstance(meaning, datetime.datetime):
        return "naive time" if meaning.tzinfo is None else "zoned time"
    return "text" if isinstance(meaning, str) else "number"
