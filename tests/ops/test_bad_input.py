"""Each mistake gives an error that names its argument, with nothing written."""

import functools

import ml_dtypes
import numpy as np
import pytest

import pynorm

X = np.arange(24, dtype="f4").reshape(2, 4, 3)
ONES = np.ones(4, "f4")
STATS = pynorm.layer_norm(X, return_stats=True)[1]
MEMORY = np.zeros(30, "f4")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def repeated(shape):
    return np.lib.stride_tricks.as_strided(np.zeros(24, "f4"), shape, (4,) * len(shape))


FORWARD = [
    ("layer_norm", {"x": X.astype("c8")}, TypeError, "x has dtype complex64"),
    ("layer_norm", {"x": X.astype("U3")}, TypeError, "x has dtype <U3"),
    ("layer_norm", {"x": X.astype("O")}, TypeError, "x has dtype object"),
    ("layer_norm", {"x": np.ma.masked_less(X, 3)}, TypeError, "x is a masked array"),
    ("layer_norm", {"x": None}, TypeError, "x must be an array"),
    ("layer_norm", {"x": [[1, 2], [3]]}, ValueError, "x is not a rectangular"),
    ("layer_norm", {"x": 1.0}, ValueError, "axis -1 is out of range"),
    ("layer_norm", {"weight": ONES}, ValueError, r"weight has shape \(4,\), but must have \(3,\)"),
    ("layer_norm", {"weight": 2.0}, ValueError, r"weight has shape \(\)"),
    ("layer_norm", {"bias": np.ones((3, 4)), "axis": (2, 1)}, ValueError, r"bias .* \(4, 3\)"),
    ("layer_norm", {"bias": np.ones(3, "c16")}, TypeError, "bias has dtype complex128"),
    ("layer_norm", {"axis": 3}, ValueError, "axis 3 is out of range"),
    ("layer_norm", {"axis": -4}, ValueError, "axis -4 is out of range"),
    ("layer_norm", {"axis": 2**70}, ValueError, "axis .* is out of range"),
    ("layer_norm", {"axis": (2, -1)}, ValueError, "axis 2 is repeated"),
    ("layer_norm", {"axis": ()}, ValueError, "axis is empty"),
    ("layer_norm", {"axis": 1.0}, TypeError, "axis must be an int or a tuple"),
    ("layer_norm", {"axis": None}, TypeError, "axis must be an int or a tuple"),
    ("layer_norm", {"eps": -1e-5}, ValueError, "eps must be .* got -1e-05"),
    ("layer_norm", {"eps": np.nan}, ValueError, "eps must be finite"),
    ("layer_norm", {"eps": np.inf}, ValueError, "eps must be finite"),
    ("layer_norm", {"eps": "1"}, TypeError, "eps must be a real number"),
    ("layer_norm", {"out": np.zeros((2, 4, 2), "f4")}, ValueError, "out .* has shape"),
    ("layer_norm", {"out": np.zeros(X.shape)}, ValueError, "out .* has dtype float64"),
    ("layer_norm", {"out": np.zeros(X.shape, "i4")}, TypeError, "out has dtype int32"),
    ("layer_norm", {"out": read_only(X)}, ValueError, "out is read-only"),
    ("layer_norm", {"out": X.tolist()}, TypeError, "out is written in place"),
    ("layer_norm", {"out": repeated(X.shape)}, ValueError, "out .* must not share memory"),
    ("rms_norm", {"weight_offset": np.nan}, ValueError, "weight_offset must be finite"),
    ("l2_normalize", {"eps_mode": "min"}, ValueError, "eps_mode must be one of"),
    ("add_rms_norm", {"residual": X[0]}, ValueError, "residual has shape"),
    ("add_rms_norm", {"residual": None}, TypeError, "residual must be an array"),
    ("add_rms_norm", {"out": np.zeros_like(X)}, TypeError, "out must be a pair"),
    (
        "add_layer_norm",
        {"out": (MEMORY[:24].reshape(X.shape), MEMORY[6:].reshape(X.shape))},
        ValueError,
        r"out \(y\) and out \(total\) overlap",
    ),
    ("group_norm", {"num_groups": 0}, ValueError, "num_groups must be positive"),
    ("group_norm", {"num_groups": -2}, ValueError, "num_groups must be positive"),
    ("group_norm", {"num_groups": 3}, ValueError, "num_groups .* divide the 4 channels, got 3"),
    ("group_norm", {"num_groups": 2.0}, TypeError, "num_groups must be an int"),
    ("group_norm", {"weight": ONES[:3]}, ValueError, r"weight .* \(4,\), .* or \(2,\)"),
    ("instance_norm", {"x": ONES}, ValueError, "x has shape .* needs a batch axis"),
    ("instance_norm", {"channel_axis": 0}, ValueError, "channel_axis 0 is the batch"),
    ("instance_norm", {"channel_axis": -3}, ValueError, "channel_axis -3 is the batch"),
    ("instance_norm", {"channel_axis": 3}, ValueError, "channel_axis 3 is out of range"),
    ("instance_norm", {"activation": "tanh"}, ValueError, "activation must be one of"),
    ("instance_norm", {"bias": ONES[:1]}, ValueError, "bias has shape"),
    ("batch_norm", {"training": None}, TypeError, "training must be True or False"),
    ("batch_norm", {"momentum": 1.5}, ValueError, r"momentum must be in \[0, 1\], got 1.5"),
    ("batch_norm", {"momentum": np.nan}, ValueError, "momentum must be in"),
    ("batch_norm", {"momentum": None}, TypeError, "momentum must be a real number"),
    ("batch_norm", {"running_var": ONES[:0]}, ValueError, r"running_var has shape \(0,\)"),
    ("batch_norm", {"running_var": [1.0] * 4}, TypeError, "running_var is written in place"),
    ("batch_norm", {"running_var": read_only(ONES)}, ValueError, "running_var is read-only"),
    ("batch_norm", {"running_var": np.ones(4, int)}, TypeError, "running_var has dtype int"),
    ("batch_norm", dict.fromkeys(["running_mean", "running_var"], ONES), ValueError, "overlap"),
    ("batch_norm", {"training": False, "running_var": None}, ValueError, "running_var is required"),
    ("batch_norm", {"x": X[:1, :, 0], "out": None}, ValueError, "one value per channel"),
]

