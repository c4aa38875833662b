"""Checks and times one case, with its contenders in turns."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator

import torch
import torch._dynamo.config
import torch._functorch.config

import pynorm
from benchmarks import timers
from benchmarks.contest import Call, Case, Contest, Figures, Passes, Row, WrongResult
from benchmarks.suites import Suite
from benchmarks.workers import attempt
from pynorm import _core


@contextlib.contextmanager
def _setting(contender: str) -> Iterator[None]:
    """What follows an @ in a contender's name is pynorm's instruction set or number of threads."""
    setting = contender.partition("@")[2]
    isa, threads = _core.isa(), pynorm.get_num_threads()
    if setting.isdigit():
        pynorm.set_num_threads(int(setting))
    elif setting:
        _core.set_isa(setting)
    try:
        yield
    finally:
        _core.set_isa(isa)
        pynorm.set_num_threads(threads)


@contextlib.contextmanager
def _fresh_compiler() -> Iterator[None]:
    torch.compiler.reset()
    with (
        torch._functorch.config.patch(donated_buffer=False),  # or backward could not be repeated
        torch._dynamo.config.patch(recompile_limit=64),  # a model's variants share their code
    ):
        yield


@dataclasses.dataclass
class Runner:
    suite: Suite
    device: str
    rounds: int
    check: bool = True
    turn_seconds: float = 0.02

    @functools.cached_property
    def timer(self) -> timers.CpuTimer:
        if self.device == "cpu":
            return timers.CpuTimer(self.turn_seconds)
        return (timers.CudaGraphTimer if self.suite.graphs else timers.CudaTimer)(self.turn_seconds)

    def measure(self, case: Case, row: Row) -> None:
        with _fresh_compiler():
            contest = self.suite.contest(case, self.device, self.timer.begin_case(case.nbytes))
            entries: dict[str, list[Passes]] = {}
            for name in *self.suite.ours, *self.suite.peers:
                with attempt(row, name), _setting(name):
                    entries[name] = self._enter(contest, name, row)
            for mode in self.suite.modes:
                with torch.set_grad_enabled(mode != "forward"):
                    self._measure_mode(entries, mode, row)

    def compile(self, task: tuple[Case, str]) -> None:
        """Leaves a contender's kernels in the compilers' caches on disk."""
        case, name = task
        with _fresh_compiler():
            entry = self.suite.contest(case, self.device, 1).enter(name.partition("@")[0])
            for mode in self.suite.modes:
                with torch.set_grad_enabled(mode != "forward"):
                    self.warmed_up(entry, mode)

    def _enter(self, contest: Contest, name: str, row: Row) -> list[Passes]:
        contender, is_ours = name.partition("@")[0], name in self.suite.ours
        entry = contest.enter(contender)
        if entry and self.check:
            try:
                error = contest.check(contender, self.suite.modes, is_ours)
            except WrongResult as why:
                if is_ours:
                    raise
                print(f"{row['case']}: {name} is not timed, since {why}", file=sys.stderr)
                return []
            if error is not None:
                row["errors"][name] = error
        return entry

    @staticmethod
    def warmed_up(entry: list[Passes], mode: str) -> list[Call]:
        """The calls of a mode, after a first one that compiles, tunes and loads kernels."""
        calls = [call for passes in entry if (call := passes.call(mode))]
        for call in calls[:1]:
            call()
        return calls

    def _measure_mode(self, entries: dict[str, list[Passes]], mode: str, row: Row) -> None:
        calls: dict[str, list[Call]] = {}
        for name, entry in entries.items():
            with attempt(row, name), _setting(name):
                calls[name] = self.warmed_up(entry, mode)
        order = [name for name in calls if calls[name]]
        figures = {name: Figures(seconds=[]) for name in order}
        for count in self.timer.schedule(self.rounds):
            for name in order:
                with attempt(row, name), _setting(name):
                    turn = self.timer.turn(calls[name], count)
                    figures[name] |= turn | {"seconds": figures[name]["seconds"] + turn["seconds"]}
            order.reverse()  # so that nobody always follows the same one
        for name in order if self.suite.memory else ():
            with attempt(row, name), _setting(name):
                figures[name] |= self._memory(entries[name][0], calls[name][0], mode)
        row["figures"][mode] = {n: each for n, each in figures.items() if n not in row["failures"]}

    def _memory(self, passes: Passes, call: Call, mode: str) -> Figures:
        if passes.planned_bytes:
            return Figures(peak_bytes=passes.planned_bytes(mode))
        figures = Figures(peak_bytes=self.timer.memory(call)[0])
        if mode in ("backward", "step"):
            record = functools.partial(passes.record, False)
            # Autocast's copies of the weights are no activations. Here they stay in its cache.
            with torch.autocast(self.device, enabled=False):
                record()
                figures["kept_bytes"] = self.timer.memory(record)[1]
        return figures
