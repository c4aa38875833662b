"""The fused forms beyond the table of calls: their dtypes, layers and errors."""

import contextlib
import copy
import pickle
from typing import get_args
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import pynorm.torch
from pynorm._binding._results import Activation
from pynorm.torch import functional as ours

from .support import (
    PassOperators,
    assert_near,
    cotangent,
    on_kernels,
    operators_run,
    randomized,
    value_and_gradients,
)

SHAPE = (4, 6, 5, 6)
BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
WAYS = {"kernels": on_kernels, "pytorch": PassOperators}
either_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
FUNCTIONS = {
    "layer": lambda x, w, **k: ours.layer_norm(x, [6], w, **k),
    "rms": lambda x, w, **k: ours.rms_norm(x, [6], w, 1e-6, **k),
    "add": lambda x, w, **k: ours.add_rms_norm(x, torch.zeros_like(x), [6], w, 1e-6, **k)[0],
    "gated": lambda x, w, **k: ours.gated_rms_norm(x, torch.ones_like(x), [6], w, 1e-6, **k),
    "normalize": lambda x, w, **k: ours.normalize(x, **k),
    "group": lambda x, w, **k: ours.group_norm(x, 2, w, **k),
    "instance": lambda x, w, **k: ours.instance_norm(x, weight=w, **k),
    "batch": lambda x, w, **k: ours.batch_norm(x, None, None, w, training=True, **k),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def leaf(shape=SHAPE, dtype=torch.float64):
    return torch.randn(shape).to(dtype).requires_grad_()


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


@every_function
@either_way
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "float16")], ids="-".join)
def test_the_result_may_have_another_dtype(function, way, dtypes):
    given, asked = (getattr(torch, name) for name in dtypes)
    x, weight = leaf(dtype=given), leaf([6], torch.float32)
    with way():
        y = function(x, weight, dtype=dtypes[1])
        found = torch.autograd.grad(y, [x, weight], cotangent(y), materialize_grads=True)
    wide = x.double(), weight.double()
    exact_y = function(*wide)
    exact = torch.autograd.grad(exact_y, wide, cotangent(y).double(), materialize_grads=True)
    assert [each.dtype for each in (y, *found)] == [asked, given, torch.float32]
    for each, wanted in zip((y, *found), (exact_y, *exact), strict=True):
        assert_near([each], [wanted], BOUNDS[each.dtype])


@pytest.mark.parametrize("dtype", ["float16", torch.float16, np.float16, np.dtype("float16")])
def test_a_dtype_is_a_name_or_any_librarys(dtype):
    assert ours.layer_norm(leaf(), [6], dtype=dtype).dtype is torch.float16
    assert pynorm.torch.GroupNorm(2, 6, output_dtype=dtype)(leaf()).dtype is torch.float16


@either_way
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("total_dtype", [torch.float32, None], ids=["wide total", "narrow total"])
def test_each_term_of_a_total_has_a_gradient_in_its_own_dtype(way, create_graph, total_dtype):
    x, residual = leaf(dtype=torch.bfloat16), leaf(dtype=torch.float32)
    with way():
        y, total = ours.add_layer_norm(x, residual, [6], total_dtype=total_dtype)
    assert y.dtype is torch.bfloat16
    assert_close(total, (x + residual).to(total_dtype or x.dtype), rtol=0, atol=0)

    given = [cotangent(y), cotangent(total).flip(0)]
    dx, dresidual = torch.autograd.grad([y, total], [x, residual], given, create_graph=create_graph)
    stored = total.detach().double().requires_grad_()
    exact_y = F.layer_norm(stored, [6])
    exact = torch.autograd.grad(exact_y, stored, given[0].double())[0] + given[1]
    assert (dx.dtype, dresidual.dtype) == (x.dtype, residual.dtype)
    assert_near([y, dx], [exact_y, exact], BOUNDS[x.dtype])
    assert_near([dresidual], [exact], BOUNDS[total.dtype])


def test_a_float32_stream_is_not_cast_in_a_pass_of_its_own():
    x, residual = leaf(dtype=torch.bfloat16), leaf(dtype=torch.float32)
    given = [torch.ones_like(x), torch.ones_like(residual)]
    with operators_run() as names:
        results = ours.add_rms_norm(x, residual, [6], total_dtype=torch.float32)
        torch.autograd.grad(results, [x, residual], given)
    assert not names & {"aten::_to_copy", "aten::copy_", "aten::add"}


