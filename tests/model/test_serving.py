"""Prediction without JAX, without the native library, in threads and after a fork."""

import ast
import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.kernels import host

PACKAGE = Path(jb.__file__).parent


def run(script, *arguments, flags=(), **options):
    """What a new Python process prints."""
    command = [sys.executable, *flags, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture
def saved(classes, tmp_path):
    """A folder with a model, some rows and their predictions."""
    classes.model.save(tmp_path / "model")
    (tmp_path / "pickled").write_bytes(pickle.dumps(classes.model))
    classes.X.to_pickle(tmp_path / "frame")
    matrix = classes.model.encode(classes.X.assign(town=None))
    np.savez(tmp_path / "rows", X=matrix, expected=classes.model.predict(matrix))
    return tmp_path


def test_a_model_is_served_where_jax_is_absent(saved, classes):
    run(
        """
        import os, pickle, sys
        for name in ("jax", "jaxlib", "optax", "scipy", "sklearn"):
            sys.modules[name] = None
        import numpy as np, pandas as pd, jaxboost as jb
        os.chdir(sys.argv[1])
        model, X = jb.load("model"), pd.read_pickle("frame")
        np.save("found", model.predict(X))
        assert (pickle.load(open("pickled", "rb")).predict(X) == model.predict(X)).all()
        list(model.staged_predict(X, base_margin=0)), model.leaf_indices(X), model.dump()
        model.save("again")
        """,
        saved,
    )
    assert np.load(saved / "found.npy").tobytes() == classes.model.predict(classes.X).tobytes()
    assert (saved / "again").read_bytes() == (saved / "model").read_bytes()


def test_a_model_loaded_before_jax_is_a_pytree(saved):
    printed = run(
        """
        import importlib.util, sys
        import numpy as np, jaxboost as jb
        model, X = jb.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/rows.npz")["X"]
        model.predict(X)
        assert importlib.util.find_spec("jax") and "jax" not in sys.modules
        import jax
        print(len(jax.tree.leaves(model)), jax.grad(lambda m: m.apply(X).sum())(model).constant)
        """,
        saved,
    )
    assert printed == "4 [600. 600. 600.]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_predicts_and_knows_whether_jax_had_started(saved):
    printed = run(
        """
        import multiprocessing, sys
        import jax, numpy as np, jaxboost as jb
        from jaxboost.forking import forked_after_jax_started
        model, rows = jb.load(sys.argv[1] + "/model"), np.load(sys.argv[1] + "/rows.npz")
        X, expected = (np.tile(rows[name], (200, 1)) for name in ("X", "expected"))

        def child():
            return forked_after_jax_started(), bool((model.predict(X) == expected).all())

        def in_a_fork():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(child)

        before = in_a_fork()
        jax.numpy.ones(3).block_until_ready()
        print(before, child(), in_a_fork())
        """,
        saved,
    )
    assert printed == "(False, True) (False, True) (True, True)"


def test_threads_share_a_model(classes):
    model = dataclasses.replace(classes.model)  # so that they also race to prepare it
    sizes = [1, 600, 7, 100] * 10
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: model.predict(classes.X[:n], raw=True), sizes))
    for n, scores in zip(sizes, found, strict=True):
        assert_array_equal(scores, classes.raw()[:n])


def test_numpy_alone_gives_the_same_bits(trees, awkward_rows, monkeypatch):
    def results(model):
        stages = model.staged_predict(X, base_margin=0)
        return [model.predict(X, base_margin=0), model.leaf_indices(X), *stages]

    X = awkward_rows(trees)
    expected = results(trees.model)
    monkeypatch.setattr(host, "_library", lambda: None)
    for ours, native in zip(results(dataclasses.replace(trees.model)), expected, strict=True):
        assert ours.tobytes() == native.tobytes()


@pytest.mark.skipif(sys.platform == "win32", reason="names the library as POSIX does")
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ("broken", "failed to load"),
        ("shadowing", "shadows the copy installed in"),
        ("no compiler", "installed without a C++ compiler"),
    ],
)
def test_without_the_library_one_warning_says_why(saved, state, cause):
    shutil.copytree(PACKAGE, saved / "jaxboost", ignore=shutil.ignore_patterns("*.so", "cpu"))
    if state != "no compiler":
        folder = saved / ("" if state == "broken" else "site") / "jaxboost" / "kernels"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "_cpu.so").write_bytes(b"not a library")
    # Only the dependencies, and with -S, so that no other copy of jaxboost is found.
    (saved / "site").mkdir(exist_ok=True)
    for name in ("numpy", "narwhals"):
        package = Path(__import__(name).__file__).parent
        for path in package.parent.glob(f"{name}*"):
            (saved / "site" / path.name).symlink_to(path)
    printed = run(
        """
        import warnings
        import numpy as np, jaxboost as jb
        rows = np.load("rows.npz")
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                assert (jb.load("model").predict(rows["X"]) == rows["expected"]).all()
        print(len(caught), caught[0].message)
        """,
        flags=["-S"],
        cwd=saved,
        env=os.environ | {"PYTHONPATH": "site"},
    )
    assert printed.startswith("1 jaxboost is on its slow path")
    assert cause in printed


def test_leaf_indices_pick_the_leaves_of_the_dump(trees, awkward_rows):
    X, dump = awkward_rows(trees), trees.model.dump()
    leaves = trees.model.leaf_indices(X)
    assert (leaves.shape, leaves.dtype) == ((len(X), len(dump["trees"])), np.int32)
    scores = np.tile(dump["f0"], (len(X), 1))
    for tree, column in zip(dump["trees"], leaves.T, strict=True):
        values = {node["leaf"]: node["value"] for node in tree["nodes"] if "leaf" in node}
        scores[:, tree["outputs"]] += [values[leaf] for leaf in column]
    assert_allclose(scores.squeeze(), trees.raw(X), atol=1e-12)


def test_linear_learners_have_no_leaf_indices(linear):
    with pytest.raises(ValueError, match="no trees"):
        linear.model.leaf_indices(linear.X)


def test_editors_see_the_names_that_load_lazily():
    module = ast.parse((PACKAGE / "__init__.py").read_text())
    (block,) = (node for node in module.body if isinstance(node, ast.If))
    declared = {alias.name: line.module for line in block.body for alias in line.names}
    assert sorted(declared) == sorted(jb.__all__)
    for name, source in declared.items():
        assert getattr(jb, name) is getattr(__import__(source, fromlist=[name]), name)
