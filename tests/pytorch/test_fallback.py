"""What the kernels do not cover gives PyTorch's result, or PyTorch's error."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import pynorm.torch
from pynorm.torch import functional as ours

from .support import CALLS, FUSED_CALLS, value_and_gradients

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
# torch.func refuses to update running statistics that a function has captured.
PURE = {name: call for name, call in CALLS.items() if name not in ("batch", "instance, tracking")}
X, ONES = torch.arange(72.0).sin().view(4, 6, 3), torch.ones(6)


@pytest.fixture(params=[False, True], ids=["no_grad", "grad"])
def either_grad_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


UNCOVERED = {
    "p=1": lambda f: f.normalize(X, p=1),
    "out": lambda f: f.normalize(X, out=torch.empty_like(X)),
    "scalar": lambda f: f.normalize(X[0, 0, 0], dim=0),
    "all axes": lambda f: f.normalize(X, dim=None),
    "complex": lambda f: f.normalize(X * 1j + 1),
    "complex rms": lambda f: f.rms_norm(X * 1j + 1, [3], eps=1e-6),
    "negative eps": lambda f: f.layer_norm(X, [3], eps=-1e-9),
    "negative eps, group": lambda f: f.group_norm(X, 2, eps=-1e-9),
    "momentum of 2": lambda f: (f.batch_norm(X, m := ONES * 1, ONES * 1, None, None, True, 2.0), m),
    "negated view": lambda f: f.layer_norm(torch._neg_view(X), [3]),
    "negated weight": lambda f: f.layer_norm(X, [3], torch._neg_view(ONES[:3])),
    "nested": lambda f: f.layer_norm(
        torch.nested.nested_tensor([X[0], X[1, :2]]), [3], X[0, 0], X[0, 1]
    ).unbind(),
    "jagged": lambda f: f.layer_norm(
        torch.nested.nested_tensor([X[0], X[1, :2]], layout=torch.jagged), [3]
    ).unbind(),
    "wrapper": lambda f: f.layer_norm(TwoTensor(X, X.cos())[1:], [3]).b,
    "mkldnn": lambda f: f.batch_norm(X[..., None].to_mkldnn(), ONES, ONES, ONES, ONES).to_dense(),
}
REFUSED = {
    "integers": lambda f: f.layer_norm(X.int(), [3]),
    "integer weight": lambda f: f.layer_norm(X, [3], ONES[:3].int()),
    "array": lambda f: f.layer_norm(X.numpy(), [3]),
    "array weight": lambda f: f.layer_norm(X, [3], ONES[:3].numpy()),
    "sparse": lambda f: f.layer_norm(X.to_sparse(), [3]),
    "other shape": lambda f: f.layer_norm(X, [4]),
    "no shape": lambda f: f.layer_norm(X, []),
    "longer shape": lambda f: f.rms_norm(X, [1, 4, 6, 3], eps=1e-6),
    "other weight": lambda f: f.rms_norm(X, [3], ONES, 1e-6),
    "weight per group": lambda f: f.group_norm(X, 3, ONES[:3]),
    "groups": lambda f: f.group_norm(X, 4),
    "no groups": lambda f: f.group_norm(X, 0),
    "one value per group": lambda f: f.group_norm(X[:1, :, :1], 6),
    "one value per channel": lambda f: f.batch_norm(X[:1, :, :1], None, None, training=True),
    "one position": lambda f: f.instance_norm(X[..., :1]),
    "no statistics": lambda f: f.batch_norm(X, None, None),
    "other statistics": lambda f: f.batch_norm(X, ONES[:3], ONES[:3]),
    "dim": lambda f: f.normalize(X, dim=3),
}


@pytest.mark.parametrize("call", UNCOVERED.values(), ids=UNCOVERED)
def test_uncovered_calls_give_pytorchs_result(call, either_grad_mode):
    assert_close(call(ours), call(F), rtol=0, atol=0)


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_refused_calls_give_pytorchs_error(call, either_grad_mode):
    with pytest.raises(Exception) as theirs:
        call(F)
    with pytest.raises(theirs.type) as found:
        call(ours)
    assert str(found.value) == str(theirs.value)


@pytest.mark.parametrize("position", range(2))
def test_a_gradient_for_frozen_statistics_is_refused_and_not_zero(position):
    running = [ONES.clone(), ONES.clone()]
    running[position].requires_grad_()
    with pytest.raises(RuntimeError, match="not differentiable with respect to argument 'running"):
        ours.batch_norm(X, *running)


@every_call
def test_meta_tensors(call, either_grad_mode):
    arguments = call.arguments(device="meta")
    y = call.ours(*arguments)
    assert (y.device, y.shape) == (arguments[0].device, arguments[0].shape)


@every_call
@pytest.mark.parametrize("position", range(2))
def test_subclasses_are_kept(call, position, either_grad_mode):
    class Marked(torch.Tensor):
        pass

    arguments = call.arguments()
    arguments[position] = arguments[position].as_subclass(Marked)
    found, exact = call.ours(*arguments), call.theirs(*arguments)
    assert type(found) is type(exact)
    assert_close(found, exact)


@pytest.mark.parametrize("call", PURE.values(), ids=PURE)
def test_function_transforms(call, either_grad_mode):
    x, weight, bias = call.arguments(grad=False)
    tangent = torch.randn_like(x)

    def transformed(function):
        def of_x(x):
            return function(x, weight, bias)

        return (
            torch.func.jvp(of_x, (x,), (tangent,)),
            torch.func.grad(lambda x: of_x(x).sin().sum())(x),
            torch.func.vmap(of_x)(torch.stack([x, tangent])),
            torch.func.functionalize(of_x)(x),
        )

    assert_close(transformed(call.ours), transformed(call.theirs))


@every_call
def test_forward_mode_derivatives(call, either_grad_mode):
    x, weight, bias = call.arguments(grad=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        found, exact = (
            forward_ad.unpack_dual(f(dual, weight, bias)).tangent for f in (call.ours, call.theirs)
        )
    assert exact.abs().max() > 0.1
    assert_close(found, exact)


def exported(strict):
    return lambda model, x: torch.export.export(model, (x,), strict=strict).module()


TRACERS = {
    "export": exported(strict=False),
    "strict export": exported(strict=True),
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre-dispatch make_fx": lambda model, x: make_fx(model, pre_dispatch=True)(x),
}
if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none
    TRACERS["jit.trace"] = torch.jit.trace


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_traces_hold_pytorchs_operators(trace, either_grad_mode):
    model = torch.nn.Sequential(
        pynorm.torch.LayerNorm(3),
        pynorm.torch.GroupNorm(2, 6, activation="silu"),
        pynorm.torch.RMSNorm(6, axis=1, weight_offset=1.0),
        pynorm.torch.BatchNorm1d(6),
    ).eval()
    traced = trace(model, X)
    assert "pynorm.norm" not in traced.code
    other = torch.randn_like(X)
    assert_close(traced(other), model(other))


@pytest.mark.parametrize("call", FUSED_CALLS.values(), ids=FUSED_CALLS)
def test_fused_forms_export_as_pytorchs_operators(call):
    model = type("Model", (torch.nn.Module,), {"forward": staticmethod(call.ours)})()
    traced = torch.export.export(model, tuple(call.arguments(grad=False))).module()
    assert "pynorm.norm" not in traced.code
    arguments = call.arguments()
    assert_close(*(value_and_gradients(f, arguments) for f in (traced, call.theirs)))


def test_symbolic_tracing_takes_the_layers_that_it_takes_from_pytorch():
    layers = pynorm.torch.LayerNorm(3), pynorm.torch.RMSNorm(3), pynorm.torch.GroupNorm(2, 6)
    model = torch.nn.Sequential(*layers).double()
    assert_close(torch.fx.symbolic_trace(model)(X.double()), model(X.double()), rtol=0, atol=1e-12)


def test_a_dispatch_mode_sees_both_passes():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    seen, x = [], X.clone().requires_grad_()
    with Recorder():
        found = value_and_gradients(lambda x: ours.layer_norm(x, [3]), [x])
    assert torch.ops.aten.native_layer_norm_backward.default in seen
    assert_close(found, value_and_gradients(lambda x: ours.layer_norm(x, [3]), [x]))


def test_the_offset_is_not_added_in_sixteen_bits():
    x, weight = torch.randn(64, 6).bfloat16(), torch.full((6,), 0.003).bfloat16()
    found = torch.func.vmap(lambda x: ours.rms_norm(x, [6], weight, weight_offset=1.0))(x)
    assert torch.equal(found, ours.rms_norm(x, [6], weight, weight_offset=1.0))
