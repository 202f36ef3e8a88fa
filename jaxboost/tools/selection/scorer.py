"""Scores any model alike: by the metric, or else by the mean of the loss."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import jax
import numpy as np

from jaxboost.core.objective import PyTree
from jaxboost.data.rows import Rows
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model, present
from jaxboost.objectives.arguments import loss_arguments
from jaxboost.objectives.binding import Binder, targets
from jaxboost.training.initialize import BoundLoss, initialize, new_runner
from jaxboost.training.metrics import Metric
from jaxboost.training.options import Options
from jaxboost.training.whole_round import mean_loss


class Scorer:
    """Scores models on held-out rows. A loss with `refresh` takes its args from `train`."""

    def __init__(
        self,
        loss: Loss,
        metric: Metric | None,
        rows: Rows,
        train: Rows,
        options: Mapping[str, object],
    ) -> None:
        self._loss, self._metric, self.rows, self._train = loss, metric, rows, train
        used = {name: options[name] for name in ("dtype", "init", "backend") if name in options}
        self._options = Options.of(used)
        self._dtype = np.dtype(self._options.dtype or train.dtype)

    def score(self, model: Model, rounds: int) -> float:
        rows, raw = self.rows, self._metric is None
        prediction = model.predict(
            rows.table, raw=raw, base_margin=rows.margin, n_estimators=rounds
        )
        return self._score(model, prediction)

    def curve(self, model: Model, earlier: int) -> np.ndarray:
        """The score after each round but the `earlier` ones."""
        rows, raw = self.rows, self._metric is None
        stages = model.staged_predict(rows.table, raw=raw, base_margin=rows.margin)
        later = itertools.islice(stages, earlier, None)
        return np.array([self._score(model, prediction) for prediction in later])

    def cost(self, model: Model, scores: np.ndarray) -> float:
        """Of raw scores that stand for this model's, turned so that lower is better."""
        if self._metric is None:
            return self._mean_loss(scores, model.loss_params)
        prediction = present(scores.reshape(len(scores), -1), model.link, model.dtype)
        return self._metric.sign * self._score(model, prediction)

    def _score(self, model: Model, prediction: np.ndarray) -> float:
        if self._metric is not None:
            return self._metric(self._y, prediction, self.rows.weight)
        return self._mean_loss(prediction, model.loss_params)

    def _mean_loss(self, scores: np.ndarray, loss_params: PyTree) -> float:
        """At these raw scores, and with a model's learnt parameters if it has any."""
        with jax.set_mesh(None), jax.enable_x64(True):
            bound = self._bound
            if self._loss.params is not None and loss_params is not None:
                learnt = dataclasses.replace(self._loss, params=loss_params)
                params, _ = loss_arguments(learnt, {}, self._dtype)
                bound = bound.with_arguments(params, bound.binder.args)
            on_device = bound.put_scores(scores.reshape(len(scores), -1))
            mean, _ = bound.run.once(mean_loss, bound.objective, on_device)
            return float(mean)

    @functools.cached_property
    def _y(self) -> PyTree:
        return targets(self._loss, self.rows, self._dtype)

    @functools.cached_property
    def _bound(self) -> BoundLoss:
        """The loss as `fit` validates with it. Only refreshed args need the search for f0."""
        loss, dtype, run = self._loss, self._dtype, new_runner(self._options.backend)
        if loss.refresh is None:
            params, args = loss_arguments(loss, {}, dtype)
            binder = Binder(loss, params, args, dtype, run.kernels)
        else:
            binder = initialize(loss, self._train, dtype, run, self._options.init).bound.binder
        return BoundLoss.of(binder, self.rows, run)
