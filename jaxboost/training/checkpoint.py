"""Saves a fit as it goes, so that running it again after a kill carries on from there."""

import dataclasses
import functools
import inspect
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.checks import check_integer
from jaxboost.core.objective import PyTree
from jaxboost.data.rows import Rows
from jaxboost.methods.checking import settings_of
from jaxboost.model import container, file
from jaxboost.model.model import Model
from jaxboost.objectives.binding import traced_functions
from jaxboost.objectives.fingerprint import arrays_digest
from jaxboost.objectives.tracing import loss_arguments
from jaxboost.training.options import Options
from jaxboost.training.setup import Setup, is_named


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A callback that saves the fit in `folder` every so many rounds, and resumes from there.

    A resumed fit ends with the same bits as one that never stopped. See docs/scaling-out.md.
    """

    folder: str | os.PathLike[str]
    every: int = 10

    def __post_init__(self) -> None:
        check_integer("every", self.every, 1)
        os.fspath(self.folder)

    def __call__(self, info: object) -> None:
        raise TypeError(
            "A Checkpoint needs more of the fit than `info` holds, so list it in callbacks= itself."
        )


class CheckpointFiles:
    """One fit's files in a checkpoint's folder. Each process keeps its own, on any disk.

    A round's files replace the earlier ones only once every process has written its own.
    """

    def __init__(self, checkpoint: Checkpoint, setup: Setup, options: Options) -> None:
        self.every, self._folder = checkpoint.every, Path(checkpoint.folder)
        self._rounds, self._history, self._options = setup.rounds, setup.history, options
        self._devices = setup.rounds.run.devices
        with jax.enable_x64(True):
            self._identity = _identity(setup, options)
        # The one thing that shows a change inside a loss's Python callback.
        self._first_loss = np.array(setup.train_loss)
        self._folder.mkdir(parents=True, exist_ok=True)

    def write(self) -> None:
        rounds = len(self._history)
        parts = self._devices.get([_without_keys(x) for x in jax.tree.leaves(self._rounds.carried)])
        arrays = {
            f"state/{i}": np.stack(leaves) for i, leaves in enumerate(zip(*parts, strict=True))
        }
        arrays |= {f"params/{i}": x for i, x in enumerate(jax.tree.leaves(self._history.params()))}
        if self._rounds.reweighter:
            arrays |= {f"earlier/{i}": x for i, x in enumerate(self._rounds.reweighter.arrays())}
        arrays["first_loss"] = self._first_loss
        model = self._history.model(rounds, rounds)
        container.write_atomically(self._path(rounds, "jaxboost"), file.encode(model))
        container.write_atomically(
            self._path(rounds, "state"), container.pack(self._identity, arrays)
        )
        self._devices.concatenate(np.zeros(0))  # waits for the other processes
        for old in set(self._saved()) - {rounds}:
            self._path(old, "state").unlink()
            self._path(old, "jaxboost").unlink(missing_ok=True)

    def resume(self) -> None:
        """Puts the saved rounds, if any, in the history, and their state in place of the first."""
        saved, counts = np.unique(
            self._devices.concatenate(np.array(self._saved(), int)), return_counts=True
        )
        common = saved[counts == self._devices.n_processes]
        if not len(common):
            # Only a kill during the first writing leaves no round in common, and nothing to lose.
            for rounds in self._saved():
                self._read(rounds)
            if (saved > self.every).any():
                raise self.error("only some processes have its files")
            return
        model, arrays = self._read(common.max())
        first = model.recipe.first_round
        rates = model.forest.rate[first:].tolist()
        if rates != [self._options.rate(first + r) for r in range(len(rates))]:
            raise self.error("it has another learning_rate")
        self._history.restore(
            model, [x for name, x in arrays.items() if name.startswith("params/")]
        )
        if self._rounds.reweighter:
            earlier = [x for name, x in arrays.items() if name.startswith("earlier/")]
            self._rounds.reweighter.restore(earlier)
        leaves, structure = jax.tree.flatten(self._rounds.carried)
        parts = zip(*(map(np.array, arrays[f"state/{i}"]) for i in range(len(leaves))), strict=True)
        restored = self._devices.put([list(part) for part in parts])
        self._rounds.carried = jax.tree.unflatten(structure, map(_with_keys, restored, leaves))

    def error(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {os.fspath(self._folder)!r}: {cause}. Give the Checkpoint another "
            "folder, or empty this one to start again."
        )

    def _read(self, rounds: int) -> tuple[Model, dict[str, np.ndarray]]:
        try:
            header, arrays = container.unpack(
                *container.unseal(self._path(rounds, "state").read_bytes())
            )
            model = file.decode(Model, self._path(rounds, "jaxboost").read_bytes())
        except (ValueError, FileNotFoundError) as error:
            raise self.error(f"a file of round {rounds} is damaged ({error})") from error
        differing = [name for name, value in self._identity.items() if header.get(name) != value]
        # To a tolerance, since the next run may be on another kind of processor.
        if differing or not np.isclose(arrays["first_loss"], self._first_loss, rtol=1e-5, atol=0):
            raise self.error(f"it is of a fit that differs in its {', '.join(differing) or 'loss'}")
        return model, arrays

    def _saved(self) -> list[int]:
        pattern = rf"round-(\d+)\.{self._devices.process_index}\.state"
        matches = (re.fullmatch(pattern, path.name) for path in self._folder.iterdir())
        return [int(match[1]) for match in matches if match]

    def _path(self, rounds: int, suffix: str) -> Path:
        return self._folder / f"round-{rounds}.{self._devices.process_index}.{suffix}"


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _with_keys(saved: Array, like: Array) -> Array:
    return (
        jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like)) if _is_key(like) else saved
    )


def _written(value: object, depth: int = 3) -> object:
    """The code of a rule that JAX never traces, with the numbers and functions that it reads."""
    if isinstance(value, tuple):
        return [_written(part, depth) for part in value]
    if isinstance(value, functools.partial):
        return _written((value.func, value.args, *value.keywords.items()), depth)
    if inspect.iscode(value):
        return value.co_code, value.co_names, _written(value.co_consts, depth)
    if inspect.isfunction(value) and depth:
        outer = inspect.getclosurevars(value)
        named = {**outer.globals, **outer.nonlocals, **(value.__kwdefaults__ or {})}
        return _written((value.__code__, value.__defaults__, *sorted(named.items())), depth - 1)
    if isinstance(value, int | float | str | np.generic | np.ndarray):
        return np.asarray(value).tolist()
    return type(value).__name__


def _identity(setup: Setup, options: Options) -> dict[str, str]:
    """What must be the same for a saved state to belong to this fit."""

    def per_row(rows: Rows) -> PyTree:
        return rows.y, rows.weight, rows.margin, rows.group

    def numbers_of(rows: Rows) -> PyTree:
        matrix = setup.model.matrix_of(rows.table)
        if isinstance(matrix, np.ndarray):
            return matrix
        return matrix.by_column.data, matrix.by_column.indices, matrix.by_column.indptr

    data, rounds, model, loss = setup.data, setup.rounds, setup.model, setup.train.binder.loss
    devices, valid = rounds.run.devices, [(name, x.rows) for name, x in setup.valid.items()]
    settings = options.settings()
    del settings["n_estimators"], settings["learning_rate"]  # the rounds saved are checked on these
    binned = options.base_learner == "tree"
    features = data.bins.by_column if binned else data.schema.encode(data.rows.table)
    objective = setup.train.objective
    on_host = devices.get([f.captured for f in traced_functions((objective, rounds.plan.refresh))])[
        0
    ]
    code = [f.code.fingerprint.digest for f in traced_functions((objective, rounds.plan.refresh))]
    method_state = devices.get(jax.tree.map(_without_keys, rounds.carried.state.method))
    return settings | {
        "rows": arrays_digest((features, data.edges.values, str(data.schema), per_row(data.rows))),
        "loss": arrays_digest((code, on_host)),
        "loss's link": str(model.link),
        "loss's args or params": arrays_digest(loss_arguments(loss, {}, model.dtype)),
        "method's rules": "" if is_named(options.rules) else rounds.method_digest(),
        "method's drop or reweight rule": arrays_digest(
            str(_written((options.rules.drop, options.rules.reweight)))
        ),
        "method's state": arrays_digest(method_state),
        "method's settings": arrays_digest(settings_of(options.rules)),
        "eval_set": arrays_digest(
            [(name, numbers_of(rows), per_row(rows)) for name, rows in valid]
        ),
        "init_model": arrays_digest(
            (
                model.forest.value,
                model.forest.round_coefficients(),
                model.linear and model.linear.slopes,
                options.init,
            )
        ),
        "dtype": model.dtype.name,
        "mesh": str((devices.n_processes, [shard.size for shard in setup.train.partition.shards])),
    }
