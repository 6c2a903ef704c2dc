"""Draws docs/h100.svg from the table "Against vLLM" of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import PercentFormatter

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = re.compile(r"^\| (\S+) \| `(\w+)` \| ([\d,]+) \| ([\d,]+) \| \S+ \| ([\d,]+) \|", re.MULTILINE)
ENGINES = {"Crosswind": "#1f6feb", "vLLM 0.26": "#9aa4af"}


def main() -> None:
    shares: dict[str, dict[str, list[float]]] = {}
    for model, workload, *cells in ROW.findall((DOCS / "benchmarks.md").read_text()):
        *rates, roofline = (float(cell.replace(",", "")) for cell in cells)
        shares.setdefault(model, {})[workload] = [rate / roofline for rate in rates]

    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, panels = plt.subplots(1, len(shares), figsize=(10, 3.2), sharey=True, layout="constrained")
    for panel, (model, workloads) in zip(panels, shares.items(), strict=True):
        places = np.arange(len(workloads))
        for index, (engine, colour) in enumerate(ENGINES.items()):
            heights = [pair[index] for pair in workloads.values()]
            bars = panel.bar(places + 0.4 * index - 0.2, heights, 0.4, label=engine, color=colour)
            panel.bar_label(bars, fmt="{:.0%}", fontsize=8)
        panel.set(title=model, xticks=places, xticklabels=list(workloads), ylim=(0, 1.05))
    panels[0].set_ylabel("Share of the H100's roofline")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "h100.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
