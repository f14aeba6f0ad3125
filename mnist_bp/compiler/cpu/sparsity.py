"""Emit code that lists, for each row tile of a matmul's left operand, the k indices with a non-zero element.

Four fifths of MNIST's pixels are zero, as are most ReLU outputs. Iterating over these index lists skips them.
A tile skips an index only if all its rows are zero there. Adjacent pixels are zero together more often than the same
pixel of several images, so a first layer's forward pass lists the rows for each few k indices instead.
"""

from functools import reduce
from math import ceil
from operator import or_

import numpy as np

from mnist_bp.compiler.cpu.ir_builder import (
    I8,
    I16,
    I32,
    I64,
    SCALAR_TYPES,
    Pointer,
    Value,
    Variable,
    ir,
    vector,
)
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, PADDING_ROW_COUNT
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.graph import Reduction
from mnist_bp.compiler.kernel_spec import KernelSpec, OperandLayout

MAX_K_SIZE = 2**15  # k indices are stored as 16-bit integers
_MAX_LISTED_ROWS = 128  # their accumulators fit L1
_HEADER_BYTES = 8  # a list begins with its length

#: For each byte, the positions of its set bits, followed by those of its clear bits.
_SET_BITS = np.argsort(~np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), stable=True)


def can_skip_zeros(spec: KernelSpec) -> bool:
    """Index lists are built a vector at a time, so the left operand must have unit stride along one axis."""
    lhs = spec.operands[0]
    has_unit_stride = np.dtype(lhs.dtype).itemsize == (lhs.row_stride if lhs.transposed else lhs.column_stride)
    is_simple = len(spec.lhs_offsets) == 1 and not any(layout.rows or layout.columns for layout in spec.operands)
    is_simple &= spec.matmul.batch_count == 1
    return has_unit_stride and is_simple and spec.matmul.reduction is Reduction.SUM and spec.k_size < MAX_K_SIZE


def count_listed_rows(row_count: int) -> int:
    """Return how many of a thread's `row_count` rows a kernel with a stationary right operand processes at a time."""
    return ceil(row_count / ceil(row_count / _MAX_LISTED_ROWS))


def get_listed_operand(kernel: Kernel) -> OperandLayout:
    """Return the matrix whose index lists `kernel` uses. If it lists a thread's rows, they become the k axis."""
    lhs = kernel.spec.operands[0]
    if not kernel.is_rhs_stationary:
        return lhs
    row_count = count_listed_rows(max(partition.end_row - partition.start_row for partition in kernel.partitions))
    return lhs._replace(shape=(lhs.shape[1], row_count), row_stride=lhs.column_stride, column_stride=lhs.row_stride)


def estimate_index_list_cycles(k_size: int, tile_rows: int) -> float:
    return k_size / 8 * (1.5 + 0.4 * tile_rows)


class IndexListLayout:
    """The layout of the index lists in a thread's scratch memory."""

    def __init__(self, lhs: OperandLayout, tile_rows: int) -> None:
        self.layout, self.tile_rows, (rows, self.k_size) = lhs, tile_rows, lhs.shape
        self.group_count = ceil(self.k_size / 8)
        self.stride = _HEADER_BYTES + 2 * (self.k_size + CACHE_LINE_BYTES)
        self.flags_stride = (ceil((rows + PADDING_ROW_COUNT) / CACHE_LINE_BYTES) + 1 | 1) * CACHE_LINE_BYTES
        self.flags_offset = ceil(rows / tile_rows) * self.stride
        self.size = self.flags_offset + self.group_count * self.flags_stride


