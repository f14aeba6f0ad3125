"""What the planner and the code generator use of each algorithm of a CONVOLUTION kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from mnist_bp.compiler.cpu import direct, winograd
from mnist_bp.compiler.cpu.convolution_codegen import ConvolutionEmitter
from mnist_bp.compiler.cpu.direct_codegen import DirectEmitter, create_direct_layout
from mnist_bp.compiler.cpu.kernels import Kernel, count_row_vectors
from mnist_bp.compiler.cpu.processor import AVX2, get_host
from mnist_bp.compiler.cpu.winograd_codegen import WinogradEmitter
from mnist_bp.compiler.cpu.winograd_layout import WinogradLayout
from mnist_bp.compiler.kernel_spec import KernelSpec

_MAX_WINOGRAD_TILE_ROWS, _MAX_WINOGRAD_TILE_VECTORS = 12, 16


class Algorithm(NamedTuple):
    emitter_class: type[ConvolutionEmitter]
    create_layout: Callable[[Kernel], direct.DirectLayout | WinogradLayout]
    #: Takes a kernel and the density of δ. Yields the kernel with each tile, after its estimated cycles on one thread.
    generate_kernels: Callable[[Kernel, float | None], Iterator[tuple[float, Kernel]]]
    can_skip_zeros: bool


def _generate_direct_kernels(template: Kernel, density: float | None) -> Iterator[tuple[float, Kernel]]:
    for cycles, height, width, is_sparse in direct.generate_tiles(template.spec.convolutions[0], get_host(), density):
        yield cycles, replace(template, tile_rows=height, tile_vectors=width, sparse=is_sparse)


def _generate_winograd_kernels(template: Kernel, _density: float | None) -> Iterator[tuple[float, Kernel]]:
    attributes, vectors, host = template.spec.convolutions[0], count_row_vectors(template.spec), get_host()
    assert attributes.tile_size
    ideal_cycles = winograd.estimate_cycles(attributes.geometry, attributes.filter_count, attributes.tile_size)
    widths = range(1, min(vectors, _MAX_WINOGRAD_TILE_VECTORS) + 1)
    for height, width in product(range(1, _MAX_WINOGRAD_TILE_ROWS + 1), widths):
        if host.fits_registers(height, width):
            kernel = replace(template, tile_rows=height, tile_vectors=width)
            memory = WinogradLayout(kernel)
            row_count = memory.group_size * prod(memory.tile_counts) if attributes.result_window else memory.filter_rows
            tile_cycles = host.core.estimate_k_step_cycles(height * width, height + width + 1)
            k_step_cycles = ceil(row_count / height) * memory.panel_count * tile_cycles
            slowdown = k_step_cycles * host.core.fma_per_cycle / (row_count * vectors)
            yield slowdown * ideal_cycles * AVX2.lanes / host.lanes, kernel


_DIRECT = Algorithm(DirectEmitter, create_direct_layout, _generate_direct_kernels, can_skip_zeros=True)
_WINOGRAD = Algorithm(WinogradEmitter, WinogradLayout, _generate_winograd_kernels, can_skip_zeros=False)


def get_algorithm(spec: KernelSpec) -> Algorithm:
    return _WINOGRAD if spec.convolutions[0].tile_size else _DIRECT
