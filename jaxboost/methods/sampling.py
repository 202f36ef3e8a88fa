"""Methods that train each round on a sample of the rows, drawn by the size of their gradients."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.checks import check_number
from jaxboost.core.criterion import diagonal
from jaxboost.core.method import Method, Round, finite
from jaxboost.methods.named import as_method

# Sizes are counted in buckets by their leading bits, which needs no sort and works on a mesh.
BUCKET_BITS = 12
BUCKETS = 2**BUCKET_BITS


def goss(method: str | Method = "auto", top_rate: float = 0.2, other_rate: float = 0.1) -> Method:
    """Gradient-based one-side sampling (Ke et al., 2017, LightGBM, Algorithm 2).

    A round keeps the share `top_rate` of the rows that have the largest |g|. It draws about
    `other_rate` of all the rows from the rest, and multiplies their weights by
    (1 − top_rate)/other_rate.

    Example:
        >>> import jaxboost as jb
        >>> jb.methods.goss("newton", top_rate=0.1).name
        'goss(newton)'
    """
    top_rate = check_number("top_rate", top_rate, 0, 1)
    other_rate = check_number("other_rate", other_rate, 0, 1, strict=True)
    if top_rate + other_rate > 1:
        raise ValueError(f"top_rate + other_rate must be at most 1; got {top_rate + other_rate}.")
    return _sampled(method, "goss", goss_sample, top_rate=top_rate, other_rate=other_rate)


def goss_sample(round: Round) -> Array:
    top_rate, other_rate = round.settings["top_rate"], round.settings["other_rate"]
    bits = _bits(jnp.sqrt(jnp.sum((_inverse_mean(round, round.g) * round.g) ** 2, axis=0)))
    wanted, tied = jnp.rint(top_rate * round.sum(round.sampled)), round.sampled
    above = jnp.zeros_like(tied)
    for shift in (31 - BUCKET_BITS, 31 - 2 * BUCKET_BITS):  # a radix selection, to 5 digits
        bucket = (bits >> shift) % BUCKETS
        (counts,) = round.objective.kernels.leaf_sums(bucket, tied, [tied], BUCKETS)
        larger = counts.sum() - jnp.cumsum(counts)
        last = jnp.argmax(larger <= wanted).astype(jnp.int32)
        above, tied = above | (tied & (bucket > last)), tied & (bucket == last)
        wanted -= larger[last]

    top_draw, other_draw = map(round.uniform, jax.random.split(round.key))
    top = above | (tied & (top_draw * counts[last] < wanted))
    chance = (other_rate / (1 - top_rate)).astype(other_draw.dtype)
    return jnp.where(top, 1, (other_draw < chance) / chance)


def mvs(
    method: str | Method = "auto", rate: float = 0.3, reg_lambda: float | None = None
) -> Method:
    """Minimal variance sampling (Ibragimov and Gusev, 2019).

    A round keeps each row with probability p = min(1, √(g² + λh²)/μ), and divides its weight by p.
    μ is such that the share `rate` of the rows is kept on average. λ is `reg_lambda`; None is the
    square of a typical Newton step, Σ|g|/Σ|h|, for each output.

    Example:
        >>> import jaxboost as jb
        >>> jb.methods.mvs(rate=0.2).name
        'mvs(auto)'
    """
    settings = {"mvs_rate": check_number("rate", rate, 0, 1, strict=True)}
    if reg_lambda is not None:
        settings["mvs_lambda"] = check_number("reg_lambda", reg_lambda)
    return _sampled(method, "mvs", mvs_sample, **settings)


def mvs_sample(round: Round) -> Array:
    g, h = abs(round.g), finite(abs(diagonal(round.h)))
    if "mvs_lambda" in round.settings:
        step = jnp.sqrt(round.settings["mvs_lambda"])
    else:
        step = finite(round.sum(finite(g)) / round.sum(h))[:, None]
    scale = _inverse_mean(round, g)
    size = jnp.sqrt(jnp.sum((scale * g) ** 2 + ((scale * step).astype(h.dtype) * h) ** 2, axis=0))
    size = jnp.where(jnp.isfinite(size), size, jnp.inf)

    # If the rows from some bucket up have p = 1, the others' p must add up to what is left. Of the
    # μ that the buckets give so, the least is the right one.
    bucket, kernels = _bits(size) >> (31 - BUCKET_BITS), round.objective.kernels
    counts, sums = kernels.leaf_sums(bucket, round.sampled, [round.sampled, size], BUCKETS)
    left = round.settings["mvs_rate"] * counts.sum() - (counts.sum() - jnp.cumsum(counts))
    mu = jnp.min(jnp.where(left > 0, jnp.cumsum(sums) / left, jnp.inf)).astype(size.dtype)
    chance = jnp.where(size >= mu, 1, size / mu)
    return jnp.where(round.uniform(round.key) < chance, 1 / chance, 0)


def _sampled(
    method: str | Method, name: str, rule: Callable[[Round], Array], **settings: float
) -> Method:
    base = as_method(method)
    if base.sample is not None:
        raise ValueError(f"{name} needs a method with no sample rule, but {base.name!r} has one.")
    settings = {**(base.settings or {}), **settings}
    return dataclasses.replace(base, sample=rule, settings=settings, name=f"{name}({base.name})")


def _inverse_mean(round: Round, g: Array) -> Array:
    """A factor that brings g near 1, so that its square fits in float32 at any scale."""
    mean = round.sum(finite(abs(g))).sum() / round.sum(round.sampled)
    return jnp.where(mean > 0, 1 / mean, 1).astype(g.dtype)


def _bits(size: Array) -> Array:
    """Integers in the order of these sizes, with NaN among the largest."""
    return lax.bitcast_convert_type(size.astype(jnp.float32), jnp.int32) & (2**31 - 1)
