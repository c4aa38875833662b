"""Reverse-mode derivatives.

A forward call's tangent is a primitive that can only be transposed, into the backward call. With
`custom_vjp` instead, grad of vmap would make each example's parameter gradients and then sum them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pynorm import _core
from pynorm.jax._call import MEAN, MESSAGES, RSTD, SCALE, TOTAL, Arrays, Call, Y
from pynorm.jax._primitive import norm_p, run


def forward_and_save(call: Call, inputs: Arrays) -> tuple[Arrays, dict[str, jax.Array]]:
    """The results, and the arrays that the backward call takes."""
    statistics = (MEAN, RSTD) if call.operator in _core.CENTRED else (RSTD,)
    results = run(call.but(results=tuple(dict.fromkeys(call.results + statistics))), inputs)
    known = {**inputs, **results, "x": results.get(TOTAL, inputs["x"])}
    saved = {name: known[name] for name in call.but(backward=True).rows if name in known}
    return {name: results[name] for name in call.results}, saved


def gradients(call: Call, inputs: Arrays, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    """From a backward call's inputs, the gradients of the forward call's, in the dtypes wanted."""
    sources = {name: "dx" if name == "residual" else f"d{name}" for name in wanted}
    copy_dtype = None
    for name in "x", "residual":  # these share dx, which has the dtype of their total
        if name in wanted and wanted[name] != inputs["x"].dtype and not copy_dtype:
            sources[name], copy_dtype = "dx_copy", wanted[name].name
    results = dict.fromkeys(["dx"] * bool(copy_dtype) + [*sources.values()])
    found = run(call.but(backward=True, results=tuple(results), copy_dtype=copy_dtype), inputs)
    return {name: found[source].astype(wanted[name]) for name, source in sources.items()}


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, names: Any) -> Any:
    if call.backward or MESSAGES in call.results:
        raise NotImplementedError(
            "pynorm.jax has no second derivatives; write this norm with jax.numpy to take them"
        )
    results, saved = forward_and_save(call, dict(zip(names, primals, strict=True)))
    varied = {name: t for name, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}
    types = {name: jax.typeof(result).to_tangent_aval() for name, result in results.items()}
    found = {name: ad.Zero(kind) for name, kind in types.items()}
    if varied.keys() - {MESSAGES}:  # whose words have a tangent only in name
        moved = [n for n in (Y, TOTAL, SCALE) if n in types and types[n].dtype != jax.dtypes.float0]
        linear = _tangent_p.bind(
            *saved.values(),
            *varied.values(),
            call=call.but(results=tuple(moved)),
            names=(tuple(saved), tuple(varied)),
            types=tuple(types[name] for name in moved),
        )
        found.update(zip(moved, linear, strict=True))
    return [*results.values()], [*found.values()]


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, names: Any, **_: Any) -> Any:
    saved_names, varied_names = names
    inputs = dict(zip(saved_names, operands, strict=False))
    varied = dict(zip(varied_names, operands[len(inputs) :], strict=True))
    given = {n: c for n, c in zip(call.results, cotangents, strict=True) if type(c) is not ad.Zero}
    wanted = {name: t.aval.dtype for name, t in varied.items() if ad.is_undefined_primal(t)}
    if not given:
        return [None] * len(operands)
    # An 8-bit y has no gradient, which the core says once it has a dy that it can take.
    has_dy = Y in given and given[Y].dtype.itemsize > 1
    inputs["dy"] = given[Y] if has_dy else jnp.zeros_like(inputs["x"])
    if TOTAL in given:
        inputs["dtotal"] = given[TOTAL]
    found = gradients(call, inputs, wanted)
    return [None] * len(saved_names) + [found.get(name) for name in varied]


def _refuse_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "pynorm.jax has no forward-mode derivatives; use jax.grad, jax.vjp or jax.jacrev"
    )


ad.primitive_jvps[norm_p] = _jvp

_tangent_p = Primitive("pynorm_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda *_, types, **__: types)
ad.primitive_transposes[_tangent_p] = _transpose
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.primitive_jvps[_tangent_p] = _refuse_forward_mode
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
