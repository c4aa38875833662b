"""Classes that their users vouch for."""

import inspect
import itertools
import math
import weakref
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from pynorm.torch._convert._guards import ABSENT
from pynorm.torch._convert._promised import as_forward
from pynorm.torch._routes._checks import check_choice, check_options
from pynorm.torch._routes._stages import GATES

_Class = TypeVar("_Class", bound=type[nn.Module])
# The keywords that each operator takes besides weight and eps.
_OPTIONS = {
    "layer_norm": {"bias", "axis", "weight_offset"},
    "rms_norm": {"bias", "axis", "weight_offset"},
    "gated_rms_norm": {"axis", "weight_offset", "activation", "gate_first"},
    "group_norm": {"bias", "num_groups", "weight_offset", "activation"},
    "batch_norm": {"bias", "activation"},
}
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(["weight", "bias"], (str | None, "an attribute's name or None")),
    "eps": (str | float | int, "an attribute's name or a number"),
    "num_groups": (str | int, "an attribute's name or an int"),
    "axis": (int, "an int"),
    "weight_offset": (float | int, "a number"),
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

    Without an `operator`, a layer that cannot be proved is tried on random values, and what it
    computes there is taken to hold for every input. With one, the forward is never tried:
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
    options = weight, bias, eps, axis, num_groups, weight_offset, activation, gate_first
    _check(promise := Promise(operator, *options))
    promises[cls] = promise
    return cls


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

    def stand_in(self, cls: type, layer: nn.Module) -> Any:
        """A class whose forward is traced instead. ValueError if the layer lacks what it names."""
        for keyword in "weight", "bias", "eps", "num_groups":
            name, is_tensor = getattr(self, keyword), keyword in ("weight", "bias")
            is_used = keyword != "num_groups" or self.operator == "group_norm"
            if isinstance(name, str) and is_used and not hasattr(type(layer), name):
                found = getattr(layer, name, ABSENT)
                if not isinstance(found, (Tensor, type(None)) if is_tensor else (int, float)):
                    raise ValueError(
                        f"{cls.__name__} is registered with {keyword}={name!r}, but has no such "
                        + ("tensor" if is_tensor else "number")
                    )
        names = list(inspect.signature(cls.forward).parameters)[1:3]  # type: ignore[attr-defined]
        return type("Promised", (), {"forward": as_forward(tuple(self), *names)})


def _check(promise: Promise) -> None:
    taken = {"weight", "eps", *_OPTIONS[operator]} if (operator := promise.operator) else set()
    for name, default in itertools.islice(Promise._field_defaults.items(), 1, None):
        if name not in taken and getattr(promise, name) != default:
            raise ValueError(f"{name} was given, but operator={operator!r} has no use for it")
    for name, (types, words) in _TYPES.items():
        if not isinstance(value := getattr(promise, name), types):
            raise TypeError(f"{name} must be {words}, got {type(value).__name__}")
    if not isinstance(promise.eps, str) and not 0 <= promise.eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {promise.eps}")
    if promise.operator == "gated_rms_norm":
        check_choice("activation", promise.activation or "silu", GATES)
    else:
        check_options(promise.activation)
