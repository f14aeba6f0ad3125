"""The layout of a Winograd kernel's scratch memory, which also fixes how many tiles it processes at a time."""

from math import ceil, prod

from mnist_bp.compiler.cpu import winograd
from mnist_bp.compiler.cpu.kernels import Kernel
from mnist_bp.compiler.cpu.memory import CACHE_LINE_BYTES, ImageLayout, round_up
from mnist_bp.compiler.cpu.processor import get_host
from mnist_bp.compiler.geometry import TensorRole

#: A block has at least this many tiles. It reads all transformed filters once, and in BP4 also writes them.
_BLOCK_TILES, _FILTER_GRADIENT_BLOCK_TILES = 18, 32


class WinogradLayout:
    """The sizes and byte offsets of what a Winograd kernel keeps in a thread's scratch memory."""

    def __init__(self, kernel: Kernel) -> None:
        attributes, lanes = kernel.spec.convolutions[0], get_host().lanes
        geometry, tile_size = attributes.geometry, attributes.tile_size
        assert tile_size
        self.tile_size = tile_size
        is_filter_gradient = attributes.result is TensorRole.FILTERS
        self.tile_counts = winograd.count_tiles(geometry, tile_size)
        self.point_counts = winograd.count_points(geometry, tile_size)
        min_tile_count = _FILTER_GRADIENT_BLOCK_TILES if is_filter_gradient else _BLOCK_TILES
        #: The images that are processed together, and the tiles of one block of them.
        self.group_size = ceil(min_tile_count / prod(self.tile_counts))
        group_tiles = self.group_size * prod(self.tile_counts)
        self.block_tiles = ceil(group_tiles / (group_tiles // min_tile_count))
        self.block_tiles = round_up(self.block_tiles, 1 if is_filter_gradient else kernel.tile_rows)

        panel_bytes = 4 * lanes * kernel.tile_vectors
        self.channel_counts = {TensorRole.IMAGES: geometry.channel_count, TensorRole.OUTPUTS: attributes.filter_count}
        #: Transformed filters are stored by point, column panel and row. A row is a channel of the first argument.
        self.filter_rows = self.channel_counts[attributes.arguments[0]]
        self.panel_count = ceil(4 * kernel.spec.shape[1] / panel_bytes)
        self.panel_stride = round_up(self.filter_rows, kernel.tile_rows if is_filter_gradient else 1) * panel_bytes
        self.filter_stride = _pad_stride(self.panel_count * self.panel_stride)
        #: Transformed tiles are stored by point, tile and channel.
        row_bytes = max(self.panel_count * panel_bytes, 4 * round_up(self.filter_rows, lanes))
        self.tile_stride = row_bytes if row_bytes <= 2 * CACHE_LINE_BYTES else _pad_stride(row_bytes)
        self.point_stride = _pad_stride(self.block_tiles * self.tile_stride)

        output_size = self.tile_counts[0] * tile_size[0], self.tile_counts[1] * tile_size[1]
        image_size = output_size[0] + geometry.kernel_size[0] - 1, output_size[1] + geometry.kernel_size[1] - 1
        self.images = {
            tensor: ImageLayout(size, 4 * round_up(self.channel_counts[tensor], lanes))
            for tensor, size in ((TensorRole.IMAGES, image_size), (TensorRole.OUTPUTS, output_size))
        }
        point_count = prod(self.point_counts)
        self.tiles_offset = point_count * self.filter_stride
        # Each point's products overwrite the previous point's tiles, which are in the cache. BP4 has two sets of tiles.
        self.size = self.tiles_offset + (point_count * (1 + is_filter_gradient) + 1) * self.point_stride
        self.image_offsets = {}
        for tensor, layout in self.images.items():
            self.image_offsets[tensor] = self.size
            self.size += round_up(self.group_size * layout.image_stride, CACHE_LINE_BYTES)


def _pad_stride(size: int) -> int:
    """Round `size` up to an odd number of cache lines, which avoids cache set conflicts."""
    return (ceil(size / CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
