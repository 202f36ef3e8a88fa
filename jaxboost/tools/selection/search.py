"""Trains `autofit`'s candidates on folds, and scores blends of them on the held-out rows."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jaxboost.data.rows import Rows
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.selection.data import SplittableData
from jaxboost.tools.selection.folds import FoldFits, FoldRows, bin_folds, fold_options
from jaxboost.tools.selection.scorer import Scorer
from jaxboost.tools.selection.splits import Fold
from jaxboost.tools.selection.target_statistics import TargetStatistics
from jaxboost.training.dataset import Dataset
from jaxboost.training.metrics import as_metrics


class Candidate(NamedTuple):
    options: dict[str, object]  # for `fit`; those that the user gave win over them
    target_statistics: bool = False


class Trained(NamedTuple):
    """A candidate on some folds."""

    candidate: Candidate
    models: list[Model]
    scores: list[np.ndarray]  # each model's raw scores on its held-out rows
    rounds: int  # kept
    converged: bool  # whether early stopping ended it
    valid_loss: float  # the mean over the folds


class Search:
    def __init__(
        self, loss: Loss, data: SplittableData, folds: list[Fold], given: Mapping[str, object]
    ) -> None:
        self.loss, self.data, self.folds, self.given = loss, data.for_loss(loss), folds, given
        self.options, self.schema = fold_options("autofit", given), data.schema(given)
        self.fixed = {*given, *data.binning}  # the names of the options that are not to be chosen
        self._metric = next(iter(as_metrics(self.options.metric, loss.link).values()), None)

    def train(
        self,
        candidate: Candidate,
        folds: Sequence[Fold],
        changes: Mapping[str, object],
        bar: tqdm,
        deadline: float,
    ) -> Trained:
        """`changes` win even over the options that the user gave."""
        given = {**candidate.options, **self.given, **changes}
        options = fold_options("autofit", given)
        parts = [FoldRows(self.data.take(x.train), self.data.take(x.test)) for x in folds]
        statistics = []
        if candidate.target_statistics:
            statistics = [TargetStatistics(self.loss, x.train, self.schema, options) for x in parts]
            encoded = zip(statistics, parts, strict=True)
            inputs = [FoldRows(own.train, own.encode(part.test)) for own, part in encoded]
            binned = bin_folds(inputs, statistics[0].matrix_schema, self.data.max_bins(given))
        else:
            binned = bin_folds(parts, self.schema, self.data.max_bins(given))
        fits = FoldFits(self.loss, binned, options)
        fits.run(bar, deadline)
        models = fits.models()
        if statistics:
            models = [own.decode(model) for own, model in zip(statistics, models, strict=True)]
        scores = [raw_scores(model, part.test) for model, part in zip(models, parts, strict=True)]
        loss = float(fits.losses().mean())
        return Trained(candidate, models, scores, fits.best, fits.stopped_early, loss)

    def cost(self, members: Sequence[Trained], weights: np.ndarray, n_folds: int) -> float:
        """Of a blend, on the first so many folds' held-out rows. Lower is better."""
        heaviest = members[int(weights.argmax())]
        costs = []
        for k in range(n_folds):
            scores = np.average([member.scores[k] for member in members], 0, weights)
            costs.append(self._scorers[k].cost(heaviest.models[k], scores))
        return float(np.mean(costs))

    def cost_of_model(self, model: Model, n_folds: int) -> float:
        """The same for one model, on every one of those folds."""
        scorers = self._scorers[:n_folds]
        return float(np.mean([own.cost(model, raw_scores(model, own.rows)) for own in scorers]))

    @functools.cached_property
    def sample(self) -> Dataset:
        """Some of the rows, whose bins show what a tree will cost."""
        return self.data.dataset(self.folds[0].test, self.given, self.schema)

    @functools.cached_property
    def _scorers(self) -> list[Scorer]:
        take = self.data.take
        return [
            Scorer(self.loss, self._metric, take(fold.test), take(fold.train), self.given)
            for fold in self.folds
        ]


def raw_scores(model: Model, rows: Rows) -> np.ndarray:
    return model.predict(rows.table, raw=True, base_margin=rows.margin)
