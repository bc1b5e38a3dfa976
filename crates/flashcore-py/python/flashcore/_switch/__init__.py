"""Sends PyTorch's own attention to FlashCore, by replacing its kernels in the dispatcher.

No Python name is patched, so it does not matter who imported what, and tensor subclasses, tracers and compilers still
see the function that they know.
"""

import threading
from contextlib import ExitStack

import torch

NAME = "FlashCore"

_lock = threading.RLock()
_installations: list["Installation"] = []
_undo = ExitStack()


class Installation:
    """Holds the switch on until it is removed, or its `with` block ends. Dropping it changes nothing."""

    def __init__(self, is_flash_backend: bool) -> None:
        self._is_flash_backend = is_flash_backend

    def remove(self) -> None:
        """The switch goes off when the last one is removed, in whatever order. A second call does nothing."""
        with _lock:
            if self in _installations:
                _installations.remove(self)
                if not _installations:
                    _undo.close()
                _update_flash_backend()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def install() -> Installation:
    """Sends PyTorch's `scaled_dot_product_attention` and fused multi-head attention to FlashCore, in every thread.

    What FlashCore does not serve goes to PyTorch unchanged, and `explain` says why. `docs/switch.md` has the list.

    >>> x = torch.ones(1, 8, 128, 64)
    >>> with flashcore.install(), flashcore.explain() as lines:
    ...     out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    >>> len(lines)
    1
    """
    return _add(Installation(is_flash_backend=False))


def register_with_pytorch() -> None:
    """Lets `torch.nn.attention.activate_flash_attention_impl` turn the switch on."""
    torch.nn.attention.register_flash_attention_impl(
        NAME, register_fn=lambda: _add(Installation(is_flash_backend=True))
    )


def _add(installation: Installation) -> Installation:
    # They use private names of PyTorch, on which `import flashcore` should not depend.
    from . import compiler, multihead, sdpa

    with _lock:
        if not _installations:
            with ExitStack() as undo:
                undo.enter_context(compiler.apart_from_stock_graphs())
                undo.enter_context(sdpa.replaced())
                undo.enter_context(multihead.replaced())
                _undo.push(undo.pop_all())
        _installations.append(installation)
        _update_flash_backend()
    return installation


def _update_flash_backend() -> None:
    from . import sdpa

    sdpa.stand_for_flash_backend(any(installation._is_flash_backend for installation in _installations))
