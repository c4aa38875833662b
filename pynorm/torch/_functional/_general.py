"""Calls with `where`, `segments` or `stats`. PyTorch cannot judge those, so they are checked here.

`controls` are those three, in that order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pynorm import _core
from pynorm._ops._moments import Moments
from pynorm.torch._norm import CHANNEL_KINDS, Norm, Operands
from pynorm.torch._routes import _general, _kernel, _metadata
from pynorm.torch._routes._checks import (
    check_operands,
    check_options,
    check_tensor,
    statistics_shape,
)
from pynorm.torch._routes._choice import general_route
from pynorm.torch._routes._run import run
from pynorm.torch._tensors import are_plain

# In place of `stats`, it asks for the call's Moments. So each function reads its own arguments.
MEASURE = object()
_RUNNING = ("running_mean", "running_var")


def run_general(
    norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands, controls: Any
) -> Any:
    """y, or with MEASURE the Moments."""
    where, segments, stats = controls
    _check_input(norm, x)
    selectors = {"where": _mask(x, where), "segments": _offsets(x, segments)}
    if norm.kind == "instance" and segments is None and x.dim() < 3:
        raise ValueError(f"input of shape {tuple(x.shape)} has no positions, so it needs segments")
    if stats is MEASURE:
        return _measure(norm, x, selectors)
    if segments is not None and norm.kind == "group":
        weight, bias = (_per_channel(norm, x, each) for each in (weight, bias))
    check_options(norm.activation, norm.negative_slope, norm.weight_offset)
    skip = {"skip": operands.get("skip")}
    check_operands(norm, x, weight, bias, skip)
    running = _running(norm, x, operands, stats is not None)
    given = {} if stats is None else _given(norm, x, segments, stats)
    tracked = None
    if norm.kind == "instance":  # the kernels have running statistics in batch norm alone
        if running and norm.training:
            tracked = list(running.values()), norm.momentum
        elif running:
            given = _for_each_sample(norm, x, segments, running)
        running, norm = {}, norm._replace(training=True, momentum=0.0)
    operands = {n: e for n, e in (skip | running | selectors | given).items() if e is not None}
    for name, each in ({"weight": weight, "bias": bias} | operands).items():
        _check_device(name.replace("given_", "stats."), each, x)
    norm = norm._replace(general=True, frozen="given_rstd" in operands)
    y = run(general_route(x, weight, bias, operands), norm, x, weight, bias, operands)
    if tracked is not None:
        _track(_measure(norm, x, selectors), *tracked)
    return y


def check_dense(x: Any) -> None:
    check_tensor("input", x)
    if x.is_nested or x.layout is not torch.strided or not x.is_floating_point():
        raise TypeError(
            "input must be a dense floating-point tensor to go with where, segments or stats"
        )


def _check_input(norm: Norm, x: Tensor) -> None:
    check_dense(x)
    if not norm.eps >= 0:
        raise ValueError(f"eps must not be negative, got {norm.eps}")
    if norm.kind in CHANNEL_KINDS and x.dim() < 2:
        raise ValueError(f"input must have a batch axis and channels, got {tuple(x.shape)}")
    if norm.kind == "group" and (norm.num_groups <= 0 or x.shape[1] % norm.num_groups != 0):
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels, got {norm.num_groups}")


def _check_device(name: str, value: Tensor | None, x: Tensor) -> None:
    if value is not None and value.device != x.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {x.device}")


def _bare(value: Tensor) -> Tensor:
    return value if is_dynamo_compiling() else _metadata.bare(value)


def _mask(x: Tensor, where: Any) -> Tensor | None:
    if where is None:
        return None
    if isinstance(where, bool):
        return torch.full((), where, dtype=torch.bool, device=x.device)
    check_tensor("where", where)
    if where.dtype is not torch.bool:
        raise TypeError(f"where has dtype {where.dtype}, but must be boolean")
    pairs = zip(reversed(where.shape), reversed(x.shape), strict=False)
    if where.dim() > x.dim() or any(own != 1 and own != length for own, length in pairs):
        raise ValueError(
            f"where has shape {tuple(where.shape)}, but must broadcast against the input's "
            f"{tuple(x.shape)}"
        )
    _check_device("where", where, x)
    return _bare(where)


def _offsets(x: Tensor, segments: Any) -> Tensor | None:
    if segments is None:
        return None
    check_tensor("segments", segments)
    if segments.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"segments has dtype {segments.dtype}, but must be int32 or int64")
    if segments.dim() != 1 or segments.shape[0] == 0:
        raise ValueError(f"segments must be a vector of offsets, got {tuple(segments.shape)}")
    if x.dim() != 2:
        raise ValueError(f"segments need an input of (total, channels), got {tuple(x.shape)}")
    _check_device("segments", segments, x)
    return _bare(segments)


def _per_channel(norm: Norm, x: Tensor, parameter: Any) -> Any:
    is_short = isinstance(parameter, Tensor) and parameter.shape != (x.shape[1],)
    if is_short and parameter.shape == (norm.num_groups,):
        return parameter[:, None].expand(-1, x.shape[1] // norm.num_groups).flatten()
    return parameter


def _running(norm: Norm, x: Tensor, operands: Operands, has_stats: bool) -> dict[str, Any]:
    """The running statistics that the call reads or moves."""
    found: Any = {name: operands.get(name) for name in _RUNNING}
    is_absent = found["running_mean"] is None and found["running_var"] is None
    if has_stats and norm.training and (norm.kind == "batch" or not is_absent):
        flag = "training" if norm.kind == "batch" else "use_input_stats"
        raise ValueError(
            f"stats take the place of the running statistics, so they need {flag}=False, or a "
            "layer in evaluation mode"
        )
    if has_stats or (is_absent and norm.training):
        return {}
    if not 0 <= norm.momentum <= 1:
        raise ValueError(f"momentum must be in [0, 1], got {norm.momentum}")
    for name, each in found.items():
        _check_statistic(name, each, (x.shape[1],))
        if each.requires_grad:
            raise ValueError(f"{name} requires grad, but running statistics have no gradient")
    return found


def _check_statistic(name: str, value: Any, shape: tuple[int, ...]) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")
    if tuple(value.shape) != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but must have {shape}")


def _given(norm: Norm, x: Tensor, segments: Any, stats: Any) -> Operands:
    if not isinstance(stats, (tuple, list)) or len(stats) != 2:
        raise TypeError(
            f"stats must be a Stats(mean, rstd), such as moments(...).stats, got {type(stats)}"
        )
    named = {"mean": stats[0], "rstd": stats[1]}
    if norm.kind not in _core.CENTRED and named.pop("mean") is not None:
        raise ValueError("stats.mean was given, but this operator has none")
    for name, each in named.items():
        _check_statistic(f"stats.{name}", each, statistics_shape(norm, x, segments))
    return {f"given_{name}": _bare(each).detach() for name, each in named.items()}


def _for_each_sample(norm: Norm, x: Tensor, segments: Any, running: Any) -> Operands:
    """Instance norm's running statistics, as given ones."""
    mean, var = (each.to(_general.widest(x)) for each in running.values())
    shape = statistics_shape(norm, x, segments)
    given = {"given_mean": mean, "given_rstd": (var + norm.eps).rsqrt()}
    return {name: each.expand(shape).contiguous() for name, each in given.items()}


