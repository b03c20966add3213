"""Training a generator on pictures, alone and under torchrun."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from capture import replayable_stages
from PIL import Image

from semint.runtime import CheckpointError
from semint.training import Generator, GeneratorSpec, load_generator, open_run, train
from semint.training.loops.adversarial import augmented
from semint.training.networks.discriminator import Discriminator
from semint.training.networks.kernels import FUSABLE, PLAIN, TWICE

ENCODER = [
    'factors=[{name="a", layer=0, channel=0}]',
    "encoder.steps=3",
    "encoder.batch=2",
    "encoder.widths=[8,8,8,8]",
]


@pytest.fixture
def toml(tmp_path):
    (tmp_path / "pictures").mkdir()
    for i in range(8):
        Image.new("RGB", (20, 12), (220, 30 + i, 30)).save(tmp_path / "pictures" / f"{i}.PNG")
    (tmp_path / "own.toml").write_text(
        '[generator]\nimages = "pictures"\nchannels = [8, 8]\nlatent = 4\nsteps = 150\nbatch = 8\nrate = 0.02\n'
        "mirror = true\ncompile = false\n"
    )
    return tmp_path / "own.toml"


def test_training_moves_towards_the_pictures_and_then_waits_for_factors(toml, tmp_path):
    assert not train(toml, tmp_path / "run")
    colour = load_generator(tmp_path / "run")(torch.randn(32, 4)).mean((0, 2, 3))
    assert colour[0] > 0.2 > -0.2 > max(colour[1:])
    with pytest.raises(CheckpointError, match="no trained encoder"):
        open_run(tmp_path / "run")
    assert train(toml, tmp_path / "run", ENCODER)


def test_its_steps_read_nothing_back(toml, tmp_path):
    with replayable_stages() as checked:
        train(toml, tmp_path / "run")
    assert checked == ["generator"]


@pytest.mark.parametrize("kernels", [FUSABLE, TWICE], ids=["fusable", "twice"])
def test_every_kind_of_kernel_gives_the_same_values_and_two_derivatives(kernels):
    torch.manual_seed(0)
    generator, discriminator = Generator(GeneratorSpec((8, 6, 5), 4, 4, 1)), Discriminator((8, 6, 5))
    z, noise = torch.randn(3, 4, requires_grad=True), generator.fresh_noise(3)
    weights, found = [*generator.parameters(), *discriminator.parameters()], []
    for each in (PLAIN, kernels):
        images = generator.synthesize(generator.styles(z), kernels=each, noise=noise)
        score = discriminator(images, kernels=each).sum()
        (slope,) = torch.autograd.grad(score, z, create_graph=True)
        found.append([images, slope, *torch.autograd.grad(score + slope.square().sum(), weights)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_each_picture_gets_its_own_noise_and_augmentation():
    torch.manual_seed(0)
    generator = Generator(GeneratorSpec((4, 4), 4, 4, 1)).requires_grad_(False)
    generator.layers[3].noise_strength += 1
    styles = generator.styles(torch.randn(1, 4)).expand(2, -1)
    torch.testing.assert_close(*generator.synthesize(styles))
    assert not torch.allclose(*generator.synthesize(styles, noise=generator.fresh_noise(2)), atol=0.01)
    dots = torch.zeros(300, 3, 50, 50)
    dots[:, :, 25, 20] = 1
    changed = augmented(dots)[:, 0].flatten(1)
    places = changed.argmax(1)
    assert (set((places // 50).tolist()), set((places % 50).tolist())) == ({*range(21, 30)}, {*range(16, 25)})
    assert 0.14 < changed[:, 0].max() <= 0.15


def test_two_processes_see_different_data_and_keep_one_set_of_weights(toml, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text("""
import os, sys, numpy as np
from semint.training import train
from semint.training.loops.steps import Descent
real, losses, weights = Descent.__call__, [], []
def recording(descent, loss):
    value = real(descent, loss)
    losses.append(value.item())
    weights.extend(p.detach().cpu().flatten().numpy().copy() for p in descent.optimizer.param_groups[0]["params"])
    return value
Descent.__call__ = recording
train(sys.argv[1], sys.argv[2], sys.argv[3:])
np.savez(f"{sys.argv[2]}{os.environ['RANK']}", losses=losses, weights=np.concatenate(weights))
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, script, toml, tmp_path / "run", "generator.steps=3", *ENCODER]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    first, second = (np.load(tmp_path / f"run{rank}.npz") for rank in (0, 1))
    assert len(first["losses"]) == 3 * 2 + 2 + 3  # both players, their regularisers, and the encoder
    assert (first["losses"] != second["losses"]).all()
    np.testing.assert_array_equal(first["weights"], second["weights"])
    assert len(open_run(tmp_path / "run").factors) == 1
