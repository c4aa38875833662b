"""Every name of PyTorch's that we use and that it does not publish.

A release may drop any of them. Each then has a stand-in with which calls stay right, if slower:
it says that a mode, a transform or a hook may be there, or that a graph has nothing to fuse.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])


@functools.cache
def _find(path: str) -> Any:
    """The object at "module:attribute"; None if it has gone."""
    module, _, names = path.partition(":")
    try:
        return functools.reduce(getattr, names.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _maybe(*_: Any) -> bool:
    return True


def constant_in_graphs(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, less the seconds it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Modes and transforms

_has_functorch = _find("torch._C:_are_functorch_transforms_active") or _maybe
_has_dispatch_mode = _find("torch._C:_len_torch_dispatch_stack") or _maybe
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled") or _maybe
_is_jit_tracing = _find("torch._C:_is_tracing") or torch.jit.is_tracing  # type: ignore[attr-defined]
_knows_dual_level = _find("torch.autograd.forward_ad:_current_level") is not None


def is_undisturbed() -> bool:
    """The usual case, in one frame: no compiler, transform, tracer or mode of any kind."""
    return _knows_dual_level and not (
        is_dynamo_compiling()
        or _has_functorch()
        or forward_ad._current_level >= 0
        or _has_dispatch_mode()
        or _is_jit_tracing()
        or _has_function_mode()
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode derivatives are active; kernels would give them zeros."""
    return is_under_functorch() or not _knows_dual_level or forward_ad._current_level >= 0


def is_differentiated() -> bool:
    """Whether what runs now may be asked for its derivative."""
    return torch.is_grad_enabled() or is_transformed()


@constant_in_graphs  # or the call would stay in the graph, and keep it out of the compiler's cache
def is_under_functorch() -> bool:
    return _has_functorch()


_transforms = _find("torch._C:_functorch.get_interpreter_stack")
_set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")


def takes_functions() -> bool:
    """Whether all active transforms follow the rules of an autograd function, in eager mode."""
    if is_dynamo_compiling() or not (_transforms and _set_forward_mode):
        return False
    return all(each.key().name in ("Grad", "Jvp", "Vmap") for each in _transforms() or ())


@contextlib.contextmanager
def outer_forward_mode(saved: Any) -> Any:
    """For a function's `jvp`, whose steps an outer jvp would otherwise take to be constants.

    It gives the saved tensors without the tangents that are being served.
    """
    with _set_forward_mode(True):
        yield [forward_ad.unpack_dual(each).primal for each in saved]


def is_watched() -> bool:
    """Whether a tracer or a mode expects to see every operation, and would miss a kernel."""
    modes = _find("torch.overrides:_get_current_function_mode_stack")
    harmless = _find("torch.utils._device:DeviceContext")  # what torch.set_default_device leaves
    if _has_dispatch_mode() or _is_jit_tracing():
        return True
    return _has_function_mode() and not (
        modes and all(type(e) is harmless or hasattr(e, "leaves_norms_alone") for e in modes())
    )


def is_recorded() -> bool:
    """Whether the watcher is a tracer, whose program should not need pynorm."""
    early = _find("torch._ops:_len_torch_dispatch_stack_pre_dispatch") or _maybe
    tracers = _find("torch._C:_TorchDispatchModeKey.__members__")
    mode_of = _find("torch._C:_get_dispatch_mode") or _maybe
    if _is_jit_tracing() or early() or not tracers:
        return True
    return any(mode_of(key) is not None for key in tracers.values())


# Tensors and autograd

has_storage = _find("torch._C:_has_storage") or (lambda _: False)
is_implicitly_zero = _find("torch:Tensor._is_zerotensor") or _maybe
without_subclasses = _find("torch._C:DisableTorchFunctionSubclass") or contextlib.nullcontext
without_function_modes = _find("torch._C:DisableTorchFunction") or contextlib.nullcontext
# How checkpointing leaves a layer once it has run again.
StopRecomputation = _find("torch.utils.checkpoint:_StopRecomputationError") or ()
UNKNOWN_HOOKS = (None, None)
# Given True: the pack and unpack hooks that are in force, or None.
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
if not (saved_tensor_hooks and _find("torch:Tensor._version") and _find("torch:Tensor._base")):
    saved_tensor_hooks = lambda _: UNKNOWN_HOOKS  # noqa: E731


def version(tensor: torch.Tensor) -> int:
    """How often it has changed in place. recompute() is idle where that cannot be read."""
    return tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that has its version, and none of its memory."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


