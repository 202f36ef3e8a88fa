"""The loop over rounds, and every reason to stop it."""

import dataclasses
import functools
import sys
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxboost.core.objective import PyTree
from jaxboost.errors import TrainingError
from jaxboost.model.model import Model, present
from jaxboost.objectives.binding import targets
from jaxboost.training.bursts import FIRST_BURST, next_burst
from jaxboost.training.checkpoint import Checkpoint, CheckpointFiles
from jaxboost.training.devices import devices_for
from jaxboost.training.history import Info, Record
from jaxboost.training.initialize import BoundLoss
from jaxboost.training.metrics import as_metrics, runs_against
from jaxboost.training.options import Options
from jaxboost.training.setup import Setup
from jaxboost.training.whole_round import ValidScores


@dataclasses.dataclass
class EarlyStopping:
    """Tracks the earliest round with the lowest score."""

    patience: int | None
    best: int = 1  # a new model keeps at least one round
    best_score: float = np.inf

    def note(self, rounds: int, score: float) -> None:
        if score < self.best_score:
            self.best, self.best_score = rounds, score

    def stops(self, rounds: int) -> bool:
        return self.patience is not None and rounds - self.best >= self.patience


class Outcome(NamedTuple):
    """Of one round."""

    record: Record
    factors: np.ndarray | None  # of a `reweight` rule
    rate: float
    valid: dict[str, ValidScores]  # which the next round uses up, unless a metric needs them


