"""What the runner asks of a case, and the format of its results."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypedDict

Call = Callable[[], Any]
MODES = ("forward", "backward", "step", "penalty")


@dataclasses.dataclass(frozen=True)
class Passes:
    """A contender's calls on one set of inputs."""

    forward: Call  # keeps nothing for a backward pass
    # Runs the forward pass of training and returns its backward pass, which can be repeated if the
    # argument is true. None where there are no gradients.
    record: Callable[[bool], Call] | None = None
    step: Call | None = None  # where a compiler takes both passes together
    # A second derivative: with g as the gradient of sum(dy * y²) / 2 by x, those of sum(g²) / 2.
    penalty: Call | None = None
    planned_bytes: Callable[[str], int] | None = None  # for a mode, where a compiler plans memory

    def call(self, mode: str) -> Call | None:
        if mode == "forward":
            return self.forward
        if mode == "penalty":
            return self.penalty
        if (record := self.record) is None:
            return None
        return record(True) if mode == "backward" else self.step or (lambda: record(False)())


class WrongResult(Exception):
    """A contender does not compute the case, so it is not timed."""


class Contest(Protocol):
    """A case with its inputs on a device."""

    contenders: tuple[str, ...]

    def __init__(self, case: Any, device: str, sets: int) -> None: ...

    def enter(self, contender: str) -> list[Passes]:
        """For each set of inputs. Empty if that contender cannot run the case."""

    def check(self, contender: str, modes: tuple[str, ...], is_ours: bool) -> float | None:
        """Raises WrongResult, or returns the error of y where the report should show it."""


class Case(Protocol):
    """A row of a suite. Its name is `str(case)`."""

    @property
    def nbytes(self) -> int:
        """Of x, or 0 for a model."""

    def tiny(self) -> "Case": ...


class Figures(TypedDict, total=False):
    seconds: list[float]  # per call, in each round
    host_seconds: float  # to queue a call on a GPU
    peak_bytes: int  # beyond the inputs and parameters
    kept_bytes: int  # from the forward pass for the backward one


class Row(TypedDict):
    case: str
    bytes: int
    threads: int
    figures: dict[str, dict[str, Figures]]  # by mode and contender
    errors: dict[str, float]  # of y, by contender
    failures: dict[str, str]


class Results(TypedDict):
    command: str
    conditions: str
    ours: list[str]
    rows: list[Row]


def new_row(case: Case, threads: int) -> Row:
    return Row(
        case=str(case), bytes=case.nbytes, threads=threads, figures={}, errors={}, failures={}
    )
