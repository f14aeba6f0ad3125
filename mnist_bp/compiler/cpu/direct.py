"""The tiles, scratch layout and cost of a convolution's BP2 or BP4 as direct sums, which can skip the zeros of δ.

Both multiply scalars of δ by vectors of a patch: BP2 adds Σ δ[pixel, filter] W[filter] to each pixel's patch, and BP4
adds Σ δ[pixel, filter] patch[pixel] to each filter's gradient. A tile has some pixels (BP2) or filters (BP4) as its
rows, and one panel of a patch's vectors as its columns.
"""

from collections.abc import Iterator
from itertools import product
from math import ceil, prod

from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, ImageLayout, round_up
from mnist_bp.compiler.cpu.processor import MISPREDICTION_CYCLES, VectorUnit
from mnist_bp.compiler.cpu.sparsity import MAX_K_SIZE, IndexListLayout, estimate_index_list_cycles
from mnist_bp.compiler.geometry import ConvolutionAttributes, TensorRole
from mnist_bp.compiler.kernel_spec import OperandLayout

_MAX_TILE_ROWS, _MAX_TILE_VECTORS = 8, 16
_SPARSE_SLOWDOWN = 1.5  # a tile of one row uses each loaded vector once, so no other FMA hides a cache miss
#: A block's δ and patches stay in a core's cache. Each block of BP4 reads and writes all the sums.
_MIN_BLOCK_PIXELS, _MAX_BLOCK_PIXELS = 48, 1000


class DirectLayout:
    """A patch has one run of adjacent values in each line of the kernel. A panel is part of a run, or whole runs."""

    def __init__(
        self, attributes: ConvolutionAttributes, unit: VectorUnit, tile_rows: int, tile_vectors: int, is_sparse: bool
    ) -> None:
        geometry, self.is_filter_gradient = attributes.geometry, attributes.result is TensorRole.FILTERS
        (kernel_height, kernel_width), channel_count = geometry.kernel_size, geometry.channel_count
        self.filter_count, self.vector_bytes, lanes = attributes.filter_count, 4 * unit.lanes, unit.lanes
        # BP2 needs aligned pixels: a load from parts of two recent stores stalls.
        padded_count = round_up(channel_count, lanes)
        is_padded = not self.is_filter_gradient or kernel_width * (padded_count - channel_count) < lanes
        self.images = ImageLayout(geometry.image_size, 4 * (padded_count if is_padded else channel_count))
        self.run_vectors = ceil(kernel_width * self.images.pixel_stride / self.vector_bytes)
        self.panel_lines = max(1, tile_vectors // self.run_vectors)
        self.panel_run_vectors = min(tile_vectors, self.run_vectors)
        self.panels_per_run = ceil(self.run_vectors / self.panel_run_vectors)
        self.panel_count = ceil(kernel_height / self.panel_lines) * self.panels_per_run

        #: The pixels of δ in one image, and the most that are processed together: some images, or part of one.
        self.pixel_count, target = prod(geometry.output_size), _MIN_BLOCK_PIXELS
        if is_sparse and self.is_filter_gradient:  # each index list ends in a misprediction, so they should be long
            cached_pixels = unit.core.l1_bytes * self.pixel_count // self.images.image_stride
            target = min(max(target, cached_pixels), _MAX_BLOCK_PIXELS)
        self.group_size = max(1, target // self.pixel_count) if self.is_filter_gradient else 1
        block_pixels = ceil(self.pixel_count / max(1, round(self.pixel_count / target)))
        self.block_pixels = round_up(block_pixels, tile_rows if block_pixels < self.pixel_count else 1)
        self.block_pixels *= self.group_size

        #: The weights (BP2) or the sums (BP4) are stored by panel, filter and vector.
        self.filter_stride = tile_vectors * self.vector_bytes
        self.panel_stride = (round_up(self.filter_count, lanes) + tile_rows) * self.filter_stride
        self.images_offset = round_up(self.panel_count * self.panel_stride, CACHE_LINE_BYTES)
        # The last panel may overhang the patch.
        overhang = self.panel_lines * self.images.line_stride + self.filter_stride
        self.lists_offset = self.images_offset + self.group_size * self.images.image_stride + overhang
        self.lists_offset = round_up(self.lists_offset, CACHE_LINE_BYTES)
        listed = self.get_listed_operand(self.block_pixels, row_stride=CACHE_LINE_BYTES)
        self.size = self.lists_offset + (IndexListLayout(listed, 1).size if is_sparse else 0)

    def get_listed_operand(self, pixel_count: int, row_stride: int) -> OperandLayout:
        """Return a block of δ as the left operand of the tiles."""
        if self.is_filter_gradient:
            return OperandLayout("float32", (self.filter_count, pixel_count), 4, row_stride, 0)
        return OperandLayout("float32", (pixel_count, self.filter_count), row_stride, 4, 0)

    def get_vector_offset(self, vector_index: int) -> int:
        """Return the byte offset in the images of one of a panel's vectors from the panel's first."""
        line, index = divmod(vector_index, self.panel_run_vectors)
        return line * self.images.line_stride + index * self.vector_bytes


def generate_tiles(
    attributes: ConvolutionAttributes, unit: VectorUnit, density: float | None
) -> Iterator[tuple[float, int, int, bool]]:
    """Yield the estimated cycles, tile_rows, tile_vectors and `sparse` of each kernel. `density` is that of δ."""
    run_vectors = DirectLayout(attributes, unit, 1, 1, False).run_vectors
    whole_runs = range(run_vectors, run_vectors * attributes.geometry.kernel_size[0] + 1, run_vectors)
    widths = [width for width in range(1, _MAX_TILE_VECTORS + 1) if width < run_vectors or width in whole_runs]
    for height, width in product(range(1, _MAX_TILE_ROWS + 1), widths):
        if unit.fits_registers(height, width):
            yield _estimate_cycles(attributes, unit, height, width, None), height, width, False
            if height == 1 and density is not None and attributes.filter_count < MAX_K_SIZE:
                yield _estimate_cycles(attributes, unit, height, width, density), height, width, True


def _estimate_cycles(
    attributes: ConvolutionAttributes, unit: VectorUnit, height: int, width: int, density: float | None
) -> float:
    layout, core = DirectLayout(attributes, unit, height, width, density is not None), unit.core
    block_pixels = layout.block_pixels
    row_count, k_size = layout.get_listed_operand(block_pixels, 0).shape
    is_aligned = layout.images.pixel_stride % layout.vector_bytes == 0
    load_count = height + width * (1 if is_aligned else 1 + layout.vector_bytes / CACHE_LINE_BYTES) + 1
    tile_cycles, list_cycles = k_size * core.estimate_k_step_cycles(height * width, load_count), 0.0
    if density is not None:
        tile_cycles = _SPARSE_SLOWDOWN * tile_cycles * density + MISPREDICTION_CYCLES
        list_cycles = 3 * estimate_index_list_cycles(k_size, 1)  # they wait for δ to arrive in the cache
    row_cycles = list_cycles + layout.panel_count * (tile_cycles + height * width + 5)
    return attributes.geometry.batch_size * layout.pixel_count / block_pixels * ceil(row_count / height) * row_cycles
