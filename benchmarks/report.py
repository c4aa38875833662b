"""Results as Markdown: tables of cases, their means, and the commands that repeat a case."""

import importlib.metadata
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

import pynorm
from benchmarks.contest import Figures, Results, Row

_FLOOR_BYTES = 2**20  # smaller arrays are timed on the cost of a call, not on memory
_PEER_PACKAGES = {"jax": "jax", "onnx": "onnxruntime", "liger": "liger-kernel"}


def conditions(device: str, peers: Iterable[str] = ()) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{names[0] if names else platform.machine()}, {pynorm.info()['isa']}"
    packages = ["torch", *(_PEER_PACKAGES[peer] for peer in peers if peer in _PEER_PACKAGES)]
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    return ", ".join([torch.cuda.get_device_name() if device == "cuda" else cpu, *versions])


class Comparison(NamedTuple):
    """One of ours beside the others, on a case in one mode."""

    row: Row
    ours: Figures
    peers: dict[str, Figures]
    floor: Figures | None

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=lambda peer: median(self.peers[peer]["seconds"]), default=None)

    def speedup(self, peer: str | None = None) -> float:
        return ratio(self.peers[peer or self.best_peer], self.ours)


def ratio(above: Figures, below: Figures) -> float:
    """Round by round, so that a slow spell of the machine cancels."""
    return median(a / b for a, b in zip(above["seconds"], below["seconds"], strict=True))


Table = dict[str, list[Comparison]]  # by mode


def tables(results: Results) -> dict[tuple[str, int], Table]:
    """For each of ours and each number of threads."""
    found: dict[tuple[str, int], Table] = {}
    for name in results["ours"]:
        for row in results["rows"]:
            for mode, figures in row["figures"].items():
                if name not in figures:
                    continue
                others = {n: each for n, each in figures.items() if n not in results["ours"]}
                floors = [others.pop(n) for n in list(others) if n.endswith("floor")]
                floor = min(floors, key=lambda each: median(each["seconds"]), default=None)
                floor = floor if row["bytes"] >= _FLOOR_BYTES else None
                table = found.setdefault((name, row["threads"]), {})
                table.setdefault(mode, []).append(Comparison(row, figures[name], others, floor))
    return found


def markdown(lines: Sequence[dict[str, str]]) -> str:
    """Each line has its cells by their headings. What follows a # only tells two headings apart."""
    if not lines:
        return ""
    columns = list(dict.fromkeys(heading for line in lines for heading in line))
    columns = [column for column in columns if any(line.get(column) for line in lines)]
    cells = [[column.partition("#")[0] for column in columns]]
    cells += [[line.get(column, "") for column in columns] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _number(value: float) -> str:
    return f"{value:.{int(value < 100)}f}"


def _cases(name: str, table: Table) -> str:
    everything = [each for comparisons in table.values() for each in comparisons]
    is_slow = min(median(each.ours["seconds"]) for each in everything) > 1e-3
    unit, scale = ("ms", 1e3) if is_slow else ("µs", 1e6)
    names_peer = len({peer for each in everything for peer in each.peers}) > 1
    lines = {each.row["case"]: {"Case": each.row["case"]} for each in everything}
    for mode, comparisons in table.items():
        for each in comparisons:
            peer = each.best_peer
            cells = {
                f"{mode}, {unit}": _number(median(each.ours["seconds"]) * scale),
                "÷ floor": f"{ratio(each.ours, each.floor):.2f}" if each.floor else "",
                "Speed-up": f"{each.speedup():.2f}" + f" {peer}" * names_peer if peer else "",
            }
            for key, heading, factor in (
                ("host_seconds", "Host, µs", 1e6),
                ("peak_bytes", "Peak, MiB", 2**-20),
                ("kept_bytes", "Kept, MiB", 2**-20),
            ):
                pair = [side[key] for side in (each.peers.get(peer, {}), each.ours) if key in side]
                cells[heading] = " → ".join(_number(value * factor) for value in pair)
            lines[each.row["case"]] |= {f"{heading}#{mode}": c for heading, c in cells.items()}
    for each in table.get("forward", ()):
        for heading, who in ("Error", name), ("Peer's", each.best_peer):
            if who in each.row["errors"]:
                lines[each.row["case"]][heading] = f"{each.row['errors'][who]:.0e}"
    return markdown([*lines.values()])


def _means(comparisons: list[Comparison]) -> dict[str, str]:
    def cell(ratios: list[float], worst: float = 0) -> str:
        return f"{geometric_mean(ratios):.2f} ({worst or min(ratios):.2f})" if ratios else ""

    peers = dict.fromkeys(peer for each in comparisons for peer in each.peers)
    cells = {"Cases": str(len(comparisons))}
    if len(peers) > 1:
        cells["Over the best peer"] = cell([each.speedup() for each in comparisons if each.peers])
    for peer in peers:
        cells[f"Over {peer}"] = cell([c.speedup(peer) for c in comparisons if peer in c.peers])
    over_floor = [ratio(each.ours, each.floor) for each in comparisons if each.floor]
    return cells | {"Time ÷ floor": cell(over_floor, max(over_floor, default=0))}


def _title(name: str, threads: int) -> str:
    return f"{name}, {threads} thread{'s' * (threads > 1)}"


def _repeat(results: Results, row: Row) -> str:
    return f"    {results['command']} --threads {row['threads']} --case {shlex.quote(row['case'])}"


def _remarks(results: Results) -> Iterator[str]:
    for key, table in tables(results).items():
        for mode, comparisons in table.items():
            ranked = sorted((each for each in comparisons if each.peers), key=Comparison.speedup)
            for place, each in enumerate(ranked):
                if place == 0 or each.speedup() < 1:
                    verdict = "Lost" if each.speedup() < 1 else "Worst"
                    figure = f"{each.speedup():.2f} of {each.best_peer}"
                    yield f"{verdict}: {_title(*key)}, {mode}, {each.row['case']}, {figure}"
                if place == 0 and results["command"]:
                    yield _repeat(results, each.row)
    for row in results["rows"]:
        for who, why in row["failures"].items():
            yield f"FAILED: {row['case']}, {who}: {why}\n{_repeat(results, row)}"


def text(results: Results) -> str:
    found = tables(results)
    parts = [f"{_title(*key)}:\n\n{_cases(key[0], table)}" for key, table in found.items()]
    means = [
        {"Geometric mean (worst)": _title(*key), "Pass": mode, **_means(comparisons)}
        for key, table in found.items()
        for mode, comparisons in table.items()
    ]
    parts += [markdown(means), "\n".join(_remarks(results)), results["conditions"]]
    return "\n\n".join(filter(None, parts))