@pytest.mark.parametrize("name", ["layer", "normalize", "group"])
def test_autocast_on_a_gpu_gives_float32_and_saves_the_input_as_it_is(name):
    x, weight = leaf(dtype=torch.float16), leaf([6], torch.float32)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.is_autocast_enabled", lambda device: device == "cuda"),
        saved_tensors() as saved,
    ):
        y = FUNCTIONS[name](x, weight)
    assert y.dtype is torch.float32
    assert [each.data_ptr() for each in saved if each.shape == x.shape] == [x.data_ptr()]
    assert_near([y], [FUNCTIONS[name](x.double(), weight.double())], 2e-6)


OPERANDS = {
    "gate after": lambda x, z: ours.gated_rms_norm(x, z, [6]),
    "gate first": lambda x, z: ours.gated_rms_norm(x, z, [6], gate_first=True),
    "skip": lambda x, z: ours.group_norm(x, 2, skip=z),
    "skip, silu": lambda x, z: ours.batch_norm(
        x, None, None, training=True, skip=z, activation="silu"
    ),
    "skip, tracking": lambda x, z: ours.instance_norm(
        x, torch.zeros(6), torch.ones(6), skip=z, activation="silu"
    ),
    "weight": lambda x, z: ours.layer_norm(x, [6], z),
    "bias": lambda x, z: ours.layer_norm(x, [6], None, z),
}


