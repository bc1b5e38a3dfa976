"""Every function that rules take, against PyTorch: values and gradients at zeros, ties, negatives and large integers.

Each head has one query and one key, so its `lse` is the rule's value for that head's entries of the captured tensors.
"""

import itertools
import math
import operator
import random

import flashcore
import pytest
import torch
import torch.nn.functional as F
from flashcore._rules.functions import FUNCTIONS

REALS = [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 2.5, -2.5, 3.0, 1e-6, -0.1, 0.24, 0.26, 8.0, -9.0, 21.0, 1000.0, -8192.0]
INTS = [0, 1, -1, 2, -3, 7, 31, 33, 63, 64, 200, 46341, 2**24 + 1, 2**31 - 1, -(2**31), 2**32 + 5, -(2**40) - 3]
INTS += [2**62 + 9, 2**63 - 1, -(2**63) + 1]


def same_names(module, names):
    return {name: getattr(module, name) for name in names.split()}


def methods(names):
    return {name: operator.methodcaller(name) for name in names.split()}


OF_ONE = same_names(torch, "neg negative positive abs absolute sign sgn floor ceil trunc round square relu")
OF_ONE |= same_names(torch, "isnan isinf isfinite logical_not zeros_like ones_like clone detach flatten squeeze")
OF_ONE |= methods("bool long float half bfloat16 contiguous") | {
    "pos": operator.pos,
    "unsqueeze": lambda x: x.unsqueeze(0).squeeze(0)[None].squeeze(0),
    "view": lambda x: x.view(-1),
    "reshape": lambda x: x.reshape((-1,)),
    "to": lambda x: x.to(torch.float32).to(device=x.device),
    "full_like": lambda x: torch.full_like(x, 2.5, dtype=torch.float32),
    "clamp": lambda x: x.clamp(0, 2),
    "clip": lambda x: torch.clip(x, max=1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp_max(2),
    "pow 0": lambda x: x**0,
    "pow 2": lambda x: x**2,
    "pow 7": lambda x: x**7,
    "pow of 2": lambda x: 2**x,
    "pow of 3": lambda x: 3**x,
    "add number": lambda x: 3 + x - 100,
    "mul float": lambda x: x * 0.3,
    "div number": lambda x: x / 3 + 0.3 / x,
    "floordiv number": lambda x: x // 3,
    "mod number": lambda x: x % -3,
    "lt number": lambda x: x < 100,
}
OF_ONE_REAL = same_names(torch, "sqrt rsqrt reciprocal exp exp2 expm1 log log1p log2 log10 sin cos tan tanh erf")
OF_ONE_REAL |= {"sigmoid": torch.sigmoid, "pow 0.5": lambda x: x**0.5, "pow 1.7": lambda x: x**1.7}
OF_FLOATS = same_names(F, "softplus logsigmoid gelu silu elu leaky_relu hardtanh") | {
    "frac": torch.frac,
    "log_sigmoid": lambda x: F.logsigmoid(-x),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with beta": lambda x: F.softplus(x, beta=2, threshold=4),
    "pow -2": lambda x: x**-2,
    "sqrt of relu": lambda x: x.relu().sqrt(),
}
OF_INTS = methods("byte char short int") | {
    "invert": operator.invert,
    "bitwise_not": torch.bitwise_not,
    "lshift number": lambda x: x << 5,
    "rshift number": lambda x: x >> 3,
}
OF_TWO = same_names(operator, "add sub mul truediv floordiv mod pow lt le gt ge eq ne")
OF_TWO |= same_names(
    torch, "subtract multiply div divide true_divide floor_divide remainder fmod min max minimum maximum"
)
OF_TWO |= same_names(torch, "less less_equal greater greater_equal not_equal logical_and logical_or logical_xor")
OF_TWO |= {
    "add with alpha": lambda a, b: torch.add(a, b, alpha=2),
    "div floor": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "where": lambda a, b: torch.where(a > 1, a, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 1, 5),
    "clamp between": lambda a, b: a.clamp(min=b),
}
OF_TWO_INTS = same_names(operator, "xor lshift rshift") | {"and": operator.and_, "or": operator.or_}
OF_TWO_INTS |= same_names(torch, "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift")
DIVISIONS = ("floordiv", "mod", "floor_divide", "remainder", "fmod", "div floor", "div trunc")
# PyTorch has no gradient for these.
FLAT = ("floordiv", "floor_divide", "floordiv number")


def by_flashcore(rule, *tables):
    x = torch.zeros(1, len(tables[0]), 1, 8, device=tables[0].device)
    out = flashcore.flex_attention(x, x, x, lambda s, b, h, i, j: rule(*[t[h] for t in tables]), return_lse=True)
    return out[1].flatten().cpu()


def check(name, function, device, *operands):
    operands = [x.requires_grad_(x.dtype == torch.float32) for x in operands]
    wanted = function(*operands)
    tables = [x.to(device) for x in operands]

    def typed(*entries):
        result = function(*entries)
        assert result.dtype == wanted.dtype, name
        return result

    if not wanted.is_floating_point():
        are_equal = by_flashcore(lambda want, *entries: typed(*entries) == want, wanted.to(device), *tables)
        assert are_equal.round().all(), f"{name} at {[x[are_equal.round() == 0] for x in operands]}"
        return

    # A score must be finite, so the others are told apart inside the rule.
    def finite(x):
        return torch.where(
            x.isfinite() & (x.abs() < 1e30), x, torch.where(x.isnan(), 77.0, x.sign() * 99.0).to(x.dtype)
        )

    got = by_flashcore(lambda *entries: finite(typed(*entries)), *tables)
    tolerance = 5e-6 if wanted.dtype == torch.float32 else torch.finfo(wanted.dtype).eps
    torch.testing.assert_close(
        got, finite(wanted).float(), rtol=tolerance, atol=1e-6, msg=lambda text: f"{name}: {text}"
    )
    if wanted.requires_grad and name not in FLAT:
        is_finite = wanted.abs() < 1e30
        leaves = [x for x in operands if x.requires_grad]
        found, exact = (torch.autograd.grad(x[is_finite].sum(), leaves, allow_unused=True) for x in (got, wanted))
        for ours, theirs in zip(found, exact, strict=True):
            if theirs is not None:
                kept = is_finite & theirs.isfinite()
                torch.testing.assert_close(ours[kept], theirs[kept], rtol=2e-5, atol=1e-5, msg=lambda x: f"{name}: {x}")


def values(dtype):
    return torch.tensor(REALS if dtype.is_floating_point else INTS).to(dtype)


TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def functions_of_one(dtype):
    return OF_ONE | (OF_ONE_REAL | OF_FLOATS if dtype.is_floating_point else OF_INTS)


def check_two(name, function, device, first, second):
    a, b = (torch.stack(x) for x in zip(*itertools.product(values(first), values(second)), strict=True))
    if name in DIVISIONS:
        # For integers these are errors in PyTorch.
        kept = (b != 0) & ((b != -1) | (a != -(2**31)))
        a, b = a[kept], b[kept]
    check(name, function, device, a, b)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_functions_of_one_value(dtype):
    for name, function in functions_of_one(dtype).items():
        check(name, function, "cpu", values(dtype))


def test_real_functions_of_integers():
    for name, function in OF_ONE_REAL.items():
        check(name, function, "cpu", values(torch.int64))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *[(dtype, dtype) for dtype in (torch.float32, torch.int64, torch.int32, torch.uint8)],
        (torch.int32, torch.int64),
        (torch.uint8, torch.int8),
        (torch.int64, torch.float32),
        (torch.bfloat16, torch.float32),
    ],
    ids=str,
)
def test_functions_of_two_values(first, second):
    for name, function in (OF_TWO if second.is_floating_point else OF_TWO | OF_TWO_INTS).items():
        check_two(name, function, "cpu", first, second)


