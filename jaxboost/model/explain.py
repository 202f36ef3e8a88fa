"""What a model holds, and what its features contribute."""

import math
from typing import Any

import numpy as np

from jaxboost.checks import check_choice
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.nodes import Nodes


def dump(model: Ensemble) -> dict[str, Any]:
    forest, values = model.forest, model.forest.shrunk_values()
    slopes = None
    if forest.has_linear_leaves:
        slopes = forest.coefficients()[forest.tree_of_leaf, None, None] * forest.slope
    trees = [
        {
            "round": int(r),
            "outputs": list(range(k, k + forest.width)),
            "nodes": node_records(model, nodes, values, slopes),
        }
        for r, k, nodes in zip(forest.round_of_tree, forest.output, Nodes.of(forest), strict=True)
    ]
    linear = None
    if model.linear is not None:
        linear = {name: array.tolist() for name, array in summed_linear(model).items()}
    return {
        "features": features(model),
        "f0": model.constant.tolist(),
        "link": list(model.link) if isinstance(model.link, tuple) else model.link,
        "needs_margin": model.needs_margin,
        "trees": trees,
        "linear": linear,
    }


def features(model: Ensemble) -> list[dict[str, object]]:
    schema, records = model.schema, []
    for name, kind, levels in zip(schema.labels, schema.kinds, schema.levels, strict=True):
        record: dict[str, object] = {"name": name, "kind": kind}
        if kind == "category":
            record["categories"] = list(levels)
        records.append(record)
    return records


def node_records(
    model: Ensemble, nodes: Nodes, values: np.ndarray, slopes: np.ndarray | None = None
) -> list[dict[str, Any]]:
    first_leaf = int(nodes.leaf[nodes.left < 0].min())

    def record(left: int, split: int, leaf: int, weight: float) -> dict[str, Any]:
        if left < 0:
            own = {"leaf": leaf - first_leaf, "value": values[leaf].tolist(), "weight": weight}
            return own if slopes is None else own | {"terms": _terms(model, leaf, slopes[leaf])}
        return _test(model, split) | {"left": left, "right": left + 1, "weight": weight}

    return [record(*node) for node in zip(*(array.tolist() for array in nodes), strict=True)]


def _terms(model: Ensemble, leaf: int, slopes: np.ndarray) -> list[dict[str, Any]]:
    terms = model.forest.term[leaf].tolist(), model.forest.centre[leaf].tolist(), slopes.tolist()
    return [
        {"feature": model.schema.labels[j], "column": j, "centre": centre, "slope": slope}
        for j, centre, slope in zip(*terms, strict=True)
        if j >= 0
    ]


def _test(model: Ensemble, split: int) -> dict[str, Any]:
    forest, schema, j = model.forest, model.schema, model.forest.feature[split]
    test: dict[str, Any] = {
        "feature": schema.labels[j],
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
    """JSON has no infinity. Python's `float` and JavaScript's `Number` read these spellings."""
    if math.isfinite(number):
        return float(number)
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(number, "NaN")


def summed_linear(model: Ensemble) -> dict[str, np.ndarray]:
    """The rounds' linear learners as one."""
    assert model.linear is not None
    coefficients, linear = model.forest.round_coefficients(), model.linear
    slopes = np.tensordot(coefficients, linear.slopes, 1)
    return {"centre": linear.centre, "intercept": coefficients @ linear.intercept, "slopes": slopes}


def feature_importance(model: Ensemble, kind: str) -> np.ndarray:
    check_choice("kind", kind, ("gain", "split"))
    if model.linear is not None:
        raise ValueError(
            'A model with base_learner="linear" has no splits. '
            "Use abs(model.shap_values(X)).mean(0)."
        )
    forest = model.forest
    accepted = np.repeat(forest.coefficients() != 0, forest.n_splits)  # a rejected tree has ρ = 0
    gains = forest.gain[accepted] if kind == "gain" else None
    sums = np.bincount(forest.feature[accepted], gains, len(model.schema.kinds))
    return sums.astype(float if kind == "gain" else int)
