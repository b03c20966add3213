"""semint inside a perception process: load once, then a call a frame.

python examples/embed.py frame.png ...
"""

import sys

from semint.runtime import DriftMonitor, InputError, load


def least_distance(model, monitor, frame):
    """A cautious distance in metres, or None when this frame gives no guaranteed answer."""
    try:
        result = model.predict(frame)  # for an array from OpenCV, add layout="bgr"
    except InputError as error:
        print(error, file=sys.stderr)
        return None
    drifted = monitor.update(result)
    return result["distance"].lower if result.in_domain and not drifted else None


with load("road", threads=1) as model:
    monitor = DriftMonitor()
    for frame in sys.argv[1:]:
        print(frame, least_distance(model, monitor, frame))
