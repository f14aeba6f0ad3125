"""Choose each convolution's algorithm. That changes the rounding, so it depends on the graph and not on the data."""

from dataclasses import replace
from math import ceil, inf, prod

from mnist_bp.compiler.cpu import direct, winograd
from mnist_bp.compiler.cpu.processor import AVX2, get_host
from mnist_bp.compiler.geometry import ConvolutionAttributes, Geometry, TensorRole
from mnist_bp.compiler.graph import MatmulAttributes, Node, Op
from mnist_bp.compiler.views import Shape

_BF16_SPEEDUP = 1.5  # of the traced matmuls, packing included
_MIN_WINOGRAD_SPEEDUP = 1.15
#: Measured cycles divided by ideal ones, for BP2 and BP4. As traced matmuls, they read δ or the images many times.
_WINOGRAD_SLOWDOWN, _MATMUL_SLOWDOWN = 1.3, 1.6
# BP4's ranges of the batch must not depend on the thread count, because they change the rounding.
_MIN_TILES_PER_SPLIT, _MIN_PIXELS_PER_SPLIT, _SPLIT_COUNTS = 128, 2048, (2, 4, 8, 16)


def choose_tile_size(geometry: Geometry, filter_count: int, matmul: MatmulAttributes) -> Shape | None:
    """Return the fastest Winograd tile, or None if the traced matmul is about as fast."""
    sizes = winograd.generate_tile_sizes(geometry)
    cycles, size = min(((winograd.estimate_cycles(geometry, filter_count, x), x) for x in sizes), default=(inf, None))
    return size if _MIN_WINOGRAD_SPEEDUP * cycles < _estimate_matmul_cycles(geometry, filter_count, matmul) else None


def _estimate_matmul_cycles(geometry: Geometry, filter_count: int, matmul: MatmulAttributes) -> float:
    cycles = prod(geometry.patches.shape) * ceil(filter_count / AVX2.lanes) / AVX2.core.fma_per_cycle
    return cycles / _BF16_SPEEDUP if matmul.bf16 and get_host().bf16 else cycles


def choose_gradient_algorithm(
    result: TensorRole, geometry: Geometry, delta: Node, matmul: MatmulAttributes
) -> ConvolutionAttributes | None:
    """Return the attributes of Winograd's algorithm or of direct sums, or None if the traced matmuls are faster."""
    attributes, filter_count = ConvolutionAttributes(result, geometry, delta.shape[1], None), delta.shape[1]
    direct_cycles, *_ = min(direct.generate_tiles(attributes, AVX2, _estimate_density(delta)))
    if tile_size := choose_tile_size(geometry, filter_count, matmul):
        is_faster = _WINOGRAD_SLOWDOWN * winograd.estimate_cycles(geometry, filter_count, tile_size) < direct_cycles
        return replace(attributes, tile_size=tile_size) if is_faster else attributes
    if result is TensorRole.IMAGES:  # its matmuls sum over the filters, and have a column for each channel
        geometry, filter_count = geometry._replace(channel_count=filter_count), geometry.channel_count
    matmul_cycles = _MATMUL_SLOWDOWN * _estimate_matmul_cycles(geometry, filter_count, matmul)
    return attributes if direct_cycles < matmul_cycles else None


def _estimate_density(x: Node, equal_fraction: float = 1) -> float:
    """Return the expected fraction of `x` that is not zero, from the masks of pooling and ReLU that multiply it.

    A pooling window of n elements has n terms. Each has a mask `argmax == offset`, which `equal_fraction` of them pass.
    """
    if x.op is Op.SCATTER_ADD:
        counts = (_estimate_density(term, 1 / len(x.args)) * prod(term.shape) for term in x.args)
        return min(1, sum(counts) / prod(x.shape))
    if x.op in (Op.MUL, Op.TO_FLOAT, Op.COPY, Op.VIEW):
        return prod(_estimate_density(arg, equal_fraction) for arg in x.args)
    return {Op.EQ: equal_fraction, Op.GT: 0.5}.get(x.op, 1)


def choose_split_count(attributes: ConvolutionAttributes) -> int:
    geometry, tile_size = attributes.geometry, attributes.tile_size
    if tile_size:
        max_count = geometry.batch_size * prod(winograd.count_tiles(geometry, tile_size)) // _MIN_TILES_PER_SPLIT
    else:
        max_count = geometry.batch_size * prod(geometry.output_size) // _MIN_PIXELS_PER_SPLIT
    max_count = min(geometry.batch_size, max(_SPLIT_COUNTS[0], max_count))
    return max((count for count in _SPLIT_COUNTS if count <= max_count), default=1)
