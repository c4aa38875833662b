"""Which calls torch.compile gets as our operator, and which in PyTorch's own operations.

Inductor fuses those with their neighbours, and nothing across an operator. So ours is used only
where PyTorch's will not do, or where it wins even though it is parted from its neighbours.
"""

import torch
from torch import Tensor

from pynorm.torch._norm import CHANNEL_KINDS, Norm

# With fewer values, the host's time to call an operator is more than its kernel can save.
_LEAST_ON_A_CPU = 1 << 19
_LEAST_ON_A_GPU = 1 << 24


def stays_in_graph(
    norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None
) -> bool:
    """Whether a call that Dynamo traces gives our operator."""
    if norm.process_group is not None or x.numel() == 0:  # PyTorch's gives NaN for an empty batch
        return True
    if not norm.training:  # frozen statistics make a norm pointwise
        return False
    if _has_strided_statistics(norm, x):
        return _is_large(x)
    is_modulated = any(
        each is not None and norm.broadcasts(each) and each.dim() == x.dim()
        for each in (weight, bias)
    )
    return (other is not None or norm.activation is not None or is_modulated) and fusion_pays(x)


def fusion_pays(x: Tensor) -> bool:
    """Whether a fused form beats Inductor's fusion. On a GPU that runs at about a copy's speed."""
    return not x.is_cuda and _is_large(x)


def _is_large(x: Tensor) -> bool:
    """Whatever its dynamic sizes turn out to be, since asking for them would add a graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(x.numel() >= (_LEAST_ON_A_GPU if x.is_cuda else _LEAST_ON_A_CPU))


def _has_strided_statistics(norm: Norm, x: Tensor) -> bool:
    """Channels-last group norm, or a feature norm over an outer axis. Inductor is slow at both."""
    if norm.kind in CHANNEL_KINDS:
        return norm.kind == "group" and norm.memory_format is not torch.contiguous_format
    keeps_layout = norm.memory_format is torch.preserve_format
    return keeps_layout and all(x.stride(axis) != 1 for axis in norm.axes)
