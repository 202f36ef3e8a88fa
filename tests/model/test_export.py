"""The exports, run in XGBoost and ONNX Runtime themselves."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import xgboost

FLOAT32 = {"rtol": 1e-5, "atol": 1e-5}


def in_xgboost(model, matrix, **extra):
    booster = xgboost.Booster(model_file=model.to_xgboost().save_raw("ubj"))
    return booster.predict(xgboost.DMatrix(matrix, feature_names=booster.feature_names, **extra))


def in_onnx(model, matrix, dtype="float32", base_margin=0):
    proto = model.to_onnx(dtype)
    onnx.checker.check_model(proto, full_check=True)
    inputs = {"X": matrix.astype(dtype)}
    if model.needs_margin:
        inputs["base_margin"] = np.zeros((len(matrix), 1), dtype) + np.reshape(
            base_margin, (-1, 1)
        ).astype(dtype)
    (scores,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(["scores"], inputs)
    assert scores.shape == (len(matrix), model.n_outputs)
    return scores[:, 0] if model.n_outputs == 1 else scores


@pytest.fixture(params=[in_xgboost, in_onnx])
def served(request):
    return request.param


def test_scores_match_on_training_rows_and_on_thresholds(trees, served, awkward_rows):
    for X in (trees.X, awkward_rows(trees)):
        np.testing.assert_allclose(
            served(trees.model, trees.model.encode(X)), trees.raw(X), **FLOAT32
        )


def test_unknown_codes_go_where_missing_values_do(regression, served):
    matrix = regression.model.encode(regression.X)
    matrix[:, 2], matrix[:, 3] = (
        np.resize([70, 5000, -1], len(matrix)),
        np.resize([1, 101], len(matrix)),
    )
    expected = regression.raw(regression.X.assign(town=None, code=None))
    np.testing.assert_allclose(served(regression.model, matrix), expected, **FLOAT32)


def test_a_margin_is_added_to_f0(with_margin, served):
    model, _, X, _, margin = with_margin
    expected = model.predict(X, base_margin=margin)
    np.testing.assert_allclose(
        served(model, model.encode(X), base_margin=margin), expected, **FLOAT32
    )


def test_thousands_of_levels(fit_like, served):
    case = fit_like()
    model, forest, rng = case.model, case.model.forest, np.random.default_rng(0)
    levels = tuple(f"town {t}" for t in range(3000))
    schema = dataclasses.replace(model.schema, levels=((), (), levels, *model.schema.levels[3:]))
    forest = forest.widened(128, 1)
    forest.subset[forest.feature == 2, 3:] = rng.integers(
        2**32, size=((forest.feature == 2).sum(), 125)
    )
    model, X = (
        dataclasses.replace(model, schema=schema, forest=forest),
        case.X.assign(town=rng.choice(levels, 600)),
    )
    np.testing.assert_allclose(served(model, model.encode(X)), model.predict(X), **FLOAT32)


def test_vector_leaves_that_agree_in_one_output_stay_apart(vector_leaves, served):
    """ONNX Runtime merges adjacent tests on a category if it takes their leaves to be equal."""
    model, X = vector_leaves.model, vector_leaves.X
    two_splits = dataclasses.replace(
        model.forest.first(1),
        n_splits=np.int32([2]),
        parent=np.int32([0, 0]),
        feature=np.int32([3, 3]),
        threshold=np.zeros(2),
        missing_left=np.ones(2, bool),
        needs_float64=np.zeros(2, bool),
        subset=~np.uint32([[1 << 2], [1 << 4]]),
        gain=np.ones(2),
        value=np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]]),
        weight=np.ones(3),
    )
    model = dataclasses.replace(model, forest=two_splits)
    np.testing.assert_allclose(
        served(model, model.encode(X)), model.predict(X, raw=True), **FLOAT32
    )


def test_xgboost_reads_frames_by_their_labels(classes):
    X = classes.X.assign(
        town=classes.X["town"].cat.reorder_categories(classes.X["town"].cat.categories[::-1])
    )
    scores = classes.model.to_xgboost().predict(xgboost.DMatrix(X, enable_categorical=True))
    np.testing.assert_allclose(scores, classes.raw(), **FLOAT32)


def relabelled(case, towns, codes):
    """The same model and rows under other labels."""
    schema = case.model.schema
    towns = [*towns, *schema.levels[2][len(towns) :]]
    levels = ((), (), tuple(towns), tuple(map(str, codes)), ())
    X = case.X.assign(
        town=case.X["town"].astype(object).map(dict(zip(schema.levels[2], towns, strict=True))),
        code=case.X["code"].astype(str).map(dict(zip(schema.levels[3], codes, strict=True))),
    )
    model = dataclasses.replace(case.model, schema=dataclasses.replace(schema, levels=levels))
    return model, X.astype({"town": "category", "code": "category"})


def assert_xgboost_agrees(booster, model, X, expected):
    for rows in (X, model.encode(X)):
        np.testing.assert_allclose(booster.inplace_predict(rows), expected, **FLOAT32)


@pytest.mark.filterwarnings("ignore:The columns .* have labels outside ASCII")
def test_xgboost_reads_labels_outside_ascii(regression):
    towns = ["Zürich", "Genève", "Zug", "Gent", "Århus", "東京", "São Paulo"]
    model, X = relabelled(regression, towns, "abcdef")
    booster, expected = model.to_xgboost(), regression.raw()
    assert_xgboost_agrees(booster, model, X, expected)
    in_polars = pl.from_pandas(X).cast({"town": pl.Enum(list(X["town"].cat.categories[::-1]))})
    in_polars = in_polars.cast({"code": pl.Enum(list("fedcba"))})
    np.testing.assert_allclose(booster.inplace_predict(in_polars), expected, **FLOAT32)


def test_an_xgboost_that_can_misread_such_labels_is_named(regression, monkeypatch):
    monkeypatch.setattr(xgboost, "__version__", "3.2.0")
    with pytest.warns(UserWarning, match=r"\['town'\] have labels outside ASCII"):
        relabelled(regression, ["Zürich"], range(6))[0].to_xgboost()


@pytest.mark.parametrize(
    ("codes", "megabytes"),
    [([9_000_001, 3, 4096, 200_000, 0, 1], 0.2), ([131_071, 131_072, 131_074, 10**6, 0, 1], 2)],
)
def test_large_labels_make_a_small_xgboost_model(regression, codes, megabytes):
    model, X = relabelled(regression, [], codes)
    saved = model.to_xgboost().save_raw("ubj")
    assert len(saved) < megabytes * 1e6
    assert_xgboost_agrees(xgboost.Booster(model_file=saved), model, X, regression.raw())


def test_xgboost_recodes_frames_for_a_model_that_was_fitted_on_an_array(regression):
    schema = dataclasses.replace(regression.model.schema, names=None)
    model = dataclasses.replace(regression.model, schema=schema)
    assert_xgboost_agrees(model.to_xgboost(), model, regression.X, regression.raw())


def test_xgboost_keeps_rounds_and_covers(classes):
    booster, matrix = classes.model.to_xgboost(), classes.model.encode(classes.X)
    assert booster.num_boosted_rounds() == classes.model.n_estimators
    expected = classes.model.predict(classes.X, raw=True, n_estimators=5)
    np.testing.assert_allclose(
        booster.inplace_predict(matrix, iteration_range=(0, 5)), expected, **FLOAT32
    )
    contributions = booster.predict(
        xgboost.DMatrix(matrix, feature_names=booster.feature_names), pred_contribs=True
    )
    np.testing.assert_allclose(contributions, classes.model.shap_values(classes.X), **FLOAT32)


def test_names_that_xgboost_bans_are_left_out(regression):
    schema = dataclasses.replace(regression.model.schema, names=("a<b", "x[0]", "ü", '"', "$"))
    model = dataclasses.replace(regression.model, schema=schema)
    np.testing.assert_allclose(
        in_xgboost(model, regression.model.encode(regression.X)), regression.raw(), **FLOAT32
    )


def test_onnx_node_ids_count_up_from_zero_in_each_tree(vector_leaves):
    attributes = {a.name: a for a in vector_leaves.model.to_onnx().graph.node[1].attribute}
    trees, nodes = attributes["nodes_treeids"].ints, attributes["nodes_nodeids"].ints
    assert b"BRANCH_EQ" in attributes["nodes_modes"].strings
    assert list(trees) == sorted(trees)
    assert list(nodes) == [node for size in np.bincount(trees) for node in range(size)]


@pytest.mark.parametrize("period", [12, 24])
def test_sines_and_cosines_export_in_float32(fit_like, served, period):
    """Equal angles give values that differ in their last bits, which float32 cannot tell apart."""
    rng = np.random.default_rng(0)
    angle = 2 * np.pi * rng.integers(10 * period, size=600) / period
    case = fit_like(rng.normal(size=600), size=np.sin(angle), steps=np.cos(angle))
    scores = served(case.model, case.model.encode(case.X))
    np.testing.assert_allclose(scores, case.raw(), **FLOAT32)


@pytest.mark.parametrize(
    ("base", "step", "outlier"), [(1e12, 0.25, 1e12), (2.0**52, 1, 0), (1, 1e-10, 0)]
)
def test_small_differences_that_are_not_rounding_stay_apart(fit_like, base, step, outlier):
    level = np.arange(600) % 10
    size = np.append(base + step * level[:-1], outlier)
    case = fit_like(1.0 * (level > 4), size=size)
    assert abs(case.raw() - case.y)[:-1].max() < 0.1


def test_infinities_in_onnx(fit_like, table):
    case = fit_like(size=np.array([-np.inf, 0, np.nan, np.inf])[np.digitize(table[1], [-1, 0, 1])])
    np.testing.assert_allclose(
        in_onnx(case.model, case.model.encode(case.X)), case.raw(), **FLOAT32
    )


def test_bins_that_float32_merges_are_refused_by_name(too_fine, served):
    with pytest.raises(ValueError, match=r"float32 would merge .* 'size'"):
        served(too_fine.model, too_fine.model.encode(too_fine.X))


def test_onnx_in_float64_keeps_them_apart(too_fine):
    scores = in_onnx(too_fine.model, too_fine.model.encode(too_fine.X), "float64")
    np.testing.assert_allclose(scores, too_fine.raw(), **FLOAT32)


def test_labels_that_xgboost_cannot_hold(fit_like, table):
    case = fit_like(code=pd.Categorical(table[0]["code"].astype(float) / 10 - 1))
    with pytest.raises(ValueError, match="'code' has other numbers"):
        case.model.to_xgboost()
    np.testing.assert_allclose(
        in_onnx(case.model, case.model.encode(case.X)), case.raw(), **FLOAT32
    )


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_scores_outside_float32_are_refused(fit_like, table, served, scale):
    case = fit_like(table[1] * scale)
    with pytest.raises(ValueError, match="Rescale y"):
        served(case.model, case.model.encode(case.X))


def test_linear_learners_are_refused(linear, served):
    with pytest.raises(ValueError, match='base_learner="linear"'):
        served(linear.model, linear.model.encode(linear.X))
