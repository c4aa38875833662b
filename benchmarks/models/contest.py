"""A model as a case, and the ways to run it. They all share its parameters."""

import copy
import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import pynorm.torch
from benchmarks.contest import Call, Passes, WrongResult
from benchmarks.models.architectures import Built, Size


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[Size], Built]
    precision: str = "float32"  # or bfloat16, or autocast: float32 weights, bfloat16 arithmetic
    # In a deep network a few ReLUs flip with the last bit, and their gradients with them.
    gradient_bound: float = 5e-2
    is_tiny: bool = False
    nbytes = 0

    def __str__(self) -> str:
        return f"{self.name}, {self.precision}"

    def tiny(self) -> "Model":
        return dataclasses.replace(self, is_tiny=True)


def _converted(model: nn.Module) -> nn.Module:
    model = pynorm.torch.convert(model)
    if not any(layer.converted for layer in pynorm.torch.explain(model)):
        raise WrongResult("no layer was converted")
    return model


def _compiled(model: nn.Module, backend: Any = "inductor") -> Any:
    # Or Inductor would keep the tuning that it did while other processes had the card.
    options = {"autotune_local_cache": False}
    return torch.compile(model, backend=backend, fullgraph=True, dynamic=False, options=options)


# Each may change the model that it is given, and returns something to call in its place.
CONTENDERS: dict[str, Callable[[nn.Module], Callable[..., Any]]] = {
    "eager": lambda model: model,
    "converted": _converted,
    "recomputed": lambda model: pynorm.torch.recompute()(_converted(model)),
    "compile": _compiled,
    "converted-compile": lambda model: _compiled(_converted(model)),
    "backend": lambda model: _compiled(model, pynorm.torch.Backend()),
    "recomputed-backend": lambda model: _compiled(model, pynorm.torch.Backend(recompute=True)),
    # Shows whether the back end leaves the right norms to Inductor.
    "forced-backend": lambda model: _compiled(model, pynorm.torch.Backend(force=True)),
}


def _distance(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    found, exact = (torch.cat([t.detach().flatten() for t in each]) for each in (found, exact))
    return float((found.double() - exact).norm() / exact.double().norm())


class ModelContest:
    """Forward is inference. The other modes are those of training."""

    contenders = tuple(CONTENDERS)

    def __init__(self, case: Model, device: str, sets: int) -> None:
        self.case, self.device = case, device
        gc.collect()  # the last model
        torch.manual_seed(0)
        with torch.device(device):
            size: Size = "tiny" if case.is_tiny else "gpu" if device == "cuda" else "cpu"
            self.model, self.inputs = case.build(size)
        if case.precision == "bfloat16":
            self.model, self.inputs = self._in(torch.bfloat16)
        self._incoming: list[Tensor] = []
        self._passes = functools.cache(self._contender)
        self._baseline = functools.cache(self._exact_and_eager)

    def _in(self, dtype: torch.dtype) -> Built:
        return copy.deepcopy(self.model).to(dtype), {
            name: x.detach().to(dtype).requires_grad_(x.requires_grad)
            if x.is_floating_point()
            else x
            for name, x in self.inputs.items()
        }

    def enter(self, contender: str) -> list[Passes]:
        return [self._passes(contender)]

    def _contender(self, name: str) -> Passes:
        return self._bind(CONTENDERS[name], self.model, self.inputs, self.case.precision)

    def _bind(
        self, change: Any, model: nn.Module, inputs: dict[str, Tensor], precision: str
    ) -> Passes:
        @functools.cache
        def variant(training: bool) -> Any:
            twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
            changed = change(twin.train(training))
            is_mixed = precision == "autocast"
            return torch.autocast(self.device, torch.bfloat16)(changed) if is_mixed else changed

        def outputs(training: bool) -> Sequence[Tensor]:
            result = variant(training)(**inputs)
            if isinstance(result, Tensor):
                return (result,)
            return result if isinstance(result, tuple) else (result[0],)  # or a library's record

        def record(repeated: bool) -> Call:
            results = outputs(True)
            self._incoming = self._incoming or [torch.randn_like(each) for each in results]
            return lambda: torch.autograd.grad(
                results, leaves, self._incoming, retain_graph=repeated, materialize_grads=True
            )

        leaves = [each for each in (*inputs.values(), *model.parameters()) if each.requires_grad]
        return Passes(functools.partial(outputs, False), record)

    @staticmethod
    def _results(passes: Passes, training: bool) -> Sequence[Tensor]:
        torch.manual_seed(1)  # for dropout
        with torch.set_grad_enabled(training):
            return passes.call("step" if training else "forward")()

    def _exact_and_eager(self, training: bool) -> tuple[Sequence[Tensor], float]:
        """The results in float32, and how far PyTorch's are from those in the case's precision."""
        eager = self._passes("eager")
        if training and not self._incoming:
            eager.record(False)  # draws them, in that precision
        found = self._results(eager, training)
        if self.case.precision == "float32":
            return found, 0
        wide = self._bind(CONTENDERS["eager"], *self._in(torch.float32), "float32")
        exact = self._results(wide, training)
        return exact, _distance(found, exact)

    def check(self, contender: str, modes: tuple[str, ...], is_ours: bool) -> None:
        for training in () if contender == "eager" else {mode != "forward" for mode in modes}:
            exact, eager_error = self._baseline(training)
            error = _distance(self._results(self._passes(contender), training), exact)
            if not error < max(self.case.gradient_bound if training else 1e-4, 3 * eager_error):
                what = "gradients" if training else "outputs"
                raise WrongResult(f"its {what} differ from PyTorch's by {error:.1e}")
