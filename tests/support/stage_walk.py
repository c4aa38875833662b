"""Every combination of stages, given to the core as no public function could give it."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from pynorm import _core
from pynorm._verify import _accuracy
from pynorm.distributed import thread_communicators
from pynorm.distributed._communicator import Link
from support.cases import ACTIVATIONS, LAYOUTS

# A combination has at most one entry of each row.
_CHOICES = [
    ["residual"],
    ["gate_x", "gate_y"],
    ["clamp"],
    ["exchange", "frozen"],
    ["weight", "weight weight_offset"],
    ["bias"],
    ["per_sample", "per_statistic"],
    ["skip"],
    ["activation"],
    ["cast", "quantize"],
    ["from_output", "dx_copy"],
]

# What the manual promises, written apart from the core's table.
_AFFINE = "weight weight_offset per_sample per_statistic cast"
_FEATURE = f"{_AFFINE} bias activation residual dx_copy quantize"
_TAKEN = {
    "layer": [_FEATURE],
    "rms": [_FEATURE, f"{_AFFINE} gate_x gate_y"],
    "l2": ["clamp cast from_output"],
    "group": [f"{_AFFINE} bias activation skip"],
    "instance": [f"{_AFFINE} bias activation skip"],
    "batch": ["weight weight_offset per_statistic cast bias activation skip exchange frozen"],
}
_BROADCASTS = {"per_sample", "per_statistic"}
OPERATORS = tuple(_TAKEN)
LEARNED = {"x", "weight", "bias", "skip", "gate"}
FEATURES, GROUPS, BATCH = ("layer", "rms", "l2"), ("group", "instance"), ("batch",)


def _can_be_asked(op, stages):
    if stages & _BROADCASTS and not stages & {"weight", "bias"}:
        return False
    if "quantize" in stages and stages & {"from_output", "dx_copy"}:  # no backward call
        return False
    return op == "batch" or "frozen" not in stages  # `training` describes batch norm alone


@functools.cache
def combinations(op):
    every = itertools.product(*(["", *row] for row in _CHOICES))
    return [s for each in every if _can_be_asked(op, s := frozenset(" ".join(each).split()))]


@dataclasses.dataclass
class Path:
    """A shape that takes some route through the kernels."""

    name: str
    operators: tuple
    shape: tuple
    axis: tuple = (-1,)  # the normalized ones
    layout: str = "c"
    controls: tuple = ()  # of the statistics, in every call: "where", "segments" or "stats"

    def __str__(self):
        return self.name

    def takes(self, op, stages):
        if "quantize" in stages and self.axis != (-1,):
            return False
        if self.controls and stages & {"residual", "gate_x", "gate_y", "quantize", "dx_copy"}:
            return False
        if "segments" in self.controls and (op not in GROUPS or stages & _BROADCASTS):
            return False
        if "stats" in self.controls and op == "batch" and "frozen" not in stages:
            return False
        return any(stages <= set(row.split()) for row in _TAKEN[op])

    def parameter_shape(self, op, stages):
        ndim = len(self.shape)
        own = {axis % ndim for axis in self.axis} if op in FEATURES else {1}
        if "per_sample" in stages:
            varying = {0, min(own)}
        elif "per_statistic" in stages:
            varying = {"group": {0}, "instance": {0, 1}, "batch": {1}}.get(op, {*range(ndim)} - own)
        else:
            return tuple(self.shape[axis] for axis in sorted(own))
        return tuple(n if axis in varying else 1 for axis, n in enumerate(self.shape))


class Binding:
    """Calls the core on a back end. Arrays go in and come out as that back end's."""

    def __init__(self, backend):
        self.upload, self.download = backend.upload, backend.download

    def norm(self, op, options, stages, backward):
        norm = _core.norm(op, quantizes="quantize" in stages, **options)
        if "exchange" in stages:
            norm.synchronize(Link(*thread_communicators(1), "", backward), 1)
        return norm

    def forward(self, op, options, stages, x, **inputs):
        *outputs, stats = self.norm(op, options, stages, False).forward(x, None, True, **inputs)
        names = ["y", *["scale"] * ("quantize" in stages), *["total"] * ("residual" in stages)]
        return dict(zip(names, outputs, strict=True)) | stats._asdict()

    def backward(self, op, options, stages, dy, x, mean, rstd, **inputs):
        names = ["dx", "dweight", "dbias", *["dskip"] * ("skip" in inputs)]
        names[2] = "dgate" if "gate" in inputs else "dbias"
        inputs["from_output"] = "from_output" in stages
        inputs["copy_dtype"] = "float64" if "dx_copy" in stages else None
        gradients = self.norm(op, options, stages, True).backward(
            dy, x, (mean, rstd), [True] * len(names), None, False, **inputs
        )
        return dict(zip([*names, "dx_copy"], gradients, strict=False))


