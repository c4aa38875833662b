"""The error measure, its bounds, and the comparison of a call's results with them."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import pynorm
from pynorm._binding._results import Array
from pynorm._ops._vjp import backward_arguments
from pynorm._verify import _stages
from pynorm._verify._formula import Formula, largest


class _Limits(NamedTuple):
    value_bound: float
    gradient_bound: float
    largest: float
    subnormal: float


_LIMITS = {
    "float64": _Limits(1e-13, 1e-12, 1.7976931348623157e308, 2.0**-1074),
    "float32": _Limits(2e-6, 1e-5, 3.4028234663852886e38, 2.0**-149),
    "float16": _Limits(6e-4, 1e-3, 65504.0, 2.0**-24),
    "bfloat16": _Limits(4.5e-3, 8e-3, 3.3895313892515355e38, 2.0**-133),
}
_GRADIENTS = ("dx", "dweight", "dbias", "dskip", "dgate")


class Finding(NamedTuple):
    error: float
    bound: float


def error(result: Array, exact: Array, least_divisor: float = 0.0) -> float:
    """max|result - exact| / max|exact|, infinite unless NaN and overflow are where they belong."""
    if result.shape != np.shape(exact):
        return math.inf
    limits = _LIMITS[result.dtype.name]
    result = result.astype(np.float64)
    with np.errstate(all="ignore"):
        must_overflow = np.abs(exact) / 1.01 > limits.largest
        if np.any(np.isnan(result) != np.isnan(exact)) or np.any(must_overflow & ~np.isinf(result)):
            return math.inf
        edge = limits.largest
        distance = np.abs(np.clip(result, -edge, edge) - np.clip(exact, -edge, edge))
    worst = float(np.max(distance, initial=0, where=~np.isnan(distance))) - limits.subnormal
    divisor = max(largest(exact), least_divisor)
    return 0.0 if worst <= 0 else worst / divisor if divisor else math.inf


def quantization_error(q: Array, scale: Array, exact: Array) -> float:
    """Like `error`, for q * scale against the clipped y, allowing half a quantization step."""
    if q.shape != exact.shape:
        return math.inf
    dtype, scale = q.dtype.name, _stages.scale_per_value(scale, exact)
    q, limit = q.astype(np.float64), _stages.QUANTIZED_LIMITS[dtype]
    with np.errstate(all="ignore"):
        unrounded = np.clip(exact / scale, -limit, limit)
        is_nan = np.isnan(unrounded)
        if np.any(is_nan & (q != 0) if dtype == "int8" else is_nan != np.isnan(q)):
            return math.inf
        excess = (np.abs(q - unrounded) - _stages.quantization_step(unrounded, dtype) / 2) * scale
    worst, divisor = float(np.max(excess, initial=0, where=~np.isnan(excess))), largest(exact)
    return 0.0 if worst <= 0 else worst / divisor if divisor else math.inf


def _unchanged(array: Array) -> Array:
    return array


def run(
    operator: str,
    arguments: Mapping[str, Any],
    dy: Array,
    dtotal: Array | None = None,
    upload: Callable[[Array], Array] = _unchanged,
    download: Callable[[Array], Array] = _unchanged,
) -> dict[str, Array]:
    """Every result of a forward and any backward call, by name. No argument is changed."""
    placed = {
        name: upload(value.copy() if name.startswith("running_") else value)
        if isinstance(value, np.ndarray)
        else value
        for name, value in arguments.items()
    }
    if arguments.get("stats") is not None:
        placed["stats"] = [None if each is None else upload(each) for each in arguments["stats"]]
    function, results = getattr(pynorm, operator), {}
    if operator.startswith("quantized_"):
        y, scale, *total, stats = function(**placed, return_stats=True)
        results["scale"] = None if scale is placed.get("scale") else scale
    else:
        (y, *total, stats), pullback = pynorm.vjp(function, **placed, return_stats=True)
        keywords = {} if dtotal is None else {"dtotal": upload(dtotal)}
        results |= pullback(upload(dy), **keywords)._asdict()
    results |= {"y": y, "total": total[0] if total else None, **stats._asdict()}
    results |= {name: placed.get(name) for name in ("running_mean", "running_var")}
    return {name: download(value) for name, value in results.items() if value is not None}


class _Exact(NamedTuple):
    values: dict[str, Array]
    divisors: dict[str, float]  # the least divisor of each result that can cancel
    offset: float  # the largest |mean| * rstd


def _exact(
    operator: str, arguments: Mapping[str, Any], x: Array, dy: Array, y: Array | None
) -> _Exact:
    parameters = inspect.signature(getattr(pynorm, operator)).parameters
    defaults = {name: each.default for name, each in parameters.items()}
    formula = Formula(operator, x, **backward_arguments({**defaults, **arguments}))
    running = {
        name: formula.widened(value)
        for name, value in arguments.items()
        if name.startswith("running_") and value is not None
    }
    # An update can cancel, as a gradient can.
    divisors = {name: largest(old) for name, old in running.items()} | {"mean": largest(formula.x)}
    divisors["running_mean"] = max(divisors.get("running_mean", 0), divisors["mean"])
    rule = {
        name: arguments[name] for name in ("momentum", "unbiased", "stats") if name in arguments
    }
    stats = formula.statistics(**running, **rule)
    values = {"y": formula.forward(stats), **running, **stats._asdict()}
    if not operator.startswith("quantized_"):
        gradients, sizes = formula.backward(dy, stats, y=y)
        values, divisors = values | gradients, divisors | sizes
    return _Exact(values, divisors, largest(stats.mean * stats.rstd) if formula.centred else 0)


def judge(
    operator: str,
    arguments: Mapping[str, Any],
    dy: Array,
    dtotal: Array | None,
    results: Mapping[str, Array],
) -> dict[str, Finding]:
    """The error and bound of each of `results`, which are named as `run` names them."""
    x, residual = arguments["x"], arguments.get("residual")
    with np.errstate(all="ignore"):
        if residual is not None:
            total = x.astype(np.float64) + residual.astype(np.float64)
            x = results.get(
                "total", _stages.rounded_total(x, residual, arguments.get("total_dtype"))
            )
        exact, divisors, offset = _exact(operator, arguments, x, dy, results.get("y"))
        if residual is not None:
            exact["total"] = total
        if dtotal is not None and "dx" in exact:
            exact["dx"] = exact["dx"] + dtotal.astype(np.float64)

    def bound(name: str) -> float:
        kind = "gradient_bound" if name in _GRADIENTS else "value_bound"
        of_x, of_result = (getattr(_LIMITS[a.dtype.name], kind) for a in (x, results[name]))
        if x.dtype.name == "float64":  # a wider total does not widen the arithmetic
            is_wide = arguments["x"].dtype.name == "float64"
            of_x = of_x * max(1, offset) if is_wide else getattr(_LIMITS["float32"], kind)
        return max(of_x, of_result)

    found = _judge_quantized(arguments, results, exact["y"]) if "dx" not in exact else {}
    return found | {
        name: Finding(error(result, exact[name], divisors.get(name, 0)), bound(name))
        for name, result in results.items()
        if name not in found
    }


def judge_moments(
    operator: str,
    arguments: Mapping[str, Any],
    upload: Callable[[Array], Array] = _unchanged,
    download: Callable[[Array], Array] = _unchanged,
) -> dict[str, Finding]:
    """Runs `moments` with an operator's arguments, and judges each of its arrays."""
    function, given = getattr(pynorm, operator), dict(arguments)
    x = given.pop("x")
    placed = {name: upload(v) if isinstance(v, np.ndarray) else v for name, v in given.items()}
    found = pynorm.moments(function, upload(x), **placed)
    exact = pynorm.reference.moments(function, x, **given)
    bound = _LIMITS["float64" if x.dtype.name == "float64" else "float32"].value_bound
    spread = largest(exact.var) ** 0.5
    if x.dtype.name == "float64" and spread:
        bound *= max(1, largest(exact.mean) / spread)
    return {
        f"moments.{name}": Finding(
            error(download(getattr(found, name)), getattr(exact, name), divisor), bound
        )
        for name, divisor in (("count", 0), ("mean", spread), ("var", 0))
        if getattr(exact, name) is not None
    }


def _judge_quantized(
    arguments: Mapping[str, Any], results: Mapping[str, Array], y: Array
) -> dict[str, Finding]:
    """Judges q and its scales. Their y is never rounded to x's dtype, so float32's bound holds."""
    q, bound = results["y"], _LIMITS["float32"].value_bound
    if arguments.get("scale") is not None:
        return {"y": Finding(quantization_error(q, arguments["scale"], y), bound)}
    scale = _stages.scales_of(y, q.dtype.name, arguments.get("block"))
    return {
        "y": Finding(quantization_error(q, results["scale"], y), bound),
        "scale": Finding(error(results["scale"], scale), bound),
    }
