"""Converts small versions of many architectures, and counts the norm calls that reach our kernels.

    python -m benchmarks census [PART_OF_A_NAME ...]

Norm calls are counted on the unconverted model, with no help from pynorm: each call of an innermost
layer with "norm" in a class name, and each call of FUNCTIONS outside those layers. The exit
status is 1 if outputs or gradients are wrong, or if less than 95% of the calls reach the kernels.
Needs transformers, diffusers and timm.
"""

import argparse
import contextlib
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import pynorm.torch
from benchmarks.census.architectures import MODELS
from benchmarks.report import markdown
from pynorm.torch._routes import _kernel

TARGET = 0.95
FUNCTIONS = {f"{kind}_norm" for kind in ("layer", "rms", "group", "instance", "batch")}
FUNCTIONS |= {"normalize", "norm", "linalg_vector_norm", "rsqrt"}
MODES = {"float32": False, "autocast": True}


def is_norm_layer(layer: nn.Module) -> bool:
    def is_named(each: nn.Module) -> bool:
        return any("norm" in base.__name__.lower() for base in type(each).__mro__)

    blocks = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
    inside = list(layer.modules())[1:]
    return is_named(layer) and not any(is_named(e) or isinstance(e, blocks) for e in inside)


@contextlib.contextmanager
def call_stack(model: nn.Module, calls: Counter[str]) -> Iterator[list[str]]:
    """The names of the layers that are running. Counts each one's calls."""
    stack, hooks = [], []
    for name, layer in model.named_modules():

        def enter(*_: object, name: str = name) -> None:
            stack.append(name)
            calls[name] += 1

        def leave(*_: object) -> None:
            stack.pop()

        hooks += layer.register_forward_pre_hook(enter), layer.register_forward_hook(leave)
    yield stack
    for hook in hooks:
        hook.remove()


class FunctionCalls(TorchFunctionMode):
    def __init__(self, stack: list[str]) -> None:
        super().__init__()
        self.stack, self.calls = stack, Counter[tuple[str, str]]()

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", "")) in FUNCTIONS:
            self.calls[self.stack[-1], name] += 1
        return function(*arguments, **(named or {}))


def tensors_in(output: object) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.requires_grad else []
    if isinstance(output, Mapping):
        output = list(output.values())
    return (
        [t for each in output for t in tensors_in(each)]
        if isinstance(output, (list, tuple))
        else []
    )


def step(model: nn.Module, inputs: dict[str, Any], autocast: bool) -> tuple[Tensor, Tensor]:
    """The first output, and all gradients as one vector."""
    with torch.autocast("cpu", enabled=autocast):
        y = tensors_in(model(**inputs))[0]
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y.dtype)
    leaves = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(y, leaves, dy, materialize_grads=True)
    return y.detach(), torch.cat([each.flatten() for each in gradients])


def error(found: Tensor, exact: Tensor) -> float:
    return float((found.double() - exact).norm() / exact.double().norm())


class Count(NamedTuple):
    calls: int
    misses: Counter[tuple[str, str]]  # by class and reason
    faults: list[str]


def count(
    theirs: nn.Module, ours: nn.Module, inputs: dict[str, Any], exact: Any, autocast: bool
) -> Count:
    calls, reached = Counter[str](), Counter[str]()
    with call_stack(theirs, calls) as stack, FunctionCalls(stack) as functions:
        before = step(theirs, inputs, autocast)

    pynorm_forward = _kernel.forward
    with torch.autocast("cpu", enabled=autocast):
        reasons = {each.name: each.reason for each in pynorm.torch.explain(ours, **inputs)}

    def counted(*arguments: Any) -> Any:
        results = pynorm_forward(*arguments)
        reached[stack[-1]] += 1
        return results

    with call_stack(ours, Counter()) as stack, mock.patch.object(_kernel, "forward", counted):
        after = step(ours, inputs, autocast)

    layers = dict(theirs.named_modules())
    norms = {name for name in calls if is_norm_layer(layers[name])}
    total, misses = sum(calls[name] for name in norms), Counter[tuple[str, str]]()
    for name in norms:
        reason = reasons.get(name, "it is not listed").split(" went to PyTorch: ")[-1]
        misses[type(layers[name]).__name__, reason] += max(calls[name] - reached[name], 0)
    for (name, function), number in functions.calls.items():
        if name not in norms:
            total += number
            misses[type(layers[name]).__name__, f"it calls {function} itself, not a layer"] += (
                number
            )
    return Count(total, +misses, list(faults(after, before, exact)))


