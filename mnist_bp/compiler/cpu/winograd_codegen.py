"""Emit a CONVOLUTION kernel that uses Winograd's algorithm.

A thread takes a few images at a time, and their tiles in blocks that stay in its cache. It transforms a block's tiles,
runs one small matmul for each point of a transformed tile, and transforms the products back into scratch images. The
epilogue then reads its windows of those images.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from math import ceil, prod

from mnist_bp.compiler.cpu import winograd
from mnist_bp.compiler.cpu.convolution_codegen import ConvolutionEmitter, Images
from mnist_bp.compiler.cpu.ir_builder import FunctionBuilder, Pointer, Value, Variable
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, ImageLayout
from mnist_bp.compiler.cpu.vector_math import multiply_constant_matrix
from mnist_bp.compiler.cpu.winograd_layout import WinogradLayout
from mnist_bp.compiler.geometry import TensorRole, Window


class WinogradEmitter(ConvolutionEmitter):
    def __init__(self, kernel: Kernel, function: FunctionBuilder) -> None:
        super().__init__(kernel, function)
        self.memory = WinogradLayout(kernel)
        self.tiles, self.panel_bytes = self.scratch + self.memory.tiles_offset, kernel.tile_vectors * self.vector_bytes
        self.scratch_images = {
            tensor: Images(self.scratch + self.memory.image_offsets[tensor], layout)
            for tensor, layout in self.memory.images.items()
        }
        self.tiles_per_image, self.point_count = prod(self.memory.tile_counts), prod(self.memory.point_counts)

    def _prepare_scratch(self) -> None:
        for tensor in self.attributes.arguments:
            if tensor is TensorRole.FILTERS:
                self._transform_filters()
            elif self._needs_padding(tensor):
                self._clear_images(tensor)

    def _emit_images(self, start_image: Value, end_image: Value) -> None:
        """Emit the forward pass or BP2."""
        memory, source, result = self.memory, self.attributes.arguments[0], self.attributes.result
        with self._iterate_groups(start_image, end_image) as (first_image, image_count):
            images, transformed = self._read_images(source, first_image, image_count), self.tiles + memory.point_stride
            if result is TensorRole.IMAGES:  # its tiles overlap, and are added up
                self._clear_images(result)
            with self._iterate_blocks(image_count) as (first_tile, tile_count):
                self._transform_tiles(source, images, transformed, first_tile, tile_count)
                with self._iterate_matmul_tiles(tile_count) as (point_offset, column_offset, filters, tile):
                    offset = point_offset + tile * memory.tile_stride
                    self._emit_matmul_tile(
                        (transformed + offset, memory.tile_stride, 4),
                        (filters, self.panel_bytes),
                        (self.tiles + offset + column_offset, memory.tile_stride),
                        memory.filter_rows,
                    )
                self._restore_tiles(first_tile, tile_count)
            self._emit_window_epilogue(self.scratch_images[result], first_image, image_count)

    def _emit_filter_gradient(self, split: Value, start_image: Value, end_image: Value) -> None:
        memory = self.memory
        deltas = self.tiles + self.point_count * memory.point_stride
        self._clear(self.scratch, memory.tiles_offset)
        with self._iterate_groups(start_image, end_image) as (first_image, image_count):
            images = {x: self._read_images(x, first_image, image_count) for x in self.attributes.arguments}
            with self._iterate_blocks(image_count) as (first_tile, tile_count):
                for (tensor, source), target in zip(images.items(), (self.tiles, deltas), strict=True):
                    self._transform_tiles(tensor, source, target, first_tile, tile_count)
                with self._iterate_matmul_tiles(memory.filter_rows) as (point_offset, column_offset, sums, channel):
                    self._emit_matmul_tile(
                        (self.tiles + point_offset + channel * 4, 4, memory.tile_stride),
                        (deltas + point_offset + column_offset, memory.tile_stride),
                        (sums + channel * self.panel_bytes, self.panel_bytes),
                        tile_count,
                    )
        with self._iterate_filters() as (row, column, points):
            taps = self._transform_tile(
                TensorRole.FILTERS, True, lambda i, j: self._load_point(points, memory.filter_stride, i, j)
            )
            for i, j, value in taps:
                first_row = split * self.attributes.result_block_rows + self._get_tap_row(i, j)
                self._emit_row_epilogue(first_row + row, column, [[value]])

    @contextmanager
    def _iterate_groups(self, start_image: Value, end_image: Value) -> Iterator[tuple[Value, Value]]:
        """Yield each group's first image and image count."""
        with self.function.for_range(start_image, end_image, self.memory.group_size) as first:
            self._start_prefetching(first, self.memory.group_size, self._count_matmul_tiles())
            yield first, (end_image - first).intrinsic("smin", self.memory.group_size)

    @contextmanager
    def _iterate_blocks(self, image_count: Value) -> Iterator[tuple[Value, Value]]:
        """Yield each block's first tile in its group, and its tile count."""
        end = image_count * self.tiles_per_image
        with self.function.for_range(0, end, self.memory.block_tiles) as first:
            yield first, (end - first).intrinsic("smin", self.memory.block_tiles)

    @contextmanager
    def _iterate_matmul_tiles(self, row_count: Value | int) -> Iterator[tuple[Value, Value, Pointer, Value]]:
        """Yield the byte offsets of a point and a column panel among the tiles, that panel of filters, and a row."""
        memory, function = self.memory, self.function
        with (
            function.for_range(0, self.point_count) as point,
            function.for_range(0, memory.panel_count) as panel,
            function.for_range(0, row_count, self.kernel.tile_rows) as row,
        ):
            filters = self.scratch + point * memory.filter_stride + panel * memory.panel_stride
            yield point * memory.point_stride, panel * self.panel_bytes, filters, row

    @contextmanager
    def _iterate_filters(self) -> Iterator[tuple[Value, Value, Pointer]]:
        """Yield each row and vector's column of one tap, and their address in the first point of the filters."""
        function, width = self.function, self.kernel.tile_vectors * self.lanes
        with (
            function.for_range(0, self.memory.filter_rows) as row,
            function.for_range(0, self.spec.shape[1], self.lanes) as column,
        ):
            panel = self.scratch + column // width * self.memory.panel_stride
            yield row, column, panel + (row * width + column % width) * 4

    @contextmanager
    def _iterate_tiles(
        self, tensor: TensorRole, images: Images, transformed: Pointer, first_tile: Value, tile_count: Value
    ) -> Iterator[tuple[Images, Pointer]]:
        """Yield each vector of channels of each tile: in the top left pixel, and in the first point."""
        (tile_height, tile_width), column_count = self.memory.tile_size, self.memory.tile_counts[1]
        with self.function.for_range(0, tile_count) as tile:
            image, index = (first_tile + tile) // self.tiles_per_image, (first_tile + tile) % self.tiles_per_image
            pixel = images.get_pixel(image, index // column_count * tile_height, index % column_count * tile_width)
            with self.function.for_range(0, 4 * self.memory.channel_counts[tensor], self.vector_bytes) as offset:
                yield Images(pixel + offset, images.layout), transformed + tile * self.memory.tile_stride + offset

    def _count_matmul_tiles(self) -> int:
        """Return the number of matmul tiles for one group of images."""
        memory, height = self.memory, self.kernel.tile_rows
        group_tiles = memory.group_size * self.tiles_per_image
        if self.attributes.result_window:
            row_tiles = ceil(group_tiles / height)
        else:
            row_tiles = ceil(group_tiles / memory.block_tiles) * ceil(memory.filter_rows / height)
        return self.point_count * memory.panel_count * row_tiles

    def _get_window(self, tensor: TensorRole) -> Window:
        """Return where the pixels of an argument lie in its tiles."""
        window = self.attributes.image_window if tensor is TensorRole.IMAGES else None
        return window or Window.from_size(self.attributes.geometry.output_size)

    def _needs_padding(self, tensor: TensorRole) -> bool:
        return self._get_window(tensor) != Window.from_size(self.memory.images[tensor].size)

    def _read_images(self, tensor: TensorRole, first_image: Value, image_count: Value) -> Images:
        """Return a group's images. If their tiles extend beyond them, they are copied between zeros."""
        operand, window = self.attributes.arguments.index(tensor), self._get_window(tensor)
        if self._needs_padding(tensor):
            self._copy_images(operand, first_image, image_count, self.scratch_images[tensor], window)
            return self.scratch_images[tensor]
        layout = ImageLayout((len(window.rows), len(window.columns)), self.layouts[operand].row_stride)
        return Images(self._get_pointer(operand, first_image * window.pixel_count, 0), layout)

    def _clear_images(self, tensor: TensorRole) -> None:
        images = self.scratch_images[tensor]
        self._clear(images.start, self.memory.group_size * images.layout.image_stride)

    def _get_tap_row(self, i: int, j: int) -> int:
        return (i * self.attributes.geometry.kernel_size[1] + j) * self.memory.filter_rows

    def _get_point(self, first: Pointer, stride: int, i: int, j: int) -> Pointer:
        return first + (i * self.memory.point_counts[1] + j) * stride

    def _load_point(self, first: Pointer, stride: int, i: int, j: int) -> Value:
        return self._get_point(first, stride, i, j).load(self.floats)

    def _transform_filters(self) -> None:
        with self._iterate_filters() as (row, column, points):

            def load_tap(i: int, j: int) -> Value:
                return self._get_pointer(1, row + self._get_tap_row(i, j), column).load(self.floats)

            for i, j, value in self._transform_tile(TensorRole.FILTERS, False, load_tap):
                self._get_point(points, self.memory.filter_stride, i, j).store(value)

    def _transform_tiles(
        self, tensor: TensorRole, images: Images, transformed: Pointer, first_tile: Value, tile_count: Value
    ) -> None:
        with self._iterate_tiles(tensor, images, transformed, first_tile, tile_count) as (tile, points):
            values = self._transform_tile(tensor, False, lambda y, x: tile.get_pixel(0, y, x).load(self.floats))
            for i, j, value in values:
                self._get_point(points, self.memory.point_stride, i, j).store(value)

    def _restore_tiles(self, first_tile: Value, tile_count: Value) -> None:
        result, stride = self.attributes.result, self.memory.point_stride
        images = self.scratch_images[result]
        with self._iterate_tiles(result, images, self.tiles, first_tile, tile_count) as (tile, points):
            for y, x, value in self._transform_tile(result, True, lambda i, j: self._load_point(points, stride, i, j)):
                pixel = tile.get_pixel(0, y, x)
                pixel.store(value + pixel.load(self.floats) if result is TensorRole.IMAGES else value)

    def _transform_tile(
        self, tensor: TensorRole, is_transposed: bool, load: Callable[[int, int], Value]
    ) -> Iterator[tuple[int, int, Value]]:
        """Yield each row, column and value of V X Hᵀ, where V and H are the tensor's matrices or their transposes."""
        sizes = zip(self.memory.tile_size, self.attributes.geometry.kernel_size, strict=True)
        matrices = (winograd.get_transform(tensor, *pair) for pair in sizes)
        vertical, horizontal = (matrix.T if is_transposed else matrix for matrix in matrices)
        columns = [
            multiply_constant_matrix(vertical, [load(i, j) for i in range(vertical.shape[1])])
            for j in range(horizontal.shape[1])
        ]
        for i, row in enumerate(zip(*columns, strict=True)):
            for j, value in enumerate(multiply_constant_matrix(horizontal, list(row))):
                yield i, j, value

    def _emit_matmul_tile(
        self, lhs: tuple[Pointer, int, int], rhs: tuple[Pointer, int], result: tuple[Pointer, int], k_size: Value | int
    ) -> None:
        """Each operand is its address and its strides: by row and k, by k, and by row. BP4 adds to `result`."""
        height, width, accumulates = self.kernel.tile_rows, self.kernel.tile_vectors, not self.attributes.result_window
        targets = {
            (r, v): result[0] + (r * result[1] + v * self.vector_bytes) for r, v in product(range(height), range(width))
        }
        totals = {index: Variable(x.load(self.floats) if accumulates else self.zero) for index, x in targets.items()}
        for offset in range(0, height * result[1], CACHE_LINE_BYTES) if accumulates else ():
            (result[0] + (height * result[1] + offset)).prefetch()
        self._prefetch_chunk()
        with self.function.for_range(0, k_size) as k:
            a_pointer, b_pointer = lhs[0] + k * lhs[2], rhs[0] + k * rhs[1]
            self._emit_k_step(totals, lambda r: a_pointer + r * lhs[1], lambda v: b_pointer + v * self.vector_bytes)
        for index, target in targets.items():
            target.store(totals[index].get())
