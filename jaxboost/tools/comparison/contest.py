"""One split: tunes a method on the validation rows, then scores it once on the test rows."""

import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxboost.training.dataset import Dataset
from jaxboost.errors import TrainingError
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.comparison.candidates import Candidate
from jaxboost.tools.comparison.judge import Judge, Metric
from jaxboost.tools.comparison.result import Trial
from jaxboost.tools.comparison.source import BINNING_OPTIONS, Source
from jaxboost.tools.comparison.splits import Split
from jaxboost.training.fit import fit

_NO_STOPPING = {"early_stopping_rounds": None, "target_loss": None, "metric": None}


class Run(NamedTuple):
    candidate: Candidate
    model: Model
    curve: np.ndarray  # the validation score after each round
    seconds: float
    failure: str | None

    @property
    def best(self) -> tuple[float, int]:
        """The least validation score, and the rounds that first reach it."""
        curve = np.where(np.isnan(self.curve), np.inf, self.curve)
        return (curve.min(), int(curve.argmin()) + 1) if len(curve) else (np.inf, 0)


class Contest:
    def __init__(
        self,
        loss: Loss,
        metric: Metric | None,
        source: Source,
        split: Split,
        options: Mapping[str, Any],
        refit: bool,
    ) -> None:
        self._source, self._split, self._options, self._refit = source, split, options, refit
        self._train, valid, test = (source.dataset(part, options) for part in split)
        self._valid, self._test = (
            Judge(loss, metric, part, self._train, options) for part in (valid, test)
        )

    def warm_up(self, candidate: Candidate) -> None:
        """Compiles the fit, so that its seconds are those of boosting, and so that bad options show early."""
        self._fit(candidate, self._data(candidate), n_estimators=1, callbacks=(), **_NO_STOPPING)

    def run(self, candidate: Candidate) -> Run:
        data, judge = self._data(candidate), self._valid
        # A metric makes `fit` come back to the host every round, so it gets one only to stop early by.
        metric = judge.metric if candidate.options.get("early_stopping_rounds") else None
        began = time.perf_counter()
        model, failure = self._fit(candidate, data, metric=metric)
        seconds, earlier = time.perf_counter() - began, _earlier_rounds(candidate)
        if metric or (judge.metric is None and candidate.loss is judge.loss):
            curve = model.history.get("valid_metric" if metric else "valid_loss", np.zeros(0))[
                earlier:
            ]
        else:
            curve = judge.curve(model, earlier)
        return Run(candidate, model, curve, seconds, failure)

    def trial(self, runs: Iterable[Run]) -> Trial:
        """Ties go to the fewest rounds, and then to the first cell of the grid."""
        best, failures = None, []
        for run in runs:
            failures += [run.failure] if run.failure else []
            if best is None or (not len(run.curve), run.best) < (not len(best.curve), best.best):
                best = run
        assert best is not None
        rounds = best.best[1]
        score, failure = self._test_score(best, rounds) if rounds else (np.nan, None)
        return Trial(
            score,
            chosen=best.candidate.cell | {"n_estimators": rounds},
            curve=best.curve,
            seconds_per_round=best.seconds / max(1, len(best.curve)),
            failures=tuple(failures + ([failure] if failure else [])),
        )

    def _test_score(self, run: Run, rounds: int) -> tuple[float, str | None]:
        candidate, model, failure, earlier = (
            run.candidate,
            run.model,
            None,
            _earlier_rounds(run.candidate),
        )
        # A model holds its loss's parameters as of its last round only.
        if self._refit or (model.loss_params is not None and model.n_estimators > earlier + rounds):
            index = np.concatenate(self._split[: 2 if self._refit else 1])
            data = self._source.dataset(index, candidate.options)
            model, failure = self._fit(
                candidate, data, n_estimators=rounds, callbacks=(), **_NO_STOPPING
            )
        kept = min(model.n_estimators, earlier + rounds)
        return self._test.score(model, kept) if kept > earlier else np.nan, failure

    def _data(self, candidate: Candidate) -> Dataset:
        if all(candidate.options.get(name) is self._options.get(name) for name in BINNING_OPTIONS):
            return self._train
        return self._source.dataset(self._split.train, candidate.options)

    def _fit(self, candidate: Candidate, data: Dataset, **changes: Any) -> tuple[Model, str | None]:
        options = {
            name: value for name, value in candidate.options.items() if name not in BINNING_OPTIONS
        }
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "The training loss rose"
            )  # such a run loses on validation
            try:
                options |= {"eval_set": self._valid.held_out, "verbose": False, **changes}
                return fit(candidate.loss, data, **options), None
            except TrainingError as error:
                return error.model, str(error)


def _earlier_rounds(candidate: Candidate) -> int:
    start = candidate.options.get("init_model")
    return 0 if start is None else start.n_estimators
