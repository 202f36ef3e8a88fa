"""Finds f0, the constant that minimises the loss, for any loss at any scale."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboost.kernels.backends import Kernels
from jaxboost.objectives.objective import Objective
from jaxboost.search import Ray, first_minimum_on_host
from jaxboost.sharding.deal import Deal
from jaxboost.sharding.shards import Shards, along

_ONE_SHARD = Shards()
_MOST_STEPS = 100
_MOST_STARTS = 4  # descents tried when the loss shows itself not convex


def scores_at(objective: Objective, constant: Array) -> Array:
    scores = objective.margin + constant[:, None].astype(objective.margin.dtype)
    return jnp.broadcast_to(scores, (len(constant), len(objective.weight)))


def _probe(kernels: Kernels, objective: Objective, constant: Array, direction: Array) -> Array:
    scores = scores_at(objective, constant)
    parts = objective.along(
        scores, jnp.broadcast_to(direction[:, None].astype(scores.dtype), scores.shape)
    )
    return jnp.concatenate([kernels.total(part[None]) for part in parts])


def _derivatives(objective: Objective, scores: Array) -> tuple[Array, Array, Array]:
    return objective.losses(scores), *objective.derivatives(scores)


def derivatives_at(
    objective: Objective, scores: Any, shards: Shards = _ONE_SHARD
) -> tuple[Array, Array, Array]:
    """The units' losses, g and h."""
    return shards.run(_derivatives, objective, scores, results=(along(0), along(1), along(1)))


class Start(NamedTuple):
    """A constant, with this process's rows' derivatives there, and sums over all rows."""

    constant: np.ndarray  # [outputs]
    loss: float
    g: np.ndarray  # [outputs, rows]
    h: np.ndarray
    G: np.ndarray  # [outputs]
    G_size: np.ndarray  # Σ|g|
    H_size: np.ndarray  # Σ|h|, where that is finite
    curved: bool  # whether any h is not 0
    concave: bool  # whether any is negative


