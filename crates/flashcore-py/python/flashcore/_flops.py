"""What `FlopCounterMode` counts for each operator.

As for PyTorch's own attention, the counts come from shapes alone: masks, windows and lengths do not lower them.
"""

import math
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from . import _permute  # noqa: F401 (only Transformers would define its operator)
from ._call import unflatten
from ._gradients import RESULTS

# Importing it also imports Triton, which would slow every `import flashcore`.
_COUNTER = "torch.utils.flop_counter"


def _scores(call: Any) -> int:
    """`call` has a shape in the place of each tensor."""
    rows = math.prod(call.q[:-1])
    if call.has("key_indices"):
        return rows * call.get("key_indices")[-1]
    if call.has("page_table"):
        return rows * call.get("page_table")[-1] * call.k[1]
    if call.has("cu_seqlens_k"):
        # As if the sequences were equally long.
        return rows * call.k[0] // max(call.get("cu_seqlens_k")[0] - 1, 1)
    return rows * call.k[-2 if call.heads_first else -3]


def _attention(*flat: Any, **named: Any) -> int:
    call: Any = unflatten(*flat)
    return 2 * _scores(call) * (call.q[-1] + call.v[-1])


def _attention_backward(*arguments: Any, **named: Any) -> int:
    """The scores again, and the gradients of the weights, values, queries and keys."""
    call: Any = unflatten(*arguments[len(RESULTS) :])
    return 2 * _scores(call) * (3 * call.q[-1] + 2 * call.v[-1])


def _grouped(a: Any, b: Any, offs: Any, bias: Any, gather: Any, *rest: Any, **named: Any) -> int:
    rows = a[0] if gather is None else gather[0]
    return 2 * rows * a[1] * b[-1]


def _quantized_grouped(a: Any, *rest: Any, out_shape: Any) -> int:
    gated = rest[9]
    return 2 * math.prod(out_shape) * (2 if gated else 1) * a[1]


def _sparse_product(
    values: Any,
    dense: Any,
    bias: Any,
    crow: Any,
    col: Any,
    rows: int,
    columns: int,
    sparse_first: bool,
    *rest: Any,
    out_shape: Any,
) -> int:
    """Only stored blocks count."""
    return 2 * math.prod(out_shape[:-2]) * math.prod(values[-3:]) * dense[-1 if sparse_first else -2]


def _sampled_product(a: Any, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _delta_rule(q: Any, k: Any, v: Any, *rest: Any, **named: Any) -> int:
    """Each token reads its state twice and updates it once."""
    return 6 * math.prod(v) * q[-1]


def _delta_rule_backward(*arguments: Any, **named: Any) -> int:
    """Each of those three products has two gradients."""
    return 2 * _delta_rule(*arguments)


def _no_product(*arguments: Any, **named: Any) -> int:
    return 0


FORMULAS: dict[str, Callable[..., int]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "delta_rule": _delta_rule,
    "delta_rule_in_pool": _delta_rule,
    "delta_rule_backward": _delta_rule_backward,
    "grouped_mm": _grouped,
    "quantized_grouped_mm": _quantized_grouped,
    "bsr_matmul": _sparse_product,
    "sampled_matmul": _sampled_product,
    **dict.fromkeys(("merge", "append", "append_and_rotate", "copy_pages", "permute", "refuse_gradient"), _no_product),
    **dict.fromkeys(("classify_blocks", "read_block_lists"), _no_product),
}


def _register(counter: ModuleType) -> None:
    for name, formula in FORMULAS.items():
        counter.register_flop_formula(getattr(torch.ops.flashcore, name))(formula)


class _CounterFinder:
    """Registers the formulas as the counter's module is imported. A counter copies them when it is made."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        loader.exec_module = execute_and_register
        return spec


def register_when_needed() -> None:
    """The operators must be defined."""
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _CounterFinder)
