"""SHAP values, from XGBoost's TreeSHAP. It works in float32, so it is given nothing that float32 cannot hold."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from jaxboost.model import xgboost_format
from jaxboost.model.explain import summed_line
from jaxboost.model.forest import Forest
from jaxboost.model.xgboost_categories import Categories

if TYPE_CHECKING:
    from jaxboost.model.model import Model


def shap_values(model: "Model", matrix: np.ndarray) -> np.ndarray:
    """[rows, outputs, features + 1], for a matrix that the schema has encoded."""
    effects, mean = _of_trees(model, matrix) if model.linear is None else _of_line(model, matrix)
    return np.dstack([effects, np.broadcast_to(model.constant + mean, effects.shape[:2])])


def _of_line(model: "Model", matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    assert model.linear is not None
    line = summed_line(model)
    return model.linear.centred(matrix)[:, None] * line["slopes"].T, line["intercept"]


def _of_trees(model: "Model", matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    forest, outputs = model.forest, model.n_outputs
    tree = forest.tree_of_leaf
    output = forest.output[:, None] + np.arange(forest.width)  # [trees, width]
    share = forest.weight / np.bincount(tree, forest.weight)[tree]
    values, means = forest.shrunk_values(), np.zeros(output.shape)
    np.add.at(means, tree, share[:, None] * values)
    values, scale = values - means[tree], np.full(outputs, np.finfo(float).tiny)
    np.maximum.at(scale, output[tree], abs(values))

    ranks, cuts = _ranked(forest, matrix, model.schema.categorical)
    standard = dataclasses.replace(forest, threshold=cuts, weight=share)
    codes = [Categories.by_position(len(levels)) for levels in model.schema.levels]
    booster = xgboost_format.booster(
        standard, values / scale[output[tree]], model.schema, codes, np.zeros(outputs)
    )
    table = xgboost_format.library().DMatrix(ranks)
    effects = booster.predict(table, pred_contribs=True).reshape(
        len(matrix), outputs, matrix.shape[1] + 1
    )[..., :-1]
    return effects * scale[:, None], np.bincount(output.ravel(), means.ravel(), outputs)


def _ranked(
    forest: Forest, matrix: np.ndarray, categorical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values and the thresholds, each replaced by the number of its feature's thresholds below it."""
    ranks, cuts = np.empty(matrix.shape, np.float32), np.zeros(len(forest.feature))
    for j, column in enumerate(matrix.T):
        own = forest.feature == j
        edges, cuts[own] = np.unique(forest.threshold[own], return_inverse=True)
        ranks[:, j] = (
            column
            if categorical[j]
            else np.where(np.isnan(column), np.nan, edges.searchsorted(column))
        )
    return ranks, cuts
