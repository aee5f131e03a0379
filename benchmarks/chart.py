"""`python -m benchmarks.chart RESULTS.json CHART.png`. It runs in the peers' environment, with matplotlib."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

_PANELS = [
    ("pods", "cpu", "Sync: CPU for each Pod (µs)"),
    ("pods", "memory", "Cache: memory for each Pod (KiB)"),
    ("watch", "single", "Watch: CPU for each event (µs)"),
]


def draw(raw: Path, image: Path) -> None:
    tables = json.loads(raw.read_text())["tables"]
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, (part, key, title) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        samples = tables[part]["rows"][key]["samples"] if part in tables else {}
        for name in sorted(samples, key=lambda name: -statistics.median(samples[name])):
            median, least, most = statistics.median(samples[name]), min(samples[name]), max(samples[name])
            colour = "#1f6feb" if name == "kube-informer" else "#afb8c1"
            axes.barh(name, median, xerr=[[median - least], [most - median]], color=colour, ecolor="#57606a")
            text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
            axes.annotate(text, (most, name), xytext=(4, 0), textcoords="offset points", va="center")
        axes.margins(x=0.15)
    figure.supxlabel("Shorter is better. Bars are medians, and lines the range of the rounds.", fontsize=9)
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]))
