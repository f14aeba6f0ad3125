"""A cost model that chooses each kernel's tile, thread partitioning and zero skipping by estimated cycles.

It uses the kernel's sizes, the CPU's registers, execution units and cache, and the measured density of the data.
A poor estimate reduces speed but never changes a result.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import ceil, gcd
from typing import NamedTuple

import numpy as np

from mnist_bp.compiler.cpu.convolution_algorithms import get_algorithm
from mnist_bp.compiler.cpu.kernels import Kernel, count_row_vectors
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, Array
from mnist_bp.compiler.cpu.processor import MISPREDICTION_CYCLES, combine_limits, get_host
from mnist_bp.compiler.cpu.sparsity import can_skip_zeros, count_listed_rows, estimate_index_list_cycles
from mnist_bp.compiler.graph import Op
from mnist_bp.compiler.kernel_spec import KernelSpec

_SHARED_BYTES_PER_CYCLE = 10  # from another core's cache
_OVERRUN_BYTES = 256
_MAX_TILE_ROWS, _MAX_SPARSE_TILE_ROWS, _MAX_TILE_VECTORS = 12, 6, 16
_WHOLE_ROW_VECTORS = 4  # rows up to this width are processed in one pass
_MIN_CYCLES_PER_THREAD = 25_000  # with less work per step, a thread mostly waits at barriers


class Densities(NamedTuple):
    """The fraction of a left operand's tiles of 1, 2, … elements that are not all zero. Empty if it is not skipped."""

    across_rows: tuple[float, ...] = ()
    along_k: tuple[float, ...] = ()


def measure_densities(operand: Array) -> Densities:
    nonzero = operand[:1024, :1024] != 0
    return Densities(*(_measure_row_tiles(np.ascontiguousarray(matrix)) for matrix in (nonzero, nonzero.T)))


def _measure_row_tiles(nonzero: Array) -> tuple[float, ...]:
    """The fractions are quantised, so that plans rarely change."""
    fractions, merged = [], nonzero
    for rows in range(1, min(_MAX_SPARSE_TILE_ROWS, len(nonzero)) + 1):
        merged = merged[: len(nonzero) - rows + 1] | nonzero[rows - 1 :]
        fractions.append(ceil(np.count_nonzero(merged) / merged.size * 20) / 20)
    return tuple(fractions)


def choose_thread_count(cycles: float, thread_count: int) -> int:
    return max(1, min(thread_count, int((cycles / _MIN_CYCLES_PER_THREAD) ** 0.5 + 0.5)))


def estimate_transfer_cycles(size: float) -> float:
    return size / _SHARED_BYTES_PER_CYCLE


@lru_cache(maxsize=4096)
def choose_kernel(spec: KernelSpec, density: Densities, split_axis: int, partition_count: int) -> tuple[float, Kernel]:
    """Return the estimated cycles of the slowest thread and the fastest kernel for this partitioning."""
    return min(_generate_candidates(spec, density, split_axis, partition_count), key=lambda candidate: candidate[0])


