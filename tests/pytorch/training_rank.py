"""One of two ranks: `python -m pytorch.training_rank RANK FOLDER DEVICE` saves what it computed."""

import contextlib
import datetime
import functools
import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.parallel import DistributedDataParallel

import pynorm.distributed
import pynorm.torch

from .support import Blocked, PassOperators, operators_run, randomized

STEPS = 5
GATHERED = pynorm.distributed.TorchCommunicator._gathered
SHARES = {"uneven": (1, 3), "one each": (1, 1), "none": (0, 4)}
WAYS = ["kernels", "compiled", "subclass", "second derivative"]
HIGHER = ["third derivative", "forward over reverse", "batched tangents"]
# Ways that one rank takes while the other is on the kernels.
LONE_WAYS = ["compiled", "subclass", "negated", "mode", "create_graph"]
MASKED_WAYS = [*WAYS, "negated", "empty", "recomputed", "forward over reverse"]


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


def recomputed_step(rank, device, context):
    """The gradients, how often the ranks met, and whether the stem's result was kept."""
    model, results = synchronized(small_resnet(), device), []
    model[3].register_forward_pre_hook(lambda _, inputs: results.append(inputs[0]))
    images = torch.randn(2 + rank, 3, 6, 6, dtype=torch.float64).to(device)
    parallel, communicator = DistributedDataParallel(model), pynorm.distributed.TorchCommunicator
    with mock.patch.object(communicator, "_gathered", autospec=True) as meetings:
        meetings.side_effect = GATHERED
        with context():
            loss = parallel(images).sin().sum()
        memory = weakref.ref(results.pop().untyped_storage())
        is_kept = memory() is not None
        loss.backward()
    gradients = [each.grad for each in model.parameters()]
    return (gradients, model.state_dict(), meetings.call_count), is_kept


def single_layer():
    torch.manual_seed(2)
    return randomized(nn.BatchNorm1d(3)).double()


def forward(layer, x, way):
    if way == "compiled":
        return torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    if way == "subclass":
        return layer(x.as_subclass(Marked)).as_subclass(torch.Tensor)
    return layer(torch._neg_view(-x) if way == "negated" else x)


def layer_step(layer, total, rows, way, device="cpu"):
    """Results with a row per sample, shares of the parameters' gradients, and the buffers."""
    x = torch.arange(total * 3.0, dtype=torch.float64).square().sin().view(total, 3)
    x = x[rows].to(device).requires_grad_()
    with PassOperators() if way == "mode" else contextlib.nullcontext():
        loss = (y := forward(layer, x, way)).sin().sum()
        if way == "second derivative":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        leaves = [x, *layer.parameters()]
        gradients = torch.autograd.grad(loss, leaves, create_graph=way == "create_graph")
    dx, *shares = (each.detach() for each in gradients)
    return [y.detach(), dx], shares, list(layer.buffers())


def skip_step(layer, rows, way, device="cpu"):
    """As `layer_step`, at the end of a residual block. The layer has no activation yet."""
    x, skip = torch.arange(24.0, dtype=torch.float64).square().sin().view(2, 4, 3)[:, rows]
    x, skip = (each.clone().to(device).requires_grad_() for each in (x, skip))
    if isinstance(layer, pynorm.torch.SyncBatchNorm):
        layer.activation = "silu"
        y = forward(functools.partial(layer, skip=skip), x, way)
    else:
        y = nn.functional.silu(layer(x) + skip)
    loss = y.sin().sum()
    if way == "second derivative":
        loss = sum(
            g.square().sum() for g in torch.autograd.grad(loss, [x, skip], create_graph=True)
        )
    dx, dskip, *shares = torch.autograd.grad(loss, [x, skip, *layer.parameters()])
    return [y.detach(), dx, dskip], shares, list(layer.buffers())


def higher_derivative(layer, rows, way, device="cpu"):
    """A row per sample. The layer has no running statistics, which torch.func could not move."""
    x = torch.arange(12.0, dtype=torch.float64).square().sin().view(4, 3)[rows].to(device)
    layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    if way == "forward over reverse":
        return torch.func.jvp(torch.func.grad(lambda x: layer(x).sin().sum()), (x,), (x.cos(),))[1]
    if way == "batched tangents":
        slope = torch.func.grad(lambda x: layer(x).sin().sum())
        along = torch.func.vmap(lambda v: torch.func.jvp(slope, (x,), (v,))[1], out_dims=1)
        return along(torch.stack([x.cos(), x.exp()]))
    found = layer(x.requires_grad_())
    for _ in range(3):
        (found,) = torch.autograd.grad(found.sin().sum(), x, create_graph=True)
    return found


