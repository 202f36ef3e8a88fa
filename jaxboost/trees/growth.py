"""Grows one tree in a loop over small batches of nodes, so that compiling does not depend on depth.

Each step finds the best splits of the children made by the step before, then picks the next nodes
to split from all those open. Best-first growth picks the largest gain. Depth-wise growth takes every
split in the end, so it is free to pick the smallest nodes, which keeps the fewest histograms waiting.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.data.dataset import Bins
from jaxboost.kernels.backends import Kernels
from jaxboost.kernels.layout import LANES, TILE, Rule, Tree
from jaxboost.kernels.packed import Packed, pack
from jaxboost.packing import Table
from jaxboost.sampling import draw, mix
from jaxboost.sharding.sums import across
from jaxboost.trees.criterion import Criterion, diagonal
from jaxboost.trees.limits import Limits
from jaxboost.trees.splitting import Bounds, Demands, Split, best_splits

RESERVE = 32
"""Splitting the smallest open node, one at a time, opens at most log₂(rows) more: keep that many slots."""

# Unless λ = 0, two things keep rare levels from fitting noise. A level's G/C is pulled towards its node's
# by this many typical rows. And a feature competes on its gain less the most that sorting its levels could
# earn by chance, which is one cut's worth for each level.
_LEVEL_SMOOTHING = 10


class Nodes(NamedTuple):
    leaf: Array  # 0, or one more than the index of the last split at which the path went right
    depth: Array
    start: Array  # this shard's rows of the node are order[start:start + size]
    size: Array
    seed: Array
    bounds: Bounds | None
    sets: (
        Array | None
    )  # bool[nodes, sets]: the interaction sets that hold every feature on the path


class Growth(NamedTuple):
    order: Array
    store: Array  # [slots, cells, channels]: the open nodes' histograms
    priority: Array  # [slots]; −∞ where the slot is free
    holds: Array  # [slots]: the open node's index in `found`
    found: Table  # of (Nodes, Split), for every node with a split worth taking
    n_found: Array
    taken: Array  # bool, like `found`
    fresh: Nodes  # a batch of smaller children, then their siblings
    slots: Array  # theirs, or −1 for those that need no split
    growing: Array


@dataclasses.dataclass(frozen=True)
class _Grower:
    kernels: Kernels
    bins: Bins
    criterion: Criterion
    curvature: Array
    packed: Packed | None
    limits: Limits
    demands: Demands
    smoothing: Array
    feature_index: Array

    @property
    def channels(self) -> int:
        return 1 + len(self.criterion.g) + len(self.curvature)

    def step(self, state: Growth) -> Growth:
        store, split = self.find(state.order, state.store, state.fresh, state.slots)
        return self.expand(self.record(state._replace(store=store), split))

    def find(self, order: Array, store: Array, nodes: Nodes, slots: Array) -> tuple[Array, Split]:
        bins, batch = self.bins, self.limits.batch
        count = jnp.where(slots < 0, 0, nodes.size)
        built = self.kernels.histogram(
            bins.by_row,
            bins.offsets,
            order,
            nodes.start[:batch],
            count[:batch],
            self.criterion.g,
            self.curvature,
            store.shape[1],
            self.packed,
        )
        last = nodes.depth[:batch] + 1 >= self.limits.max_depth
        store, running = self.kernels.cumulate(
            store, built, slots, bins.offsets, bins.categorical, self.smoothing, self.channels, last
        )
        return store, best_splits(
            running, bins, self.criterion, self.demands, self.allowed(nodes), nodes.bounds
        )

    def allowed(self, nodes: Nodes) -> Array:
        _, in_tree, in_node = self.limits.feature_counts
        allowed = draw(self.feature_index, in_tree, in_node, nodes.seed[:, None]) < in_node
        if nodes.sets is not None and self.limits.interactions is not None:
            allowed &= jnp.any(nodes.sets[:, :, None] & self.limits.interactions, axis=1)
        return allowed

    def fertile(self, nodes: Nodes, split: Split) -> Array:
        """Whether a child of this split might be split in turn."""
        larger = jnp.maximum(split.left_count, split.right_count)
        return (nodes.depth + 1 < self.limits.max_depth) & (
            larger >= 2 * self.limits.min_samples_leaf
        )

    def record(self, state: Growth, split: Split) -> Growth:
        worthwhile = split.gain > 0
        rank = jnp.sum(
            jnp.tri(len(worthwhile), k=-1, dtype=bool) & worthwhile, axis=1, dtype=jnp.int32
        )
        index = jnp.where(worthwhile, state.n_found + rank, len(state.taken))
        if self.limits.best_first:
            priority = jnp.where(worthwhile, split.gain, -jnp.inf)
        else:
            size = split.left_count + split.right_count
            priority = jnp.where(worthwhile & self.fertile(state.fresh, split), -size, -jnp.inf)
        return state._replace(
            priority=_assign(state.priority, state.slots, priority),
            holds=_assign(state.holds, state.slots, index),
            found=state.found.put(index, (state.fresh, split)),
            n_found=state.n_found + worthwhile.sum(dtype=jnp.int32),
        )

    def expand(self, state: Growth) -> Growth:
        limits, free = self.limits, state.priority == -jnp.inf
        picked, spare = _top(state.priority, limits.batch), _top(free, limits.batch)
        index = state.holds[picked]
        nodes, split = state.found[index]
        if limits.best_first:
            room = limits.max_leaves - 1 - state.taken.sum()
            takes = ~free[picked] & (room > 0)
            taken = _assign(state.taken, index, takes | state.taken[index])
            continues = takes & (room > 1) & self.fertile(nodes, split)
        else:
            room = jnp.maximum(free.sum() - RESERVE, 1)
            continues = takes = ~free[picked] & (jnp.arange(limits.batch) < room)
            taken = state.taken
        count = jnp.where(continues, nodes.size, 0)
        order, lefts = self.kernels.partition(
            split.rule, self.bins.by_column, state.order, nodes.start, count
        )
        return state._replace(
            order=order,
            priority=_assign(
                state.priority, jnp.where(takes, picked, -1), jnp.full(limits.batch, -jnp.inf)
            ),
            taken=taken,
            fresh=self.children(nodes, split, index, lefts),
            slots=jnp.where(continues, jnp.stack([spare, picked]), -1).ravel(),
            growing=takes.any(),
        )

    def children(self, nodes: Nodes, split: Split, index: Array, lefts: Array) -> Nodes:
        left_is_smaller = split.left_count <= split.right_count
        right = jnp.concatenate([~left_is_smaller, left_is_smaller])
        nodes, split, index, lefts = jax.tree.map(
            lambda x: jnp.concatenate([x, x]), (nodes, split, index, lefts)
        )
        bounds, sets = nodes.bounds, nodes.sets
        if bounds is not None and self.limits.monotone is not None:
            rises = (self.limits.monotone[split.rule.feature] * jnp.where(right, 1, -1))[:, None]
            bounds = Bounds(
                jnp.where(rises > 0, split.middle, bounds.low),
                jnp.where(rises < 0, split.middle, bounds.high),
            )
        if sets is not None and self.limits.interactions is not None:
            sets &= self.limits.interactions[:, split.rule.feature].T
        return Nodes(
            leaf=jnp.where(right, index + 1, nodes.leaf),
            depth=nodes.depth + 1,
            start=jnp.where(right, nodes.start + lefts, nodes.start),
            size=jnp.where(right, nodes.size - lefts, lefts),
            seed=mix(nodes.seed, right),
            bounds=bounds,
            sets=sets,
        )

    def begin(self, order: Array, count: Array, seed: Array) -> Growth:
        limits, nodes = self.limits, 2 * self.limits.batch
        zero, unbounded = (
            jnp.zeros(nodes, jnp.int32),
            jnp.full((nodes, len(self.criterion.g)), jnp.inf),
        )
        bounds = None if limits.monotone is None else Bounds(-unbounded, unbounded)
        sets = (
            None
            if limits.interactions is None
            else jnp.ones((nodes, len(limits.interactions)), bool)
        )
        root = Nodes(zero, zero, zero, zero + count, jnp.full(nodes, seed), bounds, sets)
        slots = jnp.where(jnp.arange(nodes) == 0, zero, -1)
        shape = (
            limits.slots,
            TILE * len(self.bins.feature_of_tile),
            -(-self.channels // LANES) * LANES,
        )
        store = self.kernels.new_store(shape, self.criterion.g)
        length = limits.capacity * (2 if limits.best_first else 1)
        found = Table.like(jax.tree.map(lambda x: x[0], (root, self.no_splits(nodes))), length)
        priority, holds = jnp.full(limits.slots, -jnp.inf), jnp.zeros(limits.slots, jnp.int32)
        taken = jnp.full(length, not limits.best_first)
        return Growth(
            order, store, priority, holds, found, zero[0], taken, root, slots, jnp.array(True)
        )

    def no_splits(self, nodes: int) -> Split:
        index, number = jnp.zeros(nodes, jnp.int32), jnp.zeros(nodes)
        rule = Rule(index, index, index > 0, jnp.zeros((nodes, self.bins.subset_words), jnp.uint32))
        middle = None if self.limits.monotone is None else jnp.zeros((nodes, len(self.criterion.g)))
        return Split(rule, number, number, number, middle)


def grow(
    kernels: Kernels,
    bins: Bins,
    criterion: Criterion,
    limits: Limits,
    order: Array,
    count: Array,
    seed: Array,
) -> tuple[Tree, Array]:
    """The tree for the rows `order[:count]`, and its splits' gains. Other rows' statistics must be 0."""
    rows, regularised = across(count), criterion.reg_lambda > 0
    typical = kernels.total(diagonal(criterion.curvature)) / rows
    mean_square = kernels.total(criterion.g, squared=True) / rows
    # What one cut earns on average from gradients that are pure noise.
    chance_gain = jnp.nan_to_num(mean_square / abs(typical), posinf=0)
    curvature, packed = criterion.curvature_channels(), None
    if limits.packs and len(curvature) == 1:
        # With λ = 0 nothing would outweigh the gains that rounding makes up in a pure node.
        packed = pack(
            criterion.g[0], curvature[0], jnp.sqrt(mean_square[0]) * regularised[0], typical[0]
        )
    demands = Demands(
        min_count=limits.min_samples_leaf,
        min_curvature=jnp.maximum(
            limits.min_child_weight, limits.min_equivalent_samples * typical.mean() * (1 - 1e-7)
        ),
        gamma=limits.gamma,
        rounding_gain=chance_gain.sum() * jnp.maximum(1e-12, 1e-15 * rows) ** 2,
        level_cost=jnp.mean(chance_gain * regularised),
        monotone=limits.monotone,
    )
    features, in_tree, _ = limits.feature_counts
    grower = _Grower(
        kernels,
        bins,
        criterion,
        curvature,
        packed,
        limits,
        demands,
        smoothing=_LEVEL_SMOOTHING * abs(typical) * regularised,
        feature_index=draw(limits.feature_index, features, in_tree, mix(seed, 2)),
    )
    state = lax.while_loop(
        lambda state: state.growing, grower.step, grower.begin(order, count, seed)
    )
    return _harvest(state, limits)


def _harvest(state: Growth, limits: Limits) -> tuple[Tree, Array]:
    if not limits.best_first:
        nodes, split = state.found[:-1]
        return Tree(split.rule, nodes.leaf, state.n_found), split.gain
    nodes, split = state.found[jnp.nonzero(state.taken, size=limits.capacity - 1)[0]]
    new_leaf = jnp.cumulative_sum(state.taken, dtype=jnp.int32, include_initial=True)
    return Tree(split.rule, new_leaf[nodes.leaf], new_leaf[-1]), split.gain


def _top(values: Array, k: int) -> Array:
    return (
        jnp.argmax(values)[None].astype(jnp.int32)
        if k == 1
        else lax.top_k(values.astype(jnp.float32), k)[1]
    )


def _assign(array: Array, indices: Array, values: Any) -> Array:
    """array[indices] = values, skipping −1. For a few indices, selects fuse where a scatter would not."""
    for index, value in zip(indices, values, strict=True):
        array = jnp.where(jnp.arange(len(array)) == index, value, array)
    return array
