"""The one rule of cost: whether a compiled norm is faster traced or on the kernels.

Inductor fuses what is traced with its neighbours, and nothing across an operator.
"""

from typing import Any

from torch import Tensor

from pynorm.torch._norm import CHANNEL_KINDS, Norm
from pynorm.torch._private import hint

# With fewer values, the host's time to call an operator is more than its kernel can save.
_LEAST_ON_A_CPU = 1 << 20
_LEAST_ON_A_GPU = 1 << 24
_SMOOTH = ("silu", "gelu", "gelu_tanh")
FROZEN = "frozen statistics make it pointwise, so it fuses with its neighbours as it is"


def why_traced(
    norm: Norm, x: Tensor, weight: Any, operands: dict[str, Any], has_gradient: bool, is_ours: bool
) -> str | None:
    """None for the kernels. A call of ours would be traced as the formula, any other as it is.

    A dynamic size counts as the first that was seen, since a guard on it would add graphs.
    """
    size = hint(x.numel())
    # Inductor would leave out the rounding of a 16-bit total, which is normalized as it is stored.
    rounds = "residual" in operands and (norm.total_dtype or x.dtype).itemsize == 2
    if is_ours and (not size or norm.process_group is not None or rounds):
        return None
    if not norm.training:
        return FROZEN
    is_inner = any(hint(x.shape[axis]) != 1 and hint(x.stride(axis)) == 1 for axis in norm.axes)
    is_over_rows = is_inner and norm.kind not in CHANNEL_KINDS
    if x.is_cuda and not is_ours and (is_over_rows or norm.kind in ("batch", "instance")):
        return "on a GPU, Inductor runs it at about the speed of a copy"
    least = _LEAST_ON_A_GPU if x.is_cuda else _LEAST_ON_A_CPU
    # A video VAE's tile. The kernels' exponential is faster than Inductor's.
    has_exponential = norm.kind not in CHANNEL_KINDS and norm.activation in _SMOOTH
    is_ahead = not has_gradient or (is_inner and weight is not None)
    if has_exponential and is_ahead and not x.is_cuda:
        least //= 4
    elif (
        is_over_rows and not x.is_cuda
    ):  # Inductor is at its best there: forward, or on a bare norm
        is_fused = operands or norm.quantizes or norm.broadcasts(weight)
        least *= (1 if has_gradient else 4) * (1 if is_fused else 4)
    elif is_inner and not x.is_cuda:  # and at its worst with channels last
        least //= 4
    # The formula's float64 sums cost more than PyTorch's. But a batch norm, or a norm of rows that
    # has no weight, is mostly followed by steps that Inductor does in the same passes.
    is_followed = norm.kind == "batch" or (is_over_rows and weight is None)
    if is_ours and (x.is_cuda or not is_followed):
        least //= 8
    return "it is too small to be worth a call" if size < least else None
