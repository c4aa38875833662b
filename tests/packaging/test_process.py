"""How the library behaves in a process: imports, threads, forks and memory."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from support.cases import bits

import pynorm

PACKAGE = Path(pynorm.__file__).parent
X = np.random.default_rng(0).normal(size=(512, 1024)).astype("f4")
OPENMP = pynorm.info()["openmp"]


def python(code, *, flags=(), cwd=PACKAGE.parent, **environment):
    """What a fresh interpreter prints, errors included."""
    done = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    return (done.stdout + done.stderr).strip()


def test_import_loads_nothing_heavy():
    printed = python("""
        import sys, pynorm
        pynorm.layer_norm([1.0, 2.0])
        heavy = {"torch", "cupy", "mpi4py", "ml_dtypes", "pynorm._cuda"} & sys.modules.keys()
        maps = open("/proc/self/maps").read()
        print(sorted(heavy), [name for name in ("libcuda", "libnccl", "libmpi") if name in maps])
    """)
    assert printed == "[] []"


def test_subnormals_survive_import_and_calls():
    printed = python("""
        import numpy as np, pynorm
        x = np.full((512, 1024), 1e-42, "f4")
        print(pynorm.rms_norm(x, eps=1).all(), (x / 2).all())
    """)
    assert printed == "True True"


def test_a_forked_child_can_call():
    printed = python("""
        import os, signal, warnings, numpy as np, pynorm
        warnings.simplefilter("ignore")
        pynorm.set_num_threads(2)
        x = np.random.default_rng(0).normal(size=(512, 1024))
        y = pynorm.layer_norm(x)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(not np.array_equal(pynorm.layer_norm(x), y)))
        print(os.waitpid(child, 0)[1], np.array_equal(pynorm.layer_norm(x), y))
    """)
    assert printed == "0 True"


@pytest.mark.parametrize("isa", pynorm.info()["available_isas"])
def test_the_environment_chooses_the_instruction_set(isa):
    assert f"isa: {isa}\n" in python(
        "from pynorm._verify._cli import main; main(['info'])", PYNORM_ISA=isa
    )


def test_an_unknown_instruction_set():
    assert "ValueError: PYNORM_ISA is 'mmx', but must be" in python(
        "import pynorm", PYNORM_ISA="mmx"
    )


def test_an_unbuilt_source_folder_says_what_to_do(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "pynorm", ignore=shutil.ignore_patterns("*.so"))
    assert "Run `pip install .`" in python("import pynorm", flags=["-S", "-E"], cwd=tmp_path)


def test_default_threads_follow_openmp():
    printed = python("import pynorm; print(pynorm.get_num_threads())", OMP_NUM_THREADS="3")
    assert printed == ("3" if OPENMP else "1")
    with threadpoolctl.threadpool_limits(1, user_api="openmp"):
        assert pynorm.get_num_threads() == 1


def test_setting_threads_leaves_openmp_alone(set_threads):
    before = threadpoolctl.threadpool_info()
    set_threads(5)
    pynorm.layer_norm(X)
    assert pynorm.get_num_threads() == (5 if OPENMP else 1)
    assert threadpoolctl.threadpool_info() == before


def test_only_large_calls_start_threads_and_no_more_than_there_are_cores():
    printed = python("""
        import os, numpy as np, pynorm
        pynorm.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))
        for rows in 1, 512:
            pynorm.layer_norm(np.ones((rows, 4096), "f4"))
            print(len(os.listdir("/proc/self/task")) - before)
    """)
    team = min(3, len(os.sched_getaffinity(0))) if OPENMP else 1
    assert printed.split() == ["0", str(team - 1)]


def test_calls_from_many_threads():
    def call(rows):
        y, pullback = pynorm.vjp(pynorm.layer_norm, X[:rows], X[0])
        return bits(y), bits(pullback(y).dweight)

    sizes = list(range(1, 512, 9))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(call, sizes)) == list(map(call, sizes))


def test_calls_release_the_gil():
    """With switching put off, the other thread can run only while a call has let go."""
    start, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(start.wait()))
    interval, out = sys.getswitchinterval(), np.empty_like(X)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        start.set()
        assert any(pynorm.layer_norm(X, out=out) is out and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_huge_request_is_a_memory_error():
    printed = python("""
        import resource, numpy as np, pynorm
        x = np.broadcast_to(np.float32(1), (2**20, 2**20))
        fits, out = np.ones((2**14, 2**15), "f2", order="F"), np.empty((2**14, 2**15), "f2")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, -1))
        for call in lambda: pynorm.layer_norm(x), lambda: pynorm.layer_norm(fits, out=out):
            try:
                call()
            except MemoryError:
                print("refused")
    """)
    assert printed.split() == ["refused", "refused"]


def test_nothing_is_written_before_a_memory_error():
    """Limits from none to plenty, so that each of a call's allocations is the one to fail."""
    printed = python(
        """
        import resource, numpy as np, pynorm
        pynorm.set_num_threads(1)
        x = np.random.default_rng(0).random((2, 2**20), "f4")[:, ::2]
        out, mean, weight = np.zeros(x.shape, "f4"), np.zeros(2**19), np.ones(2**19, "f2")
        stats = pynorm.layer_norm(x, return_stats=True)[1]
        calls = [
            lambda: pynorm.group_norm(x, 1, out=out),
            lambda: pynorm.batch_norm(x, training=True, running_mean=mean, out=out),
            lambda: pynorm.layer_norm_backward(x, x, stats, weight, out=(out, None, None)),
        ]
        for call in calls:
            outcomes = set()
            for spare in 0, 1, 2, 5, 9, 13, 17, 25, 1000:
                out[...] = mean[...] = 0
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20 + 2**18, -1))
                try:
                    outcomes.add(call() is None or "ran")
                except MemoryError:
                    outcomes.add("spoilt" if out.any() or mean.any() else "refused")
                resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print(*sorted(outcomes))
    """,
        MALLOC_MMAP_THRESHOLD_="65536",
    )
    assert printed.splitlines() == ["ran refused"] * 3


