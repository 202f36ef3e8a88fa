"""Saves a fit as it goes, so that running it again after a kill carries on from there."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxboost.checks import check_integer
from jaxboost.data.rows import Rows
from jaxboost.model import container, file
from jaxboost.model.model import Model
from jaxboost.objectives.start import derivatives_at
from jaxboost.sharding.peers import digest
from jaxboost.training.ledger import Ledger
from jaxboost.training.options import Options
from jaxboost.training.round import State
from jaxboost.training.setup import Setup


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A callback that saves the fit in `folder` every so many rounds, and resumes from what it finds there.

    A resumed fit ends with the same bits as one that was never stopped. See docs/scaling-out.md.
    """

    folder: str | os.PathLike[str]
    every: int = 10

    def __post_init__(self) -> None:
        check_integer("every", self.every, 1)
        os.fspath(self.folder)

    def __call__(self, info: Any) -> None:
        raise TypeError(
            "A Checkpoint needs more of the fit than `info` holds, so list it in callbacks= itself."
        )


class Archive:
    """One fit's files in a checkpoint's folder. Each process keeps its own, so they need share no disk.

    A round's files replace the earlier ones only once every process has written its own.
    """

    def __init__(self, checkpoint: Checkpoint, setup: Setup, options: Options) -> None:
        self.every, self._folder = checkpoint.every, Path(checkpoint.folder)
        self._shards, self._peers = setup.deal.shards, setup.deal.peers
        self._identity, self._loss = _identity(setup, options), _readings(setup)
        self._options = options
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self, ledger: Ledger, state: State) -> None:
        rounds = len(ledger)
        arrays = {
            f"state/{i}": np.stack(self._shards.parts(leaf))
            for i, leaf in enumerate(jax.tree.leaves(state))
        }
        arrays |= {f"params/{i}": leaf for i, leaf in enumerate(jax.tree.leaves(ledger.params()))}
        arrays["loss"] = self._loss
        container.write_atomically(
            self._path(rounds, "jaxboost"), file.encode(ledger.model(rounds, rounds))
        )
        container.write_atomically(
            self._path(rounds, "state"), container.pack(self._identity, arrays)
        )
        self._peers.wait()
        for old in set(self._saved()) - {rounds}:
            self._path(old, "state").unlink()
            self._path(old, "jaxboost").unlink(missing_ok=True)

    def resume(self, ledger: Ledger, state: State) -> State:
        """Fills the ledger with the rounds saved, if any, and gives the state after them."""
        saved = self._peers.poll(self._saved())
        # Only a kill during the first writing leaves the processes with no round in common and nothing to lose.
        if not (common := set.intersection(*map(set, saved))):
            for rounds in self._saved():
                self._read(rounds)
            if any(rounds > self.every for own in saved for rounds in own):
                raise self.refusal("only some processes have its files")
            return state
        model, arrays = self._read(max(common))
        rates = model.forest.rate[model.recipe.first_round :]
        if rates.tolist() != [
            self._options.rate(model.recipe.first_round + r) for r in range(len(rates))
        ]:
            raise self.refusal("it has another learning_rate")
        ledger.restore(
            model, [array for name, array in arrays.items() if name.startswith("params/")]
        )
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(
            structure, [self._filled(x, arrays[f"state/{i}"]) for i, x in enumerate(leaves)]
        )

    def _read(self, rounds: int) -> tuple[Model, dict[str, np.ndarray]]:
        try:
            header, arrays = container.unpack(
                *container.unseal(self._path(rounds, "state").read_bytes())
            )
            model = file.decode(Model, self._path(rounds, "jaxboost").read_bytes())
        except (ValueError, FileNotFoundError) as error:
            raise self.refusal(f"a file of round {rounds} is damaged ({error})") from error
        differing = [name for name, value in self._identity.items() if header.get(name) != value]
        # To a tolerance, since the next run may be on another kind of processor.
        if differing or not np.allclose(
            arrays["loss"], self._loss, rtol=1e-5, atol=0, equal_nan=True
        ):
            raise self.refusal(
                f"it is of a fit that differs in its {', '.join(differing) or 'loss'}"
            )
        return model, arrays

    def _filled(self, fresh: jax.Array, saved: np.ndarray) -> jax.Array:
        """Rows are on the last axis, and two runs may have padded it differently."""
        parts = np.stack(self._shards.parts(fresh))
        shared = tuple(slice(min(sizes)) for sizes in zip(parts.shape, saved.shape, strict=True))
        parts[shared] = saved[shared]
        return self._shards.like(fresh, list(parts))

    def _saved(self) -> list[int]:
        names = (
            re.fullmatch(rf"round-(\d+)\.{self._peers.index}\.state", p.name)
            for p in self._folder.iterdir()
        )
        return [int(name[1]) for name in names if name]

    def _path(self, rounds: int, suffix: str) -> Path:
        return self._folder / f"round-{rounds}.{self._peers.index}.{suffix}"

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {os.fspath(self._folder)!r}: {cause}. Give the Checkpoint another folder, or empty "
            "this one to start again."
        )


def _readings(setup: Setup) -> np.ndarray:
    """What tells one loss from another: the sizes of it, g and h, at the start and at scores scattered round it."""
    deal, readings = setup.deal, []
    start = deal.get(setup.state.train.now, 1)
    for reach in (0, 1):
        scores = start + reach * np.sin(np.arange(start.size)).reshape(start.shape).astype(
            start.dtype
        )
        with jax.enable_x64(True):
            losses, *rest = derivatives_at(
                setup.problem.objective, deal.put(scores, 1, None), deal.shards
            )
        readings += [
            sum(abs(part).sum(dtype=float) for part in deal.shards.parts(x))
            for x in (losses, *rest)
        ]
    return np.array(readings)


def _identity(setup: Setup, options: Options) -> dict[str, str]:
    """What must be the same for a saved state to belong to this fit."""

    def per_row(rows: Rows) -> Any:
        return rows.y, rows.weight, rows.margin, rows.group

    data, valid, objective = setup.data, setup.valid, setup.problem.objective
    settings = options.settings()
    del (
        settings["n_estimators"],
        settings["learning_rate"],
    )  # the rounds saved are checked against these
    features = (
        data.schema.encode(data.rows.table)
        if setup.model.linear
        else np.asarray(data.bins.by_row)[: len(data)]
    )
    return settings | {
        "rows": digest(features, data.edges.values, str(data.schema), per_row(data.rows)),
        "loss's link": str(setup.model.link),
        "eval_set": digest(valid and (data.schema.encode(valid.table), per_row(valid))),
        "loss args": digest(None if setup.problem.refresh else objective.args),
        "init_model": digest(setup.model.forest.value, options.init),
        "mesh": str((setup.deal.peers, setup.deal.sizes)),
        "kind of state": str([leaf.dtype.name for leaf in jax.tree.leaves(setup.state)]),
    }
