"""Random weights in the file layouts of VGG16 and of IR-SE50."""

import safetensors.torch
import torch


def _kernel(outputs, inputs, size=3):
    return torch.randn(outputs, inputs, size, size) * (2 / (inputs * size**2)) ** 0.5


def write_vgg(path):
    widths = (3, 64, 64, 128, 128, 256, 256, 256, *(512,) * 6)
    state = {}
    for i, inputs, outputs in zip(
        (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), widths, widths[1:], strict=False
    ):
        state |= {
            f"features.{i}.weight": _kernel(outputs, inputs),
            f"features.{i}.bias": torch.zeros(outputs),
        }
    safetensors.torch.save_file(state, path)
    return path


def write_identity(path, widths=(64, 128, 256, 512), depths=(3, 4, 14, 3)):
    state = {}

    def norm(name, width, gain=1.0):
        state.update(
            {f"{name}.{key}": value for key, value in torch.nn.BatchNorm2d(width).state_dict().items()}
        )
        state[f"{name}.weight"] *= gain

    inputs = widths[0]
    state |= {"input_layer.0.weight": _kernel(inputs, 3), "input_layer.2.weight": torch.full((inputs,), 0.25)}
    norm("input_layer.1", inputs)
    for i, width in enumerate(
        width for width, depth in zip(widths, depths, strict=True) for _ in range(depth)
    ):
        main, narrow = f"body.{i}.res_layer", max(width // 16, 1)
        norm(f"{main}.0", inputs)
        norm(f"{main}.4", width, 0.2)
        state |= {
            f"{main}.1.weight": _kernel(width, inputs),
            f"{main}.2.weight": torch.full((width,), 0.25),
            f"{main}.3.weight": _kernel(width, width),
            f"{main}.5.fc1.weight": _kernel(narrow, width, 1),
            f"{main}.5.fc2.weight": _kernel(width, narrow, 1),
        }
        if width != inputs:
            state[f"body.{i}.shortcut_layer.0.weight"] = _kernel(width, inputs, 1)
            norm(f"body.{i}.shortcut_layer.1", width)
        inputs = width
    norm("output_layer.0", inputs)
    norm("output_layer.4", inputs)
    state |= {
        "output_layer.3.weight": _kernel(inputs, inputs, 7).flatten(1),
        "output_layer.3.bias": torch.zeros(inputs),
    }
    torch.save(state, path)
    return path
