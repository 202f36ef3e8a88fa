"""Prepares the features for linear learners."""

from typing import Any

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.methods import Design
from jaxboost.model.linear import Linear
from jaxboost.sharding.deal import Deal
from jaxboost.training.options import Options

_FOR_TREES = {
    "colsample_bytree": 1,
    "colsample_bynode": 1,
    "monotone_constraints": None,
    "interaction_constraints": None,
}


def no_lines(data: Dataset, deal: Deal, options: Options, n_outputs: int) -> Linear:
    """The learners before the first round: an `init_model`'s, or none."""
    for name, default in _FOR_TREES.items():
        if getattr(options, name) != default:
            raise ValueError(
                f'{name} applies to trees, so it cannot go with base_learner="linear".'
            )
    if names := [
        name
        for name, kind in zip(data.schema.labels, data.schema.kinds, strict=True)
        if kind == "category"
    ]:
        raise ValueError(
            f'base_learner="linear" needs numbers, but {names} are categories. One-hot encode them.'
        )
    if options.init_model is not None and options.init_model.linear is not None:
        return options.init_model.linear
    matrix, peers = data.schema.encode(data.rows.table).astype(float), deal.peers
    present = np.isfinite(matrix)
    most, negated_least = peers.max(
        [np.max(side * matrix, 0, where=present, initial=-np.inf) for side in (1, -1)]
    )
    # A constant feature centres to exactly 0, so that no rounding is left to fit.
    mean = _mean(np.where(present, matrix, 0), present, data.rows.weight, deal)
    centre = np.where(np.isfinite(most), mean.clip(-negated_least, most), 0)
    return Linear(centre, np.zeros((0, n_outputs)), np.zeros((0, len(centre), n_outputs)))


def design(
    linear: Linear, matrix: np.ndarray, weight: np.ndarray | None, deal: Deal, options: Options
) -> Design:
    """A given λ is in the features' own units. The default is one typical row's worth for each feature."""
    centred, penalty = linear.centred(matrix), np.ones(len(linear.centre))
    if options.reg_lambda is None:
        penalty = _mean(centred**2, np.ones(centred.shape, bool), weight, deal)
    arrays: Any = (
        deal.put(np.vstack([np.ones(len(centred)), centred.T]), 1),
        np.append(0.0, penalty),
    )
    return Design(*arrays)


def _mean(
    values: np.ndarray, present: np.ndarray, weight: np.ndarray | None, deal: Deal
) -> np.ndarray:
    weights = present * (1.0 if weight is None else weight[:, None])
    sums, totals = deal.peers.sum([(weights * values).sum(0), weights.sum(0)])
    return sums / np.where(totals > 0, totals, 1)
