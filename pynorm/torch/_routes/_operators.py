"""The route to the kernels through registered operators, which compilers and modes can see.

Dispatching to one costs more than a small norm does, so other calls go around them. Their schemas
follow from the core's table of operands and the fields of a Norm. A result that does not apply is
None. Each call names our version, which thus is part of the key of a compiler's cache.
"""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pynorm import _core
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._routes import _kernel
from pynorm.torch._routes._checks import result_dtypes, statistics_shape
from pynorm.torch._routes._formula import full_result, move_running

# With a checksum of this folder, since a compiler keeps what it has traced of it, and a clone's
# version stays the same between releases.
_SOURCE = b"".join(each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py")))
VERSION = f"{_core.VERSION}+{zlib.crc32(_SOURCE):08x}"
_UNTOUCHED = -1.0  # no variance is, so it shows that the batch was empty

_FORWARD_ROWS, _BACKWARD_ROWS = _core.table(False), _core.table(True)
_NAMED = ("x", "weight", "bias", "dy", "mean", "rstd")  # which have places of their own
OPERANDS, _BACKWARD_OPERANDS = (
    [name for name, row in rows.items() if not (row.is_result or name in _NAMED)]
    for rows in (_FORWARD_ROWS, _BACKWARD_ROWS)
)
_GRADIENTS = tuple(name for name, row in _BACKWARD_ROWS.items() if row.is_result)

_SCHEMA_TYPES = {str: "str", float: "float", int: "SymInt", bool: "bool", Sequence[int]: "int[]"}
_SCHEMA_TYPES |= {torch.memory_format: "MemoryFormat", torch.dtype | None: "ScalarType?"}  # type: ignore[dict-item]
_SCHEMA_TYPES |= {str | None: "str?", int | None: "SymInt?"}  # type: ignore[dict-item]


def schema(first: str, operands: Sequence[str], last: str, results: str) -> str:
    tensors = [f"Tensor? {name}" for name in ("weight", "bias", *operands)]
    options = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Norm.__annotations__.items()]
    return f"({', '.join([first, *tensors, last, *options])}, str version) -> {results}"


def flatten(norm: Norm, x: Any, weight: Any, bias: Any, operands: Any, flag: bool) -> Any:
    """The arguments of a forward operator."""
    return x, weight, bias, *[operands.get(name) for name in OPERANDS], flag, *norm, VERSION


def parse(arguments: Sequence[Any]) -> tuple[Norm, Any, Any, Any, dict[str, Any], bool]:
    """The reverse of `flatten`."""
    x, weight, bias, *rest = arguments
    flag, *options, _ = rest[len(OPERANDS) :]
    return Norm(*options), x, weight, bias, dict(zip(OPERANDS, rest, strict=False)), flag


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """As the kernels'. Running statistics move out here, so that the operator is pure."""
    operator = norm_operator if norm.process_group is None else sync_operator
    running = operands.get("running_mean"), operands.get("running_var")
    updates = norm.training and running[0] is not None and running[1] is not None
    if norm.training:
        operands = {**operands, "running_mean": None, "running_var": None}
    fields = norm._replace(momentum=0.0)  # which a graph may know only as it runs
    y, total, stats, batch = operator(*flatten(fields, x, weight, bias, operands, updates))
    for index in range(2 * updates):
        move_running(running[index], batch[index], norm.momentum, batch[1] != _UNTOUCHED)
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
    flags = [name in needs for name in _GRADIENTS]
    return *tensors, flags, copy_dtype, *norm._replace(momentum=0.0), VERSION


def _parse_backward(arguments: Sequence[Any]) -> tuple[Any, ...]:
    dy, stats, x, weight, bias, *rest = arguments
    flags, copy_dtype, *options, _ = rest[len(_BACKWARD_OPERANDS) :]
    operands = dict(zip(_BACKWARD_OPERANDS, rest, strict=False))
    needs = [name for name, is_needed in zip(_GRADIENTS, flags, strict=True) if is_needed]
    return Norm(*options), dy, stats, x, weight, bias, operands, needs, copy_dtype


def _forward(*arguments: Any) -> Any:
    """y, total, the statistics and, with `reports_batch`, its mean and unbiased variance."""
    norm, x, weight, bias, operands, reports_batch = parse(arguments)
    batch = None
    if reports_batch:  # they are what running statistics become with a momentum of 1
        batch = x.new_full([2, x.shape[1]], _UNTOUCHED, dtype=torch.float64)
        operands["running_mean"], operands["running_var"] = batch
        norm = norm._replace(momentum=1.0)
    kernel = _kernel.quantize if norm.quantizes else _kernel.forward
    y, *total, stats = kernel(norm, x, weight, bias, operands)
    return y, total[0] if total else None, stats, batch


