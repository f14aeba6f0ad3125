"""A kernel's spec with its tiling and thread partitioning. Its repr is its key in the compilation cache."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil, lcm
from typing import NamedTuple

from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.kernel_spec import KernelSpec


class ThreadPartition(NamedTuple):
    """One thread's range of rows and column panels. A narrow panel has one vector fewer than a wide one."""

    start_row: int
    end_row: int
    start_vector: int
    wide_panel_count: int
    narrow_panel_count: int


@dataclass(frozen=True)
class Kernel:
    spec: KernelSpec
    tile_rows: int
    tile_vectors: int
    sparse: bool  # skip each k at which all of a tile's rows of the left operand are zero
    split_axis: int  # the output axis that is partitioned among threads
    partition_count: int
    #: If an operand's rows have several dimensions, rows are processed in segments of this size; no tile spans two.
    segment_rows: int = 0
    #: Whether the registers hold `tile_rows` rows of the right operand instead of the accumulators. Such a kernel is
    #: sparse, and skips each output row whose left operand is zero at all those k.
    is_rhs_stationary: bool = False

    @property
    def block_rows(self) -> int:
        """The number of consecutive rows that one thread must take: a segment, an image, or the terms of one sum."""
        targets = (self.spec.operands[operand] for _, operand in self.spec.accumulations)
        summed_rows = (layout.rows[-1][0] for layout in targets if layout.row_stride == 0)
        return lcm(self.segment_rows or 1, *summed_rows, *(x.result_block_rows for x in self.spec.convolutions))

    @property
    def partitions(self) -> list[ThreadPartition]:
        rows, vectors, block_rows = self.spec.shape[0], count_row_vectors(self.spec), self.block_rows
        partitions = []
        for start, stop in partition_range(vectors if self.split_axis else rows // block_rows, self.partition_count):
            count = stop - start if self.split_axis else vectors
            panels = ceil(count / self.tile_vectors)
            narrow = panels * self.tile_vectors - count
            bounds = (0, rows, start) if self.split_axis else (start * block_rows, stop * block_rows, 0)
            partitions.append(ThreadPartition(*bounds, panels - narrow, narrow))
        return partitions


def partition_range(size: int, partition_count: int) -> list[tuple[int, int]]:
    return list(pairwise(ceil(size * index / partition_count) for index in range(partition_count + 1)))


def count_row_vectors(spec: KernelSpec) -> int:
    """Return the number of SIMD vectors in one output row."""
    return ceil(spec.shape[1] / get_host().lanes)
