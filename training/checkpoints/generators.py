"""StyleGAN2 generators from other projects' files.

Each layout is first renamed to that of NVIDIA's PyTorch release, and that one is loaded.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...runtime.errors import CheckpointError
from ..networks.stylegan import MAPPING_RATE, Generator, GeneratorSpec
from .weights import METADATA, NO_MEMORY, Array, Inert, out_of_memory, read_weights, save_weights, spec_from

Tensors = dict[str, Tensor]

_OTHER_FUNCTIONS = {
    r"^synthesis\.(input\.|L\d+_)": "a StyleGAN3 generator",
    r"^stylegan_decoder\.": "GFPGAN's variant of StyleGAN2",
    r"^mapping\.embed|LabelConcat|LabelEmbed": "a class-conditional generator",
    r"\.skip\.|/Skip/": "a generator of the 'resnet' architecture",
    r"StyleMod": "a first-generation StyleGAN",
    r"^style_mlp\.": "BasicSR's or GFPGAN's layout",
    r"style_mapping\.": "mmgen's layout",
}
_MOST_CONVS = 19  # at 2048 px
_WRAPPERS = re.compile(r"\b(module|_orig_mod)\.")  # what DataParallel and torch.compile add to keys
_TAPS = torch.tensor([1.0, 3.0, 3.0, 1.0])


def _refuse_other_functions(tensors: Tensors) -> None:
    for pattern, kind in _OTHER_FUNCTIONS.items():
        if any(re.search(pattern, name) for name in tensors):
            raise CheckpointError(f"it holds {kind}, which is not supported")
    for name, kernel in tensors.items():
        if name.endswith(("resample_filter", ".kernel")):
            expected = torch.outer(_TAPS, _TAPS) / 64
            if kernel.shape != expected.shape or not torch.allclose(kernel.float() / kernel.sum(), expected):
                raise CheckpointError(f"{name} is not the [1, 3, 3, 1] filter, the only one supported")


def _layer_names(resolution: int) -> list[str]:
    names = ["b4.conv1", "b4.torgb"]
    for level in range(3, resolution.bit_length()):
        names += [f"b{1 << level}.{layer}" for layer in ("conv0", "conv1", "torgb")]
    return [f"synthesis.{name}" for name in names]


def _from_nvidia(network: Inert) -> tuple[Tensors, float | None]:
    """Walk a pickled module. The clamp and the mapping's rate are attributes, not tensors."""
    tensors: Tensors = {}
    clamps: set[float | None] = set()

    def walk(module: Inert, prefix: str) -> None:
        state = module.args[0]["state"] if module.args else module.state
        found = {
            prefix + name: t
            for name, t in (state["_parameters"] | state["_buffers"]).items()
            if t is not None
        }
        if prefix.startswith("mapping.fc"):
            rate = state["bias_gain"] / MAPPING_RATE
            found = {name: tensor * rate for name, tensor in found.items()}
        if prefix.startswith("synthesis.b") and "conv_clamp" in state:
            clamps.add(state["conv_clamp"])
        if state.get("activation", "lrelu") != "lrelu" and not prefix.endswith(
            ("affine.", "embed.", "skip.")
        ):
            raise CheckpointError(
                f"{prefix[:-1]} uses {state['activation']}, but only leaky ReLU is supported"
            )
        tensors.update(found)
        for name, child in state["_modules"].items():
            walk(child, f"{prefix}{name}.")

    walk(network, "")
    _refuse_other_functions(tensors)
    if len(clamps) > 1:
        raise CheckpointError("its layers clamp at different levels, which is not supported")
    return tensors, next(iter(clamps), None)


