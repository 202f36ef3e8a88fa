"""The order in which a tree's splits are made.

`push` gives each new split with a gain its place in the list of those found. `pop` gives the places
of the next ones to make, the leaves that they add, and whether their children are wanted.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

NOWHERE = 2**30  # the place of a split that is not worth taking


class LevelWise(NamedTuple):
    """First in, first out. So a step makes one whole level, unless that is wider than a batch."""

    n_found: Array
    n_made: Array
    last_open: Array  # the last split whose children can be split in turn
    more: Array  # whether another step is needed

    @classmethod
    def empty(cls) -> Self:
        return cls(jnp.int32(0), jnp.int32(0), jnp.int32(-1), jnp.array(True))

    def push(self, gain: Array, goes_on: Array) -> tuple[Self, Array]:
        places, n_found = _places(self.n_found, gain)
        last_open = jnp.where((gain > 0) & goes_on, places, self.last_open).max()
        return self._replace(n_found=n_found, last_open=last_open), places

    def pop(self, batch: int, max_leaves: Array) -> tuple[Self, Array, Array, Array]:
        places = self.n_made + jnp.arange(batch, dtype=jnp.int32)
        n_made = jnp.minimum(self.n_made + batch, self.n_found)
        queue = self._replace(n_made=n_made, more=self.n_made <= self.last_open)
        return queue, places, places + 1, places < self.n_found

    def taken(self, capacity: int) -> tuple[Array, Array]:
        """The places of the tree's splits, and how many there are: all that were found."""
        return jnp.arange(capacity - 1), self.n_found


class BestFirst(NamedTuple):
    """The largest gain first, one split in each step, until there are `max_leaves` leaves."""

    n_found: Array
    n_made: Array
    waiting: Array  # the gain at each place, or 0 once that split is made
    made: Array  # the places of the splits made
    more: Array

    @classmethod
    def empty(cls, capacity: int) -> Self:
        made = jnp.zeros(capacity - 1, jnp.int32)
        return cls(jnp.int32(0), jnp.int32(0), jnp.zeros(2 * capacity), made, jnp.array(True))

    def push(self, gain: Array, goes_on: Array) -> tuple[Self, Array]:
        places, n_found = _places(self.n_found, gain)
        waiting = self.waiting.at[places].set(gain, mode="drop")
        return self._replace(n_found=n_found, waiting=waiting), places

    def pop(self, batch: int, max_leaves: Array) -> tuple[Self, Array, Array, Array]:
        place = jnp.argmax(self.waiting).astype(jnp.int32)
        makes = (self.waiting[place] > 0) & (self.n_made + 1 < max_leaves)
        n_made = self.n_made + makes
        waiting, made = self.waiting.at[place].set(0), self.made.at[self.n_made].set(place)
        more = makes & (n_made + 1 < max_leaves)
        queue = self._replace(n_made=n_made, waiting=waiting, made=made, more=more)
        return queue, place[None], n_made[None], more[None]

    def taken(self, capacity: int) -> tuple[Array, Array]:
        return self.made, self.n_made


def _places(n_found: Array, gain: Array) -> tuple[Array, Array]:
    worthwhile = gain > 0
    # A cumulative sum, in the form that XLA compiles to one small loop.
    earlier = jnp.sum(jnp.tri(len(gain), k=-1, dtype=bool) & worthwhile, axis=1, dtype=jnp.int32)
    places = jnp.where(worthwhile, n_found + earlier, NOWHERE)
    return places, n_found + worthwhile.sum(dtype=jnp.int32)
