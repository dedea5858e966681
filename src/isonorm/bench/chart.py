"""A bar chart of benchmark results."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from isonorm.bench.runner import Result

ISONORM_COLOR, BASELINE_COLOR = "#1f6feb", "#b6bcc4"


def draw_chart(results: list[Result], hardware: str, output_path: Path) -> None:
    """Plot isonorm and the best baseline relative to a copy. Results that lack any of the three are omitted."""
    rows = [(result, result.graph or result.eager) for result in results]
    rows = [(result, times) for result, times in rows if len(times) > 2 and {"copy", "isonorm"} <= set(times)]
    figure = Figure((8, 1.1 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    best_baselines = [min(set(times) - {"copy", "isonorm"}, key=times.__getitem__) for _, times in rows]
    for names, offset, color in ((["isonorm"] * len(rows), -0.2, ISONORM_COLOR), (best_baselines, 0.2, BASELINE_COLOR)):
        pairs = list(zip(names, (times for _, times in rows), strict=True))
        speeds = [100 * times["copy"] / times[name] for name, times in pairs]
        bars = axes.barh([index + offset for index in range(len(rows))], speeds, 0.4, color=color)
        axes.bar_label(
            bars,
            [f"{name}, {times[name]:.{1 if times[name] < 10 else 0}f} µs" for name, times in pairs],
            padding=3,
            size=8,
        )
    axes.set_yticks(
        range(len(rows)), [f"{result.operation}, {' x '.join(map(str, result.shape))}" for result, _ in rows], size=9
    )
    axes.axvline(100, color="#57606a", linewidth=0.8, linestyle=":", zorder=0)
    axes.set(xlabel="Speed, in % of a copy of the same bytes", title=f"isonorm and the best baseline, on {hardware}")
    axes.margins(x=0.2, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(output_path)
