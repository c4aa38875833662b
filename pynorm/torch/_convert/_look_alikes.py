"""Layers of other libraries' classes, run on our kernels for the calls that a probe vouches for."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pynorm.torch._convert._activations import is_unobserved
from pynorm.torch._convert._kind import Kind, traced_plan
from pynorm.torch._convert._recipe import Recipe, compute
from pynorm.torch._convert._sketch import ABSENT, sketch_of
from pynorm.torch._convert._watcher import Mismatch
from pynorm.torch._ranks import name_if_shared
from pynorm.torch._route import forward_route
from pynorm.torch._tensors import DTYPES


class LookAlike(nn.Module):
    """Mixed in ahead of the original class, whose forward takes every other call."""

    _pynorm_original: ClassVar[type[nn.Module]]
    _pynorm_kind: ClassVar[Kind]
    _pynorm_synchronizes: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        """Keeps the subclass from any registry that the original class has."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as the original class and a call to `convert`, since this class has no home."""
        from pynorm.torch import convert

        try:
            sketch = sketch_of(self).keeping(set(self._pynorm_kind.sketch.attributes))
        except Mismatch:  # it has been made into something else
            return object.__new__, (self._pynorm_original,), self.__getstate__()
        again: Callable[..., Any] = convert
        if self._pynorm_synchronizes:
            again = functools.partial(convert, sync_batch_norm=True)
            sketch.attributes.pop("process_group", None)
        # The layer's own state comes second, because it may refer back to the layer.
        return again, (sketch.skeleton(),), self.__getstate__()


def look_alike_class(kind: Kind, synchronizes: bool) -> type[nn.Module]:
    """It keeps the original's name, by which libraries find their norm layers, and signature."""
    if synchronizes in kind.classes:
        return kind.classes[synchronizes]
    original = kind.sketch.cls

    @functools.wraps(original.forward, updated=())
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(self, LookAlike):  # a wrapper may still call this after revert()
            y = _forward(self, arguments, keywords)
            if y is not None:
                return y
        return original.forward(self, *arguments, **keywords)

    members = {
        "forward": forward,
        "_pynorm_original": original,
        "_pynorm_kind": kind,
        "_pynorm_synchronizes": synchronizes,
        "__module__": __name__,
    }
    kind.classes[synchronizes] = type(original.__name__, (LookAlike, original), members)
    return kind.classes[synchronizes]


class Choice(NamedTuple):
    recipe: Recipe
    tensors: dict[str | None, Any]
    x: Tensor
    gate: Tensor | None


def _forward(layer: LookAlike, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    group = None
    if layer._pynorm_synchronizes and layer.training:
        group = name_if_shared(layer.process_group)
    if group is None and arguments and forward_route(arguments[0]) is None:
        return None  # before a tracer sees any question about shapes
    choice = choose(layer, arguments, keywords)
    if isinstance(choice, str):
        if group is not None:
            name = type(layer).__name__
            warnings.warn(f"this call of a {name} is not synchronized: {choice}", stacklevel=2)
        return None
    recipe, tensors, x, gate = choice
    if not recipe.tail:
        return compute(recipe, layer, tensors, x, gate, None, group)
    activation, rest = _split_tail(layer, recipe)
    y = compute(recipe, layer, tensors, x, gate, activation, group)
    if y is not None:
        for sublayer in rest:
            y = sublayer(y)
    return y


def choose(layer: LookAlike, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Choice | str:
    """The recipe for this call, or why there is none."""
    kind = layer._pynorm_kind
    is_usual = len(arguments) == 1 and not keywords
    inputs = (arguments[0], None) if is_usual else _inputs(kind, arguments, keywords)
    if isinstance(inputs, str):
        return inputs
    x, gate = inputs
    if not _is_operand(x):
        return "its input is no floating-point tensor on a CPU or a CUDA device"
    if gate is not None:
        if not _is_operand(gate) or gate.shape != x.shape:
            return "its second argument is no floating-point tensor of its input's shape"
        if not all(each is None or is_unobserved(each) for each in layer._modules.values()):
            return "a layer inside it has hooks"
    if (name := kind.settings.changed_in(layer)) is not None:
        return f"its attribute {name!r} has changed since convert(), which should be called again"

    tensors: dict[str | None, Any] = {}
    dtypes = []
    for name, shape in kind.shapes:
        tensors[name] = tensor = _tensor(layer, name)
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            return f"its {name} has another shape since convert(), which should be called again"
        dtypes.append(tensor.dtype)
    device = "cuda" if x.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    gate_dtype = None if gate is None else gate.dtype
    call = (x.dim(), layer.training, x.dtype, gate_dtype, x.device, autocast, *dtypes)
    plan = traced_plan(kind, call) if is_dynamo_compiling() else kind.plan(call)
    if isinstance(plan, str):
        return plan
    for recipe in plan:
        if recipe.fits(x):
            return Choice(recipe, tensors, x, gate)
    return "the probe does not vouch for an input with these lengths"


def _inputs(kind: Kind, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """x and the gate, if all other arguments have their defaults; else why not."""
    names, defaults = kind.arguments
    if (
        not names
        or len(arguments) > len(names)
        or any(n in keywords for n in names[: len(arguments)])
    ):
        return "it was called with arguments that the probe has not tried"
    given = {**dict(zip(names, arguments, strict=False)), **keywords}
    x, gate = given.pop(names[0], None), None
    if len(names) > 1 and isinstance(given.get(names[1]), Tensor):
        gate = given.pop(names[1])
    for name, value in given.items():
        if value is not defaults.get(name, ABSENT):
            return f"it was called with {name!r}, which the probe has not tried"
    return x, gate


def _is_operand(x: object) -> bool:
    return (
        isinstance(x, Tensor) and not x.is_nested and x.dtype in DTYPES and (x.is_cpu or x.is_cuda)
    )


def _tensor(layer: nn.Module, name: str) -> Any:
    """Asking for an attribute would take a microsecond to get to these."""
    if name in layer._parameters:
        return layer._parameters[name]
    return layer._buffers[name] if name in layer._buffers else getattr(layer, name, None)


def _split_tail(layer: LookAlike, recipe: Recipe) -> tuple[str | None, list[Any]]:
    """The activation to fuse, and the sublayers that are left to call."""
    fused, rest = None, []
    can_fuse = recipe.norm.kind in ("group", "batch") and recipe.norm.activation is None
    for name in recipe.tail:
        sublayer: Any = layer._modules[name]
        activation = layer._pynorm_kind.activations[name]
        if activation is None or not activation.stands_for(sublayer):
            rest.append(sublayer)
        elif activation.name is None:
            continue
        elif can_fuse and fused is None and not rest:
            fused = activation.name
        else:
            rest.append(sublayer)
    return fused, rest
