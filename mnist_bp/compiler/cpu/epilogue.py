"""What the code of every kernel has: its arguments, the addresses of its operands, a tile's K step, and the epilogue.

A kernel takes a table of 64-bit words and the step index. The table holds a `ThreadPartition`, a flag for a failed
bounds check, and then the address and the bounds of each operand and of the scratch memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from mnist_bp.compiler.cpu import vector_math
from mnist_bp.compiler.cpu.ir_builder import (
    BIT,
    F32,
    I8,
    I32,
    I64,
    POINTER,
    SCALAR_TYPES,
    VOID,
    FunctionBuilder,
    Pointer,
    Value,
    Variable,
    ir,
    vector,
)
from mnist_bp.compiler.cpu.kernels import Kernel, ThreadPartition
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.graph import Op
from mnist_bp.compiler.kernel_spec import Instruction, OperandLayout
from mnist_bp.compiler.views import Axis

BOUNDS_ERROR_INDEX = len(ThreadPartition._fields)
#: By (row, vector) of a tile.
Accumulators = dict[tuple[int, int], Variable]


class EpilogueEmitter:
    def __init__(self, kernel: Kernel, function: FunctionBuilder) -> None:
        self.kernel, self.spec, self.function = kernel, kernel.spec, function
        self.lanes = get_host().lanes
        self.floats, self.vector_bytes = vector(F32, self.lanes), 4 * self.lanes
        self.table, step = Pointer(function.parameters[0]), function.parameters[1]
        self.start_row, self.end_row, self.start_vector, self.wide_panel_count, self.narrow_panel_count = (
            (self.table + 8 * word).load(I64) for word in range(BOUNDS_ERROR_INDEX)
        )
        self.layouts = self.spec.operands
        self.operands = [
            self._load_operand_pointer(k) + step * layout.step_stride for k, layout in enumerate(self.layouts)
        ]
        self.scratch = self._load_operand_pointer(len(self.layouts))
        #: The current segment's first row, and its address in each operand whose row stride is constant in a segment.
        self.segment_start: Value = self.start_row
        self.segment_pointers: dict[int, Pointer] = {}
        #: For each transposed operand, the address of the current vector on the stack.
        self.staged_rows: dict[int, Pointer] = {}
        self.invariants = self._evaluate_invariants()

    def _load_operand_pointer(self, operand: int) -> Pointer:
        entry = self.table + 8 * (BOUNDS_ERROR_INDEX + 1 + 3 * operand)
        return Pointer(
            entry.load(POINTER), partial(self._emit_bounds_check, entry) if get_host().check_bounds else None
        )

    def _emit_bounds_check(self, entry: Pointer, pointer: Value, size: int) -> None:
        address = pointer.convert("ptrtoint", I64)
        with self.function.if_then((address < (entry + 8).load(I64)) | (address + size > (entry + 16).load(I64))):
            (self.table + 8 * BOUNDS_ERROR_INDEX).store(address.coerce(1))

    def _get_pointer(self, operand: int, row: Value | int, column: Value | int) -> Pointer:
        layout = self.layouts[operand]
        if operand in self.segment_pointers:
            pointer = self.segment_pointers[operand] + (row - self.segment_start) * layout.row_stride
        else:
            pointer = self.operands[operand] + compute_offset(row, layout.row_stride, layout.rows)
        return pointer + compute_offset(column, layout.column_stride, layout.columns)

    @contextmanager
    def _iterate_segments(self, start_row: Value, end_row: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over rows by segment, which hoists the divisions of `compute_offset` out of the rows."""
        segment_rows = self.kernel.segment_rows
        if not segment_rows:
            yield start_row, end_row
            return
        with self.function.for_range(start_row, end_row, segment_rows) as start:
            uniform = [
                k
                for k, layout in enumerate(self.layouts)
                if layout.rows and layout.rows[-1][0] % segment_rows == 0 and not (self.spec.is_matmul and k == 1)
            ]
            self.segment_start, self.segment_pointers = start, {k: self._get_pointer(k, start, 0) for k in uniform}
            yield start, start + segment_rows
        self.segment_pointers = {}

    def _emit_k_step(
        self, totals: Accumulators, get_lhs: Callable[[int], Pointer], get_rhs: Callable[[int], Pointer]
    ) -> None:
        """Add one term to each accumulator: the scalar at `get_lhs(row)` times the vector at `get_rhs(vector)`.

        The values of the tile's shorter side stay in registers, and the longer side's are streamed through one.
        """
        load_lhs = cache(lambda r: self._load_lhs(get_lhs(r)))
        load_rhs = cache(lambda v: get_rhs(v).load_in_order(self.floats))
        last_row, last_vector = max(totals)
        for r, v in sorted(totals, key=lambda index: index if last_vector <= last_row else index[::-1]):
            a, b = load_lhs(r), load_rhs(v)
            totals[r, v].set(self._accumulate(totals[r, v].get(), a, b))

    def _load_lhs(self, element: Pointer) -> Value:
        return element.load_in_order(F32).broadcast(self.lanes)

    def _accumulate(self, total: Value, a: Value, b: Value) -> Value:
        return a.intrinsic("fmuladd", b, total)

    def _evaluate_invariants(self) -> dict[int, Value]:
        """Evaluate the loop-invariant instructions once, before the loops."""
        values: dict[int, Value] = {}
        for index, instruction in enumerate(self.spec.instructions):
            varies = instruction.op in (Op.ANCHOR, Op.GATHER) or any(arg not in values for arg in instruction.args)
            if not varies and (
                instruction.op is not Op.LOAD or self.layouts[instruction.operand_index].shape == (1, 1)
            ):
                values[index] = self._evaluate(instruction, values, 0, 0)
        return values

    def _emit_row_epilogue(self, row: Value, column: Value, accumulators: list[list[Value]]) -> None:
        """Emit the epilogue for one row of a panel. `accumulators` is indexed by vector and matmul."""
        for v, anchors in enumerate(accumulators):
            values, vector_column = dict(self.invariants), column + v * self.lanes
            for index, instruction in enumerate(self.spec.instructions):
                if instruction.op is Op.ANCHOR:
                    values[index] = anchors[instruction.matmul_index]
                elif index not in values:
                    values[index] = self._evaluate(instruction, values, row, vector_column)
            for index, operand in self.spec.stores:
                self._store(operand, row, vector_column, values[index])
            for index, operand in self.spec.accumulations:
                self._store(operand, row, vector_column, self._load(operand, row, vector_column) + values[index])

    def _evaluate(
        self, instruction: Instruction, values: dict[int, Value], row: Value | int, column: Value | int
    ) -> Value:
        op, args = instruction.op, instruction.args
        if op is Op.CONSTANT:
            return self.function.constant(
                vector(I32 if isinstance(instruction.value, int) else F32, self.lanes), instruction.value
            )
        if op is Op.LOAD:
            value = self._load(instruction.operand_index, row, column)
            return value.convert("zext", I32) if value.type.element == I8 else value
        if op is Op.GATHER:
            return self._gather(instruction.operand_index, row, values[args[0]])
        return vector_math.emit_elementwise(op, [values[arg] for arg in args])

    def _load(self, operand: int, row: Value | int, column: Value | int) -> Value:
        layout = self.layouts[operand]
        scalar, (rows, columns) = SCALAR_TYPES[layout.dtype], layout.shape
        if operand in self.staged_rows:
            return self.staged_rows[operand].load(vector(scalar, self.lanes))
        element_stride = layout.column_stride // np.dtype(layout.dtype).itemsize
        if columns > 1 and (self._splits_vectors(layout) or element_stride not in (1, 2)):
            return self._gather(operand, row, self._get_lane_columns(column))
        pointer = self._get_pointer(operand, row if rows > 1 else 0, column if columns > 1 else 0)
        if columns == 1:
            return pointer.load(scalar).broadcast(self.lanes)
        loaded = pointer.load(vector(scalar, self.lanes * element_stride))
        return loaded.shuffle(loaded, range(0, self.lanes * element_stride, element_stride))

    def _splits_vectors(self, layout: OperandLayout) -> bool:
        """Return whether the columns of one vector can lie in different dimensions of `layout`."""
        return bool(layout.columns) and layout.columns[-1][0] % self.lanes != 0

    def _store(self, operand: int, row: Value, column: Value, value: Value) -> None:
        layout, function = self.layouts[operand], self.function
        is_contiguous = layout.column_stride == 4 and not self._splits_vectors(layout)
        pointer, column_count = self._get_pointer(operand, row, column), layout.shape[1]
        if not layout.needs_masked_store or (is_contiguous and column_count % self.lanes == 0):
            pointer.store(value)  # the last vector may overrun into padding
        elif not is_contiguous:
            columns, alignment = self._get_lane_columns(column), function.constant(I32, 1)
            arguments = value.reinterpret(self.floats), self._compute_addresses(operand, row, columns), alignment
            name = f"llvm.masked.scatter.v{self.lanes}f32.v{self.lanes}p0"
            function.call(name, VOID, *arguments, columns < column_count)
        else:  # a masked store is several times slower on AMD's AVX2 cores
            remainder = column_count % self.lanes
            with function.if_then(column < column_count - remainder):
                pointer.store(value)
            with function.if_then(column >= column_count - remainder):
                pointer.store(value.shuffle(value, range(remainder)))

    def _get_lane_columns(self, first: Value | int) -> Value:
        """Return the column index of each lane."""
        lanes = Value(self.function, ir.Constant(vector(I32, self.lanes), list(range(self.lanes))))
        return self.function.constant(I64, 0).coerce(first).convert("trunc", I32).broadcast(self.lanes) + lanes

    def _compute_addresses(self, operand: int, row: Value | int, columns: Value) -> Value:
        """Return the addresses of `columns` in one row. Padding lanes hold arbitrary indices, so all are clamped."""
        layout = self.layouts[operand]
        start, last = self._get_pointer(operand, row if layout.shape[0] > 1 else 0, 0), layout.shape[1] - 1
        offsets, max_offset = (
            compute_offset(column, layout.column_stride, layout.columns)
            for column in (columns.intrinsic("umin", last), last)
        )
        addresses = self.function.builder.gep(start.check_access(max_offset + 4), [offsets.ir], source_etype=I8)
        addresses.type = vector(POINTER, self.lanes)
        return columns.wrap(addresses)

    def _gather(self, operand: int, row: Value | int, index: Value) -> Value:
        all_lanes_mask, alignment = self.function.constant(vector(BIT, self.lanes), 1), self.function.constant(I32, 1)
        name = f"llvm.masked.gather.v{self.lanes}i32.v{self.lanes}p0"
        words = self.function.call(
            name, index.type, self._compute_addresses(operand, row, index), alignment, all_lanes_mask, index
        )
        dtype = self.layouts[operand].dtype
        return words & 0xFF if dtype == "uint8" else words.convert("bitcast", F32) if dtype == "float32" else words


def compute_offset(index: Any, stride: int, dimensions: Axis) -> Any:
    """Return the byte offset along an axis of `index`, which is an int, an IR scalar or an IR vector."""
    if not dimensions:
        return index * stride
    total = 0
    for size, step in reversed(dimensions[1:]):
        total, index = index % size * step + total, index // size
    return index * dimensions[0][1] + total