class Constants:
    """The loss as a function of one constant for every row."""

    def __init__(self, kernels: Kernels, objective: Objective, deal: Deal) -> None:
        self._kernels, self._objective, self._deal, self._peers = (
            kernels,
            objective,
            deal,
            deal.peers,
        )
        self._eps = float(jnp.finfo(objective.weight.dtype).eps)
        self._axes = np.eye(len(objective.margin))
        self._margin = (
            np.asarray(objective.margin)
            if objective.margin.shape[1] == 1
            else deal.get(objective.margin, 1)
        )
        # Within a coupled loss, rounding builds up across the rows.
        self._balance = 16 * self._eps if objective.separable else self._eps**0.6

    def at(self, constant: np.ndarray) -> Start:
        deal, scores = self._deal, self._margin + constant[:, None].astype(self._margin.dtype)
        scores = deal.put(np.broadcast_to(scores, (len(constant), sum(deal.sizes))), 1, None)
        g, h = (
            deal.get(part, 1) for part in derivatives_at(self._objective, scores, deal.shards)[1:]
        )
        with np.errstate(invalid="ignore"):
            sums = [
                part.sum(1, dtype=float)
                for part in (g, abs(g), np.where(np.isfinite(h), abs(h), 0))
            ]
            G, G_size, H_size, curved, concave = self._peers.sum([*sums, h.any(1), (h < 0).any(1)])
        return Start(
            constant,
            self.loss(constant),
            g,
            h,
            G,
            G_size,
            H_size,
            bool(curved.any()),
            bool(concave.any()),
        )

    def loss(self, constant: np.ndarray) -> float:
        loss = float(self._probe(constant, constant)[0])
        return loss if np.isfinite(loss) else np.inf

    def _probe(self, constant: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.asarray(
            self._deal.shards.run(
                _probe, self._objective, constant, direction, static=(self._kernels,)
            )
        )

    def minimum(self) -> Start:
        """The best constant; where the loss is not finite anywhere that was tried, the last one tried."""
        origin = self.at(0 * self._axes[0])
        free = [axis for axis in self._axes if not self._is_flat(origin, axis)]
        first, *others = self._starts(origin, free)
        best = self._descend(first, free)
        if len(self._axes) == 1 and best.concave:
            for start in others[: _MOST_STARTS - 1]:
                other = self._descend(start, free)
                best = other if self._is_lower(other.loss, best.loss) else best
        return self._tidy(best) if np.isfinite(best.loss) else best

    def _is_lower(self, loss: float, than: float) -> bool:
        return loss < than and (than == np.inf or than - loss > 64 * self._eps * abs(than))

    def _is_flat(self, at: Start, axis: np.ndarray) -> bool:
        if not (np.isfinite(at.loss) and at.G_size[axis.argmax()] and self._is_balanced(at, axis)):
            return False
        return all(
            abs(self.loss(side * axis) - at.loss) <= self._balance * abs(at.loss)
            for side in (-1, 1)
        )

    def _is_balanced(self, at: Start, axis: np.ndarray) -> bool:
        return bool(abs(at.G[axis.argmax()]) <= self._balance * at.G_size[axis.argmax()])

    @functools.cached_property
    def _targets(self) -> list[np.ndarray]:
        """Each column of y, less the margin: where kinks lie, and where a redescending loss is not flat."""
        arrays = (
            self._deal.get(y).reshape(sum(self._deal.sizes), -1)
            for y in jax.tree.leaves(self._objective.y)
        )
        return [
            column - self._margin[0]
            for array in arrays
            for column in array.T[: max(4, len(self._axes))]
        ]

    def _starts(self, origin: Start, free: list[np.ndarray]) -> list[np.ndarray]:
        """Constants to descend from, best first. With several outputs, each takes its best value in turn."""
        levels = np.linspace(0, 1, 17)[1:-1] if len(self._axes) == 1 else np.array([0.1, 0.5, 0.9])
        values, stride = {1.0}, 1 + self._deal.total // 10_000
        ranks = np.around(levels * ((self._deal.total - 1) // stride)).astype(int)
        for column in self._targets:
            quantiles = self._peers.ranked(column[-self._deal.first % stride :: stride], ranks)
            values |= {*quantiles.tolist(), np.log(np.median(abs(quantiles)) or 1)}
        tried = [(origin.loss, origin.constant)]
        for axis in free if np.isfinite(origin.loss) or len(free) == 1 else [sum(free), *free]:
            loss, base = tried[0]
            trials = [np.where(axis, value, base) for value in sorted(values) if np.isfinite(value)]
            tried = sorted(
                ((self.loss(trial), trial) for trial in trials), key=lambda pair: pair[0]
            )
            tried.insert(int(bool(tried) and self._is_lower(tried[0][0], loss)), (loss, base))
        return [constant for _, constant in tried]

    def _descend(self, constant: np.ndarray, free: list[np.ndarray]) -> Start:
        """Conjugate gradients while they help, and one output at a time to settle on kinks."""
        at, last = self.at(constant), None
        for _ in range(_MOST_STEPS):
            if not np.isfinite(at.loss + at.G_size.sum()) or all(
                self._is_balanced(at, axis) for axis in free
            ):
                break
            before, tilt = at.loss, self._tilt(at, free)
            if len(free) > 1:
                G, step = at.G, self._newton_step(at) * sum(free)
                direction = (
                    step
                    if last is None
                    else step + max(0, step @ (G - last[0]) / last[1]) * last[2]
                )
                direction = direction if direction @ G < 0 else step
                at, last = self._search(at, direction), (G, step @ G, direction)
                # Near a smooth minimum the gradient still shrinks when the loss no longer shows it.
                if self._tilt(at, free) < 0.8 * tilt:
                    continue
                if self._tilt(at, free) < self._eps**0.5:
                    break
            if not self._is_lower(at.loss, before - 1e-6 * abs(before)):
                for axis in free:
                    at, last = self._search(at, axis * self._newton_step(at), bounded=True), None
            if not self._is_lower(at.loss, before):
                break
        return at

    def _tilt(self, at: Start, free: list[np.ndarray]) -> float:
        """The largest share of an output's gradients that does not cancel."""
        return float(np.max(sum(free) * abs(at.G) / np.where(at.G_size > 0, at.G_size, 1)))

    def _newton_step(self, at: Start) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                -at.G / np.where(at.H_size > 0, at.H_size, at.G_size**2 / (abs(at.loss) or 1))
            )

    def _search(self, at: Start, direction: np.ndarray, bounded: bool = False) -> Start:
        def probe(t: np.ndarray) -> Any:
            return tuple(self._probe(at.constant + t * direction, direction))

        slope, size = direction @ at.G, abs(direction) @ at.G_size
        end = first_minimum_on_host(
            probe, Ray(np.float64(at.loss), slope, size, self._eps, at.curved)
        )
        if bounded and end.best > 0 and end.best == end.low.t and not np.isfinite(end.high.value):
            raise ValueError(
                f"The loss has no minimum: it keeps falling until it is not finite, near f = "
                f"{(at.constant + end.best * direction).squeeze()}. Check its sign (it is minimised), keep scores in "
                "its domain with a link such as jnp.exp(f), or pass init=."
            )
        return self.at(at.constant + end.best * direction) if end.best else at

    def _tidy(self, best: Start) -> Start:
        """Of constants that are equally good, the one that is plainest."""
        constant, spread = best.constant, abs(best.loss) / (best.G_size.sum() or np.inf)
        if len(constant) > 1:
            # No row's gradient has any part along a direction in which the loss is flat.
            gram = self._peers.sum(best.g.astype(float) @ best.g.T)
            scale = np.sqrt(np.diag(gram)) + (np.diag(gram) == 0)
            sizes, directions = np.linalg.eigh(np.nan_to_num(gram / np.outer(scale, scale)))
            flat = np.linalg.qr(directions[:, sizes < 1e3 * self._eps] / scale[:, None])[0]
            candidates = [constant - flat @ (flat.T @ constant)]
        else:

            def closest(values: np.ndarray) -> np.ndarray:
                return values[[abs(values - constant).argmin()]].astype(float)

            nearest = [
                closest(np.concatenate(self._peers.gather(closest(column))))
                for column in self._targets
            ]
            rounding = 8 * self._eps * (abs(constant) + spread)
            candidates = [
                near for near in [np.zeros(1), *nearest] if abs(near - constant) <= rounding
            ]
        for candidate in candidates:
            if (candidate != constant).any() and not self._is_lower(
                best.loss, self.loss(candidate)
            ):
                return self.at(candidate)
        return best
