"""What a graph says about itself to whoever opens it without semint."""

from collections.abc import Mapping

import onnx

UNCALIBRATED = (
    "UNCALIBRATED: this graph gives raw quantiles, and no guarantee applies to them. "
    "For one file with calibrated intervals, run `semint freeze BUNDLE --out MODEL.onnx`."
)


def describe(model: onnx.ModelProto, summary: str, properties: Mapping[str, str]) -> None:
    """Replace the model's metadata. Viewers such as Netron show the summary first."""
    model.doc_string = summary
    onnx.helper.set_model_props(model, {f"semint.{key}": value for key, value in properties.items()})


def mark_uncalibrated(encoder: onnx.ModelProto) -> onnx.ModelProto:
    """Say, in place, that the calibration of a bundle's encoder is in the manifest and not in the graph."""
    describe(encoder, UNCALIBRATED, {"calibrated": "false", "warning": UNCALIBRATED})
    return encoder
