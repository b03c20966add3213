"""The README's plot, from what measure.py found: width against latency, beside the baselines."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

OURS = "#0b62a4"
THEIRS = "#c2571a"


def panel(axes, title, unit, blind, points):
    """Each of `points` is a label, a latency, a width, a colour, and where the label goes, in points."""
    axes.axhline(blind, color="grey", linestyle="--", linewidth=1)
    axes.annotate(
        f"ignoring the picture: {blind:.3g}",
        (0.11, blind),
        (0, 4),
        textcoords="offset points",
        color="dimgrey",
    )
    for label, ms, width, colour, offset in points:
        axes.plot(ms, width, "o", color=colour, markersize=7)
        axes.annotate(
            f"{label}\n{width:.{1 if width > 10 else 2}f} in {ms:.2g} ms",
            (ms, width),
            offset,
            textcoords="offset points",
            color=colour,
            ha="left" if colour == OURS else "right",
            va="bottom" if offset[1] > 0 else "top",
        )
    axes.set(title=title, xscale="log", xlim=(0.1, 20), ylim=(0, 1.12 * blind))
    axes.set(xlabel="Latency of one picture, ms", ylabel=f"Mean width of a 90% interval{unit}")
    axes.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def draw(scores, latency, file):
    def point(label, name, colour, offset, timed=None):
        return label, latency[timed or name], scores[name]["width"], colour, offset

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    ages = [
        point("semint", "ages", OURS, (-4, 8)),
        point("semint, with 8,000 unlabelled faces", "ages-unlabelled", OURS, (-4, -8)),
        point("DINOv2 and ridge, stock OpenVINO", "dino ages", THEIRS, (14, 8)),
    ]
    panel(left, "A face's age, from 2,000 labels (UTKFace)", ", years", scores["blind ages"]["width"], ages)
    steering = [
        point("semint", "track", OURS, (-4, -8)),
        point("ResNet-18, stock ONNX Runtime", "wrapped", THEIRS, (50, 8), "stock resnet"),
    ]
    panel(right, "A model car's steering, from -1 to 1", "", scores["blind track"]["width"], steering)
    figure.savefig(file, dpi=130)
