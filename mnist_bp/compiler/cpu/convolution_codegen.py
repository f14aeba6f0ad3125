"""What both algorithms of a CONVOLUTION kernel share: images in scratch memory, and the epilogue that reads them."""

from typing import NamedTuple

from mnist_bp.compiler.cpu.epilogue import EpilogueEmitter
from mnist_bp.compiler.cpu.ir_builder import F32, FunctionBuilder, Pointer, Value, Variable, vector
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, ImageLayout
from mnist_bp.compiler.geometry import TensorRole, Window

_MAX_PREFETCH_BYTES = 4096  # of each stream, in one matmul tile


class Images(NamedTuple):
    start: Pointer
    layout: ImageLayout

    def get_pixel(self, image: Value | int, y: Value | int, x: Value | int) -> Pointer:
        layout = self.layout
        return self.start + (image * layout.image_stride + y * layout.line_stride + x * layout.pixel_stride)


class ConvolutionEmitter(EpilogueEmitter):
    """A subclass emits `_prepare_scratch`, and `_emit_images` or `_emit_filter_gradient` for a range of the batch."""

    def __init__(self, kernel: Kernel, function: FunctionBuilder) -> None:
        super().__init__(kernel, function)
        self.attributes, self.zero = kernel.spec.convolutions[0], function.constant(self.floats, 0)
        #: The address and chunk size of each range that the current group prefetches, and the next chunk's index.
        self.prefetch_streams: list[tuple[Pointer, int]] = []
        self.chunk_index = Variable(self.start_row.coerce(0))

    def emit(self) -> None:
        attributes, function = self.attributes, self.function
        start, end = (row // attributes.result_block_rows for row in (self.start_row, self.end_row))
        with function.if_then(start < end):
            self._prepare_scratch()
            if attributes.result is not TensorRole.FILTERS:
                self._emit_images(start, end)
                return
            with function.for_range(start, end) as split:
                bounds = ((split + k) * attributes.geometry.batch_size // attributes.split_count for k in (0, 1))
                self._emit_filter_gradient(split, *bounds)

    def _prepare_scratch(self) -> None:
        raise NotImplementedError

    def _emit_images(self, start_image: Value, end_image: Value) -> None:
        raise NotImplementedError

    def _emit_filter_gradient(self, split: Value, start_image: Value, end_image: Value) -> None:
        raise NotImplementedError

    def _start_prefetching(self, first_image: Value, group_size: int, chunk_count: int) -> None:
        """Choose what a group of images prefetches: the rows of its epilogue, and the next group's arguments."""
        self.prefetch_streams = []
        self.chunk_index.set(first_image.coerce(0))
        for operand, layout in enumerate(self.layouts):
            tensor = self.attributes.arguments[operand] if operand < 2 else self.attributes.result
            if tensor is not TensorRole.FILTERS and not layout.rows and layout.is_large:
                row_count = layout.shape[0] // self.attributes.geometry.batch_size
                start = self._get_pointer(operand, (first_image + group_size * (operand < 2)) * row_count, 0)
                self.prefetch_streams.append((start, group_size * row_count * layout.row_stride // chunk_count + 1))

    def _prefetch_chunk(self) -> None:
        index = self.chunk_index.get()
        for start, chunk_size in self.prefetch_streams:
            for offset in range(0, min(chunk_size, _MAX_PREFETCH_BYTES), CACHE_LINE_BYTES):
                (start + index * chunk_size + offset).prefetch()
        self.chunk_index.set(index + 1)

    def _clear(self, start: Pointer, size: int) -> None:
        with self.function.for_range(0, size, self.vector_bytes) as offset:
            (start + offset).store(self.zero)

    def _copy_images(
        self, operand: int, first_image: Value, image_count: Value | int, target: Images, window: Window
    ) -> None:
        """Copy images of `operand` to `window` of `target`. The other pixels of `target` keep their values."""
        (rows, columns), function, source_stride = window, self.function, self.layouts[operand].row_stride
        size, pixel_count = target.layout.pixel_stride, len(columns)
        if source_stride == size and columns.step == 1:  # a line is contiguous on both sides
            size, pixel_count = size * pixel_count, 1
        with function.for_range(0, image_count) as image, function.for_range(0, len(rows)) as y:
            line = self._get_pointer(operand, ((first_image + image) * len(rows) + y) * len(columns), 0)
            with function.for_range(0, pixel_count) as x:
                pixel = target.get_pixel(image, y * rows.step + rows.start, x * columns.step + columns.start)
                self._copy_bytes(line + x * source_stride, pixel, size)

    def _copy_bytes(self, source: Pointer, target: Pointer, size: int) -> None:
        remainder = size % self.vector_bytes
        with self.function.for_range(0, size - remainder, self.vector_bytes) as offset:
            (target + offset).store((source + offset).load_in_order(self.floats))
        if remainder:
            (target + (size - remainder)).store((source + (size - remainder)).load(vector(F32, remainder // 4)))

    def _emit_window_epilogue(self, images: Images, first_image: Value, image_count: Value | int) -> None:
        pixel_count = self.attributes.result_block_rows
        windows = [each.result_window for each in self.spec.convolutions if each.result_window]
        first_row, function = first_image * pixel_count, self.function
        with self._iterate_segments(first_row, first_row + image_count * pixel_count) as (start, end):
            index, width = start - first_row, len(windows[0].columns)
            image, y, x = index // pixel_count, index % pixel_count // width, index % width
            with function.for_range(start, end) as row, function.for_range(0, self.spec.shape[1], self.lanes) as column:
                pixels = (
                    images.get_pixel(
                        image, y * rows.step + rows.start, (x + row - start) * columns.step + columns.start
                    )
                    for rows, columns in windows
                )
                self._emit_row_epilogue(row, column, [[(pixel + column * 4).load(self.floats) for pixel in pixels]])
