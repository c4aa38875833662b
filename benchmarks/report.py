"""The CPU benchmark's results as a table, a summary and a chart."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
FLOOR_BYTES = 2**20  # smaller arrays are timed on call overhead, not on memory


def best_peer(row: Row) -> str | None:
    peers = row["seconds"].keys() - {"pynorm", "floor"}
    return min(peers, key=row["seconds"].get, default=None)


def _speedup(row: Row, peer: str | None) -> float:
    return row["seconds"][peer] / row["seconds"]["pynorm"]


def _over_floor(row: Row, name: str | None = "pynorm") -> float:
    return row["seconds"][name] / row["seconds"]["floor"]


def _by_case(rows: list[Row]) -> dict[str, dict[str, Row]]:
    """Each case's rows by their mode. A quantized one has no step."""
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(row["case"], {})[row["mode"]] = row
    return cases


def markdown(heading: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *lines, strict=True)]
    lines = [heading, ["-" * width for width in widths], *lines]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def table(rows: list[Row]) -> str:
    """A line per case. The errors are of y, ours and then the fastest peer's."""

    def times(row: Row | None) -> list[str]:
        if row is None:
            return ["", "", ""]
        peer, microseconds = best_peer(row), row["seconds"]["pynorm"] * 1e6
        return [
            f"{microseconds:.{int(microseconds < 100)}f}",
            f"{_over_floor(row):.2f}" if row["bytes"] >= FLOOR_BYTES else "",
            f"{_speedup(row, peer):.2f} {peer}" if peer else "",
        ]

    def line(case: str, fwd: Row | None = None, step: Row | None = None) -> list[str]:
        names = ("pynorm", best_peer(fwd)) if fwd else (None, None)
        errors = [f"{fwd['errors'][n]:.0e}" if n and fwd["errors"] else "" for n in names]
        return [case, *times(fwd), *times(step), *errors]

    ratios = ["÷ floor", "Speed-up"]
    heading = ["Case", "fwd µs", *ratios, "step µs", *ratios, "Error", "Peer's"]
    return markdown(heading, [line(case, **modes) for case, modes in _by_case(rows).items()])


def _means(rows: list[Row], peers: list[str]) -> list[str]:
    def cell(ratios: list[float], worst: Any) -> str:
        return f"{geometric_mean(ratios):.2f} ({worst(ratios):.2f})" if ratios else ""

    best = [_speedup(row, peer) for row in rows if (peer := best_peer(row))]
    each = [[_speedup(row, peer) for row in rows if peer in row["seconds"]] for peer in peers]
    floor = [_over_floor(row) for row in rows if row["bytes"] >= FLOOR_BYTES]
    return [*(cell(ratios, min) for ratios in (best, *each)), cell(floor, max)]


def text(results: dict[str, Any]) -> str:
    """Markdown: a table for each instruction set, then the means and the cases lost."""
    runs, peers = results["runs"], list(results["peers"])
    heading = ["Geometric mean (worst)", "Speed-up over the best peer", *peers, "Time ÷ floor"]
    lost = [
        f"Lost on {isa}: {row['case']}, {row['mode']}, {_speedup(row, peer):.2f} {peer}"
        for isa, rows in runs.items()
        for row in rows
        if (peer := best_peer(row)) and _speedup(row, peer) < 1
    ]
    parts = [f"{isa}:\n\n{table(rows)}" for isa, rows in runs.items()]
    parts.append(markdown(heading, [[isa, *_means(rows, peers)] for isa, rows in runs.items()]))
    return "\n\n".join([*parts, "\n".join([*lost, _conditions(results)])])


def _conditions(results: dict[str, Any]) -> str:
    return f"{results['machine']['cpu']}, {results['machine']['threads']} threads"


def chart(results: dict[str, Any], path: Path) -> None:
    """Of the first instruction set."""
    from matplotlib.figure import Figure

    isa, rows = next(iter(results["runs"].items()))
    cases = _by_case([row for row in rows if row["bytes"] >= FLOOR_BYTES])
    figure = Figure(figsize=(10, 1.4 + 0.3 * len(cases)), layout="constrained")
    titles = {"fwd": "forward", "step": "forward and backward"}
    for mode, axes in zip(titles, figure.subplots(1, 2, sharex=True, sharey=True), strict=True):
        for place, row in enumerate(modes.get(mode) for modes in cases.values()):
            if row is None:
                continue
            labelled = place == 0 and mode == "fwd"
            ours = _over_floor(row)
            if peer := best_peer(row):
                theirs = _over_floor(row, peer)
                axes.plot([ours, theirs], [place] * 2, color="0.82", linewidth=2)
                axes.plot(
                    theirs, place, "s", color="#d9822b", label="best peer" if labelled else None
                )
            axes.plot(ours, place, "o", color="#1565c0", label="pynorm" if labelled else None)
        axes.axvline(1, color="0.3", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set(title=titles[mode], xlabel="time ÷ memory floor (less is better)")
        axes.set_yticks(range(len(cases)), list(cases), fontsize=9)
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.grid(axis="x", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.suptitle(f"{_conditions(results)}, {isa}", x=0.01, ha="left", fontsize=10)
    figure.savefig(path, dpi=110)
