import pytest
import torch
from torch.testing import assert_close

import pynorm.torch

from .support import CALLS, assert_near, on_kernels, value_and_gradients

pytestmark = pytest.mark.gpu
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_values_and_gradients_come_from_the_kernels(call, way, always_on_kernels):
    torch.compiler.reset()
    arguments = call.arguments(torch.float32, device="cuda")
    function = call.ours if way == "eager" else torch.compile(call.ours, fullgraph=True)
    value_and_gradients(function, arguments)
    with on_kernels():
        found = value_and_gradients(function, arguments)
    assert_near(found, value_and_gradients(call.theirs, [a.double() for a in arguments]), 1e-5)


@pytest.mark.parametrize(
    "name", ["layer", "rms", "normalize", "group", "instance", "add layer", "rms, gate after"]
)
def test_autocast_gives_pytorchs_dtype(name):
    x, weight, bias = CALLS[name].arguments(torch.float32, device="cuda")
    with torch.autocast("cuda"):
        found, theirs = (f(x.half(), weight, bias) for f in (CALLS[name].ours, CALLS[name].theirs))
    assert found.dtype == theirs.dtype
    assert_near([found], [theirs], 2e-3)


def test_a_layer_can_be_captured_in_a_cuda_graph():
    layer, x = pynorm.torch.GroupNorm(2, 6, device="cuda"), torch.zeros(4, 6, 5, device="cuda")
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        x.normal_()
        graph.replay()
        assert_close(y, layer(x), rtol=0, atol=0)
