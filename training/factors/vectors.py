"""Files that hold a direction in w: our own, InterFaceGAN's and GANSpace's. No code in them is run."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...runtime.errors import CheckpointError, InputError
from ..checkpoints.weights import Array, read_weights
from ..networks.stylegan import GeneratorSpec
from .latent import Vector

MAX_BYTES = 64 << 20
_IN_Z = "it is a direction in z, and only w is linear in the styles: run GANSpace with --use_w"


def save_vector(vector: Vector, path: Path) -> None:
    np.savez(path, move=vector.move.numpy(), read=vector.read.numpy())


def _content(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return np.array(np.load(path, mmap_mode="r"))  # mapping checks the header against the file's size
    if path.suffix.lower() != ".npz":
        return read_weights(path)
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MB")
    with np.load(path) as arrays:
        return dict(arrays)


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Array):
        return value.tensor()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.astype(np.float32))
    if isinstance(value, Tensor):
        return value.detach().float()
    raise ValueError("it holds no vector from `semint discover`, InterFaceGAN or GANSpace")


def _ganspace(content: Mapping[str, Any], component: int | None) -> Tensor:
    """An exported direction, or one of the components that decomposition.py caches."""
    moves = _tensor(content["lat_comp"])
    if "latent_space" in content:
        if content["latent_space"] != "W":
            raise ValueError(_IN_Z)
        return moves
    if (_tensor(content["lat_stdev"]) == 1).all():  # as GANSpace leaves it for z
        raise ValueError(_IN_Z)
    if component is None or component >= len(moves):
        raise ValueError(f"it holds {len(moves)} directions: choose one with `component`, from 0")
    return moves[component]


def _vector(
    content: Any, spec: GeneratorSpec, component: int | None, layers: tuple[int, int] | None
) -> Vector:
    fields = content if isinstance(content, Mapping) else {"move": content}
    if component is not None and ("lat_comp" not in fields or "latent_space" in fields):
        raise ValueError("it holds one direction: leave out `component`")
    move = _ganspace(fields, component) if "lat_comp" in fields else _tensor(fields.get("move"))
    if move.shape[-1:] != (spec.w_dim,) or move.numel() not in (spec.w_dim, spec.w_inputs * spec.w_dim):
        raise ValueError(
            f"its shape is {tuple(move.shape)}, and this generator's w has {spec.w_dim} numbers, "
            f"in each of {spec.w_inputs} layers"
        )
    move = move.reshape(-1, spec.w_dim).expand(spec.w_inputs, -1)
    start, end = layers or (int(fields.get("edit_start", 0)), int(fields.get("edit_end", spec.w_inputs)))
    if not 0 <= start < min(end, spec.w_inputs):
        raise ValueError(f"its layers [{start}, {end}) are none of this generator's {spec.w_inputs}")
    move = move * torch.tensor([start <= i < end for i in range(spec.w_inputs)])[:, None]
    if not move.isfinite().all() or not move.any():
        raise ValueError("its vector is zero or not finite")
    mean = move[move.any(1)].mean(0)
    # Both papers measure along the vector itself: a distance from the boundary, or a principal coordinate.
    read = _tensor(fields["read"]).reshape(spec.w_dim) if "read" in fields else mean / mean.norm()
    return Vector(move / (read @ mean), read)


def read_vector(
    path: Path, spec: GeneratorSpec, component: int | None = None, layers: tuple[int, int] | None = None
) -> Vector:
    """`layers` is a half-open range of the generator's w inputs, outside which nothing moves."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MB")
        return _vector(_content(path), spec, component, layers)
    except CheckpointError:
        raise
    except Exception as error:  # NumPy and zipfile raise many types on damaged data
        cause = error.strerror if isinstance(error, OSError) else None
        raise InputError(f"cannot use {path} as a direction: {cause or error}") from error
