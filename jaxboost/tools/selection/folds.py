"""Fits the folds side by side, a round at a time, so that they stop together."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from jaxboost.data.rows import Rows
from jaxboost.data.schema import Schema
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.tools.selection.data import binned
from jaxboost.training.checkpoint import Checkpoint
from jaxboost.training.dataset import Dataset
from jaxboost.training.devices import devices_for
from jaxboost.training.fit import set_up
from jaxboost.training.loop import EarlyStopping, Loop
from jaxboost.training.options import DATA_OPTIONS, Options
from jaxboost.training.setup import Setup


class FoldRows(NamedTuple):
    train: Rows
    test: Rows


class FoldData(NamedTuple):
    train: Dataset
    test: Rows


class _Fit(NamedTuple):
    setup: Setup
    loop: Loop
    steps: Iterator[int]
    first_score: float


def fold_options(caller: str, given: Mapping[str, object]) -> Options:
    """The options for each fold, which has its own rows and its own validation set."""
    if given.get("eval_set") is not None:
        raise ValueError(
            f"{caller} validates on folds of its own rows, so it takes no eval_set. Add those rows "
            "to X, or keep them to score the result with jb.evaluate."
        )
    if devices_for(given.get("mesh")).n_processes > 1:
        raise ValueError(
            f"{caller} splits the rows of one process, so mesh must hold only its own devices."
        )
    own = {name: value for name, value in given.items() if name not in DATA_OPTIONS}
    options = Options.of(own | {"eval_set": ()})
    if any(isinstance(callback, Checkpoint) for callback in options.callbacks):
        raise ValueError(
            f"{caller} runs many fits, and a Checkpoint holds only one. Leave it out of callbacks."
        )
    if not options.n_estimators:
        raise ValueError("n_estimators must be 1 or more, so that there is a round to choose.")
    return options


def bin_folds(folds: Sequence[FoldRows], schema: Schema, max_bins: object) -> list[FoldData]:
    """Each fold is binned on its own training rows."""
    trains = [binned(fold.train, schema=schema, max_bins=max_bins) for fold in folds]
    # With the same array sizes, the folds share their compiled code.
    cells = max(train.bins.cells for train in trains)
    has_missing = any(train.bins.has_missing for train in trains)
    for train in trains:
        train.bins = dataclasses.replace(train.bins, cells=cells, has_missing=has_missing)
    return [FoldData(train, fold.test) for train, fold in zip(trains, folds, strict=True)]


class FoldFits:
    """One set of options on each fold. Use it under `own_devices`.

    Attributes:
        rounds: how many were run.
        best: how many of them to keep.
        stopped_early: whether the patience ran out.
    """

    def __init__(self, loss: Loss, folds: Sequence[FoldData], options: Options) -> None:
        self._loss, self.options = loss, options
        self._fits = [self._start(fold) for fold in folds]
        self.rounds, self.best, self.stopped_early = 0, 0, False

    def run(self, bar: tqdm, deadline: float = math.inf) -> None:
        """Runs the rounds, but none past the `deadline` on `time.monotonic`, save the first."""
        options, fits = self.options, self._fits
        stopping = EarlyStopping(options.early_stopping_rounds)
        if options.init_model is not None:  # which may be better than any round
            stopping.best, stopping.best_score = 0, float(np.mean([x.first_score for x in fits]))
        for rounds in range(1, options.n_estimators + 1):
            if not all(next(fit.steps, 0) for fit in fits):
                break  # a callback has stopped a fold
            self.rounds = rounds
            stopping.note(rounds, float(np.mean([fit.loop.score(rounds) for fit in fits])))
            bar.update()
            self.stopped_early = stopping.stops(rounds)
            if self.stopped_early or self._reached_target() or time.monotonic() > deadline:
                break
        self.best = stopping.best if options.early_stopping_rounds else self.rounds

    def check_early_stop(self) -> None:
        for fit in self._fits if self.options.early_stopping_rounds else ():
            fit.loop.check_early_stop(self.best, self.rounds)

    def models(self) -> list[Model]:
        return [fit.setup.history.model(self.best, self.rounds) for fit in self._fits]

    def losses(self) -> np.ndarray:
        """Each fold's mean loss on its held-out rows, after the rounds kept."""
        if not self.best:
            return np.array([fit.setup.valid_losses["valid"] for fit in self._fits])
        return self._logged("valid_loss", self.best)

    def _start(self, fold: FoldData) -> _Fit:
        options = dataclasses.replace(
            self.options, eval_set=fold.test, early_stopping_rounds=None, target_loss=None
        )
        setup = set_up(self._loss, fold.train, None, options)
        loop = Loop(setup, options)
        return _Fit(setup, loop, loop.steps(), loop.first_score())

    def _logged(self, key: str, rounds: int) -> np.ndarray:
        return np.array([fit.setup.history.logs[key][rounds - 1] for fit in self._fits])

    def _reached_target(self) -> bool:
        target = self.options.target_loss
        return target is not None and self._logged("train_loss", self.rounds).mean() <= target
