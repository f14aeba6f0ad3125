"""Partition a graph into fusion groups. Element-wise operations become the epilogue of the matmul that they follow.

This one rule fuses a bias and an activation into the forward matmul, and an optimizer update into the gradient's.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, takewhile
from math import prod

from mnist_bp.compiler.graph import Node, Op, find_ancestors
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.views import Shape

_ANCHOR_OPS = (Op.MATMUL, Op.CONVOLUTION, Op.INDEX_SELECT, Op.INDEX_ADD)


@dataclass(eq=False)
class FusionGroup:
    shape: Shape
    #: The product whose result the epilogue consumes, or an INDEX_SELECT or INDEX_ADD, which has no epilogue.
    anchor: Node | None = None
    #: Further products that differ from the anchor only in the offset of the left operand, or of a result window.
    horizontal_matmuls: list[Node] = field(default_factory=list)
    #: The nodes that only this group computes.
    nodes: list[Node] = field(default_factory=list)
    #: Pairs of a value and the buffer or view that it is stored to.
    stores: list[tuple[Node, Node]] = field(default_factory=list)
    #: Pairs of a value and the view that it is added to.
    accumulations: list[tuple[Node, Node]] = field(default_factory=list)


class Schedule:
    """The ordered fusion groups that store a traced graph's results and update its state, and their temporaries."""

    def __init__(self, traced: TracedGraph) -> None:
        self.graph = traced.graph
        self.groups: list[FusionGroup] = []
        #: The nodes for which the backend must allocate zero-initialised memory.
        self.temporaries: list[Node] = []
        self._producers: dict[Node, FusionGroup] = {}
        self._output_buffers: dict[Node, Node] = {}
        results, updates = ([self._bind_output(*pair) for pair in pairs] for pairs in (traced.results, traced.updates))
        nodes = dict.fromkeys(find_ancestors(results) + find_ancestors(updates))
        nodes = _find_buffer_scalars(nodes) | nodes
        materialized = {*self._output_buffers, *_find_horizontal_outputs(nodes), *_find_costly_shared_nodes(nodes)}
        materialized.update(required for node in nodes for required in _find_materialized_nodes(node))
        for node in nodes:
            if node in materialized and node.op is not Op.BUFFER:
                self._schedule_node(node)
        readers = defaultdict[Node, list[tuple[FusionGroup, bool]]](list)
        for group in self.groups:
            for read, is_pointwise in self.find_reads(group):
                readers[read.base].append((group, is_pointwise))
        for value, target in list(self._output_buffers.items()):
            self._schedule_store(value, target, readers[target])
        self._add_temporaries()

    def get_storage(self, node: Node) -> Node:
        """Return the BUFFER node or the temporary that holds `node.base`."""
        return self._output_buffers.get(node.base, node.base)

    def is_loaded(self, node: Node, group: FusionGroup | None) -> bool:
        """Return whether `group` loads `node` from memory instead of computing it."""
        if node.op in (Op.BUFFER, Op.SCATTER_ADD, Op.VIEW):
            return True
        return node in self._producers and self._producers[node] is not group

    def find_reads(self, group: FusionGroup) -> Iterator[tuple[Node, bool]]:
        """Yield each node that `group` loads, and whether the load is pointwise (at the output's own index)."""
        if group.anchor:
            yield from ((arg.unscaled, False) for arg in group.anchor.args)
        yield from self._find_loads([*group.nodes, *(value for value, _ in group.stores + group.accumulations)], group)

    def find_views(self) -> list[Node]:
        """Return every VIEW node that a group reads or writes."""
        read = [node for group in self.groups for node, _ in self.find_reads(group)]
        written = [target for group in self.groups for _, target in group.stores + group.accumulations]
        horizontal = [matmul.args[0] for group in self.groups for matmul in group.horizontal_matmuls]
        return [node for node in read + written + horizontal if node.op is Op.VIEW]

    def plan_buffer_reuse(self, min_element_count: int, is_reusable: Callable[[Node], bool]) -> dict[Node, Node]:
        """Map each temporary to the one whose memory it uses: a dead one of equal shape and dtype, or itself.

        Only temporaries of at least `min_element_count` elements that satisfy `is_reusable` share memory.
        """
        last_use = {node.base: k for k, group in enumerate(self.groups) for node, _ in self.find_reads(group)}
        owners = {node: node for node in self.temporaries}
        large = [node for node in owners if prod(node.shape) >= min_element_count]
        # A SCATTER_ADD depends on its zero-initialised memory.
        reusable = [node for node in large if node.op is not Op.SCATTER_ADD and is_reusable(node)]
        live_until: dict[Node, int] = {}
        for node in sorted(reusable, key=lambda node: self.groups.index(self._producers[node])):
            defined_at = self.groups.index(self._producers[node])
            compatible = (owner for owner in live_until if (owner.shape, owner.dtype) == (node.shape, node.dtype))
            dead = [owner for owner in compatible if live_until[owner] < defined_at]
            owners[node] = max(dead, key=live_until.__getitem__, default=node)
            live_until[owners[node]] = last_use[node]
        return owners

    def _find_loads(self, nodes: list[Node], group: FusionGroup | None) -> Iterator[tuple[Node, bool]]:
        visited, pending = set(), list(nodes)
        while pending:
            node = pending.pop()
            if node in visited:
                continue
            visited.add(node)
            if self.is_loaded(node, group):
                yield node, node.op not in (Op.VIEW, Op.SCATTER_ADD)
            elif node.op is Op.GATHER:
                yield node.args[0], False
                pending.append(node.args[1])
            elif node.is_elementwise:
                pending += node.args

    def _bind_output(self, value: Node, target: Node) -> Node:
        """Return a node equal to `value` that a group computes for the buffer `target` alone."""
        if value in self._output_buffers or not (value.is_elementwise or value.is_product):
            value = self.graph.add_node(Op.COPY, (value,), value.shape, target.dtype, buffer_index=target.buffer_index)
        self._output_buffers[value] = target
        return value

    def _schedule_node(self, node: Node) -> None:
        if node.op is Op.SCATTER_ADD:
            self._schedule_scatter_add(node)
            return
        group = (
            self._find_fusible_producer(node) or self._find_group_with_same_input(node) if node.is_elementwise else None
        )
        fusion_key = _get_fusion_key(node)
        if (
            fusion_key
            and self.groups
            and (last := self.groups[-1]).anchor
            and fusion_key == _get_fusion_key(last.anchor)
        ):
            group = last
            group.horizontal_matmuls.append(node)
        if group is None:
            group = FusionGroup(node.shape, node if node.op in _ANCHOR_OPS else None)
            self.groups.append(group)
        group.nodes.append(node)
        self._producers[node] = group

    def _find_fusible_producer(self, node: Node) -> FusionGroup | None:
        """Return the last group that `node` depends on, if it has the same shape and is only read pointwise."""
        loads = [(load.base, is_pointwise) for load, is_pointwise in self._find_loads([node], None)]
        producers = [(self._producers[base], is_pointwise) for base, is_pointwise in loads if base in self._producers]
        last = max((group for group, _ in producers), key=self.groups.index, default=None)
        if last is None or last.shape != node.shape or not last.nodes:
            return None
        if last.anchor and not last.anchor.is_product:
            return None
        return last if all(is_pointwise for group, is_pointwise in producers if group is last) else None

    def _find_group_with_same_input(self, node: Node) -> FusionGroup | None:
        """Return an element-wise group of the shape of `node` that follows its producers and loads the same matrix."""
        loads = {load for load, _ in self._find_loads([node], None)}
        producers = {self._producers.get(load.base) for load in loads}
        matrices = {load for load in loads if load.shape == node.shape}
        for group in takewhile(lambda group: group not in producers, reversed(self.groups)):
            is_candidate = group.shape == node.shape and group.nodes and not group.anchor
            if is_candidate and any(read in matrices for read, _ in self.find_reads(group)):
                return group
        return None

    def _schedule_scatter_add(self, node: Node) -> None:
        """Store each term directly to its view. Overlapping terms are accumulated by consecutive groups."""
        self.temporaries.append(node)
        overlapping = any(a.overlaps(b, node.shape[1]) for a, b in combinations(node.views, 2))
        overlapping |= any(view.repeats_rows for view in node.views)
        writers: list[FusionGroup] = []
        new_groups: list[FusionGroup] = []
        for value, view in node.scatter_terms:
            group = self._find_fusible_producer(value)
            if overlapping and group in writers:
                group = None
            elif not (overlapping or group):
                group = next((candidate for candidate in new_groups if candidate.shape == value.shape), None)
            if group is None:
                new_groups.append(group := FusionGroup(value.shape))
                self.groups.append(group)
            (group.accumulations if overlapping else group.stores).append((value, self.graph.view(node, view)))
            writers.append(group)
        if overlapping:
            zero_fill = FusionGroup(node.shape, stores=[(self.graph.constant(0.0), node)])
            self.groups.insert(min(map(self.groups.index, writers)), zero_fill)
        self._producers[node] = max(writers, key=self.groups.index)

    def _schedule_store(self, value: Node, target: Node, readers: list[tuple[FusionGroup, bool]]) -> None:
        """Store `value` in its producer, or in a final group if the old value of `target` is still live there."""
        producer = self._producers[value]
        later_groups = self.groups[self.groups.index(producer) :]
        if any(group in later_groups and not (is_pointwise and group is producer) for group, is_pointwise in readers):
            del self._output_buffers[value]
            self.groups.append(FusionGroup(value.shape, stores=[(value, target)]))
        else:
            producer.stores.append((value, target))

    def _add_temporaries(self) -> None:
        """Store every value that a group other than its producer reads."""
        for node in [node.base for group in self.groups for node, _ in self.find_reads(group)]:
            if self.get_storage(node).op is not Op.BUFFER and node not in self.temporaries:
                self.temporaries.append(node)
                self._producers[node].stores.append((node, node))


