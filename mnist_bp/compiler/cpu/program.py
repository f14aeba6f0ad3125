"""A traced graph as CPU kernels and their memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from mnist_bp.compiler import program
from mnist_bp.compiler.cpu import codegen, jit, partitioning, planning
from mnist_bp.compiler.cpu.convolution_algorithms import get_algorithm
from mnist_bp.compiler.cpu.epilogue import BOUNDS_ERROR_INDEX
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.lowering import lower_graph
from mnist_bp.compiler.cpu.memory import (
    CACHE_LINE_BYTES,
    PADDING_ROW_COUNT,
    TAIL_BYTES,
    Arena,
    Array,
    get_padded_layout,
    is_dense_block,
    round_up,
)
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.cpu.sparsity import can_skip_zeros
from mnist_bp.compiler.cpu.threads import ThreadPool
from mnist_bp.compiler.fusion import FusionGroup, Schedule
from mnist_bp.compiler.geometry import TensorRole
from mnist_bp.compiler.graph import BufferRole, Node, Op, UnsupportedOperation
from mnist_bp.compiler.kernel_spec import OperandLayout, build_kernel_spec
from mnist_bp.compiler.storages import Mirror
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.views import View

_MAX_REPLAN_STEPS = 20_000  # between two measurements of operand density
_REUSE_MIN_ELEMENTS = 300_000  # the memory of a temporary this large is reused while it is still cached
# Limits of the input and result tables, which have a row per step.
_MAX_STEPS_PER_CALL, _ELEMENTS_PER_CALL = 4096, 1 << 18


class Program(program.Program):
    """Kernels access the traced state in place. Its layout is fastest after `Arena.adopt_tensor`."""

    backend = "llvm"

    def __init__(self, traced: TracedGraph, arena: Arena, thread_count: int) -> None:
        super().__init__(traced)
        self._arena, self._thread_count = arena, thread_count
        self._updated = {target.buffer_index for _, target in traced.updates}
        self._schedule = Schedule(lower_graph(traced))
        self._views = self._schedule.find_views()
        buffers = self._schedule.graph.buffers
        element_count = sum(tensor.numel() for role, tensor in buffers if role in (BufferRole.INPUT, BufferRole.RESULT))
        self.capacity = min(_MAX_STEPS_PER_CALL, _ELEMENTS_PER_CALL // element_count + 1)
        self._tables: dict[BufferRole, list[Array]] = {BufferRole.INPUT: [], BufferRole.RESULT: []}
        #: By buffer index or temporary node: the array, and its stride in bytes from one step to the next.
        self._arrays: dict[object, tuple[Array, int]] = {
            k: self._allocate_buffer(k, *item) for k, item in enumerate(buffers)
        }
        self._memory_owners = self._schedule.plan_buffer_reuse(_REUSE_MIN_ELEMENTS, self._can_be_padded)
        self._arrays |= {
            node: (self._allocate_temporary(node), 0) for node in dict.fromkeys(self._memory_owners.values())
        }
        self._tasks = [self._build_task(group) for group in self._schedule.groups]
        for _, equal_tasks in groupby(self._tasks, key=lambda task: (task.spec, task.storages[:2])):
            for index, task in enumerate(splits := [task for task in equal_tasks if task.spec.matmul.split_k]):
                task.split_position = index, len(splits)
        self.kernels: list[Kernel] = []
        self._steps_run = self._next_plan = 0
        self._scratch: Array = np.empty((0, 0), np.uint8)

    @property
    def kernels_per_step(self) -> int:
        return len(self._tasks)

    def _run_kernels(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        steps, outputs = len(inputs[0]), self._tables[BufferRole.RESULT]
        results = [np.empty((steps, *output.shape[1:]), np.float32) for output in outputs]
        for start in range(0, steps, self.capacity):
            count = min(self.capacity, steps - start)
            for table, values in zip(self._tables[BufferRole.INPUT], inputs, strict=True):
                table[:count] = values.numpy()[start : start + count].reshape(count, 1, -1)
            self._run_steps(count)
            for result, output in zip(results, outputs, strict=True):
                result[start : start + count] = output[:count]
        return [torch.from_numpy(result) for result in results]

    def _run_kernels_once(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for table, values in zip(self._tables[BufferRole.INPUT], inputs, strict=True):
            table[0] = values.numpy().reshape(-1)
        self._run_steps(1)
        return [torch.from_numpy(table[0].copy()) for table in self._tables[BufferRole.RESULT]]

    @contextmanager
    def replace_source(self, source: Tensor) -> Iterator[None]:
        """Temporarily replace the graph's only source buffer with `source`, of the same dtype and column count."""
        (index,) = (k for k, task in enumerate(self._tasks) if task.spec.anchor is Op.INDEX_SELECT)
        arrays = self._tasks[index].arrays
        original, arrays[0] = arrays[0], source.numpy()
        self._arguments[index][:, BOUNDS_ERROR_INDEX + 1 :][:, :3] = self._get_table_entry(arrays[0])
        try:
            yield
        finally:
            arrays[0] = original

    def _allocate_buffer(self, index: int, role: BufferRole, tensor: Tensor) -> tuple[Array, int]:
        if role is BufferRole.SOURCE or (role is BufferRole.STATE and self._arena.contains(tensor.data_ptr())):
            return tensor.numpy(), 0
        if role is BufferRole.STATE:
            if self._arena.pad_in_place(tensor):
                return as_strided(tensor.numpy(), strides=(4 * tensor.shape[1], 4)), 0
            copy = self._arena.copy_array(tensor.numpy())
            self.mirrors.append(Mirror(tensor, torch.from_numpy(copy), index in self._updated))
            return copy, 0
        if role is BufferRole.CONSTANT:
            return self._arena.copy_array(tensor.numpy()), 0
        rows, columns = tensor.shape
        if role is BufferRole.INPUT:  # read-only, so rows need no padding between them
            memory = self._arena.allocate_bytes((self.capacity + 1) * columns * tensor.itemsize + TAIL_BYTES)
            flat = memory.view(tensor.numpy().dtype)[: self.capacity * columns]
        else:
            flat = self._arena.allocate_matrix(self.capacity * rows, columns)
        table = flat.reshape(self.capacity, rows, columns)
        self._tables[role].append(table)
        return table[0], table.strides[0]

    def _can_be_padded(self, node: Node) -> bool:
        """Return False if a view of `node` crosses rows in a way that strides cannot express with padding."""
        return all(item.view.compose(get_padded_layout(node.shape)) for item in self._views if item.base is node)

    def _allocate_temporary(self, node: Node) -> Array:
        rows, columns = node.shape
        if self._can_be_padded(node):
            return self._arena.allocate_matrix(rows, columns, node.dtype)
        padding = PADDING_ROW_COUNT * columns
        return self._arena.allocate_matrix(1, rows * columns + padding, node.dtype)[0, :-padding].reshape(rows, columns)

    def _build_task(self, group: FusionGroup) -> partitioning.Task:
        spec, operands = build_kernel_spec(self._schedule, group, self._get_layout)
        arrays = [self._get_array(operand) for operand in operands]
        lhs_offsets = [
            self._get_array(item.args[0]).ctypes.data - arrays[0].ctypes.data for item in group.horizontal_matmuls
        ]
        storages = [self._get_storage(operand) for operand in operands]
        return partitioning.Task(replace(spec, lhs_offsets=(0, *lhs_offsets)), operands, storages, arrays)

    def _get_layout(self, node: Node) -> OperandLayout:
        storage_array, step_stride = self._get_storage_array(node)
        axes = self._get_memory_view(node)[1:]
        row_stride, column_stride = (axis[-1][1] if axis else storage_array.itemsize for axis in axes)
        rows, columns = (axis if len(axis) > 1 else () for axis in axes)
        needs_masked_store = (
            node.view.columns != View.identity(storage_array.shape).columns
            or storage_array.strides[0] % CACHE_LINE_BYTES != 0
        )
        return OperandLayout(
            node.dtype, node.shape, row_stride, column_stride, step_stride, rows, columns, needs_masked_store
        )

    def _get_array(self, node: Node) -> Array:
        """Return the memory of `node`, with one array axis for each dimension of its view."""
        storage_array, (_, rows, columns) = self._get_storage_array(node)[0], self._get_memory_view(node)
        row, column = divmod(node.view.offset, storage_array.shape[1])
        shape, strides = zip(
            *(rows or [(1, storage_array.itemsize)]), *(columns or [(1, storage_array.itemsize)]), strict=True
        )
        return as_strided(storage_array[row:, column:], shape, strides)

    def _get_storage(self, node: Node) -> Node:
        storage = self._schedule.get_storage(node)
        return self._memory_owners.get(storage, storage)

    def _get_storage_array(self, node: Node) -> tuple[Array, int]:
        storage = self._get_storage(node)
        return self._arrays[storage.buffer_index if storage.op is Op.BUFFER else storage]

    def _get_memory_view(self, node: Node) -> View:
        storage_array = self._get_storage_array(node)[0]
        view = node.view.compose(View.create(0, zip(storage_array.shape, storage_array.strides, strict=True), ()))
        if view is None:
            raise UnsupportedOperation(f"the view {node.view} of a padded matrix")
        return view

    def _run_steps(self, count: int) -> None:
        done = 0
        while done < count:
            if self._steps_run >= self._next_plan:
                self._update_plan()
            # The first plan has no measured densities, so it runs only one step.
            steps = range(done, count if self._steps_run else 1)
            self._pool.run(steps)
            self._steps_run, done = self._steps_run + len(steps), steps.stop
        if get_host().check_bounds and any(table[:, BOUNDS_ERROR_INDEX].any() for table in self._arguments):
            raise IndexError("a kernel accessed memory out of bounds")

    def _update_plan(self) -> None:
        step_count = self._steps_run
        self._next_plan = step_count + min(8 * step_count, _MAX_REPLAN_STEPS)
        densities = [self._measure_densities(task) if step_count else planning.Densities() for task in self._tasks]
        kernels, cycles = partitioning.plan_kernels(self._tasks, densities, 1)
        partition_count = planning.choose_thread_count(cycles, self._thread_count)
        if partition_count > 1:
            kernels, cycles = partitioning.plan_kernels(self._tasks, densities, partition_count)
        if not self.kernels:
            self._install_kernels(kernels, partition_count, cycles)
        elif kernels != self.kernels:
            with suppress(RuntimeError, OSError):  # if recompilation fails, the current kernels remain valid
                self._install_kernels(kernels, partition_count, cycles)

    def _install_kernels(self, kernels: list[Kernel], partition_count: int, cycles: float) -> None:
        addresses = [jit.compile_function(repr(kernel), partial(codegen.emit_kernel, kernel)) for kernel in kernels]
        size = max(map(codegen.compute_scratch_size, kernels)) + CACHE_LINE_BYTES
        if partition_count > len(self._scratch) or size > self._scratch.shape[1]:
            scratch = self._arena.allocate_bytes(2 * partition_count * round_up(size, CACHE_LINE_BYTES))
            self._scratch = scratch.reshape(partition_count, -1)
        self._arguments, launches = [], []
        barriers = partitioning.place_barriers(self._tasks, kernels)
        for task, kernel, address, needs_barrier in zip(self._tasks, kernels, addresses, barriers, strict=True):
            operands = [word for array in task.arrays for word in self._get_table_entry(array)]
            partitions = zip(partitioning.assign_partitions(task, kernel, partition_count), self._scratch, strict=False)
            table = np.array(
                [[*partition, 0, *operands, *self._get_table_entry(scratch)] for partition, scratch in partitions],
                np.int64,
            )
            self._arguments.append(table)
            launches.append([address, needs_barrier, partition_count, table.ctypes.data, table.strides[0]])
        self.kernels, self._pool = kernels, ThreadPool(np.array(launches, np.int64), partition_count, cycles)

    def _get_table_entry(self, array: Array) -> tuple[int, int, int]:
        """Return the address of `array` and the bounds of the allocation that contains it."""
        address = array.ctypes.data
        extents = self._arena.extents + self._arena.external_extents if get_host().check_bounds else []
        return address, *next(((low, high) for low, high in extents if low <= address < high), byte_bounds(array))

    def _measure_densities(self, task: partitioning.Task) -> planning.Densities:
        """Return those of the operand whose zeros the task can skip, if it has one."""
        if task.spec.convolutions and get_algorithm(task.spec).can_skip_zeros:
            delta_operand = task.spec.convolutions[0].arguments.index(TensorRole.OUTPUTS)
            return planning.measure_densities(task.arrays[delta_operand])
        is_candidate = task.spec.is_matmul and can_skip_zeros(task.spec) and is_dense_block(task.operands[0])
        # A matmul reads the left operand's padding rows, which only the arena's matrices have.
        if is_candidate and self._arena.contains(task.arrays[0].ctypes.data):
            return planning.measure_densities(task.arrays[0])
        return planning.Densities()
