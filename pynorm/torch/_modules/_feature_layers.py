"""Layer and RMS norm as layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pynorm._binding._results import Activation, Axis, GateActivation
from pynorm.torch._checks import check_choice
from pynorm.torch._feature_norms import (
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)
from pynorm.torch._formula import GATES
from pynorm.torch._modules._layer import ActivatedLayer, Layer


class LayerNorm(ActivatedLayer, nn.LayerNorm):
    """`torch.nn.LayerNorm`: (x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias.

    The statistics are over the last axes, or over `axis`: 1 for the channels of an image. The
    weight starts at 1 - weight_offset. An `activation` comes last. Given a residual, this is
    `functional.add_layer_norm`.

    >>> import torch, pynorm.torch
    >>> pynorm.torch.LayerNorm(2, eps=0)(torch.tensor([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """

    _options = (
        "axis",
        "weight_offset",
        "activation",
        "negative_slope",
        "output_dtype",
        "total_dtype",
    )
    axis: Axis | None = None
    total_dtype: torch.dtype | None = None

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
        self._set_options(
            axis=axis,
            weight_offset=weight_offset,
            activation=activation,
            negative_slope=negative_slope,
            output_dtype=output_dtype,
            total_dtype=total_dtype,
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        (weight, bias), shape, eps = self._affine(), self.normalized_shape, self.eps
        axis, offset, dtype = self.axis, self.weight_offset, self.output_dtype
        activation, slope = self.activation, self.negative_slope
        if residual is None:
            return layer_norm(
                input,
                shape,
                weight,
                bias,
                eps,
                axis=axis,
                weight_offset=offset,
                activation=activation,
                negative_slope=slope,
                dtype=dtype,
            )
        keywords: Any = {"axis": axis, "weight_offset": offset, "dtype": dtype}
        keywords |= {"activation": activation, "negative_slope": slope}
        return add_layer_norm(
            input, residual, shape, weight, bias, eps, total_dtype=self.total_dtype, **keywords
        )


class RMSNorm(ActivatedLayer, nn.RMSNorm):
    """`torch.nn.RMSNorm`: x / sqrt(mean(x²) + eps) * (weight + weight_offset), perhaps with a bias.

    The other keywords and the residual are as in `LayerNorm`.

    >>> import torch, pynorm.torch
    >>> layer = pynorm.torch.RMSNorm(2, eps=0, weight_offset=1)
    >>> layer.weight.tolist(), layer(torch.tensor([-3.0, 3.0])).tolist()
    ([0.0, 0.0], [-1.0, 1.0])
    """

    _options = (*LayerNorm._options, "has_bias")
    axis: Axis | None = None
    total_dtype: torch.dtype | None = None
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
        if bias and elementwise_affine:
            self.bias, self.has_bias = nn.Parameter(torch.zeros_like(self.weight)), True
        self._set_options(
            axis=axis,
            weight_offset=weight_offset,
            activation=activation,
            negative_slope=negative_slope,
            output_dtype=output_dtype,
            total_dtype=total_dtype,
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.has_bias:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        weight = self._parameters["weight"] if "weight" in self._parameters else self.weight  # noqa: SIM401
        bias, shape, eps = self.bias if self.has_bias else None, self.normalized_shape, self.eps
        axis, offset, dtype = self.axis, self.weight_offset, self.output_dtype
        activation, slope = self.activation, self.negative_slope
        if residual is None:
            return rms_norm(
                x,
                shape,
                weight,
                eps,
                axis=axis,
                weight_offset=offset,
                activation=activation,
                negative_slope=slope,
                bias=bias,
                dtype=dtype,
            )
        keywords: Any = {"axis": axis, "weight_offset": offset, "bias": bias, "dtype": dtype}
        keywords |= {"activation": activation, "negative_slope": slope}
        return add_rms_norm(
            x, residual, shape, weight, eps, total_dtype=self.total_dtype, **keywords
        )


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
        self.activation, self.gate_first = activation, gate_first
        self._set_options(axis=axis, weight_offset=weight_offset, output_dtype=output_dtype)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:  # type: ignore[override]
        return gated_rms_norm(
            x,
            gate,
            self.normalized_shape,
            self.weight,
            self.eps,
            axis=self.axis,
            weight_offset=self.weight_offset,
            activation=self.activation,
            gate_first=self.gate_first,
            dtype=self.output_dtype,
        )
