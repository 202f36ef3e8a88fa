"""Collects the rounds' records on the host, and makes models of them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxboost.data.binning import Edges
from jaxboost.model.forest import Forest
from jaxboost.model.model import Model
from jaxboost.training.round import Record


class Ledger:
    """Rounds are counted from this fit's first; those of an `init_model` come before them in a model."""

    def __init__(self, start: Model, edges: Edges) -> None:
        self._start, self._edges = start, edges
        self._forests = [start.forest]
        self._lines: list[np.ndarray] = []
        self._params = [start.loss_params]
        self.logs: dict[str, list[float]] = {}

    def __len__(self) -> int:
        return len(self._params) - 1

    def add(self, records: Record, rates: np.ndarray) -> None:
        """`records` have a first axis over rounds."""
        momentum = records.momentum.copy()
        momentum[0] *= len(self) > 0  # a fit starts at rest, whatever came before it
        forest = Forest.empty()
        if self._start.linear is None:
            forest = _trees(records.grown, self._edges)
        else:
            self._lines += list(
                _cleaned(records.grown.values).reshape(len(rates), self._start.n_outputs, -1)
            )
        rounds: dict[str, Any] = {
            "rate": rates.copy(),
            "rho": records.history["rho"],
            "momentum": momentum,
        }
        n_trees = np.full(len(rates), len(forest.n_splits) // len(rates), np.int32)
        self._forests.append(dataclasses.replace(forest, n_trees=n_trees, **rounds))
        self._params += [
            jax.tree.map(lambda x, r=r: np.array(x[r]), records.params) for r in range(len(rates))
        ]
        for key, values in records.history.items():
            self.logs.setdefault(key, []).extend(values.tolist())

    def params(self) -> Any:
        """The loss's parameters before the first round and after each, along a first axis."""
        return jax.tree.map(lambda *leaves: np.stack(leaves), *self._params)

    def restore(self, model: Model, params: list[np.ndarray]) -> None:
        """Takes over the rounds of a saved `model`, with the leaves of its `params`."""
        earlier, structure = self._start.n_estimators, jax.tree.structure(self._start.loss_params)
        self._forests = [model.forest]
        if model.linear is not None:
            lines = np.concatenate([model.linear.intercept[:, None], model.linear.slopes], axis=1)
            self._lines = list(lines[earlier:].mT)
        self._params = [
            jax.tree.unflatten(structure, [np.array(leaf[r]) for leaf in params])
            for r in range(model.n_estimators - earlier + 1)
        ]
        self.logs = {key: values[earlier:].tolist() for key, values in model.history.items()}

    def history(self, rounds: int) -> dict[str, np.ndarray]:
        """What either this fit or an `init_model` did not log is NaN."""
        before, gap = self._start.history, np.full(self._start.n_estimators + rounds, np.nan)
        return {
            key: np.concatenate(
                [before.get(key, gap[rounds:]), np.append(self.logs.get(key, []), gap)[:rounds]]
            )
            for key in dict.fromkeys(["train_loss", "rho", *before, *self.logs])
        }

    def model(self, kept: int, run: int) -> Model:
        self._forests = [Forest.join(self._forests)]
        changes: dict[str, Any] = {"history": self.history(run), "loss_params": self._params[kept]}
        if (linear := self._start.linear) is not None and kept:
            lines = np.stack(self._lines[:kept]).mT
            intercept, slopes = (
                np.vstack([linear.intercept, lines[:, 0]]),
                np.vstack([linear.slopes, lines[:, 1:]]),
            )
            changes["linear"] = dataclasses.replace(linear, intercept=intercept, slopes=slopes)
        return dataclasses.replace(
            self._start, forest=self._forests[0].first(self._start.n_estimators + kept), **changes
        )


def _cleaned(values: np.ndarray) -> np.ndarray:
    """Only a learner that was rejected can hold values that are not finite."""
    return np.where(np.isfinite(values), values, 0)


def _trees(grown: Any, edges: Edges) -> Forest:
    tree, (rounds, per_round) = grown.tree, grown.tree.n_splits.shape
    splits = np.arange(tree.parent.shape[-1]) < tree.n_splits[..., None]
    leaves = np.arange(grown.weight.shape[-1]) <= tree.n_splits[..., None]
    feature, cut, missing_left, subset = (part[splits] for part in tree.rule)
    threshold, needs_float64 = edges.thresholds(feature, cut)
    value = np.moveaxis(grown.values, 2, -1)[leaves]
    return dataclasses.replace(
        Forest.empty(),
        n_splits=tree.n_splits.ravel(),
        output=np.tile(np.arange(per_round, dtype=np.int32), rounds),
        parent=tree.parent[splits],
        feature=feature,
        threshold=threshold,
        needs_float64=needs_float64,
        missing_left=missing_left,
        subset=subset,
        gain=grown.gain[splits],
        value=_cleaned(value),
        weight=grown.weight[leaves],
    )
