"""Synchronized batch norm between threads, and over a communicator that a user wrote."""

import random
import threading

import numpy as np
import pytest
from support.cases import Case, bits
from support.ranks import (
    DISAGREEMENTS,
    SHARES,
    Layer,
    cases_for,
    disagree,
    on_each,
    results_of,
    run_share,
    verify_shares,
)

import pynorm
from pynorm.distributed import Communicator, CommunicatorError, thread_communicators


class Recorder(Communicator):
    """A user's communicator, which notes the size of each message."""

    def __init__(self, transport):
        super().__init__(transport.rank, transport.size)
        self.transport, self.sizes = transport, []

    def all_gather(self, message):
        self.sizes.append(len(message))
        return self.transport.all_gather(message)


def threads(size, timeout=60):
    return thread_communicators(size, timeout=timeout)


def recorders(size, timeout=60):
    return [Recorder(comm) for comm in threads(size, timeout)]


@pytest.mark.parametrize("shares", SHARES, ids=str)
def test_ranks_give_batch_norm_of_the_whole_batch(backend, shares):
    cases, transfers = cases_for(shares), {"upload": backend.upload, "download": backend.download}
    results = results_of(
        threads(len(shares)),
        lambda comm: [run_share(comm, shares, case, **transfers) for case in cases],
    )
    for case, *of_case in zip(cases, *results, strict=True):
        verify_shares(case, of_case)


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize("activation", [None, "leaky_relu"])
def test_ranks_may_differ_in_their_parameters(backend, activation, channel_axis):
    rng = np.random.default_rng(0)
    (x, dy), (weights, biases) = rng.normal(size=(2, 3, 2, 8, 8)), rng.normal(size=(2, 3, 8))
    weights[0, 0] = 0

    def both_ways(comm):
        own = [backend.upload(each[comm.rank]) for each in (x, weights, biases, dy)]
        layer = {"training": True, "activation": activation, "channel_axis": channel_axis}
        _, pullback = pynorm.vjp(pynorm.sync_batch_norm, *own[:3], comm=comm, **layer)
        return backend.download(pullback(own[3]).dx)

    standard, pullback = pynorm.vjp(
        pynorm.batch_norm, x.reshape(6, 8, 8), training=True, channel_axis=channel_axis
    )
    along = (3, 1, 8, 1) if channel_axis == 1 else (3, 1, 1, 8)
    z = standard.reshape(x.shape) * weights.reshape(along) + biases.reshape(along)
    dz = dy * (np.where(z > 0, 1, 0.01) if activation else 1)
    exact = pullback((dz * weights.reshape(along)).reshape(6, 8, 8)).dx
    np.testing.assert_allclose(np.concatenate(results_of(threads(3), both_ways)), exact, atol=1e-12)


def test_the_reference_gives_batch_norm_of_the_whole_batch():
    x, dy = np.random.default_rng(0).normal(3, 2, (2, 6, 4, 5))
    layer = {"weight": np.arange(4.0), "bias": np.ones(4), "training": True, "activation": "silu"}

    def both_ways(name, rows, **comm):
        running = np.ones(4)
        y, stats = getattr(pynorm.reference, name)(
            x[rows], **layer, **comm, running_var=running, return_stats=True
        )
        backward = getattr(pynorm.reference, f"{name}_backward")
        return y, *backward(dy[rows], x[rows], stats, **layer, **comm), running

    rows = [slice(0, 1), slice(1, 1), slice(1, 6)]
    y, dx, dweight, dbias, running = zip(
        *results_of(threads(3), lambda c: both_ways("sync_batch_norm", rows[c.rank], comm=c)),
        strict=True,
    )
    joined = np.concatenate(y), np.concatenate(dx), sum(dweight), sum(dbias), running[1]
    for result, exact in zip(joined, both_ways("batch_norm", slice(None)), strict=True):
        np.testing.assert_allclose(result, exact, rtol=0, atol=1e-13)


