"""Who can run a norm. A contender takes a case, and gives a function from its tensors to `Passes`.

Forward gives y, or a tuple of y and the total or the scale. Backward gives the gradients by name.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

import pynorm
from benchmarks.contest import Call, Passes
from benchmarks.norms import floor, with_torch
from benchmarks.norms.cases import Arrays, Norm, as_numpy
from pynorm._ops._vjp import backward_arguments

Bind = Callable[[Arrays], Passes | None]  # None where the library has no such operator


def functions(
    library: ModuleType, case: Norm, arrays: Arrays, operator: str = "", **options: Any
) -> Passes:
    """The plain functions of `pynorm`, or of `pynorm.reference`."""
    operator, arguments = operator or case.operator, case.arguments(arrays) | options
    forward = functools.partial(getattr(library, operator), **arguments)
    if case.quantized:
        return Passes(forward)
    keywords = backward_arguments(arguments) | {n: arrays[n] for n in arrays.keys() & {"dtotal"}}
    backward = functools.partial(getattr(library, f"{operator}_backward"), arrays["dy"], **keywords)

    def record(repeated: bool) -> Call:
        _, *total, stats = forward(return_stats=True)
        return lambda: backward(total[0] if total else arrays["x"], stats)._asdict()

    return Passes(forward, record)


def plain_arrays(tensors: Arrays) -> dict[str, Any]:
    """What the plain functions are timed on: NumPy's arrays on the CPU, and tensors on a GPU."""
    return {name: each if each.is_cuda else as_numpy(each) for name, each in tensors.items()}


def _plain(case: Norm) -> Bind:
    return lambda tensors: functions(pynorm, case, plain_arrays(tensors))


def _unfused(case: Norm) -> Bind:
    """PyTorch's add, and then our plain norm."""

    def bind(tensors: Arrays) -> Passes | None:
        if not case.has_residual or case.total_dtype:
            return None
        arguments = case.arguments(tensors)
        x, residual, total = arguments.pop("x"), arguments.pop("residual"), tensors["x"].clone()
        norm = getattr(pynorm, case.operator.removeprefix("add_"))
        return Passes(lambda: (norm(torch.add(x, residual, out=total), **arguments), total))

    return bind


def _on_first_use(module: str, name: str) -> Callable[[Norm], Bind]:
    """For a library that need not be installed."""
    return lambda case: getattr(importlib.import_module(f"benchmarks.norms.{module}"), name)(case)


CONTENDERS: dict[str, Callable[[Norm], Bind]] = {
    "pynorm": _plain,
    "pynorm.torch": with_torch.ours,
    "pynorm.jax": _on_first_use("with_jax", "ours"),
    "unfused": _unfused,
    "eager": with_torch.eager,
    "compile": with_torch.compiled,
    "liger": with_torch.liger,
    "jax": _on_first_use("with_jax", "formulas"),
    "onnx": _on_first_use("with_onnx", "runtime"),
    "floor": lambda case: functools.partial(floor.passes, case, streaming=False),
    "streaming-floor": lambda case: functools.partial(floor.passes, case, streaming=True),
}
