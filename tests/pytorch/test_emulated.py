"""The layers on the emulated GPU: the same way in as on the CPU, with no more Python."""

import copy
import sys
from pathlib import Path

import emulator
import pytest
import torch
from emulator import torch_double
from torch import nn
from torch.testing import assert_close

import pynorm.torch

from .support import CALLS, assert_near, value_and_gradients

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulated")]

PACKAGE = str(Path(pynorm.__file__).parent)
# The most frames of ours for a call in inference, and for a training step.
FRAMES = [
    (nn.LayerNorm(4), 9, 15),
    (nn.RMSNorm(4), 10, 16),
    (nn.GroupNorm(2, 6), 10, 16),
    (nn.InstanceNorm2d(6, affine=True), 9, 14),
    (nn.BatchNorm2d(6), 9, 15),
]


@pytest.fixture
def card():
    with torch_double.tensors_on_a_card() as card:
        yield card


def frames_of(call):
    """The Python functions of pynorm that a call runs, once its caches are warm."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.append(frame.f_code.co_name)

    call()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(("layer", "inference", "training"), FRAMES, ids=lambda each: str(each)[:9])
def test_a_gpu_call_takes_no_more_python_than_a_cpu_call(layer, inference, training):
    layer = pynorm.torch.convert(copy.deepcopy(layer))
    x = torch.randn(40, 6, 5, 4).to(memory_format=torch.channels_last).requires_grad_()
    calls = torch.no_grad()(lambda: layer(x)), lambda: layer(x).sum().backward()
    on_cpu = list(map(frames_of, calls))
    with torch_double.tensors_on_a_card(), emulator.launches() as launches:
        on_gpu = list(map(frames_of, calls))
    assert launches
    assert on_gpu == on_cpu
    assert len(on_gpu[0]) <= inference, on_gpu[0]
    assert len(on_gpu[1]) <= training, on_gpu[1]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_calls_run_on_the_current_stream_whatever_the_layout(call, card):
    x, weight, bias = call.arguments(torch.float32)
    arguments, card.stream = [x.mT.contiguous().mT, weight, bias], id(card)
    with emulator.launches() as launches:
        found = value_and_gradients(call.ours, arguments)
    assert {launch.stream for launch in launches} == {card.stream}
    assert_near(found, value_and_gradients(call.theirs, [a.double() for a in arguments]), 1e-5)


@pytest.mark.parametrize("rank", [2, 3])
def test_instance_norm_keeps_channels_last(rank, card):
    theirs = getattr(nn, f"InstanceNorm{rank}d")(8, affine=True)
    x = torch.randn(2, *[5] * rank, 8).movedim(-1, 1).requires_grad_()
    with emulator.launches() as launches:
        found = value_and_gradients(pynorm.torch.convert(copy.deepcopy(theirs)), [x])
    assert [each.stride() for each in found] == [x.stride()] * 2
    assert_near(found, value_and_gradients(theirs, [x]), 1e-5)
    assert launches and max(card.allocations, default=0) < x.nbytes


def test_scratch_comes_in_blocks_of_its_own_size(card):
    """Or memcheck could not see a small overrun."""
    x, weight = torch.randn(400, 12)[:, ::2], torch.ones(12)[::2]
    pynorm.batch_norm(x, weight, weight, training=True, out=torch.empty(400, 6))
    assert sorted(card.allocations)[:2] == [weight.nbytes] * 2 and x.nbytes in card.allocations


def test_no_scratch_memory_is_pytorchs_error_and_moves_no_buffer(card):
    layer, card.is_full = pynorm.torch.BatchNorm1d(6), True
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory. Tried to allocate$"):
        layer(torch.randn(4000, 6))
    assert_close(layer.state_dict(), before)
