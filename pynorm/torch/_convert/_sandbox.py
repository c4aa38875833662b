"""Runs a forward where it can reach nothing but what it is handed.

Its code is given other globals, another closure and a stand-in for `self`. Each of those allows
only reading, and adds a guard for what is read. So a trace that ends has had no effect but its
graph, and speaks for every layer that passes its guards.
"""

import builtins
import contextlib
import copy
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import has_torch_function_variadic

from pynorm.torch import _private
from pynorm.torch._convert._bytecode import why_unsafe
from pynorm.torch._convert._guards import ABSENT, Mismatch, is_plain, unknown_call
from pynorm.torch._convert._trace import Length, Number, Proxy, Shape, Trace, Value, held, owner
from pynorm.torch._convert._variant import Call
from pynorm.torch._recognize._calls import TARGETS, name_of, written_by
from pynorm.torch._recognize._values import example
from pynorm.torch._tensors import PLAIN_TYPES

_BUILTINS = "abs all any bool enumerate int len list max min range reversed slice sorted str sum"
_PURE = {getattr(builtins, name) for name in (*_BUILTINS.split(), "tuple", "zip", "dict", "round")}
_PURE |= {math.sqrt, math.prod, math.pow, torch.promote_types, torch.finfo, torch.Size}
# What these say in every call that is not left to the original forward.
_FALSE = (torch.jit.is_scripting, torch.jit.is_tracing, has_torch_function_variadic)  # type: ignore[attr-defined]
_QUERIES = (torch.is_autocast_enabled, torch.get_autocast_dtype)
HOLDS_LAYERS = "it holds other layers"


class Handle(Proxy):
    """Any other object. It holds that, and the name under which the guards know it."""

    def __getattribute__(self, name: str) -> Any:
        found = owner(self).attribute(self, name)
        if found is ABSENT:
            raise AttributeError(name)
        return found

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return owner(self).call(self, arguments, keywords)

    def __bool__(self) -> bool:
        if any(hasattr(type(held(self)[0]), name) for name in ("__bool__", "__len__")):
            raise Mismatch("its forward looks into a container")
        return True

    def __iter__(self, *_: Any) -> Any:
        raise Mismatch("its forward looks into a container")

    __len__ = __getitem__ = __contains__ = __iter__


class _Scope(dict[str, Any]):
    def __init__(self, find: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})  # so that it cannot import
        self._find = find

    def __missing__(self, name: str) -> Any:
        return self._find(name)


class _Super(Proxy):
    def __getattribute__(self, name: str) -> Any:
        return owner(self).inherited(*held(self), name)


