"""Tries the other values of each choice in the CUDA launch table, one choice at a time."""

import argparse
import contextlib
import importlib
import json
import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import gpu_cases
import gpu_contenders
import gpu_jobs
from gpu_exact import NEGATIVE_SLOPES, Exact
from gpu_jobs import Row, attempt
from gpu_report import DIRECTIONS, figure
from gpu_timing import Timer
from workloads import Workload

Choice = tuple[str, int, list[int]]  # its name, its present value, and the values to try
LEAST_NOISE, LEAST_NOISE_MICROSECONDS = 0.015, 0.15


def _cuda() -> Any:
    return importlib.import_module("pynorm._cuda")


@contextlib.contextmanager
def _chosen(name: str, value: int, present: int) -> Iterator[None]:
    _cuda().set_launch_choice(name, value)
    try:
        yield
    finally:
        _cuda().set_launch_choice(name, present)


def _usual(row: Row, direction: str) -> float:
    return median(times[direction] for times in row["present"])


def _differs(row: Row, times: dict[str, float], direction: str) -> bool:
    """Whether a time is further from the usual one than the present values' times are apart."""
    repeats, usual = [each[direction] for each in row["present"]], _usual(row, direction)
    noise = max(max(repeats) - min(repeats), LEAST_NOISE * usual, LEAST_NOISE_MICROSECONDS)
    return abs(times[direction] - usual) > noise


def _nearer_to_usual(row: Row, *timings: dict[str, float]) -> dict[str, float]:
    return {
        d: min((abs(times[d] - _usual(row, d)), times[d]) for times in timings)[1]
        for d in DIRECTIONS
    }


def measure(table: list[Choice], device: str, timer: Timer, work: Workload, row: Row) -> None:
    timer.make_room()
    sets, ours = gpu_cases.make_sets(work, device), gpu_contenders.ours(work)
    timed = partial(timer.device, ours, sets)
    exact = Exact(work, sets[0], ours.step(sets[0])["y"])
    timed()  # the first finds the card idle
    row |= {"present": [timed(), timed()], "others": {}}
    for index, (name, present, values) in enumerate(table):
        for value in (value for value in values if value != present):
            with attempt(row, f"{name}={value}"), _chosen(name, value, present):
                times = timed()
                if any(_differs(row, times, direction) for direction in DIRECTIONS):
                    times = _nearer_to_usual(row, times, timed())  # a difference must show twice
                    results = ours.step(sets[0])
                    if work.activation in NEGATIVE_SLOPES:
                        exact = Exact(work, sets[0], results["y"])
                    if misses := exact.misses(results):
                        raise ArithmeticError(misses)
                row["others"].setdefault(name, {})[str(value)] = times
        if index % 6 == 5 or index == len(table) - 1:
            row["present"].append(timed())


def describe(choice: Choice, rows: list[Row]) -> str:
    """Speed-ups over the present value, on the cases and directions that some value changes."""
    name, present, values = choice
    tried = [(row, row.get("others", {}).get(name, {})) for row in rows]
    affected = [
        (row, others, direction)
        for row, others in tried
        for direction in DIRECTIONS
        if any(_differs(row, times, direction) for times in others.values())
        and min(times[direction] for times in (*others.values(), *row["present"])) > 0
    ]
    means, lines = {present: 1.0}, []
    for value in (value for value in values if value != present):
        changes = sorted(
            (_usual(row, d) / others[str(value)][d], f"{row['case']} {d}", _usual(row, d))
            for row, others, d in affected
            if str(value) in others
        )
        if failures := sum(f"{name}={value}" in row["failures"] for row in rows):
            lines.append(f"  {value}: FAILED on {failures} cases")
        elif changes:
            means[value] = geometric_mean(change[0] for change in changes)
            high, low = (
                f"{ratio:.2f} {case} ({figure(usual)} → {figure(usual / ratio)})"
                for ratio, case, usual in (changes[-1], changes[0])
            )
            lines.append(f"  {value}: {means[value]:.3f}; best {high}; worst {low}")
    best = max(means, key=means.__getitem__)
    verdict = "keep" if best == present else f"BEST IS {best}, {means[best]:.3f} times as fast"
    return "\n".join([f"{name} = {present}: {verdict}; changes {len(affected)} timings", *lines])


def show(results: dict[str, Any]) -> None:
    print("\nSpeed-ups are geometric means over the timings that a choice changes. Times in µs.")
    for choice in results["table"]:
        print(describe(choice, results["rows"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gpu_cases.add_options(parser)
    gpu_jobs.add_options(parser, compiles=False)
    add = parser.add_argument
    add("--names", default="", metavar="REGEX", help="try the choices whose names match")
    add("--show", type=Path, metavar="JSON", help="report saved results, and time nothing")
    options = parser.parse_args()
    if options.show:
        return show(json.loads(options.show.read_text()))
    cases, machine = gpu_cases.choose(options), gpu_jobs.machine(options.device)
    table = [choice for choice in _cuda().launch_table() if re.search(options.names, choice[0])]
    if not table:
        parser.error(f"no choice's name matches {options.names!r}")

    results = {"machine": machine, "table": table, "rows": []}
    each = partial(measure, table, options.device, Timer(options.device, rounds=3))
    start = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):  # what has been measured is still reported
        for work, row in gpu_jobs.one_by_one(each, cases, options.device):
            results["rows"].append({"case": gpu_cases.label(work), **row})
            gpu_jobs.save(results, options.json)
    print(f"Swept {len(results['rows'])} cases in {time.monotonic() - start:.0f} s.")
    show(results)
    gpu_jobs.finish(results, len(cases))


if __name__ == "__main__":
    main()
