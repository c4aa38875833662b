"""out, needs, accumulate and from_output, and what a call may write."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.cases import LAYOUTS, Case, bits, every_form, every_kernel, run

import pynorm
from pynorm._ops._vjp import backward_arguments
from pynorm._verify import _accuracy

SHAPE = (3, 6, 5, 7)
CASES = [
    *every_kernel(SHAPE),
    *every_form(SHAPE),
    Case("layer_norm", (150, 77)),
    Case("rms_norm", (40, 70, 3), options={"axis": 1}),
]
DIFFERENTIABLE = [case for case in CASES if not case.operator.startswith("quantized_")]
with_gradients = pytest.mark.parametrize("call", DIFFERENTIABLE, ids=str, indirect=True)


class Call:
    """A case's arrays on a back end, and the results of plain calls on them."""

    def __init__(self, backend, case):
        self.backend, self.case = backend, case
        self.operator, self.host, self.host_dy, _ = case.build()
        self.expected = run(backend, self.operator, self.host, self.host_dy)
        self.arguments = {
            name: backend.upload(value.copy("K")) if isinstance(value, np.ndarray) else value
            for name, value in self.host.items()
        }
        self.dy = backend.upload(self.host_dy.copy("K"))
        self.outputs = [name for name in ("y", "scale", "total") if name in self.expected]
        self.gradients = ["dx", "dweight", "dgate" if "gate" in self.host else "dbias"]
        self.gradients += ["dskip"] * ("skip" in self.host)

    def forward(self, out=(None,), **keywords):
        """Takes a list for `out`, and returns one, however many outputs there are."""
        out = out[0] if len(out) == 1 else out
        results = getattr(pynorm, self.operator)(**self.arguments, out=out, **keywords)
        return results if type(results) is tuple else [results]

    def backward(self, **keywords):
        *results, stats = self.forward(return_stats=True)
        x = results[1] if "total" in self.outputs else self.arguments["x"]
        function = getattr(pynorm, f"{self.operator}_backward")
        return function(self.dy, x, stats, **backward_arguments(self.arguments), **keywords)

    def buffer(self, name, layout="c", value=77):
        if name not in self.expected:
            return None
        return self.backend.upload(LAYOUTS[layout](np.full_like(self.expected[name], value)))

    def can_hold(self, argument, result):
        return argument in self.host and self.host[argument].dtype == self.expected[result].dtype

    def assert_is(self, name, array):
        assert bits(self.backend.download(array)) == bits(self.expected[name]), name


@pytest.fixture(params=CASES, ids=str)
def call(backend, request):
    return Call(backend, request.param)


@pytest.mark.parametrize("layout", ["c", "fortran", "stepped", "cut_rows", "reversed"])
def test_out_is_filled_and_returned(call, layout):
    for names, function in (call.outputs, call.forward), (call.gradients, call.backward):
        if names[0] not in call.expected:
            continue
        out = [call.buffer(name, layout) for name in names]
        for name, given, returned in zip(names, out, function(out=out), strict=True):
            assert returned is given
            if given is not None:
                call.assert_is(name, given)


def test_forward_in_place(backend, call):
    """y over each input of x's shape in turn, and total over the residual."""
    for overwritten in "x", "skip", "gate":
        fresh = Call(backend, call.case)
        places = {"y": overwritten, "total": "residual"}
        out = [
            fresh.arguments[places[name]] if call.can_hold(places.get(name), name) else None
            for name in call.outputs
        ]
        for name, result in zip(call.outputs, fresh.forward(out=out), strict=True):
            call.assert_is(name, result)


@with_gradients
def test_a_gradient_may_be_dy(backend, call):
    for name in {"dx", "dskip", "dgate"} & {*call.gradients}:
        fresh = Call(backend, call.case)
        fits = fresh.host_dy.dtype == call.expected[name].dtype
        out = [fresh.dy if fits and each == name else None for each in call.gradients]
        for each, gradient in fresh.backward(out=out)._asdict().items():
            if gradient is not None:
                call.assert_is(each, gradient)


def test_inputs_are_left_alone(call):
    call.backward() if "dx" in call.expected else call.forward()
    assert bits(call.backend.download(call.dy)) == bits(call.host_dy)
    for name in call.host.keys() & {"x", "residual", "weight", "bias", "skip", "gate"}:
        assert bits(call.backend.download(call.arguments[name])) == bits(call.host[name])


@with_gradients
def test_needs(call):
    for needs in itertools.product([False, True], repeat=len(call.gradients)):
        gradients = call.backward(needs=needs)
        assert list(gradients._fields) == call.gradients
        for name, needed, gradient in zip(call.gradients, needs, gradients, strict=True):
            assert (gradient is not None) == (needed and name in call.expected)
            if gradient is not None:
                call.assert_is(name, gradient)


