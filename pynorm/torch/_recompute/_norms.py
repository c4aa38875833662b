"""A norm's recipe: the very call that gave its result, since another kernel may round otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pynorm._binding._device import cuda_module
from pynorm.distributed._communicator import DeviceMessage
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._recompute._values import Geometry, Recipe, View
from pynorm.torch._routes import _kernel

_FULL_SIZE = ("x", "skip", "gate", "where")


class _Exchange:
    """A link that notes what the ranks told each other, and from then on repeats that alone."""

    def __init__(self, link: Any, ranks: int) -> None:
        self._link, self.ranks = link, ranks
        self.heard: Any = None

    def on_host(self, mine: Any) -> Any:
        if self.heard is None:
            self.heard = self._link.on_host(mine)
        return self.heard

    def on_device(self, *fields: int) -> None:
        message = DeviceMessage(*fields)
        if self.heard is None:
            self._link.on_device(*fields)
            self.heard = np.empty(self.ranks * message.values)
            cuda_module().download(message._replace(mine=message.everyone), self.heard)
        else:
            cuda_module().upload(message, self.heard)


class _Synchronized(Norm):
    exchange: _Exchange

    def link(self, backward: bool) -> tuple[Any, int]:
        return super().link(True) if backward else (self.exchange, self.exchange.ranks)


def repeatable(norm: Norm) -> Norm:
    """The norm to call, so that its ranks need not meet again."""
    if norm.process_group is None:
        return norm
    synchronized = _Synchronized(*norm)
    synchronized.exchange = _Exchange(*norm.link(False))
    return synchronized


def recipe_for(
    norm: Norm, inputs: Operands, results: Any, saved: Callable[[Tensor], View | None]
) -> Recipe | None:
    """None if it would need a large tensor besides those that the norm's node has `saved`."""
    y, total = results if isinstance(results, tuple) else (results, None)
    given = {name: each for name, each in inputs.items() if each is not None}
    if any(0 in each.stride() for each in given.values()):  # its strides could not be restored
        return None
    if isinstance(norm, _Synchronized) and norm.exchange.heard is None:
        return None
    views = {name: saved(given[name]) for name in _FULL_SIZE if name in given}
    zeros = {}
    if total is not None:  # its node has only the total, to which a zero is added
        terms = sorted(["x", "residual"], key=lambda name: given[name].dtype is not total.dtype)
        if given[terms[0]].dtype is not total.dtype:
            return None
        views = {terms[0]: saved(total)}
        zeros = {terms[1]: given[terms[1]].dtype}
    small = {
        name: each
        for name, each in given.items()
        if name not in (*views, *zeros) and not (norm.training and name.startswith("running"))
    }
    is_large = any(norm.is_full_size(each, y) for each in small.values())
    if is_large or None in views.values():
        return None
    # Copies, as a sharded weight may be gone, and an optimizer may have run, before its turn comes.
    copies = {name: each.detach().clone() for name, each in small.items()}
    geometries = {name: Geometry.of(given[name]) for name in (*views, *zeros)}
    names = list(views)

    def call(*tensors: Tensor) -> Tensor:
        full = dict(zip(names, tensors, strict=True))
        full |= {name: torch.full_like(tensors[0], -0.0, dtype=e) for name, e in zeros.items()}
        operands: Any = copies | {name: geometries[name].holding(e) for name, e in full.items()}
        x, weight, bias = (operands.pop(name, None) for name in ("x", "weight", "bias"))
        found = _kernel.forward(norm, x, weight, bias, operands, False)
        return found[0] if zeros else found

    return Recipe(call, list(filter(None, views.values())), Geometry.of(y), y)
