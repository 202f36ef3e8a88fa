"""The descent to f0, the constant that minimises the loss, for any loss at any scale.

`fit` drives it from NumPy, so that only the loss is compiled, and `replay` traces it; `xp` is
`numpy` or `jax.numpy`.
"""

from types import ModuleType
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxboost.core import line_search
from jaxboost.core.method import finite
from jaxboost.core.objective import Objective

MAX_JOINT_STEPS = 100
MAX_SWEEPS = 20
PATIENCE = 3  # joint steps in a row that may make next to no progress


class Totals(NamedTuple):
    """Sums over all the rows at one constant. All but the loss are [outputs]."""

    loss: Array
    G: Array
    G_size: Array  # Σ|g|
    H: Array  # of the h that are finite
    H_size: Array


class ConstantLoss(Protocol):
    """The summed loss as a function of one constant for every row."""

    @property
    def eps(self) -> float:
        """Of the floats that the loss is computed in."""

    @property
    def balance(self) -> float:
        """A sum of gradients under this share of their sizes is 0, to rounding."""

    def totals(self, constant: Array) -> Totals: ...

    def along(self, constant: Array, direction: Array) -> tuple[Array, Array]:
        """The loss, and its slope along a direction."""


def scores_at(objective: Objective, margin: Array, constant: Array) -> Array:
    """`margin` is [outputs, rows], or [outputs, 1] if it is the same for all."""
    scores = margin + constant[:, None].astype(margin.dtype)
    return jnp.broadcast_to(scores, (len(constant), len(objective.weight)))


def totals_of(objective: Objective, losses: Array, g: Array, h: Array) -> Totals:
    total = objective.kernels.total
    return Totals(
        objective.total(losses), total(g), total(abs(g)), total(finite(h)), total(abs(finite(h)))
    )


def total_along(objective: Objective, margin: Array, constant: Array, direction: Array) -> Array:
    scores = scores_at(objective, margin, constant)
    direction = jnp.broadcast_to(direction[:, None].astype(scores.dtype), scores.shape)
    return jnp.stack([objective.total(part) for part in objective.along(scores, direction)])


def balance_for(objective: Objective) -> float:
    """Within a coupled loss, rounding builds up across the rows."""
    eps = float(jnp.finfo(objective.weight.dtype).eps)
    return 16 * eps if objective.separable else eps**0.6


def is_lower(loss: Array, than: Array, eps: float) -> Array:
    """By more than rounding."""
    return (loss < than) & ((than == float("inf")) | (than - loss > 64 * eps * abs(than)))


class Descent(NamedTuple):
    constant: Array
    totals: Totals
    inverse: Array  # BFGS's estimate of the inverse Hessian
    scale: Array  # the diagonal from which that estimate last started
    axis: Array  # the one output to move next, in a sweep over them; or −1 to move them all
    mark: Array  # the loss when the sweep began
    stalls: Array
    joint_steps: Array
    sweeps: Array
    unbounded: Array  # whether the loss kept falling until it was not finite
    done: Array


def descend(loss: ConstantLoss, constant: Array, free: Array, xp: ModuleType) -> Descent:
    """BFGS on the `free` outputs while that helps, and one output at a time to settle on kinks."""
    outputs = xp.arange(len(constant))
    first_axis = xp.where(free.sum() > 1, -1, 0)

    def imbalance(at: Totals) -> Array:
        """The share of each output's gradients that does not cancel."""
        return free * abs(at.G) / xp.where(at.G_size > 0, at.G_size, 1)

    def settled(at: Totals) -> Array:
        return ~xp.isfinite(at.loss + at.G_size.sum()) | (imbalance(at).max() <= loss.balance)

    def inverse_curvature(at: Totals) -> Array:
        """With no curvature, a step of this times G is Polyak's, loss / |G|."""
        polyak = at.G_size**2 / xp.where(at.loss == 0, 1, abs(at.loss))
        return free * xp.nan_to_num(1 / xp.where(at.H_size > 0, at.H_size, polyak), posinf=0)

    def step(old: Descent) -> Descent:
        at, joint = old.totals, old.axis < 0
        alone = (outputs == old.axis) & (imbalance(at) > loss.balance)
        direction = -xp.where(joint, old.inverse @ at.G, alone * inverse_curvature(at) * at.G)
        curved = at.H_size.max() > 0
        start = line_search.Start(
            at.loss, direction @ at.G, abs(direction) @ at.G_size, loss.eps, curved
        )
        end = line_search.search(
            lambda t: loss.along(old.constant + t * direction, direction), start, xp
        )
        unbounded = ~joint & (end.best > 0) & (end.best == end.low.t) & ~xp.isfinite(end.high.value)
        move = end.best * direction
        move *= (abs(move) > 2 * loss.eps * abs(old.constant)).any()  # less would only leave a kink
        new = loss.totals(old.constant + move)

        # Near a smooth minimum the gradient still shrinks when the loss no longer shows it.
        tilt = imbalance(new).max()
        progress = is_lower(new.loss, at.loss - 1e-6 * abs(at.loss), loss.eps)
        stalls = xp.where(progress | (tilt < 0.8 * imbalance(at).max()), 0, old.stalls + 1)
        joint_ends = joint & ((stalls >= PATIENCE) | (old.joint_steps >= MAX_JOINT_STEPS))
        sweep_ends = old.axis == len(outputs) - 1
        done = unbounded | settled(new) | (joint_ends & (tilt < loss.eps**0.5))
        done |= sweep_ends & (~is_lower(new.loss, old.mark, loss.eps) | (old.sweeps >= MAX_SWEEPS))

        scale = inverse_curvature(new)
        rescaled = ((scale > 100 * old.scale) | (old.scale > 100 * scale)).any()
        change = free * (new.G - at.G)
        restart = ~joint | rescaled | ~(move @ change > 0)
        return Descent(
            constant=old.constant + move,
            totals=new,
            inverse=xp.where(restart, xp.diag(scale), _bfgs_update(old.inverse, move, change, xp)),
            scale=xp.where(restart, scale, old.scale),
            axis=xp.where(sweep_ends, first_axis, xp.where(joint & ~joint_ends, -1, old.axis + 1)),
            mark=xp.where(joint | sweep_ends, new.loss, old.mark),
            stalls=stalls * joint,
            joint_steps=old.joint_steps + joint,
            sweeps=old.sweeps + sweep_ends,
            unbounded=unbounded,
            done=done,
        )

    at = loss.totals(constant)
    scale, zero, no = inverse_curvature(at), xp.zeros_like(first_axis), xp.zeros((), bool)
    start = Descent(
        constant, at, xp.diag(scale), scale, first_axis, at.loss, zero, zero, zero, no, settled(at)
    )
    return line_search.while_loop(lambda descent: ~descent.done, step, start, xp)


def _bfgs_update(inverse: Array, move: Array, change: Array, xp: ModuleType) -> Array:
    """Nocedal and Wright, Numerical Optimization, equation 6.17, multiplied out."""
    curvature, mapped = move @ change, inverse @ change
    along_move = (1 + change @ mapped / curvature) * move - mapped
    return inverse + (xp.outer(along_move, move) - xp.outer(move, mapped)) / curvature