class Sandbox:
    """With `inlines`, sublayers that have no state or hooks are traced too. Others are called.

    A survey takes any tensor for a plain one, as a sharded layer's are once it runs.
    """

    def __init__(self, trace: Trace, layer: nn.Module, inlines: bool, is_survey: bool) -> None:
        self.trace, self.guards = trace, trace.guards
        self.layer = Handle(self, (layer, "layer"))
        self._inlines, self._is_survey = inlines, is_survey
        self._copies: list[tuple[Any, Any]] = []
        self._is_outside_autocast = self._has_called = False

    def run(self, owner: Any, call: Call) -> None:
        """Completes the trace's graph, with `owner.forward`."""
        given = [self.trace.argument(e) if type(e) is torch.dtype else e for e in call.arguments]
        count = len(given) - len(call.keywords)
        keywords = dict(zip(call.keywords, given[count:], strict=True))
        forward = self._read(owner.forward, f"{self.guards.constant(owner)}.forward")
        y = forward(self.layer, *given[:count], **keywords)
        if not all(_is_plain_container(now) and now == first for first, now in self._copies):
            raise Mismatch("its forward changes its attributes")
        if type(y) not in (Value, Opaque):
            raise Mismatch("its result is not one tensor")
        if call.then is not None:
            y = self._activated(y, *call.then)
        self.trace.graph.output(held(y))

    def _activated(self, y: Any, name: Any, slope: float) -> Any:
        if type(y) is Opaque:
            raise Mismatch(HOLDS_LAYERS)
        if name == "gelu_tanh":
            return self.trace.operation(F.gelu, y, approximate="tanh")
        return self.trace.operation(getattr(F, name), y, *[slope] * (name == "leaky_relu"))

    def handed(self, value: Any, name: str) -> Any:
        """What the forward gets for a value that the guards have read under this name."""
        guards = self.guards
        if self._has_called and not isinstance(value, nn.Module):  # guards run before the program
            raise Mismatch("its forward reads on after a sublayer, which may have changed that")
        if isinstance(value, Tensor):
            self._guard_tensor(value, name)
            return Value(self.trace, self.trace.input(name, value))
        if type(value) is float:
            guards.require(f"type({name}) is float")
            return Number(self.trace, self.trace.input(name, value))
        if _is_plain_container(value):
            self._copies.append((value, copy.copy(value)))
            guards.require_same(name, copy.copy(value))
            return self._copies[-1][1]
        if value is ABSENT or is_plain(value):
            guards.require_same(name, value)
            return value
        if type(value) is types.MethodType:
            guards.require(f"type({name}) is {guards.constant(types.MethodType)}")
            parts = [(getattr(value, n), guards.read(f"{name}.{n}")) for n in _METHOD]
            return _bound(*(self.handed(*each) for each in parts))
        if isinstance(value, (type, types.ModuleType)) or inspect.isroutine(value):
            guards.require_same(name, value)
        elif value is held(self.layer)[0]:
            guards.require(f"{name} is layer")
            return self.layer
        else:
            guards.require(f"type({name}) is {guards.constant(type(value))}")
        return Handle(self, (value, name))

    def _guard_tensor(self, value: Tensor, name: str) -> None:
        constant = self.guards.constant
        self.guards.require(f"type({name}) is {constant(type(value))}")
        if nn.parameter.is_lazy(value):
            raise Mismatch("its parameters have no shape yet")
        if (type(value) not in PLAIN_TYPES and not self._is_survey) or value.is_nested:
            raise Mismatch(f"it holds a {type(value).__name__}, which the kernels cannot read")
        shape, dtype = constant(tuple(value.shape)), constant(value.dtype)
        self.guards.require(f"{name}.dtype is {dtype} and {name}.shape == {shape}")
        if not self._is_survey:
            device = self.trace.device
            is_there = "is_cpu" if device.type == "cpu" else f"device == {constant(device)}"
            self.guards.require_same(f"({name}.{is_there})", value.device == device)
            if value.device != device:
                raise Mismatch("its tensors are on another device than its input")

    def _read(self, value: Any, expression: str) -> Any:
        return self.handed(value, self.guards.read(expression))

    def attribute(self, handle: Handle, name: str) -> Any:
        (holder, known_as), guards = held(handle), self.guards
        ordinary = f"getattr({known_as}, {name!r}, ABSENT)"
        if name.startswith("__"):
            raise Mismatch(f"its forward asks an object for {name!r}")
        if isinstance(holder, types.ModuleType):
            if name not in vars(holder) and "__getattr__" in vars(holder):
                raise unknown_call(f"{holder.__name__}.{name}")
            return self._read(vars(holder).get(name, ABSENT), ordinary)
        cls = holder if isinstance(holder, type) else type(holder)
        if type(type(holder).__getattribute__) is not types.WrapperDescriptorType:
            raise Mismatch(f"its forward reads a {cls.__name__}, whose attributes run code")
        member = next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), ABSENT)
        if holder is not cls and type(member) is property:
            if isinstance(holder, nn.Module) and parametrize.is_parametrized(holder, name):
                return self._parametrized(holder, known_as, name)
            guards.require_same(f"getattr(type({known_as}), {name!r}, None)", member)
            return self.handed(member.fget, guards.constant(member.fget))(handle)
        own = vars(holder) if holder is not cls and hasattr(holder, "__dict__") else {}
        if holder is not cls and type(member) is types.FunctionType and name not in own:
            guards.require(f"{name!r} not in {known_as}.__dict__")
            return _bound(self._read(member, f"getattr(type({known_as}), {name!r}, None)"), handle)
        if hasattr(member, "__get__") and type(member) not in _HARMLESS_DESCRIPTORS:
            raise Mismatch(f"its forward reads {name!r} of a {cls.__name__}, which runs code")
        if member is ABSENT and name not in own:
            if getattr(type(holder), "__getattr__", None) not in (None, nn.Module.__getattr__):
                raise Mismatch(f"its forward reads a {cls.__name__}, whose attributes run code")
            for home in _private.HOMES if isinstance(holder, nn.Module) else ():
                if name in own[home]:  # where a module would take a microsecond to find it
                    return self._read(own[home][name], f"{known_as}.{home}.get({name!r}, ABSENT)")
        if isinstance(own.get(name), Tensor):  # or the guard would run a layer's parametrization
            guards.require(f"{name!r} in {known_as}.__dict__")
        return self._read(getattr(holder, name, ABSENT), ordinary)

    def _parametrized(self, layer: Any, known_as: str, name: str) -> Value:
        """It is computed as often as the forward reads it, since that may move its state."""
        steps, guards, device = layer.parametrizations[name], self.guards, self.trace.device.type
        found = guards.read(f"getattr({known_as}, 'parametrizations', ())")
        guards.require(f"{name!r} in {found}")
        steps_as = guards.read(f"{found}[{name!r}]")
        guards.require_same(f"(len({steps_as}), {steps_as}.unsafe)", (len(steps), steps.unsafe))
        # It is not run. Unless it is unsafe, PyTorch has checked that shape and dtype stay.
        is_weight_norm = [type(each).__name__ for each in steps] == ["_WeightNorm"]
        if (steps.unsafe and not is_weight_norm) or torch.is_autocast_enabled(device):
            raise Mismatch(f"a parametrization may change the shape or dtype of its {name}")
        for key, value in (*steps.named_parameters(recurse=False), *steps.named_buffers("", False)):
            self._guard_tensor(value, guards.read(f"getattr({steps_as}, {key!r}, None)"))
        graph, holder = self.trace.graph, self.trace.input(known_as, layer)
        # Ahead of the pure steps so far, which it would otherwise part from the rest of their norm.
        effects = [e for e in graph.nodes if written_by(e) != [] or "dropout" in name_of(e)]
        with graph.inserting_after(max([self.trace.group, *effects])):
            node = graph.call_function(getattr, (holder, name))
        node.meta["example_value"] = self.trace.fake(value)
        return Value(self.trace, node)

    def inherited(self, cls: type, handle: Handle, name: str) -> Any:
        bases = type(held(handle)[0]).__mro__
        for base in bases[bases.index(cls) + 1 :]:
            found = f"getattr({self.guards.constant(base)}, {name!r}, None)"
            if type(vars(base).get(name)) is types.FunctionType:
                return _bound(self._read(vars(base)[name], found), handle)
            if name in vars(base):
                break
            self.guards.require_same(found, getattr(base, name, None))
        raise Mismatch(f"its forward asks super() for {name!r}, which is no method")

    def call(self, handle: Handle, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        callee, known_as = held(handle)
        if isinstance(callee, nn.Module):
            return self._sublayer(handle, arguments, keywords)
        name = getattr(callee, "__name__", type(callee).__name__)
        if not (isinstance(callee, type) or inspect.isroutine(callee)):
            raise unknown_call(f"a {name}")
        if callee in TARGETS:
            return self.trace.operation(callee, *arguments, **keywords)
        if callee in _PURE:
            return callee(*arguments, **keywords)
        if callee in _FALSE:
            return False
        if callee in _QUERIES and is_plain(arguments) and not self._is_outside_autocast:
            value = callee(*arguments)
            self.guards.require_same(f"{known_as}(*{self.guards.constant(arguments)})", value)
            return value
        if callee in _SPECIAL and not (keywords and callee is not torch.autocast):
            return _SPECIAL[callee](self, *arguments, **keywords)
        if type(callee) is types.FunctionType and _may_enter(callee):
            return self._sandboxed(callee, known_as, arguments)(*arguments, **keywords)
        raise unknown_call(name)

    def _sublayer(self, handle: Handle, arguments: Any, keywords: dict[str, Any]) -> Any:
        sublayer, known_as = held(handle)
        if handle is self.layer:
            raise Mismatch("its forward calls itself")
        parts = [*sublayer.parameters(), *sublayer.buffers(), *sublayer.children()]
        if self._inlines and not parts:
            is_unobserved = _private.is_unobserved(sublayer)
            check = f"{self.guards.constant(_private.is_unobserved)}({known_as})"
            self.guards.require_same(check, is_unobserved)
            if is_unobserved:
                before = set(self.trace.graph.nodes)
                result = handle.forward(*arguments, **keywords)
                self.trace.inlined |= set(self.trace.graph.nodes) - before
                return result
        takes_one = not keywords and [type(each) for each in arguments] in ([Value], [Opaque])
        if not takes_one or self._is_outside_autocast:
            raise Mismatch(HOLDS_LAYERS)
        callee, self._has_called = self.trace.input(known_as, sublayer), True
        node = self.trace.graph.call_method("__call__", (callee, held(arguments[0])))
        return Opaque(self.trace, node)

    def _sandboxed(self, function: Any, known_as: str, arguments: tuple[Any, ...]) -> Any:
        code, guards = function.__code__, self.guards
        if reason := why_unsafe(code, code.co_freevars):
            raise Mismatch(f"its forward {reason}")
        guards.require_same(f"{known_as}.__code__", code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = [
            Handle(self, (cell.cell_contents, guards.constant(cell.cell_contents)))
            if name == "__class__"
            else self._read(cell.cell_contents, f"{guards.constant(cell)}.cell_contents")
            for name, cell in cells.items()
        ]

        def find(name: str) -> Any:
            scope = function.__globals__
            if name in scope:
                module = sys.modules.get(scope.get("__name__"))
                if module is not None and vars(module) is scope:  # which Dynamo reads better
                    expression = f"getattr({guards.constant(module)}, {name!r}, None)"
                    return self._read(scope[name], expression)
                return self._read(scope[name], f"{guards.constant(scope)}.get({name!r})")
            if name == "super":
                own = cells["__class__"].cell_contents if "__class__" in cells else None
                usual = own, *arguments[:1]
                return lambda *pair: _Super(self, (held(pair[0])[0], pair[1]) if pair else usual)
            return Handle(self, (value := getattr(builtins, name), guards.constant(value)))

        defaults = [
            self._read(each, f"{known_as}.__defaults__[{place}]")
            for place, each in enumerate(function.__defaults__ or ())
        ]
        new_cells = tuple(map(types.CellType, closure))
        twin = types.FunctionType(code, _Scope(find), None, tuple(defaults), new_cells)
        twin.__kwdefaults__ = {
            name: self._read(each, f"{known_as}.__kwdefaults__[{name!r}]")
            for name, each in (function.__kwdefaults__ or {}).items()
        }
        return twin

    @contextlib.contextmanager
    def _autocast(self, device_type: str, dtype: Any = None, enabled: Any = True) -> Iterator[None]:
        if enabled is not False:
            raise Mismatch("its forward turns autocast on")
        before, self._is_outside_autocast = self._is_outside_autocast, True
        with torch.autocast(device_type, enabled=False):
            yield
        self._is_outside_autocast = before

    def _float(self, value: Any) -> Any:
        """A counter's value stays in the graph, for the plain average of a batch norm."""
        if type(value) is not Value or example(held(value)).is_floating_point():
            return float(value)
        node = self.trace.graph.call_function(float, (held(value),))
        node.meta["example_value"] = 1.0
        return Number(self.trace, node)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        wanted = tuple(held(each)[0] for each in (classes if type(classes) is tuple else [classes]))
        if type(value) is Value and any(c is not Tensor and issubclass(c, Tensor) for c in wanted):
            raise Mismatch("its forward asks for the class of a tensor")
        stand_ins: Any = {Value: Tensor, Number: float, Length: int, Shape: torch.Size}
        if type(value) is Handle:
            return isinstance(held(value)[0], wanted)
        if (
            type(value) not in stand_ins
            and not is_plain(value)
            and type(value) not in (list, tuple)
        ):
            raise unknown_call("isinstance")
        return issubclass(stand_ins.get(type(value), type(value)), wanted)


class Opaque(Proxy):
    """What a sublayer returned, of which nothing is known."""

    def __getattribute__(self, *_: Any) -> Any:
        raise Mismatch(HOLDS_LAYERS)

    __bool__ = __add__ = __radd__ = __mul__ = __rmul__ = __getattribute__


_METHOD = ("__func__", "__self__")
_HARMLESS_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod)
_SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.autocast: Sandbox._autocast,
    _private.assertion: lambda _, condition, message: _private.assertion(bool(condition), ""),
    float: Sandbox._float,
    isinstance: Sandbox._isinstance,
    getattr: lambda _, *arguments: getattr(*arguments),
    hasattr: lambda _, *arguments: hasattr(*arguments),
}


def _bound(function: Any, instance: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: function(instance, *arguments, **keywords)


def _is_plain_container(value: Any) -> bool:
    if type(value) is dict:
        return is_plain(tuple(value.items()))
    return type(value) is list and is_plain(tuple(value))


def _may_enter(function: types.FunctionType) -> bool:
    """Any but PyTorch's own, which are better refused by name. Its layers' methods are entered."""
    module = function.__globals__.get("__name__", "")
    return not module.startswith("torch.") or module.startswith("torch.nn.modules.")
