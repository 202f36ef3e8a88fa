"""Grows one tree, in a loop whose compiled code does not depend on the depth.

Each step finds the best splits of some nodes and puts them in a queue. Then it takes the next
splits from the queue, moves their rows left and right, and so makes the next step's nodes. Of two
siblings, only the smaller one's histogram is built from its rows. The other's is the parent's less
that one.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxboost.core.criterion import Criterion, diagonal
from jaxboost.core.monotone import Bounds
from jaxboost.core.queues import BestFirst, LevelWise
from jaxboost.core.sampling import fold_in, permute
from jaxboost.core.splits import BLOCK_TILES, SplitConstraints, Splits, best_splits
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import TILE, Bins, CutRequest, NodeRows, RowValues, Tree
from jaxboost.kernels.loops import bounded_loop
from jaxboost.kernels.quantize import quantize
from jaxboost.kernels.records import RecordArray

# Unless λ = 0, a category's G/C is pulled towards its node's by this many typical rows.
CATEGORY_SMOOTHING = 10


class GrownTree(NamedTuple):
    tree: Tree
    gain: Array  # [splits]
    leaf: Array  # int32[rows]: each row's leaf, whether it was sampled or not
    terms: tuple[Array, Array] | None = None  # of linear leaves; see `methods.linear_leaves`


class Nodes(NamedTuple):
    """Nodes 2i and 2i + 1 are the left and the right child of one split."""

    leaf: Array  # the number of the leaf that the node is, until it is split
    depth: Array
    start: Array  # this device's rows of the node are order[start:start + size]
    size: Array
    splittable: Array
    slot: Array  # of its histogram in the pool, or −1 if that is not kept
    subtract: Array  # whether its histogram is its parent's less its sibling's
    seed: Array  # for its sample of the features
    bounds: Bounds | None
    sets: Array | None  # bool[nodes, sets]: the interaction sets that hold all its path's features


class Growth(NamedTuple):
    nodes: Nodes  # whose splits are to be found next
    order: Array  # the sampled rows, with each node's together
    pool: Array  # [slots, all features' bins, sums per bin]: histograms, kept for subtraction
    found: RecordArray[tuple[Nodes, Splits]]  # every split that is worth taking
    queue: LevelWise | BestFirst


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TreeGrower:
    """A binned table, and the options that shape a tree. Only array sizes are static."""

    bins: Bins
    max_depth: Array
    max_leaves: Array
    min_samples_leaf: Array
    min_child_weight: Array
    min_equivalent_samples: Array
    gamma: Array
    seed: Array
    feature_rank: Array  # int32[features]: numbers those that sampling may drop; −1 for the others
    feature_counts: Array  # int32[3]: those features, and how many a tree and a node keep
    monotone: Array | None  # [outputs or 1, features]: +1, −1 or 0
    interactions: Array | None  # bool[sets, features]: a path uses features of one set only
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    best_first: bool = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})  # leaves that the arrays can hold
    batch: int = dataclasses.field(metadata={"static": True})  # splits made in one step
    slots: int = dataclasses.field(metadata={"static": True})  # histograms in the pool
    n_steps: int | None = dataclasses.field(metadata={"static": True})  # see `bounded_loop`
    typical_steps: int = dataclasses.field(metadata={"static": True})  # see `quantize`; 0 is exact

    def grow(self, criterion: Criterion, sampled: Array, index: Array, k: Array) -> GrownTree:
        """Tree k of round `index`. Rows that are not `sampled` must have g = curvature = 0."""
        kernels, seed = self.kernels, fold_in(fold_in(fold_in(self.seed, index), 1), k)
        if self.monotone is not None and len(self.monotone) > len(criterion.g):
            self = dataclasses.replace(self, monotone=self.monotone[k][None])
        order, size = kernels.select_rows(sampled)
        count = kernels.psum(size)
        values, constraints, smoothing = self.scaled_to(criterion, count)
        n_features, n_in_tree, n_in_node = self.feature_counts
        # A sample of m features is those whose shuffled rank is under m.
        rank = permute(self.feature_rank, n_features, n_in_tree, fold_in(seed, 2))

        def find_splits(nodes: Nodes, order: Array, pool: Array) -> tuple[Splits, Array]:
            allowed = permute(rank, n_in_tree, n_in_node, nodes.seed[:, None]) < n_in_node
            if nodes.sets is not None and self.interactions is not None:
                allowed &= jnp.any(nodes.sets[:, :, None] & self.interactions, axis=1)
            allowed &= nodes.splittable[:, None]
            request = CutRequest(
                nodes.slot,
                nodes.subtract,
                allowed,
                rank < n_in_tree,
                self.min_samples_leaf,
                smoothing,
            )
            sibling_subtracts = nodes.subtract.reshape(-1, 2)[:, ::-1].ravel()
            built = (nodes.splittable & ~nodes.subtract) | sibling_subtracts
            rows = NodeRows(order, nodes.start, jnp.where(built, nodes.size, 0))
            cuts, pool = kernels.list_cuts(
                self.bins, values, rows, request, pool, self.tiles, nodes.size
            )
            return best_splits(kernels, cuts, self.bins, criterion, constraints, nodes.bounds), pool

        def step(growth: Growth) -> Growth:
            splits, pool = find_splits(growth.nodes, growth.order, growth.pool)
            queue, places = growth.queue.push(splits.gain, self._goes_on(growth.nodes, splits))
            found = growth.found.put(places, (growth.nodes, splits))

            queue, places, new_leaf, wanted = queue.pop(self.batch, self.max_leaves)
            parents, splits = found[places]
            wanted &= self._goes_on(parents, splits)
            rows = NodeRows(growth.order, parents.start, jnp.where(wanted, parents.size, 0))
            order, n_left = kernels.partition(splits.condition, self.bins, rows)
            children = self._children(parents, splits, new_leaf, n_left, wanted)
            return Growth(children, order, pool, found, queue)

        root = self._root(size, count, seed, len(criterion.g))
        (pool,) = kernels.empty([self.pool_shape(values.lanes)], [order, values.g])
        queue = BestFirst.empty(self.capacity) if self.best_first else LevelWise.empty()
        length = self.capacity * (2 if self.best_first else 1)
        found = RecordArray.like((root, Splits.blank(self.bins, root.bounds)), length)
        growth = Growth(root, order, pool, found, queue)
        growth = bounded_loop(lambda x: x.queue.more, step, growth, self.n_steps)

        places, n_splits = growth.queue.taken(self.capacity)
        nodes, splits = growth.found[places]
        tree = Tree(splits.condition, nodes.leaf, n_splits)
        return GrownTree(tree, splits.gain, kernels.find_leaves(tree, self.bins.by_column))

    @property
    def tiles(self) -> int:
        """Room for all the cuts of one step's nodes, in multiples of BLOCK_TILES."""
        cuts = self.bins.room_for_cuts(2 * self.batch)
        return -(-cuts // (TILE * BLOCK_TILES)) * BLOCK_TILES

    def pool_shape(self, lanes: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self.slots, self.bins.cells, lanes), jnp.float64)

    def scaled_to(
        self, criterion: Criterion, count: Array
    ) -> tuple[RowValues, SplitConstraints, Array]:
        """What depends on the size of a typical row, so that the loss's scale does not matter."""
        typical = self.kernels.total(diagonal(criterion.curvature)) / count
        mean_square = self.kernels.total(criterion.g, criterion.g) / count
        regularised = criterion.reg_lambda > 0
        # What one cut earns on average from gradients that are pure noise.
        chance_gain = jnp.nan_to_num(mean_square / abs(typical), posinf=0)
        min_curvature = self.min_equivalent_samples * typical.mean() * (1 - 1e-7)
        constraints = SplitConstraints(
            min_curvature=jnp.maximum(self.min_child_weight, min_curvature),
            gamma=self.gamma,
            rounding_gain=chance_gain.sum() * jnp.maximum(1e-12, 1e-15 * count) ** 2,
            category_cost=jnp.mean(chance_gain * regularised),
            monotone=self.monotone,
        )
        g, curvature, quantized = criterion.g, criterion.curvature_channels(), None
        if self.typical_steps and len(curvature) == 1:
            # With λ = 0 nothing would outweigh the gains that rounding makes up in a pure node.
            wanted = regularised[0] & ~jnp.asarray(criterion.exact)
            typical_g = jnp.where(wanted, jnp.sqrt(mean_square[0]), 0)
            quantized = quantize(g[0], curvature[0], typical_g, typical[0], self.typical_steps)
        smoothing = CATEGORY_SMOOTHING * abs(typical) * regularised
        magnitude = self.kernels.total(abs(jnp.concatenate([g, curvature])))  # only CUDA reads it
        return RowValues(g, curvature, quantized, magnitude), constraints, smoothing

    def _splittable(self, depth: Array, count: Array) -> Array:
        return (depth < self.max_depth) & (count >= 2 * self.min_samples_leaf)

    def _goes_on(self, nodes: Nodes, splits: Splits) -> Array:
        """Whether a child of this split might be split in turn."""
        return self._splittable(nodes.depth + 1, jnp.maximum(splits.left_count, splits.right_count))

    def _worth_keeping(self, count: Array) -> Array:
        """A node with fewer rows than a feature has bins is quicker to build again than to keep."""
        return count >= self.bins.offsets[-1] // self.bins.by_row.shape[1]

    def _root(self, size: Array, count: Array, seed: Array, outputs: int) -> Nodes:
        """The root, followed by nodes that are not splittable."""
        n = 2 * self.batch
        zeros, first = jnp.zeros(n, jnp.int32), jnp.arange(n) == 0
        unbounded = jnp.full((n, outputs), jnp.inf)
        return Nodes(
            leaf=zeros,
            depth=zeros,
            start=zeros,
            size=zeros + size,
            splittable=first,
            slot=jnp.where(first & self._worth_keeping(count), zeros, -1),
            subtract=jnp.zeros(n, bool),
            seed=jnp.full(n, seed),
            bounds=None if self.monotone is None else Bounds(-unbounded, unbounded),
            sets=None if self.interactions is None else jnp.ones((n, len(self.interactions)), bool),
        )

    def _children(
        self, parents: Nodes, splits: Splits, new_leaf: Array, n_left: Array, wanted: Array
    ) -> Nodes:
        right = jnp.arange(2 * self.batch) % 2 == 1
        parents, splits, new_leaf, n_left, wanted = jax.tree.map(
            lambda x: jnp.repeat(x, 2, axis=0), (parents, splits, new_leaf, n_left, wanted)
        )
        count, depth = jnp.where(right, splits.right_count, splits.left_count), parents.depth + 1
        splittable = wanted & self._splittable(depth, count)

        # The larger child takes over its parent's slot, and the smaller gets the new leaf's.
        larger = right == (splits.right_count > splits.left_count)
        subtract = splittable & larger & (parents.slot >= 0) & self._worth_keeping(count)
        keep = splittable & ~larger & (depth + 1 < self.max_depth) & self._worth_keeping(count)
        slot = jnp.where(
            subtract, parents.slot, jnp.where(keep & (new_leaf < self.slots), new_leaf, -1)
        )

        bounds, sets, feature = parents.bounds, parents.sets, splits.condition.feature
        if bounds is not None and self.monotone is not None and splits.middle is not None:
            rises = self.monotone[:, feature] * jnp.where(right, 1, -1)
            bounds = bounds.of_child(rises.T, splits.middle)
        if sets is not None and self.interactions is not None:
            sets &= self.interactions[:, feature].T
        return Nodes(
            leaf=jnp.where(right, new_leaf, parents.leaf),
            depth=depth,
            start=jnp.where(right, parents.start + n_left, parents.start),
            size=jnp.where(right, parents.size - n_left, n_left),
            splittable=splittable,
            slot=slot,
            subtract=subtract,
            seed=fold_in(parents.seed, right),
            bounds=bounds,
            sets=sets,
        )