def _from_tensorflow(network: Inert) -> tuple[Tensors, float | None]:
    states = [network.state, *(component.state for component in network.state.get("components", {}).values())]
    source = {
        name: value.tensor() if isinstance(value, Array) else torch.tensor(float(value))
        for state in states
        for name, value in state["variables"]
    }
    settings = {name: value for state in states for name, value in state["static_kwargs"].items()}
    _refuse_other_functions(source)
    if any(state["static_kwargs"].get("label_size") for state in states):
        raise CheckpointError("it holds a class-conditional generator, which is not supported")
    fixed = {
        "nonlinearity": "lrelu",
        "mapping_nonlinearity": "lrelu",
        "normalize_latents": True,
        "architecture": "skip",
    }
    for name, value in (fixed | {"resample_kernel": [1, 3, 3, 1]}).items():
        if settings.get(name, value) != value:
            raise CheckpointError(f"its {name} is {settings[name]!r}, but only {value!r} is supported")
    rate = settings.get("mapping_lrmul", MAPPING_RATE) / MAPPING_RATE
    tensors = {"synthesis.b4.const": source["4x4/Const/const"][0]}
    for name, tensor in source.items():
        if match := re.fullmatch(r"Dense(\d+)/(weight|bias)", name):
            tensors[f"mapping.fc{match[1]}.{match[2]}"] = tensor.t() * rate
        elif match := re.fullmatch(r"(\d+)x\d+/(Conv|Conv0_up|Conv1|ToRGB)/(\w+)", name):
            layer = {"Conv0_up": "conv0", "ToRGB": "torgb"}.get(match[2], "conv1")
            if match[3] == "weight":  # [H, W, in, out]
                tensor = (tensor.flip(0, 1) if layer == "conv0" else tensor).permute(3, 2, 0, 1)
            part, tensor = {
                "mod_weight": ("affine.weight", tensor.transpose(0, -1)),
                "mod_bias": ("affine.bias", tensor + 1),
            }.get(match[3], (match[3], tensor))
            tensors[f"synthesis.b{match[1]}.{layer}.{part}"] = tensor
        elif match := re.fullmatch(r"noise(\d+)", name):
            tensors[f"{_conv_name(int(match[1]))}.noise_const"] = tensor[0, 0]
    return tensors, settings.get("conv_clamp")


def _conv_name(index: int) -> str:
    """The convolutions in execution order: one at 4 px, then two at each resolution."""
    return f"synthesis.b{4 << min((index + 1) // 2, 16)}.conv{1 - index % 2}"


def _from_rosinality(source: Tensors) -> Tensors:
    tensors = {"synthesis.b4.const": source["input.input"][0]}
    parts = {
        "conv.modulation.weight": "affine.weight",
        "conv.modulation.bias": "affine.bias",
        "activate.bias": "bias",
        "noise.weight": "noise_strength",
        "bias": "bias",
    }
    for name, tensor in source.items():
        if match := re.fullmatch(r"style\.(\d+)\.(weight|bias)", name):
            tensors[f"mapping.fc{int(match[1]) - 1}.{match[2]}"] = tensor
        elif match := re.fullmatch(r"noises\.noise_(\d+)", name):
            tensors[f"{_conv_name(int(match[1]))}.noise_const"] = tensor[0, 0]
        elif match := re.fullmatch(r"(conv|to_rgb)(?:1|s\.(\d+))\.(.+)", name):
            index = 0 if match[2] is None else int(match[2]) + 1
            layer = _conv_name(index) if match[1] == "conv" else f"synthesis.b{4 << min(index, 16)}.torgb"
            if match[3] == "conv.weight":
                tensors[f"{layer}.weight"] = tensor[0]
            elif match[3] in parts:
                tensors[f"{layer}.{parts[match[3]]}"] = tensor.flatten() if match[3] == "bias" else tensor
            elif not name.endswith(".kernel"):
                raise CheckpointError(f"it has a layer that StyleGAN2 does not, {name}")
        elif not name.startswith(("input.", "latent_avg")):
            raise CheckpointError(f"it has a layer that StyleGAN2 does not, {name}")
    if not any(name.startswith("noises.") for name in source):
        # Early files store no noise, since it was drawn afresh for each image. Any fixed draw will do.
        seeded = torch.Generator().manual_seed(0)
        for index in range(_MOST_CONVS):
            if f"{_conv_name(index)}.weight" in tensors:
                size = 4 << (index + 1) // 2
                tensors[f"{_conv_name(index)}.noise_const"] = torch.randn(size, size, generator=seeded)
    return tensors


def _built(spec: GeneratorSpec, state: Tensors) -> Generator:
    if not 2 <= len(spec.channels) <= 10 or not 0 <= spec.mapping_layers <= 64 or (spec.clamp or 1) <= 0:
        raise CheckpointError("only generators of 8 to 2048 px, with up to 64 mapping layers, are supported")
    with torch.device("meta"):  # compare shapes before anything is allocated from them
        expected = Generator(spec).state_dict()
    for name, tensor in expected.items():
        if state[name].shape != tensor.shape:
            raise CheckpointError(
                f"{name} has shape {list(state[name].shape)}, where StyleGAN2 has {list(tensor.shape)}"
            )
        if not state[name].isfinite().all():
            raise CheckpointError(f"{name} holds NaN or infinity")
    with torch.random.fork_rng(devices=[]):
        generator = Generator(spec)
    generator.load_state_dict(state)
    generator.skip_silent_noise()
    return generator.eval().requires_grad_(False)


