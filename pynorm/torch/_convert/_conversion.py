"""Converts a model's layers, and back, by assigning their `__class__`.

Each layer stays the same object, so its parameters, its hooks and all references to it survive.
"""

import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeVar

from torch import fx, jit, nn

from pynorm.torch import _private
from pynorm.torch._convert import _sequences
from pynorm.torch._convert._classes import can_change_forward, current_class, own_class, set_class
from pynorm.torch._convert._guards import Mismatch
from pynorm.torch._convert._kind import kind_of
from pynorm.torch._convert._look_alikes import LookAlike, look_alike_class, restored
from pynorm.torch._modules import _channel_layers, _feature_layers
from pynorm.torch._modules._layer import Layer
from pynorm.torch._modules._sync_batch_norm import SyncBatchNorm

_Model = TypeVar("_Model", bound=nn.Module)
_Excluded: TypeAlias = str | type[nn.Module] | nn.Module

_OURS: dict[type[nn.Module], type[Layer]] = {
    getattr(nn, name): ours
    for home in (_feature_layers, _channel_layers)
    for name, ours in vars(home).items()
    if "Norm" in name and hasattr(nn, name)
} | {nn.SyncBatchNorm: SyncBatchNorm}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_REPLACED = "its forward has been replaced on the instance"


def convert(
    model: _Model,
    *,
    sync_batch_norm: bool = False,
    process_group: Any = None,
    exclude: _Excluded | Iterable[_Excluded] = (),
) -> _Model:
    """Puts the model's norm layers on pynorm's kernels, in place, and returns the model.

    That is the layers of exactly a `torch.nn` norm class, and those of other classes whose
    forward is proved to be one of our operators. An `nn.Sequential` then runs such a layer and
    the activation after it as one call. With `sync_batch_norm`, batch norms
    synchronize over `process_group`, and each that cannot gets a warning. `exclude` holds
    qualified names, classes or modules, which are left with everything inside them.

    >>> import torch, pynorm.torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
    >>> type(pynorm.torch.convert(model)[1])
    <class 'pynorm.torch.LayerNorm'>
    """
    for stored in restored(model), _sequences.restored(model):
        if stored is not None:  # a pickle's call
            return stored  # type: ignore[return-value]
    check_model(model)
    if process_group is not None and not sync_batch_norm:
        raise ValueError("process_group was given, but is used only with sync_batch_norm=True")
    excluded = _excluded_layers(model, exclude)
    # Every layer is judged before any is changed, since a registered class may raise an error.
    named = [(name, each) for name, each in model.named_modules() if id(each) not in excluded]
    verdicts = [(name, layer, verdict_on(layer)) for name, layer in named]
    has_warned = False
    for name, layer, verdict in verdicts:
        if not isinstance(verdict, str):
            set_class(layer, verdict)
        if isinstance(layer, LookAlike):
            layer._pynorm_kind.layers[id(layer)] = layer
        if sync_batch_norm and (reason := _synchronize(layer, process_group)):
            reason = verdict if isinstance(verdict, str) else reason
            warnings.warn(
                f"{name or 'the model'} ({type(layer).__name__}) is not synchronized, so each rank "
                f"will use statistics of its own: {reason}",
                stacklevel=2,
            )
            has_warned = True
    for _, layer in named:
        fused = [each for _, *rest in _sequences.blocks_in(layer) for each in rest]
        if fused and excluded.isdisjoint(map(id, fused)) and can_change_forward(layer):
            set_class(layer, _sequences.fusing_class(own_class(layer)))
    if not has_warned and (left := _nothing_converted(verdicts)):
        warnings.warn(left, stacklevel=2)
    return model


def _nothing_converted(verdicts: list[tuple[str, nn.Module, Any]]) -> str | None:
    """A warning, if there are layers that are named as norms, and no layer was taken."""
    if not all(isinstance(verdict, str) for *_, verdict in verdicts):
        return None
    left = [each for each in verdicts if is_innermost_norm(each[1])]
    if not left:
        return None
    name, layer, reason = left[0]
    return (
        f"convert found {len(left)} norm layer{'s' * (len(left) > 1)} and could take none. "
        f"{name or 'The model'} ({type(layer).__name__}) is left because {reason}. "
        "pynorm.torch.explain(model) gives the reason for each"
    )


