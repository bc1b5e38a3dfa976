"""PyTorch's types and their promotion. A narrow value is wrapped or rounded after each operation, as it is there."""

import torch

from .trace import Node

_ROUNDINGS = {torch.float16: "round_to_f16", torch.bfloat16: "round_to_bf16"}
_NARROW_INTS = (torch.uint8, torch.int8, torch.int16, torch.int32)
_SERVED = (torch.bool, *_NARROW_INTS, torch.int64, *_ROUNDINGS, torch.float32)
# `promote_types` is an operator, which a caller's modes would see.
_PROMOTIONS = {(a, b): torch.promote_types(a, b) for a in _SERVED for b in _SERVED}


def _category(dtype: torch.dtype) -> int:
    return 0 if dtype == torch.bool else 2 if dtype.is_floating_point else 1


def promoted(*nodes: Node) -> torch.dtype:
    """As `torch.result_type`: a Python number counts only if it is of a higher category than every tensor."""
    dtype = torch.bool
    for node in nodes:
        if not node.is_number:
            expect_served(node.dtype)
            dtype = _PROMOTIONS[dtype, node.dtype]
    for node in nodes:
        if _category(node.dtype) > _category(dtype):
            dtype = node.trace.default_float if node.dtype.is_floating_point else torch.int64
    return dtype


def promoted_to_number(*nodes: Node) -> torch.dtype:
    dtype = promoted(*nodes)
    return torch.int64 if dtype == torch.bool else dtype


def promoted_to_float(*nodes: Node) -> torch.dtype:
    dtype = promoted(*nodes)
    return dtype if dtype.is_floating_point else nodes[0].trace.default_float


def expect_served(dtype: torch.dtype) -> None:
    if dtype not in _SERVED:
        remedy = "float" if dtype.is_floating_point or dtype.is_complex else "long"
        raise NotImplementedError(f"{dtype}: a rule cannot compute in this type; convert with .{remedy}() first")


def convert(x: Node, dtype: torch.dtype) -> Node:
    trace = x.trace
    expect_served(dtype)
    if x.dtype == dtype:
        return x._replace(is_number=False)
    if x.dtype == torch.float64 and not dtype.is_floating_point:
        # Its table was rounded to float32.
        expect_served(x.dtype)
    if dtype == torch.bool:
        zero = trace.literal(0.0 if x.dtype.is_floating_point else 0)
        return trace.add("xor", dtype, trace.add("equal", dtype, x, zero), trace.literal(True))
    if x.constant is not None and _category(dtype) > _category(x.dtype):
        x = trace.literal(float(x.constant) if dtype.is_floating_point else int(x.constant))
    if x.dtype == torch.bool or _category(x.dtype) > _category(dtype):
        x = trace.add("to_int", torch.int64, x)
    if _category(x.dtype) < _category(dtype):
        x = trace.add("to_float", torch.float32, x)
    return narrowed(x, dtype)


def narrowed(x: Node, dtype: torch.dtype) -> Node:
    """An int64 or a float32 in a type of its own category."""
    if dtype in _ROUNDINGS:
        return x.trace.add(_ROUNDINGS[dtype], dtype, x)
    if dtype in _NARROW_INTS:
        return x.trace.add("wrap", dtype, x, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return x._replace(dtype=dtype, is_number=False)


def assigned(target: Node, result: Node) -> Node:
    """An operation in place keeps the type of its target, where that can hold the result."""
    return convert(result, target.dtype) if _category(result.dtype) <= _category(target.dtype) else result


def compute(name: str, dtype: torch.dtype, *operands: Node) -> Node:
    """One step, with its operands and its result in `dtype`."""
    return narrowed(operands[0].trace.add(name, dtype, *[convert(x, dtype) for x in operands]), dtype)
