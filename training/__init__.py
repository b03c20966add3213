"""Networks and training, in PyTorch."""

from .checkpoints.generators import load_generator, save_generator
from .command import train
from .config import Config, read_config
from .factors.discover import discover
from .factors.finding import Finding
from .factors.invert import invert
from .networks.stylegan import Generator, GeneratorSpec
from .run import Run
from .saved import Trained, open_run

__all__ = [
    "Config",
    "Finding",
    "Generator",
    "GeneratorSpec",
    "Run",
    "Trained",
    "discover",
    "invert",
    "load_generator",
    "open_run",
    "read_config",
    "save_generator",
    "train",
]
