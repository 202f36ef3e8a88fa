"""What a fit makes of the user's function: its errors, its captured values and autodiff's traps."""

import dataclasses
import gc
import math
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from common import STUMP, regression, softmax, squared, table
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxboost as jb
from jaxboost.losses.loss import as_loss
from jaxboost.objectives import logarithm, tracing


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def traced(loss, y=(0.0,), rows=None, **options):
    """The traced loss, its params and its args."""
    loss, y = as_loss(loss), y if isinstance(y, dict) else np.asarray(y)
    rest = tracing.loss_arguments(loss, {}, float)
    return tracing.trace_loss(loss, y, float, *rest, rows, **options), *rest


def derivatives(loss, y, f):
    """Each row's loss, g and h, which must be the same in forward and reverse mode."""
    y = y if isinstance(y, dict) else np.asarray(y)
    with jax.enable_x64(True):
        function, *rest = traced(loss, y)

        def row(y, f):
            value = lambda f: function(y, f[None], *rest)
            slope = lambda f: jax.jvp(value, (f,), (1.0,))[1]
            both = [jax.jvp(first, (f,), (1.0,)) for first in (slope, jax.grad(value))]
            return value(f), *both

        value, forward, reverse = jax.jit(jax.vmap(row))(y, np.array(f, float))
    assert_allclose(forward, reverse, rtol=1e-6, atol=1e-14)
    return np.array([value, *forward])


def start(loss, dtype=float):
    return jb.fit(loss, table([0, 0]), np.array([1, 3], dtype), n_estimators=0).f0


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, f: jnp.logaddexp(0, f) - y * f,
        lambda y, f: jnp.log(1 + jnp.exp(f)) - y * f,
        lambda y, f: jnp.log1p(jnp.exp((1 - 2 * y) * f)),
        lambda y, f: -y * jnp.log(jax.nn.sigmoid(f)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(f)),
        lambda y, f: -y * jnp.log(p := jax.nn.sigmoid(f)) - (1 - y) * jnp.log1p(-p),
        lambda y, f: -y * jnp.log(p := 1 / (1 + jnp.exp(-f))) - (1 - y) * jnp.log(1 - p),
        lambda y, f: -y * jnp.log(p := jnp.exp(f) / (1 + jnp.exp(f))) - (1 - y) * jnp.log(1 - p),
        jax.checkpoint(lambda y, f: jnp.log(1 + jnp.exp(f)) - y * f),
        lambda y, f: lax.cond(y > 0, lambda: jnp.log1p(jnp.exp(-f)), lambda: jnp.log1p(jnp.exp(f))),
        jb.Loss(lambda y, f, a: jnp.log(a + jnp.exp(f)) - y * f, args={"a": 1.0}),
        jb.Loss(lambda y, f, b: jnp.log(b * jnp.exp(f) + 1) - y * f, args={"b": 1.0}),
        jb.Loss(lambda y, f, b: jnp.log1p(jnp.exp(f) / b) - y * f, args={"b": 1.0}),
    ],
)
def test_every_spelling_of_the_logistic_loss_has_its_derivatives(loss):
    y, f = np.array([0, 1, 1, 0, 1.0]), np.array([0, 0, 0.7, 2000, -2000])
    expected = np.logaddexp(0, f) - y * f, expit(f) - y, expit(f) * expit(-f)
    assert_allclose(derivatives(loss, y, f), expected, atol=1e-14)
    with jax.enable_x64(True):
        loss, y, f = as_loss(loss), np.float32([1]), np.float32([-2000])
        rest = tracing.loss_arguments(loss, {}, np.float32)
        function = tracing.trace_loss(loss, y, np.float32, *rest)
        value, g = jax.jit(jax.value_and_grad(function, 1))(y[0], f, *rest)
    assert (value, g, g.dtype) == (2000, -1, np.float32)


