"""Runs a model, and notes whether each call of some layers reached the kernels, or why not."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pynorm.torch._convert._look_alikes import LookAlike, choose
from pynorm.torch._modules._layer import Layer
from pynorm.torch._routes import _kernel, _metadata
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._tensors import DTYPES, PLAIN_TYPES, has_cuda_kernels

# How many calls went elsewhere for each reason. Those under None reached the kernels.
Tally = collections.Counter[str | None]


def tally_calls(
    model: nn.Module, layers: list[nn.Module], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Tally]:
    """Leaves the buffers and the random generators as they were."""
    from unittest.mock import patch  # which takes long to import

    watch, tallies = _KernelWatch(), [Tally() for _ in layers]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_unchanged(model))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch.object(_kernel, "forward", watch))
        for layer, tally in zip(layers, tallies, strict=True):
            stack.enter_context(patch.object(layer, "forward", _watched(layer, watch, tally)))
        model(*arguments, **keywords)
    return tallies


class _KernelWatch:
    """In the place of the one function through which eager calls reach the kernels."""

    def __init__(self) -> None:
        self._forward, self._thread = _kernel.forward, threading.get_ident()
        self.calls = 0
        self.refusal: str | None = None

    def __call__(self, *arguments: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self._forward(*arguments)
        try:
            results = self._forward(*arguments)
        except (TypeError, ValueError) as error:
            self.refusal = f"the kernels refuse its arguments: {error}"
            raise
        self.calls += 1
        return results


def _watched(layer: nn.Module, watch: _KernelWatch, tally: Tally) -> Callable[..., Any]:
    """A forward, since hooks would turn off the fused path of PyTorch's transformer layers."""
    forward = layer.forward

    def watched(*arguments: Any, **keywords: Any) -> Any:
        before, watch.refusal = watch.calls, None
        y = forward(*arguments, **keywords)
        is_ours = watch.calls > before
        tally[None if is_ours else watch.refusal or _reason(layer, arguments, keywords)] += 1
        return y

    return watched


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    saved = [
        (layer, name, buffer, buffer.detach().clone())
        for layer in model.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not (buffer.is_meta or nn.parameter.is_lazy(buffer)) and buffer.layout is torch.strided
    ]
    with torch.random.fork_rng(devices={e.device for e in model.parameters() if e.is_cuda}):
        try:
            yield
        finally:
            with torch.inference_mode():
                for layer, name, buffer, value in saved:
                    setattr(layer, name, buffer)
                    if buffer.shape != value.shape:
                        buffer.resize_(value.shape)
                    if not torch.equal(buffer, value):
                        buffer.data.copy_(value)


def _reason(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    if not isinstance(layer, (Layer, LookAlike)):
        return "it is not converted"
    inputs = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
    if inputs and (reason := _why_no_route(inputs[0], [*inputs[1:], *layer.parameters(False)])):
        return reason
    choice = choose(layer, arguments, keywords) if isinstance(layer, LookAlike) else None
    return choice if isinstance(choice, str) else "PyTorch is left to judge such arguments"


def _why_no_route(x: Tensor, others: list[Tensor]) -> str | None:
    for each in x, *others:
        if type(each) not in PLAIN_TYPES and not _metadata.is_carrier(each):
            return f"one of its tensors is a {type(each).__name__}, which the kernels cannot read"
    if x.is_nested:
        return "its input is a nested tensor"
    if x.is_cuda and not has_cuda_kernels():
        return "this build of pynorm has no kernels for its GPU"
    if not (x.is_cpu or x.is_cuda):
        return f"its input is on the device {x.device.type!r}, for which there are no kernels"
    if x.dtype not in DTYPES:
        return f"its input is {x.dtype}, for which there are no kernels"
    if forward_route(x) is None:
        return "a tracer, a mode or torch.func is active, and needs PyTorch's own operations"
    return None
