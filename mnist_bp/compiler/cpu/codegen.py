"""Emit a kernel as LLVM IR.

A matmul's output is divided into column panels, and each panel into tiles that fit the vector registers. A tile's
accumulators stay in registers for the whole K loop; the epilogue is then applied to them, and only its results
are stored.
"""

from functools import cached_property, partial
from math import ceil, inf, prod

import numpy as np

from mnist_bp.compiler.cpu import vector_math
from mnist_bp.compiler.cpu.convolution_algorithms import get_algorithm
from mnist_bp.compiler.cpu.epilogue import EpilogueEmitter, compute_offset
from mnist_bp.compiler.cpu.ir_builder import (
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    FunctionBuilder,
    Pointer,
    Value,
    Variable,
    ir,
    vector,
)
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.cpu.sparsity import IndexListEmitter, IndexListLayout, get_listed_operand
from mnist_bp.compiler.graph import Op, Reduction
from mnist_bp.compiler.views import Axis

_PREFETCH_ROWS = 4  # the prefetch distance of INDEX_SELECT


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    __hash__ = ir.Type.__hash__


def compute_scratch_size(kernel: Kernel) -> int:
    if kernel.spec.convolutions:
        return get_algorithm(kernel.spec).create_layout(kernel).size
    lists_size = IndexListLayout(get_listed_operand(kernel), kernel.tile_rows).size if kernel.sparse else 0
    return _compute_panel_size(kernel) + _compute_accumulators_size(kernel) + lists_size


def _compute_accumulators_size(kernel: Kernel) -> int:
    """Return the scratch bytes for one panel's accumulators, if they are not in registers."""
    row_count = get_listed_operand(kernel).shape[1] if kernel.is_rhs_stationary else 0
    return row_count * kernel.tile_vectors * get_host().lanes * 4


def _compute_panel_size(kernel: Kernel) -> int:
    """Return the scratch bytes for one packed panel of a column-major right operand."""
    spec, lanes = kernel.spec, get_host().lanes
    transposed = spec.is_matmul and spec.operands[1].transposed
    return ceil(spec.k_size / lanes) * lanes * kernel.tile_vectors * lanes * 4 if transposed else 0


def emit_kernel(kernel: Kernel, name: str) -> ir.Module:
    function = FunctionBuilder(name, VOID, POINTER, I64)
    if kernel.spec.convolutions:
        get_algorithm(kernel.spec).emitter_class(kernel, function).emit()
    else:
        _KernelEmitter(kernel, function).emit()
    function.builder.ret_void()
    return function.module