def _assemble(tensors: Tensors, clamp: float | None) -> Generator:
    sizes = sorted({int(match[1]) for name in tensors if (match := re.match(r"synthesis\.b(\d+)\.", name))})
    names = _layer_names(sizes[-1])
    depth = sum(bool(re.fullmatch(r"mapping\.fc\d+\.weight", name)) for name in tensors)
    state = {
        "const": tensors["synthesis.b4.const"],
        "affine.weight": torch.cat([tensors[f"{name}.affine.weight"] for name in names]),
        "affine.bias": torch.cat([tensors[f"{name}.affine.bias"] for name in names]),
    }
    state |= {
        f"mapping.{i}.{part}": tensors[f"mapping.fc{i}.{part}"]
        for i in range(depth)
        for part in ("weight", "bias")
    }
    for i, name in enumerate(names):
        weight = tensors[f"{name}.weight"]
        bias = tensors[f"{name}.bias"]
        if not name.endswith("torgb"):
            state[f"layers.{i}.noise"] = tensors[f"{name}.noise_const"]
            state[f"layers.{i}.noise_strength"] = tensors[f"{name}.noise_strength"].reshape(())
        elif len(weight) == 1:  # grey
            weight = weight.expand(3, -1, -1, -1)
            bias = bias.expand(3)
        state |= {f"layers.{i}.weight": weight, f"layers.{i}.bias": bias}
    channels = tuple(len(tensors[f"synthesis.b{size}.conv1.weight"]) for size in sizes)
    z_dim = tensors["mapping.fc0.weight"].shape[1]
    w_dim = state["affine.weight"].shape[1]
    return _built(
        GeneratorSpec(channels, z_dim, w_dim, depth, None if clamp is None else float(clamp)), state
    )


def _generator(content: Any) -> Generator:
    if isinstance(content, tuple) and content and isinstance(content[-1], Inert):  # (G, D, Gs)
        return _assemble(*_from_tensorflow(content[-1]))
    if not isinstance(content, dict):
        raise CheckpointError(f"it holds a {type(content).__name__}, not a StyleGAN2 generator")
    if described := content.pop(METADATA, None):
        if described["kind"] != Generator.__name__:
            raise CheckpointError(f"it holds a semint {described['kind']}, not a generator")
        return _built(spec_from(GeneratorSpec, described["spec"]), content)
    containers = ("G_ema", "g_ema", "params_ema", "state_dict", "G", "g", "params")
    content = next((content[key] for key in containers if content.get(key) is not None), content)
    if isinstance(content, Inert):
        return _assemble(*_from_nvidia(content))
    tensors = {
        _WRAPPERS.sub("", str(name)): tensor for name, tensor in content.items() if isinstance(tensor, Tensor)
    }
    if "decoder.input.input" in tensors:  # pSp and e4e
        tensors = {
            name.removeprefix("decoder."): tensor
            for name, tensor in tensors.items()
            if name.startswith("decoder.")
        }
    _refuse_other_functions(tensors)
    if "input.input" in tensors:
        return _assemble(_from_rosinality(tensors), None)
    if "synthesis.b4.const" in tensors:
        raise CheckpointError(
            "it is a bare NVIDIA state dict, which does not record the clamp: give the .pkl"
        )
    raise CheckpointError(
        f"it holds no StyleGAN2 generator. Its keys start {[str(key) for key in content][:3]}"
    )


def load_generator(path: str | Path) -> Generator:
    """A frozen StyleGAN2 from an NVIDIA .pkl (PyTorch or TensorFlow), a rosinality, pSp or e4e .pt,
    semint's own safetensors, or a training run's folder. No code in the file is run."""
    path = Path(path)
    path = path / "generator.safetensors" if path.is_dir() else path
    content = read_weights(path)
    try:
        return _generator(content)
    except CheckpointError as error:
        raise CheckpointError(f"cannot use {path}: {error}") from error
    except KeyError as error:
        raise CheckpointError(
            f"cannot use {path}: it lacks {error}, so it is not a whole StyleGAN2 generator"
        ) from error
    except Exception as error:  # any part of a foreign file can be of any type
        cause = (
            NO_MEMORY if out_of_memory(error) else f"it is not laid out as a StyleGAN2 generator ({error})"
        )
        raise CheckpointError(f"cannot use {path}: {cause}") from error


def save_generator(generator: Generator, path: str | Path) -> None:
    """Write semint's own format, which `load_generator` reads."""
    save_weights(Path(path), generator, generator.spec)
