"""Norm classes with one random twist: converted, each does all that it did, and nothing else."""

import collections
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from pynorm.torch import convert, explain

from .support import cotangent

_WEIGHT, _RUNNING = "self.weight[:, None]", "self.running_mean, self.running_var"
NORMS = [  # of (N, 8, T)
    "x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * " + _WEIGHT,
    "(x - x.mean(1, True)) / (x.var(1, False, True) + eps).sqrt() * (1 + " + _WEIGHT + ")",
    "F.layer_norm(x.mT, (8,), self.weight, self.bias, eps).mT",
    "F.layer_norm(x, x.shape[-1:], eps=eps)",
    "self.act(F.group_norm(x, self.groups, self.weight, self.bias, eps))",
    "F.batch_norm(x, " + _RUNNING + ", self.weight, self.bias, self.training, momentum, eps)",
]
# Lines before the norm or after it, and one that runs between two calls.
Twist = collections.namedtuple("Twist", "before after later", defaults=["pass"] * 3)
TWISTS = [
    Twist(),
    # Buffers and counters.
    Twist(after="y = y * self.mask[:, None]"),
    Twist(after="y = y * self.mask.float()[:, None]", later="layer.mask.logical_not_()"),
    Twist("self.num_batches_tracked.add_(1)"),
    Twist("self.num_batches_tracked += 1"),
    Twist("self.num_batches_tracked.add_(1); eps = 1 / float(self.num_batches_tracked)"),
    Twist("self.num_batches_tracked.add_(1); eps = max(0.3, 1 / float(self.num_batches_tracked))"),
    Twist(after="self.running_var.mul_(0.5)"),
    Twist(after="self.running_mean.add_(x.detach().mean())"),
    # Side effects.
    Twist("self.calls += 1"),
    Twist("self.history.append(x.detach().sum())"),
    Twist("self.notes.append(x.dim())"),
    Twist("self.options['seen'] = True"),
    Twist("self.config.offset += 1"),
    Twist("LOG.append(1)"),
    Twist("global CALLS; CALLS += 1"),
    Twist("x.mul_(2)"),
    Twist("x = x.to(x.dtype); x += 1"),
    Twist("F.dropout(self.weight)"),
    Twist("torch.rand(1)"),
    Twist(after="y.requires_grad and y.register_hook(lambda gradient: -gradient)"),
    Twist("self.observer(x); eps = self.observer.level"),
    Twist("self.observer(x)", "y = y * self.observer.gain[:, None]"),
    # Branches.
    Twist(after="y = -y if random.random() < 0.3 else y"),
    Twist(after="y = -y if self.training else y"),
    Twist(after="y = -y if x.shape[0] == 2 else y"),
    Twist(after="y = -y if x.shape[0] == x.shape[2] else y"),
    Twist(after="y = -y if x.size(2) > 4 else y"),
    Twist(after="y = -y if x.abs().max() > 1 else y"),
    Twist(after="y = y if x.is_contiguous() else -y"),
    Twist(after="y = y if torch.is_grad_enabled() else -y"),
    Twist(after="y = y.squeeze(0)"),
    Twist("eps = eps if x.dtype == torch.float32 else 1.0"),
    Twist("eps = 1 / x.shape[0]"),
    # Other derivatives.
    Twist(after="y = Clip.apply(y)"),
    Twist("x = Clip.apply(x)"),
    Twist("x = x.detach()"),
    Twist(after="y = y + 0 * (x - x.detach())"),
    Twist(after="y = y.detach() + x - x.detach()"),
    # What changes later.
    Twist(later="layer.eps = 0.5"),
    Twist("momentum = 1 - self.decay", later="layer.decay = 0.25"),
    Twist("eps = self.eps if self.decay > 0.4 else 1.0", later="layer.decay = 0.25"),
    Twist(after="y = y * self.gain", later="layer.gain = 3.0"),
    Twist(after="y = y + self.config.offset", later="layer.config.offset = 2"),
    Twist(after="y = y * self.options['gain']", later="layer.options['gain'] = 2"),
    Twist(after="y = y * GAIN", later="GAIN = 2.0"),
    Twist(after="y = F.leaky_relu(y, self.decay)", later="layer.decay = 0.25"),
    Twist(after="y = y * getattr(self, 'boost', 1)", later="layer.boost = 2"),
    Twist(after="y = self.finish(y)", later="layer.finish = torch.sin"),
    Twist(after="y = self.finish(y)", later="Layer.finish = lambda self, y: -y"),
    Twist(after="y = self.finish(y)", later="Layer.finish.__defaults__ = (2,)"),
    Twist(after="y = self.act(y)", later="layer.act = nn.Softsign()"),
    Twist(after="y = self.act(y)", later="layer.act.register_forward_hook(lambda *a: -a[2])"),
    Twist(later="layer.groups = 4"),
    Twist(later="layer.weight = nn.Parameter(torch.arange(8.0).to(layer.weight))"),
    Twist(later="Layer.forward = (lambda f: lambda self, x: -f(self, x))(Layer.forward)"),
]
SOURCE = """
LOG, CALLS, GAIN = [], 0, 1.0

class Config:
    offset = 0

class Observer(nn.Module):
    level = 0.1

    def forward(self, x):
        self.level, self.gain = 2 * self.level, torch.rand(8, dtype=x.dtype)

class Layer(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(8, eps=1e-2)
        self.weight.data, self.bias.data = torch.arange(16.0).sin().view(2, 8).clone()
        self.register_buffer("mask", torch.arange(8) % 2 == 0)
        self.groups, self.calls, self.decay, self.gain, self.act = 2, 0, 0.5, 1.0, nn.SiLU()
        self.history, self.notes, self.options = collections.deque(), [], dict(gain=1)
        self.config, self.observer = Config(), Observer()

    def finish(self, y, gain=1):
        return y * gain

    def forward(self, x):
        eps, momentum = self.eps, self.momentum
        {before}
        y = {norm}
        {after}
        return y
"""


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, dy: dy.clamp(-0.1, 0.1))


