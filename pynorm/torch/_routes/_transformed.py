"""The route under torch.func and in forward mode: the kernels standardize, amid elementary stages.

PyTorch's own norms lose accuracy on a large mean, and some of their higher derivatives are wrong.
"""

from typing import Any

from torch import Tensor, contiguous_format

from pynorm.torch._norm import Norm, Operands
from pynorm.torch._routes import _bare, _formula
from pynorm.torch._routes._around import around


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """What `run` returns, for a call that the core accepts."""
    running = operands.get("running_mean"), operands.get("running_var")

    def standardize(wide: Tensor) -> Tensor:
        if norm.training:
            return _bare.standardize(norm.bare(x.dim()), wide, *running)
        standard = _formula.bare_norm(norm, wide, *running)
        return standard.contiguous() if norm.memory_format is contiguous_format else standard

    return around(standardize, norm, x, weight, bias, operands)
