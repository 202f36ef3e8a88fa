"""Turns the options about trees into a `TreeGrower`."""

import numpy as np
from jax import ShapeDtypeStruct

from jaxboost import jax_compat
from jaxboost.core.grow import TreeGrower
from jaxboost.data.padding import next_power, padded_length
from jaxboost.data.schema import Schema
from jaxboost.kernels import native
from jaxboost.kernels.cuda import CudaKernels
from jaxboost.kernels.cuda.histogram import most_typical_steps
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import LANES, TILE, Bins, SparseColumns
from jaxboost.kernels.quantize import TYPICAL_STEPS
from jaxboost.methods.symmetric import symmetric_tree
from jaxboost.training.bins import TreeCost, sparse_where_faster
from jaxboost.training.options import Options
from jaxboost.training.subsampling import sample_size

NO_LIMIT = 2**30
MIN_QUANTIZED_ROWS = 2**16
MAX_BATCH = 16  # a whole level of a tree of depth 6
BATCH_CELLS = 2**18  # with more, one step's cuts would not stay in a CPU's cache
POOL_CELLS = 2**22
# Each step costs a GPU many launches, so only memory limits its batch.
GPU_BATCH = 64
GPU_BATCH_CELLS = 2**21


def tree_grower(
    options: Options, schema: Schema, bins: Bins, n: int, kernels: Kernels
) -> TreeGrower:
    """For n rows on all the devices together."""
    limited, symmetric = options.max_leaves is not None, options.grow_rule is symmetric_tree
    best_first = limited or options.grow_policy == "lossguide"
    max_depth = (None if limited else 6) if options.max_depth == "auto" else options.max_depth
    depth = NO_LIMIT if max_depth is None else int(max_depth)
    min_samples = options.min_samples_leaf or (1 if symmetric else min(20, max(1, n // 100)))
    leaves = min(options.max_leaves or NO_LIMIT, 2 ** min(depth, 30), max(1, n // min_samples))
    if symmetric:
        leaves = 2**depth  # of which some may be empty
    uses_cuda = isinstance(kernels.backend, CudaKernels)
    on_cpu = not (jax_compat.on_accelerator() or uses_cuda)
    # Array sizes come in few steps, so that most changes of depth or leaves compile nothing.
    capacity = max(64 if uses_cuda else 256, next_power(leaves, 4))

    if kernels.backend is native and kernels.axis is None and options.grow_rule is None:
        steps = leaves if best_first else min(depth, 8) + leaves // (8 * MAX_BATCH) * 8
        bins = sparse_where_faster(bins, TreeCost(n, leaves, steps))
    batch = min(MAX_BATCH, next_power(_splits_in_cache(bins) + 1) // 2 or 1)
    if uses_cuda and not isinstance(bins.by_column, SparseColumns):
        widest_level = MAX_BATCH if leaves <= 64 else GPU_BATCH
        batch = min(widest_level, next_power(GPU_BATCH_CELLS // bins.cells + 1) // 2 or 1)
    if on_cpu and (kernels.axis is not None or kernels.backend is not native):
        batch = min(batch, 2)  # these pay for a whole batch of histograms, however few are in use
    slots = min(capacity, max(16, POOL_CELLS // bins.cells))
    if kernels.backend is not native and not best_first:
        # These clear the whole pool for each tree.
        slots = min(slots, 16 if depth <= 6 else capacity // 4 if uses_cuda else 64)
    # If each step makes a whole level, a GPU need not ask the host whether to go on.
    n_steps = depth if uses_cuda and not best_first and depth <= batch.bit_length() + 1 else None
    typical_steps = TYPICAL_STEPS if n >= MIN_QUANTIZED_ROWS and (on_cpu or uses_cuda) else 0
    if uses_cuda:
        typical_steps = min(typical_steps, most_typical_steps(padded_length(n)))

    kept = schema.positions(options.keep_features, "keep_features")
    droppable = ~np.isin(np.arange(len(schema.kinds)), kept)
    in_tree = sample_size(options.colsample_bytree, len(droppable))
    in_node = sample_size(options.colsample_bynode, in_tree)
    # Kept features count towards a sample's size, but never crowd the others out altogether.
    n_droppable, n_kept = droppable.sum(), (~droppable).sum()
    counts = [
        min(n_droppable, max(1, size - n_kept)) for size in (len(droppable), in_tree, in_node)
    ]
    return TreeGrower(
        bins=bins,
        max_depth=np.int32(depth),
        max_leaves=np.int32(leaves),
        min_samples_leaf=np.float64(min_samples),
        min_child_weight=np.float64(options.min_child_weight),
        min_equivalent_samples=np.float64(options.min_equivalent_samples),
        gamma=np.float64(options.gamma),
        seed=np.uint32(options.random_state),
        feature_rank=np.where(droppable, np.cumsum(droppable) - 1, -1).astype(np.int32),
        feature_counts=np.array(counts, np.int32),
        monotone=monotone_directions(options, schema),
        interactions=interaction_sets(options, schema),
        kernels=kernels,
        best_first=best_first,
        capacity=capacity,
        batch=1 if best_first else batch,
        slots=slots,
        n_steps=n_steps,
        typical_steps=typical_steps,
    )


def _splits_in_cache(bins: Bins) -> int:
    """Each step visits all the sparse entries, so its other work may be as large as that."""
    if not isinstance(bins.by_column, SparseColumns):
        return BATCH_CELLS // bins.cells
    return max(BATCH_CELLS, len(bins.by_column.row)) // max(bins.cells, len(bins.n_bins))


def working_arrays(grower: TreeGrower, channels: int) -> list[ShapeDtypeStruct]:
    """The large arrays that growth needs besides those over rows: the pool, and a step's cuts."""
    cuts = grower.tiles * TILE
    lists = [ShapeDtypeStruct((size,), np.float64) for size in (channels * cuts, cuts, cuts, cuts)]
    return [grower.pool_shape(-(-channels // LANES) * LANES), *lists]


def monotone_directions(options: Options, schema: Schema) -> np.ndarray | None:
    """[outputs, features] of +1, −1 or 0, with one row if each column has one direction."""
    given = options.monotone_constraints or {}
    directions = np.zeros((max(map(np.size, given.values()), default=1), len(schema.kinds)))
    for column, direction in given.items():
        position = schema.position(column, "monotone_constraints")
        if not np.isin(direction, (-1, 0, 1)).all():
            raise ValueError(
                f"monotone_constraints must give +1 or -1; got {direction!r} for {column!r}."
            )
        if np.any(direction) and schema.kinds[position] == "category":
            raise ValueError(
                f"monotone_constraints names {column!r}, but categories have no order. Make it "
                "numeric."
            )
        directions[:, position] = direction
    return directions if directions.any() else None


def interaction_sets(options: Options, schema: Schema) -> np.ndarray | None:
    """bool[sets, features]. A feature that no list names interacts with no other."""
    name, features = "interaction_constraints", range(len(schema.kinds))
    if options.interaction_constraints is None:
        return None
    sets = [schema.positions(columns, name) for columns in options.interaction_constraints]
    sets += [[feature] for feature in set(features).difference(*sets)]
    return np.array([np.isin(features, columns) for columns in sets])
