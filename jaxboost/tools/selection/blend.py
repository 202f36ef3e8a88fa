"""Weighs models on held-out rows, and makes one model of their weighted mean."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxboost.model.forest import Forest
from jaxboost.model.model import Model

STEPS = 10  # so weights are multiples of about a tenth, which is too coarse to overfit


def blend_weights(cost: Callable[[np.ndarray], float], n_models: int) -> np.ndarray:
    """Greedy selection with replacement (Caruana et al., 2004), on `cost(weights)`."""
    counts, best, least = np.zeros(n_models), np.eye(n_models)[0], np.inf
    for step in range(1, STEPS + 1):
        trials = counts + np.eye(n_models)
        costs = np.nan_to_num([cost(trial / step) for trial in trials], nan=np.inf, posinf=np.inf)
        counts = trials[costs.argmin()]
        if costs.min() < least:
            best, least = counts / step, costs.min()
    return best


def average(models: Sequence[Model], weights: Sequence[float]) -> Model:
    """The weighted mean of the raw scores of tree models that share a schema.

    Its round r holds the trees of every model's round r. It has no history yet.
    """
    rate, pairs = models[0].forest.rate[0], list(zip(models, weights, strict=True))
    joined = Forest.join([_scaled(model.forest, weight, rate) for model, weight in pairs])
    round_of_tree = np.concatenate([model.forest.round_of_tree for model in models])
    n_trees = np.bincount(round_of_tree).astype(np.int32)
    forest = dataclasses.replace(
        _reordered(joined, np.argsort(round_of_tree, kind="stable")),
        n_trees=n_trees,
        rate=np.full(len(n_trees), rate),
        rho=np.ones(len(n_trees)),
        momentum=np.zeros(len(n_trees)),
    )
    constant = np.average([model.constant for model in models], 0, weights)
    return dataclasses.replace(models[0], constant=constant, forest=forest, history={})


def _scaled(forest: Forest, weight: float, rate: float) -> Forest:
    """With leaves that give `weight` times the forest's scores, when each counts `rate` times."""
    coefficients = forest.coefficients()
    factor = (weight * coefficients / rate)[forest.tree_of_leaf, None]
    return dataclasses.replace(
        forest,
        value=factor * forest.value,
        slope=factor[:, None] * forest.slope,
        gain=weight * np.repeat(coefficients != 0, forest.n_splits) * forest.gain,
        reweighted=forest.reweighted[:0],
        factor=forest.factor[:0],
    )


def _reordered(forest: Forest, trees: np.ndarray) -> Forest:
    place = np.argsort(trees)
    splits = np.argsort(np.repeat(place, forest.n_splits), kind="stable")
    leaves = np.argsort(place[forest.tree_of_leaf], kind="stable")
    of_splits = "parent", "feature", "threshold", "missing_left", "needs_float64", "subset", "gain"
    orders = dict.fromkeys(("n_splits", "output"), trees) | dict.fromkeys(of_splits, splits)
    orders |= dict.fromkeys(("value", "weight", "term", "centre", "slope"), leaves)
    arrays = {name: getattr(forest, name)[order] for name, order in orders.items()}
    return dataclasses.replace(forest, **arrays)
