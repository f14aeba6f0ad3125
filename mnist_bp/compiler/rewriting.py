"""Graph rewrites that compute the same matmuls in another form. Each backend chooses which to apply."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from typing import NamedTuple

from mnist_bp.compiler.geometry import TensorRole, match_window
from mnist_bp.compiler.graph import Graph, MatmulAttributes, Node, Op
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.views import Axis, View, compute_offsets

_MAX_HORIZONTAL_MATMULS = 9  # a 3 x 3 pooling window


class FilterTaps(NamedTuple):
    """A convolution's BP2 as traced: a SCATTER_ADD of `gradient @ weight[tap]` for each offset (tap) in the kernel."""

    gradient: Node
    #: The first tap's block of the weights.
    weight: Node
    #: From tap to tap: how many rows of the result its term moves, and the offset of its block of the weights.
    shift_axis: Axis
    weight_axis: Axis


class RewrittenGraph(Graph):
    def __init__(self, original: Graph) -> None:
        super().__init__(original.buffers)
        #: By node of the original graph, for those that have been visited.
        self.replacements: dict[Node, Node] = {}


#: Takes the new graph, an old node and its rewritten arguments. Returns the replacement, or None to keep the node.
RewriteRule = Callable[[RewrittenGraph, Node, tuple[Node, ...]], Node | None]


def rewrite_graph(traced: TracedGraph, rule: RewriteRule) -> TracedGraph:
    graph = RewrittenGraph(traced.graph)
    replacements = graph.replacements
    for node in traced.find_live_nodes():
        args = tuple(replacements[arg] for arg in node.args)
        replacements[node] = rule(graph, node, args) or graph.clone_node(node, args)
    results, updates = (
        [(replacements[value], replacements[buffer]) for value, buffer in pairs]
        for pairs in (traced.results, traced.updates)
    )
    return replace(traced, graph=graph, results=results, updates=updates)


def find_consumers(traced: TracedGraph) -> dict[Node, list[Node]]:
    consumers = defaultdict[Node, list[Node]](list)
    for node in traced.find_live_nodes():
        for arg in node.args:
            consumers[arg].append(node)
    return consumers


