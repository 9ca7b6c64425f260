"""Vectors of 16 floats for Numba, and products of matrices in blocks that are as large as the registers allow.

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

from t2g.numerics import ONE

LANES = 16
HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""AVX-512 has 32 registers of 16 floats, so blocks can be larger."""
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class _Vector(types.Type):
    """Numba's type for a vector."""


VECTOR = _Vector("float32x16")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


class Code:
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

    def load(self, pointer: Any, lanes: int = LANES) -> Any:
        floats = ir.VectorType(ir.FloatType(), lanes)
        return self.builder.load(self.builder.bitcast(pointer, floats.as_pointer()), align=4)

    def store(self, pointer: Any, vector: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, vector.type.as_pointer()), align=4)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))

    def splat(self, number: Any) -> Any:
        one = self.builder.insert_element(_FLOATS(ir.Undefined), number, _INDEX(0))
        return self.shuffle(one, one, [0] * LANES)

    def call(self, name: str, *vectors: Any) -> Any:
        """Call one of LLVM's functions whose arguments and result are vectors of one type."""
        kind = vectors[0].type
        signature = ir.FunctionType(kind, [kind] * len(vectors))
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.v{kind.count}f32")
        return self.builder.call(function, vectors)

    def on_grid(self, floats: Any) -> Any:
        """Emit the code of `numerics.on_grid` for a vector."""
        kind = floats.type
        whole = self.call("trunc", self.builder.fmul(floats, kind([ONE] * kind.count)))
        return self.builder.fmul(whole, kind([1 / ONE] * kind.count))

    def add(self, pointer: Any, floats: Any) -> None:
        self.store(pointer, self.builder.fadd(self.load(pointer, floats.type.count), floats))

    def add_to(self, pointer: Any, floats: Any) -> None:
        """Add the floats to as many float64 at `pointer`. The sums are exact, and so the same in any order."""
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

    def where_positive(self, test: Any, vector: Any) -> Any:
        zero = _FLOATS([0.0] * LANES)
        return self.builder.select(self.builder.fcmp_unordered(">", test, zero), vector, zero)

    def sums(self, count: int, lanes: int = LANES) -> list[Any]:
        zeros = ir.VectorType(ir.FloatType(), lanes)([0.0] * lanes)
        return [cgutils.alloca_once_value(self.builder, zeros) for _ in range(count)]

    def accumulate(self, total: Any, left: Any, right: Any) -> None:
        self.builder.store(self.call("fmuladd", left, right, self.builder.load(total)), total)


