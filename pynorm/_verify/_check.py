"""`pynorm check`: every operator against the reference, on this machine."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np

import pynorm
from pynorm._binding import _libraries
from pynorm._binding._results import Activation, Array
from pynorm._verify import _accuracy

_Shapes = dict[str, tuple[int, ...]]

_SHAPE = (3, 12, 37, 41)
_ALONG: _Shapes = {"weight": (41,), "bias": (41,)}
_ACROSS: _Shapes = {"weight": (12,), "bias": (12,)}
_GATED: _Shapes = {"gate": _SHAPE, "weight": (41,)}
_RUNNING: _Shapes = {"running_mean": (12,), "running_var": (12,)}

# Operator, the shapes of its arrays after x, and its options. `_controls` turns where, segments and
# stats into arrays.
_CALLS: list[tuple[str, _Shapes, dict[str, Any]]] = [
    ("layer_norm", _ALONG, {}),
    ("layer_norm", _ACROSS, {"axis": 1}),
    ("rms_norm", {"weight": (37, 41)}, {"axis": (2, 3), "weight_offset": 1.0}),
    ("l2_normalize", {}, {"eps_mode": "max"}),
    ("add_layer_norm", {"residual": _SHAPE, **_ALONG}, {}),
    ("add_rms_norm", {"residual": _SHAPE, "weight": (41,)}, {}),
    ("group_norm", _ACROSS, {"num_groups": 4, "activation": "silu"}),
    ("instance_norm", _ACROSS, {}),
    ("batch_norm", _ACROSS | _RUNNING, {"training": True, "activation": "relu"}),
    ("batch_norm", _ACROSS | _RUNNING, {"training": False}),
    ("layer_norm", {"weight": (3, 1, 1, 41), "bias": (3, 1, 1, 41)}, {"weight_offset": 1.0}),
    ("layer_norm", {"weight": _SHAPE, "bias": _SHAPE}, {"dtype": "float16"}),
    ("rms_norm", {"weight": (37, 41), "bias": (41,)}, {"dtype": "float32"}),
    ("add_rms_norm", {"residual": _SHAPE, "weight": (41,)}, {"total_dtype": "float32"}),
    ("gated_rms_norm", _GATED, {"gate_first": True}),
    ("gated_rms_norm", _GATED, {"activation": "sigmoid"}),
    ("quantized_layer_norm", {"residual": _SHAPE, **_ALONG}, {"dtype": "int8"}),
    ("quantized_rms_norm", {"weight": (41,)}, {"dtype": "float8_e4m3fn"}),
    ("rms_norm", _ACROSS, {"axis": 1, "activation": "silu"}),
    ("layer_norm", {"weight": (12, 1, 41), "bias": (37, 1)}, {"activation": "leaky_relu"}),
    ("layer_norm", {"weight": (12, 37, 1), "bias": (37, 1)}, {"activation": "gelu"}),
    ("group_norm", {"weight": (3, 12, 1, 1), "bias": (3, 12, 1, 1)}, {"num_groups": 4}),
    ("layer_norm", _ALONG, {"where": (37, 41)}),
    ("l2_normalize", {}, {"where": _SHAPE, "axis": 1}),
    ("group_norm", {"skip": _SHAPE, **_ACROSS}, {"where": (3, 1, 37, 1), "num_groups": 4}),
    ("batch_norm", _ACROSS | _RUNNING, {"where": (3, 1, 1, 41), "training": True}),
    ("group_norm", _ACROSS, {"segments": 5, "num_groups": 4, "activation": "silu"}),
    ("instance_norm", _ACROSS, {"stats": "moments"}),
    *(
        ("batch_norm", {"skip": _SHAPE, **_ACROSS}, {"training": True, "activation": activation})
        for activation in get_args(get_args(Activation)[0])
    ),
]

_Transfer = Callable[[Array], Array]


def _gpu_transfers() -> tuple[_Transfer, _Transfer]:
    """To the GPU and back, through PyTorch or else CuPy."""
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        torch = importlib.import_module("torch")

        def upload(array: Array) -> Array:  # as integers, which carry bfloat16 too
            bits = torch.from_numpy(array.view(f"i{array.itemsize}")).cuda()
            return bits.view(getattr(torch, array.dtype.name))

        def download(tensor: Array) -> Array:
            bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
            return bits.view(str(tensor.dtype).removeprefix("torch."))

        return upload, download
    if importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        return lambda array: cupy.array(array, order="K"), cupy.asnumpy
    raise RuntimeError("checking a GPU needs its arrays: install CuPy, or PyTorch with CUDA")


def _controls(operator: str, arguments: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """A mask from its shape, offsets from their number, or statistics from x."""
    x = arguments["x"]
    if "where" in arguments:
        return {"where": rng.random(arguments["where"]) < 0.7}
    if "segments" in arguments:
        x = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
        cuts = np.sort(rng.integers(len(x), size=arguments["segments"] - 1))
        return {"x": x, "segments": np.array([0, *cuts, len(x)])}
    if "stats" in arguments:
        return {"stats": pynorm.moments(getattr(pynorm, operator), x[..., ::2]).stats}
    return {}


def findings(device: str) -> Iterator[tuple[str, dict[str, _accuracy.Finding]]]:
    """For each operator and dtype, the worst finding per result over layouts and means."""
    transfers = _gpu_transfers() if device == "cuda" else ()
    dtypes: list[np.dtype[Any]] = [np.dtype(name) for name in _libraries.DTYPES[:3]]
    calls = _CALLS
    if importlib.util.find_spec("ml_dtypes"):
        dtypes.append(_libraries.numpy_dtype("bfloat16"))
    else:
        calls = [call for call in calls if call[2].get("dtype") != "float8_e4m3fn"]
    rng = np.random.default_rng(0)
    for operator, shapes, options in calls:
        for dtype in dtypes:
            worst: dict[str, _accuracy.Finding] = {}
            for order, mean in ((0, 1, 2, 3), 0), ((0, 2, 3, 1), 100):  # channels first and last
                stored = rng.normal(mean, 1, [_SHAPE[axis] for axis in order]).astype(dtype)
                arguments = {"x": stored.transpose(np.argsort(order)), **options}
                arguments |= {
                    name: rng.uniform(0.5, 2, s).astype(dtype) for name, s in shapes.items()
                }
                arguments |= _controls(operator, arguments, rng)
                call = (
                    operator,
                    arguments,
                    rng.normal(size=arguments["x"].shape).astype(dtype),
                    None,
                )
                found = _accuracy.judge(*call, _accuracy.run(*call, *transfers))
                if "stats" in options:
                    found |= _accuracy.judge_moments(operator, {"x": arguments["x"]}, *transfers)
                for name, finding in found.items():
                    worst[name] = max(worst.get(name, finding), finding, key=_share_of_bound)
            described = ", ".join(f"{name}={value}" for name, value in options.items())
            yield f"{operator}({described}) {dtype.name}", worst


def _share_of_bound(finding: _accuracy.Finding) -> float:
    return finding.error / finding.bound


def check(device: str) -> bool:
    """Prints a line per operator and dtype, and says whether all were within their bounds."""
    passed = failed = 0
    for label, found in findings(device):
        name = max(found, key=lambda name: _share_of_bound(found[name]))
        error, bound = found[name]
        passed, failed = passed + (error <= bound), failed + (not error <= bound)
        verdict = "ok  " if error <= bound else "MISS"
        print(f"{verdict} {label:64} {name:12} error {error:.1e}, bound {bound:.1e}")
    print(f"{passed} within their bounds, {failed} not, on {device}")
    return failed == 0
