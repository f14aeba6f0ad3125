"""Rewrites for convolutional networks: convolution kernels, and column sums in their producer's epilogue."""

from dataclasses import replace
from functools import partial, reduce
from math import prod

import torch

from mnist_bp.compiler.cpu.convolution_planning import choose_gradient_algorithm, choose_split_count, choose_tile_size
from mnist_bp.compiler.geometry import ConvolutionAttributes, Geometry, TensorRole, Window, match_patches, match_window
from mnist_bp.compiler.graph import BufferRole, Graph, MatmulAttributes, Node, Op
from mnist_bp.compiler.rewriting import RewrittenGraph, find_consumers, match_filter_taps, rewrite_graph
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.views import View


def rewrite_convolutions(traced: TracedGraph) -> TracedGraph:
    """Replace the matmuls of each convolution with CONVOLUTION nodes, where those are faster."""
    consumers = find_consumers(traced)

    def rewrite_node(graph: RewrittenGraph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is Op.MATMUL and node.matmul.is_standalone_sum:
            return _rewrite_matmul(graph, args[0], args[1], node.matmul)
        if node.op is Op.SCATTER_ADD:
            return _rewrite_image_gradient(graph, node)
        if node.op is Op.VIEW and args[0].convolution and len(consumers[node.base]) == 1:
            return _crop_image_gradient(graph, args[0], node.view)
        return None

    return rewrite_graph(traced, rewrite_node)


def _rewrite_matmul(graph: Graph, a: Node, b: Node, matmul: MatmulAttributes) -> Node | None:
    """Rewrite the forward pass, patches @ filters, or BP4, patchesᵀ @ δ or its transpose."""
    if geometry := match_patches(a.view, a.base.shape):
        return _rewrite_forward_pass(graph, geometry, a.base, b, matmul)
    if geometry := match_patches(a.view.T, a.base.shape):
        return _rewrite_filter_gradient(graph, geometry, a.base, b, matmul)
    if geometry := match_patches(b.view, b.base.shape):
        gradient = _rewrite_filter_gradient(graph, geometry, b.base, graph.transpose(a), matmul)
        return gradient and graph.transpose(gradient)
    return None


def _rewrite_forward_pass(
    graph: Graph, geometry: Geometry, padded: Node, filters: Node, matmul: MatmulAttributes
) -> Node | None:
    if not (tile_size := choose_tile_size(geometry, filters.shape[1], matmul)):
        return None
    images, window = _remove_padding(graph, padded, geometry)
    result_window = Window.from_size(geometry.output_size)
    attributes = ConvolutionAttributes(TensorRole.OUTPUTS, geometry, filters.shape[1], tile_size, window, result_window)
    return graph.convolution(images, _to_row_major(graph, filters), attributes)


def _rewrite_filter_gradient(
    graph: Graph, geometry: Geometry, padded: Node, delta: Node, matmul: MatmulAttributes
) -> Node | None:
    if not (attributes := choose_gradient_algorithm(TensorRole.FILTERS, geometry, delta, matmul)):
        return None
    if choose_tile_size(geometry, delta.shape[1], matmul):
        images, window = _remove_padding(graph, padded, geometry)
    else:  # the forward pass has stored the padded images
        images = _view_pixels(graph, _to_row_major(graph, padded), geometry)
        window = Window.from_size(geometry.image_size)
    attributes = replace(attributes, image_window=window, split_count=choose_split_count(attributes))
    sums = graph.convolution(images, _to_row_major(graph, delta), attributes)
    starts, columns = range(0, sums.shape[0], geometry.patch_size), range(sums.shape[1])
    splits = (graph.slice(sums, range(start, start + geometry.patch_size), columns) for start in starts)
    return reduce(partial(graph.elementwise, Op.ADD), splits)


def _view_pixels(graph: Graph, images: Node, geometry: Geometry) -> Node:
    """Return `images` with one row for each pixel."""
    return graph.view(images, View.identity((prod(images.shape) // geometry.channel_count, geometry.channel_count)))


def _remove_padding(graph: Graph, padded: Node, geometry: Geometry) -> tuple[Node, Window]:
    """Return the images inside the zeros of `padded`, and their window."""
    is_padded = padded.op is Op.SCATTER_ADD and len(padded.args) == 1
    batch_size, image_size, _, channel_count, _ = geometry
    window = match_window(padded.views[0], batch_size, image_size, channel_count) if is_padded else None
    images = _view_pixels(graph, padded.args[0] if window else padded, geometry)
    return _to_row_major(graph, images), window or Window.from_size(image_size)


def _rewrite_image_gradient(graph: RewrittenGraph, node: Node) -> Node | None:
    """Rewrite BP2, whose terms are added to the pixels of each patch."""
    if not (taps := match_filter_taps(node)):
        return None
    channel_count, first = node.shape[1], node.views[0]
    patch_columns = [*((size, shift * channel_count) for size, shift in taps.shift_axis), (channel_count, 1)]
    geometry = match_patches(View.create(first.offset, first.rows, patch_columns), node.shape)
    if not geometry or geometry.channel_count != channel_count:
        return None
    if not (attributes := choose_gradient_algorithm(TensorRole.IMAGES, geometry, taps.gradient, node.args[0].matmul)):
        return None
    offset, rows, columns = taps.weight.view
    filters = graph.view(graph.replacements[taps.weight.base], View.create(offset, [*taps.weight_axis, *rows], columns))
    arguments = (_to_row_major(graph, x) for x in (graph.replacements[taps.gradient], filters))
    attributes = replace(attributes, result_window=Window.from_size(attributes.geometry.image_size))
    return graph.convolution(next(arguments), next(arguments), attributes)


def _crop_image_gradient(graph: Graph, x: Node, view: View) -> Node | None:
    """Return BP2 without the error of the padding, so that the next operations can be its epilogue."""
    assert x.convolution
    batch_size, image_size, _, channel_count, _ = x.convolution.geometry
    if x.convolution.result is not TensorRole.IMAGES or x.convolution.result_window != Window.from_size(image_size):
        return None
    window = match_window(view, batch_size, image_size, channel_count)
    return window and graph.convolution(x.args[0], x.args[1], replace(x.convolution, result_window=window))


def _to_row_major(graph: Graph, x: Node) -> Node:
    if x.dtype == "float32" and x.op is not Op.VIEW and not x.is_scaled_uint8:
        return x
    return graph.add_node(Op.TO_FLOAT, (x,), x.shape, "float32")


def find_image_count(traced: TracedGraph) -> int:
    """Return the batch size of the graph's convolutions, or 0 if it has none."""
    views = (node.args[0].view for node in traced.find_live_nodes() if node.op is Op.MATMUL)
    return next((view.rows[0][0] for view in views if len(view.rows) == 3 and len(view.columns) > 1), 0)


def fuse_column_sums(traced: TracedGraph, image_count: int) -> TracedGraph:
    """Sum each image's rows in the kernel that computes them, and then those sums. No term is stored or read again.

    These are the sums of batch normalisation and of BP3.
    """

    def is_ones(graph: Graph, x: Node) -> bool:
        buffer = graph.buffers[x.buffer_index] if x.op is Op.BUFFER and x.shape[0] == 1 else None
        return buffer is not None and buffer.role is BufferRole.CONSTANT and bool((buffer.tensor == 1).all())

    def rewrite_node(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.MATMUL or not node.matmul.is_standalone_sum:
            return None
        (ones, x), (row_count, column_count) = args, args[1].shape
        if row_count % image_count or row_count == image_count or not (x.is_elementwise or x.is_product):
            return None
        if not is_ones(graph, ones) or x.unbroadcast is not x:
            return None
        view = View.create(0, [(image_count, column_count), (row_count // image_count, 0)], [(column_count, 1)])
        image_sums = graph.scatter_add((image_count, column_count), [(x, view)])
        return graph.matmul(graph.constant_matrix(torch.ones(1, image_count)), image_sums)

    return rewrite_graph(traced, rewrite_node) if image_count > 1 else traced
