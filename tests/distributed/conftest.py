import ctypes
import gc

import emulator
import pytest
from support.emulated_nccl import wait_until_freed

from pynorm.distributed import _nccl


@pytest.fixture
def double(emulated, monkeypatch):
    """The double of NCCL. A test must break none of its rules, and free every communicator."""
    library = emulator.runtime()
    library.nccl_double_violations.restype = ctypes.c_char_p
    monkeypatch.setattr(_nccl, "_library_path", lambda: emulator.module().__file__)
    yield library
    gc.collect()
    wait_until_freed(library)
    assert (library.nccl_double_violations(), library.nccl_double_alive()) == (b"", 0)
