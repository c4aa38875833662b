"""The layers of one class and size, and the ways through their forward that have been traced."""

import abc
import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pynorm.torch import _private
from pynorm.torch._convert import _variant
from pynorm.torch._convert._classes import own_class
from pynorm.torch._convert._guards import Mismatch
from pynorm.torch._convert._register import Promise, promises
from pynorm.torch._convert._variant import FAILS, NO_NORM, Call, Sizes, Variant

_MOST_VARIANTS = 16  # for one sort of call; more would cost every call a long search
_TOO_MANY = Variant(lambda _: (), None, "what its forward reads has changed too often")
_handles = itertools.count()
_by_handle: "weakref.WeakValueDictionary[int, Kind]" = weakref.WeakValueDictionary()
_by_identity: "weakref.WeakValueDictionary[Any, Kind]" = weakref.WeakValueDictionary()


class Kind:
    def __init__(self, cls: type[nn.Module], sizes: tuple[Sizes, Sizes], promise: Promise | None):
        self.cls, self.sizes, self.promise, self.handle = cls, sizes, promise, next(_handles)
        self.classes: dict[bool, type[nn.Module]] = {}  # by whether they synchronize
        self.layers = weakref.WeakValueDictionary[int, nn.Module]()
        self.guesses = {rank: _variant.input_lengths(*sizes, rank) for rank in _variant.RANKS}
        self.variants: dict[tuple[Any, ...], list[Variant]] = {}
        self._surveys: dict[bool, list[Variant]] = {}
        _by_handle[self.handle] = self

    def variant(self, layer: nn.Module, call: tuple[Any, ...]) -> Variant:
        """The one that speaks for this layer, which is traced now if there is none."""
        known = self.variants.setdefault(call, [])
        found = next((each for each in known if each.read(layer) is not None), None)
        if found is None and len(known) < _MOST_VARIANTS:
            known.append(found := self._trace(layer, Call(*call)))
        return found or _TOO_MANY

    def _trace(self, layer: nn.Module, call: Call, is_survey: bool = False) -> Variant:
        from pynorm.torch._convert._program import variant_for

        owner = self.promise.stand_in(self.cls, layer) if self.promise else self.cls
        return variant_for(owner, layer, call, is_survey)

    def survey(self, layer: nn.Module, training: bool) -> Variant:
        """The first program for any usual call in this mode, or else the most telling reason."""
        twin = object.__new__(type(layer))  # the layer's own mode is not to be touched
        vars(twin).update(vars(layer), training=training)
        known = self._surveys.setdefault(training, [])
        if found := next((each for each in known if each.read(twin) is not None), None):
            return found
        is_wide = any(each.dtype is torch.double for each in (*twin.parameters(), *twin.buffers()))
        dtype = torch.double if is_wide else torch.float
        failures: dict[int, list[Variant]] = {1: [], 2: []}
        for count in 2, 1:  # of tensors
            for call in self._usual_calls(count, dtype):
                variant = self._trace(twin, call, is_survey=True)
                if variant.program is not None:
                    known.append(variant)
                    return variant
                failures[count].append(variant)
                if variant.is_final:
                    break
        return min(failures[1] + failures[2], key=lambda e: (e.text == FAILS, e.text == NO_NORM))

    def _usual_calls(self, count: int, dtype: torch.dtype) -> Iterator[Call]:
        if count == 1 or self.promise or len(inspect.signature(self.cls.forward).parameters) > 2:
            for lengths, _ in itertools.chain(*self.guesses.values()):
                yield Call(lengths, torch.device("cpu"), None, (dtype,) * count)


def traced_variants(kind: Kind, call: tuple[Any, ...]) -> list[Variant]:
    """For Dynamo, which goes on to trace their guards and so to choose one."""
    return [getattr(kind, name) for name in _variant_names(kind.handle, call)]


@_private.constant_in_graphs
def _variant_names(handle: int, call: tuple[Any, ...]) -> tuple[str, ...]:
    """Dynamo calls this. It passes only plain values, so every layer of the kind is asked."""
    kind = _by_handle[handle]
    variants = [kind.variant(layer, call) for layer in list(kind.layers.values())]
    found = {f"variant_{id(each)}": each for each in variants if each.program is not None}
    vars(kind).update(found)
    return tuple(found)


def kind_for(cls: type[nn.Module], sizes: tuple[Sizes, Sizes], promise: Promise | None) -> Kind:
    identity = (cls, sizes, promise)
    return _by_identity.get(identity) or _by_identity.setdefault(identity, Kind(*identity))


def kind_of(layer: nn.Module) -> Kind:
    """Raises Mismatch for a layer that is none of our operators."""
    cls = own_class(layer)
    if not inspect.isfunction(cls.forward) or type(cls) not in (type, abc.ABCMeta):
        raise Mismatch("its forward is no Python method, or its class has a metaclass")
    inside = (each for name, each in layer.named_children() if name != "parametrizations")
    is_matrix = lambda each: nn.parameter.is_lazy(each) or each.dim() > 1  # noqa: E731
    if any([*each.children(), *filter(is_matrix, each.parameters())] for each in inside):
        raise Mismatch("it holds other layers")
    promise = promises.get(cls)
    named = promise if promise and promise.operator else None
    kind = kind_for(cls, _variant.sizes_of(layer), named)
    reason = _why_not(kind, layer)
    if reason and promise and not promise.operator:
        from pynorm.torch._convert._samples import sampled

        if promise := sampled(cls, layer):
            reason = _why_not(kind := kind_for(cls, kind.sizes, promise), layer)
    if reason:
        raise Mismatch(reason)
    return kind


def _why_not(kind: Kind, layer: nn.Module) -> str | None:
    first = kind.survey(layer, layer.training)
    return None if first.program or kind.survey(layer, not layer.training).program else first.text
