"""FlashCore as an attention implementation of Hugging Face Transformers.

To a model it is eager attention: it gets eager's masks, and nothing is guessed from `is_causal` or from a window that
the layer names. That is the one meaning which every model is tested against. The speed comes from masks that are not
written out unless the model reads them (`lazy_mask.py`).
"""

import functools

from .name import NAME


def register_with_transformers() -> str:
    """Registers the implementation and returns its name, for `attn_implementation=` and `experts_implementation=`.

    `from_pretrained` then also loads models with sparse layers.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    from .._sparsify import pretrained
    from .experts import run_experts
    from .layer import attend_for_layer
    from .masks import make_mask

    AttentionInterface.register(NAME, attend_for_layer)
    AttentionMaskInterface.register(NAME, make_mask)
    # Only among attention implementations does Transformers read a meaning into "flash".
    for name in (NAME, NAME.lower()):
        ExpertsInterface.register(name, run_experts)
    pretrained.register()
    _wrap_transformers()
    return NAME


@functools.cache
def _wrap_transformers() -> None:
    """Transformers has no registry for these steps. The wrappers leave other implementations alone."""
    from .batching import allow_continuous_batching
    from .loading import check_models_at_load
    from .quantizers import keep_experts_packed

    check_models_at_load()
    keep_experts_packed()
    allow_continuous_batching()
