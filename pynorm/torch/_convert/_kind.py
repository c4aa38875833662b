"""All that is known about the layers that one probe speaks for."""

import collections
import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from pynorm.torch._convert._activations import probe_activation
from pynorm.torch._convert._guesses import size_attributes
from pynorm.torch._convert._probe import Verdicts, most_telling, probe
from pynorm.torch._convert._recipe import Recipe
from pynorm.torch._convert._register import Promise, promises
from pynorm.torch._convert._settings import attributes_among, settings_of
from pynorm.torch._convert._sketch import Sketch, sketch_of
from pynorm.torch._convert._trial import Dtypes, Subject, in_isolation
from pynorm.torch._convert._watcher import Mismatch
from pynorm.torch._norm import Norm

# The number of axes, whether the layer is training, x's dtype, any gate's, the device, autocast's
# dtype if it is on, and the dtypes of the layer's tensors.
Call: TypeAlias = tuple[Any, ...]
# The recipes for such a call, with their result's dtype, or why there is none.
Plan: TypeAlias = tuple[Recipe, ...] | str

_HALVES = (torch.bfloat16, torch.float16)
_numbers = itertools.count()
_by_handle: "weakref.WeakValueDictionary[str, Kind]" = weakref.WeakValueDictionary()
_recent: "collections.deque[Kind]" = collections.deque(maxlen=512)


class Arguments(NamedTuple):
    """Of a forward, after self."""

    names: tuple[str, ...]  # of those that may be given by position
    defaults: dict[str, Any]


