"""The results of `benchmarks.race` as a bar chart."""

from itertools import cycle
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

GATEWAY_COLOURS = ("#1f6feb", "#8fb8f6")
BASELINE_COLOURS = ("#c4c9cf", "#6e7781", "#d9c7a7", "#8a7350", "#b5cfb8", "#587a5c")
MAX_LEGEND_COLUMNS = 4


def draw_chart(rates_by_workload: dict[str, dict[str, float]], output_path: Path) -> None:
    labels = list(next(iter(rates_by_workload.values())))
    gateway_colours, baseline_colours = cycle(GATEWAY_COLOURS), cycle(BASELINE_COLOURS)
    figure = Figure(figsize=(max(8, 1.6 * len(labels)), 3.4), layout="constrained")
    axes, bar_width = figure.subplots(), 0.86 / len(labels)
    for label_index, label in enumerate(labels):
        offset = (label_index - (len(labels) - 1) / 2) * bar_width
        centres = [index + offset for index in range(len(rates_by_workload))]
        heights = [rates[label] for rates in rates_by_workload.values()]
        colour = next(gateway_colours if label.startswith("decisiond") else baseline_colours)
        axes.bar_label(axes.bar(centres, heights, bar_width, label=label, color=colour), fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(rates_by_workload)), list(rates_by_workload))
    axes.set_ylabel("questions a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=min(len(labels), MAX_LEGEND_COLUMNS), frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "race"}):
        figure.savefig(output_path, metadata={"Date": None, "Creator": None})
