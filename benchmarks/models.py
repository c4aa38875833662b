"""Times real models before and after pynorm.torch.convert: inside their norm layers, and in all.

    python benchmarks/models.py [--seconds 8] [--device cpu] [CASE ...]

Needs PyTorch and transformers, and downloads the pretrained models on first use (1.2 GB). The two
models share their parameters and run in turns. Each figure is a median over the turns, and each
speed-up the median of the turns' ratios.
"""

import argparse
import copy
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import pynorm.torch
from pynorm.torch import functional


class Contest(NamedTuple):
    before: nn.Module
    after: nn.Module
    norm_layers: list[str]
    inputs: dict[str, Tensor]


def twin(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def converted(model: nn.Module, **inputs: Tensor) -> Contest:
    after = pynorm.torch.convert(twin(model))
    return Contest(model, after, [layer.name for layer in pynorm.torch.explain(after)], inputs)


def resnet(layout: torch.memory_format) -> Contest:
    model = transformers.AutoModel.from_pretrained("microsoft/resnet-50").to(memory_format=layout)
    return converted(model, pixel_values=torch.randn(4, 3, 224, 224).to(memory_format=layout))


def language_model(name: str, tokens: int) -> Contest:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
    return converted(model, **{name: torch.randint(1000, (1, tokens)) for name in names})


def convolution_block(fused: bool) -> Contest:
    """Twice GroupNorm, SiLU and a convolution, as in a diffusion model's decoder."""
    layers: list[nn.Module] = []
    for _ in range(2):
        layers += nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU()), nn.Conv2d(128, 128, 3, padding=1)
    block, x = nn.Sequential(*layers), torch.randn(2, 128, 64, 64, requires_grad=True)
    if not fused:
        return converted(block, input=x)
    after = twin(block)
    for name in "0", "2":
        after.set_submodule(name, pynorm.torch.GroupNorm(32, 128, activation="silu"))
    return Contest(block, after, ["0", "2"], {"input": x})


CASES: dict[str, Callable[[], Contest]] = {
    "resnet-50": partial(resnet, torch.contiguous_format),
    "resnet-50-channels-last": partial(resnet, torch.channels_last),
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct", 256),
    "t5-small": partial(language_model, "google-t5/t5-small", 256),
    "gpt2": partial(language_model, "openai-community/gpt2", 256),
    "group-norm-block": partial(convolution_block, fused=False),
    "group-norm-block-fused": partial(convolution_block, fused=True),
}


class Stopwatch:
    """Adds up the time inside some layers, forward and backward."""

    def __init__(self, model: nn.Module, names: list[str], device: torch.device) -> None:
        self.seconds, self.device = 0.0, device
        for layer in map(model.get_submodule, names):
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _start(self, *_: Any) -> None:
        self.seconds -= self.now()

    def _stop(self, *_: Any) -> None:
        self.seconds += self.now()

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


def output(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    result = model(**inputs)
    return getattr(result, "last_hidden_state", result)


def turn(
    model: nn.Module, watch: Stopwatch, inputs: dict[str, Tensor], training: bool
) -> tuple[float, float]:
    """Seconds inside norm layers and in all, for a forward pass and any backward one."""
    model.train(training).zero_grad()
    watch.seconds, start = 0.0, watch.now()
    with torch.set_grad_enabled(training):
        y = output(model, inputs)
    if training:
        y.square().mean().backward()
    return watch.seconds, watch.now() - start


def summary(before: tuple[float, ...], after: tuple[float, ...]) -> str:
    ratio = statistics.median(old / new for old, new in zip(before, after, strict=True))
    old, new = (1e3 * statistics.median(times) for times in (before, after))
    return f"{old:.1f} → {new:.1f} | {ratio:.2f}"


def report(name: str, contest: Contest, device: torch.device, seconds: float) -> None:
    models = [model.to(device).eval() for model in (contest.before, contest.after)]
    inputs = {key: value.to(device) for key, value in contest.inputs.items()}
    with torch.no_grad():
        exact, found = (output(model, inputs) for model in models)
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4 * exact.abs().max().item())

    watches = [Stopwatch(model, contest.norm_layers, device) for model in models]
    for training in False, True:
        contenders = [
            partial(turn, *pair, inputs, training) for pair in zip(models, watches, strict=True)
        ]
        for contender in contenders:
            contender()
        times: tuple[list[tuple[float, float]], ...] = ([], [])
        deadline = time.perf_counter() + seconds
        while len(times[0]) < 3 or time.perf_counter() < deadline:
            for which in (0, 1) if len(times[0]) % 2 else (1, 0):
                times[which].append(contenders[which]())
        (norms_before, all_before), (norms_after, all_after) = (
            zip(*each, strict=True) for each in times
        )
        print(
            f"| {name} | {'training' if training else 'inference'} | {len(all_before)} "
            f"| {summary(norms_before, norms_after)} | {summary(all_before, all_after)} |",
            flush=True,
        )


def report_one_row(device: torch.device) -> None:
    x, weight, bias = (torch.randn(shape, device=device) for shape in [(1, 4096), 4096, 4096])
    functions = nn.functional.layer_norm, functional.layer_norm
    calls = [partial(function, x, (4096,), weight, bias) for function in functions]
    with torch.no_grad():
        turns = [[timeit.timeit(call, number=1000) * 1e3 for call in calls] for _ in range(51)]
    before, after = map(statistics.median, zip(*turns, strict=True))
    print(f"layer_norm of (1, 4096): {before:.2f} → {after:.2f} µs a call\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=8, help="for each row of the table")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {pynorm.info()['isa']}")
    report_one_row(options.device)
    print("| Model | Mode | Turns | In norm layers, ms | Speed-up | In all, ms | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in options.cases or CASES:
        report(name, CASES[name](), options.device, options.seconds)


if __name__ == "__main__":
    main()
