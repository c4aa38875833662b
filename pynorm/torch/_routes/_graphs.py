"""How a call stands in Dynamo's graph: as one operator, which the back end can grow.

The compiler then traces through it, to the kernels' operator or to the formula.
"""

from typing import Any

import torch
from torch import Tensor

from pynorm.torch._norm import Norm, Operands
from pynorm.torch._routes import _cost, _formula, _operators, _pytorch
from pynorm.torch._routes._autograd import Normalize
from pynorm.torch._routes._checks import accepts
from pynorm.torch._tensors import are_plain


def call(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """What `run` returns."""
    results = operator(*_operators.flatten(norm, x, weight, bias, operands, False))
    return results[0] if len(results) == 1 else tuple(results)


def _decomposed(*arguments: Any) -> list[Tensor]:
    norm, x, weight, bias, operands, is_forced = _operators.parse(arguments)
    operands = {name: each for name, each in operands.items() if each is not None}
    if not (norm.general or accepts(norm, x, weight, bias, operands)):  # a general one is checked
        return _as_list(_pytorch.forward(norm, x, weight, bias, operands, None))
    given = (each for each in (x, weight, bias, *operands.values()) if each is not None)
    has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in given)
    is_forced = is_forced or are_plain(x)  # a back end that runs the graph as it is fuses nothing
    is_forced = is_forced or norm.general  # its formula makes float64 copies of x
    route: Any = _operators
    layout = norm.memory_format
    if not is_forced and _cost.why_traced(norm, x, weight, operands, has_gradient, True):
        route = _formula
    elif not (layout is torch.preserve_format or x.is_contiguous(memory_format=layout)):
        # A copy that a compiler can fuse away, and then it is free to choose another layout.
        x = x.contiguous(memory_format=layout)
        norm = norm._replace(memory_format=torch.preserve_format)
    if norm.quantizes:
        return list(route.forward(norm, x, weight, bias, operands))
    return _as_list(Normalize.apply(x, weight, bias, (route, norm, operands), *operands.values()))


def _as_list(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


_SCHEMA = _operators.schema("Tensor x", _operators.OPERANDS, "bool is_forced", "Tensor[]")
for _name in "mean", "var":
    _SCHEMA = _SCHEMA.replace(f"Tensor? running_{_name}", f"Tensor({_name}!)? running_{_name}")
_library = torch.library.Library("pynorm", "FRAGMENT")
_library.define("call" + _SCHEMA.replace("float momentum", "Scalar momentum"))
_library.impl("call", _decomposed, "CompositeImplicitAutograd")
operator = torch.ops.pynorm.call.default
