"""The route to the kernels through registered operators, which compilers and modes can see.

Dispatching to one costs more than a small norm does, so other calls go around them. Their schemas
follow from the core's table of operands and the fields of a Norm. A result that does not apply is
None.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pynorm import _core
from pynorm.torch import _formula, _kernel
from pynorm.torch._checks import axes_in_x, result_dtypes
from pynorm.torch._norm import Norm, Operands

_UNTOUCHED = -1.0  # no variance is, so it shows that the batch was empty

_FORWARD_ROWS, _BACKWARD_ROWS = _core.table(False), _core.table(True)
_OPERANDS, _BACKWARD_OPERANDS = (
    tuple(
        name
        for name, row in rows.items()
        if not row.is_result and row.rule in rules and name not in ("x", "dy")
    )
    for rows, rules in ((_FORWARD_ROWS, ("full", "statistic")), (_BACKWARD_ROWS, ("full",)))
)
_GRADIENTS = tuple(name for name, row in _BACKWARD_ROWS.items() if row.is_result)

_SCHEMA_TYPES = {
    str: "str",
    float: "float",
    int: "SymInt",
    bool: "bool",
    Sequence[int]: "int[]",
    torch.memory_format: "MemoryFormat",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
}


def _schema(first: str, operands: Sequence[str], last: str, results: int) -> str:
    tensors = [f"Tensor? {name}" for name in ("weight", "bias", *operands)]
    options = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Norm.__annotations__.items()]
    return (
        f"({', '.join([first, *tensors, last, *options])}) -> ({', '.join(['Tensor'] * results)})"
    )


_FORWARD = _schema("Tensor x", _OPERANDS, "bool reports_batch", 4)
_BACKWARD = _schema(
    "Tensor dy, Tensor stats, Tensor x",
    _BACKWARD_OPERANDS,
    "bool[] needs, ScalarType? copy_dtype",
    len(_GRADIENTS),
)


def flatten(
    norm: Norm, x: Any, weight: Any, bias: Any, operands: dict[str, Any], reports_batch: bool
) -> tuple[Any, ...]:
    """The arguments of a forward operator."""
    return x, weight, bias, *[operands.get(name) for name in _OPERANDS], reports_batch, *norm


def parse(arguments: Sequence[Any]) -> tuple[Norm, Any, Any, Any, dict[str, Any], bool]:
    """The reverse of `flatten`."""
    x, weight, bias, *rest = arguments
    reports_batch, *options = rest[len(_OPERANDS) :]
    return Norm(*options), x, weight, bias, dict(zip(_OPERANDS, rest, strict=False)), reports_batch


def normalize(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, operands: Operands
) -> Any:
    """y, or (y, total) with a residual, for a graph: with autograd, on tensors of any kind."""
    if norm.memory_format is not torch.preserve_format:
        # A copy that a compiler can fuse away, and then it is free to choose another layout.
        x = x.contiguous(memory_format=norm.memory_format)
        norm = norm._replace(memory_format=torch.preserve_format)
    results = forward(norm, x, weight, bias, operands)
    return results[0] if len(results) == 2 else results[:2]


def forward(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, operands: Operands
) -> Any:
    """As the kernels'. Running statistics move out here, as autograd needs a pure operator."""
    operator = norm_operator if norm.process_group is None else sync_operator
    running_mean, running_var = operands.get("running_mean"), operands.get("running_var")
    updates = norm.training and running_mean is not None and running_var is not None
    if norm.training:
        operands = {**operands, "running_mean": None, "running_var": None}
    fields = norm._replace(momentum=0.0)  # which a graph may know only as it runs
    y, total, stats, batch = operator(*flatten(fields, x, weight, bias, operands, updates))
    if updates:
        is_known = batch[1] != _UNTOUCHED
        _formula.move_running(running_mean, batch[0], norm.momentum, is_known)  # type: ignore[arg-type]
        _formula.move_running(running_var, batch[1], norm.momentum, is_known)  # type: ignore[arg-type]
    return (y, stats) if total is None else (y, total, stats)


def backward(norm: Norm, *arguments: Any) -> dict[str, Tensor]:
    """As the kernels'."""
    operator = backward_operator if norm.process_group is None else sync_backward_operator
    found = operator(*flatten_backward(norm, *arguments))
    return {name: each for name, each in zip(_GRADIENTS, found, strict=True) if each is not None}


def flatten_backward(norm: Norm, *arguments: Any) -> tuple[Any, ...]:
    """The arguments of a backward operator, from those of `backward`."""
    *tensors, operands, needs, copy_dtype = arguments
    tensors += [operands.get(name) for name in _BACKWARD_OPERANDS]
    return *tensors, [name in needs for name in _GRADIENTS], copy_dtype, *norm


def _parse_backward(arguments: Sequence[Any]) -> tuple[Any, ...]:
    dy, stats, x, weight, bias, *rest = arguments
    flags, copy_dtype, *options = rest[len(_BACKWARD_OPERANDS) :]
    operands = dict(zip(_BACKWARD_OPERANDS, rest, strict=False))
    needs = [name for name, is_needed in zip(_GRADIENTS, flags, strict=True) if is_needed]
    return Norm(*options), dy, stats, x, weight, bias, operands, needs, copy_dtype


def _forward(*arguments: Any) -> Any:
    """y, total, the statistics and, with `reports_batch`, its mean and unbiased variance."""
    norm, x, weight, bias, operands, reports_batch = parse(arguments)
    batch = None
    if reports_batch:  # they are what running statistics become with a momentum of 1
        batch = x.new_full([2, x.shape[1]], _UNTOUCHED, dtype=torch.float64)
        norm = norm._replace(momentum=1.0)
        operands["running_mean"], operands["running_var"] = batch
    y, *total, stats = _kernel.forward(norm, x, weight, bias, operands)
    return y, total[0] if total else None, stats, batch


def _forward_shapes(*arguments: Any) -> Any:
    norm, x, weight, bias, operands, reports_batch = parse(arguments)
    axes: Any = axes_in_x(norm.kind, tuple(norm.axes), "rstd", x.dim(), 0)
    count = math.prod(norm.num_groups if a == _core.GROUPS else x.shape[a] for a in axes)
    dtypes = result_dtypes(norm, {"x": x, "weight": weight, "bias": bias, **operands})
    return (
        _full_result(norm, x, dtypes["y"]),
        _full_result(norm, x, dtypes["total"]) if "total" in dtypes else None,
        x.new_empty(count * (2 if norm.kind in _core.CENTRED else 1), dtype=torch.float64),
        x.new_empty(2, count, dtype=torch.float64) if reports_batch else None,
    )


def _backward(*arguments: Any) -> Any:
    return tuple(map(_kernel.backward(*_parse_backward(arguments)).get, _GRADIENTS))


def _backward_shapes(*arguments: Any) -> Any:
    norm, _, _, x, weight, bias, operands, needs, copy_dtype = _parse_backward(arguments)
    inputs = {"x": x, "weight": weight, "bias": bias, **operands}
    found = {} if copy_dtype is None else {"dx_copy": _full_result(norm, x, copy_dtype)}
    for name in needs:
        row = _BACKWARD_ROWS[name]
        if (model := inputs[row.model]) is not None:
            found[name] = (
                _full_result(norm, model) if row.rule == "full" else torch.empty_like(model)
            )
    return tuple(map(found.get, _GRADIENTS))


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
