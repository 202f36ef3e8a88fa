"""Writes a model as an ONNX graph round a TreeEnsembleRegressor, of ai.onnx.ml version 3.

That operator lets a chain of `x == label` nodes share one subtree, which is how it holds a set of categories.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxboost.model import numeric
from jaxboost.model.explain import features
from jaxboost.model.forest import Forest
from jaxboost.model.nodes import Nodes

if TYPE_CHECKING:
    from jaxboost.model.model import Model

_IR_VERSION, _OPSETS = 8, {"": 16, "ai.onnx.ml": 3}


class _Node(NamedTuple):
    """The fields are the operator's attributes, less their prefix "nodes_"."""

    treeids: int
    nodeids: int
    modes: str = "LEAF"
    featureids: int = 0
    values_as_tensor: float = 0.0
    truenodeids: int = 0
    falsenodeids: int = 0
    missing_value_tracks_true: int = 0


def export(model: "Model", dtype: Any) -> Any:
    try:
        from onnx import helper, numpy_helper
    except ImportError as error:
        raise ImportError("to_onnx needs the onnx package: pip install onnx") from error
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f'dtype must be "float32" or "float64"; got {dtype!r}.')
    numeric.check_exportable(model, "to_onnx")
    if (dtype := np.dtype(dtype)) == np.float32:
        numeric.check_float32_input(model, 'Use to_onnx(dtype="float64")')
    own, double = (helper.np_dtype_to_tensor_dtype(np.dtype(kind)) for kind in (dtype, float))
    attributes = {
        name: numpy_helper.from_array(np.array(column, float))
        if name.endswith("tensor")
        else column
        for name, column in _ensemble(model, dtype).items()
    }
    margin = ["base_margin"] * model.needs_margin
    steps = [
        helper.make_node(
            "Cast", ["X"], ["wide"], to=double
        ),  # so that the thresholds need no rounding
        helper.make_node(
            "TreeEnsembleRegressor", ["wide"], ["trees"], domain="ai.onnx.ml", **attributes
        ),
        helper.make_node("Cast", ["trees"], ["sums"], to=own),
        helper.make_node("Sum", ["sums", "f0", *margin], ["scores"]),
    ]
    X = helper.make_tensor_value_info("X", own, ["rows", len(model.schema.kinds)])
    *margins, scores = (
        helper.make_tensor_value_info(x, own, ["rows", model.n_outputs])
        for x in [*margin, "scores"]
    )
    f0 = numpy_helper.from_array(model.constant.astype(dtype), "f0")
    graph = helper.make_graph(steps, "jaxboost", [X, *margins], [scores], [f0])
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    proto = helper.make_model(
        graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="jaxboost"
    )
    helper.set_model_props(
        proto, {"features": json.dumps(features(model)), "link": json.dumps(model.link)}
    )
    return proto


def _ensemble(model: "Model", dtype: np.dtype) -> dict[str, Any]:
    forest, values = model.forest, model.forest.shrunk_values()
    labels = [
        numeric.rounded(numeric.level_numbers(levels), dtype) for levels in model.schema.levels
    ]
    # One tree for each output: ONNX Runtime 1.32 merges tests whose leaves agree in their first output alone.
    trees = [
        (own, first, k)
        for own, first in zip(Nodes.of(forest), forest.output, strict=True)
        for k in range(forest.width)
    ]
    nodes = [
        node for tree, (own, _, _) in enumerate(trees) for node in _nodes(forest, tree, own, labels)
    ]
    votes: list[tuple[Any, ...]] = [
        (tree, node, first + k, values[own.leaf[node], k])
        for tree, (own, first, k) in enumerate(trees)
        for node in np.flatnonzero(own.left < 0)
    ]
    if not trees:  # the operator needs one
        nodes, votes = [_Node(0, 0)], [(0, 0, 0, 0.0)]
    names = [f"nodes_{name}" for name in _Node._fields]
    names += ["target_treeids", "target_nodeids", "target_ids", "target_weights_as_tensor"]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, columns, strict=True)) | {"n_targets": model.n_outputs}


def _nodes(forest: Forest, tree: int, nodes: Nodes, labels: list[np.ndarray]) -> Iterator[_Node]:
    """A categorical split tests for each level that does not go with missing values, so unknown levels do."""
    spare = len(nodes.left)
    for node, (left, split) in enumerate(zip(nodes.left, nodes.split, strict=True)):
        if left < 0:
            yield _Node(tree, node)
            continue
        feature, missing_left = forest.feature[split], int(forest.missing_left[split])
        if not len(labels[feature]):
            yield _Node(
                tree,
                node,
                "BRANCH_LEQ",
                feature,
                forest.threshold[split],
                left,
                left + 1,
                missing_left,
            )
            continue
        members = labels[feature][forest.apart_from_missing(split, len(labels[feature]))]
        chain = [node, *range(spare, spare + len(members) - 1), left + 1 - missing_left]
        spare += len(members) - 1
        for label, here, after in zip(members, chain[:-1], chain[1:], strict=True):
            yield _Node(tree, here, "BRANCH_EQ", feature, label, left + missing_left, after)