def instruction(result: Any, write: Callable[..., Any]) -> Any:
    """A function for compiled code. write: takes a `Code` and the arguments, with arrays as pointers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked_signature = signature.replace(args=signature.args[0].types)
        code = Code(context, builder, unpacked_signature, cgutils.unpack_tuple(builder, values[0]))
        value = write(code, *code.values)
        return context.get_dummy_value() if result is types.void else value

    return intrinsic(lambda _, *arguments: (result(types.StarArgTuple.from_types(arguments)), generate))


def _prefetch(code: Code, array: Any, at: Any) -> None:
    address = code.builder.bitcast(code.place(array, at), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
    function = cgutils.get_or_insert_function(code.builder.module, kind, "llvm.prefetch.p0")
    code.builder.call(function, [address, _INDEX(0), _INDEX(2), _INDEX(1)])


def _read(_: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        code = Code(context, builder, signature, values)
        return builder.load(code.place(*code.values))

    return array.dtype(array, at), generate


load = instruction(VECTOR, lambda code, array, at: code.load(code.place(array, at)))
read: Any = intrinsic(_read)
"""`array[at]`, without the test for a negative place."""
store = instruction(types.void, lambda code, array, at, vector: code.store(code.place(array, at), vector))
add_to = instruction(types.void, lambda code, doubles, at, vector: code.add_to(code.place(doubles, at), vector))
on_grid = instruction(VECTOR, Code.on_grid)
splat = instruction(VECTOR, Code.splat)
fma = instruction(VECTOR, lambda code, *three: code.call("fmuladd", *three))
total = instruction(types.float32, lambda code, vector: code.builder.extract_element(code.totals([vector]), _INDEX(0)))
where_positive = instruction(VECTOR, Code.where_positive)
prefetch = instruction(types.void, _prefetch)
_add = instruction(VECTOR, lambda code, left, right: code.builder.fadd(left, right))


@overload(operator.add, strict=False)
def _plus(left: Any, right: Any) -> Any:
    return (lambda left, right: _add(left, right)) if left == right == VECTOR else None


TALL_BLOCK = 6
SHORT_BLOCK = 4
"""Rows of a product that are computed together. Every even number from 4 is a sum of these."""
WIDE_BLOCK = 4 if HAS_AVX512 else 1
"""The most vectors that a block can have in each of its rows."""
REGISTER_LANES = 16 if HAS_AVX512 else 8
DOT_ROWS = 4 if HAS_AVX512 else 3
DOT_COLUMNS = 4

Finish = Callable[..., None]
"""Takes a `Code`, a place in the result, the vector that belongs there, and any further arguments of the product."""


def product(finish: Finish, vectors: int = 1) -> Any:
    """C[i, :] = sum_k A[i, k] B[k, :], for so many vectors of columns. The rows are padded to an even number from 4.

    Arguments: C, its start and row step; A, its start, row step and step in k; B, its start and step in k;
    the step between vectors, in C and B; the counts of i and of k; and then those of `finish`.
    """

    def write(code: Code, *arguments: Any) -> None:
        c, c_at, c_row, a, a_at, a_row, a_step, b, b_at, b_step, vector_step, height, depth, *further = arguments
        builder = code.builder

        def block(first_row: Any, rows: int) -> None:
            sums = code.sums(rows * vectors)
            first_left = code.place(code.place(a, a_at), builder.mul(first_row, a_row))
            with cgutils.for_range(builder, depth) as loop:
                left = code.place(first_left, builder.mul(loop.index, a_step))
                right = code.place(code.place(b, b_at), builder.mul(loop.index, b_step))
                loaded = [code.load(code.place(right, vector_step, j)) for j in range(vectors)]
                for i in range(rows):
                    number = code.splat(builder.load(code.place(left, a_row, i)))
                    for j, vector in enumerate(loaded):
                        code.accumulate(sums[i * vectors + j], number, vector)
            corner = code.place(code.place(c, c_at), builder.mul(first_row, c_row))
            for n, each in enumerate(sums):
                i, j = divmod(n, vectors)
                finish(code, code.place(code.place(corner, c_row, i), vector_step, j), builder.load(each), *further)

        tall_rows = _rows_in_tall_blocks(builder, height)
        for first, end, rows in ((cgutils.intp_t(0), tall_rows, TALL_BLOCK), (tall_rows, height, SHORT_BLOCK)):
            with cgutils.for_range_slice(builder, first, end, cgutils.intp_t(rows)) as (first_row, _):
                block(first_row, rows)

    return instruction(types.void, write)


def _rows_in_tall_blocks(builder: Any, height: Any) -> Any:
    """The rows that tall blocks cover. They leave 0, 4 or 8 of the padded rows. Of 2 rows the result is 0 too."""
    number = cgutils.intp_t
    pairs = builder.udiv(builder.add(height, number(1)), number(2))
    short_blocks = builder.urem(builder.mul(pairs, number(2)), number(3))
    rows = builder.sub(builder.mul(pairs, number(2)), builder.mul(short_blocks, number(SHORT_BLOCK)))
    return builder.select(builder.icmp_signed("<", rows, number(0)), number(0), rows)


def _write_dots(code: Code, *arguments: Any) -> None:
    c, c_at, c_row, array, a_at, b_at, width, step, count = arguments
    builder = code.builder
    sums = code.sums(DOT_ROWS * DOT_COLUMNS, REGISTER_LANES)
    with (
        cgutils.for_range_slice(builder, cgutils.intp_t(0), width, cgutils.intp_t(REGISTER_LANES)) as (e, _),
        cgutils.for_range(builder, count) as loop,
    ):
        start = code.place(code.place(array, e), builder.mul(loop.index, step))
        left = [code.load(code.place(code.place(start, a_at), width, i), REGISTER_LANES) for i in range(DOT_ROWS)]
        for j in range(DOT_COLUMNS):
            right = code.load(code.place(code.place(start, b_at), width, j), REGISTER_LANES)
            for i in range(DOT_ROWS):
                code.accumulate(sums[i * DOT_COLUMNS + j], left[i], right)
    for i in range(DOT_ROWS):
        own = sums[i * DOT_COLUMNS : (i + 1) * DOT_COLUMNS]
        code.add(code.place(code.place(c, c_at), c_row, i), code.totals([builder.load(each) for each in own]))


add_dots = instruction(types.void, _write_dots)
"""C[i, j] += sum_n A_n[i, :] . B_n[j, :], for DOT_ROWS values of i and DOT_COLUMNS of j.

Arguments: C, its start and row step; the array of all A and B; the starts of A_0 and B_0; the length of their rows;
the step from one matrix to the next; the count of n.
"""