def faults(ours: Any, theirs: Any, exact: Any) -> Iterator[str]:
    """Ours may be three times as far from a float64 run as PyTorch's, or within 1e-4 of it."""
    for what, one, other, right in zip(("output", "gradients"), ours, theirs, exact, strict=True):
        if one.dtype != other.dtype:
            yield f"{what} in {one.dtype}, not {other.dtype}"
        if not error(one, right) <= max(3 * error(other, right), 1e-4):
            yield f"{what} off by {error(one, right):.1e}, PyTorch's by {error(other, right):.1e}"


def census(name: str) -> dict[str, Count]:
    torch.manual_seed(0)
    theirs, inputs = MODELS[name]()
    with torch.no_grad():  # ones and zeros would hide a parameter that is ignored
        for each in theirs.parameters():
            if each.numel() == max(each.shape, default=1):
                each.add_(0.1 * torch.randn_like(each))
    for layer in theirs.eval().modules():  # batch statistics, but no dropout
        layer.training = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    wide = {
        key: each.double() if each.is_floating_point() else each for key, each in inputs.items()
    }
    exact = step(copy.deepcopy(theirs).double(), wide, False)
    ours = pynorm.torch.convert(copy.deepcopy(theirs))
    return {mode: count(theirs, ours, inputs, exact, autocast) for mode, autocast in MODES.items()}


def share(counts: list[Count]) -> tuple[int, int]:
    calls = sum(each.calls for each in counts)
    return calls - sum(each.misses.total() for each in counts), calls


def summary(results: dict[str, dict[str, Count]]) -> str:
    lines = []
    for library in [*dict.fromkeys(name.split("/")[0] for name in results), ""]:
        chosen = [each for name, each in results.items() if name.startswith(library)]
        label = f"{library} {sys.modules[library].__version__}" if library else "All"
        shares = [share([each[mode] for each in chosen]) for mode in MODES]
        cells = {m: f"{a} of {b} ({a / b:.1%})" for m, (a, b) in zip(MODES, shares, strict=True)}
        lines.append({"Library": label, "Architectures": str(len(chosen)), **cells})
    return markdown(lines)


def list_of_misses(results: dict[str, dict[str, Count]]) -> str:
    lines = [
        {"Architecture": name, "Layer": miss[0]}
        | {mode: str(each.misses[miss]) for mode, each in counts.items()}
        | {"Why its calls miss the kernels": miss[1]}
        for name, counts in results.items()
        for miss in sorted({miss for each in counts.values() for miss in each.misses})
    ]
    return markdown(lines)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks census", description=__doc__.splitlines()[0]
    )
    parser.add_argument("parts", nargs="*", default=[""], metavar="PART_OF_A_NAME")
    parts = parser.parse_args(arguments).parts
    names = [name for name in MODELS if any(part in name for part in parts)]
    if not names:
        parser.error(f"no architecture matches; there are {', '.join(MODELS)}")
    warnings.simplefilter("ignore")
    results, is_right = {}, True
    for name in names:
        results[name] = census(name)
        for mode, each in results[name].items():
            verdict = "; ".join(each.faults) or "right"
            print("{}, {}: {} of {},".format(name, mode, *share([each])), verdict, file=sys.stderr)
            is_right &= not each.faults
    print(f"PyTorch {torch.__version__}", summary(results), list_of_misses(results), sep="\n\n")
    shares = [share([each[mode] for each in results.values()]) for mode in MODES]
    sys.exit(not is_right or any(ours < TARGET * calls for ours, calls in shares))


if __name__ == "__main__":
    main()
