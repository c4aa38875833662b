"""The core's checks of the fused forms, for the calls that it does not see or sees too late."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pynorm.torch._formula import ACTIVATIONS
from pynorm.torch._norm import CHANNEL_KINDS, Norm
from pynorm.torch._tensors import DTYPES


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def check_activation(activation: str | None) -> None:
    check_choice("activation", activation, (None, *ACTIVATIONS))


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


def fits(norm: Norm, x: Tensor, parameter: Tensor) -> bool:
    """Whether a weight or a bias may have this shape."""
    if not norm.broadcasts(parameter):
        return parameter.shape == tuple(x.shape[axis] for axis in norm.axes)
    first = x.dim() - parameter.dim()
    if first < 0:
        return False
    may_vary = _varying_axes(norm, x)
    return all(
        length == 1 or (axis in may_vary and length == x.shape[axis])
        for axis, length in enumerate(parameter.shape, first)
    )


def _varying_axes(norm: Norm, x: Tensor) -> Sequence[int]:
    if norm.kind not in CHANNEL_KINDS:
        return tuple(range(x.dim()))
    return (1,) if norm.kind == "batch" else (0, 1)


def check_operands(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None
) -> None:
    """PyTorch's elementary operations would convert or broadcast what is refused here."""
    named = {"input": x, "weight": weight, "bias": bias, norm.name_of_other(): other}
    for name, each in named.items():
        if each is not None:
            check_tensor(name, each)
            if not (each.is_floating_point() or each.is_complex()):
                raise TypeError(f"{name} must have a floating-point dtype, got {each.dtype}")
    if norm.kind in CHANNEL_KINDS and x.dim() < 2:
        raise ValueError(f"input must have a batch axis and channels, got {tuple(x.shape)}")
    for name, each in ("weight", weight), ("bias", bias):
        if each is not None and not fits(norm, x, each):
            limit = f", varying along axes {_varying_axes(norm, x)} only"
            raise ValueError(
                f"{name} has shape {tuple(each.shape)}, but must have "
                f"{tuple(x.shape[axis] for axis in norm.axes)}, or more axes and broadcast against "
                f"the input's {tuple(x.shape)}{limit if norm.kind in CHANNEL_KINDS else ''}"
            )
    if other is not None and other.shape != x.shape:
        raise ValueError(
            f"{norm.name_of_other()} has shape {tuple(other.shape)}, but must have "
            f"{tuple(x.shape)}, the shape of the input"
        )
