"""A traced loss of one row, with what plain autodiff lacks: care at kinks, and many outputs."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxboost.core.objective import RowObjective
from jaxboost.core.sampling import fold_in
from jaxboost.objectives.tracing import TracedFunction

MANY_OUTPUTS = 4  # from here, one reverse pass costs less than a forward pass for each


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TracedRowObjective(RowObjective):
    loss: TracedFunction
    first_row: Array  # this device's first, among the rows of all

    @property
    def has_kinks(self) -> bool:
        return self.loss.has_kinks

    def autodiff(self, scores: Array, hessian: str, key: Array | None) -> tuple[Array, Array]:
        def exact(scores: Array) -> tuple[Array, Array]:
            return RowObjective.autodiff(self, scores, hessian, key)

        if self.loss.has_kinks:
            return self._across_kinks(exact, scores)
        if hessian != "estimate" or len(scores) < MANY_OUTPUTS:
            return exact(scores)
        g, h = self._estimate(scores, key)
        # Where the noise outweighs the diagonal, some signs make the estimate negative. And
        # reverse mode lets a NaN through from the unused branch of a `where`.
        slack = 1e-3 * abs(h).mean(1, keepdims=True)
        usable = jnp.all(jnp.isfinite(g) & (h >= -slack))
        return lax.cond(usable, lambda: (g, jnp.maximum(h, 0)), lambda: exact(scores))

    def derivatives_of_output(self, output: Array, scores: Array) -> tuple[Array, Array]:
        def plain(scores: Array) -> tuple[Array, Array]:
            return RowObjective.derivatives_of_output(self, output, scores)

        return self._across_kinks(plain, scores) if self.loss.has_kinks else plain(scores)

    def _estimate(self, scores: Array, key: Array | None) -> tuple[Array, Array]:
        """g, and v ⊙ Hv for random signs v, whose mean is H's diagonal (Bekas et al., 2007)."""
        seed = jnp.uint32(0) if key is None else seed_of(key)
        row = self.first_row + jnp.arange(scores.shape[1])
        signs = random_signs(fold_in(seed, row), jnp.arange(len(scores))[:, None], scores.dtype)
        gradient = jax.grad(lambda scores: self.losses(scores).sum())
        g, product = jax.jvp(gradient, (scores,), (signs,))
        return g, signs * product

    def _across_kinks(
        self, derivatives: Callable[[Array], tuple[Array, Array]], scores: Array
    ) -> tuple[Array, Array]:
        """Exactly at a kink, autodiff picks each branch on its own, and can give any number.

        There this takes the mean of both sides: the derivative if the branches join smoothly, and
        else the middle subgradient.
        """
        derivatives = jax.jit(derivatives, inline=True)  # so that it is traced once
        at_kink = self.each_row(self.loss.at_kink, scores) & (self.weight > 0)

        def corrected(g: Array, h: Array) -> tuple[Array, Array]:
            step = perturbation(scores) * jnp.arange(1, len(scores) + 1, dtype=g.dtype)[:, None]
            (g_up, h_up), (g_down, h_down) = derivatives(scores + step), derivatives(scores - step)
            h_mean = jnp.where(jnp.isfinite(h), (h_up + h_down) / 2, 0)  # a cusp's h is of no use
            return jnp.where(at_kink, (g_up + g_down) / 2, g), jnp.where(at_kink, h_mean, h)

        if self.loss.is_cheap:
            return corrected(*derivatives(scores))
        return lax.cond(at_kink.any(), corrected, lambda g, h: (g, h), *derivatives(scores))


def perturbation(scores: Array) -> Array:
    """A step or two of rounding; at 0, the least step whose square does not underflow."""
    limits = jnp.finfo(scores.dtype)
    return jnp.maximum(abs(scores) * limits.eps, 2**10 * float(limits.tiny) ** 0.5)


def seed_of(key: Array) -> Array:
    return fold_in(*jax.random.key_data(key))


def random_signs(seed: Array, index: Array, dtype: jnp.dtype) -> Array:
    return jnp.where(fold_in(seed, index) >> 31 == 1, 1, -1).astype(dtype)
