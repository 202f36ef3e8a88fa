"""One process of a job of two on loopback: python job.py TASK PROCESS PORT FOLDER."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxboost as jb

CUT = 170  # process 0 has the rows with the lowest targets, and fewer
OPTIONS = {
    "n_estimators": 14,
    "max_depth": 3,
    "subsample": 0.7,
    "early_stopping_rounds": 20,
    "min_samples_leaf": 3,
}
LOSS = jb.Loss(
    lambda y, f, log_scale: log_scale + jnp.sqrt(1 + ((y - f) * jnp.exp(-log_scale)) ** 2),
    params=0.0,
)


def table(n, seed):
    """Sorted by target. Only the last rows have the city "Oslo", a gap in "rooms", or a note."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"rooms": rng.integers(1, 7, n) * 1.0, "area": rng.normal(size=n), "note": np.nan}
    )
    X["city"] = rng.choice(["Rome", "Bern", "Oslo"], n, p=[0.45, 0.45, 0.1])
    y = (
        X["rooms"]
        + np.sin(X["area"])
        + X["city"].map({"Rome": 0, "Bern": 1, "Oslo": 9})
        + rng.normal(size=n)
    )
    X, y = X.iloc[np.argsort(y)].reset_index(drop=True), np.sort(y)
    X.loc[n - 20 :: 3, "rooms"] = np.nan
    X["note"] = [None] * (n - 30) + ["old", "new"] * 15
    return X, y


def fit(train=slice(None), valid=slice(None), **options):
    (X, y), (X_valid, y_valid) = table(501, 0), table(90, 1)
    X, y, weight = X[train], y[train], np.where(np.arange(501) < CUT, 1, 2)[train]
    if train.stop:  # as a reader would give this part alone
        X, weight = X.assign(note=np.nan)[["city", "note", "area", "rooms"]], None
    else:
        X = X[["city", "note", "area", "rooms"]] if train.start is None else X
    eval_set = X_valid[valid], y_valid[valid]
    options |= {
        "sample_weight": weight,
        "eval_set": eval_set,
        "metric": lambda y, p: np.median(abs(y - p)),
    }
    return jb.fit(LOSS, X, y, **OPTIONS, **options)


def refusals(process, mesh):
    """Each message, for mistakes of which a process can see only its own part."""
    X, y = np.arange(30.0).reshape(10, 3), np.arange(10.0)
    grouped = jb.Loss(lambda y, f, mask: jnp.sum(mask * (y - f) ** 2), over="group")
    for loss, arguments in [
        (LOSS, {"X": X, "y": np.where(process, np.nan, y)}),
        (LOSS, {"X": X[:, process:], "y": y}),
        (LOSS, {"X": X, "y": y, "max_depth": 3 + process}),
        (LOSS, {"X": jb.Dataset(X, y)} if process else {"X": X, "y": y}),
        (lambda y, f: (y - f - process) ** 2, {"X": X, "y": y}),
        (
            jb.losses.squared(),
            {"X": X, "y": y, "method": "gradient", "learning_rate": lambda r: 0.1 + process},
        ),
        (grouped, {"X": X, "y": y, "group": np.arange(10) // 5 + process}),
    ]:
        try:
            jb.fit(loss, mesh=mesh, **arguments)
        except ValueError as error:
            yield str(error)


def main(task, process, port, folder):
    address, process, folder = f"127.0.0.1:{port}", int(process), Path(folder)
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, heartbeat_timeout_seconds=10
    )
    mesh, rounds = jax.make_mesh((2,), ("rows",)), []

    def watch(info):
        rounds.append(info.round)
        if task == "die" and process == 1 and info.round == 8:
            os.kill(os.getpid(), signal.SIGKILL)

    parts = (slice(CUT, None), slice(40, None)) if process else (slice(CUT), slice(40))
    model = fit(*parts, mesh=mesh, callbacks=[watch, jb.Checkpoint(folder / "checkpoint", every=5)])
    model.save(folder / f"resumed-{process}")
    fit(*parts, mesh=mesh).save(folder / f"whole-{process}")
    # Each process has one class, and a set whose order follows its own hash seed.
    X, options = (
        pd.DataFrame(np.eye(8), columns=list("abcdefgh")),
        {"keep_features": set("abcdefg"), "n_estimators": 0},
    )
    classifier = jb.JaxBoostClassifier(jb.losses.softmax(2), mesh=mesh, **options)
    classes = classifier.fit(X, ["yes" if process else "no"] * 8, base_margin=0).classes_.tolist()
    (folder / f"report-{process}").write_text(
        json.dumps([rounds[0], classes, *refusals(process, mesh)])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
