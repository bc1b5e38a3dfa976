"""Users' score and mask functions. Each part imports only those before it:

- `trace`: the steps of a rule, as the text that the native module reads.
- `promotion`: PyTorch's types, on the bools, int64 and float32 of those steps.
- `reals`: formulas in float32.
- `functions`: PyTorch's functions, as steps.
- `translate`: from the operations that a user's function did to that text.
- `symbol`: what that function is called with, and which records those operations. `torch.compile` can follow it.
- `reads`: all that a plain function's result can depend on.
- `recall`: rules that were recorded before, by what they read.
- `blocks`: PyTorch's `BlockMask`, to and from the kernels' tables.
- `apply`: all that a call needs of those.
"""

from .apply import rule_fields, with_rules
from .blocks import create_block_mask

__all__ = ["create_block_mask", "rule_fields", "with_rules"]
