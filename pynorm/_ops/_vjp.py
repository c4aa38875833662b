"""A forward call that remembers its arguments for the backward one."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from pynorm import _core
from pynorm._binding._results import Array

_FORWARD_ONLY = {"x", "residual", "out", "return_stats", "scale", "block", "stats"}
_FORWARD_ONLY |= {"running_mean", "running_var", "momentum", "unbiased"}
_READ_AGAIN = ("x", "weight", "bias", "skip", "gate", "where", "segments")


def backward_arguments(forward_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a forward call's arguments that its backward call takes after `stats`."""
    kept = {name: value for name, value in forward_arguments.items() if name not in _FORWARD_ONLY}
    return kept if forward_arguments.get("stats") is None else kept | {"frozen": True}


def vjp(
    operator: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[..., Any]]:
    """Call `operator(*args, **kwargs)`, and return its result with a function for its gradients.

    `pullback(dy, **keywords)` is the operator's backward call with the same arguments, and takes
    that call's own keywords: `needs`, `out`, `accumulate` and `dtotal`. It refers to the arrays
    that were passed, so leave them unchanged until then.

    >>> y, pullback = pynorm.vjp(pynorm.layer_norm, [[1.0, 3.0]], [1.0, 1.0], eps=0)
    >>> pullback([[2.0, 5.0]]).dweight
    array([-2.,  5.])
    """
    package, name = sys.modules["pynorm"], getattr(operator, "__name__", "")
    if name.startswith("quantized_"):
        raise TypeError(f"operator {name} rounds to 8 bits for inference, and has no gradient")
    backward = getattr(package, f"{name}_backward", None)
    if backward is None or getattr(package, name) is not operator:
        raise TypeError(f"operator must be one of pynorm's, like layer_norm, got {operator!r}")
    arguments = inspect.signature(operator).bind(*args, **kwargs).arguments
    adds_residual = "residual" in arguments
    _check_nothing_is_lost(arguments, adds_residual)

    *results, stats = operator(**{**arguments, "return_stats": True})
    normalized = results[1] if adds_residual else arguments["x"]
    remembered = backward_arguments(arguments)

    def pullback(dy: Array, **keywords: Any) -> Any:
        if "from_output" in keywords:
            raise TypeError("a pullback works from x, so it does not take from_output")
        return backward(dy, normalized, stats, **remembered, **keywords)

    if arguments.get("return_stats"):
        results.append(stats)
    return (results[0] if len(results) == 1 else tuple(results)), pullback


def _check_nothing_is_lost(arguments: Mapping[str, Any], adds_residual: bool) -> None:
    out = arguments.get("out")
    for output in out if isinstance(out, (tuple, list)) else (out,):
        for name in ("weight", "bias") if adds_residual else _READ_AGAIN:
            needed = arguments.get(name)
            if (
                output is not None
                and needed is not None
                and _core.shares_memory(output, needed, name)
            ):
                raise ValueError(f"out overlaps {name}, which the pullback needs; use another out")
