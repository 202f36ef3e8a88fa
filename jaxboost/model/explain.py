"""What a model holds, and what its features contribute."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.checks import check_choice
from jaxboost.model.nodes import Nodes

if TYPE_CHECKING:
    from jaxboost.model.model import Model


def dump(model: "Model") -> dict[str, Any]:
    forest, values = model.forest, model.forest.shrunk_values()
    trees = [
        {
            "round": int(r),
            "outputs": list(range(k, k + forest.width)),
            "nodes": node_records(model, nodes, values),
        }
        for r, k, nodes in zip(forest.round_of_tree, forest.output, Nodes.of(forest), strict=True)
    ]
    return {
        "features": features(model),
        "f0": model.constant.tolist(),
        "link": list(model.link) if isinstance(model.link, tuple) else model.link,
        "needs_margin": model.needs_margin,
        "trees": trees,
        "linear": None
        if model.linear is None
        else {key: x.tolist() for key, x in summed_line(model).items()},
    }


def features(model: "Model") -> list[dict[str, Any]]:
    return [
        {"name": name, "kind": kind} | ({"categories": list(levels)} if kind == "category" else {})
        for name, kind, levels in zip(
            model.schema.labels, model.schema.kinds, model.schema.levels, strict=True
        )
    ]


def node_records(model: "Model", nodes: Nodes, values: np.ndarray) -> list[dict[str, Any]]:
    def record(left: int, split: int, leaf: int, weight: float) -> dict[str, Any]:
        if left < 0:
            return {"value": values[leaf].tolist(), "weight": weight}
        return _test(model, split) | {"left": left, "right": left + 1, "weight": weight}

    return [record(*node) for node in zip(*(array.tolist() for array in nodes), strict=True)]


def _test(model: "Model", split: int) -> dict[str, Any]:
    forest, schema, j = model.forest, model.schema, model.forest.feature[split]
    test: dict[str, Any] = {
        "feature": schema.names[j] if schema.names else f"x{j}",
        "column": int(j),
    }
    if schema.kinds[j] == "category":
        levels = schema.levels[j]
        test["categories"] = [
            levels[code] for code in np.flatnonzero(forest.levels_left(split, len(levels)))
        ]
    else:
        test["threshold"] = _strict(forest.threshold[split])
    return test | {
        "missing": "left" if forest.missing_left[split] else "right",
        "gain": _strict(forest.gain[split]),
    }


def _strict(number: float) -> float | str:
    """JSON has no infinity. Python's `float` and JavaScript's `Number` both read these spellings."""
    return (
        float(number)
        if math.isfinite(number)
        else {math.inf: "Infinity", -math.inf: "-Infinity"}.get(number, "NaN")
    )


def summed_line(model: "Model") -> dict[str, np.ndarray]:
    """The rounds' linear learners as one."""
    assert model.linear is not None
    coefficients, linear = model.forest.round_coefficients(), model.linear
    slopes = np.tensordot(coefficients, linear.slopes, 1)
    return {"centre": linear.centre, "intercept": coefficients @ linear.intercept, "slopes": slopes}


def feature_importance(model: "Model", kind: str) -> np.ndarray:
    check_choice("kind", kind, ("gain", "split"))
    if model.linear is not None:
        raise ValueError(
            'A model with base_learner="linear" has no splits. Use abs(model.shap_values(X)).mean(0).'
        )
    forest = model.forest
    used = np.repeat(
        forest.coefficients() != 0, forest.n_splits
    )  # not those of a tree that its method rejected
    sums = np.bincount(
        forest.feature[used], forest.gain[used] if kind == "gain" else None, len(model.schema.kinds)
    )
    return sums.astype(float if kind == "gain" else int)
