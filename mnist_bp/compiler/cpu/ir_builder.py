"""A thin wrapper of llvmlite's IRBuilder with operator overloading and structured control flow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
SCALAR_TYPES = {"uint8": I8, "int32": I32, "float32": F32}

vector = ir.VectorType


def _define_arithmetic(
    integer_op: str, float_op: str = "", reflected: bool = False
) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self.ir, self.coerce(other).ir)[:: -1 if reflected else 1]
        return self.wrap(getattr(self.function.builder, float_op if self.is_float else integer_op)(*operands))

    return apply


def _define_comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        builder = self.function.builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return self.wrap(compare(symbol, self.ir, self.coerce(other).ir))

    return apply


class Value:
    """An IR scalar, vector or pointer. A Python number used as the other operand is coerced to its type."""

    def __init__(self, function: "FunctionBuilder", value: ir.Value) -> None:
        self.function, self.ir, self.type = function, value, value.type
        self.lanes: int = getattr(self.type, "count", 0)
        self.is_float: bool = getattr(self.type, "element", self.type) == F32

    def wrap(self, value: ir.Value) -> "Value":
        return Value(self.function, value)

    def coerce(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__, __rsub__ = _define_arithmetic("sub", "fsub"), _define_arithmetic("sub", "fsub", True)
    __truediv__, __rtruediv__ = _define_arithmetic("", "fdiv"), _define_arithmetic("", "fdiv", True)
    __floordiv__, __mod__ = _define_arithmetic("udiv"), _define_arithmetic("urem")
    __and__, __or__, __xor__ = _define_arithmetic("and_"), _define_arithmetic("or_"), _define_arithmetic("xor")
    __lshift__, __rshift__ = _define_arithmetic("shl"), _define_arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_define_comparison, ("<", "<=", ">", ">=", "=="))

    def select(self, if_true: Any, if_false: "Value") -> "Value":
        return self.wrap(self.function.builder.select(self.ir, if_false.coerce(if_true).ir, if_false.ir))

    def convert(self, conversion: str, scalar: ir.Type) -> "Value":
        """Convert each lane with the LLVM instruction `conversion`: zext, trunc, sitofp, fptosi or bitcast."""
        return self.wrap(
            getattr(self.function.builder, conversion)(self.ir, vector(scalar, self.lanes) if self.lanes else scalar)
        )

    def reinterpret(self, type: ir.Type) -> "Value":
        return self.wrap(self.function.builder.bitcast(self.ir, type))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.wrap(self.function.builder.shuffle_vector(self.ir, other.ir, order))

    def broadcast(self, lanes: int) -> "Value":
        single = self.wrap(
            self.function.builder.insert_element(ir.Constant(vector(self.type, 1), None), self.ir, I32(0))
        )
        return single.shuffle(single, [0] * lanes)

    def insert_lanes(self, scalars: Sequence["Value"]) -> "Value":
        """Return this vector with `scalars` in its first lanes."""
        result = self.ir
        for lane, scalar in enumerate(scalars):
            result = self.function.builder.insert_element(result, scalar.ir, I32(lane))
        return self.wrap(result)

    def intrinsic(self, name: str, *others: Any) -> "Value":
        """Call an LLVM intrinsic whose arguments and result all have this value's type."""
        scalar = getattr(self.type, "element", self.type).intrinsic_name
        suffix = f"v{self.lanes}{scalar}" if self.lanes else scalar
        return self.function.call(f"llvm.{name}.{suffix}", self.type, self, *map(self.coerce, others))


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("load", "load volatile", 1)


class Pointer:
    """An address. If `check` is given, it emits a bounds check before every access."""

    def __init__(self, pointer: Value, check: Callable[[Value, int], None] | None = None) -> None:
        self.pointer, self.check, self.function = pointer, check, pointer.function

    def __add__(self, offset: Value | int) -> "Pointer":
        byte_offset = offset.ir if isinstance(offset, Value) else I64(offset)
        address = self.function.builder.gep(self.pointer.ir, [byte_offset], source_etype=I8)
        return Pointer(self.pointer.wrap(address), self.check)

    def check_access(self, size: int) -> ir.Value:
        """Return the IR pointer for an access of `size` bytes, after emitting its bounds check."""
        if self.check:
            self.check(self.pointer, size)
        return self.pointer.ir

    def load(self, type: ir.Type) -> Value:
        return self.pointer.wrap(self.function.builder.load(self.check_access(get_byte_size(type)), typ=type, align=1))

    def load_in_order(self, type: ir.Type) -> Value:
        """Load as volatile. LLVM otherwise hoists a tile's loads above its FMAs, and spills an accumulator."""
        value = self.load(type)
        value.ir.__class__ = _VolatileLoad
        return value

    def store(self, value: Value) -> None:
        self.function.builder.store(value.ir, self.check_access(get_byte_size(value.type)), align=1)

    def prefetch(self) -> None:
        read, all_caches, data = (self.function.constant(I32, hint) for hint in (0, 3, 1))
        self.function.call("llvm.prefetch.p0", VOID, self.pointer, read, all_caches, data)


class Variable:
    """A mutable stack variable, which LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, initial.function.allocate_stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Value) -> None:
        self._slot.store(value)


class FunctionBuilder:
    """Builds an LLVM module that contains one function."""

    def __init__(self, name: str, result: ir.Type, *parameters: ir.Type) -> None:
        self.module = ir.Module()
        definition = ir.Function(self.module, ir.FunctionType(result, parameters), name)
        definition.attributes.add("nounwind")
        self.parameters = [Value(self, parameter) for parameter in definition.args]
        entry, body = definition.append_basic_block(), definition.append_basic_block()
        self._entry, self.builder = ir.IRBuilder(entry), ir.IRBuilder(body)
        self._entry.position_before(self._entry.branch(body))

    def constant(self, type: ir.Type, number: float) -> Value:
        scalar = getattr(type, "element", type)
        value = ir.Constant(scalar, float(number) if scalar == F32 else number)
        return Value(self, ir.Constant(type, [value] * type.count) if isinstance(type, vector) else value)

    def allocate_stack(self, type: ir.Type) -> Pointer:
        slot = self._entry.alloca(type)
        slot.type, slot.align = POINTER, 64
        return Pointer(Value(self, slot))

    def add_constant_table(self, content: bytes) -> Pointer:
        data = ir.Constant(ir.ArrayType(I8, len(content)), bytearray(content))
        table = ir.GlobalVariable(self.module, data.type, self.module.get_unique_name("table"))
        table.initializer, table.global_constant, table.linkage, table.align = data, True, "private", 64
        table.type = POINTER
        return Pointer(Value(self, table))

    def call(self, name: str, result: ir.Type, *args: Value) -> Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return Value(self, self.builder.call(self.module.globals[name], [arg.ir for arg in args]))

    def call_address(self, address: Value, *args: Value, result: ir.Type = VOID) -> Value:
        callee = self.builder.inttoptr(address.ir, ir.FunctionType(result, [arg.type for arg in args]).as_pointer())
        return Value(self, self.builder.call(callee, [arg.ir for arg in args]))

    @contextmanager
    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def for_range(self, start: Value | int, stop: Value | int, stride: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(I64, 0).coerce(start))
        with self.while_loop(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + stride)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield


def get_byte_size(type: ir.Type) -> int:
    if isinstance(type, vector):
        return type.count * get_byte_size(type.element)
    return 4 if type == F32 else 8 if type == POINTER else type.width // 8
