"""Walks a loss along one output's scores, from tiny moves to huge ones."""

import dataclasses
import functools
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.core.objective import Objective
from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.objectives.coupled import GroupObjective
from jaxboost.tools.bare_loss import evaluate

POINTS = 64  # on each side of the centre
HALVINGS = 30
LAST_HALVINGS = 6
NEAR_HALF = 0.4987654321  # so as never to land on a round number, where autodiff may be wrong
NOISE = 1e-7


class Profile(NamedTuple):
    """Arrays are [points, units]."""

    t: np.ndarray
    value: np.ndarray
    slope: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.value) & np.isfinite(self.slope)


@functools.partial(jax.jit, compiler_options=FAST_COMPILE_OPTIONS)
def _along(
    objective: Objective, centre: Array, direction: Array, moves: Array
) -> tuple[Array, Array]:
    def at(t: Array) -> tuple[Array, Array]:
        if isinstance(objective, GroupObjective):
            t = jnp.asarray(t)[objective.unit_of_row]
        return objective.along(centre + t * direction, direction)

    return lax.map(at, moves)


@dataclasses.dataclass(frozen=True)
class Scan:
    """The loss at centre + t · direction, with a t for each unit: a row, a group or the batch."""

    objective: Objective
    centre: np.ndarray  # [outputs, rows]
    direction: np.ndarray
    grid: np.ndarray  # [points]
    output: int

    @classmethod
    def of(cls, objective: Objective, constant: np.ndarray, output: int) -> Self:
        n, y_range = len(objective.weight), _range_of_targets(objective)
        least = 1e-3 * max(min(1, y_range), abs(constant[output]))
        side = np.geomspace(least, 1e3 * max(1, y_range, least), POINTS)
        direction = np.zeros((len(constant), n))
        # A loss whose rows interact may ignore a shift that they all share.
        direction[output] = 1 if objective.separable else np.random.default_rng(0).uniform(-1, 1, n)
        centre = np.outer(constant, np.ones(n))
        return cls(objective, centre, direction, np.append(-side[::-1], side), output)

    @property
    def score_name(self) -> str:
        return "f" if len(self.centre) == 1 else f"f[{self.output}]"

    @functools.cached_property
    def profile(self) -> Profile:
        return self.at(self.grid[:, None])

    def at(self, t: np.ndarray | float) -> Profile:
        """t broadcasts to [points, units]."""
        objective = self.objective
        weight = objective.weight if objective.unit_weight is None else objective.unit_weight
        moves = np.broadcast_to(t, (len(self.grid), len(weight)))
        value, slope = jax.device_get(_along(objective, self.centre, self.direction, moves))
        return Profile(moves, value, slope)

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        """h [points, rows]."""
        curvatures = []
        for t in self.grid:
            _, _, h = evaluate(self.objective, self.centre + t * self.direction)
            curvatures.append(h[self.output])
        return np.array(curvatures)

    def sharpest_changes(self, name: Literal["value", "slope"]) -> tuple[np.ndarray, np.ndarray]:
        """Bisects each gap of the grid towards where the value, or the slope, changes most.

        It gives that t, and the share of the change that outlasts the last halvings: all of it at a
        jump, and 1/64 where the loss is smooth.
        """

        def read(profile: Profile) -> np.ndarray:
            return profile.value if name == "value" else profile.slope

        low = self.profile
        high = Profile(*(np.concatenate([array[1:], array[-1:]]) for array in low))
        changes = []
        for _ in range(HALVINGS):
            middle = self.at(low.t + NEAR_HALF * (high.t - low.t))
            in_lower_half = abs(read(middle) - read(low)) > abs(read(high) - read(middle))
            low = Profile(*np.where(in_lower_half, low, middle))
            high = Profile(*np.where(in_lower_half, middle, high))
            changes.append(abs(read(high) - read(low)))
        at_centre = abs(read(self.profile)[POINTS - 1 : POINTS + 1]).mean()
        above_noise = changes[-1] > NOISE * np.fmax(at_centre, abs(read(low)))
        share = changes[-1] / changes[-1 - LAST_HALVINGS]
        return low.t, np.where(low.finite & high.finite & above_noise, share, 0)

    def place(self, t: np.ndarray, found: np.ndarray) -> str:
        """Words for the nearest place found; both arrays are [points, units]."""
        point, unit = np.unravel_index(np.where(found, abs(t), np.inf).argmin(), t.shape)
        if not self.objective.separable:
            return f"{self.score_name} within {abs(t[point, unit]):.2g} of the start"
        decimals = 6 - int(np.log10(self.grid[POINTS]))
        score = np.round(self.centre[self.output, unit] + t[point, unit], decimals)
        shorten = np.vectorize(_four_digits)
        y = jax.tree.map(lambda column: shorten(column[unit]).tolist(), self.objective.y)
        return f"{self.score_name} = {score + 0:.4g} for y = {y}"  # adding 0 turns −0 into 0


def _four_digits(number: float) -> float:
    return float(f"{number:.4g}") if isinstance(number, float) else number


def _range_of_targets(objective: Objective) -> float:
    """The widest among y's columns, or 1 if all are constant."""
    widest = 0.0
    for column in jax.tree.leaves(objective.y):
        finite = column[np.isfinite(column)].astype(float)
        if finite.size:
            widest = max(widest, float(np.ptp(finite)))
    return widest or 1
