"""A rate, λ and monotone direction for each output."""

import jax.numpy as jnp
import numpy as np
import pytest
from common import regression, squared
from numpy.testing import assert_allclose

import jaxboost as jb

X, Y = regression()
TARGETS = np.column_stack([Y, X[:, 1] - Y, Y**2])
APART = jb.Loss(lambda y, f: jnp.sum(squared(y, f)), n_outputs=3)
RATES, LAMBDAS, DIRECTIONS = [0.3, 0.05, 0.1], [0, 50, 3], [1, -1, 0]
EACH = {"learning_rate": RATES, "reg_lambda": LAMBDAS, "monotone_constraints": {1: DIRECTIONS}}


@pytest.mark.parametrize("multi_strategy", ["one_output_per_tree", "sequential"])
def test_independent_outputs_train_as_they_would_alone(multi_strategy):
    shared = {"method": "newton", "n_estimators": 5}
    model = jb.fit(
        APART, X, TARGETS, multi_strategy=multi_strategy, eval_set=(X, TARGETS), **EACH, **shared
    )
    for k in range(3):
        own = {"learning_rate": RATES[k], "reg_lambda": LAMBDAS[k]}
        alone = jb.fit(
            squared, X, TARGETS[:, k], monotone_constraints={1: DIRECTIONS[k]}, **own, **shared
        )
        assert_allclose(model.predict(X)[:, k], alone.predict(X), atol=1e-9)
    assert_allclose(model.history["valid_loss"], model.history["train_loss"])
    assert_allclose(model.history["output_rates"][-1], RATES)


def test_vector_leaves_keep_each_outputs_direction():
    options = {"multi_strategy": "multi_output_tree", "n_estimators": 10}
    model = jb.fit(APART, X, TARGETS, **EACH, **options)
    model = jb.fit(APART, X, TARGETS, init_model=model, **EACH, **options)
    change = model.predict(X + np.array([0, 0.5, 0])) - model.predict(X)
    assert (change * DIRECTIONS >= -1e-12).all()
    assert change[:, 2].min() < 0 < change[:, 2].max()
    with pytest.raises(ValueError, match="do not obey"):
        jb.fit(APART, X, TARGETS, init_model=model, monotone_constraints={1: DIRECTIONS[::-1]})


@pytest.mark.parametrize("name", EACH)
def test_the_number_of_values_must_be_that_of_the_outputs(name):
    with pytest.raises(ValueError, match=f"{name}.*each of the loss's 1 output"):
        jb.fit(squared, X, Y, **{name: EACH[name]})
