"""Other projects' generator files."""

import collections
import io
import pickle
import sys
import types
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import damaged, python
from hypothesis import given
from hypothesis import strategies as st

from semint.runtime import CheckpointError
from semint.training import GeneratorSpec, load_generator, save_generator
from semint.training.checkpoints.generators import _from_nvidia
from semint.training.checkpoints.weights import Inert, read_weights
from semint.training.factors.resolve import CONFIG_F, ffhq_factors

DATA = Path(__file__).parents[1] / "data"
FILES = ("nvidia_ada.pkl", "rosinality.pt", "psp.pt")
EXPECTED = np.load(DATA / "expected.npz")


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_reference(generator):
    styles = generator.styles(torch.tensor(EXPECTED["z"]).float())
    assert relative_error(styles.numpy(), EXPECTED["styles"]) < 1e-4
    assert relative_error(generator.synthesize(styles).numpy(), EXPECTED["image"]) < 1e-4


@pytest.mark.parametrize("name", FILES)
def test_each_layout_reproduces_the_reference(name, tmp_path):
    generator = load_generator(DATA / name)
    assert generator.spec == GeneratorSpec(
        (16, 16, 16, 8), 32, 32, 2, 256.0 if name.endswith("pkl") else None
    )
    assert_reference(generator)
    save_generator(generator, tmp_path / "own.safetensors")
    assert load_generator(tmp_path / "own.safetensors").spec == generator.spec
    assert_reference(load_generator(tmp_path / "own.safetensors"))


def test_the_older_torch_format_and_a_bare_state_dict(tmp_path):
    torch.save(
        read_weights(DATA / "rosinality.pt")["g_ema"], tmp_path / "g.pt", _use_new_zipfile_serialization=False
    )
    assert_reference(load_generator(tmp_path / "g.pt"))


