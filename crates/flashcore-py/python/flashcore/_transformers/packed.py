"""A Transformers module of experts whose weights stay in 8 or 4 bits.

It keeps the model's own class as a base, and so its gate, biases and norms. Its parameters have the names and shapes
that they have in the checkpoint, so that it saves what it loaded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._quantized import BYTES, E4M3, E8M0, Quantized, without_casting
from .._sharded import is_dtensor

MX_BLOCK = 32


class Layout(NamedTuple):
    """How a checkpoint stores a projection's stack of experts."""

    # What follows the projection's name in those of its two tensors.
    values_suffix: str
    scales_suffix: str
    values_dtype: torch.dtype
    scales_dtype: torch.dtype
    # The stored rows and columns that share a scale. With None, a whole matrix or each half of one does.
    block: tuple[int, int] | None


# The values are `[experts, outputs, inputs / 32, 16]`.
GPT_OSS_MXFP4 = Layout("_blocks", "_scales", torch.uint8, torch.uint8, (1, MX_BLOCK))


class PackedExperts(nn.Module):
    """Mixed into the class of a module of experts by `pack`."""

    # The model's own class, and the shape of each projection in it.
    wide_class: type
    wide_shapes: dict[str, tuple[int, int, int]]
    layout: Layout
    # Whether the stored matrices are `[inputs, outputs]`.
    has_inputs_first: bool
    # Whether the scales' blocks start anew at the second half of `gate_up_proj`, and not at a multiple of the block.
    has_split_scales = False

    def stored(self, projection: str) -> tuple[Tensor, Tensor]:
        """The values and the scales of one."""
        layout = self.layout
        return getattr(self, projection + layout.values_suffix), getattr(self, projection + layout.scales_suffix)

    def stored_tensors(self) -> list[Tensor]:
        return [tensor for projection in self.wide_shapes for tensor in self.stored(projection)]

    def matrices(self, projection: str) -> list[Quantized]:
        """One stack, or else one for the gates and one for their partners."""
        values, scales = self.stored(projection)
        if values.dim() == 4:
            values = values.flatten(2)
        block = self.layout.block
        if block is None:
            scales = scales.reshape(len(values), -1, 1)
            block = (-(-values.shape[1] // scales.shape[1]), values.shape[2])
        if self.has_split_scales and projection == "gate_up_proj":
            return [Quantized(*half, block) for half in zip(values.chunk(2, 1), scales.chunk(2, 1), strict=True)]
        return [Quantized(values, scales, block)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedExperts":
        return super()._apply(without_casting(fn, *self.stored_tensors()), recurse)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class has no name that `pickle` could import."""
        return _new_packed, (self.wide_class, type(self).forward), self.__getstate__()


@functools.cache
def _packed_class(wide_class: type, forward: Callable[..., Tensor]) -> type:
    members = {"wide_class": wide_class, "forward": forward, "__module__": __name__}
    return type(wide_class.__name__, (PackedExperts, wide_class), members)


def _new_packed(wide_class: type, forward: Callable[..., Tensor]) -> object:
    return object.__new__(_packed_class(wide_class, forward))


def projections_of(module: nn.Module) -> list[str]:
    """Its stacks of experts, if it is a module that takes an `experts_implementation`."""
    if not hasattr(module, "is_concatenated"):
        return []
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    weights = [getattr(module, name, None) for name in names]
    return names if all(isinstance(weight, nn.Parameter) and weight.dim() == 3 for weight in weights) else []


def pack(experts: Any, layout: Layout, forward: Callable[..., Tensor]) -> None:
    """Gives a module on the meta device the parameters of `layout` and this `forward`, whatever its model asks for."""
    is_4_bit = layout.values_dtype != E4M3
    experts.wide_shapes = {name: tuple(getattr(experts, name).shape) for name in projections_of(experts)}
    experts.layout = layout
    experts.has_inputs_first = experts.is_transposed and not is_4_bit
    for name, (count, rows, columns) in experts.wide_shapes.items():
        if experts.is_transposed and is_4_bit:
            rows, columns = columns, rows
        shape: tuple[int, ...] = (count, rows, columns // 2 if is_4_bit else columns)
        if layout == GPT_OSS_MXFP4:
            shape = (count, rows, columns // MX_BLOCK, MX_BLOCK // 2)
        halves = 2 if name == "gate_up_proj" else 1
        grid = (halves, 1) if layout.block is None else (-(-rows // layout.block[0]), -(-columns // layout.block[1]))
        delattr(experts, name)
        values = torch.empty(shape, dtype=layout.values_dtype, device="meta")
        scales = torch.empty((count, *grid), dtype=layout.scales_dtype, device="meta")
        experts.register_parameter(name + layout.values_suffix, nn.Parameter(values, requires_grad=False))
        experts.register_parameter(name + layout.scales_suffix, nn.Parameter(scales, requires_grad=False))
    experts.__class__ = _packed_class(experts.__class__, forward)


def check_loaded(name: str, experts: PackedExperts) -> None:
    """Checks the types and shapes that a checkpoint gave it, and freezes them."""
    layout = experts.layout
    for projection in experts.wide_shapes:
        values, scales = experts.stored(projection)
        if values.dtype not in ((E4M3,) if layout.values_dtype == E4M3 else BYTES):
            raise ValueError(
                f"{name}.{projection}: expected {layout.values_dtype} in the checkpoint, got {values.dtype}"
            )
        if scales.dtype not in (torch.float32, E8M0, torch.uint8):
            scales.data = scales.data.float()
        values.requires_grad_(False)
        scales.requires_grad_(False)
        if is_dtensor(values):
            expect_whole_blocks(f"{name}.{projection}", values, layout.block)
        else:
            _check_grid(f"{name}.{projection}{layout.scales_suffix}", experts.matrices(projection))


def _check_grid(name: str, matrices: list[Quantized]) -> None:
    for stack in matrices:
        count, rows, _ = stack.values.shape
        grid = (count, -(-rows // stack.block[0]), -(-stack.columns() // stack.block[1]))
        if stack.scales.shape != grid:
            expected = f"shape {list(grid)} for blocks of {list(stack.block)}"
            raise ValueError(f"{name}: expected {expected} in the checkpoint, got {list(stack.scales.shape)}")


def expect_whole_blocks(name: str, weight: Any, block: tuple[int, int] | None) -> None:
    """Transformers shards a DTensor's values and scales separately, so they match only if it cuts between blocks.

    With no `block`, only a stack's first axis may be sharded.
    """
    stacks = int(weight.dim() > 2)
    for mesh_axis, placement in enumerate(weight.placements):
        axis = getattr(placement, "dim", None)
        if axis is None or axis % weight.dim() < stacks:
            continue
        axis %= weight.dim()
        # A packed placement cuts the gates and their partners alike.
        parts = weight.device_mesh.size(mesh_axis) * getattr(placement, "split_factor", 1)
        if block is None or weight.dim() > 3 or weight.shape[axis] % (parts * block[axis - stacks]):
            cause = f"{parts} shards of its length {weight.shape[axis]} would cut through blocks that share a scale"
            raise NotImplementedError(f"{name}: {cause}; use fewer processes, or shard only whole experts")


def unpack(experts: Any, dtype: torch.dtype) -> None:
    """Makes it the model's own module again, with its weights rounded to `dtype`."""
    layout = experts.layout
    for name, shape in experts.wide_shapes.items():
        stacks = experts.matrices(name)
        wide = stacks[0].values.new_empty(shape, dtype=dtype)
        as_stored = wide if experts.is_transposed == experts.has_inputs_first else wide.mT
        for stack, part in zip(stacks, as_stored.chunk(len(stacks), dim=1), strict=True):
            stack.widen_into(part)
        delattr(experts, name + layout.values_suffix)
        delattr(experts, name + layout.scales_suffix)
        experts.register_parameter(name, nn.Parameter(wide))
    experts.__class__ = experts.wide_class
