"""Writes a model as an ONNX graph around a TreeEnsembleRegressor, of ai.onnx.ml version 3.

A set of categories becomes a chain of `x == label` nodes that share one subtree.
"""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxboost.model import numeric
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.explain import features
from jaxboost.model.forest import Forest
from jaxboost.model.nodes import Nodes

if TYPE_CHECKING:
    import onnx

_IR_VERSION = 8
_OPSETS = {"": 16, "ai.onnx.ml": 3}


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


def export(model: Ensemble, dtype: DTypeLike) -> "onnx.ModelProto":
    try:
        from onnx import TensorProto, helper, numpy_helper
    except ImportError as error:
        raise ImportError("to_onnx needs the onnx package: pip install onnx") from error
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f'dtype must be "float32" or "float64"; got {dtype!r}.')
    numeric.check_exportable(model, "to_onnx")
    dtype = np.dtype(dtype)
    if dtype == np.float32:
        numeric.check_float32_input(model, 'Use to_onnx(dtype="float64")')
    io_type = helper.np_dtype_to_tensor_dtype(dtype)
    attributes = _ensemble(model, dtype)
    for name in ("nodes_values_as_tensor", "target_weights_as_tensor"):
        attributes[name] = numpy_helper.from_array(np.array(attributes[name], float))
    margin = ["base_margin"] if model.needs_margin else []
    steps = [
        # In float64 the thresholds need no rounding.
        helper.make_node("Cast", ["X"], ["wide"], to=TensorProto.DOUBLE),
        helper.make_node(
            "TreeEnsembleRegressor", ["wide"], ["trees"], domain="ai.onnx.ml", **attributes
        ),
        helper.make_node("Cast", ["trees"], ["sums"], to=io_type),
        helper.make_node("Sum", ["sums", "f0", *margin], ["scores"]),
    ]
    X = helper.make_tensor_value_info("X", io_type, ["rows", len(model.schema.kinds)])
    *margins, scores = (
        helper.make_tensor_value_info(name, io_type, ["rows", model.n_outputs])
        for name in [*margin, "scores"]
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


def _ensemble(model: Ensemble, dtype: np.dtype) -> dict[str, Any]:
    forest, values = model.forest, model.forest.shrunk_values()
    labels = [
        numeric.rounded(numeric.level_numbers(levels), dtype) for levels in model.schema.levels
    ]
    nodes: list[_Node] = []
    votes: list[tuple[int, int, int, float]] = []  # tree, node, output, value
    tree = 0
    for linked, first_output in zip(Nodes.of(forest), forest.output, strict=True):
        # One tree for each output, since ONNX Runtime 1.32 merges tests whose leaves agree in
        # their first output alone.
        for k in range(forest.width):
            nodes += _nodes(forest, tree, linked, labels)
            for node in np.flatnonzero(linked.left < 0).tolist():
                votes.append((tree, node, first_output + k, values[linked.leaf[node], k]))
            tree += 1
    if not nodes:  # the operator needs a tree
        nodes, votes = [_Node(0, 0)], [(0, 0, 0, 0.0)]
    names = [f"nodes_{name}" for name in _Node._fields]
    names += ["target_treeids", "target_nodeids", "target_ids", "target_weights_as_tensor"]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, columns, strict=True)) | {"n_targets": model.n_outputs}


def _nodes(forest: Forest, tree: int, nodes: Nodes, labels: list[np.ndarray]) -> list[_Node]:
    """A tree's nodes in the order of their ids, which ONNX requires to run 0, 1, 2, …"""
    written = [_Node(tree, node) for node in range(len(nodes.left))]
    for node in np.flatnonzero(nodes.left >= 0).tolist():
        left, split = nodes.left[node], nodes.split[node]
        feature, missing_left = forest.feature[split], int(forest.missing_left[split])
        if not len(labels[feature]):
            test = "BRANCH_LEQ", feature, forest.threshold[split]
            written[node] = _Node(tree, node, *test, left, left + 1, missing_left)
            continue
        # Test for each level that does not go with missing values, so that unknown levels do.
        members = labels[feature][forest.apart_from_missing(split, len(labels[feature]))]
        ids = [node, *range(len(written), len(written) + len(members) - 1)]
        if_equal, if_none = left + missing_left, left + 1 - missing_left
        chain = [
            _Node(tree, here, "BRANCH_EQ", feature, label, if_equal, after)
            for label, here, after in zip(members, ids, [*ids[1:], if_none], strict=True)
        ]
        written[node] = chain[0]
        written += chain[1:]
    return written
