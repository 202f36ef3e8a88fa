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
from jaxboost.kernels.loops import while_loop

MAX_JOINT_STEPS = 100
MAX_SWEEPS = 20
PATIENCE = 3  # joint steps in a row that may make next to no progress
MEMORY = 8  # the steps that L-BFGS remembers
WOLFE = 0.3  # under 1/e, so that a joint step down an exponential slope is lengthened
NEGLIGIBLE = 1e-6  # of the loss
FADED = 0.05
MAX_LOOKED_AT_APART = 8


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


def imbalance(at: Totals, xp: ModuleType) -> Array:
    """The share of each output's gradients that does not cancel."""
    return abs(at.G) / xp.where(at.G_size > 0, at.G_size, 1)


def opposing_pull(at: Totals) -> Array:
    """For each output, Σ|g| over the rows that pull against the sum."""
    return (at.G_size - abs(at.G)) / 2


def has_faded(at: Totals, reference: Totals, distance: Array, xp: ModuleType) -> Array:
    """For each output, whether the rows that pulled against the rest at `reference` have let go.

    On the way to a convex loss's minimum their pull only grows. Where it fades the loss has
    saturated, and no tree could bring those rows back.
    """
    before, after = opposing_pull(reference), opposing_pull(at)
    is_contested = before > NEGLIGIBLE * reference.G_size
    return is_contested & ~(after * xp.maximum(abs(distance), 1) >= FADED * before)


def is_balanced(at: Totals, eps: float) -> Array:
    """For each output, whether the rows' gradients cancel, as they do at a smooth minimum."""
    return abs(at.G) < eps**0.5 * at.G_size