def _forward_shapes(*arguments: Any) -> Any:
    norm, x, weight, bias, operands, reports_batch = parse(arguments)
    dtypes = result_dtypes(norm, {"x": x, "weight": weight, "bias": bias, **operands})
    total = full_result(norm, x, dtypes["total"]) if "total" in dtypes else None
    if norm.quantizes:
        scale = operands["fixed_scale"]
        shape = (*x.shape[:-1], 1 if norm.block is None else x.shape[-1] // norm.block)
        scales = x.new_empty(shape, dtype=torch.float32) if scale is None else scale.new_empty(0)
        return x.new_empty(x.shape, dtype=norm.dtype), total, scales, None
    count = math.prod(statistics_shape(norm, x, operands["segments"]))
    stats = x.new_empty(count * (2 if norm.kind in _core.CENTRED else 1), dtype=torch.float64)
    batch = stats.new_empty(2, count) if reports_batch else None
    return full_result(norm, x, dtypes["y"]), total, stats, batch


def _backward(*arguments: Any) -> Any:
    return tuple(map(_kernel.backward(*_parse_backward(arguments)).get, _GRADIENTS))


def _backward_shapes(*arguments: Any) -> Any:
    norm, _, _, x, weight, bias, operands, needs, copy_dtype = _parse_backward(arguments)
    inputs = {"x": x, "weight": weight, "bias": bias, **operands}
    found = {} if copy_dtype is None else {"dx_copy": full_result(norm, x, copy_dtype)}
    for name in needs:
        row = _BACKWARD_ROWS[name]
        if (model := inputs[row.model]) is not None:
            is_full = row.rule == "full"
            found[name] = full_result(norm, model) if is_full else torch.empty_like(model)
    return tuple(map(found.get, _GRADIENTS))


def moments(norm: Norm, x: Tensor, selectors: Operands) -> list[Any]:
    """As the kernels'."""
    count, *mean, var = _moments(x, *selectors.values(), norm.kind, norm.axes, norm.num_groups)
    return [count, mean[0] if mean else None, var]


@torch.library.custom_op("pynorm::moments", mutates_args=(), tags=[torch.Tag.flexible_layout])
def _moments(
    x: Tensor,
    where: Tensor | None,
    segments: Tensor | None,
    kind: str,
    axes: Sequence[int],
    num_groups: int,
) -> list[Tensor]:
    norm = Norm(kind, 0.0, axes, num_groups=num_groups)
    found = _kernel.moments(norm, x, {"where": where, "segments": segments})
    return [each for each in found if each is not None]


@_moments.register_fake
def _moments_shapes(x: Tensor, _: Any, segments: Any, kind: str, axes: Any, num_groups: int) -> Any:
    shape = statistics_shape(Norm(kind, 0.0, axes, num_groups=num_groups), x, segments)
    return [x.new_empty(shape, dtype=torch.float64) for _ in range(2 + (kind in _core.CENTRED))]


def _register(name: str, *tags: torch.Tag) -> tuple[Any, Any]:
    """Both passes. The kernels take any layout, so Inductor need not undo a convolution's."""
    options: Any = {"mutates_args": (), "tags": (torch.Tag.flexible_layout, *tags)}
    text = schema("Tensor x", OPERANDS, "bool reports_batch", "(Tensor, Tensor, Tensor, Tensor)")
    first = torch.library.custom_op(name, _forward, schema=text, **options)
    last, results = "bool[] needs, ScalarType? copy_dtype", ", ".join(["Tensor"] * len(_GRADIENTS))
    text = schema("Tensor dy, Tensor stats, Tensor x", _BACKWARD_OPERANDS, last, f"({results})")
    second = torch.library.custom_op(f"{name}_backward", _backward, schema=text, **options)
    first.register_fake(_forward_shapes)
    second.register_fake(_backward_shapes)
    return first, second


norm_operator, backward_operator = _register("pynorm::norm")
# Ranks may meet on the host, which a CUDA graph cannot hold. Tags belong to an operator.
sync_operator, sync_backward_operator = _register("pynorm::sync_norm", torch.Tag.cudagraph_unsafe)
