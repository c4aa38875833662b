"""Times layers and whole models on a GPU, eager and compiled, with and without pynorm.

Needs transformers but no network, as the weights are random. The variants of a model share their
parameters and run in turns. Times are the wall's, so they include the host.
"""

import argparse
import contextlib
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import architectures
import gpu_jobs
import torch
from architectures import LAST, Built, Size, compiled, converted, twin
from gpu_jobs import Row
from torch import Tensor, nn

import pynorm.torch

# The first of each is the baseline. Forcing shows whether the back end leaves the right norms.
EAGER = {"PyTorch": twin, "converted": converted}
COMPILED = architectures.COMPILED | {
    "Backend(force=True)": lambda model: compiled(twin(model), pynorm.torch.Backend(force=True))
}


def layer_norm(size: Size) -> Built:
    return nn.LayerNorm(4096), {"input": torch.randn(8, 4096)}


def batch_norm(size: Size) -> Built:
    return nn.BatchNorm2d(64), {"input": torch.randn(2, 64, 16, 16)}


def group_norm_blocks(size: Size) -> Built:
    blocks = [
        nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1))
        for _ in range(6)
    ]
    x = torch.randn((8, 128, 256, 256) if size == "gpu" else (1, 128, 8, 8))
    return nn.Sequential(*blocks).to(memory_format=LAST), {"input": x.to(memory_format=LAST)}


class Case(NamedTuple):
    build: Callable[[Size], Built]
    training: bool
    precision: str = "float32"  # or bfloat16, or autocast: float32 weights, bfloat16 arithmetic
    variants: dict[str, Callable[[nn.Module], nn.Module]] = EAGER


_QWEN3, _RESNET = partial(architectures.qwen3, layers=8), architectures.resnet
_WAYS = {"": EAGER, ", compiled": COMPILED}
CASES = {
    "LayerNorm 8x4096, inference": Case(layer_norm, False),
    "LayerNorm 8x4096, training": Case(layer_norm, True),
    "BatchNorm2d 2x64x16x16, inference": Case(batch_norm, False),
    "BatchNorm2d 2x64x16x16, training": Case(batch_norm, True),
    "6 group norm blocks CL, inference, bf16": Case(group_norm_blocks, False, "bfloat16"),
    "6 group norm blocks CL, training, autocast": Case(group_norm_blocks, True, "autocast"),
    "Qwen3 8 layers, training, bf16": Case(_QWEN3, True, "bfloat16"),
    "Qwen3 8 layers, training, autocast": Case(_QWEN3, True, "autocast"),
    "ResNet-50 CL, training, autocast, batch 128": Case(_RESNET, True, "autocast"),
    "ResNet-50 CL, training, autocast, batch 16": Case(
        partial(_RESNET, batch=16), True, "autocast"
    ),
    "GPT-2 6 layers, one token": Case(partial(architectures.gpt2, layers=6, tokens=(1, 1)), False),
    **{
        name + way: Case(*case, variants)
        for name, *case in [
            (
                "DiT 2 blocks, training, autocast",
                architectures.diffusion_transformer,
                True,
                "autocast",
            ),
            ("VAE decoder CL, inference, bf16", architectures.vae_decoder, False, "bfloat16"),
            ("EfficientNet CL, training, autocast", architectures.efficientnet, True, "autocast"),
        ]
        for way, variants in _WAYS.items()
    },
    "Qwen3 2 layers, training, bf16, compiled": Case(
        architectures.qwen3, True, "bfloat16", COMPILED
    ),
}


