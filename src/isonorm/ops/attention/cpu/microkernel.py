"""The matrix products and transposes of attention, as LLVM functions. Pitches and strides are in bytes.

Every element of a product is one chain of float32 FMAs, in the order of the summed index. So the shape of a register
tile, which depends on the target and on the row count, changes no bit.

An address table is an array of int64 with the address of each row of k or v. Its rows have contiguous channels. A
`prefetch_table` has the `LANES` rows that will be read next.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from isonorm.backends.cpu.dtypes import BFLOAT16, FLOAT16, FLOAT32
from isonorm.backends.cpu.jit import TARGET_FEATURES
from isonorm.backends.cpu.memory import CACHE_LINE
from isonorm.backends.cpu.simd import I32, LANES, define_intrinsic, emit_call, emit_load, emit_shuffle, emit_store

GRANULE = 16  # column, key and channel counts are multiples of it
KEY_GROUP = 32  # keys whose channels are read together: enough independent FMA chains, and few rows for L1
KEY_PITCH = 4 * LANES + CACHE_LINE  # of a buffer with a column for each key; the padding avoids cache set conflicts

# The widths of the register tiles of each height, widest first. Six rows take 24 of AVX-512's 32 registers, or 12 of
# AVX2's 16. A tile needs 8 accumulators to hide the FMA latency.
if "+avx512f" in TARGET_FEATURES:
    _VECTOR_LANES, _TILE_WIDTHS = 16, {6: (64, 32, 16), 4: (64, 32, 16), 2: (64, 16), 1: (128, 64, 16)}
else:
    _VECTOR_LANES, _TILE_WIDTHS = 8, {6: (16,), 4: (16,), 2: (32, 16), 1: (64, 16)}

_PREFETCH_CHANNELS = 64
_UNROLL_FACTOR = 4  # of the loop over the summed index, in the tile that does most of the work

_I64, _FLOAT = ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, _VECTOR_LANES)
_ELEMENT_TYPES = {FLOAT32: (_FLOAT, 4), BFLOAT16: (ir.IntType(16), 2), FLOAT16: (ir.HalfType(), 2)}
_POINTER, _INTEGER = types.voidptr, types.int64

LoadRight = Callable[[ir.Value, ir.Value, int], ir.Value]  # (summed index, column, width) -> float32 vector


class _ProductOperands(NamedTuple):
    out: ir.Value
    out_pitch: ir.Value
    left: ir.Value
    left_row_stride: ir.Value
    left_k_stride: int
    load_right: LoadRight


def _define_function(*argument_types: types.Type) -> Callable[[Callable[..., None]], Any]:
    """Like `define_intrinsic`, but all call sites share one copy of the code."""

    def declare(emit_body: Callable[..., None]) -> Any:
        def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
            signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            function = cgutils.get_or_insert_function(builder.module, signature, f"attention_{emit_body.__name__}")
            if function.is_declaration:
                function.linkage = "linkonce_odr"
                function.attributes.add("noinline")
                body = ir.IRBuilder(function.append_basic_block())
                emit_body(body, *function.args)
                body.ret_void()
            builder.call(function, arguments)

        return define_intrinsic(types.none(*argument_types))(emit)

    return declare


@_define_function(*[_POINTER, _INTEGER] * 3, *[_INTEGER] * 4)
def multiply_buffers(
    builder: ir.IRBuilder,
    out: ir.Value,
    out_pitch: ir.Value,
    left: ir.Value,
    left_pitch: ir.Value,
    right: ir.Value,
    right_pitch: ir.Value,
    row_count: ir.Value,
    column_count: ir.Value,
    k_size: ir.Value,
    accumulate: ir.Value,
) -> None:
    """`out = left @ right`, or with `accumulate`, `out += left @ right`. All are float32."""
    operands = _ProductOperands(out, out_pitch, left, left_pitch, 4, _make_buffer_loader(builder, right, right_pitch))
    _emit_product(builder, operands, (row_count, column_count, k_size), cgutils.is_true(builder, accumulate), 6)


@_define_function(*[_POINTER] * 3, *[_INTEGER] * 4)
def accumulate_transposed(
    builder: ir.IRBuilder,
    out: ir.Value,
    left: ir.Value,
    right: ir.Value,
    pitch: ir.Value,
    row_count: ir.Value,
    column_count: ir.Value,
    k_size: ir.Value,
) -> None:
    """`out += left.T @ right`. All are float32. `left` has `KEY_PITCH`, and the others have `pitch`."""
    operands = _ProductOperands(out, pitch, left, _I64(4), KEY_PITCH, _make_buffer_loader(builder, right, pitch))
    _emit_product(builder, operands, (row_count, column_count, k_size), cgutils.true_bit, 6)


@_define_function(_POINTER, _INTEGER, _POINTER, _POINTER, _POINTER, *[_INTEGER] * 4)
def accumulate_values(
    builder: ir.IRBuilder,
    out: ir.Value,
    out_pitch: ir.Value,
    weights: ir.Value,
    table: ir.Value,
    prefetch_table: ir.Value,
    dtype: ir.Value,
    row_count: ir.Value,
    column_count: ir.Value,
    key_count: ir.Value,
) -> None:
    """`out += weights @ values`, for the values at the addresses in `table`. `weights` has `KEY_PITCH`."""
    emit_prefetch = _make_prefetcher(builder, prefetch_table, column_count)
    for code in _emit_dtype_branches(builder, dtype):

        def load_right(key: ir.Value, column: ir.Value, width: int, code: int = code) -> ir.Value:
            element, itemsize = _ELEMENT_TYPES[code]
            emit_prefetch(width, itemsize)
            source = _offset(builder, _load_address(builder, table, key), column, itemsize)
            return _upcast(builder, emit_load(builder, source, ir.VectorType(element, width)), code)

        operands = _ProductOperands(out, out_pitch, weights, _I64(KEY_PITCH), 4, load_right)
        _emit_product(builder, operands, (row_count, column_count, key_count), cgutils.true_bit, 4)


@_define_function(_POINTER, _POINTER, _POINTER, *[_INTEGER] * 3)
def transpose_keys(
    builder: ir.IRBuilder,
    out: ir.Value,
    table: ir.Value,
    prefetch_table: ir.Value,
    dtype: ir.Value,
    key_count: ir.Value,
    width: ir.Value,
) -> None:
    """Write the rows at the addresses in `table` as the float32 columns of `out`, which has `KEY_PITCH`."""
    for key, channel, vectors in _emit_transposed_loads(builder, table, prefetch_table, dtype, key_count, width):
        target = _offset(builder, _offset(builder, out, channel, KEY_PITCH), key, 4)
        for index, vector in enumerate(vectors):
            emit_store(builder, builder.gep(target, [_I64(index * KEY_PITCH)]), vector)


@_define_function(_POINTER, _POINTER, _POINTER, _POINTER, *[_INTEGER] * 3)
def accumulate_scores(
    builder: ir.IRBuilder,
    scores: ir.Value,
    query: ir.Value,
    table: ir.Value,
    prefetch_table: ir.Value,
    dtype: ir.Value,
    key_count: ir.Value,
    width: ir.Value,
) -> None:
    """`scores += keys @ query` for one float32 query, and the keys at the addresses in `table`."""
    for key, channel, vectors in _emit_transposed_loads(builder, table, prefetch_table, dtype, key_count, width):
        target, factors = _offset(builder, scores, key, 4), _offset(builder, query, channel, 4)
        total = emit_load(builder, target, _VECTOR)
        for index, vector in enumerate(vectors):
            total = _emit_multiply_add(builder, builder.gep(factors, [_I64(4 * index)]), vector, total)
        emit_store(builder, target, total)


def _make_buffer_loader(builder: ir.IRBuilder, buffer: ir.Value, pitch: ir.Value) -> LoadRight:
    def load_right(index: ir.Value, column: ir.Value, width: int) -> ir.Value:
        source = _offset(builder, _offset(builder, buffer, index, pitch), column, 4)
        return emit_load(builder, source, ir.VectorType(_FLOAT, width))

    return load_right


def _emit_product(
    builder: ir.IRBuilder,
    operands: _ProductOperands,
    shape: tuple[ir.Value, ir.Value, ir.Value],
    accumulate: ir.Value,
    max_height: int,
) -> None:
    """Cover `out` with register tiles. Rows vary fastest, so that a panel of the right factor stays in L1.

    `shape` is the row count, the column count and the size of the summed dimension, which must be positive.
    """
    row_count, column_count, k_size = shape
    emit_call(builder, "llvm.assume", ir.VoidType(), builder.icmp_signed(">", k_size, _I64(0)))
    heights = tuple(height for height in _TILE_WIDTHS if height <= max_height)
    for height, row_start, row_end in _split_range(builder, row_count, heights):
        for width, column_start, column_end in _split_range(builder, column_count, _TILE_WIDTHS[height]):
            with (
                builder.if_then(builder.icmp_signed("<", row_start, row_end)),
                cgutils.for_range_slice(builder, column_start, column_end, _I64(width)) as (column, _),
                cgutils.for_range_slice(builder, row_start, row_end, _I64(height)) as (row, _),
            ):
                rows = [builder.add(row, _I64(index)) for index in range(height)]
                _emit_tile(builder, operands, rows, column, width, k_size, accumulate)


def _emit_tile(
    builder: ir.IRBuilder,
    operands: _ProductOperands,
    rows: list[ir.Value],
    column: ir.Value,
    width: int,
    k_size: ir.Value,
    accumulate: ir.Value,
) -> None:
    vector, columns = ir.VectorType(_FLOAT, width), _offset(builder, operands.out, column, 4)
    targets = [_offset(builder, columns, row, operands.out_pitch) for row in rows]
    sources = [_offset(builder, operands.left, row, operands.left_row_stride) for row in rows]
    slots = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
    with builder.if_then(accumulate):
        for target, slot in zip(targets, slots, strict=True):
            builder.store(emit_load(builder, target, vector), slot)
    is_largest = len(rows) == max(_TILE_WIDTHS) and width == _TILE_WIDTHS[len(rows)][0]
    for step, start, end in _split_range(builder, k_size, (_UNROLL_FACTOR, 1) if is_largest else (1,)):
        with cgutils.for_range_slice(builder, start, end, _I64(step)) as (first, _):
            for index in (builder.add(first, _I64(offset)) for offset in range(step)):
                right = operands.load_right(index, column, width)
                for source, slot in zip(sources, slots, strict=True):
                    factor = _offset(builder, source, index, operands.left_k_stride)
                    builder.store(_emit_multiply_add(builder, factor, right, builder.load(slot)), slot)
    for target, slot in zip(targets, slots, strict=True):
        emit_store(builder, target, builder.load(slot))


def _split_range(
    builder: ir.IRBuilder, count: ir.Value, sizes: tuple[int, ...]
) -> Iterator[tuple[int, ir.Value, ir.Value]]:
    """Yield each size, with the start and the end of the part of `range(count)` that tiles of that size cover."""
    start = _I64(0)
    for size in sizes:
        end = builder.sub(count, builder.urem(builder.sub(count, start), _I64(size)))
        yield size, start, end
        start = end


def _emit_transposed_loads(
    builder: ir.IRBuilder,
    table: ir.Value,
    prefetch_table: ir.Value,
    dtype: ir.Value,
    key_count: ir.Value,
    width: ir.Value,
) -> Iterator[tuple[ir.Value, ir.Value, Iterator[ir.Value]]]:
    """Inside loops over keys and channels, yield both indices, and a vector of keys for each of `GRANULE` channels."""

    def emit_group_end(first: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.smin.i64", _I64, builder.add(first, _I64(KEY_GROUP)), key_count)

    emit_prefetch = _make_prefetcher(builder, prefetch_table, width)
    for code in _emit_dtype_branches(builder, dtype):
        itemsize = _ELEMENT_TYPES[code][1]
        with (
            cgutils.for_range_slice(builder, _I64(0), key_count, _I64(KEY_GROUP)) as (first, _),
            cgutils.for_range_slice(builder, _I64(0), width, _I64(GRANULE)) as (channel, _),
            cgutils.for_range_slice(builder, first, emit_group_end(first), _I64(_VECTOR_LANES)) as (key, _),
        ):
            keys = [builder.add(key, _I64(lane)) for lane in range(_VECTOR_LANES)]
            for _ in range(GRANULE * _VECTOR_LANES // _PREFETCH_CHANNELS):
                emit_prefetch(_PREFETCH_CHANNELS, itemsize)
            rows = [_offset(builder, _load_address(builder, table, index), channel, itemsize) for index in keys]
            yield key, channel, _load_columns(builder, rows, code)


def _load_columns(builder: ir.IRBuilder, rows: list[ir.Value], code: int) -> Iterator[ir.Value]:
    """Yield the first `GRANULE` columns of `rows` in float32.

    Loads place 4 words of a row in each 128-bit lane, so no shuffle crosses a lane. A bfloat16 word holds two columns.
    """
    word, word_size = _ELEMENT_TYPES[FLOAT32 if code == BFLOAT16 else code]
    integers = ir.VectorType(I32, _VECTOR_LANES)
    for offset in range(0, GRANULE * _ELEMENT_TYPES[code][1], 4 * word_size):
        pieces = [emit_load(builder, builder.gep(row, [_I64(offset)]), ir.VectorType(word, 4)) for row in rows]
        vectors = [_concatenate(builder, pieces[index::4]) for index in range(4)]
        if code == FLOAT16:
            vectors = [_upcast(builder, vector, code) for vector in vectors]
        for column in _transpose_lanes(builder, vectors):
            if code == BFLOAT16:
                pairs = builder.bitcast(column, integers)
                yield builder.bitcast(builder.shl(pairs, integers(16)), _VECTOR)
                yield builder.bitcast(builder.and_(pairs, integers(-(1 << 16))), _VECTOR)
            else:
                yield column


def _transpose_lanes(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose the 4 x 4 matrix that four vectors have in each 128-bit lane."""

    def shuffle(first: ir.Value, second: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
        lanes = range(0, _VECTOR_LANES, 4)
        mask = [lane + index % 4 + index // 4 * _VECTOR_LANES for lane in lanes for index in pattern]
        return builder.shuffle_vector(first, second, ir.VectorType(I32, _VECTOR_LANES)(mask))

    halves = [
        [shuffle(vectors[index], vectors[index + 1], pattern) for index in (0, 2)]
        for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
    return [shuffle(first, second, pattern) for first, second in halves for pattern in ((0, 2, 4, 6), (1, 3, 5, 7))]


def _concatenate(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Join vectors of one type, whose number is a power of two."""
    while len(vectors) > 1:
        count = 2 * vectors[0].type.count
        mask = ir.VectorType(I32, count)(list(range(count)))
        vectors = [builder.shuffle_vector(*pair, mask) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def _emit_dtype_branches(builder: ir.IRBuilder, dtype: ir.Value) -> Iterator[int]:
    """Yield each dtype code. What the caller emits for a code runs only if `dtype` equals it."""
    for code in _ELEMENT_TYPES:
        with builder.if_then(builder.icmp_signed("==", dtype, _I64(code))):
            yield code


def _upcast(builder: ir.IRBuilder, values: ir.Value, code: int) -> ir.Value:
    floats, integers = (ir.VectorType(element, values.type.count) for element in (_FLOAT, I32))
    if code == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(values, integers), integers(16)), floats)
    return builder.fpext(values, floats) if code == FLOAT16 else values


def _emit_multiply_add(builder: ir.IRBuilder, factor_pointer: ir.Value, values: ir.Value, total: ir.Value) -> ir.Value:
    count = values.type.count
    factor = emit_shuffle(builder, emit_load(builder, factor_pointer, ir.VectorType(_FLOAT, 1)), [0] * count)
    return emit_call(builder, f"llvm.fma.v{count}f32", values.type, factor, values, total)


def _make_prefetcher(builder: ir.IRBuilder, table: ir.Value, width: ir.Value) -> Callable[[int, int], None]:
    """Return `emit_prefetch(channel_count, itemsize)`, which prefetches the next channels of the rows in `table`.

    It goes through `LANES` rows in address order, which memory serves faster than the order of the loads.
    """
    row_slot, channel_slot = (cgutils.alloca_once_value(builder, _I64(0)) for _ in range(2))
    for_reading, into_all_levels, data = I32(0), I32(3), I32(1)

    def emit_prefetch(channel_count: int, itemsize: int) -> None:
        row, channel = builder.load(row_slot), builder.load(channel_slot)
        start = _offset(builder, _load_address(builder, table, builder.and_(row, _I64(LANES - 1))), channel, itemsize)
        for offset in range(0, channel_count * itemsize, CACHE_LINE):
            line = builder.gep(start, [_I64(offset)])
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, into_all_levels, data)
        channel = builder.add(channel, _I64(channel_count))
        is_row_end = builder.icmp_signed(">=", channel, width)
        builder.store(builder.add(row, builder.zext(is_row_end, _I64)), row_slot)
        builder.store(builder.select(is_row_end, _I64(0), channel), channel_slot)

    return emit_prefetch


def _load_address(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    return builder.inttoptr(emit_load(builder, _offset(builder, table, index, 8), _I64), cgutils.voidptr_t)


def _offset(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, stride: ir.Value | int) -> ir.Value:
    return builder.gep(pointer, [builder.mul(index, _I64(stride) if isinstance(stride, int) else stride)])
