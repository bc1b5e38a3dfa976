"""Turns a model's linear layers into block-sparse ones."""

from .model import sparsify

__all__ = ["sparsify"]