INT8 = np.zeros(X.shape, "i1")
FLOAT8 = np.ones(3, ml_dtypes.float8_e4m3fn)
SCALES = np.zeros((2, 4, 1), "f4")

FORWARD += [
    ("layer_norm", {"weight": np.ones((3, 3))}, ValueError, r"weight .* broadcast against x"),
    ("layer_norm", {"bias": np.ones((1, 2, 4, 3))}, ValueError, r"bias .* broadcast against x"),
    ("rms_norm", {"bias": np.ones((2, 1, 4))}, ValueError, r"bias has shape \(2, 1, 4\)"),
    ("group_norm", {"weight": np.ones((4, 3))}, ValueError, "weight .* axis 2 of x, the positions"),
    ("instance_norm", {"bias": np.ones((2, 4))}, ValueError, "bias has shape"),
    ("batch_norm", {"bias": np.ones((2, 4, 1))}, ValueError, "bias .* axis 0 of x, the samples"),
    ("group_norm", {"weight_offset": np.inf}, ValueError, "weight_offset must be finite"),
    ("layer_norm", {"weight_offset": None}, TypeError, "weight_offset must be a real number"),
    ("layer_norm", {"dtype": "float24"}, ValueError, "^dtype must be one of .* got 'float24'"),
    ("l2_normalize", {"dtype": np.complex64}, ValueError, "^dtype must be one of"),
    ("batch_norm", {"dtype": ["float32"]}, ValueError, "^dtype must be one of"),
    ("rms_norm", {"dtype": "int8"}, ValueError, "^dtype must be .* quantized_rms_norm"),
    ("rms_norm", {"dtype": "float16"}, ValueError, "out .* must have float16, the dtype that was"),
    ("rms_norm", {"out": INT8}, TypeError, "out has dtype int8"),
    ("rms_norm", {"weight": FLOAT8}, TypeError, "weight has dtype float8"),
    ("add_rms_norm", {"total_dtype": "int8"}, ValueError, "total_dtype must be one of"),
    ("add_layer_norm", {"total_dtype": "float64"}, ValueError, r"out \(total\) has dtype float32"),
    ("batch_norm", {"skip": X[:1]}, ValueError, r"skip has shape \(1, 4, 3\), but must have"),
    ("group_norm", {"skip": 1.0}, ValueError, r"skip has shape \(\)"),
    ("gated_rms_norm", {"gate": X[0]}, ValueError, r"gate has shape \(4, 3\), but must have"),
    ("gated_rms_norm", {"gate": None}, TypeError, "gate must be an array"),
    ("gated_rms_norm", {"activation": "relu"}, ValueError, "activation must be one of"),
    ("gated_rms_norm", {"activation": None}, ValueError, "activation must be one of"),
    ("gated_rms_norm", {"gate_first": "no"}, TypeError, "gate_first must be True or False"),
    ("quantized_rms_norm", {"dtype": "float16"}, ValueError, r"dtype must be one of \('int8'"),
    ("quantized_rms_norm", {"dtype": "float8_e5m2"}, ValueError, "dtype must be one of"),
    ("quantized_rms_norm", {"dtype": None}, ValueError, "dtype must be one of"),
    ("quantized_rms_norm", {"block": 2}, ValueError, "block .* divide the 3 values .* got 2"),
    ("quantized_rms_norm", {"block": 0, "out": None}, ValueError, "block must be positive"),
    ("quantized_rms_norm", {"block": 1.0}, TypeError, "block must be an int"),
    ("quantized_rms_norm", {"block": 1}, ValueError, r"out \(scale\) has shape"),
    ("quantized_rms_norm", {"x": 1.0, "out": None}, ValueError, "out of range for x of shape"),
    ("quantized_rms_norm", {"scale": 1.0}, ValueError, r"out \(scale\) must be None"),
    ("quantized_rms_norm", {"residual": X}, ValueError, r"out must be a triple \(y, scale, total"),
    ("quantized_rms_norm", {"out": (X.copy(), None)}, ValueError, r"out \(y\) has dtype float32"),
    (
        "quantized_rms_norm",
        {"out": (INT8, INT8[..., :1].copy())},
        ValueError,
        r"\(scale\) has dtype",
    ),
    *(
        ("quantized_layer_norm", {"out": (INT8, None), **mistake}, ValueError, message)
        for mistake, message in [
            ({"scale": ONES}, r"scale has shape \(4,\), but must be one value"),
            *(({"scale": bad}, "scale must be positive") for bad in (0, -1.0, np.nan, 1e39, 1e-50)),
            ({"scale": 1.0, "block": 3}, "block cannot go with a given scale"),
        ]
    ),
]

