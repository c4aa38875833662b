"""Ranks on emulated GPUs that disagree, never come, fail, or close with work still queued."""

import contextlib
import threading
import time

import emulator
import numpy as np
import pytest
from support.emulated_nccl import (
    both_kinds,
    capturing,
    close,
    layer_of,
    one_process_each,
    one_thread_each,
    transfers,
    warmed_up,
)
from support.ranks import (
    DISAGREEMENTS,
    Layer,
    disagree,
    on_each,
    results_of,
)

from pynorm.distributed import CommunicatorError, NCCLCommunicator

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("double")]


@pytest.mark.parametrize("report", ["forward", "close"])
@pytest.mark.parametrize(("changes", "direction", "words"), DISAGREEMENTS)
def test_a_disagreement_on_the_stream_gives_nan_and_then_an_error(
    changes, direction, words, report
):
    comms = warmed_up(one_process_each(2))
    outcomes = results_of(comms, lambda c: disagree(c, changes, direction, **transfers(c)))
    for comm, (layer, error) in zip(comms, outcomes, strict=True):
        assert layer.kept_running_statistics()
        is_wider = changes.get("channels", 0) > 3 or "mask" in changes
        if comm.rank == 1 and is_wider:  # it had to ask the host
            assert f"rank 1 is in the {words}" in str(error)
            continue
        assert error is None and np.isnan(layer.download(layer.out)).all()
        with pytest.raises(CommunicatorError, match=f"gave NaN .* rank 1 is in the {words}"):
            layer.forward() if report == "forward" else comm.close()
        comm.close()
    comms[1].close()


@pytest.mark.parametrize(("changes", "direction", "words"), DISAGREEMENTS[1:])
def test_threads_that_disagree_are_told_at_once(changes, direction, words):
    comms = one_thread_each(2)
    for layer, error in results_of(
        comms, lambda c: disagree(c, changes, direction, **transfers(c))
    ):
        assert f"rank 1 is in the {words}" in str(error) and layer.kept_running_statistics()
    close(warmed_up(comms))


def test_the_watchdog_frees_a_stream_that_waits_for_a_missing_rank():
    comms = warmed_up(one_process_each(2, timeout=2))
    layer = layer_of(comms[0])
    assert np.isnan(layer.forward()).all() and layer.kept_running_statistics()
    with pytest.raises(CommunicatorError, match="rank 0 timed out after 2 s waiting to finish"):
        comms[0].close()
    comms[1].close()


@pytest.mark.parametrize("channels", [3, 16], ids=["on the stream", "through the host"])
def test_a_timeout_needs_neither_the_drivers_lock_nor_nccls_abort_to_return(double, channels):
    comms = warmed_up(one_process_each(2, timeout=1))
    layer = layer_of(comms[0], "skipped", channels)
    double.nccl_double_hold_aborts(True)
    try:
        with pytest.raises(CommunicatorError, match="timed out after 1 s waiting to finish"):
            layer.forward()
            comms[0]._nccl.drain()
    finally:
        double.nccl_double_hold_aborts(False)
    assert layer.kept_running_statistics()


def test_closing_does_not_wait_out_the_timeout_on_a_device_that_has_failed(double):
    comms = warmed_up(one_process_each(2, timeout=30))
    stuck = threading.Thread(target=layer_of(comms[0]).forward)
    stuck.start()
    while stuck.is_alive() and not double.emulator_blocked_threads():
        time.sleep(0.01)
    double.emulator_set_broken(True)
    try:
        with pytest.raises(CommunicatorError, match="the device failed"):
            comms[0].close()
    finally:
        double.emulator_set_broken(False)
        stuck.join()


@contextlib.contextmanager
def a_replay_queued(comms):
    (comm,) = warmed_up(comms)
    with capturing():
        layer_of(comm).forward()
    del comm
    emulator.runtime().emulator_keep_busy(0)
    try:
        yield
    finally:
        emulator.runtime().emulator_keep_busy(-1)


@both_kinds
@pytest.mark.parametrize("end", [close, list.clear], ids=["closed", "dropped"])
def test_a_communicator_outlives_the_replays_that_are_queued(double, group, end):
    comms, alive_for_the_replay = group(1), []

    def replay():
        alive_for_the_replay.append(double.nccl_double_alive())
        double.emulator_keep_busy(-1)

    with a_replay_queued(comms):
        later = threading.Timer(0.3, replay)
        later.start()
        end(comms)
        later.join()
    assert alive_for_the_replay == [1]


@both_kinds
def test_closing_times_out_on_a_replay_that_never_ends(group):
    comms = group(1, timeout=0.5)
    with a_replay_queued(comms), pytest.raises(CommunicatorError, match="to finish the replays"):
        comms[0].close()


def test_a_missing_rank_times_out_when_joining_in_the_first_exchange_and_when_closing():
    def join(_):
        NCCLCommunicator(NCCLCommunicator.unique_id(), 0, 2, timeout=0.1)

    first, second = one_process_each(2, timeout=2), one_process_each(2, timeout=2)
    layer = layer_of(first[0])
    calls = [join, lambda _: layer.forward(), lambda _: second[0].close()]
    errors = on_each(calls, lambda call: call(None))
    for error, action in zip(errors, ("join", "finish", "take leave"), strict=True):
        assert isinstance(error, CommunicatorError) and f"s waiting to {action}" in str(error)
    assert layer.wrote_nothing()


@both_kinds
def test_an_asynchronous_error_of_nccl_is_raised(group, double):
    comms = warmed_up(group(2))
    double.nccl_double_break_links()
    layers = [layer_of(comm) for comm in comms]
    for layer, error in zip(layers, on_each(layers, Layer.forward), strict=True):
        assert isinstance(error, CommunicatorError) and "remote error" in str(error)
        assert layer.wrote_nothing()


def test_a_thread_rank_that_has_failed_keeps_nobody_waiting():
    comms = one_thread_each(2, timeout=1)
    comms[1]._clique.ranks[1].abort("the card has gone")
    first, second = on_each(comms, lambda comm: layer_of(comm).forward())
    assert np.isnan(first).all() and "the card has gone" in str(second)
    with pytest.raises(CommunicatorError, match="rank 1 has closed its communicator or has failed"):
        layer_of(comms[0]).forward()


def test_an_asynchronous_error_frees_a_waiting_stream(double):
    comms = warmed_up(one_process_each(2, timeout=float("inf")))
    layer, breaker = layer_of(comms[0]), threading.Timer(0.3, double.nccl_double_break_links)
    breaker.start()
    with pytest.raises(CommunicatorError, match="remote error"):
        layer.forward()
        comms[0].close()
    breaker.join()
    assert layer.kept_running_statistics()


def test_an_unmatched_key_times_out_with_nothing_issued():
    comms = one_thread_each(2, timeout=1)
    layer = layer_of(comms[0])
    with pytest.raises(CommunicatorError, match=r"ranks \[1\] have not reached"):
        layer.forward()
    assert layer.wrote_nothing()
    close(warmed_up(comms))
