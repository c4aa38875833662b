import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from pynorm.torch import convert, explain, register, revert

from .layers import IMAGES, LOOK_ALIKES, BatchNormAct, Scaled, variant
from .support import assert_near, on_kernels, randomized, value_and_gradients


def needs_a_gpu(self, x, gate=None):
    raise RuntimeError("this needs a GPU")


PROMISES = {
    "Offset": ("rms_norm", {"eps": "floor", "weight_offset": 1}),
    "Biased": ("rms_norm", {"eps": 1e-4, "bias": "bias"}),
    "Unweighted": ("layer_norm", {"weight": None, "eps": 1e-5}),
    "PerHead": ("layer_norm", {"weight": "a", "bias": "b", "eps": "tiny"}),
    "ChannelsFirst": ("layer_norm", {"weight": "a", "bias": "b", "eps": "tiny", "axis": 1}),
    "GateFirst": ("gated_rms_norm", {"eps": "floor", "gate_first": True}),
    "GateLast": ("gated_rms_norm", {"eps": "floor", "activation": "sigmoid"}),
    "GroupAct": ("group_norm", {"bias": "bias", "activation": "silu"}),
    "NoAffine": ("group_norm", {"bias": "bias", "num_groups": 2}),
    "BatchAct": ("batch_norm", {"bias": "bias", "activation": "relu"}),
    "Averaging": ("batch_norm", {"bias": "bias", "activation": "relu"}),
    "Untracked": ("batch_norm", {"bias": "bias", "activation": "relu"}),
    "Frozen": ("batch_norm", {"bias": "bias", "eps": 1e-5}),
}


@pytest.mark.parametrize("name", PROMISES)
def test_a_registered_operator_is_taken_on_trust(name):
    case, (operator, keywords) = LOOK_ALIKES[name], PROMISES[name]
    theirs = randomized(case.make())
    layer = copy.deepcopy(theirs)
    layer.__class__ = kind = variant("FusedNorm", needs_a_gpu, type(theirs))
    assert type(convert(layer)) is kind
    assert register(kind, operator, **keywords) is kind
    assert f"it is registered as {operator}(" in explain(convert(layer))[0].reason
    inputs = [(0.01 * torch.randn(case.shape)).requires_grad_() for _ in range(case.inputs)]
    for training in True, False:
        with on_kernels():
            found = value_and_gradients(
                layer.train(training), inputs, [*inputs, *layer.parameters()]
            )
        exact = value_and_gradients(theirs.train(training), inputs, [*inputs, *theirs.parameters()])
        assert_near(found, exact, 2e-5)
        assert_close(layer.state_dict(), theirs.state_dict())
    assert type(revert(layer)) is kind


def test_without_an_operator_samples_overlook_branches_but_not_wrong_values():
    def in_parts(self, x):
        return torch.cat([Scaled.forward(self, part) for part in x.split(64)])

    sound, wrong = variant("InParts", in_parts), variant("Wrong", lambda s, x: F.mish(x) * s.weight)
    assert type(convert(sound(6))) is sound
    layer, x = convert(register(sound)(6)), torch.randn(100, 6)
    with on_kernels():
        y = layer(x)
    assert_close(y, sound(6)(x))
    assert type(convert(register(wrong)(6))) is wrong
    heir = variant("Heir", None, sound)
    assert type(convert(heir(6))) is heir


def test_a_registered_layer_keeps_its_forward_for_other_calls():
    layer = convert(register(variant("Fused", needs_a_gpu), "rms_norm", eps="floor")(6))
    for arguments in [(torch.ones(2, 5),), (torch.ones(6), torch.ones(6))]:
        with pytest.raises(RuntimeError, match="needs a GPU"):
            layer(*arguments)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((Scaled(6),), {}, TypeError, "cls must be a subclass"),
        ((Scaled, "rms"), {}, ValueError, "operator must be one of"),
        ((Scaled,), {"eps": 0.1}, ValueError, "eps was given, but operator=None"),
        ((Scaled, "rms_norm"), {"activation": "relu"}, ValueError, "activation was given"),
        ((Scaled, "gated_rms_norm"), {"activation": "relu"}, ValueError, "activation must be"),
        ((Scaled, "rms_norm"), {"eps": -1}, ValueError, "eps must be finite"),
        ((Scaled, "rms_norm"), {"axis": (1, 2)}, TypeError, "axis must be an int"),
    ],
)
def test_bad_arguments_are_named(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        register(*arguments, **keywords)


def test_a_missing_attribute_is_named_before_anything_changes():
    kind = register(variant("Misnamed", None, BatchNormAct), "batch_norm", weight="gamma")
    model = nn.Sequential(nn.BatchNorm2d(6), kind(6))
    with pytest.raises(ValueError, match="Misnamed is registered with weight='gamma', but has no"):
        convert(model)
    assert not explain(model[0], torch.ones(IMAGES))[0].converted
