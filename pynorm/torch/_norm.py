"""An operator with its options, as plain values that can be saved, traced and compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pynorm.distributed._communicator import Link
from pynorm.torch._ranks import link_to

CHANNEL_KINDS = ("group", "instance", "batch")


class Norm(NamedTuple):
    """Options of other operators are ignored. Channels are always on axis 1.

    The binding and the registered operators' schema take the fields in this order.
    """

    kind: str  # "layer", "rms", "l2", "group", "instance" or "batch"
    eps: float
    axes: Sequence[int] = (1,)  # that parameters run along, unless they have more and broadcast
    memory_format: torch.memory_format = torch.preserve_format  # of the results
    weight_offset: float = 0.0
    activation: str | None = None
    num_groups: int = 1
    training: bool = True
    momentum: float = 0.0
    process_group: str | None = None  # by name; makes a batch norm a synchronized one
    dtype: torch.dtype | None = None  # of y, if not x's
    total_dtype: torch.dtype | None = None
    gate_activation: str | None = None  # makes an RMS norm a gated one
    gate_first: bool = False

    def name_of_other(self) -> str:
        """A call may have one more input of x's shape, `other`. This is what it stands for."""
        if self.kind in CHANNEL_KINDS:
            return "skip"
        return "residual" if self.gate_activation is None else "gate"

    def broadcasts(self, parameter: torch.Tensor | None) -> bool:
        return parameter is not None and parameter.dim() > len(self.axes)

    def link(self, backward: bool) -> tuple[Link, int]:
        assert self.process_group is not None
        return link_to(self.process_group, backward)
