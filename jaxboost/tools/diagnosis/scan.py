"""Walks a loss along one output's scores, from tiny moves to huge ones."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboost.jax_compat import FAST_COMPILE_OPTIONS
from jaxboost.objectives.coupled import GroupObjective
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.start import derivatives_at

_POINTS = 64  # on each side of the centre
_HALVINGS, _LAST_HALVINGS = 30, 6
_NEAR_HALF = (
    0.4987654321  # so that halving never lands on a round number, where autodiff may be wrong
)
_NOISE = 1e-7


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
        return objective.along(centre + _by_row(objective, t) * direction, direction)

    return lax.map(at, moves)


def _by_row(objective: Objective, t: Array) -> Array:
    return jnp.asarray(t)[objective.unit] if isinstance(objective, GroupObjective) else t


@dataclasses.dataclass(frozen=True)
class Scan:
    """The loss at centre + t · direction. Each of its units (rows, groups or the batch) has its own t."""

    objective: Objective
    centre: np.ndarray  # [outputs, rows]
    direction: np.ndarray
    grid: np.ndarray  # [points]
    output: int

    @classmethod
    def of(cls, objective: Objective, constant: np.ndarray, output: int) -> Self:
        rows, spread = len(objective.weight), _spread(objective)
        least = 1e-3 * max(min(1, spread), abs(constant[output]))
        side = np.geomspace(least, 1e3 * max(1, spread, least), _POINTS)
        # A loss whose rows interact may ignore a shift that they all share.
        pace = (
            np.ones(rows) if objective.separable else np.random.default_rng(0).uniform(-1, 1, rows)
        )
        direction = np.outer(np.arange(len(constant)) == output, pace)
        return cls(
            objective,
            np.outer(constant, np.ones(rows)),
            direction,
            np.append(-side[::-1], side),
            output,
        )

    @functools.cached_property
    def profile(self) -> Profile:
        return self.at(self.grid[:, None])

    def at(self, t: np.ndarray | float) -> Profile:
        """t broadcasts to [points, units]."""
        units = jax.eval_shape(self.objective.losses, self.centre).shape
        moves = np.broadcast_to(t, (len(self.grid), *units))
        return Profile(
            moves, *jax.device_get(_along(self.objective, self.centre, self.direction, moves))
        )

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        """h [points, rows]."""
        scores = (self.centre + t * self.direction for t in self.grid)
        return np.array(
            [np.asarray(derivatives_at(self.objective, f)[2])[self.output] for f in scores]
        )

    def breaks(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        """In each gap of the grid, where "value" or "slope" changes most, and how much of that change
        outlasts the last halvings: all of it at a step, 1/64 where it is smooth."""
        low, high = (
            Profile(*(x[np.clip(np.arange(len(x)) + k, 0, len(x) - 1)] for x in self.profile))
            for k in (0, 1)
        )
        changes = []
        for _ in range(_HALVINGS):
            middle = self.at(low.t + _NEAR_HALF * (high.t - low.t))
            a, m, b = (getattr(point, field) for point in (low, middle, high))
            first = abs(m - a) > abs(b - m)
            low, high = (
                Profile(*np.where(first, low, middle)),
                Profile(*np.where(first, middle, high)),
            )
            changes.append(abs(getattr(high, field) - getattr(low, field)))
        typical = abs(getattr(self.profile, field)[_POINTS - 1 : _POINTS + 1]).mean()
        real = (
            low.finite
            & high.finite
            & (changes[-1] > _NOISE * np.fmax(typical, abs(getattr(low, field))))
        )
        return low.t, np.where(real, changes[-1] / changes[-1 - _LAST_HALVINGS], 0)

    def place(self, t: np.ndarray, found: np.ndarray) -> str:
        """Words for the nearest place found; both arrays are [points, units]."""
        point, unit = np.unravel_index(np.where(found, abs(t), np.inf).argmin(), t.shape)
        name = "f" if len(self.centre) == 1 else f"f[{self.output}]"
        if not self.objective.separable:
            return f"{name} within {abs(t[point, unit]):.2g} of the start"
        score = np.round(
            self.centre[self.output, unit] + t[point, unit], 6 - int(np.log10(self.grid[_POINTS]))
        )
        y = jax.tree.map(
            lambda column: np.vectorize(_short)(np.asarray(column)[unit]).tolist(), self.objective.y
        )
        return f"{name} = {score + 0:.4g} for y = {y}"


def _short(number: float) -> float:
    return float(f"{number:.4g}") if isinstance(number, float) else number


def _spread(objective: Objective) -> float:
    columns = (np.asarray(column, float) for column in jax.tree.leaves(objective.y))
    return (
        max((float(np.ptp(y[np.isfinite(y)])) for y in columns if np.isfinite(y).any()), default=0)
        or 1
    )
