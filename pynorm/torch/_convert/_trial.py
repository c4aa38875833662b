"""One call of a stand-in, through its own forward or through a recipe, on random values."""

import concurrent.futures
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pynorm.torch._convert._recipe import Lengths, Recipe, compute
from pynorm.torch._convert._sketch import CONTAINERS, Sketch, recording_class
from pynorm.torch._convert._watcher import Mismatch, Unsafe, Watcher

_Result = TypeVar("_Result")
_BATCHES_SO_FAR = 3
_TOLERANCE = 3e-5  # well above float32's rounding, well below that of any 16-bit step
_TOLERANCE_OF_16_BITS = 3e-2  # a forward may round after each of its steps


class Dtypes(NamedTuple):
    """And what else decides a result's dtype."""

    x: torch.dtype = torch.float32
    gate: torch.dtype | None = None  # x's unless given
    tensors: tuple[tuple[str, torch.dtype], ...] = ()  # by name; float32 unless given
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None

    def tolerance(self) -> float:
        used = [self.x, self.gate, self.autocast, *(dtype for _, dtype in self.tensors)]
        is_narrow = torch.float16 in used or torch.bfloat16 in used
        return _TOLERANCE_OF_16_BITS if is_narrow else _TOLERANCE


class Subject:
    """A sketch under test, with all that its forward has been seen to read."""

    def __init__(self, sketch: Sketch, is_trusted: bool = False) -> None:
        self.sketch, self.is_trusted = sketch, is_trusted
        self.reads: set[str] = set()
        self.cls = recording_class(sketch.cls, self.reads)


class Outcome(NamedTuple):
    y: Tensor
    inputs: list[Tensor]  # x, and any gate
    tensors: dict[str, Tensor]  # the layer's, afterwards
    tail: tuple[str, ...] = ()


class Trial(NamedTuple):
    subject: Subject
    is_gated: bool
    training: bool
    lengths: Lengths
    is_small: bool = False  # every free length differs, and no gradients are taken
    scale: float = 1.0  # of x
    order: tuple[int, ...] = ()  # of x's axes in memory, if it is not contiguous
    dtypes: Dtypes = Dtypes()

    def shape(self) -> tuple[int, ...]:
        """Small but for one free axis, so that no statistic is taken over just a value or two."""
        free = [axis for axis, length in enumerate(self.lengths) if length is None]
        long = free if len(free) == len(self.lengths) else free[-1:]
        return tuple(
            length or (5 if axis in long else 2) - self.is_small
            for axis, length in enumerate(self.lengths)
        )

    def theirs(self, recipe: Recipe | None, watcher: Watcher | None = None) -> Outcome:
        """The layer's own forward, with values that suit the roles that `recipe` gives."""
        watcher = watcher or Watcher(is_trusting=self.subject.is_trusted)
        inputs, tensors = self._values(recipe)
        twin = self.subject.sketch.stand_in(tensors, self.subject.cls)
        tail = _Tail(twin, self.subject.sketch, self.is_gated)
        vars(twin)["training"] = self.training
        before, versions = _state(twin), [each._version for each in inputs]
        try:
            with self._surroundings(), torch.set_grad_enabled(not self.is_small), watcher:
                y = twin.forward(*inputs)
        except Exception as error:  # the forward is anybody's
            raise watcher.objection or _Failure(_FAILS) from error
        if watcher.objection:
            raise watcher.objection
        if not self.subject.is_trusted and _state(twin) != before:
            raise Unsafe("its forward changes its attributes")
        if versions != [each._version for each in inputs]:
            raise Mismatch("its forward changes its input in place")
        y = tail.start_of(y)
        if not isinstance(y, Tensor) or y.shape != inputs[0].shape or not y.is_floating_point():
            raise Mismatch("its result is not one tensor of its input's shape")
        return Outcome(y, inputs, tensors, tail.names())

    def ours(self, recipe: Recipe, roles: Recipe | None) -> Outcome | None:
        """On the values of `theirs(roles)`."""
        inputs, tensors = self._values(roles)
        twin, (x, gate, *_) = self.subject.sketch.stand_in({}), (*inputs, None)
        with torch.set_grad_enabled(not self.is_small):
            y = compute(recipe, twin, tensors, x, gate)  # type: ignore[arg-type]
        return None if y is None else Outcome(y, inputs, tensors, recipe.tail)

    def agrees(self, recipe: Recipe, watcher: Watcher | None = None) -> bool:
        return self.are_alike(self.theirs(recipe, watcher), self.ours(recipe, recipe))

    def are_alike(self, theirs: Outcome, ours: Outcome | None) -> bool:
        """In their results, in the layer's tensors afterwards and in any gradients."""
        if ours is None or theirs.tail != ours.tail:
            return False
        pairs = [
            (theirs.y, ours.y),
            *zip(theirs.tensors.values(), ours.tensors.values(), strict=True),
        ]
        tolerance = self.dtypes.tolerance()
        if not all(are_close(*pair, tolerance) for pair in pairs):
            return False
        if self.is_small or self.order:
            return True
        # Within rounding of zero, ReLU's slope is either.
        dy = _noise(ours.y.shape, 2) * ((theirs.y == 0) == (ours.y == 0))
        pairs = list(zip(gradients(theirs, dy), gradients(ours, dy), strict=True))
        return all(are_close(*pair, tolerance) for pair in pairs)

    def _surroundings(self) -> Any:
        dtypes = self.dtypes
        return torch.autocast(dtypes.device.type, dtypes.autocast, dtypes.autocast is not None)

    def _values(self, recipe: Recipe | None) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Until the roles are known, any of the layer's tensors may be a variance."""
        dtypes, shape, scale = self.dtypes, self.shape(), self.scale
        inputs = [((_noise(shape, 0) + 0.5) * scale).to(dtypes.device, dtypes.x)]
        if self.is_gated:
            inputs.append((2 * _noise(shape, 1)).to(dtypes.device, dtypes.gate or dtypes.x))
        if self.order:
            back = [self.order.index(axis) for axis in range(len(shape))]
            inputs = [each.permute(self.order).contiguous().permute(back) for each in inputs]
        tensors, given = {}, dict(dtypes.tensors)
        for seed, (name, slot) in enumerate(self.subject.sketch.slots.items(), 3):
            if not slot.dtype.is_floating_point:
                tensors[name] = torch.full(slot.shape, _BATCHES_SO_FAR, dtype=slot.dtype)
                continue
            values = _noise(slot.shape, seed)
            if recipe is None or name == recipe.running_var:
                values = 0.5 + values.abs()
            if recipe is not None and name in (recipe.running_mean, recipe.running_var):
                values = values * (scale if name == recipe.running_mean else scale**2)
            tensors[name] = values.to(dtypes.device, given.get(name, torch.float32), copy=True)
        if not self.is_small:
            names = (recipe.weight, recipe.bias) if recipe else ()
            for each in *inputs, *(tensors[name] for name in names if name):
                each.requires_grad_()
        return inputs, tensors


