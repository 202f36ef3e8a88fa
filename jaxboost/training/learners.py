"""Picks a fit's base learner and grower, and evaluates a finished round on any rows."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxboost.core.grow import TreeGrower
from jaxboost.core.learner import Grower, Learner, TreeLearner, spread
from jaxboost.data.padding import shareable_empty
from jaxboost.data.sparse import SparseTable
from jaxboost.kernels.host import digitize
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import SparseColumns
from jaxboost.methods.design import Design, LinearLearner, NoTrees
from jaxboost.methods.growing import RuleGrower
from jaxboost.methods.linear_leaves import (
    MAX_SLOPES,
    LinearTreeGrower,
    LinearTreeLearner,
    Numbers,
    columns_of,
    spread_lines,
)
from jaxboost.methods.monotone import MonotoneLearner
from jaxboost.model.linear import Linear
from jaxboost.training import linear as linear_setup
from jaxboost.training.bins import bin_sparse
from jaxboost.training.dataset import Dataset, check_dense_on_mesh
from jaxboost.training.history import Trees
from jaxboost.training.initialize import BoundLoss
from jaxboost.training.options import Options
from jaxboost.training.tree_options import monotone_directions, tree_grower


class Features(NamedTuple):
    """Some rows, as the learners read them."""

    by_column: Array | SparseColumns | None = None  # bins [features, rows], for trees
    x: Array | None = None  # [features, rows], for linear leaves
    design: Design | None = None  # for linear learners

    def scores(
        self, kernels: Kernels, trees: Trees | None, steps: Array, dtype: DTypeLike
    ) -> Array:
        """What a round adds [outputs, rows], when its leaves or terms add `steps`."""
        if self.design is not None:
            return self.design.spread(steps, dtype)
        assert trees is not None and self.by_column is not None
        find_leaves = functools.partial(kernels.find_leaves, by_column=self.by_column)
        leaf = jax.lax.map(find_leaves, trees.tree)
        if self.x is None or trees.terms is None:
            return spread(steps.astype(dtype), leaf)
        return spread_lines(steps, leaf, columns_of(self.x, leaf, trees.terms)).astype(dtype)


class BaseLearner(NamedTuple):
    learner: Learner
    grower: Grower
    features: Features  # of the training rows
    tree_grower: TreeGrower | None = None  # which `grower` is, or wraps
    linear: Linear | None = None  # the model's, before the first round


def base_learner(data: Dataset, train: BoundLoss, options: Options) -> BaseLearner:
    if options.base_learner == "linear":
        return _linear(data, train, options)
    run, partition, schema = train.run, train.partition, data.schema
    growers = [
        tree_grower(options, schema, data.bins_of(shard), partition.n_rows, run.kernels)
        for shard in partition.shards
    ]
    plain = run.devices.put(growers)
    grower = plain if options.grow_rule is None else RuleGrower(plain, options.grow_rule)
    if options.base_learner == "linear_tree":
        matrix = schema.encode(data.rows.table)
        variance = np.where(schema.categorical, 0, _variances(matrix, train))
        numbers = Numbers(_put_columns(matrix.T, train), train.put_shared(variance))
        slopes = max(1, min(MAX_SLOPES, int(growers[0].max_depth), int(np.count_nonzero(variance))))
        grower = LinearTreeGrower(grower, numbers, train.objective.weight, run.kernels, slopes)
        features = Features(plain.bins.by_column, numbers.x)
        return BaseLearner(LinearTreeLearner(numbers), grower, features, plain)
    monotone = monotone_directions(options, schema)
    learner = TreeLearner() if monotone is None else MonotoneLearner(train.put_shared(monotone))
    return BaseLearner(learner, grower, Features(plain.bins.by_column), plain)


def valid_features(valid: BoundLoss, data: Dataset, base: BaseLearner) -> Features:
    schema, table, devices = data.schema, valid.rows.table, valid.run.devices
    if base.linear is not None:
        design = linear_setup.design(base.linear, schema.encode(table), valid.partition, valid.run)
        return Features(design=design)
    check_dense_on_mesh(valid.rows, devices)
    matrix = schema.encode_for_trees(table) if base.features.x is None else schema.encode(table)
    if isinstance(matrix, SparseTable):
        return Features(devices.put([bin_sparse(matrix, data.edges, schema.categorical)[1]]))
    by_column = shareable_empty(matrix.shape[::-1], data.edges.dtype)
    digitize(matrix, data.edges.by_feature, by_column)
    x = None if base.features.x is None else _put_columns(matrix.T, valid)
    return Features(_put_columns(by_column, valid), x)


def _linear(data: Dataset, train: BoundLoss, options: Options) -> BaseLearner:
    run, partition, schema, weight = train.run, train.partition, data.schema, train.objective.weight
    matrix, n_outputs = schema.encode(data.rows.table), train.binder.loss.n_outputs
    linear = linear_setup.first_linear(matrix, weight, schema, partition, run, options, n_outputs)
    # A given λ is in the features' own units. The default is one typical row's worth for each.
    design = linear_setup.design(
        linear, matrix, partition, run, weight if options.reg_lambda is None else None
    )
    return BaseLearner(LinearLearner(design), NoTrees(), Features(design=design), linear=linear)


def _put_columns(columns: np.ndarray, rows: BoundLoss) -> Array:
    return rows.run.devices.put([shard.take(columns, 1) for shard in rows.partition.shards])


def _variances(matrix: np.ndarray, train: BoundLoss) -> np.ndarray:
    """The weighted variance of each column's finite values, over the rows of all processes."""
    present, weight = np.isfinite(matrix), train.rows.weight

    def total(values: np.ndarray) -> np.ndarray:
        own = np.sum(
            values if weight is None else weight[:, None] * values, 0, float, where=present
        )
        return train.run.devices.concatenate(own[None]).sum(0)

    with np.errstate(invalid="ignore", over="ignore"):
        weights = total(present)
        variance = total((matrix - total(matrix) / weights) ** 2) / weights
    return np.where(np.isfinite(variance), variance, 0)
