"""Derivatives beyond the first, and under torch.func: their values, and who computes them."""

import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import pynorm.torch
from pynorm.torch import functional as ours

from .support import CALLS, assert_near, cotangent, on_kernels

# torch.func refuses to update running statistics that a function has captured.
PURE = {name: call for name, call in CALLS.items() if name != "instance, tracking"}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def standard(x, axes, centred=True):
    x = x - x.mean(axes, keepdim=True) if centred else x
    return x * (x.square().mean(axes, keepdim=True) + 1e-5).rsqrt()


# On (2, 4, 3), beside formulas: several higher derivatives of PyTorch's own norms are wrong.
BARE = {
    "layer": (lambda x: ours.layer_norm(x, [4], axis=1), lambda x: standard(x, 1)),
    "rms": (lambda x: ours.rms_norm(x, [4, 3], eps=1e-5), lambda x: standard(x, (1, 2), False)),
    "clamped l2": (
        lambda x: ours.normalize(x, eps=1.5),
        lambda x: x / x.square().sum(1, keepdim=True).sqrt().clamp_min(1.5),
    ),
    "group": (
        lambda x: ours.group_norm(x, 2),
        lambda x: standard(x.reshape(2, 2, 6), 2).reshape(x.shape),
    ),
    "instance": (ours.instance_norm, lambda x: standard(x, 2)),
    "batch": (
        lambda x: ours.batch_norm(x, None, None, training=True),
        lambda x: standard(x, (0, 2)),
    ),
}
every_operator = pytest.mark.parametrize(("function", "formula"), BARE.values(), ids=BARE)


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_graph_changes_no_bit_of_a_gradient(call, dtype):
    arguments = call.arguments(dtype)
    y = call.ours(*arguments)
    found, exact = (
        torch.autograd.grad(y, arguments, cotangent(y), True, graph, materialize_grads=True)
        for graph in (True, False)
    )
    assert_close(found, exact, rtol=0, atol=0)


def penalty_gradients(function, leaves):
    y = function(*leaves)
    first = torch.autograd.grad(y, leaves, cotangent(y) * y, True, True, materialize_grads=True)
    penalty = sum((each * cotangent(each)).sum() for each in first)
    return torch.autograd.grad(penalty, leaves, materialize_grads=True)


@every_call
@pytest.mark.parametrize("mean", [0, 1e4])
def test_second_derivatives_in_float32(call, mean):
    x, weight, bias = call.arguments(torch.float32, grad=False)
    x = (x * 256).round() / 256  # so that a total is exact
    found, exact = (
        penalty_gradients(f, [e.to(dtype).requires_grad_() for e in (x + mean, weight, bias)])
        for f, dtype in ((call.ours, torch.float32), (call.theirs, torch.float64))
    )
    assert_near(found, exact, 1e-4)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"])
def test_third_derivatives_of_the_stages(activation):
    def gradients(x, skip, weight, bias):
        y = ours.group_norm(x, 2, weight, bias, skip=skip, activation=activation)
        gate = {"activation": "silu" if "relu" in activation else "sigmoid"}
        y = ours.gated_rms_norm(y, x, [4], weight, gate_first=len(activation) > 4, **gate)
        y, total = ours.add_layer_norm(y, skip, [4], weight, bias)
        return torch.autograd.grad((y * total).sin().sum(), leaves, create_graph=True)

    shapes = (2, 4, 4), (2, 4, 4), 4, 4
    leaves = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    assert torch.autograd.gradgradcheck(gradients, leaves, fast_mode=True)


@every_operator
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_x_drops_out(function, formula, scale):
    x = torch.randn(2, 4, 3, requires_grad=True)
    if scale < 1:  # eps would count
        function = functools.partial(ours.layer_norm, normalized_shape=[3], eps=0)
    found, exact = (penalty_gradients(lambda x, s=s: function(x * s), [x]) for s in (scale, 1e5))
    assert_near(found, exact, 1e-4)