BACKWARD = [
    ({"dy": X[0]}, ValueError, "dy has shape"),
    ({"stats": None}, TypeError, "stats must be the forward call's"),
    ({"stats": STATS._replace(mean=None)}, ValueError, "stats.mean is required"),
    ({"stats": STATS._replace(rstd=STATS.rstd[0])}, ValueError, "stats.rstd has shape"),
    ({"needs": (True, True)}, ValueError, "needs must be three bools"),
    ({"needs": True}, TypeError, "needs must be three bools"),
    ({"out": np.zeros_like(X)}, TypeError, "out must be a triple"),
    ({"out": (None, np.zeros(3), None)}, ValueError, "dweight.* has dtype float64"),
    ({"out": (None, None, np.zeros(3, "f4"))}, ValueError, "dbias.* there is no bias"),
    ({"out": (MEMORY[:24].reshape(X.shape), MEMORY[23:26], None)}, ValueError, "overlap"),
    ({"accumulate": True, "out": None}, ValueError, "accumulate needs an array"),
    ({"accumulate": (False, True, False)}, ValueError, "accumulate needs .*dweight"),
    ({"accumulate": (True,)}, ValueError, "accumulate must be a bool, or three"),
]


def assert_refused(function, arguments, error, message):
    values = [
        v for value in arguments.values() for v in (value if type(value) is tuple else [value])
    ]
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    before = [array.tobytes() for array in arrays]
    with pytest.raises(error, match=message):
        function(**arguments)
    assert [array.tobytes() for array in arrays] == before