class IndexListEmitter(IndexListLayout):
    def __init__(self, layout: OperandLayout, tile_rows: int, is_bf16: bool, lhs: Pointer, scratch: Pointer) -> None:
        super().__init__(layout, tile_rows)
        self.function, self.is_bf16, self.lhs, self.scratch = lhs.function, is_bf16, lhs, scratch
        self.width = get_host().lanes * 4 if self.layout.dtype == "uint8" else max(get_host().lanes, 8)
        self.set_bits = self.function.add_constant_table(_SET_BITS.astype(np.uint16).tobytes())

    def load_length(self, tile: Value) -> Value:
        return (self.scratch + tile * self.stride).load(I64)

    def load_k_index(self, tile: Value, position: Value) -> Value:
        return (self.scratch + tile * self.stride + _HEADER_BYTES + position * 2).load(I16).convert("zext", I64)

    def emit_lists(self, start_row: Value, end_row: Value) -> None:
        if self.layout.transposed:
            self._flag_columns(start_row, end_row)
        start = Variable(start_row.coerce(0))
        with self.function.for_range(start_row, end_row, self.tile_rows) as row:
            index_list, length = self.scratch + start.get(), Variable(row.coerce(0))
            (self._list_from_flags if self.layout.transposed else self._list_from_rows)(row, index_list, length)
            index_list.store(length.get())
            start.set(start.get() + self.stride)

    def _test_nonzero(self, pointers: list[Pointer]) -> Value:
        """Return, for `width` adjacent elements, whether the element at any of `pointers` differs from ±0."""
        if self.layout.dtype == "uint8":
            merged = reduce(or_, (pointer.load(vector(SCALAR_TYPES["uint8"], self.width)) for pointer in pointers))
        else:
            magnitude_mask = 0x7FFF7FFF if self.is_bf16 else 0x7FFFFFFF
            merged = reduce(or_, (pointer.load(vector(I32, self.width)) for pointer in pointers)) & magnitude_mask
        return merged.equals(0) ^ 1

    def _append_indices(self, index_list: Pointer, length: Variable, flags: Value, k_start: Value) -> None:
        """Append the k indices that eight flags mark. Eight slots are stored, and `length` counts the marked ones."""
        k_indices = (self.set_bits + flags * 16).load(vector(I16, 8)) + k_start.convert("trunc", I16).broadcast(8)
        (index_list + _HEADER_BYTES + length.get() * 2).store(k_indices)
        length.set(length.get() + flags.intrinsic("ctpop"))

    def _list_from_rows(self, row: Value, index_list: Pointer, length: Variable) -> None:
        def list_chunk(k: Value, count: int) -> None:
            origin = self.lhs + row * self.layout.row_stride + k * self.layout.column_stride
            nonzero = self._test_nonzero([origin + r * self.layout.row_stride for r in range(self.tile_rows)])
            flags = nonzero.reinterpret(ir.IntType(self.width)).convert("zext", I64)
            for bit in range(0, count, 8):
                self._append_indices(index_list, length, (flags >> bit) & (2 ** min(8, count - bit) - 1), k + bit)

        remainder = self.k_size % self.width
        with self.function.for_range(0, self.k_size - remainder, self.width) as k:
            list_chunk(k, self.width)
        if remainder:
            list_chunk(row.coerce(self.k_size - remainder), remainder)

    def _flag_columns(self, start_row: Value, end_row: Value) -> None:
        """For a column-major operand, pack the flags of eight k indices into one byte per row, many rows at a time."""

        def flag_chunk(group: Value, count: int) -> None:
            with self.function.for_range(start_row, end_row, self.width) as row:
                origin = self.lhs + row * self.layout.row_stride + group * (8 * self.layout.column_stride)
                flags = self.function.constant(vector(I8, self.width), 0)
                for bit in range(count):
                    flags = self._test_nonzero([origin + bit * self.layout.column_stride]).select(
                        flags | 1 << bit, flags
                    )
                (self.scratch + self.flags_offset + group * self.flags_stride + row).store(flags)

        with self.function.for_range(0, self.k_size // 8) as group:
            flag_chunk(group, 8)
        if self.k_size % 8:
            flag_chunk(start_row.coerce(self.k_size // 8), self.k_size % 8)

    def _list_from_flags(self, row: Value, index_list: Pointer, length: Variable) -> None:
        with self.function.for_range(0, self.group_count) as group:
            pointer = self.scratch + self.flags_offset + group * self.flags_stride + row
            flags = reduce(or_, ((pointer + r).load(I8) for r in range(self.tile_rows))).convert("zext", I64)
            # Beyond a thread's last row the flags are stale, and may mark indices beyond k_size.
            valid_mask = (group < self.k_size // 8).select(0xFF, group.coerce(2 ** (self.k_size % 8) - 1))
            self._append_indices(index_list, length, flags & valid_mask, group * 8)
