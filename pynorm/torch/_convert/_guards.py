"""All that a trace has read, as a function that reads it again and checks that nothing changed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

ABSENT = object()
_ATOMS = {type(None), type(...), bool, int, float, str}
_ATOMS |= {torch.dtype, torch.device, torch.memory_format}


class Mismatch(BaseException):
    """Why a layer is left, in plain words. A forward's `except Exception` does not catch it."""


def unknown_call(name: str) -> Mismatch:
    return Mismatch(f"its forward calls {name}, which is no part of pynorm's operators")


def is_plain(value: object) -> bool:
    """Whether it is a value to compare, through which nothing else can be reached."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    return type(value) in _ATOMS


class Guards:
    """Source code, in which each value that was read has a name. The layer's is `layer`."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self._constants: dict[str, Any] = {"ABSENT": ABSENT}

    def constant(self, value: object) -> str:
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def read(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self._lines[f"{name} = {expression}"] = None
        return name

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def require_same(self, name: str, value: object) -> None:
        """The same object, or for a plain value an equal one."""
        if value is None or type(value) is bool:
            self.require(f"{name} is {value}")
        elif is_plain(value) or type(value) in (list, dict):
            kind = self.constant(type(value))
            self.require(f"type({name}) is {kind} and {name} == {self.constant(value)}")
        else:
            self.require(f"{name} is {self.constant(value)}")

    def function(self, inputs: Iterable[str]) -> Callable[[Any], tuple[Any, ...] | None]:
        """Given a layer, the values of those names; None if the trace does not speak for it."""
        lines = [*self._lines, f"return ({''.join(f'{name}, ' for name in inputs)})"]
        return defined("\n    ".join(["def read(layer):", *lines]), self._constants)["read"]


def defined(source: str, names: dict[str, Any]) -> dict[str, Any]:
    """Generated code, as a guard in a loop over closures would cost more than a small norm."""
    exec(source, scope := dict(names))
    return scope
