"""The base class of the passes that change a model, and the means by which they change it."""

import abc
import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from sparse_kv.models.spec import ModelSpec


class Pass(abc.ABC):
    """One change to one model, made in place. transformers' classes, and its other models, stay as they are."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self.model, self.spec = model, spec
        self._on_undo = contextlib.ExitStack()

    @abc.abstractmethod
    def applies(self) -> bool:
        """Returns whether the model has anything for this pass to change."""

    @abc.abstractmethod
    def apply(self) -> None:
        """Changes the model, and records in `_on_undo` how to change it back."""

    def undo(self) -> None:
        """Restores the model, also after an `apply` that stopped halfway."""
        self._on_undo.close()

    def _set_class(self, module: Any, kind: type) -> None:
        self._on_undo.callback(setattr, module, "__class__", module.__class__)
        module.__class__ = kind

    def _set_forward(self, module: Any, forward: Callable[..., Any]) -> None:
        if "forward" in vars(module):
            self._on_undo.callback(setattr, module, "forward", module.forward)
        else:
            self._on_undo.callback(delattr, module, "forward")
        module.forward = forward


def subclass(original: type, forward: Callable[..., Any]) -> type:
    """Returns a subclass of the same name with another `forward`. One set on an instance would make a cycle."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (original,), {"forward": forward, "_sparse_kv_fused": True, **names})


def global_used(kind: Any, name: str) -> Any:
    """Returns the global of this name that a class's `forward` uses. It is None for a class from `subclass`."""
    inner = inspect.unwrap(kind.forward)
    if hasattr(kind, "_sparse_kv_fused") or not inspect.isfunction(inner) or name not in inner.__code__.co_names:
        return None
    return inner.__globals__.get(name)


def rebound(function: Any, names: dict[str, Any]) -> Any:
    """Copies a function, with other values for some global names. A decorator's wrapper is copied around the copy."""
    scope, closure = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        scope = scope | names
    else:
        inner = types.CellType(rebound(wrapped, names))
        closure = tuple(inner if cell == types.CellType(wrapped) else cell for cell in closure or ())
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
