"""dump, importance, SHAP values and the plots."""

import dataclasses
import itertools
import json
import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxboost as jb


def expected_value(nodes, row, known, at=0):
    """A tree's value from its dump alone, with the columns not in `known` averaged out by cover."""
    node = nodes[at]
    if "value" in node:
        return np.array(node["value"])
    if node["column"] not in known:
        sides = node["left"], node["right"]
        return (
            sum(nodes[i]["weight"] * expected_value(nodes, row, known, i) for i in sides)
            / node["weight"]
        )
    x = row[node["feature"]]
    left = str(x) in node["categories"] if "categories" in node else x <= float(node["threshold"])
    return expected_value(
        nodes, row, known, node[node["missing"] if pd.isna(x) else "left" if left else "right"]
    )


def expected_score(dump, row, known):
    score = np.array(dump["f0"])
    for tree in dump["trees"]:
        score[tree["outputs"]] += expected_value(tree["nodes"], row, known)
    return score


def shapley(dump, row):
    """The definition: a weighted sum over all subsets of the columns."""
    n = len(dump["features"])
    subsets = [
        frozenset(own) for size in range(n + 1) for own in itertools.combinations(range(n), size)
    ]
    worth = {own: expected_score(dump, row, own) for own in subsets}
    effects = [
        sum(
            (worth[own | {j}] - worth[own]) / (n * math.comb(n - 1, len(own)))
            for own in subsets
            if j not in own
        )
        for j in range(n)
    ]
    return np.stack([*effects, worth[frozenset()]], axis=-1)


def test_the_dump_is_strict_json_that_gives_the_scores(trees):
    dump = json.loads(json.dumps(trees.model.dump(), allow_nan=False))
    assert dump == trees.model.dump()
    scores = [expected_score(dump, row, range(5)) for row in trees.X.to_dict("records")]
    np.testing.assert_allclose(np.squeeze(scores), trees.raw(), atol=1e-12)
    assert [feature["name"] for feature in dump["features"]] == list(trees.X)
    assert all(tree["nodes"][0]["weight"] == len(trees.X) for tree in dump["trees"])


def test_infinite_thresholds_are_strict_json(fit_like, table):
    case = fit_like(size=np.array([-np.inf, 0, np.nan])[np.digitize(table[1], [-1, 1])])
    dump = json.loads(json.dumps(case.model.dump(), allow_nan=False))
    assert {"Infinity", "-Infinity"} <= {
        node.get("threshold") for tree in dump["trees"] for node in tree["nodes"]
    }


def test_the_dump_of_a_linear_model_gives_the_scores(linear):
    dump = json.loads(json.dumps(linear.model.dump(), allow_nan=False))
    line = dump["linear"]
    scores = (
        np.nan_to_num(linear.X.to_numpy() - line["centre"]) @ line["slopes"]
        + line["intercept"]
        + dump["f0"]
    )
    np.testing.assert_allclose(scores[:, 0], linear.raw(), atol=1e-12)


def test_importance_adds_up_the_splits(trees):
    dump = trees.model.dump()
    splits = [node for tree in dump["trees"] for node in tree["nodes"] if "gain" in node]
    gains = [[node["gain"] for node in splits if node["feature"] == name] for name in trees.X]
    np.testing.assert_allclose(trees.model.feature_importance(), list(map(sum, gains)))
    assert trees.model.feature_importance("split").tolist() == list(map(len, gains))


def test_importance_leaves_out_rejected_trees(regression):
    model, forest = regression.model, regression.model.forest
    rejected = dataclasses.replace(
        model, forest=dataclasses.replace(forest, rho=1.0 * (np.arange(12) < 3))
    )
    assert rejected.feature_importance("split").sum() == forest.n_splits[:3].sum()


def test_importance_refusals(regression, linear):
    with pytest.raises(ValueError, match="kind must be one of"):
        regression.model.feature_importance("weight")
    with pytest.raises(ValueError, match="shap_values"):
        linear.model.feature_importance()


def test_shap_values_are_the_shapley_values(trees):
    dump, X = (
        trees.model.dump(),
        pd.concat([trees.X[:2], trees.X[trees.X.isna().sum(axis=1) > 1][:2]]),
    )
    expected = np.array([shapley(dump, row) for row in X.to_dict("records")])
    expected = expected[:, 0] if trees.model.n_outputs == 1 else expected
    np.testing.assert_allclose(trees.model.shap_values(X), expected, atol=2e-6, strict=True)


def test_shap_values_sum_to_the_raw_score(case, awkward_rows):
    X = awkward_rows(case)
    np.testing.assert_allclose(case.model.shap_values(X).sum(-1), case.raw(X), atol=5e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1e-60, 0), (1e60, 0), (1, 1e9)])
def test_shap_values_need_nothing_to_fit_in_float32(fit_like, table, scale, shift):
    size = np.array([-np.inf, 2.0**24, 2.0**24 + 1, np.inf])[np.digitize(table[1], [-1, 0, 1])]
    case = fit_like(table[1] * scale + shift, size=size)
    np.testing.assert_allclose(
        case.model.shap_values(case.X).sum(-1), case.raw(), rtol=0, atol=5e-6 * scale
    )


def test_linear_shap_values_have_mean_zero(linear):
    np.testing.assert_allclose(linear.model.shap_values(linear.X)[:, :-1].mean(0), 0, atol=1e-12)


def test_repr(classes, linear, no_rounds):
    leaves, loss = len(classes.model.forest.value), classes.model.history["train_loss"][-1]
    assert repr(classes.model) == (
        f"Model(12 rounds, 36 trees, {leaves} leaves, 5 features, 3 outputs, method='auto', "
        "link='softmax', "
        f"train_loss={loss:.4g})"
    )
    assert repr(linear.model).startswith("Model(12 rounds, linear, 3 features")
    assert repr(no_rounds.model) == "Model(0 rounds, 0 trees, 0 leaves, 5 features, method='auto')"


def drawn(figure):
    figure.canvas.draw()  # fails on text that is read as bad mathematics
    plt.close(figure)
    return figure.axes[0]


@pytest.mark.parametrize("name", ["regression", "classes", "vector_leaves", "no_splits"])
def test_the_tree_plot_has_a_box_for_each_node(request, name):
    model = request.getfixturevalue(name).model
    boxes = [
        text
        for text in drawn(jb.plot_tree(model, 1, max_depth=None)).texts
        if "weight" in text.get_text()
    ]
    assert len(boxes) == len(model.dump()["trees"][1]["nodes"])
    assert not any(
        a.get_window_extent().overlaps(b.get_window_extent())
        for a, b in itertools.combinations(boxes, 2)
    )


def test_plots_show_names_as_they_are(regression):
    names = tuple(rf"$\oops{{$ {j}" for j in range(5))
    model = dataclasses.replace(
        regression.model, schema=dataclasses.replace(regression.model.schema, names=names)
    )
    assert any(r"\$\oops{\$" in text.get_text() for text in drawn(jb.plot_tree(model)).texts)
    bars = drawn(jb.plot_importance(model, "split", top=3)).patches
    assert [bar.get_width() for bar in bars] == sorted(
        model.feature_importance("split"), reverse=True
    )[:3]


def test_plot_refusals(regression, linear):
    with pytest.raises(ValueError, match="tree must be from 0 to 11"):
        jb.plot_tree(regression.model, 12)
    with pytest.raises(ValueError, match="no trees"):
        jb.plot_tree(linear.model)
