"""The route to the kernels through registered operators, which compilers and modes can see.

Dispatching to one costs more than a small norm does, so other calls go around them. Each takes
the fields of a Norm after its other arguments, and returns None for a result that does not apply.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pynorm import _core
from pynorm.torch import _formula, _kernel
from pynorm.torch._checks import fits
from pynorm.torch._norm import Norm
from pynorm.torch._tensors import DTYPES, has_kernels

_UNTOUCHED = -1.0  # no variance is, so it shows that the batch was empty
_NORM = (
    "str kind, float eps, int[] axes, MemoryFormat memory_format, float weight_offset, "
    "str? activation, SymInt num_groups, bool training, float momentum, str? process_group, "
    "ScalarType? dtype, ScalarType? total_dtype, str? gate_activation, bool gate_first"
)
_FORWARD = (
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? other, Tensor? running_mean, "
    f"Tensor? running_var, bool reports_batch, {_NORM}) -> (Tensor, Tensor, Tensor, Tensor)"
)
_BACKWARD = (
    "(Tensor dy, Tensor? dtotal, Tensor stats, Tensor x, Tensor? weight, Tensor? bias, "
    f"Tensor? other, bool[] needs, ScalarType? copy_dtype, {_NORM}) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)


def accepts(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    other: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> bool:
    """A running graph cannot decline, so what the core would refuse is told apart beforehand."""
    parameters = [each for each in (weight, bias) if each is not None]
    running = [each for each in (running_mean, running_var) if each is not None]
    tensors = [x, *parameters, *running] + ([] if other is None else [other])
    if norm.kind == "group" and (norm.num_groups <= 0 or x.shape[1] % norm.num_groups != 0):
        return False
    if running and norm.training and norm.process_group is None and x.numel() == x.shape[1]:
        return False
    return (
        has_kernels(x.device)
        and norm.eps >= 0
        and norm.activation in (None, *_formula.ACTIVATIONS)
        and (norm.gate_activation is None or bias is None)
        and all(each.device == x.device and each.dtype in DTYPES for each in tensors)
        and all(fits(norm, x, each) for each in parameters)
        and all(each.shape == (x.shape[1],) for each in running)
        and (other is None or other.shape == x.shape)
    )


def normalize(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    other: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
) -> Any:
    """y, or (y, total) with a residual, for a graph: with autograd, on tensors of any kind."""
    if norm.memory_format is not torch.preserve_format:
        # A copy that a compiler can fuse away, and then it is free to choose another layout.
        x = x.contiguous(memory_format=norm.memory_format)
        norm = norm._replace(memory_format=torch.preserve_format)
    results = forward(norm, x, weight, bias, other, running_mean, running_var)
    return results[0] if len(results) == 2 else results[:2]


def forward(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    other: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> Any:
    """As the kernels'. Running statistics move out here, as autograd needs a pure operator."""
    operator = norm_operator if norm.process_group is None else sync_operator
    updates = norm.training and running_mean is not None and running_var is not None
    frozen = (None, None) if norm.training else (running_mean, running_var)
    fields = norm._replace(momentum=0.0)  # which a graph may know only as it runs
    y, total, stats, batch = operator(x, weight, bias, other, *frozen, updates, *fields)
    if updates:
        is_known = batch[1] != _UNTOUCHED
        _formula.move_running(running_mean, batch[0], norm.momentum, is_known)  # type: ignore[arg-type]
        _formula.move_running(running_var, batch[1], norm.momentum, is_known)  # type: ignore[arg-type]
    return (y, stats) if total is None else (y, total, stats)


def backward(norm: Norm, *arguments: Any) -> Any:
    """As the kernels'."""
    operator = backward_operator if norm.process_group is None else sync_backward_operator
    return operator(*arguments, *norm)


def _forward(*arguments: Any) -> Any:
    """y, total, the statistics and, with `reports_batch`, its mean and unbiased variance."""
    x, weight, bias, other, mean, var, reports_batch = arguments[:7]
    norm, batch = Norm(*arguments[7:]), None
    if reports_batch:  # they are what running statistics become with a momentum of 1
        batch = x.new_full([2, x.shape[1]], _UNTOUCHED, dtype=torch.float64)
        norm, (mean, var) = norm._replace(momentum=1.0), batch.unbind()
    y, *total, stats = _kernel.forward(norm, x, weight, bias, other, mean, var)
    return y, total[0] if total else None, stats, batch


def _forward_shapes(*arguments: Any) -> Any:
    x, _, _, other, _, _, reports_batch = arguments[:7]
    norm = Norm(*arguments[7:])
    axes = _core.statistics_axes(Norm(norm.kind, 0.0, norm.axes), x.dim())
    count = math.prod(norm.num_groups if axis is None else x.shape[axis] for axis in axes)
    has_total = other is not None and norm.name_of_other() == "residual"
    return (
        _full_result(norm, x, norm.dtype),
        _full_result(norm, x, norm.total_dtype) if has_total else None,
        x.new_empty(count * (2 if norm.kind in _core.CENTRED else 1), dtype=torch.float64),
        x.new_empty(2, count, dtype=torch.float64) if reports_batch else None,
    )


def _backward(*arguments: Any) -> Any:
    return _kernel.backward(Norm(*arguments[9:]), *arguments[:9])


def _backward_shapes(*arguments: Any) -> Any:
    *_, x, weight, bias, other, needs, copy_dtype = arguments[:9]
    norm, fourth = Norm(*arguments[9:]), None
    if copy_dtype is not None:
        fourth = _full_result(norm, x, copy_dtype)
    elif needs[3] and other is not None:
        fourth = _full_result(norm, other)
    return (
        _full_result(norm, x) if needs[0] else None,
        torch.empty_like(weight) if needs[1] and weight is not None else None,
        torch.empty_like(bias) if needs[2] and bias is not None else None,
        fourth,
    )


def _full_result(norm: Norm, model: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(model, dtype=dtype, memory_format=norm.memory_format)


def register(
    name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any], *tags: torch.Tag
) -> Any:
    # The kernels take any layout, so Inductor need not undo the one that it gives convolutions.
    tags = (torch.Tag.flexible_layout, *tags)
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(shapes)
    return operator


# Ranks may meet on the host, which a CUDA graph cannot hold. Tags belong to an operator, so those
# that synchronize are others than those that do not.
_MEETS = torch.Tag.cudagraph_unsafe
norm_operator = register("pynorm::norm", _FORWARD, _forward, _forward_shapes)
sync_operator = register("pynorm::sync_norm", _FORWARD, _forward, _forward_shapes, _MEETS)
backward_operator = register("pynorm::norm_backward", _BACKWARD, _backward, _backward_shapes)
sync_backward_operator = register(
    "pynorm::sync_norm_backward", _BACKWARD, _backward, _backward_shapes, _MEETS
)
