"""The formula of calls with `where`, `segments` or given statistics, which PyTorch's norms lack.

As `_formula`, it saves what the kernels save and sends what they send. As the general kernels, it
computes in float64. Values that do not count are selected away, since they may be NaN.
"""

from typing import Any

import torch
from torch import Tensor

from pynorm._core import CENTRED
from pynorm.torch import _private
from pynorm.torch._norm import Norm, Operands
from pynorm.torch._ranks import as_sum_over_ranks, gather, sum_over_ranks
from pynorm.torch._routes import _formula, _stages
from pynorm.torch._routes._around import laid_out
from pynorm.torch._tensors import are_plain, expect_memory


def widest(x: Tensor) -> torch.dtype:
    """Other devices may lack float64."""
    return torch.float64 if x.device.type in ("cpu", "cuda", "meta") else torch.float32


class Selection:
    """Which of x's values each statistic takes."""

    def __init__(self, norm: Norm, x: Tensor, operands: Operands) -> None:
        self._norm, self._channels = norm, x.shape[1:2]
        self._where, self._segments = operands.get("where"), operands.get("segments")
        self.dtype = widest(x)
        if self._segments is not None:
            self._samples, self._is_valid = _samples_of_rows(self._segments, x.shape[0])
        self.x = self.kept(x)
        self.count = self.sum(torch.ones_like(self.x))  # on this rank

    def kept(self, values: Tensor) -> Tensor:
        values = values.to(self.dtype)
        return values if self._where is None else torch.where(self._where, values, 0.0)

    def sum(self, terms: Tensor) -> Tensor:
        terms, axes = _formula.grouped(self._norm, self.kept(terms))
        sums = terms.sum(axes, keepdim=True) if axes else terms
        if self._segments is None:
            return sums
        zeros = sums.new_zeros(self._segments.shape[0] - 1, *sums.shape[1:])
        return torch.where(self._is_valid, zeros.index_add(0, self._samples, sums), torch.nan)

    def spread(self, values: Tensor) -> Tensor:
        """From one for each statistic, to a shape that broadcasts against x."""
        if self._segments is not None:
            values = torch.where(self._is_valid, values, torch.nan).index_select(0, self._samples)
        if self._norm.kind != "group":
            return values
        width = self._channels[0] // self._norm.num_groups
        spread = values.expand(*values.shape[:2], width, *values.shape[3:])
        return _formula.ungrouped(self._norm, spread)

    def divisor(self, count: Tensor) -> Any:
        return 1 if self._norm.kind == "l2" else count.clamp_min(1)

    def moments(self) -> tuple[Any, Tensor]:
        """The mean, if any, and the sum of squared deviations from it."""
        if self._norm.kind not in CENTRED:
            return None, self.sum(self.x.square())
        divisor = self.divisor(self.count)
        centre = self.sum(self.x) / divisor
        deviations = self.x - self.spread(centre)
        rest = self.sum(deviations) / divisor  # what rounding the first sum has lost
        return centre + rest, self.sum((deviations - self.spread(rest)).square())

    def shaped(self, statistic: Any) -> Any:
        return None if statistic is None else statistic.to(self.dtype).reshape(self.count.shape)


