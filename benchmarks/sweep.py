"""Tries the other values of each choice in the CUDA launch table, one choice at a time.

A row holds only the values that change its time, so a mean is over the cases that a value affects.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator
from statistics import median

import torch

from benchmarks.contest import Case, Figures, Row
from benchmarks.runner import Runner
from benchmarks.workers import attempt

_LEAST_NOISE, _LEAST_NOISE_SECONDS = 0.015, 0.15e-6


class Sweep:
    def __init__(self, runner: Runner, pattern: str) -> None:
        self.runner = runner
        self.choices = {
            f"{name}={value}": (name, value, present)
            for name, present, values in importlib.import_module("pynorm._cuda").launch_table()
            for value in values
            if value != present and re.search(pattern, name)
        }
        if not self.choices:
            raise SystemExit(f"no launch choice matches {pattern!r}")

    @contextlib.contextmanager
    def _chosen(self, label: str) -> Iterator[None]:
        name, value, present = self.choices[label]
        choose = importlib.import_module("pynorm._cuda").set_launch_choice
        choose(name, value)
        try:
            yield
        finally:
            choose(name, present)

    def measure(self, case: Case, row: Row) -> None:
        runner, (ours, *_) = self.runner, self.runner.suite.ours
        contest = runner.suite.contest(case, runner.device, runner.timer.begin_case(case.nbytes))
        entry = contest.enter(ours)

        def timed() -> dict[str, float]:
            times = {}
            for mode in runner.suite.modes:
                with torch.set_grad_enabled(mode != "forward"):
                    if calls := runner.warmed_up(entry, mode):
                        times[mode] = median(runner.timer.turn(calls, runner.rounds)["seconds"])
            return times

        def changed(times: dict[str, float]) -> list[str]:
            return [mode for mode in times if abs(times[mode] - usual[mode]) > noise[mode]]

        _, *repeats = (timed() for _ in range(4))  # the first finds the card idle
        usual, noise = {}, {}
        for mode in repeats[0]:
            least, usual[mode], most = sorted(times[mode] for times in repeats)
            noise[mode] = max(most - least, _LEAST_NOISE * usual[mode], _LEAST_NOISE_SECONDS)
            row["figures"][mode] = {"the present value": Figures(seconds=[usual[mode]])}
        for label in self.choices:
            with attempt(row, label), self._chosen(label):
                if not changed(first := timed()):
                    continue
                second = timed()  # a difference must show twice
                nearer = {
                    m: min(first[m], second[m], key=lambda t: abs(t - usual[m])) for m in usual
                }
                if changed(nearer) and runner.check:
                    contest.check(ours, runner.suite.modes, True)
                for mode in changed(nearer):
                    row["figures"][mode][label] = Figures(seconds=[nearer[mode]])