def _find_buffer_scalars(nodes: Iterable[Node]) -> dict[Node, None]:
    """Return the scalars that depend on no matrix, such as Adam's step count. Scheduled first, they block no fusion."""
    scalars: dict[Node, None] = {}
    for node in nodes:
        if node.shape == (1, 1) and all(arg in scalars for arg in node.args):
            scalars[node] = None
    return scalars


def _find_materialized_nodes(node: Node) -> Iterator[Node]:
    """Yield the nodes that `node` requires to be computed once, by one group, instead of being inlined."""
    if node.op in (*_ANCHOR_OPS, Op.SCATTER_ADD):
        yield node
    if node.op in _ANCHOR_OPS:
        yield from (arg.unscaled.base for arg in node.args)
    elif node.op in (Op.VIEW, Op.GATHER):
        yield node.args[0].base
    elif node.is_elementwise and node.shape[0] > 1:  # a broadcast row vector, such as a per-channel scale
        yield from (arg for arg in node.args if arg.is_elementwise and arg.shape[0] == 1 < arg.shape[1])


def _find_costly_shared_nodes(nodes: Collection[Node]) -> set[Node]:
    """Return the values with several consumers that are computed once: column sums' terms, exponentials, logarithms."""
    consumer_counts, costly, shared = Counter(arg for node in nodes for arg in set(node.args)), set[Node](), set[Node]()
    for node in (node for node in nodes if node.is_elementwise and min(node.shape) > 1):
        if node.op in (Op.EXP, Op.LOG) or any(arg in costly for arg in node.args):
            (shared if consumer_counts[node] > 1 else costly).add(node)
    summed = (term for node in nodes if node.op is Op.SCATTER_ADD and node.views[0].repeats_rows for term in node.args)
    return shared | {term for term in summed if consumer_counts[term] > 1}


