"""A user's loss, and what jaxboost needs to know about it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxboost import links
from jaxboost.checks import check_choice, check_integer
from jaxboost.losses.distributions import Distribution, Family
from jaxboost.model.model import Data, Model

if TYPE_CHECKING:
    import optax


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A loss written in JAX. A bare function passed to `fit` means `Loss(fn)`.

    Args:
        fn: `fn(y, f)` gives one row's loss from its target and raw score.
        n_outputs: K, if `f` is to have shape `(K,)`.
        link: what `predict` applies to raw scores: a name in `jaxboost.links`, or a tuple with one
            name or None per output. The loss itself sees raw scores.
        over: "row"; "batch", where `fn(y, f)` takes all rows and returns their summed loss; or
            "group", where `fn(y, f, mask)` takes one padded group and returns its loss.
        params: a pytree, such as a dict or an Equinox module, that is passed as the last positional
            argument. Its numbers are learnt between rounds.
        optimizer: an optax optimiser for `params`. The default, Rprop, needs no tuning.
        args: keyword arguments for `fn`: numbers, arrays or random keys. They are traced, so a
            sweep over them compiles once.
        refresh: `refresh(y, F, w)` returns new `args` before each round. Logged losses keep the
            first ones: those given, or without any, those that `refresh` returns at f0.
        curvature: `curvature(y, f)` replaces h. It returns a scalar, `(K,)` or `(K, K)` for one
            row, and gets `params` and `args` too if it has parameters for them.
        check: `check(y)` raises a ValueError if the targets, as NumPy arrays, lie outside the
            loss's domain.
        family: the distributions behind the loss, which `jb.losses.likelihood` sets.

    Example:
        >>> import jax.numpy as jnp, jaxboost as jb
        >>> poisson = jb.Loss(lambda y, f: jnp.exp(f) - y * f, link="exp")
        >>> jb.fit(poisson, [[0], [0]], [1, 3]).predict([[0]]).round(6)
        array([2.])
    """

    fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    n_outputs: int = 1
    link: links.Link = None
    over: str = "row"
    params: Any = None
    optimizer: "optax.GradientTransformation | None" = None
    args: Mapping[str, Any] | None = None
    refresh: Callable[..., Mapping[str, Any]] | None = None
    curvature: Callable[..., Any] | None = None
    check: Callable[[Any], None] | None = None
    family: Family | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                "loss must be a function loss(y, f) or a jb.Loss, such as jb.losses.squared(); "
                f"got {self.fn!r}."
            )
        for name in ("refresh", "curvature", "check"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function; got {getattr(self, name)!r}.")
        if not isinstance(self.args, Mapping | None):
            raise TypeError(f"args must be a dict of keyword arguments; got {self.args!r}.")
        if self.optimizer is not None:
            if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
                raise TypeError(
                    "optimizer must be an optax optimiser, such as optax.adam(0.01); got "
                    f"{self.optimizer!r}."
                )
            if self.params is None:
                raise ValueError("optimizer= learns the loss's params, so pass params= too.")
        check_choice("over", self.over, ("row", "batch", "group"))
        object.__setattr__(self, "n_outputs", check_integer("n_outputs", self.n_outputs, 1))
        object.__setattr__(self, "link", links.check(self.link, self.n_outputs))

    def distribution(self, model: Model, X: Data, *, base_margin: Data = None) -> Distribution:
        """The distribution that a model of this loss predicts, batched over the rows of X.

        It has the family's `log_prob`, `sample`, `mean`, `cdf` and `icdf`.
        """
        if self.family is None:
            raise ValueError(
                "This loss has no distribution. Make one that has with jb.losses.likelihood."
            )
        if (model.n_outputs, model.link) != (self.n_outputs, self.link):
            raise ValueError(
                f"The model has {model.n_outputs} outputs and link {model.link!r}, but the loss "
                f"has {self.n_outputs} and {self.link!r}. Use the loss that it was trained on."
            )
        scores = model.predict(X, raw=True, base_margin=base_margin)
        return self.family.of_rows(jnp.asarray(scores))


def as_loss(loss: Loss | Callable[..., Any]) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)
