"""The derivatives of a backward pass: one formula, which starts from the saved statistics.

A backward pass is the transpose of the forward pass's tangent. So the gradients that reach dx,
dweight and the rest act as tangents of x, the weight and the rest. Then dy gets the tangent of y,
and the inputs get the Hessian of sum(dy * y) times those tangents.

The Jacobian of x̂ is symmetric, so each product with it is again a backward pass. All else is
PyTorch's elementary operations, and autograd differentiates the whole to any order.

`a_dot` is the tangent of a, z is what the activation or the gate takes, and None stands for zeros.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pynorm.torch import _private
from pynorm.torch._norm import CHANNEL_KINDS, SELECTORS, Norm, Operands
from pynorm.torch._ranks import sum_over_ranks
from pynorm.torch._routes import _formula, _general, _stages
from pynorm.torch._routes._formula import grouped, ungrouped
from pynorm.torch._routes._stages import ACTIVATIONS, GATES, along

# A backward pass without parameters or stages, from the norm, dy, the statistics and x to dx.
BareBackward = Callable[[Norm, Tensor, Tensor, Tensor], Tensor]
_PARAMETERS = ("weight", "bias")


def derivatives(
    norm: Norm, stats: Tensor, inputs: Any, tangents: Operands, backward: BareBackward
) -> Operands:
    """The gradients of a backward pass's `inputs`: dy, x, weight, bias, skip, gate and selectors.

    `tangents` has the gradient of dx as "x", and so on.
    """
    is_double = any(each is not None and each.dtype is torch.float64 for each in inputs.values())
    dtype = torch.float64 if is_double or norm.general else torch.float32

    def widened(tensors: Operands) -> dict[str, Tensor]:
        given = {
            name: each.to(dtype)
            for name, each in tensors.items()
            if each is not None and name not in SELECTORS
        }
        return given | {
            n: along(given[n], norm.axes, inputs["x"]) for n in _PARAMETERS if n in given
        }

    wide, wide_tangents = widened(inputs), widened(tangents)
    if norm.general:
        selection = _general.Selection(norm, wide["x"], inputs)
        found = _with_selection(norm, stats, selection, wide, wide_tangents)
    elif norm.gate_first:
        found = _with_gate_first(norm, stats, backward, wide, wide_tangents)
    else:
        chain = _Chain(norm, _BareNorm(norm, stats, backward, wide["x"]), wide, wide_tangents)
        found = chain.derivatives()
    for name in _PARAMETERS:
        if (gradient := found[name]) is not None:
            found[name] = gradient.reshape(inputs[name].shape)
    return found


def _product(*factors: Any) -> Any:
    return None if any(e is None for e in factors) else functools.reduce(torch.mul, factors)


def _total(*terms: Any) -> Any:
    given = [each for each in terms if each is not None]
    return functools.reduce(torch.add, given) if given else None


class _BareNorm:
    """The step from x to x̂, at one x."""

    def __init__(self, norm: Norm, stats: Tensor, backward: BareBackward, x: Tensor) -> None:
        self._norm = norm = norm.bare(x.dim())._replace(memory_format=torch.preserve_format)
        self._x, self._stats, self._backward = x, stats, backward
        values, self._axes = grouped(norm, x)
        mean, rstd = _formula.unpacked(norm, stats, values, self._axes)
        count = _formula.divisor(norm, values, self._axes)
        if norm.process_group is None:
            count = _formula.at_least_one(count)
        else:
            count = sum_over_ranks(stats.new_full([1], count), norm.process_group).clamp_min(1)
        spread: Any = [e if e is None else self._per_channel(e) for e in (mean, rstd)]
        self.standard = _formula.standardized(norm, x, *spread)
        self._factor = rstd * _formula.varies(norm, rstd) / -count
        if norm.training and _private.is_differentiated():
            standard = grouped(norm, self.standard)[0]
            standard, scale = _formula.following_x(norm, standard, rstd, self._axes, count)
            self.standard, self._factor = ungrouped(norm, standard), self._factor * scale

    def _per_channel(self, values: Tensor) -> Any:
        """With channels last, a value per group would cut PyTorch's loops to a group's length."""
        if self._norm.kind != "group":
            return values
        width = self._x.shape[1] // self._norm.num_groups
        return ungrouped(self._norm, values.expand(*values.shape[:2], width, *values.shape[3:]))

    def jacobian_times(self, values: Any) -> Any:
        return None if values is None else self._backward(self._norm, values, self._stats, self._x)

    def over_positions(self, terms: Any) -> Any:
        """One pass over a channel's positions serves its parameters and its statistics."""
        has_positions = terms is not None and self._norm.kind in CHANNEL_KINDS and terms.dim() > 2
        return terms.sum(list(range(2, terms.dim())), keepdim=True) if has_positions else terms

    def coefficient(self, terms: Tensor) -> Tensor:
        """-rstd * mean(terms) for each statistic, shaped to broadcast against x."""
        norm = self._norm
        terms = grouped(norm, self.over_positions(terms))[0]
        sums = terms.sum(self._axes, keepdim=True).double()
        if norm.process_group is not None:
            sums = sum_over_ranks(sums, norm.process_group)
        return self._per_channel((sums * self._factor).to(terms.dtype))


def _with_selection(
    norm: Norm, stats: Tensor, selection: _general.Selection, inputs: Any, tangents: Any
) -> Operands:
    """What does not count is 0 on the way in and on the way out."""

    def kept(tensors: Any) -> Any:
        full = (name for name in ("dy", "x", "skip") if tensors.get(name) is not None)
        return tensors | {name: selection.kept(tensors[name]) for name in full}

    bare, count = _general.from_saved(norm, selection, stats), selection.count
    bare.follow_x(sum_over_ranks(count, norm.process_group) if norm.process_group else count)
    chain = _Chain(norm._replace(training=not bare.is_frozen), bare, kept(inputs), kept(tangents))
    return kept(chain.derivatives())


