"""Runs pynorm's CUDA sources on the host. It is built on first use, under build/.

PYNORM_EMULATOR_FLAGS adds compiler flags, such as -fsanitize=address,undefined.
"""

import contextlib
import ctypes
import fcntl
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

HERE = Path(__file__).resolve().parent

# Some of the emulated devices; see runtime.cpp. Devices 0 to 2 are small Hopper cards.
H100, AMPERE, TURING, PARTITION = 3, 4, 5, 6


@functools.cache
def toolkit_headers():
    """The folder of the CUDA toolkit's headers, or None."""
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    if nvcc is None:
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    folders = [*re.findall(r'"-I([^"]+)"', steps.stderr), "/usr/include"]
    return next((Path(f).resolve() for f in folders if Path(f, "cuda_fp16.h").exists()), None)


def build():
    """Brings the emulator up to date and returns its path."""
    flags = os.environ.get("PYNORM_EMULATOR_FLAGS", "")
    variant = zlib.crc32(f"{sys.executable} {flags}".encode())
    folder = HERE.parents[1] / "build" / f"emulator-{variant:08x}"
    folder.mkdir(parents=True, exist_ok=True)
    options = {
        "TOOLKIT_HEADERS": toolkit_headers(),
        "Python_EXECUTABLE": sys.executable,
        "CMAKE_CXX_FLAGS": flags,
    }
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    cmake = shutil.which("cmake", path=search) or "cmake"
    # A sanitizer's runtime is meant for the tests, not for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several test processes may start at once
        for command in (
            [cmake, "-S", HERE, "-B", folder, *(f"-D{k}={v}" for k, v in options.items())],
            [cmake, "--build", folder],
        ):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"the emulator did not build:\n{done.stdout}{done.stderr}")
    return folder / "_cuda.so"


@functools.cache
def module():
    """The stand-in for pynorm._cuda."""
    spec = importlib.util.spec_from_file_location("pynorm._cuda", build())
    with mock.patch.dict(sys.modules):  # Cython registers a module as it loads
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    return loaded


@functools.cache
def runtime():
    """The emulated CUDA runtime, and the emulator's own functions."""
    library = ctypes.CDLL(module().__file__)
    library.emulator_end_log.restype = library.emulator_try.restype = ctypes.c_char_p
    library.emulator_try.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int]
    library.cudaMallocAsync.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
    library.cudaFreeAsync.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
    return library


@contextlib.contextmanager
def installed():
    """Sends pynorm's GPU calls to the emulator."""
    real = sys.modules.get("pynorm._cuda")
    sys.modules["pynorm._cuda"] = module()
    try:
        yield
    finally:
        del sys.modules["pynorm._cuda"]
        if real is not None:
            sys.modules["pynorm._cuda"] = real


class Launch(NamedTuple):
    kernel: str
    device: int
    stream: int
    blocks: int
    cluster: int
    threads: int
    early: int  # whether it may start before the kernel before it has ended


def short_name(kernel):
    """A demangled kernel's name and template arguments."""
    return re.sub(r"^void |\(pynorm::cuda::Norms\)|pynorm::cuda::|__(nv_)?| |\(.*", "", kernel)


@contextlib.contextmanager
def launches():
    """Gives a list that, after the block, holds the launches that this thread made in it."""
    made = []
    runtime().emulator_start_log()
    try:
        yield made
    finally:
        for line in runtime().emulator_end_log().decode().splitlines():
            kernel, *numbers = line.split("\t")
            made.append(Launch(short_name(kernel), *map(int, numbers)))