def _track(found: Any, running: list[Tensor], momentum: float) -> None:
    """Towards the average of the samples that have a variance in each channel."""
    has_enough = found.count > 1
    samples, unbiased = has_enough.sum(0), found.var * found.count / (found.count - 1)
    batch = [torch.where(has_enough, each, 0.0).sum(0) / samples for each in (found.mean, unbiased)]
    _general.move_running(running, batch, momentum, samples > 0)


def _measure(norm: Norm, x: Tensor, selectors: Operands) -> Moments:
    x = _bare(x).detach()
    axes = () if norm.kind in CHANNEL_KINDS else sorted(a % x.dim() - x.dim() for a in norm.axes)
    norm = Norm(norm.kind, norm.eps, norm.axes, num_groups=norm.num_groups)
    route = general_route(x, None, None, selectors)
    if route is not None and (route is not _kernel or are_plain(x, *selectors.values())):
        count, mean, var = route.moments(norm, x, selectors)
    else:
        selection = _general.Selection(norm, x, selectors)
        mean, squares = selection.moments()
        found = selection.count, mean, squares / selection.divisor(selection.count)
        shape = statistics_shape(norm, x, selectors["segments"])
        count, mean, var = (None if each is None else each.reshape(shape) for each in found)
    name, eps_mode = ("l2_normalize", "max") if norm.kind == "l2" else (f"{norm.kind}_norm", "add")
    return Moments(count, mean, var, (name, float(norm.eps), eps_mode, tuple(axes)))
