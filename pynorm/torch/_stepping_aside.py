"""Which calls torch.compile gets as our operator, and which in PyTorch's own operations.

Inductor fuses those with their neighbours, and nothing across an operator. So ours is used only
where PyTorch's will not do, or where it wins even though it is parted from its neighbours.
"""

import torch
from torch import Tensor

from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands

# With fewer values, calling an operator and parting its neighbours cost more than a kernel saves.
_LEAST_ON_A_CPU = 1 << 22
_LEAST_ON_A_GPU = 1 << 24


def stays_in_graph(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, operands: Operands
) -> bool:
    """Whether a call that Dynamo traces gives our operator."""
    if norm.process_group is not None or x.numel() == 0:  # PyTorch's gives NaN for an empty batch
        return True
    if not norm.training or not is_large(x):  # frozen statistics make a norm pointwise
        return False
    if norm.kind == "group" and norm.memory_format is not torch.contiguous_format:
        return True
    if not (torch.is_grad_enabled() and x.requires_grad):  # Inductor's forward passes are as fast
        return False
    has_operand = any(operands.get(name) is not None for name in ("residual", "skip", "gate"))
    is_fused = has_operand or norm.activation is not None or _modulates(x, weight, bias)
    return _is_over_an_outer_axis(norm, x) or (is_fused and not x.is_cuda)


def is_large(x: Tensor) -> bool:
    """Whatever its dynamic sizes turn out to be, since asking for them would add a graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(x.numel() >= (_LEAST_ON_A_GPU if x.is_cuda else _LEAST_ON_A_CPU))


def _modulates(x: Tensor, *parameters: Tensor | None) -> bool:
    return any(each is not None and each.dim() == x.dim() for each in parameters)


def _is_over_an_outer_axis(norm: Norm, x: Tensor) -> bool:
    if norm.kind in CHANNEL_KINDS or norm.memory_format is not torch.preserve_format:
        return False
    return all(x.stride(axis) != 1 for axis in norm.axes)
