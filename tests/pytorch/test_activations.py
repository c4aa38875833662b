"""An activation after each norm, in functions and layers, on the kernels and off them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pynorm.torch
from pynorm.torch import functional as ours

from .support import PassOperators, on_kernels, randomized, value_and_gradients

ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, 0.2),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
}
FUNCTIONS = {
    "layer": lambda x, w, **k: ours.layer_norm(x, [6], w, w.cos(), **k),
    "rms across": lambda x, w, **k: ours.rms_norm(x, [6], w, axis=1, **k),
    "add layer": lambda x, w, **k: ours.add_layer_norm(x, x.sin(), [6], w, **k)[0],
    "add rms": lambda x, w, **k: ours.add_rms_norm(x, x.sin(), [6], w, **k)[0],
    "group": lambda x, w, **k: ours.group_norm(x, 2, w, w.cos(), **k),
    "instance": lambda x, w, **k: ours.instance_norm(x, weight=w, **k),
    "batch": lambda x, w, **k: ours.batch_norm(x, None, None, w, training=True, **k),
}
LAYERS = {"LayerNorm": (6,), "RMSNorm": (6,), "GroupNorm": (2, 6), "InstanceNorm2d": (6,)}
LAYERS["BatchNorm2d"] = (6,)


def leaves():
    return [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 6, 3, 6), (6,))]


@pytest.mark.parametrize("way", [on_kernels, PassOperators])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_applies_its_activation_last(function, way):
    arguments = leaves()
    for name, activate in ACTIVATIONS.items():
        exact = value_and_gradients(lambda *a, then=activate: then(function(*a)), arguments)
        options = {"activation": name, "negative_slope": 0.2}
        with way():
            found = value_and_gradients(lambda *a, k=options: function(*a, **k), arguments)
        assert_close(found, exact)


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
def test_second_derivatives_see_the_activation(activation):
    def function(x, weight):
        return ours.layer_norm(x, [6], weight, weight.cos(), activation=activation)

    assert torch.autograd.gradgradcheck(function, leaves(), fast_mode=True)


def test_the_activation_comes_before_quantizing():
    x = torch.randn(5, 64)
    q, scale = ours.quantized_rms_norm(x, [64], None, 1e-6, dtype=torch.int8, activation="silu")
    assert ((q * scale - F.silu(F.rms_norm(x, [64], eps=1e-6))).abs() <= 0.501 * scale).all()


@pytest.mark.parametrize(("name", "arguments"), LAYERS.items(), ids=LAYERS)
def test_a_layer_keeps_its_slope(name, arguments):
    theirs = randomized(getattr(nn, name)(*arguments))
    layer = getattr(pynorm.torch, name)(*arguments, activation="leaky_relu", negative_slope=0.2)
    layer.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 6, 3, 6)
    for each in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(each(x), F.leaky_relu(theirs(x), 0.2))
        assert "negative_slope=0.2" in repr(each)