def test_the_log_of_a_sum_keeps_its_value_whatever_the_sign_of_the_other_term():
    y, f = np.array([-1, 0, 1e9, 5, -1]), np.array([1, -30, 1, 3, 900])
    share = 1 / (1 + y * np.exp(-f))
    expected = f - np.log(share), share, share**2 * y * np.exp(-f)
    actual = derivatives(lambda y, f: jnp.log(y + jnp.exp(f)), y, f)
    assert_allclose(actual, expected, rtol=1e-12, atol=1e-15)


def test_the_loss_as_written_overflows(x64):
    function, *rest = traced(lambda y, f: jnp.log(1 + jnp.exp(f)), stabilize=False)
    assert function(np.float64(0), np.array([2000.0]), *rest) == np.inf


def test_log_cosh_neither_overflows_nor_rounds_away():
    r = np.array([1e-9, 1, -1e5])
    value, g, _ = derivatives(lambda y, f: jnp.log(jnp.cosh(f - y)), 0 * r, r)
    assert_allclose([value, g], [[5e-19, math.log(math.cosh(1)), 1e5 - math.log(2)], np.tanh(r)])


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_the_vectorised_logarithms_are_right_to_the_last_place(name, x64):
    rng = np.random.default_rng(0)
    small = 10 ** rng.uniform(-300, 0, 3000)
    x = np.concatenate([small, -small, 1 / small, 1 + small, rng.uniform(-1, 3, 20000)])
    x = np.append(x, [0, -0.0, 1, -1, -2, np.inf, -np.inf, np.nan, np.finfo(float).max])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(float)
    actual = np.asarray(jax.jit(getattr(logarithm, name))(x))
    finite = np.isfinite(expected)
    assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_in_softplus_is_right_to_three_units_in_the_last_place(dtype, x64):
    rng = np.random.default_rng(0)
    x = np.concatenate([10 ** rng.uniform(-30, 0, 3000), rng.random(20000), [0, 1]]).astype(dtype)
    actual = np.asarray(jax.jit(logarithm.log1p_of_fraction)(x))
    np.testing.assert_array_max_ulp(actual, np.log1p(x.astype(np.longdouble)).astype(dtype), 3)


def test_the_unused_branch_of_a_where_does_not_leak_in_forward_mode(x64):
    function, *rest = traced(lambda y, f: jnp.where(f > 1, 2 * jnp.sqrt(f), f + 1))
    assert jax.jacfwd(function, 1)(np.float64(0), np.array([-4.0]), *rest) == 1


def test_the_unused_branch_of_a_cond_does_not_leak():
    loss = lambda y, f: lax.cond(f > 1, lambda: 2 * jnp.sqrt(f), lambda: f + 1)
    assert_allclose(derivatives(loss, [0, 0.0], [-4, 4])[1:], [[1, 0.5], [0, -1 / 16]])


@jax.custom_vjp
def hinge_with_vjp(r):
    return jnp.maximum(r, 0)


hinge_with_vjp.defvjp(lambda r: (hinge_with_vjp(r), r), lambda r, ct: (ct * (r > 0),))

HINGES = {
    "maximum": lambda r: jnp.maximum(r, 0),
    "relu": jax.nn.relu,
    "max": lambda r: jnp.max(jnp.array([r, 0])),
    "min": lambda r: -jnp.min(jnp.array([-r, 0])),
    "argmax": lambda r: r * jnp.argmax(jnp.array([0, r])),
    "clip": lambda r: jnp.clip(r, 0),
    "clamp": lambda r: lax.clamp(0.0, r, 9.0),
    "sort": lambda r: jnp.sort(jnp.array([r, 0]))[1],
    "top_k": lambda r: lax.top_k(jnp.array([r, 0]), 1)[0][0],
    "cummax": lambda r: lax.cummax(jnp.array([0, r]))[1],
    "where": lambda r: jnp.where(r > 0, r, 0),
    "select": lambda r: jnp.select([r > 0], [r]),
    "piecewise": lambda r: jnp.piecewise(r, [r > 0], [lambda r: r, 0]),
    "cond": lambda r: lax.cond(r > 0, lambda: r, lambda: 0.0),
    "in a branch": lambda r: lax.cond(r < 9, jax.nn.relu, lambda r: r, r),
    "checkpoint": jax.checkpoint(lambda r: jnp.maximum(r, 0)),
    "indicator": lambda r: r * lax.stop_gradient(r > 0),
    "signbit": lambda r: r * ~jnp.signbit(r),
    "power": lambda r: (r + (r**2) ** 0.5) / 2,
    "norm": lambda r: (r + jnp.linalg.norm(r[None])) / 2,
    "custom_vjp": hinge_with_vjp,
}


