"""A fusion group as hashable values: everything that its kernel depends on, except addresses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from mnist_bp.compiler.fusion import FusionGroup, Schedule
from mnist_bp.compiler.geometry import ConvolutionAttributes
from mnist_bp.compiler.graph import PLAIN_MATMUL, MatmulAttributes, Node, Op
from mnist_bp.compiler.views import Axis, Shape


class OperandLayout(NamedTuple):
    """An operand's memory layout. Strides are in bytes, and belong to the innermost dimension of their axis."""

    dtype: str
    shape: Shape
    row_stride: int
    column_stride: int
    step_stride: int
    #: The dimensions of an axis, if it has more than one.
    rows: Axis = ()
    columns: Axis = ()
    #: Whether live elements, not padding, follow the last element of a row.
    needs_masked_store: bool = False

    @property
    def transposed(self) -> bool:
        return 0 < self.row_stride < self.column_stride

    @property
    def is_large(self) -> bool:
        """Whether it is evicted from a CPU core's caches between steps."""
        return self.shape[0] * self.row_stride > 1 << 19

    @property
    def is_column_contiguous(self) -> bool:
        """Whether consecutive rows, and not consecutive columns, are adjacent 32-bit words."""
        return self.dtype != "uint8" and min(self.shape) > 1 and self.row_stride == 4 and self.column_stride > 8


class Instruction(NamedTuple):
    op: Op
    #: Indices of earlier instructions.
    args: tuple[int, ...] = ()
    #: The operand that a LOAD or a GATHER reads.
    operand_index: int = 0
    #: Which of the horizontally fused matmuls an ANCHOR is.
    matmul_index: int = 0
    #: The value of a CONSTANT.
    value: float = 0


@dataclass(frozen=True)
class KernelSpec:
    """Operands 0 and 1 belong to the anchor op: a product's two arguments, or a source and its row indices."""

    shape: Shape
    anchor: Op | None
    matmul: MatmulAttributes
    uint8_scale: float  # the factor for a uint8 left operand
    operands: tuple[OperandLayout, ...]
    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # (instruction index, operand index)
    accumulations: tuple[tuple[int, int], ...] = ()
    #: For each horizontally fused matmul, the byte offset of its left operand from operand 0.
    lhs_offsets: tuple[int, ...] = (0,)
    #: Of each horizontally fused convolution. They differ only in their result windows.
    convolutions: tuple[ConvolutionAttributes, ...] = ()

    @property
    def is_matmul(self) -> bool:
        return self.anchor is Op.MATMUL

    @property
    def transposed_loads(self) -> list[int]:
        """The column-contiguous operands that a kernel without an anchor op loads."""
        loaded = (each.operand_index for each in self.instructions if each.op is Op.LOAD and self.anchor is None)
        return [index for index in loaded if self.operands[index].is_column_contiguous]

    @property
    def k_size(self) -> int:
        return self.operands[0].shape[1] if self.is_matmul else 0


def build_kernel_spec(
    schedule: Schedule, group: FusionGroup, get_layout: Callable[[Node], OperandLayout]
) -> tuple[KernelSpec, list[Node]]:
    """Return the spec of `group` and the node of each of its operands. The backend supplies `get_layout`."""
    anchor, anchors = group.anchor, [group.anchor, *group.horizontal_matmuls]
    operands = [arg.unscaled for arg in anchor.args] if anchor else []
    instructions: list[Instruction] = []
    instruction_indices: dict[Node, int] = {}

    def add_operand(node: Node) -> int:
        if node not in operands:
            operands.append(node)
        return operands.index(node)

    def build_instruction(node: Node) -> Instruction:
        if node in anchors:
            return Instruction(Op.ANCHOR, matmul_index=anchors.index(node))
        if schedule.is_loaded(node, group):
            return Instruction(Op.LOAD, operand_index=add_operand(node))
        if node.op is Op.CONSTANT:
            return Instruction(Op.CONSTANT, value=node.value)
        if node.op is Op.GATHER:
            return Instruction(Op.GATHER, (add_instruction(node.args[1]),), add_operand(node.args[0]))
        return Instruction(node.op, tuple(map(add_instruction, node.args)))

    def add_instruction(node: Node) -> int:
        if node not in instruction_indices:
            instructions.append(build_instruction(node))
            instruction_indices[node] = len(instructions) - 1
        return instruction_indices[node]

    stores = tuple((add_instruction(value), add_operand(target)) for value, target in group.stores)
    accumulations = tuple((add_instruction(value), add_operand(target)) for value, target in group.accumulations)
    op, matmul, scale = (anchor.op, anchor.matmul, anchor.args[0].scale) if anchor else (None, PLAIN_MATMUL, 1.0)
    layouts = tuple(map(get_layout, operands))
    convolutions = tuple(node.convolution for node in anchors if node and node.convolution)
    spec = KernelSpec(group.shape, op, matmul, scale, layouts, tuple(instructions), stores, accumulations)
    return replace(spec, convolutions=convolutions), operands
