"""ONNX Runtime on the CPU: forward only, and only where it has the operator and the dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import pynorm
from benchmarks.contest import Passes
from benchmarks.norms.cases import EPS, INCOMING, Arrays, Norm, as_numpy


def runtime(case: Norm) -> Callable[[Arrays], Passes | None]:
    return partial(_passes, case)


def _passes(case: Norm, tensors: Arrays) -> Passes | None:
    is_fused = case.modulated or case.skip or case.gated or case.quantized or case.total_dtype
    if is_fused or case.dtype == "bfloat16" or case.activation not in (None, "relu", "silu"):
        return None
    arrays = {name: as_numpy(each) for name, each in tensors.items() if name not in INCOMING}
    nodes: list[Any] = []

    def node(kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        names = [f"value{len(nodes)}_{i}" for i in range(outputs)]
        nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    constants = {n: array.astype(case.dtype) for n, array in arrays.items() if array.ndim == 1}
    if case.operator == "batch_norm" and case.training:
        constants |= dict.fromkeys(("running_mean", "running_var"), constants["weight"])
    kind, attributes = {
        "layer_norm": ("LayerNormalization", {}),
        "rms_norm": ("RMSNormalization", {}),
        "l2_normalize": ("LpNormalization", {}),
        "group_norm": ("GroupNormalization", {"num_groups": case.groups}),
        "instance_norm": ("InstanceNormalization", {}),
        "batch_norm": (
            "BatchNormalization",
            {"training_mode": 1, "outputs": 3} if case.training else {},
        ),
    }[case.operator.removeprefix("add_")]
    is_l2 = case.operator == "l2_normalize"
    attributes |= {"axis": case.axis} if is_l2 else {"epsilon": EPS}
    in_place = list(range(len(case.shape)))
    order = np.delete(in_place, case.axis).tolist()
    order.insert(1 if case.per_channel else len(order), in_place[case.axis])
    moves = order != in_place and not is_l2

    y = total = node("Add", "x", "residual") if case.has_residual else "x"
    y = node("Transpose", y, perm=order) if moves else y
    y = node(kind, y, *constants, **attributes)
    y = node("Transpose", y, perm=np.argsort(order).tolist()) if moves else y
    if case.activation:
        y = node("Relu", y) if case.activation == "relu" else node("Mul", y, node("Sigmoid", y))

    def described(names: Any) -> list[Any]:
        element = helper.np_dtype_to_tensor_dtype(arrays["x"].dtype)
        return [helper.make_tensor_value_info(name, element, case.shape) for name in names]

    feed = {name: array for name, array in arrays.items() if name not in constants}
    stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    results = described([y, total] if case.has_residual else [y])
    graph = helper.make_graph(nodes, "norm", described(feed), results, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = pynorm.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    return Passes(lambda: session.run(None, feed)[0])
