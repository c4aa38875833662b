"""Times pynorm on the CPU beside its peers and the memory floor."""

import argparse
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import checks
import contenders
import report
import timing
import workloads
from floor import FLOORS
from tqdm import tqdm
from workloads import Workload

import pynorm
from pynorm import _core

PACKAGES = {"eager": "torch", "compile": "torch", "jax": "jax", "onnx": "onnxruntime"}
MODES = ["fwd", "step"]


def measure(work: Workload, options: argparse.Namespace) -> Iterator[tuple[str, report.Row]]:
    """A row for each mode and instruction set. The sets share the times of peers and floor."""
    arrays, dy = work.arrays()
    makers = {"pynorm": contenders.ours} | {name: contenders.PEERS[name] for name in options.peers}
    entrants = {name: make(work, arrays, dy) for name, make in makers.items()}
    errors = {}
    if options.check:
        _core.set_isa(options.isas[0])  # the tests hold the others to the same bounds
        errors = checks.compare(work, entrants, checks.require_bounds(work, arrays, dy))
    ours = entrants.pop("pynorm")
    entrants |= dict.fromkeys(options.isas, ours)
    entrants |= {name: make(work, arrays, dy) for name, make in FLOORS.items()}

    def choose_isa(name: str) -> None:
        if name in options.isas:
            _core.set_isa(name)

    for mode in filter(ours.__contains__, options.modes):
        calls = {name: modes[mode] for name, modes in entrants.items() if mode in modes}
        seconds = timing.medians(calls, options.rounds, before_turn=choose_isa)
        others = {name: seconds[name] for name in options.peers if name in seconds}
        others["floor"] = min(seconds[name] for name in FLOORS)
        row = {"case": str(work), "mode": mode, "bytes": work.nbytes, "errors": errors}
        for isa in options.isas:
            yield isa, row | {"seconds": others | {"pynorm": seconds[isa]}}


def parse_arguments() -> argparse.Namespace:
    parser, info = argparse.ArgumentParser(description=__doc__), pynorm.info()
    add = parser.add_argument
    cases = parser.add_mutually_exclusive_group().add_argument
    cases("--fused", action="store_true", help="run the fused forms in place of the suite")
    cases("--random", type=int, metavar="N", help="draw N shapes in place of the suite")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--filter", default="", metavar="REGEX", help="run the cases whose names match")
    add("--peers", nargs="*", choices=list(PACKAGES), default=list(PACKAGES))
    add("--modes", nargs="+", choices=MODES, default=MODES)
    add("--isas", nargs="+", choices=info["available_isas"], default=[info["isa"]])
    add("--no-check", dest="check", action="store_false", help="do not check results: a quick look")
    add("--threads", type=int, help="run everyone on this many cores (default: all)")
    add("--rounds", type=int, default=5, help="turns that each contender takes")
    add("--default-allocator", action="store_true", help="time page faults too")
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--chart", type=Path, metavar="FILE", help="draw the results, as .png or .svg")
    add("--show", type=Path, metavar="FILE", help="report on written results, and run nothing")
    return parser.parse_args()


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.default_allocator:
        timing.restart_with_memory_kept()
    if arguments.threads:  # before the peers are imported, which size their pools by it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
        pynorm.set_num_threads(arguments.threads)
    if {"eager", "compile"} & set(arguments.peers):
        importlib.import_module("torch").set_num_threads(pynorm.get_num_threads())
    chosen = workloads.FUSED if arguments.fused else workloads.SUITE
    if arguments.random:
        chosen = workloads.draw(arguments.random, arguments.seed)
    chosen = [work for work in chosen if re.search(arguments.filter, str(work))]
    if not chosen:
        raise SystemExit(f"no case's name matches {arguments.filter!r}")
    versions = {name: importlib.metadata.version(PACKAGES[name]) for name in arguments.peers}
    runs: dict[str, list[report.Row]] = {isa: [] for isa in arguments.isas}
    for work in (progress := tqdm(chosen, unit="case", disable=None)):
        progress.set_description(str(work))
        for isa, row in measure(work, arguments):
            runs[isa].append(row)
    allocator = "default" if arguments.default_allocator else "memory kept"
    return {"machine": timing.machine(), "peers": versions, "allocator": allocator, "runs": runs}


def main() -> None:
    arguments = parse_arguments()
    results = json.loads(arguments.show.read_text()) if arguments.show else run(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.text(results))
    if arguments.chart:
        report.chart(results, arguments.chart)


if __name__ == "__main__":
    main()
