"""What the GPU runner needs of TensorRT or ONNX Runtime: to run a graph between given device addresses."""

from collections.abc import Callable, Mapping
from typing import Protocol

from .cudart import Resources, Tensor


class Binding(Protocol):
    def enqueue(self) -> None:
        """Queue one run on the binding's stream. From the third call on, this allocates nothing."""
        ...


Bind = Callable[[Resources, int, Mapping[str, Tensor], Mapping[str, Tensor]], Binding]
"""Binds one graph, given the owner of what it allocates, a stream, the inputs and the outputs."""