def test_results_do_not_depend_on_the_transport_or_the_threads(set_threads):
    case, found = Case("batch_norm", (7, 5, 130, 99)), set()
    for count, group in (1, threads), (2, threads), (3, recorders):
        set_threads(count)
        results = results_of(group(2), lambda comm: run_share(comm, (2, 5), case))
        found.add(b"".join(bits(array) for each in results for array in each.values()))
    assert len(found) == 1


def test_a_constant_gives_exactly_the_bias():
    def forward(comm):
        x = np.full((3 * comm.rank, 2, 5), 1234.567, np.float32)
        return pynorm.sync_batch_norm(x, bias=np.float32([3, 3]), comm=comm, training=True)

    assert (np.concatenate(results_of(threads(4), forward)) == 3).all()


def test_a_nan_spoils_only_its_channel():
    def forward(comm):
        x = [[np.nan if comm.rank else 1.0, 2.0 * comm.rank]]
        return pynorm.sync_batch_norm(x, comm=comm, training=True, eps=0)

    y = np.concatenate(results_of(threads(2), forward))
    np.testing.assert_array_equal(y, [[np.nan, -1], [np.nan, 1]])


@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (2, 0)])
def test_ranks_that_are_all_empty_keep_the_running_statistics(shape):
    def both_ways(comm):
        x, weight, running = np.ones(shape), np.ones(shape[1]), np.full(shape[1], 7.0)
        y, pullback = pynorm.vjp(
            pynorm.sync_batch_norm, x, weight, comm=comm, training=True, running_var=running
        )
        return y.shape, (pullback(x).dweight == 0).all(), (running == 7).all()

    assert results_of(threads(2), both_ways) == [(shape, True, True)] * 2


def test_one_value_over_all_ranks_has_no_unbiased_variance():
    running = np.full((2, 3), 7.0)

    def forward(comm, unbiased=True):
        layer = {"running_var": running[comm.rank], "unbiased": unbiased, "momentum": 0.5}
        return pynorm.sync_batch_norm(np.ones((comm.rank, 3)), comm=comm, training=True, **layer)

    for error in on_each(threads(2), forward):
        assert isinstance(error, ValueError) and "unbiased" in str(error)
    assert (running == 7).all()
    results_of(threads(2), lambda comm: forward(comm, unbiased=False))
    assert (running == 3.5).all()


def test_each_direction_is_one_collective_once_the_widest_layer_has_been_seen():
    def two_steps(comm):
        layers = [Layer(comm, "narrow", 3), Layer(comm, "wide", 10)]
        for _ in range(2):
            for call in layers[0].forward, layers[1].forward, layers[1].backward:
                call()
        return comm.sizes

    empty, narrow, wide = 64, 64 + 8 * (1 + 2 * 3), 64 + 8 * (1 + 2 * 10)
    first_step = [empty, narrow, narrow, wide, wide]
    assert results_of(recorders(2), two_steps) == [first_step + [wide] * 3] * 2


def test_training_communicates_whatever_is_needed_and_inference_never_does():
    (comm,), x = recorders(1), np.ones((2, 3))
    running = {"running_mean": np.zeros(3), "running_var": np.ones(3)}
    _, pullback = pynorm.vjp(pynorm.sync_batch_norm, x, comm=comm, training=False, **running)
    pullback(x)
    assert comm.sizes == []
    _, pullback = pynorm.vjp(pynorm.sync_batch_norm, x, comm=comm, training=True)
    comm.sizes.clear()
    assert pullback(x, needs=(False, False, False)) == (None, None, None)
    assert len(comm.sizes) == 1


@pytest.mark.parametrize(
    ("group", "changes", "direction", "words"),
    [(recorders, *each) for each in DISAGREEMENTS]
    + [(threads, *each) for each in DISAGREEMENTS if "key" not in each[0]],
)
def test_ranks_that_disagree_are_all_told(group, changes, direction, words):
    comms = group(3)
    for _ in range(2):  # before and after the ranks have agreed on a size
        for layer, error in results_of(comms, lambda comm: disagree(comm, changes, direction)):
            assert f"rank 2 is in the {words}" in str(error)
            assert layer.wrote_nothing()
        for mean in results_of(comms, lambda comm: Layer(comm).forward()):
            assert mean.tolist() == [1, 1, 1]


