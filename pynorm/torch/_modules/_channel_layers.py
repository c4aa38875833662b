"""Group, instance and batch norm as layers."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils.checkpoint import _StopRecomputationError

from pynorm._binding._results import Activation
from pynorm.torch._channel_norms import batch_norm, group_norm, instance_norm
from pynorm.torch._modules._layer import ActivatedLayer

_PYTORCHS_CONVERSION = nn.SyncBatchNorm.convert_sync_batchnorm.__code__


class _ChannelLayer(ActivatedLayer):
    _options: tuple[str, ...] = ("activation", "negative_slope", "weight_offset", "output_dtype")

    def _running(self) -> tuple[Any, Any]:
        found = self._buffers
        if "running_mean" in found and "running_var" in found:
            return found["running_mean"], found["running_var"]
        return self.running_mean, self.running_var


class GroupNorm(_ChannelLayer, nn.GroupNorm):
    """`torch.nn.GroupNorm`: activation((x - mean) / sqrt(var + eps) * weight + bias + skip).

    The statistics are per sample and group of channels.

    >>> import torch, pynorm.torch
    >>> layer = pynorm.torch.GroupNorm(2, 4, eps=0, activation="relu")
    >>> layer(torch.tensor([[1.0, 3.0, 9.0, 5.0]])).tolist()
    [[0.0, 1.0, 1.0, 0.0]]
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
        negative_slope: float = 0.01,
        weight_offset: float = 0.0,
        output_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **keywords)
        self._set_options(
            activation=activation,
            negative_slope=negative_slope,
            weight_offset=weight_offset,
            output_dtype=output_dtype,
        )

    def forward(self, input: Tensor, skip: Tensor | None = None) -> Tensor:
        weight, bias = self._affine()
        return group_norm(
            input,
            self.num_groups,
            weight,
            bias,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            weight_offset=self.weight_offset,
            skip=skip,
            dtype=self.output_dtype,
        )


class _InstanceLayer(_ChannelLayer, _InstanceNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation = None,
        negative_slope: float = 0.01,
        weight_offset: float = 0.0,
        output_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        options = (eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(num_features, *options, **keywords)
        self._set_options(
            activation=activation,
            negative_slope=negative_slope,
            weight_offset=weight_offset,
            output_dtype=output_dtype,
        )

    def forward(self, input: Tensor, skip: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        (mean, var), (weight, bias) = self._running(), self._affine()
        lacks_batch = input.dim() == self._get_no_batch_dim()
        if lacks_batch:
            input, skip = input.unsqueeze(0), None if skip is None else skip.unsqueeze(0)
        if input.size(1) != self.num_features and (self.affine or mean is None):
            super().forward(input[:0])  # for PyTorch's error or warning, with nothing to compute
        y = instance_norm(
            input,
            mean,
            var,
            weight,
            bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            weight_offset=self.weight_offset,
            skip=skip,
            dtype=self.output_dtype,
        )
        return y.squeeze(0) if lacks_batch else y


class InstanceNorm1d(_InstanceLayer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`: activation((x - mean) / sqrt(var + eps) * weight + bias + skip).

    The statistics are per sample and channel.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm1d(1, eps=0)(torch.tensor([[[1.0, 3.0]]])).tolist()
    [[[-1.0, 1.0]]]
    """


class InstanceNorm2d(_InstanceLayer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`: the formula of `InstanceNorm1d`, for images.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm2d(1, eps=0)(torch.tensor([[[[1.0, 3.0]]]])).tolist()
    [[[[-1.0, 1.0]]]]
    """


class InstanceNorm3d(_InstanceLayer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`: the formula of `InstanceNorm1d`, for volumes.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm3d(1, eps=0)(torch.tensor([[[[[1.0, 3.0]]]]])).tolist()
    [[[[[-1.0, 1.0]]]]]
    """


class BatchLayer(_ChannelLayer, _BatchNorm):
    _options = ("activation", "negative_slope", "output_dtype")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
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
        self._set_options(
            activation=activation, negative_slope=negative_slope, output_dtype=output_dtype
        )

    def forward(self, input: Tensor, skip: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        if self.training and hasattr(self._parameters.get("weight"), "grad_sample"):
            # Opacus knows a batch norm by its exact class, so it has let this one through.
            raise ValueError(
                "weight collects per-sample gradients, as under Opacus, but a batch norm mixes the "
                "samples, so training would not be private. Call pynorm.torch.revert(model), and "
                "then replace its batch norms, as ModuleValidator.fix does"
            )
        if self.training and not self.track_running_stats:
            return self._normalize(input, skip, None, None, True, 0.0)
        mean, var = self._running()
        if not self.training:
            return self._normalize(input, skip, mean, var, mean is None and var is None, 0.0)
        count, momentum = self.num_batches_tracked, self.momentum
        if count is None:
            return self._normalize(input, skip, mean, var, True, momentum or 0.0)
        if momentum is None:  # a plain average of all batches so far
            momentum = 1 / float(count + 1)
        try:
            y = self._normalize(input, skip, mean, var, True, momentum)
        except _StopRecomputationError:  # how checkpointing leaves a layer once it has run again
            count.add_(1)
            raise
        count.add_(1)  # only now, so that a batch that fails is not counted
        return y

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # PyTorch's conversion builds a new layer from the attributes that it knows. It has no hook
        # for subclasses, and this is the one method of theirs that it calls.
        options = {} if is_dynamo_compiling() else self._options_in_use()
        if options and sys._getframe(1).f_code is _PYTORCHS_CONVERSION:
            raise TypeError(
                f"torch.nn.SyncBatchNorm.convert_sync_batchnorm would drop {options} from a "
                f"{type(self).__name__}. Use pynorm.torch.SyncBatchNorm.convert_sync_batchnorm"
            )
        return super().named_children()

    def _normalize(
        self,
        x: Tensor,
        skip: Tensor | None,
        mean: Tensor | None,
        var: Tensor | None,
        training: bool,
        momentum: float,
    ) -> Tensor:
        weight, bias = self._affine()
        return batch_norm(
            x,
            mean,
            var,
            weight,
            bias,
            training,
            momentum,
            self.eps,
            activation=self.activation,
            negative_slope=self.negative_slope,
            skip=skip,
            dtype=self.output_dtype,
        )


class BatchNorm1d(BatchLayer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`: activation((x - mean) / sqrt(var + eps) * weight + bias + skip).

    The statistics are per channel: the batch's in training and the running ones in evaluation.

    >>> import torch, pynorm.torch
    >>> layer = pynorm.torch.BatchNorm1d(1)
    >>> layer(torch.tensor([[10.0], [30.0]])).detach().T, layer.running_mean
    (tensor([[-1.0000,  1.0000]]), tensor([2.]))
    """


class BatchNorm2d(BatchLayer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`: the formula of `BatchNorm1d`, for images.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.BatchNorm2d(1, activation="relu")(torch.tensor([[[[10.0, 30.0]]]])).detach()
    tensor([[[[0.0000, 1.0000]]]])
    """


class BatchNorm3d(BatchLayer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`: the formula of `BatchNorm1d`, for volumes.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.BatchNorm3d(1)(torch.tensor([[[[[10.0, 30.0]]]]])).detach()
    tensor([[[[[-1.0000,  1.0000]]]]])
    """
