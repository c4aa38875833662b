"""Layer and RMS norm as layers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pynorm._binding._results import Activation, Axis, GateActivation, Stats
from pynorm.torch import _private
from pynorm.torch._functional._feature_norms import (
    add_norm,
    feature_norm,
    gated_rms_norm,
    general_feature_norm,
)
from pynorm.torch._modules._layer import ActivatedLayer, Layer, Then
from pynorm.torch._routes._checks import check_choice
from pynorm.torch._routes._stages import GATES


def _idle_hook(layer: nn.Module, arguments: Any) -> None:
    """In inference, nn.TransformerEncoderLayer skips the forward of a norm that has no hook."""


class _FeatureLayer(ActivatedLayer):
    """It has a hook while it uses an option of ours. Pickles do not hold that hook."""

    _options: tuple[str, ...] = ("activation", "negative_slope", "axis", "weight_offset")
    _options += ("output_dtype", "total_dtype")
    axis: Axis | None = None
    total_dtype: torch.dtype | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in getattr(self, "_options", ()):  # not once __class__ has been set
            self._update_hook()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._update_hook()

    def __getstate__(self) -> dict[str, Any]:
        hooks = _private.pre_hooks(state := super().__getstate__())
        state = {key: copy.copy(each) if each is hooks else each for key, each in state.items()}
        _private.pre_hooks(state).pop(_private.IDLE_HOOK, None)
        return state

    def _update_hook(self) -> None:
        hooks = _private.pre_hooks(vars(self))
        hooks.pop(_private.IDLE_HOOK, None)
        if self._options_in_use():
            hooks[_private.IDLE_HOOK] = _idle_hook


class LayerNorm(_FeatureLayer, nn.LayerNorm):
    """`torch.nn.LayerNorm`: (x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias.

    The statistics are over the last axes, or over `axis`: 1 for the channels of an image. The
    weight starts at 1 - weight_offset. An `activation` comes last. Given a residual, this is
    `functional.add_layer_norm`. Without one, a call takes `where` and `stats`.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.LayerNorm(2, eps=0)(torch.tensor([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        axis: Axis | None = None,
        weight_offset: float = 0.0,
        activation: Activation = None,
        negative_slope: float = 0.01,
        output_dtype: Any = None,
        total_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype, **keywords)  # type: ignore[arg-type]
        options = axis, weight_offset, output_dtype, total_dtype
        self._set_options(activation, negative_slope, *options)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        *,
        where: Tensor | None = None,
        stats: Stats | None = None,
        _then: Then | None = None,
    ) -> Any:
        if self._namesake.forward is not self._stock[0] and self._is_plain(residual, where, stats):
            return self._namesake.forward(self, input)
        activation, slope = _then or (self.activation, self.negative_slope)
        options = self.weight_offset, activation, slope, self.output_dtype
        weight, bias = _private.parameters(self)
        arguments = self.normalized_shape, weight, bias, self.eps, self.axis, options
        if where is not None or stats is not None:
            return general_feature_norm("layer", input, arguments, where, stats, residual)
        if residual is None:
            return feature_norm("layer", input, arguments, {})
        return add_norm("layer", input, residual, self.total_dtype, arguments)


class RMSNorm(_FeatureLayer, nn.RMSNorm):
    """`torch.nn.RMSNorm`: x / sqrt(mean(x²) + eps) * (weight + weight_offset), perhaps with a bias.

    The other keywords and the residual are as in `LayerNorm`.

    >>> import torch, pynorm.torch
    >>> layer = pynorm.torch.RMSNorm(2, eps=0, weight_offset=1)
    >>> layer.weight.tolist(), layer(torch.tensor([-3.0, 3.0])).tolist()
    ([0.0, 0.0], [-1.0, 1.0])
    """

    _options = (*_FeatureLayer._options, "has_bias")
    has_bias = False  # a default for `bias` itself would hide the parameter

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        axis: Axis | None = None,
        weight_offset: float = 0.0,
        bias: bool = False,
        activation: Activation = None,
        negative_slope: float = 0.01,
        output_dtype: Any = None,
        total_dtype: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype, **keywords)  # type: ignore[arg-type]
        if has_bias := bool(bias and elementwise_affine):
            self.bias = nn.Parameter(torch.zeros_like(self.weight))
        options = axis, weight_offset, output_dtype, total_dtype, has_bias
        self._set_options(activation, negative_slope, *options)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.has_bias:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        where: Tensor | None = None,
        stats: Stats | None = None,
        _then: Then | None = None,
    ) -> Any:
        if self._namesake.forward is not self._stock[0] and self._is_plain(residual, where, stats):
            return self._namesake.forward(self, x)
        weight, bias = _private.parameters(self, "weight", "bias" if self.has_bias else "weight")
        activation, slope = _then or (self.activation, self.negative_slope)
        options = self.weight_offset, activation, slope, self.output_dtype
        bias = bias if self.has_bias else None
        arguments = self.normalized_shape, weight, bias, self.eps, self.axis, options
        if where is not None or stats is not None:
            return general_feature_norm("rms", x, arguments, where, stats, residual)
        if residual is None:
            return feature_norm("rms", x, arguments, {})
        return add_norm("rms", x, residual, self.total_dtype, arguments)


class GatedRMSNorm(Layer, nn.RMSNorm):
    """`RMSNorm` of x, times activation(gate); or with `gate_first`, of x * activation(gate).

    >>> import torch, pynorm.torch
    >>> layer = pynorm.torch.GatedRMSNorm(2, eps=0, activation="sigmoid")
    >>> layer(torch.tensor([-3.0, 3.0]), torch.zeros(2)).tolist()
    [-0.5, 0.5]
    """

    _options = ("axis", "weight_offset", "activation", "gate_first", "output_dtype")
    axis: Axis | None = None
    activation: GateActivation = "silu"
    gate_first = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        axis: Axis | None = None,
        weight_offset: float = 0.0,
        activation: GateActivation = "silu",
        gate_first: bool = False,
        output_dtype: Any = None,
    ) -> None:
        check_choice("activation", activation, GATES)
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        self._set_options(axis, weight_offset, activation, gate_first, output_dtype)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        keywords = {name: getattr(self, name) for name in self._options[:-1]}
        arguments = self.normalized_shape, self.weight, self.eps
        return gated_rms_norm(x, gate, *arguments, **keywords, dtype=self.output_dtype)
