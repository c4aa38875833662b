"""What the PyTorch tests share: a table of calls, and ways to watch and compare them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pynorm.torch import functional as ours


@contextlib.contextmanager
def operators_run():
    """The names of the dispatched operators. Unlike a mode, the profiler changes no call's way."""
    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    names.update(event.name() for event in profile.kineto_results.events())


@contextlib.contextmanager
def on_kernels():
    """Fails if PyTorch computes a norm, with its operator or from elementary ones."""
    with operators_run() as names:
        yield
    theirs = {name for name in names if name.startswith("aten::")} - {"aten::normal_"}
    assert not {name for name in theirs if "norm" in name or "rsqrt" in name}


@dataclasses.dataclass
class Call:
    """Two functions of (x, weight, bias) that should agree. x is (4, 6, 5, 6) unless given."""

    ours: Callable
    theirs: Callable

    def arguments(self, dtype=torch.float64, shape=(4, 6, 5, 6), device="cpu", grad=True):
        sizes = (shape, (6,), (6,))
        return [torch.randn(s, dtype=dtype, device=device, requires_grad=grad) for s in sizes]


def _alike(call):
    return Call(functools.partial(call, ours), functools.partial(call, F))


def _running(x):
    mean = torch.linspace(-1, 1, 6, dtype=x.dtype, device=x.device)
    return mean, mean + 2


def _channels(function, x):
    return function(x.movedim(1, -1)).movedim(-1, 1)


def _mixed(y, total):
    return y + total.sin()


def _per_sample(x, parameter):
    """Of shape (N, 1, 1, 6), and cut from a wider array."""
    return (x[:, :1, :1].repeat(1, 1, 1, 2).sin() + parameter.repeat(2))[..., 3:9]


def _per_sample_and_channel(x, parameter):
    return x[..., :1, :1].sin() + parameter[:, None, None]


def _gate(x):
    return torch.cat([x, x.flip(0)], -1)[..., 6:]