def masked_step(layer, rank, way, device="cpu"):
    """As `layer_step`. Rank 0 has no value in one channel, and with "empty" in any."""
    x = torch.arange(18.0, dtype=torch.float64).square().sin().view(6, 3)
    where = torch.arange(18).view(6, 3) % 4 > 0
    where[:2, 1], where[:5, 2] = False, False  # which leaves the last channel one value
    where[:2] &= way != "empty"
    rows = {0: slice(2), 1: slice(2, 6), None: slice(6)}[rank]
    x, where = x.where(where, torch.nan)[rows].to(device).requires_grad_(), where[rows].to(device)
    if way == "forward over reverse":
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        slope = torch.func.grad(lambda x: layer(x, where=where).sin().sum())
        return [e.detach() for e in torch.func.jvp(slope, (x,), (x.cos(),))], [], []
    with pynorm.torch.recompute() if way == "recomputed" else contextlib.nullcontext():
        y = forward(functools.partial(layer, where=where), x, way if rank == 0 else "kernels")
        loss = (y * layer.weight).sin().sum()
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


def operators_in_graphs(layer, device):
    """Ours in a compiled step, and whether the compiler would keep each out of CUDA graphs."""
    found = {}

    def record(graph, _):
        for node in graph.graph.nodes:
            if str(node.target).startswith("pynorm."):
                found[str(node.target)] = torch.Tag.cudagraph_unsafe in node.target.tags
        return make_boxed_func(graph)

    model = nn.Sequential(layer, pynorm.torch.LayerNorm(3, device=device, dtype=torch.float64))
    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    x = torch.randn(2, 3, device=device, dtype=torch.float64)
    with mock.patch("pynorm.torch._routes._cost.why_traced", lambda *_: None):
        torch.compile(model, backend=backend, fullgraph=True)(x).sum().backward()
    return found


def absent_gradient_step(layer, rank, device):
    """dx, where only the samples of rank 1 reach the loss. Without a rank, of all four."""
    x = torch.arange(12.0, dtype=torch.float64, device=device).square().sin().view(4, 3)
    x = (x if rank is None else x[2 * rank : 2 * rank + 2]).requires_grad_()
    y = layer(x)
    loss = (Blocked.apply(y) if rank == 0 else y[-2:].sin()).sum()
    return torch.autograd.grad(loss, x)[0]


def work(rank, device):
    results = {}
    model = synchronized(small_resnet(), device)
    with operators_run() as results["operators"]:
        train(DistributedDataParallel(model), slice(4 * rank, 4 * rank + 4), device)
    results["resnet"] = model.state_dict()
    contexts = contextlib.nullcontext, pynorm.torch.recompute
    results["recomputed"] = [recomputed_step(rank, device, each) for each in contexts]

    for name, shares in SHARES.items():
        rows = slice(sum(shares[:rank]), sum(shares[: rank + 1]))
        for way in WAYS:
            layer = synchronized(single_layer(), device)
            results[name, way] = layer_step(layer, sum(shares), rows, way, device)

    for way in WAYS:
        layer, rows = synchronized(single_layer(), device), slice(1) if rank == 0 else slice(1, 4)
        results["skip", way] = skip_step(layer, rows, way, device)

    for way in HIGHER:
        layer, rows = synchronized(single_layer(), device), slice(1) if rank == 0 else slice(1, 4)
        results[way] = higher_derivative(layer, rows, way, device).detach()

    for way in LONE_WAYS:
        layer, rows = synchronized(single_layer(), device), slice(1) if rank == 0 else slice(1, 4)
        results["lone", way] = layer_step(layer, 4, rows, way if rank == 0 else "kernels", device)
    for way in MASKED_WAYS:
        results["masked", way] = masked_step(
            synchronized(single_layer(), device), rank, way, device
        )
    results["graph operators"] = operators_in_graphs(synchronized(single_layer(), device), device)
    results["absent gradient"] = absent_gradient_step(
        synchronized(single_layer(), device), rank, device
    )

    own_group = [dist.new_group([each]) for each in range(2)][rank]
    layer = synchronized(single_layer(), device, process_group=own_group)
    results["alone"] = layer_step(layer, 4 + rank, slice(None), "kernels", device)
    if rank == 0:  # would wait for rank 1 if it communicated
        layer = synchronized(single_layer(), device).eval()
        results["evaluation"] = layer_step(layer, 4, slice(None), "kernels", device)

    if device == "cpu":  # a GPU reports these later
        layer = pynorm.torch.SyncBatchNorm(3)
        results["one value"] = error_of(lambda: layer(torch.ones(rank, 3)))
        results["one mask"] = error_of(lambda: layer(torch.ones(2, 3), where=rank > 0 or None))
        results["other layers"] = []
        for way in "kernels", "subclass", "mode":
            layer, x = pynorm.torch.SyncBatchNorm(3 + rank), torch.ones(2, 3 + rank)
            with PassOperators() if way == "mode" else contextlib.nullcontext():
                error = error_of(functools.partial(forward, layer, x, way if rank else "kernels"))
            results["other layers"].append((error, layer.state_dict()))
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
