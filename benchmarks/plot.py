"""A benchmark's latencies as a chart. It needs the `report` extra."""

from typing import Any

from matplotlib.figure import Figure

from ..calibration.plots import AFTER, BEFORE


def latency_chart(report: dict[str, Any]) -> Figure:
    figure = Figure((11, 1.4 + 0.34 * len(report["intervals"])), dpi=120, layout="constrained")
    titles = {"intervals": "Intervals"} | ({"pictures": "One picture"} if report["pictures"] else {})
    for axes, (part, title) in zip(
        figure.subplots(1, len(titles), squeeze=False)[0], titles.items(), strict=True
    ):
        rows = sorted(report[part].items(), key=lambda row: -row[1]["p50"])
        medians, tails = ([timing[key] for _, timing in rows] for key in ("p50", "p99"))
        colours = [BEFORE if timing["baseline"] else AFTER for _, timing in rows]
        spread = [[0] * len(rows), [tail - median for tail, median in zip(tails, medians, strict=True)]]
        bars = axes.barh([name for name, _ in rows], medians, color=colours, xerr=spread)
        axes.bar_label(bars, [f"{median:.3g}" for median in medians], padding=4)
        axes.set(title=title, xlabel="ms: median, with a line to p99", xlim=(0, 1.15 * max(tails)))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"{report['bundle']} on {report['machine']['cpu']}, {report['threads']} threads", parse_math=False
    )
    return figure
