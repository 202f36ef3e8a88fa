"""One split: tunes a method on the validation rows, then scores it once on the test rows."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxboost.errors import TrainingError
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.comparison.candidates import Candidate
from jaxboost.tools.comparison.result import Trial
from jaxboost.tools.selection.data import BINNING_OPTIONS, SplittableData
from jaxboost.tools.selection.scorer import Scorer
from jaxboost.tools.selection.splits import Split
from jaxboost.training.dataset import Dataset
from jaxboost.training.fit import train
from jaxboost.training.metrics import Metric

NO_STOPPING = {"early_stopping_rounds": None, "target_loss": None, "metric": None, "callbacks": ()}


class Fitted(NamedTuple):
    model: Model
    seconds: float  # of the rounds, without tracing or compiling
    failure: str | None


class Run(NamedTuple):
    candidate: Candidate
    fitted: Fitted
    curve: np.ndarray  # the validation score after each round


class Rank(NamedTuple):
    """Runs are ordered by these fields, and the least is the best."""

    no_rounds: bool
    cost: float  # the best validation score, negated if higher is better
    rounds: int  # that first reach it


class SplitEvaluation:
    def __init__(
        self,
        loss: Loss,
        metric: Metric | None,
        data: SplittableData,
        split: Split,
        options: Mapping[str, object],
        refit: bool,
    ) -> None:
        self._loss, self._metric = loss, metric
        self._data, self._split, self._options, self._refit = data, split, options, refit
        self._train, self._valid, test = (data.dataset(part, options) for part in split)
        self._valid_scorer = Scorer(loss, metric, self._valid.rows, self._train.rows, options)
        self._test_scorer = Scorer(loss, metric, test.rows, self._train.rows, options)

    def run(self, candidate: Candidate) -> Run:
        # A metric makes `fit` wait for every round, so it gets one only to stop early by.
        metric = self._metric if candidate.options.get("early_stopping_rounds") else None
        fitted = self._fit(candidate, self._training_data(candidate), {"metric": metric})
        history, earlier = fitted.model.history, candidate.earlier_rounds
        if metric is not None:
            curve = history.get("valid_metric", np.zeros(0))[earlier:]
        elif self._metric is None and candidate.loss is self._loss:
            curve = history.get("valid_loss", np.zeros(0))[earlier:]
        else:
            curve = self._valid_scorer.curve(fitted.model, earlier)
        return Run(candidate, fitted, curve)

    def trial(self, runs: Iterable[Run]) -> Trial:
        """Ties go to the fewest rounds, and then to the first cell of the grid."""
        best, failures = None, []
        for run in runs:
            failures.append(run.fitted.failure)
            if best is None or self._rank(run) < self._rank(best):
                best = run
        assert best is not None
        rounds, score = self._rank(best).rounds, np.nan
        if rounds:
            score, failure = self._test_score(best, rounds)
            failures.append(failure)
        return Trial(
            score,
            chosen=best.candidate.cell | {"n_estimators": rounds},
            curve=best.curve,
            seconds_per_round=best.fitted.seconds / max(1, len(best.curve)),
            failures=tuple(failure for failure in failures if failure),
        )

    def _rank(self, run: Run) -> Rank:
        if not len(run.curve):
            return Rank(True, np.inf, 0)
        sign = 1 if self._metric is None else self._metric.sign
        costs = np.where(np.isnan(run.curve), np.inf, sign * run.curve)
        return Rank(False, costs.min(), int(costs.argmin()) + 1)

    def _test_score(self, run: Run, rounds: int) -> tuple[float, str | None]:
        candidate, model, failure = run.candidate, run.fitted.model, None
        earlier = candidate.earlier_rounds
        # A model holds its loss's parameters as of its last round only.
        has_later_params = model.loss_params is not None and model.n_estimators > earlier + rounds
        if self._refit or has_later_params:
            index = self._split.train
            if self._refit:
                index = np.concatenate([index, self._split.valid])
            data = self._data.dataset(index, candidate.options)
            model, _, failure = self._fit(candidate, data, NO_STOPPING | {"n_estimators": rounds})
        kept = min(model.n_estimators, earlier + rounds)
        score = self._test_scorer.score(model, kept) if kept > earlier else np.nan
        return score, failure

    def _training_data(self, candidate: Candidate) -> Dataset:
        if all(candidate.options.get(name) is self._options.get(name) for name in BINNING_OPTIONS):
            return self._train
        return self._data.dataset(self._split.train, candidate.options)

    def _fit(self, candidate: Candidate, data: Dataset, changes: Mapping[str, object]) -> Fitted:
        options = {name: x for name, x in candidate.options.items() if name not in BINNING_OPTIONS}
        options |= {"eval_set": self._valid, "verbose": False, **changes}
        seconds: list[float] = []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The training loss rose")  # it loses on validation
            try:
                model = train(candidate.loss, data, None, options, report_seconds=seconds.append)
            except TrainingError as error:
                return Fitted(error.model, sum(seconds), str(error))
        return Fitted(model, sum(seconds), None)
