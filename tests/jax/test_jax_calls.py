"""Arguments, errors, derivatives, and the process that calls run in."""

import inspect
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax_cases import FORMS, Problem, calls_in
from support.cases import Case, bits

import pynorm
import pynorm.jax

ROOT = Path(__file__).parents[2]
X = np.random.default_rng(0).normal(size=(4, 6, 5)).astype(np.float32)


def test_our_declarations_match_the_header_that_jaxlib_ships():
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{ROOT}/native/xla"]
    command += ["-isystem", jax.ffi.include_dir(), Path(__file__).with_name("ffi_layout.cpp")]
    compiled = subprocess.run(command, capture_output=True, text=True, check=False)
    assert compiled.returncode == 0, compiled.stderr


def test_every_forward_function_is_here_with_its_arguments():
    def arguments(function, *but):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters if each.name not in but]

    names = [name for name in pynorm.__all__ if name.endswith(("_norm", "_normalize"))]
    assert sorted(pynorm.jax.__all__) == sorted(names)
    for name in names:
        plain = arguments(getattr(pynorm, name), "out", "return_stats", "stats", "comm", "key")
        assert arguments(getattr(pynorm.jax, name), "axis_name") == plain


ONES = np.ones(6, np.float32)
BAD_CALLS = [
    ("layer_norm", {"x": None}),
    ("layer_norm", {"x": X.astype(np.complex64)}),
    ("layer_norm", {"x": np.float32(1)}),
    ("layer_norm", {"weight": ONES}),
    ("layer_norm", {"bias": np.ones((3, 1, 5), np.float32)}),
    ("layer_norm", {"axis": 3}),
    ("layer_norm", {"axis": (1, -2)}),
    ("layer_norm", {"axis": ()}),
    ("layer_norm", {"axis": 1.0}),
    ("layer_norm", {"eps": -1}),
    ("layer_norm", {"dtype": "int8"}),
    ("rms_norm", {"weight_offset": np.inf}),
    ("l2_normalize", {"eps_mode": "min"}),
    ("add_rms_norm", {"residual": None}),
    ("add_rms_norm", {"residual": X[0]}),
    ("gated_rms_norm", {"gate": X, "activation": "relu"}),
    ("quantized_rms_norm", {"dtype": "int8", "block": 2}),
    ("quantized_rms_norm", {"dtype": "int8", "scale": ONES}),
    ("group_norm", {"num_groups": 4}),
    ("group_norm", {"num_groups": 2, "channel_axis": 0}),
    ("instance_norm", {"weight": np.ones((6, 5), np.float32)}),
    ("instance_norm", {"skip": X[:1]}),
    ("layer_norm", {"where": X}),
    ("layer_norm", {"where": np.ones(5, np.int32)}),
    ("rms_norm", {"where": ONES > 0}),
    ("l2_normalize", {"where": X[None] > 0}),
    ("instance_norm", {"segments": np.array([0, 4])}),
    ("instance_norm", {"x": X[0], "segments": np.float32([0, 6])}),
    ("instance_norm", {"x": X[0], "segments": np.array([False, True])}),
    ("instance_norm", {"x": X[0], "segments": np.array([[0, 6]])}),
    ("instance_norm", {"x": X[0], "segments": np.array([0])}),
    ("instance_norm", {"x": X[0], "segments": np.array([0, 6]), "weight": X[0]}),
    ("batch_norm", {"training": False}),
    ("batch_norm", {"training": True, "momentum": 2}),
    ("batch_norm", {"training": True, "running_mean": ONES[:5]}),
    ("batch_norm", {"training": True, "running_var": ONES, "x": X[:1, :, 0]}),
]


@pytest.mark.parametrize(("operator", "arguments"), BAD_CALLS)
def test_bad_arguments_raise_while_tracing_what_a_plain_call_does(operator, arguments):
    arguments = {"x": X, **arguments}
    with pytest.raises((TypeError, ValueError)) as plain:
        getattr(pynorm, operator)(**arguments)
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    with pytest.raises(plain.type) as traced:
        jax.eval_shape(lambda own: getattr(pynorm.jax, operator)(**arguments | own), arrays)
    assert str(traced.value) == str(plain.value)


def test_bad_arguments_that_only_jax_has():
    with pytest.raises(TypeError, match="eps must be a real number"):
        jax.jit(lambda eps: pynorm.jax.layer_norm(X, eps=eps))(1e-5)
    with pytest.raises(ValueError, match=r"^dtype is float64, which needs jax_enable_x64"):
        pynorm.jax.layer_norm(X, dtype="float64")
    with pytest.raises(TypeError, match="weight has dtype float8_e4m3fn"):
        pynorm.jax.layer_norm(X, jnp.ones(5, jnp.float8_e4m3fn))
    with pytest.raises(TypeError, match="sparse"):
        pynorm.jax.layer_norm(sparse.empty((2, 2)))
    with pytest.raises(TypeError, match="axis_name must name an axis"):
        pynorm.jax.sync_batch_norm(X, axis_name=None, training=True)
    with pytest.raises(NameError, match="unbound axis name: ranks"):
        pynorm.jax.sync_batch_norm(X, axis_name="ranks", training=True)
    with pytest.raises(TypeError, match=r"pynorm\.jax"):
        jax.jit(pynorm.layer_norm)(X)


