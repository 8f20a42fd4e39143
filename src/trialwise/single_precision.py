"""Numba support for scalar kernels that are written once, and compiled in single or double precision.

Numba promotes a float32 to float64 wherever it meets a Python constant, which halves the vector lanes.
`preserve_precision` gives a float32 a type that absorbs the other operand instead, as NumPy's arrays do, and
`float` converts it back. A float64 passes through both unchanged.
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    overload,
    register_model,
    type_callable,
)

from trialwise import vector_math

FLUSH_DENORMALS = 0x8040  # the bits of the x86 control word for `swap_float_mode`

_INT32 = ir.IntType(32)
_intrinsic: Any = intrinsic  # its own type keeps the typing context, which callers do not pass
_JIT_OPTIONS: Any = {"error_model": "numpy", "forceinline": True, "fastmath": {"contract"}}
_BINARY_FUNCTIONS = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow),
    *(operator.iadd, operator.isub, operator.imul),
)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)

# ln 2 in two parts, of which the first can be multiplied by any exponent without rounding.
_LN2_HIGH = math.floor(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING_CONSTANT = 1.5 * 2.0**23  # adding it leaves the nearest whole number in the lowest bits
_EXP_SERIES = tuple((1 / math.factorial(k), 1 / math.factorial(k + 1)) for k in range(6, -1, -2))
_LOG_SERIES = tuple(2 / k for k in range(9, 0, -2))
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


class _SingleType(types.Type):
    """A float32 to which other numbers are converted, in arithmetic and in conditional expressions."""

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, _: Any, other: Any) -> Any:
        return self if isinstance(other, types.Float | types.Integer) else None


_SINGLE = _SingleType("single")


@register_model(_SingleType)
class _SingleModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.FloatType())


@lower_cast(types.Float, _SingleType)
@lower_cast(types.Integer, _SingleType)
def _cast_to_single(context: Any, builder: Any, source_type: Any, _: Any, value: Any) -> Any:
    return context.cast(builder, value, source_type, types.float32)


def _register_function(function: Any, argument_count: int, result_type: Any) -> None:
    """Give `function` its float32 implementation for any call that has a single-precision argument."""

    def infer_signature(*arguments: Any) -> Any:
        return result_type(*[_SINGLE] * argument_count) if _SINGLE in arguments else None

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        native_type = types.float32 if result_type == _SINGLE else result_type
        return context.get_function(function, native_type(*[types.float32] * argument_count))(builder, values)

    # Numba reads the typer's parameters, and rejects a variable number of them.
    typers: Any = {1: lambda x: infer_signature(x), 2: lambda x, y: infer_signature(x, y)}
    type_callable(function)(lambda _: typers[argument_count])
    lower_builtin(function, *[_SingleType] * argument_count)(generate_code)


for _function in _BINARY_FUNCTIONS:
    _register_function(_function, 2, _SINGLE)
for _function in _COMPARISONS:
    _register_function(_function, 2, types.boolean)
for _unary_function in (operator.neg, abs, math.sqrt):
    _register_function(_unary_function, 1, _SINGLE)
_register_function(float, 1, types.float32)


@_intrinsic
def preserve_precision(_: Any, x: Any) -> Any:
    """Return the float `x` with a type whose arithmetic stays in its precision."""
    return (_SINGLE if x == types.float32 else x)(x), lambda context, builder, signature, values: values[0]


@_intrinsic
def swap_float_mode(_: Any, keep_mask: Any, set_mask: Any) -> Any:
    """Set the x86 control word to (word & keep_mask) | set_mask, and return the old one.

    Denormal numbers are a hundred times slower there than others. Elsewhere they cost nothing extra.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return values[1]
        word = cgutils.alloca_once(builder, _INT32)
        address = builder.bitcast(word, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [address]
        )
        previous_word = builder.load(word)
        builder.store(builder.or_(builder.and_(previous_word, values[0]), values[1]), word)
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [address]
        )
        return previous_word

    return types.int32(types.int32, types.int32), generate_code


def select_by_precision[T](x: float, single: T, double: T) -> T:
    """Return `single` if `x` has single precision, and otherwise `double`. Kernels choose as they compile."""
    return double


@overload(select_by_precision, jit_options=_JIT_OPTIONS, strict=False)
def _compile_selection(x: Any, single: Any, double: Any) -> Callable[..., Any]:
    return (lambda x, single, double: single) if x == _SINGLE else (lambda x, single, double: double)


def _compute_single_exp(x: float) -> float:
    shifted = x * (1 / math.log(2)) + _ROUNDING_CONSTANT
    binary_exponent = shifted - _ROUNDING_CONSTANT
    power = np.int32((np.float32(float(shifted)).view(np.int32) + 127) << 23).view(np.float32)
    remainder = x - binary_exponent * _LN2_HIGH - binary_exponent * _LN2_LOW
    # Terms are summed in pairs, which halves the chain of dependent operations.
    total = _EXP_SERIES[0][0] + _EXP_SERIES[0][1] * remainder
    for even, odd in _EXP_SERIES[1:]:
        total = total * (remainder * remainder) + (even + odd * remainder)
    return 0.0 if x < -87 else (math.inf if x > 88 else total * float(power))


def _compute_single_log(x: float) -> float:
    bits = np.float32(float(x)).view(np.int32)
    binary_exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
    mantissa = preserve_precision(np.int32(bits - (binary_exponent << 23)).view(np.float32))
    z = (mantissa - 1) / (mantissa + 1)
    total = 0.0
    for coefficient in _LOG_SERIES:
        total = total * (z * z) + coefficient
    value = preserve_precision(np.float32(binary_exponent)) * math.log(2) + z * total
    return value if x < math.inf else x


def exp(x: float) -> float:
    """`vector_math.exp` in the precision of `x`. In single precision it is 0 below -87."""
    return vector_math.exp(x)


def log(x: float) -> float:
    """`vector_math.log` in the precision of `x`. In single precision it is at least -88.1."""
    return vector_math.log(x)


@overload(exp, jit_options=_JIT_OPTIONS, strict=False)
def _compile_exp(x: Any) -> Callable[[float], float]:
    return _compute_single_exp if x == _SINGLE else exp


@overload(log, jit_options=_JIT_OPTIONS, strict=False)
def _compile_log(x: Any) -> Callable[[float], float]:
    return _compute_single_log if x == _SINGLE else log
