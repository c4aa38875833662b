"""The route straight to the kernels. The other routes' two functions have these signatures:

forward(norm, x, weight, bias, operands) gives y, the total if there is a residual, and the
statistics: one flat float64 tensor, with any means first. A quantized norm has its scales there.

backward(norm, dy, stats, x, weight, bias, operands, needs, copy_dtype) gives a dict with each
gradient that `needs` names, such as "dx" or "dgate". A `copy_dtype` adds dx again, as "dx_copy".
"""

from typing import Any

from torch import Tensor

from pynorm import _core
from pynorm.torch._norm import Norm, Operands

forward, backward = _core.autograd_forward, _core.autograd_backward
_QUANTIZING = ("weight_offset", "activation", "negative_slope", "dtype", "total_dtype", "block")


def moments(norm: Norm, x: Tensor, selectors: Operands) -> list[Any]:
    """The count, any mean and the variance."""
    return _core.autograd_norm(norm).moments(x, **selectors)


def quantize(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """`forward` for a quantized norm. Where a scale is given, there are none to return."""
    options = {name: getattr(norm, name) for name in _QUANTIZING}
    core = _core.norm(norm.kind, norm.eps, quantizes=True, **options)
    q, scales, *total = core.forward(x, None, False, weight, bias, **operands)
    is_given = operands.get("fixed_scale") is not None
    return q.contiguous(), *total, scales.new_empty(0) if is_given else scales.contiguous()
