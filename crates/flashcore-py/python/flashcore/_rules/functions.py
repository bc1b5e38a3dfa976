"""PyTorch's functions as the steps of a trace. `FUNCTIONS` has each by its name there."""

import math
from collections.abc import Callable

from .trace import Kind, Node

# Higher whole powers go through the logarithm, and so need a positive base.
_MOST_MULTIPLIED_POWER = 16


def convert(x: Node, kind: Kind) -> Node:
    trace = x.trace
    if x.kind == kind:
        return x
    if x.constant is not None and kind > x.kind:
        return trace.literal(int(x.constant) if kind == Kind.INT else float(x.constant))
    if kind == Kind.BOOL:
        return logical_not(equal(x, trace.literal(0)))
    if kind == Kind.INT:
        return trace.add("to_int", kind, x, least=0 if x.kind == Kind.BOOL else None)
    return trace.add("to_float", kind, convert(x, Kind.INT))


def _alike(a: Node, b: Node, least_kind: Kind) -> tuple[Node, Node]:
    kind = max(a.kind, b.kind, least_kind)
    return convert(a, kind), convert(b, kind)


def _arithmetic(name: str, least: Callable[[Node, Node], int | None]) -> Callable[[Node, Node], Node]:
    """`least` bounds a result of ints from below, if it can."""

    def apply(a: Node, b: Node) -> Node:
        a, b = _alike(a, b, Kind.INT)
        return a.trace.add(name, a.kind, a, b, least=least(a, b) if a.kind == Kind.INT else None)

    return apply


def _zero_if_natural(a: Node, b: Node) -> int | None:
    return 0 if a.least is not None and b.least is not None and min(a.least, b.least) >= 0 else None


_add = _arithmetic("add", lambda a, b: None if a.least is None or b.least is None else a.least + b.least)
sub = _arithmetic("sub", lambda a, b: None if a.least is None or b.constant is None else a.least - int(b.constant))
_mul = _arithmetic("mul", _zero_if_natural)
_divide = _arithmetic("div", _zero_if_natural)
_min = _arithmetic("min", lambda a, b: None if a.least is None or b.least is None else min(a.least, b.least))
_max = _arithmetic("max", lambda a, b: max((x.least for x in (a, b) if x.least is not None), default=None))


def _bitwise(name: str) -> Callable[[Node, Node], Node]:
    def apply(a: Node, b: Node) -> Node:
        a, b = _alike(a, b, Kind.BOOL)
        if a.kind == Kind.FLOAT:
            raise TypeError(f"bitwise {name}: expected bools or ints, got floats")
        # `and_masks` and `or_masks` start from these.
        if a.kind == Kind.BOOL and a.constant == (name == "and"):
            return b
        return a.trace.add(name, a.kind, a, b, least=_zero_if_natural(a, b))

    return apply


bit_and = _bitwise("and")
bit_or = _bitwise("or")
bit_xor = _bitwise("xor")


