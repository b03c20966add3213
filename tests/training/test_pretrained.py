"""Backbones from timm, and the recipe that chooses one. All weights here are random, in local folders."""

import logging
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from torch.nn import functional as F

from semint.data.dataset import Role, Row
from semint.data.split import Split
from semint.runtime import CheckpointError, InputError
from semint.training import open_run, read_config, recipe, train
from semint.training.networks import hub
from semint.training.networks.pretrained import timm_backbone
from semint.training.networks.spec import EncoderSpec

SPEC = EncoderSpec(64, 48, 0, (0,), mask=True)


@pytest.fixture(scope="module")
def squares(tmp_path_factory, write_squares):
    return write_squares(tmp_path_factory.mktemp("pretrained") / "squares", 120)


@pytest.mark.parametrize("architecture", ["mobilenetv4_conv_small", "test_resnet", "regnetx_002"])
def test_a_backbone_sees_in_raw_pixels_what_its_source_saw_in_normalised_ones(architecture, timm_folder):
    name = f"local-dir:{timm_folder(architecture)}"
    source = timm.create_model(name, pretrained=True).eval()
    mean, deviation = (torch.tensor(source.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    backbone, spec = timm_backbone(name, SPEC)
    pixels = torch.rand(2, 4, 48, 64) * 255
    # The source pads with the mean colour, where the backbone would pad with black.
    conv = backbone.first[0]
    colour = 255 * F.pad(mean, (0, 0, 0, 0, 0, 1))
    padded = F.pad(pixels - colour, conv.padding * 2) + colour
    conv.padding = (0, 0)
    with torch.no_grad():
        expected = source.forward_intermediates((pixels[:, :3] / 255 - mean) / deviation)[1][-3]
        middle, last = backbone.eval()(padded)
    assert (middle - expected).norm() < 1e-3 * expected.norm()
    assert (middle.shape[1], last.shape[1]) == spec.maps


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext"])
def test_a_network_that_cannot_read_raw_pixels_is_refused_as_a_backbone(architecture, timm_folder):
    with pytest.raises(InputError, match=r"cannot be a backbone.*--teacher"):
        timm_backbone(f"local-dir:{timm_folder(architecture)}", SPEC)


def rows(count, per_clip=1, unlabelled=0):
    made = [
        Row(Path(f"{i}.jpg"), None, np.zeros(1), f"clip {i // per_clip}", role=Role.TRAIN)
        for i in range(count + unlabelled)
    ]
    return Split(made[:count], made[count:])


def chosen(split, *settings):
    config = read_config("labelled", settings, {"data": {"folder": "frames", "factors": ["x"]}})
    return recipe.with_recipe(config, split).encoder


@pytest.mark.parametrize(
    ("split", "settings", "backbone", "teacher"),
    [
        (rows(300), [], recipe.BACKBONE, recipe.TEACHER),
        (rows(900, per_clip=30), [], recipe.BACKBONE, recipe.TEACHER),
        (rows(9000), [], recipe.BACKBONE, "none"),
        (rows(9000, per_clip=30), [], "none", "none"),
        (rows(9000, per_clip=30, unlabelled=50), [], "none", recipe.TEACHER),
        (rows(300), ["encoder.depth=10"], "none", "none"),
        (rows(300), ["encoder.teacher=None"], recipe.BACKBONE, "none"),
    ],
)
def test_the_recipe_follows_the_rows_and_the_settings(split, settings, backbone, teacher, monkeypatch):
    monkeypatch.setattr(recipe, "fetch", lambda name: None)
    found = chosen(split, *settings)
    assert (found.backbone, found.teacher) == (backbone, teacher)


def test_offline_it_says_so_and_trains_from_scratch_for_all_the_steps_asked(squares, tmp_path, caplog):
    caplog.set_level(logging.INFO, "semint")
    run = train(squares, tmp_path / "run", ["encoder.steps=70", "encoder.size=32"], factors=["level"])
    assert "cannot be reached: training from scratch" in caplog.text
    assert (run.config.encoder.backbone, run.config.encoder.teacher) == ("none", "none")
    assert torch.load(tmp_path / "run" / "encoder.checkpoint")["step"] == 70  # more than 60 epochs
    assert open_run(run).encoder.spec.backbone is None


def test_a_run_goes_on_with_what_was_chosen_for_it(squares, tmp_path, monkeypatch):
    settings = ["encoder.steps=1", "encoder.size=32"]
    first = train(squares, tmp_path / "run", settings, factors=["level"])
    (tmp_path / "run" / "encoder.safetensors").unlink()
    monkeypatch.setattr(recipe, "fetch", lambda name: None)  # the network is back
    assert train(squares, tmp_path / "run", settings, factors=["level"]).config == first.config
    with pytest.raises(InputError, match="other settings for encoder"):
        train(squares, tmp_path / "run", settings, factors=["level"], backbone="resnet18")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backbone": "resnet18"}, CheckpointError, "cannot download timm/resnet18"),
        ({"backbone": "resnet18.wrong"}, InputError, "no pretrained model named"),
        ({"teacher": "no/such/bundle"}, InputError, "no pretrained model named"),
        ({"backbone": "resnet18", "settings": ["encoder.depth=50"]}, InputError, "leave one out"),
    ],
)
def test_a_network_that_was_named_is_never_replaced(options, error, message, squares, tmp_path):
    with pytest.raises(error, match=message):
        train(squares, tmp_path / "run", factors=["level"], **options)


def test_a_download_is_announced_and_a_cached_file_needs_no_request(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "semint")
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: SimpleNamespace(size=15e6))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: "fetched")
    assert hub.fetch(recipe.BACKBONE) == Path("fetched")
    assert caplog.messages == [f"Downloading timm/{recipe.BACKBONE} (15 MB) from huggingface.co"]
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: "cached")
    assert hub.fetch(recipe.BACKBONE) == Path("cached")
    assert len(caplog.messages) == 1


def test_running_out_of_memory_names_the_settings_that_help(squares, tmp_path, monkeypatch):
    monkeypatch.setattr("semint.training.loops.stage.Stage.minimise", lambda *_: torch.empty(1 << 55))
    with pytest.raises(InputError, match=r"ran out of memory.*encoder\.batch"):
        train(squares, tmp_path / "run", factors=["level"])