@with_gradients
@pytest.mark.parametrize("layout", ["c", "stepped"])
def test_accumulate(call, layout):
    count = len(call.gradients)
    for accumulate in True, [True, False, True, False][:count], [False, True, False, True][:count]:
        out = [call.buffer(name, layout, 2) for name in call.gradients]
        call.backward(out=out, accumulate=accumulate)
        adds = np.broadcast_to(accumulate, count)
        for name, array, added in zip(call.gradients, out, adds, strict=True):
            if array is not None:
                result = call.backend.download(array)
                exact = call.expected[name].astype("f8") + 2 * added
                assert _accuracy.error(result, exact) < 2.5 * ml_dtypes.finfo(result.dtype).eps


@pytest.mark.parametrize("mode", ["add", "max"])
@pytest.mark.parametrize("axis", [1, 3])
def test_l2_backward_from_the_output(backend, axis, mode):
    options = {"axis": axis, "eps": 2.5, "eps_mode": mode}
    call = Call(backend, Case("l2_normalize", (3, 6, 5, 7), options=options))
    y, stats = call.forward(return_stats=True, out=[call.arguments["x"]])
    dx = pynorm.l2_normalize_backward(call.dy, y, stats, **options, from_output=True).dx
    assert _accuracy.error(backend.download(dx), call.expected["dx"].astype("f8")) < 1e-6


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize(("total", "copy"), [("float32", "bfloat16"), ("float16", "float32")])
def test_dx_comes_again_in_the_dtype_of_the_other_addend(backend, axis, total, copy):
    """Only pynorm.torch asks for this."""
    _, arguments, dy, dtotal = Case("add_rms_norm", SHAPE, total, options={"axis": axis}).build()
    del arguments["residual"]
    x, weight = map(backend.upload, (arguments["x"], arguments["weight"]))
    _, stats = pynorm.rms_norm(x, weight, axis=axis, return_stats=True)
    dx, _, _, again = pynorm._core.norm("rms", 1e-6, axis=axis).backward(
        backend.upload(dy), x, stats, (True, False, False), None, False, weight,
        dtotal=backend.upload(dtotal), copy_dtype=copy
    )  # fmt: skip
    dx, again = map(backend.download, (dx, again))
    error, bound = _accuracy.judge("rms_norm", arguments, dy, dtotal, {"dx": dx})["dx"]
    assert error <= bound and again.dtype == copy
    narrow, wide = sorted((dx, again), key=lambda array: array.itemsize)
    assert bits(wide.astype(narrow.dtype)) == bits(narrow)


def test_strided_running_statistics_are_updated_in_place(backend):
    call = Call(backend, Case("batch_norm", (4, 6, 5)))
    for name in "running_mean", "running_var":
        call.arguments[name] = backend.upload(LAYOUTS["stepped"](call.host[name]))
    call.forward()
    for name in "running_mean", "running_var":
        call.assert_is(name, call.arguments[name])
        assert not np.array_equal(call.expected[name], call.host[name])


@pytest.mark.parametrize("shift", [-33, -1, 1, 33])
def test_overlap_works_as_if_the_input_were_copied(shift):
    memory = np.random.default_rng(0).normal(size=900).astype("f4")
    x, out = memory[50:850].reshape(25, 32), memory[50 + shift : 850 + shift].reshape(25, 32)
    weight = out[3]
    expected = pynorm.layer_norm(x.copy(), weight.copy())
    assert bits(pynorm.layer_norm(x, weight, out=out)) == bits(expected)


def test_out_may_be_x_transposed():
    x = np.random.default_rng(0).normal(size=(40, 40))
    expected = pynorm.rms_norm(x)
    assert bits(pynorm.rms_norm(x, out=x.T)) == bits(expected)


@pytest.mark.parametrize("cut", [np.s_[:, :8], np.s_[:, ::2]], ids=["halves", "interleaved"])
def test_outputs_may_interleave(cut):
    x, residual = np.random.default_rng(0).normal(size=(2, 50, 8))
    memory = np.empty((50, 16))
    out = memory[cut], memory[:, ::-1][cut]
    pynorm.add_layer_norm(x, residual, out=out)
    assert [bits(a) for a in out] == [bits(a) for a in pynorm.add_layer_norm(x, residual)]


def test_overlap_is_judged_as_numpy_judges_it():
    rng = np.random.default_rng(0)
    memory = np.zeros((6, 7, 8), "f4")

    def view():
        index = tuple(slice(rng.integers(n), None, rng.choice([-2, 1, 2, 3])) for n in memory.shape)
        return memory[index].transpose(rng.permutation(3))

    verdicts = [
        (pynorm._core.shares_memory(a, b), np.shares_memory(a, b))
        for a, b in ((view(), view()) for _ in range(2000))
    ]
    assert all(ours == theirs for ours, theirs in verdicts)
    assert {ours for ours, _ in verdicts} == {False, True}
