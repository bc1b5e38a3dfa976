"""Users' score and mask functions. Each part imports only those before it:

- `trace`: the steps of a rule, and what it captures.
- `functions`: PyTorch's functions, as such steps.
- `symbol`: what a user's function is called with.
- `blocks`: PyTorch's `BlockMask`, to and from the kernels' tables.
- `apply`: all that a call needs of those.
"""

from .apply import create_block_mask, with_rules

__all__ = ["create_block_mask", "with_rules"]
