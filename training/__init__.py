"""Networks and training, in PyTorch."""

from .checkpoints import load_generator, save_generator
from .config import Config, read_config
from .discover import Finding, discover
from .invert import invert
from .run import Trained, open_run, train
from .stylegan import Generator, GeneratorSpec

__all__ = [
    "Config",
    "Finding",
    "Generator",
    "GeneratorSpec",
    "Trained",
    "discover",
    "invert",
    "load_generator",
    "open_run",
    "read_config",
    "save_generator",
    "train",
]