@pytest.mark.parametrize("name", HINGES)
def test_a_kink_is_found_however_it_is_written(name, x64):
    function, *rest = traced(lambda y, f: HINGES[name](y - f))
    at_kink = jax.jit(jax.vmap(lambda f: function.at_kink(np.float64(1), f[None], *rest)))
    assert function.has_kinks
    assert at_kink(np.array([0.5, 1, 1.5])).tolist() == [False, True, False]


def test_only_plain_arithmetic_is_cheap(x64):
    assert traced(lambda y, f: jnp.where(y > f, 3 * (y - f), f - y))[0].is_cheap
    assert not traced(lambda y, f: jnp.exp(0 * f) * abs(y - f))[0].is_cheap
    assert not traced(lambda y, f: hinge_with_vjp(y - f))[0].is_cheap


def test_any_point_may_be_on_a_kink_inside_a_loop(x64):
    function, *rest = traced(lambda y, f: lax.map(jnp.abs, jnp.array([y - f, f])).sum())
    assert function.at_kink(np.float64(1), np.ones(1), *rest)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (softmax, [0]),
        (jb.Loss(lambda y, f: -jax.nn.log_softmax(f)[y], n_outputs=3), [0]),
        (jb.losses.softmax(3), [0]),
        (jb.losses.logistic(), [0]),
        (jb.losses.poisson(), [0]),
        (lambda y, f: -jax.nn.log_sigmoid(f) - jax.scipy.special.log_ndtr(abs(y) - f), [0.0]),
        (jb.losses.cox(), {"time": np.ones(9), "event": np.ones(9, bool)}),
    ],
)
def test_a_smooth_loss_has_no_kinks(loss, y, x64):
    assert not traced(loss, y, 9 if isinstance(y, dict) else None)[0].has_kinks


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, f: jnp.maximum(f, 0) - y * f + jnp.log1p(jnp.exp(-jnp.abs(f))),
        lambda y, f: jax.nn.relu(-f) + (1 - y) * f + jnp.log(1 + jnp.exp(-jnp.abs(f))),
    ],
)
def test_a_fit_takes_the_true_slope_where_branches_meet(loss):
    y = np.array([0, 0, 0, 1, 1, 1, 1, 0.0])
    X = table(np.arange(8) // 4)
    model = jb.fit(loss, X, y, method="newton", init=0, **STUMP)
    assert_allclose(model.predict(X)[[0, -1]], [-1, 1])


def exp_by_ode(f):
    return odeint(lambda z, t, f: f * z, 1.0, jnp.array([0.0, 1]), f, rtol=1e-10, atol=1e-10)[1]


def exp_by_while_loop(f):
    def add_term(state):
        n, term, total = state
        return n + 1, term * f / n, total + term

    return lax.while_loop(lambda state: state[0] < 30, add_term, (1, 1.0, 0.0))[2]


@jax.custom_vjp
def exp_with_vjp(f):
    return jnp.exp(f)


exp_with_vjp.defvjp(lambda f: (exp_with_vjp(f),) * 2, lambda value, ct: (ct * value,))


def on_host(f):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(f.shape, f.dtype), f)


