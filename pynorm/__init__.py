"""Layer, RMS, L2, group, instance and batch norm, forward and backward, on CPUs and GPUs."""

from pynorm._binding import _loader  # noqa: F401  # first, so that a broken install explains itself

# isort: split
import sys as _sys
import typing as _typing

from pynorm import _core, distributed, mxnet, reference
from pynorm._binding._results import GatedGradients, Gradients, SkipGradients, Stats
from pynorm._ops._channel_norms import (
    batch_norm_backward,
    group_norm_backward,
    instance_norm_backward,
)
from pynorm._ops._feature_norms import (
    add_layer_norm_backward,
    add_rms_norm_backward,
    l2_normalize_backward,
    layer_norm_backward,
    rms_norm_backward,
)
from pynorm._ops._gated_norm import gated_rms_norm_backward
from pynorm._ops._moments import Moments, moments
from pynorm._ops._runtime import get_num_threads, info, set_num_threads
from pynorm._ops._sync_batch_norm import sync_batch_norm_backward
from pynorm._ops._vjp import vjp

if _typing.TYPE_CHECKING:
    from pynorm._ops._overloads import (
        add_layer_norm,
        add_rms_norm,
        batch_norm,
        gated_rms_norm,
        group_norm,
        instance_norm,
        l2_normalize,
        layer_norm,
        quantized_layer_norm,
        quantized_rms_norm,
        rms_norm,
        sync_batch_norm,
    )
else:
    from pynorm._ops._channel_norms import batch_norm, group_norm, instance_norm
    from pynorm._ops._feature_norms import (
        add_layer_norm,
        add_rms_norm,
        l2_normalize,
        layer_norm,
        rms_norm,
    )
    from pynorm._ops._gated_norm import gated_rms_norm
    from pynorm._ops._quantized_norms import quantized_layer_norm, quantized_rms_norm
    from pynorm._ops._sync_batch_norm import sync_batch_norm

__version__ = _core.VERSION

__all__ = [
    "GatedGradients",
    "Gradients",
    "Moments",
    "SkipGradients",
    "Stats",
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "batch_norm",
    "batch_norm_backward",
    "distributed",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "info",
    "instance_norm",
    "instance_norm_backward",
    "l2_normalize",
    "l2_normalize_backward",
    "layer_norm",
    "layer_norm_backward",
    "moments",
    "mxnet",
    "quantized_layer_norm",
    "quantized_rms_norm",
    "reference",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "sync_batch_norm",
    "sync_batch_norm_backward",
    "vjp",
]

# Pickles name the public home of these, so that the private one may move. Those of the first
# release name a module that has.
for _name in set(__all__) - {"distributed", "mxnet", "reference"}:
    _home = globals()[_name].__module__
    _sys.modules.setdefault(_home.replace("._ops", ""), _sys.modules[_home])
    globals()[_name].__module__ = __name__
