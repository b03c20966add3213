"""semint inside a perception process: load once, then a call a frame.

python examples/embed.py frame.png ...
"""

import sys

from semint.runtime import DriftMonitor, InputError, load


def least_distance(model, monitor, frame):
    """A lower bound in metres, or None when this frame gives no guaranteed one."""
    try:
        result = model.predict(frame)  # for an array from OpenCV, add layout="bgr"
    except InputError as error:
        print(error, file=sys.stderr)
        return None
    drifted, distance = monitor.update(result), result["distance"]
    # An open end is at the edge of what the model knows, so the vehicle may be nearer still.
    return None if drifted or not result.in_domain or distance.lower_open else distance.lower


with load("road", threads=1) as model:
    monitor = DriftMonitor()
    for frame in sys.argv[1:]:
        print(frame, least_distance(model, monitor, frame))
