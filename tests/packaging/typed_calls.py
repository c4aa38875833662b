"""What a type checker must know about a user's calls. scripts/lint runs mypy on this."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import pynorm
from pynorm import Stats
from pynorm.distributed import Communicator

Result = NDArray[Any]


def numpy_gives_numpy(x: NDArray[np.float32], comm: Communicator) -> None:
    assert_type(pynorm.layer_norm(x, x[0], axis=(0, 1)), Result)
    assert_type(pynorm.rms_norm([1.0, 2.0], weight_offset=1), Result)
    assert_type(pynorm.l2_normalize(x, eps_mode="max", out=x), Result)
    assert_type(pynorm.group_norm(x, 2, activation="silu"), Result)
    assert_type(pynorm.instance_norm(x, return_stats=False), Result)
    assert_type(pynorm.batch_norm(x, training=True, running_mean=None), Result)
    assert_type(pynorm.sync_batch_norm(x, comm=comm, training=True), Result)
    assert_type(pynorm.add_layer_norm(x, x), tuple[Result, Result])
    assert_type(pynorm.add_rms_norm(x, x, out=(x, None)), tuple[Result, Result])


def tensors_give_tensors(x: torch.Tensor, parameter: torch.nn.Parameter) -> None:
    assert_type(pynorm.layer_norm(x), torch.Tensor)
    assert_type(pynorm.l2_normalize(parameter), torch.Tensor)
    assert_type(pynorm.add_rms_norm(x, x), tuple[torch.Tensor, torch.Tensor])


def fused_forms(x: NDArray[np.float32], t: torch.Tensor) -> None:
    assert_type(pynorm.layer_norm(x, x, x, weight_offset=1, dtype="float16"), Result)
    assert_type(pynorm.add_rms_norm(x, x, bias=x, total_dtype=np.float64), tuple[Result, Result])
    assert_type(pynorm.batch_norm(t, training=True, skip=t, activation="gelu"), torch.Tensor)
    assert_type(pynorm.gated_rms_norm(t, t, gate_first=True), torch.Tensor)
    assert_type(pynorm.quantized_rms_norm(x, dtype="int8", block=8), tuple[Result, Any])
    with_total = pynorm.quantized_layer_norm(t, dtype=torch.int8, residual=t)
    assert_type(with_total, tuple[torch.Tensor, Any, torch.Tensor])


def gradients_unpack(x: NDArray[np.float32], stats: Stats) -> None:
    _dx, _dweight, _dbias = pynorm.group_norm_backward(x, x, stats, 2)
    _dx, _dweight, _dbias, _dskip = pynorm.group_norm_backward(x, x, stats, 2, skip=x)


def statistics_come_last(x: NDArray[np.float32], t: torch.Tensor) -> None:
    assert_type(pynorm.layer_norm(x, return_stats=True), tuple[Result, Stats])
    assert_type(pynorm.group_norm(t, 2, return_stats=True), tuple[torch.Tensor, Stats])
    assert_type(pynorm.add_layer_norm(x, x, return_stats=True), tuple[Result, Result, Stats])


def nothing_is_claimed_of_other_calls(x: NDArray[np.float32], other: object, flag: bool) -> None:
    assert_type(pynorm.layer_norm(other), Any)
    assert_type(pynorm.layer_norm(x, return_stats=flag), Any)


def mistakes_are_reported(x: NDArray[np.float32]) -> None:
    """mypy fails on an `ignore` that it has no use for."""
    pynorm.batch_norm(x)  # type: ignore[call-overload]
    pynorm.l2_normalize(x, weight_offset=1)  # type: ignore[call-overload]
    pynorm.group_norm(x, 2, activation="tanh")  # type: ignore[call-overload]
    pynorm.quantized_rms_norm(x)  # type: ignore[call-overload]
