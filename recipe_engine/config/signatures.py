"""A target's options, read from its signature without calling it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    annotation: Any
    default: Any


@dataclass
class Signature:
    """The named options of a target, and the type of any others that it takes (None if it takes no others)."""

    options: dict[str, Option] = field(default_factory=dict)
    others: Any = None

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self.options.items() if option.default is not REQUIRED}


def signature_of(target: Callable[..., Any]) -> Signature:
    signature, by_name_only = Signature(), []
    for function in _constructors(target):
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Compiled code may not say.
            return Signature(signature.options, Any)
        signature.others = None
        for parameter in parameters[function is not target :]:
            if parameter.kind is parameter.VAR_KEYWORD:
                signature.others = _annotation(parameter, function)
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                # A parent's required option may be one that the subclass fills in itself.
                inherited = function is not _constructors(target)[0] and parameter.default is REQUIRED
                option = Option(_annotation(parameter, function), None if inherited else parameter.default)
                signature.options.setdefault(parameter.name, option)
                by_name_only += [parameter.name] if parameter.kind is parameter.KEYWORD_ONLY else []
        if signature.others is not Any:
            break
    for name in by_name_only:  # Last, as in one signature, so that adding one moves none of a parent's options.
        signature.options[name] = signature.options.pop(name)
    return signature


def class_made_by(target: Callable[..., Any]) -> type | None:
    """Return the target if it is a class, or the class that a factory function is annotated to return."""
    if inspect.isclass(target):
        return target
    if not inspect.isfunction(target):
        return None
    returned = _evaluated(inspect.signature(target).return_annotation, target)
    return returned if inspect.isclass(returned) and returned not in (Any, REQUIRED) else None


def _constructors(target: Callable[..., Any]) -> list[Callable[..., Any]]:
    """A class's `__init__`, then its parents', to which it is taken to hand its `**kwargs`."""
    if not inspect.isclass(target) or inspect.isfunction(target.__new__) or issubclass(target, dict):
        return [target]
    parents = [parent for parent in target.__mro__ if parent.__name__ not in ("object", "Module", "Protocol")]
    found = [vars(parent)["__init__"] for parent in parents if inspect.isfunction(vars(parent).get("__init__"))]
    if not found and issubclass(target, getattr(sys.modules.get("torch.nn"), "Module", ())):
        return [lambda self: None]
    return found or [target]


def _evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """Annotations are evaluated one at a time, so that a name imported only for type checkers spoils only its own."""
    if not isinstance(annotation, str):
        return annotation
    module = inspect.getmodule(inspect.unwrap(function))
    try:
        return eval(annotation, vars(module) if module else {})
    except Exception:
        return REQUIRED


def _annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    annotation = _evaluated(parameter.annotation, function)
    if annotation is not parameter.empty:
        return annotation
    # With no annotation, the default tells the kind; it cannot tell whether a whole number may have a fraction.
    kinds: dict[type, Any] = {bool: bool | None, int: int | float | None, float: float | None, str: str | None}
    return kinds.get(type(parameter.default), Any)
