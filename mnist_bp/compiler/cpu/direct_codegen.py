"""Emit a CONVOLUTION kernel that computes BP2 or BP4 as direct sums, in one pass over δ.

The images of a few samples are in scratch memory. Every sum runs over the pixels of δ in ascending order, whatever the
tile and the blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from math import ceil

import numpy as np

from mnist_bp.compiler.cpu.convolution_codegen import ConvolutionEmitter, Images
from mnist_bp.compiler.cpu.direct import DirectLayout
from mnist_bp.compiler.cpu.epilogue import Accumulators
from mnist_bp.compiler.cpu.ir_builder import F32, I32, I64, FunctionBuilder, Pointer, Value, Variable
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.cpu.sparsity import IndexListEmitter
from mnist_bp.compiler.geometry import TensorRole
from mnist_bp.compiler.views import compute_offsets


def create_direct_layout(kernel: Kernel) -> DirectLayout:
    attributes = kernel.spec.convolutions[0]
    return DirectLayout(attributes, get_host(), kernel.tile_rows, kernel.tile_vectors, kernel.sparse)


class DirectEmitter(ConvolutionEmitter):
    def __init__(self, kernel: Kernel, function: FunctionBuilder) -> None:
        super().__init__(kernel, function)
        self.memory = memory = create_direct_layout(kernel)
        self.images = Images(self.scratch + memory.images_offset, memory.images)
        self.delta_operand = self.attributes.arguments.index(TensorRole.OUTPUTS)
        self.delta_stride = self.layouts[self.delta_operand].row_stride
        (height, width), (y_stride, x_stride) = self.attributes.geometry.output_size, self.attributes.geometry.stride
        lines, columns = (height, y_stride * memory.images.line_stride), (width, x_stride * memory.images.pixel_stride)
        offsets = compute_offsets(((memory.group_size, memory.images.image_stride), lines, columns))
        #: For each pixel of a group's δ, the byte offset of its patch in `images`.
        self.patch_offsets = function.add_constant_table(offsets.astype(np.uint32).tobytes())

    def _prepare_scratch(self) -> None:
        self._clear(self.scratch, self.memory.lists_offset)
        if self.attributes.result is TensorRole.FILTERS:
            return
        function, filter_count = self.function, self.attributes.filter_count
        with (
            self._iterate_taps() as (tap, line, offset),
            function.for_range(0, filter_count) as filter_index,
            function.for_range(0, self.spec.shape[1], self.lanes) as channel,
        ):
            weights = self._get_pointer(1, tap * filter_count + filter_index, channel).load(self.floats)
            self._get_filter_element(filter_index, line, offset + channel * 4).store(weights)

    def _emit_images(self, start_image: Value, end_image: Value) -> None:
        with self.function.for_range(start_image, end_image) as image:
            self._clear(self.images.start, self.memory.images.image_stride)
            self._emit_blocks(image, 1, self._emit_image_gradient_block)
            self._emit_window_epilogue(self.images, image, 1)

    def _emit_filter_gradient(self, split: Value, start_image: Value, end_image: Value) -> None:
        memory, function, window = self.memory, self.function, self.attributes.image_window
        assert window
        self._clear(self.scratch, memory.images_offset)
        for group_size in dict.fromkeys((memory.group_size, 1)):  # whole groups, and then the other images
            groups_end = end_image - (end_image - start_image) % group_size
            with function.for_range(start_image, groups_end, group_size) as image:
                self._copy_images(0, image, group_size, self.images, window)
                self._emit_blocks(image, group_size, self._emit_filter_gradient_block)
            start_image = groups_end
        channel_count = self.attributes.geometry.channel_count
        with (
            self._iterate_taps() as (tap, line, offset),
            function.for_range(0, self.spec.shape[1], self.lanes) as first_filter,
            function.for_range(0, channel_count) as channel,
        ):
            first = self._get_filter_element(first_filter, line, offset + channel * 4)
            sums = self.zero.insert_lanes([(first + k * memory.filter_stride).load(F32) for k in range(self.lanes)])
            row = split * self.attributes.result_block_rows + tap * channel_count + channel
            self._emit_row_epilogue(row, first_filter, [[sums]])

    def _emit_blocks(self, image: Value, image_count: int, emit_block: Callable[[Pointer, Value, int], None]) -> None:
        """Call `emit_block` with each block's δ, its first pixel among these images, and its pixel count."""
        memory, pixel_count = self.memory, image_count * self.memory.pixel_count
        delta = self._get_pointer(self.delta_operand, image * memory.pixel_count, 0)
        block_count = ceil(pixel_count / memory.block_pixels)
        row_count = block_count * memory.filter_count if memory.is_filter_gradient else pixel_count
        self._start_prefetching(image, image_count, memory.panel_count * ceil(row_count / self.kernel.tile_rows))

        def emit_range(first: Value, count: int) -> None:
            emit_block(delta + first * self.delta_stride, first, count)

        self._emit_ranges(pixel_count, memory.block_pixels, emit_range)

    def _emit_ranges(self, total: int, size: int, emit_range: Callable[[Value, int], None]) -> None:
        """Call `emit_range` with the start and the length of each range of `size` indices, and of the remainder."""
        if total >= size:
            with self.function.for_range(0, total - total % size, size) as start:
                emit_range(start, size)
        if total % size:
            emit_range(self.function.constant(I64, total - total % size), total % size)

    def _emit_image_gradient_block(self, delta: Pointer, first_pixel: Value, pixel_count: int) -> None:
        memory, lists = self.memory, self._emit_index_lists(delta, pixel_count)

        def emit_tile(weights: Pointer, panel: Pointer, pixel: Value, height: int) -> None:
            totals = {index: Variable(self.zero) for index in product(range(height), range(self.kernel.tile_vectors))}
            with self._iterate_terms(lists, pixel, memory.filter_count) as k:
                factors, row = delta + pixel * self.delta_stride + k * 4, weights + k * memory.filter_stride
                self._emit_k_step(
                    totals, lambda r: factors + r * self.delta_stride, lambda v: row + v * self.vector_bytes
                )
            patches = [panel + self._load_patch_offset(first_pixel + pixel + r) for r in range(height)]
            for (r, v), total in totals.items():
                target = patches[r] + memory.get_vector_offset(v)
                target.store(target.load(self.floats) + total.get())

        with self._iterate_panels() as (weights, panel):
            self._emit_ranges(pixel_count, self.kernel.tile_rows, partial(emit_tile, weights, panel))

    def _emit_filter_gradient_block(self, delta: Pointer, first_pixel: Value, pixel_count: int) -> None:
        memory, lists, height = self.memory, self._emit_index_lists(delta, pixel_count), self.kernel.tile_rows
        with self._iterate_panels() as (sums, panel), self.function.for_range(0, memory.filter_count, height) as row:
            targets = {
                (r, v): sums + (row + r) * memory.filter_stride + v * self.vector_bytes
                for r, v in product(range(height), range(self.kernel.tile_vectors))
            }
            totals: Accumulators = {index: Variable(target.load(self.floats)) for index, target in targets.items()}
            with self._iterate_terms(lists, row, pixel_count) as k:
                factors = delta + row * 4 + k * self.delta_stride
                patch = panel + self._load_patch_offset(first_pixel + k)
                self._emit_k_step(totals, lambda r: factors + r * 4, lambda v: patch + memory.get_vector_offset(v))
            for index, target in targets.items():
                target.store(totals[index].get())

    def _emit_index_lists(self, delta: Pointer, pixel_count: int) -> IndexListEmitter | None:
        if not self.kernel.sparse:
            return None
        layout = self.memory.get_listed_operand(pixel_count, self.delta_stride)
        lists = IndexListEmitter(layout, 1, False, delta, self.scratch + self.memory.lists_offset)
        lists.emit_lists(*(self.function.constant(I64, row) for row in (0, layout.shape[0])))
        return lists

    @contextmanager
    def _iterate_terms(self, lists: IndexListEmitter | None, row: Value, k_size: int) -> Iterator[Value]:
        """Yield the k indices of a tile's sums. With `lists`, only those at which δ is not zero."""
        self._prefetch_chunk()
        with self.function.for_range(0, lists.load_length(row) if lists else k_size) as position:
            yield lists.load_k_index(row, position) if lists else position

    @contextmanager
    def _iterate_panels(self) -> Iterator[tuple[Pointer, Pointer]]:
        """Yield each panel's address among the filters and in the first patch.

        An element of an image is in a later panel of an earlier pixel's patch, so the last panel comes first.
        """
        memory = self.memory
        with self.function.for_range(0, memory.panel_count) as index:
            panel = memory.panel_count - 1 - index
            offset = panel // memory.panels_per_run * (memory.panel_lines * memory.images.line_stride)
            offset += panel % memory.panels_per_run * (memory.panel_run_vectors * self.vector_bytes)
            yield self.scratch + panel * memory.panel_stride, self.images.start + offset

    @contextmanager
    def _iterate_taps(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each offset in the kernel: its index, its line, and its byte offset in that line's run."""
        height, width = self.attributes.geometry.kernel_size
        with self.function.for_range(0, height) as line, self.function.for_range(0, width) as column:
            yield line * width + column, line, column * self.memory.images.pixel_stride

    def _get_filter_element(self, filter_index: Value, line: Value, offset: Value) -> Pointer:
        """Return the address among the filters of the element at `offset` bytes in a patch's `line`."""
        memory = self.memory
        panel_run_bytes = memory.panel_run_vectors * self.vector_bytes
        panel = line // memory.panel_lines * memory.panels_per_run + offset // panel_run_bytes
        row = self.scratch + panel * memory.panel_stride + filter_index * memory.filter_stride
        return row + line % memory.panel_lines * panel_run_bytes + offset % panel_run_bytes

    def _load_patch_offset(self, pixel: Value) -> Value:
        return (self.patch_offsets + pixel * 4).load(I32).convert("zext", I64)