def is_innermost_norm(layer: nn.Module) -> bool:
    """By the names of its classes, and of those of the layers inside it."""
    names = lambda each: " ".join(base.__name__ for base in type(each).__mro__)  # noqa: E731
    return [each for each in layer.modules() if "norm" in names(each).lower()] == [layer]


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, and returns the model.

    A layer that uses an option of ours, such as `activation`, has no PyTorch twin, and stays.

    >>> import torch, pynorm.torch
    >>> type(pynorm.torch.revert(pynorm.torch.LayerNorm(4))) is torch.nn.LayerNorm
    True
    """
    check_model(model)
    for name, layer in model.named_modules():
        cls = current_class(layer)
        if cls is not own_class(layer):
            if isinstance(layer, LookAlike) and layer._pynorm_synchronizes:
                del layer.process_group
            set_class(layer, own_class(layer))
        elif isinstance(layer, Layer) and cls in _THEIRS and not layer._options_in_use():
            if not can_change_forward(layer):
                warnings.warn(f"{name or 'the model'} stays converted: {_REPLACED}", stacklevel=2)
                continue
            theirs = _THEIRS[cls]
            if isinstance(layer, SyncBatchNorm) and "_reverts_to" in vars(layer):
                theirs = getattr(nn, layer._reverts_to)
                del layer._reverts_to, layer.process_group
            for option in layer._options:
                vars(layer).pop(option, None)
            set_class(layer, theirs)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        held = getattr(model, "__dict__", {})
        parts = [name for name, each in held.items() if isinstance(each, nn.Module)]
        hint = f"; pass each module that it holds: {', '.join(parts)}" * bool(parts)
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def verdict_on(layer: nn.Module) -> type[nn.Module] | str:
    """The class that the layer has once it is converted, or why it is left."""
    cls = own_class(layer)
    if issubclass(cls, (Layer, LookAlike)):
        return cls
    if isinstance(layer, (jit.ScriptModule, fx.GraphModule)):
        return "it is a scripted or traced module"
    if not can_change_forward(layer):
        return _REPLACED
    if ours := _OURS.get(cls):
        for option in ours._options:
            if hasattr(layer, option):
                return f"its attribute {option!r} would be taken for pynorm's option"
        return ours
    try:
        return look_alike_class(kind_of(layer), getattr(layer, "_pynorm_synchronizes", False))
    except Mismatch as mismatch:
        return str(mismatch)


def _synchronize(layer: Any, process_group: Any) -> str | None:
    """Tells why not, if the layer is a batch norm that is left to itself."""
    cls = current_class(layer)
    variant = layer._pynorm_kind.survey(layer, True) if isinstance(layer, LookAlike) else None
    is_proved = variant is not None and variant.program is not None
    if is_proved and not variant.uses_the_batch:  # type: ignore[union-attr]
        return None
    if is_proved and not layer._pynorm_synchronizes:
        if hasattr(layer, "process_group"):
            return "its attribute 'process_group' would be taken for pynorm's"
        set_class(layer, look_alike_class(layer._pynorm_kind, synchronizes=True))
        layer.process_group = None
    elif cls in _THEIRS and issubclass(cls, _private.BatchNorm) and cls is not SyncBatchNorm:
        layer._reverts_to, layer.process_group = cls.__name__, None
        set_class(layer, SyncBatchNorm)
    elif not is_proved and not isinstance(layer, SyncBatchNorm):
        is_done = isinstance(layer, nn.SyncBatchNorm)
        is_done = is_done and process_group in (None, layer.process_group)
        tracks = "running_var" in dict(layer.named_buffers(recurse=False))
        is_like_one = tracks or isinstance(layer, _private.BatchNorm)
        if is_done or not is_like_one or isinstance(layer, _private.InstanceNorm):
            return None
        return "in training it is not known to be one of pynorm's batch norms"
    if process_group is not None:
        layer.process_group = process_group
    return None


def _excluded_layers(model: nn.Module, exclude: _Excluded | Iterable[_Excluded]) -> set[int]:
    named = dict(model.named_modules(remove_duplicate=False))
    roots: list[nn.Module] = []
    for item in [exclude] if isinstance(exclude, (str, type, nn.Module)) else exclude:
        if isinstance(item, type):
            roots += [each for each in named.values() if isinstance(each, item)]
        elif isinstance(item, nn.Module):
            roots.append(item)
        elif not isinstance(item, str):
            raise TypeError(f"exclude must hold names, classes or modules, got {item!r}")
        elif item in named:
            roots.append(named[item])
        else:
            raise ValueError(f"exclude names {item!r}, which is not in model.named_modules()")
    return {id(layer) for root in roots for layer in root.modules()}
