"""`python -m benchmarks.chart RESULTS.json CHART.png`. It runs in the peers' environment, with matplotlib."""

from __future__ import annotations

import json
import math
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

_PANELS = [
    ("pods", "cpu", "Sync: CPU for each Pod (µs)"),
    ("pods", "memory", "Cache: memory for each Pod (KiB)"),
    ("watch", "single", "Watch: CPU, one event (µs)"),
]


def draw(raw: Path, image: Path) -> None:
    tables = json.loads(raw.read_text())["tables"]
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    for axes, (part, key, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        measured = tables[part]["rows"][key]["samples"] if part in tables else {}
        samples = {name.replace(", as ", ", as\n"): each for name, each in measured.items()}
        names = sorted(samples, key=lambda name: -statistics.median(samples[name]))
        # One bar that is far longer than the rest would flatten them, so it is cut.
        limit = 1.4 * max(samples[names[1]]) if len(names) > 1 else math.inf
        for name in names:
            median, least, most = statistics.median(samples[name]), min(samples[name]), max(samples[name])
            colour = "#1f6feb" if name == "kube-informer" else "#afb8c1"
            if median > 2 * limit:
                most = limit
                axes.barh(name, limit, color=colour, hatch="//", edgecolor="white")
            else:
                spread = [[median - least], [most - median]]
                axes.barh(name, median, xerr=spread, color=colour, ecolor="#57606a")
            text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
            axes.annotate(text, (most, name), xytext=(4, 0), textcoords="offset points", va="center")
        axes.margins(x=0.15)
    note = "Shorter is better. Bars are medians, lines the range of the rounds. A striped bar is cut short."
    figure.supxlabel(note, fontsize=9)
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
