"""How kernels are compiled, and the raw memory access that numba does not offer."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .kernel_cache import cache_for

Kernel = Callable[..., Any]

u32, u64, i64, f32 = types.uint32, types.uint64, types.int64, types.float32
boolean, u8 = types.boolean, types.uint8
_LARGEST = float(np.finfo(np.float32).max)


def reads(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(dtype: Any, ndim: int = 1) -> Any:
    return types.Array(dtype, ndim, "C")


def kernel(*arguments: Any, allocates: bool = True) -> Callable[[Kernel], Kernel]:
    """Compile at import for exactly these types, so that no request waits for the compiler.

    A kernel that makes no arrays is spared counting references to those it is given.
    """

    def decorator(function: Kernel) -> Kernel:
        dispatcher = numba.njit(nogil=True, _nrt=allocates)(function)
        dispatcher._cache = cache_for(function)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return cast(Kernel, dispatcher)

    return decorator


def inlined(function: Kernel) -> Kernel:
    """A helper for kernels."""
    compiled: Kernel = numba.njit(forceinline=True, _nrt=False)(function)
    return compiled


def _pointer(builder: Any, address: Any, bits: int = 8) -> Any:
    return builder.inttoptr(address, ir.IntType(bits).as_pointer())


def _load(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(builder, arguments[0], 64))

    return u64(i64), generate


def _load_word(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.load(_pointer(builder, arguments[0], 32)), ir.IntType(64))

    return i64(i64), generate


def _store(typing_context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], _pointer(builder, arguments[0], 64))

    return types.void(i64, u64), generate


def _store_word(typing_context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = builder.trunc(arguments[1], ir.IntType(32))
        builder.store(word, _pointer(builder, arguments[0], 32))

    return types.void(i64, i64), generate


def _copy(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (_pointer(builder, address) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(i64, i64, i64), generate


def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = _pointer(builder, arguments[0]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, every_cache, data = word(0), word(3), word(1)
        builder.call(function, [pointer, for_reading, every_cache, data])

    return types.void(i64), generate


def _call(typing_context: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """The C function at this address. Of its five integers, it ignores those it does not take."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 5)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return i64(*[i64] * 6), generate


def _add_scaled(
    typing_context: Any, target: Any, old: Any, new: Any, scale: Any, count: Any
) -> Any:
    """`target = old + scale * new`, saturating, for a constant count of float32s at each address.

    A loop stays scalar, since the compiler must assume that the three overlap.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), count.literal_value)
        target, old, new = (builder.inttoptr(each, vector.as_pointer()) for each in arguments[:3])
        scales = vector(None)
        for lane in range(vector.count):
            scales = builder.insert_element(scales, arguments[3], ir.IntType(32)(lane))
        term = builder.fmul(scales, builder.load(new, align=4))
        total = builder.fadd(builder.load(old, align=4), term)
        for beyond, bound in ("<", vector(-_LARGEST)), (">", vector(_LARGEST)):
            total = builder.select(builder.fcmp_ordered(beyond, total, bound), bound, total)
        builder.store(total, target, align=4)

    return types.void(i64, i64, i64, f32, count), generate


add_scaled: Kernel = intrinsic(prefer_literal=True)(_add_scaled)
call: Kernel = intrinsic(_call)
load: Kernel = intrinsic(_load)
load_word: Kernel = intrinsic(_load_word)
store: Kernel = intrinsic(_store)
store_word: Kernel = intrinsic(_store_word)
copy: Kernel = intrinsic(_copy)
prefetch: Kernel = intrinsic(_prefetch)


@inlined
def unsigned(index: int) -> Any:
    """An index that numba need not check for counting from the end."""
    return np.uint64(index)
