"""Which tensors the kernels can read."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _has_storage

from pynorm._binding import _device

_Function = TypeVar("_Function", bound=Callable[..., Any])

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


def constant_in_graphs(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, less the seconds it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def has_cuda_kernels() -> bool:
    return _cuda_available()


def has_kernels(device: torch.device) -> bool:
    """Slower than asking a tensor `is_cpu`, which would leave a node in a graph."""
    return device.type == "cpu" or (device.type == "cuda" and has_cuda_kernels())
