"""Checks and times pynorm beside its peers. docs/performance.md has the method."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

import torch

import pynorm
from benchmarks import report, sweep, workers
from benchmarks.contest import MODES, Case, Results
from benchmarks.norms import random_cases
from benchmarks.runner import Runner
from benchmarks.suites import SUITES

# Each has a `main` and options of its own.
STUDIES = {
    "ranks": ("benchmarks.ranks", "what synchronizing costs a batch norm"),
    "scratch": ("benchmarks.scratch", "the kernels' working memory on the CPU"),
    "census": ("benchmarks.census.count", "the norm calls of other libraries that convert takes"),
}
# With these, glibc keeps freed memory, so nobody is timed on page faults.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_NOT_REPEATED = ("suite", "filter", "case", "threads", "json", "chart", "jobs")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    about = {name: suite.about for name, suite in SUITES.items()}
    about |= {name: f"{text}; has its own --help" for name, (_, text) in STUDIES.items()}
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:14}{text}" for name, text in about.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="norms", metavar="SUITE", help="see below")
    add("--filter", default="", metavar="REGEX", help="run the cases whose names match")
    add("--case", metavar="NAME", help="run this case alone")
    add("--random", type=_positive, metavar="N", help="draw N norms in place of the suite's")
    add("--seed", type=int, default=0, help="of those")
    add("--tiny", action="store_true", help="shrink the cases, to try out the benchmark itself")
    add("--ours", nargs="+", metavar="NAME", help="NAME@avx2 or NAME@1 sets kernels or threads")
    add("--peers", nargs="*", metavar="NAME", help="an unknown name lists the known ones")
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        help="a step is both passes; a penalty is a second derivative",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--threads", nargs="+", type=_positive, metavar="N", help="run everyone on N cores")
    add("--rounds", type=_positive, default=5, help="turns that each contender takes")
    add("--no-check", action="store_true", help="do not check results: a quick look")
    add("--default-allocator", action="store_true", help="time page faults too")
    add("--sweep", metavar="REGEX", help="time the CUDA launch choices that match, and no peers")
    add("--jobs", type=int, default=0, help="processes that compile beforehand")
    add("--compile-only", action="store_true", help="stop after those")
    add("--json", type=Path, metavar="FILE", help="write the results, after each case")
    add("--chart", type=Path, metavar="FILE", help="draw the first table, as .png or .svg")
    add("--show", type=Path, metavar="FILE", help="report written results, and run nothing")
    return parser


def _command(parser: argparse.ArgumentParser, options: argparse.Namespace) -> str:
    words = [options.suite]
    for name, value in vars(options).items():
        if name not in _NOT_REPEATED and value != parser.get_default(name):
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return f"{parser.prog} {shlex.join(words)}"


def choose(options: argparse.Namespace) -> tuple[Runner, list[Case]]:
    given = {name: getattr(options, name) for name in ("ours", "peers", "modes")}
    changes = {name: tuple(value) for name, value in given.items() if value is not None}
    suite = dataclasses.replace(SUITES[options.suite], **changes)
    for name in *suite.ours, *suite.peers:
        if name.partition("@")[0] not in suite.contest.contenders:
            raise SystemExit(f"{name} is none of {', '.join(suite.contest.contenders)}")
    cases = suite.cases
    if options.random:
        cases = random_cases.draw(options.random, options.seed, options.device)
    cases = list(dict.fromkeys(case.tiny() if options.tiny else case for case in cases))
    cases = [
        c for c in cases if re.search(options.filter, str(c)) and options.case in (None, str(c))
    ]
    if not cases:
        raise SystemExit(f"no case of {options.suite} matches {options.case or options.filter!r}")
    turn_seconds = 0 if options.tiny else Runner.turn_seconds
    return Runner(suite, options.device, options.rounds, not options.no_check, turn_seconds), cases


def run(options: argparse.Namespace, command: str) -> tuple[Results, bool]:
    """The results, and whether they are whole."""
    runner, cases = choose(options)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA device")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler that measures memory
    if not options.default_allocator:
        os.environ.update(_KEEP_MEMORY)  # for the workers
    ours, peers, measure = list(runner.suite.ours), runner.suite.peers, runner.measure
    if options.sweep is not None:
        trial = sweep.Sweep(runner, options.sweep)
        ours, peers, measure = list(trial.choices), (), trial.measure
    compiled = [name for name in (*ours, *peers) if re.search("compile|backend|liger", name)]
    workers.side_by_side(runner.compile, [(c, n) for n in compiled for c in cases], options.jobs)
    if options.compile_only:
        sys.exit()

    conditions = report.conditions(options.device, peers)
    results = Results(command=command, conditions=conditions, ours=ours, rows=[])
    counts = options.threads or runner.suite.threads or [pynorm.get_num_threads()]
    total = len(counts) * len(cases)
    with contextlib.suppress(KeyboardInterrupt):  # what has been measured is still reported
        for threads in counts:
            for row in workers.rows(measure, cases, options.device, threads):
                results["rows"].append(row)
                print(f"{len(results['rows'])} of {total}: {row['case']}", file=sys.stderr)
                if options.json:
                    options.json.write_text(json.dumps(results) + "\n")
    return results, len(results["rows"]) == total


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in STUDIES:
        return importlib.import_module(STUDIES[sys.argv[1]][0]).main(sys.argv[2:])
    parser = make_parser()
    options = parser.parse_args()
    if options.show:
        results, is_whole = json.loads(options.show.read_text()), True
    else:
        results, is_whole = run(options, _command(parser, options))
    print(report.text(results))
    if options.chart and report.tables(results):
        importlib.import_module("benchmarks.chart").draw(results, options.chart)
    sys.exit(not is_whole or any(row["failures"] for row in results["rows"]))


if __name__ == "__main__":
    main()
