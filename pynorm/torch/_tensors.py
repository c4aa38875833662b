"""Which tensors the kernels can read."""

import functools

import torch
from torch import Tensor
from torch._C import _has_storage

from pynorm._binding import _device

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def are_plain(*tensors: Tensor | None) -> bool:
    """False for subclasses, and for batched, sparse, negated and implicitly zero tensors."""
    return all(
        type(each) in PLAIN_TYPES
        and _has_storage(each)
        and not (each.is_neg() or each._is_zerotensor())
        for each in tensors
        if each is not None
    )


def expect_memory(**tensors: Tensor | None) -> None:
    """The kernels check this, but PyTorch's elementary operations would crash."""
    for name, each in tensors.items():
        if (
            each is not None
            and are_plain(each)
            and each.numel()
            and not each.untyped_storage().size()
        ):
            raise ValueError(f"{name} has elements but no memory; has its storage been freed?")


@functools.cache
def _cuda_available() -> bool:
    return torch.version.hip is None and _device.cuda_available()


def has_cuda_kernels() -> bool:
    return _cuda_available()


# What torch.compiler.assume_constant_result does, less the seconds it takes to import the compiler.
has_cuda_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
