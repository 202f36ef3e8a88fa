"""Tells text that names categories from text that holds measurements or dates."""

import datetime
import re
from collections.abc import Hashable, Sequence

MAX_NUMERIC_LEVELS = 20
"""Up to this many numbers, as in "1", "2", "3", "4+", do no harm as categories."""

_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([T ].*)?"
)
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# As people write numbers: "<0.5", "$1,200.50", "3,7", "12%", "80 kg".
_WRITTEN_NUMBER = re.compile(
    r"[<>~]?[-+−]?[$€£¥]?(\d{1,3}([,.' ]\d{3})+|\d+)([.,]\d+)?(\s?[%$€£¥]|\s[a-zµ°/]{1,6})?"
)
_ZERO_PADDED = re.compile(r"0\d[\d.]*")


def parse_time(label: str) -> datetime.datetime | None:
    """The time, if it is written as in ISO 8601. A spelling like 01/02/2024 is ambiguous."""
    if not _ISO_TIME.fullmatch(label):
        return None
    try:
        return datetime.datetime.fromisoformat(label)
    except ValueError:
        return None


def is_number(label: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(label) is not None


def is_word(value: object) -> bool:
    """Whether a value is text that reads as neither a number nor a date."""
    return isinstance(value, str) and not _is_quantity(value.strip())


def check_categories(values: Sequence[Hashable]) -> None:
    """Raises a ValueError if a text column's distinct values look like measurements or dates.

    As categories they would lose their order, and each new value would count as missing.
    """
    quantities, words = [], []
    for value in values:
        label = str(value).strip()
        if _is_quantity(label):
            quantities.append(label)
        else:
            words.append(value)
    if len(quantities) <= MAX_NUMERIC_LEVELS or len(words) > max(3, len(quantities) // 10):
        return
    if any(map(_ZERO_PADDED.fullmatch, quantities)):  # codes, such as "02139"
        return

    noun = "dates" if _DATE.fullmatch(quantities[0]) else "numbers"
    found = f"it is text that holds {len(quantities):,} different {noun}"
    if words:
        raise ValueError(f"{found}, and also {', '.join(map(repr, words[:3]))}")
    # A file reader would have parsed plain integers, so they are text on purpose: identifiers.
    if others := [label for label in quantities if not label.removeprefix("-").isdigit()]:
        example = next((label for label in others if not is_number(label)), others[0])
        raise ValueError(f"{found}, such as {example!r}")


def _is_quantity(label: str) -> bool:
    return bool(is_number(label) or _WRITTEN_NUMBER.fullmatch(label) or _DATE.fullmatch(label))
