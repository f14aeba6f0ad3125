"""Winograd's minimal filtering F(m, r): m outputs of an r-tap filter in m + r − 1 multiplications instead of m r.

    outputs = Aᵀ [(G filter) ⊙ (Bᵀ inputs)]

Applied along both axes, a 4 x 4 tile of a 3 x 3 convolution takes 36 multiplications instead of 144. The formula is
linear in each tensor, so BP2 and BP4 use the same matrices: each transforms its two arguments, and applies the
transpose of the third matrix to their product. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import ceil, prod

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from mnist_bp.compiler.cpu.processor import AVX2
from mnist_bp.compiler.geometry import Geometry, TensorRole
from mnist_bp.compiler.views import Shape

#: The finite interpolation points, by m + r − 1. Points near ±1 keep the rounding error near that of a direct sum,
#: which more than six would not.
_POINTS = {
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.625, -0.625, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
}
_LANES, _FMA_PER_CYCLE, _TRANSFORM_CYCLES = AVX2.lanes, AVX2.core.fma_per_cycle, 3.5


@cache
def get_transform(tensor: TensorRole, tile_size: int, kernel_size: int) -> NDArray[np.float64]:
    """Return Bᵀ, A or G for one axis, by Toom-Cook interpolation. Its last row is the point at infinity."""
    points = np.array(_POINTS[tile_size + kernel_size - 1], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    if tensor is TensorRole.IMAGES:
        return np.array([*(np.append(polyfromroots(roots), 0) for roots in others), polyfromroots(points)])
    size = tile_size if tensor is TensorRole.OUTPUTS else kernel_size
    powers = np.vander(points, size, increasing=True)
    if tensor is TensorRole.FILTERS:
        powers /= np.prod(points[:, None] - others, axis=1, keepdims=True)
    return np.vstack([powers, np.eye(size)[-1]])


def count_tiles(geometry: Geometry, tile_size: Shape) -> Shape:
    """Return the tiles along each axis of one image. The last ones may overhang it."""
    return ceil(geometry.output_size[0] / tile_size[0]), ceil(geometry.output_size[1] / tile_size[1])


def count_points(geometry: Geometry, tile_size: Shape) -> Shape:
    """Return the size of a transformed tile."""
    return tile_size[0] + geometry.kernel_size[0] - 1, tile_size[1] + geometry.kernel_size[1] - 1


def estimate_cycles(geometry: Geometry, filter_count: int, tile_size: Shape) -> float:
    channel_vectors, filter_vectors = ceil(geometry.channel_count / _LANES), ceil(filter_count / _LANES)
    matmul_cycles = geometry.channel_count * filter_vectors / _FMA_PER_CYCLE
    tile_cycles = matmul_cycles + _TRANSFORM_CYCLES * (channel_vectors + filter_vectors)
    filter_cycles = _TRANSFORM_CYCLES * geometry.channel_count * filter_vectors
    tile_count = geometry.batch_size * prod(count_tiles(geometry, tile_size))
    return prod(count_points(geometry, tile_size)) * (tile_count * tile_cycles + filter_cycles)


def generate_tile_sizes(geometry: Geometry) -> Iterator[Shape]:
    """Yield each tile for which there are interpolation points. A strided convolution has none."""
    heights, widths = ([count - taps + 1 for count in _POINTS if count > taps] for taps in geometry.kernel_size)
    if geometry.stride == (1, 1):
        yield from product(heights, widths)
