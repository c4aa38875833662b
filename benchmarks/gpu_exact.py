"""A step's results held against the formula in float64, on the device that they are on."""

from typing import Any

import torch
from gpu_cases import Tensors
from workloads import LIMITS, Workload

# Of y and of gradients, as in docs/accuracy.md.
_BOUNDS = {
    "float64": (1e-13, 1e-12),
    "float32": (2e-6, 1e-5),
    "float16": (6e-4, 1e-3),
    "bfloat16": (4.5e-3, 8e-3),
}
# Half of the widest step between a quantized dtype's values, as a share of its limit.
NEGATIVE_SLOPES = {"relu": 0.0, "leaky_relu": 0.01}  # of the activations with a kink
_HALF_STEPS = {"int8": 0.5 / 127, "float8_e4m3fn": 16 / 448}


def _normalized(work: Workload, x: torch.Tensor, axis: int) -> torch.Tensor:
    grouped, over = x, [axis]
    if work.operator == "batch_norm":
        over = [0, *range(2, x.ndim)]
    elif work.per_channel:
        grouped, over = x.reshape(len(x), work.groups or x.shape[1], -1), [2]
    if work.per_channel or "layer" in work.operator:
        grouped = grouped - grouped.mean(over, keepdim=True)
    reduce = torch.sum if work.operator == "l2_normalize" else torch.mean
    rstd = (reduce(grouped.square(), over, keepdim=True) + work.eps).rsqrt()
    return (grouped * rstd).reshape(x.shape)


class Exact:
    def __init__(self, work: Workload, tensors: Tensors, y: torch.Tensor) -> None:
        """`y` is the result to be judged, since ReLU's gradient follows its signs."""
        x = tensors["x"] + tensors["residual"] if work.has_residual else tensors["x"]
        axis = 1 if work.per_channel else work.axis % x.ndim
        along = [-1 if each == axis else 1 for each in range(x.ndim)]
        names = [name for name in ("gate", "skip", "weight", "bias") if name in tensors]
        given = {"x": x} | {name: tensors[name] for name in names}
        leaves = {name: value.detach().double().requires_grad_() for name, value in given.items()}

        if work.training:
            normalized = _normalized(work, leaves["x"], axis)
        else:
            mean, var = (tensors[f"running_{n}"].double().view(along) for n in ("mean", "var"))
            normalized = (leaves["x"] - mean) * (var + work.eps).rsqrt()
        shape = list(tensors["weight"].shape) if work.modulated else along
        weight = leaves["weight"].view(shape) + work.modulated if "weight" in leaves else 1
        bias = leaves["bias"].view(shape) if "bias" in leaves else 0
        result = normalized * weight + bias + leaves.get("skip", 0)
        result = result * torch.nn.functional.silu(leaves["gate"]) if work.gated else result
        self.is_quantized = bool(work.quantized)
        if work.quantized:
            y = result.detach()
            self.values = {"y": y, "scale": y.abs().amax(-1, keepdim=True) / LIMITS[work.quantized]}
            self.divisors = {name: _largest(value) for name, value in self.values.items()}
            bound = _BOUNDS["float32"][0]
            self.bounds = {"y": _HALF_STEPS[work.quantized] + bound, "scale": bound}
            return
        result = torch.nn.functional.silu(result) if work.activation == "silu" else result
        slope = 1
        if work.activation in NEGATIVE_SLOPES:
            slope = torch.ones_like(result).masked_fill(y <= 0, NEGATIVE_SLOPES[work.activation])
        dy = tensors["dy"].double() * slope

        gradients = torch.autograd.grad(result, list(leaves.values()), dy)
        self.values = {"y": result.detach()}
        if work.activation in NEGATIVE_SLOPES:
            torch.nn.functional.leaky_relu_(self.values["y"], NEGATIVE_SLOPES[work.activation])
        self.values |= {f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}
        if work.has_residual:
            self.values["dx"] = self.values["dx"] + tensors["dtotal"]
        self.divisors = {name: _largest(value) for name, value in self.values.items()}
        # A parameter's gradient can cancel, so it is also measured against its terms.
        others = [each for each in range(x.ndim) if shape[each] == 1]
        for name, factor in ("dweight", normalized.detach()), ("dbias", 1):
            if name in self.divisors:
                terms = _largest((dy * factor).abs().sum(others)) / 100
                self.divisors[name] = max(self.divisors[name], terms, _largest(dy))
        self.bounds = {name: _BOUNDS[work.dtype][name != "y"] for name in self.values}

    def error(self, name: str, results: dict[str, Any]) -> float:
        result = results[name].double()
        if name == "y" and self.is_quantized:
            result = result * results["scale"]
        return _largest(result - self.values[name]) / self.divisors[name]

    def misses(self, results: dict[str, Any]) -> str:
        """Which results are beyond their bounds, or nothing."""
        errors = {name: self.error(name, results) for name in self.values}
        return ", ".join(
            f"{name} is off by {error:.1e}, beyond {self.bounds[name]:g}"
            for name, error in errors.items()
            if not error <= self.bounds[name]
        )


def _largest(values: torch.Tensor) -> float:
    return float(values.abs().max())
