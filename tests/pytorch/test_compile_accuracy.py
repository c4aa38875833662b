"""The formula, which small compiled calls take, keeps the bounds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pynorm.torch
from pynorm.torch import functional as ours
from pynorm.torch._routes import _formula, _kernel

from .layers import Scaled
from .support import assert_near, compiled, cotangent, operators_run, value_and_gradients

BOUNDS = {torch.float32: (2e-6, 1e-5), torch.bfloat16: (4.5e-3, 8e-3)}
NORMS = {
    "layer": lambda f, x, w, eps: f.layer_norm(x, x.shape[-1:], eps=eps) * w[:, None],
    "rms": lambda f, x, w, eps: f.rms_norm(x, x.shape[-1:], eps=eps) * w[:, None],
    "l2": lambda f, x, w, eps: f.normalize(x, dim=-1, eps=eps) * w[:, None],
    "group": lambda f, x, w, eps: f.group_norm(x, 2, w, w.cos(), eps),
    "instance": lambda f, x, w, eps: f.instance_norm(x, None, None, w, w.cos(), eps=eps),
    "batch": lambda f, x, w, eps: f.batch_norm(x, None, None, w, w.cos(), True, eps=eps or 1e-80),
}
HARD = {
    "large mean": (lambda noise: noise + 1e6, 1e-5),
    "outlier first": (lambda noise: noise.index_fill(2, torch.tensor(0), 1e4), 1e-5),
    "1e20": (lambda noise: noise * 1e20, 1e-5),
    "3e38": (lambda noise: (noise + 1).sign() * 3e38, 1e-5),
    "1e-30": (lambda noise: noise.sign() * 1e-30, 0.0),
    "1e-35": (lambda noise: noise * 1e-35, 0.0),
}


def assert_within_bounds(function, theirs, x, weight):
    """dy is as large as x, so that dx stays in range."""
    scale = 2.0 ** min(x.double().std().log2().round().item(), 100)
    dy, found = cotangent(x) * scale, []
    for each, dtype in (function, x.dtype), (theirs, torch.float64):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, weight)]
        y = each(*leaves)
        found.append([y, *torch.autograd.grad(y, leaves, dy.to(dtype))])
    assert_near(found[0][:1], found[1][:1], BOUNDS[x.dtype][0])
    assert_near(found[0][1:], found[1][1:], BOUNDS[x.dtype][1])


@pytest.fixture
def on_the_formula(monkeypatch):
    monkeypatch.setattr(_kernel, "forward", _formula.forward)
    monkeypatch.setattr(_kernel, "backward", _formula.backward)


@pytest.mark.usefixtures("on_the_formula")
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize(("make", "eps"), HARD.values(), ids=HARD)
@pytest.mark.parametrize("length", [100, 70_000], ids=["one pass", "two passes"])
def test_hard_inputs(norm, make, eps, length):
    x, weight = make(torch.randn(1 + (length < 1000), 4, length)), 1 + torch.rand(4)
    functions = (lambda x, w, f=f: norm(f, x, w, eps) for f in (ours, F))
    assert_within_bounds(*functions, x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_constant_gives_exactly_the_bias(dtype):
    layer, x = pynorm.torch.LayerNorm(1000, dtype=dtype), torch.full((3, 1000), 1000.1, dtype=dtype)
    nn.init.normal_(layer.bias)
    assert torch.equal(compiled(layer)[0](x), layer.bias.expand(3, -1))


def test_inductor_keeps_the_bounds_in_what_it_generates():
    look_alike = pynorm.torch.convert(Scaled(1024, floor=1e-5)).requires_grad_(False)

    def model(x, weight, f=ours):
        rms = look_alike(x) if f is ours else F.rms_norm(x, [1024], eps=1e-5)
        return rms + sum(NORMS[name](f, x, weight, 1e-5) for name in ("layer", "group", "batch"))

    torch.compiler.reset()
    function, noise = torch.compile(model, fullgraph=True), torch.randn(3, 4, 1024)
    for name in "large mean", "outlier first", "1e20", "3e38":
        x, weight = HARD[name][0](noise), 1 + torch.rand(4)
        assert_within_bounds(function, lambda x, w: model(x, w, F), x, weight)
    with operators_run() as names:
        function(x.requires_grad_(), weight.requires_grad_())
    assert "pynorm::norm" not in names


def test_a_narrow_total_is_normalized_as_it_is_stored():
    function, graphs = compiled(lambda x, residual: ours.add_layer_norm(x, residual, [8])[0])
    function(*torch.randn(2, 3, 8).bfloat16())
    assert "pynorm.norm" in graphs[0]  # Inductor would leave out the formula's rounding


@pytest.mark.usefixtures("on_the_formula")
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"])
def test_an_activations_argument_may_be_huge(activation):
    x, bias = torch.randn(3, 4, requires_grad=True), torch.tensor([1e30, -1e30, 1e10, 0.0])
    found, exact = (
        value_and_gradients(
            lambda x: ours.layer_norm(x, [4], None, bias, activation=activation), [e]
        )
        for e in (x, x.double())
    )
    assert_near(found, exact, 1e-5)
