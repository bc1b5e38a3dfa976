"""Says which modules are linear layers, and what stands in for each."""

import operator

import torch
from torch import Tensor, fx, nn

from .._linear import BlockSparseLinear
from .._parts import BsrParts

_SYMBOLS: dict[object, str] = {operator.matmul: "@", torch.matmul: "@", operator.add: "+", torch.add: "+"}
_PRODUCTS = {"((x @ weight.T) + bias)", "(x @ weight.T)"}
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith(("_forward", "_backward", "_is_full_backward"))]
# What Accelerate adds to a module, to move its tensors. It is bound to that module.
_PLACEMENT = {"forward", "_old_forward", "_hf_hook"}


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is `[in, out]`, as that of Transformers' `Conv1D` is."""
    return layer.is_transposed if isinstance(layer, BlockSparseLinear) else type(layer).__name__ == "Conv1D"


def _formula(node: object) -> str:
    if not isinstance(node, fx.Node):
        return str(node)
    if node.op in ("placeholder", "get_attr"):
        return "x" if node.op == "placeholder" else str(node.target)
    parts = [_formula(argument) for argument in (*node.args, *node.kwargs.values())]
    if node.target is getattr:
        return ".".join(parts)
    if node.target is nn.functional.linear and len(parts) > 1 and parts[1] == "weight":
        product = f"({parts[0]} @ weight.T)"
        return product if parts[2:] in ([], ["None"]) else f"({product} + {parts[2]})"
    return "(" + f" {_SYMBOLS.get(node.target, '?')} ".join(parts) + ")"


def _only_multiplies(layer: nn.Linear) -> bool:
    """A subclass with a `forward` of its own may compute anything, so that is read, in both modes."""
    if type(layer).forward is nn.Linear.forward:
        return True
    mode = layer.training
    try:
        for layer.training in (False, True):
            *steps, output = fx.Tracer().trace(layer).nodes
            formula = _formula(output.args[0])
            has_bias = layer.bias is not None
            if formula not in _PRODUCTS or ("bias" in formula) != has_bias or not all(step.users for step in steps):
                return False
    except Exception:  # Code that cannot be traced does more than a product.
        return False
    finally:
        layer.training = mode
    return True


def is_linear(layer: nn.Module) -> bool:
    """Whether a sparse layer with all its blocks would compute and store the same."""
    if isinstance(layer, BlockSparseLinear):
        return layer.activation is None and type(layer).forward is BlockSparseLinear.forward
    if not isinstance(layer, nn.Linear) and not is_transposed(layer):
        return False
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    weight = tensors.get("weight")
    if type(weight) is not nn.Parameter or not tensors.keys() <= {"weight", "bias"}:
        return False
    if weight.dim() != 2 or not weight.is_floating_point() or weight.element_size() < 2:
        return False
    if "forward" in vars(layer) and "_hf_hook" not in vars(layer):
        return False
    return not isinstance(layer, nn.Linear) or _only_multiplies(layer)


def stored_weight(layer: nn.Module) -> Tensor:
    weight = layer.dense_weight() if isinstance(layer, BlockSparseLinear) else layer.weight
    assert isinstance(weight, Tensor)
    return weight.detach()


def stand_in(layer: nn.Module, parts: BsrParts) -> BlockSparseLinear:
    """`parts` are blocks of the layer's weight as it stores it. Its bias, hooks and notes carry over."""
    sparse = BlockSparseLinear(parts._replace(transposed=is_transposed(layer))).train(layer.training)
    sparse.values.requires_grad_(parts.scales is None and getattr(layer.weight, "requires_grad", True))
    sparse.bias = getattr(layer, "bias", None)
    for name, value in vars(layer).items():
        if name in _HOOK_TABLES or (name not in _PLACEMENT and not hasattr(sparse, name)):
            vars(sparse)[name] = value
    return sparse
