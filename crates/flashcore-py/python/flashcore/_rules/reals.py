"""Formulas in float32. Each is written so that its derivative is PyTorch's too, also at zeros and ties."""

import math
from collections.abc import Callable

import torch

from .trace import Node

# Higher whole powers go through the logarithm.
_MOST_MULTIPLIED_POWER = 16
# Below this magnitude a Taylor series replaces a difference that would cancel.
_NEAR_ZERO = 0.25
_SERIES_TERMS = 6
# Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
_ERF_RATE = 0.3275911
_ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_GELU_CUBIC = 0.044715


def _binary(name: str, is_reflected: bool = False) -> Callable[["Real", "Real | float"], "Real"]:
    def method(self: "Real", other: "Real | float") -> "Real":
        return self.like(other).apply(name, self) if is_reflected else self.apply(name, other)

    return method


class Real:
    """A node of float32, with Python's operators. A comparison gives a node of bool."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def like(self, value: "Real | float") -> "Real":
        return value if isinstance(value, Real) else Real(self.node.trace.literal(float(value)))

    def apply(self, name: str, *others: "Real | float") -> "Real":
        return Real(self.node.trace.add(name, torch.float32, self.node, *[self.like(x).node for x in others]))

    def when(self, condition: Node, otherwise: "Real | float") -> "Real":
        return Real(self.node.trace.add("where", torch.float32, condition, self.node, self.like(otherwise).node))

    def equals(self, other: "Real | float") -> Node:
        return self.node.trace.add("equal", torch.bool, self.node, self.like(other).node)

    def __lt__(self, other: "Real | float") -> Node:
        return self.node.trace.add("less", torch.bool, self.node, self.like(other).node)

    def __gt__(self, other: "Real | float") -> Node:
        return self.like(other) < self

    def __neg__(self) -> "Real":
        return self.apply("neg")

    def __abs__(self) -> "Real":
        return self.apply("abs")

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", is_reflected=True)
    __truediv__ = _binary("div")
    __rtruediv__ = _binary("div", is_reflected=True)


def _polynomial(x: Real, coefficients: list[float]) -> Real:
    """The first coefficient is the constant's."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def ceil(x: Real) -> Real:
    return -(-x).apply("floor")


def trunc(x: Real) -> Real:
    return ceil(x).when(x < 0, x.apply("floor"))


def _remainder_by_constant(a: Real, b: Real) -> Real:
    """It has the sign of `b`."""
    b = b.apply("detach")
    rest = a.apply("fmod", b)
    return (rest + b).when(rest.when(b > 0, -rest) < 0, rest)


def floor_divide(a: Real, b: Real) -> Real:
    """It agrees with the remainder, which `floor(a / b)` does not where the quotient rounds up to a whole number."""
    return (a / b).apply("detach").when(b.equals(0), ((a - _remainder_by_constant(a, b)) / b).apply("round"))


def remainder(a: Real, b: Real) -> Real:
    rest = _remainder_by_constant(a, b)
    if b.node.constant is not None:
        return rest
    # This is 0, and has the slope by `b`. That of `fmod` would come from a rounded quotient.
    by_divisor = (b.apply("detach") - b) * floor_divide(a, b)
    return rest + by_divisor.when(by_divisor.equals(0), 0)


def power(base: Real, exponent: Real) -> Real:
    number = exponent.node.constant
    if number is not None and abs(number) == 0.5:
        return base.apply("sqrt") if number > 0 else 1 / base.apply("sqrt")
    if number is not None and abs(number) <= _MOST_MULTIPLIED_POWER and number == int(number):
        product = base if number else base.like(1)
        for _ in range(abs(int(number)) - 1):
            product = product * base
        return 1 / product if number < 0 else product
    if base.node.constant == 2:
        return exponent.apply("exp2")
    if base.node.constant is not None and base.node.constant >= 0:
        return base.apply("pow", exponent)
    # A negative base has a power only if that is whole.
    is_negative = base < 0
    magnitude = (-base).when(is_negative, base).apply("pow", exponent)
    sign = base.like(1).when(((exponent * 0.5).apply("floor") * 2).equals(exponent), -1)
    return magnitude * sign.when(exponent.apply("floor").equals(exponent), math.nan).when(is_negative, 1)


def log1p(x: Real) -> Real:
    """The second term restores what `x` lost when it was added to 1."""
    total = 1 + x
    return total.apply("ln") + ((x - (total - 1)) / total).when(abs(x) < 0.5, 0).apply("detach")


def expm1(x: Real) -> Real:
    series = x * _polynomial(x, [1 / math.factorial(term + 1) for term in range(_SERIES_TERMS)])
    return series.when(abs(x) < _NEAR_ZERO, x.apply("exp") - 1)


def _upper_tail(x: Real) -> Real:
    """`erfc(|x|)`."""
    t = 1 / (1 + _ERF_RATE * (-x).when(x < 0, x))
    return t * _polynomial(t, list(_ERF_COEFFICIENTS)) * (-(x * x)).apply("exp")


def erf(x: Real) -> Real:
    terms = range(_SERIES_TERMS - 2)
    coefficients = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    magnitude = 1 - _upper_tail(x)
    return (x * _polynomial(x * x, coefficients)).when(abs(x) < _NEAR_ZERO, (-magnitude).when(x < 0, magnitude))


def gelu(x: Real, approximate: str = "none") -> Real:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + _GELU_CUBIC * x * x * x)).apply("sigmoid")
    if approximate != "none":
        raise ValueError(f"approximate: expected 'none' or 'tanh', got {approximate!r}")
    tail = 0.5 * _upper_tail(x * math.sqrt(0.5))
    return x * tail.when(x < 0, 1 - tail)


def softplus(x: Real, beta: Real | None = None, threshold: Real | float = 20) -> Real:
    scaled = x if beta is None else x * beta
    smooth = log1p(scaled.apply("exp"))
    return x.when(scaled > threshold, smooth if beta is None else smooth / beta)