def test_the_tables_leave_no_function_out():
    tested = {*OF_ONE, *OF_ONE_REAL, *OF_FLOATS, *OF_INTS, *OF_TWO, *OF_TWO_INTS}
    assert FUNCTIONS.keys() - tested == {"double"}


def test_each_step_that_a_gpu_has_its_own_code_for(device):
    """A rule is a compilation there, so the functions of one type share a rule, and the key picks among them."""
    of_reals = [torch.round, torch.exp2, torch.log2, torch.log10, torch.sin, lambda x: x.half(), lambda x: x.bfloat16()]
    of_reals += [
        lambda x: (x * x * x * x * x * x * x) % 0.3,
        lambda x: x**1.7,
        lambda x: (x**1.5).floor(),
        lambda x: (x * 1e9).long() % 1001,
    ]
    of_ints = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.pow, operator.lt]
    of_ints += [operator.rshift, lambda a, b: a.clamp(-5, 9), lambda a, b: (a.float() / 4).long()]
    pairs = torch.tensor([pair for pair in itertools.product(INTS[::2], INTS[1::3])])
    for functions, operands in ((of_reals, [torch.tensor(REALS[1:]).abs() % 50 + 0.25]), (of_ints, pairs.T)):
        wanted = torch.stack([function(*operands) for function in functions], 1).to(device)
        tables = [x.to(device) for x in operands]

        def is_right(b, h, i, j, functions=functions, tables=tables, wanted=wanted):
            found = 0
            for key, function in enumerate(functions):
                found = torch.where(j == key, function(*[table[i] for table in tables]), found)
            if wanted.is_floating_point():
                return (found - wanted[i, j]).abs() <= 1e-6 + 1e-6 * found.abs()
            return found == wanted[i, j]

        mask = flashcore.create_block_mask(is_right, None, None, *wanted.shape, device, BLOCK_SIZE=1)
        assert mask.to_dense().all(), mask.to_dense()[0, 0].eq(0).nonzero()


