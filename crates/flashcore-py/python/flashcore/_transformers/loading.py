"""Looks at each model as it is built, which also holds if it is compiled later."""

import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .delta import use_delta_rule
from .documents import watch_positions
from .name import NAME
from .selection import keep_selections_as_indices

# What eager attention functions take that FlashCore serves, or that only repeats the mask.
_KNOWN_KEYWORDS = {"attention_mask", "dropout", "scaling", "softcap", "position_bias", "s_aux", "sinks"}
_KNOWN_KEYWORDS |= {"sliding_window", "is_causal"}
# The layer, its queries, keys and values.
_POSITIONAL_ARGUMENTS = 4
# These put their selection of keys into a mask only for implementations that they know by name.
_INDEXERS_THAT_ASK_FOR_EAGER = ("MiniMaxM3VLIndexer",)

# For each source file of a loaded model, the other keywords of its eager attention. They may change the result.
unknown_keywords: dict[str, tuple[str, ...]] = {}
# The classes that `_keep_own_attention_eager` has chosen.
_kept_eager: set[type] = set()


def check_models_at_load() -> None:
    choose_implementation = PreTrainedModel.get_correct_attn_implementation
    post_init = PreTrainedModel.post_init

    @functools.wraps(choose_implementation)
    def before_layers(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose_implementation(model, *arguments, **options)
        if chosen == NAME:
            for source in _sources(type(model)):
                _keep_own_attention_eager(source)
                _note_unknown_keywords(source)
                keep_selections_as_indices(source)
            # A model that is switched after its load already has layers.
            _adapt_layers(model)
        return chosen

    @functools.wraps(post_init)
    def after_layers(model: Any) -> None:
        post_init(model)
        if _asks_for_flashcore(model) and not _is_being_built_into_another(model):
            _adapt_layers(model)
            _expect_a_call(model)

    PreTrainedModel.get_correct_attn_implementation = before_layers
    PreTrainedModel.post_init = after_layers


def _asks_for_flashcore(model: Any) -> bool:
    config = vars(model).get("config")
    return getattr(config, "_attn_implementation", None) == NAME


def _own_classes(layer_class: type) -> list[type]:
    """It and its bases, but for those that every model has."""
    return [base for base in layer_class.__mro__ if base not in PreTrainedModel.__mro__]


def _sources(layer_class: type) -> Iterator[ModuleType]:
    for base in _own_classes(layer_class):
        if source := sys.modules.get(base.__module__):
            yield source


def _keep_own_attention_eager(source: ModuleType) -> None:
    """Some layers, such as GIT's text and SAM's vision, are looked up in a table of classes by the implementation."""
    for table in list(vars(source).values()):
        if isinstance(table, dict) and isinstance(table.get("eager"), type):
            table.setdefault(NAME, table["eager"])
            _kept_eager.add(table["eager"])


def _adapt_layers(model: torch.nn.Module) -> None:
    _tell_indexers_eager(model)
    watch_positions(model)
    use_delta_rule(model)


def _tell_indexers_eager(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _INDEXERS_THAT_ASK_FOR_EAGER:
            config: Any = copy.copy(layer.config)
            config._attn_implementation = "eager"
            layer.config = config


def _note_unknown_keywords(source: ModuleType) -> None:
    names = []
    for name, function in list(vars(source).items()):
        if name.endswith("eager_attention_forward") and callable(function):
            parameters = list(inspect.signature(function).parameters.values())[_POSITIONAL_ARGUMENTS:]
            names += [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    if unknown := tuple(name for name in names if name not in _KNOWN_KEYWORDS):
        unknown_keywords[source.__name__] = unknown


def _is_being_built_into_another(model: Any) -> bool:
    """The whole is judged, not its parts: a text encoder with its own attention may sit beside one that calls ours."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            owner = frame.f_locals.get("self")
            if isinstance(owner, PreTrainedModel) and owner is not model and _asks_for_flashcore(owner):
                return True
        frame = frame.f_back
    return False


def _expect_a_call(model: torch.nn.Module) -> None:
    name = type(model).__name__
    layer_classes = {type(layer) for layer in model.modules()}
    used = _globals_used_by(layer_classes)
    mask_makers = (masking_utils.create_causal_mask, masking_utils.create_bidirectional_mask)
    if any(isinstance(value, AttentionInterface) for value in used):
        if kept := sorted(layer_class.__name__ for layer_class in layer_classes & _kept_eager):
            warnings.warn(f"In {name}, {' and '.join(kept)} never calls FlashCore: it stays eager", stacklevel=4)
    elif any(value is maker for value in used for maker in mask_makers):
        # It would ask FlashCore for masks, and use them in attention that no setting can replace.
        raise NotImplementedError(
            f"attn_implementation: {name} does not let its attention be replaced; load it without {NAME!r}"
        )
    else:
        warnings.warn(f"{name} never calls FlashCore: none of its layers lets its attention be replaced", stacklevel=4)


def _globals_used_by(layer_classes: set[type]) -> list[Any]:
    """What their methods name, and in turn the functions that those name."""
    bases = {base for layer_class in layer_classes for base in _own_classes(layer_class)}
    pending = [method for base in bases for method in vars(base).values() if inspect.isfunction(method)]
    visited = set()
    used = []
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in visited:
            continue
        visited.add(function)
        for name in function.__code__.co_names:
            # The interface may also be imported inside the function, or be named as an attribute of its module.
            value = ALL_ATTENTION_FUNCTIONS if name == "ALL_ATTENTION_FUNCTIONS" else function.__globals__.get(name)
            used.append(value)
            if inspect.isfunction(value):
                pending.append(value)
    return used
