"""Weights files: reading them without running their code, and our own safetensors."""

import argparse
import collections
import dataclasses
import io
import json
import pickle
import pickletools
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import nn

from ...runtime.bundle.atomic import write_file
from ...runtime.errors import CheckpointError

Spec = TypeVar("Spec")
MAX_BYTES = 4 << 30
METADATA = "semint"
NO_MEMORY = "this machine ran out of memory while loading it. Free some, and try again"
_TORCH_STARTS = (
    b"PK\x03\x04",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",
)  # a zip, or the older format's magic number


class Inert:
    """Stands in for a pickled object. It keeps the arguments and state, and does nothing with them."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dict(dict[str, Any]):
    """NVIDIA's EasyDict, which unlike a plain dict accepts attributes."""


def _dtype(record: Inert) -> np.dtype[Any]:
    # NumPy's own unpickling trusts a dtype's state, so only a plain number type is rebuilt.
    if not re.fullmatch(r"[bfiu][1248]", record.args[0]):
        raise CheckpointError(f"it holds an array of {record.args[0]!r}, which is not a number type")
    return np.dtype(record.args[0]).newbyteorder(record.state[1])


class Array(Inert):
    """A pickled NumPy array."""

    def tensor(self) -> torch.Tensor:
        _, shape, dtype, fortran, data = self.state
        values = np.frombuffer(data, _dtype(dtype)).reshape(shape, order="F" if fortran else "C")
        return torch.from_numpy(values.astype(np.float32))


def _from_buffer(data: bytes, dtype: Inert, shape: Any, order: str, axes: Any = None) -> Array:
    """Protocol 5's form of an array. `axes` comes with one whose memory is in neither C nor Fortran order."""
    values = np.frombuffer(data, _dtype(dtype)).reshape(shape, order="F" if order == "F" else "C")
    values = values if axes is None else values.transpose(axes)
    array = Array()
    array.state = None, values.shape, dtype, False, values.tobytes()
    return array


def _stand_ins() -> dict[str, Callable[..., Any]]:
    """New objects for each file, since a pickle can set attributes on what it is handed."""
    return {
        "collections.OrderedDict": collections.OrderedDict,
        # Before protocol 4 a set is a call, and before protocol 3 so are bytes.
        "builtins.set": lambda items=(): set(items),
        "builtins.frozenset": lambda items=(): frozenset(items),
        "builtins.bytes": lambda: b"",
        "_codecs.encode": lambda text, _: text.encode("latin-1"),
        "dnnlib.util.EasyDict": type("EasyDict", (_Dict,), {}),
        "dnnlib.tflib.network.Network": type("Network", (Inert,), {}),
        "torch_utils.persistence._reconstruct_persistent_obj": lambda record: Inert(record),
        # The stock function unpickles its bytes with no restriction.
        "torch.storage._load_from_bytes": lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True),
        "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
            torch.empty(0, dtype=storage.dtype).set_(storage).as_strided(size, stride, offset)
        ),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "numpy.dtype": lambda *args: Inert(*args),
        "numpy.ndarray": lambda *args: Inert(*args),
        "numpy.core.multiarray._reconstruct": lambda *_: Array(),
        "numpy.core.numeric._frombuffer": lambda *args: _from_buffer(*args),
        "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, _dtype(dtype)).item(),
    }


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module.replace('numpy._core', 'numpy.core').replace('__builtin__', 'builtins')}.{name}"
        if module.startswith("torch.nn.modules."):  # containers inside a discriminator or augmenter
            return type(name, (Inert,), {})
        if (stand_in := _stand_ins().get(path)) is None:
            raise CheckpointError(
                f"it needs the code of {module}.{name}, which is never run: save only its weights"
            )
        return stand_in


def _unpickle(path: Path) -> Any:
    data = path.read_bytes()
    # The unpickler allocates whatever a length or a memo index says, so check those first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > count + 1:
            raise ValueError("a memo index is out of range")
    return _Unpickler(io.BytesIO(data)).load()


def out_of_memory(error: Exception) -> bool:
    """PyTorch and safetensors report a failed allocation as a RuntimeError or an OSError."""
    words = r"can(no|')t allocate memory|not enough memory|out of memory|bad_alloc|could not allocate"
    return isinstance(error, MemoryError) or bool(re.search(words, str(error), re.IGNORECASE))


def read_weights(path: str | Path) -> Any:
    """The content of a safetensors, PyTorch or pickle file. safetensors gives a dict of tensors, and
    our own files add their description under `METADATA`."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"it is over the limit of {MAX_BYTES >> 30} GB")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about storage classes that old files name
            if start.startswith(_TORCH_STARTS):
                with torch.serialization.safe_globals([argparse.Namespace]):
                    return torch.load(path, "cpu", weights_only=True)
            if start[8:] == b"{":
                with safetensors.safe_open(path, "pt") as file:
                    described = (file.metadata() or {}).get(METADATA)
                return safetensors.torch.load_file(path) | (
                    {METADATA: json.loads(described)} if described else {}
                )
            if start.startswith(b"\x80"):
                return _unpickle(path)
        if start.startswith(b"version h"):
            raise CheckpointError("it is a Git LFS pointer: fetch the file itself with `git lfs pull`")
        raise CheckpointError("it is not a safetensors, PyTorch or pickle file")
    except CheckpointError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except Exception as error:  # the readers raise many types on damaged data
        cause = "it is truncated or damaged. Download or copy it again"
        if refused := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            cause = f"it needs the code of {refused[1]}, which is never run: save only its weights"
        elif out_of_memory(error):
            cause = NO_MEMORY
        elif "Unsupported operand 149" in str(error):  # the opcode that starts a frame
            cause = (
                "PyTorch cannot safely read pickle protocols above 3: save it again without pickle_protocol"
            )
        elif isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
            cause = error.strerror
        raise CheckpointError(f"cannot read {path}: {cause}") from error


def save_weights(path: Path, module: nn.Module, spec: Any, extra: Mapping[str, Any] | None = None) -> None:
    """`spec` is the dataclass from which the module is rebuilt."""
    described = {"kind": type(module).__name__, "spec": dataclasses.asdict(spec), **(extra or {})}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in module.state_dict().items()}
    write_file(path, safetensors.torch.save(tensors, {METADATA: json.dumps(described)}))


def spec_from(kind: type[Spec], content: Mapping[str, Any]) -> Spec:
    """A spec dataclass from its JSON form."""
    return TypeAdapter(kind).validate_python(content)