def test_integers_and_lists_become_floats(platform):
    y = pynorm.jax.layer_norm([[1, 3]], [2, 2], eps=0, dtype=jnp.bfloat16)
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [[-2, 2]])


@pytest.mark.parametrize("shape", [(0, 6, 5), (4, 6, 0)])
def test_empty_arrays_have_zero_parameter_gradients(platform, shape):
    def loss(weight):
        y, mean, _ = pynorm.jax.batch_norm(
            jnp.ones(shape), weight, training=True, running_mean=ONES
        )
        return y.sum() + pynorm.jax.layer_norm(jnp.ones(shape), weight, axis=1).sum(), mean

    dweight, mean = jax.jit(jax.grad(loss, has_aux=True))(ONES)
    assert (dweight.tolist(), mean.tolist()) == ([0] * 6, [1] * 6)


def test_running_statistics_are_returned_and_never_written(platform):
    old = jnp.zeros(6)
    _, mean, var = pynorm.jax.batch_norm(X, training=True, running_mean=old, running_var=old)
    assert not old.any()
    np.testing.assert_allclose(mean, 0.1 * X.mean((0, 2)), atol=1e-7)
    np.testing.assert_allclose(var, 0.1 * X.var((0, 2), ddof=1), rtol=1e-6)


def cubed(x, weight=None):
    return (pynorm.jax.layer_norm(x, weight) ** 3).sum()


@pytest.mark.parametrize(("dtype", "result"), [("int8", 1), ("float8_e4m3fn", 0)])
def test_quantizing_has_no_gradient(dtype, result):
    def loss(x):
        return pynorm.jax.quantized_rms_norm(x, dtype=dtype)[result].astype(float).sum()

    with pytest.raises(ValueError, match="quantizes, and has no gradient"):
        jax.grad(loss)(X)


def test_only_what_is_wanted_is_computed():
    assert [call.results for call in calls_in(cubed, X)] == [("y",)]
    assert calls_in(jax.grad(cubed, 1), X, ONES[:5])[-1].results == ("dweight",)


def test_a_total_that_alone_is_used(platform):
    gradient = jax.grad(lambda x: 3 * pynorm.jax.add_rms_norm(x, X)[1].sum())(X)
    assert (gradient == 3).all()


def test_checkpoint_scan_and_jacrev(platform):
    problem = Problem(Case("add_layer_norm", (3, 16)))

    def forward(arrays):
        def layer(carried, _):
            return problem.forward(arrays | {"x": carried["y"]}), None

        return jax.lax.scan(layer, {"y": arrays["x"], "total": arrays["x"]}, length=1)[0]

    problem.verify(jax.jit(lambda a: problem.step(a, jax.checkpoint(forward)))(problem.arrays))
    row = X[0, 0]
    exact = jax.jacrev(lambda x: x * jax.lax.rsqrt((x * x).mean() + 1e-6))(row)
    np.testing.assert_allclose(jax.jacrev(pynorm.jax.rms_norm)(row), exact, atol=1e-6)


@pytest.mark.parametrize("case", [FORMS[0], FORMS[6], FORMS[12]], ids=str)
def test_a_step_is_two_custom_calls_and_nothing_else(case):
    problem = Problem(case)
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(problem.step).lower(problem.arrays).compile().as_text()
    assert program.count("custom-call(") == 2
    assert not any(f" {word}(" in program for word in ("copy", "fusion", "convert"))


def test_bits_are_a_plain_calls_on_any_threads(set_threads):
    """XLA flushes subnormals, which y has here, and lends threads that other calls want too."""
    x = np.random.default_rng(0).normal(size=(600, 700)).astype(np.float32)
    weight = np.full(700, 1e-39, np.float32)
    plain = pynorm.layer_norm(x, weight)
    assert plain.any()
    set_threads(5)

    def on(device):
        return bits(jax.jit(pynorm.jax.layer_norm)(jax.device_put(x, device), weight))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(on, jax.devices("cpu") * 8)) == {bits(plain)}


def output_of(script):
    command = [sys.executable, "-c", script]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_calls_start_no_threads_and_load_no_cuda():
    script = """
import os, sys, jax, numpy, pynorm.jax
x = numpy.ones((2048, 1024), "float32")
def threads_after(count):
    pynorm.set_num_threads(count)
    pynorm.jax.layer_norm(x).block_until_ready()
    return set(os.listdir("/proc/self/task"))
before = threads_after(1)
print(len(threads_after(8) - before), "pynorm._cuda" in sys.modules)
"""
    assert output_of(script).split() == ["0", "False"]


def test_without_jax_the_error_says_what_to_install():
    script = """
import sys
sys.modules["jax"] = None
try:
    import pynorm.jax
except ImportError as error:
    print(error)
"""
    assert "needs JAX 0.10 or later" in output_of(script)


def test_the_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples" / "train_with_jax.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 90