CALLS = {
    "layer": _alike(lambda f, x, w, b: f.layer_norm(x, [6], w, b)),
    "rms": _alike(lambda f, x, w, b: f.rms_norm(x, [6], w, 1e-6)),
    "normalize": _alike(lambda f, x, w, b: f.normalize(x)),
    "group": _alike(lambda f, x, w, b: f.group_norm(x, 3, w, b)),
    "instance": _alike(lambda f, x, w, b: f.instance_norm(x, None, None, w, b)),
    "instance, tracking": _alike(lambda f, x, w, b: f.instance_norm(x, *_running(x), w, b)),
    "instance, frozen": _alike(lambda f, x, w, b: f.instance_norm(x, *_running(x), w, b, False)),
    "batch": _alike(lambda f, x, w, b: f.batch_norm(x, *_running(x), w, b, True)),
    "batch, frozen": _alike(lambda f, x, w, b: f.batch_norm(x, *_running(x), w, b)),
    "layer, axis": Call(
        lambda x, w, b: ours.layer_norm(x, [6], w, b, axis=1),
        lambda x, w, b: _channels(lambda x: F.layer_norm(x, [6], w, b), x),
    ),
    "rms, axis, offset": Call(
        lambda x, w, b: ours.rms_norm(x, [6], w, axis=1, weight_offset=1.0),
        lambda x, w, b: _channels(lambda x: F.rms_norm(x, [6], w + 1), x),
    ),
    "add layer": Call(
        lambda x, w, b: _mixed(*ours.add_layer_norm(x, x.flip(0), [6], w, b)),
        lambda x, w, b: _mixed(F.layer_norm(total := x + x.flip(0), [6], w, b), total),
    ),
    "add rms": Call(
        lambda x, w, b: _mixed(*ours.add_rms_norm(x, x.flip(0), [6], w)),
        lambda x, w, b: _mixed(F.rms_norm(total := x + x.flip(0), [6], w), total),
    ),
    "group, silu": Call(
        lambda x, w, b: ours.group_norm(x, 2, w, b, activation="silu"),
        lambda x, w, b: F.silu(F.group_norm(x, 2, w, b)),
    ),
    "instance, silu": Call(
        lambda x, w, b: ours.instance_norm(x, None, None, w, b, activation="silu"),
        lambda x, w, b: F.silu(F.instance_norm(x, None, None, w, b)),
    ),
    "batch, relu": Call(
        lambda x, w, b: ours.batch_norm(x, None, None, w, b, True, activation="relu"),
        lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True)),
    ),
}
FUSED_CALLS = {
    "layer, modulated": Call(
        lambda x, w, b: ours.layer_norm(
            x, [6], _per_sample(x, w), _per_sample(x, b), weight_offset=1
        ),
        lambda x, w, b: F.layer_norm(x, [6]) * (1 + _per_sample(x, w)) + _per_sample(x, b),
    ),
    "rms, weight per token, bias": Call(
        lambda x, w, b: ours.rms_norm(x, [6], x.cos() * w, bias=b),
        lambda x, w, b: F.rms_norm(x, [6]) * (x.cos() * w) + b,
    ),
    "rms, gate after": Call(
        lambda x, w, b: ours.gated_rms_norm(x, _gate(x), [6], w),
        lambda x, w, b: F.rms_norm(x, [6], w) * F.silu(_gate(x)),
    ),
    "rms, gate first": Call(
        lambda x, w, b: ours.gated_rms_norm(
            x, _gate(x), [6], w, activation="sigmoid", gate_first=True
        ),
        lambda x, w, b: F.rms_norm(x * _gate(x).sigmoid(), [6], w),
    ),
    "group, modulated, skip, gelu": Call(
        lambda x, w, b: ours.group_norm(
            x, 2, _per_sample_and_channel(x, w), b, weight_offset=1, skip=x.cos(), activation="gelu"
        ),
        lambda x, w, b: F.gelu(
            F.group_norm(x, 2) * (1 + _per_sample_and_channel(x, w)) + b[:, None, None] + x.cos()
        ),
    ),
    "instance, frozen, skip": Call(
        lambda x, w, b: ours.instance_norm(
            x, *_running(x), w, b, False, weight_offset=1, skip=x.cos()
        ),
        lambda x, w, b: F.instance_norm(x, *_running(x), w + 1, b, False) + x.cos(),
    ),
    "batch, skip, relu": Call(
        lambda x, w, b: ours.batch_norm(x, None, None, w, b, True, skip=x.cos(), activation="relu"),
        lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True) + x.cos()),
    ),
}
CALLS |= FUSED_CALLS


def cotangent(y):
    """The same values for every y of one shape."""
    steps = torch.arange(y.numel(), dtype=torch.float64, device=y.device)
    return steps.square().sin().reshape(y.shape).to(y.dtype)


def value_and_gradients(function, arguments, leaves=None):
    y = function(*arguments)
    leaves = arguments if leaves is None else leaves
    return [y, *torch.autograd.grad(y, leaves, cotangent(y), materialize_grads=True)]


def assert_near(found, exact, bound):
    """Lists of tensors, each within `bound` of its largest exact value."""
    for each, wanted in zip(found, exact, strict=True):
        scale = wanted.abs().max().item() if wanted.numel() else 0
        assert_close(each.to(wanted), wanted, rtol=0, atol=bound * scale)


def unaligned(tensor):
    """A copy at an odd address, like the tensors of some memory-mapped checkpoints."""
    memory = bytearray(tensor.nbytes + 1)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert copy.data_ptr() % 2
    return copy.copy_(tensor.detach())


def randomized(model):
    """Ones and zeros as parameters would hide a weight or a bias that is ignored."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


class Blocked(torch.autograd.Function):
    """Passes a value on, and no gradient back: not even zeros."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


class PassOperators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


def compiled(function, **options):
    """The function compiled in one piece, and the code of its graphs as they come."""
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs
