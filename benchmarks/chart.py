"""The first table of a report as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.contest import Results


def draw(results: Results, path: Path) -> None:
    """Times over the floor's, or over the best peer's where no floor was timed."""
    (name, threads), table = next(iter(report.tables(results).items()))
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
    figure.suptitle(f"{results['conditions']}; threads: {threads}", x=0.01, ha="left", fontsize=9)
    figure.savefig(path, dpi=110)
