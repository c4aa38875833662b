"""Derivatives of every order.

A forward call's tangent is a primitive whose transpose is the backward call. With `custom_vjp`
instead, there would be no forward mode, and grad of vmap would make each example's parameter
gradients and then sum them. With `custom_jvp`, a scan would lose the rule after the first order.

All else is a derivative of the formula, in which a plain call of the kernels standardizes. The
Jacobian J of a plain call is symmetric, so its backward call also gives its tangent, and the
derivative of J is written out here. So the kernels do most of the work at any order.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pynorm import _core
from pynorm.jax import _formula
from pynorm.jax._call import (
    MEAN,
    MESSAGES,
    RSTD,
    SCALE,
    SELECTORS,
    TOTAL,
    Arrays,
    Call,
    Y,
    selectors,
)
from pynorm.jax._primitive import may_be_partitioned, norm_p, run
from pynorm.jax._ranks import with_messages
from pynorm.jax._sharding import resharded
from pynorm.jax._vmap import by_repeating, for_each_repeat


def _on_all_ranks(call: Call, inputs: Arrays) -> dict[str, jax.Array]:
    return run(call, with_messages(run, call, inputs, call.ranks) if call.ranks else inputs)


def _nonzero(tangents: Mapping[Any, Any]) -> dict[Any, jax.Array]:
    return {
        key: tangent
        for key, tangent in tangents.items()
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, names: Any) -> Any:
    """Statistics and messages have no tangents. The rules follow them back to x themselves."""
    inputs = dict(zip(names, primals, strict=True))
    varied = _nonzero(dict(zip(names, tangents, strict=True)))
    results: Arrays
    moved: Arrays
    if varied and MESSAGES not in call.results:
        results, moved = (_backward_jvp if call.backward else _forward_jvp)(call, inputs, varied)
    else:
        results, moved = run(call, inputs), {}
    zeros = {name: ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in call.results}
    return [results[name] for name in zeros], [moved.get(*each) for each in zeros.items()]


def _standardized(call: Call, inputs: Arrays, x: jax.Array) -> jax.Array:
    plain = Call(call.stages.plain, (Y,), stages=call.stages.without_any(), ranks=call.ranks)
    # Always with its statistics, so that XLA finds all such calls to be the same one.
    return _on_all_ranks(_with_statistics(plain), {"x": x, **selectors(inputs)})[Y]


def _with_statistics(call: Call) -> Call:
    statistics = (MEAN, RSTD) if call.operator in _core.CENTRED else (RSTD,)
    return call.but(results=tuple(dict.fromkeys(call.results + statistics)))


def _is_plain(call: Call, inputs: Arrays) -> bool:
    """Whether it only standardizes, in one dtype of 32 bits or more."""
    full = {name: array for name, array in inputs.items() if name not in (MEAN, RSTD, *SELECTORS)}
    return (
        call.options == call.stages.plain
        and call.norm.training
        and call.results in ((Y,), ("dx",))
        and full.keys() <= {"x", "dy"}
        and all(array.dtype == _formula.wide_dtype(full.values()) for array in full.values())
    )


def _by_formula(call: Call, inputs: Arrays, learned: Arrays) -> jax.Array:
    standardize = functools.partial(_standardized, call, inputs)
    return _formula.result(call, {**inputs, **learned}, standardize)


def _as_typed(array: jax.Array, kind: Any) -> jax.Array:
    return resharded(array.astype(kind.dtype), kind.sharding)


# The derivative of a forward call


def _forward_jvp(call: Call, inputs: Arrays, varied: Arrays) -> tuple[Arrays, Arrays]:
    results = run(_with_statistics(call), inputs)
    known = {**inputs, **results, "x": results.get(TOTAL, inputs["x"])}
    saved = {n: known[n] for n in call.but(backward=True).rows if n in known and n != MESSAGES}
    moving = {
        n: results[n] for n in (Y, TOTAL, SCALE) if n in results and results[n].dtype != "int8"
    }
    return results, _tangents(call, saved, varied, moving) if moving else {}


def _tangents(call: Call, saved: Arrays, varied: Arrays, results: Arrays) -> Arrays:
    """Of those results. `saved` has the arrays that the backward call takes."""
    found = _tangent_p.bind(
        *saved.values(),
        *varied.values(),
        call=call.but(backward=False, results=tuple(results)),
        names=(tuple(saved), tuple(varied)),
        types=tuple(jax.typeof(result).to_tangent_aval() for result in results.values()),
    )
    return dict(zip(results, found, strict=True))


def _saved_and_varied(operands: Sequence[Any], names: Any) -> tuple[Arrays, Arrays]:
    saved = dict(zip(names[0], operands, strict=False))
    return saved, dict(zip(names[1], operands[len(saved) :], strict=True))


def _evaluate(*operands: jax.Array, call: Call, names: Any, types: Any) -> list[jax.Array]:
    if call.stages.quantizes:
        raise ValueError("a norm that quantizes has no derivative")
    found = for_each_repeat(call, _forward_tangents)(*_saved_and_varied(operands, names))
    return [_as_typed(found[name], kind) for name, kind in zip(call.results, types, strict=True)]


def _forward_tangents(call: Call, saved: Arrays, varied: Arrays) -> Arrays:
    if _is_plain(call, saved):
        backward = call.but(backward=True, results=("dx",))
        return {Y: _on_all_ranks(backward, {**saved, "dy": varied["x"]})["dx"]}
    wide = _formula.wide_dtype([*saved.values(), *varied.values()])
    moved = {name: tangent.astype(wide) for name, tangent in varied.items()}
    if "residual" in moved:
        moved["x"] = moved.pop("residual") + moved.get("x", 0)
    primals = {name: saved[name].astype(wide) for name in moved}
    _, y = jax.jvp(functools.partial(_by_formula, call, saved), (primals,), (moved,))
    return {Y: y, TOTAL: moved["x"] if "x" in moved else jnp.zeros_like(y)}


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, names: Any, **_: Any) -> Any:
    saved, varied = _saved_and_varied(operands, names)
    wanted = {name: t.aval.dtype for name, t in varied.items() if ad.is_undefined_primal(t)}
    given = {n: c for n, c in zip(call.results, cotangents, strict=True) if type(c) is not ad.Zero}
    if not given:
        return [None] * len(operands)
    found = for_each_repeat(call, functools.partial(_gradients, wanted))(saved, given)
    return [None] * len(saved) + [found.get(name) for name in varied]


def _gradients(wanted: Mapping[str, Any], call: Call, saved: Arrays, given: Arrays) -> Arrays:
    """From cotangents of a forward call's results, those of its inputs, in the dtypes wanted."""
    # An 8-bit y has no gradient, which the core says once it has a dy that it can take.
    has_dy = Y in given and given[Y].dtype.itemsize > 1
    inputs = {**saved, "dy": given[Y] if has_dy else jnp.zeros_like(saved["x"])}
    if TOTAL in given:
        inputs["dtotal"] = given[TOTAL]
    sources = {name: "dx" if name == "residual" else f"d{name}" for name in wanted}
    copy_dtype = None
    for name in "x", "residual":  # these share dx, which has the dtype of their total
        if name in wanted and wanted[name] != inputs["x"].dtype and not copy_dtype:
            sources[name], copy_dtype = "dx_copy", wanted[name].name
    results = tuple(dict.fromkeys(["dx"] * bool(copy_dtype) + [*sources.values()]))
    found = _on_all_ranks(call.but(backward=True, results=results, copy_dtype=copy_dtype), inputs)
    return {name: found[source].astype(wanted[name]) for name, source in sources.items()}


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    def evaluate(own: Mapping[int, Any]) -> list[jax.Array]:
        return _evaluate(*(own.get(*each) for each in enumerate(primals)), **parameters)

    moved = _nonzero(dict(enumerate(tangents)))
    _, found = jax.jvp(evaluate, ({place: primals[place] for place in moved},), (moved,))
    return _tangent_p.bind(*primals, **parameters), found  # which can still be transposed


