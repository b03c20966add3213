"""Start-up time and peak memory, which only a new process can show. It runs this file as a script."""

import json
import sys
import time
from pathlib import Path


def _peak_megabytes() -> float | None:
    """From Linux's own high-water mark. getrusage would report the parent's, which survives exec."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("VmHWM")), None)


def main(bundle: str, backend: str, precision: str, threads: str) -> None:
    start = time.perf_counter()
    import numpy as np

    from semint.runtime import load  # pyright: ignore[reportMissingImports]

    imported = time.perf_counter()
    model = load(bundle, backend=backend, precision=precision, threads=int(threads))
    loaded = time.perf_counter()
    height, width, _ = model.bundle.manifest.preprocessing.shape
    inputs = {each.name: each.span[0] for each in model.inputs}
    model.predict(np.zeros((height, width, 3), np.uint8), region=(0, 0, width, height), inputs=inputs)
    first = time.perf_counter()
    spans = {"import_ms": imported - start, "load_ms": loaded - imported, "first_call_ms": first - loaded}
    print(json.dumps({name: 1000 * span for name, span in spans.items()} | {"peak_mb": _peak_megabytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