exp_by_callback = jax.custom_jvp(on_host)
exp_by_callback.defjvps(lambda tangent, value, f: tangent * exp_by_callback(f))
exp_with_one_derivative = jax.custom_jvp(on_host)
exp_with_one_derivative.defjvps(lambda tangent, value, f: tangent * on_host(f))
exp_with_backward_callback = jax.custom_vjp(lambda f: jnp.exp(f))
exp_with_backward_callback.defvjp(
    lambda f: (jnp.exp(f), f), lambda f, ct: (ct * exp_by_callback(f),)
)


@pytest.mark.parametrize(
    ("exp", "has_h"),
    [
        (exp_by_ode, True),
        (exp_by_while_loop, True),
        (exp_with_vjp, True),
        (exp_by_callback, True),
        (exp_with_backward_callback, True),
        (lambda f: lax.map(exp_by_callback, f[None])[0], True),
        (exp_with_one_derivative, False),
    ],
)
def test_whatever_has_a_gradient_gets_every_derivative(exp, has_h):
    y, f = np.array([1.0, 3]), np.array([0.1, -0.7])
    expected = np.exp(f) - y * f, np.exp(f) - y, np.exp(f) * has_h
    actual = derivatives(lambda y, f: exp(f) - y * f, y, f)
    assert_allclose(actual, expected, rtol=1e-7 if exp is exp_by_ode else 1e-14)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_derivative_rule_may_close_over_the_target(kind):
    def loss(y, f):
        if kind == "jvp":
            inner = jax.custom_jvp(lambda f: squared(y, f))
            inner.defjvps(lambda tangent, _, f: tangent * (f - y))
        else:
            inner = jax.custom_vjp(lambda f: squared(y, f))
            inner.defvjp(lambda f: (inner(f), f), lambda f, ct: (ct * (f - y),))
        return inner(f)

    assert_allclose(derivatives(loss, [1.0], [4]).ravel(), [4.5, 3, 1])


def test_a_loss_with_no_second_derivative_trains():
    X, y = table([0, 0, 1, 1]), np.array([1.0, 3, 6, 8])
    model = jb.fit(lambda y, f: exp_with_one_derivative(f) - y * f, X, y, **STUMP)
    assert_allclose(np.exp(model.predict(X)), [2, 2, 7, 7], rtol=0.1)


def test_params_have_a_gradient_through_a_custom_vjp(x64):
    loss = jb.Loss(lambda y, f, p: exp_with_vjp(p["a"] * f), params={"a": 1})
    function, params, args = traced(loss)
    gradient = jax.grad(function, 2)(np.float64(0), np.array([2.0]), params, args)
    assert gradient["a"] == pytest.approx(2 * math.exp(2))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("exp", [jnp.exp, exp_with_vjp])
def test_tracing_works_under_jit_and_grad(exp, x64):
    def total(y, scale, captured):
        loss = jb.Loss(lambda y, f, scale: scale * exp(f * y) * captured, args={"scale": scale})
        rest = tracing.loss_arguments(loss, {}, float)
        return tracing.trace_loss(loss, y, float, *rest)(y[0], jnp.ones(1), *rest)

    with jax.enable_x64(x64):
        for _ in range(2):  # the second time, the code is cached
            y, scale, captured = jax.jit(jax.grad(lambda *xs: total(*xs), (0, 1, 2)))(
                jnp.ones(1), 2.0, 3.0
            )
            assert_allclose([y[0], scale, captured], np.array([6, 3, 2]) * math.e, rtol=1e-6)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_args_may_hold_a_random_key(make_key, x64):
    loss = jb.Loss(
        lambda y, f, key: squared(y + jax.random.normal(key), f), args={"key": make_key(0)}
    )
    assert derivatives(loss, [0.0], [0])[1, 0] == pytest.approx(-jax.random.normal(make_key(0)))


