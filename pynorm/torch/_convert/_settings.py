"""What a probe's verdict rests on besides the call: the attributes that the forward read."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from pynorm.torch._convert._sketch import ABSENT, BOOKKEEPING, Sketch, is_method, is_plain


class Settings(NamedTuple):
    values: tuple[tuple[str, Any], ...]
    objects: tuple[tuple[str, Any], ...]
    sublayers: tuple[tuple[str, type], ...]

    def changed_in(self, layer: nn.Module) -> str | None:
        """The name of one that is no longer what it was."""
        for name, value in self.values:
            if getattr(layer, name, ABSENT) != value:
                return name
        for name, value in self.objects:
            if getattr(layer, name, ABSENT) is not value:
                return name
        for name, cls in self.sublayers:
            if type(layer._modules.get(name)) is not cls:
                return name
        return None


def attributes_among(sketch: Sketch, reads: Iterable[str]) -> list[str]:
    """Not tensors, sublayers, or what every module has."""
    others = {*BOOKKEEPING, *sketch.slots, *sketch.sublayers}
    return sorted(name for name in reads if name not in others and not name.startswith("__"))


def settings_of(sketch: Sketch, reads: Iterable[str]) -> Settings:
    found = [
        (name, sketch.value_of(name))
        for name in attributes_among(sketch, reads)
        if not _is_code(sketch, name)
    ]
    return Settings(
        tuple(each for each in found if is_plain(each[1])),
        tuple(each for each in found if not is_plain(each[1])),
        tuple((name, each.cls) for name, each in sketch.sublayers.items()),
    )


def _is_code(sketch: Sketch, name: str) -> bool:
    """A method or a property, whose own reads have been noted."""
    if name in sketch.attributes:
        return is_method(sketch.attributes[name])
    return hasattr(inspect.getattr_static(sketch.cls, name, None), "__get__")
