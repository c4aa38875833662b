"""The CPU benchmark's results as a table, a summary and a chart."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
FLOOR_BYTES = 2**20  # smaller arrays are timed on call overhead, not on memory


def _best_peer(row: Row) -> str | None:
    peers = row["seconds"].keys() - {"pynorm", "floor"}
    return min(peers, key=row["seconds"].get, default=None)


def _speedup(row: Row, peer: str | None) -> float:
    return row["seconds"][peer] / row["seconds"]["pynorm"]


def _over_floor(row: Row, name: str | None = "pynorm") -> float:
    return row["seconds"][name] / row["seconds"]["floor"]


def _pairs(results: dict[str, Any]) -> list[tuple[Row, Row]]:
    return list(zip(results["rows"][::2], results["rows"][1::2], strict=True))


def table(results: dict[str, Any]) -> str:
    """Markdown, with a line per case. The errors are of y, ours and then the fastest peer's."""

    def cells(row: Row) -> list[str]:
        peer, microseconds = _best_peer(row), row["seconds"]["pynorm"] * 1e6
        return [
            f"{microseconds:.{int(microseconds < 100)}f}",
            f"{_over_floor(row):.2f}" if row["bytes"] >= FLOOR_BYTES else "",
            f"{_speedup(row, peer):.2f} {peer}" if peer else "",
        ]

    lines = [
        [
            "Case",
            "fwd µs",
            "÷ floor",
            "Speed-up",
            "step µs",
            "÷ floor",
            "Speed-up",
            "Error",
            "Peer's",
        ]
    ]
    for fwd, step in _pairs(results):
        errors = [
            f"{fwd['errors'][name]:.0e}" if name else "" for name in ("pynorm", _best_peer(fwd))
        ]
        lines.append([fwd["case"], *cells(fwd), *cells(step), *errors])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def summary(results: dict[str, Any]) -> str:
    rows, lines = results["rows"], []

    def describe(title: str, ratios: list[tuple[float, Row]], worst: Any) -> None:
        if ratios:
            ratio, row = worst(ratios, key=lambda pair: pair[0])
            mean = geometric_mean(ratio for ratio, _ in ratios)
            lines.append(f"{title}: {mean:.2f}; worst {ratio:.2f}, {row['case']} {row['mode']}")

    best = [(_speedup(row, _best_peer(row)), row) for row in rows if _best_peer(row)]
    describe("Speed-up over the best peer", best, min)
    for peer in results["peers"]:
        describe(
            f"  over {peer}", [(_speedup(r, peer), r) for r in rows if peer in r["seconds"]], min
        )
    large = [row for row in rows if row["bytes"] >= FLOOR_BYTES]
    describe("Time over the floor", [(_over_floor(row), row) for row in large], max)
    lines += [f"Lost: {row['case']} {row['mode']}, {ratio:.2f}" for ratio, row in best if ratio < 1]
    return "\n".join([*lines, "Means are geometric. " + _conditions(results)])


def _conditions(results: dict[str, Any]) -> str:
    machine = results["machine"]
    return f"{machine['cpu']}, {machine['isa']}, {machine['threads']} threads."


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    pairs = [pair for pair in _pairs(results) if pair[0]["bytes"] >= FLOOR_BYTES]
    figure = Figure(figsize=(10, 1.4 + 0.3 * len(pairs)), layout="constrained")
    for mode, axes in enumerate(figure.subplots(1, 2, sharex=True, sharey=True)):
        for place, pair in enumerate(pairs):
            row, labelled = pair[mode], place == mode == 0
            ours = _over_floor(row)
            if peer := _best_peer(row):
                theirs = _over_floor(row, peer)
                axes.plot([ours, theirs], [place] * 2, color="0.82", linewidth=2)
                axes.plot(
                    theirs, place, "s", color="#d9822b", label="best peer" if labelled else None
                )
            axes.plot(ours, place, "o", color="#1565c0", label="pynorm" if labelled else None)
        axes.axvline(1, color="0.3", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set(
            title=("forward", "forward and backward")[mode],
            xlabel="time ÷ memory floor (less is better)",
        )
        axes.set_yticks(range(len(pairs)), [pair[0]["case"] for pair in pairs], fontsize=9)
        axes.set_ylim(len(pairs) - 0.5, -0.5)
        axes.grid(axis="x", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.suptitle(_conditions(results), x=0.01, ha="left", fontsize=10)
    figure.savefig(path, dpi=110)
