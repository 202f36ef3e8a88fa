"""Turns the options about trees into the limits that the grower takes."""

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.kernels.layout import TILE
from jaxboost.shapes import next_power
from jaxboost.training.options import Options
from jaxboost.trees.growth import RESERVE
from jaxboost.trees.limits import Limits

_NO_LIMIT = 2**30
_PACKED_ROWS = 2**16
_CACHED_CELLS = 2**15  # with more, two nodes' histograms would not stay in a CPU's cache


def sample_size(share: float, population: int) -> int:
    return min(population, max(1, round(float(share) * population)))


def tree_limits(options: Options, data: Dataset, n: int) -> Limits:
    """For n rows in all the shards."""
    best_first = options.max_leaves is not None
    max_depth = (None if best_first else 6) if options.max_depth == "auto" else options.max_depth
    depth = _NO_LIMIT if max_depth is None else int(max_depth)
    min_samples = options.min_samples_leaf or min(20, max(1, n // 100))
    leaves = min(options.max_leaves or _NO_LIMIT, 2 ** min(depth, 30), max(1, n // min_samples))
    # Array sizes come in few steps, so that most changes of depth or leaves compile nothing.
    capacity = max(256, next_power(leaves, 4))
    cells = TILE * len(data.bins.feature_of_tile)
    on_cpu = all(device.platform == "cpu" for device in data.bins.offsets.devices())
    # A GPU pays for each step in launches, so it takes more nodes at once.
    batch = 1 if best_first or cells > _CACHED_CELLS else 2 if on_cpu else 16
    slots = RESERVE + 8 * batch
    if best_first:
        slots = capacity if capacity * cells < 2**23 else next_power(leaves)

    kept = data.schema.positions(options.keep_features, "keep_features")
    droppable = ~np.isin(np.arange(len(data.schema.kinds)), kept)
    in_tree = sample_size(options.colsample_bytree, len(droppable))
    in_node = sample_size(options.colsample_bynode, in_tree)
    # Kept features count towards a sample's size, but never crowd the others out altogether.
    n_kept = len(droppable) - droppable.sum()
    counts = [
        min(droppable.sum(), max(1, size - n_kept)) for size in (len(droppable), in_tree, in_node)
    ]
    return Limits(
        max_depth=np.int32(depth),
        max_leaves=np.int32(leaves),
        min_samples_leaf=np.float64(min_samples),
        min_child_weight=np.float64(options.min_child_weight),
        min_equivalent_samples=np.float64(options.min_equivalent_samples),
        gamma=np.float64(options.gamma),
        feature_index=np.where(droppable, np.cumsum(droppable) - 1, -1).astype(np.int32),
        feature_counts=np.array(counts, np.int32),
        monotone=_monotone(options, data.schema),
        interactions=_interactions(options, data.schema),
        capacity=capacity,
        slots=slots,
        batch=batch,
        packs=n >= _PACKED_ROWS and on_cpu,
        best_first=best_first,
    )


def _monotone(options: Options, schema: Schema) -> np.ndarray | None:
    directions = np.zeros(len(schema.kinds))
    for column, direction in (options.monotone_constraints or {}).items():
        position = schema.position(column, "monotone_constraints")
        if direction not in (-1, 0, 1):
            raise ValueError(
                f"monotone_constraints must give +1 or -1; got {direction!r} for {column!r}."
            )
        if direction and schema.kinds[position] == "category":
            raise ValueError(
                f"monotone_constraints names {column!r}, but categories have no order. Make it numeric."
            )
        directions[position] = direction
    return directions if directions.any() else None


def _interactions(options: Options, schema: Schema) -> np.ndarray | None:
    """A feature that no list names interacts with no other."""
    name, features = "interaction_constraints", np.arange(len(schema.kinds))
    if options.interaction_constraints is None:
        return None
    sets = [schema.positions(columns, name) for columns in options.interaction_constraints]
    sets += [[feature] for feature in set(range(len(features))).difference(*sets)]
    return np.array([np.isin(features, columns) for columns in sets])
