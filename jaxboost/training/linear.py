"""Prepares the features for linear learners."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.data.partition import RowPartition
from jaxboost.data.schema import Schema
from jaxboost.methods.design import Design
from jaxboost.model.linear import Linear
from jaxboost.training.compiling import Runner
from jaxboost.training.options import Options

TREE_OPTIONS = {
    "colsample_bytree": 1,
    "colsample_bynode": 1,
    "monotone_constraints": None,
    "interaction_constraints": None,
}


def first_linear(
    matrix: np.ndarray,
    weight: Array,
    schema: Schema,
    partition: RowPartition,
    run: Runner,
    options: Options,
    n_outputs: int,
) -> Linear:
    """The learners before the first round: an `init_model`'s, or none."""
    for name, default in TREE_OPTIONS.items():
        if getattr(options, name) != default:
            raise ValueError(
                f'{name} applies to trees, so it cannot go with base_learner="linear".'
            )
    if names := [schema.labels[j] for j in np.flatnonzero(schema.categorical)]:
        raise ValueError(
            f'base_learner="linear" needs numbers, but {names} are categories. One-hot encode them.'
        )
    if options.init_model is not None and options.init_model.linear is not None:
        return options.init_model.linear

    # Measured from one of its own values, a constant feature centres to exactly 0, so that no
    # rounding is left to fit.
    present = np.isfinite(matrix)
    lowest = np.min(matrix.astype(float), 0, where=present, initial=np.inf)
    origin = np.nan_to_num(run.devices.concatenate(lowest[None]).min(0), posinf=0)
    distances = _design(np.where(present, matrix - origin, np.nan), partition, run)
    centre = origin + run.devices.get_shared(run.once(_means, distances, weight))[1:]
    return Linear(centre, np.zeros((0, n_outputs)), np.zeros((0, len(centre), n_outputs)))


def design(
    linear: Linear,
    matrix: np.ndarray,
    partition: RowPartition,
    run: Runner,
    weight: Array | None = None,
) -> Design:
    """With `weight`, the ridge on each feature is scaled by its variance."""
    plain = _design(linear.centred(matrix), partition, run)
    return (
        plain
        if weight is None
        else dataclasses.replace(plain, penalty=run.once(_variances, plain, weight))
    )


def _design(features: np.ndarray, partition: RowPartition, run: Runner) -> Design:
    columns = np.vstack([np.ones(len(features)), features.T])
    penalty = np.append(0.0, np.ones(features.shape[1]))
    return run.devices.put(
        [Design(shard.take(columns, 1), penalty, run.kernels) for shard in partition.shards]
    )


def _means(design: Design, weight: Array) -> Array:
    """Of each column's values that are not NaN."""
    present = ~jnp.isnan(design.columns)
    sums = design.kernels.total(jnp.where(present, design.columns, 0), weight)
    return jnp.nan_to_num(sums / design.kernels.total(present, weight))


def _variances(design: Design, weight: Array) -> Array:
    return design.penalty * _means(dataclasses.replace(design, columns=design.columns**2), weight)
