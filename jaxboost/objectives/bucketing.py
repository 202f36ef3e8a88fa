"""Lays a group loss's rows out as shelves of padded groups, with the same shapes on every shard."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxboost.objectives.coupled import GroupObjective, Shelf, groups_at_once
from jaxboost.objectives.tracing import TracedFunction as Program
from jaxboost.sharding.deal import Deal
from jaxboost.sharding.peers import Peers

_BANDS = 16  # of lengths, each four times the last


class _Shelved(NamedTuple):
    """One shard's part of the fields of a `GroupObjective`."""

    rows: list[np.ndarray]
    masks: list[np.ndarray]
    position: np.ndarray
    unit: np.ndarray
    unit_group: np.ndarray  # each unit's group in this process, or −1 for filler


def group_objective(
    fields: dict[str, Any],
    group: np.ndarray,
    weight: np.ndarray,
    deal: Deal,
    program: Callable[[int], Program],
) -> GroupObjective:
    group_weight = np.zeros(group.max() + 1, weight.dtype)
    group_weight[group] = weight
    if (weight != group_weight[group]).any():
        raise ValueError(
            "A group loss weighs whole groups, so sample_weight must be the same within each group."
        )
    hands = [group[hand] for hand in deal.hands]
    shapes = shelf_shapes(hands, deal.peers)
    rows, masks, position, unit, groups = zip(
        *(_shelve(hand, shapes, deal.length) for hand in hands), strict=True
    )
    join, (first, total) = deal.shards.join, deal.peers.span(len(group_weight))
    shelves = zip(zip(*rows, strict=True), zip(*masks, strict=True), strict=True)
    return GroupObjective(
        **fields | {"total_weight": deal.peers.sum(group_weight.sum(dtype=float))},
        shelves=tuple(
            Shelf(join(own), join(mask), program(own[0].shape[1])) for own, mask in shelves
        ),
        position=join(position),
        unit=join(unit),
        unit_weight=join([group_weight[own] * (own >= 0) for own in groups]),
        unit_rank=join([np.where(own >= 0, first + own, -1).astype(np.int32) for own in groups]),
        n_groups=np.int32(total),
    )


def shelf_shapes(hands: list[np.ndarray], peers: Peers) -> dict[int, tuple[int, int]]:
    """For each band in use, the number and the length of its groups, from each shard's rows' groups."""
    counts, longest = np.zeros((2, _BANDS), int)
    for hand in hands:
        sizes = np.unique(hand, return_counts=True)[1]
        counts = np.maximum(counts, np.bincount(_band(sizes), minlength=_BANDS))
        np.maximum.at(longest, _band(sizes), sizes)
    counts, lengths = peers.max([counts, -(-longest // 4) * 4]).tolist()
    return {
        band: (count + -count % groups_at_once(count, length), length)  # whole batches
        for band, (count, length) in enumerate(zip(counts, lengths, strict=True))
        if count
    }


def _band(sizes: np.ndarray) -> np.ndarray:
    return np.ceil(np.log2(np.maximum(sizes, 32)) / 2 - 0.5).astype(int)


def _shelve(group: np.ndarray, shapes: dict[int, tuple[int, int]], n: int) -> _Shelved:
    names, sizes = np.unique(group, return_counts=True)
    bands, starts = _band(sizes), np.cumsum(sizes) - sizes
    # A last entry stands for filler: no rows, and row 0 to pad with.
    order = np.append(np.argsort(group, kind="stable"), 0).astype(np.int32)
    names, sizes, starts = np.append(names, -1), np.append(sizes, 0), np.append(starts, len(group))
    rows, masks, units = [], [], []
    for band, (count, length) in shapes.items():
        own = np.flatnonzero(bands == band)
        units.append(np.pad(own, (0, count - len(own)), constant_values=-1))
        masks.append(np.arange(length) < sizes[units[-1], None])
        rows.append(order[starts[units[-1], None] + np.arange(length) * masks[-1]])
    real = np.concatenate(masks, axis=None)
    position = np.zeros(n, np.int32)
    position[np.concatenate(rows, axis=None)[real]] = np.flatnonzero(real)
    lengths = np.concatenate([np.full(*shape) for shape in shapes.values()])
    unit = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[position]
    return _Shelved(rows, masks, position, unit, names[np.concatenate(units)])
