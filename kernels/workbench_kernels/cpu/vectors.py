"""What kernels are written in: a Numba type for one register of float32, and raw memory access.

Vectors take + - * / with each other and with numbers. `address` is in bytes and `index` in items.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model, type_callable

from workbench_kernels.cpu.emit import F32, FLOATS, I32, I64, Emitter, Value
from workbench_kernels.cpu.target import LANES


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="workbench_vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR, INT, FLOAT, NOTHING = VectorType(), types.int64, types.float32, types.none


def _lowering(write: Callable[..., Value], parameters: tuple[Any, ...]) -> Callable[..., Value]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        emit, values = Emitter(builder), []
        for value, given, wanted in zip(arguments, signature.args, parameters, strict=True):
            if wanted == VECTOR and given != VECTOR:
                values.append(emit.splat(context.cast(builder, value, given, FLOAT)))
            else:
                values.append(context.cast(builder, value, given, wanted))
        result = write(emit, *values)
        return context.get_dummy_value() if result is None else result

    return lower


class _Primitive:
    """What a kernel calls. Numba pickles closures for its cache key, so this holds only a name."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError(f"{self.__name__} exists only in compiled kernels. Unset NUMBA_DISABLE_JIT.")


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], _Primitive]:
    """Make `write(emitter, *values)` callable in kernels, without its first argument, and inlined there."""

    def register(write: Callable[..., Value]) -> _Primitive:
        handle = _Primitive(write.__name__)

        class Typing(AbstractTemplate):
            key = handle

            def generic(self, arguments: Any, keywords: Any) -> Any:
                return result(*map(types.unliteral, arguments))

        infer_global(handle, types.Function(Typing))
        lower_builtin(handle, types.VarArg(types.Any))(_lowering(write, parameters))
        return handle

    return register


def _register_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    lower = _lowering(lambda emit, a, b: getattr(emit.builder, instruction)(a, b), (VECTOR, VECTOR))
    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *pair)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)


@primitive(VECTOR, VECTOR)
def splat(emit: Emitter, value: Value) -> Value:
    return value


@primitive(VECTOR, INT, INT)
def load(emit: Emitter, address: Value, index: Value) -> Value:
    return emit.load(emit.offset(address, index, 4))


@primitive(NOTHING, INT, INT, VECTOR)
def store(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.store(emit.offset(address, index, 4), value)


def _whole_or_masked(emit: Emitter, index: Value, end: Value, access: Callable[[Value], object]) -> None:
    """Only AVX-512 masks for free. On AMD's AVX2 a masked store takes many times as long as a plain one."""
    count = emit.builder.sub(end, index)
    if LANES == 16:
        access(emit.mask(count))
        return
    with emit.builder.if_else(emit.builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (
        whole,
        edge,
    ):
        with whole:
            access(None)
        with edge:
            access(emit.mask(count))


@primitive(VECTOR, INT, INT, INT)
def load_within(emit: Emitter, address: Value, index: Value, end: Value) -> Value:
    """Items from `end` on are not read, and come as zeros."""
    result, at = cgutils.alloca_once(emit.builder, FLOATS), emit.offset(address, index, 4)
    _whole_or_masked(emit, index, end, lambda mask: emit.builder.store(emit.load(at, mask), result))
    return emit.builder.load(result)


@primitive(NOTHING, INT, INT, INT, VECTOR)
def store_within(emit: Emitter, address: Value, index: Value, end: Value, value: Value) -> None:
    _whole_or_masked(emit, index, end, lambda mask: emit.store(emit.offset(address, index, 4), value, mask))


@primitive(VECTOR, INT, VECTOR, VECTOR)
def first_lanes(emit: Emitter, count: Value, these: Value, others: Value) -> Value:
    """`count` lanes of `these`, then the rest of `others`."""
    return emit.builder.select(emit.mask(count), these, others)


@primitive(VECTOR, VECTOR, VECTOR)
def maximum(emit: Emitter, a: Value, b: Value) -> Value:
    return emit.maximum(a, b)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(emit: Emitter, a: Value, b: Value, c: Value) -> Value:
    """a * b + c."""
    return emit.fma(a, b, c)


@primitive(VECTOR, VECTOR)
def exp(emit: Emitter, x: Value) -> Value:
    return emit.exp(x)


def _reduce(emit: Emitter, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while half := x.type.count // 2:
        x = combine(emit.shuffle(x, x, range(half)), emit.shuffle(x, x, range(half, 2 * half)))
    return emit.builder.extract_element(x, I32(0))


@primitive(FLOAT, VECTOR)
def lane_sum(emit: Emitter, x: Value) -> Value:
    return _reduce(emit, x, emit.builder.fadd)


@primitive(FLOAT, VECTOR)
def lane_max(emit: Emitter, x: Value) -> Value:
    return _reduce(emit, x, emit.maximum)


@primitive(FLOAT, INT, INT)
def read_float(emit: Emitter, address: Value, index: Value) -> Value:
    return emit.builder.load(emit.pointer(emit.offset(address, index, 4), F32))


@primitive(NOTHING, INT, INT, FLOAT)
def write_float(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.builder.store(value, emit.pointer(emit.offset(address, index, 4), F32))


@primitive(INT, INT, INT)
def read_int32(emit: Emitter, address: Value, index: Value) -> Value:
    return emit.builder.sext(emit.builder.load(emit.pointer(emit.offset(address, index, 4), I32)), I64)


@primitive(INT, INT, INT)
def read_int64(emit: Emitter, address: Value, index: Value) -> Value:
    return emit.builder.load(emit.pointer(emit.offset(address, index, 8), I64))


@primitive(NOTHING, INT, INT, INT)
def write_int32(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.builder.store(emit.builder.trunc(value, I32), emit.pointer(emit.offset(address, index, 4), I32))


@primitive(NOTHING, INT, INT, INT)
def write_int64(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.builder.store(value, emit.pointer(emit.offset(address, index, 8), I64))


@primitive(NOTHING, INT)
def prefetch(emit: Emitter, address: Value) -> None:
    emit.prefetch(address)


def stack_floats(count: int) -> Any:
    """A primitive that gives the address of `count` float32 values on the kernel's stack."""

    @primitive(INT)
    def allocate(emit: Emitter) -> Value:
        space = cgutils.alloca_once(emit.builder, FLOATS, size=-(-count // LANES))
        return emit.builder.ptrtoint(space, I64)

    return allocate
