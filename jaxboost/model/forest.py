"""A model's trees, and the coefficients that combine them."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxboost.data.schema import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Forest:
    """Trees laid end to end, in the order grown.

    All rows start in a tree's leaf 0. Its split s moves those of leaf `parent[s]` that go right
    into the new leaf s + 1, so a tree has one leaf more than it has splits.

    Round r gives F[r+1] = F[r] + momentum[r] · (F[r] − F[r−1]) + rate[r] · rho[r] · (its trees).
    A method may then reweight the rounds so far.
    """

    # One entry per round
    rate: np.ndarray
    rho: np.ndarray
    momentum: np.ndarray
    n_trees: np.ndarray  # 0 if the learners are linear
    # One entry per tree
    n_splits: np.ndarray
    output: np.ndarray  # the first output that it adds to
    # One entry per split
    parent: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # x ≤ threshold goes left; unused for a category
    missing_left: np.ndarray
    # Whether float32 would merge the training bins either side of the threshold.
    needs_float64: np.ndarray
    # uint32[splits, words]. Bit 1 + code is set where that level goes left, and bit 0 is missing.
    subset: np.ndarray
    gain: np.ndarray
    # One entry per leaf
    value: np.ndarray  # [leaves, width], before shrinkage and ρ; width is 1 or the outputs
    weight: np.ndarray  # W of the round's sampled rows
    # A linear leaf adds Σ slope · (x[term] − centre) to its value, over the x that are finite.
    term: np.ndarray  # int32[leaves, slopes]: a feature, or −1 for none
    centre: np.ndarray  # [leaves, slopes]
    slope: np.ndarray  # [leaves, slopes, width]
    # One entry per change of weights: after round r, rounds first…end−1 are multiplied by a factor.
    reweighted: np.ndarray  # int32[changes, 3]: r, first and end, in order of r
    factor: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        numbers, indices = np.zeros(0), np.zeros(0, np.int32)
        return cls(
            rate=numbers,
            rho=numbers,
            momentum=numbers,
            n_trees=indices,
            n_splits=indices,
            output=indices,
            parent=indices,
            feature=indices,
            threshold=numbers,
            missing_left=np.zeros(0, bool),
            needs_float64=np.zeros(0, bool),
            subset=np.zeros((0, 0), np.uint32),
            gain=numbers,
            value=np.zeros((0, 1)),
            weight=numbers,
            **cls.unused(0, 1),
        )

    @staticmethod
    def unused(leaves: int, width: int) -> dict[str, np.ndarray]:
        """The fields for linear leaves and for reweighting, in a forest that has neither."""
        return {
            "term": np.zeros((leaves, 0), np.int32),
            "centre": np.zeros((leaves, 0)),
            "slope": np.zeros((leaves, 0, width)),
            "reweighted": np.zeros((0, 3), np.int32),
            "factor": np.zeros(0),
        }

    @classmethod
    def reweighting(cls, first: int, factors: np.ndarray) -> Self:
        """A part to `join`: after the last of the rounds from `first`, each gets its factor."""
        start = np.flatnonzero(np.diff(factors, prepend=np.nan))
        end, last = np.append(start[1:], len(factors)), np.full_like(start, len(factors) - 1)
        changes = first + np.column_stack([last, start, end])[factors[start] != 1]
        factor = factors[start][factors[start] != 1]
        return dataclasses.replace(cls.empty(), reweighted=changes.astype(np.int32), factor=factor)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        words = max(part.subset.shape[1] for part in parts)
        width = max(part.width for part in parts)
        slopes = max(part.term.shape[1] for part in parts)
        arrays = [vars(part.widened(words, width)._with_slopes(slopes)) for part in parts]
        return cls(**{name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]})

    @property
    def step(self) -> np.ndarray:
        return self.rate * self.rho

    @property
    def offsets(self) -> np.ndarray:
        """Tree t has splits offsets[t]…offsets[t+1], and leaves from offsets[t] + t."""
        return np.cumulative_sum(self.n_splits, dtype=np.int32, include_initial=True)

    @property
    def width(self) -> int:
        """The number of outputs that each tree adds to."""
        return self.value.shape[1]

    @property
    def has_linear_leaves(self) -> bool:
        return self.term.size > 0

    @property
    def round_of_tree(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.n_trees)), self.n_trees)

    @property
    def tree_of_leaf(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.n_splits)), self.n_splits + 1)

    def shrunk_values(self) -> np.ndarray:
        """What each leaf adds to the final scores, as [leaves, width]."""
        return self.coefficients()[self.tree_of_leaf, None] * self.value

    def levels_left(self, split: int, n_levels: int) -> np.ndarray:
        """Whether each level goes left at a categorical split."""
        bit = np.arange(1, n_levels + 1)
        return self.subset[split, bit // 32] >> bit % 32 & 1 == 1

    def apart_from_missing(self, split: int, n_levels: int) -> np.ndarray:
        """Whether a categorical split sends each level the other way from missing values."""
        return self.levels_left(split, n_levels) != self.missing_left[split]

    def words_for(self, schema: Schema) -> int:
        """The words that a subset needs for the levels of every category that is split on."""
        split_on = np.unique(self.feature[schema.categorical[self.feature]])
        return max((len(schema.levels[j]) // 32 + 1 for j in split_on), default=0)

    def first(self, rounds: int) -> Self:
        """The forest of that many rounds."""
        trees = self.n_trees[:rounds].sum()
        splits = self.offsets[trees]
        lengths = dict.fromkeys(vars(self), splits)
        lengths |= dict.fromkeys(("rate", "rho", "momentum", "n_trees"), rounds)
        lengths |= dict.fromkeys(("n_splits", "output"), trees)
        lengths |= dict.fromkeys(("value", "weight", "term", "centre", "slope"), splits + trees)
        lengths |= dict.fromkeys(("reweighted", "factor"), np.sum(self.reweighted[:, 0] < rounds))
        return type(self)(**{name: array[: lengths[name]] for name, array in vars(self).items()})

    def coefficients(self, rounds: int | None = None) -> np.ndarray:
        """What multiplies each tree in the scores after that many rounds, or all."""
        return np.repeat(self.round_coefficients(rounds), self.n_trees)

    def round_coefficients(self, rounds: int | None = None) -> np.ndarray:
        """What multiplies each round's learners in the scores after that many rounds, or all."""
        # A round's step counts once, and again in each later round that momentum carries it to.
        times = np.zeros(len(self.momentum))
        times[:rounds] = 1
        for r in np.flatnonzero(self.momentum[1:])[::-1]:
            times[r] += self.momentum[r + 1] * times[r + 1]
        counted = self.reweighted[:, 0] < (len(times) if rounds is None else rounds)
        for (_, first, end), factor in zip(
            self.reweighted[counted], self.factor[counted], strict=True
        ):
            times[first:end] *= factor
        return self.step * times

    def widened(self, words: int, width: int) -> Self:
        """With longer subsets and leaves. New levels go with missing values; new outputs get 0."""
        fill = np.where(self.missing_left, 2**32 - 1, 0).astype(np.uint32)[:, None]
        subset = np.hstack([self.subset, fill.repeat(words - self.subset.shape[1], axis=1)])
        if self.width == width:
            return dataclasses.replace(self, subset=subset)
        own = self.output[self.tree_of_leaf, None] == np.arange(width)
        value, slope, output = self.value * own, self.slope * own[:, None], 0 * self.output
        return dataclasses.replace(self, subset=subset, value=value, slope=slope, output=output)

    def _with_slopes(self, slopes: int) -> Self:
        if self.term.shape[1] == slopes:
            return self
        padding = (0, 0), (0, slopes - self.term.shape[1])
        return dataclasses.replace(
            self,
            term=np.pad(self.term, padding, constant_values=-1),
            centre=np.pad(self.centre, padding),
            slope=np.pad(self.slope, (*padding, (0, 0))),
        )