def base(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_widened_by_cuda_autocast(operator: str) -> bool:
    has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key") or _maybe
    return has_kernel(f"aten::{operator}", "AutocastCUDA")


def process_group(name: str) -> Any:
    resolve = _find("torch.distributed.distributed_c10d:_resolve_process_group")
    return resolve and resolve(name)


# Modules

if TYPE_CHECKING:
    BatchNorm = nn.modules.batchnorm._BatchNorm
    InstanceNorm = nn.modules.instancenorm._InstanceNorm
else:
    BatchNorm, InstanceNorm = nn.BatchNorm1d.__base__, nn.InstanceNorm1d.__base__

HOMES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
IDLE_HOOK = -1  # the number of one of ours; PyTorch numbers hooks from 0
_has_any_global_hook = _find("torch.nn.modules.module:_has_any_global_hook") or _maybe


def parameters(layer: Any, first: str = "weight", second: str = "bias") -> tuple[Any, Any]:
    """As attributes, they would take a fifth of a small call to find."""
    found = getattr(layer, "_parameters", ())
    if first in found and second in found:
        return found[first], found[second]  # type: ignore[call-overload]
    return getattr(layer, first), getattr(layer, second)


def running_statistics(layer: Any, x: torch.Tensor) -> tuple[Any, Any]:
    """Of a batch or instance norm, once it has checked x's number of axes."""
    getattr(layer, "_check_input_dim", _maybe)(x)
    found: Any = getattr(layer, "_buffers", ())
    if "running_mean" in found and "running_var" in found:
        return found["running_mean"], found["running_var"]
    return layer.running_mean, layer.running_var


def batch_counter(layer: Any) -> Any:
    found: Any = getattr(layer, "_buffers", ())
    if "num_batches_tracked" in found:
        return found["num_batches_tracked"]
    return layer.num_batches_tracked


def pre_hooks(state: dict[str, Any]) -> dict[int, Any]:
    """In a layer's attributes."""
    return state.get("_forward_pre_hooks", {})


def is_unobserved(*layers: nn.Module) -> bool:
    """Whether a call of each is a call of its class's forward, and nothing else."""
    for layer in layers:
        state = layer.__dict__  # a module's attributes are slow to read
        for name in _HOOKS:
            hooks = state.get(name, (None,))
            if hooks and (len(hooks) > 1 or IDLE_HOOK not in hooks):
                return False
        if "forward" in state or type(layer).__call__ is not nn.Module.__call__:
            return False
    return not _has_any_global_hook()


# Graphs. These are looked up at their first use, as they import parts of the compiler.

assertion = _find("torch:_assert")  # which timm's layers call
pad = _find("torch._C:_nn.pad")  # what F.pad is in Dynamo's graph
FAKE_TENSOR_LOG = "torch._subclasses.fake_tensor"


def is_fake(value: object) -> bool:
    return type(value) is _find("torch._subclasses:FakeTensor")


def new_fakes() -> Any:
    """A context in which new tensors are fake; None if there is none to be had."""
    mode = _find("torch._subclasses:FakeTensorMode")
    return mode and mode()


@contextlib.contextmanager
def faking(model: Any) -> Any:
    """A context for operations on a graph's example values, which keeps their sizes symbolic."""
    dispatcher = _find("torch._dispatch.python:enable_python_dispatcher") or contextlib.nullcontext
    with getattr(model, "fake_mode", contextlib.nullcontext()), dispatcher():
        yield


def hint(value: Any) -> Any:
    """What a symbolic number was when it was traced; None if that is not known. Adds no guard."""
    return value if type(value) in (int, float) else getattr(value.node, "hint", None)


def harmless_calls() -> list[Any]:
    """Those without a value in Dynamo's graph that neither write nor change the grad mode."""
    paths = ["torch.amp:_enter_autocast", "torch.amp:_exit_autocast", "torch:_check"]
    return [_find(each) for each in (*paths, "torch:ops.aten._assert_scalar.default")]


def regions() -> list[Any]:
    """The calls whose first argument is a graph that runs as it stands."""
    checkpoint = _find("torch._higher_order_ops.wrap:tag_activation_checkpoint")
    return [checkpoint, _find("torch._higher_order_ops.invoke_subgraph:invoke_subgraph")]


def inductor(module: Any, inputs: Any, mode: str | None, options: dict[str, Any]) -> Any:
    """The graph as Inductor compiles it."""
    compile_graph = _find("torch._inductor:compile")
    options_of = _find("torch._inductor:list_mode_options")
    if compile_graph is None or options_of is None:
        return module
    return compile_graph(module, inputs, options_of(mode or "default") | options)
