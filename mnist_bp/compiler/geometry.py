"""The geometry of a convolution, and how it is recovered from the views of a traced graph.

A matrix of images has one row for each pixel, in (image, y, x) order, and one column for each channel.
"""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from mnist_bp.compiler.views import Shape, View, compute_offsets


class Window(NamedTuple):
    """The same grid of pixels in every image: a crop, or one offset of a pooling kernel."""

    rows: range
    columns: range

    @classmethod
    def from_size(cls, size: Shape) -> "Window":
        return cls(range(size[0]), range(size[1]))

    @property
    def pixel_count(self) -> int:
        return len(self.rows) * len(self.columns)


class Geometry(NamedTuple):
    batch_size: int
    image_size: Shape  # with the padding
    kernel_size: Shape
    channel_count: int
    stride: Shape = (1, 1)

    @property
    def output_size(self) -> Shape:
        height, width = ((self.image_size[k] - self.kernel_size[k]) // self.stride[k] + 1 for k in (0, 1))
        return height, width

    @property
    def patch_size(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1] * self.channel_count

    @property
    def patches(self) -> View:
        """The view of the images that has one row for each output pixel (im2col)."""
        (height, width), pixel_stride = self.image_size, self.channel_count
        strides = width * pixel_stride, pixel_stride
        steps = strides[0] * self.stride[0], strides[1] * self.stride[1]
        rows = (self.batch_size, height * strides[0]), *zip(self.output_size, steps, strict=True)
        return View.create(0, rows, [*zip(self.kernel_size, strides, strict=True), (pixel_stride, 1)])


class TensorRole(Enum):
    """The tensors of a convolution. The forward pass, BP2 and BP4 each compute one of them from the other two."""

    IMAGES = auto()
    OUTPUTS = auto()
    #: A matrix with one block of rows for each offset in the kernel.
    FILTERS = auto()


@dataclass(frozen=True)
class ConvolutionAttributes:
    #: The tensor that it computes. The arguments are the other two, in the order of `TensorRole`.
    result: TensorRole
    geometry: Geometry
    filter_count: int
    #: The output pixels of one Winograd tile, or None for direct sums, which compute only BP2 and BP4.
    tile_size: Shape | None
    #: Where the IMAGES argument lies in the padded images. All other pixels are zero.
    image_window: Window | None = None
    #: The pixels of a result other than FILTERS that are its rows.
    result_window: Window | None = None
    #: A FILTERS result has the sums over this many ranges of the batch, one below the other.
    split_count: int = 1

    @property
    def arguments(self) -> list[TensorRole]:
        return [tensor for tensor in TensorRole if tensor is not self.result]

    @property
    def result_block_rows(self) -> int:
        """The number of result rows for one image, or for one range of the batch."""
        return self.result_window.pixel_count if self.result_window else self.geometry.patch_size


def match_patches(view: View, shape: Shape) -> Geometry | None:
    """Return the geometry whose patches are `view` of a matrix of `shape`, or None.

    A row of that matrix is a pixel, or some whole lines of pixels, as the input of a network is.
    """
    if len(view.columns) != 2 or not view.rows or min(stride for _, stride in view.rows + view.columns) < 1:
        return None
    (kernel_height, line_length), (run_length, _) = view.columns
    channel_count = shape[1] if shape[1] % line_length else gcd(view.rows[-1][1], run_length, line_length)
    width, kernel_width = line_length // channel_count, run_length // channel_count
    line_count, remainder = divmod(prod(shape), line_length)
    if remainder or not width > kernel_width > 1:
        return None
    kernel_size = kernel_height, kernel_width
    for batch_size, *stride in product((view.rows[0][0], 1), *(range(1, size + 1) for size in kernel_size)):
        image_size = line_count // batch_size, width
        geometry = Geometry(batch_size, image_size, kernel_size, channel_count, (stride[0], stride[1]))
        if line_count % batch_size == 0 and geometry.patches == view:
            return geometry
    return None


def match_window(view: View, batch_size: int, image_size: Shape, channel_count: int) -> Window | None:
    """Return the window of each image that `view` selects, with all its channels, or None."""
    pixel_count, width = image_size[0] * image_size[1], image_size[1]
    if view.shape[0] % batch_size or not view.selects_whole_rows((batch_size * pixel_count, channel_count)):
        return None
    pixels = ((view.offset + compute_offsets(view.rows)) // channel_count).reshape(batch_size, -1)
    rows, columns = (_fit_range(np.unique(coordinates).tolist()) for coordinates in divmod(pixels[0], width))
    expected = np.add.outer(np.arange(batch_size) * pixel_count, np.add.outer(np.multiply(rows, width), columns))
    return Window(rows, columns) if np.array_equal(pixels, expected.reshape(batch_size, -1)) else None


def _fit_range(values: list[int]) -> range:
    return range(values[0], values[-1] + 1, values[1] - values[0] if len(values) > 1 else 1)
