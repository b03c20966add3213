"""Discovery and inversion, on generators whose answers are known."""

import numpy as np
import pytest
import tomli
import torch
from PIL import Image

from semint.calibration.scoring.measures import psnr
from semint.data.dataset import Columns
from semint.data.ledger import Ledger
from semint.data.sources import read_dataset
from semint.runtime import InputError
from semint.runtime.bundle.factors import Axes
from semint.training import Generator, GeneratorSpec, discover, invert, open_run
from semint.training.factors.settings import FactorConfig
from semint.training.pictures import draw


@pytest.fixture(scope="module")
def planted():
    """Layer 3's channel 1 carries a red patch at the top left, and channel 2 a green one at the bottom right."""
    torch.manual_seed(0)
    generator = Generator(GeneratorSpec((8, 8), 16, 16, 1)).requires_grad_(False)
    generator.affine.weight *= 0.15
    generator.affine.weight[:24] = 0  # earlier layers are constant
    generator.const.zero_()
    generator.const[0], generator.const[1, 0, 0], generator.const[2, 3, 3] = 1, 4, 4
    for layer in (0, 2, 3):
        generator.layers[layer].weight.zero_()[:, :, 1, 1] = torch.eye(8)
    generator.layers[3].weight[:, 7] = 1  # an empty channel, which keeps demodulation from undoing the styles
    generator.layers[1].weight.zero_()
    generator.layers[4].weight.zero_()[[0, 1, 2], [1, 2, 0]] = 0.8
    return generator


def test_scores_find_the_planted_channels(planted, tmp_path):
    def scorer(pictures):
        return {"red": pictures[..., 0].mean((1, 2)), "not green": -pictures[..., 1].mean((1, 2))}

    found = discover(planted, tmp_path / "out", scorer=scorer, channels=True, top=1)
    assert [(f.target, f.layer, f.channel) for f in found] == [("red", 3, 1), ("not green", 3, 2)]
    factors = [
        FactorConfig(**f) for f in tomli.loads((tmp_path / "out" / "factors.toml").read_text())["factors"]
    ]
    assert [(f.name, f.channel, f.reverse) for f in factors] == [("red", 1, False), ("not green", 2, True)]
    assert Image.open(tmp_path / "out" / "sheet.png").height > 100


def test_a_region_finds_the_planted_channel(planted, tmp_path):
    region = np.zeros((8, 8), bool)
    region[4:, 4:] = True
    (best,) = discover(planted, tmp_path / "out", region=region, channels=True, top=1, candidates=3)
    assert (best.layer, best.channel) == (3, 2)


def test_directions_for_regions_and_scores_move_their_own_patch(planted, tmp_path):
    def scorer(pictures):
        return {"red": pictures[..., 0].mean((1, 2)), "green": pictures[..., 1].mean((1, 2))}

    regions = {"top left": (0, 0, 4, 4), "bottom right": (4, 4, 4, 4)}
    found = discover(planted, tmp_path / "out", region=regions, scorer=scorer, top=1, principal=0)
    assert [f.target for f in found] == ["top left", "bottom right", "red", "green"]
    w = planted.latents(torch.randn(200, 16, generator=torch.Generator().manual_seed(3)))
    colours = planted.synthesize(planted.affine(w)).mean((2, 3))
    for finding, colour in zip(found, (0, 1, 0, 1), strict=True):
        change = (planted.synthesize(planted.affine(w + finding.vector.move)).mean((2, 3)) - colours).mean(0)
        assert abs(change[colour]) > 4 * abs(change[1 - colour])
        assert abs(np.corrcoef(w @ finding.vector.read, colours[:, colour])[0, 1]) > 0.9
    assert min(f.effect for f in found[2:]) > 2


@pytest.mark.parametrize(
    "options",
    [
        {"channels": True},
        {"principal": 0},
        {"region": (9, 9, 2, 2)},
        {"region": np.ones((3, 3), bool)},
        {"scorer": lambda pictures: {"a": [1]}},
        {"scorer": lambda pictures: 3},
    ],
)
def test_discovery_refuses(planted, tmp_path, options):
    with pytest.raises(InputError):
        discover(planted, tmp_path / "out", **options)


def test_inversion_recovers_generated_styles_into_a_labelled_folder(tiny_run, tiny, tmp_path):
    trained = open_run(tiny_run)
    styles = trained.generator.styles(torch.randn(12, 32, generator=torch.Generator().manual_seed(5)))
    (tmp_path / "real").mkdir()
    pictures = draw(trained.generator, styles)
    for i, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / "real" / f"={i:02}.png")
    assert (
        invert(tiny_run, tmp_path / "real", tmp_path / "out", steps=80)
        > psnr(pictures[1:], pictures[:-1]) + 8
    )
    found = np.array(
        [entry.truth for entry in read_dataset(tmp_path / "out", Columns.of(tiny.manifest), Ledger()).rows]
    )
    errors = np.abs(found - Axes.of(trained.factors, styles.shape[1]).values(styles.numpy())) / [
        f.range / 6 for f in trained.factors
    ]
    assert np.median(errors) < 0.4
    assert ",./=00.png" in (tmp_path / "out" / "truth.csv").read_text()
