"""The CUDA handler, with the emulator for a card and call_frames.py for XLA."""

import emulator
import jax
import numpy as np
import pytest
from call_frames import Runtime
from jax_cases import FORMS, Problem, verify_ranks_of_a_vmap
from support.cases import Case

import pynorm.jax
from pynorm.jax import _handlers
from pynorm.jax._primitive import norm_p

pytestmark = pytest.mark.emulated


@pytest.fixture
def xla(emulated, monkeypatch):
    runtime = Runtime(device=1)
    monkeypatch.setattr(norm_p, "impl", runtime.run)
    with jax.default_device(jax.devices("cpu")[0]):
        yield runtime
    _handlers.register.cache_clear()  # a real card needs its own back end again
    assert (runtime.blocks, runtime.undestroyed) == ({}, 0)


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_kernels_run_on_xlas_device_and_stream(xla, case):
    problem = Problem(case)
    with emulator.launches() as launches:
        problem.verify(problem.step(problem.arrays))
    assert {(launch.device, launch.stream) for launch in launches} == {(xla.device, xla.stream)}


def test_both_halves_of_a_synchronized_batch_norm(xla):
    verify_ranks_of_a_vmap()


def test_scratch_is_xlas_and_a_lack_of_it_is_an_error(xla):
    problem = Problem(Case("layer_norm", (300, 64)))
    problem.verify(problem.step(problem.arrays))
    assert xla.allocations > 0
    xla.has_memory = False
    with pytest.raises(RuntimeError, match="out of memory") as raised:
        problem.step(problem.arrays)
    assert raised.value.args[0] == 8  # RESOURCE_EXHAUSTED


def test_a_program_for_cuda_calls_the_handler(xla):
    traced = jax.jit(pynorm.jax.rms_norm).trace(np.ones((2, 8), np.float32))
    assert "@pynorm_forward" in traced.lower(lowering_platforms=("cuda",)).as_text()
