import inspect
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from pynorm.torch import functional as ours
from pynorm.torch._routes import _formula, _kernel

from .support import (
    CALLS,
    FUSED_CALLS,
    assert_near,
    on_kernels,
    operators_run,
    unaligned,
    value_and_gradients,
)

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "cut": lambda x: torch.cat([x, x], -1)[..., :6],
    "cut, channels last": lambda x: torch.cat([x, x], 1).to(memory_format=torch.channels_last)[
        :, :6
    ],
}


@pytest.mark.parametrize("name", [name for name in ours.__all__ if hasattr(F, name)])
def test_signatures_are_pytorchs_plus_keywords(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(getattr(ours, name)) == positional(getattr(F, name))


@every_call
def test_the_check_for_kernels_notices_pytorch(call):
    with pytest.raises(AssertionError), on_kernels():
        call.theirs(*call.arguments())


@every_call
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_values_and_gradients_come_from_the_kernels(call, layout):
    x, weight, bias = call.arguments(torch.float32)
    exact = value_and_gradients(call.theirs, [each.double() for each in (x, weight, bias)])
    with on_kernels():
        found = value_and_gradients(call.ours, [layout(x), weight, bias])
        with torch.no_grad():
            unrecorded = call.ours(layout(x), weight, bias)
        with torch.inference_mode():
            inferred = call.ours(layout(x.clone()), weight, bias)
    assert_near(found, exact, 1e-5)
    assert torch.equal(unrecorded, found[0])
    assert torch.equal(inferred, found[0])


@pytest.mark.parametrize(
    "name", [name for name in CALLS if not ("axis" in name or "add" in name or name in FUSED_CALLS)]
)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("grad", [False, True])
def test_strides_are_pytorchs_so_that_views_keep_working(name, layout, grad):
    call = CALLS[name]
    x, weight, bias = call.arguments()
    model = CALLS["batch"] if name.startswith("instance") else call  # which keeps channels last
    with torch.set_grad_enabled(grad):
        found, theirs = (f(layout(x), weight, bias) for f in (call.ours, model.theirs))
    assert found.stride() == theirs.stride()


FORMS = {
    "axis": lambda x, z: ours.layer_norm(x, [6], axis=1),
    "residual": lambda x, z: ours.add_rms_norm(x, z, [6]),
    "residual, axis": lambda x, z: ours.add_layer_norm(x, z, [5], axis=2),
    "offset, bias": lambda x, z: ours.rms_norm(x, [6], z, weight_offset=1, bias=z),
    "gate": lambda x, z: ours.gated_rms_norm(x, z, [6]),
    "group, skip": lambda x, z: ours.group_norm(x, 2, skip=z),
    "instance, skip": lambda x, z: ours.instance_norm(x, skip=z),
    "batch, skip": lambda x, z: ours.batch_norm(x, None, None, training=True, skip=z),
    "quantized": lambda x, z: ours.quantized_rms_norm(x, [6], dtype="int8", residual=z)[::2],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_formula_gives_the_kernels_strides(form, layout, monkeypatch):
    def strides():
        return tree_map(torch.Tensor.stride, form(x, z))

    x, z = layout(torch.randn(4, 6, 5, 6)), LAYOUTS["batch last"](torch.randn(4, 6, 5, 6))
    eager = strides()
    monkeypatch.setattr(
        _kernel, "forward", lambda *arguments: _formula.forward(*arguments[:5])[:-1]
    )
    monkeypatch.setattr(_kernel, "quantize", _formula.forward)
    assert tree_leaves(strides()) == tree_leaves(eager)


@every_call
def test_gradcheck_and_gradgradcheck(call):
    arguments = call.arguments(shape=(2, 6, 1, 6))
    assert gradcheck(call.ours, arguments, check_forward_ad=True)
    assert gradgradcheck(call.ours, arguments, fast_mode=True)


@every_call
def test_batched_gradients(call):
    x, weight, bias = call.arguments(shape=(2, 6, 1, 6))
    jacobian = torch.autograd.functional.jacobian
    found = jacobian(lambda x: call.ours(x, weight, bias), x, vectorize=True)
    assert_close(found, jacobian(lambda x: call.theirs(x, weight, bias), x))


def test_second_derivatives_where_the_weight_comes_from_x():
    x = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)

    def gradient(f):
        y = f.layer_norm(x, [6], x.sum(0))
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)

    assert_close(gradient(ours), gradient(F))


@every_call
@pytest.mark.parametrize("leaf", range(2))
def test_one_input_alone_may_need_a_gradient(call, leaf):
    arguments = call.arguments(grad=False)
    leaves = [arguments[leaf].requires_grad_()]
    if call.theirs(*arguments).requires_grad:
        found, exact = (value_and_gradients(f, arguments, leaves) for f in (call.ours, call.theirs))
        assert_close(found, exact)
    else:
        assert not call.ours(*arguments).requires_grad


@every_call
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(call, reentrant):
    arguments = call.arguments()
    with on_kernels():
        checkpoint(call.ours, *arguments, use_reentrant=reentrant).square().sum().backward()
    (exact,) = torch.autograd.grad(call.theirs(*arguments).square().sum(), arguments[0])
    assert_close(arguments[0].grad, exact)


@every_call
def test_autocast_with_float32_parameters(call):
    x, weight, bias = call.arguments(torch.float32)
    x = x.bfloat16()
    with torch.autocast("cpu"), on_kernels():
        found = value_and_gradients(call.ours, [x, weight, bias])
    assert [each.dtype for each in found] == [x.dtype, x.dtype, weight.dtype, bias.dtype]
    exact = value_and_gradients(call.theirs, [each.double() for each in (x, weight, bias)])
    assert_near(found, exact, 3e-2)


