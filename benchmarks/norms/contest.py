"""A norm's inputs, and each contender's results held against `pynorm.reference`.

The reference is too slow for the whole of a large array, so it takes evenly spaced rows, groups or
channels. With a dy of zero elsewhere, these alone make up the parameters' gradients too.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch

import pynorm
from benchmarks.contest import Passes, WrongResult
from benchmarks.norms.cases import Norm, as_numpy
from benchmarks.norms.contenders import CONTENDERS, functions
from pynorm._verify import _accuracy

_SAMPLE = 2**17  # values, unless one statistic has more
_WRONG = 0.1  # a peer this far from y or dx is not computing the operator


class NormContest:
    contenders = tuple(CONTENDERS)

    def __init__(self, case: Norm, device: str, sets: int) -> None:
        self.case, self.sets = case, [case.tensors(device, seed) for seed in range(sets)]
        self._binder = functools.cache(lambda contender: CONTENDERS[contender](case))
        own = case.axis % len(case.shape)
        others = [axis for axis in range(len(case.shape)) if axis != own]
        self._axis = own if case.per_channel else max(others, key=case.shape.__getitem__)
        units = case.groups or case.shape[self._axis]
        count = min(max(_SAMPLE * units // math.prod(case.shape), 1), units)
        chosen = np.linspace(units - 1, 0, count).round().astype(int)
        self._places = np.arange(case.shape[self._axis]).reshape(units, -1)[chosen].ravel()
        self._sampled_case = dataclasses.replace(case, groups=case.groups and count)

    def enter(self, contender: str) -> list[Passes]:
        return [passes for tensors in self.sets if (passes := self._binder(contender)(tensors))]

    def check(self, contender: str, modes: tuple[str, ...], is_ours: bool) -> float | None:
        if contender.endswith("floor"):
            return None
        tensors, places = self.sets[0], self._index(self.sets[0]["dy"])
        dy = torch.zeros_like(tensors["dy"])
        dy.index_copy_(self._axis, places, tensors["dy"].index_select(self._axis, places))
        passes = self._binder(contender)(tensors | {"dy": dy})
        found = self._results(passes, modes != ("forward",))
        found = {name: self._sampled(each) for name, each in found.items()}
        if is_ours:
            self._require_bounds(found)
        y, exact_y = (_dequantized(each) for each in (found, self._exact))
        if not (error := _accuracy.error(y, exact_y)) < _WRONG:
            raise WrongResult(f"its y is off by {error:.1e}")
        if "dx" in found:
            _require_near("dx", found["dx"], self._exact["dx"], _WRONG)
        if "penalty" in modes and passes.penalty:
            bound = 1e-4 if is_ours and self.case.dtype in ("float32", "float64") else _WRONG
            second = self._sampled(passes.penalty()["dx"])
            _require_near("second derivative", second, self._exact_penalty, bound)
        return error

    def _require_bounds(self, found: dict[str, np.ndarray]) -> None:
        inputs, arguments = self._inputs, self._sampled_case.arguments(self._inputs)
        call = self.case.operator, arguments, inputs["dy"], inputs.get("dtotal")
        require_bounds(_accuracy.judge(*call, found))

    def _results(self, passes: Passes, with_gradients: bool) -> dict[str, Any]:
        with torch.no_grad():
            results = passes.forward()
        names = "y", "scale" if self.case.quantized else "total"
        found = dict(zip(names, results if isinstance(results, tuple) else [results], strict=False))
        if with_gradients and passes.record:
            found |= passes.record(True)()
        return {n: each for n, each in found.items() if each is not None and n != "dresidual"}

    @functools.cached_property
    def _inputs(self) -> dict[str, np.ndarray]:
        return {name: self._sampled(each) for name, each in self.sets[0].items()}

    @functools.cached_property
    def _exact(self) -> dict[str, np.ndarray]:
        return self._results(functions(pynorm.reference, self._sampled_case, self._inputs), True)

    @functools.cached_property
    def _exact_penalty(self) -> np.ndarray:
        """The Hessian times the gradient, by a difference."""

        def slope(x: np.ndarray) -> np.ndarray:
            run = functools.partial(functions, pynorm.reference, self._sampled_case)
            dy = self._inputs["dy"].astype(float) * run(self._inputs | {"x": x}).forward()
            return run(self._inputs | {"x": x, "dy": dy}).call("step")()["dx"]

        x = self._inputs["x"].astype(float)
        step = 1e-9 * slope(x)
        return (slope(x + step) - slope(x - step)) / 2e-9

    def _index(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._places).to(tensor.device)

    def _sampled(self, array: Any) -> np.ndarray:
        """Of any library's array."""
        is_tensor, axis = isinstance(array, torch.Tensor), self._axis if array.ndim > 1 else 0
        if array.shape[axis] == 1 or (array.ndim == 1 and not self.case.per_channel):  # shared
            return as_numpy(array) if is_tensor else np.asarray(array)
        if is_tensor:
            return as_numpy(array.detach().index_select(axis, self._index(array)))
        return np.asarray(array).take(self._places, axis)


def require_bounds(findings: dict[str, _accuracy.Finding]) -> None:
    for name, (error, bound) in findings.items():
        if not error <= bound:
            raise WrongResult(f"{name} is off by {error:.1e}, beyond {bound:g}")


def _require_near(name: str, found: np.ndarray, exact: np.ndarray, bound: float) -> None:
    """Not by the largest difference, since ReLU's slope may go either way near 0."""
    if not (error := np.linalg.norm(found.astype(float) - exact) / np.linalg.norm(exact)) < bound:
        raise WrongResult(f"its {name} is off by {error:.1e}")


def _dequantized(results: dict[str, np.ndarray]) -> np.ndarray:
    return results["y"].astype(np.float64) * results.get("scale", 1)
