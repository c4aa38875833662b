"""Trains a small 3D U-Net with PyTorch's layers and with pynorm's, and prints time and memory.

    python examples/train_unet.py [--side 48] [--steps 8] [--device cuda] [--bfloat16]

It learns to find bright balls in noisy volumes. Needs PyTorch alone.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pynorm.torch

LAST = torch.channels_last_3d


def stage(before: int, after: int, stride: int = 1) -> nn.Sequential:
    """Twice nnU-Net's convolution, instance norm and leaky ReLU."""
    layers: list[nn.Module] = []
    for inputs, step in (before, stride), (after, 1):
        layers += [nn.Conv3d(inputs, after, 3, step, 1), nn.InstanceNorm3d(after, affine=True)]
        layers += [nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.stem, self.head = stage(1, widths[0]), nn.Conv3d(widths[0], 1, 1)
        self.down = nn.ModuleList(stage(narrow, wide, 2) for narrow, wide in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in pairs)
        self.merge = nn.ModuleList(stage(2 * narrow, narrow) for narrow, _ in pairs)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return self.head(x)


def balls(side: int) -> tuple[Tensor, Tensor]:
    """Two noisy volumes, and where their balls are."""
    grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, side)] * 3, indexing="ij"))
    inside = ((grid - torch.rand(2, 3, 1, 1, 1)).norm(dim=1, keepdim=True) < 0.4).float()
    return (inside + torch.randn_like(inside)).to(memory_format=LAST), inside


def peak_mib(call: Callable[[], object], device: str) -> float:
    """The most that it takes from PyTorch's allocator."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")) / 2**20


def train(label: str, model: nn.Module, context: Callable, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses, seconds = [], []

    def step() -> None:
        volumes, inside = (each.to(options.device) for each in balls(options.side))
        start = time.perf_counter()
        with torch.autocast(options.device, torch.bfloat16, options.bfloat16), context():
            loss = F.binary_cross_entropy_with_logits(model(volumes), inside)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for a GPU
        seconds.append(time.perf_counter() - start)

    for _ in range(options.steps):
        step()
    milliseconds, peak = 1e3 * statistics.median(seconds), peak_mib(step, options.device)
    print(
        f"{label:24} {milliseconds:6.0f} ms a step, {peak:6.1f} MiB at the peak, "
        f"loss {losses[0]:.4f} → {losses[-1]:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=48, help="of a volume; a multiple of 4")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="slow on a CPU that lacks it")
    options = parser.parse_args()
    if options.side < 8 or options.side % 4 or options.steps < 1:
        parser.error("--side must be a multiple of 4 from 8 up, and --steps 1 or more")

    torch.manual_seed(0)
    model = UNet().to(options.device, memory_format=LAST)
    converted = pynorm.torch.convert(copy.deepcopy(model))
    train("PyTorch", model, contextlib.nullcontext, options)
    train("convert", copy.deepcopy(converted), contextlib.nullcontext, options)
    train("convert and recompute", converted, pynorm.torch.recompute, options)


if __name__ == "__main__":
    main()
