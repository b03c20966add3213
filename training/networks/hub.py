"""Pretrained models by timm's names. Nothing is downloaded without a word, or twice."""

import logging
from pathlib import Path
from typing import Any

from torch import nn

from ...runtime.errors import CheckpointError, InputError
from ..config import LOCAL

_WEIGHTS = "model.safetensors"
_PATIENCE = 5  # seconds
log = logging.getLogger(__name__)


class UnreachableError(CheckpointError):
    """Weights that are not on this machine cannot be downloaded."""


def download(repository: str) -> Path:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, _WEIGHTS), str):
        return Path(cached)
    try:
        # One request finds a dead network in seconds, where the download would retry for a minute.
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, _WEIGHTS), timeout=_PATIENCE).size
        log.info("Downloading %s (%.0f MB) from huggingface.co", repository, (size or 0) / 1e6)
        return Path(hub.hf_hub_download(repository, _WEIGHTS))
    except Exception as error:  # the hub's client and its HTTP library each have their own types
        raise UnreachableError(
            f"cannot download {repository} from huggingface.co: connect to it, or name local weights"
        ) from error


def fetch(name: str) -> Path | None:
    """The weights of one of timm's models, or None for a local folder, which timm reads by itself."""
    import timm

    if name.startswith(LOCAL):
        return None
    try:
        described = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        described = None
    if described is None or not described.hf_hub_id:
        raise InputError(
            f"timm has no pretrained model named {name!r}: see timm.list_pretrained(), or give a folder"
        )
    return download(described.hf_hub_id)


def pretrained(name: str) -> Any:
    """One of timm's models with its weights, and with no classifier."""
    import timm

    file = fetch(name)
    source = {"file": str(file), "custom_load": False} if file else None
    try:
        model: nn.Module = timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay=source, num_classes=0
        )
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise CheckpointError(f"timm cannot load {name}: {error}") from error
    return model.eval()
