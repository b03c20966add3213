"""Time frozen files beside `predict` and `predict_regions`, on each CPU engine.

python examples/frozen_speed.py road --frame 1920x1080 --layout nv12 --boxes 8
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from semint.benchmarks.timing import interleave
from semint.benchmarks.workload import Workload, usual_inputs
from semint.export import freeze
from semint.runtime import load


def host(frozen, threads, batch_is_fixed):
    """A function from the file's inputs to its outputs, on the engine that it was frozen for."""
    if frozen.engine.backend == "onnxruntime":
        import onnxruntime  # after semint, which turns off both engines' telemetry

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its idle threads would otherwise spin while Python is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(frozen.model, options)
        return lambda inputs: session.run(None, inputs)
    import openvino

    core = openvino.Core()
    model = core.read_model(frozen.model)
    if batch_is_fixed:
        model.reshape({port: [1, *port.partial_shape.get_min_shape()[1:]] for port in model.inputs})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)


def compare(model, work, path, seconds):
    """The median milliseconds of the frozen file, and of Python."""
    with_boxes = work.boxes is not None
    engine = {"backend": model.backend, "precision": model.precision}
    frozen = freeze(
        model.bundle.folder, path, frame=work.size, layout=work.layout, boxes=with_boxes, **engine
    )
    run = host(frozen, model.threads, batch_is_fixed=not with_boxes)
    usual = usual_inputs(model)
    numbers = {"inputs": np.float32([list(usual.values())] * work.batch)} if usual else {}

    def in_file(i):
        boxes = {"boxes": np.float32(work.regions(i))} if with_boxes else {}
        return run({"image": work.image(i)[None], **boxes, **numbers})

    def in_python(i):
        if with_boxes:
            return model.predict_regions(work.image(i), work.regions(i), layout=work.layout, inputs=usual)
        return model.predict(work.image(i), layout=work.layout, inputs=usual)

    timings = interleave({"frozen": in_file, "python": in_python}, seconds)
    return timings["frozen"].p50, timings["python"].p50


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle")
    parser.add_argument("--frame", default="1920x1080", help="WIDTHxHEIGHT")
    parser.add_argument("--layout", default="rgb")
    parser.add_argument("--boxes", type=int, default=0, help="how many in each frame")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1, help="for each timing")
    given = parser.parse_args()
    size = tuple(map(int, given.frame.split("x")))
    with tempfile.TemporaryDirectory() as folder:
        for backend, precision in product(("onnxruntime", "openvino"), ("fp32", "int8")):
            with load(given.bundle, backend=backend, precision=precision, threads=given.threads) as model:
                work = Workload.of(model.bundle, size, given.layout, given.boxes)
                frozen, python = compare(model, work, Path(folder, "model.onnx"), given.seconds)
            print(
                f"{model.engine}: {frozen:.2f} ms frozen, {python:.2f} ms in Python, ratio {frozen / python:.1f}"
            )


if __name__ == "__main__":
    main()
