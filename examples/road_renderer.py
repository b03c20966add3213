"""A labelled folder of the road renderer's own pictures, which the generator never drew. Needs PyTorch.

python examples/road_renderer.py rendered 5000
"""

import sys

import numpy as np
import torch

from semint.calibration.data.corruptions import Corruption
from semint.calibration.data.folder import write_folder
from semint.calibration.data.samples import Sample
from semint.runtime.bundle.folder import Bundle
from semint.runtime.inputs.preprocess import prepare
from semint.training.networks.stylegan import to_pixels
from semint.training.scenes.road import ROAD

manifest, rng = Bundle.open("road").manifest, np.random.default_rng(0)


def samples(n):
    for w in torch.from_numpy(rng.uniform(-1, 1, (n, 1, len(ROAD.factors)))).float():
        corruption = Corruption.named(rng.choice(manifest.corruptions))
        frame = prepare(manifest.preprocessing, *corruption(to_pixels(ROAD.render(w))[0].numpy(), rng))
        yield Sample(frame, ROAD.values(w)[0, : len(manifest.factors)].numpy(), corruption.name)


write_folder(sys.argv[1], manifest.names, samples(int(sys.argv[2])))
