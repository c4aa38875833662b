"""The batch norm layer whose batch is spread over the ranks of a process group."""

from typing import Any

from torch import Tensor, nn

from pynorm._binding._results import Activation
from pynorm.torch import _formula
from pynorm.torch._checks import check_operands
from pynorm.torch._conventions import batch_norm_format
from pynorm.torch._dispatch import run
from pynorm.torch._modules import BatchLayer
from pynorm.torch._norm import Norm
from pynorm.torch._ranks import name_if_shared
from pynorm.torch._route import forward_route


# Not derived from nn.SyncBatchNorm: DistributedDataParallel refuses any instance of that on a CPU.
class SyncBatchNorm(BatchLayer):
    """`torch.nn.SyncBatchNorm`, on CPUs too: `BatchNorm1d`'s formula, with any number of axes.

    In training the statistics are over the samples of all ranks of `process_group`, the default
    group unless given. Ranks may hold any number of samples, or none. In evaluation, and where
    there is one process only, this is a plain batch norm.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.SyncBatchNorm(1)(torch.tensor([[10.0], [30.0]])).detach().T
    tensor([[-1.0000,  1.0000]])
    """

    _reverts_to = "SyncBatchNorm"  # in torch.nn; convert() notes here what a layer was

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
        negative_slope: float = 0.01,
        output_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        options = (eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(
            num_features,
            *options,
            activation=activation,
            negative_slope=negative_slope,
            output_dtype=output_dtype,
            **keywords,
        )
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """`convert(module, sync_batch_norm=True)` for the batch norm layers alone.

        >>> import torch, pynorm.torch
        >>> layer = pynorm.torch.SyncBatchNorm.convert_sync_batchnorm(torch.nn.BatchNorm2d(3))
        >>> type(layer).__name__
        'SyncBatchNorm'
        """
        from pynorm.torch import convert

        batch_norms = nn.modules.batchnorm._BatchNorm
        for layer in module.modules():
            if isinstance(layer, batch_norms):
                convert(layer, sync_batch_norm=True, process_group=process_group)
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] == 0:
            raise ValueError(
                f"input must have a batch axis and one channel or more, got {tuple(input.shape)}"
            )

    def _normalize(
        self,
        x: Tensor,
        skip: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        training: bool,
        momentum: float,
    ) -> Tensor:
        group = name_if_shared(self.process_group) if self.training else None
        if group is None:
            return super()._normalize(x, skip, mean, var, training, momentum)
        (weight, bias), layout = self._affine(), batch_norm_format(x)
        norm = Norm(
            "batch",
            self.eps,
            (1,),
            layout,
            activation=self.activation,
            negative_slope=self.negative_slope,
            momentum=momentum,
            process_group=group,
            dtype=self.output_dtype,
        )
        operands = {"skip": skip, "running_mean": mean, "running_var": var}
        route = forward_route(x, weight, bias, *operands.values())
        if route and (y := run(route, norm, x, weight, bias, **operands)) is not None:
            return y
        check_operands(norm, x, weight, bias, {"skip": skip})
        return run(_formula, norm, x, weight, bias, **operands)
