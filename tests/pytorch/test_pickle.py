"""Pickled models are a stored format: they name public paths only, and old ones keep opening."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pynorm.torch
from pynorm.torch import convert, explain, revert

from .layers import IMAGES, BatchNormAct, Biased, Frozen, Gated, Scaled, Unweighted
from .support import on_kernels

# torch.save(stored_model()) by the first release, with the oldest PyTorch that it supports.
# Never write it again: add a file for a new format.
STORED = Path(__file__).with_name("stored_model.pt")
X = torch.arange(48.0).sin().view(2, 6, 4)


def stored_model():
    model = nn.Sequential(
        pynorm.torch.LayerNorm(6, axis=1),
        pynorm.torch.RMSNorm(4, weight_offset=1.0),
        pynorm.torch.GroupNorm(2, 6, activation="silu"),
        convert(nn.InstanceNorm1d(6, affine=True)),
        convert(nn.BatchNorm1d(6), sync_batch_norm=True),
        convert(Scaled(4)),
    )
    for number, parameter in enumerate(model.parameters()):
        parameter.data += torch.arange(len(parameter)) / (number + 2)
    return model.eval()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "stored": lambda _: torch.load(STORED, weights_only=False),
}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
def test_a_copy_is_converted_and_can_be_reverted(copied):
    model = stored_model()
    twin = copied(model)
    assert explain(twin) == explain(model)
    with on_kernels():
        assert_close(twin(X), model(X))
    assert twin[-1].weight.data_ptr() != model[-1].weight.data_ptr()
    assert [type(layer) for layer in revert(twin)[3:]] == [
        nn.InstanceNorm1d,
        nn.BatchNorm1d,
        Scaled,
    ]


def look_alikes():
    torch.manual_seed(0)
    layers = BatchNormAct(6), Frozen(6), Gated(5), Biased(5), Unweighted(5)
    return nn.Sequential(*layers, nn.BatchNorm2d(6), pynorm.torch.LayerNorm(5, weight_offset=1))


# Each is torch.save(convert(look_alikes(), sync_batch_norm=True)) in that version.
@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_stored_look_alikes_open(version):
    model = torch.load(STORED.with_name(f"stored_look_alikes_{version}.pt"), weights_only=False)
    theirs, x = look_alikes(), torch.randn(IMAGES)
    theirs.load_state_dict(model.state_dict())
    with on_kernels():
        y = model(x)
    assert_close([y, model.state_dict()], [theirs(x), theirs.state_dict()])
    assert explain(model)[0].reason.endswith("synchronized")
    assert [type(layer) for layer in revert(model)] == [type(layer) for layer in theirs]


def test_pickles_name_only_public_paths():
    data = pickle.dumps([stored_model(), pynorm.torch.functional.normalize], protocol=2)
    names = [name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"]
    ours = {name for name in names if "pynorm" in name}
    assert {"pynorm.torch convert", "pynorm.torch.functional normalize"} <= ours
    assert not [name for name in ours if "._" in name or " _" in name]


def doubled(layer, arguments, y):
    return 2 * y


@pytest.mark.parametrize("copied", list(COPIES.values())[:3], ids=list(COPIES)[:3])
def test_a_look_alike_keeps_hooks_ties_and_mode(copied):
    model = convert(nn.Sequential(Scaled(4), Scaled(4))).eval()
    model[1].weight = model[0].weight
    model[1].register_forward_hook(doubled)
    model[1].register_load_state_dict_pre_hook(doubled)  # stored with a reference to its layer
    twin = copied(model)
    assert twin[1].weight is twin[0].weight
    assert not twin[1].training
    assert_close(twin(X), model(X))
