"""Rewrite a traced graph's matmuls into the forms that the CPU kernels support."""

from dataclasses import replace
from math import prod

from mnist_bp.compiler.cpu.convolution_lowering import find_image_count, fuse_column_sums, rewrite_convolutions
from mnist_bp.compiler.cpu.memory import is_dense_batch, is_dense_block
from mnist_bp.compiler.cpu.packing import pack_operands
from mnist_bp.compiler.graph import BufferRole, Graph, MatmulAttributes, Node, Op
from mnist_bp.compiler.rewriting import apply_split_k, fuse_pooled_products, rewrite_graph
from mnist_bp.compiler.tracing import TracedGraph

# Split-K applies if k_size is this many times the longer output side, and the right operand has this many elements.
_MIN_K_RATIO, _MIN_RHS_ELEMENTS = 4, 1 << 15
_SPLIT_ELEMENTS, _MAX_SPLIT_COUNT = 1 << 16, 16  # a split of the right operand should fit a core's L2 cache
_MIN_TRANSPOSED_ROWS, _DENSITY_SAMPLE_ROWS = 4, 256


def lower_graph(traced: TracedGraph) -> TracedGraph:
    updated = {target.buffer_index for _, target in traced.updates}

    def rewrite_node(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op is not Op.MATMUL:
            return None
        (a, b), attributes = args, node.matmul
        if attributes.batch_count > 1:
            b = (
                b
                if is_dense_batch(b, attributes.batch_count) and not b.is_scaled_uint8
                else graph.elementwise(Op.COPY, b)
            )
            return graph.matmul(a, b, replace(attributes, bf16=False))
        if attributes.is_standalone_sum and _prefers_transpose(graph, a, b):
            return graph.transpose(lower_matmul(graph, graph.transpose(b), graph.transpose(a), attributes))
        return lower_matmul(graph, a, b, attributes)

    def lower_matmul(graph: Graph, a: Node, b: Node, attributes: MatmulAttributes) -> Node:
        packed = pack_operands(graph, a, b) if attributes.bf16 else None
        is_rhs_mutable = b.base.op is not Op.BUFFER or b.base.buffer_index in updated
        if packed:
            a, b = packed
        else:
            attributes = replace(attributes, bf16=False)
            b = graph.elementwise(Op.COPY, b) if b.is_scaled_uint8 or not is_dense_block(b) else b
        split_sum = _try_split_k(graph, a, b, attributes) if attributes.is_standalone_sum and is_rhs_mutable else None
        return split_sum or graph.matmul(a, b, attributes)

    image_count = find_image_count(traced)
    return rewrite_graph(
        fuse_column_sums(fuse_pooled_products(rewrite_convolutions(traced)), image_count), rewrite_node
    )


def _prefers_transpose(graph: Graph, a: Node, b: Node) -> bool:
    """Return whether `b` is better as a left operand, which may be any view and whose zeros can be skipped.

    This is BP4 for a row-major weight, of a convolution or of a first layer.
    """
    if a.shape[0] < _MIN_TRANSPOSED_ROWS or a.is_scaled_uint8 or not is_dense_block(a):
        return False
    if not is_dense_block(b.unscaled):
        return len(b.view.rows) > 1 and len(b.view.columns) > 1  # image patches
    data = b.unscaled.base
    data = data.args[0] if data.op is Op.INDEX_SELECT else data
    if data.op is not Op.BUFFER or b.shape[0] >= _MIN_K_RATIO * b.shape[1]:  # split-K would change the rounding
        return False
    role, tensor = graph.buffers[data.buffer_index]
    sample = tensor[:_DENSITY_SAMPLE_ROWS]
    return role in (BufferRole.INPUT, BufferRole.SOURCE) and bool(3 * sample.count_nonzero() < sample.numel())


def _try_split_k(graph: Graph, a: Node, b: Node, attributes: MatmulAttributes) -> Node | None:
    """Partition K among threads, so that each reads only the rows of `b` that it wrote. None if not worthwhile."""
    (rows, k_size), columns = a.shape, b.shape[1]
    if k_size < _MIN_K_RATIO * max(rows, columns) or prod(b.shape) < _MIN_RHS_ELEMENTS:
        return None
    ideal_count = k_size * max(columns, 16) / _SPLIT_ELEMENTS
    # An even count suits two threads. It must not depend on the thread count, because it changes the rounding.
    for count in sorted(range(2, _MAX_SPLIT_COUNT + 1), key=lambda count: (count % 2, abs(count - ideal_count))):
        if k_size % count == 0 and (total := apply_split_k(graph, a, b, attributes, count)):
            return total
    return None