class Kind:
    def __init__(self, sketch: Sketch) -> None:
        self.promise: Promise | None = promises.get(sketch.cls)
        self.arguments = _arguments_of(sketch.cls)
        self.handle = str(next(_numbers))
        self.classes: dict[bool, type[nn.Module]] = {}  # by whether they synchronize
        self._subject = subject = Subject(sketch, is_trusted=self.promise is not None)
        self._plans: dict[Call, Plan] = {}
        self._verdicts = self._probe()
        self.recipes = [
            finding.recipe
            for verdicts in self._verdicts.values()
            for verdict in verdicts.values()
            if isinstance(verdict, list)
            for finding in verdict
        ]
        self.shapes = tuple(
            (name, s.shape) for name, s in sketch.slots.items() if name in subject.reads
        )
        self.activations = {
            name: probe_activation(sketch.sublayers[name])
            for name in {name for recipe in self.recipes for name in recipe.tail}
        }
        self._known_reads: frozenset[str] | None = None
        for call in self._usual_calls():
            self._plans[call] = self._plan(call)

        self._known_reads = frozenset(subject.reads)
        followed = {each for recipe in self.recipes for each in (recipe.eps, recipe.momentum)}
        self.settings = settings_of(sketch, subject.reads - followed)
        sizes = [] if self.shapes else size_attributes(sketch)
        self._telling = attributes_among(sketch, [*subject.reads, *sizes])
        self._identity = sketch.identity(self._telling)
        self.sketch = subject.sketch = sketch.keeping(subject.reads)
        _by_handle[self.handle] = self

    def speaks_for(self, sketch: Sketch) -> bool:
        return (
            sketch.cls is self.sketch.cls
            and promises.get(sketch.cls) is self.promise
            and sketch.identity(self._telling) == self._identity
        )

    def mismatch(self) -> Mismatch:
        """Why there are no recipes."""
        verdicts = [each for verdicts in self._verdicts.values() for each in verdicts.values()]
        return most_telling([each for each in verdicts if isinstance(each, Mismatch)])

    def recipes_in_training(self) -> list[Recipe]:
        found = self._verdicts[False, True].values()
        return [each.recipe for verdict in found if isinstance(verdict, list) for each in verdict]

    def _probe(self) -> dict[tuple[bool, bool], Verdicts]:
        """By whether there is a gate, and whether the layer is training."""
        subject, promise = self._subject, self.promise
        find = promise.verdicts if promise and promise.operator else probe
        gates = (False, True)[: len(self.arguments.names) or 1]
        found = {(is_gated, False): find(subject, is_gated, False) for is_gated in gates}
        for is_gated in gates:
            differs = "training" in subject.reads
            found[is_gated, True] = (
                find(subject, is_gated, True) if differs else found[is_gated, False]
            )
        return found

    def _usual_calls(self) -> Iterator[Call]:
        """On a CPU, in a model of one dtype or under autocast. Others are tried when they come."""
        single, cpu = torch.float32, torch.device("cpu")
        usual: list[tuple[torch.dtype, torch.dtype, torch.dtype | None]]
        usual = [(each, each, None) for each in (single, torch.float64, *_HALVES)]
        usual += [(each, single, None) for each in _HALVES]
        usual += [(single, each, None) for each in _HALVES]
        usual += [(each, single, _HALVES[0]) for each in (single, _HALVES[0])]
        slots = [self._subject.sketch.slots[name] for name, _ in self.shapes]
        for (is_gated, training), verdicts in self._verdicts.items():
            for rank, (x, weight, autocast) in itertools.product(verdicts, usual):
                tensors = [weight if each.dtype.is_floating_point else each.dtype for each in slots]
                if isinstance(verdicts[rank], list):
                    yield rank, training, x, x if is_gated else None, cpu, autocast, *tensors

    def plan(self, call: Call) -> Plan:
        if call not in self._plans:
            if call[4].type == "cuda" and torch.cuda.is_current_stream_capturing():
                return "its first call of this sort came while a CUDA graph was being captured"
            self._plans[call] = in_isolation(lambda: self._plan(call))
        return self._plans[call]

    def _plan(self, call: Call) -> Plan:
        rank, training, x, gate, device, autocast, *tensors = call
        verdict = self._verdicts.get((gate is not None, training), {}).get(rank)
        sort = f"an input of {rank} axes" + (" and a second one" if gate else "")
        if not isinstance(verdict, list):
            return f"for {sort}, {verdict or 'nothing is known about its forward'}"
        named = tuple(zip(dict(self.shapes), tensors, strict=True))
        dtypes, plan = Dtypes(x, gate, named, device, autocast), []
        used = sorted({str(each).removeprefix("torch.") for each in (x, gate or x, *tensors)})
        for finding in verdict:
            try:
                dtype = finding.result_dtype(dtypes)
                self._check_reads()
            except Mismatch as mismatch:
                return f"for {' with '.join(used)} on {device}, {mismatch}"
            norm = finding.recipe.norm._replace(dtype=None if dtype is x else dtype)
            plan.append(finding.recipe._replace(norm=norm))
        return tuple(plan)

    def _check_reads(self) -> None:
        """The kind's layers are known to agree only in what had been read when they joined it."""
        if self._known_reads is not None:
            reads = self._subject.reads
            news = attributes_among(self.sketch, reads - self._known_reads)
            reads &= self._known_reads
            if any(not callable(self.sketch.value_of(name)) for name in news):
                raise Mismatch(f"its forward depends on more attributes: {', '.join(news)}")


def traced_plan(kind: Kind, call: Call) -> Plan:
    """`kind.plan(call)`, for Dynamo."""
    plan = _plain_plan(kind.handle, call)
    if isinstance(plan, str):
        return plan
    return tuple(Recipe(Norm(*norm), *others) for norm, *others in plan)


def _plain_plan(handle: str, call: Call) -> Any:
    """Dynamo calls this and does not trace it. It can pass only strings, numbers and tuples."""
    plan = _by_handle[handle].plan(call)
    return plan if isinstance(plan, str) else tuple((tuple(r.norm), *r[1:]) for r in plan)


# What torch.compiler.assume_constant_result does, less the seconds it takes to import the compiler.
_plain_plan._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kind_of(layer: nn.Module) -> Kind:
    """Raises Mismatch for a layer that is none of our operators."""
    sketch = sketch_of(layer)
    kind = next((each for each in tuple(_recent) if each.speaks_for(sketch)), None)
    if kind is None:
        kind = in_isolation(lambda: Kind(sketch))
        _recent.appendleft(kind)
    if not kind.recipes:
        raise Mismatch(str(kind.mismatch()))
    return kind


def _arguments_of(cls: type[nn.Module]) -> Arguments:
    try:
        _, *parameters = inspect.signature(cls.forward).parameters.values()
    except (TypeError, ValueError):
        raise Mismatch("its forward is no Python method") from None
    return Arguments(
        tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD),
        {each.name: each.default for each in parameters if each.default is not each.empty},
    )
