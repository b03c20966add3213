"""The `semint` command. Commands import what they need when they run, so that each starts quickly."""

import io
import logging
import signal
import sys
import warnings
from typing import Annotated

import typer

from . import (
    calibrating,
    discovering,
    evaluating,
    figuring,
    freezing,
    measuring,
    modelling,
    predicting,
    serving,
    wrapping,
)
from .printing import print_error, tell
from .repeats import Command

_EXTRAS: dict[str, str] = dict.fromkeys(
    (
        "torch",
        "onnx_ir",
        "onnxscript",
        "safetensors",
        "tomli",
        "pytorch_optimizer",
        "huggingface_hub",
        "timm",
    ),
    "train",
)
_EXTRAS |= dict.fromkeys(("matplotlib", "jinja2"), "report") | {"onnx": "onnx", "av": "video"}

app = typer.Typer(
    help="Calibrated intervals for the semantic factors of degraded images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for panel, commands in {
    "Serve": (serving.demo, predicting.predict, serving.inspect, serving.doctor),
    "Calibrate": (calibrating.sample, calibrating.calibrate, evaluating.evaluate, calibrating.build),
    "Measure": (measuring.bench, measuring.verify, measuring.experiment, figuring.figure),
    "Make a model": (modelling.train, discovering.discover, modelling.export, modelling.invert),
    "Your own stack": (wrapping.wrap, freezing.freeze),
}.items():
    for command in commands:
        app.command(cls=Command, rich_help_panel=panel)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"semint {version('semint')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None: ...


def main() -> None:
    from ..runtime.errors import SemintError

    log = logging.getLogger("semint")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.handlers = [_Stderr()]
    warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot print
    # By default SIGTERM ends the process at once. An exception unwinds, which removes half-written files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="semint")
        return
    except SemintError as error:
        print_error(error)
    except MemoryError:
        print_error("this machine ran out of memory: free some, or use fewer rows or a smaller model")
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else error)
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get((error.name or "").partition(".")[0])) is None:
            raise
        print_error(f"this needs {error.name}: from semint's source folder, run `pip install '.[{extra}]'`")
    finally:
        signal.signal(signal.SIGTERM, previous)
    sys.exit(1)


class _Stderr(logging.Handler):
    """Looks up stderr at each message, so that it prints above a progress bar and not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno > logging.INFO else ""
        tell(prefix + record.getMessage())
