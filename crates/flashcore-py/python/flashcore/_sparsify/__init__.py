"""Turns a model's linear layers into block-sparse ones, and saves and loads such a model through Transformers."""

import sys

from .._linear import BlockSparseLinear, observers
from .model import sparsify

__all__ = ["sparsify"]


def _connect_with_transformers(layer: BlockSparseLinear) -> None:
    """A layer can be put into a model by hand, so nothing later would show that the model needs care when it is saved.

    Importing Transformers takes seconds, and is left to the program.
    """
    modeling = sys.modules.get("transformers.modeling_utils")
    steps = ("convert_and_load_state_dict_in_model", "remove_tied_weights_from_state_dict", "revert_weight_conversion")
    if all(hasattr(modeling, step) for step in steps):
        from . import pretrained

        pretrained.connect(layer)


observers.append(_connect_with_transformers)
