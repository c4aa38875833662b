"""Reads a node of Dynamo's graph: its example value, and its call however that is spelled."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from pynorm.torch._tensors import DTYPES

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_Signature = Callable[..., tuple[Any, ...]]


def _unary(input: Any, inplace: bool = False) -> tuple[Any]:
    return (input,)


def _binary(input: Any, other: Any) -> tuple[Any, Any]:
    return input, other


def _mean(input: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Any:
    return input, axis if dim is None else dim, keepdim


def _variance(
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    return input, dim, keepdim, unbiased if correction is None else correction != 0


# What `operands` returns for each call. One with other arguments, such as `out`, is not read.
_SIGNATURES: dict[str, _Signature] = {
    **dict.fromkeys(["add", "sub", "mul", "div", "getitem"], _binary),
    **dict.fromkeys(["square", "sqrt", "rsqrt", "reciprocal", "relu", "silu", "sigmoid"], _unary),
    **dict.fromkeys(["var", "var_mean"], _variance),
    "mean": _mean,
    "pow": lambda input, exponent: (input, exponent),
    "gelu": lambda input, approximate="none": (input, approximate),
    "to": lambda input, dtype: (input, dtype),
}
_NAMES: dict[Any, str] = {
    **{
        getattr(home, spelling): name
        for name in _SIGNATURES
        for home in (operator, torch, F)
        for spelling in (name, f"{name}_", f"i{name}")
        if hasattr(home, spelling)
    },
    **{spelling: name for name in _SIGNATURES for spelling in (name, f"{name}_")},
    operator.truediv: "div",
}


def example(node: Any) -> Any:
    """The fake value that Dynamo traced a node with. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Whether it is one that the kernels could read, of a size that does not depend on data."""
    value = example(node)
    return (
        type(value) is FakeTensor  # no subclass, nor a wrapper of torch.func's
        and value.dtype in DTYPES
        and value.layout is torch.strided
        and not has_free_unbacked_symbols(value)
    )


def number(node: Any) -> float | None:
    """With dynamic shapes even an `eps` is a symbol. Reading it adds a guard on its value."""
    value = example(node)
    if isinstance(value, torch.SymFloat) and not has_free_unbacked_symbols(value):
        return float(value)
    return float(value) if isinstance(value, (int, float)) else None


def name_of(node: Node) -> str:
    """That of the function or method that it calls, if it calls one."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def bound(node: Node, signature: _Signature) -> Any:
    try:
        return signature(*node.args, **node.kwargs)
    except TypeError:
        return None


def operands(node: Any, name: str) -> Any:
    """The arguments of a call to `name`, in place or not; None for any other node."""
    if not isinstance(node, Node) or not name_of(node) or _NAMES.get(node.target) != name:
        return None
    return bound(node, _SIGNATURES[name])


def either_way(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a sum or a product, in both orders."""
    pair = operands(node, name)
    return [] if pair is None else [pair, pair[::-1]]


def plus_number(node: Any) -> tuple[Node, float] | None:
    """The two terms, if it adds a number to a tensor."""
    for tensor, term in either_way(node, "add"):
        if is_tensor(tensor) and (value := number(term)) is not None:
            return tensor, value
    return None


def before_widening(node: Any) -> Any:
    """The 16-bit tensor that it casts to float32, which the kernels do as they load; or itself."""
    cast = operands(node, "to")
    widens = cast and cast[1] is torch.float32 and is_tensor(cast[0])
    return cast[0] if widens and example(cast[0]).dtype.itemsize == 2 else node


def layout(tensor: Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost, less those of length 1."""
    axes = [axis for axis in range(tensor.dim()) if tensor.shape[axis] != 1]
    return sorted(axes, key=tensor.stride, reverse=True)


def are_alike(node: Any, model: Node) -> bool:
    """Whether it is a tensor of the model's shape and layout."""
    first, second = example(node), example(model)
    return is_tensor(node) and first.shape == second.shape and layout(first) == layout(second)
