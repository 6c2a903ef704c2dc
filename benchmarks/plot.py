"""Draws docs/h100.svg from the first table under "H100" in docs/benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import PercentFormatter

DOCS = Path(__file__).resolve().parents[1] / "docs"
ENGINES = {"Crosswind": "#1f6feb", "vLLM 0.26": "#9aa4af"}


def read_shares() -> dict[str, dict[str, list[float]]]:
    """For each workload and model, the engines' rates as shares of the roofline."""
    section = (DOCS / "benchmarks.md").read_text().partition("## H100")[2]
    table = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table.splitlines())
    shares: dict[str, dict[str, list[float]]] = {workload: {} for workload in header[1:]}
    for model, *cells in rows:
        for models, cell in zip(shares.values(), cells, strict=True):
            *rates, roofline = (float(re.sub("[*,]", "", figure)) for figure in cell.split("/"))
            models[model] = [rate / roofline for rate in rates]
    return shares


def main() -> None:
    shares = read_shares()
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    figure, panels = plt.subplots(1, len(shares), figsize=(10, 3.8), sharey=True, layout="constrained")
    for panel, (workload, models) in zip(panels, shares.items(), strict=True):
        places = np.arange(len(models))
        for index, (engine, colour) in enumerate(ENGINES.items()):
            widths = [pair[index] for pair in models.values()]
            bars = panel.barh(places + 0.4 * index - 0.2, widths, 0.4, label=engine, color=colour)
            panel.bar_label(bars, fmt="{:.0%}", fontsize=8, padding=2)
        panel.set(title=workload, yticks=places, yticklabels=list(models), xlim=(0, 1.05))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    panels[0].invert_yaxis()
    figure.suptitle("Share of the H100's roofline")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "h100.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
