"""SHAP values, from XGBoost's TreeSHAP.

That works in float32, so it is given ranks for features and rescaled values for leaves.
"""

import dataclasses

import numpy as np

from jaxboost.model import xgboost_format
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.explain import summed_linear
from jaxboost.model.forest import Forest
from jaxboost.model.xgboost_categories import Categories


def shap_values(model: Ensemble, matrix: np.ndarray) -> np.ndarray:
    """[rows, outputs, features + 1], for a matrix that the schema has encoded."""
    if model.forest.has_linear_leaves:
        raise ValueError(
            'shap_values needs constant leaves, and this model has base_learner="linear_tree". '
            "Use feature_importance(), or a model-agnostic explainer on predict."
        )
    explain = _of_trees if model.linear is None else _of_linear
    effects, mean = explain(model, matrix)
    return np.dstack([effects, np.broadcast_to(model.constant + mean, effects.shape[:2])])


def _of_linear(model: Ensemble, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    assert model.linear is not None
    summed = summed_linear(model)
    return model.linear.centred(matrix)[:, None] * summed["slopes"].T, summed["intercept"]


def _of_trees(model: Ensemble, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    forest, outputs = model.forest, model.n_outputs
    tree = forest.tree_of_leaf
    output = forest.output[:, None] + np.arange(forest.width)  # [trees, width]
    share = forest.weight / np.bincount(tree, forest.weight)[tree]
    values = forest.shrunk_values()
    means = np.zeros(output.shape)
    np.add.at(means, tree, share[:, None] * values)
    values -= means[tree]
    scale = np.full(outputs, np.finfo(float).tiny)
    np.maximum.at(scale, output[tree], abs(values))
    values /= scale[output[tree]]

    ranks, cuts = _ranked(forest, matrix, model.schema.categorical)
    ranked = dataclasses.replace(forest, threshold=cuts, weight=share)
    categories = [Categories.by_position(len(levels)) for levels in model.schema.levels]
    booster = xgboost_format.booster(ranked, values, model.schema, categories, np.zeros(outputs))
    effects = booster.predict(xgboost_format.library().DMatrix(ranks), pred_contribs=True)
    effects = effects.reshape(len(matrix), outputs, matrix.shape[1] + 1)[..., :-1]
    return effects * scale[:, None], np.bincount(output.ravel(), means.ravel(), outputs)


def _ranked(
    forest: Forest, matrix: np.ndarray, categorical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Replaces each value and threshold by the number of its feature's thresholds below it."""
    ranks, cuts = np.empty(matrix.shape, np.float32), np.zeros(len(forest.feature))
    for j, column in enumerate(matrix.T):
        if categorical[j]:
            ranks[:, j] = column
            continue
        splits = forest.feature == j
        edges, cuts[splits] = np.unique(forest.threshold[splits], return_inverse=True)
        ranks[:, j] = np.where(np.isnan(column), np.nan, edges.searchsorted(column))
    return ranks, cuts
