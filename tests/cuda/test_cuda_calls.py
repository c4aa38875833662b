"""Devices, streams, memory and errors of calls on GPU arrays, as far as emulation shows them."""

import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import emulator
import numpy as np
import pytest
from emulator import cupy_double as cupy
from emulator.cupy_double import Foreign
from support.backends import EmulatedBackend
from support.cases import Case, bits, every_kernel, run

import pynorm
from pynorm._binding import _device
from pynorm._verify import _check, _cli

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("emulated")]

X = np.random.default_rng(0).normal(size=(40, 6, 8)).astype("f4")


@pytest.mark.parametrize("case", every_kernel((2, 4, 3, 5), other_layout="stepped"), ids=str)
def test_work_goes_to_the_arrays_device_and_its_current_stream(case):
    with cupy.Device(2):
        stream = cupy.Stream()
    with cupy.Device(1), cupy.Stream(), stream, emulator.launches() as launches:
        run(EmulatedBackend(2), *case.build())
        assert cupy.current_device() == 1
    assert {(launch.device, launch.stream) for launch in launches} == {(2, stream.ptr)}


def test_results_are_of_the_same_kind_on_the_same_device():
    x = EmulatedBackend(2).upload(X.transpose(0, 2, 1))
    y, stats = pynorm.instance_norm(x, return_stats=True)
    assert [(type(a), a.device.id) for a in (y, *stats)] == [(cupy.ndarray, 2)] * 3
    assert y.strides == x.strides


def test_scratch_memory_comes_from_the_arrays_library(monkeypatch):
    x = EmulatedBackend(1).upload(X)
    devices = []

    def alloc(size):
        devices.append(cupy.current_device())
        return cupy.alloc(size)

    monkeypatch.setattr(cupy.cuda, "alloc", alloc)
    pynorm.batch_norm(x, training=True)
    assert set(devices) == {1}


def test_no_scratch_memory_is_a_memory_error_and_restores_the_device(monkeypatch):
    x = EmulatedBackend(1).upload(X)
    monkeypatch.setattr(cupy.cuda, "alloc", lambda size: cupy.alloc(2**60))
    with pytest.raises(MemoryError):
        pynorm.batch_norm(x, training=True)
    assert cupy.current_device() == 0


def test_a_foreign_array_needs_out(emulated):
    x, out = emulated.upload(X), cupy.empty(X.shape, "f4")
    with pytest.raises(ValueError, match="pass out="):
        pynorm.batch_norm(Foreign(x), training=True)
    foreign_out = Foreign(out)
    assert pynorm.batch_norm(Foreign(x), training=True, out=foreign_out) is foreign_out
    assert bits(out.host) == bits(pynorm.batch_norm(x, training=True).host)
    assert out.consumer_stream == 1  # DLPack's name for the default stream


def test_a_foreign_array_is_told_the_stream(emulated):
    x, weight = emulated.upload(X), emulated.upload(X[0, 0])
    with cupy.Stream() as stream:
        pynorm.rms_norm(x, Foreign(weight))
    assert (x.consumer_stream, weight.consumer_stream) == (-1, stream.ptr)


def test_integers_become_float64(emulated):
    y = pynorm.l2_normalize(emulated.upload(np.array([3, 4])), eps=0)
    assert y.dtype == np.float64
    np.testing.assert_allclose(y.host, [0.6, 0.8], rtol=1e-15)


def test_arrays_on_different_devices(emulated):
    x, weight = emulated.upload(X), X[0, 0]
    with pytest.raises(ValueError, match="weight is on the CPU, but x is on CUDA device 0"):
        pynorm.rms_norm(x, weight)
    with pytest.raises(ValueError, match="weight is on CUDA device 1, but x is on CUDA device 0"):
        pynorm.rms_norm(x, EmulatedBackend(1).upload(weight))
    with pytest.raises(ValueError, match="weight is on CUDA device 0, but x is on the CPU"):
        pynorm.rms_norm(X, emulated.upload(weight))


def test_a_failed_launch_is_an_error_and_the_next_call_works(emulated):
    x = emulated.upload(X[0, 0, :7])
    too_short = cupy.ndarray((7,), "f4", cupy.alloc(6 * 4))
    with pytest.raises(RuntimeError, match=r"could not launch a kernel.*CUDA_LAUNCH_BLOCKING"):
        pynorm.rms_norm(x, out=too_short)
    assert np.isfinite(pynorm.rms_norm(x).host).all()


def test_a_device_that_does_not_exist(emulated):
    x = emulated.upload(X)
    x.data.mem.device_id = 99
    with pytest.raises(RuntimeError, match=r"select the arrays' device.*CUDA_VISIBLE_DEVICES"):
        pynorm.rms_norm(Foreign(x), out=Foreign(x))


def test_a_build_without_cuda_says_what_to_do(emulated, monkeypatch):
    x = emulated.upload(X)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "pynorm._cuda")
        patch.setattr(_device, "cuda_built", lambda: False)
        with pytest.raises(RuntimeError, match=r"built without CUDA.*PYNORM_CUDA=ON"):
            pynorm.rms_norm(x)


def test_the_real_module_with_no_device_says_what_to_do(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "pynorm._cuda")
        if importlib.util.find_spec("pynorm._cuda") is None:
            pytest.skip("this pynorm was built without CUDA")
    program = """
import sys, pynorm
assert "pynorm._cuda" not in sys.modules
assert pynorm.info()["cuda_built"] and not pynorm.info()["cuda_available"]
print(pynorm.layer_norm([1, 3], eps=0))
pynorm._binding._device.cuda_backend()
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=hidden, capture_output=True, text=True
    )
    assert done.stdout == "[-1.  1.]\n"
    assert "RuntimeError: pynorm could not use CUDA" in done.stderr
    assert "Install an NVIDIA driver" in done.stderr or "Check nvidia-smi" in done.stderr


def test_threads_drive_several_devices_at_once():
    call = Case("add_layer_norm", (6, 9000)).build()

    def outcome(device):
        return [bits(result) for result in run(EmulatedBackend(device), *call).values()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, [0, 1, 2] * 3)) == [outcome(0)] * 9


def test_the_check_command_runs_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(cupy, "__spec__", importlib.util.spec_from_loader("cupy", None))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(_check, "_CALLS", _check._CALLS[::6])  # the table has the rest
    with emulator.launches() as launches:
        assert _cli.main(["check", "--device", "cuda"]) == 0
    assert (
        f"{4 * len(_check._CALLS)} within their bounds, 0 not, on cuda" in capsys.readouterr().out
    )
    assert len(launches) >= 8 * len(_check._CALLS)  # four dtypes in two layouts
