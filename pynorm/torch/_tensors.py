"""Which tensors the kernels can read."""

import functools

import torch
from torch import Tensor

from pynorm._binding import _device
from pynorm.torch import _private

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def are_plain(*tensors: Tensor | None) -> bool:
    """False for subclasses, and for batched, sparse, negated and implicitly zero tensors."""
    return all(type(e) in PLAIN_TYPES and has_values(e) for e in tensors if e is not None)


def has_values(x: Tensor) -> bool:
    """Whether its memory holds them as they are."""
    return _private.has_storage(x) and not (x.is_neg() or _private.is_implicitly_zero(x))


def expect_memory(**tensors: Tensor | None) -> None:
    """The kernels check this, but PyTorch's elementary operations would crash."""
    for name, x in tensors.items():
        if x is not None and are_plain(x) and x.numel() and not x.untyped_storage().size():
            raise ValueError(f"{name} has elements but no memory; has its storage been freed?")


@functools.cache
def _cuda_available() -> bool:
    return torch.version.hip is None and _device.cuda_available()


@_private.constant_in_graphs
def has_cuda_kernels() -> bool:
    return _cuda_available()


def has_kernels(device: torch.device) -> bool:
    """Slower than asking a tensor `is_cpu`, which would leave a node in a graph."""
    return device.type == "cpu" or (device.type == "cuda" and has_cuda_kernels())