def _samples_of_rows(segments: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """And whether the offsets are valid. That is an error where the host can look at no cost."""
    offsets = segments.long()
    is_valid = (offsets[0] == 0) & (offsets[-1] == total) & (offsets[1:] >= offsets[:-1]).all()
    is_hidden = torch.compiler.is_dynamo_compiling() or _private.is_recorded()
    if not is_hidden and segments.is_cpu and _private.has_storage(segments) and not is_valid:
        raise ValueError(f"segments must run from 0 to the input's {total} rows, and never fall")
    cuts = offsets[1:-1].clamp(0, total)
    starts = offsets.new_zeros(total + 1).index_add(0, cuts, torch.ones_like(cuts))
    return starts.cumsum(0)[:-1], is_valid


class Standard:
    """The step from x to x̂ with known statistics. It serves `_second_order` as its bare norm."""

    def __init__(self, norm: Norm, selection: Selection, mean: Tensor | None, rstd: Tensor) -> None:
        self._norm, self._selection = norm, selection
        self.is_frozen = norm.frozen or not norm.training
        self.varies = _formula.varies(norm, rstd)
        self.rstd = torch.where(selection.count == 0, 1.0, rstd)  # or eps=0 would make it infinite
        x = selection.x if mean is None else selection.x - selection.spread(mean)
        self.standard = selection.kept(selection.kept(x) * selection.spread(self.rstd))
        self.divisor = selection.divisor(selection.count)

    def follow_x(self, count: Tensor) -> None:
        """As `_formula.following_x`. `count` is that of all ranks."""
        selection, standard = self._selection, self.standard
        self.divisor = selection.divisor(count)
        if self.is_frozen or not _private.is_differentiated():
            return

        def mean(terms: Tensor, value: float) -> Tensor:
            share, known = selection.sum(terms) / self.divisor, torch.full_like(self.rstd, value)
            return as_sum_over_ranks(share * self.varies, known, self._norm.process_group)

        if self._norm.kind in CENTRED:
            standard = selection.kept(standard - selection.spread(mean(standard, 0)))
        scale = mean(standard.square(), 1).rsqrt()
        self.standard, self.rstd = standard * selection.spread(scale), self.rstd * scale

    def _sum(self, terms: Tensor) -> Tensor:
        sums, name = self._selection.sum(terms), self._norm.process_group
        return sums if name is None else sum_over_ranks(sums, name)

    def product(self, g: Tensor, sums: Any) -> Tensor:
        """The Jacobian times g, given the sums of g and g * x̂ unless the statistics are frozen."""
        spread = self._selection.spread
        if not self.is_frozen:
            g = g - spread(sums[0] / self.divisor) if self._norm.kind in CENTRED else g
            g = g - self.standard * spread(sums[1] / self.divisor * self.varies)
        return self._selection.kept(g * spread(self.rstd))

    def jacobian_times(self, g: Any) -> Any:
        if g is None:
            return None
        terms = () if self.is_frozen else (g, g * self.standard)
        return self.product(g, [self._sum(each) for each in terms])

    def over_positions(self, terms: Any) -> Any:
        return terms

    def coefficient(self, terms: Tensor) -> Tensor:
        """-rstd * mean(terms) for each statistic, shaped to broadcast against x."""
        return self._selection.spread(self._sum(terms) * self.rstd * self.varies / -self.divisor)


def from_saved(norm: Norm, selection: Selection, stats: Tensor) -> Standard:
    *means, rstd = stats.reshape(1 + (norm.kind in CENTRED), *selection.count.shape)
    return Standard(norm, selection, means[0] if means else None, rstd)


def _exchange(norm: Norm, values: list[Tensor], is_backward: bool) -> Any:
    """Each rank's count and two more values per channel, as the kernels send them."""
    message = torch.stack(values).detach()
    everyone = gather(message.flatten(), str(norm.process_group), is_backward, "", True)
    return [tuple(row.view(message.shape)) for row in everyone]


def _statistics(norm: Norm, selection: Selection, operands: Operands) -> tuple[Any, Tensor, Tensor]:
    """The mean, if any, rstd and the count. Running statistics move."""
    running = operands.get("running_mean"), operands.get("running_var")
    count = selection.count
    if norm.frozen:
        mean, rstd = operands.get("given_mean"), operands["given_rstd"]
        return selection.shaped(mean), selection.shaped(rstd), count
    if not norm.training:
        mean, var = map(selection.shaped, running)
        return mean, (var + norm.eps).rsqrt(), count
    mean, squares = selection.moments()
    if norm.kind == "l2":
        return None, squares.clamp_min(norm.eps**2).rsqrt(), count
    if norm.process_group is not None:
        count, mean, squares = _formula.merged(_exchange(norm, [count, mean, squares], False))
    if running[0] is not None:
        batch = [each.flatten() for each in (mean, squares / (count - 1))]
        move_running(running, batch, norm.momentum, count.flatten() > 1)
    variance = squares / count.clamp_min(1) + norm.eps
    # So that no derivative is infinite.
    rstd = torch.where(count == 0, 1.0, variance).rsqrt()
    return mean, torch.where(count == 0, variance.detach().rsqrt(), rstd), count


def move_running(running: Any, batch: list[Tensor], momentum: float, is_known: Tensor) -> None:
    for old, new in zip(running, batch, strict=True):
        before = old.detach()
        moved = (1 - momentum) * before.to(new.dtype) + momentum * new.detach()
        write_running(old, torch.where(is_known, moved, before))


def write_running(old: Tensor, new: Tensor) -> None:
    """Also where a transform has captured `old`, as PyTorch's own norms may."""
    if _private.is_under_functorch() and _private.takes_functions():
        _Write.apply(old, new)
    elif type(old) is Tensor and not torch.compiler.is_compiling() and _is_eager(old):
        old.data.copy_(new)  # as PyTorch's batch norm, which leaves the version counter alone
    else:
        old.copy_(new)


def _is_eager(x: Tensor) -> bool:
    return are_plain(x) and not _private.is_recorded()


class _Write(torch.autograd.Function):
    """torch.func lets only a function write to a tensor from outside the transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(destination: Tensor, values: Tensor) -> Tensor:
        destination.copy_(values)
        return values.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        return None


def _before_activation(norm: Norm, selection: Selection, standard: Tensor, *others: Any) -> Tensor:
    weight, bias, operands = others
    z = _stages.affine(norm, standard, None if weight is None else weight.to(standard.dtype), bias)
    return selection.kept(_stages.with_skip(z, operands))


def _forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    selection = Selection(norm, x, operands)
    mean, rstd, count = _statistics(norm, selection, operands)
    bare = Standard(norm, selection, mean, rstd)
    if norm.process_group is not None:  # what the ranks have sent has no derivatives
        bare.follow_x(count)
    z = _before_activation(norm, selection, bare.standard, weight, bias, operands)
    return _stages.after_affine(norm, z, {}), mean, rstd  # every activation is 0 at 0


def traced(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Tensor:
    """y, for autograd or a transform to differentiate."""
    y = _forward(norm, x, weight, bias, operands)[0]
    return laid_out(y.to(norm.dtype or x.dtype), x, norm.memory_format)


def forward(norm: Norm, x: Tensor, weight: Any, bias: Any, operands: Operands) -> Any:
    """As the kernels'."""
    y, mean, rstd = _forward(norm, x, weight, bias, operands)
    stats = rstd if mean is None else torch.stack([mean, rstd])
    return _formula.full_result(norm, x, norm.dtype).copy_(y), stats.flatten()


def backward(norm: Norm, *arguments: Any) -> dict[str, Tensor]:
    """As the kernels', with a graph of its own if grad mode is on."""
    dy, stats, x, weight, bias, operands, needs, _ = arguments
    expect_memory(x=x, weight=weight, bias=bias, **operands)
    with _private.without_subclasses():
        selection = Selection(norm, x, operands)
        bare, dy = from_saved(norm, selection, stats), selection.kept(dy)
        scale = None if weight is None else weight.to(dy.dtype)

        def adjoints() -> tuple[Tensor, Tensor, list[Tensor]]:
            dz = dy
            if norm.activation is not None:
                z = _before_activation(norm, selection, bare.standard, weight, bias, operands)
                dz = _stages.ACTIVATIONS[norm.activation][1](dy, z, norm.negative_slope)
            g = _stages.affine(norm, dz, scale, None)
            return dz, g, [selection.sum(g), selection.sum(g * bare.standard)]

        count, known, name = selection.count, [], norm.process_group
        if name is not None:
            everyone = _exchange(norm, [count, *adjoints()[2]], True)
            count, *known = (torch.stack(each).sum(0) for each in zip(*everyone, strict=True))
        bare.follow_x(count)
        dz, g, sums = adjoints()
        if name is not None:
            sums = [as_sum_over_ranks(a, b, name) for a, b in zip(sums, known, strict=True)]
        found = {"dx": bare.product(g, sums).to(x.dtype)} if "dx" in needs else {}
        if "dweight" in needs and weight is not None:
            found["dweight"] = _formula.sum_to(weight, norm.axes, dz * bare.standard)
        if "dbias" in needs and bias is not None:
            found["dbias"] = _formula.sum_to(bias, norm.axes, dz)
        if "dskip" in needs and (skip := operands.get("skip")) is not None:
            found["dskip"] = dz.to(skip.dtype)
        return found