def saturated_outputs(
    loss: ConstantLoss, origin: Array, constant: Array, at: Totals, free: Array, xp: ModuleType
) -> Array:
    """The outputs whose opposing pull faded somewhere on the way from `origin` to `constant`."""
    # Far out on a plateau the gradients are rounding noise, which may cancel by chance.
    little_at_stake = at.G_size**2 < NEGLIGIBLE * abs(at.loss) * at.H_size
    move = constant - origin
    doubtful = free & (move != 0) & (~(abs(at.G) < 1e-3 * at.G_size) | little_at_stake)
    # Outputs are taken back one at a time, since one that is far off silences the others' rows.
    turn = xp.cumsum(doubtful) if len(free) <= MAX_LOOKED_AT_APART else doubtful * 1

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """All rows may agree at the origin, so each turn looks at distances of 0, 2 and 4."""
        count, faded = carry
        own, distance = doubtful & (turn == count // 3 + 1), 2 * (count % 3)
        reference = loss.totals(
            xp.where(own, origin + xp.clip(move, -distance, distance), constant)
        )
        return count + 1, faded | (own & has_faded(at, reference, move, xp))

    first = xp.zeros((), int), xp.zeros_like(free)
    return while_loop(lambda carry: carry[0] < 3 * turn.max(), look, first, xp)[1]


class Descent(NamedTuple):
    constant: Array
    totals: Totals
    moves: Array  # [MEMORY, outputs]: the last joint steps, newest first; 0 where there is none
    changes: Array  # what each did to G
    scale: Array  # the inverse curvature when that memory was last cleared
    axis: Array  # the one output to move next, in a sweep over them; or −1 to move them all
    mark: Array  # the loss when the sweep began
    stalls: Array
    joint_steps: Array
    sweeps: Array
    unbounded: Array  # whether the loss kept falling until it was not finite
    done: Array


def descend(
    loss: ConstantLoss, constant: Array, free: Array, xp: ModuleType, sweep: bool = True
) -> Descent:
    """L-BFGS on the `free` outputs while that helps; then, to settle on kinks, a `sweep` of exact
    searches on one output at a time."""
    n_outputs = len(constant)
    outputs, several = xp.arange(n_outputs), free.sum() > 1

    def tilt(at: Totals) -> Array:
        return free * imbalance(at, xp)

    def settled(at: Totals) -> Array:
        return ~xp.isfinite(at.loss + at.G_size.sum()) | (tilt(at).max() <= loss.balance)

    def inverse_curvature(at: Totals) -> Array:
        """With no curvature, a step of this times G is Polyak's, loss / |G|."""
        polyak = at.G_size**2 / xp.where(at.loss == 0, 1, abs(at.loss))
        return free * xp.nan_to_num(1 / xp.where(at.H_size > 0, at.H_size, polyak), posinf=0)

    def next_axis(at: Totals, after: Array) -> Array:
        """The next output that is worth a search of its own, or `n_outputs` if none is."""
        little_to_gain = several & (at.G**2 < NEGLIGIBLE * abs(at.loss) * at.H_size)
        wanted = (outputs > after) & (tilt(at) > loss.balance) & ~little_to_gain
        return xp.where(wanted, outputs, n_outputs).min()

    def step(old: Descent) -> Descent:
        at, joint = old.totals, old.axis < 0
        together = _lbfgs(free * at.G, inverse_curvature(at), old.moves, old.changes, xp)
        alone = (outputs == old.axis) * inverse_curvature(at) * at.G
        direction = -xp.where(joint, together, alone)
        slope, slope_size = direction @ at.G, abs(direction) @ at.G_size
        curved, wolfe = at.H_size.max() > 0, joint * WOLFE
        start = line_search.Start(at.loss, slope, slope_size, loss.eps, curved, wolfe, wolfe / 10)
        end = line_search.search(
            lambda t: loss.along(old.constant + t * direction, direction), start, xp
        )
        best = line_search.best_point(end, start, xp)
        low, high = map(line_search.Point._make, end.ends)
        fell = (best == low.t) & is_lower(low.value, at.loss, loss.eps)
        unbounded = ~joint & fell & ~xp.isfinite(high.value)
        move = best * direction
        move *= (abs(move) > 2 * loss.eps * abs(old.constant)).any()  # less would only leave a kink
        new = loss.totals(old.constant + move)

        # Near a smooth minimum the gradient still shrinks when the loss no longer shows it.
        progress = is_lower(new.loss, at.loss - NEGLIGIBLE * abs(at.loss), loss.eps)
        progress |= tilt(new).max() < 0.8 * tilt(at).max()
        stalls = xp.where(progress, 0, old.stalls + 1)
        joint_ends = joint & ((stalls >= PATIENCE) | (old.joint_steps >= MAX_JOINT_STEPS))
        axis = xp.where(joint & ~joint_ends, -1, next_axis(new, old.axis))
        sweep_ends = axis == n_outputs
        mark = xp.where(joint, new.loss, old.mark)
        done = unbounded | settled(new)
        done |= joint_ends & ((tilt(new).max() < loss.eps**0.5) | (not sweep))
        done |= sweep_ends & (~is_lower(new.loss, mark, loss.eps) | (old.sweeps >= MAX_SWEEPS))

        scale = inverse_curvature(new)
        rescaled = ((scale > 100 * old.scale) | (old.scale > 100 * scale)).any()
        change = free * (new.G - at.G)
        restart = ~joint | rescaled | ~(move @ change > 0)
        return Descent(
            constant=old.constant + move,
            totals=new,
            moves=xp.where(restart, 0, xp.vstack([move, old.moves[:-1]])),
            changes=xp.where(restart, 0, xp.vstack([change, old.changes[:-1]])),
            scale=xp.where(restart, scale, old.scale),
            axis=xp.where(sweep_ends, first_axis, axis),
            mark=xp.where(sweep_ends, new.loss, mark),
            stalls=stalls * joint,
            joint_steps=old.joint_steps + joint,
            sweeps=old.sweeps + sweep_ends,
            unbounded=unbounded,
            done=done,
        )

    at, first_axis = loss.totals(constant), xp.where(several, -1, free.argmax())
    zero, no_steps = xp.zeros_like(first_axis), xp.zeros((MEMORY, n_outputs))
    start = Descent(
        constant=constant,
        totals=at,
        moves=no_steps,
        changes=no_steps,
        scale=inverse_curvature(at),
        axis=first_axis,
        mark=at.loss,
        stalls=zero,
        joint_steps=zero,
        sweeps=zero,
        unbounded=xp.zeros((), bool),
        done=settled(at),
    )
    return while_loop(lambda descent: ~descent.done, step, start, xp)


def _lbfgs(G: Array, diagonal: Array, moves: Array, changes: Array, xp: ModuleType) -> Array:
    """H⁻¹G by the two-loop recursion (Nocedal and Wright, Numerical Optimization, algorithm 7.4).

    It starts from the present inverse `diagonal`, so the outputs' units do not matter.
    """
    if len(G) == 1:
        return diagonal * G
    curvatures = xp.sum(moves * changes, axis=1)
    curvatures = xp.where(curvatures > 0, curvatures, xp.inf)
    shares = []
    for i in range(MEMORY):
        shares.append(moves[i] @ G / curvatures[i])
        G = G - shares[i] * changes[i]
    step = diagonal * G
    for i in reversed(range(MEMORY)):
        step = step + (shares[i] - changes[i] @ step / curvatures[i]) * moves[i]
    return step
