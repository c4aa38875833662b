"""Every operator and backward call as its formula in plain NumPy: slow, and the standard of truth.

Each function takes the arguments of its namesake in `pynorm`, less `out`, `needs` and
`accumulate`, and does not check them. Results are left unrounded: float64, or long double where x
is float64. A total, and a quantized result with its scale, are rounded by definition.

>>> pynorm.reference.layer_norm(np.float32([1, 3]), eps=0)
array([-1.,  1.])
"""

import inspect as _inspect
import typing as _typing
from collections.abc import Callable as _Callable

import numpy as _np

from pynorm._binding import _results
from pynorm._ops import (
    _channel_norms,
    _feature_norms,
    _gated_norm,
    _moments,
    _quantized_norms,
    _sync_batch_norm,
)
from pynorm._verify import _formula, _stages

_Function = _Callable[..., _typing.Any]
_OF_STATISTICS = ("running_mean", "running_var", "momentum", "unbiased", "stats")


def _forward(operator: str, x: object, return_stats: bool, **options: _typing.Any) -> object:
    results = []
    residual, scale, block = (options.pop(name, None) for name in ("residual", "scale", "block"))
    if residual is not None:
        x = _stages.rounded_total(x, residual, options["total_dtype"])
        results.append(x)
    given = {name: options.pop(name) for name in _OF_STATISTICS if name in options}
    formula = _formula.Formula(operator, x, **options)
    stats = formula.statistics(**given)
    y = formula.forward(stats)
    if operator.startswith("quantized_"):
        dtype = _stages.as_numpy_dtype(options["dtype"]).name
        if scale is None:
            scale = _stages.scales_of(y, dtype, block).astype(_np.float32)
        y, results = _stages.quantized(y, scale, dtype), [scale, *results]
    results = [y, *results, *([stats] if return_stats else [])]
    return results[0] if len(results) == 1 else tuple(results)


def _backward(operator: str, dy: object, stats: _typing.Any, **options: _typing.Any) -> object:
    x = options.pop("total" if "total" in options else "x")
    dtotal, from_output = options.pop("dtotal", None), options.pop("from_output", False)
    formula = _formula.Formula(operator, x, **options)
    gradients, _ = formula.backward(dy, stats, from_output=from_output)
    if dtotal is not None:
        gradients["dx"] = gradients["dx"] + formula.widened(dtotal)
    if "dgate" in gradients:
        return _results.GatedGradients(gradients["dx"], gradients["dweight"], gradients["dgate"])
    return (_results.SkipGradients if "dskip" in gradients else _results.Gradients)(**gradients)


def _formula_of(function: _Function) -> _Function:
    name = function.__name__
    evaluate: _Function = _backward if name.endswith("_backward") else _forward
    parameters = _inspect.signature(function).parameters.values()
    signature = _inspect.Signature(
        [each for each in parameters if each.name not in ("out", "needs", "accumulate")]
    )

    def formula(*args: object, **kwargs: object) -> object:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        with _np.errstate(all="ignore"):
            return evaluate(name.removesuffix("_backward"), **arguments.arguments)

    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = f"`pynorm.{name}` in plain NumPy and higher precision."
    formula.__signature__ = signature  # type: ignore[attr-defined]
    return formula


def moments(
    operator: _Function, x: _results.Array, /, *args: _typing.Any, **kwargs: _typing.Any
) -> _moments.Moments:
    """`pynorm.moments` in plain NumPy and higher precision, for the operators of either module."""
    name = getattr(operator, "__name__", "")
    plain = getattr(_feature_norms, name, None) or getattr(_channel_norms, name, operator)
    given = _moments.moments_arguments(plain, x, *args, **kwargs)
    with _np.errstate(all="ignore"):
        formula = _formula.Formula(name, **given)
        mean, m2 = formula.moments()
    count, var = (each.squeeze(formula.axes) for each in (formula.count, m2 / formula.divisor))
    origin = tuple(_moments.origin_of(name, given, _np.ndim(x)))
    return _moments.Moments(
        count, mean.squeeze(formula.axes) if formula.centred else None, var, origin
    )


layer_norm = _formula_of(_feature_norms.layer_norm)
layer_norm_backward = _formula_of(_feature_norms.layer_norm_backward)
rms_norm = _formula_of(_feature_norms.rms_norm)
rms_norm_backward = _formula_of(_feature_norms.rms_norm_backward)
l2_normalize = _formula_of(_feature_norms.l2_normalize)
l2_normalize_backward = _formula_of(_feature_norms.l2_normalize_backward)
add_layer_norm = _formula_of(_feature_norms.add_layer_norm)
add_layer_norm_backward = _formula_of(_feature_norms.add_layer_norm_backward)
add_rms_norm = _formula_of(_feature_norms.add_rms_norm)
add_rms_norm_backward = _formula_of(_feature_norms.add_rms_norm_backward)
gated_rms_norm = _formula_of(_gated_norm.gated_rms_norm)
gated_rms_norm_backward = _formula_of(_gated_norm.gated_rms_norm_backward)
quantized_layer_norm = _formula_of(_quantized_norms.quantized_layer_norm)
quantized_rms_norm = _formula_of(_quantized_norms.quantized_rms_norm)
group_norm = _formula_of(_channel_norms.group_norm)
group_norm_backward = _formula_of(_channel_norms.group_norm_backward)
instance_norm = _formula_of(_channel_norms.instance_norm)
instance_norm_backward = _formula_of(_channel_norms.instance_norm_backward)
batch_norm = _formula_of(_channel_norms.batch_norm)
batch_norm_backward = _formula_of(_channel_norms.batch_norm_backward)
sync_batch_norm = _formula_of(_sync_batch_norm.sync_batch_norm)
sync_batch_norm_backward = _formula_of(_sync_batch_norm.sync_batch_norm_backward)
