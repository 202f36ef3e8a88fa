"""A model's fields as the header and arrays of its file, and back."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from jaxboost import links
from jaxboost.checks import check_choice
from jaxboost.data.schema import Schema
from jaxboost.model import container
from jaxboost.model.ensemble import Ensemble
from jaxboost.model.forest import Forest
from jaxboost.model.linear import Linear
from jaxboost.model.recipe import Recipe
from jaxboost.model.validation import validate

Arrays = dict[str, np.ndarray]
EnsembleT = TypeVar("EnsembleT", bound=Ensemble)

RECIPE_OF_VERSION_2 = ("reg_alpha", "max_delta_step")


def encode(model: Ensemble) -> bytes:
    validate(model)  # a file that could not be loaded must not replace one that can
    forest, recipe = dict(vars(model.forest)), dict(vars(model.recipe))
    extended = model.forest.has_linear_leaves or len(model.forest.factor)
    version = 2 if extended or any(recipe[name] for name in RECIPE_OF_VERSION_2) else 1
    if version == 1:
        forest = {name: x for name, x in forest.items() if name not in Forest.unused(0, 1)}
        recipe = {name: x for name, x in recipe.items() if name not in RECIPE_OF_VERSION_2}
    lambdas = {name: value for name, value in recipe.items() if isinstance(value, np.ndarray)}
    linear = vars(model.linear) if model.linear else {}
    groups = {
        "forest": forest,
        "linear": linear,
        "recipe": lambdas,
        "history": model.history,
    }
    arrays = {"constant": model.constant}
    arrays |= {
        f"{group}/{name}": np.asarray(array)
        for group, members in groups.items()
        for name, array in members.items()
    }
    header = {
        "schema": model.schema.to_json(),
        "recipe": {name: value for name, value in recipe.items() if name not in lambdas},
        "link": model.link,
        "dtype": model.dtype.name,
        "needs_margin": model.needs_margin,
        "loss_params": _describe(model.loss_params, arrays),
    }
    return container.pack(header, arrays, version)


def decode(cls: type[EnsembleT], content: bytes) -> EnsembleT:
    text, data = container.unseal(content)
    try:
        model = cls(**_fields(*container.unpack(text, data)))
        validate(model)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"its checksums hold, but it is not a valid model ({error})") from error
    return model


def _fields(header: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    def group(prefix: str) -> dict[str, Any]:
        return {
            name.removeprefix(prefix): array
            for name, array in arrays.items()
            if name.startswith(prefix)
        }

    return {
        "constant": arrays["constant"],
        "forest": Forest(**Forest.unused(*arrays["forest/value"].shape) | group("forest/")),
        "linear": Linear(**group("linear/")) if group("linear/") else None,
        "recipe": Recipe(**header["recipe"], **group("recipe/")),
        "schema": Schema.from_json(header["schema"]),
        "link": links.check(header["link"], len(arrays["constant"])),
        "dtype": np.dtype(check_choice("dtype", header["dtype"], ("float32", "float64"))),
        "needs_margin": check_choice("needs_margin", header["needs_margin"], (False, True)),
        "history": group("history/"),
        "loss_params": _rebuild(header["loss_params"], arrays),
    }


def _describe(tree: object, arrays: Arrays) -> dict[str, Any] | None:
    """A pytree as JSON, with its leaves added to `arrays`."""
    if tree is None:
        return None
    if isinstance(tree, Mapping) and all(isinstance(key, str | int) for key in tree):
        return {
            "type": "dict",
            "keys": list(tree),
            "items": [_describe(item, arrays) for item in tree.values()],
        }
    if isinstance(tree, list | tuple):
        items = [_describe(item, arrays) for item in tree]
        if hasattr(tree, "_fields"):
            return {
                "type": "namedtuple",
                "name": type(tree).__name__,
                "keys": tree._fields,
                "items": items,
            }
        return {"type": "list" if isinstance(tree, list) else "tuple", "items": items}
    if not isinstance(tree, np.ndarray | np.generic | int | float):
        # A JAX array, or a pytree class of the user's, which only their code could rebuild.
        from jaxboost.model.traced import leaves_by_path

        leaves = leaves_by_path(tree)
        if "" not in leaves:
            return _describe(leaves, arrays)
    name = f"loss_params/{len(arrays)}"
    arrays[name] = np.asarray(tree)
    return {"type": "array", "name": name}


def _rebuild(node: dict[str, Any] | None, arrays: Arrays) -> Any:
    if node is None:
        return None
    if node["type"] == "array":
        return arrays[node["name"]]
    items = [_rebuild(item, arrays) for item in node["items"]]
    if node["type"] == "dict":
        return dict(zip(node["keys"], items, strict=True))
    if node["type"] == "namedtuple":
        return _named_tuple(node["name"], tuple(node["keys"]), *items)
    return {"list": list, "tuple": tuple}[node["type"]](items)


def _named_tuple(name: str, fields: tuple[str, ...], *items: Any) -> Any:
    return _named_tuple_class(name, fields)(*items)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """No module holds this class, so its instances pickle as a call that makes it again."""
    cls = cast(Any, collections.namedtuple(name, fields))
    cls.__reduce__ = lambda self: (_named_tuple, (name, fields, *self))
    return cls
