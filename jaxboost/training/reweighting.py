"""Runs a method's `drop` and `reweight` rules, and moves the scores as they say."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.core.method import Method
from jaxboost.core.objective import Objective, PyTree
from jaxboost.core.round import RoundLog
from jaxboost.kernels.layout import SplitCondition, Tree
from jaxboost.methods.checking import settings_of
from jaxboost.methods.dropout import Past
from jaxboost.training.compiling import Runner
from jaxboost.training.history import Trees
from jaxboost.training.learners import Features


class Earlier(NamedTuple):
    """A finished round, on the host."""

    trees: Trees | None
    values: np.ndarray


class Scored(NamedTuple):
    """The training rows, or the validation rows."""

    objective: Objective
    features: Features
    start: Array  # their scores before this fit's first round


@dataclasses.dataclass
class Reweighter:
    """Keeps each round's trees, and not its scores, so that memory does not grow with the rows."""

    method: Method
    seed: int
    first_round: int
    train: Scored
    valid: Scored | None
    run: Runner
    rounds: list[Earlier] = dataclasses.field(default_factory=list)
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    _dropped: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))

    def drop(self, scores: Array, rate: float) -> Array | None:
        """The training scores without the rounds that are dropped, or None if none is."""
        self._dropped = np.zeros(len(self.rounds), bool)
        if self.method.drop is not None:
            mask = np.asarray(self.method.drop(self._past(rate, {}, 0)))
            if mask.shape != self._dropped.shape or (mask.size and mask.dtype != bool):
                raise ValueError(
                    f"The method's drop rule must give a mask like past.dropped, "
                    f"bool[{len(self.rounds)}]; got {mask.dtype} of shape {mask.shape}."
                )
            self._dropped = mask.astype(bool)
        if not self._dropped.any():
            return None
        for r in np.flatnonzero(self._dropped):
            scores = self.run(add_to_train, self.train, scores, self.rounds[r], -self.weights[r])
        return scores

    def reweight(
        self,
        trees: Trees | None,
        log: RoundLog,
        rate: float,
        scores: Array,
        valid_scores: Array | None,
    ) -> tuple[np.ndarray, Array, Array | None]:
        """Takes in a new round. Gives a factor for each round so far, and the scores under them."""
        trees, log = self.run.devices.get_shared((trees, log))
        self.rounds.append(Earlier(trees, np.where(np.isfinite(log.values), log.values, 0)))
        self.weights = np.append(self.weights, rate * log.rho)
        self._dropped = np.append(self._dropped, False)
        factors = self._factors(self._past(rate, log.diagnostics, 1))

        # One pass over the rows applies the commonest factor, and each other one takes a pass.
        distinct, counts = np.unique(factors, return_counts=True)
        common = distinct[counts.argmax()] if counts.max() > np.sum(factors == 1) + 1 else 1.0
        if common != 1:
            scores = self.run(scale_train, self.train, scores, common)
            if self.valid is not None:
                valid_scores = self.run(scale_valid, self.valid, valid_scores, common)
        changes = self.weights * (factors - common * ~self._dropped)
        for r in np.flatnonzero(changes):
            scores = self.run(add_to_train, self.train, scores, self.rounds[r], changes[r])
        changes = self.weights * (factors - common)
        for r in np.flatnonzero(changes) if self.valid is not None else ():
            valid_scores = self.run(
                add_to_valid, self.valid, valid_scores, self.rounds[r], changes[r]
            )
        self.weights = self.weights * factors
        return factors, scores, valid_scores

    def arrays(self) -> list[np.ndarray]:
        """What a checkpoint saves."""
        by_round = map(jax.tree.leaves, self.rounds)
        return [self.weights, *map(np.stack, zip(*by_round, strict=True))]

    def restore(self, arrays: list[np.ndarray]) -> None:
        """The inverse of `arrays`."""
        self.weights, *parts = arrays
        self.rounds = [_earlier(*own) for own in zip(*parts, strict=True)]

    def _past(self, rate: float, diagnostics: Mapping[str, np.ndarray], added: int) -> Past:
        index = self.first_round + len(self.rounds) - added
        rng = np.random.default_rng([self.seed, index, added])
        settings = settings_of(self.method)
        return Past(self.weights.copy(), self._dropped.copy(), rate, settings, diagnostics, rng)

    def _factors(self, past: Past) -> np.ndarray:
        if self.method.reweight is None:
            return np.ones(len(self.rounds))
        factors = np.asarray(self.method.reweight(past))
        is_real = factors.dtype.kind in "biuf" and np.isfinite(factors).all()
        if factors.shape != self.weights.shape or not is_real:
            raise ValueError(
                f"The method's reweight rule must give a finite factor for each of the "
                f"{len(self.rounds)} rounds in past.weights; got {factors!r}."
            )
        return factors.astype(float)


def _earlier(*leaves: PyTree) -> Earlier:
    """A round from its arrays, in the order of `jax.tree.leaves`."""
    *of_trees, values = leaves
    if not of_trees:
        return Earlier(None, values)
    tree = Tree(SplitCondition(*of_trees[:4]), *of_trees[4:6])
    return Earlier(Trees(tree, of_trees[6], tuple(of_trees[7:]) or None), values)


def add_to_train(rows: Scored, scores: Array, earlier: Earlier, weight: Array) -> Array:
    steps = weight * jnp.asarray(earlier.values)
    return scores + rows.features.scores(rows.objective.kernels, earlier.trees, steps, scores.dtype)


def scale_train(rows: Scored, scores: Array, factor: Array) -> Array:
    return rows.start + factor.astype(scores.dtype) * (scores - rows.start)


# A stage is compiled for one set of shapes, so the validation rows have stages of their own.
def add_to_valid(rows: Scored, scores: Array, earlier: Earlier, weight: Array) -> Array:
    return add_to_train(rows, scores, earlier, weight)


def scale_valid(rows: Scored, scores: Array, factor: Array) -> Array:
    return scale_train(rows, scores, factor)