def test_only_the_numbers_of_a_module_are_learnt(x64):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Module:
        weight: jax.Array
        size: int
        activation: object

    loss = jb.Loss(
        lambda y, f, p: p["net"].activation(p["net"].weight[: p["net"].size].sum() * f) + p["b"],
        params={"net": Module(jnp.ones(3), 2, jnp.square), "b": 0},
    )
    function, params, args = traced(loss)
    gradient = jax.grad(function, 2)(np.float64(0), np.ones(1), params, args)
    whole = tracing.whole_params(loss, gradient)
    assert_allclose(whole["net"].weight, [4, 4, 0])
    assert (whole["b"], whole["net"].size, whole["net"].activation) == (1, 2, jnp.square)


BOOLEANS = {"a": np.array([False, False, True, True]), "b": np.array([False, True, False, True])}


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda a, b: ~a, [1, 1, 0, 0]),
        (lambda a, b: -a, [0, 0, -1, -1]),
        (lambda a, b: 2 * a - 1, [-1, -1, 1, 1]),
        (lambda a, b: a + b, [0, 1, 1, 2]),
        (lambda a, b: a - b, [0, -1, 1, 0]),
        (lambda a, b: a & ~b, [0, 0, 1, 0]),
        (lambda a, b: ~(a | (b > 0)), [1, 0, 0, 0]),
        (lambda a, b: jnp.where(~a, 5, 7), [5, 5, 7, 7]),
        (lambda a, b: jnp.array([5, 7])[~b], [7, 5, 7, 5]),
        (lambda a, b: (~jnp.stack([a, b]))[1], [1, 0, 1, 0]),
        (lambda a, b: lax.cond(a, lambda: ~b, lambda: b), [0, 1, 1, 0]),
    ],
)
def test_a_boolean_target_is_a_truth_value_and_a_number(expression, expected):
    loss = lambda y, f: expression(y["a"], y["b"]) * f
    assert_array_equal(derivatives(loss, BOOLEANS, np.ones(4))[1], expected)


def test_curvature_and_refresh_read_a_boolean_target_alike(x64):
    y = np.array([False, False, True])
    refresh = lambda y, F, w: {"n": (~y).sum()}
    loss = jb.Loss(squared, curvature=lambda y, f: 1 + ~y, refresh=refresh)
    assert tracing.trace_curvature(loss, y, float, None, {})(y[0], np.ones(1), None, {}) == 2
    assert tracing.trace_refresh(loss, y, float)(y, np.ones((1, 3)), np.ones(3)) == {"n": 2}


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda y, f: f[y].sum(), "as a mask"),
        (lambda y, f: f[~y].sum(), "as a mask"),
        (lambda y, f: f.at[y].set(0).sum(), "as a mask"),
        (lambda y, f: f @ ~(y + y), "logical_not"),
        (lambda y, f: f @ lax.map(lambda y: ~y, y), "logical_not"),
        (lambda y, f: jnp.mean(f, where=y), "y == 1"),
    ],
)
def test_an_unclear_use_of_a_boolean_target_is_refused(loss, advice, x64):
    with pytest.raises((TypeError, ValueError), match=advice):
        traced(jb.Loss(loss, over="batch"), BOOLEANS["a"], 4)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda y, f: f[y], [0, 2], [0, 3]),
        (lambda y, f: f[y], [0, 2], [-1, 1]),
        (lambda y, f: f[y - 1], [1, 3], [1, 4]),
        (lambda y, f: f[y].sum(), [[0, 2]], [[-1, 2]]),
        (lambda y, f: jnp.where(y >= 0, f[y], 0), [-1, 2], [-1, 3]),
        (lambda y, f: f[y.astype(int)], [0, 2.0], [0, 3.0]),
        (lambda y, f: optax.softmax_cross_entropy_with_integer_labels(f, y), [0, 2], [1, 3]),
    ],
)
def test_a_label_that_is_read_out_of_range_is_refused(fn, good, bad, x64):
    function, *rest = traced(jb.Loss(fn, n_outputs=3), good)
    tracing.check_indices(function, np.array(good), *rest)
    with pytest.raises(ValueError, match="0…2 when n_outputs=3"):
        tracing.check_indices(function, np.array(bad), *rest)


