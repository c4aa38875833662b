"""The norms of `torch.nn.functional` on pynorm's kernels, and two that also add a residual."""

from pynorm.torch._channel_norms import batch_norm, group_norm, instance_norm
from pynorm.torch._feature_norms import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    normalize,
    rms_norm,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
]

# Pickles name the public home of these, so that the private one may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
