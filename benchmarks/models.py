"""Times models on the CPU, eager and compiled, with and without pynorm.

    python benchmarks/models.py [--seconds 8] [--eager] [CASE ...]

Needs PyTorch and transformers, but no network. The variants of a model share their parameters and
run in turns. Each time is a median over the turns, and each speed-up the median of their ratios.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import architectures
import report
import timing
import torch
from architectures import COMPILED, Built, Size, output
from torch import Tensor, nn

import pynorm.torch

CASES: dict[str, Callable[[Size], Built]] = {
    "qwen3": partial(architectures.qwen3, layers=1),
    "gpt2": architectures.gpt2,
    "dit": architectures.diffusion_transformer,
    "vae-decoder": architectures.vae_decoder,
    "resnet": architectures.resnet,
    "efficientnet": architectures.efficientnet,
}


class Stopwatch:
    """Adds up the time inside some layers, forward and backward."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.seconds = 0.0
        for layer in map(model.get_submodule, names):
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def _start(self, *_: Any) -> None:
        self.seconds -= time.perf_counter()

    def _stop(self, *_: Any) -> None:
        self.seconds += time.perf_counter()

    def _enter(self, layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (x,) = arguments
        if torch.is_grad_enabled():
            # Autograd runs the newest node first, so this one comes right after the layer's.
            x = x.view_as(x)
            x.grad_fn.register_prehook(self._stop)
        self._start()
        return x

    def _leave(self, layer: nn.Module, arguments: tuple[Tensor], y: Tensor) -> None:
        self._stop()
        if y.grad_fn is not None:
            y.grad_fn.register_prehook(self._start)


class Turn(NamedTuple):
    in_norms: float
    in_all: float


def turn(model: nn.Module, watch: Stopwatch, inputs: dict[str, Tensor]) -> Turn:
    """Seconds for a forward pass, and in grad mode a backward one."""
    model.zero_grad()
    watch.seconds, start = 0.0, time.perf_counter()
    y = output(model, inputs)
    if torch.is_grad_enabled():
        y.square().mean().backward()
    return Turn(watch.seconds, time.perf_counter() - start)


def measure(case: str, training: bool, options: argparse.Namespace) -> dict[str, list[Turn]]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = CASES[case]("cpu")
    model.train(training)
    eager = {"PyTorch": architectures.twin(model), "converted": architectures.converted(model)}
    variants = eager | {name: make(model) for name, make in COMPILED.items() if not options.eager}
    layers = [layer.name for layer in pynorm.torch.explain(eager["converted"])]
    watches = {name: Stopwatch(each, layers * (name in eager)) for name, each in variants.items()}

    with torch.set_grad_enabled(training):
        exact = output(model, inputs).detach()
        for name, variant in variants.items():
            if not (error := architectures.disagreement(output(variant, inputs), exact)) < 1e-4:
                raise SystemExit(f"{case}: {name} differs from PyTorch by {error:.1e}")
            turn(variant, watches[name], inputs)
        turns: dict[str, list[Turn]] = {name: [] for name in variants}
        order, deadline = list(variants), time.perf_counter() + options.seconds
        while len(turns["PyTorch"]) < 5 or time.perf_counter() < deadline:
            for name in order:
                turns[name].append(turn(variants[name], watches[name], inputs))
            order.reverse()
    return turns


def summary(before: list[Turn], *others: list[Turn], part: str = "in_all") -> list[str]:
    """The first's milliseconds, and each other's with its speed-up."""
    old, *rest = ([getattr(each, part) for each in turns] for turns in (before, *others))
    cells = [f"{1e3 * statistics.median(old):.1f}"]
    for new in rest:
        ratio = statistics.median(first / second for first, second in zip(old, new, strict=True))
        cells.append(f"{1e3 * statistics.median(new):.1f} ({ratio:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=8, help="for each model and mode")
    parser.add_argument("--eager", action="store_true", help="leave out the compiled variants")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    timing.restart_with_memory_kept()

    eager, compiled = [], []
    for case in options.cases or CASES:
        for mode in "inference", "training":
            turns = measure(case, mode == "training", options)
            pair = turns["PyTorch"], turns["converted"]
            row = [case, mode, str(len(turns["PyTorch"]))]
            eager.append([*row, *summary(*pair, part="in_norms"), *summary(*pair)])
            if not options.eager:
                compiled.append([*row, *summary(*(turns[name] for name in COMPILED))])

    machine, heading = timing.machine(), ["Model", "Mode", "Turns"]
    print(f"{machine['cpu']}, {machine['isa']}, {torch.get_num_threads()} threads, ", end="")
    print(f"PyTorch {torch.__version__}; milliseconds (speed-up)\n")
    print(report.markdown([*heading, "In norm layers", "converted", "In all", "converted"], eager))
    if compiled:
        print("\n" + report.markdown([*heading, *COMPILED], compiled))


if __name__ == "__main__":
    main()