def life(norm, twist, seed, prepare):
    """All that can be seen of a new class's layer over some calls, and the layer."""
    scope = {"torch": torch, "nn": nn, "F": F, "random": random, "collections": collections}
    exec(SOURCE.format(norm=norm, **twist._asdict()), scope := scope | {"Clip": Clip})
    random.seed(seed)
    torch.manual_seed(seed)
    layer, rng, seen = prepare(scope["Layer"]()), random.Random(seed), []
    for call in range(6):
        if call == 3:
            scope["layer"] = layer
            exec(twist.later, scope)
        dtype = rng.choice([torch.float32, torch.float32, torch.float64])
        shape = rng.choice([1, 2, 3]), 8, rng.choice([3, 7])
        leaf = (rng.choice([0.1, 2]) * torch.randn(shape, dtype=dtype)).requires_grad_()
        layer.to(dtype).train(rng.random() < 0.7)
        with torch.set_grad_enabled(rng.random() < 0.7):
            y = layer(x := leaf.mT.contiguous().mT if rng.random() < 0.3 else leaf.clone())
        leaves = [leaf, *layer.parameters()]
        if y.requires_grad:
            leaves = torch.autograd.grad(y, leaves, cotangent(y), materialize_grads=True)
        plain = [layer.calls, layer.notes, layer.options, layer.config.offset, len(layer.history)]
        plain += [scope["LOG"], scope["CALLS"], random.random(), torch.rand(()).item()]
        plain += [y.dtype, y.requires_grad, y.shape]
        tensors = [each.detach().clone() for each in (y, x, *leaves, *layer.buffers())]
        seen.append((tensors, copy.deepcopy(plain)))
    return seen, layer


def check(norm, twist, seed):
    found, exact = (life(norm, twist, seed, each)[0] for each in (convert, lambda layer: layer))
    for (our_tensors, our_values), (tensors, values) in zip(found, exact, strict=True):
        assert our_values == values, norm
        assert_close(our_tensors, tensors, rtol=1e-4, atol=1e-4, msg=f"{norm}: {{}}".format)


@pytest.mark.parametrize("seed", range(len(TWISTS)), ids=lambda i: "; ".join(TWISTS[i]))
def test_a_twisted_class_gives_the_same_results_gradients_and_state(seed):
    check(random.Random(seed).choice(NORMS), TWISTS[seed], seed)


@pytest.mark.parametrize("norm", NORMS)
def test_without_a_twist_each_reaches_the_kernels(norm):
    _, layer = life(norm, Twist(), 0, convert)
    assert explain(layer.float(), torch.randn(3, 8, 4))[0].kernel_calls == 1
