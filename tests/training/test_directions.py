"""Directions in w: finding them, reading other projects' files, and their place among the styles."""

import os
import pickle

import numpy as np
import pytest
import tomli
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semint.runtime import InputError, SemintError
from semint.runtime.bundle.factors import Axes
from semint.training import Config, Generator, GeneratorSpec, discover, read_config, save_generator
from semint.training.factors.resolve import resolve_factors
from semint.training.factors.vectors import read_vector

SPEC = GeneratorSpec((8, 8, 8), 6, 6, 2)
VECTOR = np.array([[1, -2, 0, 3, 1, 1]], np.float32) / 4


@pytest.fixture(scope="module")
def generator():
    torch.manual_seed(1)
    return Generator(SPEC).requires_grad_(False)


@pytest.fixture(scope="module")
def w(generator):
    return generator.latents(torch.randn(20_000, 6, generator=torch.Generator().manual_seed(2)))


def axes(generator, *factors):
    config = Config(generator={"checkpoint": "unused"}, factors=factors)
    return Axes.of(resolve_factors(config, generator), generator.spec.style_dim)


def exported(**changes):
    """What GANSpace's interactive.py pickles, less the keys that describe the model."""
    content = {"lat_comp": VECTOR, "lat_stdev": 1.03, "sigma_range": np.float64(2), "latent_space": "W"}
    return pickle.dumps(content | {"edit_start": 0, "edit_end": 6} | changes, 3)


def write_components(path, deviations=(3.0, 2.0)):
    np.savez_compressed(path, lat_comp=np.stack([VECTOR[:, ::-1], VECTOR]), lat_stdev=np.float32(deviations))


@pytest.mark.parametrize(
    ("name", "write", "settings"),
    [
        ("smile_w_boundary.npy", lambda path: np.save(path, VECTOR), {}),
        ("w_plus.npy", lambda path: np.save(path, np.repeat(7.0 * VECTOR.astype(float), 6, 0)), {}),
        ("smile.pt", lambda path: torch.save(torch.from_numpy(VECTOR), path), {}),
        ("exported.pkl", lambda path: path.write_bytes(exported()), {}),
        ("components.npz", write_components, {"component": 1}),
    ],
)
def test_a_published_vector_is_read_and_moved_along_itself(generator, w, tmp_path, name, write, settings):
    write(tmp_path / name)
    found = axes(generator, {"name": "smile", "direction": str(tmp_path / name), **settings})
    distance = w.numpy() @ VECTOR[0]
    values = found.values(generator.affine(w).numpy())[:, 0]
    np.testing.assert_allclose(values, (distance - distance.mean()) / distance.std(), atol=0.05, rtol=0.03)
    assert found.read[0] @ found.move[0] == pytest.approx(1, abs=1e-5)
    moved = generator.affine(w[0] + distance.std() * torch.from_numpy(VECTOR[0])) - generator.affine(w[0])
    np.testing.assert_allclose(found.move[0], moved, rtol=0.03, atol=1e-4)


def test_a_range_of_layers_moves_only_their_styles(generator, w, tmp_path):
    (tmp_path / "some.pkl").write_bytes(exported(edit_start=1, edit_end=3))
    np.save(tmp_path / "all.npy", VECTOR)
    found = axes(
        generator,
        {"name": "a", "direction": str(tmp_path / "some.pkl"), "scale": -2.0, "offset": 5},
        {"name": "b", "direction": str(tmp_path / "all.npy"), "w_layers": [5, 18], "reverse": True},
    )
    # Row 1 of W+ feeds the first toRGB and the next convolution, and the last row only the last toRGB.
    assert [np.flatnonzero(move).tolist() for move in found.move] == [[*range(8, 32)], [*range(56, 64)]]
    np.testing.assert_allclose((found.read * found.move).sum(1), 1, rtol=1e-5)
    distance, values = w.numpy() @ VECTOR[0], found.values(generator.affine(w).numpy())
    np.testing.assert_allclose(values[:, 0], 5 - 2 * (distance - distance.mean()), atol=0.05)
    assert np.corrcoef(values[:, 1], distance)[0, 1] < -0.999


