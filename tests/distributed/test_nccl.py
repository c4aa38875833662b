"""Ranks on emulated GPUs, over the NCCL wrapper and a double of NCCL that enforces its rules."""

import contextlib
import functools
import random

import emulator
import numpy as np
import pytest
from emulator import cupy_double as cupy
from support.backends import EmulatedBackend
from support.emulated_nccl import (
    both_kinds,
    capturing,
    close,
    layer_of,
    one_process_each,
    one_thread_each,
    transfers,
    wait_until_freed,
    warmed_up,
)
from support.ranks import (
    Layer,
    cases_for,
    on_each,
    results_of,
    run_share,
    verify_shares,
)

from pynorm.distributed import CommunicatorError, NCCLCommunicator, _nccl, thread_communicators

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("double")]


@both_kinds
@pytest.mark.parametrize("shares", [(3,), (0, 4), (1, 1, 1), (4, 1, 0, 2)], ids=str)
def test_ranks_give_batch_norm_of_the_whole_batch(group, shares):
    cases = cases_for(shares)[len(shares) % 2 :: 2]

    def run(comm):
        with comm:
            return [run_share(comm, shares, case, **transfers(comm)) for case in cases]

    for case, *results in zip(cases, *results_of(group(len(shares)), run), strict=True):
        verify_shares(case, results)


@both_kinds
def test_an_exchange_is_queued_on_the_arrays_stream_and_can_be_captured(group):
    def forward(comm):
        layer = layer_of(comm, "narrower", 2)
        with (
            cupy.Device(comm.rank),
            cupy.Stream() as stream,
            emulator.launches() as launches,
            capturing(),
        ):
            mean = layer.forward()
        assert {(each.device, each.stream) for each in launches} == {(comm.rank, stream.ptr)}
        return mean.tolist(), [each.kernel for each in launches if "frame" in each.kernel]

    comms = warmed_up(group(2))
    expected = [0.5, 0.5], ["pack_frame_kernel", "unpack_frames_kernel"]
    assert results_of(comms, forward) == [expected] * 2
    close(comms)


def test_a_capture_that_would_have_to_wait_says_so():
    (comm,) = one_process_each(1)
    layer = layer_of(comm)
    with capturing(), pytest.raises(CommunicatorError, match="once before the capture"):
        layer.forward()
    assert layer.wrote_nothing()
    close(warmed_up([comm]))


def test_a_rank_may_have_its_arrays_on_the_cpu():
    comms = warmed_up(one_process_each(2))
    means = results_of(comms, lambda comm: (layer_of if comm.rank else Layer)(comm).forward())
    assert np.array(means).tolist() == [[0.5] * 3] * 2
    close(comms)


def test_threads_on_gpus_must_agree_on_where_their_arrays_are():
    comms = one_thread_each(2)
    errors = on_each(comms, lambda comm: (layer_of if comm.rank else Layer)(comm).forward())
    assert all("ranks [0] have their arrays on the CPU" in str(error) for error in errors)
    close(warmed_up(comms))


def test_all_reduce():
    def reduce(comm):
        place = EmulatedBackend(comm.rank)
        mine, total = place.upload(np.array([1.0, comm.rank])), place.upload(np.zeros(2))
        with comm:
            comm._nccl.all_reduce(mine.data.ptr, total.data.ptr, 2, 0)
        return place.download(total).tolist()

    assert results_of(one_process_each(3), reduce) == [[3, 3]] * 3


def test_keys_shuffled_over_many_threads_are_issued_in_one_order():
    comms = one_thread_each(3)
    calls = [(comm, layer) for comm in comms for layer in range(8)]
    random.Random(0).shuffle(calls)

    def steps(call):
        comm, number = call
        layer = layer_of(comm, f"layer {number}", 1 + number)  # a size of collective for each
        means = set()
        for _ in range(4):
            means |= set(layer.forward())
            layer.backward()
        return means

    assert results_of(calls, steps) == [{1}] * len(calls)
    for comm in comms:  # from one thread, which NCCL's own close would not allow
        comm.close()


