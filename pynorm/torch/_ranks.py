"""Process groups by name, which is how a compiled graph can refer to one."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pynorm import _core
from pynorm.distributed import TorchCommunicator
from pynorm.distributed._communicator import Link
from pynorm.torch import _private
from pynorm.torch._tensors import has_cuda_kernels

_groups: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def name_if_shared(group: Any) -> str | None:
    """The name of the group, or of the default one; None if there is no other rank to meet."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    if not torch.compiler.is_dynamo_compiling():
        _groups[group.group_name] = group
    return group.group_name if dist.get_world_size(group) > 1 else None


def _group(name: str) -> Any:
    return _private.process_group(name) or _groups[name]


def link_to(name: str, backward: bool, key: str = "", is_masked: bool = False) -> tuple[Link, int]:
    """What the core calls to meet the group's ranks, and how many they are."""
    comm = TorchCommunicator(_group(name))
    return Link(comm, key, backward, is_masked), comm.size


@torch.library.custom_op("pynorm::gather", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def gather(
    message: Tensor, name: str, backward: bool, key: str = "", is_masked: bool = False
) -> Tensor:
    """Every rank's counts and two values per channel, a row each, as the kernels exchange them."""
    link, ranks = link_to(name, backward, key, is_masked)
    stays = message.is_cuda and has_cuda_kernels()
    sent = message.detach().to(message.device if stays else "cpu").contiguous()
    return _core.all_gather(link, ranks, sent).to(message.device)


@gather.register_fake
def _gathered_shape(
    message: Tensor, name: str, backward: bool, key: str = "", is_masked: bool = False
) -> Tensor:
    return message.new_empty(dist.get_world_size(_group(name)), len(message))


def as_sum_over_ranks(share: Tensor, total: Tensor, name: str | None) -> Tensor:
    """`total`, which is known to be the sum of every rank's `share`, with that sum's derivatives.

    So the ranks meet only if one is taken, and a graph that just one of them records does no harm.
    Without a name there is one rank.
    """
    return total + (share - share.detach()) if name is None else _Sum.apply(share, total, name, "")


def sum_over_ranks(share: Tensor, name: str, key: str = "second derivative") -> Tensor:
    """With its derivatives. Ranks that come with different keys get an error."""
    return _Sum.apply(share, None, name, key)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(share: Tensor, total: Tensor | None, name: str, key: str) -> Tensor:
        if total is None:
            values = share.detach().double().flatten()
            everyone = gather(torch.nn.functional.pad(values, (1, len(values))), name, True, key)
            total = everyone.sum(0)[1 : 1 + len(values)]
        return total.reshape(share.shape).to(share.dtype, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.group_name = inputs[2]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return sum_over_ranks(gradients[0], ctx.group_name, "gradient of a sum"), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return sum_over_ranks(tangents[0], ctx.group_name, "tangent of a sum")

    @staticmethod
    def vmap(info: Any, dims: Any, share: Tensor, total: Any, name: str, key: str) -> Any:
        def stacked(each: Tensor, dim: int | None) -> Tensor:
            size = info.batch_size
            return each.expand(size, *each.shape) if dim is None else each.movedim(dim, 0)

        total = None if total is None else stacked(total, dims[1])
        return _Sum.apply(stacked(share, dims[0]), total, name, key), 0