def fuse_pooled_products(traced: TracedGraph) -> TracedGraph:
    """Split each product that is read only through a few row subsets, as in pooling, into one product per subset.

    These are fused horizontally into one fusion group, so the full product is never stored.
    """
    consumers, outputs = find_consumers(traced), {value for value, _ in traced.results + traced.updates}

    def is_pooled(x: Node) -> bool:
        views = [consumer.view for consumer in consumers[x] if consumer.op is Op.VIEW]
        return (
            1 < len(views) == len(consumers[x]) <= _MAX_HORIZONTAL_MATMULS
            and len({(view.rows, view.columns) for view in views}) == 1
            and sum(view.shape[0] for view in views) <= x.shape[0]
            and all(view.selects_whole_rows(x.shape) for view in views)
            and is_epilogue(x)
        )

    def is_epilogue(x: Node) -> bool:
        """Return whether `x` is a product, or combines an otherwise unused one with row vectors such as a bias."""
        matrices = [arg for arg in x.args if arg.shape[0] > 1]
        if x in outputs or x.is_product:
            return x not in outputs and x.matmul.is_standalone_sum
        is_pointwise = x.is_elementwise and x.op is not Op.GATHER and [arg.shape for arg in matrices] == [x.shape]
        return is_pointwise and len(consumers[matrices[0]]) == 1 and is_epilogue(matrices[0])

    def select_rows(graph: Graph, x: Node, view: View) -> Node:
        if not x.is_product:
            args = (select_rows(graph, arg, view) if arg.shape[0] > 1 else arg for arg in x.args)
            return graph.elementwise(x.op, *args)
        if x.convolution:
            return _select_convolution_rows(graph, x, view)
        a, b = x.args
        n_size, k_size = x.shape[1], a.shape[1]
        rows = [(size, stride // n_size * k_size) for size, stride in view.rows]
        a_rows = graph.view(a, View.create(view.offset // n_size * k_size, rows, [(k_size, 1)]))
        return graph.matmul(a_rows, b, replace(x.matmul, horizontal=True))

    def rewrite_node(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.VIEW or not is_pooled(node.base):
            return None
        # All subsets are created together, so that their matmuls are adjacent in topological order.
        return {consumer: select_rows(graph, args[0], consumer.view) for consumer in consumers[node.base]}[node]

    return rewrite_graph(traced, rewrite_node)


def _select_convolution_rows(graph: Graph, x: Node, view: View) -> Node:
    assert x.convolution
    geometry, is_forward = x.convolution.geometry, x.convolution.result is TensorRole.OUTPUTS
    window = match_window(view, geometry.batch_size, geometry.output_size, x.shape[1]) if is_forward else None
    if window is None:
        return graph.view(x, view)
    convolution, matmul = replace(x.convolution, result_window=window), MatmulAttributes(horizontal=True)
    return graph.add_node(x.op, x.args, view.shape, x.dtype, matmul=matmul, convolution=convolution)


def apply_split_k(graph: Graph, a: Node, b: Node, attributes: MatmulAttributes, split_count: int) -> Node | None:
    """Return a @ b as the sum of `split_count` partial products, or None if their layouts would differ."""
    split_size, remainder = divmod(a.shape[1], split_count)
    k_ranges = [range(k * split_size, (k + 1) * split_size) for k in range(split_count)]
    rows, columns = range(a.shape[0]), range(b.shape[1])
    views = [View.slice(a.shape, rows, k_range).compose(a.unscaled.view) for k_range in k_ranges]
    if remainder or len({view and view[1:] for view in views}) > 1 or None in views:
        return None
    operands = [(graph.slice(a, rows, k_range), graph.slice(b, k_range, columns)) for k_range in k_ranges]
    products = [graph.matmul(*pair, replace(attributes, split_k=True)) for pair in operands]
    # An identity view blocks epilogue fusion, so the partial products can run in parallel before their sum.
    unfused = [graph.add_node(Op.VIEW, (x,), x.shape, x.dtype, views=(View.identity(x.shape),)) for x in products]
    return reduce(partial(graph.elementwise, Op.ADD), unfused)


def match_filter_taps(node: Node) -> FilterTaps | None:
    if node.op is not Op.SCATTER_ADD or not all(x.op is Op.MATMUL and x.matmul.is_standalone_sum for x in node.args):
        return None
    channel_count, (gradient, weight) = node.shape[1], node.args[0].args
    weights = [term.args[1] for term in node.args]
    if not (
        all(term.args[0] is gradient and term.matmul == node.args[0].matmul for term in node.args)
        and all(x.base is weight.base and x.view[1:] == weight.view[1:] for x in weights)
        and all(view[1:] == node.views[0][1:] and view.selects_whole_rows(node.shape) for view in node.views)
        and any(a.overlaps(b, channel_count) for a, b in combinations(node.views, 2))
    ):
        return None
    axes = _factor_taps([view.offset // channel_count for view in node.views], [x.view.offset for x in weights])
    return FilterTaps(gradient, weight, *axes) if axes and min(stride for _, stride in axes[0]) > 0 else None


def _factor_taps(shifts: list[int], weight_offsets: list[int]) -> tuple[Axis, Axis] | None:
    """Express both offset lists as two-dimensional axes of one filter shape, or return None."""
    tap_count = len(shifts)
    for width in (width for width in range(2, tap_count + 1) if tap_count % width == 0):
        shift_axis, weight_axis = (
            ((tap_count // width, x[width] - x[0] if width < tap_count else 1), (width, x[1] - x[0]))
            for x in (shifts, weight_offsets)
        )
        pairs = (shift_axis, shifts), (weight_axis, weight_offsets)
        if all((compute_offsets(axis) + offsets[0]).tolist() == offsets for axis, offsets in pairs):
            return shift_axis, weight_axis
    return None
