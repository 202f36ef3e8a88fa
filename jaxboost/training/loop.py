"""The loop over rounds, and every reason to stop it."""

import dataclasses
import functools
import sys
import time
import warnings
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxboost.errors import TrainingError
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model, present
from jaxboost.objectives.binding import targets
from jaxboost.sharding.peers import digest
from jaxboost.training.checkpoint import Archive, Checkpoint
from jaxboost.training.driver import compile_rounds
from jaxboost.training.ledger import Ledger
from jaxboost.training.options import Options
from jaxboost.training.round import Record
from jaxboost.training.setup import Setup

_CALL_SECONDS = 1.5  # of rounds in one compiled call, so that Ctrl-C and the progress bar keep up
_RECORD_NUMBERS = 2**16  # leaves' worth of records that one call may return


class Info:
    """What a callback sees after a round."""

    def __init__(self, ledger: Ledger, rounds: int, earlier: int) -> None:
        self._ledger, self._rounds = ledger, rounds
        self.round = earlier + rounds
        """The rounds completed so far."""

    @functools.cached_property
    def history(self) -> dict[str, np.ndarray]:
        return self._ledger.history(self._rounds)

    @functools.cached_property
    def model(self) -> Model:
        return self._ledger.model(self._rounds, self._rounds)


class Loop:
    def __init__(self, loss: Loss, setup: Setup, options: Options) -> None:
        self._loss, self._setup, self._options, self._peers = loss, setup, options, setup.deal.peers
        self._ledger, self._state = Ledger(setup.model, setup.data.edges), setup.state
        self._earlier = setup.model.n_estimators
        self._best, self._best_score = 0, np.inf
        self._callbacks = [
            callback for callback in options.callbacks if not isinstance(callback, Checkpoint)
        ]
        self._watched = any(self._peers.poll(bool(self._callbacks)))
        checkpoints = [
            callback for callback in options.callbacks if isinstance(callback, Checkpoint)
        ]
        if len(checkpoints) > 1:
            raise ValueError(
                "callbacks holds more than one Checkpoint, and a fit can resume from only one."
            )
        self._peers.agree(
            "Checkpoint interval", [int(checkpoint.every) for checkpoint in checkpoints]
        )
        self._archive = Archive(checkpoints[0], setup, options) if checkpoints else None

    def run(self) -> Model:
        if self._setup.plan.method.needs_curvature and not self._setup.curved:
            raise self._failure(0, "h is 0 in every row, so the loss has no Newton step")
        run = self._run_rounds() if self._options.n_estimators else 0
        start, end = self._setup.loss, self._ledger.logs["train_loss"][run - 1] if run else -np.inf
        if end > start + 16 * np.finfo(self._setup.model.dtype).eps * abs(start):
            warnings.warn(
                f"The training loss rose from {start:.6g} to {end:.6g}. Try a smaller learning_rate, or "
                'method="auto" without row sampling, which never raises it.',
                RuntimeWarning,
                stacklevel=3,
            )
        return self._ledger.model(self._best if self._options.early_stopping_rounds else run, run)

    def _run_rounds(self) -> int:
        setup, options, ledger = self._setup, self._options, self._ledger
        if self._archive:
            self._resume(self._archive)
        rates = np.zeros(
            np.clip(_RECORD_NUMBERS // (setup.problem.learner.size * self._loss.n_outputs), 1, 64)
        )
        with jax.enable_x64(True):
            rounds = compile_rounds(
                setup.plan, setup.problem, self._state, rates, setup.deal.shards
            )
        affordable = 1
        with self._progress_bar() as bar:
            while (done := len(ledger)) < options.n_estimators:
                n = self._next_rounds(done, min(affordable, len(rates)))
                rates[:n] = [options.rate(self._earlier + done + r) for r in range(n)]
                self._peers.agree("learning_rate", rates[:n].tolist())
                began = time.perf_counter()
                with jax.enable_x64(True):  # not round the user's callbacks and metric
                    self._state, table = rounds(
                        setup.problem, self._state, rates.copy(), np.int32(n)
                    )
                records = dataclasses.replace(table, rows=self._one_copy(table.rows))[:n]
                affordable = max(1, int(_CALL_SECONDS * n / (time.perf_counter() - began)))
                ledger.add(records, rates[:n])
                for r in range(n):
                    self._check(records, r, done + r)
                    if self._stops_after(done + r + 1):
                        return done + r + 1
                if self._archive and len(ledger) % self._archive.every == 0:
                    self._archive.write(ledger, self._state)
                bar.set_postfix(
                    {key: log[-1] for key, log in ledger.logs.items() if "_loss" in key},
                    refresh=False,
                )
                bar.update(n)
        return options.n_estimators

    def _resume(self, archive: Archive) -> None:
        with jax.enable_x64(True):
            self._state = archive.resume(self._ledger, self._state)
        if (metric := self._options.metric) and len(self._ledger):
            logged = self._ledger.logs["valid_metric"][-1]
            if not np.isclose(self._metric(metric), logged, rtol=1e-5, atol=0, equal_nan=True):
                raise archive.refusal("it is of a fit that differs in its metric")
        for r in range(min(len(self._ledger), self._options.n_estimators)):
            self._note_best(r + 1)

    def _next_rounds(self, done: int, affordable: int) -> int:
        """How many rounds can run before anything on the host needs to see one."""
        options = self._options
        n = 1 if self._watched or options.metric else min(affordable, options.n_estimators - done)
        if options.early_stopping_rounds:
            n = min(n, self._best + options.early_stopping_rounds - done)
        if self._archive:
            n = min(n, self._archive.every - done % self._archive.every)
        return min(self._peers.poll(int(n)))

    def _one_copy(self, records: jax.Array) -> np.ndarray:
        """Every shard has made the records for itself, and all must agree."""
        copies = self._setup.deal.shards.parts(records.block_until_ready())
        if self._options.mesh is not None:
            digests = self._peers.poll([digest(copy) for copy in copies])
            if len(set().union(*digests)) > 1:
                raise ValueError(
                    "The shards came to different trees. A method's rules must be the same in every process, and "
                    "must sum over rows with round.sum, round.mean or leaves.sum, where jnp.sum sees one shard."
                )
        return copies[0]

    def _check(self, records: Record, r: int, completed: int) -> None:
        if records.history["rho"][r] and not np.isfinite(records.grown.values[r]).all():
            raise self._failure(
                completed,
                "a leaf is not finite: its curvature H + λ is not positive, or g or h is NaN or infinite",
            )
        if not np.isfinite(records.history["train_loss"][r]):
            raise self._failure(
                completed, "the step diverged: a score or the training loss is not finite"
            )

    def _failure(self, completed: int, cause: str) -> TrainingError:
        return TrainingError(
            f'method="{self._setup.plan.method.name}" failed in round {self._earlier + completed + 1}: {cause}. '
            'Use method="auto", which is safe for any loss. The rounds completed are in this error\'s .model.',
            self._ledger.model(completed, completed),
        )

    def _stops_after(self, rounds: int) -> bool:
        options, logs = self._options, self._ledger.logs
        if options.metric:
            logs.setdefault("valid_metric", []).append(self._metric(options.metric))
        self._note_best(rounds)
        answers = [
            callback(Info(self._ledger, rounds, self._earlier)) for callback in self._callbacks
        ]
        asked = any(
            isinstance(answer, bool | np.bool_ | jax.Array) and answer for answer in answers
        )
        return (
            (self._watched and any(self._peers.poll(asked)))
            or rounds - self._best >= (options.early_stopping_rounds or np.inf)
            or (
                options.target_loss is not None
                and logs["train_loss"][rounds - 1] <= options.target_loss
            )
        )

    def _note_best(self, rounds: int) -> None:
        if self._options.early_stopping_rounds:
            score = self._ledger.logs["valid_metric" if self._options.metric else "valid_loss"][
                rounds - 1
            ]
            if score < self._best_score or not self._best:
                self._best, self._best_score = rounds, score if score == score else np.inf

    def _metric(self, metric: Any) -> float:
        """A metric need not be a mean, so it gets the validation rows of every process."""
        deal, model, valid = self._setup.valid_deal, self._setup.model, self._state.valid
        assert deal is not None and valid is not None
        prediction = present(self._everyones(deal.get(valid.now, 1).T), model.link, model.dtype)
        y, weights = self._valid_targets
        return self._peers.poll(float(metric(y, prediction, **weights)))[0]

    @functools.cached_property
    def _valid_targets(self) -> tuple[Any, dict[str, np.ndarray]]:
        rows = self._setup.valid
        assert rows is not None
        weights = {} if rows.weight is None else {"sample_weight": rows.weight}
        return jax.tree.map(
            self._everyones, (targets(self._loss, rows, self._setup.model.dtype), weights)
        )

    def _everyones(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(self._peers.gather(rows))

    def _progress_bar(self) -> tqdm:
        verbose = self._options.verbose
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        shown = (watched if verbose is None else verbose) and self._peers.index == 0
        total, done = self._options.n_estimators, len(self._ledger)
        return tqdm(
            total=total, initial=done, unit="round", disable=not shown, delay=0 if verbose else 2
        )
