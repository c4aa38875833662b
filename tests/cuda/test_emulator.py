"""The emulator catches what it is there to catch. The kernels are in emulator/faults.cu."""

import signal
import subprocess
import sys

import emulator
import numpy as np
import pytest
from emulator import cupy_double

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulated")]


def attempt(name, value, size=64):
    """The error of a launch on an array of 0, 1, 2 and so on, and what the array became."""
    data = cupy_double.array(np.arange(size, dtype=np.float32))
    error = emulator.runtime().emulator_try(name.encode(), data.data.ptr, value).decode()
    return error, cupy_double.asnumpy(data)


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"), [("reverse_in_block", False, True), ("reverse_in_cluster", 32, 0)]
)
def test_a_missing_barrier_reads_poison_every_time(kernel, right, wrong):
    for _ in range(20):
        error, data = attempt(kernel, right)
        assert (error, data.tolist()) == ("", list(range(63, -1, -1)))
        assert np.isnan(attempt(kernel, wrong)[1]).sum() == 32


def test_an_asynchronous_copy_lands_no_sooner_than_it_must():
    assert attempt("swap_by_copies", False)[1][:8].tolist() == [4, 5, 6, 7, 0, 1, 2, 3]
    np.testing.assert_array_equal(
        attempt("swap_by_copies", True)[1][:8], [np.nan] * 4 + [0, 1, 2, 3]
    )


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "message"),
    [
        ("load_pack", 4, 2, "misaligned"),
        ("store_pack", 4, 1, "misaligned"),
        ("copy_from", 4, 2, "misaligned"),
        ("wait_for_copy", True, False, "a copy outlived its thread"),
        ("wait_below", 64, 63, "did not wait for the previous kernel"),
        ("write_global", 0, -1, "outside an allocation"),
        ("write_global", 60, 61, "outside an allocation"),
        ("write_shared", 99, 100, "end of shared memory"),
        ("barrier_below", 64, 32, "warps of a block disagree"),
        ("shuffle_below", 32, 31, "lanes of a warp disagree"),
        ("block_size", 1024, 1025, "invalid block size"),
        ("bounded", 96, 97, "beyond its launch bounds"),
        ("cluster_size", 8, 9, "invalid cluster size"),
        ("shared_size", 227 * 1024, 227 * 1024 + 1, "too much shared memory"),
    ],
)
def test_a_fault_fails_the_launch(kernel, right, wrong, message):
    assert message in attempt(kernel, wrong, size=61)[0]
    assert attempt(kernel, right, size=61)[0] == ""


@pytest.mark.parametrize("words", [31, 33])
def test_waiting_for_the_wrong_number_of_words_fails_the_launch(words):
    assert "mbarrier" in attempt("reverse_in_cluster", words)[0]


@pytest.mark.parametrize(("kernel", "value"), [("load_pack", 64), ("write_global", 100)])
def test_going_far_past_the_end_ends_the_process(kernel, value):
    program = f"import test_emulator as t; t.attempt({kernel!r}, 60); print(flush=True); "
    program += f"t.attempt({kernel!r}, {value})"
    path = f"import sys; sys.path[:0] = {sys.path!r}; "
    done = subprocess.run([sys.executable, "-c", path + program], capture_output=True, text=True)
    assert done.stdout == "\n"
    assert done.returncode == -signal.SIGSEGV or "AddressSanitizer: SEGV" in done.stderr


def test_the_double_of_cupy_has_float8_only_as_a_view():
    with pytest.raises(ValueError, match="Unsupported dtype"):
        cupy_double.empty((5,), "float8_e4m3fn")
    view = cupy_double.empty((5,), "int8").view("float8_e4m3fn")
    with pytest.raises(BufferError):
        view.__dlpack__()


def test_blocks_and_lanes_run_in_changing_orders():
    orders = np.array([attempt("take_numbers", 0)[1] for _ in range(40)]).reshape(40, 8, 8)
    assert np.all(np.sort(orders.reshape(40, 64)) == np.arange(64))
    assert len(set(orders.min(2).argmin(1))) > 4  # the block that ran first
    assert len(set(orders[:, 0].argmin(1))) > 4  # the lane that ran first


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_fresh_memory_is_nan(dtype):
    assert np.isnan(cupy_double.empty((5,), dtype).host.astype("f8")).all()
