"""Pictures of a result."""

import numpy as np
import pytest
from helpers import ends

from semint.calibration.scoring.measures import psnr
from semint.runtime import InputError, load

IMAGES = np.random.default_rng(0).integers(0, 256, (35, 32, 32, 3), np.uint8)


def test_render_moves_one_factor_or_one_group(tiny, tiny_run):
    import torch

    from semint.training import open_run
    from semint.training.pictures import draw

    trained = open_run(tiny_run)
    model = load(tiny.folder, precision="fp32")
    result = model.predict(IMAGES[0])
    best = trained.encoder.styles(trained.encoder(torch.from_numpy(result.frame)[None]).features)
    for name, members in {"first": [0], "pair": [0, 1], "metres": [2]}.items():
        pictures = model.render(result, name)
        for picture, values in zip(pictures, ends(result), strict=True):
            styles = best.clone()
            for i in members:
                factor = model.factors[i]
                styles[0, factor.channel] = (float(values[i]) - factor.offset) / factor.scale
            assert psnr(np.asarray(picture), draw(trained.generator, styles)[0]) > 60
        assert pictures.lower.tobytes() != pictures.upper.tobytes()
    with pytest.raises(InputError, match="pair"):
        model.render(result, "nothing")


def test_a_panel_shows_its_input_and_warns_out_of_domain(model, scenes, tiny):
    def red(panel):
        return np.all(np.asarray(panel) == (200, 40, 36), axis=2).sum()

    panel = model.panel(model.predict(scenes[0].pixels))
    np.testing.assert_array_equal(np.asarray(panel)[34:162, 16:144], scenes[0].pixels)
    assert red(model.panel(model.predict(IMAGES[0]))) > 100 > red(panel)
    with pytest.raises(InputError, match="another model"):
        model.panel(load(tiny.folder).predict(IMAGES[0]))
