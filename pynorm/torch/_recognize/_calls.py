"""The operations that are known, by the identity of their targets. Any other may do anything."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from pynorm.torch import _private
from pynorm.torch._recognize._values import example, shares_memory
from pynorm.torch._routes import _graphs
from pynorm.torch._routes._operators import parse

CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")
PERMUTATIONS = ("permute", "transpose", "swapaxes", "movedim", "moveaxis", "contiguous")
VIEWS = (*RESHAPES, *PERMUTATIONS, "squeeze", "unsqueeze", "getitem")
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")

_PARTS_OF_NORMS = """
    add sub mul div pow square sqrt rsqrt reciprocal mean sum var var_mean clone detach
    relu leaky_relu silu sigmoid gelu dropout dropout1d dropout2d dropout3d
    layer_norm rms_norm group_norm instance_norm batch_norm normalize
"""
_OTHERS = """
    neg abs exp log sin cos tanh erf clamp where masked_fill softmax softplus amax amin cumsum
    maximum minimum addcmul lerp floordiv mod eq ne lt le gt ge and_ or_ not_ invert
    elu mish relu6 hardswish hardsigmoid hardtanh linear matmul bmm addmm einsum pad interpolate
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d adaptive_avg_pool2d
    cat stack chunk split unbind narrow select index_select gather expand expand_as repeat flip roll
    repeat_interleave t zeros ones full arange zeros_like ones_like size numel dim stride item
    setitem copy
"""
PARTS_OF_NORMS = frozenset([*_PARTS_OF_NORMS.split(), *CASTS, *VIEWS])
# Each is pure, but for what `written_by` says.
_KNOWN = frozenset([*PARTS_OF_NORMS, *CONVOLUTIONS, *_OTHERS.split()])

# By target: the operation's name, and whether this spelling works in place.
TARGETS: dict[Any, tuple[str, bool]] = {
    operator.truediv: ("div", False),
    operator.itruediv: ("div", True),
}
for _name in _KNOWN:
    for _spelling, _in_place in (_name, False), (f"{_name}_", True), (f"i{_name}", True):
        if _in_place and _name in (*VIEWS, "t", "detach"):  # these change more than its values
            continue
        if hasattr(Tensor, _spelling):
            TARGETS[_spelling] = _name, _in_place
        for _home in operator, torch, F:
            if callable(_function := getattr(_home, _spelling, None)):
                TARGETS[_function] = _name, _in_place
TARGETS[_private.pad or F.pad] = "pad", False
TARGETS[_graphs.operator] = "pynorm", False
# These two take their arguments in another order than their namesakes in F.
del TARGETS[torch.batch_norm], TARGETS[torch.instance_norm]


def name_of(node: Any) -> str:
    """That of the known operation that it calls; empty for any other node."""
    if not isinstance(node, Node) or "out" in node.kwargs:
        return ""
    is_method = node.op == "call_method" and isinstance(example(node.args[0]), Tensor)
    return TARGETS.get(node.target, [""])[0] if is_method or node.op == "call_function" else ""


def writes_in_place(node: Node) -> bool:
    """Whether it is known to change its first operand, and to return that."""
    first = (*node.args, node.kwargs.get("input"))[0]
    return _may_write(node) and shares_memory(node, first)  # `a @= b` makes a new tensor


def _may_write(node: Node) -> bool:
    if name_of(node) and inspect.isfunction(node.target):
        call = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        return bool(call.arguments.get("inplace"))
    return bool(name_of(node)) and TARGETS[node.target][1]


def written_by(node: Node) -> list[Any] | None:
    """The operands that it changes; None if it is unknown, and so may have any effect."""
    name = name_of(node)
    if name in ("batch_norm", "instance_norm"):
        return [*node.args[1:3], node.kwargs.get("running_mean"), node.kwargs.get("running_var")]
    if name == "pynorm":
        return [each for key, each in parse(node.args)[4].items() if key.startswith("running")]
    if name == "setitem" or _may_write(node):
        return node.all_input_nodes[:1]
    return [] if name or node.op in ("placeholder", "get_attr") else None


def _variance(input: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False) -> Any:
    return input, dim, keepdim, unbiased


def _dropout(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input, p, training


# What `operands` returns for each call. One with other arguments, such as `alpha`, is not read.
_SIGNATURES: dict[str, Any] = {
    **dict.fromkeys(["add", "sub", "mul", "div", "getitem"], lambda input, other: (input, other)),
    **dict.fromkeys(["square", "sqrt", "rsqrt", "reciprocal", "sigmoid"], lambda input: (input,)),
    **dict.fromkeys(["relu", "silu"], lambda input, inplace=False: (input,)),
    **dict.fromkeys(["var", "var_mean"], _variance),
    **dict.fromkeys(["mean", "sum"], lambda input, dim=None, keepdim=False: (input, dim, keepdim)),
    **dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d"], _dropout),
    "pow": lambda input, exponent: (input, exponent),
    "gelu": lambda input, approximate="none": (input, approximate),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: (input, negative_slope),
    "to": lambda input, dtype: (input, dtype) if isinstance(dtype, torch.dtype) else None,
}
_SYNONYMS = {"correction": "unbiased", "axis": "dim"}


def bound(node: Node, signature: Callable[..., Any]) -> Any:
    try:
        keywords = {_SYNONYMS.get(key, key): each for key, each in node.kwargs.items()}
        return signature(*node.args, **keywords)
    except TypeError:
        return None


def operands(node: Any, name: str) -> Any:
    """The arguments of a call to `name`, in place or not; None for any other node."""
    return bound(node, _SIGNATURES[name]) if name_of(node) == name else None


def either_way(node: Any, name: str) -> list[tuple[Any, Any]]:
    """The operands of a sum or a product, in both orders."""
    pair = operands(node, name)
    return [] if pair is None else [pair, pair[::-1]]