class _KernelEmitter(EpilogueEmitter):
    index_lists: IndexListEmitter | None = None

    def emit(self) -> None:
        if self.spec.anchor is Op.INDEX_SELECT:
            self.emit_index_select()
        elif self.spec.anchor is Op.INDEX_ADD:
            self.emit_index_add()
        elif self.kernel.is_rhs_stationary:
            row_count, end_row = get_listed_operand(self.kernel).shape[1], self.end_row
            with self.function.for_range(self.start_row, end_row, row_count) as self.start_row:
                self.end_row = end_row.intrinsic("smin", self.start_row + row_count)
                self.emit_panels()
        elif self.spec.is_matmul:
            self.emit_panels()
        else:
            self.emit_elementwise()

    def emit_index_select(self) -> None:
        size = self.layouts[0].shape[1] * np.dtype(self.layouts[0].dtype).itemsize
        chunk_type = vector(I8, min(size, self.vector_bytes))

        def get_source_row(row: Value) -> Pointer:
            return self._get_pointer(0, self._get_pointer(1, 0, row).load(I32).convert("zext", I64), 0)

        with self.function.for_range(self.start_row, self.end_row) as row:
            current, prefetched = (
                get_source_row(row),
                get_source_row((row + _PREFETCH_ROWS).intrinsic("smin", self.end_row - 1)),
            )
            with self.function.for_range(0, size, chunk_type.count) as start:
                start = start.intrinsic("smin", size - chunk_type.count)  # the source has no padding to overrun
                (prefetched + start).prefetch()
                (self._get_pointer(2, row, 0) + start).store((current + start).load(chunk_type))

    def emit_index_add(self) -> None:
        """Each thread reads every index, and adds the rows that belong to its own part of the result."""
        function, zero = self.function, self.function.constant(self.floats, 0)
        iterate_columns = partial(function.for_range, 0, self.spec.shape[1], self.lanes)
        with function.for_range(self.start_row, self.end_row) as row, iterate_columns() as column:
            self._store(2, row, column, zero)
        with function.for_range(0, self.layouts[0].shape[0]) as source_row:
            row = self._get_pointer(1, 0, source_row).load(I32).convert("zext", I64)
            with function.if_then((row >= self.start_row) & (row < self.end_row)), iterate_columns() as column:
                self._store(2, row, column, self._load(2, row, column) + self._load(0, source_row, column))

    def emit_panels(self) -> None:
        kernel, wide = self.kernel, self.kernel.tile_vectors
        if kernel.sparse:
            lists = self.scratch + _compute_panel_size(kernel) + _compute_accumulators_size(kernel)
            lhs, (start, end) = self.operands[0], (self.start_row, self.end_row)
            if kernel.is_rhs_stationary:
                lhs, start, end = self._get_pointer(0, start, 0), start.coerce(0), end.coerce(self.spec.k_size)
            listed = get_listed_operand(kernel)
            self.index_lists = IndexListEmitter(listed, kernel.tile_rows, self.spec.matmul.bf16, lhs, lists)
            self.index_lists.emit_lists(start, end)
        emit_panel = self._emit_rhs_stationary_panel if kernel.is_rhs_stationary else self._emit_panel
        panels = [(wide, self.wide_panel_count)]
        if any(partition.narrow_panel_count for partition in kernel.partitions):
            panels.append((wide - 1, self.narrow_panel_count))
        start = self.start_vector
        # Panels of whole cache lines come first, so that they are aligned with them.
        for width, count in sorted(panels, key=lambda panel: panel[0] * self.vector_bytes % CACHE_LINE_BYTES):
            with self.function.for_range(0, count) as index:
                emit_panel((start + index * width) * self.lanes, width)
            start += count * width

    def _emit_panel(self, column: Value, vectors: int) -> None:
        height = self.kernel.tile_rows
        batch_count, tile = self.spec.matmul.batch_count, Variable(column.coerce(0))
        shared_panel = self._get_rhs_panel(0, column, vectors) if batch_count == 1 else None
        with self._iterate_segments(self.start_row, self.end_row) as (start, end):
            first_k = start // (self.spec.shape[0] // batch_count) * self.spec.k_size
            rhs, stride = shared_panel or self._get_rhs_panel(first_k, column, vectors)
            with self.function.for_range(start, end, height) as row:
                self._prefetch_epilogue_operands(row, column, vectors)
                # The last tile shifts up to stay in bounds. With index lists it reads padding rows instead.
                limit = end if self.kernel.segment_rows else row.coerce(self.spec.shape[0])
                top = row if self.index_lists else row.intrinsic("smin", limit - height)
                accumulators = self._emit_k_loop(top, tile.get(), rhs, stride, vectors)
                tile.set(tile.get() + 1)
                self._emit_tile_epilogue(top, row, end, column, accumulators)

    def _emit_rhs_stationary_panel(self, column: Value, vectors: int) -> None:
        """Add the terms of a few k indices at a time to accumulators in scratch memory, in the same order of k."""
        function, height, lists, layout = self.function, self.kernel.tile_rows, self.index_lists, self.layouts[0]
        assert lists
        (rhs, stride), lhs = self._get_rhs_panel(0, column, vectors), self._get_pointer(0, self.start_row, 0)

        def get_accumulators(row: Value) -> list[Pointer]:
            first = self.scratch + _compute_panel_size(self.kernel) + row * (vectors * self.vector_bytes)
            return [first + v * self.vector_bytes for v in range(vectors)]

        def emit_tile(tile: Value, k_count: int) -> None:
            k_indices = [tile * height + k for k in range(k_count)]
            b = [
                [(rhs + k * stride + v * self.vector_bytes).load(self.floats) for k in k_indices]
                for v in range(vectors)
            ]
            with function.for_range(0, lists.load_length(tile)) as position:
                row = lists.load_k_index(tile, position)
                a = [self._load_lhs(lhs + k * layout.column_stride + row * layout.row_stride) for k in k_indices]
                for pointer, factors in zip(get_accumulators(row), b, strict=True):
                    total = pointer.load_in_order(self.floats)
                    for pair in zip(a, factors, strict=True):
                        total = self._accumulate(total, *pair)
                    pointer.store(total)

        with function.for_range(0, lists.k_size) as row:
            for pointer in get_accumulators(row):
                pointer.store(function.constant(self.floats, 0))
        tile_count, remainder = divmod(self.spec.k_size, height)
        with function.for_range(0, tile_count) as tile:
            emit_tile(tile, height)
        if remainder:
            emit_tile(column.coerce(tile_count), remainder)
        with function.for_range(self.start_row, self.end_row) as row:
            self._emit_row_epilogue(
                row, column, [[x.load(self.floats)] for x in get_accumulators(row - self.start_row)]
            )

    def _load_lhs(self, element: Pointer) -> Value:
        if self.layouts[0].dtype == "uint8":
            element = self._lookup_table + element.load(I8).convert("zext", I64) * 4
        return super()._load_lhs(element)

    @cached_property
    def _lookup_table(self) -> Pointer:
        """The float32 value of each uint8. It keeps the conversion off the floating-point units."""
        values = np.arange(256, dtype=np.float32) * np.float32(self.spec.uint8_scale)
        return self.function.add_constant_table(values.tobytes())

    def emit_elementwise(self) -> None:
        """Process whole rows in turn, which the hardware prefetches best.

        Square blocks of a column-contiguous operand are first transposed onto the stack.
        """
        function, lanes, width = self.function, self.lanes, self.kernel.tile_vectors
        blocks = {k: function.allocate_stack(ir.ArrayType(self.floats, lanes)) for k in self.spec.transposed_loads}
        first_column = self.start_vector * lanes
        end_column = first_column + self.wide_panel_count * width * lanes
        with (
            self._iterate_segments(self.start_row, self.end_row) as (start, end),
            function.for_range(start, end, lanes if blocks else 1) as top,
            function.for_range(first_column, end_column, width * lanes) as column,
        ):
            if not blocks:
                self._emit_row_epilogue(top, column, [[]] * width)
                return
            for operand, block in blocks.items():
                columns = [pointer.load(self.floats) for pointer in self._get_column_pointers(operand, top, column)]
                for index, values in enumerate(_transpose_block(columns)):
                    (block + index * self.vector_bytes).store(values)
            with function.for_range(top, end.intrinsic("smin", top + lanes)) as row:
                self.staged_rows = {k: block + (row - top) * self.vector_bytes for k, block in blocks.items()}
                self._emit_row_epilogue(row, column, [[]])

    def _get_column_pointers(self, operand: int, row: Value | int, column: Value) -> list[Pointer]:
        """Return the address of each lane's column in `row`. Lanes past the last column repeat it."""
        columns, column_count = [column + lane for lane in range(self.lanes)], self.spec.shape[1]
        if column_count % self.lanes:
            columns = [each.intrinsic("smin", column_count - 1) for each in columns]
        return [self._get_pointer(operand, row, each) for each in columns]

    def _emit_tile_epilogue(
        self, top: Value, start: Value, end: Value, column: Value, accumulators: list[list[list[Value]]]
    ) -> None:
        """Emit the epilogue for rows `start` to `end` of the tile at row `top`. Index order: row, vector, matmul."""
        if len(accumulators) == 1:
            self._emit_row_epilogue(top, column, accumulators[0])
            return
        # Spilling to the stack lets the epilogue be emitted once, in a loop over rows.
        vectors, matmuls = len(accumulators[0]), len(self.spec.lhs_offsets)
        flat = [total for row in accumulators for totals in row for total in totals]
        spill = self.function.allocate_stack(ir.ArrayType(self.floats, len(flat)))
        for k, total in enumerate(flat):
            (spill + k * self.vector_bytes).store(total)
        with self.function.for_range(start, end.intrinsic("smin", top + len(accumulators))) as row:
            first = spill + (row - top) * (vectors * matmuls * self.vector_bytes)
            loaded = [(first + k * self.vector_bytes).load(self.floats) for k in range(vectors * matmuls)]
            self._emit_row_epilogue(row, column, [loaded[v * matmuls : (v + 1) * matmuls] for v in range(vectors)])

    def _get_rhs_panel(self, first_k: Value | int, column: Value, vectors: int) -> tuple[Pointer, int]:
        """Return a row-major panel of the right operand, packed into scratch memory if needed, and its row stride."""
        if not self.layouts[1].transposed:
            return self._get_pointer(1, first_k, column), self.layouts[1].row_stride
        lanes, stride = self.lanes, vectors * self.vector_bytes
        with self.function.for_range(0, vectors) as v:
            origins = self._get_column_pointers(1, first_k, column + v * lanes)
            with self.function.for_range(0, self.spec.k_size, lanes) as k_index:
                block = [(origin + k_index * 4).load(self.floats) for origin in origins]
                for k, transposed in enumerate(_transpose_block(block)):
                    (self.scratch + k_index * stride + v * self.vector_bytes + k * stride).store(transposed)
        return self.scratch, stride

    def _prefetch_epilogue_operands(self, row: Value, column: Value, vectors: int) -> None:
        """Prefetch the epilogue's large operands, so that they arrive during the tile's K loop."""
        loaded = [instruction.operand_index for instruction in self.spec.instructions if instruction.op is Op.LOAD]
        large = [k for k in loaded if self.layouts[k].is_large]
        if large:
            with self.function.for_range(row, row + self.kernel.tile_rows) as r:
                for operand in large:
                    for offset in range(0, vectors * self.vector_bytes, CACHE_LINE_BYTES):
                        (self._get_pointer(operand, r, column) + offset).prefetch()

    def _emit_k_loop(self, row: Value, tile: Value, rhs: Pointer, stride: int, vectors: int) -> list[list[list[Value]]]:
        height, layout, lhs_offsets = self.kernel.tile_rows, self.layouts[0], self.spec.lhs_offsets
        row_offsets = [
            compute_offset(r, layout.row_stride, layout.rows) + start for r in range(height) for start in lhs_offsets
        ]
        zero = self.function.constant(self.floats, -inf if self.spec.matmul.reduction is Reduction.MAX else 0)
        accumulators = {(r, v): Variable(zero) for r in range(len(row_offsets)) for v in range(vectors)}

        def emit_k_step(a_pointer: Pointer, b_pointer: Pointer) -> None:
            self._emit_k_step(
                accumulators, lambda r: a_pointer + row_offsets[r], lambda v: b_pointer + v * self.vector_bytes
            )

        def emit_k_loops(dimensions: Axis, a_pointer: Pointer, b_pointer: Pointer) -> None:
            if not dimensions:
                emit_k_step(a_pointer, b_pointer)
                return
            (count, a_stride), inner = dimensions[0], dimensions[1:]
            b_stride = stride * prod(size for size, _ in inner)
            with self.function.for_range(0, count) as k:
                emit_k_loops(inner, a_pointer + k * a_stride, b_pointer + k * b_stride)

        first = self._get_pointer(0, row, 0)
        if self.index_lists:
            with self.function.for_range(0, self.index_lists.load_length(tile)) as position:
                k_index = self.index_lists.load_k_index(tile, position)
                emit_k_step(first + k_index * layout.column_stride, rhs + k_index * stride)
        else:
            emit_k_loops(layout.columns or ((self.spec.k_size, layout.column_stride),), first, rhs)
        matmuls = range(len(lhs_offsets))
        return [
            [[accumulators[r * len(lhs_offsets) + p, v].get() for p in matmuls] for v in range(vectors)]
            for r in range(height)
        ]

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        if self.spec.matmul.reduction is Reduction.MAX:
            return total.equals(total).select(vector_math.emit_elementwise(Op.MAXIMUM, [a, total]), total)
        if self.spec.matmul.bf16:
            pairs = [operand.reinterpret(vector(_BFloat(), 2 * self.lanes)) for operand in (a, b)]
            return self.function.call("llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, *pairs)
        return super()._accumulate(total, a, b)


def _transpose_block(rows: list[Value]) -> list[Value]:
    """Transpose a square block of vectors, by swapping its off-diagonal blocks of size 1, 2, 4, …"""
    count, rows = len(rows), list(rows)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        upper = [lane + count - size if lane & size else lane for lane in range(count)]
        lower = [lane + count if lane & size else lane + size for lane in range(count)]
        for k in (k for k in range(count) if not k & size):
            rows[k], rows[k + size] = rows[k].shuffle(rows[k + size], upper), rows[k].shuffle(rows[k + size], lower)
    return rows
