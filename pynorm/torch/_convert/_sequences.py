"""An `nn.Sequential` that runs a norm and the activation after it as one call.

The container does this, and no layer knows of it: tools read a layer's attributes and skip its
forward, and a layer may be used elsewhere too. Each call looks at the layers as they are then.
"""

import abc
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pynorm.torch import _private
from pynorm.torch._convert._classes import own_class
from pynorm.torch._convert._look_alikes import LookAlike
from pynorm.torch._modules._layer import ActivatedLayer, Then
from pynorm.torch._recompute import recompute
from pynorm.torch._routes._choice import forward_route

_STORED = "_pynorm_stored_sequence"  # part of the format of pickles
_LARGEST_SLOPE = 1e38  # the kernels take one that is finite in float32


def _stock(cls: Any) -> Any:
    """Its forward, unless that was replaced before we were imported."""
    home = getattr(cls.forward, "__globals__", {}).get("__name__", "")
    return cls.forward if home.startswith("torch.nn.") else object()


def _leaky(layer: Any) -> Then | None:
    slope = layer.negative_slope
    is_number = type(slope) in (float, int) and abs(slope) < _LARGEST_SLOPE
    return ("leaky_relu", float(slope)) if is_number else None


_GELUS: dict[str, Then] = {"none": ("gelu", 0.01), "tanh": ("gelu_tanh", 0.01)}
# Layers are known by their forward, so a subclass that keeps it counts, and a patched class not.
_ACTIVATIONS: dict[Any, Callable[[Any], Then | None]] = {
    _stock(nn.ReLU): lambda _: ("relu", 0.01),
    _stock(nn.SiLU): lambda _: ("silu", 0.01),
    _stock(nn.GELU): lambda layer: _GELUS.get(layer.approximate),
    _stock(nn.LeakyReLU): _leaky,
}
_DROPOUTS = frozenset(map(_stock, (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)))
_IDENTITY, _IN_SEQUENCE = _stock(nn.Identity), _stock(nn.Sequential)
_NORMS = (ActivatedLayer, LookAlike)


class FusingSequence(nn.Module):
    """Mixed in ahead of the original class."""

    _pynorm_original: ClassVar[type[nn.Sequential]]

    def __init_subclass__(cls) -> None:
        """Keeps the subclass from any registry that the original class has."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Stored as `convert` of a note that names the original, since this class has no home."""
        from pynorm.torch import convert

        return convert, ((_STORED, self._pynorm_original),), self.__getstate__()


def restored(stored: Any) -> nn.Module | None:
    """A container without its state, if this is what `__reduce_ex__` handed to `convert`."""
    is_ours = type(stored) is tuple and len(stored) == 2 and stored[0] == _STORED
    return object.__new__(fusing_class(stored[1])) if is_ours else None


@functools.cache
def fusing_class(original: type[nn.Sequential]) -> type[nn.Module]:
    """It keeps the original's name, by which libraries find their blocks."""

    def forward(self: Any, input: Any) -> Any:
        # A wrapper may still call this after revert().
        if original.forward is not _IN_SEQUENCE or not isinstance(self, FusingSequence):
            return original.forward(self, input)
        layers, index = list(self), 0  # type: ignore[call-overload]
        while index < len(layers):
            layer = layers[index]
            if isinstance(layer, _NORMS) and (end := _end_of_block(layers, index, True)):
                input, index = _run_block(layers[index:end], input), end
            else:
                input, index = layer(input), index + 1
        return input

    members = {"forward": forward, "__module__": __name__, "_pynorm_original": original}
    return types.new_class(
        original.__name__, (FusingSequence, original), exec_body=lambda body: body.update(members)
    )


def blocks_in(container: nn.Module) -> Iterator[Sequence[nn.Module]]:
    """Each converted norm that it could fuse, with the layers up to its activation."""
    cls = own_class(container)
    if isinstance(container, nn.Sequential) and cls.forward is _IN_SEQUENCE:
        layers = list(container) if type(cls) in (type, abc.ABCMeta) else []
        for index, layer in enumerate(layers):
            if isinstance(layer, _NORMS) and (end := _end_of_block(layers, index, False)):
                yield layers[index:end]


def _end_of_block(layers: list[Any], start: int, is_now: bool) -> int | None:
    """The index after the activation. Unless `is_now`, any dropout counts: it may become idle."""
    for index in range(start + 1, len(layers)):
        layer = layers[index]
        forward = getattr(type(layer), "forward", None)
        if forward in _ACTIVATIONS:
            return index + 1
        if forward in _DROPOUTS:
            if is_now and layer.training and layer.p != 0:
                return None
        elif forward is not _IDENTITY:
            return None
    return None


def _run_block(block: list[Any], x: Any) -> Any:
    then = _ACTIVATIONS[type(block[-1]).forward](block[-1])
    if then is None or forward_route(x) is None:  # a tracer should see each layer
        return _in_turn(block, x)
    if _private.is_unobserved(*block):
        y: Tensor | None = block[0]._pynorm_activated(x, then)
        return _in_turn(block, x) if y is None else y
    if is_dynamo_compiling() or _private.saved_tensor_hooks(True) is None:
        return _in_turn(block, x)
    # A checkpoint runs twice, perhaps only once with the hooks, and takes what one run saved for
    # the other's. With a recipe for the activation's tensor, these layers save what one call does.
    with recompute():
        return _in_turn(block, x)


def _in_turn(layers: list[Any], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
