"""Configurations, losses and runs."""

import json

import pytest
import safetensors.torch
import torch
from helpers import python

from semint.runtime import CheckpointError, InputError
from semint.training import load_generator, open_run, read_config, train
from semint.training.config import EncoderConfig
from semint.training.loops.losses import pinball
from semint.training.networks.encoder import Encoder
from semint.training.networks.perceptual import Identity, Lpips, PictureLoss
from semint.training.networks.pretrained import load_resnet
from semint.training.networks.spec import EncoderSpec


def test_presets_settings_and_inheritance(tmp_path):
    faces = read_config("faces", ["generator.checkpoint=a b.pkl", "encoder.identity_weights=id.pth"]).encoder
    assert (faces.depth, faces.optimizer, faces.rate, faces.lpips, faces.identity) == (
        50,
        "ranger",
        0.001,
        10,
        10,
    )
    assert read_config("fast").generator == read_config("clevr").generator
    (tmp_path / "own.toml").write_text(
        '\ufeffpreset = "road"\r\ncorruptions = ["DOWN8"]\r\n[encoder]\r\nweights = "w.pt"'
    )
    own = read_config(tmp_path / "own.toml", ["encoder.steps=7"])
    assert (own.encoder.steps, own.encoder.stem, own.corruptions) == (7, "patch", ("down8",))
    assert own.encoder.weights == str(tmp_path / "w.pt")


def test_another_kind_of_generator_replaces_the_presets():
    own = read_config("fast", ["generator.steps=3", "generator.images=faces"])
    assert (own.generator.scene, own.generator.optimizer, own.generator.steps) == (None, "adam", 3)
    assert own.encoder == read_config("fast").encoder
    assert read_config("road", ["generator.scene=clevr"]).generator.optimizer == "muon"


@pytest.mark.parametrize(
    ("source", "setting", "cause"),
    [
        ("road", "encoder.stpes=1", "encoder.stpes: unknown key"),
        ("road", "encoder.steps=many", "encoder.steps"),
        ("road", 'corruptions=["blur"]', "unknown corruption"),
        ("road", 'generator={images="x", checkpoint="y"}', "exactly one"),
        ("road", 'factors=[{name="a", layer=0, chanel=0}]', "chanel: unknown key"),
        ("faces", "encoder.identity=0", "--generator FILE"),
        ("faces", "generator.checkpoint=g.pkl", "identity_weights"),
        ("raod", "seed=1", "a preset: clevr, faces, fast, labelled, road"),
    ],
)
def test_a_mistake_is_named(source, setting, cause):
    with pytest.raises(InputError, match=cause):
        read_config(source, [setting])


def test_pinball_finds_the_quantile():
    truth, guesses = (
        torch.rand(20_000, generator=torch.Generator().manual_seed(0)),
        torch.linspace(0, 1, 101)[:, None],
    )
    assert [int(pinball(guesses, truth, level).mean(1).argmin()) for level in (0.05, 0.95)] == [5, 95]


@pytest.mark.parametrize(("depth", "parameters"), [(18, 11_176_512), (50, 23_508_032)])
def test_resnets_are_the_standard_ones_and_quantiles_cannot_cross(depth, parameters):
    encoder = Encoder(EncoderSpec(64, 64, 20, (3, 7), depth))
    assert sum(p.numel() for p in encoder.backbone.parameters()) == parameters
    estimate = encoder(torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8))
    assert min(estimate.below.min(), estimate.above.min()) > 0
    assert estimate.summary.shape == (2, encoder.spec.summary)


def test_imagenet_weights_keep_their_normalisation(tmp_path):
    source, target = (
        Encoder(EncoderSpec(64, 64, 4, (0,), widths=(8,) * 4, mask=mask)).eval() for mask in (False, True)
    )
    safetensors.torch.save_file(
        source.backbone.state_dict() | {"fc.bias": torch.ones(1)}, tmp_path / "resnet"
    )
    load_resnet(target.backbone, target.spec, str(tmp_path / "resnet"))
    pixels = torch.rand(1, 4, 64, 64) * 255
    normalised = (pixels[:, :3] / 255 - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor(
        [0.229, 0.224, 0.225]
    )[:, None, None]
    found, expected = (
        e.backbone.bn1(e.backbone.conv1(x))[..., 2:-2, 2:-2]
        for e, x in ((target, pixels), (source, normalised))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(CheckpointError, match="not a ResNet-18"):
        wide = Encoder(EncoderSpec(64, 64, 4, (0,)))
        load_resnet(wide.backbone, wide.spec, str(tmp_path / "resnet"))


@pytest.fixture(scope="module")
def perceptual_files(tmp_path_factory):
    from random_weights import write_identity, write_vgg

    folder = tmp_path_factory.mktemp("perceptual")
    return write_vgg(folder / "vgg"), write_identity(folder / "identity", (4, 8, 12, 16), (2, 1, 1, 1))


def test_picture_losses_grow_with_difference_and_reach_the_styles(perceptual_files, data):
    torch.manual_seed(0)
    generator = load_generator(data / "psp.pt")
    true, other = generator.styles(torch.randn(4, 32)).chunk(2)
    for loss in (Lpips(perceptual_files[0]), Identity(perceptual_files[1])):
        same, near, far = (
            loss(generator.synthesize(true), generator.synthesize(true.lerp(other, t))).mean()
            for t in (0, 0.2, 1)
        )
        assert abs(same) < 1e-5 < near < far
    vgg, identity = map(str, perceptual_files)
    guessed = other.clone().requires_grad_()
    PictureLoss(generator, EncoderConfig(lpips=10, identity=10, vgg_weights=vgg, identity_weights=identity))(
        guessed, true
    ).backward()
    assert guessed.grad.abs().sum(1).min() > 0
    for kind, wrong in ((Lpips, identity), (Identity, vgg)):
        with pytest.raises(CheckpointError, match="is not a"):
            kind(wrong)


def test_a_run_is_never_mixed_with_other_settings_or_files(tiny_toml, tiny_run, tmp_path):
    with pytest.raises(InputError, match="other settings for encoder"):
        train(tiny_toml, tiny_run, ["encoder.rate=0.5"])
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not a training run"):
        train(tiny_toml, tmp_path)
    (tmp_path / "run.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(CheckpointError, match="upgrade semint"):
        open_run(tmp_path)


@pytest.mark.large
def test_the_faces_preset_runs_at_full_size_within_12_gb(tmp_path):
    from random_weights import write_identity, write_vgg

    from semint.benchmarks.networks import random_generator
    from semint.training import save_generator
    from semint.training.factors.resolve import CONFIG_F

    save_generator(random_generator(CONFIG_F), tmp_path / "g.safetensors")
    write_vgg(tmp_path / "vgg"), write_identity(tmp_path / "identity")
    settings = (
        "encoder.steps=2",
        "encoder.vgg_weights=vgg",
        "encoder.identity_weights=identity",
        "ffhq_config_f=true",
    )
    code = """
        import atexit, re
        from semint.cli import main
        atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
        main()
    """
    for limit, command in (
        (12, f"train faces --out run --generator g.safetensors --set {' --set '.join(settings)}"),
        (12, "export run --out faces -n 30 --source generated"),
        (12, "calibrate faces -n 30 --backend openvino --precision fp32"),
        (2, "predict faces run/samples.png --panel out"),
    ):
        peak = int(python(code, *command.split(), cwd=tmp_path, timeout=1800).stdout.split()[-1]) * 1024 / 1e9
        print(f"{command.split()[0]}: {peak:.2f} GB")
        assert peak < limit