# The derivative of a backward call


def _backward_jvp(call: Call, inputs: Arrays, varied: Arrays) -> tuple[Arrays, Arrays]:
    results = run(call, inputs)
    own = {name: array for name, array in inputs.items() if name != MESSAGES}
    if _is_plain(call, own):
        moved = for_each_repeat(call, _plain_backward_tangents)(own, varied, results["dx"])
    else:
        moved = for_each_repeat(call, _backward_tangents)(own, varied)
    return results, {name: _as_typed(moved[name], jax.typeof(results[name])) for name in moved}


def _backward_transpose(cotangents: Sequence[Any], *operands: Any, call: Call, names: Any) -> Any:
    """A backward call is linear in dy and dtotal. Its transpose is the forward call's tangent."""
    inputs, results = dict(zip(names, operands, strict=True)), {"dy": Y, "dtotal": TOTAL}
    linear = {n: each.aval for n, each in inputs.items() if ad.is_undefined_primal(each)}
    if not (call.backward and linear.keys() <= {*results, MESSAGES}):
        raise ValueError(f"a norm is not linear in {' and '.join(linear)}, so it has no transpose")
    given = _nonzero(dict(zip(call.results, cotangents, strict=True)))
    if not given or MESSAGES in call.results:  # the tangent makes its own exchange
        return [None] * len(operands)
    sources = {"dx_copy": "residual"} | {n: call.rows[n].model for n in given if n != "dx_copy"}
    varied = {str(sources[name]): each for name, each in given.items()}
    saved = {n: each for n, each in inputs.items() if n not in (*results, MESSAGES)}
    models = {results[n]: ad.zeros_like_aval(kind) for n, kind in linear.items() if n in results}
    found = _tangents(call.but(copy_dtype=None), saved, varied, models)
    return [found.get(results.get(name, "")) for name in names]


