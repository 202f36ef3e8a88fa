"""Checks everything that prediction trusts a model to hold. The native kernels check no index."""

import dataclasses
from typing import Any

import numpy as np

from jaxboost.data.schema import KINDS, MAX_LEVELS, Schema
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.forest import Forest

_MAX_WORDS = (MAX_LEVELS + 1) // 32


def validate(model: Ensemble) -> None:
    """Raises a ValueError that names the first field at fault."""
    outputs, features = model.constant.size, len(model.schema.kinds)
    rounds = model.forest.n_trees.size
    _require(outputs > 0, "constant is empty")
    _check_arrays(model, float, (outputs,), "constant")
    _check_schema(model.schema)
    _check_sizes(model.forest, outputs)
    _check_indices(model.forest, features, outputs)
    _check_tests(model.forest, model.schema)
    _check_terms(model.forest, model.schema)
    _check_reweighting(model.forest)
    if model.linear is not None:
        _require(not model.forest.n_trees.any(), "it has both trees and linear learners")
        _check_arrays(model.linear, float, (features,), "centre")
        _check_arrays(model.linear, float, (rounds, outputs), "intercept")
        _check_arrays(model.linear, float, (rounds, features, outputs), "slopes")
    for field in dataclasses.fields(model.recipe):
        kind: Any = field.type
        _require(
            isinstance(getattr(model.recipe, field.name), kind), f"{field.name} has the wrong type"
        )
    _check_arrays(model.recipe, float, (outputs,), "lambda_w", "lambda_h", finite=False)
    _require(
        all(np.ndim(values) >= 1 for values in model.history.values()),
        "history is not one entry per round",
    )


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _check_arrays(
    owner: object, dtype: type, shape: tuple[int, ...], *names: str, finite: bool = True
) -> None:
    for name in names:
        array = getattr(owner, name)
        expected = f"{np.dtype(dtype)}{list(map(int, shape))}"
        found = f"{array.dtype}{list(array.shape)}"
        _require(found == expected, f"{name} should be {expected}, and is {found}")
        _require(not finite or np.isfinite(array).all(), f"{name} is not finite")


def _check_schema(schema: Schema) -> None:
    _require(
        schema.kinds and set(schema.kinds) <= set(KINDS),
        f"the columns' kinds must be among {KINDS}",
    )
    _require(
        schema.names != () and len(schema.labels) == len(schema.levels) == len(schema.kinds),
        "columns differ",
    )
    for texts in (schema.labels, *schema.levels):
        _require(all(isinstance(text, str) for text in texts), "names and levels must be text")
        _require(len(set(texts)) == len(texts), "a name or a level is repeated")
    for kind, levels in zip(schema.kinds, schema.levels, strict=True):
        max_levels = MAX_LEVELS if kind == "category" else 0
        _require(len(levels) <= max_levels, "a column has too many levels")
    _require(len(schema.zoned) == len(schema.kinds), "zoned is not one entry per column")
    _require(all(isinstance(zoned, bool | None) for zoned in schema.zoned), "zoned is not boolean")
    classes = schema.classes or ()
    _require(all(isinstance(label, str | int | float) for label in classes), "a class is no label")
    _require(len(set(classes)) == len(classes), "a class is repeated")


def _check_sizes(forest: Forest, outputs: int) -> None:
    rounds = (forest.n_trees.size,)
    _check_arrays(forest, np.int32, rounds, "n_trees")
    _check_arrays(forest, float, rounds, "rate", "rho", "momentum")
    _require((forest.n_trees >= 0).all(), "n_trees is negative")
    trees = forest.n_trees.sum(dtype=np.int64)
    _check_arrays(forest, np.int32, (trees,), "n_splits", "output")
    _require((forest.n_splits >= 0).all(), "n_splits is negative")
    splits = forest.n_splits.sum(dtype=np.int64)
    _require(2 * splits + trees < 2**29, "it has more nodes than 32-bit indices can reach")
    _check_arrays(forest, np.int32, (splits,), "parent", "feature")
    _check_arrays(forest, bool, (splits,), "missing_left", "needs_float64")
    _check_arrays(forest, float, (splits,), "threshold", "gain", finite=False)
    _check_arrays(forest, np.uint32, (splits, min(forest.subset.shape[-1], _MAX_WORDS)), "subset")
    _check_arrays(
        forest, float, (splits + trees, 1 if forest.value.shape[-1] == 1 else outputs), "value"
    )
    _check_arrays(forest, float, (splits + trees,), "weight")


def _check_indices(forest: Forest, features: int, outputs: int) -> None:
    within_tree = np.arange(len(forest.parent)) - np.repeat(forest.offsets[:-1], forest.n_splits)
    highest = {"parent": within_tree, "feature": features - 1, "output": outputs - forest.width}
    for name, high in highest.items():
        index = getattr(forest, name)
        _require(((index >= 0) & (index <= high)).all(), f"an entry of {name} is out of range")


def _check_terms(forest: Forest, schema: Schema) -> None:
    shape = len(forest.value), forest.term.shape[-1]
    _check_arrays(forest, np.int32, shape, "term")
    _check_arrays(forest, float, shape, "centre")
    _check_arrays(forest, float, (*shape, forest.width), "slope")
    allowed = [-1, *np.flatnonzero(~schema.categorical)]
    _require(np.isin(forest.term, allowed).all(), "an entry of term is no numeric feature")


def _check_reweighting(forest: Forest) -> None:
    _check_arrays(forest, float, (forest.factor.size,), "factor")
    _check_arrays(forest, np.int32, (forest.factor.size, 3), "reweighted")
    after, first, end = forest.reweighted.T.astype(np.int64)
    in_range = (first >= 0) & (first < end) & (end <= after + 1) & (after < len(forest.n_trees))
    _require(in_range.all(), "an entry of reweighted is out of range")
    _require((np.diff(after) >= 0).all(), "reweighted is not in order")


def _check_tests(forest: Forest, schema: Schema) -> None:
    categorical = schema.categorical[forest.feature]
    _require(
        forest.subset.shape[1] >= forest.words_for(schema),
        "subset has fewer bits than a category has levels",
    )
    missing_left = (forest.subset[categorical, :1] & 1).any(1)
    _require(
        (missing_left == forest.missing_left[categorical]).all(), "subset and missing_left disagree"
    )
    _require(not np.isnan(forest.threshold[~categorical]).any(), "a threshold is NaN")