def test_long_keys_are_compared_in_full():
    errors = on_each(recorders(2), lambda c: Layer(c, f"{c.rank}{'é' * 99}.bn1").forward())
    assert all(isinstance(e, CommunicatorError) and "éé.bn1" in str(e) for e in errors)


def test_unmatched_keys_time_out_and_leave_nothing_behind():
    comms = threads(2, timeout=0.5)
    outcomes = results_of(comms, lambda comm: disagree(comm, {"key": "other"}, "forward"))
    for (layer, error), absent in zip(outcomes, (1, 0), strict=True):
        assert "timed out after 0.5 s" in str(error) and f"ranks [{absent}]" in str(error)
        assert layer.wrote_nothing()
    with pytest.raises(CommunicatorError, match="timed out"):
        Layer(comms[1]).forward()  # the key that rank 0 has given up on


def test_closing_a_rank_releases_those_that_wait():
    def leave_or_wait(comm):
        with comm:
            return comm.rank or Layer(comm).forward()

    comms = threads(2)
    error, _ = on_each(comms, leave_or_wait)
    assert isinstance(error, CommunicatorError) and "rank 1 has closed" in str(error)
    comms[1].close()
    with pytest.raises(CommunicatorError, match="is closed"):
        Layer(comms[1]).forward()


def test_keys_shuffled_over_many_threads_are_matched():
    calls = [(comm, layer) for comm in threads(3) for layer in range(16)]
    random.Random(0).shuffle(calls)

    def steps(call):
        comm, number = call
        layer = Layer(comm, f"layer {number}", 1 + number % 2)
        layer.x += 100 * number
        means = set()
        for _ in range(10):
            means |= set(layer.forward())
            layer.backward()
        return means

    assert results_of(calls, steps) == [{100 * number + 1} for _, number in calls]


@pytest.mark.parametrize(
    ("all_gather", "words"),
    [
        (lambda message: 1 / 0, "division by zero"),
        (lambda message: message, r"must return a uint8 array of shape \(1, 64\)"),
        (lambda message: message[None].astype(int), "got int64"),
    ],
)
def test_a_transport_that_fails_is_not_used_again(all_gather, words):
    (comm,) = recorders(1)
    layer, comm.all_gather = Layer(comm), all_gather
    with pytest.raises(CommunicatorError, match=words):
        layer.forward()
    del comm.all_gather
    with pytest.raises(CommunicatorError, match=f"cannot be used after this.*{words}"):
        layer.forward()
    assert layer.wrote_nothing()


def test_an_interrupt_passes_through():
    def interrupted(message):
        raise KeyboardInterrupt

    (comm,) = recorders(1)
    layer, comm.all_gather = Layer(comm), interrupted
    with pytest.raises(KeyboardInterrupt):
        layer.forward()
    assert layer.wrote_nothing()


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"comm": None}, TypeError, "comm must be a communicator"),
        ({"key": 3}, TypeError, "key must be a str"),
        ({"weight": np.ones(2)}, ValueError, "weight"),
        ({"eps": -1}, ValueError, "eps"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_sent(changes, kind, words):
    (comm,) = recorders(1)
    with pytest.raises(kind, match=words):
        pynorm.sync_batch_norm(np.ones((2, 3)), **{"comm": comm, "training": True} | changes)
    assert comm.sizes == []


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"size": 0}, ValueError, "size must be from 1"),
        ({"size": 2.0}, TypeError, "size must be an int"),
        ({"size": 2, "timeout": 0}, ValueError, "timeout must be more than 0"),
        ({"size": 2, "timeout": float("nan")}, ValueError, "timeout must be more than 0"),
        ({"size": 2, "timeout": None}, TypeError, "timeout must be a number"),
    ],
)
def test_bad_thread_communicators(arguments, kind, words):
    with pytest.raises(kind, match=words):
        thread_communicators(**arguments)


def test_a_timeout_may_be_infinite():
    comms = threads(2, timeout=float("inf"))
    late = threading.Timer(0.05, Layer(comms[1]).forward)
    late.start()
    assert Layer(comms[0]).forward().tolist() == [0.5] * 3
    late.join()
