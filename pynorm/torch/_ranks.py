"""Process groups by name, which is how a compiled graph can refer to one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pynorm.distributed import TorchCommunicator


def name_if_shared(group: Any) -> str | None:
    """The name of the group, or of the default one; None if there is no other rank to meet."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if group is None else group
    return group.group_name if dist.get_world_size(group) > 1 else None


def _group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def communicator(name: str) -> TorchCommunicator:
    return TorchCommunicator(_group(name))


def sum_over_ranks(x: Tensor, name: str) -> Tensor:
    """An all-reduce that differentiates to any order."""
    return _SumOverRanks.apply(x, name)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.group_name = name
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_group(name))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient, ctx.group_name), None
