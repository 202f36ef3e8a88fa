"""Saving, loading and pickling."""

import collections
import dataclasses
import json
import os
import pickle
import stat
import tracemalloc

import jax
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.model import container

INDICES = ("parent", "feature", "output", "n_splits", "n_trees")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxboost"


@pytest.fixture
def small(fit_like):
    return fit_like(options={"n_estimators": 2}).model


def reloaded(model, path):
    model.save(path)
    return jb.load(path)


def assert_same(a, b):
    """The structure holds everything but the leaves, and compares by content."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def rewrite(path, change):
    """Edit a file and give it right checksums, as another program that writes the format would."""
    header, arrays = container.unpack(*container.unseal(path.read_bytes()))
    change(header, arrays)
    path.write_bytes(container.pack(header, arrays))


def test_a_loaded_model_is_the_same_bit_for_bit(case, path, awkward_rows):
    loaded, X = reloaded(case.model, path), awkward_rows(case)
    assert_same(loaded, case.model)
    np.testing.assert_array_equal(
        loaded.predict(X, base_margin=0), case.model.predict(X, base_margin=0), strict=True
    )


def test_a_loaded_model_can_be_continued(regression, fit_like, path):
    more = [
        fit_like(options={"init_model": start})
        for start in (regression.model, reloaded(regression.model, path))
    ]
    assert_same(more[0].model, more[1].model)


def test_levels_that_no_tree_has_met(regression, table, path):
    X = table[0].assign(town=[f"new {i}" for i in range(len(table[0]))])
    schema = regression.model.schema.learn_levels(jb.Dataset(X).rows.table)
    model = reloaded(dataclasses.replace(regression.model, schema=schema), path)
    np.testing.assert_array_equal(model.predict(X), regression.raw(X))


def test_pickling_needs_no_loss(classes):
    classes.raw()  # a cached predictor must not get in the way
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(classes.loss)
    assert_same(pickle.loads(pickle.dumps(classes.model)), classes.model)


def test_loss_params_keep_their_structure(small, path):
    Pair = collections.namedtuple("Pair", "low high")
    params = {
        "a/b": [np.float32(1), (np.eye(2), None)],
        "pair": Pair(np.zeros((0, 3)), {2: np.arange(3)}),
        "": (),
    }
    loaded = reloaded(dataclasses.replace(small, loss_params=params), path)
    for found in (loaded.loss_params, pickle.loads(pickle.dumps(loaded)).loss_params):
        assert type(found["pair"]).__name__ == "Pair"
        found = found | {"pair": Pair(found["pair"].low, found["pair"].high)}
        jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found, params)


def test_loss_params_of_another_class_come_back_as_a_dict(small, path):
    Params = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Params", ["scale"]))
    assert reloaded(dataclasses.replace(small, loss_params=Params(2.0)), path).loss_params == {
        "scale": 2.0
    }


def test_loss_params_in_jax_arrays_are_saved(small, path):
    params = {"scale": jax.numpy.arange(2.0)}
    loaded = reloaded(dataclasses.replace(small, loss_params=params), path)
    np.testing.assert_array_equal(loaded.loss_params["scale"], np.float32([0, 1]), strict=True)


def test_vector_diagnostics_keep_their_shape(small, path):
    history = small.history | {"radius": np.arange(12.0).reshape(2, 3, 2)}
    model = dataclasses.replace(small, history=history)
    assert_same(reloaded(model, path), model)


def test_any_text_serves_as_a_label(small, path):
    texts = ("", "a\0b\n", '"\\', "東京 🌲", "\ud800")
    levels = (*small.schema.levels[:3], (*texts, "NaN"), ())
    schema = dataclasses.replace(small.schema, names=texts, levels=levels)
    model = dataclasses.replace(
        small, schema=schema, history=dict.fromkeys(texts, np.array([np.nan, np.inf]))
    )
    assert_same(reloaded(model, path), model)


def test_every_cut_is_called_a_cut(small, path):
    small.save(path)
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="cut short"):
            jb.load(path)


def test_every_altered_byte_is_called_altered(small, path):
    small.save(path)
    content = path.read_bytes()
    for i in range(len(content) + 1):
        with pytest.raises(ValueError, match="altered"):
            container.unseal(
                content[:i] + bytes([sum(content[i : i + 1]) ^ 1 << i % 8]) + content[i + 1 :]
            )


def test_a_newer_version_is_named(small, path):
    small.save(path)
    path.write_bytes(container.seal(*container.unseal(path.read_bytes()), version=7))
    with pytest.raises(ValueError, match=r"model\.jaxboost.*newer format, version 7"):
        jb.load(path)


def test_a_pickle_is_not_a_model_file(small, path):
    path.write_bytes(pickle.dumps(small))
    with pytest.raises(ValueError, match="not a jaxboost model file"):
        jb.load(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((f"forest/{name}", value) for name in INDICES for value in (-1, 2**31 - 1)),
        ("forest/parent", 1),
        ("forest/feature", 5),
        ("forest/output", 1),
        ("forest/value", np.inf),
        ("forest/rate", np.nan),
        ("constant", np.nan),
    ],
)
def test_bad_numbers_under_a_right_checksum(small, path, name, value):
    small.save(path)
    rewrite(path, lambda _, arrays: arrays[name].put(0, value))
    with pytest.raises(ValueError, match="not a valid model"):
        jb.load(path)


@pytest.mark.parametrize("name", ["classes", "vector_leaves", "linear"])
def test_every_array_is_needed_at_its_size_and_type(request, path, name):
    model = request.getfixturevalue(name).model
    model.save(path)
    content = path.read_bytes()
    changes = [
        lambda x: np.concatenate([x, np.zeros_like(x, shape=(1, *x.shape[1:]))]),
        lambda x: x[None],
        lambda x: np.zeros(x.shape, np.int64),
    ]
    for key in container.unpack(*container.unseal(content))[1]:
        for change in [] if key.startswith("history/") else [*changes, None]:
            header, arrays = container.unpack(*container.unseal(content))
            old = arrays.pop(key)
            path.write_bytes(
                container.pack(header, arrays | ({key: change(old)} if change else {}))
            )
            with pytest.raises(ValueError, match="not a valid model"):
                jb.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header["schema"]["levels"][2].extend(f"more {i}" for i in range(200)),
        lambda header, _: header["schema"]["levels"][0].append("a level of a number"),
        lambda header, _: header["schema"]["levels"][3].append("0"),
        lambda header, _: header["schema"]["kinds"].pop(),
        lambda header, _: header["schema"].update(names=[1, 2, 3, 4, 5]),
        lambda header, _: header["recipe"].update(subsample="all"),
        lambda header, _: header.update(link="print"),
        lambda header, _: header.update(dtype="object"),
        lambda header, _: header.update(
            loss_params={"type": "namedtuple", "name": "f()", "keys": [], "items": []}
        ),
        lambda header, _: header.pop("needs_margin"),
        lambda _, arrays: arrays.update({"forest/subset": arrays["forest/subset"][:, :2]}),
        lambda _, arrays: arrays.update({"forest/value": arrays["forest/value"].repeat(2, axis=1)}),
    ],
)
def test_inconsistent_contents_under_a_right_checksum(small, path, change):
    small.save(path)
    rewrite(path, change)
    with pytest.raises(ValueError, match="not a valid model"):
        jb.load(path)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"arrays": [{"name": "constant", "dtype": "float64", "shape": [10**9]}]}),
        json.dumps({"arrays": [{"name": "constant", "dtype": "float64", "shape": [0, 10**30]}]}),
        json.dumps({"arrays": [{"name": "constant", "dtype": "float64", "shape": [-1]}]}),
        json.dumps({"arrays": [{"name": "constant", "dtype": "object", "shape": [1]}]}),
        "[" * 10**5,
        "[]",
    ],
    ids=range(6),
)
def test_a_small_file_takes_little_memory(path, text):
    path.write_bytes(container.seal(text.encode(), bytes(8)))
    tracemalloc.start()
    with pytest.raises(ValueError, match="not a valid model"):
        jb.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_a_failed_save_leaves_the_old_file(small, regression, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    small.save(path)
    with pytest.raises(ValueError, match="constant is not finite"):
        dataclasses.replace(small, constant=np.array([np.nan])).save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        regression.model.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same(jb.load(path), small)


posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_over_a_file_keeps_its_mode_and_owner(small, path, mode):
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    small.save(path)
    after = path.stat()
    assert stat.S_IMODE(after.st_mode) == mode
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)


def test_a_new_file_gets_the_usual_mode(small, path):
    small.save(path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


@posix
def test_a_link_and_a_pipe_stay_what_they_are(small, path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    link.symlink_to(path)
    small.save(link)
    assert link.is_symlink()
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        small.save(pipe)
        assert reader.read() == path.read_bytes()
    assert pipe.is_fifo()


@posix
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("nowhere/model", FileNotFoundError),
        ("folder", IsADirectoryError),
        ("file/model", NotADirectoryError),
    ],
)
def test_errors_name_the_users_path(small, tmp_path, monkeypatch, name, error):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    (tmp_path / "file").touch()
    with pytest.raises(error, match=f": '{name}'$"):
        small.save(name)
    assert sorted(os.listdir()) == ["file", "folder"]
