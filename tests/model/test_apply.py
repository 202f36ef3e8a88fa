"""The model as a pytree and as a JAX function."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb


@pytest.mark.parametrize("x64", [False, True])
def test_apply_gives_the_raw_scores(case, awkward_rows, x64):
    X = awkward_rows(case)
    with jax.enable_x64(x64):
        scores = jax.jit(jb.Model.apply)(case.model, case.model.encode(X), base_margin=0)
    assert scores.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(scores, case.raw(X), atol=1e-12 if x64 else 1e-5)


def test_vmap_over_rows_and_over_models(classes):
    model, matrix = classes.model, classes.model.encode(classes.X)
    np.testing.assert_allclose(jax.vmap(model.apply)(matrix), classes.raw(), atol=1e-5)
    shifted = dataclasses.replace(model, constant=model.constant + 1)
    both = jax.vmap(lambda model: model.apply(matrix))(
        jax.tree.map(lambda *x: jnp.stack(x), model, shifted)
    )
    np.testing.assert_allclose(both, [classes.raw(), classes.raw() + 1], atol=1e-5)


def test_the_gradient_in_a_leaf_is_its_rows_times_its_step(regression):
    forest = regression.model.forest
    gradient = jax.grad(lambda model: model.apply(regression.X).sum())(regression.model)
    np.testing.assert_allclose(gradient.constant, [len(regression.X)])
    np.testing.assert_allclose(gradient.forest.value[:, 0], 0.3 * forest.weight, rtol=1e-5)


def test_jit_tells_models_apart_by_their_splits(regression):
    model, matrix, apply = (
        regression.model,
        regression.model.encode(regression.X),
        jax.jit(jb.Model.apply),
    )
    moved = dataclasses.replace(
        model, forest=dataclasses.replace(model.forest, threshold=model.forest.threshold + 1)
    )
    for each in (model, moved):
        np.testing.assert_allclose(apply(each, matrix), each.predict(regression.X), atol=1e-5)


@pytest.mark.parametrize("name", ["classes", "linear"])
def test_a_model_that_comes_out_of_jit_is_a_whole_model(request, name, tmp_path):
    case = request.getfixturevalue(name)
    model = jax.jit(lambda model: model)(case.model)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        jb.load(tmp_path / "model").predict(case.X), model.predict(case.X), strict=True
    )
    np.testing.assert_allclose(
        list(model.staged_predict(case.X, raw=True))[-1], case.raw(), atol=1e-5
    )
    np.testing.assert_allclose(model.shap_values(case.X).sum(-1), case.raw(), atol=1e-5)


def test_labels_that_are_numbers_stand_for_themselves(regression):
    X = regression.X.assign(town=None)
    matrix = X.astype(float).to_numpy()
    np.testing.assert_array_equal(regression.model.encode(X), matrix)
    np.testing.assert_allclose(
        regression.model.apply(matrix), regression.model.predict(matrix), atol=1e-5
    )


def test_margins(with_margin):
    model, _, X, _, margin = with_margin
    np.testing.assert_allclose(
        model.apply(X, base_margin=margin), model.predict(X, base_margin=margin), atol=1e-5
    )
    with pytest.raises(ValueError, match="fitted with a base_margin"):
        model.apply(X)
    with pytest.raises(ValueError, match=r"base_margin must be one number or have shape \(600,\)"):
        model.apply(X, base_margin=margin[:5])


def test_bins_that_float32_merges_are_refused_by_name(too_fine):
    model, matrix = too_fine.model, too_fine.model.encode(too_fine.X)
    with pytest.raises(ValueError, match=r"float32 would merge .* 'size'"):
        jax.jit(model.apply)(matrix)
    with pytest.raises(ValueError, match=r"float32 would merge .* 'size'"):
        jb.replay(model, too_fine.loss, too_fine.X, too_fine.y)
    with jax.enable_x64(True):
        np.testing.assert_allclose(model.apply(matrix), too_fine.raw(), atol=1e-12)


def test_labels_that_float32_merges_are_refused_by_name(fit_like, table):
    case = fit_like(code=(table[0]["code"].astype(int) + 2**30).astype("category"))
    with pytest.raises(ValueError, match=r"float32 would merge .* 'code'"):
        case.model.apply(case.X)


def test_misuse(regression):
    with pytest.raises(ValueError, match="trained on 5 columns"):
        regression.model.apply(np.zeros((3, 4)))
    with pytest.raises(TypeError, match=r"model\.encode"):
        regression.model.apply(regression.X.to_numpy())
    with pytest.raises(TypeError, match=r"only model\.apply"):
        jax.jit(lambda model: model.predict(regression.X))(regression.model)
