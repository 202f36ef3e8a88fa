"""Collects the rounds' records on the host, and makes models of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxboost.core.objective import PyTree
from jaxboost.core.round import RoundLog
from jaxboost.data.binning import Edges
from jaxboost.kernels.layout import Tree
from jaxboost.model.forest import Forest
from jaxboost.model.model import Model

MAX_PENDING_LEAVES = 2**16  # records are turned into trees in batches, which costs less
MAX_LOGGED_NUMBERS = 64  # in one of the loss's parameters, so that a network does not fill the log


class Trees(NamedTuple):
    """A round's `GrownTree`s along a first axis, without the rows' leaves."""

    tree: Tree
    gain: Array
    terms: tuple[Array, Array] | None


class Record(NamedTuple):
    """What a round leaves behind."""

    trees: Trees | None  # a linear learner has none
    log: RoundLog
    params: PyTree
    valid_losses: dict[str, Array]  # by validation set


class History:
    """Rounds are counted from this fit's first. In a model, an `init_model`'s come before them."""

    def __init__(
        self, start: Model, edges: Edges, whole_params: Callable[[PyTree], PyTree], params: PyTree
    ) -> None:
        self._start, self._edges, self._whole_params = start, edges, whole_params
        self._forests = [start.forest]
        self._pending: list[tuple[Record, float]] = []
        self._coefficients: list[np.ndarray] = []  # of linear learners
        self._params = [params]  # before the first round and after each
        self.logs: dict[str, list[np.ndarray | float]] = {}

    def __len__(self) -> int:
        return len(self._params) - 1

    def add(self, record: Record, rate: float, factors: np.ndarray | None = None) -> None:
        """`factors` are those of a `reweight` rule, for each of this fit's rounds so far."""
        log = record.log
        if factors is not None:
            self._forests.append(Forest.reweighting(self._start.n_estimators, factors))
        if not len(self):  # a fit starts at rest, whatever came before it
            record = record._replace(log=log._replace(momentum=np.zeros(())))
        entries = {"train_loss": log.train_loss, "rho": log.rho}
        if record.trees is None:
            self._coefficients.append(_finite(log.values))
        else:
            n_splits = record.trees.tree.n_splits
            entries["n_leaves"] = n_splits.sum() / len(n_splits) + 1
        entries |= log.diagnostics
        for path, value in jax.tree.leaves_with_path(record.params):
            if value.size <= MAX_LOGGED_NUMBERS:
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                entries[f"params.{name}".removesuffix(".")] = value
        for name, loss in record.valid_losses.items():
            entries.setdefault(f"{name}_loss", loss)  # a set named "train" is the training rows
        for key, value in entries.items():
            self.logs.setdefault(key, []).append(np.array(value) if value.ndim else float(value))
        self._params.append(jax.tree.map(np.array, record.params))
        self._pending.append((record, rate))
        if len(self._pending) * log.values.size >= MAX_PENDING_LEAVES:
            self._add_pending()

    def params(self) -> PyTree:
        """The loss's parameters before the first round and after each, along a first axis."""
        return jax.tree.map(lambda *leaves: np.stack(leaves), *self._params)

    def restore(self, model: Model, params: list[np.ndarray]) -> None:
        """Takes over the rounds of a saved `model`, with the leaves of its `params`."""
        earlier, structure = self._start.n_estimators, jax.tree.structure(self._params[0])
        self._forests = [model.forest]
        if model.linear is not None:
            terms = np.concatenate([model.linear.intercept[:, None], model.linear.slopes], axis=1)
            self._coefficients = list(terms[earlier:].mT)
        self._params = [
            jax.tree.unflatten(structure, [np.array(leaf[r]) for leaf in params])
            for r in range(model.n_estimators - earlier + 1)
        ]
        self.logs = {key: list(values[earlier:]) for key, values in model.history.items()}

    def columns(self, rounds: int) -> dict[str, np.ndarray]:
        """A model's `history`. What either this fit or an `init_model` did not log is NaN."""
        before, earlier, columns = self._start.history, self._start.n_estimators, {}
        for key in dict.fromkeys(["train_loss", "rho", *before, *self.logs]):
            new, old = np.array(self.logs.get(key, [])[:rounds]), before.get(key, np.zeros(0))
            shape = (new if len(new) else old).shape[1:]
            column = columns[key] = np.full((earlier + rounds, *shape), np.nan)
            if old.shape[1:] == shape:
                column[: len(old)] = old
            if len(new):
                column[earlier : earlier + len(new)] = new
        return columns

    def model(self, kept: int, run: int) -> Model:
        """The model of the first `kept` rounds, with the history of `run` rounds."""
        self._add_pending()
        self._forests = [Forest.join(self._forests)]
        linear = self._start.linear
        if linear is not None and kept:
            terms = np.stack(self._coefficients[:kept]).mT
            intercept = np.vstack([linear.intercept, terms[:, 0]])
            slopes = np.vstack([linear.slopes, terms[:, 1:]])
            linear = dataclasses.replace(linear, intercept=intercept, slopes=slopes)
        return dataclasses.replace(
            self._start,
            forest=self._forests[0].first(self._start.n_estimators + kept),
            linear=linear,
            history=self.columns(run),
            loss_params=self._whole_params(self._params[kept]),
        )

    def _add_pending(self) -> None:
        if not self._pending:
            return
        records, rates = zip(*self._pending, strict=True)
        self._pending = []
        stacked = jax.tree.map(lambda *leaves: np.array(leaves), *records)
        forest = Forest.empty() if stacked.trees is None else _forest(stacked, self._edges)
        n_trees = np.full(len(rates), len(forest.n_splits) // len(rates), np.int32)
        rho, momentum = stacked.log.rho, stacked.log.momentum
        self._forests.append(
            dataclasses.replace(
                forest, n_trees=n_trees, rate=np.array(rates), rho=rho, momentum=momentum
            )
        )


class Info:
    """What a callback sees after a round."""

    def __init__(self, history: History, rounds: int, earlier: int) -> None:
        self._history, self._rounds = history, rounds
        self.round = earlier + rounds
        """The rounds completed so far."""

    @functools.cached_property
    def history(self) -> dict[str, np.ndarray]:
        return self._history.columns(self._rounds)

    @functools.cached_property
    def model(self) -> Model:
        return self._history.model(self._rounds, self._rounds)


def _finite(values: np.ndarray) -> np.ndarray:
    """Only a learner that was rejected can hold values that are not finite."""
    return np.where(np.isfinite(values), values, 0)


def _forest(records: PyTree, edges: Edges) -> Forest:
    """The trees of some records, whose arrays have a first axis over the rounds."""
    (tree, gain, terms), log = records.trees, records.log
    (rounds, per_round), capacity = tree.n_splits.shape, gain.shape[-1] + 1
    is_split = np.arange(capacity - 1) < tree.n_splits[..., None]
    is_leaf = np.arange(capacity) <= tree.n_splits[..., None]
    feature, last_left_bin, missing_left, subset = (part[is_split] for part in tree.condition)
    threshold, needs_float64 = edges.thresholds(feature, last_left_bin)
    # [leaves, 1 + slopes, width]
    values = log.values.reshape(rounds, per_round, -1, log.values.shape[-1] // capacity, capacity)
    values = _finite(values.swapaxes(2, 4)[is_leaf])
    no_terms = np.zeros((len(values), 0), np.int32), np.zeros((len(values), 0))
    term, centre = no_terms if terms is None else (part[is_leaf] for part in terms)
    return dataclasses.replace(
        Forest.empty(),
        n_splits=tree.n_splits.ravel(),
        output=np.tile(np.arange(per_round, dtype=np.int32), rounds),
        parent=tree.parent[is_split],
        feature=feature,
        threshold=threshold,
        needs_float64=needs_float64,
        missing_left=missing_left,
        subset=subset,
        gain=gain[is_split],
        value=values[:, 0],
        weight=log.weight[..., :capacity][is_leaf],
        term=term,
        centre=centre,
        slope=values[:, 1:],
    )
