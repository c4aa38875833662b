import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pynorm.torch
from pynorm.torch import convert, explain, revert

from .layers import Scaled
from .support import on_kernels, randomized, unaligned, value_and_gradients

LAYERS = [name for name in pynorm.torch.__all__ if "Norm" in name and hasattr(nn, name)]


def made(name, home=nn, **options):
    return getattr(home, name)(*((2, 6) if name == "GroupNorm" else (6,)), **options)


def converted_names(model):
    return [layer.name for layer in explain(model) if layer.converted]


@pytest.mark.parametrize("name", LAYERS)
def test_constructors_are_pytorchs_plus_keywords(name):
    def positional(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    ours, theirs = getattr(pynorm.torch, name), getattr(nn, name)
    assert positional(ours) == positional(theirs)
    assert issubclass(ours, theirs.__base__ if name == "SyncBatchNorm" else theirs)


@pytest.mark.parametrize("name", LAYERS)
def test_a_root_is_converted_and_reverted_in_place(name):
    layer = made(name)
    before = dict(vars(layer))
    assert convert(layer) is layer
    assert type(layer) is getattr(pynorm.torch, name)
    assert type(revert(layer)) is getattr(nn, name)
    assert vars(layer) == before
    assert vars(revert(made(name, pynorm.torch))).keys() == before.keys()


@pytest.mark.parametrize("name", ["GroupNorm", "InstanceNorm1d", "BatchNorm1d", "SyncBatchNorm"])
def test_an_activation_is_applied_shown_and_not_reverted_away(name):
    layer, x = revert(made(name, pynorm.torch, activation="silu")), torch.randn(4, 6, 5)
    assert_close(layer(x), nn.functional.silu(made(name)(x)))
    assert repr(layer).endswith(", activation='silu')")
    with pytest.raises(ValueError, match="activation must be"):
        made(name, pynorm.torch, activation="mish")


@pytest.mark.parametrize(
    "name", ["LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm1d", "BatchNorm1d"]
)
def test_a_forward_that_is_patched_on_pytorchs_class_is_followed(name, monkeypatch):
    layer, x, forward = convert(made(name)), torch.randn(4, 6, 6), getattr(nn, name).forward
    with_option = made(name, pynorm.torch, activation="relu")
    before = layer(x)
    monkeypatch.setattr(getattr(nn, name), "forward", lambda self, x: forward(self, x) + 1)
    assert_close([layer(x), with_option(x)], [before + 1, before.relu()])


def test_layers_pass_on_axis_and_offset():
    x = torch.randn(2, 6, 3)
    layer = pynorm.torch.RMSNorm(6, axis=1, weight_offset=1.0)
    assert not layer.weight.any()
    assert_close(layer(x), nn.RMSNorm(6)(x.mT).mT)
    assert_close(pynorm.torch.LayerNorm(6, axis=1)(x), nn.LayerNorm(6)(x.mT).mT)


def test_batch_norm_stops_tracking_when_told():
    theirs = nn.BatchNorm1d(6)
    theirs.track_running_stats = False
    layer, x = convert(copy.deepcopy(theirs)), torch.randn(4, 6)
    for training in True, False:
        assert_close(layer.train(training)(x), theirs.train(training)(x))
        assert_close(layer.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [nn.LayerNorm, Scaled])
def test_parameters_hooks_and_sharing_survive(kind):
    layer, calls = kind(6), []
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    model, weight = nn.Sequential(layer, nn.Sequential(layer)), layer.weight
    convert(convert(model))
    assert not calls
    with on_kernels():
        model(torch.randn(2, 6, requires_grad=True)).sum().backward()
    assert calls == ["forward", "forward", "backward", "backward"]
    assert model[0] is model[1][0] is layer
    assert layer.weight is weight
    assert type(revert(model)[0]) is kind


def test_the_unaligned_tensors_of_a_mapped_checkpoint_reach_the_kernels():
    theirs = randomized(nn.Sequential(nn.BatchNorm1d(6), nn.LayerNorm(6), Scaled(6)))
    model, x = convert(copy.deepcopy(theirs)), torch.randn(4, 6, requires_grad=True)
    state = {name: unaligned(value) for name, value in theirs.state_dict().items()}
    model.load_state_dict(state, assign=True)
    with on_kernels():
        found = value_and_gradients(model, [x], [x, *model.parameters()])
        with torch.no_grad():
            found.append(model.eval()(x))
    exact = value_and_gradients(theirs, [x], [x, *theirs.parameters()])
    assert_close(found, [*exact, theirs.eval()(x)], rtol=1e-4, atol=1e-4)
    assert_close(model.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lazy_scripted_and_empty_layers_are_left():
    others = [nn.LazyLinear(4), nn.PReLU(0), torch.fx.symbolic_trace(nn.LayerNorm(4))]
    if hasattr(torch.jit, "script"):  # PyTorch 2.16 has none
        others.append(torch.jit.script(nn.Linear(4, 4)))
    assert converted_names(convert(nn.Sequential(nn.LayerNorm(4), *others))) == ["0"]


def test_exclude_takes_names_classes_and_modules():
    def left_converted(exclude):
        inner = nn.Sequential(nn.LayerNorm(6), Scaled(6))
        model = nn.ModuleDict({"a": nn.LayerNorm(6), "ab": inner})
        return converted_names(convert(model, exclude=exclude(model)))

    assert left_converted(lambda model: ()) == ["a", "ab.0", "ab.1"]
    assert left_converted(lambda model: "ab") == ["a"]
    assert left_converted(lambda model: ["a", "ab.1"]) == ["ab.0"]
    assert left_converted(lambda model: nn.LayerNorm) == ["ab.1"]
    assert left_converted(lambda model: model.ab) == ["a"]


def test_bad_arguments_are_named_before_anything_changes():
    layer = nn.LayerNorm(6)
    with pytest.raises(ValueError, match="exclude names 'norm'"):
        convert(layer, exclude=["norm"])
    with pytest.raises(TypeError, match="exclude must hold"):
        convert(layer, exclude=[3])
    with pytest.raises(ValueError, match="only with sync_batch_norm=True"):
        convert(layer, process_group=object())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        convert([layer])
    assert type(layer) is nn.LayerNorm


def test_synchronizing_is_undone_to_the_original_classes():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm3d(6), nn.SyncBatchNorm(6))
    before, group = [(type(layer), set(vars(layer))) for layer in model], object()
    convert(convert(model), sync_batch_norm=True, process_group=group)
    assert all(type(layer) is pynorm.torch.SyncBatchNorm for layer in model)
    assert all(layer.process_group is group for layer in model)
    assert [(type(layer), set(vars(layer))) for layer in revert(model)] == before
