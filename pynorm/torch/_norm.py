"""An operator with its options, as plain values that can be saved, traced and compiled."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pynorm.distributed._communicator import Link
from pynorm.torch._ranks import link_to

CHANNEL_KINDS = ("group", "instance", "batch")

# A call's inputs besides x, weight and bias, by their names in the core's table: residual, skip,
# gate, running_mean, running_var, fixed_scale, given_mean and given_rstd, or backward dtotal, skip
# and gate; and either way the SELECTORS. None is as good as absent.
Operands: TypeAlias = dict[str, Tensor | None]
SELECTORS = ("where", "segments")


class Norm(NamedTuple):
    """The core refuses a stage that the operator lacks. Channels are always on axis 1.

    The fields that every call sets come first, since keywords cost a small call a tenth more.
    """

    kind: str  # "layer", "rms", "l2", "group", "instance" or "batch"
    eps: float
    axes: Sequence[int] = (1,)  # that parameters run along, unless they have more and broadcast
    memory_format: torch.memory_format = torch.preserve_format  # of the results
    weight_offset: float = 0.0
    activation: str | None = None
    negative_slope: float = 0.01
    dtype: torch.dtype | None = None  # of y, if not x's
    num_groups: int = 1
    training: bool = True
    momentum: float = 0.0
    process_group: str | None = None  # by name; makes a batch norm a synchronized one
    total_dtype: torch.dtype | None = None
    gate_activation: str | None = None  # makes an RMS norm a gated one
    gate_first: bool = False
    quantizes: bool = False
    block: int | None = None
    general: bool = False  # it has selectors or given statistics, which only some routes know
    frozen: bool = False  # it has the latter

    def bare(self, ndim: int) -> "Norm":
        """Without any stage. A feature norm's axes count from the last of x's `ndim`."""
        axes = self.axes if self.kind in CHANNEL_KINDS else [a % ndim - ndim for a in self.axes]
        kept = "memory_format", "num_groups", "training", "momentum", "process_group"
        return Norm(self.kind, self.eps, axes, **{name: getattr(self, name) for name in kept})

    def broadcasts(self, parameter: Tensor | None) -> bool:
        return parameter is not None and parameter.dim() > len(self.axes)

    def is_full_size(self, parameter: Tensor, x: Tensor) -> bool:
        return self.broadcasts(parameter) and parameter.numel() == x.numel()

    def link(self, backward: bool) -> tuple[Link, int]:
        assert self.process_group is not None
        return link_to(self.process_group, backward, is_masked=self.general)
