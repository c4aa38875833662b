"""A converted nn.Sequential runs a norm and its activation as one call, and nothing can tell."""

import contextlib
import copy
import io
import pickle
import types
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pynorm.torch
from pynorm.torch import convert, revert

from .layers import LOOK_ALIKES, NEAR_MISSES, Scaled, variant
from .support import compiled, operators_run, randomized, value_and_gradients

SHAPE = (3, 6, 4, 6)
NORMS = {
    "layer": lambda: nn.LayerNorm(6),
    "rms": lambda: nn.RMSNorm(6),
    "group": lambda: nn.GroupNorm(2, 6),
    "instance": lambda: nn.InstanceNorm2d(6, affine=True),
    "instance, tracking": lambda: nn.InstanceNorm2d(6, track_running_stats=True),
    "batch": lambda: nn.BatchNorm2d(6),
    "batch, frozen": lambda: nn.BatchNorm2d(6).eval(),
    "with options": lambda: pynorm.torch.RMSNorm(6, axis=1, weight_offset=1),
    "look-alike": lambda: Scaled(6),
    "look-alike of a view": LOOK_ALIKES["Permuted"].make,
}
ACTIVATIONS = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
}


class Block(nn.Sequential):
    """As MONAI's and torchvision's: other arguments, and the same forward."""

    def __init__(self, width):
        super().__init__(OrderedDict(N=nn.GroupNorm(2, width), D=nn.Dropout(0.0), A=nn.SiLU()))


def twins(*layers):
    theirs = randomized(nn.Sequential(*layers)).double()
    return convert(copy.deepcopy(theirs)), theirs


def step(model, function=None):
    torch.manual_seed(1)
    x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    found = value_and_gradients(function or model, [x], [x, *model.parameters()])
    return found, model.state_dict()


