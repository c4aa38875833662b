"""The tensors and numbers that a traced forward gets. What it does with them makes a graph.

The input's free lengths are large primes. So a length that follows from them shows by its factors
how it does, and two lengths that are equal here are equal for every input.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, Node

from pynorm.torch._convert._guards import Guards, Mismatch, is_plain, unknown_call
from pynorm.torch._recognize._calls import PARTS_OF_NORMS, TARGETS
from pynorm.torch._recognize._values import evaluate, example

_PRIMES = (101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157, 163, 167, 173, 179, 181)
_FACTS = {"dtype", "device", "ndim", "dim", "ndimension", "is_floating_point", "is_cpu", "is_cuda"}
_FACTS |= {"is_nested", "is_meta"}
READS_LENGTHS = "its forward decides something by the lengths of its input"
_READS_VALUES = "its forward decides something by the values of a tensor"


class Trace:
    """Made under a fake mode. `lengths` has None for each of the input's that is free."""

    def __init__(self, guards: Guards, lengths: tuple[int | None, ...], device: torch.device):
        self.graph, self.guards, self.device = Graph(), guards, device
        primes = (each for each in _PRIMES if all((n or 1) % each for n in lengths))
        self._axes = {next(primes): axis for axis, length in enumerate(lengths) if length is None}
        free = iter(self._axes)
        self.shape, self.free = [each or next(free) for each in lengths], math.prod(self._axes)
        self.tensors: list[Node] = []  # the forward's arguments
        self.has_seen_shapes = False  # if not, it would have gone the same way for any shape
        self.group = self.graph.placeholder("group")  # the last of the placeholders
        self.inlined: set[Node] = set()  # what sublayers have added
        self.inputs: dict[str, Node] = {}

    def _placeholder(self, name: str, value: Any) -> Node:
        with self.graph.inserting_before(self.group):
            node = self.graph.placeholder(name)
        node.meta["example_value"] = value
        return node

    def argument(self, dtype: torch.dtype) -> "Value":
        fake = torch.empty(self.shape, dtype=dtype, device=self.device)
        self.tensors.append(self._placeholder(f"x{len(self.tensors)}", fake))
        return Value(self, self.tensors[-1])

    def input(self, name: str, value: Any) -> Node:
        """For what the guards have read under this name."""
        if name not in self.inputs:
            self.inputs[name] = self._placeholder(name, self.fake(value))
            self.inputs[name].meta["requires_grad"] = getattr(value, "requires_grad", False)
        return self.inputs[name]

    def fake(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._node_of(tuple(value.shape))
        return torch.empty(value.shape, dtype=value.dtype, device=self.device)

    def record(self, target: Any, *arguments: Any, **keywords: Any) -> Any:
        op = "call_method" if isinstance(target, str) else "call_function"
        keywords = {key: self._node_of(each) for key, each in keywords.items()}
        node = self.graph.create_node(op, target, self._node_of(arguments), keywords)
        self.has_seen_shapes = True
        node.meta["example_value"] = result = evaluate(node)
        if isinstance(result, (tuple, list)):
            whole = Value(self, node)
            return tuple(self.record(operator.getitem, whole, i) for i in range(len(result)))
        if not isinstance(result, (Tensor, float)):
            raise unknown_call(getattr(target, "__name__", target))
        return Value(self, node) if isinstance(result, Tensor) else Number(self, node)

    def operation(self, target: Any, *arguments: Any, **keywords: Any) -> Any:
        """One of PyTorch's, which must be one that norms are made of."""
        name = TARGETS.get(target, [getattr(target, "__name__", target)])[0]
        if target not in TARGETS or name not in PARTS_OF_NORMS or "out" in keywords:
            raise unknown_call(name)
        if name == "getitem" and not _keeps_all(arguments[1]):
            raise Mismatch("its forward takes a part of a tensor")
        if name == "squeeze":  # which would also take away a free axis whose length happens to be 1
            dims = [*arguments[1:], *keywords.values()]
            if [type(e) for e in dims] != [int] or type(arguments[0].shape[dims[0]]) is Length:
                raise Mismatch(READS_LENGTHS)
        if name.startswith("dropout"):  # so that it can be seen to be idle
            arguments = tuple(map(_decided, arguments))
            keywords = {key: _decided(each) for key, each in keywords.items()}
        return self.record(target, *arguments, **keywords)

    def length(self, value: int) -> Any:
        self.has_seen_shapes = True
        return value if math.gcd(value, self.free) == 1 or not value else Length(self, value)

    def _node_of(self, value: Any) -> Any:
        if type(value) in (Value, Number):
            return held(value)
        if type(value) is Length:
            return self._product(held(value))
        if type(value) in (tuple, list, Shape):
            return (list if type(value) is list else tuple)(map(self._node_of, value))
        if type(value) is slice and value == slice(None):
            return value
        if not is_plain(value):
            raise Mismatch("its forward hands PyTorch something that is no tensor or plain value")
        if type(value) is int and value and math.gcd(value, self.free) != 1:
            raise Mismatch(f"its forward has the length {value}, which the trace cannot tell apart")
        return tuple(value) if type(value) is torch.Size else value

    def _product(self, value: int) -> Node:
        """Computes a length from those of the input."""
        factors: list[Any] = []
        rest = value
        with self.graph.inserting_after(self.group):
            for prime, axis in self._axes.items():
                while rest % prime == 0:
                    factors.append(self.graph.call_method("size", (self.tensors[0], axis)))
                    factors[-1].meta["example_value"], rest = prime, rest // prime
        node, *others = factors + [rest] * (rest != 1)
        for each in others:
            with self.graph.inserting_after(max(factors[0], node)):
                node, known = self.graph.call_function(operator.mul, (node, each)), example(node)
            node.meta["example_value"] = known * example(each)
        return node

    def pin_without_gradient(self, node: Any) -> None:
        if node.op != "placeholder" or node.meta["requires_grad"]:
            raise Mismatch("its statistics are computed or learned")
        self.guards.require(f"not {node.target}.requires_grad")

    def pin(self, node: Node) -> Any:
        """A number's value, which from now on is guarded."""
        if isinstance(example(node), (Tensor, int)):
            raise Mismatch(_READS_VALUES if isinstance(example(node), Tensor) else READS_LENGTHS)
        if node.op == "placeholder":
            self.guards.require_same(str(node.target), example(node))
        for each in node.all_input_nodes:
            self.pin(each)
        return example(node)


def _keeps_all(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(e is None or e is ... or (type(e) is slice and e == slice(None)) for e in parts)


class Proxy:
    """A stand-in, which allows only what its class lists. Its two fields are out of reach."""

    def __init__(self, owner: Any, content: Any) -> None:
        object.__setattr__(self, "fields", (owner, content))

    def __getattribute__(self, name: str) -> Any:
        raise Mismatch(f"its forward asks a number for {name!r}")

    def __setattr__(self, *_: Any) -> NoReturn:
        raise Mismatch("its forward changes its attributes")

    def __repr__(self, *_: Any) -> NoReturn:
        raise Mismatch("its forward prints, compares or hashes an object")

    __delattr__ = __setattr__
    __eq__ = __ne__ = __hash__ = __format__ = __repr__


def owner(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "fields")[0]


def held(proxy: Any) -> Any:
    return object.__getattribute__(proxy, "fields")[1]


class Value(Proxy):
    """A tensor."""

    def __getattribute__(self, name: str) -> Any:
        trace, fake = owner(self), example(held(self))
        if name in _FACTS:
            trace.has_seen_shapes |= "dim" in name
            found = getattr(fake, name)
            return (lambda: found()) if callable(found) else found
        if name in ("shape", "size", "numel"):
            shape = Shape(map(trace.length, fake.shape))
            if name == "size":
                return lambda dim=None: shape if dim is None else shape[dim]
            return shape if name == "shape" else shape.numel
        if name == "mT":
            return trace.operation("transpose", self, -2, -1)
        if not callable(getattr(Tensor, name, None)):
            raise Mismatch(f"its forward asks a tensor for {name!r}")
        return lambda *arguments, **keywords: trace.operation(name, self, *arguments, **keywords)

    def __getitem__(self, index: Any) -> Any:
        return owner(self).operation(operator.getitem, self, index)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __bool__(self, *_: Any) -> NoReturn:
        raise Mismatch(_READS_VALUES)

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__
    __int__ = __float__ = __index__ = __iter__ = __bool__


class Number(Proxy):
    """A float that may change from call to call, as long as nothing is decided by it."""


class Length(Proxy):
    """A whole multiple of a product of free lengths."""

    def __mul__(self, other: Any) -> Any:
        if type(other) not in (int, Length):
            return NotImplemented
        return owner(self).length(held(self) * _factor(self, other))

    def __floordiv__(self, other: Any) -> Any:
        if type(other) not in (int, Length) or held(self) % _factor(self, other):
            raise Mismatch(READS_LENGTHS)
        return owner(self).length(held(self) // _factor(self, other))

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        if type(other) is not Length or held(other) != held(self):
            raise Mismatch(READS_LENGTHS)
        return True

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    def __bool__(self, *_: Any) -> NoReturn:
        raise Mismatch(READS_LENGTHS)

    __rmul__ = __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __index__ = __hash__ = __bool__
    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __pow__ = __truediv__ = __bool__


def _factor(length: Length, other: Any) -> int:
    return held(other) if type(other) is Length else owner(length)._node_of(other)


class Shape(tuple[Any, ...]):
    """`torch.Size`, which holds only ints."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found


def _decided(value: Any) -> Any:
    return owner(value).pin(held(value)) if type(value) is Number else value


def _recording(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    return lambda *operands: owner(operands[0]).operation(function, *operands[::order])


def _deciding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_decided, operands))


for _name in "add", "sub", "mul", "truediv", "pow":
    for _class in Value, Number:
        setattr(_class, f"__{_name}__", _recording(getattr(operator, _name), 1))
        setattr(_class, f"__r{_name}__", _recording(getattr(operator, _name), -1))
    setattr(Value, f"__i{_name}__", _recording(getattr(operator, f"i{_name}"), 1))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs":
    setattr(Number, f"__{_name}__", _deciding(getattr(operator, _name)))
for _function in bool, int, float:
    setattr(Number, f"__{_function.__name__}__", _deciding(_function))
