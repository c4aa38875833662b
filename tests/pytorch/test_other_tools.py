"""Tools that know layers by their class. Where they would get ours wrong, there is an error."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pynorm.torch


def test_pytorchs_conversion_may_not_drop_an_activation():
    model = nn.Sequential(pynorm.torch.BatchNorm1d(3, activation="relu"))
    with pytest.raises(TypeError, match=r"would drop .*'relu'.* Use pynorm.torch.SyncBatchNorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert list(model[0].named_children()) == []

    x = torch.randn(8, 3)
    exact = model(x)
    pynorm.torch.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is pynorm.torch.SyncBatchNorm
    assert_close(model(x), exact)


def test_pytorchs_conversion_takes_a_layer_without_options():
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(pynorm.torch.BatchNorm1d(3))
    assert type(layer) is nn.SyncBatchNorm


@pytest.mark.parametrize("tracks", [False, True])
def test_a_batch_norm_refuses_to_train_with_per_sample_gradients(tracks):
    layer, x = pynorm.torch.BatchNorm1d(3, track_running_stats=tracks), torch.randn(8, 3)
    for parameter in layer.parameters():
        parameter.grad_sample = None  # as Opacus does when it wraps a model
    with pytest.raises(ValueError, match=r"Opacus.* would not be private"):
        layer(x)
    assert_close(layer.eval()(x), nn.BatchNorm1d(3, track_running_stats=tracks).eval()(x))


@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.BatchNorm1d(3)], ids=str)
def test_a_quantized_input_says_to_revert_first(layer):
    x = torch.quantize_per_tensor(torch.randn(2, 3, 4), 0.1, 0, torch.quint8)
    with pytest.raises(TypeError, match=r"input is quantized .* pynorm.torch.revert\(model\)"):
        pynorm.torch.convert(layer).eval()(x)


def changed_later(width):
    layer = pynorm.torch.convert(nn.LayerNorm(width))
    layer.activation = "relu"
    return layer


WITH_OPTIONS = {
    "offset": lambda width: pynorm.torch.LayerNorm(width, weight_offset=1),
    "RMS with a bias": lambda width: pynorm.torch.RMSNorm(width, eps=1e-5, bias=True),
    "changed later": changed_later,
    "copied": lambda width: copy.deepcopy(changed_later(width)),
    "pickled": lambda width: pickle.loads(pickle.dumps(changed_later(width))),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("make", WITH_OPTIONS.values(), ids=WITH_OPTIONS)
def test_a_transformer_in_inference_calls_a_layer_that_has_options(make):
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    block.norm2 = make(16)
    encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])  # which makes it a nested tensor
    for mask in None, padding:
        exact = encoder(x, src_key_padding_mask=mask)
        with torch.no_grad():
            assert_close(encoder(x, src_key_padding_mask=mask)[~padding], exact[~padding])


def test_a_layer_without_options_has_no_hook():
    layer = changed_later(4)
    layer.activation = None
    assert not pynorm.torch.revert(layer)._forward_pre_hooks