def _generate_candidates(
    spec: KernelSpec, density: Densities, split_axis: int, partition_count: int
) -> Iterator[tuple[float, Kernel]]:
    rows = spec.shape[0] if split_axis else ceil(spec.shape[0] / partition_count)
    vectors = ceil(count_row_vectors(spec) / partition_count) if split_axis else count_row_vectors(spec)
    epilogue_cycles = rows * vectors * (1 + len(spec.instructions)) / get_host().core.fma_per_cycle
    if split_axis:  # false sharing: a core prefetches cache lines that the next core is writing
        epilogue_cycles += estimate_transfer_cycles(rows * _OVERRUN_BYTES * len(spec.stores + spec.accumulations))
    if spec.convolutions:
        for cycles, kernel in _generate_convolution_candidates(spec, density, partition_count):
            yield cycles + epilogue_cycles, kernel
        return
    if not spec.is_matmul:
        is_unrolled = (
            spec.anchor is None and not (split_axis or spec.transposed_loads) and vectors <= _WHOLE_ROW_VECTORS
        )
        width = vectors if is_unrolled else 1
        yield epilogue_cycles, Kernel(spec, 1, width, False, split_axis, partition_count, _compute_segment_rows(spec))
        return
    (skippable, along_k), matmul_count = density if can_skip_zeros(spec) else Densities(), len(spec.lhs_offsets)
    for width in range(1, min(vectors, _MAX_TILE_VECTORS) + 1):
        if any(
            partition.wide_panel_count < 0
            for partition in Kernel(spec, 1, width, False, split_axis, partition_count).partitions
        ):
            continue
        for height, listed_fraction in enumerate(along_k if rows > 1 else (), 1):
            if height * (width + 1) < get_host().registers:
                block_rows = count_listed_rows(rows)
                cycles = _estimate_rhs_stationary_cycles(spec, block_rows, height, width, vectors, listed_fraction)
                cycles *= ceil(rows / block_rows)
                kernel = Kernel(spec, height, width, True, split_axis, partition_count, is_rhs_stationary=True)
                yield cycles + epilogue_cycles, kernel
        for height, segment_rows in _generate_tile_heights(spec, rows):
            accumulator_rows = height * matmul_count
            if not get_host().fits_registers(accumulator_rows, width):
                continue
            segment_count = (
                (spec.shape[0] // segment_rows if split_axis else ceil(spec.shape[0] // segment_rows / partition_count))
                if segment_rows
                else 1
            )
            tiles = segment_count * ceil((segment_rows or rows) / height)
            for fraction in (None, *skippable[height - 1 : height]):
                cycles = tiles * _estimate_tile_row_cycles(spec, accumulator_rows, width, vectors, fraction)
                yield (
                    cycles + epilogue_cycles,
                    Kernel(spec, height, width, fraction is not None, split_axis, partition_count, segment_rows),
                )


def _generate_convolution_candidates(
    spec: KernelSpec, density: Densities, partition_count: int
) -> Iterator[tuple[float, Kernel]]:
    window, delta_density = spec.convolutions[0].result_window, next(iter(density.across_rows), None)
    segment_rows = gcd(_compute_segment_rows(spec), len(window.columns)) if window else 0
    template = Kernel(spec, 1, 1, False, 0, partition_count, segment_rows)
    for cycles, kernel in get_algorithm(spec).generate_kernels(template, delta_density):
        yield cycles / partition_count, kernel


def _compute_segment_rows(spec: KernelSpec) -> int:
    """Return the number of consecutive rows that have a constant stride in every operand, or 0 if all do."""
    if spec.anchor in (Op.INDEX_SELECT, Op.INDEX_ADD):
        return 0
    layouts = (layout for k, layout in enumerate(spec.operands) if not (spec.is_matmul and k == 1))
    product_rows = spec.shape[0] // spec.matmul.batch_count if spec.matmul.batch_count > 1 else 0
    return gcd(product_rows, *(layout.rows[-1][0] for layout in layouts if layout.rows))


def _generate_tile_heights(spec: KernelSpec, rows: int) -> Iterator[tuple[int, int]]:
    """Yield (tile_rows, segment_rows). The left operand's relative row offsets must be equal in every tile."""
    segment_rows = _compute_segment_rows(spec)
    yield from ((height, segment_rows) for height in range(1, min(segment_rows or rows, _MAX_TILE_ROWS) + 1))
    # A tile may also cover whole multiples of the innermost dimension.
    if (dimensions := spec.operands[0].rows) and spec.matmul.batch_count == 1:
        (outer_size, _), (inner, _) = dimensions[-2:]
        yield from ((inner * count,) * 2 for count in range(2, outer_size + 1) if outer_size % count == 0)


def _estimate_tile_row_cycles(spec: KernelSpec, height: int, width: int, vectors: int, density: float | None) -> float:
    panels, core = ceil(vectors / width), get_host().core
    mean_width, vector_bytes = vectors / panels, 4 * get_host().lanes
    lhs = spec.operands[0]
    loads = mean_width + height * (1.5 if lhs.dtype == "uint8" else 1) + (density is not None)
    # Each k loads one row of the panel, plus one cache line of a column-major left operand.
    streamed = mean_width * vector_bytes + (CACHE_LINE_BYTES if lhs.transposed and lhs.dtype != "uint8" else 0)
    from_l2 = streamed / core.l2_bytes_per_cycle if spec.k_size * streamed > core.l1_bytes else 0
    k_step_cycles = core.estimate_k_step_cycles(height * mean_width, loads, from_l2)
    if density is None:
        return panels * (spec.k_size * k_step_cycles + 10)
    index_list_cycles = estimate_index_list_cycles(spec.k_size, height)
    return index_list_cycles + panels * (spec.k_size * density * k_step_cycles + 10 + MISPREDICTION_CYCLES)


def _estimate_rhs_stationary_cycles(
    spec: KernelSpec, rows: int, height: int, width: int, vectors: int, density: float
) -> float:
    panels, core = ceil(vectors / width), get_host().core
    mean_width, lhs = vectors / panels, spec.operands[0]
    accesses = 2 * mean_width + height * (1.5 if lhs.dtype == "uint8" else 1) + 1
    # Each row's accumulators, and one cache line of the left operand, are read again for the next k indices.
    streamed = mean_width * 4 * get_host().lanes + CACHE_LINE_BYTES
    from_l2 = 2 * streamed / core.l2_bytes_per_cycle if rows * streamed > core.l1_bytes else 0
    limits = height * mean_width / core.fma_per_cycle, accesses / (core.loads_per_cycle + 0.5), from_l2, mean_width
    row_cycles = combine_limits(limits)
    tile_cycles = rows * density * row_cycles + 10 + MISPREDICTION_CYCLES + height * mean_width
    index_list_cycles = estimate_index_list_cycles(rows, height)
    return ceil(spec.k_size / height) * (index_list_cycles + panels * tile_cycles) + 2 * rows * vectors