@every_operator
def test_every_order_of_forward_and_reverse_mode(function, formula):
    x, direction = torch.randn(2, 2, 4, 3, dtype=torch.float64)

    def forward(f):
        return lambda x: jvp(f, (x,), (direction,))[1]

    def reverse(f):
        return grad(lambda x: (f(x) * direction).sum())

    for ways in itertools.product([forward, reverse], repeat=3):
        found, exact = (
            functools.reduce(lambda f, way: way(f), ways, lambda x, f=f: f(x).sin())(x)
            for f in (function, formula)
        )
        assert_close(found, exact)


@every_operator
def test_hessians_of_examples_on_a_large_mean(function, formula):
    x = torch.randn(2, 4, 2, 3) + 1e4 * (function is not BARE["clamped l2"][0])
    for outer, inner in itertools.product([jacfwd, jacrev], repeat=2):
        found, exact = (
            vmap(outer(inner(lambda x, f=f: (f(x) * cotangent(x)).sin().sum())), 2)(each)
            for f, each in ((function, x), (formula, x.double()))
        )
        assert_near([found], [exact], 1e-4)


@every_operator
def test_transforms_take_values_and_first_derivatives_from_the_kernels(function, formula):
    x, direction = torch.randn(2, 2, 4, 3)
    y = function(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, direction)
    with on_kernels():
        found = [*jvp(function, (x,), (direction,)), *torch.func.vjp(function, x)[1](direction)]
        with forward_ad.dual_level():
            found += forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction)))
    assert_close(found, [y, dx, dx, y, dx], rtol=0, atol=0)


@pytest.mark.parametrize("call", PURE.values(), ids=PURE)
def test_gradients_of_an_ensemble_in_channels_last(call):
    x, weight, bias = call.arguments(grad=False)
    x = x.to(memory_format=torch.channels_last)
    weights = torch.stack([weight, weight.cos()])
    found, exact = (
        vmap(grad(lambda x, w, f=f: f(x, w, bias).sin().sum(), (0, 1)), (None, 0))(each, weights)
        for f, each in ((call.ours, x), (call.theirs, x.contiguous()))
    )
    assert_close(found, exact)


@pytest.mark.parametrize("dim", range(2))
def test_vmap_moves_each_examples_running_statistics(dim):
    x, running = torch.randn(3, 5, 3), [torch.zeros(3, 3), torch.ones(3, 3)]
    train = functools.partial(ours.batch_norm, training=True)
    vmap(train, (0, dim, dim))(x, *running)
    assert_close([each.movedim(dim, 0) for each in running], [x.mean(1) / 10, 0.9 + x.var(1) / 10])
    with pytest.raises(RuntimeError, match="not batched"):
        vmap(train, (0, None, None))(x, torch.zeros(3), torch.ones(3))


@every_operator
def test_batched_second_derivatives(function, formula):
    x = torch.randn(2, 4, 3, dtype=torch.float64)
    for strategy in "reverse-mode", "forward-mode":
        found, exact = (
            torch.autograd.functional.hessian(
                lambda x, f=f: f(x).sin().sum(), x, vectorize=True, outer_jacobian_strategy=strategy
            )
            for f in (function, formula)
        )
        assert_close(found, exact)


def test_a_compiled_transform_keeps_the_bounds():
    function, formula = BARE["group"]
    x, slope = torch.randn(2, 4, 3) + 1e6, lambda f: grad(lambda x: f(x).sin().sum())
    found = torch.compile(slope(function), backend="aot_eager", fullgraph=True)(x)
    assert_near([found], [slope(formula)(x.double())], 1e-5)


@pytest.mark.parametrize("layer", [pynorm.torch.GroupNorm(2, 4), pynorm.torch.RMSNorm(5)], ids=str)
def test_vmap_over_no_examples(layer):
    assert torch.vmap(layer)(torch.ones(0, 3, 4, 5)).shape == (0, 3, 4, 5)


def test_a_tracking_instance_norm_moves_its_statistics_under_a_transform():
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    found = []
    for library in pynorm.torch, torch.nn:
        layer = library.InstanceNorm1d(4, track_running_stats=True, dtype=torch.float64)
        found.append([torch.func.grad(lambda x, f=layer: f(x).sin().sum())(x), *layer.buffers()])
    torch.testing.assert_close(*found)
