"""A graph of matrix operations. Nodes are hash-consed, which eliminates common subexpressions."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnist_bp.compiler.geometry import ConvolutionAttributes, TensorRole
from mnist_bp.compiler.views import Shape, View


class Op(StrEnum):
    #: The graph's buffer `buffer_index`.
    BUFFER = auto()
    #: The scalar `value`.
    CONSTANT = auto()
    #: The argument seen through `views[0]`.
    VIEW = auto()
    #: The rows of a matrix that a row of int32 indices selects.
    INDEX_SELECT = auto()
    #: Zeros, with each row of a matrix added to the row that the same column of a row of int32 indices selects.
    INDEX_ADD = auto()
    #: From each row of a matrix, the columns that the same row of an int32 index matrix selects.
    GATHER = auto()
    #: Zeros, with each argument added at the corresponding element of `views`.
    SCATTER_ADD = auto()
    #: A matrix product or a reduction, as `matmul` specifies.
    MATMUL = auto()
    #: A product of a convolution, as `convolution` specifies. Only the CPU backend's rewrites create it.
    CONVOLUTION = auto()

    # Element-wise operations broadcast an argument that has one row or one column. Booleans are the int32s 0 and 1.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    #: x + a b and x − a b, rounded once.
    FMA = auto()
    FNMA = auto()
    #: These two propagate a NaN only from their first argument.
    MAXIMUM = auto()
    MINIMUM = auto()
    WHERE = auto()
    COPY = auto()
    EQ = auto()
    GE = auto()
    GT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_RIGHT = auto()
    ABS = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    TO_INT = auto()
    TO_FLOAT = auto()
    #: Two bfloat16 values in the 32 bits of one float32. Only the CPU backend's rewrites create it.
    PACK_BF16 = auto()

    # Only in a KernelSpec's instructions: a load of an operand, and the result of the anchor op.
    LOAD = auto()
    ANCHOR = auto()


#: The element-wise operations and their result dtypes. None is type promotion: float32 if any argument is float32,
#: otherwise int32. Arguments are promoted in the same way, except the condition of WHERE.
ELEMENTWISE_DTYPES: dict[Op, str | None] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.WHERE, Op.COPY, Op.MAXIMUM, Op.MINIMUM), None),
    **dict.fromkeys((Op.EQ, Op.GE, Op.GT, Op.AND, Op.OR, Op.XOR, Op.SHIFT_RIGHT, Op.TO_INT), "int32"),
    **dict.fromkeys((Op.DIV, Op.FMA, Op.FNMA, Op.ABS, Op.FLOOR, Op.SQRT, Op.EXP, Op.LOG), "float32"),
    **dict.fromkeys((Op.TO_FLOAT, Op.PACK_BF16), "float32"),
}


class Reduction(Enum):
    SUM = auto()
    #: The maximum of each row of the left operand. The right operand is ignored.
    MAX = auto()


@dataclass(frozen=True)
class MatmulAttributes:
    reduction: Reduction = Reduction.SUM
    #: Whether the operands may be rounded to bfloat16.
    bf16: bool = False
    #: Whether it is one of several matmuls that are fused horizontally.
    horizontal: bool = False
    #: Whether it is one partial product of a split-K matmul.
    split_k: bool = False
    #: The batch axis. The rows of both operands and of the result form this many blocks, one for each product.
    batch_count: int = 1

    @property
    def is_standalone_sum(self) -> bool:
        return self.reduction is Reduction.SUM and not (self.horizontal or self.split_k) and self.batch_count == 1


PLAIN_MATMUL = MatmulAttributes()


class CompileError(Exception):
    """The reason why a step cannot be compiled, as a lower-case clause for the fallback notice."""


class UnsupportedOperation(CompileError):
    def __init__(self, operation: str) -> None:
        super().__init__(f"the compiler does not support {operation}")


class BufferRole(StrEnum):
    #: Updated in place by each step.
    STATE = auto()
    #: Different in each step.
    INPUT = auto()
    RESULT = auto()
    #: Read-only, and copied at trace time.
    CONSTANT = auto()
    #: Read-only and possibly large, so INDEX_SELECT reads it without a copy.
    SOURCE = auto()
    #: Allocated by a backend for an intermediate value.
    TEMPORARY = auto()


class Buffer(NamedTuple):
    """A matrix that exists outside the step."""

    role: BufferRole
    tensor: Tensor


@dataclass(frozen=True, eq=False)
class Node:
    """An operation and its result. `Op` documents which attributes each operation uses."""

    index: int  # in order of creation, which is a topological order
    op: Op
    args: tuple["Node", ...]
    shape: Shape
    dtype: str  # float32 or int32; a buffer may also be uint8
    buffer_index: int = -1
    value: float = 0
    views: tuple[View, ...] = ()
    matmul: MatmulAttributes = PLAIN_MATMUL
    convolution: ConvolutionAttributes | None = None

    @property
    def is_product(self) -> bool:
        """Whether it is an anchor op that takes an epilogue."""
        return self.op in (Op.MATMUL, Op.CONVOLUTION)

    @property
    def is_elementwise(self) -> bool:
        return self.op in ELEMENTWISE_DTYPES or self.op is Op.GATHER

    @property
    def is_scaled_uint8(self) -> bool:
        """Whether it is uint8 data times a scalar. A matmul loads the uint8 data, a quarter of the memory traffic."""
        return (
            self.op is Op.MUL
            and self.dtype == "float32"
            and self.args[0].dtype == "uint8"
            and self.args[1].op is Op.CONSTANT
        )

    @property
    def unscaled(self) -> "Node":
        """The node that a matmul loads for this operand."""
        return self.args[0] if self.is_scaled_uint8 else self

    @property
    def scale(self) -> float:
        """The factor by which this operand differs from `unscaled`."""
        return self.args[1].value if self.is_scaled_uint8 else 1.0

    @property
    def base(self) -> "Node":
        """The argument of a VIEW, and otherwise the node itself."""
        return self.args[0] if self.op is Op.VIEW else self

    @property
    def view(self) -> View:
        """The view of `base` that equals this node."""
        return self.views[0] if self.op is Op.VIEW else View.identity(self.shape)

    @property
    def scatter_terms(self) -> list[tuple["Node", View]]:
        """The arguments of a SCATTER_ADD, each with its destination view."""
        return list(zip(self.args, self.views, strict=True))

    @property
    def unbroadcast(self) -> "Node":
        """The node without the broadcast that `Graph.broadcast` adds."""
        return self.args[0] if self.op is Op.COPY and self.shape != self.args[0].shape else self


class Graph:
    """A builder whose methods are named after the operation that they add."""

    def __init__(self, buffers: Iterable[Buffer] = ()) -> None:
        self.buffers = list(buffers)
        self._nodes: dict[Hashable, Node] = {}
        self._constant_matrices: dict[Hashable, Node] = {}

    def add_node(self, op: Op, args: tuple[Node, ...], shape: Shape, dtype: str, **attributes: Any) -> Node:
        return self._intern_node(Node(len(self._nodes), op, args, shape, dtype, **attributes))

    def clone_node(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Add a node of another graph, with new arguments. A view of a view becomes one view."""
        if node.op is Op.VIEW and args[0].op is Op.VIEW:
            return self.view(args[0], node.view)
        return self._intern_node(replace(node, index=len(self._nodes), args=args))

    def _intern_node(self, node: Node) -> Node:
        value = repr(node.value)  # compared as text, because 0.0 == -0.0 and NaN != NaN
        attributes = node.buffer_index, value, node.views, node.matmul, node.convolution
        return self._nodes.setdefault((node.op, node.args, node.shape, node.dtype, attributes), node)

    def add_buffer(self, role: BufferRole, tensor: Tensor) -> Node:
        self.buffers.append(Buffer(role, tensor))
        row_count, column_count = tensor.shape
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in ("float32", "int32", "uint8"):
            raise UnsupportedOperation(f"tensors of dtype {dtype}")
        return self.add_node(Op.BUFFER, (), (row_count, column_count), dtype, buffer_index=len(self.buffers) - 1)

    def constant(self, value: float) -> Node:
        if isinstance(value, float):
            rounded = torch.tensor(value, dtype=torch.float32).item()
            return self.add_node(Op.CONSTANT, (), (1, 1), "float32", value=rounded)
        if not -(2**31) <= value < 2**31:
            raise UnsupportedOperation(f"the integer {value}, which exceeds 32 bits")
        return self.add_node(Op.CONSTANT, (), (1, 1), "int32", value=int(value))

    def constant_matrix(self, values: Tensor) -> Node:
        """Return a constant buffer that holds a CPU copy of `values`."""
        values = values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        key = values.shape, values.dtype, values.numpy().tobytes()
        if key not in self._constant_matrices:
            self._constant_matrices[key] = self.add_buffer(BufferRole.CONSTANT, values)
        return self._constant_matrices[key]

    def broadcast(self, x: Node, shape: Shape) -> Node:
        dtype = "int32" if x.dtype == "uint8" else x.dtype
        return x if x.shape == shape else self.add_node(Op.COPY, (x.unbroadcast,), shape, dtype)

    def elementwise(self, op: Op, *args: Node) -> Node:
        shape = _broadcast_shapes(args)
        args = tuple(arg.unbroadcast for arg in args)
        if op is Op.MUL:
            for k in (0, 1):
                if args[k].op is Op.CONSTANT and args[k].value == 1 and args[1 - k].dtype == "float32":
                    return self.broadcast(args[1 - k], shape)
        if op is Op.ADD and all(arg.op is Op.SCATTER_ADD and arg.shape == shape for arg in args):
            return self.scatter_add(shape, [term for arg in args for term in arg.scatter_terms])
        # FMA contraction happens here because a backend might contract differently from one tile to another.
        for k in {Op.ADD: (1, 0), Op.SUB: (1,)}.get(op, ()):
            if args[k].op is Op.MUL and args[k].dtype == "float32":
                contracted = self.elementwise(Op.FMA if op is Op.ADD else Op.FNMA, args[1 - k], *args[k].args)
                return self.broadcast(contracted, shape)
        dtype = ELEMENTWISE_DTYPES[op] or ("float32" if any(arg.dtype == "float32" for arg in args) else "int32")
        return self.broadcast(self.add_node(op, args, _broadcast_shapes(args), dtype), shape)

    def view(self, x: Node, view: View) -> Node:
        if view == View.identity(x.shape):
            return x
        if x.unbroadcast.shape == (1, 1):
            return self.broadcast(x.unbroadcast, view.shape)
        strided_axes = [axis if any(stride for _, stride in axis) else () for axis in (view.rows, view.columns)]
        if View(view.offset, *strided_axes) != view:
            return self.broadcast(self.view(x, View(view.offset, *strided_axes)), view.shape)
        if x.op is Op.VIEW:
            composed = view.compose(x.view)
            return self.view(x.base, composed) if composed else self.view(self.elementwise(Op.COPY, x), view)
        if x.is_scaled_uint8:
            return self._view_scaled_uint8(x, view)
        columns = range(view.offset, view.offset + view.shape[1])
        if x.op is Op.MATMUL and columns.stop <= x.shape[1] and view == View.slice(x.shape, range(x.shape[0]), columns):
            a, b = x.args  # slicing b avoids computing the other columns
            return self.matmul(a, self.slice(b, range(b.shape[0]), columns), x.matmul)
        return self.add_node(Op.VIEW, (x,), view.shape, x.dtype, views=(view,))

    def _view_scaled_uint8(self, x: Node, view: View) -> Node:
        pixels, scale = self.view(x.args[0], view), x.args[1]
        if pixels.op is not Op.VIEW or len(pixels.view.rows + pixels.view.columns) <= 2:
            return self.elementwise(Op.MUL, pixels, scale)
        # Image patches repeat each element many times, so the base is converted to float32 once.
        floats = self.elementwise(Op.MUL, self.elementwise(Op.TO_FLOAT, pixels.base), scale)
        return self.view(floats, pixels.view)

    def transpose(self, x: Node) -> Node:
        return self.view(x, View.identity(x.shape).T)

    def slice(self, x: Node, rows: range, columns: range) -> Node:
        return self.view(x, View.slice(x.shape, rows, columns))

    def matmul(self, a: Node, b: Node, attributes: MatmulAttributes = PLAIN_MATMUL) -> Node:
        return self.add_node(Op.MATMUL, (a, b), (a.shape[0], b.shape[1]), "float32", matmul=attributes)

    def convolution(self, first: Node, second: Node, attributes: ConvolutionAttributes) -> Node:
        geometry = attributes.geometry
        block_count = geometry.batch_size if attributes.result_window else attributes.split_count
        column_count = geometry.channel_count if attributes.result is TensorRole.IMAGES else attributes.filter_count
        shape = block_count * attributes.result_block_rows, column_count
        return self.add_node(Op.CONVOLUTION, (first, second), shape, "float32", convolution=attributes)

    def scatter_add(self, shape: Shape, terms: Iterable[tuple[Node, View]]) -> Node:
        values, views = zip(*terms, strict=True)
        return self.add_node(Op.SCATTER_ADD, values, shape, "float32", views=views)

    def propagate_transpose(self, x: Node) -> Node:
        """Return the transpose of `x`, pushed through element-wise operations and matmuls: (A B)ᵀ = Bᵀ Aᵀ."""
        if x.op is Op.MATMUL and x.matmul.reduction is Reduction.SUM and x.matmul.batch_count == 1:
            return self.matmul(self.transpose(x.args[1]), self.transpose(x.args[0]), x.matmul)
        if x.op in ELEMENTWISE_DTYPES and x.shape != (1, 1):
            transposed = self.elementwise(x.op, *map(self.propagate_transpose, x.args))
            return self.broadcast(transposed, (x.shape[1], x.shape[0]))
        return self.transpose(x)


def find_ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Return `nodes` and their transitive arguments in topological order."""
    visited, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            pending += node.args
    return sorted(visited, key=lambda node: node.index)


def _broadcast_shapes(nodes: tuple[Node, ...]) -> Shape:
    return max(node.shape[0] for node in nodes), max(node.shape[1] for node in nodes)