def _get_fusion_key(node: Node) -> Hashable:
    """Return a key that is equal for products that can be fused horizontally, or None for any other node."""
    if not node.matmul.horizontal:
        return None
    if node.convolution:
        return node.args, node.shape, replace(node.convolution, result_window=None)
    a, b = node.args
    return a.base, a.view.rows, a.view.columns, b


def _find_horizontal_outputs(nodes: Iterable[Node]) -> set[Node]:
    """Return the values to store instead of all horizontally fused products, such as a pooling window's argmax."""
    matmuls: dict[Node, frozenset[Node]] = {}  # for each node that depends only on these and on buffers
    outputs = set()
    for node in nodes:
        computed_args = [arg for arg in node.args if arg.op not in (Op.BUFFER, Op.CONSTANT)]
        if _get_fusion_key(node):
            matmuls[node] = frozenset([node])
        elif node.is_elementwise and computed_args and all(arg in matmuls for arg in computed_args):
            matmuls[node] = frozenset().union(*(matmuls[arg] for arg in computed_args))
        elif node.is_elementwise:
            for arg in (arg for arg in computed_args if len(matmuls.get(arg, ())) > 1):
                while len(inner_args := [inner for inner in arg.args if inner in matmuls]) == 1:
                    arg = inner_args[0]
                outputs.add(arg)
    return outputs
