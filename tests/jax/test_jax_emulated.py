"""The CUDA handler, with the emulator for a card and call_frames.py for XLA."""

import emulator
import jax
import numpy as np
import pytest
from call_frames import Runtime
from jax_cases import FORMS, SELECTIONS, Problem, verify_ranks_of_a_vmap
from support.cases import Case
from support.stage_walk import BATCH, FEATURES, GROUPS, LEARNED, Path, on_each, walk

import pynorm.jax
from pynorm import _core
from pynorm.jax import _handlers
from pynorm.jax._call import MESSAGES, Call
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


@pytest.mark.parametrize("case", FORMS + SELECTIONS, ids=str)
def test_kernels_run_on_xlas_device_and_stream(xla, case):
    problem = Problem(case)
    with emulator.launches() as launches:
        problem.verify(problem.step(problem.arrays))
    assert {(launch.device, launch.stream) for launch in launches} == {(xla.device, xla.stream)}


class Handler:
    """Hands the walk's calls to the handler, past every check of pynorm.jax."""

    def __init__(self, xla):
        self.xla, self.upload, self.download = xla, xla.backend.upload, xla.backend.download

    def call(self, op, options, stages, inputs, results):
        """`results` has a shape and a dtype for each."""
        norm = _core.norm(op, quantizes="quantize" in stages, **options)
        call = Call(_core.xla_options(norm, len(inputs["x"].shape)), (*results,), "dy" in inputs)
        arrays = {name: self.upload(np.zeros(*kind)) for name, kind in results.items()}
        try:
            if "exchange" in stages:
                messages = self.upload(np.zeros((1, 1 + 2 * inputs["x"].shape[1])))
                self.xla.execute(call.but(results=(MESSAGES,)), self.sent(inputs), [messages])
                inputs = inputs | {MESSAGES: messages}
            self.xla.execute(call, inputs, arrays.values())
        except RuntimeError as error:
            assert error.args[0] == 3  # INVALID_ARGUMENT
            raise ValueError(error.args[1]) from None
        return arrays

    def sent(self, inputs):
        return inputs if "dy" in inputs else {"x": inputs["x"]}

    def forward(self, op, options, stages, **inputs):
        shape = inputs["x"].shape
        statistics = {"group": (shape[0], 2), "batch": shape[1:2]}.get(op, shape[:2])
        results = {"y": (shape, options.get("dtype", "float32")), "rstd": (statistics,)}
        results |= {"mean": (statistics,)} if op in _core.CENTRED else {}
        results |= {"total": (shape, "float32")} if "residual" in stages else {}
        results |= {"scale": ((*shape[:-1], 1), "float32")} if "quantize" in stages else {}
        return {"mean": None} | self.call(op, options, stages, inputs, results)

    def backward(self, op, options, stages, **inputs):
        inputs = {name: array for name, array in inputs.items() if array is not None}
        learned = inputs.keys() & LEARNED
        results = {f"d{name}": (inputs[name].shape, "float32") for name in learned}
        results |= {"dx_copy": (inputs["x"].shape,)} if "dx_copy" in stages else {}
        return self.call(op, options, stages, inputs, results)


@on_each([Path("small", FEATURES + GROUPS + BATCH, (2, 4, 8))])
def test_a_combination_of_stages_is_right_or_refused(xla, path, op):
    walk(Handler(xla), path, op, cannot_ask={"from_output"})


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
