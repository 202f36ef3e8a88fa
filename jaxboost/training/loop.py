"""The loop over rounds, and every reason to stop it."""

import functools
import sys
import warnings
from collections.abc import Iterator

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxboost.core.objective import PyTree
from jaxboost.errors import TrainingError
from jaxboost.model.model import Model, present
from jaxboost.objectives.binding import targets
from jaxboost.training.checkpoint import Checkpoint, CheckpointFiles
from jaxboost.training.history import Info, Record
from jaxboost.training.metrics import Metric, as_metric, runs_against
from jaxboost.training.options import Options
from jaxboost.training.setup import Setup


class Loop:
    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup, self._options, self._history = setup, options, setup.history
        self._devices = setup.rounds.run.devices
        self._earlier = setup.model.n_estimators
        self._metric = None if options.metric is None else as_metric(options.metric)
        self._callbacks = [x for x in options.callbacks if not isinstance(x, Checkpoint)]
        checkpoints = [x for x in options.callbacks if isinstance(x, Checkpoint)]
        if len(checkpoints) > 1:
            raise ValueError(
                "callbacks holds more than one Checkpoint, and a fit can resume from only one."
            )
        self._files = CheckpointFiles(checkpoints[0], setup, options) if checkpoints else None
        # A new model keeps at least one round, but an `init_model` may be better than all.
        self._best, self._best_score = (0, self._first_score()) if self._earlier else (1, np.inf)

    def run(self) -> Model:
        options = self._options
        if options.rules.needs_curvature and not self._setup.curved:
            raise self._failure(0, "h is 0 in every row, so the loss has no Newton step")
        rounds = self._run_rounds() if options.n_estimators else 0
        self._warn_if_the_loss_rose(rounds)
        if not (options.early_stopping_rounds and rounds):
            return self._history.model(rounds, rounds)
        self._check_early_stop(rounds)
        return self._history.model(self._best, rounds)

    def _run_rounds(self) -> int:
        if self._files:
            self._resume(self._files)
        with self._progress_bar() as bar:
            for record, factors, rate in self._records():
                self._check(record)
                self._history.add(record, rate, factors)
                if self._stops():
                    return len(self._history)
                if self._files and len(self._history) % self._files.every == 0:
                    self._files.write()
                if not bar.disable:
                    logs = self._history.logs
                    bar.set_postfix(
                        {key: logs[key][-1] for key in logs if "_loss" in key}, refresh=False
                    )
                    bar.update()
        return self._options.n_estimators

    def _records(self) -> Iterator[tuple[Record, np.ndarray | None, float]]:
        """Each round's record, factors and rate. Where it can, it keeps one round ahead."""
        # A metric and a checkpoint read the scores after each round, and a schedule may follow a
        # callback. Processes must not talk while a round is under way.
        in_step = self._metric or self._options.callbacks or self._devices.n_processes > 1
        started: list[tuple[Record, np.ndarray | None, float]] = []
        for r in range(len(self._history), self._options.n_estimators):
            rate = self._options.rate(self._earlier + r)
            with jax.enable_x64(True):  # only here, and not around the user's callbacks
                started.append((*self._setup.rounds.next(rate), rate))
            if in_step or len(started) > 1:
                record, factors, rate = started.pop(0)
                yield self._devices.get_shared(record), factors, rate
        for record, factors, rate in started:
            yield self._devices.get_shared(record), factors, rate

    def _resume(self, files: CheckpointFiles) -> None:
        with jax.enable_x64(True):
            files.resume()
        if self._metric and len(self._history):
            logged, now = self._history.logs["valid_metric"][-1], self._evaluate(self._metric)
            if not np.isclose(now, logged, rtol=1e-5, atol=0, equal_nan=True):
                raise files.error("it is of a fit that differs in its metric")
        for r in range(min(len(self._history), self._options.n_estimators)):
            self._note_best(r + 1)

    def _check(self, record: Record) -> None:
        if record.log.rho and not np.isfinite(record.log.values).all():
            cause = "a leaf is not finite: H + λ is not positive, or g or h is NaN or infinite"
            raise self._failure(len(self._history), cause)
        if not np.isfinite(record.log.train_loss):
            cause = "the step diverged: a score or the training loss is not finite"
            raise self._failure(len(self._history), cause)

    def _failure(self, completed: int, cause: str) -> TrainingError:
        return TrainingError(
            f'method="{self._options.rules.name}" failed in round {self._earlier + completed + 1}: '
            f'{cause}. Use method="auto", which is safe for any loss. The rounds completed are in '
            "this error's .model.",
            self._history.model(completed, completed),
        )

    def _stops(self) -> bool:
        options, logs, rounds = self._options, self._history.logs, len(self._history)
        if self._metric:
            logs.setdefault("valid_metric", []).append(self._evaluate(self._metric))
        self._note_best(rounds)
        answers = [
            callback(Info(self._history, rounds, self._earlier)) for callback in self._callbacks
        ]
        stops = any(map(_is_true, answers))
        stops |= rounds - self._best >= (options.early_stopping_rounds or np.inf)
        stops |= options.target_loss is not None and logs["train_loss"][-1] <= options.target_loss
        return bool(self._devices.concatenate(np.array([stops])).any())  # all processes or none

    def _first_score(self) -> float:
        if not self._options.early_stopping_rounds:
            return np.inf
        score = (
            self._metric.sign * self._evaluate(self._metric)
            if self._metric
            else self._setup.valid_loss
        )
        return np.inf if np.isnan(score) else score

    def _score(self, rounds: int) -> float:
        """What early stopping minimises, after so many rounds."""
        if self._metric:
            return self._metric.sign * float(self._history.logs["valid_metric"][rounds - 1])
        return float(self._history.logs["valid_loss"][rounds - 1])

    def _note_best(self, rounds: int) -> None:
        if self._options.early_stopping_rounds and self._score(rounds) < self._best_score:
            self._best, self._best_score = rounds, self._score(rounds)

    def _check_early_stop(self, rounds: int) -> None:
        """A score that is NaN, or that is read the wrong way round, would pass for overfitting."""
        valid, carried = self._setup.valid, self._setup.rounds.carried.valid
        assert valid is not None and carried is not None
        scores = np.array([self._score(r + 1) for r in range(rounds)])
        if self._best < rounds and not np.isfinite(scores[self._best :]).any():
            what = f"metric {self._metric.name!r}" if self._metric else "loss"
            where = "" if self._metric else f" in {valid.describe_bad_row(carried.losses)}"
            first = self._earlier + int(np.flatnonzero(np.isfinite(scores)).max(initial=-1)) + 2
            raise TrainingError(
                f"From round {first} on, the validation {what} is NaN or infinite{where}, so early "
                "stopping cannot find the best round. Keep scores in its domain with a link, such "
                "as jnp.exp(f). The best model until then is in this error's .model.",
                self._history.model(self._best, rounds),
            )
        losses = np.array(self._history.logs["valid_loss"][:rounds])
        if self._metric and runs_against(scores, losses):
            better = "higher" if self._metric.greater_is_better else "lower"
            warnings.warn(
                f"The metric {self._metric.name!r} got worse while the validation loss fell, so "
                f"early stopping kept only {self._best} round(s). It was read as better when "
                f"{better}; if not, pass metric=jb.Metric(fn, greater_is_better="
                f"{not self._metric.greater_is_better}).",
                RuntimeWarning,
                stacklevel=5,
            )

    def _warn_if_the_loss_rose(self, rounds: int) -> None:
        start = self._setup.train_loss
        end = self._history.logs["train_loss"][rounds - 1] if rounds else start
        if end > start + 16 * np.finfo(self._setup.model.dtype).eps * abs(start):
            warnings.warn(
                f"The training loss rose from {start:.6g} to {end:.6g}. Try a smaller "
                'learning_rate, or method="auto" without row sampling, which never raises it.',
                RuntimeWarning,
                stacklevel=5,
            )

    def _evaluate(self, metric: Metric) -> float:
        """A metric need not be a mean, so it gets the validation rows of every process."""
        valid, carried, model = (
            self._setup.valid,
            self._setup.rounds.carried.valid,
            self._setup.model,
        )
        assert valid is not None and carried is not None
        scores = self._devices.concatenate(
            valid.partition.join(self._devices.get(carried.scores)).T
        )
        y, weight = self._valid_targets
        value = metric(y, present(scores.copy(), model.link, model.dtype), weight)
        return float(self._devices.concatenate(np.array([value]))[0])

    @functools.cached_property
    def _valid_targets(self) -> tuple[PyTree, np.ndarray | None]:
        valid = self._setup.valid
        assert valid is not None
        y = targets(valid.binder.loss, valid.rows, valid.binder.dtype)
        return jax.tree.map(self._devices.concatenate, (y, valid.rows.weight))

    def _progress_bar(self) -> tqdm:
        verbose = self._options.verbose
        shown = (is_watched() if verbose is None else verbose) and self._devices.process_index == 0
        total, done = self._options.n_estimators, len(self._history)
        return tqdm(
            total=total, initial=done, unit="round", disable=not shown, delay=0 if verbose else 2
        )


def is_watched() -> bool:
    """Whether a person is likely to see a progress bar."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _is_true(answer: object) -> bool:
    """A callback may happen to return a number or an array, which is no request to stop."""
    is_flag = isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array)
    return is_flag and np.shape(answer) == () and np.asarray(answer).dtype == bool and bool(answer)