class Code:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.npy", lambda path: None, "No such file"),
        ("other.npy", lambda path: np.save(path, np.ones((1, 512))), r"\(1, 512\).*6 numbers"),
        ("zero.npy", lambda path: np.save(path, 0 * VECTOR), "zero or not finite"),
        ("z.pkl", lambda path: path.write_bytes(exported(latent_space="Z")), "direction in z"),
        ("z.npz", lambda path: write_components(path, (1, 1)), "direction in z"),
        ("many.npz", write_components, "choose one with `component`"),
        ("late.pkl", lambda path: path.write_bytes(exported(edit_start=8, edit_end=9)), "none of this"),
        ("code.pkl", lambda path: path.write_bytes(exported(lat_comp=Code())), "never run"),
        ("code.npy", lambda path: np.save(path, np.array([Code()])), "objects"),
        ("code.npz", lambda path: np.savez(path, move=np.array([Code()])), "Object arrays"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(tmp_path, monkeypatch, name, write, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / name)
    with pytest.raises(SemintError, match=cause):
        read_vector(tmp_path / name, SPEC)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["a.npy", "a.npz", "a.pkl"]), st.floats(0, 0.999), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(tmp_path, name, place, damage):
    np.save(tmp_path / "a.npy", VECTOR), np.savez_compressed(tmp_path / "a.npz", move=VECTOR)
    (tmp_path / "a.pkl").write_bytes(exported())
    data = (tmp_path / name).read_bytes()
    at = int(place * len(data))
    (tmp_path / name).write_bytes(data[:at] + damage + data[at + 2 :])
    try:
        vector = read_vector(tmp_path / name, SPEC)
    except SemintError:
        return
    assert vector.move.shape == (6, 6)
    assert vector.move.isfinite().all()


@pytest.mark.parametrize("fields", [{}, {"layer": 0}, {"layer": 0, "channel": 0, "direction": "a.npy"}])
def test_a_factor_is_a_channel_or_a_direction(tmp_path, fields):
    table = "".join(f"{key} = {value!r}\n" for key, value in fields.items())
    (tmp_path / "a.toml").write_text(f"[generator]\ncheckpoint = 'g'\n[[factors]]\nname = 'a'\n{table}")
    with pytest.raises(InputError, match="either layer and channel, or direction"):
        read_config(tmp_path / "a.toml")


def test_with_no_input_the_principal_directions_are_found(generator, w, tmp_path):
    found = discover(generator, tmp_path / "out", principal=3, samples=2)
    leading = np.linalg.eigh(np.cov(w.numpy().T))[1].T[::-1]
    for finding, axis in zip(found, leading[:3], strict=True):
        assert abs(finding.vector.move.numpy() @ axis) / finding.vector.move.norm() > 0.99
    factors = tomli.loads((tmp_path / "out" / "factors.toml").read_text())["factors"]
    values = axes(generator, *factors).values(generator.affine(w).numpy())
    np.testing.assert_allclose(np.cov(values.T), np.eye(3), atol=0.05)


def test_the_command_takes_boxes_and_masks_together(generator, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_generator(generator, tmp_path / "g.safetensors")
    Image.fromarray(np.arange(16)[:, None] > np.full(16, 11)).save("chin (v2).png")
    command = ("discover", "g.safetensors", "--top", 1, "--principal", 1, "--region", "mask=0,0,8,4")
    assert cli(*command, "--region", "chin (v2).png", "--out", "found")[0] == 0
    (tmp_path / "elsewhere").mkdir()
    toml = tmp_path / "elsewhere" / "mine.toml"
    toml.write_text("[generator]\ncheckpoint = 'g'" + (tmp_path / "found" / "factors.toml").read_text())
    factors = resolve_factors(read_config(toml), generator)
    assert [(f.name, f.kind) for f in factors] == [
        (n, "direction") for n in ("mask 1", "chin v2", "principal")
    ]
    for region, cause in (("mask=1,1,2,2", "two regions"), ("a=1,2,3", "LEFT,TOP,WIDTH,HEIGHT")):
        status, _, err = cli(*command, "--region", region, "--out", "other")
        assert status == 1
        assert cause in err
