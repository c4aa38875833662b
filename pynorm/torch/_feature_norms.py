"""Layer, RMS and L2 norm as functions with autograd."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, contiguous_format, preserve_format

from pynorm._binding._results import Activation, Axis, GateActivation
from pynorm.torch._checks import check_choice, check_tensor, optional_dtype
from pynorm.torch._composite import compose, laid_out
from pynorm.torch._conventions import default_rms_eps, result_dtype, suggested_format
from pynorm.torch._dispatch import run
from pynorm.torch._formula import GATES
from pynorm.torch._norm import Norm
from pynorm.torch._route import forward_route


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: Axis | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: Any = None,
) -> Tensor:
    """(input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias, rounded once to `dtype`.

    As `torch.nn.functional.layer_norm`. `normalized_shape` holds the lengths of the last axes, or
    of `axis`, an int or a tuple. A weight or bias with more axes broadcasts against the input. An
    `activation`, as in `pynorm.layer_norm`, comes last.

    >>> import torch
    >>> from pynorm.torch.functional import layer_norm
    >>> layer_norm(torch.tensor([[1.0, 5.0], [3.0, 1.0]]), [2], eps=0, axis=0)
    tensor([[-1.,  1.],
            [ 1., -1.]])
    """
    route = forward_route(input, weight, bias)
    axes = _axes(input, normalized_shape, axis) if route else ()
    layout = contiguous_format if axis is None else preserve_format
    dtype = result_dtype("layer_norm", input, dtype)
    norm = Norm(
        "layer",
        eps,
        axes,
        layout,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
    )
    if route and axes and (y := run(route, norm, input, weight, bias)) is not None:
        return y
    return _in_pytorch(norm, input, normalized_shape, axis, weight, bias)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    axis: Axis | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """input / sqrt(mean(input²) + eps) * (weight + weight_offset) + bias.

    As `torch.nn.functional.rms_norm`, with the keywords of `layer_norm`. The default `eps` is the
    machine epsilon of float32, or of float64 for such an input. No weight means a scale of 1.

    >>> import torch
    >>> from pynorm.torch.functional import rms_norm
    >>> rms_norm(torch.tensor([1.0, 7.0]), [2], torch.tensor([0.0, 1.0]), weight_offset=1)
    tensor([0.2000, 2.8000])
    """
    route = forward_route(input, weight, bias)
    axes = _axes(input, normalized_shape, axis) if route else ()
    layout = suggested_format(input) if axes and axis is None else preserve_format
    eps = default_rms_eps(input) if eps is None else eps
    dtype = result_dtype("rms_norm", input, dtype)
    norm = Norm(
        "rms",
        eps,
        axes,
        layout,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=dtype,
    )
    if route and axes and (y := run(route, norm, input, weight, bias)) is not None:
        return y
    return _in_pytorch(norm, input, normalized_shape, axis, weight, bias)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    axis: Axis | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    dtype: Any = None,
    total_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(total, ...)` and total = input + residual, in one pass.

    Both have the input's dtype, unless `dtype` or `total_dtype` gives them another.

    >>> import torch
    >>> from pynorm.torch.functional import add_layer_norm
    >>> add_layer_norm(torch.tensor([1.0, 1.0]), torch.tensor([0.0, 2.0]), [2], eps=0)
    (tensor([-1.,  1.]), tensor([1., 3.]))
    """
    norm = Norm(
        "layer",
        eps,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=result_dtype("layer_norm", input, dtype),
        total_dtype=optional_dtype("total_dtype", total_dtype),
    )
    return _add_norm(norm, input, residual, normalized_shape, axis, weight, bias)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    axis: Axis | None = None,
    weight_offset: float = 0.0,
    activation: Activation = None,
    negative_slope: float = 0.01,
    bias: Tensor | None = None,
    dtype: Any = None,
    total_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(total, ...)` and total = input + residual, in one pass, as in `add_layer_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import add_rms_norm
    >>> add_rms_norm(torch.tensor([1.0, 3.0]), torch.tensor([0.0, 4.0]), [2])
    (tensor([0.2000, 1.4000]), tensor([1., 7.]))
    """
    eps = default_rms_eps(input) if eps is None else eps
    norm = Norm(
        "rms",
        eps,
        weight_offset=weight_offset,
        activation=activation,
        negative_slope=negative_slope,
        dtype=result_dtype("rms_norm", input, dtype),
        total_dtype=optional_dtype("total_dtype", total_dtype),
    )
    return _add_norm(norm, input, residual, normalized_shape, axis, weight, bias)


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    axis: Axis | None = None,
    weight_offset: float = 0.0,
    activation: GateActivation = "silu",
    gate_first: bool = False,
    dtype: Any = None,
) -> Tensor:
    """`rms_norm(input, ...)` * activation(gate), or with `gate_first` the norm of that product.

    `gate` has the input's shape. `activation` is as in `pynorm.gated_rms_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import gated_rms_norm
    >>> gated_rms_norm(torch.tensor([1.0, 7.0]), torch.zeros(2), [2], activation="sigmoid")
    tensor([0.1000, 0.7000])
    """
    check_tensor("gate", gate)
    check_choice("activation", activation, GATES)
    route = forward_route(input, weight, gate)
    axes = _axes(input, normalized_shape, axis) if route else ()
    norm = Norm(
        "rms",
        default_rms_eps(input) if eps is None else eps,
        axes,
        contiguous_format if axis is None else preserve_format,
        weight_offset=weight_offset,
        dtype=result_dtype("rms_norm", input, dtype),
        gate_activation=activation,
        gate_first=gate_first,
    )
    if route and axes and (y := run(route, norm, input, weight, gate=gate)) is not None:
        return y
    return _in_pytorch(norm, input, normalized_shape, axis, weight, None, gate)


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: Axis = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """input / max(‖input‖ₚ, eps) over `dim`, as `torch.nn.functional.normalize`.

    The kernels take `p=2` without `out`; other calls are PyTorch's.

    >>> import torch
    >>> from pynorm.torch.functional import normalize
    >>> normalize(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    if out is not None and dtype is not None:
        raise ValueError("dtype cannot be given with out, which has its own")
    route = forward_route(input) if p == 2 and out is None else None
    # The layout that PyTorch gives a broadcast input's result follows from its own temporaries.
    axes = _valid_axes(input, dim) if route and 0 not in input.stride() else ()
    dtype = result_dtype("linalg_vector_norm", input, dtype) if out is None else None
    norm = Norm("l2", eps, axes, dtype=dtype)
    if route and axes and (y := run(route, norm, input)) is not None:
        return y
    return compose(lambda x, *_: F.normalize(x, p, dim, eps, out), norm, input)  # type: ignore[arg-type]


def added(x: Tensor, residual: Tensor, total_dtype: torch.dtype | None = None) -> Tensor:
    """The total in PyTorch's operations, rounded once."""
    if total_dtype is None:
        return (x + residual).to(x.dtype)
    return (x.to(torch.promote_types(x.dtype, total_dtype)) + residual).to(total_dtype)


def _add_norm(
    norm: Norm,
    x: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    axis: Axis | None,
    weight: Tensor | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    route = forward_route(x, residual, weight, bias)
    layout = contiguous_format if axis is None else preserve_format
    if route and _are_alike(x, residual) and (axes := _axes(x, normalized_shape, axis)):
        norm = norm._replace(axes=axes, memory_format=layout)
        if (results := run(route, norm, x, weight, bias, residual=residual)) is not None:
            return results
    total = laid_out(added(x, residual, norm.total_dtype), x, layout)
    function = layer_norm if norm.kind == "layer" else rms_norm
    y = function(
        total,
        normalized_shape,
        weight,
        bias=bias,
        eps=norm.eps,
        axis=axis,
        weight_offset=norm.weight_offset,
        activation=norm.activation,  # type: ignore[arg-type]
        negative_slope=norm.negative_slope,
        dtype=norm.dtype or (None if norm.total_dtype is None else x.dtype),
    )
    return y, total


def _are_alike(x: Tensor, residual: Tensor | None) -> bool:
    """Not where the sum broadcasts."""
    if residual is None or residual.is_nested or residual.layout is not x.layout:
        return False
    return x.shape == residual.shape


def _valid_axes(x: Tensor, axis: Axis | None) -> list[int]:
    """The axes in x's order; none if one is repeated or is not among x's."""
    ndim = x.dim()
    given = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = {each % ndim for each in given if type(each) is int and -ndim <= each < ndim}
    return sorted(axes) if len(axes) == len(given) else []


def _axes(x: Tensor, normalized_shape: Sequence[int], axis: Axis | None) -> Sequence[int]:
    """The normalized axes; none if PyTorch should judge `normalized_shape`."""
    shape = x.shape
    if axis is not None:
        given = axis if isinstance(axis, (tuple, list)) else [axis]
        axes = _valid_axes(x, [operator.index(each) for each in given])  # type: ignore[arg-type]
        if not axes or [shape[each] for each in axes] != list(normalized_shape):
            raise ValueError(
                f"axis must name distinct axes whose lengths are normalized_shape, "
                f"{tuple(normalized_shape)}, but is {axis} for an input of shape {tuple(shape)}"
            )
        return axes
    if not isinstance(normalized_shape, (tuple, list)):
        return ()
    count = len(normalized_shape)
    if count == 1:  # slicing a shape takes a tenth of a small call
        return (-1,) if shape and shape[-1] == normalized_shape[0] else ()
    return tuple(range(-count, 0)) if shape[-count:] == tuple(normalized_shape) else ()


def _in_pytorch(
    norm: Norm,
    x: Tensor,
    normalized_shape: Sequence[int],
    axis: Axis | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None = None,
) -> Tensor:
    def on_last_axes(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if norm.kind == "layer":
            return F.layer_norm(x, normalized_shape, weight, bias, norm.eps)
        return F.rms_norm(x, normalized_shape, weight, norm.eps)

    if axis is None:
        count = len(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else 1
        last = tuple(range(-count, 0))
        return compose(on_last_axes, norm._replace(axes=last), x, weight, bias, gate=gate)
    axes = tuple(_axes(x, normalized_shape, axis))
    last = tuple(range(-len(axes), 0))

    def on_axes(x: Tensor, *parameters: Tensor | None) -> Tensor:
        return on_last_axes(x.movedim(axes, last), *parameters).movedim(last, axes)

    y = compose(on_axes, norm._replace(axes=axes), x, weight, bias, gate=gate)
    return laid_out(y, x, preserve_format)
