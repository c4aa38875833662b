import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pynorm.torch import convert, explain

from .layers import BatchNormAct, Scaled, variant
from .support import PassOperators

X = torch.arange(12.0).sin().view(2, 6)


def test_without_inputs_it_gives_the_reason_for_each_layer():
    doubled = variant("Doubled", lambda s, x: 2 * nn.GroupNorm.forward(s, x), nn.GroupNorm)
    patched, claimed = nn.LayerNorm(6), nn.GroupNorm(2, 6)
    patched.forward, claimed.activation = torch.sin, nn.Tanh()
    layers = [doubled(2, 6), patched, claimed, nn.LazyBatchNorm1d(), nn.RMSNorm(6), nn.PReLU(6)]
    reasons = ["applies mul", "replaced on", "'activation'", "no shape yet", "was excluded"]
    verdicts = explain(convert(nn.Sequential(*layers), exclude="4"))
    for verdict, layer, reason in zip(verdicts, layers[:-1], reasons, strict=True):
        assert (verdict.type, verdict.converted) == (type(layer).__name__, False)
        assert reason in verdict.reason
    assert explain(model=convert(Scaled(6))) == [
        ("", "Scaled", True, "its forward is rms_norm(eps=0.0001)")
    ]


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never, self.unused = (Scaled(6) for _ in range(4))
        self.left = nn.LayerNorm(6)

    def forward(self, x, scale):
        x = self.always.forward(self.always(self.left(x)))
        return self.sometimes(x) + self.sometimes(x, scale) + self.never(x, gate=x)


def test_with_inputs_it_says_where_the_calls_went():
    verdicts = explain(convert(Calls(), exclude="left"), X, scale=2.0)
    assert [(name, converted) for name, _, converted, _ in verdicts] == [
        ("always", True),
        ("sometimes", True),
        ("never", False),
        ("unused", True),
        ("left", False),
    ]
    assert [(v.kernel_calls, v.calls) for v in verdicts] == [(2, 2), (1, 2), (0, 1), (0, 0), (0, 1)]
    starts = [
        "always [Scaled]: converted, its 2 calls ran on the kernels: its forward is",
        "sometimes [Scaled]: converted, 1 of its 2 calls ran on the kernels; 1 went to PyTorch: "
        "it was given more than tensors of one shape",
        "never [Scaled]: left, its 1 call went to PyTorch: its forward applies mul",
        "unused [Scaled]: converted, it was not called",
        "left [LayerNorm]: left, its 1 call went to PyTorch: it is convertible",
    ]
    for line, start in zip(repr(verdicts).splitlines(), starts, strict=True):
        assert line.startswith(start)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [nn.RMSNorm, Scaled])
def test_calls_that_the_kernels_do_not_take_have_a_reason(kind):
    layer = convert(kind(6))
    assert "is a Tagged" in explain(layer, X.as_subclass(Tagged))[0].reason
    with PassOperators():
        assert "a mode" in explain(layer, X)[0].reason
    layer(X)
    layer.eps = layer.floor = -1e-9
    assert "the kernels refuse its arguments: eps" in explain(layer, X)[0].reason
    assert "on the device 'meta'" in explain(layer.to("meta"), X.to("meta"))[0].reason


def test_it_sees_that_a_fused_transformer_layer_calls_no_norm():
    layer = convert(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)).eval()
    assert [verdict.kernel_calls for verdict in explain(layer, X[None])] == [1, 1]
    with torch.no_grad():
        assert [verdict.calls for verdict in explain(layer, X[None])] == [0, 0]


def test_running_the_model_leaves_no_trace_even_if_it_fails():
    model = convert(
        nn.Sequential(BatchNormAct(6), nn.Dropout(), nn.BatchNorm2d(6), nn.LayerNorm(3))
    )
    x = torch.randn(2, 6, 3, 3)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert [verdict.kernel_calls for verdict in explain(model, x)] == [1, 1, 1]
    with pytest.raises(RuntimeError, match="normalized_shape"):
        explain(model, x[..., :2])
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any("forward" in vars(layer) for layer in model.modules())


def test_buffers_that_are_replaced_resized_or_expanded_are_as_before():
    def forward(self, x):
        self.average = self.average + x.mean()
        self.seen.resize_(3).fill_(1)
        return x

    model = variant("Observer", forward, nn.Module)()
    buffers = {"average": torch.zeros(()), "seen": torch.zeros(1), "ids": torch.ones(1).expand(3)}
    for name, each in buffers.items():
        model.register_buffer(name, each)
    before = copy.deepcopy(buffers)
    explain(model, X)
    assert_close(dict(model.named_buffers()), before)
