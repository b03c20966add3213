"""The loop that every stage shares: optimisers, replayable steps, checkpoints and several processes."""

import numpy as np
import pytest
import pytorch_optimizer
import torch
from capture import assert_replayable, replayable_stages
from helpers import python
from torch import nn

from semint.runtime import CheckpointError
from semint.training import open_run, read_config, train
from semint.training.factors.resolve import SCENES, resolve_factors
from semint.training.loops.devices import device
from semint.training.loops.fit import fit_generator, psnr
from semint.training.loops.settings import GeneratorConfig, Schedule
from semint.training.loops.stage import Stage
from semint.training.loops.steps import Descent

OPTIMISERS = ["ranger", "muon", "soap", "adam"]


def regression():
    """A small network, and its loss on a fresh batch."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 6, 2), nn.Flatten(), nn.ReLU(), nn.Linear(6, 3)).to(device())

    def loss():
        x = torch.randn(16, 3, 2, 2, device=device())
        return (network(x) - x.sum((2, 3))).square().mean()

    return network, loss


@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers_go_downhill_from_the_first_step(name):
    torch.manual_seed(0)
    layer = nn.Linear(4, 4).to(device())
    descent = Descent(layer, Schedule(optimizer=name, rate=0.01))
    losses = [descent(lambda: layer.weight.square().sum()).item() for _ in range(6)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads a value back"),
        (lambda x: x[x > 0], "reads a value back"),
        (lambda x: x + 1 if x.any() else x, "reads a value back"),
        (lambda x: x.tolist(), "reads a tensor back"),
        (lambda x: x + torch.rand(3), "on the host"),
        (lambda x: x + torch.from_numpy(np.ones(3)), "from the host"),
        (lambda x: x[[0, 2]], "from the host"),
        (lambda x: x * np.random.default_rng().random(), "change from call to call"),
    ],
)
def test_the_check_notices_a_step_that_cannot_be_replayed(step, cause):
    x = torch.ones(3)
    with pytest.raises(AssertionError, match=cause):
        assert_replayable(lambda: step(x))


@pytest.mark.parametrize(("scene", "optimizer"), [("road", "muon"), ("clevr", "adam")])
def test_fitting_a_scene_reads_nothing_back(scene, optimizer, tmp_path):
    config = GeneratorConfig(scene=scene, channels=(4,) * 6, batch=2, optimizer=optimizer)
    with replayable_stages() as checked:
        fit_generator(SCENES[scene], config, Stage(tmp_path / "generator.checkpoint", 0, 60))
    assert checked == ["generator"]


def test_fitting_a_scene_learns_it(tmp_path):
    scene, config = SCENES["clevr"], read_config("fast", ["generator.steps=80"])
    torch.manual_seed(0)
    generator = fit_generator(scene, config.generator, Stage(tmp_path / "generator.checkpoint", 0, 60))
    assert psnr(generator, scene, 16) > 20
    factors, z = resolve_factors(config, generator), torch.randn(5, 4)
    assert [(f.name, f.limits) for f in factors] == [("colour", (None, None)), ("shape", (0, 2))]
    values = [generator.styles(z)[:, f.channel] * f.scale + f.offset for f in factors]
    torch.testing.assert_close(torch.stack(values, 1), scene.values(generator.latents(z))[:, :2])


@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_resumed_stage_ends_with_the_same_weights(name, tmp_path):
    weights = []
    for file, stops in (("whole", [14]), ("resumed", [7, 14])):
        for steps in stops:
            network, loss = regression()
            Stage(tmp_path / file, 0, 60).minimise(Schedule(optimizer=name, steps=steps), network, loss)
        weights.append(network.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_a_format_1_checkpoint_resumes_with_its_optimisers_averages(name, tmp_path):
    """Those came from unfused Adam and from pytorch_optimizer's Muon, which also serve as references."""
    old, loss = regression()
    if name == "adam":
        optimizer = torch.optim.Adam(old.parameters(), 0.01, betas=(0.9, 0.99))
    else:
        groups = [
            {"params": [p for p in old.parameters() if (p.ndim > 1) == muon], "use_muon": muon}
            for muon in (True, False)
        ]
        optimizer = pytorch_optimizer.Muon(
            groups, 0.01, weight_decay=0.05, use_adjusted_lr=True, adamw_lr=0.01
        )
    x = torch.randn(16, 3, 2, 2, device=device())
    for number in range(6):
        if number == 5:
            saved = {"step": 5, "module": old.state_dict(), "optimizers": [optimizer.state_dict()]}
            torch.save(saved, tmp_path / "stage")
        optimizer.zero_grad()
        (loss() if number < 5 else old(x).square().mean()).backward()
        optimizer.step()
    new = regression()[0].to(memory_format=torch.channels_last)
    schedule = Schedule(optimizer=name, rate=0.01, steps=6)
    Stage(tmp_path / "stage", 0, 60).minimise(schedule, new, lambda: new(x).square().mean())
    torch.testing.assert_close(new.state_dict(), old.state_dict(), atol=5e-4, rtol=0, check_stride=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adam", "muon"])
def test_a_graph_takes_the_same_steps_as_plain_calls(name, tmp_path, monkeypatch):
    def trained(file):
        (network, loss), calls = regression(), []
        schedule = Schedule(optimizer=name, steps=30, rate=0.01, decay=0.5)
        Stage(tmp_path / file, 0, 60).minimise(schedule, network, lambda: calls.append(0) or loss())
        return network.state_dict(), len(calls)

    replayed, captured_calls = trained("replayed")
    monkeypatch.setattr("semint.training.loops.stage.can_capture", lambda optimizer: False)
    plain, plain_calls = trained("plain")
    assert (captured_calls, plain_calls) == (4, 30)
    torch.testing.assert_close(replayed, plain, atol=1e-3, rtol=0)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    network, loss = regression()
    stage = Stage(tmp_path / "stage", 0, 0)
    with pytest.raises(CheckpointError, match="no longer finite"):
        stage.minimise(Schedule(optimizer="adam", steps=9), network, lambda: loss() / (stage.done != 5))
    saved = torch.load(tmp_path / "stage")
    assert saved["step"] == 5
    assert all(weight.isfinite().all() for weight in saved["module"].values())


def test_a_killed_run_resumes_to_the_same_weights(tiny_toml, tmp_path):
    settings = ["encoder.steps=6", "checkpoint_seconds=0", "encoder.optimizer=ranger"]
    code = """
        import os, sys
        from semint.training import train
        from semint.training.loops.steps import Descent
        real, left = Descent.__call__, [5]
        def dying(*args):
            left[0] -= 1
            return real(*args) if left[0] else os._exit(9)
        Descent.__call__ = dying
        train(sys.argv[1], sys.argv[2], sys.argv[3:])
    """
    assert python(code, tiny_toml, tmp_path / "killed", *settings, check=False).returncode == 9
    assert torch.load(tmp_path / "killed" / "encoder.checkpoint")["step"] == 4
    for name in ("killed", "whole"):
        train(tiny_toml, tmp_path / name, settings)
    torch.testing.assert_close(
        *(open_run(tmp_path / name).encoder.state_dict() for name in ("killed", "whole"))
    )
