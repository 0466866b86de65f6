"""The plot for the docs."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.figures import Figures

_COLOURS = {
    "stepwire": "#2563eb",
    "TypeScript stack": "#d97706",
    "Workflow Streams": "#d97706",
    "bare hub": "#9ca3af",
    "empty activities": "#9ca3af",
}


def _panels(figures: Figures) -> dict[str, dict[str, str]]:
    """For each title, the figure behind each bar."""

    def streams(name: str) -> dict[str, str]:
        ways = {"stepwire": "stepwire", "Workflow Streams": "workflow_streams", "bare hub": "hub"}
        return {label: f"latency.{name}.{way}.p50" for label, way in ways.items()}

    def turn(name: str) -> dict[str, str]:
        bars = {"stepwire": f"{name}.stepwire", "TypeScript stack": figures.faster_peer(name)}
        return bars | ({"empty activities": f"{name}.empty"} if f"{name}.empty" in figures else {})

    return {
        "Token latency, 1 stream": streams("one"),
        "Token latency, 20 streams": streams("twenty"),
        "POST to first token": turn("turn.first_token"),
        "POST to first token, turn 300": turn("turn_300.first_token"),
        "Tool result to next request": turn("turn.tool"),
        "Tool result to next request, turn 300": turn("turn_300.tool"),
        "Model's socket to viewer": turn("turn.token"),
        "Model's socket to viewer, turn 300": turn("turn_300.token"),
    }


def draw(figures: Figures, path: Path) -> None:
    plot = Figure(figsize=(9, 5.6), layout="constrained")
    plot.suptitle("Medians in milliseconds: shorter is better. Each panel has its own scale.")
    for axes, (title, bars) in zip(plot.subplots(4, 2).flat, _panels(figures).items(), strict=True):
        values = [figures.median(name) for name in bars.values()]
        drawn = axes.barh(list(bars), values, height=0.7, color=[_COLOURS[bar] for bar in bars])
        axes.bar_label(drawn, [f"{value:,.{int(value < 20)}f}" for value in values], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, max(values) * 1.18), ylim=(2.5, -0.5), xticks=[])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stepwire"}):
        plot.savefig(path, metadata={"Date": None, "Creator": None})
