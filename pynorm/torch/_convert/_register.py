"""Classes that their users vouch for."""

import itertools
import math
import weakref
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from pynorm.torch._checks import check_activation, check_choice
from pynorm.torch._convert._probe import Verdicts
from pynorm.torch._convert._recipe import Recipe
from pynorm.torch._convert._sketch import ABSENT, Sketch
from pynorm.torch._convert._trial import Dtypes, Subject
from pynorm.torch._formula import GATES
from pynorm.torch._norm import CHANNEL_KINDS, Norm

_Class = TypeVar("_Class", bound=type[nn.Module])
_MOST_AXES = 8
# The keywords that each operator takes besides weight and eps.
_OPTIONS = {
    "layer_norm": {"bias", "axis", "weight_offset"},
    "rms_norm": {"bias", "axis", "weight_offset"},
    "gated_rms_norm": {"axis", "weight_offset", "activation", "gate_first"},
    "group_norm": {"bias", "num_groups", "weight_offset", "activation"},
    "batch_norm": {"bias", "activation"},
}

promises: "weakref.WeakKeyDictionary[type, Promise]" = weakref.WeakKeyDictionary()


def register(
    cls: _Class,
    operator: str | None = None,
    *,
    weight: str | None = "weight",
    bias: str | None = None,
    eps: str | float = "eps",
    axis: int = -1,
    num_groups: str | int = "num_groups",
    weight_offset: float = 0.0,
    activation: str | None = None,
    gate_first: bool = False,
) -> _Class:
    """Vouches for the layers of exactly this class in later calls of `convert`, and returns it.

    Without an `operator`, the probe still finds out what a layer computes, but takes that to hold
    for every input, whatever the forward branches on. With one, the forward is never tried:
    "layer_norm", "rms_norm", "gated_rms_norm", "group_norm" or "batch_norm", with a result of the
    input's dtype. Strings in `weight`, `bias`, `eps` and `num_groups` name attributes.

    >>> import torch, pynorm.torch
    >>> class Fused(torch.nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.gain = torch.nn.Parameter(torch.ones(width))
    ...     def forward(self, x):
    ...         raise RuntimeError("this needs a GPU")
    >>> _ = pynorm.torch.register(Fused, "rms_norm", weight="gain", eps=0.0)
    >>> pynorm.torch.convert(Fused(2))(torch.tensor([-3.0, 3.0])).tolist()
    [-1.0, 1.0]
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, got {cls!r}")
    check_choice("operator", operator, (None, *_OPTIONS))
    promise = Promise(
        operator, weight, bias, eps, axis, num_groups, weight_offset, activation, gate_first
    )
    _check(promise)
    promises[cls] = promise
    return cls


class _Vouched(NamedTuple):
    """In the place of a probe's finding."""

    recipe: Recipe

    def result_dtype(self, dtypes: Dtypes) -> torch.dtype:
        return dtypes.x


class Promise(NamedTuple):
    operator: str | None = None
    weight: str | None = "weight"
    bias: str | None = None
    eps: str | float = "eps"
    axis: int = -1
    num_groups: str | int = "num_groups"
    weight_offset: float = 0.0
    activation: str | None = None
    gate_first: bool = False

    def verdicts(self, subject: Subject, is_gated: bool, training: bool) -> Verdicts:
        """As a probe's. Raises ValueError if the layer lacks what the promise names."""
        if is_gated != (self.operator == "gated_rms_norm"):
            return {}
        layer = _Attributes(subject)
        weight, bias = layer.tensor("weight", self.weight), layer.tensor("bias", self.bias)
        if isinstance(self.eps, str):
            layer.number("eps", self.eps)
        sizes = layer.sizes(weight or bias)
        recipe = Recipe(self._norm(layer), (), self.eps, weight, bias)
        if self.operator == "batch_norm":
            recipe = _with_running_statistics(recipe, layer, training)
        is_channel_norm = recipe.norm.kind in CHANNEL_KINDS
        axis = 1 if is_channel_norm else self.axis  # that the parameters' last axis lies along
        found: Verdicts = {}
        for rank in range(max(-axis, axis + 1), _MOST_AXES + 1):
            before, after = axis % rank + 1 - len(sizes), rank - 1 - axis % rank
            norm = recipe.norm if is_channel_norm else recipe.norm._replace(axes=(-1 - after,))
            lengths = (None,) * before + sizes + (None,) * after
            shape = sizes + (1,) * after if len(sizes) > 1 else sizes
            if before >= 0:
                placed = recipe._replace(norm=norm, lengths=lengths, parameter_shape=shape)
                found[rank] = [_Vouched(placed)]
        return found

    def _norm(self, layer: "_Attributes") -> Norm:
        assert self.operator is not None
        norm = Norm(self.operator.split("_")[-2], 0.0, weight_offset=self.weight_offset)
        if self.operator == "gated_rms_norm":
            gate = self.activation or "silu"
            return norm._replace(gate_activation=gate, gate_first=self.gate_first)
        if self.operator == "group_norm":
            groups = self.num_groups
            count = layer.number("num_groups", groups) if isinstance(groups, str) else groups
            norm = norm._replace(num_groups=count)
        return norm._replace(activation=self.activation)