def is_fused(model, theirs):
    """It must agree with PyTorch either way."""
    with operators_run() as names:
        found = step(model)
    assert_close(found, step(theirs))
    return not any(each in name for name in names for each in ("elu", "silu"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_neighbours_are_one_call(norm, activation):
    assert is_fused(*twins(nn.Conv2d(6, 6, 1), NORMS[norm](), ACTIVATIONS[activation](), nn.Tanh()))


def test_a_subclass_keeps_its_name_its_state_dict_and_its_layers():
    theirs = randomized(Block(6)).double()
    model = convert(copy.deepcopy(theirs))
    assert is_fused(model, theirs)
    assert isinstance(model, Block) and repr(model) == repr(theirs)
    for name in "N", "A":
        assert_close(step(getattr(model, name)), step(getattr(theirs, name)))
    assert type(revert(model)) is Block and not is_fused(model, theirs)
    assert vars(model).keys() == vars(theirs).keys()


def test_a_dropout_is_looked_through_only_while_it_is_idle():
    pair = twins(nn.GroupNorm(2, 6), nn.Identity(), nn.Dropout2d(0.5), nn.SiLU())
    assert not is_fused(*pair)
    assert is_fused(*(each.eval() for each in pair))
    for each in pair:
        each[2].train()  # as for Monte Carlo dropout
    assert not is_fused(*pair)


def _doubled(layer, x):
    return 2 * F.relu(x)


CHANGES = {
    "hook on the norm": lambda m: m[0].register_forward_hook(lambda _, x, y: y - 1),
    "hook before the norm": lambda m: m[0].register_forward_pre_hook(lambda _, x: x[0].sin()),
    "hook on the identity": lambda m: m[1].register_forward_hook(lambda _, x, y: y - 1),
    "hook on the activation": lambda m: m[2].register_forward_pre_hook(lambda _, x: x[0] - 1),
    "backward hook": lambda m: m[2].register_full_backward_hook(lambda _, g, h: (g[0] * 2,)),
    "forward of an instance": lambda m: setattr(m[2], "forward", types.MethodType(_doubled, m[2])),
    "another layer between": lambda m: m.__setitem__(1, nn.Tanh()),
    "a subclass": lambda m: m.__setitem__(2, variant("Doubled", _doubled, nn.ReLU)()),
    "a slope that is a tensor": lambda m: setattr(m[2], "negative_slope", torch.tensor(0.5)),
}


@pytest.mark.parametrize("norm", ["group", "with options", "look-alike"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_followed(change, norm):
    pair = twins(NORMS[norm](), nn.Identity(), nn.LeakyReLU())
    assert is_fused(*pair)
    for each in pair:
        change(each)
    assert not is_fused(*pair)


@pytest.mark.parametrize("owner", [nn.GroupNorm, nn.Identity, nn.ReLU, nn.Sequential])
def test_a_forward_that_is_patched_on_a_class_is_followed(owner, monkeypatch):
    pair, stock = twins(nn.GroupNorm(2, 6), nn.Identity(), nn.ReLU()), owner.forward
    monkeypatch.setattr(owner, "forward", lambda self, x: stock(self, x) - 1)
    assert not is_fused(*pair)


def test_a_global_hook_sees_every_layer():
    model, seen = twins(nn.GroupNorm(2, 6), nn.ReLU())[0], []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        step(model)
    assert seen == [*model, model]


@pytest.mark.parametrize(
    "norm",
    [
        lambda: pynorm.torch.GroupNorm(2, 6, activation="gelu"),
        lambda: variant("Shifted", lambda s, x: x + 1, pynorm.torch.GroupNorm)(2, 6),
        LOOK_ALIKES["GroupAct"].make,
        LOOK_ALIKES["BatchHardswish"].make,
    ],
)
def test_a_norm_that_does_more_keeps_doing_it(norm):
    assert not is_fused(*twins(norm(), nn.SiLU()))


def test_only_containers_with_something_to_fuse_change():
    own = variant("Own", lambda self, x: self[0](self[1](x)), nn.Sequential)
    left = [
        nn.Sequential(nn.ReLU(), nn.GroupNorm(2, 6)),
        nn.Sequential(nn.GroupNorm(2, 6), nn.PReLU()),
        nn.Sequential(nn.GroupNorm(2, 6), nn.GELU()),
        own(nn.GroupNorm(2, 6), nn.ReLU()),
    ]
    classes = list(map(type, left))
    convert(nn.ModuleList(left), exclude=nn.GELU)
    assert list(map(type, left)) == classes


def test_copies_slices_and_pickles_still_fuse():
    model, theirs = twins(nn.GroupNorm(2, 6), nn.SiLU(), Block(6))
    torch.save(model, stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert b"pynorm.torch._" not in pickle.dumps(model)
    for each in copy.deepcopy(model), model[:], loaded:
        assert is_fused(each, theirs)
    assert [type(each) for each in revert(loaded).modules()] == list(map(type, theirs.modules()))


@contextlib.contextmanager
def hooked(model):
    with model[1].register_forward_hook(lambda *_: None):
        yield


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", [hooked, lambda _: FlopCounterMode(display=False)])
@pytest.mark.parametrize("tail", [[], [nn.Conv2d(6, 6, 1)]], ids=["last", "followed"])
def test_a_checkpoint_may_run_once_with_hooks_and_once_without(watched, watcher, tail):
    model, theirs = twins(nn.GroupNorm(2, 6), nn.SiLU(), *tail)
    x = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    with watcher(model) if watched == "forward" else contextlib.nullcontext():
        loss = checkpoint(model, x.clone(), use_reentrant=False).sin().sum()
    with watcher(model) if watched == "backward" else contextlib.nullcontext():
        found = torch.autograd.grad(loss, [x, *model.parameters()])
    assert_close(found, torch.autograd.grad(theirs(x).sin().sum(), [x, *theirs.parameters()]))


@pytest.mark.parametrize("norm", ["batch", "with options", "look-alike"])
def test_compiled_it_is_one_operator(norm, always_on_kernels):
    torch.compiler.reset()
    model, theirs = twins(NORMS[norm](), nn.Dropout(0.0), nn.LeakyReLU(0.2))
    function, graphs = compiled(model)
    assert_close(step(model, function), step(theirs))
    assert "'leaky_relu', 0.2" in graphs[0] and "aten.leaky_relu" not in graphs[0]


def test_an_exported_program_has_each_layer():
    model = convert(Block(6))
    graph = torch.export.export(model, (torch.randn(SHAPE),)).graph
    stacks = {str(e.target): [*e.meta.get("nn_module_stack", {}).values()] for e in graph.nodes}
    assert stacks["aten.group_norm.default"][-1][0] == "N"
    assert stacks["aten.silu.default"][-1][0] == "A"


def test_convert_warns_if_it_finds_norms_and_takes_none(recwarn):
    unknown = NEAR_MISSES["EpsOutside"][0]
    convert(nn.Sequential(unknown(6), nn.LayerNorm(6)))
    convert(nn.Linear(6, 6))
    convert(nn.Sequential(unknown(6)), exclude=unknown)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"found 2 norm layers and could take none\. 0 \(EpsOut"):
        convert(nn.Sequential(unknown(6), unknown(6)))


def test_the_error_for_a_pipeline_names_its_modules():
    pipeline = types.SimpleNamespace(vae=Block(6), steps=4, unet=Block(6))
    with pytest.raises(TypeError, match="pass each module that it holds: vae, unet"):
        convert(pipeline)