def test_empty_input_returns_at_once_whatever_its_other_extents():
    printed = python("""
        import signal, numpy as np, pynorm
        signal.alarm(60)
        long = np.broadcast_to(np.float64(1), 2**40)
        wide, deep, tall = (np.empty(s, "f4") for s in [(0, 2**40), (2**20, 2**20, 0), (2**40, 0)])
        running = {"running_mean": long, "running_var": long}
        results = [
            pynorm.batch_norm(wide, long, training=True),
            pynorm.batch_norm(wide, training=False, **running),
            pynorm.batch_norm_backward(wide, wide, (long, long), training=True).dx,
            pynorm.batch_norm(tall, training=True),
            pynorm.group_norm(wide, 2, long),
            pynorm.instance_norm(deep),
            pynorm.layer_norm(wide, long, long),
            pynorm.rms_norm(tall),
            pynorm.rms_norm_backward(tall, tall, (None, long)).dx,
        ]
        print([each.size for each in results])
    """)
    assert printed == str([0] * 9)


def test_every_kernel_runs_on_a_stack_of_64_kib():
    printed = python(
        """
        import threading, pynorm
        from support.backends import Backend
        from support.cases import DTYPES, every_form, every_kernel, run
        cases = [
            case.but(dtype=dtype, **changes).build()
            for shape in [(70, 4, 3, 2), (3, 4, 40, 30), (3, 128, 1, 1)]
            for case in every_kernel(shape)
            for dtype in DTYPES
            for changes in [{}, {"other_layout": "stepped", "parameter_dtype": "float64"}]
        ]
        cases += [case.but(values="pm_1e30").build() for case in every_kernel((70, 4, 3, 2))]
        cases += [case.build() for case in every_form((3, 4, 40, 30))]
        def work():
            for isa in pynorm.info()["available_isas"]:
                with Backend(isa).active() as backend:
                    results = [run(backend, *case) for case in cases]
            print(len(results) == len(cases))
        threading.stack_size(64 * 1024)
        threading.Thread(target=work).start()
        """,
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
        OMP_STACKSIZE="64K",
    )
    assert printed == "True"


def test_daemon_threads_may_be_inside_an_exchange_at_exit():
    """The rank wakes up, and so asks for the GIL, once Python has begun to shut down."""
    printed = python("""
        import sys, threading, time, numpy as np, pynorm
        inside = threading.Event()
        class Slow(pynorm.distributed.Communicator):
            def all_gather(self, message):
                inside.set()
                while True:
                    time.sleep(0.001)
        class Lingering:
            def __del__(self, sleep=time.sleep, write=sys.stdout.write):
                sleep(0.2)
                write("clean")
        sys.lingering = Lingering()
        options = {"x": np.ones((4, 8)), "comm": Slow(0, 1), "training": True}
        threading.Thread(target=pynorm.sync_batch_norm, kwargs=options, daemon=True).start()
        inside.wait()
    """)
    assert printed == "clean"
