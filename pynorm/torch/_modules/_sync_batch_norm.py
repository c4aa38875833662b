"""The batch norm layer whose batch is spread over the ranks of a process group."""

from typing import Any

from torch import Tensor, nn

from pynorm._binding._results import Activation
from pynorm.torch import _private
from pynorm.torch._modules._channel_layers import BatchLayer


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

    _synchronizes = True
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
        super().__init__(num_features, *options, **keywords)
        self._set_options(activation, negative_slope, output_dtype)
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

        for layer in module.modules():
            if isinstance(layer, _private.BatchNorm):
                convert(layer, sync_batch_norm=True, process_group=process_group)
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] == 0:
            raise ValueError(
                f"input must have a batch axis and one channel or more, got {tuple(input.shape)}"
            )
