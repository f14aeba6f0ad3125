"""SIMD implementations of the graph's element-wise operations, accurate to float32 precision."""

import operator
from collections.abc import Callable, Sequence
from math import factorial, inf, log, nan

import numpy as np
from numpy.typing import NDArray

from mnist_bp.compiler.cpu.ir_builder import F32, I32, Value
from mnist_bp.compiler.graph import ELEMENTWISE_DTYPES, Op

_LN2_HIGH = 0.693359375  # has few mantissa bits, so its integer multiples are exact
_LN2_LOW = log(2) - _LN2_HIGH


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _maximum(x: Value, bound: Value) -> Value:
    return (x < bound).select(bound, x)


def _minimum(x: Value, bound: Value) -> Value:
    return (x > bound).select(bound, x)


def _exp(x: Value) -> Value:
    """eˣ = 2ⁿ⁻¹ · 2eʳ with |r| ≤ ½ ln 2. At the lower bound 2ⁿ⁻¹ has the bits of 0; at the upper it overflows."""
    x = _minimum(_maximum(x, x.coerce(-87.5)), x.coerce(89.0))
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    shifted = x.intrinsic("fmuladd", 1 / log(2), rounder)
    n = shifted - rounder
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    power = ((shifted.convert("bitcast", I32) + 126) << 23).convert("bitcast", F32)
    return _evaluate_polynomial(r, [2 / factorial(k) for k in range(8)]) * power


def _log(x: Value) -> Value:
    """ln x = n ln 2 + 2 artanh((m − 1) / (m + 1)), with x = 2ⁿ m and m between √½ and √2."""
    bits = x.convert("bitcast", I32)
    n = (bits - 0x3F3504F3) >> 23
    m = (bits - (n << 23)).convert("bitcast", F32)
    s = (m - 1) / (m + 1)
    result = _to_float(n) * log(2) + s * _evaluate_polynomial(s * s, [2 / k for k in range(1, 11, 2)])
    special_value = (x < 0).select(nan, x.equals(0).select(-inf, x))
    return ((x > 0) & (x < inf)).select(result, special_value)


def _pack_bf16(first: Value, second: Value) -> Value:
    low, high = (x.convert("bitcast", I32) + 0x8000 for x in (first, second))
    return (((low >> 16) & 0xFFFF) | (high & -0x10000)).convert("bitcast", F32)


def _to_float(x: Value) -> Value:
    return x if x.is_float else x.convert("sitofp", F32)


def _define_comparison(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: compare(a, b).convert("zext", I32)


_EMITTERS: dict[Op, Callable[..., Value]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FMA: lambda total, a, b: a.intrinsic("fmuladd", b, total),
    Op.FNMA: lambda total, a, b: (a * -1).intrinsic("fmuladd", b, total),
    Op.MAXIMUM: _maximum,
    Op.MINIMUM: _minimum,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.EQ: _define_comparison(Value.equals),
    Op.GE: _define_comparison(operator.ge),
    Op.GT: _define_comparison(operator.gt),
    Op.ABS: lambda x: x.intrinsic("fabs"),
    Op.FLOOR: lambda x: x.intrinsic(Op.FLOOR),
    Op.SQRT: lambda x: x.intrinsic(Op.SQRT),
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.COPY: lambda x: x,
    Op.TO_FLOAT: lambda x: x,
    Op.TO_INT: lambda x: x.convert("fptosi", I32),
    Op.PACK_BF16: _pack_bf16,
}


def emit_elementwise(op: Op, args: Sequence[Value]) -> Value:
    if op is Op.WHERE:
        return args[0].equals(0).select(*_promote_types(args[:0:-1]))
    return _EMITTERS[op](*(map(_to_float, args) if ELEMENTWISE_DTYPES[op] == "float32" else _promote_types(args)))


def _promote_types(args: Sequence[Value]) -> Sequence[Value]:
    return [_to_float(arg) for arg in args] if any(arg.is_float for arg in args) else args


def multiply_constant_matrix(matrix: NDArray[np.float64], values: list[Value]) -> list[Value]:
    """Return `matrix` @ `values`. Adjacent rows or columns that differ only in signs, as Winograd's do, share work."""
    matrix, values = matrix.copy(), list(values)
    for first, second in _find_sign_pairs(matrix.T):
        values[first], values[second] = values[first] + values[second], values[first] - values[second]
        matrix[:, [first, second]] = matrix[:, [first, second]] @ [[0.5, 0.5], [0.5, -0.5]]
    results: dict[int, Value] = {}
    for first, second in _find_sign_pairs(matrix):
        even, odd = (matrix[first] + matrix[second]) / 2, (matrix[first] - matrix[second]) / 2
        scale = float(odd[odd != 0][-1])
        even_sum, odd_sum = _add_terms(even, values), _add_terms(odd / scale, values)
        results |= {index: odd_sum.intrinsic("fmuladd", x, even_sum) for index, x in ((first, scale), (second, -scale))}
    return [results.get(index) or _add_terms(row, values) for index, row in enumerate(matrix)]


def _find_sign_pairs(rows: NDArray[np.float64]) -> list[tuple[int, int]]:
    return [(k, k + 1) for k in range(len(rows) - 1) if (abs(rows[k]) == abs(rows[k + 1])).all()]


def _add_terms(coefficients: NDArray[np.float64], values: list[Value]) -> Value:
    terms = ((c, x) for c, x in zip(coefficients.tolist(), values, strict=True) if c)
    (coefficient, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if coefficient == 1 else total * coefficient
    for coefficient, value in others:
        total = total + value if coefficient == 1 else value.intrinsic("fmuladd", coefficient, total)
    return total