def random_integer(draw, depth):
    """A function of the query, the key, a table's entry and a scalar."""
    if depth == 0:
        leaf, number = draw.randrange(6), draw.choice([*INTS[:-3], 2**15, 2**30])
        return lambda *leaves: leaves[leaf] if leaf < 3 else leaves[leaf % 2] * 0 + (leaves[3] if leaf == 3 else number)
    operations = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, torch.minimum]
    operations += [
        torch.maximum,
        lambda a, b: a // (b | 1),
        lambda a, b: a % (b | 1),
        lambda a, b: a.abs() - (a < b).long(),
    ]
    operations += [lambda a, b: torch.where(a >= b, -a, b), lambda a, b: a.int() + (a == b), lambda a, b: a << (b % 40)]
    operation, first, second = draw.choice(operations), random_integer(draw, depth - 1), random_integer(draw, depth - 1)
    return lambda *leaves: operation(first(*leaves), second(*leaves)).long()


def test_ranges_never_narrow_an_integer_that_needs_its_bits():
    draw, table, keys = random.Random(0), torch.tensor(INTS[:-2]), torch.arange(2**15)
    queries = torch.arange(len(table))[:, None]
    for case in range(150):
        function, scalar = random_integer(draw, 3), draw.choice([-32767, 32767, 32768, 2**29, -(2**31), 2**31 - 1])
        # The ends of the smallest tier of sizes.
        kept = torch.cat([keys[:8], keys[-8:]])
        wanted = function(queries, kept, table[queries], scalar).expand(len(table), -1)

        def is_right(b, h, i, j, function=function, scalar=scalar, wanted=wanted):
            key = torch.where(j < 8, j, (j + (2**15 - 16)).clamp(max=2**15 - 1))
            return function(i, key, table[i], scalar) == wanted[i, j]

        mask = flashcore.create_block_mask(is_right, None, None, *wanted.shape, "cpu", BLOCK_SIZE=32)
        assert mask.full_kv_num_blocks.item() == 1, case


def test_an_operation_in_place_keeps_its_type_and_shows_in_every_name():
    def rule(narrow, wide):
        first = second = narrow + 0
        first += wide
        return second

    check("iadd", rule, "cpu", values(torch.int16), values(torch.int64))


def test_logarithms_of_powers_are_whole():
    exponents = torch.arange(10.0)
    assert by_flashcore(lambda x: x.log2().floor(), 8**exponents).equal(3 * exponents)
    assert by_flashcore(lambda x: x.log10().floor(), 10**exponents).equal(exponents)
    assert by_flashcore(lambda x: (3.0**x == x.new_full((), 243.0)).float(), exponents).equal((exponents == 5).float())


def test_large_angles():
    angles = torch.tensor([1e5, 3e6, 123456792.0, -7e12, math.pi])
    torch.testing.assert_close(by_flashcore(torch.cos, angles), angles.cos(), rtol=0, atol=1e-6)
