"""One of two ranks: `python -m pytorch.training_rank RANK FOLDER DEVICE` saves what it computed."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pynorm.distributed
import pynorm.torch

from .support import operators_run, randomized

STEPS = 5
SHARES = {"uneven": (1, 3), "one each": (1, 1), "none": (0, 4)}
WAYS = ["kernels", "compiled", "subclass", "second derivative"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(
            *_convolution(width, width), nn.ReLU(), *_convolution(width, width)
        )

    def forward(self, x):
        return torch.relu(x + self.branch(x))


class Marked(torch.Tensor):
    pass


def _convolution(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)


def small_resnet():
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*_convolution(3, 8), nn.ReLU(), Block(8), Block(8), *head).double()


def train(model, rows, device="cpu"):
    """Some steps on these rows of each batch of eight."""
    data = torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS):
        images = torch.randn(8, 3, 6, 6, generator=data, dtype=torch.float64)[rows].to(device)
        labels = torch.randint(5, [8], generator=data)[rows].to(device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def single_layer():
    torch.manual_seed(2)
    return randomized(nn.BatchNorm1d(3)).double()


def layer_step(layer, total, rows, way, device="cpu"):
    """Results with a row per sample, shares of the parameters' gradients, and the buffers."""
    x = torch.arange(total * 3.0, dtype=torch.float64).square().sin().view(total, 3)
    x = x[rows].to(device).requires_grad_()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if way == "compiled" else layer
    y = call(x.as_subclass(Marked) if way == "subclass" else x).as_subclass(torch.Tensor)
    loss = y.sin().sum()
    if way == "second derivative":
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    dx, *shares = torch.autograd.grad(loss, [x, *layer.parameters()])
    return [y.detach(), dx], shares, list(layer.buffers())


def synchronized(model, device, **options):
    return pynorm.torch.convert(model.to(device), sync_batch_norm=True, **options)


def error_of(function):
    try:
        function()
    except (ValueError, pynorm.distributed.CommunicatorError) as error:
        return repr(error)
    return None


def work(rank, device):
    results = {}
    model = synchronized(small_resnet(), device)
    with operators_run() as results["operators"]:
        train(DistributedDataParallel(model), slice(4 * rank, 4 * rank + 4), device)
    results["resnet"] = model.state_dict()

    for name, shares in SHARES.items():
        rows = slice(sum(shares[:rank]), sum(shares[: rank + 1]))
        for way in WAYS:
            layer = synchronized(single_layer(), device)
            results[name, way] = layer_step(layer, sum(shares), rows, way, device)

    own_group = [dist.new_group([each]) for each in range(2)][rank]
    layer = synchronized(single_layer(), device, process_group=own_group)
    results["alone"] = layer_step(layer, 4 + rank, slice(None), "kernels", device)
    if rank == 0:  # would wait for rank 1 if it communicated
        layer = synchronized(single_layer(), device).eval()
        results["evaluation"] = layer_step(layer, 4, slice(None), "kernels", device)

    if device == "cpu":  # a GPU reports these later
        layer = pynorm.torch.SyncBatchNorm(3)
        results["one value"] = error_of(lambda: layer(torch.ones(rank, 3)))
        layer = pynorm.torch.SyncBatchNorm(3 + rank)
        results["other layers"] = error_of(lambda: layer(torch.ones(2, 3 + rank)))
    return results


def main(rank, folder, device):
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        init_method=(folder / "meeting").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=120),
    )
    torch.save(work(rank, device), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
