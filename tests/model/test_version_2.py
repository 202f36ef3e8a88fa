"""A file of format version 2, which every later jaxboost must open. It is never written again."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from common import squared

import jaxboost as jb
from jaxboost.model import container

FOLDER = Path(__file__).with_name("version_2")
ROW = np.arange(60)
X = np.column_stack([np.where(ROW % 11, ROW * 7 % 20 / 4, np.nan), ROW % 4, ROW / 60])
Y = ROW * 7 % 20 / 10 + ROW % 4 * ROW / 60


def how_it_was_made():
    small = {"n_estimators": 3, "max_depth": 2, "learning_rate": 0.5}
    first = jb.fit(
        squared, X, Y, method=jb.methods.dart("newton", 0.6, 0), base_learner="linear_tree", **small
    )
    return jb.fit(squared, X, Y, init_model=first, reg_alpha=0.1, max_delta_step=0.5, **small)


def test_the_file_opens_and_predicts_what_it_did():
    model = jb.load(FOLDER / "model.jaxboost")
    expected = json.loads((FOLDER / "stages.json").read_text())
    np.testing.assert_allclose(list(model.staged_predict(X[::6])), expected, rtol=1e-13)
    np.testing.assert_allclose(model.predict(X[::6]), expected[-1], rtol=1e-13)
    assert (model.recipe.reg_alpha, model.recipe.max_delta_step) == (0.1, 0.5)
    assert model.forest.has_linear_leaves and len(model.forest.factor)


@pytest.mark.parametrize(
    ("name", "version"), [("version_1/trees.jaxboost", 1), ("version_2/model.jaxboost", 2)]
)
def test_a_model_is_written_in_the_oldest_version_that_holds_it(name, version, tmp_path):
    jb.load(FOLDER.parent / name).save(tmp_path / "model")
    new, old = (path.read_bytes() for path in (tmp_path / "model", FOLDER.parent / name))
    assert int.from_bytes(new[8:12], "little") == version
    names = [list(container.unpack(*container.unseal(content))[1]) for content in (new, old)]
    assert names[0] == names[1]


@pytest.mark.parametrize("name", ["term", "reweighted"])
def test_an_index_out_of_range_is_refused(name, tmp_path):
    model = jb.load(FOLDER / "model.jaxboost")
    forest = dataclasses.replace(model.forest, **{name: getattr(model.forest, name) + 9})
    with pytest.raises(ValueError, match=f"an entry of {name}"):
        dataclasses.replace(model, forest=forest).save(tmp_path / "model")