def _or_logical(numeric: Callable[[Node, Node], Node], logical: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    """Of two bools, PyTorch's result is a bool."""
    return lambda a, b: logical(a, b) if a.kind == b.kind == Kind.BOOL else numeric(a, b)


add = _or_logical(_add, bit_or)
mul = _or_logical(_mul, bit_and)
minimum = _or_logical(_min, bit_and)
maximum = _or_logical(_max, bit_or)


def _logical(bitwise: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: bitwise(convert(a, Kind.BOOL), convert(b, Kind.BOOL))


def logical_not(x: Node) -> Node:
    return bit_xor(convert(x, Kind.BOOL), x.trace.literal(True))


def _comparison(name: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: a.trace.add(name, Kind.BOOL, *_alike(a, b, Kind.INT))


less = _comparison("less")
at_most = _comparison("at_most")
equal = _comparison("equal")


def _of_floats(name: str) -> Callable[[Node], Node]:
    return lambda x: x.trace.add(name, Kind.FLOAT, convert(x, Kind.FLOAT))


exp = _of_floats("exp")
log = _of_floats("ln")
sqrt = _of_floats("sqrt")
sigmoid = _of_floats("sigmoid")


def _with(function: Callable[[Node, Node], Node], x: Node, number: float) -> Node:
    return function(x, x.trace.literal(number))


def floor(x: Node) -> Node:
    return x.trace.add("floor", Kind.FLOAT, x) if x.kind == Kind.FLOAT else x


def neg(x: Node) -> Node:
    x = convert(x, max(x.kind, Kind.INT))
    return x.trace.add("neg", x.kind, x)


def absolute(x: Node) -> Node:
    return x if x.kind == Kind.BOOL else x.trace.add("abs", x.kind, x, least=0 if x.kind == Kind.INT else None)


def where(condition: Node, input: Node, other: Node) -> Node:
    if condition.kind != Kind.BOOL:
        raise TypeError(f"where: expected a bool condition, got {condition.kind.name.lower()}")
    a, b = _alike(input, other, Kind.BOOL)
    return a.trace.add("where", a.kind, condition, a, b, least=_zero_if_natural(a, b))


def true_divide(a: Node, b: Node) -> Node:
    return _divide(*_alike(a, b, Kind.FLOAT))


def floor_divide(a: Node, b: Node) -> Node:
    return floor(_divide(a, b))


def trunc(x: Node) -> Node:
    return where(_with(less, x, 0), neg(floor(neg(x))), floor(x))


def div(a: Node, b: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        magnitude = floor_divide(absolute(a), absolute(b))
        return where(bit_xor(_with(less, a, 0), _with(less, b, 0)), neg(magnitude), magnitude)
    return floor_divide(a, b) if rounding_mode == "floor" else true_divide(a, b)


def remainder(a: Node, b: Node) -> Node:
    a, b = _alike(a, b, Kind.INT)
    if a.kind == Kind.FLOAT:
        return sub(a, mul(floor_divide(a, b), b))
    return a.trace.add("rem", Kind.INT, a, b, least=_zero_if_natural(b, b))


def power(base: Node, exponent: Node) -> Node:
    number = exponent.constant
    if number == 0.5:
        return sqrt(base)
    if number is not None and abs(number) <= _MOST_MULTIPLIED_POWER and number == int(number):
        product = convert(base.trace.literal(1), max(base.kind, exponent.kind, Kind.INT))
        for _ in range(abs(int(number))):
            product = mul(product, base)
        return true_divide(base.trace.literal(1), product) if number < 0 else product
    magnitude = where(_with(equal, exponent, 0), base.trace.literal(1.0), exp(mul(exponent, log(absolute(base)))))
    # A negative base has a power only if that is whole.
    is_odd = _with(equal, _with(remainder, exponent, 2), 1)
    signed = where(is_odd, neg(magnitude), magnitude)
    of_negative = where(equal(floor(exponent), exponent), signed, base.trace.literal(math.nan))
    result = where(_with(less, base, 0), of_negative, magnitude)
    if Kind.FLOAT in (base.kind, exponent.kind):
        return result
    return convert(floor(_with(add, result, 0.5)), Kind.INT)


def clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _power_of_two(bits: Node) -> Node:
    if bits.constant is None:
        raise NotImplementedError("shift: a rule can shift only by a number that is written in it")
    return bits.trace.literal(1 << int(bits.constant))


def log1p(x: Node) -> Node:
    return log(_with(add, x, 1.0))


def softplus(x: Node) -> Node:
    return add(_with(maximum, x, 0.0), log1p(exp(neg(absolute(x)))))


def _filled(x: Node, number: int) -> Node:
    return convert(x.trace.literal(bool(number)), x.kind)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "divide": div,
    "truediv": true_divide,
    "true_divide": true_divide,
    "floordiv": floor_divide,
    "floor_divide": floor_divide,
    "mod": remainder,
    "remainder": remainder,
    "pow": power,
    "neg": neg,
    "pos": lambda x: x,
    "abs": absolute,
    "sign": lambda x: convert(sub(less(x.trace.literal(0), x), _with(less, x, 0)), x.kind),
    "min": minimum,
    "minimum": minimum,
    "max": maximum,
    "maximum": maximum,
    "clamp": clamp,
    "clip": clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "lt": less,
    "le": at_most,
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: at_most(b, a),
    "eq": equal,
    "ne": lambda a, b: logical_not(equal(a, b)),
    "and": bit_and,
    "bitwise_and": bit_and,
    "or": bit_or,
    "bitwise_or": bit_or,
    "xor": bit_xor,
    "bitwise_xor": bit_xor,
    "invert": lambda x: logical_not(x) if x.kind == Kind.BOOL else _with(bit_xor, x, -1),
    "logical_and": _logical(bit_and),
    "logical_or": _logical(bit_or),
    "logical_xor": _logical(bit_xor),
    "logical_not": logical_not,
    "lshift": lambda x, bits: mul(x, _power_of_two(bits)),
    "rshift": lambda x, bits: floor_divide(x, _power_of_two(bits)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, convert(value, x.kind), x),
    "floor": floor,
    "ceil": lambda x: neg(floor(neg(x))),
    "trunc": trunc,
    "square": lambda x: mul(x, x),
    "sqrt": sqrt,
    "rsqrt": lambda x: true_divide(x.trace.literal(1), sqrt(x)),
    "reciprocal": lambda x: true_divide(x.trace.literal(1), x),
    "exp": exp,
    "exp2": lambda x: exp(_with(mul, x, math.log(2))),
    "log": log,
    "log1p": log1p,
    "log2": lambda x: _with(true_divide, log(x), math.log(2)),
    "log10": lambda x: _with(true_divide, log(x), math.log(10)),
    "sin": _of_floats("sin"),
    "cos": _of_floats("cos"),
    "tanh": _of_floats("tanh"),
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: neg(softplus(neg(x))),
    "softplus": softplus,
    "relu": lambda x, inplace=None: _with(maximum, x, 0),
    "silu": lambda x, inplace=None: mul(x, sigmoid(x)),
    "zeros_like": lambda x: _filled(x, 0),
    "ones_like": lambda x: _filled(x, 1),
    "full_like": lambda x, fill_value: convert(fill_value, x.kind),
    "float": lambda x: convert(x, Kind.FLOAT),
    "double": lambda x: convert(x, Kind.FLOAT),
    "int": lambda x: convert(x, Kind.INT),
    "long": lambda x: convert(x, Kind.INT),
    "bool": lambda x: convert(x, Kind.BOOL),
    "type_as": lambda x, other: convert(x, other.kind),
}
FUNCTIONS["bitwise_not"] = FUNCTIONS["invert"]
