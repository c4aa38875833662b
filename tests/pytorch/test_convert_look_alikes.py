"""Which classes convert takes, and that no call of theirs changes its meaning."""

import copy
import itertools
import pickle
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pynorm.torch import convert, explain
from pynorm.torch._convert import _program

from .layers import (
    IMAGES,
    LOOK_ALIKES,
    NEAR_MISSES,
    BatchNormAct,
    Biased,
    Frozen,
    Gated,
    Scaled,
    variant,
)
from .support import assert_near, on_kernels, operators_run, value_and_gradients


def pair(layer):
    """The layer with random parameters, converted and not."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return convert(copy.deepcopy(layer)), layer


def kernel_calls(layer, *inputs, **keywords):
    return explain(layer, *inputs, **keywords)[0].kernel_calls


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("case", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_look_alikes_run_on_the_kernels(case):
    layer, theirs = pair(case.make())
    (verdict,) = explain(layer)
    assert verdict[:3] == ("", type(theirs).__name__, True)
    assert case.operator in verdict.reason
    assert isinstance(layer, type(theirs))
    for training, layout in itertools.product([True, False], [torch.clone, channels_last]):
        inputs = [
            layout(0.01 * torch.randn(case.shape)).requires_grad_() for _ in range(case.inputs)
        ]
        with on_kernels():
            found = value_and_gradients(
                layer.train(training), inputs, [*inputs, *layer.parameters()]
            )
        exact = value_and_gradients(theirs.train(training), inputs, [*inputs, *theirs.parameters()])
        assert_near(found, exact, 2e-5)
        is_instance_norm = case.operator.startswith("instance")  # whose original loses the layout
        assert found[0].stride() == (inputs if is_instance_norm else exact)[0].stride()
        assert_close(layer.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("case", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "autocast"),
    [
        (torch.bfloat16, torch.float32, True),
        (torch.float32, torch.float32, True),
        (torch.float16, torch.float32, False),
        (torch.bfloat16, torch.bfloat16, False),
    ],
)
def test_mixed_dtypes_run_on_the_kernels_and_give_the_originals(
    case, dtype, weight_dtype, autocast
):
    layer, theirs = (each.to(weight_dtype) for each in pair(case.make()))
    inputs = [torch.randn(case.shape).to(dtype).requires_grad_() for _ in range(case.inputs)]
    with torch.autocast("cpu", enabled=autocast):
        with on_kernels():
            y = layer(*inputs)
        exact = theirs(*inputs)
    assert y.dtype == exact.dtype
    assert_near([y], [exact], 3e-2)
    leaves = [*inputs, *layer.parameters()]
    assert [g.dtype for g in torch.autograd.grad(y.sum(), leaves)] == [t.dtype for t in leaves]


def test_an_instance_norm_may_still_view_its_result():
    def flattened(self, x):
        return nn.InstanceNorm2d.forward(self, x).view(x.shape[0], -1)

    layer, theirs = pair(variant("Flat", flattened, nn.InstanceNorm2d)(6, affine=True))
    x = channels_last(torch.randn(IMAGES))
    with on_kernels():
        y = layer(x)
    assert_close(y, theirs(x))


def test_an_unusual_mix_of_dtypes_is_tried_when_it_comes():
    (layer, theirs), x = pair(Gated(6).half()), torch.randn(2, 6)
    with on_kernels():
        y = layer(x.bfloat16(), x)
    assert_close(y, theirs(x.bfloat16(), x), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(("kind", "reason"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_left(kind, reason):
    layer = convert(kind(64))
    assert type(layer) is kind
    (verdict,) = explain(layer)
    assert not verdict.converted
    assert reason in verdict.reason


def _either_axis(self, x):
    if x.shape[-1] == len(self.weight):
        return Scaled.forward(self, x)
    return Scaled.forward(self, x.movedim(1, -1)).movedim(-1, 1)


def _doubled_if(condition):
    return lambda self, x: Scaled.forward(self, x) * (2 if condition(x) else 1)


def _eps_by_dtype(self, x):
    return F.rms_norm(x, [6], self.weight, 1e-5 if x.dtype == torch.float32 else 1e-3)


def _first_tokens(self, x):
    return torch.cat([Scaled.forward(self, x[:, :50]), x[:, 50:]], 1)


BRANCHES = {
    "axis": _either_axis,
    "rank": _doubled_if(lambda x: x.dim() == 4),
    "one token": _doubled_if(lambda x: x.size(1) == 1),
    "long": _doubled_if(lambda x: x.shape[1] > 50),
    "float": _doubled_if(lambda x: 0.5 * x.shape[1] > 25),
    "len": _doubled_if(lambda x: len(x) == 7),
    "numel": _doubled_if(lambda x: x.numel() / 6 > 100),
    "shape's numel": _doubled_if(lambda x: x.shape[:-1].numel() > 100),
    "remainder": _doubled_if(lambda x: not x.shape[0] % 7),
    "member": _doubled_if(lambda x: x.shape[0] in {7, 8}),
    "intermediate": _doubled_if(lambda x: x.flatten(0, 1).shape[0] > 100),
    "dtype": _doubled_if(lambda x: x.dtype == torch.bfloat16),
    "dtype and length": _doubled_if(lambda x: x.dtype == torch.bfloat16 and x.shape[1] > 50),
    "layout": _doubled_if(lambda x: not x.is_contiguous()),
    "grad mode": _doubled_if(lambda x: torch.is_grad_enabled()),
    "training": lambda self, x: Scaled.forward(self, x) * (2 if self.training else 1),
    "eps by dtype": _eps_by_dtype,
    "slice": _first_tokens,
    "squeeze": lambda self, x: Scaled.forward(self, x).squeeze(),
    "scaled by length": lambda self, x: Scaled.forward(self, x) * (x.shape[0] / 2),
}


@pytest.mark.parametrize("forward", BRANCHES.values(), ids=BRANCHES)
def test_a_branch_that_a_trace_did_not_take_is_still_taken(forward):
    layer, theirs = pair(variant("Branching", forward)(6))
    shapes = [
        (2, 5, 6),
        (7, 1, 6),
        (2, 60, 6),
        (2, 6, 6, 6),
        *[(2, 6, 3, 4)] * (forward is _either_axis),
    ]
    for shape, dtype, flag in itertools.product(
        shapes, [torch.float32, torch.bfloat16], [True, False]
    ):
        x = 0.03 * torch.randn(shape, dtype=dtype)
        for each in x, channels_last(x):
            with torch.set_grad_enabled(flag):
                found, exact = (one.to(dtype).train(flag)(each) for one in (layer, theirs))
            assert_close(found, exact, rtol=3e-2, atol=1e-3)


def test_the_sound_side_of_a_branch_runs_on_the_kernels():
    by_axis, by_rank = (convert(variant("Either", BRANCHES[name])(6)) for name in ("axis", "rank"))
    assert [kernel_calls(by_axis, torch.ones(s)) for s in [(2, 6, 3, 6), (2, 6, 3, 4)]] == [1, 0]
    assert [kernel_calls(by_rank, torch.ones(s)) for s in [(2, 3, 6), (2, 2, 3, 6)]] == [1, 0]


def test_a_batch_norm_of_parts_of_the_batch_is_left_in_training():
    def forward(self, x):
        return torch.cat([nn.BatchNorm1d.forward(self, part) for part in x.split(16)])

    assert not kernel_calls(
        convert(variant("GhostNorm", forward, nn.BatchNorm1d)(6)), torch.randn(32, 6)
    )


def test_a_layer_that_waits_for_a_process_group_is_left_to_it():
    def forward(self, x):
        return 0 * x if self.training and dist.is_initialized() else nn.BatchNorm1d.forward(self, x)

    layer, x = convert(variant("OwnSyncNorm", forward, nn.BatchNorm1d)(6)), torch.randn(4, 6)
    assert "calls is_initialized" in explain(layer, x)[0].reason
    assert kernel_calls(layer.eval(), x) == 1


@pytest.mark.parametrize("grad", [False, True])
def test_calls_that_have_no_program_go_to_the_original_forward(grad):
    (layer, theirs), x = pair(Scaled(6)), torch.randn(2, 6)
    for arguments in [(x, x), (x, 2.0), (x.view(1, 1, 1, 1, 1, 2, 6),), (x[:, :1],)]:
        with torch.set_grad_enabled(grad):
            assert_close(layer(*arguments), theirs(*arguments), rtol=0, atol=0)
    assert_close(layer(x, gate=x), theirs(x, gate=x), rtol=0, atol=0)
    for arguments, keywords in [
        ((), {}),
        ((x, None, None), {}),
        ((x,), {"x": x}),
        ((x,), {"z": 1}),
    ]:
        with pytest.raises(TypeError, match="argument"):
            layer(*arguments, **keywords)


def test_arguments_may_be_named_or_have_their_defaults():
    def forward(self, x, gate=None, doubled=False):
        return Gated.forward(self, x, gate) * (2 if doubled else 1)

    (layer, theirs), x = pair(variant("Flagged", forward, Gated)(6)), torch.randn(2, 6)
    calls = [
        ({"x": x}, 1),
        ({"x": x, "gate": None, "doubled": False}, 1),
        ({"gate": -x, "x": x}, 1),
    ]
    for keywords, count in [*calls, ({"x": x, "doubled": True}, 0), ({"x": x, "gate": x[0]}, 0)]:
        assert_close(layer(**keywords), theirs(**keywords))
        assert kernel_calls(layer, **keywords) == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_attribute_that_is_zero_is_not_taken_for_a_tiny_eps(dtype):
    def forward(self, x):  # as in the Wan VAE
        return F.normalize(x, dim=-1) * 6**0.5 * self.weight + self.floor

    layer, theirs = (each.to(dtype) for each in pair(variant("Normalized", forward)(6, floor=0.0)))
    x = torch.zeros(2, 6, dtype=dtype, requires_grad=True)
    with on_kernels():
        found = value_and_gradients(layer, [x])
    assert_near(found, value_and_gradients(theirs, [x]), 2e-2)


@pytest.mark.parametrize("before", [False, True])
def test_frozen_statistics_that_are_learned_get_their_gradient(before):
    theirs, x = Frozen(6), torch.randn(IMAGES)
    theirs.running_mean.requires_grad_(before)
    layer = convert(copy.deepcopy(theirs))
    assert (type(layer) is Frozen) == before
    layer(x)
    found, exact = (
        value_and_gradients(each, [x], [each.running_mean.requires_grad_()])
        for each in (layer, theirs)
    )
    assert_close(found, exact)


def test_a_layer_is_not_converted_for_the_norm_of_its_sublayer():
    wrapper = variant("Wrapper", lambda self, x: self.norm(x.mT).mT, nn.Module)()
    wrapper.norm, wrapper.lazy = nn.LayerNorm(6, elementwise_affine=False), nn.LazyLinear(2)
    assert not explain(convert(wrapper, exclude="norm"), torch.ones(2, 6, 3))[0].kernel_calls
    assert type(wrapper).__mro__[1] is nn.Module


def test_a_gate_of_another_layout_gives_the_originals_strides():
    forward = lambda self, x, gate: F.silu(gate) * Scaled.forward(self, x)  # noqa: E731
    (layer, theirs), x = pair(variant("GateLeads", forward)(6)), torch.randn(2, 3, 4, 6)
    assert kernel_calls(layer, x, x) == 1
    assert_close(layer(channels_last(x), x), theirs(channels_last(x), x), check_stride=True)


def test_an_eps_of_zero_is_taken():
    assert kernel_calls(convert(Scaled(6, floor=0.0)), torch.randn(2, 6)) == 1


def test_eps_and_momentum_are_followed():
    (layer, theirs), x = pair(BatchNormAct(6)), torch.randn(IMAGES)
    for each in layer, theirs:
        each.eps, each.momentum = 0.5, 0.25
    with on_kernels():
        y = layer(x)
    assert_close([y, layer.state_dict()], [theirs(x), theirs.state_dict()])


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda: Gated(6), "groups", 2),
        (lambda: Biased(6), "bias", nn.Parameter(torch.ones(1))),
        (lambda: BatchNormAct(6), "act", nn.Tanh()),
        (lambda: BatchNormAct(6), "drop", nn.Conv2d(6, 6, 1)),
        (lambda: BatchNormAct(6), "momentum", None),
        (lambda: BatchNormAct(6), "track_running_stats", False),
        (lambda: BatchNormAct(6), "bias", None),
    ],
)
def test_a_change_after_convert_takes_effect(make, name, value):
    (layer, theirs), x = pair(make()), torch.randn(3, 6, 4, 6)
    for each in layer, theirs:
        each(x)
        setattr(each, name, value)
    assert_close([layer(x), layer.state_dict()], [theirs(x), theirs.state_dict()])
    assert kernel_calls(layer, x) == (not isinstance(value, nn.Parameter))
    assert_close(pickle.loads(pickle.dumps(layer))(x), theirs(x))


def test_a_built_in_activation_is_fused_unless_it_has_a_hook():
    (layer, theirs), x, seen = pair(BatchNormAct(6)), torch.randn(IMAGES), []
    with operators_run() as names:
        layer(x)
    assert "aten::relu" not in names
    layer.act.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].min() < 0))
    with on_kernels():
        y = layer(x)
    assert seen == [True]
    assert_close(y, theirs(x))


def test_dropout_between_norm_and_activation_still_drops():
    (layer, theirs), x = pair(BatchNormAct(6, nn.SiLU, nn.Dropout)), torch.randn(IMAGES)
    torch.manual_seed(1)
    with on_kernels():
        y = layer(x)
    torch.manual_seed(1)
    assert_close(y, theirs(x))


def test_a_batch_norm_refuses_and_counts_what_the_original_does():
    layer, theirs = pair(BatchNormAct(6))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        copy.deepcopy(layer)(torch.ones(1, 6, 1, 1))
    x = torch.randn(IMAGES, requires_grad=True)
    for each in layer, theirs:
        checkpoint(each, x, use_reentrant=False).sum().backward()
        each(x[:0])
    assert_close(layer.state_dict(), theirs.state_dict())


def test_each_kind_of_layer_is_traced_once_for_each_sort_of_call(monkeypatch):
    monkeypatch.setattr(_program, "variant_for", traces := mock.Mock(wraps=_program.variant_for))
    counted = variant("Counted", None)
    first = convert(counted(6))
    first(torch.ones(2, 6))
    count, layers = traces.call_count, [counted(6) for _ in range(20)]
    for number, layer in enumerate(layers):
        layer.index, layer.unread = 100 + number, object()
    model = copy.deepcopy(nn.Sequential(*map(convert, layers)))
    model(torch.ones(3, 6))
    assert 0 < count == traces.call_count
    model.bfloat16()(torch.ones(2, 6).bfloat16())
    assert traces.call_count == count + 1


def test_layers_of_one_class_with_other_settings_are_other_kinds():
    def forward(self, x):
        return self.standardized(x) * (self.weight + self.config.offset)

    layer, x = variant("Configured", forward)(6), torch.randn(2, 6)
    layer.config = types.SimpleNamespace()
    for layer.config.offset in 0, 1, 2:
        twin = convert(copy.copy(layer))
        assert_close(twin(x), layer(x))
        assert kernel_calls(twin, x) == 1


@pytest.mark.parametrize(
    "surroundings",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_tracing_works_anywhere_and_leaves_no_trace(surroundings):
    state, unseen = torch.get_rng_state(), variant("Unseen", None)
    with surroundings():
        layer = convert(unseen(6).bfloat16().eval())
    assert explain(layer)[0].converted
    assert torch.equal(torch.get_rng_state(), state)
    assert (layer.training, layer.weight.dtype, layer.weight.grad) == (False, torch.bfloat16, None)


def test_tracing_other_layers_changes_nothing_of_theirs():
    class Registered(nn.Module):
        subclasses = ()

        def __init_subclass__(cls):
            Registered.subclasses += (cls,)

        def forward(self, x):
            self.seen.append(x)
            return x

    layer = Registered()
    layer.seen = []
    assert (type(convert(layer)), layer.seen, Registered.subclasses) == (Registered, [], ())
