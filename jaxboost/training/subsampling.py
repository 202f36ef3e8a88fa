"""Each round's sample of the rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxboost.objectives.coupled import GroupObjective
from jaxboost.objectives.objective import Objective
from jaxboost.sampling import draw


class Sampling(NamedTuple):
    first: Any  # int32[1]: the place of this shard's first row among the rows of all
    population: Any  # rows, or for a group loss groups
    size: Any
    seed: Any

    def choose(self, objective: Objective, seed: Array) -> tuple[Array, Array]:
        """Which rows, and which of the loss's units, a round uses."""
        if isinstance(objective, GroupObjective):
            units = draw(objective.unit_rank, self.population, self.size, seed) < self.size
            return units[objective.unit] & (objective.weight > 0), units

        def some() -> Array:
            index = self.first + jnp.arange(len(objective.weight), dtype=jnp.int32)
            return (draw(index, self.population, self.size, seed) < self.size) & (
                objective.weight > 0
            )

        rows = lax.cond(self.size < self.population, some, lambda: objective.weight > 0)
        return rows, rows if objective.separable else jnp.ones(1, bool)
