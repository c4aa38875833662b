"""Checks for the calls that the core does not see, or sees too late. It supplies the rules.

Lengths may be symbolic, so they are compared here, as the core says which must agree.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pynorm import _core
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._private import constant_in_graphs
from pynorm.torch._routes._stages import ACTIVATIONS
from pynorm.torch._tensors import DTYPES, has_kernels

_LARGEST = torch.finfo(torch.float32).max


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def check_options(activation: str | None, negative_slope: Any = 0.0, offset: Any = 0.0) -> None:
    check_choice("activation", activation, (None, *ACTIVATIONS))
    for name, value in ("negative_slope", negative_slope), ("weight_offset", offset):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, got a tensor, which would not be learned")
        if not abs(value) <= _LARGEST:
            raise ValueError(f"{name} must be finite in float32, got {value}")


def as_dtype(name: str, value: Any, choices: Sequence[torch.dtype] = DTYPES) -> torch.dtype:
    """PyTorch's dtype for a name, or for a dtype of PyTorch's or NumPy's."""
    found = value
    if isinstance(value, str):
        found = getattr(torch, value, None)
    elif isinstance(value, (type, np.dtype)):
        found = getattr(torch, np.dtype(value).name, None)
    if not isinstance(found, torch.dtype) or found not in choices:
        names = tuple(str(each).removeprefix("torch.") for each in choices)
        raise ValueError(f"{name} must be one of {names}, got {value!r}")
    return found


def optional_dtype(name: str, value: Any) -> torch.dtype | None:
    return None if value is None else as_dtype(name, value)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


@constant_in_graphs
def axes_in_x(kind: str, axes: Any, name: str, x_ndim: int, ndim: int) -> Any:
    """For each axis of an operand, the axis of x whose length it has, or None for a length of 1."""
    return tuple(_core.axes_in_x(_core.norm(kind, 0.0, axis=axes), False, name, x_ndim, ndim))


def statistics_shape(norm: Norm, x: Tensor, segments: Tensor | None) -> tuple[int, ...]:
    axes = axes_in_x(norm.kind, tuple(norm.axes), "rstd", x.dim(), 0)
    shape = tuple(norm.num_groups if axis == _core.GROUPS else x.shape[axis] for axis in axes)
    return shape if segments is None else (segments.shape[0] - 1, *shape[1:])


def _fits(norm: Norm, x: Tensor, name: str, operand: Tensor) -> bool:
    axes = axes_in_x(norm.kind, tuple(norm.axes), name, x.dim(), operand.dim())
    broadcasts = name in ("weight", "bias") and norm.broadcasts(operand)
    return len(axes) == operand.dim() and all(
        (broadcasts and length == 1) or (axis is not None and length == x.shape[axis])
        for axis, length in zip(axes, operand.shape, strict=True)
    )


def result_dtypes(norm: Norm, inputs: Operands) -> dict[str, torch.dtype]:
    """Of y, unless it is quantized, and any total. Raises what the core would for any lengths."""
    # The numbers may be symbolic. The core needs to know only which stages they stand for.
    norm = norm._replace(eps=0.0, num_groups=1, momentum=0.0)
    core = _core.autograd_norm(norm._replace(dtype=None) if norm.quantizes else norm)
    described = {
        name: (str(each.dtype).removeprefix("torch."), (1 + (name == "segments"),) * each.dim())
        for name, each in inputs.items()
        if each is not None and name != "fixed_scale"
    }
    results = ["y", "total"] if "residual" in described else ["y"]
    found = _core.describe(core, False, described, results, norm.kind == "batch")
    return {name: getattr(torch, dtype) for name, (dtype, _) in found.items()}


def accepts(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> bool:
    """A running graph cannot decline, so what the core would refuse is told apart beforehand."""
    named = {"x": x, "weight": weight, "bias": bias, **operands}
    given = {name: each for name, each in named.items() if each is not None}
    is_alike = all(each.device == x.device and each.dtype in DTYPES for each in given.values())
    if not (is_alike and has_kernels(x.device) and norm.eps >= 0):
        return False
    try:
        result_dtypes(norm, named)
    except ValueError:
        return False
    if norm.kind == "group" and (norm.num_groups <= 0 or x.shape[1] % norm.num_groups != 0):
        return False
    return all(name == "fixed_scale" or _fits(norm, x, name, each) for name, each in given.items())


def check_operands(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> None:
    """PyTorch's elementary operations would convert or broadcast what is refused here."""
    named = {"weight": weight, "bias": bias, **operands}
    given = {name: each for name, each in named.items() if each is not None}
    for name, each in {"input": x, **given}.items():
        check_tensor(name, each)
        if not (each.is_floating_point() or each.is_complex()):
            raise TypeError(f"{name} must have a floating-point dtype, got {each.dtype}")
    if norm.kind in CHANNEL_KINDS and x.dim() < 2:
        raise ValueError(f"input must have a batch axis and channels, got {tuple(x.shape)}")
    for name, each in given.items():
        if not _fits(norm, x, name, each):
            raise ValueError(f"{name} has shape {tuple(each.shape)}, but {_rule(norm, x, name)}")


def _rule(norm: Norm, x: Tensor, name: str) -> str:
    found = (axes_in_x(norm.kind, tuple(norm.axes), name, x.dim(), ndim) for ndim in (0, x.dim()))
    plain, free = (tuple(axis for axis in axes if axis is not None) for axes in found)
    rule = f"must have {tuple(x.shape[axis] for axis in plain)}"
    if name not in ("weight", "bias"):
        return f"{rule}, the shape of the input"
    rule += f", or more axes and broadcast against the input's {tuple(x.shape)}"
    return f"{rule}, varying along axes {free} only" if norm.kind in CHANNEL_KINDS else rule
