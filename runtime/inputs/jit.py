"""Vector loops, written in Python and compiled for this CPU by LLVM.

`compile_kernels` calls each function once with `Value`s for arguments, and records what it does to them.
Arithmetic is IEEE's, in the order written, so every CPU gives the same bits.
"""

import ctypes
import inspect
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from llvmlite import binding, ir

from .jobs import CACHE_LINE

BYTE, SHORT, WORD, INDEX = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
vector = ir.VectorType


class Value:
    """A number, a vector or an address, in the function that `code` is building."""

    def __init__(self, code: Any, raw: Any) -> None:
        self.code = code
        self.raw = raw

    @property
    def _is_float(self) -> bool:
        return getattr(self.raw.type, "element", self.raw.type) == FLOAT

    def _other(self, other: "Value | float") -> Any:
        return other.raw if isinstance(other, Value) else self.raw.type(other)

    def _apply(self, name: str, other: "Value | float") -> "Value":
        instruction = getattr(self.code, f"f{name}" if self._is_float else name)
        return Value(self.code, instruction(self.raw, self._other(other)))

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("mul", other)

    def __floordiv__(self, other: "Value | int") -> "Value":
        """Of numbers that are not negative."""
        return self._apply("udiv", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self._apply("or_", other)

    def __lshift__(self, other: "Value | int") -> "Value":
        return self._apply("shl", other)

    def compare(self, relation: str, other: "Value | float") -> "Value":
        compare = self.code.fcmp_ordered if self._is_float else self.code.icmp_signed
        return Value(self.code, compare(relation, self.raw, self._other(other)))

    def unless(self, condition: "Value", other: "Value | float") -> "Value":
        return Value(self.code, self.code.select(condition.raw, self._other(other), self.raw))

    def at_most(self, limit: "Value | float") -> "Value":
        return self.unless(self.compare(">", limit), limit)

    def at_least(self, limit: "Value | float") -> "Value":
        return self.unless(self.compare("<", limit), limit)

    def cast(self, how: str, kind: Any) -> "Value":
        """`how` is one of LLVM's conversions, such as zext or bitcast."""
        return Value(self.code, getattr(self.code, how)(self.raw, kind))

    def pick(self, lanes: Sequence[int], following: "Value | None" = None) -> "Value":
        """These lanes of a vector. Those past its end are `following`'s, or zero."""
        order = vector(WORD, len(lanes))(list(lanes))
        second = self.raw.type(None) if following is None else following.raw
        return Value(self.code, self.code.shuffle_vector(self.raw, second, order))

    def constant(self, number: int) -> "Value":
        return Value(self.code, INDEX(number))

    def reserve(self, size: int) -> "Value":
        """The address of so many bytes on the stack, aligned to a cache line. Not for use in a loop."""
        memory = self.code.alloca(ir.ArrayType(BYTE, size))
        memory.align = CACHE_LINE
        return Value(self.code, self.code.ptrtoint(memory, INDEX))

    def load(self, kind: Any) -> "Value":
        return Value(self.code, self.code.load(self.code.inttoptr(self.raw, kind.as_pointer()), align=1))

    def store(self, value: "Value") -> None:
        self.code.store(value.raw, self.code.inttoptr(self.raw, value.raw.type.as_pointer()), align=1)

    def increase(self, amount: "Value | int") -> "Value":
        """Add to the integer at this address, atomically, and give what it was."""
        pointer = self.code.inttoptr(self.raw, INDEX.as_pointer())
        return Value(self.code, self.code.atomic_rmw("add", pointer, self._other(amount), "monotonic"))

    def prefetch(self) -> None:
        """Ask for this address to be cached. It need not be valid."""
        pointer = BYTE.as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, WORD, WORD, WORD])
        hint = self.code.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        read, keep_nearest, data = map(WORD, (0, 3, 1))
        self.code.call(hint, [self.code.inttoptr(self.raw, pointer), read, keep_nearest, data])

    @contextmanager
    def then(self) -> Generator[None]:
        """The block runs if this comparison holds."""
        with self.code.if_then(self.raw):
            yield

    def stop_here(self) -> None:
        """Return from the function if this comparison holds."""
        with self.then():
            self.code.ret_void()

    @contextmanager
    def times(self, step: int = 1) -> Generator["Value"]:
        """The block runs for each of `range(0, self, step)`, and at least once."""
        with self._loop(step) as (index, _):
            yield index

    def sums(
        self, kind: Any, starts: Sequence["Value"], stride: "Value", term: Callable[["Value"], "Value"]
    ) -> list["Value"]:
        """For each of `starts`, the sum of `term(start + i * stride)` over `range(self)`. They share one loop."""
        with self._loop(1) as (index, entry):
            running = [Value(self.code, self.code.phi(kind)) for _ in starts]
            offset = index * stride
            sums = [so_far + term(start + offset) for so_far, start in zip(running, starts, strict=True)]
            for so_far, total in zip(running, sums, strict=True):
                so_far.raw.add_incoming(kind(None), entry)
                so_far.raw.add_incoming(total.raw, self.code.block)
        return sums

    @contextmanager
    def _loop(self, step: int) -> Generator[tuple["Value", Any]]:
        code = self.code
        entry = code.block
        body = code.append_basic_block()
        after = code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = Value(code, code.phi(INDEX))
        yield index, entry
        following = index + step
        index.raw.add_incoming(INDEX(0), entry)
        index.raw.add_incoming(following.raw, code.block)
        code.cbranch(following.compare("<", self).raw, body, after)
        code.position_at_end(after)


def compile_kernels(*kernels: Callable[..., None]) -> list[Callable[..., None]]:
    """Machine code for functions of integers and addresses. It runs without the GIL."""
    module = ir.Module()
    counts = [len(inspect.signature(kernel).parameters) for kernel in kernels]
    for kernel, count in zip(kernels, counts, strict=True):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX] * count), kernel.__name__)
        code = ir.IRBuilder(function.append_basic_block())
        kernel(*(Value(code, argument) for argument in function.args))
        code.ret_void()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = ""
    with suppress(RuntimeError):  # raised where LLVM cannot list them, and the CPU's name must do
        features = binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    functions = []
    for kernel, count in zip(kernels, counts, strict=True):
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)
        functions.append(signature(engine.get_function_address(kernel.__name__)))
        functions[-1].engine = engine  # it owns the machine code
    return functions