@both_kinds
def test_arrays_on_another_device_are_refused(group):
    (comm,) = group(1)
    with comm, pytest.raises(ValueError, match="device 2, but rank 0 of comm is on device 0"):
        Layer(comm, upload=EmulatedBackend(2).upload).forward()


def test_the_device_defaults_to_the_current_one_and_a_closed_rank_is_refused():
    with cupy.Device(2):
        comm = NCCLCommunicator(NCCLCommunicator.unique_id(), 0, 1)
    place = EmulatedBackend(2)
    layer = Layer(comm, upload=place.upload, download=place.download)
    with comm:
        assert layer.forward().tolist() == [0] * 3 and cupy.current_device() == 0
    with pytest.raises(CommunicatorError, match="is closed"):
        layer.forward()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("current", [None, 1])
def test_a_rank_creates_no_context_on_another_device(double, current, captured):
    def in_a_new_thread(_):
        if current is not None:
            double.cudaSetDevice(current)
        with NCCLCommunicator(NCCLCommunicator.unique_id(), 0, 1, device=2) as comm:
            assert comm.all_gather(np.ones(1, np.uint8)).tolist() == [[1]]
            with capturing() if captured else contextlib.nullcontext():
                comm._nccl.all_reduce(values.data.ptr, values.data.ptr, 1, 0)
        return double.emulator_bound_device(), _nccl.checked_device("device", None)

    values = EmulatedBackend(2).upload(np.ones(1))
    double.emulator_take_contexts()
    assert results_of([None], in_a_new_thread) == [(-1, 0) if current is None else (1, 1)]
    wait_until_freed(double)
    assert double.emulator_take_contexts() == 1 << 2 | 1 << (current or 2)


def test_a_rank_that_cannot_start_tells_the_others():
    def join(comm):
        return NCCLCommunicator.from_communicator(comm, device=99 * comm.rank)

    first, second = on_each(thread_communicators(2), join)
    assert isinstance(first, CommunicatorError) and "ranks [1] cannot use NCCL" in str(first)
    assert isinstance(second, ValueError) and "device must be from 0 to" in str(second)


make = functools.partial(NCCLCommunicator, bytes(128))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: NCCLCommunicator("id", 0, 1), TypeError, "unique_id must be the bytes"),
        (lambda: NCCLCommunicator(b"id", 0, 1), ValueError, "must have 128 bytes, got 2"),
        (lambda: make(2, 2), ValueError, "rank must be from 0 to 1"),
        (lambda: make(0, 1, device="cuda"), TypeError, "device must be an int"),
        (lambda: make(0, 1, timeout=-1), ValueError, "timeout"),
        (lambda: NCCLCommunicator.from_communicator(None), TypeError, "other must be"),
        (lambda: thread_communicators(2, devices=[0]), ValueError, "for each of 2 ranks"),
        (lambda: thread_communicators(1, devices=0), TypeError, "devices must be a list"),
        (lambda: thread_communicators(2, devices=[1, 1]), CommunicatorError, "invalid usage"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize(
    ("path", "words"), [("no/libnccl.so.2", "did not load"), ("libm.so.6", "no ncclGetVersion")]
)
def test_a_library_that_is_not_nccl(monkeypatch, path, words):
    monkeypatch.setattr(_nccl, "_library_path", lambda: path)
    with pytest.raises(CommunicatorError, match=f"{words}.*pip install nvidia-nccl-cu13"):
        NCCLCommunicator.unique_id()


def test_an_old_nccl_is_refused(double):
    double.nccl_double_set_version(21903)
    try:
        with pytest.raises(CommunicatorError, match=r"21903.* needs NCCL 2\.27"):
            NCCLCommunicator.unique_id()
    finally:
        double.nccl_double_set_version(23200)
