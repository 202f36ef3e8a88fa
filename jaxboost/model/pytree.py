"""Makes a model a JAX pytree once JAX is imported, which prediction never does."""

import dataclasses
import importlib
import importlib.abc
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np

from jaxboost.model.ensemble import Ensemble


class Skeleton:
    """A model without its parameters. Skeletons compare by content, as `jit`'s cache needs."""

    def __init__(self, model: Ensemble) -> None:
        self.bare = model.with_parameters([None] * len(model.parameters()))
        self._contents = _hashable(self.bare)
        self._hash = hash(self._contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._contents == other._contents

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Skeleton({len(self.bare.forest.parent):,} splits, {self._hash:x})"


# Hashing a large model is slow, and JAX flattens its arguments in every call.
_skeletons: weakref.WeakKeyDictionary[Ensemble, Skeleton] = weakref.WeakKeyDictionary()


def register(cls: type[Ensemble]) -> None:
    """Registers the class with JAX: now if JAX is imported, and otherwise as soon as it is."""

    def register_with(jax: ModuleType) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    if sys.modules.get("jax") is not None:
        register_with(importlib.import_module("jax"))
    else:
        sys.meta_path.insert(0, _AfterImport("jax", register_with))


def _flatten(model: Ensemble) -> tuple[list[object], Skeleton]:
    if model not in _skeletons:
        _skeletons[model] = Skeleton(model)
    return model.parameters(), _skeletons[model]


def _unflatten(skeleton: Skeleton, parameters: Sequence[object]) -> Ensemble:
    return skeleton.bare.with_parameters(parameters)


def _hashable(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return tuple((key, _hashable(item)) for key, item in value.items())
    if dataclasses.is_dataclass(value):
        return tuple(_hashable(getattr(value, field.name)) for field in dataclasses.fields(value))
    return value


class _AfterImport(importlib.abc.MetaPathFinder):
    """A post-import hook (PEP 369): calls `callback` with a module once it has been executed."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _CallbackLoader(spec.loader, self._finish)
                return spec
        return None

    def _finish(self, module: ModuleType) -> None:
        sys.meta_path.remove(self)
        self._callback(module)


class _CallbackLoader(importlib.abc.Loader):
    def __init__(
        self, loader: importlib.abc.Loader, callback: Callable[[ModuleType], None]
    ) -> None:
        self._loader, self._callback = loader, callback

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
