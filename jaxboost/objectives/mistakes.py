"""Names the real cause when a user's loss cannot be traced."""

import inspect
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost import losses
from jaxboost.jax_compat import PyTree
from jaxboost.losses.loss import Loss
from jaxboost.objectives.traced_function import DerivativeError

_ADVICE: dict[type, str] = {
    jax.errors.TracerArrayConversionError: (
        "uses NumPy or SciPy on its arguments. Use jax.numpy or jax.scipy instead: jnp.log for "
        "np.log, and so on. To index a NumPy array by y, wrap it in jnp.asarray"
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a Python if, and, or, not, min or max on its arguments. Use "
        "jnp.where(condition, a, b), &, |, ~, jnp.minimum or jnp.maximum instead"
    ),
    jax.errors.TracerIntegerConversionError: (
        "indexes a Python list, or counts a range, by one of its arguments. Wrap the list in "
        "jnp.asarray, and close over a count"
    ),
    jax.errors.ConcretizationTypeError: (
        "needs an argument as a Python number, as float() and math do. Use jax.numpy instead: "
        "jnp.log for math.log, and so on"
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "indexes by a boolean mask. Use jnp.where(mask, x, 0) instead"
    ),
}
_SCORE_NAMES = {"f", "pred", "preds", "predt", "prediction", "predictions", "y_pred", "y_hat"}
_SCORE_NAMES |= {
    "yhat",
    "logit",
    "logits",
    "score",
    "scores",
    "predictor_outputs",
    "log_predictions",
}
_TARGET_NAMES = {"y", "y_true", "label", "labels", "target", "targets"}
_RETURN_THE_LOSS = (
    "Return the loss itself, such as 0.5 * (y - f) ** 2, and jaxboost finds g and h. To choose h "
    "yourself, pass jb.Loss(fn, curvature=...)."
)


class LossError(TypeError):
    """A mistake whose message needs nothing added."""


def swapped_arguments(evidence: str) -> LossError:
    return LossError(
        f"The loss seems to take its arguments in the order (f, y). {evidence} jaxboost passes the "
        "target first and the raw score second, so pass lambda y, f: loss(f, y)."
    )


def wrong_n_outputs(loss: Loss, needed: int, error: Exception) -> ValueError:
    given = "one number" if loss.n_outputs == 1 else f"of shape ({loss.n_outputs},)"
    return ValueError(
        f"The loss does not suit n_outputs={loss.n_outputs}, where a row's f is {given}: "
        f"{_sentence(error)} It can be traced with n_outputs={needed}. Pass "
        "jb.Loss(fn, n_outputs=K), where K is the number of scores, or classes, for each row."
    )


def check_result(loss: Loss, value: object) -> None:
    if isinstance(value, Loss):
        raise LossError("The loss returned a Loss. Pass that Loss itself to fit.")
    if value is None:
        raise LossError("The loss returned None. Is its return statement missing?")
    if isinstance(value, tuple | list) and len(value) == 2:
        raise _returns_pair()
    if isinstance(value, tuple | list | Mapping):
        raise LossError(f"The loss must return one number, but returned a {type(value).__name__}.")
    if jnp.size(value) != 1:  # type: ignore[arg-type]
        raise ValueError(
            f"it must return one number (a scalar) for each {loss.over}, but returned shape "
            f"{np.shape(value)}; add the terms up with jnp.sum"  # type: ignore[call-overload]
        )


def _returns_pair() -> LossError:
    return LossError(f"The loss returns a pair, like XGBoost's (g, h). {_RETURN_THE_LOSS}")


def _parameter_names(loss: Loss) -> list[str]:
    try:
        return list(inspect.signature(loss.fn).parameters)
    except ValueError:  # a built-in function
        return []


