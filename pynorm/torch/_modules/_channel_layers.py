"""Group, instance and batch norm as layers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pynorm._binding._results import Activation, Stats
from pynorm.torch import _private
from pynorm.torch._functional._channel_norms import by_groups, instance_norm
from pynorm.torch._functional._general import MEASURE, run_general
from pynorm.torch._modules._layer import ActivatedLayer, Then
from pynorm.torch._norm import Norm
from pynorm.torch._ranks import name_if_shared
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._routes._conventions import batch_norm_format
from pynorm.torch._routes._run import run

_PYTORCHS_CONVERSION = nn.SyncBatchNorm.convert_sync_batchnorm.__code__


class _ChannelLayer(ActivatedLayer):
    _options: tuple[str, ...] = ("activation", "negative_slope", "weight_offset", "output_dtype")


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
        self._set_options(activation, negative_slope, weight_offset, output_dtype)

    def forward(
        self,
        input: Tensor,
        skip: Tensor | None = None,
        *,
        where: Tensor | None = None,
        segments: Tensor | None = None,
        stats: Stats | None = None,
        _then: Then | None = None,
    ) -> Tensor:
        if self._namesake.forward is not self._stock[0] and self._is_plain(
            skip, where, segments, stats
        ):
            return self._namesake.forward(self, input)
        weight, bias = _private.parameters(self)
        activation, slope = _then or (self.activation, self.negative_slope)
        options = (
            self.num_groups,
            self.eps,
            self.weight_offset,
            activation,
            slope,
            self.output_dtype,
        )
        if where is None and segments is None and stats is None:
            return by_groups(input, weight, bias, skip, options)
        return by_groups(input, weight, bias, skip, options, (where, segments, stats))


class _InstanceLayer(_ChannelLayer, _private.InstanceNorm):
    _unbatched_rank: int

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
        self._set_options(activation, negative_slope, weight_offset, output_dtype)

    def forward(
        self,
        input: Tensor,
        skip: Tensor | None = None,
        *,
        where: Tensor | None = None,
        segments: Tensor | None = None,
        stats: Stats | None = None,
        _then: Then | None = None,
    ) -> Tensor:
        if self._namesake.forward is not self._stock[0] and self._is_plain(
            skip, where, segments, stats
        ):
            return self._namesake.forward(self, input)
        if segments is None:
            mean, var = _private.running_statistics(self, input)
        else:  # packed, whatever axes the samples had
            mean, var = self.running_mean, self.running_var
            if input.dim() != 2 or input.size(1) != self.num_features:
                wanted = f"(total, {self.num_features})"
                raise ValueError(f"segments need an input of {wanted}, got {tuple(input.shape)}")
        if lacks_batch := segments is None and input.dim() == self._unbatched_rank:
            input, skip = input.unsqueeze(0), None if skip is None else skip.unsqueeze(0)
        if input.size(1) != self.num_features and (self.affine or mean is None):
            super().forward(input[:0])  # for PyTorch's error or warning, with nothing to compute
        activation, slope = _then or (self.activation, self.negative_slope)
        y = instance_norm(
            input,
            mean,
            var,
            *_private.parameters(self),
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=activation,
            negative_slope=slope,
            weight_offset=self.weight_offset,
            skip=skip,
            where=where,
            segments=segments,
            stats=stats,
            dtype=self.output_dtype,
        )
        return y.squeeze(0) if lacks_batch and stats is not MEASURE else y


class InstanceNorm1d(_InstanceLayer, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`: activation((x - mean) / sqrt(var + eps) * weight + bias + skip).

    The statistics are per sample and channel.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm1d(1, eps=0)(torch.tensor([[[1.0, 3.0]]])).tolist()
    [[[-1.0, 1.0]]]
    """

    _unbatched_rank = 2


class InstanceNorm2d(_InstanceLayer, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`: the formula of `InstanceNorm1d`, for images.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm2d(1, eps=0)(torch.tensor([[[[1.0, 3.0]]]])).tolist()
    [[[[-1.0, 1.0]]]]
    """

    _unbatched_rank = 3


class InstanceNorm3d(_InstanceLayer, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`: the formula of `InstanceNorm1d`, for volumes.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.InstanceNorm3d(1, eps=0)(torch.tensor([[[[[1.0, 3.0]]]]])).tolist()
    [[[[[-1.0, 1.0]]]]]
    """

    _unbatched_rank = 4


class BatchLayer(_ChannelLayer, _private.BatchNorm):
    _options = ("activation", "negative_slope", "output_dtype")
    _synchronizes = False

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
        self._set_options(activation, negative_slope, output_dtype)

    def forward(
        self,
        input: Tensor,
        skip: Tensor | None = None,
        *,
        where: Tensor | None = None,
        stats: Stats | None = None,
        _then: Then | None = None,
    ) -> Tensor:
        if self._namesake.forward is not self._stock[0] and self._is_plain(skip, where, stats):
            return self._namesake.forward(self, input)
        mean, var = _private.running_statistics(self, input)
        weight, bias = _private.parameters(self)
        if self.training and hasattr(weight, "grad_sample"):
            # Opacus knows a batch norm by its exact class, so it has let this one through.
            raise ValueError(
                "weight collects per-sample gradients, as under Opacus, but a batch norm mixes the "
                "samples, so training would not be private. Call pynorm.torch.revert(model), and "
                "then replace its batch norms, as ModuleValidator.fix does"
            )
        if self.training and not self.track_running_stats:
            mean = var = None
        count: Any = None
        training, momentum = mean is None and var is None, 0.0
        if stats is not None:
            training = self.training
        elif self.training and self.track_running_stats:
            count, training, momentum = _private.batch_counter(self), True, self.momentum or 0.0
            if self.momentum is None and count is not None:  # a plain average of all batches so far
                momentum = 1 / float(count + 1)
        group = name_if_shared(self.process_group) if self._synchronizes and self.training else None
        route = forward_route(input, weight, bias, skip, mean, var)
        layout = batch_norm_format(input) if route or group else torch.preserve_format
        activation, slope = _then or (self.activation, self.negative_slope)
        options = 0.0, activation, slope, self.output_dtype
        norm = Norm("batch", self.eps, (1,), layout, *options, 1, training, momentum, group)
        operands = {"skip": skip, "running_mean": mean, "running_var": var}
        try:
            if where is None and stats is None:
                y = run(route, norm, input, weight, bias, operands)
            else:
                y = run_general(norm, input, weight, bias, operands, (where, None, stats))
        except _private.StopRecomputation:
            if count is not None:
                count.add_(1)
            raise
        if count is not None:
            count.add_(1)  # only now, so that a batch that fails is not counted
        return y

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # PyTorch's conversion builds a new layer from the attributes that it knows. It has no hook
        # for subclasses, and this is the one method of theirs that it calls.
        options = {} if is_dynamo_compiling() else self._options_in_use()
        if options and inspect.currentframe().f_back.f_code is _PYTORCHS_CONVERSION:  # type: ignore[union-attr]
            raise TypeError(
                f"torch.nn.SyncBatchNorm.convert_sync_batchnorm would drop {options} from a "
                f"{type(self).__name__}. Use pynorm.torch.SyncBatchNorm.convert_sync_batchnorm"
            )
        return super().named_children()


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