@pytest.mark.parametrize("outputs", [3, 20])
@pytest.mark.parametrize(
    "fn",
    [
        lambda y, f: jax.nn.logsumexp(f) - f[y],
        lambda y, f: jnp.exp(f)[y - 1] * f[y],
        lambda y, f: optax.softmax_cross_entropy_with_integer_labels(f, y),
    ],
)
def test_a_read_at_the_label_keeps_its_derivatives_and_needs_no_scatter(fn, outputs, x64):
    function, *rest = traced(jb.Loss(fn, n_outputs=outputs), [0, 2])
    y, f = np.array([0, 2, outputs - 1]), np.random.default_rng(0).normal(size=(3, outputs))
    rewritten = jax.vmap(jax.value_and_grad(lambda y, f: function(y, f, *rest), 1))
    found, expected = jax.jit(rewritten)(y, f), jax.jit(jax.vmap(jax.value_and_grad(fn, 1)))(y, f)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12), found, expected)
    assert f"{outputs}] = scatter" not in str(jax.make_jaxpr(rewritten)(y, f))


def test_a_read_past_the_end_keeps_its_fill_value(x64):
    loss = jb.Loss(lambda y, f: f.at[y + 1].get(mode="fill", fill_value=1) ** 2, n_outputs=3)
    function, *rest = traced(loss, [0, 2])
    f = np.array([2.0, 3.0, 4.0])
    assert [function(np.int64(y), f, *rest) for y in range(3)] == [9, 16, 1]


@pytest.mark.parametrize("over", ["batch", "group"])
def test_labels_are_checked_where_rows_interact(over, x64):
    loss = jb.Loss(lambda y, f, *mask: f[jnp.arange(len(y)), y].sum(), n_outputs=3, over=over)
    function, *rest = traced(loss, [0], 4)
    y, masks = np.array([0, 1, 2, 2]), []
    if over == "group":
        y, masks = y[None], [np.ones((1, 4), bool)]
    tracing.check_indices(function, y, *rest, *masks)
    for shift in (1, -1):
        with pytest.raises(ValueError, match="out of range"):
            tracing.check_indices(function, y + shift, *rest, *masks)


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


def test_functions_that_compute_alike_share_their_code(x64):
    def make(scale, threshold):
        return traced(lambda y, f: jnp.sum(scale * jax.nn.relu(y - f - threshold)))[0]

    first, same = make(np.ones(2), 5), make(np.ones(2), 5)
    rescaled, moved = make(np.zeros(2), 5), make(np.ones(2), 2)
    assert first.code is same.code is rescaled.code and first.code != moved.code
    assert first.digest == same.digest and len({first.digest, rescaled.digest, moved.digest}) == 3


def test_different_callbacks_share_no_code(x64):
    def make(power):
        def loss(y, f):
            return f * jax.pure_callback(lambda y: y**power, y, y)

        return traced(loss)[0]

    assert make(2).code != make(3).code and make(2).digest == make(2).digest


def test_the_digest_is_the_same_in_another_process():
    script = """
import jax, numpy as np, jaxboost as jb
from jaxboost.objectives.tracing import trace_loss
same = jax.custom_vjp(lambda x: x)
same.defvjp(lambda x: (x, None), lambda _, ct: (ct,))
loss = jb.Loss(lambda y, f: same(jax.nn.relu(f)) * jax.pure_callback(lambda y: y, y, y))
digest = trace_loss(loss, np.ones(1), float, None, {}).digest
"""
    here = {}
    exec(script, here)
    there = subprocess.check_output([sys.executable, "-c", script + "print(digest)"], text=True)
    assert there.strip() == here["digest"]


