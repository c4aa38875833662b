"""A layer's class, attributes and shapes without its values, and stand-ins built from that.

A probe runs stand-ins, so the layer's own tensors may be anywhere, sharded, or on no device.
"""

import copy
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pynorm.torch._convert._classes import own_class
from pynorm.torch._convert._watcher import Mismatch

ABSENT = object()
CONTAINERS = (list, dict, set)
_MOST_VALUES = 1 << 17  # in a parameter; a probe's inputs are some tens of times larger
BOOKKEEPING = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
_SCALARS = (type(None), bool, int, float, str, torch.dtype)


class Slot(NamedTuple):
    """Where a layer keeps a tensor."""

    shape: torch.Size
    dtype: torch.dtype
    home: str  # "_parameters", "_buffers" or "__dict__"


class Sketch(NamedTuple):
    cls: type[nn.Module]
    attributes: dict[str, Any]
    slots: dict[str, Slot]
    sublayers: dict[str, "Sketch"]

    def stand_in(self, tensors: Mapping[str, Tensor], cls: type[nn.Module] | None = None) -> Any:
        """Without hooks or sublayers. What it does to its attributes does not reach the layer."""
        twin = object.__new__(cls or self.cls)
        nn.Module.__init__(twin)
        for name, value in self.attributes.items():
            if isinstance(value, _Method):
                value = types.MethodType(value.function, twin)
            vars(twin)[name] = copy.copy(value) if type(value) in CONTAINERS else value
        for name, tensor in tensors.items():
            getattr(twin, self.slots[name].home)[name] = tensor
        return twin

    def skeleton(self) -> nn.Module:
        """A stand-in with sublayers and with tensors on no device, of which this is the sketch."""
        twin = self.stand_in(
            {
                name: torch.empty(s.shape, dtype=s.dtype, device="meta")
                for name, s in self.slots.items()
            }
        )
        twin._modules.update({name: each.skeleton() for name, each in self.sublayers.items()})
        return twin

    def value_of(self, name: str) -> Any:
        """Of an attribute that is no tensor or sublayer."""
        return self.attributes.get(name, getattr(self.cls, name, ABSENT))

    def identity(self, names: list[str]) -> Any:
        """Equal for layers that a forward which reads these attributes cannot tell apart."""
        return (
            self.cls,
            self.cls.forward,
            [(name, slot.shape, slot.dtype.is_floating_point) for name, slot in self.slots.items()],
            [_frozen(self.value_of(name)) for name in names],
            [(name, each.identity(each.plain_names())) for name, each in self.sublayers.items()],
        )

    def plain_names(self) -> list[str]:
        return [name for name, value in self.attributes.items() if is_plain(value)]

    def keeping(self, names: set[str]) -> "Sketch":
        """Without the other attributes that are objects, which may hold on to a whole model."""
        kept = names.union(self.plain_names())
        return self._replace(
            attributes={name: value for name, value in self.attributes.items() if name in kept},
            sublayers={
                name: each.keeping({n for n, v in each.attributes.items() if _is_function(v)})
                for name, each in self.sublayers.items()
            },
        )


class _Method(NamedTuple):
    """An attribute that is a method of the layer itself."""

    function: Any


def sketch_of(layer: nn.Module, is_sublayer: bool = False) -> Sketch:
    """Raises Mismatch for a layer that is too much to be a norm."""
    if isinstance(layer, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        raise Mismatch("it is a scripted or traced module")
    sketch = Sketch(own_class(layer), {}, {}, {})
    for name, sublayer in layer._modules.items():
        if sublayer is None:
            sketch.attributes[name] = None
        elif name == "parametrizations" and parametrize.is_parametrized(layer):
            for each, steps in sublayer.named_children():
                sketch.slots[each] = _parametrized_slot(steps)
        elif is_sublayer or any(map(_is_matrix, sublayer.parameters(recurse=False))):
            raise Mismatch("it holds other layers")
        else:
            sketch.sublayers[name] = sketch_of(sublayer, is_sublayer=True)
    for home in "_parameters", "_buffers", "__dict__":
        for name, value in getattr(layer, home).items():
            if isinstance(value, Tensor):
                sketch.slots[name] = _slot(value, home)
            elif isinstance(value, types.MethodType) and value.__self__ is layer:
                sketch.attributes[name] = _Method(value.__func__)
            elif name not in BOOKKEEPING:
                sketch.attributes[name] = copy.copy(value) if type(value) is list else value
    sketch.attributes.pop("forward", None)
    return sketch


def _is_matrix(parameter: Tensor) -> bool:
    return nn.parameter.is_lazy(parameter) or parameter.dim() > 1


def _slot(tensor: Tensor, home: str) -> Slot:
    if nn.parameter.is_lazy(tensor):
        raise Mismatch("its parameters have no shape yet")
    if tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided:
        raise Mismatch("it holds a quantized, nested or sparse tensor")
    if tensor.numel() > _MOST_VALUES:
        raise Mismatch("its parameters are too large to probe")
    return Slot(tensor.shape, tensor.dtype, home)


def _parametrized_slot(steps: Any) -> Slot:
    slots = [
        _slot(each, "_parameters") for each in (*steps.parameters(False), *steps.buffers(False))
    ]
    if not steps.unsafe:  # PyTorch has checked that shape and dtype stay
        return slots[0]
    with torch.no_grad():  # on a copy, since a parametrization may have a state
        return _slot(copy.deepcopy(steps)(), "_parameters")


def is_plain(value: object) -> bool:
    """Whether it is a value to compare, and not an object with an identity."""
    if isinstance(value, (tuple, list)) and not isinstance(value, _Method):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS)


def is_method(value: object) -> bool:
    return isinstance(value, _Method)


def _is_function(value: object) -> bool:
    return isinstance(value, (types.FunctionType, types.BuiltinFunctionType, _Method))


def _frozen(value: Any) -> Any:
    if is_plain(value) or is_method(value):
        return type(value), repr(value)
    # Such as a configuration, which may have been changed since it was last seen.
    inside = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return id(value), repr([item for item in inside.items() if is_plain(item[1])])


def recording_class(cls: type[nn.Module], reads: set[str]) -> type[nn.Module]:
    """A subclass that notes the name of each attribute that is asked of it."""

    class Recording:
        def __init_subclass__(cls) -> None:
            """Keeps the subclass from any registry that the layer's class has."""

        def __getattribute__(self, name: str) -> Any:
            reads.add(name)
            return super().__getattribute__(name)

    try:
        recording = type(cls.__name__, (Recording, cls), {})
        object.__new__(recording)
    except Exception as error:  # a metaclass is anybody's
        raise Mismatch("its class allows no subclass") from error
    return recording
