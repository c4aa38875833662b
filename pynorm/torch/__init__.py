"""PyTorch's norm layers and functions on pynorm's kernels. Start with `convert(model)`."""

try:
    import torch as _torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "pynorm.torch needs PyTorch 2.11 or later: pip install torch", name="torch"
    ) from None

if _torch.__version__ < "2.11.0.dev0":  # a TorchVersion, which compares as versions do
    raise ImportError(f"pynorm.torch needs PyTorch 2.11 or later, found {_torch.__version__}")

from pynorm.torch import functional
from pynorm.torch._backend import Backend, Fusion
from pynorm.torch._convert._conversion import convert, revert
from pynorm.torch._convert._explain import explain
from pynorm.torch._convert._register import register
from pynorm.torch._modules._channel_layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from pynorm.torch._modules._feature_layers import GatedRMSNorm, LayerNorm, RMSNorm
from pynorm.torch._modules._sync_batch_norm import SyncBatchNorm
from pynorm.torch._moments import moments
from pynorm.torch._recompute import recompute

__all__ = [
    "Backend",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Fusion",
    "GatedRMSNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "convert",
    "explain",
    "functional",
    "moments",
    "recompute",
    "register",
    "revert",
]

# Pickles name the public home of these, so that the private one may move.
for _name in set(__all__) - {"functional"}:
    globals()[_name].__module__ = __name__
