"""The step from x to x̂, and products with its Jacobian, on the kernels under any transform.

Each is an autograd function with rules for reverse mode, forward mode and vmap, and the rules are
again these functions. `norm` has no stages here, and counts a feature norm's axes from the end.
"""

from typing import Any

import torch
from torch import Tensor

from pynorm._core import CENTRED
from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, Norm
from pynorm.torch._routes import _formula, _kernel, _second_order
from pynorm.torch._tensors import are_plain, has_kernels


def standardize(norm: Norm, x: Tensor, running_mean: Any, running_var: Any) -> Tensor:
    """x̂, from its own statistics, which any running ones move towards."""
    return _Standardize.apply(x, running_mean, running_var, norm)[0]


def jacobian_times(norm: Norm, values: Tensor, stats: Tensor, x: Tensor) -> Tensor:
    """The Jacobian is symmetric, so this is both a backward pass and a tangent."""
    if not _private.is_differentiated() and are_plain(x):
        return _Product.forward(values, stats, x, norm)
    # What is_grads_batched=True hands us has no storage, and hides its graph from a function.
    is_seen = _private.is_under_functorch() or _private.has_storage(values)
    if is_seen and _private.takes_functions():
        return _Product.apply(values, stats, x, norm)
    return _formula.backward(norm, values, stats, x, None, None, {}, ["dx"], None)["dx"]


class _Standardize(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, running_mean: Any, running_var: Any, norm: Norm) -> Any:
        running = {"running_mean": running_mean, "running_var": running_var}
        return _kernel.forward(norm, x, None, None, running if norm.kind == "batch" else {})

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.norm = inputs[-1]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1], inputs[0])
        ctx.save_for_forward(output[1], inputs[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return jacobian_times(ctx.norm, gradients[0], *ctx.saved_tensors), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        with _private.outer_forward_mode(ctx.saved_tensors) as saved:
            return jacobian_times(ctx.norm, tangents[0], *saved), None

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, *others: Any) -> Any:
        *running, norm = others
        given = [(e, dim) for e, dim in zip(running, dims[1:3], strict=True) if e is not None]
        if any(dim is None for _, dim in given):
            raise RuntimeError(
                "under vmap, each example would move running_mean and running_var, but they are "
                "not batched. Batch them too, or use track_running_stats=False or evaluation mode"
            )
        examples = _Examples(norm, info.batch_size, x, dims[0])
        rows = [each.movedim(dim, 0) for each, dim in given]
        dense = [each.contiguous() for each in rows]
        flat = [each.view(-1) for each in dense] or running
        y, stats = _Standardize.apply(examples.joined(x, dims[0]), *flat, examples.norm)
        for each, moved in zip(rows, dense, strict=True):
            if moved is not each:
                each.copy_(moved)
        return (examples.apart(y), examples.stats_apart(stats)), (0, 0)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, stats: Tensor, x: Tensor, norm: Norm) -> Tensor:
        is_hidden = torch.compiler.is_dynamo_compiling() or _private.is_watched()
        is_readable = not is_hidden and are_plain(values, stats, x) and has_kernels(x.device)
        route: Any = _kernel if is_readable else _formula
        return route.backward(norm, values, stats, x, None, None, {}, ["dx"], None)["dx"]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        *tensors, ctx.norm = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        found = _derivatives(ctx.norm, gradients[0], *ctx.saved_tensors)
        return found["dy"], None, found["x"], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with _private.outer_forward_mode(ctx.saved_tensors) as (values, stats, x):
            of_x = _derivatives(ctx.norm, tangents[2], values, stats, x)["x"]
            of_values = jacobian_times(ctx.norm, tangents[0], stats, x)
            return of_values if of_x is None else of_values + of_x

    @staticmethod
    def vmap(info: Any, dims: Any, values: Tensor, stats: Tensor, x: Tensor, norm: Norm) -> Any:
        examples = _Examples(norm, info.batch_size, x, dims[2])
        values, x = examples.joined(values, dims[0]), examples.joined(x, dims[2])
        found = jacobian_times(examples.norm, values, examples.stats_joined(stats, dims[1]), x)
        return examples.apart(found), 0


def _derivatives(norm: Norm, direction: Tensor, values: Tensor, stats: Tensor, x: Tensor) -> Any:
    inputs = {"dy": values, "x": x}
    return _second_order.derivatives(norm, stats, inputs, {"x": direction}, jacobian_times)


class _Examples:
    """Makes one call of vmap's examples, as further rows, samples or, in batch norm, channels.

    Either way, each example's statistics lie together.
    """

    def __init__(self, norm: Norm, size: int, x: Tensor, dim: int | None) -> None:
        self._size, self._axis = size, int(norm.kind == "batch")
        self._shape, self._rows = self._stacked(x, dim).shape, 1 + (norm.kind in CENTRED)
        keeps_layout = norm.memory_format is torch.preserve_format
        self.norm = norm if keeps_layout else norm._replace(memory_format=torch.contiguous_format)

    def _stacked(self, each: Tensor, dim: int | None) -> Tensor:
        return each.expand(self._size, *each.shape) if dim is None else each.movedim(dim, 0)

    def joined(self, each: Tensor, dim: int | None) -> Tensor:
        each, axis = self._stacked(each, dim), self._axis
        is_per_channel = self.norm.kind in CHANNEL_KINDS
        return each.movedim(0, axis).flatten(axis, axis + 1) if is_per_channel else each

    def apart(self, each: Tensor) -> Tensor:
        if self.norm.kind not in CHANNEL_KINDS:
            return each
        axis = self._axis
        return each.unflatten(axis, (self._size, self._shape[1 + axis])).movedim(axis, 0)

    def stats_joined(self, stats: Tensor, dim: int | None) -> Tensor:
        stats = self._stacked(stats, dim)
        stats = stats.reshape(self._size, self._rows, stats.shape[1] // self._rows)
        return stats.transpose(0, 1).contiguous().view(-1)

    def stats_apart(self, stats: Tensor) -> Tensor:
        count = len(stats) // (self._rows * max(self._size, 1))
        return stats.view(self._rows, self._size, count).transpose(0, 1).flatten(1)
