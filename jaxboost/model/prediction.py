"""Evaluates a forest on a matrix: bins it at the thresholds in use, then runs the kernels."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxboost import kernels as kernel_choice
from jaxboost.data.binning import Edges, chunks, level_edges
from jaxboost.data.schema import Schema
from jaxboost.kernels import Kernels
from jaxboost.kernels.layout import Rule, Trees
from jaxboost.model.forest import Forest
from jaxboost.shapes import next_power, pad_to


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sum_trees(
    kernels: Kernels, n_outputs: int, trees: Trees, coefficients: Array, by_column: Array
) -> Array:
    return kernels.sum_trees(trees, coefficients, by_column, n_outputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _bin_and_sum(
    kernels: Kernels,
    n_outputs: int,
    dtype: np.dtype,
    trees: Trees,
    coefficients: Array,
    x: Array,
    *edges: Array,
) -> Array:
    return kernels.sum_trees(trees, coefficients, kernels.digitize(x, *edges, dtype), n_outputs)


class Predictor:
    def __init__(self, forest: Forest, schema: Schema, n_outputs: int) -> None:
        self._forest, self._n_outputs, self._kernels = forest, n_outputs, kernel_choice.available()
        edges, cut = [], np.full(len(forest.feature), -1, np.int32)
        order = np.argsort(forest.feature, kind="stable")
        bounds = np.searchsorted(forest.feature[order], np.arange(1, len(schema.kinds)))
        for splits, kind, levels in zip(
            np.split(order, bounds), schema.kinds, schema.levels, strict=True
        ):
            if kind == "category":
                edges.append(level_edges(levels if len(splits) else ()))
            else:
                thresholds, index = np.unique(forest.threshold[splits], return_inverse=True)
                edges.append(thresholds)
                cut[splits] = index + 1
        self.edges = Edges(edges)

        # Lengths come in few steps, so that other models share the compiled code.
        size, self._length = (
            next_power(max(len(cut), 1024), 4),
            next_power(max(len(forest.output), 256), 4),
        )
        tests = [pad_to(x, size) for x in (forest.feature, cut, forest.missing_left, forest.subset)]
        offsets = pad_to(forest.offsets, self._length + 1, len(cut))
        output, value = (
            pad_to(forest.output, self._length),
            pad_to(forest.value, size + self._length),
        )
        with jax.enable_x64(True):
            rule = Rule(*jax.device_put(tests))
            self.trees = Trees(
                rule, *jax.device_put([pad_to(forest.parent, size), offsets, output, value])
            )
        self._all = self.coefficients(None)

    def coefficients(self, rounds: int | None) -> np.ndarray:
        return pad_to(self._forest.coefficients(rounds), self._length)

    def sums(self, matrix: np.ndarray, rounds: int | None) -> np.ndarray:
        """The trees' part of the scores, as [rows, outputs]."""
        coefficients = self._all if rounds is None else self.coefficients(rounds)
        sums = np.empty((len(matrix), self._n_outputs))
        with jax.enable_x64(True):
            for rows, chunk in chunks(matrix):
                arguments = self.trees, coefficients, chunk, *self.edges.operands(chunk.dtype)
                found = _bin_and_sum(self._kernels, self._n_outputs, self.edges.dtype, *arguments)
                sums[rows] = np.asarray(found).T[: rows.stop - rows.start]
        return sums

    def stages(self, matrix: np.ndarray) -> Iterator[np.ndarray]:
        """The same after each round."""
        forest, n = self._forest, len(matrix)
        with jax.enable_x64(True):
            by_column = jax.device_put(self.edges.bins(matrix, next_power(n), self._kernels))
        round_of_tree = pad_to(forest.round_of_tree, self._length, -1)
        sums = change = np.zeros((n, self._n_outputs))
        for r, (step, momentum) in enumerate(zip(forest.step, forest.momentum, strict=True)):
            with jax.enable_x64(True):  # not across the yield, where the caller's code runs
                added = _sum_trees(
                    self._kernels,
                    self._n_outputs,
                    self.trees,
                    step * (round_of_tree == r),
                    by_column,
                )
            change = momentum * change + np.asarray(added).T[:n]
            yield (sums := sums + change)