@pytest.mark.parametrize("used", [0, 1], ids=["y", "total"])
def test_one_result_of_an_add_form_may_go_unused(used):
    x, residual = torch.randn(2, 3, 6, dtype=torch.float64)
    residual.requires_grad_()
    found = value_and_gradients(lambda r: ours.add_rms_norm(x, r, [6])[used], [residual])
    exact = value_and_gradients(lambda r: (F.rms_norm(x + r, [6]), x + r)[used], [residual])
    assert_close(found, exact)


def test_a_total_of_constants_needs_no_gradient():
    y, total = ours.add_rms_norm(*torch.randn(2, 3, 6), [6], torch.ones(6, requires_grad=True))
    assert (y.requires_grad, total.requires_grad) == (True, False)


@pytest.mark.parametrize("shape", [(3, 6), (6,)], ids=["fused", "broadcast"])
def test_the_total_has_the_inputs_dtype(shape):
    x, residual = torch.randn(3, 6).bfloat16(), torch.randn(shape, requires_grad=True)
    y, total = ours.add_layer_norm(x, residual, [6])
    assert torch.equal(total, (x + residual).bfloat16())
    assert torch.equal(y, ours.layer_norm(total, [6]))
    assert torch.autograd.grad(y.square().sum(), residual)[0].dtype == torch.float32


def test_results_may_be_changed_in_place_but_inputs_not():
    leaf = torch.randn(4, 6, requires_grad=True)
    found, exact = (
        value_and_gradients(lambda x, f=f: f.group_norm(x, 2).relu_(), [leaf]) for f in (ours, F)
    )
    assert_close(found, exact)
    x = leaf.clone()
    y = ours.group_norm(x, 2)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_several_axes_in_any_order():
    x, weight = torch.randn(2, 3, 4, 5), torch.randn(3, 5)
    exact = F.layer_norm(x.transpose(1, 2), [3, 5], weight).transpose(1, 2)
    assert_close(ours.layer_norm(x, [3, 5], weight, axis=(-1, 1)), exact)


CHANNEL_CALLS = ["group", "group, silu", "batch", "batch, frozen", "batch, relu"]


@pytest.mark.parametrize("name", ["layer", "rms", *CHANNEL_CALLS])
@pytest.mark.parametrize("position", range(4), ids=["x", "weight", "bias", "dy"])
def test_tensors_at_odd_addresses(name, position):
    call = CALLS[name]
    tensors = [*call.arguments(), torch.randn(4, 6, 5, 6, dtype=torch.float64)]
    tensors[position] = unaligned(tensors[position]).requires_grad_(position < 3)
    *arguments, dy = tensors
    with on_kernels():
        found = torch.autograd.grad(call.ours(*arguments), arguments, dy, materialize_grads=True)
    arguments = [each.clone() for each in arguments]
    y = call.theirs(*arguments)
    assert_close(found, torch.autograd.grad(y, arguments, dy.clone(), materialize_grads=True))


@every_call
def test_a_result_is_freed_without_the_garbage_collector(call):
    y = weakref.ref(call.ours(*call.arguments()))
    assert y() is None


def test_frozen_statistics_may_change_before_the_backward_pass():
    x, mean, var = torch.randn(4, 6, requires_grad=True), torch.zeros(6), torch.full((6,), 4.0)
    y = ours.batch_norm(x, mean, var, eps=0)
    var.fill_(100)
    for create_graph in False, True:
        (dx,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=create_graph)
        assert_close(dx, torch.full_like(x, 0.5))


@pytest.mark.parametrize("layout", ["contiguous", "cut"])
def test_eager_calls_go_around_the_dispatcher(layout):
    x = LAYOUTS[layout](torch.randn(2, 6, requires_grad=True))
    with operators_run() as names:
        ours.layer_norm(x, [6]).sum().backward()
    assert "NormalizeBackward" in names
    assert not any(name.startswith("pynorm::") for name in names)


def test_a_default_device_does_not_turn_the_kernels_off():
    x = torch.randn(2, 6, requires_grad=True)
    with on_kernels(), torch.device("meta"):
        y = ours.layer_norm(x, [6])
    assert_close(y, F.layer_norm(x, [6]))


def test_a_large_mean_keeps_the_kernels_accuracy():
    x = (torch.randn(2, 8, 64, 64) + 1000).to(memory_format=torch.channels_last).requires_grad_()
    exact = value_and_gradients(lambda x: F.group_norm(x, 2), [x.double().contiguous()])
    assert_near(value_and_gradients(lambda x: ours.group_norm(x, 2), [x]), exact, 1e-5)


@pytest.mark.parametrize("axis", [0, 3, (1, 1), ()])
def test_an_axis_that_does_not_fit_is_named(axis):
    with pytest.raises(ValueError, match=r"axis must name .* \(6,\), but is .* \(2, 6, 3\)"):
        ours.layer_norm(torch.randn(2, 6, 3), [6], axis=axis)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_unknown_activation_is_named(device):
    with pytest.raises(ValueError, match=r"activation must be one of .*'relu', .* got 'mish'"):
        ours.group_norm(torch.randn(2, 6, device=device), 2, activation="mish")


def test_an_unknown_activation_moves_no_statistics():
    mean, var = torch.zeros(6), torch.ones(6)
    for function in ours.batch_norm, ours.instance_norm:
        with pytest.raises(ValueError, match="activation must be"):
            function(torch.randn(2, 6, 3), mean, var, None, None, True, activation="mish")
    assert not mean.any()
