"""What a fit makes of the user's function: its errors, its captured values, and autodiff's traps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from common import regression, squared, table
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxboost as jb
from jaxboost.data.rows import Rows
from jaxboost.objectives.binding import bind
from jaxboost.sharding.deal import Deal


def derivatives(loss, y, f):
    with jax.enable_x64(True):
        objective = bind(
            jb.Loss(loss), Rows.of(table(f), y), np.dtype(float), Deal.whole(len(f)), {}
        )
        results = jax.jit(lambda o, f: (o.losses(f), *o.derivatives(f)))(
            objective, np.array([f], float)
        )
    return [np.ravel(result) for result in results]


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, f: jnp.maximum(f, 0) - y * f + jnp.log1p(jnp.exp(-jnp.abs(f))),
        lambda y, f: jnp.maximum(0, -f) + (1 - y) * f + jnp.log1p(jnp.exp(-jnp.abs(f))),
        lambda y, f: jnp.where(f > 0, f, 0) - y * f + jnp.log(1 + jnp.exp(-jnp.abs(f))),
        lambda y, f: jnp.logaddexp(0, f) - y * f,
        lambda y, f: jnp.log(1 + jnp.exp(f)) - y * f,
        lambda y, f: jnp.log1p(jnp.exp((1 - 2 * y) * f)),
        lambda y, f: -y * jnp.log(jax.nn.sigmoid(f)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(f)),
        lambda y, f: -y * jnp.log(p := 1 / (1 + jnp.exp(-f))) - (1 - y) * jnp.log(1 - p),
    ],
)
def test_every_spelling_of_the_logistic_loss_has_its_derivatives(loss):
    y, f = np.array([0, 1, 1, 0, 1.0]), np.array([0, 0, 0.7, 2000, -2000])
    expected = np.logaddexp(0, f) - y * f, expit(f) - y, expit(f) * expit(-f)
    assert_allclose(derivatives(loss, y, f), expected, atol=1e-14)


def test_log_cosh_neither_overflows_nor_rounds_away():
    r = np.array([1e-9, 1, -1e5])
    value, g, _ = derivatives(lambda y, f: jnp.log(jnp.cosh(f - y)), 0 * r, r)
    assert_allclose([value, g], [[5e-19, math.log(math.cosh(1)), 1e5 - math.log(2)], np.tanh(r)])


def test_a_kink_gets_its_middle_subgradient():
    assert_allclose(derivatives(lambda y, f: jnp.abs(y - f), [0, 3.0], [0, 3])[1], 0)


def test_the_unused_branch_of_a_where_does_not_leak():
    _, g, h = derivatives(lambda y, f: jnp.where(f > 1, 2 * jnp.sqrt(f), f + 1), [0, 0.0], [-4, 4])
    assert_allclose([g, h], [[1, 0.5], [0, -1 / 16]])


def start(loss, dtype=float):
    return jb.fit(loss, table([0, 0]), np.array([1, 3], dtype), n_estimators=0).f0


def test_each_fit_uses_the_loss_as_it_is_now():
    number, array = [1.0], np.ones(2)
    loss = lambda y, f: squared(y + number[0] + jnp.sum(array), f)
    assert start(loss) == pytest.approx(5)
    number[0] = 2.0
    assert start(loss) == pytest.approx(6)
    array[0] = 11
    assert start(loss) == pytest.approx(16)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_changed_derivative_rule_is_noticed(kind):
    def with_slope(slope):
        if kind == "jvp":
            same = jax.custom_jvp(lambda x: x)
            same.defjvps(lambda tangent, *_: slope * tangent)
        else:
            same = jax.custom_vjp(lambda x: x)
            same.defvjp(lambda x: (x, None), lambda _, cotangent: (slope * cotangent,))
        return lambda y, f: same(f) + f**2

    assert [derivatives(with_slope(slope), [0.0], [1])[1] for slope in (2.0, 3.0)] == [4, 5]


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32")])
def test_a_captured_array_serves_both_precisions_and_the_users_own_jit(dtypes):
    scales = np.array([1 + 1e-9, 2.0])
    loss = lambda y, f: jnp.sum((scales * y - f) ** 2)
    own = jax.jit(lambda f: loss(1.0, f))
    for dtype in dtypes:
        assert start(loss, dtype) == pytest.approx(
            scales.sum(), rel=1e-6 if dtype == "float32" else 1e-14
        )
        assert own(0.0) == pytest.approx(5)
    assert not jax.config.jax_enable_x64


def test_unsigned_and_boolean_labels_act_as_floats():
    X, z = regression()
    loss = lambda y, f: jnp.exp(-(2 * y - 1) * f)
    expected = jb.fit(loss, X, (z > 0).astype(float), n_estimators=5).predict(X)
    for dtype in (np.uint8, bool):
        assert_allclose(
            jb.fit(loss, X, (z > 0).astype(dtype), n_estimators=5).predict(X), expected, atol=1e-12
        )


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda y, f: np.log1p(np.exp(y - f)), "jax.numpy"),
        (lambda y, f: y - f if y > f else f - y, "jnp.where"),
        (lambda y, f: math.exp(f) - y * f, "jax.numpy"),
        (lambda y, f: jnp.stack([y - f, f]) ** 2, "jnp.sum"),
        (lambda y, f: jnp.log(-1 - (y - f) ** 2), "NaN or infinite at the start"),
        (lambda y, f: -((y - f) ** 2), "no minimum"),
        (lambda y, f: f - y, "no minimum"),
        (lambda y, f: (y - f[0]) ** 2, "n_outputs"),
        (lambda y, f: y**2, "does not depend on f"),
        ("squared", "must be a function"),
    ],
)
def test_a_loss_that_cannot_work_says_how_to_rewrite_it(loss, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        jb.fit(loss, *regression())


def test_a_loss_with_a_restricted_domain_starts_inside_it():
    assert start(lambda y, f: f - y * jnp.log(f)) == pytest.approx(2)


def test_refresh_drives_training_while_the_log_keeps_the_first_args():
    X, y = regression()
    shifted = lambda y, f, shift: squared(y + shift, f)
    loss = jb.Loss(shifted, args={"shift": 0}, refresh=lambda y, F, w: {"shift": jnp.size(F) / 800})
    model = jb.fit(loss, X, y)
    assert np.mean(model.predict(X) - y) == pytest.approx(0.5, abs=0.01)
    assert model.history["train_loss"][-1] == pytest.approx(np.mean(squared(y, model.predict(X))))
