"""Writes a model in XGBoost's JSON format.

There `x < condition` goes left, in float32. The categories that a split lists go right and all others left.
"""

import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.model import numeric
from jaxboost.model.forest import Forest
from jaxboost.model.nodes import Nodes

if TYPE_CHECKING:
    from jaxboost.model.model import Model

_NO_PARENT = 2**31 - 1
_MOST_CODES = 2**24
_INT64 = 15  # XGBoost's tag for the type of a category's labels


def library() -> Any:
    try:
        import xgboost
    except ImportError as error:
        raise ImportError(
            "shap_values and to_xgboost need XGBoost 3.2 or newer: pip install xgboost"
        ) from error
    return xgboost


def export(model: "Model") -> Any:
    numeric.check_exportable(model, "to_xgboost")
    numeric.check_float32_input(
        model, 'XGBoost has no other precision. Use to_onnx(dtype="float64")'
    )
    forest, schema, values = model.forest, model.schema, model.forest.shrunk_values()
    codes = [
        _codes(name, levels) for name, levels in zip(schema.labels, schema.levels, strict=True)
    ]
    if not (model.needs_margin and model.n_estimators):
        return booster(forest, values, schema, codes, model.constant, labelled=True)
    # XGBoost adds a margin in place of its base score, so f0 goes into the first round's leaves.
    first = forest.tree_of_leaf < forest.n_trees[0]
    values[first] += model.constant[
        forest.output[forest.tree_of_leaf[first], None] + np.arange(forest.width)
    ]
    return booster(forest, values, schema, codes, 0 * model.constant, labelled=True)


def booster(
    forest: Forest,
    values: np.ndarray,
    schema: Schema,
    codes: Sequence[np.ndarray],
    base: np.ndarray,
    labelled: bool = False,
) -> Any:
    """`values` are what the leaves add, and `codes` what stands for each column's levels."""
    ensemble = _ensemble(forest, values, schema, codes)
    if labelled and schema.names and schema.categorical.any():
        ensemble["cats"] = _categories(schema)
    named = (
        labelled and schema.names and not set("[]<") & set("".join(schema.labels))
    )  # XGBoost bans those three
    learner = {
        "attributes": {},
        "feature_names": schema.names if named else [],
        "feature_types": ["c" if kind == "category" else "float" for kind in schema.kinds],
        "gradient_booster": {"name": "gbtree", "model": ensemble},
        "learner_model_param": _as_text(
            base_score=base.tolist(),
            boost_from_average=0,
            num_class=0,
            num_feature=len(codes),
            num_target=len(base),
        ),
        "objective": {"name": "reg:squarederror", "reg_loss_param": _as_text(scale_pos_weight=1)},
    }
    text = json.dumps(
        {"learner": learner, "version": [3, 2, 0]}, ensure_ascii=False, separators=(",", ":")
    )
    return library().Booster(model_file=bytearray(text.encode()))


def _ensemble(
    forest: Forest, values: np.ndarray, schema: Schema, codes: Sequence[np.ndarray]
) -> dict[str, Any]:
    """One XGBoost tree for each output of each tree."""
    categorical = schema.categorical[forest.feature]
    with np.errstate(over="ignore"):
        conditions = np.nextafter(numeric.rounded_down(forest.threshold, np.float32), np.inf)
    trees: list[dict[str, Any]] = []
    # Missing values go left at every categorical split, so that unknown codes go with them.
    for nodes in Nodes.of(forest, mirrored=categorical & ~forest.missing_left):
        shape = _shape(forest, nodes, categorical, codes)
        for output in values.T:
            numbers = _by_node(nodes, conditions, output).astype(np.float32).tolist()
            trees.append(
                shape | {"id": len(trees), "split_conditions": numbers, "base_weights": numbers}
            )
    return {
        "gbtree_model_param": _as_text(num_parallel_tree=1, num_trees=len(trees)),
        "iteration_indptr": [0, *np.cumsum(forest.n_trees * forest.width).tolist()],
        "tree_info": (forest.output[:, None] + np.arange(forest.width)).ravel().tolist(),
        "trees": trees,
    }


