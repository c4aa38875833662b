"""Changes a layer's class beneath what other libraries have put on top of it.

`fully_shard` and `parametrize` give a layer a subclass made on the spot. accelerate's hooks keep
its `forward` as a bound method in an attribute, and set a `forward` of their own on the instance.
"""

import sys
import types
from typing import Any

from torch import nn


def _is_wrapper(cls: type) -> bool:
    is_pytorchs = cls.__module__.startswith("torch.") and "forward" not in vars(cls)
    return is_pytorchs and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls


def current_class(layer: nn.Module) -> Any:
    """The class beneath the wrappers."""
    cls: type = type(layer)
    while _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def own_class(layer: nn.Module) -> Any:
    """For a converted look-alike or container, the class that it had before."""
    cls = current_class(layer)
    return vars(cls).get("_pynorm_original", cls)


def can_change_forward(layer: nn.Module) -> bool:
    """False if the instance has a `forward` of its own, and the class's is not seen behind it."""
    return "forward" not in vars(layer) or bool(_kept_forwards(layer))


def set_class(layer: nn.Module, cls: type[nn.Module]) -> None:
    if current_class(layer) is cls:
        return
    names = _kept_forwards(layer)
    layer.__class__ = _beneath(type(layer), cls)
    for name in names:
        vars(layer)[name] = types.MethodType(cls.forward, layer)


def _kept_forwards(layer: nn.Module) -> list[str]:
    bound = types.MethodType(type(layer).forward, layer)
    return [key for key, each in vars(layer).items() if type(each) is type(bound) and each == bound]


def _beneath(wrapper: type, cls: type) -> Any:
    """The wrapper made anew over `cls`, since other layers may share it."""
    if not _is_wrapper(wrapper):
        return cls
    *mixins, inner = wrapper.__bases__
    return type(wrapper.__name__, (*mixins, _beneath(inner, cls)), dict(vars(wrapper)))
