"""Layer, RMS and L2 norm as functions with autograd."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, contiguous_format, preserve_format

from pynorm._binding._results import Activation, Axis, GateActivation, Stats
from pynorm.torch._functional._general import check_dense, run_general
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._routes._around import laid_out
from pynorm.torch._routes._checks import check_choice, check_tensor, optional_dtype
from pynorm.torch._routes._choice import forward_route
from pynorm.torch._routes._conventions import default_rms_eps, result_dtype, suggested_format
from pynorm.torch._routes._run import run
from pynorm.torch._routes._stages import GATES, added, widened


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
    where: Tensor | None = None,
    stats: Stats | None = None,
    dtype: Any = None,
) -> Tensor:
    """(input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias, rounded once to `dtype`.

    As `torch.nn.functional.layer_norm`. `normalized_shape` holds the lengths of the last axes, or
    of `axis`, an int or a tuple. A weight or bias with more axes broadcasts against the input. An
    `activation`, as in `pynorm.layer_norm`, comes last. `where` leaves values out, and `stats` are
    used as constants.

    >>> import torch
    >>> from pynorm.torch.functional import layer_norm
    >>> layer_norm(torch.tensor([[1.0, 5.0], [3.0, 1.0]]), [2], eps=0, axis=0)
    tensor([[-1.,  1.],
            [ 1., -1.]])
    """
    options = weight_offset, activation, negative_slope, dtype
    arguments = normalized_shape, weight, bias, eps, axis, options
    if where is None and stats is None:
        return feature_norm("layer", input, arguments, {})
    return general_feature_norm("layer", input, arguments, where, stats)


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
    where: Tensor | None = None,
    stats: Stats | None = None,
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
    options = weight_offset, activation, negative_slope, dtype
    arguments = normalized_shape, weight, bias, eps, axis, options
    if where is None and stats is None:
        return feature_norm("rms", input, arguments, {})
    return general_feature_norm("rms", input, arguments, where, stats)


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
    options = weight_offset, activation, negative_slope, dtype
    arguments = normalized_shape, weight, bias, eps, axis, options
    return add_norm("layer", input, residual, total_dtype, arguments)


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
    options = weight_offset, activation, negative_slope, dtype
    arguments = normalized_shape, weight, bias, eps, axis, options
    return add_norm("rms", input, residual, total_dtype, arguments)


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
    arguments = normalized_shape, weight, None, eps, axis, (weight_offset, None, 0.0, dtype)
    gating = {"gate_activation": activation, "gate_first": gate_first}
    return feature_norm("rms", input, arguments, {"gate": gate}, **gating)


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: Axis = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
    *,
    where: Tensor | None = None,
    stats: Stats | None = None,
    dtype: Any = None,
) -> Tensor:
    """input / max(‖input‖ₚ, eps) over `dim`, as `torch.nn.functional.normalize`.

    The kernels take `p=2` without `out`; other calls are PyTorch's, and cannot have `where` or
    `stats`, which are as in `layer_norm`.

    >>> import torch
    >>> from pynorm.torch.functional import normalize
    >>> normalize(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """
    if out is not None and dtype is not None:
        raise ValueError("dtype cannot be given with out, which has its own")
    route = forward_route(input) if p == 2 and out is None else None
    dtype = result_dtype("linalg_vector_norm", input, dtype) if out is None else None
    if where is not None or stats is not None:
        check_dense(input)
        if p != 2 or out is not None:
            raise ValueError("where and stats need p=2, and cannot be given with out")
        if not (axes := _valid_axes(input, dim)):
            raise ValueError(f"dim must name distinct axes of {tuple(input.shape)}, got {dim}")
        norm = Norm("l2", eps, axes, dtype=dtype)
        return run_general(norm, input, None, None, {}, (where, None, stats))
    # The layout that PyTorch gives a broadcast input's result follows from its own temporaries.
    if route and 0 not in input.stride() and (axes := _valid_axes(input, dim)):
        return run(route, Norm("l2", eps, axes, dtype=dtype), input, None, None, {})
    y = F.normalize(input if dtype is None else widened(input), p, dim, eps, out)  # type: ignore[arg-type]
    return y if dtype is None else y.to(dtype)


def feature_norm(kind: str, x: Tensor, arguments: Any, operands: Operands, **fields: Any) -> Any:
    """Arguments come in tuples, which cost a small call least. `fields` are more of the Norm's."""
    shape, weight, bias, eps, axis, (offset, activation, slope, dtype) = arguments
    route = forward_route(x, weight, bias, *operands.values())
    is_ragged = route is None and type(x) is Tensor and x.is_nested and not operands
    if is_ragged and (kind == "rms" or axis is not None or offset or dtype):
        # nn.TransformerEncoder makes these, which have no shape and few operations.
        samples = [feature_norm(kind, each[None], arguments, {})[0] for each in x.unbind()]
        return torch.nested.as_nested_tensor(samples)
    layout = preserve_format
    axes: Sequence[int]
    if axis is not None:
        axes, shape = _given_axes(x, shape, axis), None
    else:
        count = len(shape) if isinstance(shape, (tuple, list)) else 0
        axes = (-1,) if count <= 1 else tuple(range(-count, 0))
        if route and count == 1:  # slicing a shape takes a tenth of a small call
            route = route if (lengths := x.shape) and lengths[-1] == shape[0] else None
        elif route and not (count and x.shape[-count:] == tuple(shape)):
            route = None  # for PyTorch to judge
        if kind == "layer" or operands:
            layout = contiguous_format
        elif route:
            layout = suggested_format(x)
    if eps is None and kind == "rms":
        eps = default_rms_eps(x)
    dtype = result_dtype("rms_norm" if kind == "rms" else "layer_norm", x, dtype)
    norm = Norm(kind, eps, axes, layout, offset, activation, slope, dtype, **fields)
    return run(route, norm, x, weight, bias, operands, shape)


def general_feature_norm(
    kind: str, x: Tensor, arguments: Any, where: Any, stats: Any, residual: Any = None
) -> Any:
    """`feature_norm` with `where` or `stats`."""
    shape, weight, bias, eps, axis, (offset, activation, slope, dtype) = arguments
    if residual is not None:
        raise ValueError("where and stats cannot be given with a residual; add it beforehand")
    check_dense(x)
    layout = preserve_format
    if axis is None:
        if not (isinstance(shape, (tuple, list)) and x.shape[-len(shape) :] == tuple(shape)):
            raise ValueError(
                f"normalized_shape must hold the last lengths of {tuple(x.shape)}, got {shape}"
            )
        axis = tuple(range(-len(shape), 0))
        layout = contiguous_format if kind == "layer" else suggested_format(x)
    eps = default_rms_eps(x) if eps is None and kind == "rms" else eps
    dtype = result_dtype(f"{kind}_norm", x, dtype)
    norm = Norm(kind, eps, _given_axes(x, shape, axis), layout, offset, activation, slope, dtype)
    return run_general(norm, x, weight, bias, {}, (where, None, stats))


def add_norm(kind: str, x: Tensor, residual: Tensor, total_dtype: Any, arguments: Any) -> Any:
    total_dtype = optional_dtype("total_dtype", total_dtype)
    is_dense = forward_route(x, residual) and not residual.is_nested and residual.layout is x.layout
    if is_dense and residual.shape == x.shape:
        return feature_norm(kind, x, arguments, {"residual": residual}, total_dtype=total_dtype)
    if getattr(residual, "dtype", None) is torch.bool:
        raise TypeError("residual is boolean, but must be a float; pass a mask as where=")
    shape, weight, bias, eps, axis, (*options, dtype) = arguments
    layout = contiguous_format if axis is None else preserve_format
    total = laid_out(added(x, residual, total_dtype), x, layout)
    eps = default_rms_eps(x) if eps is None and kind == "rms" else eps
    dtype = result_dtype(f"{kind}_norm", x, dtype) or (total_dtype and x.dtype)
    return feature_norm(kind, total, (shape, weight, bias, eps, axis, (*options, dtype)), {}), total


def _valid_axes(x: Tensor, axis: Axis | None) -> list[int]:
    """The axes in x's order; none if one is repeated or is not among x's."""
    ndim = x.dim()
    given = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = {each % ndim for each in given if type(each) is int and -ndim <= each < ndim}
    return sorted(axes) if len(axes) == len(given) else []


def _given_axes(x: Tensor, normalized_shape: Sequence[int], axis: Axis) -> list[int]:
    given = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = _valid_axes(x, [operator.index(each) for each in given])  # type: ignore[arg-type]
    if not axes or [x.shape[each] for each in axes] != list(normalized_shape):
        raise ValueError(
            f"axis must name distinct axes whose lengths are normalized_shape, "
            f"{tuple(normalized_shape)}, but is {axis} for an input of shape {tuple(x.shape)}"
        )
    return axes
