"""The memory of large NumPy results is reused, within a limit, and never while it is in use."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import pynorm

X = np.random.default_rng(0).normal(size=(100, 1000)).astype("f4")
Y = pynorm.rms_norm(X).copy()


def python(code, spare_mib):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYNORM_SPARE_MIB": spare_mib},
        cwd=Path(pynorm.__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    return (done.stdout + done.stderr).strip()


@pytest.mark.parametrize(
    "hold",
    [np.asarray, lambda y: y[:].view(), memoryview, np.from_dlpack],
    ids=["itself", "view", "buffer", "dlpack"],
)
def test_memory_is_not_reused_while_anything_refers_to_it(hold):
    held = hold(pynorm.rms_norm(X))
    others = [pynorm.rms_norm(-X) for _ in range(10)]
    assert np.asarray(held).tobytes() == Y.tobytes()
    assert len({other.ctypes.data for other in others}) == len(others)


def test_a_large_result_is_an_ordinary_array():
    y = pynorm.rms_norm(X)
    assert y.ctypes.data % 4096 == 0
    assert y.flags.owndata and y.base is None
    y.flags.writeable = False
    y.flags.writeable = True
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(y)), Y)


@pytest.mark.parametrize("rows", [0, 3, 101, 900])
def test_a_large_result_can_be_resized(rows):
    y = pynorm.rms_norm(X)
    y.resize((rows, 1000), refcheck=False)
    np.testing.assert_array_equal(y[:100], Y[:rows])
    assert not y[100:].any()


def test_other_arrays_keep_numpys_allocator():
    before = np._core.multiarray.get_handler_name()
    y = pynorm.rms_norm(X)
    names = [np._core.multiarray.get_handler_name(each) for each in (y, y + 1)]
    assert names == ["pynorm", before]


@pytest.mark.skipif(sys.platform != "linux", reason="counts as glibc and Linux do")
def test_repeated_calls_fault_in_no_pages():
    code = """
        import resource, numpy as np, pynorm
        pynorm.set_num_threads(1)
        x = np.ones((256, 1024), "f4")
        faults = []
        for _ in range(6):
            pynorm.add_rms_norm(x, x)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[1] < 64)
    """
    assert python(code, "") == "True"


@pytest.mark.parametrize(("limit", "kept"), [("0", [0, 0, 0]), ("7", [6, 6, 2]), ("", [6, 14, 2])])
def test_what_is_kept_is_bounded(limit, kept):
    code = """
        import numpy as np, pynorm
        x = np.ones((32, 2**16), "f4")  # a row is a quarter of a MiB
        for count, rows in (3, 8), (1, 32), (20, 1):
            [pynorm.rms_norm(x[:rows]) for _ in range(count)]
            print(round(pynorm._core.spare_bytes() / 2**20))
    """
    assert list(map(int, python(code, limit).split())) == kept


def test_a_bad_limit_is_reported():
    assert "PYNORM_SPARE_MIB must be a whole number of MiB" in python("import pynorm", "-1")
