"""Partition kernels among threads, and place the barriers between them."""

from dataclasses import dataclass

from mnist_bp.compiler.cpu import planning
from mnist_bp.compiler.cpu.kernels import Kernel, ThreadPartition
from mnist_bp.compiler.cpu.memory import Array
from mnist_bp.compiler.geometry import TensorRole
from mnist_bp.compiler.graph import Node, Op
from mnist_bp.compiler.kernel_spec import KernelSpec
from mnist_bp.compiler.views import View

ROWS, COLUMNS, REPLICATED = 0, 1, None
_INDEXING_OPS = Op.INDEX_SELECT, Op.INDEX_ADD


@dataclass
class Task:
    """A kernel spec bound to its operands' memory."""

    spec: KernelSpec
    operands: list[Node]
    storages: list[Node]  # the buffer or temporary that holds each operand
    arrays: list[Array]
    #: For a partial product of a split-K matmul: (split index, split count).
    split_position: tuple[int, int] = (0, 1)

    @property
    def written(self) -> set[int]:
        return {operand for _, operand in self.spec.stores + self.spec.accumulations}

    def get_partition_axis(self, operand: int, split_axis: int) -> int | None:
        """Return the memory axis along which threads partition `operand`, or REPLICATED if each reads all of it."""
        layout = self.spec.operands[operand]
        if self.spec.anchor in _INDEXING_OPS and operand < 2:
            return REPLICATED
        if self.spec.convolutions and operand < 2:
            return REPLICATED if self.spec.convolutions[0].arguments[operand] is TensorRole.FILTERS else ROWS
        if (self.spec.is_matmul and operand == 1 - split_axis) or layout.shape[split_axis] != self.spec.shape[
            split_axis
        ]:
            return REPLICATED
        return 1 - split_axis if layout.transposed else split_axis

    def is_row_local(self, operand: int, kernel: Kernel) -> bool:
        """Return whether thread t accesses only the t-th partition of the rows of `operand`."""
        view, (rows, columns) = self.operands[operand].view, self.storages[operand].shape
        same_rows = view.rows == View.identity((rows, columns)).rows and view.offset < columns
        is_uniform = (
            kernel.split_axis == ROWS
            and kernel.block_rows == 1
            and not kernel.segment_rows
            and not self.spec.matmul.split_k
        )
        return is_uniform and self.get_partition_axis(operand, ROWS) == ROWS and same_rows


def plan_kernels(
    tasks: list[Task], densities: list[planning.Densities], partition_count: int
) -> tuple[list[Kernel], float]:
    """Return each task's kernel and the cycles per step. Repartitioning a matrix costs cache-to-cache transfers."""
    mutable = {task.storages[operand] for task in tasks for operand in task.written}
    partition_axes: dict[Node, int | None] = {}

    def estimate_kernel(task: Task, density: planning.Densities, split_axis: int) -> tuple[float, Kernel]:
        cycles, kernel = planning.choose_kernel(task.spec, density, split_axis, partition_count)
        for operand, (storage, array) in enumerate(zip(task.storages, task.arrays, strict=True)):
            axis, remote_fraction = task.get_partition_axis(operand, split_axis), 1 - 1 / partition_count
            if storage in mutable and axis is REPLICATED:
                cycles += planning.estimate_transfer_cycles(array.nbytes * remote_fraction)
            elif partition_axes.get(storage, axis) not in (axis, REPLICATED):
                transfer_count = 2 if operand in task.written else 1
                cycles += planning.estimate_transfer_cycles(
                    array.nbytes * remote_fraction / partition_count * transfer_count
                )
        return cycles, kernel

    kernels, total = [], 0.0
    for task, density in zip(tasks, densities, strict=True):
        if task.spec.matmul.split_k:  # each split has its own threads, which keeps its K range in their caches
            cycles, kernel = planning.choose_kernel(
                task.spec, density, ROWS, max(1, partition_count // task.split_position[1])
            )
            partition_axes.setdefault(task.storages[1], COLUMNS if task.spec.operands[1].transposed else ROWS)
            kernels.append(kernel)
            total += cycles * kernel.partition_count / partition_count
            continue
        splits = (ROWS, COLUMNS) if partition_count > 1 and task.spec.anchor in (None, Op.MATMUL) else (ROWS,)
        cycles, kernel = min(
            (estimate_kernel(task, density, split_axis) for split_axis in splits), key=lambda choice: choice[0]
        )
        for operand, storage in enumerate(task.storages):
            if storage in mutable:
                partition_axes.setdefault(storage, task.get_partition_axis(operand, kernel.split_axis))
        kernels.append(kernel)
        total += cycles
    return kernels, total


def assign_partitions(task: Task, kernel: Kernel, partition_count: int) -> list[ThreadPartition]:
    """Return one partition for each thread; those of idle threads are empty."""
    index, count = task.split_position
    idle = [ThreadPartition(0, 0, 0, 0, 0)] * (partition_count - kernel.partition_count)
    first = min(index * partition_count // count, len(idle))
    return idle[:first] + kernel.partitions + idle[first:]


def place_barriers(tasks: list[Task], kernels: list[Kernel]) -> list[bool]:
    """Return for each kernel whether a barrier must precede it. Each step begins with one."""
    needs_barrier: list[bool] = []
    pending: list[tuple[Node, bool, bool]] = []  # since the last barrier: (storage, is_write, is_row_local)
    for task, kernel in zip(tasks, kernels, strict=True):
        accesses = [
            (storage, k in task.written, task.is_row_local(k, kernel)) for k, storage in enumerate(task.storages)
        ]
        has_conflict = any(
            storage is earlier and (writes or wrote) and not (is_local and was_local)
            for storage, writes, is_local in accesses
            for earlier, wrote, was_local in pending
        )
        needs_barrier.append(has_conflict or not needs_barrier)
        pending = accesses if has_conflict else pending + accesses
    return needs_barrier
