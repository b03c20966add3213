"""figure."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options
from .printing import tell


def figure(
    bundle: options.BundleName,
    out: Annotated[Path, Option(metavar="FILE", help="The picture to write, such as figure.png.")],
    factor: Annotated[str | None, Option(metavar="NAME", help="By default, the first.")] = None,
    data: options.Data = None,
    corruptions: options.Corruptions = None,
    seed: Annotated[int, Option(min=0, help="Chooses the picture.")] = 0,
    credit: Annotated[str, Option(metavar="TEXT", help="A line to print under the figure.")] = "",
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Draw one picture at rising degradation, with a factor's interval, its two ends and the truth."""
    from PIL import Image

    from ..calibration.scoring.figure import degradation_figure
    from ..runtime.errors import InputError
    from ..runtime.loading import load

    if Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise InputError(f"--out {out} does not name a picture: end it in .png, .jpg or .pdf")
    with load(bundle, backend=backend, precision=precision) as model:
        picture = degradation_figure(
            model, factor, data=data, corruptions=corruptions or (), seed=seed, credit=credit
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    picture.save(out)
    tell(f"Wrote {out}")
