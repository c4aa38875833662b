"""Two processes with SyncBatchNorm, against one that gives PyTorch's BatchNorm the whole batch."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pynorm.torch

from .training_rank import (
    HIGHER,
    LONE_WAYS,
    MASKED_WAYS,
    SHARES,
    WAYS,
    absent_gradient_step,
    higher_derivative,
    layer_step,
    masked_step,
    single_layer,
    skip_step,
    small_resnet,
    train,
)


def run_ranks(folder, device):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytorch.training_rank"]
    ranks = [subprocess.Popen([*command, r, folder, device], env=environment) for r in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{r}.pt", "cpu", weights_only=False) for r in "01"]


def check_resnet(ranks):
    whole = small_resnet()
    train(whole, slice(None))
    for rank in ranks:
        assert_close(rank["resnet"], whole.state_dict(), rtol=1e-9, atol=1e-9)
        assert not any("batch_norm" in name or "rsqrt" in name for name in rank["operators"])


def check_recomputation(ranks):
    for (exact, was_kept), (found, is_kept) in (rank["recomputed"] for rank in ranks):
        assert_close(found, exact, rtol=0, atol=0)
        assert found[-1] > 0 and was_kept and not is_kept


def check_step(ranks, key, exact):
    rows, gradients, buffers = zip(*(rank[key] for rank in ranks), strict=True)
    joined = [torch.cat(parts) for parts in zip(*rows, strict=True)]
    summed = [sum(parts) for parts in zip(*gradients, strict=True)]
    assert_close(*buffers, rtol=0, atol=0)
    assert_close({key: (joined, summed, buffers[0])}, {key: exact})


def check_shares(ranks):
    for name, shares in SHARES.items():
        for way in WAYS:
            eager = way if way == "second derivative" else "kernels"
            check_step(
                ranks, (name, way), layer_step(single_layer(), sum(shares), slice(None), eager)
            )


def check_skip(ranks):
    for way in WAYS:
        check_step(ranks, ("skip", way), skip_step(single_layer(), slice(None), way))


def check_masks(ranks):
    for way in MASKED_WAYS:
        exact = masked_step(pynorm.torch.convert(single_layer()), None, way)
        check_step(ranks, ("masked", way), exact)


def check_higher_derivatives(ranks):
    """Against the formula, since some of these are wrong in PyTorch's batch norm."""
    weight, bias = single_layer().parameters()

    def formula(x):
        return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt() * weight + bias

    for way in HIGHER:
        exact = higher_derivative(formula, slice(None), way)
        assert_close(torch.cat([rank[way] for rank in ranks]), exact)


def check_ranks_on_different_routes(ranks):
    for way in LONE_WAYS:
        check_step(ranks, ("lone", way), layer_step(single_layer(), 4, slice(None), "kernels"))
    dx = torch.cat([rank["absent gradient"] for rank in ranks])
    assert_close(dx, absent_gradient_step(single_layer(), None, "cpu"))


def check_only_exchanges_stay_out_of_cuda_graphs(rank):
    assert rank["graph operators"] == {
        "pynorm.sync_norm.default": True,
        "pynorm.sync_norm_backward.default": True,
        "pynorm.norm.default": False,
        "pynorm.norm_backward.default": False,
    }


def check_no_meeting(ranks):
    for number, rank in enumerate(ranks):
        assert_close(rank["alone"], layer_step(single_layer(), 4 + number, slice(None), "kernels"))
    exact = layer_step(single_layer().eval(), 4, slice(None), "kernels")
    assert_close(ranks[0]["evaluation"], exact)


# One test for all of it, as starting the ranks is most of the time.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_track_one_process(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks = run_ranks(tmp_path, device)
    check_resnet(ranks)
    check_recomputation(ranks)
    check_shares(ranks)
    check_skip(ranks)
    check_masks(ranks)
    check_higher_derivatives(ranks)
    check_ranks_on_different_routes(ranks)
    check_only_exchanges_stay_out_of_cuda_graphs(ranks[0])
    check_no_meeting(ranks)
    for rank in ranks if device == "cpu" else []:
        assert "one value per channel" in rank["one value"]
        assert rank["one mask"].startswith("CommunicatorError")
        for error, state in rank["other layers"]:
            assert error.startswith("CommunicatorError")
            assert_close(state, nn.BatchNorm1d(len(state["weight"])).state_dict())


def test_convert_sync_batchnorm_touches_batch_norms_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.LayerNorm(3))
    assert pynorm.torch.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(layer) for layer in model] == [pynorm.torch.SyncBatchNorm, nn.LayerNorm]


def test_an_input_without_channels_is_refused():
    with pytest.raises(ValueError, match=r"one channel or more, got \(3,\)"):
        pynorm.torch.SyncBatchNorm(3)(torch.ones(3))
