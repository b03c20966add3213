"""Shows, with no GPU, that a CUDA graph could replay a training step."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from semint.training.loops.optimisers import can_capture
from semint.training.loops.stage import Stage

aten = torch.ops.aten
_READERS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.__array__}
_FACTORIES = {
    getattr(torch, name)
    for name in (
        "rand",
        "randn",
        "randint",
        "randperm",
        "zeros",
        "ones",
        "full",
        "empty",
        "arange",
        "linspace",
        "eye",
    )
}


class _Calls(TorchFunctionMode):
    """What a CPU does without any operator, and a GPU by a copy."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func not in _READERS, f"the step reads a tensor back: {func.__name__}"
        assert func not in _FACTORIES or "device" in kwargs, f"the step calls {func.__name__} on the host"
        assert func is not torch.tensor, "the step copies from the host: torch.tensor"
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(part, list) for part in index), (
                "the step copies from the host: a list index"
            )
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    """Refuses operators that wait for a value, and records the others with their shapes and constants."""

    def __init__(self):
        super().__init__()
        self.trace = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        if func is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"the step reads a value back: {func}"
        assert func is not aten.lift_fresh.default or not args[0].ndim, "the step copies from the host"
        if func.namespace == "aten":
            self.trace.append((func, [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves]))
        return func(*args, **(kwargs or {}))


def assert_replayable(step):
    """After one call to make its state, `step` reads nothing back, uploads nothing, and repeats itself."""
    step()
    traces = []
    for _ in range(2):
        with _Calls(), _Operators() as operators:
            step()
        traces.append(operators.trace)
    assert traces[0], "the step does nothing"
    assert traces[0] == traces[1], "the step's operations or constants change from call to call"


@contextmanager
def replayable_stages():
    """Within this, each stage has its steps checked in place of training. Yields the stages' names."""
    checked = []

    def check(stage, schedule, state, optimizers, step, occasional=(), between=None):
        if between is not None:
            between()
        assert all(map(can_capture, optimizers)), f"{schedule.optimizer} cannot be captured"
        for each in (step, *(other for _, other in occasional)):
            assert_replayable(each)
        checked.append(stage.checkpoint.stem)

    with patch.object(Stage, "run", check):
        yield checked