class _Failure(Mismatch):
    """The forward raised an error."""


_FAILS = "its forward fails on every input that the probe tried"


def is_failure(mismatch: Mismatch) -> bool:
    return isinstance(mismatch, _Failure)


class _Tail:
    """Takes the sublayers' place, to see whether the result only passes through them in turn.

    With a gate, they run as part of the forward, since one may be the gate's activation.
    """

    def __init__(self, twin: nn.Module, sketch: Sketch, is_gated: bool) -> None:
        self._calls: list[tuple[str, Tensor, Tensor]] = []
        for name, each in sketch.sublayers.items():
            vars(twin)["_modules"][name] = sublayer = each.stand_in({})
            if not is_gated:
                vars(sublayer)["forward"] = functools.partial(self._call, name)

    def _call(self, name: str, x: Tensor) -> Tensor:
        self._calls.append((name, x, x.clone()))
        return self._calls[-1][2]

    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _, _ in self._calls)

    def start_of(self, y: Any) -> Any:
        """What went into the first sublayer, if y came out of the last."""
        for _, given, result in reversed(self._calls):
            if y is not result or result._version:
                raise Mismatch("it holds other layers")
            y = given
        return y


def _state(twin: nn.Module) -> list[Any]:
    """Changes when an attribute is assigned, or a container grows."""
    found = vars(twin)
    return [
        (name, id(value), type(value) in CONTAINERS and len(value))
        for home in (found, found["_parameters"], found["_buffers"])
        for name, value in home.items()
    ]


@functools.lru_cache(32)
def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """Shared, so never to be changed."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def gradients(outcome: Outcome, dy: Tensor) -> tuple[Tensor, ...]:
    """Of the inputs and the parameters."""
    leaves = [each for each in (*outcome.inputs, *outcome.tensors.values()) if each.requires_grad]
    try:
        # A sum, since handing over dy itself makes PyTorch import its symbolic shapes.
        return torch.autograd.grad((outcome.y * dy).sum(), leaves, materialize_grads=True)
    except RuntimeError as error:
        raise Mismatch("its result has no gradient") from error


def are_close(found: Tensor, exact: Tensor, tolerance: float) -> bool:
    if not exact.is_floating_point() or not exact.numel():
        return torch.equal(found, exact)
    found, exact = found.detach().float(), exact.detach().float()
    return (found - exact).abs().max().item() <= tolerance * exact.abs().max().item()


def asking_no_ranks(watcher: Watcher, call: Callable[[], _Result]) -> _Result:
    """A forward that asks for the process group will compute something else once there is one."""

    def profile(frame: Any, event: str, _: object) -> None:
        if event == "call" and frame.f_globals.get("__name__", "").endswith(".distributed_c10d"):
            watcher.object_to(Unsafe("its forward depends on the process group"))

    sys.setprofile(profile)
    try:
        return call()
    finally:
        sys.setprofile(None)


def in_isolation(call: Callable[[], _Result]) -> _Result:
    """On a thread of its own, which has none of the caller's modes, hooks or profilers."""
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        return thread.submit(call).result()
