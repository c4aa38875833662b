"""The norm layers of `torch.nn`, on pynorm's kernels.

Our options have defaults on the class and the layers keep no other state, so a PyTorch layer
becomes ours, and back, by assigning its `__class__`. Constructors pass on keywords that they do
not name, which later PyTorch releases have added.
"""

from pynorm.torch._modules._channel_layers import (
    BatchLayer,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from pynorm.torch._modules._feature_layers import GatedRMSNorm, LayerNorm, RMSNorm
from pynorm.torch._modules._layer import Layer

__all__ = [
    "BatchLayer",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GatedRMSNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "Layer",
    "LayerNorm",
    "RMSNorm",
]
