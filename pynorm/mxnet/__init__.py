"""Apache MXNet's normalization operators, with its names, arguments and defaults.

They take the arrays that the rest of pynorm takes. MXNet itself is not needed.
"""

from pynorm.mxnet._operators import (
    GroupNorm,
    GroupNorm_backward,
    L2Normalization,
    L2Normalization_backward,
    LayerNorm,
    LayerNorm_backward,
    SyncBatchNorm,
    SyncBatchNorm_backward,
)

__all__ = [
    "GroupNorm",
    "GroupNorm_backward",
    "L2Normalization",
    "L2Normalization_backward",
    "LayerNorm",
    "LayerNorm_backward",
    "SyncBatchNorm",
    "SyncBatchNorm_backward",
]
