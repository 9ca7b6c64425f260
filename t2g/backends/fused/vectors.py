"""Vectors of 16 floats for Numba, and products of matrices in blocks that stay in registers.

LLVM maps a vector to one AVX-512 register, two of AVX2 or four of NEON. Arrays are flat, and `at` counts floats.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from t2g.numerics.fixed_point import ONE

LANES = 16
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""With 32 registers of 16 floats, blocks can be larger."""
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class _Vector(types.Type):
    """Numba's type for a vector."""


VECTOR = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


class _Code:
    """Writes LLVM instructions."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.values = list(values)
        for i, kind in enumerate(signature.args):
            if isinstance(kind, types.Array):
                self.values[i] = context.make_array(kind)(context, builder, values[i]).data
            elif isinstance(kind, types.Integer):
                self.values[i] = context.cast(builder, values[i], kind, types.intp)

    def place(self, pointer: Any, step: Any, times: int = 1) -> Any:
        step = cgutils.intp_t(step) if isinstance(step, int) else step
        return self.builder.gep(pointer, [self.builder.mul(step, cgutils.intp_t(times))])

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)

    def store(self, pointer: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, _FLOATS.as_pointer()), align=4)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))

    def splat(self, number: Any) -> Any:
        one = self.builder.insert_element(_FLOATS(ir.Undefined), number, _INDEX(0))
        return self.shuffle(one, one, [0] * LANES)

    def fma(self, *three: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.fmuladd.v16f32")
        return self.builder.call(function, three)

    def on_grid(self, floats: Any) -> Any:
        """As `fixed_point.on_grid`."""
        kind = floats.type
        name = f"llvm.trunc.v{kind.count}f32"
        truncate = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, [kind]), name)
        whole = self.builder.call(truncate, [self.builder.fmul(floats, kind([ONE] * kind.count))])
        return self.builder.fmul(whole, kind([1 / ONE] * kind.count))

    def add_to(self, pointer: Any, floats: Any) -> None:
        """pointer: to as many float64. Their sums are exact, and so the same in any order."""
        floats = self.on_grid(floats)
        doubles = ir.VectorType(ir.DoubleType(), floats.type.count)
        place = self.builder.bitcast(pointer, doubles.as_pointer())
        total = self.builder.fadd(self.builder.load(place, align=8), self.builder.fpext(floats, doubles))
        self.builder.store(total, place, align=8)

    def totals(self, vectors: list[Any]) -> Any:
        """A vector of the sum of each one's lanes. Their number is a power of two."""
        count = len(vectors)
        while len(vectors) > 1 or vectors[0].type.count > count:
            lanes = vectors[0].type.count * min(2, len(vectors))
            merged = []
            for first, second in zip(vectors[::2], vectors[1::2] or vectors, strict=True):
                even = self.shuffle(first, second, list(range(0, lanes, 2)))
                odd = self.shuffle(first, second, list(range(1, lanes, 2)))
                merged.append(self.builder.fadd(even, odd))
            vectors = merged
        return vectors[0]

    def sums(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, _FLOATS([0.0] * LANES)) for _ in range(count)]

    def accumulate(self, total: Any, left: Any, right: Any) -> None:
        self.builder.store(self.fma(left, right, self.builder.load(total)), total)


def _instruction(result: Any, write: Callable[..., Any]) -> Any:
    """A function for compiled code. write: takes a `_Code` and the arguments, with arrays as pointers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked_signature = signature.replace(args=signature.args[0].types)
        code = _Code(context, builder, unpacked_signature, cgutils.unpack_tuple(builder, values[0]))
        value = write(code, *code.values)
        return context.get_dummy_value() if result is types.void else value

    return intrinsic(lambda _, *arguments: (result(types.StarArgTuple.from_types(arguments)), generate))


def _prefetch(code: _Code, array: Any, at: Any) -> None:
    address = code.builder.bitcast(code.place(array, at), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
    function = cgutils.get_or_insert_function(code.builder.module, kind, "llvm.prefetch.p0")
    code.builder.call(function, [address, _INDEX(0), _INDEX(2), _INDEX(1)])


def _where_positive(code: _Code, test: Any, vector: Any) -> Any:
    zero = _FLOATS([0.0] * LANES)
    return code.builder.select(code.builder.fcmp_unordered(">", test, zero), vector, zero)


load = _instruction(VECTOR, lambda code, array, at: code.load(code.place(array, at)))
store = _instruction(types.void, lambda code, array, at, vector: code.store(code.place(array, at), vector))
add_to = _instruction(types.void, lambda code, doubles, at, vector: code.add_to(code.place(doubles, at), vector))
on_grid = _instruction(VECTOR, _Code.on_grid)
splat = _instruction(VECTOR, _Code.splat)
fma = _instruction(VECTOR, _Code.fma)
total = _instruction(types.float32, lambda code, vector: code.builder.extract_element(code.totals([vector]), _INDEX(0)))
where_positive = _instruction(VECTOR, _where_positive)
prefetch = _instruction(types.void, _prefetch)
_add = _instruction(VECTOR, lambda code, left, right: code.builder.fadd(left, right))


@overload(operator.add, strict=False)
def _plus(left: Any, right: Any) -> Any:
    return (lambda left, right: _add(left, right)) if left == right == VECTOR else None


def block_product(rows: int, vectors: int) -> Any:
    """C[i, :] = sum_k A[i, k] B[k, :], for `rows` values of i and `vectors` vectors of columns.

    Arguments: C, its start and row step; A, its start, row step and step in k; B, its start and step in k; k's count.
    """

    def write(code: _Code, *arguments: Any) -> None:
        c, c_at, c_row, a, a_at, a_row, a_step, b, b_at, b_step, count = arguments
        builder = code.builder
        sums = code.sums(rows * vectors)
        with cgutils.for_range(builder, count) as loop:
            left = code.place(code.place(a, a_at), builder.mul(loop.index, a_step))
            right = code.place(code.place(b, b_at), builder.mul(loop.index, b_step))
            loaded = [code.load(code.place(right, LANES * j)) for j in range(vectors)]
            for i in range(rows):
                number = code.splat(builder.load(code.place(left, a_row, i)))
                for j, vector in enumerate(loaded):
                    code.accumulate(sums[i * vectors + j], number, vector)
        for n, each in enumerate(sums):
            row, vector = divmod(n, vectors)
            row_start = code.place(code.place(c, c_at), c_row, row)
            code.store(code.place(row_start, LANES * vector), builder.load(each))

    return _instruction(types.void, write)


def block_dots(size: int) -> Any:
    """C[i, j] += A[i, :] . B[j, :], for `size` values each of i and j. C is float64.

    Arguments: C, its start and row step; A and its start; B and its start; their row step; the vectors in a row.
    """

    def write(code: _Code, *arguments: Any) -> None:
        c, c_at, c_row, a, a_at, b, b_at, row, count = arguments
        builder = code.builder
        sums = code.sums(size * size)
        with cgutils.for_range(builder, count) as loop:
            a_start = code.place(code.place(a, a_at), loop.index, LANES)
            left = [code.load(code.place(a_start, row, i)) for i in range(size)]
            b_start = code.place(code.place(b, b_at), loop.index, LANES)
            right = [code.load(code.place(b_start, row, i)) for i in range(size)]
            for n, each in enumerate(sums):
                code.accumulate(each, left[n // size], right[n % size])
        totals = code.totals([builder.load(each) for each in sums])
        for i in range(size):
            own = code.shuffle(totals, totals, [*range(i * size, (i + 1) * size)])
            code.add_to(code.place(code.place(c, c_at), c_row, i), own)

    return _instruction(types.void, write)
