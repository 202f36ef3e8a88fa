"""`jb.losses.likelihood`, `Loss.distribution` and `Loss(optimizer=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from common import regression
from numpy.testing import assert_allclose
from scipy import stats

import jaxboost as jb
from benchmarks import families
from jaxboost.losses import likelihood


@pytest.mark.parametrize(
    ("name", "method"), [("Gamma", "auto"), ("Normal", "natural"), ("Categorical", "auto")]
)
def test_a_family_recovers_its_parameters(name, method):
    score, error = families.recover(name, method=method)
    assert score > families.LEAST_SCORE
    assert error < families.MOST_ERROR


@pytest.mark.parametrize(
    ("family", "options", "link"),
    [
        (dist.StudentT, {}, ("exp", None, "exp")),
        (dist.Normal, {"scale": 2.0}, None),
        (dist.Bernoulli, {}, "sigmoid"),
        (dist.BernoulliLogits, {}, None),
        (dist.Binomial, {"total_count": 5}, "sigmoid"),
        (dist.Categorical, {"n_outputs": 4}, "softmax"),
        (dist.MultivariateNormal, {"n_outputs": 5}, (None, None, "exp", None, "exp")),
    ],
)
def test_links_follow_the_constraints(family, options, link):
    assert likelihood(family, **options).link == link


def test_a_class_and_a_function_give_the_distribution_that_predict_describes():
    X, y = regression()
    by_class = likelihood(dist.Normal)
    by_function = likelihood(lambda f: dist.Normal(f[0], jnp.exp(f[1])), n_outputs=2)
    for loss in (by_class, by_function):
        model = jb.fit(loss, X, y, n_estimators=3)
        loc, log_scale = model.predict(X, raw=True).T
        expected, levels = stats.norm(loc, np.exp(log_scale)), np.array([[0.05], [0.95]])
        got = loss.distribution(model, X)
        assert_allclose(got.log_prob(y), expected.logpdf(y), atol=1e-4)
        assert -expected.logpdf(y).mean() == pytest.approx(model.history["train_loss"][-1])
        assert_allclose(got.icdf(levels), expected.ppf(levels), atol=1e-5)
        assert_allclose(got.mean, loc, atol=1e-6)
        z = (got.sample(jax.random.key(0), (5,)) - loc) / np.exp(log_scale)
        assert z.shape == (5, len(y))
        assert_allclose(z.std(1), 1, atol=0.15)


@pytest.mark.parametrize(
    ("family", "f", "expected", "tolerance"),
    [
        (dist.Normal, [3.0, np.log(0.5)], np.diag([4.0, 2.0]), 1.5),
        (dist.Poisson, np.log(1e-4), [[1e-4]], 1e-8),  # no draw would be above 0
    ],
)
def test_the_sampled_fisher_matrix(family, f, expected, tolerance):
    fisher = jax.jit(likelihood(family).family.fisher)(0.0, jnp.asarray(f))
    assert_allclose(fisher, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: likelihood(dist.Normal(0, 1)), "not an instance"),
        (lambda: likelihood(dist.Normal, sd=1), "no parameter 'sd'"),
        (lambda: likelihood(dist.Normal, loc=0, scale=1), "no parameter left"),
        (lambda: likelihood(dist.Dirichlet), "pass n_outputs"),
        (lambda: likelihood(dist.MultivariateNormal, n_outputs=4), "cannot take 4"),
        (lambda: likelihood(dist.Binomial), "total_count"),
        (lambda: likelihood(lambda f: dist.Normal(f)), "needs n_outputs"),
        (lambda: likelihood(dist.Gamma).check(np.array([1.0, -2])), "row 1 is -2"),
        (lambda: likelihood(dist.Poisson).check(np.array([1.5])), "row 0 is 1.5"),
        (lambda: likelihood(dist.Normal).check(np.ones((4, 2))), r"shape \(rows\)"),
        (lambda: jb.losses.squared().distribution(None, None), "no distribution"),
        (lambda: jb.Loss(jnp.subtract, optimizer=optax.sgd(1)), "pass params"),
        (lambda: jb.Loss(jnp.subtract, params=0.0, optimizer=optax.sgd), "optax optimiser"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def normal(y, f, params):
    return params["log_scale"] + ((y - f) * jnp.exp(-params["log_scale"])) ** 2 / 2


@pytest.mark.parametrize("name", ["adam", "lbfgs", "frozen"])
def test_an_optax_optimiser_learns_the_parameters_and_history_records_them(name):
    optimizers = {"adam": optax.adam(0.03), "lbfgs": optax.lbfgs(), "frozen": optax.set_to_zero()}
    X, y = regression()
    loss = jb.Loss(normal, params={"log_scale": 0.0}, optimizer=optimizers[name])
    model = jb.fit(loss, X, y, n_estimators=30)
    expected = 0 if name == "frozen" else np.log(np.std(y - model.predict(X)))
    assert model.loss_params["log_scale"] == pytest.approx(expected, abs=0.03)
    assert model.history["params.log_scale"][-1] == model.loss_params["log_scale"]
    assert (np.diff(model.history["train_loss"]) <= 0).all()
