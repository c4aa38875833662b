"""Layers of other libraries' classes, run on our kernels for the calls that have a program."""

import functools
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pynorm.torch._convert._kind import Kind, kind_for, traced_variants
from pynorm.torch._convert._register import Promise
from pynorm.torch._convert._variant import FAILS, Variant
from pynorm.torch._modules._layer import Then
from pynorm.torch._ranks import name_if_shared
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._tensors import DTYPES

_STORED = "_pynorm_stored"  # part of the format of pickles


class LookAlike(nn.Module):
    """Mixed in ahead of the original class, whose forward takes every other call."""

    _pynorm_original: ClassVar[type[nn.Module]]
    _pynorm_kind: ClassVar[Kind]
    _pynorm_synchronizes: ClassVar[bool]
    _pynorm_forward: ClassVar[tuple[Any]]  # as we wrote it

    def __init_subclass__(cls) -> None:
        """Keeps the subclass from any registry that the original class has."""

    def _pynorm_activated(self, x: Tensor, then: Then) -> Tensor | None:
        """The result with that activation; None, and nothing done, if it cannot be one call."""
        if type(self).forward is not self._pynorm_forward[0]:
            return None
        group = _group_of(self)
        choice = choose(self, (x,), {}, group is not None, then)
        return None if isinstance(choice, str) else choice[0].program(None, *choice[1], group)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as `convert` of a note that names the original, since this class has no home."""
        from pynorm.torch import convert

        kind = self._pynorm_kind
        promise = kind.promise and kind.promise._asdict()
        note = {"sizes": kind.sizes, "promise": promise, "synchronizes": self._pynorm_synchronizes}
        return convert, ((_STORED, self._pynorm_original, note),), self.__getstate__()


def _group_of(layer: LookAlike) -> str | None:
    is_shared = layer._pynorm_synchronizes and layer.training
    return name_if_shared(layer.process_group) if is_shared else None


def restored(stored: Any) -> nn.Module | None:
    """A look-alike without its state, if this is what `__reduce_ex__` handed to `convert`."""
    if type(stored) is not tuple or len(stored) != 3 or stored[0] != _STORED:
        return None
    _, cls, note = stored
    kind = kind_for(cls, note["sizes"], note["promise"] and Promise(**note["promise"]))
    layer = object.__new__(look_alike_class(kind, note["synchronizes"]))
    kind.layers[id(layer)] = layer
    return layer


def look_alike_class(kind: Kind, synchronizes: bool) -> type[nn.Module]:
    """It keeps the original's name, by which libraries find their norm layers, and signature."""
    if synchronizes in kind.classes:
        return kind.classes[synchronizes]
    original = kind.cls

    @functools.wraps(original.forward, updated=())
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(self, LookAlike):  # a wrapper may still call this after revert()
            group = _group_of(self)
            choice = choose(self, arguments, keywords, group is not None)
            if not isinstance(choice, str):
                variant, inputs = choice
                return variant.program(None, *inputs, group)  # type: ignore[misc]
            if group is not None:
                message = f"this call of a {original.__name__} is not synchronized: {choice}"
                warnings.warn(message, stacklevel=2)
        return original.forward(self, *arguments, **keywords)

    members: dict[str, Any] = {"forward": forward, "__module__": __name__, "_pynorm_kind": kind}
    members |= {"_pynorm_original": original, "_pynorm_synchronizes": synchronizes}
    members["_pynorm_forward"] = (forward,)
    kind.classes[synchronizes] = type(original.__name__, (LookAlike, original), members)
    return kind.classes[synchronizes]


def choose(
    layer: LookAlike,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    must: bool = False,
    then: Then | None = None,
) -> tuple[Variant, tuple[Any, ...]] | str:
    """The program for this call and its inputs, or why there is none.

    With `must`, also for a call that the kernels do not take.
    """
    given = (*arguments, *keywords.values()) if keywords else arguments
    tensors = given if len(given) == 1 else tuple(e for e in given if isinstance(e, Tensor))
    if not tensors or not isinstance(x := tensors[0], Tensor):
        return "it was given no tensor"
    if not must and forward_route(*tensors) is None:  # before a tracer sees a question on shapes
        return "its input is none for the kernels"
    if x.dtype not in DTYPES or x.is_nested or x.layout is not torch.strided:
        return "its input is no dense floating-point tensor"
    shape = x.shape
    described = (x.dtype,) if len(given) == 1 else _described(given, x)
    if described is None:
        return "it was given more than tensors of one shape and layout, flags and strings"
    device = "cuda" if x.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    kind, reason = layer._pynorm_kind, "its input has other lengths than its weights or its sizes"
    for lengths, fixed in kind.guesses.get(len(shape), ()):
        for axis, length in fixed:
            if shape[axis] != length:
                break
        else:
            call = (lengths, x.device, autocast, described, tuple(keywords), then)
            is_compiling = is_dynamo_compiling()
            known = traced_variants(kind, call) if is_compiling else kind.variants.get(call, ())
            for variant in known:
                if (inputs := variant.read(layer)) is not None:
                    break
            else:
                if is_compiling:
                    continue
                inputs = (variant := kind.variant(layer, call)).read(layer)
            if variant.program is not None and inputs is not None:
                return variant, (*tensors, *inputs)
            if variant.text != FAILS or reason.startswith("its input"):
                reason = variant.text
    return reason


def _described(given: tuple[Any, ...], x: Tensor) -> tuple[Any, ...] | None:
    found = []
    for each in given:
        if isinstance(each, Tensor) and not each.is_nested and each.layout is x.layout:
            is_alike = each.shape == x.shape and each.device == x.device and x.dim() > 0
            if not is_alike or (each.stride(-1) == 1) != (x.stride(-1) == 1):
                return None
        elif each is not None and type(each) not in (bool, str):
            return None
        found.append(each.dtype if isinstance(each, Tensor) else each)
    return tuple(found)