def _check(promise: Promise) -> None:
    taken = {"weight", "eps", *_OPTIONS[promise.operator]} if promise.operator else set()
    for name, default in itertools.islice(Promise._field_defaults.items(), 1, None):
        if name not in taken and getattr(promise, name) != default:
            raise ValueError(
                f"{name} was given, but operator={promise.operator!r} has no use for it"
            )
    wanted: dict[str, tuple[tuple[type, ...], str]] = {
        "weight": ((str, type(None)), "an attribute's name or None"),
        "bias": ((str, type(None)), "an attribute's name or None"),
        "eps": ((str, float, int), "an attribute's name or a number"),
        "num_groups": ((str, int), "an attribute's name or an int"),
        "axis": ((int,), "an int"),
        "weight_offset": ((float, int), "a number"),
    }
    for name, (types, words) in wanted.items():
        if not isinstance(value := getattr(promise, name), types):
            raise TypeError(f"{name} must be {words}, got {type(value).__name__}")
    if not isinstance(promise.eps, str) and not 0 <= promise.eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {promise.eps}")
    if promise.operator == "gated_rms_norm":
        check_choice("activation", promise.activation or "silu", GATES)
    else:
        check_activation(promise.activation, 0.0)


def _with_running_statistics(recipe: Recipe, layer: "_Attributes", training: bool) -> Recipe:
    """Under the names that `torch.nn` gives them. A layer without a momentum is frozen."""
    mean, var = (layer.tensor(name, name) for name in ("running_mean", "running_var"))
    momentum = layer.read("momentum")
    layer.read("training")
    if mean is not None and (not training or momentum is ABSENT):
        norm = recipe.norm._replace(training=False)
        return recipe._replace(norm=norm, running_mean=mean, running_var=var)
    if mean is None or not layer.read("track_running_stats"):
        return recipe
    counter = "num_batches_tracked"
    return recipe._replace(
        running_mean=mean,
        running_var=var,
        momentum=None if momentum is None else "momentum",
        counter=None
        if layer.read(counter) is ABSENT and counter not in layer.sketch.slots
        else counter,
    )


class _Attributes:
    """Reads a sketch as the forward would have read the layer."""

    def __init__(self, subject: Subject) -> None:
        self.sketch: Sketch = subject.sketch
        self._reads = subject.reads

    def read(self, name: str) -> Any:
        self._reads.add(name)
        return self.sketch.value_of(name)

    def tensor(self, keyword: str, name: str | None) -> str | None:
        """The name, unless the layer has None there."""
        if name is None or self.read(name) is None:
            return None
        if name not in self.sketch.slots:
            raise self._lacks(keyword, name, "tensor")
        return name

    def number(self, keyword: str, name: str) -> Any:
        if not isinstance(value := self.read(name), (int, float)):
            raise self._lacks(keyword, name, "number")
        return value

    def sizes(self, name: str | None) -> tuple[int, ...]:
        shape = self.sketch.slots[name].shape if name else ()
        return tuple(length for length in shape if length != 1) or (1,) * (name is not None)

    def _lacks(self, keyword: str, name: str, what: str) -> ValueError:
        cls = self.sketch.cls.__name__
        return ValueError(f"{cls} is registered with {keyword}={name!r}, but has no such {what}")
