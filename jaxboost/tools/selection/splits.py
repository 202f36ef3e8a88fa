"""Which rows train, which validate and which test."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from jaxboost.checks import check_integer
from jaxboost.data.rows import Rows, target_arrays
from jaxboost.tools.selection.data import SplittableData


class Split(NamedTuple):
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray


class Fold(NamedTuple):
    train: np.ndarray  # these two are numbered among the rows of positive weight
    test: np.ndarray
    held_out: np.ndarray  # the test rows among all that were given, with any of weight 0


@runtime_checkable
class Splitter(Protocol):
    """Such as scikit-learn's `KFold`."""

    def split(self, X: object, y: object, groups: object) -> Iterable[object]: ...


def count_units(rows: Rows) -> int:
    """The groups if there are any, and else the rows."""
    return len(rows) if rows.group is None else int(rows.group.max()) + 1


def random_splits(rows: Rows, repeats: int, seed: int) -> list[Split]:
    """60, 20 and 20 percent of the rows, or of the groups if there are any."""
    n = _check_units(rows, 3, "compare")
    held_out = max(1, round(n / 5))
    part = np.repeat([0, 1, 2], [n - 2 * held_out, held_out, held_out])
    assignments = itertools.islice(random_parts(rows, part, seed), repeats)
    return [Split(*(np.flatnonzero(parts == k) for k in range(3))) for parts in assignments]


def random_folds(data: SplittableData, n_folds: int, seed: int) -> list[Fold]:
    n = _check_units(data.rows, n_folds, f"folds={n_folds}")
    part = next(random_parts(data.rows, np.arange(n) * n_folds // n, seed))
    given_part = np.arange(len(data.is_kept)) % n_folds  # no model sees a row of weight 0
    given_part[data.is_kept] = part
    masks = ((part != k, part == k, given_part == k) for k in range(n_folds))
    return [Fold(*map(np.flatnonzero, own)) for own in masks]


def random_holdout(rows: Rows, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and that fraction of the rows or groups to validate on."""
    n = _check_units(rows, 2, "validation_fraction")
    held_out = min(n - 1, max(1, round(n * fraction)))
    part = next(random_parts(rows, np.repeat([0, 1], [n - held_out, held_out]), seed))
    return np.flatnonzero(part == 0), np.flatnonzero(part == 1)


def random_parts(rows: Rows, part: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Each row's part, again and again. `part` is sorted, and has an entry for each unit."""
    unit = np.arange(len(rows)) if rows.group is None else rows.group
    stratum = np.zeros(len(part), int)
    np.maximum.at(stratum, unit, _strata(rows))
    rng = np.random.default_rng(seed)
    while True:
        yield part[_spread_ranks(stratum, rng)][unit]


def folds_of(
    folds: object, data: SplittableData, seed: int, X: object, y: object, group: object
) -> list[Fold]:
    """From a number, a splitter or pairs of indices. A splitter gets X, y and the groups."""
    if isinstance(folds, Splitter) and not isinstance(folds, str):
        folds = folds.split(X, None if isinstance(y, Mapping) else y, group)
    if isinstance(folds, str) or not isinstance(folds, Iterable):
        return random_folds(data, check_integer("folds", folds, 2), seed)
    pairs = list(folds)
    if not _are_tuples(pairs, 2):
        raise ValueError(
            "folds must be a number, a scikit-learn splitter, or a list of one or more "
            "(train, test) pairs of row indices."
        )
    checked = []
    for i, pair in enumerate(pairs):
        train, test = (_indices(f"folds[{i}][{k}]", pair[k], data.is_kept) for k in range(2))
        checked.append(Fold(train, test, np.unique(pair[1])))
        if np.isin(test, train).any():
            warnings.warn(
                f"folds[{i}] trains on some of its test rows, which flatters it.", stacklevel=3
            )
    return checked


def _check_units(rows: Rows, least: int, who: str) -> int:
    if (n := count_units(rows)) < least:
        units = "rows" if rows.group is None else "groups"
        raise ValueError(f"{who} needs at least {least} {units} to split; got {n}.")
    return n


def _are_tuples(entries: Sequence[object], length: int) -> bool:
    is_tuple = (isinstance(x, tuple | list | np.ndarray) and len(x) == length for x in entries)
    return bool(entries) and all(is_tuple)


def _strata(rows: Rows) -> np.ndarray:
    """One stratum for each distinct target. Targets that never repeat are then just shuffled."""
    columns = [column.reshape(len(rows), -1) for column in target_arrays(rows.named_y)]
    if not columns:
        return np.zeros(len(rows), int)
    return np.unique(np.hstack(columns), axis=0, return_inverse=True)[1].ravel()


def _spread_ranks(stratum: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random ranking along which every stratum is evenly spread, however rare it is."""
    counts = np.bincount(stratum)
    by_stratum = np.lexsort((rng.random(len(stratum)), stratum))
    within = np.argsort(by_stratum) - (np.cumsum(counts) - counts)[stratum]
    position = (within + rng.random(len(counts))[stratum]) / counts[stratum]
    return np.argsort(np.argsort(position))


def given_splits(splits: object, is_kept: np.ndarray) -> list[Split]:
    """The user's triples, renumbered among the rows that count: those of positive weight."""
    triples = list(splits) if isinstance(splits, Iterable) else []
    if not _are_tuples(triples, 3):
        raise ValueError(
            "splits must be a list of one or more (train, valid, test) triples of row indices."
        )
    checked = []
    for i, triple in enumerate(triples):
        parts = (_indices(f"splits[{i}][{k}]", part, is_kept) for k, part in enumerate(triple))
        split = Split(*parts)
        checked.append(split)
        if np.isin(split.test, np.concatenate([split.train, split.valid])).any():
            warnings.warn(
                f"splits[{i}] trains or tunes on some of its test rows, which flatters it.",
                stacklevel=3,
            )
    return checked


def _indices(name: str, part: object, is_kept: np.ndarray) -> np.ndarray:
    """Checked, and renumbered among the rows that are kept."""
    index = np.asarray(part)
    if index.ndim != 1 or not index.size or index.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be a list of one or more row indices; for a mask, use np.flatnonzero."
        )
    if index.min() < 0 or index.max() >= len(is_kept):
        last = len(is_kept) - 1
        raise ValueError(
            f"{name} must lie in 0…{last}; it runs from {index.min()} to {index.max()}."
        )
    if not is_kept[index].any():
        raise ValueError(f"{name} has no row of positive sample_weight.")
    return (np.cumsum(is_kept) - 1)[index[is_kept[index]]]
