"""Watches a forward for whatever would make other calls differ from those that a probe tried.

Only the operations that norms are built from may run. Lengths that the layer does not fix are
handed out as numbers that notice when a decision is made by them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

_NAMES = """
    add radd iadd sub rsub isub mul rmul imul multiply pow rpow ipow
    div rdiv idiv truediv rtruediv itruediv true_divide
    neg square sqrt rsqrt reciprocal addcmul lerp relu silu gelu sigmoid tanh erf exp clamp_min
    mean sum var std var_mean std_mean norm linalg_norm linalg_vector_norm
    layer_norm rms_norm group_norm instance_norm batch_norm normalize
    to type type_as float double half bfloat16 contiguous clone copy detach data
    view view_as reshape reshape_as flatten unflatten unsqueeze expand expand_as
    permute transpose swapaxes movedim moveaxis t T mT chunk cat repeat
    tensor ones zeros ones_like zeros_like promote_types result_type
    dim ndim ndimension dtype is_floating_point is_contiguous layout is_nested
    device is_cpu is_cuda requires_grad set_grad_enabled assert
"""
_OPERATIONS = frozenset(_NAMES.split())
_LENGTH_READS = frozenset(["shape", "size", "numel", "nelement", "stride", "len"])
_READS_VALUES = "its forward decides something by the values of a tensor"
_READS_LENGTHS = "its forward decides something by the lengths of its input"


class Mismatch(Exception):
    """Why a layer is none of our operators, in plain words."""


class Unsafe(Mismatch):
    """The forward does something that no other input would make a norm."""


class Watcher(TorchFunctionMode):
    """`earlier` watched the same forward on an input whose free lengths were all different.

    A trusting one objects to nothing.
    """

    def __init__(self, earlier: "Watcher | None" = None, is_trusting: bool = False) -> None:
        super().__init__()
        self.objection: Mismatch | None = None  # kept, since a forward may catch it
        self.lengths_read: list[tuple[int, ...]] = []
        self._earlier = None if earlier is None else earlier.lengths_read
        self._is_trusting = is_trusting
        self._is_in_operation = False
        self._handed_out: dict[object, Any] = {}

    def object_to(self, mismatch: Mismatch) -> NoReturn:
        self.objection = mismatch
        raise mismatch

    def notice_decision(self) -> None:
        if not self._is_in_operation:
            self.object_to(Mismatch(_READS_LENGTHS))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._is_trusting:
            return function(*arguments, **keywords)
        spelled = getattr(function, "__name__", "?")
        spelled = function.__self__.__name__ if spelled == "__get__" else spelled
        name = spelled.strip("_")
        if name not in _LENGTH_READS and (reason := _objection(spelled, arguments, keywords)):
            self.object_to(Unsafe(reason))
        self._is_in_operation = True
        try:
            result = function(*_plain(arguments), **keywords)
        finally:
            self._is_in_operation = False
        if name not in _LENGTH_READS:
            return result
        if isinstance(result, tuple):
            return _Shape(self._marked(result))
        (length,) = self._marked((result,))
        if name == "len" and isinstance(length, _Free):  # len() would strip the mark
            self.notice_decision()
        return length

    def _marked(self, lengths: tuple[int, ...]) -> list[Any]:
        self.lengths_read.append(lengths)
        if self._earlier is None:
            return list(lengths)
        index = len(self.lengths_read) - 1
        if index >= len(self._earlier) or len(self._earlier[index]) != len(lengths):
            self.notice_decision()
        # A length is one object, so that equal shapes compare equal by identity, unnoticed.
        return [
            now if now == then else self._handed_out.setdefault((lengths, axis), _Free(now, self))
            for axis, (now, then) in enumerate(zip(lengths, self._earlier[index], strict=True))
        ]


def _objection(spelled: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> str | None:
    name = spelled.strip("_")
    if spelled == "__float__" and not arguments[0].is_floating_point():  # a count of batches
        return None
    if spelled in ("__float__", "__int__", "__bool__", "__index__", "item", "tolist", "numpy"):
        return _READS_VALUES
    if name == "getitem":
        index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        is_whole = all(each is None or each is ... or _is_full(each) for each in index)
        return None if is_whole else "its forward takes a part of a tensor"
    if name in ("clamp", "clip") and keywords.get("max", (*arguments, None, None)[2]) is None:
        return None
    if name in _OPERATIONS or (name == "squeeze" and len(arguments) + len(keywords) > 1):
        return None
    return f"its forward calls {name}, which is no part of pynorm's operators"


def _is_full(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


class _Shape(tuple[Any, ...]):
    """`torch.Size`, whose `numel` would strip the marks."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Shape(found) if isinstance(index, slice) else found


class _Free:
    """A number that follows from a length that may be anything.

    It is no int, since `0.5 * n` would then give a plain float without asking n.
    """

    def __init__(self, plain: Any, watcher: Watcher) -> None:
        self.plain, self.watcher = plain, watcher

    def __index__(self) -> int:  # for shapes
        return operator.index(self.plain)


def _plain(values: Sequence[Any]) -> list[Any]:
    return [each.plain if isinstance(each, _Free) else each for each in values]


def _deciding(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands[0].watcher.notice_decision()
        return function(*_plain(operands))

    return method


def _marking(function: Callable[..., Any], step: int) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = function(*_plain(operands)[::step])
        return _Free(result, operands[0].watcher) if isinstance(result, (int, float)) else result

    return method


# What else a forward tries with such a number is an error, which leaves its layer as it is.
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(_Free, f"__{_name}__", _deciding(getattr(operator, _name)))
for _function in bool, hash, int, float:
    setattr(_Free, f"__{_function.__name__}__", _deciding(_function))
for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(_Free, f"__{_name}__", _marking(getattr(operator, _name), 1))
    setattr(_Free, f"__r{_name}__", _marking(getattr(operator, _name), -1))
