"""An LLVM IR builder for the SIMD instructions of the host CPU.

numba's auto-vectorizer neither selects the 8-bit instructions nor keeps a block of accumulators in registers, so the
innermost loops are generated as IR. Only the two 8-bit operations name x86 instructions, and each has a portable form.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from knnpipe.neighbors.metrics import CHEBYSHEV, DOT, INT8_DOT, L1, MINKOWSKI
from knnpipe.utils.jit import CPU_FEATURES

VECTOR_BYTES = 64 if "avx512bw" in CPU_FEATURES else 32 if "avx2" in CPU_FEATURES else 16
_HAS_AVX = VECTOR_BYTES > 16
_HAS_VNNI = _HAS_AVX and ("avx512vnni" if VECTOR_BYTES == 64 else "avxvnni") in CPU_FEATURES
# Added to a row's signed codes to make them unsigned. Without VNNI, x86 sums two products in 16 bits, so rows get 7.
ZERO_POINT = 64 if _HAS_AVX and not _HAS_VNNI else 128

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
type Value = ir.Value


class Emitter:
    """An IR builder with vector operations. Addresses are 64-bit integers, and offsets are in bytes."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        """Return ``address + index * stride``."""
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def load(self, address: Value, element_type: ir.Type, n_lanes: int | None = None) -> Value:
        value_type = ir.VectorType(element_type, n_lanes) if n_lanes else element_type
        return self.builder.load(self.builder.inttoptr(address, value_type.as_pointer()), align=1)

    def store(self, value: Value, address: Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def broadcast(self, scalar: Value, n_lanes: int) -> Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.shuffle(vector, vector, [0] * n_lanes)

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        if len(vectors) == 1:
            return vectors[0]
        middle = len(vectors) // 2
        first, second = self.concatenate(vectors[:middle]), self.concatenate(vectors[middle:])
        return self.shuffle(first, second, range(2 * first.type.count))

    def call(self, name: str, return_type: ir.Type, *args: Value) -> Value:
        signature = ir.FunctionType(return_type, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def call_math(self, name: str, *args: Value) -> Value:
        """Call an elementwise LLVM intrinsic, such as ``fabs``, on vectors."""
        vector_type = args[0].type
        return self.call(f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}", vector_type, *args)

    def maximum(self, first: Value, second: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", first, second), first, second)

    def reduce_lanes(self, combine: Callable[..., Value], vector: Value) -> Value:
        """Reduce a vector to a scalar, in an unspecified order."""
        while (half := vector.type.count // 2) > 0:
            vector = combine(*(self.shuffle(vector, vector, range(i, i + half)) for i in (0, half)))
        return self.builder.extract_element(vector, I32(0))

    def loop(self, start: Value, stop: Value, initial: list[Value], body: Callable[..., list[Value]]) -> list[Value]:
        """Emit ``for i in range(start, stop): values = body(i, values)``, and return the final values."""
        variables = [cgutils.alloca_once_value(self.builder, value) for value in initial]
        with cgutils.for_range(self.builder, stop, start=start) as loop:
            updated = body(loop.index, [self.builder.load(variable) for variable in variables])
            for variable, value in zip(variables, updated, strict=True):
                self.builder.store(value, variable)
        return [self.builder.load(variable) for variable in variables]

    def switch(self, selector: Value, cases: Sequence[int], default: Value, body: Callable[[int], Value]) -> Value:
        """Emit ``body(case)`` for each case, and return the result of the case that equals ``selector``."""
        result = cgutils.alloca_once_value(self.builder, default)
        for case in cases:
            with self.builder.if_then(self.builder.icmp_signed("==", selector, I64(case))):
                self.builder.store(body(case), result)
        return self.builder.load(result)

    def accumulate_float(self, metric: int, total: Value, row: Value, query: Value, p: Value = None) -> Value:
        """Add one term of a metric to each lane. Filters pass ``p``, which also permits fused multiply-adds."""
        builder = self.builder
        flags = () if p is None else ("contract",)
        if metric == DOT:
            return builder.fsub(total, builder.fmul(row, query, flags=flags), flags=flags)
        difference = builder.fsub(row, query)
        if metric == CHEBYSHEV:
            return self.maximum(total, self.call_math("fabs", difference))
        if metric == L1:
            return builder.fadd(total, self.call_math("fabs", difference))
        if metric == MINKOWSKI:
            return builder.fadd(total, self._underestimate_power(self.call_math("fabs", difference), p))
        return builder.fadd(total, builder.fmul(difference, difference, flags=flags), flags=flags)

    def accumulate_int8(self, opcode: int, total: Value, row: Value, query: Value) -> Value:
        """Add the terms of an 8-bit opcode, reading ``row`` and ``query`` as vectors of bytes."""
        row, query = (self.builder.bitcast(vector, ir.VectorType(I8, VECTOR_BYTES)) for vector in (row, query))
        return self._add_products(total, row, query) if opcode == INT8_DOT else self._add_sad(total, row, query)

    def _add_products(self, total: Value, row: Value, query: Value) -> Value:
        """Add four products of an unsigned and a signed byte to each 32-bit lane."""
        builder = self.builder
        if _HAS_VNNI:
            return self.call(f"llvm.x86.avx512.vpdpbusd.{VECTOR_BYTES * 8}", total.type, total, row, query)
        if _HAS_AVX:
            int16_type = ir.VectorType(I16, VECTOR_BYTES // 2)
            byte_instruction = "avx512.pmaddubs.w.512" if VECTOR_BYTES == 64 else "avx2.pmadd.ub.sw"
            word_instruction = "avx512.pmaddw.d.512" if VECTOR_BYTES == 64 else "avx2.pmadd.wd"
            pair_sums = self.call(f"llvm.x86.{byte_instruction}", int16_type, row, query)
            return builder.add(total, self.call(f"llvm.x86.{word_instruction}", total.type, pair_sums, int16_type(1)))
        int32_type = ir.VectorType(I32, VECTOR_BYTES)
        return self._add_pairwise(total, builder.mul(builder.zext(row, int32_type), builder.sext(query, int32_type)))

    def _add_sad(self, total: Value, row: Value, query: Value) -> Value:
        """Add eight absolute differences of bytes to each 64-bit lane."""
        if "sse2" in CPU_FEATURES:
            instruction = {64: "avx512.psad.bw.512", 32: "avx2.psad.bw", 16: "sse2.psad.bw"}[VECTOR_BYTES]
            return self.builder.add(total, self.call(f"llvm.x86.{instruction}", total.type, row, query))
        differences = self.builder.sub(self.call_math("umax", row, query), self.call_math("umin", row, query))
        return self._add_pairwise(total, differences)

    def _add_pairwise(self, total: Value, terms: Value) -> Value:
        """Sum adjacent lanes until they match ``total``. Arm has one widening instruction for each round."""
        while (n_lanes := terms.type.count) > total.type.count:
            bits = min(2 * terms.type.element.width, total.type.element.width)
            widened_type = ir.VectorType(ir.IntType(bits), n_lanes // 2)
            halves = (self.shuffle(terms, terms, range(i, n_lanes, 2)) for i in (0, 1))
            terms = self.builder.add(*(self.builder.zext(half, widened_type) for half in halves))
        return self.builder.add(total, terms)

    def _underestimate_power(self, x: Value, p: Value) -> Value:
        """Return a tight lower bound of ``max(x ** p, 2 ** -1022)``, computed as ``exp2(p * log2(x))``."""
        builder = self.builder
        floats = x.type
        ints = ir.VectorType(I64, x.type.count)

        def evaluate_polynomial(t: Value, *coefficients: float) -> Value:
            result = floats(coefficients[-1])
            for coefficient in coefficients[-2::-1]:
                result = self.call_math("fmuladd", result, t, floats(coefficient))
            return result

        bits = builder.bitcast(x, ints)
        # Adding 2 ** 52 puts a small integer in the low mantissa bits. 1023 is the exponent bias.
        magic = floats(2.0**52 + 1023)
        exponent_bits = builder.or_(builder.lshr(bits, ints(52)), ints(0x433 << 52))
        exponent = builder.fsub(builder.bitcast(exponent_bits, floats), magic)
        mantissa_bits = builder.or_(builder.and_(bits, ints(2**52 - 1)), ints(1023 << 52))
        fraction = builder.fsub(builder.bitcast(mantissa_bits, floats), floats(1.0))
        # The cubic is within 0.001 of log2(1 + t) on [0, 1], and its constant term lowers it by 0.002.
        log2 = builder.fadd(exponent, evaluate_polynomial(fraction, -0.002, 1.42286, -0.58208, 0.15922))
        power = self.maximum(builder.fmul(log2, self.broadcast(p, floats.count)), floats(-1022.0))
        power = builder.select(builder.fcmp_ordered("<", power, floats(1000.0)), power, floats(1000.0))
        floor = self.call_math("floor", power)
        scale = builder.bitcast(builder.shl(builder.bitcast(builder.fadd(floor, magic), ints), ints(52)), floats)
        # The Taylor series of 2 ** t has only positive terms, so truncating it gives a lower bound.
        return builder.fmul(scale, evaluate_polynomial(builder.fsub(power, floor), 1.0, 0.6931, 0.2402, 0.0555, 0.0096))


def define_intrinsic(signature: Any) -> Callable[[Callable[..., Value]], Any]:
    """Return a decorator that turns ``function(emit, *ir_values)`` into a function that kernels can call."""

    def decorate(function: Callable[..., Value]) -> Any:
        @wraps(function)  # numba reads the parameter names, and passes its typing context in place of `emit`.
        def infer_type(*_: Any) -> Any:
            return signature, lambda _context, builder, _signature, args: function(Emitter(builder), *args)

        return intrinsic(infer_type)

    return decorate


@define_intrinsic(types.void(types.int64))
def prefetch(emit: Emitter, address: Value) -> None:
    pointer = emit.builder.inttoptr(address, ir.PointerType())
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))  # Read, all cache levels, data.


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return zeros that start at a 64-byte boundary, so that vector loads do not cross cache lines."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(n_bytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + n_bytes].view(dtype).reshape(shape)
