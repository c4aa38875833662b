"""What the backward pass reads: tensors that are kept, and recipes that make one again."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pynorm.torch import _private


class Version:
    """Notices a change in place. Autograd leaves that to whoever hooks its saved tensors."""

    def __init__(self, tensor: Tensor) -> None:
        self._counter = _private.version_counter(tensor)
        self._first, self._shape = _private.version(tensor), tuple(tensor.shape)

    def has_changed(self) -> bool:
        return _private.version(self._counter) != self._first

    def check(self) -> None:
        if self.has_changed():
            raise _changed(self._shape, _private.version(self._counter), self._first)


def _changed(shape: Any, now: int, first: int) -> RuntimeError:
    """It begins as autograd's error does, which programs and people search for."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {shape} that was saved under pynorm.torch.recompute() is at "
        f"version {now}; expected version {first}"
    )


class Value:
    """A tensor that is fetched once in a backward pass, and held until its last reader has come."""

    depth = 0  # of the recipes that lead to it

    def __init__(self) -> None:
        self.readers = self._reads = 0
        self._held: Tensor | None = None

    def add_readers(self, count: int) -> None:
        """A negative count takes some away."""
        self.readers += count

    def read(self) -> Tensor:
        tensor = self._fetch() if self._held is None else self._held
        self._reads += 1
        self._held = tensor if self._reads % self.readers else None
        return tensor

    def _fetch(self) -> Tensor:
        raise NotImplementedError


class Kept(Value):
    """A tensor as autograd would keep it."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        # A node's own result would hold that node. A leaf's data may be swapped, as FSDP does.
        self._tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self._version = _private.version(tensor)

    def read(self) -> Tensor:
        if (now := _private.version(self._tensor)) != self._version:
            raise _changed(tuple(self._tensor.shape), now, self._version)
        return self._tensor


class Packed(Value):
    """A tensor that other hooks keep, such as checkpointing's, which hand it out only once."""

    def __init__(self, tensor: Tensor, hooks: tuple[Any, Any]) -> None:
        super().__init__()
        with torch.no_grad():
            self._packed, self._unpack = hooks[0](tensor), hooks[1]

    def _fetch(self) -> Tensor:
        return self._unpack(self._packed)


class Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def within(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
        empty = torch.empty(0, dtype=dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def holding(self, values: Tensor) -> Tensor:
        """`values` with these strides, since the order of a sum, and so its bits, follow them."""
        if values.stride() == self.strides:
            return values
        return values.new_empty_strided(self.shape, self.strides).copy_(values)


class Input(Value):
    """A norm's input for its recipe: what its node has saved, until the model may write to that.

    Such a write is legal if that node never runs, or if autograd cannot see it.
    """

    def __init__(self, saved: Value, x: Tensor) -> None:
        super().__init__()
        self._saved, self._version = saved, Version(x)
        self._storage, self._form = weakref.ref(x.untyped_storage()), (Geometry.of(x), x.dtype)

    def add_readers(self, count: int) -> None:
        super().add_readers(count)
        self._saved.add_readers(count)

    def keep_a_copy(self, storage: torch.UntypedStorage) -> None:
        if not self._version.has_changed():
            geometry, dtype = self._form
            self._saved.add_readers(-self.readers)
            self._saved = Kept(geometry.within(storage, dtype).clone())

    def read(self) -> Tensor:
        x = self._saved.read()
        if _private.has_storage(x) and x.untyped_storage() is self._storage():
            self._version.check()  # other hooks may have kept it without a copy
        return x


class View(NamedTuple):
    """A part of a recipe's result, or the whole of another value."""

    value: Value
    geometry: Geometry

    def read(self) -> Tensor:
        if isinstance(self.value, Recipe):
            return self.value.read().as_strided(*self.geometry)
        return self.geometry.holding(self.value.read().detach())


class Recipe(Value):
    """Makes all of a storage's values again, as `function(*sources)`, under the same autocast."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        sources: Sequence[View],
        geometry: Geometry,
        y: Tensor,
    ) -> None:
        super().__init__()
        self._function, self._sources = function, sources
        self.depth = 1 + max(each.value.depth for each in sources)
        self.geometry, self.dtype, self.version = geometry, y.dtype, Version(y)
        self.stream = current_stream(y)
        self.savers = weakref.WeakSet[Saved]()
        device = y.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def add_readers(self, count: int) -> None:
        """A recipe that nothing has saved is never made, so its sources do not wait for it."""
        change = bool(self.readers + count) - bool(self.readers)
        for each in self._sources if change else ():
            each.value.add_readers(change)
        super().add_readers(count)

    def give_way_to(self, storage: torch.UntypedStorage) -> None:
        """What has saved the result reads its memory after all. Later recipes still make it."""
        for saved in self.savers:
            assert isinstance(saved.content, View)
            saved.content = Kept(saved.content.geometry.within(storage, self.dtype))
            self.add_readers(-1)
        self.savers.clear()

    def _fetch(self) -> Tensor:
        with torch.no_grad(), torch.autocast(*self._autocast, cache_enabled=False):
            return self.geometry.holding(self._make())

    def _make(self) -> Tensor:
        return self._function(*[each.read() for each in self._sources])


class RecipeInPlace(Recipe):
    """Its function changes the first source, which may be only a part of the storage."""

    def _make(self) -> Tensor:
        (before, part), *others = self._sources
        whole = before.read() if before.readers == 1 else before.read().clone()
        self._function(whole.as_strided(*part), *[each.read() for each in others])
        return whole


class Saved:
    """What autograd holds in place of a tensor."""

    content: Value | View
    version: Version | None = None


def current_stream(tensor: Tensor) -> Any:
    """Autograd orders streams for gradients only, so a recipe and its readers must share one."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
