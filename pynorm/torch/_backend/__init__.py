"""A back end for torch.compile that makes each norm and its neighbours one call.

It works on Dynamo's graph, before autograd, so one match serves both passes. Nothing here imports
the compiler before a graph arrives.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pynorm.torch import _private


class Fusion(NamedTuple):
    """A norm in a compiled graph, and what became of it."""

    layer: str  # the path of the module that computes it; empty outside any
    kind: str  # "layer", "rms", "l2", "group", "instance" or "batch"
    absorbed: tuple[str, ...]  # the neighbours that are in the same call
    reason: str | None = None  # why it is left to Inductor, if it is

    def __str__(self) -> str:
        name = f"{self.layer}: " * bool(self.layer) + f"{self.kind} norm"
        if self.reason is not None:
            return f"{name}, left to Inductor: {self.reason}"
        return " + ".join([name, *self.absorbed])


class Backend:
    """What `torch.compile(model, backend="pynorm")` uses, as an object that lists what it fused.

    With `force` it also takes the norms that it expects Inductor to be faster at. With
    `recompute` it takes every norm that has a gradient, and the backward pass makes its result
    again instead of keeping it.

    >>> import torch, pynorm.torch
    >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU())
    >>> backend = pynorm.torch.Backend(force=True)
    >>> y = torch.compile(model, backend=backend)(torch.randn(4, 8, 5, 5))
    >>> print(*backend.fusions)
    0: group norm + silu
    """

    def __init__(self, *, force: bool = False, recompute: bool = False) -> None:
        self.force, self.recompute = force, recompute
        self.fusions: list[Fusion] = []

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        from pynorm.torch._backend._pass import fuse

        # This compiles nothing, and refuses the settings that backend="inductor" refuses.
        torch.compile(lambda: None, mode=mode, options=options)
        fusions = fuse(module, self.force, self.recompute)
        compiled = self._compile(module, inputs, mode, options)
        self.fusions += fusions  # only now, as Dynamo may give up a trace and start again
        return compiled

    def _compile(
        self, module: Any, inputs: Any, mode: str | None, options: dict[str, Any] | None
    ) -> Callable[..., Any]:
        settings = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        return _private.inductor(module, inputs, mode, settings)


def backend(module: torch.fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    """The entry point that gives `backend="pynorm"` its meaning."""
    return Backend()(module, inputs, **keywords)
