"""Which rows train, which validate and which test."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxboost.data.rows import Rows, target_arrays


class Split(NamedTuple):
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray


def random_splits(rows: Rows, repeats: int, seed: int) -> list[Split]:
    """60, 20 and 20 percent of the rows, or of the groups if there are any."""
    unit = np.arange(len(rows)) if rows.group is None else rows.group
    n = int(unit.max()) + 1
    if n < 3:
        units = "rows" if rows.group is None else "groups"
        raise ValueError(f"compare needs at least 3 {units} to split; got {n}.")
    stratum = np.zeros(n, int)
    np.maximum.at(stratum, unit, _strata(rows))
    held_out = max(1, round(n / 5))
    part = np.repeat([0, 1, 2], [n - 2 * held_out, held_out, held_out])
    rng = np.random.default_rng(seed)
    assignments = (part[_spread_ranks(stratum, rng)][unit] for _ in range(repeats))
    return [Split(*(np.flatnonzero(parts == k) for k in range(3))) for parts in assignments]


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
    are_triples = all(isinstance(t, tuple | list | np.ndarray) and len(t) == 3 for t in triples)
    if not (triples and are_triples):
        raise ValueError(
            "splits must be a list of one or more (train, valid, test) triples of row indices."
        )
    position, checked = np.cumsum(is_kept) - 1, []
    for i, triple in enumerate(triples):
        parts = (_indices(f"splits[{i}][{k}]", part, is_kept) for k, part in enumerate(triple))
        split = Split(*(position[part] for part in parts))
        checked.append(split)
        if np.isin(split.test, np.concatenate([split.train, split.valid])).any():
            warnings.warn(
                f"splits[{i}] trains or tunes on some of its test rows, which flatters it.",
                stacklevel=3,
            )
    return checked


def _indices(name: str, part: object, is_kept: np.ndarray) -> np.ndarray:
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
    return index[is_kept[index]]