def _with_gate_first(
    norm: Norm, stats: Tensor, backward: BareBackward, inputs: Any, tangents: Any
) -> Operands:
    """The chain rule for the product of x and the gate's factor, which is what is normalized."""
    x, x_dot, gate_dot = inputs["x"], tangents.get("x"), tangents.get("gate")
    factor, slope, curvature = (each(inputs["gate"]) for each in GATES[str(norm.gate_activation)])
    factor_dot = _product(slope, gate_dot)
    product_dot = _total(_product(x_dot, factor), _product(x, factor_dot))
    bare = _BareNorm(norm, stats, backward, x * factor)
    ungated = norm._replace(gate_activation=None)
    found = _Chain(ungated, bare, inputs, tangents | {"x": product_dot}).derivatives()
    first = bare.jacobian_times(_stages.affine(norm, inputs["dy"], inputs.get("weight"), None))
    second = found["x"]
    found["x"] = _total(_product(second, factor), _product(first, factor_dot))
    through_slope = _total(_product(second, x), _product(first, x_dot))
    found["gate"] = _total(_product(through_slope, slope), _product(gate_dot, curvature, x, first))
    return found


class _Chain:
    """The stages from the statistics on.

    z and its tangent are computed wherever they are needed, since keeping them would raise the peak
    of memory above that of PyTorch's own layers.
    """

    def __init__(
        self, norm: Norm, bare: _BareNorm | _general.Standard, inputs: Any, tangents: Any
    ) -> None:
        self._norm, self._bare, self._inputs, self._tangents = norm, bare, inputs, tangents
        self._standard_dot = bare.jacobian_times(tangents.get("x"))

    def derivatives(self) -> Operands:
        norm, dy = self._norm, self._inputs["dy"]
        if norm.gate_activation is not None:
            return self._with_gate(norm.gate_activation)
        if norm.activation is None:
            return self._hessian_product(dy, None) | {"dy": self._z_dot()}
        _, adjoint, curvature = ACTIVATIONS[norm.activation]
        dz_dot = curvature and _product(curvature(self._z()), self._z_dot(), dy)
        found = self._hessian_product(adjoint(dy, self._z(), norm.negative_slope), dz_dot)
        z_dot = self._z_dot()
        del self._standard_dot
        z = self._z()
        del self._bare
        y_dot = None if z_dot is None else adjoint(z_dot, z, norm.negative_slope)
        return found | {"dy": y_dot}

    def _with_gate(self, activation: str) -> Operands:
        dy, gate_dot = self._inputs["dy"], self._tangents.get("gate")
        z, z_dot = self._z(), self._z_dot()
        factor, slope, curvature = (each(self._inputs["gate"]) for each in GATES[activation])
        factor_dot = _product(slope, gate_dot)
        return self._hessian_product(dy * factor, _product(dy, factor_dot)) | {
            "dy": _total(_product(z_dot, factor), _product(z, factor_dot)),
            "gate": _product(_total(_product(z_dot, slope), _product(gate_dot, curvature, z)), dy),
        }

    def _weighted(self, terms: Any) -> Any:
        weight = self._inputs.get("weight")
        return None if terms is None else _stages.affine(self._norm, terms, weight, None)

    def _summed(self, name: str, terms: Any) -> Any:
        """To the shape of that parameter, if there is one."""
        is_given = terms is not None and name in self._inputs
        return terms.sum_to_size(self._inputs[name].shape) if is_given else None

    def _z(self) -> Tensor:
        z = self._weighted(self._bare.standard)
        for each in map(self._inputs.get, ("bias", "skip")):
            if each is not None:
                z = z + each if z is self._bare.standard else z.add_(each)
        return z

    def _z_dot(self) -> Any:
        standard, tangent = self._bare.standard, self._tangents.get
        total = self._weighted(self._standard_dot)
        if (weight_dot := tangent("weight")) is not None:
            total = standard * weight_dot if total is None else total.addcmul(standard, weight_dot)
        total = _total(total, tangent("bias"), tangent("skip"))
        return None if total is None else total.expand_as(standard)

    def _hessian_product(self, dz: Tensor, dz_dot: Any) -> Operands:
        """The tangents of dx, dweight, dbias and dskip.

        With J as the Jacobian of x̂ and g = dz * weight, dx is Jg. As x moves by v, J's own change
        adds -rstd * (mean(v * x̂) * Jg + mean(g * x̂) * Jv + mean(g * Jv) * x̂).
        """
        bare, weighted, standard_dot = self._bare, self._weighted, self._standard_dot
        standard, x_dot, weight_dot = bare.standard, *map(self._tangents.get, ("x", "weight"))
        moved = bare.over_positions(_product(dz, standard_dot))
        found = {"skip": dz_dot, "bias": self._summed("bias", dz_dot)}
        found["weight"] = _total(
            self._summed("weight", moved), self._summed("weight", _product(dz_dot, standard))
        )
        if x_dot is None or not self._norm.training:
            g_dot = _total(_product(dz, weight_dot), weighted(dz_dot))
            return found | {"x": bare.jacobian_times(g_dot)}
        of_standard = bare.coefficient(weighted(moved))
        del moved
        of_standard_dot = bare.coefficient(weighted(bare.over_positions(dz * standard)))
        of_g = bare.coefficient(x_dot * standard)
        dx = _total(dz * _total(weighted(of_g), weight_dot), weighted(dz_dot))
        del dz
        dx = bare.jacobian_times(dx)
        dx = dx.addcmul(standard_dot, of_standard_dot)
        return found | {"x": dx.addcmul(standard, of_standard)}
