"""PyTorch's functions as the steps of a trace. `FUNCTIONS` has each by its name there."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from . import reals
from .promotion import compute, convert, narrowed, promoted, promoted_to_float, promoted_to_number
from .reals import Real
from .trace import Node

Function = Callable[..., Node]

# The highest power of two that an int64 holds.
_MOST_SHIFT = 62


def _with(function: Function, x: Node, number: float) -> Node:
    return function(x, x.trace.literal(number))


def _of_reals(formula: Callable[..., Real]) -> Function:
    """As in PyTorch, it works in float32 and rounds once, at the end."""

    @functools.wraps(formula)
    def apply(*operands: Any, inplace: object = None, **options: Any) -> Node:
        dtype = promoted_to_float(*[x for x in operands if isinstance(x, Node)])

        def real(x: Any) -> Any:
            return Real(convert(x, dtype)) if isinstance(x, Node) else x

        result = formula(*map(real, operands), **{name: real(x) for name, x in options.items()})
        return narrowed(result.node, dtype)

    return apply


def _step(name: str) -> Function:
    return _of_reals(lambda x: x.apply(name))


def _rounding(formula: Callable[[Real], Real]) -> Function:
    return lambda x: _of_reals(formula)(x) if x.dtype.is_floating_point else x


def _bitwise(name: str) -> Function:
    def apply(a: Node, b: Node) -> Node:
        dtype = promoted(a, b)
        if dtype.is_floating_point:
            raise TypeError(f"bitwise {name}: expected bools or ints, got floats")
        # `and_masks` and `or_masks` start from these.
        if a.dtype == dtype == torch.bool and name != "xor" and a.constant == (name == "and"):
            return b
        return compute(name, dtype, a, b)

    return apply


bit_and = _bitwise("and")
bit_or = _bitwise("or")
bit_xor = _bitwise("xor")


def _logical(bitwise: Function) -> Function:
    return lambda a, b: bitwise(convert(a, torch.bool), convert(b, torch.bool))


def logical_not(x: Node) -> Node:
    return _with(bit_xor, convert(x, torch.bool), True)


def _comparison(name: str) -> Function:
    def apply(a: Node, b: Node) -> Node:
        dtype = promoted_to_number(a, b)
        return a.trace.add(name, torch.bool, convert(a, dtype), convert(b, dtype))

    return apply


less = _comparison("less")
at_most = _comparison("at_most")
equal = _comparison("equal")


def not_equal(a: Node, b: Node) -> Node:
    return logical_not(equal(a, b))


def where(condition: Node, input: Node, other: Node) -> Node:
    if condition.dtype != torch.bool:
        raise TypeError(f"where: expected a bool condition, got {condition.dtype}")
    dtype = promoted(input, other)
    return input.trace.add("where", dtype, condition, convert(input, dtype), convert(other, dtype))


def add(a: Node, other: Node, *, alpha: Node | None = None) -> Node:
    dtype = promoted(a, other)
    other = other if alpha is None else mul(convert(other, dtype), alpha)
    return bit_or(a, other) if dtype == torch.bool else compute("add", dtype, a, other)


def sub(a: Node, other: Node, *, alpha: Node | None = None) -> Node:
    dtype = promoted_to_number(a, other)
    return compute("sub", dtype, a, other if alpha is None else mul(convert(other, dtype), alpha))


def _scaled(name: str, dtype: torch.dtype, a: Node, b: Node) -> Node:
    """A Python number that multiplies or divides a 16-bit float is not rounded to that type first."""
    operands = [convert(x, torch.float32 if x.is_number else dtype) for x in (a, b)]
    return narrowed(a.trace.add(name, dtype, *operands), dtype)


def mul(a: Node, other: Node) -> Node:
    dtype = promoted(a, other)
    if dtype.is_floating_point:
        return _scaled("mul", dtype, a, other)
    return bit_and(a, other) if dtype == torch.bool else compute("mul", dtype, a, other)


reciprocal = _of_reals(lambda x: 1 / x)


def true_divide(a: Node, other: Node) -> Node:
    # PyTorch divides a Python number so, which can round otherwise.
    if a.is_number:
        return mul(reciprocal(other), a)
    return _scaled("div", promoted_to_float(a, other), a, other)


def _of_ints_or_reals(name: str, formula: Callable[[Real, Real], Real]) -> Function:
    def apply(a: Node, other: Node) -> Node:
        dtype = promoted_to_number(a, other)
        return _of_reals(formula)(a, other) if dtype.is_floating_point else compute(name, dtype, a, other)

    return apply


floor_divide = _of_ints_or_reals("div", reals.floor_divide)
remainder = _of_ints_or_reals("rem", reals.remainder)
trunc = _rounding(reals.trunc)


def div(a: Node, other: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor", "trunc"):
        raise ValueError(f"rounding_mode: expected None, 'floor' or 'trunc', got {rounding_mode!r}")
    if rounding_mode != "trunc":
        return floor_divide(a, other) if rounding_mode else true_divide(a, other)
    if promoted(a, other).is_floating_point:
        return trunc(true_divide(a, other))
    quotient = floor_divide(a, other)
    was_rounded_away = bit_and(_with(less, quotient, 0), _with(not_equal, remainder(a, other), 0))
    return add(quotient, was_rounded_away)


def fmod(a: Node, other: Node) -> Node:
    dtype = promoted_to_number(a, other)
    if dtype.is_floating_point:
        return compute("fmod", dtype, a, other)
    return sub(a, mul(div(a, other, rounding_mode="trunc"), other))


def power(base: Node, exponent: Node) -> Node:
    dtype = promoted_to_number(base, exponent)
    if dtype.is_floating_point:
        return _of_reals(reals.power)(base, exponent)
    if exponent.constant is None:
        return compute("pow", dtype, base, exponent)
    if exponent.constant < 0:
        raise ValueError(f"pow: expected an exponent that is not negative for an integer, got {exponent.constant}")
    base = convert(base, dtype)
    result = base if exponent.constant else convert(base.trace.literal(1), dtype)
    for bit in f"{int(exponent.constant):b}"[1:]:
        result = mul(result, result)
        result = mul(result, base) if bit == "1" else result
    return result


def _shift_type(x: Node, bits: Node) -> torch.dtype:
    dtype = promoted_to_number(x, bits)
    if dtype.is_floating_point:
        raise TypeError("shift: expected ints, got floats")
    return dtype


def _power_of_two(bits: Node) -> Node:
    """An int64, which is 0 for a shift that is negative or too long."""
    if bits.constant is not None and 0 <= bits.constant <= _MOST_SHIFT:
        return bits.trace.literal(1 << int(bits.constant))
    return compute("pow", torch.int64, bits.trace.literal(2), bits)


def left_shift(x: Node, bits: Node) -> Node:
    return narrowed(compute("mul", torch.int64, x, _power_of_two(bits)), _shift_type(x, bits))


def right_shift(x: Node, bits: Node) -> Node:
    divisor = _power_of_two(bits)
    result = compute("div", torch.int64, x, divisor)
    if divisor.constant is None:
        result = where(less(x.trace.literal(0), divisor), result, neg(_with(less, x, 0)))
    return narrowed(result, _shift_type(x, bits))


def neg(x: Node) -> Node:
    return compute("neg", promoted_to_number(x), x)


def absolute(x: Node) -> Node:
    return x if x.dtype == torch.bool else compute("abs", promoted(x), x)


def _extreme(name: str, a: Node, b: Node, shares_ties: bool = True) -> Node:
    """Unless they share it, the slope at a tie is that of `a`."""
    dtype = promoted(a, b)
    if dtype == torch.bool:
        return bit_and(a, b) if name == "min" else bit_or(a, b)
    suffix = "_sharing_ties" if shares_ties and dtype.is_floating_point else ""
    return a.trace.add(name + suffix, dtype, convert(a, dtype), convert(b, dtype))


def _extreme_of_two(name: str) -> Function:
    def apply(a: Node, other: Node) -> Node:
        if other.is_number:
            raise NotImplementedError(f"{name}: a rule has no axis to reduce; compare with a number by clamp")
        return _extreme(name, a, other)

    return apply


@functools.cache
def _slope_at_a_bound(is_number: bool) -> float:
    """That of `clamp`, which differs between releases of PyTorch."""

    def measure() -> float:
        x = torch.zeros((), dtype=torch.float32, requires_grad=True)
        clamped: Any = x.clamp(min=0.0) if is_number else x.clamp(min=x.detach())
        slopes = clamped.grad_fn(torch.ones_like(x))
        return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())

    # A new thread is outside the caller's modes, transforms and tracers.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(measure).result()


def clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    for name, bound in (("max", min), ("min", max)):
        if bound is not None:
            slope = _slope_at_a_bound(bound.is_number) if promoted(x, bound).is_floating_point else 1
            x = _extreme(name, *((x, bound) if slope else (bound, x)), shares_ties=slope == 0.5)
    return x


def hardtanh(x: Node, min_val: Node | None = None, max_val: Node | None = None, inplace: object = None) -> Node:
    raised = _extreme("max", min_val or x.trace.literal(-1), x, shares_ties=False)
    return _extreme("min", max_val or x.trace.literal(1), raised, shares_ties=False)


def full_like(x: Node, fill_value: Node, *, dtype: torch.dtype | None = None, device: object = None) -> Node:
    return convert(fill_value, dtype or x.dtype)


def _converter(dtype: torch.dtype) -> Function:
    return lambda x: convert(x, dtype)


def _is_infinite(x: Node) -> Node:
    return _with(equal, absolute(convert(x, torch.float32)), math.inf)


def _reshaped(x: Node, *axes: object, **options: object) -> Node:
    """Every value has one element, whatever its axes."""
    if any(isinstance(axis, torch.dtype) for axis in (*axes, *options.values())):
        raise NotImplementedError("view: a rule cannot read a value's bits as another type")
    return x


# Each key has all the names of its function.
_BY_NAMES: dict[str, Function] = {
    "add": add,
    "sub subtract": sub,
    "mul multiply": mul,
    "div divide": div,
    "truediv true_divide": true_divide,
    "floordiv floor_divide": floor_divide,
    "mod remainder": remainder,
    "fmod": fmod,
    "pow": power,
    "neg negative": neg,
    "abs absolute": absolute,
    "sign sgn": lambda x: convert(sub(less(x.trace.literal(0), x), _with(less, x, 0)), x.dtype),
    "min": _extreme_of_two("min"),
    "max": _extreme_of_two("max"),
    "minimum": lambda a, other: _extreme("min", a, other),
    "maximum": lambda a, other: _extreme("max", a, other),
    "clamp clip": clamp,
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "lt less": less,
    "le less_equal": at_most,
    "gt greater": lambda a, b: less(b, a),
    "ge greater_equal": lambda a, b: at_most(b, a),
    "eq": equal,
    "ne not_equal": not_equal,
    "isnan": lambda x: not_equal(x, x),
    "isinf": _is_infinite,
    "isfinite": lambda x: bit_and(equal(x, x), logical_not(_is_infinite(x))),
    "and bitwise_and": bit_and,
    "or bitwise_or": bit_or,
    "xor bitwise_xor": bit_xor,
    "invert bitwise_not": lambda x: logical_not(x) if x.dtype == torch.bool else _with(bit_xor, x, -1),
    "logical_and": _logical(bit_and),
    "logical_or": _logical(bit_or),
    "logical_xor": _logical(bit_xor),
    "logical_not": logical_not,
    "lshift bitwise_left_shift": left_shift,
    "rshift bitwise_right_shift": right_shift,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, convert(value, x.dtype), x),
    "floor": _rounding(lambda x: x.apply("floor")),
    "ceil": _rounding(reals.ceil),
    "trunc": trunc,
    "round": _rounding(lambda x: x.apply("round")),
    "frac": _of_reals(lambda x: x - reals.trunc(x)),
    "square": lambda x: compute("mul", promoted_to_number(x), x, x),
    "sqrt": _step("sqrt"),
    "rsqrt": _of_reals(lambda x: 1 / x.apply("sqrt")),
    "reciprocal": reciprocal,
    "exp": _step("exp"),
    "exp2": _step("exp2"),
    "expm1": _of_reals(reals.expm1),
    "log": _step("ln"),
    "log1p": _of_reals(reals.log1p),
    "log2": _step("log2"),
    "log10": _step("log10"),
    "sin": _step("sin"),
    "cos": _step("cos"),
    "tan": _of_reals(lambda x: x.apply("sin") / x.apply("cos")),
    "tanh": _step("tanh"),
    "erf": _of_reals(reals.erf),
    "sigmoid": _step("sigmoid"),
    "log_sigmoid logsigmoid": _of_reals(lambda x: -reals.softplus(-x)),
    "softplus": _of_reals(reals.softplus),
    "relu": lambda x, inplace=None: _extreme("max", x.trace.literal(0), x, shares_ties=False),
    "leaky_relu": _of_reals(lambda x, negative_slope=0.01: x.when(x > 0, x * negative_slope)),
    "elu": _of_reals(lambda x, alpha=1.0: x.when(x > 0, reals.expm1(x) * alpha)),
    "hardtanh": hardtanh,
    "gelu": _of_reals(reals.gelu),
    "silu": _of_reals(lambda x: x * x.apply("sigmoid")),
    "zeros_like": lambda x, dtype=None, device=None: full_like(x, x.trace.literal(False), dtype=dtype),
    "ones_like": lambda x, dtype=None, device=None: full_like(x, x.trace.literal(True), dtype=dtype),
    "full_like": full_like,
    "detach": lambda x: x.trace.add("detach", x.dtype, x) if x.dtype.is_floating_point else x,
    "pos positive clone contiguous unsqueeze squeeze view reshape flatten": _reshaped,
    "to": convert,
    "bool": _converter(torch.bool),
    "byte": _converter(torch.uint8),
    "char": _converter(torch.int8),
    "short": _converter(torch.int16),
    "int": _converter(torch.int32),
    "long": _converter(torch.int64),
    "half": _converter(torch.float16),
    "bfloat16": _converter(torch.bfloat16),
    "float": _converter(torch.float32),
    "double": _converter(torch.float64),
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
