"""Parameters of any shape take no scratch memory of x's size."""

import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np, pynorm
shape, axis, weight, bias = {}
def peak():
    return int(next(l for l in open("/proc/self/status") if "VmHWM" in l).split()[1]) * 1024
x, y, dx = (np.ones(shape, np.float32) for _ in range(3))
weight, bias, dweight, dbias = (np.ones(s, np.float32) for s in (weight, bias) * 2)
before = peak()
_, pullback = pynorm.vjp(pynorm.layer_norm, x, weight, bias, axis=axis, out=y)
pullback(y, out=(dx, dweight, dbias))
print((peak() - before) / x.nbytes)
"""
HEADS = (4, 8, 1024, 128)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux reports it")
@pytest.mark.parametrize(
    "call",
    [
        (HEADS, -1, (8, 1, 128), (8, 1, 128)),
        (HEADS, -1, (4, 1, 1024, 128), (4, 1, 1024, 128)),
        (HEADS, -1, (1, 8, 1, 128), (4, 1, 1, 128)),
        (HEADS, -1, (1024, 128), (4, 8, 1, 1)),
        ((4096, 1024), -1, (4096, 1), (4096, 1)),
        ((4, 64, 128, 128), 1, (64, 1, 128), (4, 1, 128, 1)),
        ((2, 32, 256, 256), (1, 2, 3), (1, 32, 1, 1), (2, 32, 1, 1)),
        ((32, 4096, 64), (0, 1), (32, 1, 1), (32, 1, 1)),
    ],
    ids=str,
)
def test_broadcast_parameters_are_not_repeated_to_the_size_of_x(call):
    command = [sys.executable, "-c", PROGRAM.format(call)]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) < 0.4
