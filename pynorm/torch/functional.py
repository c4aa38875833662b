"""The norms of `torch.nn.functional` on pynorm's kernels, and their fused forms."""

from pynorm.torch._functional._channel_norms import batch_norm, group_norm, instance_norm
from pynorm.torch._functional._feature_norms import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    layer_norm,
    normalize,
    rms_norm,
)
from pynorm.torch._functional._quantized_norms import quantized_layer_norm, quantized_rms_norm

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "gated_rms_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "quantized_layer_norm",
    "quantized_rms_norm",
    "rms_norm",
]

# Pickles name the public home of these, so that the private one may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
