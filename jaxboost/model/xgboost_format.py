"""Writes a model in XGBoost's JSON format.

There `x < condition` goes left, in float32. The categories that a split lists go right, and all
others go left.
"""

import itertools
import json
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.kernels.host import rounded_down
from jaxboost.model import numeric
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.forest import Forest
from jaxboost.model.nodes import Nodes
from jaxboost.model.xgboost_categories import Categories, label_tables

if TYPE_CHECKING:
    from xgboost import Booster

_NO_PARENT = 2**31 - 1
_BANNED_IN_NAMES = set("[]<")


def library() -> ModuleType:
    try:
        import xgboost
    except ImportError as error:
        raise ImportError(
            "shap_values and to_xgboost need XGBoost 3.2 or newer: pip install xgboost"
        ) from error
    return xgboost


def export(model: Ensemble) -> "Booster":
    numeric.check_exportable(model, "to_xgboost")
    remedy = 'XGBoost has no other precision. Use to_onnx(dtype="float64")'
    numeric.check_float32_input(model, remedy)
    forest, schema = model.forest, model.schema
    _warn_if_labels_are_misread(schema)
    categories = list(map(Categories.of, schema.labels, schema.levels))
    values, base = forest.shrunk_values(), model.constant
    if model.needs_margin and model.n_estimators:
        # XGBoost adds a margin in place of its base score, so f0 goes into the first round.
        first = forest.tree_of_leaf < forest.n_trees[0]
        outputs = forest.output[forest.tree_of_leaf[first], None] + np.arange(forest.width)
        # A model from `autofit` has several trees for each output there.
        added_to = forest.output[: forest.n_trees[0], None] + np.arange(forest.width)
        values[first] += (base / np.bincount(added_to.ravel()))[outputs]
        base = np.zeros_like(base)
    return booster(forest, values, schema, categories, base, labelled=True)


def booster(
    forest: Forest,
    values: np.ndarray,
    schema: Schema,
    categories: Sequence[Categories],
    base: np.ndarray,
    labelled: bool = False,
) -> "Booster":
    """`values` are what the leaves add. If `labelled`, the booster gets the names and labels."""
    ensemble = _ensemble(forest, values, schema, categories)
    names = schema.names if labelled and schema.names else ()
    if labelled and schema.categorical.any():
        ensemble["cats"] = label_tables(categories)
    learner = {
        "attributes": {},
        "feature_names": () if _BANNED_IN_NAMES & set("".join(names)) else names,
        "feature_types": ["c" if kind == "category" else "float" for kind in schema.kinds],
        "gradient_booster": {"name": "gbtree", "model": ensemble},
        "learner_model_param": _as_text(
            base_score=base.tolist(),
            boost_from_average=0,
            num_class=0,
            num_feature=len(schema.kinds),
            num_target=len(base),
        ),
        "objective": {"name": "reg:squarederror", "reg_loss_param": _as_text(scale_pos_weight=1)},
    }
    document = {"learner": learner, "version": [3, 2, 0]}
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
    return library().Booster(model_file=bytearray(text.encode()))


def _warn_if_labels_are_misread(schema: Schema) -> None:
    version = tuple(map(int, library().__version__.split(".")[:2]))
    columns = zip(schema.labels, schema.levels, strict=True)
    names = [name for name, levels in columns if not "".join(levels).isascii()]
    if names and version < (3, 4):
        warnings.warn(
            f"The columns {names} have labels outside ASCII. This XGBoost reads those from pandas "
            "correctly only if the column's categories are all of the training labels, sorted. "
            "For other frames, pass model.encode(X), or install XGBoost 3.4 or newer.",
            stacklevel=4,
        )


def _ensemble(
    forest: Forest, values: np.ndarray, schema: Schema, categories: Sequence[Categories]
) -> dict[str, object]:
    """One XGBoost tree for each output of each tree."""
    categorical = schema.categorical[forest.feature]
    with np.errstate(over="ignore"):
        conditions = np.nextafter(rounded_down(forest.threshold, np.float32), np.inf)
    trees: list[dict[str, object]] = []
    # Missing values go left at every categorical split, so that unknown codes go with them.
    for nodes in Nodes.of(forest, mirrored=categorical & ~forest.missing_left):
        structure = _structure(forest, nodes, schema, categorical, categories)
        for output in values.T:
            numbers = _by_node(nodes, conditions, output).astype(np.float32).tolist()
            trees.append(
                structure | {"id": len(trees), "split_conditions": numbers, "base_weights": numbers}
            )
    return {
        "gbtree_model_param": _as_text(num_parallel_tree=1, num_trees=len(trees)),
        "iteration_indptr": [0, *np.cumsum(forest.n_trees * forest.width).tolist()],
        "tree_info": (forest.output[:, None] + np.arange(forest.width)).ravel().tolist(),
        "trees": trees,
    }


def _structure(
    forest: Forest,
    nodes: Nodes,
    schema: Schema,
    categorical: np.ndarray,
    categories: Sequence[Categories],
) -> dict[str, object]:
    """All of a tree but its values and conditions."""
    inner = np.flatnonzero(nodes.left >= 0)
    parents = np.full(len(nodes.left), _NO_PARENT)
    parents[nodes.left[inner]] = inner
    parents[nodes.left[inner] + 1] = inner
    categorical_nodes = inner[categorical[nodes.split[inner]]]
    code_lists = []
    for split in nodes.split[categorical_nodes]:
        feature = forest.feature[split]
        codes, levels, _ = categories[feature]
        listed = forest.apart_from_missing(split, len(schema.levels[feature]))
        code_lists.append(np.sort(codes[listed[levels]]).tolist())
    sizes = np.array([len(codes) for codes in code_lists], int)
    default_left = _by_node(nodes, forest.missing_left) | _by_node(nodes, categorical)
    arrays = {
        "left_children": nodes.left,
        "right_children": np.where(nodes.left < 0, -1, nodes.left + 1),
        "parents": parents,
        "split_indices": _by_node(nodes, forest.feature),
        "split_type": _by_node(nodes, categorical).astype(int),
        "default_left": default_left.astype(int),
        "loss_changes": np.nan_to_num(numeric.rounded(_by_node(nodes, forest.gain), np.float32)),
        # TreeSHAP divides by a cover, which is 0 in an empty node of a symmetric tree.
        "sum_hessian": numeric.rounded(
            np.where(nodes.weight > 0, nodes.weight, 1e-12 * nodes.weight[0]), np.float32
        ),
        "categories_nodes": categorical_nodes,
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
    }
    return {name: array.tolist() for name, array in arrays.items()} | {
        "categories": list(itertools.chain(*code_lists)),
        "tree_param": _as_text(
            num_deleted=0, num_feature=len(categories), num_nodes=len(parents), size_leaf_vector=1
        ),
    }


def _by_node(
    nodes: Nodes, of_splits: np.ndarray, of_leaves: np.ndarray | None = None
) -> np.ndarray:
    """Each node's entry among those of the forest's splits or leaves. Leaves default to 0."""
    if of_leaves is None:
        entries = np.zeros(len(nodes.left), of_splits.dtype)
    else:
        entries = of_leaves[nodes.leaf]
    inner = nodes.left >= 0
    entries[inner] = of_splits[nodes.split[inner]]
    return entries


def _as_text(**parameters: object) -> dict[str, str]:
    return {name: json.dumps(value, separators=(",", ":")) for name, value in parameters.items()}