def tensorflow_pickle(monkeypatch, path, protocol=4, extra=(), **settings):
    """The reference generator, laid out as NVIDIA's TensorFlow release lays one out."""
    tensors = {
        k: v.detach().numpy() for k, v in _from_nvidia(read_weights(DATA / FILES[0])["G_ema"])[0].items()
    }
    mapping = [
        (f"Dense{i}/{part}", tensors[f"mapping.fc{i}.{part}"].T)
        for i in (0, 1)
        for part in ("weight", "bias")
    ]
    synthesis, convs = [("4x4/Const/const", tensors["synthesis.b4.const"][None])], 0
    for size in (4, 8, 16, 32):
        for ours, theirs in (
            ("conv0", "Conv0_up"),
            ("conv1", "Conv" if size == 4 else "Conv1"),
            ("torgb", "ToRGB"),
        )[size == 4 :]:
            source, target = f"synthesis.b{size}.{ours}", f"{size}x{size}/{theirs}"
            kernel = tensors[f"{source}.weight"].transpose(2, 3, 1, 0)
            synthesis += [
                (f"{target}/weight", kernel[::-1, ::-1] if ours == "conv0" else kernel),
                (f"{target}/bias", tensors[f"{source}.bias"]),
                (f"{target}/mod_weight", tensors[f"{source}.affine.weight"].T),
                (f"{target}/mod_bias", tensors[f"{source}.affine.bias"] - 1),
            ]
            if ours != "torgb":
                # A session gives a variable of no dimensions as a NumPy scalar.
                synthesis += [(f"{target}/noise_strength", tensors[f"{source}.noise_strength"][()])]
                synthesis += [(f"noise{convs}", tensors[f"{source}.noise_const"][None, None])]
                convs += 1
    for name in ("dnnlib", "dnnlib.tflib", "dnnlib.tflib.network"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    network = sys.modules["dnnlib.tflib.network"].Network = type(
        "Network", (), {"__module__": "dnnlib.tflib.network"}
    )

    def made(variables, **components):
        made = network()
        vars(made).update(
            version=4,
            static_kwargs=settings,
            components=components,
            variables=variables,
            build_module_src="raise SystemExit",
        )
        return made

    generator = made(
        [("dlatent_avg", np.zeros(32, np.float32))],
        mapping=made([*mapping, *extra]),
        synthesis=made(synthesis),
    )
    path.write_bytes(pickle.dumps((made([]), made([]), generator), protocol))
    return path


def test_tensorflow_pickles(monkeypatch, tmp_path):
    assert_reference(load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl")))
    assert (
        load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl", conv_clamp=256)).spec.clamp == 256
    )
    with pytest.raises(CheckpointError, match="architecture"):
        load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl", architecture="orig"))


@pytest.mark.parametrize("protocol", [2, 3, 5])
def test_every_pickle_protocol(monkeypatch, tmp_path, protocol):
    assert_reference(load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl", protocol)))

    def rebuild(record):
        raise SystemExit

    rebuild.__module__, rebuild.__qualname__ = "torch_utils.persistence", "_reconstruct_persistent_obj"
    for name in ("torch_utils", "torch_utils.persistence"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["torch_utils.persistence"]._reconstruct_persistent_obj = rebuild

    class Snapshot(pickle.Pickler):
        def reducer_override(self, value):
            if type(value).__name__ == "EasyDict":
                return collections.OrderedDict, (list(value.items()),)
            return (rebuild, value.args) if isinstance(value, Inert) else NotImplemented

    file = io.BytesIO()
    Snapshot(file, protocol).dump({"G_ema": read_weights(DATA / FILES[0])["G_ema"]})
    assert (b"builtins\nset" in file.getvalue()) == (protocol == 3)
    (tmp_path / "snapshot.pkl").write_bytes(file.getvalue())
    assert_reference(load_generator(tmp_path / "snapshot.pkl"))


def test_a_protocol_that_pytorch_cannot_read_is_named(tmp_path):
    torch.save({"g_ema": {}}, tmp_path / "g.pt", pickle_protocol=5)
    with pytest.raises(CheckpointError, match="pickle_protocol"):
        load_generator(tmp_path / "g.pt")


@pytest.mark.parametrize("sign", [{"label_size": 10}, {"extra": [("LabelEmbed/weight", np.ones((10, 32)))]}])
def test_a_conditional_tensorflow_pickle_is_refused(monkeypatch, tmp_path, sign):
    assert_reference(load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl", label_size=0)))
    with pytest.raises(CheckpointError, match="class-conditional"):
        load_generator(tensorflow_pickle(monkeypatch, tmp_path / "tf.pkl", **sign))


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "decoder._orig_mod."]
)
def test_keys_of_compiled_and_parallel_models(tmp_path, prefix):
    state = read_weights(DATA / "rosinality.pt")["g_ema"]
    torch.save({"g_ema": {prefix + name: tensor for name, tensor in state.items()}}, tmp_path / "g.pt")
    assert_reference(load_generator(tmp_path / "g.pt"))


def test_a_file_without_noise_gets_the_same_noise_each_time(tmp_path):
    state = read_weights(DATA / "rosinality.pt")["g_ema"]
    torch.save({name: t for name, t in state.items() if not name.startswith("noises.")}, tmp_path / "g.pt")
    first, second = (load_generator(tmp_path / "g.pt").state_dict() for _ in range(2))
    for name, stored in load_generator(DATA / "rosinality.pt").state_dict().items():
        assert torch.equal(first[name], second[name])
        assert torch.equal(first[name], stored) != name.endswith(".noise")
    noise = torch.cat([tensor.flatten() for name, tensor in first.items() if name.endswith(".noise")])
    assert noise.std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory through /proc")
def test_running_out_of_memory_is_named(tmp_path):
    code = """
        import pickle, resource, sys, numpy as np, safetensors.torch, torch
        from semint.runtime import CheckpointError
        from semint.training.checkpoints.weights import read_weights
        large, paths = {"weight": torch.zeros(10 << 20)}, [f"{sys.argv[1]}/{i}" for i in range(3)]
        torch.save(large, paths[0])
        safetensors.torch.save_file(large, paths[1])
        with open(paths[2], "wb") as file:
            pickle.dump(large["weight"].numpy(), file)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20),) * 2)
        for path in paths:
            try:
                read_weights(path)
            except CheckpointError as error:
                print(error)
    """
    assert python(code, tmp_path).stdout.count("ran out of memory") == 3


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda g: {"synthesis.input.weight": ONE}, "StyleGAN3"),
        (lambda g: {"params_ema": {"stylegan_decoder.style_mlp.1.weight": ONE}}, "GFPGAN"),
        (lambda g: {"mapping.embed.weight": ONE}, "conditional"),
        (lambda g: {"synthesis.b4.const": ONE}, "bare NVIDIA state dict"),
        (lambda g: {"conv1.weight": ONE}, "no StyleGAN2 generator"),
        (lambda g: [1, 2], "holds a list"),
        (lambda g: {k: v for k, v in g.items() if k != "convs.3.conv.weight"}, "lacks"),
        (lambda g: g | {"convs.0.conv.blur.kernel": torch.ones(4, 4)}, "filter"),
        (lambda g: g | {"convs.0.attention.weight": ONE}, "a layer that StyleGAN2 does not"),
        (lambda g: g | {"style.1.bias": torch.full((32,), torch.nan)}, "NaN"),
        (lambda g: g | {"style.1.bias": ONE}, "has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files_are_refused_by_name(tmp_path, change, cause):
    torch.save(change(dict(read_weights(DATA / "rosinality.pt")["g_ema"])), tmp_path / "g.pt")
    with pytest.raises(CheckpointError, match=cause):
        load_generator(tmp_path / "g.pt")


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file(name, tmp_path):
    (tmp_path / name).write_bytes((DATA / name).read_bytes()[:50_000])
    with pytest.raises(CheckpointError, match="truncated or damaged"):
        load_generator(tmp_path / name)


@pytest.mark.parametrize("way", ["pickle", "torch", "inside a storage"])
def test_a_files_code_is_never_run(tmp_path, way):
    marker, path = tmp_path / "ran", tmp_path / "g"

    def reducing(function, *arguments):
        return type("Payload", (), {"__reduce__": lambda self: (function, arguments)})()

    payload = reducing(open, str(marker), "w")
    if way == "torch":
        torch.save({"g_ema": payload}, path)
    else:
        nested = reducing(torch.storage._load_from_bytes, pickle.dumps(payload, 2))
        path.write_bytes(pickle.dumps({"G_ema": payload if way == "pickle" else nested}))
    with pytest.raises(CheckpointError, match="never run"):
        load_generator(path)
    assert not marker.exists()


@given(data=st.sampled_from([(DATA / name).read_bytes() for name in FILES]).flatmap(damaged))
def test_fuzz_checkpoints(tmp_path, data):
    (tmp_path / "g").write_bytes(data)
    with suppress(CheckpointError):
        assert load_generator(tmp_path / "g").spec.resolution == 32


def test_stylespace_has_the_published_layout():
    assert (CONFIG_F.style_dim, CONFIG_F.resolution, GeneratorSpec((12,) * 6).style_dim) == (9088, 1024, 204)
    named = {factor.name: factor for factor in ffhq_factors(CONFIG_F, config_f=True)}
    assert len(named) == 33
    assert [CONFIG_F.style_index(f.layer, f.channel) for f in named.values() if f.group == "glasses"] == [
        1824,
        1199,
        1656,
        1121,
    ]
    assert CONFIG_F.style_index(named["lipstick"].layer, named["lipstick"].channel) == 7725


def test_ffhq_names_apply_only_to_config_f():
    assert all(
        f.name == f"s{f.layer}_{f.channel}" and not f.group for f in ffhq_factors(CONFIG_F, config_f=False)
    )
    for spec in (GeneratorSpec(CONFIG_F.channels, clamp=256.0), GeneratorSpec((512,) * 7)):
        with pytest.raises(ValueError, match="config-f"):
            ffhq_factors(spec, config_f=True)
