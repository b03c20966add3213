import pytest

from semint.runtime import load
from semint.runtime.backends.engines import matching


@pytest.fixture(params=[engine for engine in matching() if not engine.on_gpu], ids=str)
def each(request, tiny):
    """Every CPU engine, on a bundle calibrated on this machine."""
    if not request.param.calibration(tiny.manifest):
        pytest.skip(request.param.obstacle())
    with load(tiny.folder, backend=request.param.backend, precision=request.param.precision) as model:
        yield model
