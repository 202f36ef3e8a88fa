"""`Kernels` refuses the shapes and types that would send native code out of bounds."""

import jax
import numpy as np
import pytest

from jaxboost.kernels import reference
from jaxboost.kernels.interface import Kernels
from jaxboost.kernels.layout import (
    Bins,
    CutRequest,
    Cuts,
    NodeRows,
    Quantized,
    RowValues,
    SplitCondition,
    Tree,
)


def ints(*shape):
    return np.zeros(shape, np.int32)


def flags(*shape):
    return np.zeros(shape, bool)


def floats(*shape):
    return np.zeros(shape)


# Ten rows, three features and two nodes.
BY_ROW = np.zeros((10, 3), np.uint8)
BINS = Bins(BY_ROW, BY_ROW.T, np.int32([0, 8, 16, 24]), ints(3), None, 24, 0, False)
ROWS = NodeRows(ints(10), ints(2), ints(2))
VALUES = RowValues(floats(1, 10), floats(1, 10), Quantized(ints(10), floats(2)))
CONDITION = SplitCondition(ints(2), ints(2), flags(2), np.zeros((2, 0), np.uint32))
REQUEST = CutRequest(ints(2), flags(2), flags(2, 3), flags(3), floats(), floats(1))
CUTS = Cuts(floats(3, 6, 8), floats(3, 6), ints(6), ints(6, 8), ints(), ints(2, 0), ints(2, 3))
TREE = Tree(CONDITION, ints(2), ints())

VALID = {
    "total": {"values": floats(2, 10), "weight": floats(10)},
    "leaf_sums": {"leaf": ints(10), "sampled": flags(10), "arrays": [floats(10)], "n_leaves": 4},
    "select_rows": {"chosen": flags(10)},
    "partition": {"condition": CONDITION, "bins": BINS, "rows": ROWS},
    "list_cuts": {
        "bins": BINS,
        "values": VALUES,
        "rows": ROWS,
        "request": REQUEST,
        "pool": floats(5, 24, 4),
        "tiles": 6,
    },
    "best_cuts": {"cuts": CUTS, "scores": floats(6, 8), "tolerance": 0.0},
    "find_leaves": {"tree": TREE, "by_column": BINS.by_column},
}
WRONG_SHAPES = [
    ("total", "weight", floats(9)),
    ("leaf_sums", "sampled", flags(9)),
    ("leaf_sums", "arrays", [floats(10), floats(10, 2)]),
    ("select_rows", "chosen", flags(5, 2)),
    ("partition", "condition", CONDITION._replace(feature=ints(1))),
    ("partition", "condition", CONDITION._replace(threshold=ints(1))),
    ("partition", "condition", CONDITION._replace(subset=np.zeros((1, 1), np.uint32))),
    ("partition", "rows", ROWS._replace(order=ints(9))),
    ("partition", "rows", ROWS._replace(size=ints(1))),
    ("list_cuts", "values", VALUES._replace(g=floats(1, 9))),
    ("list_cuts", "values", VALUES._replace(curvature=floats(10))),
    ("list_cuts", "values", VALUES._replace(quantized=Quantized(ints(9), floats(2)))),
    ("list_cuts", "pool", floats(5, 16, 4)),
    ("list_cuts", "pool", floats(5, 24, 3)),
    ("list_cuts", "request", REQUEST._replace(slot=ints(1))),
    ("list_cuts", "request", REQUEST._replace(subtract=flags(1))),
    ("list_cuts", "request", REQUEST._replace(allowed=flags(2, 2))),
    ("list_cuts", "request", REQUEST._replace(in_tree=flags(2))),
    ("list_cuts", "request", REQUEST._replace(smoothing=floats(2))),
    ("best_cuts", "scores", floats(5, 8)),
    ("find_leaves", "tree", TREE._replace(parent=ints(3))),
    ("find_leaves", "tree", TREE._replace(condition=CONDITION._replace(missing_left=flags(1)))),
]
WRONG_TYPES = [
    ("total", "values", np.zeros((2, 10), complex)),
    ("leaf_sums", "leaf", floats(10)),
    ("leaf_sums", "sampled", ints(10)),
    ("select_rows", "chosen", ints(10)),
    ("partition", "rows", ROWS._replace(order=np.zeros(10, np.int64))),
    ("list_cuts", "values", VALUES._replace(g=np.zeros((1, 10), np.float16))),
    ("list_cuts", "values", VALUES._replace(curvature=np.zeros((1, 10), np.float32))),
    ("list_cuts", "pool", np.zeros((5, 24, 4), np.float32)),
    ("best_cuts", "scores", np.zeros((6, 8), np.float32)),
]


def trace(kernel, **changes):
    arguments = VALID[kernel] | changes
    static = {name: x for name, x in arguments.items() if isinstance(x, int | float)}
    arrays = {name: x for name, x in arguments.items() if name not in static}
    with jax.enable_x64(True):
        return jax.eval_shape(lambda x: getattr(Kernels(reference), kernel)(**x, **static), arrays)


@pytest.mark.parametrize("kernel", VALID)
def test_valid_arguments_pass(kernel):
    assert jax.tree.leaves(trace(kernel))


@pytest.mark.parametrize(("kernel", "name", "value"), WRONG_SHAPES)
def test_a_wrong_shape_is_refused(kernel, name, value):
    with pytest.raises(ValueError, match=r"^(Expected .* of|Cannot weigh) shape"):
        trace(kernel, **{name: value})


@pytest.mark.parametrize(("kernel", "name", "value"), WRONG_TYPES)
def test_a_wrong_type_is_refused(kernel, name, value):
    with pytest.raises(TypeError, match=r"^(Expected .* of type|Only real numbers)"):
        trace(kernel, **{name: value})