def check_argument_order(loss: Loss) -> None:
    """Refuses a loss whose parameters are named like (f, y), unless the order does not matter."""
    names = _parameter_names(loss)
    if len(names) < 2 or names[0] not in _SCORE_NAMES or names[1] not in _TARGET_NAMES:
        return
    pairs = [([0.3, 2.5], [1.0, 0.25]), ([-4.0, 0.5], [3.0, 0.75])]
    with jax.ensure_compile_time_eval():
        try:
            results = [
                [_call_with(loss, *map(jnp.array, order)) for order in (pair, pair[::-1])]
                for pair in pairs
            ]
            is_symmetric = all(np.allclose(a, b, equal_nan=True) for a, b in results)
        except Exception:
            is_symmetric = False
    if not is_symmetric:
        raise swapped_arguments(f"Its parameters are named ({names[0]}, {names[1]}).")


def _call_with(loss: Loss, first: PyTree, second: PyTree) -> PyTree:
    """Calls the loss on two plain vectors, without tracing."""
    extra: list[PyTree] = [np.ones(len(first), bool)] if loss.over == "group" else []
    if loss.params is not None:
        extra.append(loss.params)
    return loss.fn(first, second, *extra, **(loss.args or {}))


def check_call(loss: Loss, args: Mapping[str, PyTree]) -> None:
    """After tracing has failed: refuses a function that is not of the form of a loss at all."""
    if any(loss.fn is getattr(losses, name) for name in losses.__all__):
        raise LossError(f"Call a standard loss to get one, as in jb.losses.{loss.fn.__name__}().")
    names = _parameter_names(loss)
    if names[1:2] in (["dtrain"], ["train_data"]):
        raise LossError(f"The loss is an objective for XGBoost or LightGBM. {_RETURN_THE_LOSS}")
    passed = ["y", "f"]
    if loss.over == "group":
        passed.append("mask")
    if loss.params is not None:
        passed.append("params")
    try:
        inspect.signature(loss.fn).bind(*passed, **args)
    except TypeError as error:
        call = ", ".join([*passed, *(f"{name}=..." for name in args)])
        raise LossError(
            f"The loss is called as loss({call}), which does not fit its parameters "
            f"({', '.join(names)}): {error}. Give settings with jb.Loss(fn, args=...) and learnt "
            'numbers with params=. Only a loss with over="group" gets a mask.'
        ) from error
    except ValueError:  # a built-in function
        return
    try:
        result = _call_with(loss, np.array([0.0, 1.0]), np.array([0.25, 0.5]))
    except Exception:
        return
    if isinstance(result, tuple | list) and len(result) == 2:
        raise _returns_pair()


def is_about_shapes(error: Exception) -> bool:
    """Whether other shapes of y and f might avoid the error."""
    return type(error) not in _ADVICE and not isinstance(error, DerivativeError)


def explain(what: str, error: Exception, shapes: Sequence[PyTree]) -> Exception:
    """The error to raise in place of one from tracing. `shapes` are those of y and f."""
    if advice := _ADVICE.get(type(error)):
        return TypeError(f"The {what} {advice}.")
    if isinstance(error, DerivativeError):
        return ValueError(str(error))
    y, f = shapes[:2]
    targets = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", y)
    scores = f"{f.dtype}{list(f.shape if f.shape[-1] > 1 else f.shape[:-1])}"
    message = f"The {what} failed: {_sentence(error)} It was given y = {targets} and f = {scores}."
    if "ndexer must have integer" in str(error):
        message += " f[y] needs integer labels, so pass y.astype(int). n_outputs sets f's shape."
    elif "bool" in str(error) and any(x.dtype == bool for x in jax.tree.leaves(y)):
        message += " A boolean target arrives as 0 or 1; write y == 1 where JAX needs a boolean."
    elif isinstance(error, IndexError):
        message += " n_outputs sets f's shape."
    return ValueError(message) if isinstance(error, ValueError) else TypeError(message)


def _sentence(error: Exception) -> str:
    text = f"there is no key {error}" if isinstance(error, KeyError) else str(error)
    return text.rstrip(". \n") + "."
