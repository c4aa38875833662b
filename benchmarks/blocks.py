"""Times a norm with its neighbours under torch.compile: Inductor alone, and with pynorm.

    python benchmarks/blocks.py [--rounds 15] [--inference] [--filter REGEX]

Needs PyTorch and transformers. A step is a forward pass and all gradients. The variants are checked
against eager PyTorch, and then run in turns on the same tensors.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import report
import timing
import torch
from architectures import COMPILED, LAST, adaptive_layer_norm, disagreement
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class AddRMS(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.shapes = LlamaRMSNorm(shape[-1]), [shape, shape]

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        total = residual + x
        return self.norm(total), total


class AdaLN(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape[-1], elementwise_affine=False)
        self.shapes = [shape, (shape[0], 2 * shape[-1])]

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
        return (adaptive_layer_norm(self.norm, x, *condition.chunk(2, dim=1)),)


class GroupSiLU(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm, self.shapes = nn.GroupNorm(32, shape[1]), [shape]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (nn.functional.silu(self.norm(x)),)


class BatchAddReLU(nn.Module):
    def __init__(self, shape: tuple[int, ...], frozen: bool = False) -> None:
        super().__init__()
        self.norm, self.shapes = nn.BatchNorm2d(shape[1]).train(not frozen), [shape, shape]

    def forward(self, x: Tensor, identity: Tensor) -> tuple[Tensor, ...]:
        out = self.norm(x)
        out += identity
        return (out.relu_(),)


class Case(NamedTuple):
    block: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    channels_last: bool = False

    def __str__(self) -> str:
        shape = " × ".join(map(str, self.shape))
        return f"{self.block}, {shape}, {self.dtype}" + ", channels last" * self.channels_last


FROZEN = "frozen batch norm, add, ReLU"  # which is left to Inductor, and so not in the mean
BLOCKS: dict[str, Callable[[tuple[int, ...]], nn.Module]] = {
    "add, RMS": AddRMS,
    "AdaLN": AdaLN,
    "group norm, SiLU": GroupSiLU,
    "batch norm, add, ReLU": BatchAddReLU,
    FROZEN: partial(BatchAddReLU, frozen=True),
}
CASES = [
    Case("add, RMS", (4, 512, 1024)),
    Case("add, RMS", (1, 2048, 4096), "bfloat16"),
    Case("AdaLN", (8, 256, 1152)),
    Case("AdaLN", (2, 4096, 1152), "bfloat16"),
    Case("group norm, SiLU", (2, 320, 64, 64)),
    Case("group norm, SiLU", (1, 128, 256, 256), "bfloat16", channels_last=True),
    Case("batch norm, add, ReLU", (32, 512, 14, 14)),
    Case("batch norm, add, ReLU", (16, 256, 56, 56), "bfloat16", channels_last=True),
    Case(FROZEN, (8, 256, 56, 56), channels_last=True),
]


def measure(case: Case, training: bool, rounds: int) -> dict[str, float]:
    torch.compiler.reset()
    dtype = getattr(torch, case.dtype)
    layout = LAST if case.channels_last else torch.contiguous_format
    block = BLOCKS[case.block](case.shape).to(dtype)
    inputs = [torch.randn(each, dtype=dtype).to(memory_format=layout) for each in block.shapes]
    leaves = [each.requires_grad_() for each in (*inputs, *block.parameters())]
    gradients = [torch.randn_like(each) for each in block(*inputs)]

    def step(variant: nn.Module) -> tuple[Tensor, ...]:
        outputs = variant(*inputs)
        return outputs + torch.autograd.grad(outputs, leaves, gradients) if training else outputs

    with torch.set_grad_enabled(training):
        calls = {name: partial(step, make(block)) for name, make in COMPILED.items()}
        exact = step(block)
        for name, call in calls.items():
            # In bfloat16, eager PyTorch rounds each step, which also moves the ReLU's threshold.
            worst = max(map(disagreement, call(), exact))
            if not worst < (1e-3 if dtype is torch.float32 else 5e-2):
                raise SystemExit(f"{case}: {name} differs from eager PyTorch by {worst:.1e}")
        return timing.medians(calls, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--inference", action="store_true", help="time the forward pass alone")
    parser.add_argument("--filter", default="", metavar="REGEX", help="run the cases that match")
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.filter, str(case))]
    if not cases:
        parser.error(f"no case's name matches {options.filter!r}")
    timing.restart_with_memory_kept()
    torch.manual_seed(0)

    rows = {case: measure(case, not options.inference, options.rounds) for case in cases}
    baseline, *ours = COMPILED
    speedups = {
        name: {case: row[baseline] / row[name] for case, row in rows.items()} for name in ours
    }
    lines = [
        [str(case), f"{row[baseline] * 1e3:.2f}", *(f"{speedups[name][case]:.2f}" for name in ours)]
        for case, row in rows.items()
    ]
    machine = timing.machine()
    print(f"{machine['cpu']}, {machine['isa']}, {torch.get_num_threads()} threads, ", end="")
    print(f"PyTorch {torch.__version__}\n")
    print(report.markdown(["Block", f"{baseline}, ms", *(f"Speed-up: {n}" for n in ours)], lines))
    for name, ratios in speedups.items():
        if counted := [ratio for case, ratio in ratios.items() if case.block != FROZEN]:
            print(f"\n{name}: {geometric_mean(counted):.2f} as a geometric mean without", end=" ")
            print(f"frozen batch norm, and {min(ratios.values()):.2f} at worst")


if __name__ == "__main__":
    main()
