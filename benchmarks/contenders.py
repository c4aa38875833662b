"""Each library's way of running a workload. A contender gives a function per mode that it has:
"fwd" returns y, or if it is quantized q and the scale. "step" returns y and dx after finding all
the gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import FUSED, LIMITS, Workload

import pynorm
from pynorm._ops._vjp import backward_arguments

Arrays = dict[str, np.ndarray]
Modes = dict[str, Callable[[], Any]]
LEARNED = ("x", "residual", "gate", "skip", "weight", "bias")
_LEAST_SCALE = float(np.finfo(np.float32).tiny)


def ours(work: Workload, arrays: Arrays, dy: np.ndarray) -> Modes:
    arguments = arrays | work.options()
    forward = functools.partial(getattr(pynorm, work.operator), **arguments)
    if work.quantized:
        return {"fwd": forward}
    backward = getattr(pynorm, f"{work.operator}_backward")
    remembered = backward_arguments(arguments)

    def step() -> Any:
        y, stats = forward(return_stats=True)
        return y, backward(dy, arrays["x"], stats, **remembered).dx

    def residual_step() -> Any:
        y, total, stats = forward(return_stats=True)
        return y, backward(dy, total, stats, **remembered, dtotal=arrays["residual"]).dx

    if work.has_residual:
        return {"fwd": lambda: forward()[0], "step": residual_step}
    return {"fwd": forward, "step": step}


def torch_forward(work: Workload) -> Callable[..., Any]:
    """The workload as a model would write it. It takes the arrays in their order."""
    import torch
    import torch.nn.functional as F

    def norm(x: Any, weight: Any = None, bias: Any = None, *running: Any) -> Any:
        if work.operator == "group_norm":
            return F.group_norm(x, work.groups, weight, bias, work.eps)
        if work.operator == "instance_norm":
            return F.instance_norm(x, weight=weight, bias=bias, eps=work.eps)
        if work.operator == "batch_norm":
            mean, variance = running or (None, None)
            return F.batch_norm(x, mean, variance, weight, bias, work.training, eps=work.eps)
        if work.operator == "l2_normalize":
            return F.normalize(x, dim=work.axis, eps=work.eps)
        rows = x if work.axis == -1 else x.movedim(work.axis, -1)
        if "rms" in work.operator:
            y = F.rms_norm(rows, length, weight, work.eps)
        else:
            y = F.layer_norm(rows, length, weight, bias, work.eps)
        return y if work.axis == -1 else y.movedim(-1, work.axis)

    def activated(y: Any) -> Any:
        return getattr(F, work.activation)(y) if work.activation else y

    def plain(x: Any, *parameters: Any) -> Any:
        return activated(norm(x, *parameters))

    def modulated(x: Any, weight: Any, bias: Any) -> Any:
        return activated(norm(x) * (1 + weight) + bias)

    def with_skip(x: Any, skip: Any, *parameters: Any) -> Any:
        return activated(norm(x, *parameters) + skip)

    def gated(x: Any, gate: Any, weight: Any) -> Any:
        return norm(x, weight) * F.silu(gate)

    def with_residual(x: Any, residual: Any, *parameters: Any) -> Any:
        total = x + residual
        if work.total_dtype:
            return norm(total, *(each.to(total.dtype) for each in parameters)).to(x.dtype), total
        return norm(total, *parameters), total

    def quantized(x: Any, weight: Any) -> Any:
        y, limit = norm(x.float(), weight.float()), LIMITS[work.quantized]
        scale = (y.abs().amax(-1, keepdim=True) / limit).clamp(min=_LEAST_SCALE)
        q = (y / scale).clamp(-limit, limit)
        q = q.round() if work.quantized == "int8" else q
        return q.to(getattr(torch, work.quantized)), scale

    length = (work.shape[work.axis],)
    forms = {
        modulated: work.modulated,
        with_skip: work.skip,
        gated: work.gated,
        with_residual: work.has_residual,
        quantized: work.quantized,
    }
    return next(filter(forms.get, forms), plain)


def pytorch(work: Workload, arrays: Arrays, dy: np.ndarray, compiled: bool) -> Modes:
    import torch

    def tensor(array: np.ndarray) -> Any:
        dtype = getattr(torch, array.dtype.name)
        shared = torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        return shared.movedim(work.axis, 1) if work.per_channel and array.ndim > 1 else shared

    forward = torch_forward(work)
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False)
    plain = [tensor(array) for array in arrays.values()]
    if work.quantized:
        return {"fwd": lambda: forward(*plain)}
    tracked = [tensor(array).requires_grad_(name in LEARNED) for name, array in arrays.items()]
    learned = [each for each in tracked if each.requires_grad]
    incoming = (tensor(dy), plain[1]) if work.has_residual else tensor(dy)

    def step() -> Any:
        results = forward(*tracked)
        dx = torch.autograd.grad(results, learned, incoming)[0]
        return results[0] if work.has_residual else results, dx

    return {
        "fwd": lambda: forward(*plain)[0] if work.has_residual else forward(*plain),
        "step": step,
    }


def jax_jit(work: Workload, arrays: Arrays, dy: np.ndarray) -> Modes:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    axis = work.axis % len(work.shape)
    wide = jnp.float64 if work.dtype == "float64" else jnp.float32
    shape, axes = work.shape, (axis,)
    if work.operator == "batch_norm":
        axes = tuple(a for a in range(len(shape)) if a != axis)
    elif work.per_channel:
        shape = (*shape[:axis], work.groups or shape[axis], -1, *shape[axis + 1 :])
        axes = tuple(a for a in range(1, len(shape)) if a != axis)

    def forward(learned: dict[str, Any], fixed: dict[str, Any]) -> Any:
        along = [-1 if a == axis else 1 for a in range(len(work.shape))]
        given = {
            name: (array.reshape(along) if array.ndim == 1 else array).astype(wide)
            for name, array in (learned | fixed).items()
        }
        total = learned["x"] + learned["residual"] if work.has_residual else learned["x"]
        x = total.astype(wide).reshape(shape)
        if not work.training:
            x, square = x - given["running_mean"], given["running_var"]
        elif work.operator == "l2_normalize":
            square = jnp.sum(x * x, axes, keepdims=True)
        else:
            x = x if "rms" in work.operator else x - jnp.mean(x, axes, keepdims=True)
            square = jnp.mean(x * x, axes, keepdims=True)
        y = (x * jax.lax.rsqrt(square + work.eps)).reshape(work.shape)
        if "weight" in given:
            y = y * (1 + given["weight"] if work.modulated else given["weight"])
        y = y + given["bias"] if "bias" in given else y
        y = y + given["skip"] if work.skip else y
        y = y * jax.nn.silu(given["gate"]) if work.gated else y
        y = getattr(jax.nn, work.activation)(y) if work.activation else y
        if work.quantized:
            return quantize(y, LIMITS[work.quantized])
        return (y.astype(work.dtype), total) if work.has_residual else (y.astype(work.dtype),)

    def quantize(y: Any, limit: int) -> Any:
        scale = jnp.maximum(jnp.abs(y).max(-1, keepdims=True) / limit, _LEAST_SCALE)
        q = jnp.clip(y / scale, -limit, limit)
        return (q.round() if work.quantized == "int8" else q).astype(work.quantized), scale

    def both(learned: dict[str, Any], fixed: dict[str, Any], dy: Any) -> Any:
        results, pullback = jax.vjp(lambda each: forward(each, fixed), learned)
        return results, pullback((dy, learned["residual"]) if work.has_residual else (dy,))[0]

    learned = {name: jnp.asarray(array) for name, array in arrays.items() if name in LEARNED}
    fixed = {name: jnp.asarray(array) for name, array in arrays.items() if name not in LEARNED}
    fast_forward, fast_both, incoming = jax.jit(forward), jax.jit(both), jnp.asarray(dy)

    def step() -> Any:
        results, gradients = jax.block_until_ready(fast_both(learned, fixed, incoming))
        return results[0], gradients["x"]

    if work.quantized:
        return {"fwd": lambda: jax.block_until_ready(fast_forward(learned, fixed))}
    return {"fwd": lambda: fast_forward(learned, fixed)[0].block_until_ready(), "step": step}


def onnx_runtime(work: Workload, arrays: Arrays, dy: np.ndarray) -> Modes:
    """Forward only, and only where it has a kernel for the operator and the dtype."""
    import onnxruntime
    from onnx import helper, numpy_helper

    if work.dtype == "bfloat16" or work in FUSED:
        return {}
    nodes: list[Any] = []

    def node(kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        names = [f"value{len(nodes)}_{i}" for i in range(outputs)]
        nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    constants = {name: array for name, array in arrays.items() if array.ndim == 1}
    if work.operator == "batch_norm" and work.training:
        constants |= dict.fromkeys(("running_mean", "running_var"), arrays["weight"])
    kind, attributes = {
        "layer_norm": ("LayerNormalization", {}),
        "rms_norm": ("RMSNormalization", {}),
        "l2_normalize": ("LpNormalization", {}),
        "group_norm": ("GroupNormalization", {"num_groups": work.groups}),
        "instance_norm": ("InstanceNormalization", {}),
        "batch_norm": (
            "BatchNormalization",
            {"training_mode": 1, "outputs": 3} if work.training else {},
        ),
    }[work.operator.removeprefix("add_")]
    is_l2 = work.operator == "l2_normalize"
    attributes |= {"axis": work.axis} if is_l2 else {"epsilon": work.eps}
    in_place = list(range(len(work.shape)))
    order = np.delete(in_place, work.axis).tolist()
    order.insert(1 if work.per_channel else len(order), in_place[work.axis])
    moves = order != in_place and not is_l2

    y = total = node("Add", "x", "residual") if work.has_residual else "x"
    y = node("Transpose", y, perm=order) if moves else y
    y = node(kind, y, *constants, **attributes)
    y = node("Transpose", y, perm=np.argsort(order).tolist()) if moves else y
    if work.activation:
        y = node("Relu", y) if work.activation == "relu" else node("Mul", y, node("Sigmoid", y))

    def described(names: Any) -> list[Any]:
        element = helper.np_dtype_to_tensor_dtype(dy.dtype)
        return [helper.make_tensor_value_info(name, element, work.shape) for name in names]

    feed = {name: array for name, array in arrays.items() if name not in constants}
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    results = described([y, total] if work.has_residual else [y])
    graph = helper.make_graph(nodes, "norm", described(feed), results, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = pynorm.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return {}
    return {"fwd": lambda: session.run(None, feed)[0]}


Contender = Callable[[Workload, Arrays, np.ndarray], Modes]

PEERS: dict[str, Contender] = {
    "eager": functools.partial(pytorch, compiled=False),
    "compile": functools.partial(pytorch, compiled=True),
    "jax": jax_jit,
    "onnx": onnx_runtime,
}