class Loop:
    """`run` gives a fit's model. With `steps`, a caller can drive several fits side by side."""

    def __init__(self, setup: Setup, options: Options) -> None:
        self._setup, self._options, self._history = setup, options, setup.history
        self._devices = setup.rounds.run.devices
        self._earlier = setup.model.n_estimators
        self._metrics = as_metrics(options.metric, setup.model.link)
        _check_history_keys(list(setup.valid), list(self._metrics))
        # The first validation set, and the first metric, drive early stopping.
        self._first_set = next(iter(setup.valid), "")
        self.metric = next(iter(self._metrics.values()), None)
        self.score_key = f"{self._first_set}_{next(iter(self._metrics), 'loss')}"
        self._callbacks = [x for x in options.callbacks if not isinstance(x, Checkpoint)]
        checkpoints = [x for x in options.callbacks if isinstance(x, Checkpoint)]
        if len(checkpoints) > 1:
            raise ValueError(
                "callbacks holds more than one Checkpoint, and a fit can resume from only one."
            )
        self._files = CheckpointFiles(checkpoints[0], setup, options) if checkpoints else None
        self._stopping = EarlyStopping(options.early_stopping_rounds)
        if self._earlier and options.early_stopping_rounds:  # an init_model may be better than all
            self._stopping.best, self._stopping.best_score = 0, self.first_score()

    def run(self) -> Model:
        options, rounds = self._options, 0
        if self._files and options.n_estimators:
            self._resume(self._files)
            rounds = min(len(self._history), options.n_estimators)
        with progress_bar(options, options.n_estimators, "round", rounds) as bar:
            for rounds in self.steps():
                if not bar.disable:
                    logs = self._history.logs
                    losses = {key: logs[key][-1] for key in logs if key.endswith("_loss")}
                    bar.set_postfix(losses, refresh=False)
                    bar.update(rounds - bar.n)
        self._warn_if_the_loss_rose(rounds)
        if not (options.early_stopping_rounds and rounds):
            return self._history.model(rounds, rounds)
        self.check_early_stop(self._stopping.best, rounds)
        return self._history.model(self._stopping.best, rounds)

    def steps(self) -> Iterator[int]:
        """Runs the rounds until there is a reason to stop, and yields their count after each."""
        if self._options.rules.needs_curvature and not self._setup.curved:
            raise self._failure(0, "h is 0 in every row, so the loss has no Newton step")
        outcomes = self._in_bursts() if self._setup.rounds.runs_bursts else self._one_by_one()
        for record, factors, rate, valid in outcomes:
            self._check(record)
            self._history.add(record, rate, factors)
            for key, value in self._metric_values(valid).items():
                self._history.logs.setdefault(key, []).append(value)
            rounds, stops = len(self._history), self._stops()
            if self._files and not stops and rounds % self._files.every == 0:
                self._files.write()
            yield rounds
            if stops:
                return

    def score(self, rounds: int) -> float:
        """What early stopping minimises, after so many rounds."""
        sign = self.metric.sign if self.metric else 1
        return sign * float(self._history.logs[self.score_key][rounds - 1])

    def first_score(self) -> float:
        """The same before the first round, which is when to call it."""
        score = self._setup.valid_losses[self._first_set]
        if self.metric:
            score = self.metric.sign * self._metric_values(self._valid_now)[self.score_key]
        return np.inf if np.isnan(score) else score

    def _one_by_one(self) -> Iterator[Outcome]:
        """Where it can, it keeps one round ahead, so that the host's work hides behind that."""
        # A checkpoint reads the scores after each round, and a schedule may follow a callback.
        # Processes must not talk while a round is under way.
        in_step = self._options.callbacks or self._devices.n_processes > 1
        started: list[Outcome] = []
        for r in range(len(self._history), self._options.n_estimators):
            rate = self._options.rate(self._earlier + r)
            with jax.enable_x64(True):  # only here, and not around the user's callbacks
                record, factors = self._setup.rounds.next(rate)
            started.append(Outcome(record, factors, rate, self._valid_now))
            if in_step or len(started) > 1:
                yield self._fetched(started.pop(0))
        yield from map(self._fetched, started)

    def _fetched(self, started: Outcome) -> Outcome:
        return started._replace(record=self._devices.get_shared(started.record))

    def _in_bursts(self) -> Iterator[Outcome]:
        options, stopping, wanted = self._options, self._stopping, FIRST_BURST
        while (done := len(self._history)) < options.n_estimators:
            if options.callbacks or self._metrics:  # these see the scores after each round
                wanted = 1
            elif stopping.patience:
                wanted = min(wanted, max(1, stopping.best + stopping.patience - done))
            rounds = range(done, min(done + wanted, options.n_estimators))
            rates, began = [options.rate(self._earlier + r) for r in rounds], time.perf_counter()
            with jax.enable_x64(True):
                records = self._setup.rounds.burst(rates)
            wanted = next_burst(len(records), time.perf_counter() - began)
            for record, rate in zip(records, rates, strict=False):
                yield Outcome(record, None, rate, self._valid_now)

    def _resume(self, files: CheckpointFiles) -> None:
        with jax.enable_x64(True):
            files.resume()
        for key, now in self._metric_values(self._valid_now).items() if len(self._history) else ():
            logged = self._history.logs.get(key, [np.inf])[-1]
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
        self._note_best(rounds)
        answers = [
            callback(Info(self._history, rounds, self._earlier)) for callback in self._callbacks
        ]
        stops = any(map(_is_true, answers))
        stops |= self._stopping.stops(rounds)
        if options.target_loss is not None:
            stops |= float(logs["train_loss"][-1]) <= options.target_loss
        return bool(self._devices.concatenate(np.array([stops])).any())  # all processes or none

    def _note_best(self, rounds: int) -> None:
        if self._options.early_stopping_rounds:
            self._stopping.note(rounds, self.score(rounds))

    def check_early_stop(self, best: int, rounds: int) -> None:
        """A score that is NaN, or that is read the wrong way round, would pass for overfitting."""
        name, metric = self._first_set, self.metric
        valid, carried = self._setup.valid[name], self._valid_now[name]
        scores = np.array([self.score(r + 1) for r in range(rounds)])
        if best < rounds and not np.isfinite(scores[best:]).any():
            what = f"metric {metric.name!r}" if metric else "loss"
            where = "" if metric else f" in {valid.describe_bad_row(carried.losses)}"
            first = self._earlier + int(np.flatnonzero(np.isfinite(scores)).max(initial=-1)) + 2
            raise TrainingError(
                f"From round {first} on, the validation {what} is NaN or infinite{where}, so early "
                "stopping cannot find the best round. Keep scores in its domain with a link, such "
                "as jnp.exp(f). The best model until then is in this error's .model.",
                self._history.model(best, rounds),
            )
        losses = np.array(self._history.logs[f"{name}_loss"][:rounds])
        if metric and runs_against(scores, losses):
            better = "higher" if metric.greater_is_better else "lower"
            warnings.warn(
                f"The metric {metric.name!r} got worse while the validation loss fell, so "
                f"early stopping kept only {best} round(s). It was read as better when "
                f"{better}; if not, pass metric=jb.Metric(fn, greater_is_better="
                f"{not metric.greater_is_better}).",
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

    @property
    def _valid_now(self) -> dict[str, ValidScores]:
        return self._setup.rounds.carried.valid

    def _metric_values(self, valid_scores: dict[str, ValidScores]) -> dict[str, float]:
        """A metric need not be a mean, so it gets the validation rows of every process."""
        model, devices, values = self._setup.model, self._devices, {}
        for set_name, valid in self._setup.valid.items() if self._metrics else ():
            own = devices.get(valid_scores[set_name].scores)
            scores = devices.concatenate(valid.partition.join(own).T)
            y, weight = self._valid_targets[set_name]
            for name, metric in self._metrics.items():
                value = metric(y, present(scores.copy(), model.link, model.dtype), weight)
                values[f"{set_name}_{name}"] = float(devices.concatenate(np.array([value]))[0])
        return values

    @functools.cached_property
    def _valid_targets(self) -> dict[str, tuple[PyTree, np.ndarray | None]]:
        def of_set(valid: BoundLoss) -> tuple[PyTree, np.ndarray | None]:
            y = targets(valid.binder.loss, valid.rows, valid.binder.dtype)
            return jax.tree.map(self._devices.concatenate, (y, valid.rows.weight))

        return {name: of_set(valid) for name, valid in self._setup.valid.items()}


def _check_history_keys(sets: list[str], metrics: list[str]) -> None:
    keys = [f"{name}_{kind}" for name in sets for kind in ("loss", *metrics)]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(
            f"The names in eval_set and metric give history[{repeated[0]!r}] two meanings. Rename "
            "one of them."
        )


def progress_bar(options: Options, total: int | None, unit: str, done: int = 0) -> tqdm:
    """Unless `verbose` says otherwise, it appears after two seconds where someone is watching."""
    verbose, is_first = options.verbose, devices_for(options.mesh).process_index == 0
    shown = (is_watched() if verbose is None else verbose) and is_first
    return tqdm(total=total, initial=done, unit=unit, disable=not shown, delay=0 if verbose else 2)


def is_watched() -> bool:
    """Whether a person is likely to see a progress bar."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _is_true(answer: object) -> bool:
    """A callback may happen to return a number or an array, which is no request to stop."""
    if not isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array):
        return False
    return np.shape(answer) == () and np.asarray(answer).dtype == bool and bool(answer)