@pytest.mark.parametrize("function", OPERANDS.values(), ids=OPERANDS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_second_array_alone_may_need_a_gradient_and_have_another_dtype(function, create_graph):
    x, z = leaf().detach(), leaf(dtype=torch.float32)
    with on_kernels():
        y = function(x, z)
    (found,) = torch.autograd.grad(y, z, cotangent(y), create_graph=create_graph)
    with PassOperators():
        exact = value_and_gradients(lambda z: function(x, z), [z.double()])
    assert found.dtype is z.dtype
    assert_near([y, found], exact, 1e-6)


@pytest.mark.parametrize("activation", get_args(get_args(Activation)[0]))
@pytest.mark.parametrize("create_graph", [False, True])
def test_every_activation_is_pytorchs(activation, create_graph):
    name = activation.removesuffix("_tanh")
    keywords = {} if name == activation else {"approximate": "tanh"}
    leaves = [x := leaf(), skip := leaf()]
    with on_kernels():
        y = ours.group_norm(x, 2, skip=skip, activation=activation)
    found = [y, *torch.autograd.grad(y, leaves, cotangent(y), create_graph=create_graph)]
    exact = value_and_gradients(
        lambda x, z: getattr(F, name)(F.group_norm(x, 2) + z, **keywords), leaves
    )
    assert_near(found, exact, 1e-12)


@pytest.mark.parametrize("name", ["skip", "bias"])
def test_what_is_only_added_is_not_kept_for_the_backward_pass(name):
    x, z = leaf(), leaf()
    with saved_tensors() as saved:
        OPERANDS[name](x, z)
    assert [each.data_ptr() for each in saved if each.untyped_storage().size() >= x.nbytes] == [
        x.data_ptr()
    ]


def _channel_layer(name, *arguments, offset=0.0, **keywords):
    def expected(layer, x, skip):
        theirs = getattr(torch.nn, name)(*arguments, **keywords).double()
        theirs.load_state_dict(layer.state_dict() | {"weight": layer.weight + offset})
        return F.gelu(theirs(x) + skip)

    options = {"activation": "gelu"} | ({"weight_offset": offset} if offset else {})
    return getattr(pynorm.torch, name), arguments, keywords | options, expected


# The class, its arguments and keywords, and what it should make of x and a second array.
LAYERS = {
    "LayerNorm": (
        pynorm.torch.LayerNorm,
        [6],
        {"weight_offset": 1.0, "total_dtype": torch.float64},
        lambda m, x, z: (F.layer_norm(x + z, [6], m.weight + 1, m.bias), x + z),
    ),
    "RMSNorm": (
        pynorm.torch.RMSNorm,
        [6],
        {"bias": True},
        lambda m, x, z: (F.rms_norm(x + z, [6], m.weight) + m.bias, x + z),
    ),
    "GatedRMSNorm": (
        pynorm.torch.GatedRMSNorm,
        [6],
        {"gate_first": True, "axis": 1, "weight_offset": 1.0},
        lambda m, x, z: F.rms_norm((x * F.silu(z)).movedim(1, 3), [6], m.weight + 1).movedim(3, 1),
    ),
    "GroupNorm": _channel_layer("GroupNorm", 2, 6, offset=1.0),
    "InstanceNorm2d": _channel_layer("InstanceNorm2d", 6, offset=1.0, affine=True),
    "InstanceNorm3d, no batch": _channel_layer("InstanceNorm3d", 4, affine=True),
    "BatchNorm2d": _channel_layer("BatchNorm2d", 6),
    "SyncBatchNorm": _channel_layer("SyncBatchNorm", 6),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_the_keywords_and_a_second_array(name):
    cls, arguments, keywords, expected = LAYERS[name]
    layer = cls(*arguments, **keywords, output_dtype="float32", dtype=torch.float64)
    assert (layer.weight + keywords.get("weight_offset", 0) == 1).all()
    assert "output_dtype=torch.float32" in repr(layer)
    layer, x, z = pickle.loads(pickle.dumps(randomized(layer))), leaf(), leaf()
    exact = expected(copy.deepcopy(layer), x, z)
    with on_kernels():
        found = layer(x, z)
    if isinstance(exact, tuple):
        assert_close(found[1], exact[1])
        found, exact = found[0], exact[0]
    assert_close(found, exact.float())


def test_an_rms_norms_bias_is_a_parameter_that_starts_at_zero():
    assert list(pynorm.torch.RMSNorm(6).state_dict()) == ["weight"]
    layer = randomized(pynorm.torch.RMSNorm(6, bias=True, weight_offset=1.0))
    layer.reset_parameters()
    assert_close(layer.state_dict(), {"weight": torch.zeros(6), "bias": torch.zeros(6)})


def test_an_instance_norm_warns_of_other_channels_as_pytorchs_does():
    x = leaf()
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert_close(pynorm.torch.InstanceNorm2d(5)(x), F.instance_norm(x))
    layer = pynorm.torch.InstanceNorm2d(5, track_running_stats=True).double()
    with pytest.raises(ValueError, match="to match num_features"):
        pynorm.torch.InstanceNorm2d(5, affine=True)(x)
    with pytest.raises(RuntimeError, match="running_mean"):
        layer(x)
    assert not layer.running_mean.any()


def _ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


REFUSED = {
    "weight has shape \\(3, 1, 1, 6\\)": lambda x, _: ours.layer_norm(x, [6], _ones(3, 1, 1, 6)),
    "bias has shape \\(5,\\)": lambda x, _: ours.rms_norm(x, [6], bias=_ones(5)),
    "weight has shape \\(6, 5, 1\\)": lambda x, _: ours.group_norm(x, 2, _ones(6, 5, 1)),
    "bias has shape \\(4, 6, 1, 1\\)": lambda x, running: ours.batch_norm(
        x, *running, None, _ones(4, 6, 1, 1), True
    ),
    "gate has shape \\(6,\\)": lambda x, _: ours.gated_rms_norm(x, _ones(6), [6]),
    "weight_offset must be a number": lambda x, _: ours.rms_norm(x, [6], weight_offset=0 * x.sum()),
    "weight_offset must be finite": lambda x, _: ours.rms_norm(x, [6], weight_offset=torch.nan),
    "negative_slope must be a number": lambda x, _: ours.group_norm(x, 2, negative_slope=x.sum()),
    "gate must be a tensor": lambda x, _: ours.gated_rms_norm(x, None, [6]),
    "activation must be one of": lambda x, _: ours.gated_rms_norm(x, x, [6], activation="relu"),
    "skip has shape \\(1, 6, 5, 6\\)": lambda x, running: ours.batch_norm(
        x, *running, training=True, skip=x[:1]
    ),
    "skip has shape \\(6, 4, 5, 6\\)": lambda x, running: ours.instance_norm(
        x, *running, skip=x.transpose(0, 1)
    ),
    "skip must have a floating-point dtype": lambda x, _: ours.group_norm(x, 2, skip=x.int()),
    "dtype must be one of .* got torch.int8": lambda x, _: ours.rms_norm(x, [6], dtype=torch.int8),
    "dtype must be one of .* got 'float12'": lambda x, running: ours.batch_norm(
        x, *running, training=True, dtype="float12"
    ),
    "total_dtype must be one of": lambda x, _: ours.add_rms_norm(x, x, [6], total_dtype="int32"),
    "output_dtype must be one of": lambda x, _: pynorm.torch.LayerNorm(6, output_dtype=int),
}


@either_way
@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_argument_is_named_and_nothing_is_written(way, message):
    running = _ones(2, 6)
    with pytest.raises((ValueError, TypeError), match=f"^{message}"), way():
        REFUSED[message](leaf(), running)
    assert (running == 1).all()