@pytest.mark.parametrize(("operator", "mistake", "error", "message"), FORWARD)
def test_forward(operator, mistake, error, message):
    arguments = {"x": X, "out": np.zeros_like(X)}
    if operator.startswith("add_"):
        arguments |= {"residual": X, "out": (np.zeros_like(X), np.zeros_like(X))}
    elif operator.startswith("quantized_"):
        arguments |= {"dtype": "int8", "out": (INT8, SCALES)}
    elif operator == "gated_rms_norm":
        arguments |= {"gate": X}
    elif operator == "group_norm":
        arguments |= {"num_groups": 2}
    elif operator == "batch_norm":
        arguments |= {"training": True, "running_mean": np.zeros(4), "running_var": np.ones(4)}
    assert_refused(getattr(pynorm, operator), arguments | mistake, error, message)


@pytest.mark.parametrize(("mistake", "error", "message"), BACKWARD)
def test_backward(mistake, error, message):
    arguments = {"dy": X, "x": X, "stats": STATS, "weight": ONES[:3]}
    arguments["out"] = (np.ones_like(X), None, None)
    assert_refused(pynorm.layer_norm_backward, arguments | mistake, error, message)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"needs": [True] * 3}, "needs must be four bools, for dx, dweight, dbias and dskip"),
        ({"out": (None,) * 3}, r"out must be four arrays \(dx, dweight, dbias, dskip\)"),
        ({"accumulate": [True] * 3}, "accumulate must be a bool, or four"),
        ({"accumulate": True}, r"accumulate needs .*dskip"),
        ({"out": (None, None, None, np.zeros(X.shape))}, r"dskip\) has dtype float64"),
        ({"out": (X.copy(), None, None, None), "skip": X[1:]}, "skip has shape"),
        ({"skip": None}, "out must be a triple"),
    ],
)
def test_backward_with_a_skip(mistake, message):
    arguments = {"dy": X, "x": X, "stats": STATS, "skip": X, "out": (X.copy(), None, None, None)}
    assert_refused(pynorm.instance_norm_backward, arguments | mistake, ValueError, message)


@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array"])
def test_sparse_arrays(name, kind):
    arguments = {"x": X[0], name: getattr(pytest.importorskip("scipy.sparse"), kind)(X[0])}
    assert_refused(pynorm.rms_norm, arguments, TypeError, f"^{name} must be .* got a sparse {kind}")


@pytest.mark.parametrize("name", ["x", "weight", "out"])
@pytest.mark.parametrize("transform", ["jit", "vmap", "jacrev"])
def test_jax_tracers(name, transform):
    jax = pytest.importorskip("jax")
    traced = getattr(jax, transform)(lambda tracer: pynorm.rms_norm(**{"x": X, name: tracer}))
    with pytest.raises(TypeError, match=rf"^{name} is a JAX tracer.* pynorm\.jax"):
        traced(X)


def test_statistics_of_another_operator():
    with pytest.raises(ValueError, match=r"stats\.mean was given"):
        pynorm.rms_norm_backward(X, X, STATS)


def test_one_value_per_channel_is_fine_unless_an_unbiased_variance_is_kept():
    x, variance = X[:1, :, 0], np.ones(4)
    assert not pynorm.batch_norm(x, training=True, running_mean=np.zeros(4)).any()
    pynorm.batch_norm(x, training=True, running_var=variance, unbiased=False)
    assert np.all(variance == 0.9)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)])
def test_number_of_threads(n, error):
    with pytest.raises(error, match="number of threads"):
        pynorm.set_num_threads(n)


def test_vjp_takes_only_our_operators():
    with pytest.raises(TypeError, match="operator must be one of pynorm's"):
        pynorm.vjp(np.sum, X)


def test_quantized_forms_have_no_pullback():
    with pytest.raises(TypeError, match=r"quantized_rms_norm .* has no gradient"):
        pynorm.vjp(pynorm.quantized_rms_norm, X, dtype="int8")


@pytest.mark.parametrize(
    ("operator", "name"),
    [(pynorm.rms_norm, "x"), (pynorm.gated_rms_norm, "gate"), (pynorm.instance_norm, "skip")],
)
def test_vjp_refuses_to_overwrite_what_it_needs(operator, name):
    arguments = {"x": X} | dict.fromkeys([name, "out"], X.copy())
    assert_refused(
        functools.partial(pynorm.vjp, operator), arguments, ValueError, f"overlaps {name}"
    )