class Contest:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        torch.compiler.reset()
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = case.build("tiny" if device == "cpu" else "gpu")
        with torch.no_grad():
            self.exact = architectures.output(model.train(case.training), inputs)
        dtype = torch.bfloat16 if case.precision == "bfloat16" else torch.float32
        self.inputs = {
            name: value.to(dtype).requires_grad_(case.training and name == "input")
            if value.is_floating_point()
            else value
            for name, value in inputs.items()
        }
        self.model = model.to(dtype)
        with torch.no_grad():
            self.dy = torch.randn_like(self._output(model))

    def _output(self, model: nn.Module) -> Tensor:
        if self.case.precision != "autocast":
            return architectures.output(model, self.inputs)
        with torch.autocast(self.device, torch.bfloat16):
            return architectures.output(model, self.inputs)

    def runner(self, variant: str) -> Callable[[], Tensor]:
        model = self.case.variants[variant](self.model)
        leaves = [
            each for each in (*self.inputs.values(), *model.parameters()) if each.requires_grad
        ]

        def run() -> Tensor:
            y = self._output(model)
            if self.case.training:
                torch.autograd.grad(y, leaves, self.dy)
            return y

        return run

    def seconds(self, run: Callable[[], Tensor], calls: int = 1) -> float:
        """For one call, of so many in a row."""
        wait = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        with torch.set_grad_enabled(self.case.training):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            wait()
        return (time.perf_counter() - start) / calls


def compile_model(device: str, task: tuple[str, str]) -> None:
    contest = Contest(CASES[task[0]], device)
    contest.seconds(contest.runner(task[1]))


def measure(options: argparse.Namespace, name: str, row: Row) -> None:
    contest = Contest(CASES[name], options.device)
    row["layers"] = sum(each.converted for each in pynorm.torch.explain(converted(contest.model)))
    if not row["layers"]:
        row["failures"]["convert"] = "no layer was converted"
    runs = {variant: contest.runner(variant) for variant in contest.case.variants}
    with torch.set_grad_enabled(contest.case.training):  # these calls compile and allocate
        row["disagreement"] = {
            variant: architectures.disagreement(run(), contest.exact)
            for variant, run in runs.items()
        }
    # From the model in float32. How far bfloat16 strays from that depends on the model.
    allowed = max(1e-3, 3 * next(iter(row["disagreement"].values())))
    for variant, error in row["disagreement"].items():
        if not error < allowed:
            row["failures"][variant] = f"the outputs differ by {error:.1e}"

    calls = max(2, round(0.02 / min(contest.seconds(run) for run in runs.values())))
    times: dict[str, list[float]] = {variant: [] for variant in runs}
    order, baseline = list(runs), next(iter(times.values()))
    deadline = time.perf_counter() + options.seconds
    while len(baseline) < 3 or time.perf_counter() < deadline:
        for variant in order:
            times[variant].append(contest.seconds(runs[variant], calls))
        order.reverse()
    row["seconds"] = {variant: statistics.median(each) for variant, each in times.items()}
    row["speedup"] = {
        variant: statistics.median(old / new for old, new in zip(baseline, each, strict=True))
        for variant, each in list(times.items())[1:]
    }


def line(row: Row) -> str:
    if "speedup" not in row:
        return f"| {row['case']} | | | FAILED |"
    baseline = next(iter(row["seconds"].values()))
    unit, scale = ("µs", 1e6) if baseline < 1e-3 else ("ms", 1e3)
    others = "; ".join(
        f"{variant} {row['seconds'][variant] * scale:.1f} {unit} ({speedup:.2f})"
        for variant, speedup in row["speedup"].items()
    )
    return f"| {row['case']} | {row['layers']} | {baseline * scale:.1f} {unit} | {others} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--filter", default="", metavar="REGEX", help="run the cases that match")
    parser.add_argument("--seconds", type=float, default=0.7, help="for each row of the table")
    gpu_jobs.add_options(parser, compiles=True)
    options = parser.parse_args()
    names = [name for name in CASES if re.search(options.filter, name)]
    if not names:
        parser.error(f"no case's name matches {options.filter!r}")
    results = {"machine": gpu_jobs.machine(options.device), "rows": []}
    tasks = [
        (name, each) for name in names if CASES[name].variants is COMPILED for each in COMPILED
    ]
    gpu_jobs.compile_ahead(partial(compile_model, options.device), tasks, options.jobs)
    if options.compile_only:
        return

    print("| Model | Norm layers | PyTorch | pynorm (speed-up) |\n|---|--:|--:|---|")
    with contextlib.suppress(KeyboardInterrupt):
        for name, row in gpu_jobs.one_by_one(partial(measure, options), names, options.device):
            results["rows"].append({"case": name, **row})
            print(line(results["rows"][-1]), flush=True)
            gpu_jobs.save(results, options.json)
    gpu_jobs.finish(results, len(names))


if __name__ == "__main__":
    main()
