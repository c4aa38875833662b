"""Finds by experiment the operator of a class that its user vouches for without naming one."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pynorm.torch._convert._classes import set_class
from pynorm.torch._convert._register import Promise
from pynorm.torch._convert._variant import sizes_of
from pynorm.torch._routes._stages import ACTIVATIONS, GATES

_USUAL_EPS = (1e-5, 1e-6, 1e-3, 1e-8, 1e-12, 2.0**-23)  # for one that is in no attribute
_SCALES = (1.0, 1e-3, 1e-6, 1e6)  # small ones show eps and its place, large ones clamps


def sampled(cls: type[nn.Module], layer: nn.Module) -> Promise | None:
    """One that gives a copy's results, gradients and buffers, in training and in evaluation."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        twin = copy.deepcopy(layer).to_empty(device="cpu").float()
        set_class(twin, cls)
        for each in twin.state_dict().values():
            each.copy_(0.5 + torch.rand(each.shape))
        shapes, sizes = sizes_of(layer)
        last = (shapes or sizes or [(8,)])[0]
        layouts = (3, 5, *last), (3, math.prod(last), 5, 4), (3, math.prod(last), 5)
        for shape, count in itertools.product(layouts, (1, 2)):
            inputs = torch.randn(count, *shape) + 0.5
            trials = [(mode, scale * inputs) for scale in _SCALES for mode in (True, False)]
            theirs = [_outcome(cls.forward, twin, *each) for each in trials]
            for promise in _candidates(twin, count) if all(theirs) else ():
                forward = promise.stand_in(cls, twin).forward
                ours = (_outcome(forward, twin, *each) for each in trials)
                if all(map(_are_close, ours, theirs)):
                    return promise
    return None


def _candidates(layer: nn.Module, count: int) -> Iterator[Promise]:
    forms: list[Promise]
    if count == 2:
        gates = itertools.product(GATES, (False, True))
        forms = [Promise("gated_rms_norm", activation=a, gate_first=first) for a, first in gates]
    else:
        forms = [Promise(f"{kind}_norm", axis=a) for kind in ("rms", "layer") for a in (-1, 1)]
        names = [name for name, each in vars(layer).items() if type(each) is int]
        for activation in None, *ACTIVATIONS:
            forms += [Promise("batch_norm", activation=activation)]
            forms += [Promise("group_norm", num_groups=n, activation=activation) for n in names]
    tensors = [name for name, _ in layer.named_parameters(recurse=False)]
    floats = [name for name, each in vars(layer).items() if type(each) is float]
    roles = itertools.permutations([*tensors, None, None][: max(2, len(tensors))], 2)
    choices = itertools.product(forms, dict.fromkeys(roles), (0, 1), floats or _USUAL_EPS)
    for form, (weight, bias), offset, eps in choices:
        yield form._replace(weight=weight, bias=bias, weight_offset=offset, eps=eps)


def _outcome(forward: Any, twin: nn.Module, training: bool, inputs: Tensor) -> list[Tensor]:
    layer, inputs = copy.deepcopy(twin).train(training), inputs.clone().requires_grad_()
    try:
        y = forward(layer, *inputs)
        (dx,) = torch.autograd.grad((y * inputs[0].detach().flip(0).sign()).sum(), inputs)
    except Exception:  # the forward is anybody's
        return []
    return [y.detach(), dx, *layer.buffers()]


def _are_close(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    return len(ours) == len(theirs) and all(
        one.shape == other.shape and bool((one - other).abs().max() <= 3e-5 * other.abs().max())
        for one, other in zip(ours, theirs, strict=True)
    )