def test_old_code_and_captured_arrays_are_let_go(x64):
    scale = jnp.ones(2)
    code = weakref.ref(traced(lambda y, f, scale=scale: jnp.sum(scale * f))[0].code)
    scale = weakref.ref(scale)
    gc.collect()
    assert scale() is None and code() is not None
    for shift in range(40):
        traced(lambda y, f, shift=shift: f + shift)
    gc.collect()
    assert code() is None


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32")])
def test_a_captured_array_serves_both_precisions_and_the_users_own_jit(dtypes, wrap):
    scales = np.array([1 + 1e-9, 2.0])
    loss = wrap(lambda y, f: jnp.sum((scales * y - f) ** 2))
    traces = []
    own = jax.jit(lambda f: traces.append(f.shape) or loss(1.0, f))
    for dtype in dtypes:
        assert start(loss, dtype) == pytest.approx(
            scales.sum(), rel=1e-6 if dtype == "float32" else 1e-14
        )
        assert own(0.0) == pytest.approx(5)
    assert len(traces) == 1 and not jax.config.jax_enable_x64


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
        (lambda y, f: (f - y, 1.0), r"pair, like XGBoost's \(g, h\)"),
        (lambda y, f: (f - y, np.ones_like(f)), r"pair, like XGBoost's \(g, h\)"),
        (lambda predt, dtrain: predt - dtrain.get_label(), "objective for XGBoost"),
        (lambda y, f: None, "return statement"),
        (lambda y, f, delta: delta * f, r"called as loss\(y, f\).*args="),
        (jb.losses.squared, r"jb.losses.squared\(\)"),
        (optax.sigmoid_binary_cross_entropy, r"order \(f, y\)"),
        (lambda y, f: f[1] + (y - f[0]) ** 2, "traced with n_outputs=2"),
        (lambda y, f: -jax.nn.log_softmax(f) @ jnp.full(3, y), "traced with n_outputs=3"),
        (jb.Loss(lambda y, f: f[2] - y, n_outputs=2), "index 2 is out of range.*n_outputs=3"),
        (jb.Loss(lambda y, f: f[y], n_outputs=2), "needs integer labels"),
        (lambda y, f: on_host(f) - y * f, "cannot differentiate"),
        ("squared", "must be a function"),
    ],
)
def test_a_loss_that_cannot_work_says_how_to_rewrite_it(loss, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        jb.fit(loss, *regression())


def test_swapped_arguments_are_told_from_a_wrong_sign(x64):
    y = np.array([0, 1, 1.0])
    diagnose = lambda fn: tracing.diagnose_swapped_arguments(jb.Loss(fn), y, float, None, {})
    assert "order (f, y)" in diagnose(lambda a, b: jnp.exp(a) - a * b)
    assert diagnose(lambda y, f: y * f - jnp.exp(f)) is None
    assert diagnose(lambda y, f: -squared(y, f)) is None
    with pytest.raises(TypeError, match=r"order \(f, y\)"):
        traced(jb.Loss(lambda a, b: jax.nn.logsumexp(a) - a[b], n_outputs=3), [0])


def test_the_order_of_arguments_is_free_where_it_does_not_matter():
    assert_allclose(derivatives(optax.l2_loss, [1.0], [4]).ravel(), [4.5, 3, 1])


def test_a_loss_with_a_restricted_domain_starts_inside_it():
    assert start(lambda y, f: f - y * jnp.log(f)) == pytest.approx(2)


def test_refresh_drives_training_while_the_log_keeps_the_first_args():
    X, y = regression()
    shifted = lambda y, f, shift: squared(y + shift, f)
    loss = jb.Loss(shifted, args={"shift": 0}, refresh=lambda y, F, w: {"shift": jnp.size(F) / 800})
    model = jb.fit(loss, X, y)
    assert np.mean(model.predict(X) - y) == pytest.approx(0.5, abs=0.01)
    assert model.history["train_loss"][-1] == pytest.approx(np.mean(squared(y, model.predict(X))))
