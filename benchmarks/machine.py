"""The hardware and the versions behind a measurement."""

import platform
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..runtime.backends.engines import usable_cpus

_FEATURES = (
    "avx2",
    "avx_vnni",
    "avx512f",
    "avx512_vnni",
    "avx512_bf16",
    "amx_int8",
    "amx_bf16",
    "asimddp",
    "i8mm",
    "bf16",
)
_PACKAGES = (
    "semint",
    "numpy",
    "pillow",
    "llvmlite",
    "onnxruntime",
    "onnxruntime-gpu",
    "openvino",
    "tensorrt",
    "tensorrt-rtx",
    "cuda-bindings",
    "opencv-python",
    "opencv-python-headless",
    "torch",
)


def describe_machine() -> dict[str, Any]:
    path = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (path.read_text().splitlines() if path.exists() else []))
    cpu = {name.strip().lower(): value.strip() for name, _, value in lines}
    flags = cpu.get("flags", cpu.get("features", "")).split()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return {
        "cpu": cpu.get("model name") or platform.processor() or platform.machine(),
        "cpus": usable_cpus(),
        "features": [feature for feature in _FEATURES if feature in flags],
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
