"""Sublayers that follow a norm, and need not be called because the kernels do their work."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from pynorm.torch._convert._settings import Settings, settings_of
from pynorm.torch._convert._sketch import Sketch
from pynorm.torch._convert._trial import Subject
from pynorm.torch._convert._watcher import Watcher
from pynorm.torch._formula import activate


class Activation(NamedTuple):
    name: str | None  # None for the identity
    settings: Settings

    def stands_for(self, sublayer: nn.Module) -> bool:
        return is_unobserved(sublayer) and self.settings.changed_in(sublayer) is None


def is_unobserved(layer: nn.Module) -> bool:
    """Whether nobody would miss a call of it."""
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
        or _has_any_global_hook()
    )


def probe_activation(sketch: Sketch) -> Activation | None:
    subject, watcher = Subject(sketch), Watcher()
    values = torch.cat([torch.linspace(-8, 8, 64), torch.tensor([-1e6, -100, 100, 1e6])])
    x = values.float().requires_grad_()

    def with_slope(y: Tensor) -> Tensor:
        return torch.stack([y, *torch.autograd.grad(y.sum(), x)])

    twin = sketch.stand_in({}, subject.cls)
    try:
        with watcher:
            y = twin.forward(x.clone())
        found = with_slope(y)
    except Exception:  # the forward is anybody's
        return None
    if watcher.objection or watcher.lengths_read or "training" in subject.reads:
        return None
    for name in None, "relu", "silu", "gelu", "gelu_tanh":
        if torch.allclose(found, with_slope(activate(x, name)), rtol=1e-5, atol=1e-5):
            return Activation(name, settings_of(sketch, subject.reads))
    return None
