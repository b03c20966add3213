"""Annotate a video of a drive with calibrated intervals. Needs `pip install opencv-python-headless`.

    python examples/drive.py annotated.mp4 [input.mp4]

With no input it draws a drive of its own: the lens blurs and clears, and then the camera fails.
"""

import sys
from collections import deque
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from semint.calibration.data.corruptions import Corruption
from semint.runtime import DriftMonitor, load

FPS, WIDTH, HEIGHT = 30, 640, 384
GREEN, RED, WHITE = (120, 220, 120), (70, 70, 255), (255, 255, 255)


def writer(path):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), FPS, (WIDTH, HEIGHT))
    if not video.isOpened():
        sys.exit(f"cannot write {path}")
    return video


def draw_drive(model, path):
    video, rng = writer(path), np.random.default_rng(0)
    blank = np.zeros((128, 128, 3), np.uint8)
    start = model.predict(blank, mask=np.ones((128, 128), bool))  # with nothing seen: an average scene
    for t in np.linspace(0, 1, 240):
        closing = max(np.sin(2 * np.pi * t), 0)
        truth = [0.6 * np.sin(5 * t), 10.5 + 3 * np.cos(2 * np.pi * t), 1.7, 1.9, 210, 10 + 80 * closing]
        picture = np.asarray(model.render(replace(start, point=np.float32(truth)), "distance").point)
        corruption = ("clean", "down4", "down8", "down16", "down32", "down16", "down4", "clean")[
            int(t * 7.99)
        ]
        picture = Corruption.named(corruption)(picture, rng)[0] if t < 0.93 else blank
        picture = cv2.resize(picture[..., ::-1], (HEIGHT, HEIGHT), interpolation=cv2.INTER_CUBIC)
        video.write(np.pad(picture, ((0, 0), ((WIDTH - HEIGHT) // 2,) * 2, (0, 0))))
    video.release()


def annotated(frame, model, result, drifted):
    picture = cv2.resize(frame, (WIDTH, HEIGHT))
    picture[:130, :250] //= 3
    if result.in_domain:
        lines = [
            (f"{f.name} {result[f.name].lower:.2f} to {result[f.name].upper:.2f} {f.unit}", GREEN)
            for f in model.factors[:4]
        ]
    else:
        lines = [("OUT OF DOMAIN", RED), ("no guarantee applies", WHITE)]
    for i, (text, colour) in enumerate(lines + [("DRIFT", RED)] * drifted):
        cv2.putText(picture, text, (8, 22 + 24 * i), cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 1, cv2.LINE_AA)
    return picture


def main(out, source=None):
    with load("road") as model:
        if source is None:
            source = Path(out).with_suffix(".input.mp4")
            draw_drive(model, source)
        capture, waiting = cv2.VideoCapture(str(source)), deque()
        if not capture.isOpened():
            sys.exit(f"cannot read {source}")

        def frames():
            while (frame := capture.read()[1]) is not None:
                waiting.append(frame)
                yield frame

        video, monitor, flagged, count = writer(out), DriftMonitor(), 0, 0
        for result in model.stream(frames(), layout="bgr"):
            video.write(annotated(waiting.popleft(), model, result, monitor.update(result)))
            flagged, count = flagged + (not result.in_domain), count + 1
        video.release()
    print(f"Wrote {out}: {count} frames, {flagged} out of domain")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["annotated.mp4"])