def _shape(
    forest: Forest, nodes: Nodes, categorical: np.ndarray, codes: Sequence[np.ndarray]
) -> dict[str, Any]:
    """All of a tree but its values and conditions."""
    inner, parents = np.flatnonzero(nodes.left >= 0), np.full(len(nodes.left), _NO_PARENT)
    parents[nodes.left[inner]] = parents[nodes.left[inner] + 1] = inner
    listing = inner[categorical[nodes.split[inner]]]
    lists = [
        np.sort(forest.apart_from_missing(s, codes[forest.feature[s]])).tolist()
        for s in nodes.split[listing]
    ]
    sizes = np.array([len(own) for own in lists], int)
    arrays = {
        "left_children": nodes.left,
        "right_children": np.where(nodes.left < 0, -1, nodes.left + 1),
        "parents": parents,
        "split_indices": _by_node(nodes, forest.feature),
        "split_type": _by_node(nodes, categorical).astype(int),
        "default_left": (
            _by_node(nodes, forest.missing_left) | _by_node(nodes, categorical)
        ).astype(int),
        "loss_changes": np.nan_to_num(numeric.rounded(_by_node(nodes, forest.gain), np.float32)),
        "sum_hessian": numeric.rounded(nodes.weight, np.float32),
        "categories_nodes": listing,
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
    }
    return {name: array.tolist() for name, array in arrays.items()} | {
        "categories": list(itertools.chain(*lists)),
        "tree_param": _as_text(
            num_deleted=0, num_feature=len(codes), num_nodes=len(parents), size_leaf_vector=1
        ),
    }


def _by_node(
    nodes: Nodes, of_splits: np.ndarray, of_leaves: np.ndarray | None = None
) -> np.ndarray:
    spread = (
        np.zeros(len(nodes.left), of_splits.dtype) if of_leaves is None else of_leaves[nodes.leaf]
    )
    spread[nodes.left >= 0] = of_splits[nodes.split[nodes.left >= 0]]
    return spread


def _codes(name: str, levels: tuple[str, ...]) -> np.ndarray:
    numbers = numeric.level_numbers(levels)
    if not ((numbers >= 0) & (numbers < _MOST_CODES) & (numbers == numbers.round())).all():
        raise ValueError(
            f"XGBoost's categories are whole numbers from 0 to {_MOST_CODES - 1:,}, and {name!r} has other numbers "
            "as labels. Use to_onnx(), or recode that feature and fit again."
        )
    return numbers.astype(int)


def _categories(schema: Schema) -> dict[str, Any]:
    """Each code's label, with which XGBoost recodes the category columns of a frame."""
    encodings, orders = zip(*map(_encoding, schema.levels), strict=True)
    segments = [0, *itertools.accumulate(map(len, orders))]
    return {
        "enc": encodings,
        "feature_segments": segments,
        "sorted_idx": list(itertools.chain(*orders)),
    }


def _encoding(levels: tuple[str, ...]) -> tuple[dict[str, Any], list[int]]:
    """A column's labels, and the codes in the order of their labels."""
    if levels and (numbers := numeric.labels_as_numbers(levels)) is not None:
        every = list(range(int(numbers.max()) + 1))
        return {"type": _INT64, "values": every}, every
    texts = [label.encode(errors="surrogatepass") for label in levels]
    offsets = [0, *itertools.accumulate(map(len, texts))] if texts else []
    letters = np.frombuffer(b"".join(texts), np.int8).tolist()
    return {"offsets": offsets, "values": letters}, sorted(range(len(texts)), key=texts.__getitem__)


def _as_text(**parameters: Any) -> dict[str, str]:
    return {name: json.dumps(value, separators=(",", ":")) for name, value in parameters.items()}
