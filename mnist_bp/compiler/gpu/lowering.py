"""Rewrite a traced graph into the forms that suit a GPU."""

from typing import NamedTuple

from mnist_bp.compiler.graph import Graph, Node, Op
from mnist_bp.compiler.rewriting import RewrittenGraph, match_filter_taps, rewrite_graph
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.views import Shape, View


class _TransposedConvolution(NamedTuple):
    """A SCATTER_ADD of `gradient @ weight[tap]` for each filter tap, restated as one matmul.

    Output row p is the sum over taps of padded[p + max_shift - shift[tap]] @ weight[tap], where `padded` holds each
    row of `gradient` at its output row plus max_shift, and zeros elsewhere.
    """

    gradient: Node
    padded_shape: Shape
    gradient_view: View  # of `padded`
    patches_view: View  # of `padded`
    weight: Node
    weight_view: View


def lower_graph(traced: TracedGraph) -> TracedGraph:
    """Replace each overlapping SCATTER_ADD of matmuls, which needs one launch per filter tap, with one matmul."""
    convolutions = {node: match for node in traced.find_live_nodes() if (match := _match_convolution(node))}
    by_gradient = {match.gradient: match for match in convolutions.values()}
    padded_nodes: dict[Node, Node] = {}

    def rewrite_node(graph: RewrittenGraph, node: Node, args: tuple[Node, ...]) -> Node:
        if (match := convolutions.get(node)) and match is by_gradient[match.gradient]:
            patches = _add_view(graph, padded_nodes[match.gradient], match.patches_view)
            weight = _add_view(graph, graph.replacements[match.weight], match.weight_view)
            result = graph.matmul(patches, weight, args[0].matmul)
        else:
            result = graph.clone_node(node, args)
        if match := by_gradient.get(node):
            # The gradient is stored only in its padded layout, from which its other consumers read it too.
            padded_nodes[node] = _pad_gradient(graph, result, match)
            result = _add_view(graph, padded_nodes[node], match.gradient_view)
        return result

    return rewrite_graph(traced, rewrite_node) if convolutions else traced


def _add_view(graph: Graph, x: Node, view: View) -> Node:
    return graph.view(x, view) if x.op is Op.VIEW else graph.add_node(Op.VIEW, (x,), view.shape, x.dtype, views=(view,))


def _pad_gradient(graph: Graph, gradient: Node, match: _TransposedConvolution) -> Node:
    if gradient.op is Op.SCATTER_ADD:
        views = [composed for view in gradient.views if (composed := view.compose(match.gradient_view))]
        if len(views) == len(gradient.views):
            return graph.scatter_add(match.padded_shape, zip(gradient.args, views, strict=True))
    return graph.scatter_add(match.padded_shape, [(gradient, match.gradient_view)])


def _match_convolution(node: Node) -> _TransposedConvolution | None:
    taps = match_filter_taps(node)
    if taps is None or taps.weight.base.op is not Op.BUFFER:
        return None
    (row_count, channel_count), (gradient, weight, shift_axis, weight_axis) = node.shape, taps
    width, max_shift = gradient.shape[1], node.views[-1].offset // channel_count
    gradient_rows = [(size, stride // channel_count * width) for size, stride in node.views[0].rows]
    # The taps run in reverse order, so that only the small weight matrix has negative strides.
    patch_columns = [*((size, stride * width) for size, stride in shift_axis), (width, 1)]
    weight_rows = [*((size, -stride) for size, stride in weight_axis), *weight.view.rows]
    return _TransposedConvolution(
        gradient,
        (row_count + max_shift, width),
        View.create(max_shift * width, gradient_rows, [(width, 1)]),
        View.create(0, [(row_count, width)], patch_columns),
        weight.base,
        View.create(node.args[-1].args[1].view.offset, weight_rows, weight.view.columns),
    )
