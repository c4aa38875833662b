"""A report as a picture: its first table, or for models their time and memory."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.contest import Results

_COLOURS = ("#1565c0", "#d9822b", "#2e7d32", "#6a1b9a")
# A panel's title, its mode, and the figure that it shows.
_PANELS = [
    ("Inference time", "forward", "seconds"),
    ("Training time", "step", "seconds"),
    ("Activations kept", "step", "kept_bytes"),
    ("Peak memory in training", "step", "peak_bytes"),
]


def draw(results: Results, path: Path) -> None:
    (_, threads), table = next(iter(report.tables(results).items()))
    has_memory = any("kept_bytes" in each.ours and each.peers for each in table.get("step", ()))
    figure = (_time_and_memory if has_memory else _times)(results)
    figure.suptitle(f"{results['conditions']}; threads: {threads}", x=0.01, ha="left", fontsize=9)
    figure.savefig(path, dpi=110)


def _share(comparison: report.Comparison, key: str) -> float:
    if key == "seconds":
        return 1 / comparison.speedup()
    return comparison.ours[key] / comparison.peers[comparison.best_peer][key]


def _time_and_memory(results: Results) -> Figure:
    """Each of ours as a share of the best peer's."""
    tables = report.tables(results)
    threads = next(iter(tables))[1]
    ours = {name: table for (name, count), table in tables.items() if count == threads}
    cases = list(dict.fromkeys(row["case"] for row in results["rows"]))
    figure = Figure(figsize=(11, 1.2 + 0.24 * len(ours) * len(cases)), layout="constrained")
    panels, height = figure.subplots(1, len(_PANELS), sharex=True, sharey=True), 0.8 / len(ours)
    for axes, (title, mode, key) in zip(panels, _PANELS, strict=True):
        for index, (name, table) in enumerate(ours.items()):
            shown = [each for each in table.get(mode, ()) if each.peers]
            places = [cases.index(each.row["case"]) + (index + 0.5) * height for each in shown]
            shares = [100 * _share(each, key) for each in shown]
            bars = axes.barh(places, shares, height, color=_COLOURS[index % 4], label=name)
            axes.bar_label(bars, fmt="%.0f", label_type="center", color="white", fontsize=8)
        axes.axvline(100, color="0.3", linewidth=1)
        axes.set(title=title, xlabel="% of PyTorch's (less is better)")
        axes.set_yticks([place + 0.4 for place in range(len(cases))], cases, fontsize=9)
        axes.set_ylim(len(cases), -0.2)
        axes.spines[["top", "right"]].set_visible(False)
    legend = panels[-1].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower left", ncols=len(ours), frameon=False)
    return figure


def _times(results: Results) -> Figure:
    """Times over the floor's, or over the best peer's where no floor was timed."""
    (name, _), table = next(iter(report.tables(results).items()))
    everything = [each for comparisons in table.values() for each in comparisons]
    has_floor = any(each.floor for each in everything)
    shown = [each for each in everything if (each.floor if has_floor else each.peers)]
    cases = list(dict.fromkeys(each.row["case"] for each in shown))
    figure = Figure(figsize=(10, 1.4 + 0.28 * len(cases)), layout="constrained")
    (panels,) = figure.subplots(1, len(table), sharex=True, sharey=True, squeeze=False)
    for axes, (mode, comparisons) in zip(panels, table.items(), strict=True):
        for each in filter(shown.__contains__, comparisons):
            place, peer = cases.index(each.row["case"]), each.peers.get(each.best_peer)
            ours = report.ratio(each.ours, each.floor or peer)
            if peer:
                theirs = report.ratio(peer, each.floor or peer)
                axes.plot([ours, theirs], [place] * 2, color="0.82", linewidth=2)
                axes.plot(theirs, place, "s", color="#d9822b", label="best peer")
            axes.plot(ours, place, "o", color="#1565c0", label=name)
        axes.axvline(1, color="0.3", linewidth=1, zorder=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        baseline = "memory floor" if has_floor else "best peer's"
        axes.set(title=mode, xlabel=f"time ÷ {baseline} (less is better)")
        axes.set_yticks(range(len(cases)), cases, fontsize=9)
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.grid(axis="x", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower right", ncols=2, frameon=False)
    return figure