def _backward_tangents(call: Call, inputs: Arrays, varied: Arrays) -> Arrays:
    sources = {name: call.rows[name].model or "x" for name in call.results}
    wide = _formula.wide_dtype(inputs.values())  # so that nothing is rounded on the way

    def gradients(moved: Arrays) -> Arrays:
        arrays = {**inputs, **moved}
        learned = {name: arrays[name].astype(wide) for name in sources.values()}
        y, pullback = jax.vjp(functools.partial(_by_formula, call, arrays), learned)
        (found,) = pullback(_as_typed(arrays["dy"], jax.typeof(y)))
        if "x" in found and "dtotal" in arrays:
            found["x"] += _as_typed(arrays["dtotal"], jax.typeof(found["x"]))
        return {name: found[source] for name, source in sources.items()}

    primals, moved = ({n: each[n].astype(wide) for n in varied} for each in (inputs, varied))
    return jax.jvp(gradients, (primals,), (moved,))[1]


def _plain_backward_tangents(call: Call, inputs: Arrays, varied: Arrays, dx: jax.Array) -> Arrays:
    """With <a> for the average over a statistic and w for the tangent of x, J dy moves by

    -rstd * (<x̂ dy> J w + <x̂ w> J dy + <w J dy> x̂).
    """
    x, saved = inputs["x"], {name: each for name, each in inputs.items() if name != "dy"}

    def times_jacobian(values: jax.Array) -> jax.Array:
        return _tangents(call, saved, {"x": values}, {Y: x})[Y]

    def like_x(values: jax.Array) -> jax.Array:
        return _formula.masked(_as_typed(values, jax.typeof(x)), inputs)

    if "x" not in varied:
        return {"dx": times_jacobian(like_x(varied["dy"]))}
    w, standard = _formula.masked(varied["x"], inputs), _standardized(call, inputs, x)
    rstd = _rstd_of(call, x, _formula.unclamped_rstd(call, inputs, x), selectors(inputs))

    def factor(values: jax.Array) -> jax.Array:
        return -rstd * _formula.average(call, values, inputs)

    direction = factor(standard * like_x(inputs["dy"])) * w
    direction = direction + like_x(varied["dy"]) if "dy" in varied else direction
    moved = times_jacobian(direction) + factor(standard * w) * dx + factor(w * dx) * standard
    return {"dx": _formula.masked(moved, inputs)}


def _rstd_of(call: Call, x: jax.Array, rstd: jax.Array, chosen: Arrays) -> jax.Array:
    """The same rstd, as a function of x for the next derivative."""
    types = (jax.typeof(rstd),)
    return _rstd_p.bind(x, rstd, *chosen.values(), call=call, names=tuple(chosen), types=types)[0]


def _rstd_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, names: Any, **_: Any
) -> Any:
    def tangent(
        call: Call, x: jax.Array, rstd: jax.Array, w: jax.Array, chosen: Arrays
    ) -> jax.Array:
        products = _standardized(call, chosen, x) * _formula.masked(w, chosen)
        return -rstd * (rstd * _formula.average(call, products, chosen))

    x, chosen = primals[0], dict(zip(names, primals[2:], strict=True))
    rstd, w = _rstd_of(call, x, primals[1], chosen), ad.instantiate_zeros(tangents[0])
    return [rstd], [for_each_repeat(call, tangent)(x, rstd, w, chosen)]


def _primitive(name: str, evaluate: Callable[..., Any], jvp: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: types)
    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = functools.partial(by_repeating, primitive)
    return primitive


ad.primitive_jvps[norm_p] = _jvp
ad.primitive_transposes[norm_p] = _backward_transpose
_rstd_p = _primitive("pynorm_rstd", lambda x, rstd, *_, **__: [rstd], _rstd_jvp)
_tangent_p = _primitive("pynorm_tangent", _evaluate, _tangent_jvp)
ad.primitive_transposes[_tangent_p] = _transpose
may_be_partitioned(_tangent_p)