class Walk:
    def __init__(self, caller, path, op):
        self.caller, self.path, self.op = caller, path, op
        self.rng, self.arrays = np.random.default_rng(0), {}
        self.activations = itertools.cycle(ACTIVATIONS[1:])

    def array(self, name, shape):
        """On the host, and where the call runs."""
        if (name, shape) not in self.arrays:
            values = self.rng.normal(0.3, 1, shape).astype(np.float32)
            values = abs(values) if name == "running_var" else values
            values = LAYOUTS[self.path.layout](values) if shape == self.path.shape else values
            self.arrays[name, shape] = values, self.caller.upload(values)
        return self.arrays[name, shape]

    def shapes(self, stages):
        full, parameter = self.path.shape, self.path.parameter_shape(self.op, stages)
        shapes = {"x": full} | dict.fromkeys(sorted(stages & {"residual", "skip"}), full)
        shapes |= dict.fromkeys(sorted(stages & {"weight", "bias"}), parameter)
        if stages & {"gate_x", "gate_y"}:
            shapes["gate"] = full
        if "frozen" in stages:
            shapes |= dict.fromkeys(["running_mean", "running_var"], full[1:2])
        return shapes

    def controls(self):
        """On the host."""
        shape, axes = self.path.shape, np.mod(self.path.axis, len(self.path.shape))
        samples = 2 if "segments" in self.path.controls else shape[0]
        of_channels = {"group": (samples, 2), "instance": (samples, shape[1]), "batch": shape[1:2]}
        rstd = np.full(of_channels.get(self.op, np.delete(shape, axes)), 0.7)
        every = {
            "where": np.arange(shape[-1]) % 3 > 0,
            "segments": np.array([0, 2, shape[0]]),
            "stats": (None if self.op in ("rms", "l2") else rstd / 2, rstd),
        }
        return {name: every[name] for name in self.path.controls}

    def upload(self, value):
        if isinstance(value, tuple):
            return tuple(each if each is None else self.caller.upload(each) for each in value)
        return self.caller.upload(value)

    def options(self, stages):
        options = {"eps": 1e-3} | ({"axis": self.path.axis} if self.op in FEATURES else {})
        options |= {"group": {"num_groups": 2}, "batch": {"training": True}}.get(self.op, {})
        for stage, more in {
            "gate_x": {"gate_first": True},
            "clamp": {"eps_mode": "max"},
            "frozen": {"training": False},
            "weight_offset": {"weight_offset": 0.5},
            "cast": {"dtype": "float64"},
            "quantize": {"dtype": "int8"},
        }.items():
            options |= more if stage in stages else {}
        if "activation" in stages:
            options |= {"activation": next(self.activations), "negative_slope": 0.3}
        return options

    def run(self, stages, options):
        inputs = {name: self.array(name, shape)[1] for name, shape in self.shapes(stages).items()}
        inputs |= {name: self.upload(value) for name, value in self.controls().items()}
        results = self.caller.forward(self.op, options, stages, **inputs)
        if "quantize" in stages:
            return results
        inputs = {name: array for name, array in inputs.items() if "running" not in name}
        inputs["x"] = results["y"] if "from_output" in stages else results.get("total", inputs["x"])
        if inputs.pop("stats", None):
            inputs["frozen"] = True
        if "residual" in stages:
            inputs["dtotal"] = inputs.pop("residual")
        inputs |= {"mean": results["mean"], "rstd": results["rstd"]}
        dy = self.array("dy", self.path.shape)[1]
        return results | self.caller.backward(self.op, options, stages, dy=dy, **inputs)

    def expect_refusal(self, stages):
        with pytest.raises(
            ValueError,
            match=r"was given, but|cannot go with|last one alone|samples|segments|=False",
        ):
            self.run(stages, self.options(stages))
            pytest.fail(f"{self.op} ignored one of {sorted(stages)}")

    def expect_right(self, stages):
        options = self.options(stages)
        results = self.run(stages, options)
        results = {n: self.caller.download(a) for n, a in results.items() if a is not None}
        arrays = {name: self.array(name, shape)[0] for name, shape in self.shapes(stages).items()}
        if "quantize" not in stages:
            assert {f"d{name}" for name in arrays.keys() & LEARNED} <= results.keys()
        if "dx_copy" in stages:
            np.testing.assert_allclose(results.pop("dx_copy"), results["dx"], rtol=2**-23)
        prefix = "quantized_" if "quantize" in stages else "gated_" if "gate" in arrays else ""
        name = "l2_normalize" if self.op == "l2" else f"{prefix}{self.op}_norm"
        dy = self.array("dy", self.path.shape)[0]
        arrays |= self.controls()
        findings = _accuracy.judge(name, arrays | options, dy, arrays.get("residual"), results)
        missed = {name: found for name, found in findings.items() if not found.error <= found.bound}
        assert not missed, (self.op, sorted(stages), options)


def walk(caller, path, op, most_refused_stages=2, cannot_ask=frozenset()):
    """Each combination that the operator takes must be right, and the others refused."""
    steps = Walk(caller, path, op)
    for stages in filter(cannot_ask.isdisjoint, combinations(op)):
        if path.takes(op, stages):
            steps.expect_right(stages)
        elif len(stages) <= most_refused_stages:
            steps.expect_refusal(stages)


def on_each(paths):
    """Runs a test for each path and each of its operators."""
    pairs = [(path, op) for path in paths for op in path.operators]
    return pytest.mark.parametrize(("path", "op"), pairs, ids=str)
