"""A linear layer with a block-sparse weight."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._operators import activation_name
from ._parts import BsrParts, blocks_of
from ._patterns import is_coo
from ._products import multiply
from ._pruning import by_magnitude, expect_pruning, parts_at
from ._quantized import E4M3, quantize_blocks, without_casting
from ._routing import autocast, expect_tensors
from ._sparse_tensors import sparse_parts
from ._state import SCALES, expect_known_version, expect_matching_scales, is_stand_in, new_stand_in
from ._traced_weight import TracedWeight
from ._weight import Weight

# Each is called with a layer that is new or about to be saved, to connect it with libraries that are imported by then.
observers: list[Callable[["BlockSparseLinear"], None]] = []


class BlockSparseLinear(nn.Module):
    """A linear layer, `activation(x @ weight.T + bias)`, whose weight stores only some of its blocks.

    It maps `[..., in_features]` to `[..., out_features]`, and training changes only the stored blocks. They are the
    parameter `values`, of `[blocks, block rows, block columns]`, in the order of `crow_indices` and `col_indices`.
    `from_dense` makes a layer by pruning a dense weight, and `quantize` stores its blocks in 8 bits.

    Args:
        weight: A `torch.sparse_bsr` tensor or a SciPy matrix of `[out_features, in_features]`. It is copied.
        bias: `[out_features]`. It is copied.
        activation: "relu", "gelu" or "silu". Without one the layer is also an `nn.Linear`.
        scales: One for each stored block, if `weight` is `float8_e4m3fn`. The layer then takes inputs in the type of
            its bias, or else in the default type, until `to` gives it another.

    Raises:
        TypeError: If `weight` is dense or not of a floating-point type, or its type does not go with `scales`.
        ValueError: If `bias` or `scales` has the wrong shape, or `activation` is unknown.

    Example:
        >>> layer = BlockSparseLinear((2 * torch.eye(4)).to_sparse_bsr((2, 2)), torch.ones(4))
        >>> assert layer(torch.ones(4)).tolist() == [3.0, 3.0, 3.0, 3.0]
        >>> assert layer.quantize().values.dtype == torch.float8_e4m3fn
    """

    crow_indices: Tensor
    col_indices: Tensor
    shape: Tensor
    # Only a quantized layer has this buffer.
    scales: Tensor
    bias: nn.Parameter | None
    # The type that a quantized layer computes in. Any other layer has None, and computes in the type of its values.
    wide_dtype: torch.dtype | None = None
    activation: str | None = None
    # Whether its blocks and `weight` are `[in_features, out_features]`, as in GPT-2.
    is_transposed = False
    assignments = 0

    def __init__(
        self, weight: Any, bias: Tensor | None = None, *, activation: str | None = None, scales: Tensor | None = None
    ) -> None:
        nn.Module.__init__(self)
        if getattr(weight, "format", None) in ("csc", "coo"):
            weight = weight.tocsr()
        parts = weight if isinstance(weight, BsrParts) else sparse_parts("weight", weight)
        is_by_column = parts is not None and parts.transposed and parts is not weight
        if parts is None or is_by_column or is_coo(parts.indices) or parts.values.dim() != 3:
            raise TypeError("weight: expected a BSR or CSR matrix; for a dense one see BlockSparseLinear.from_dense")
        if not parts.values.is_floating_point():
            raise TypeError(f"weight: expected floating-point values, got {parts.values.dtype}")
        scales = parts.scales if scales is None else scales
        expect_matching_scales(parts.values, scales)
        self.out_features = parts.length(0)
        self.in_features = parts.length(1)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"bias: expected shape [{self.out_features}], got {list(bias.shape)}")
        self.is_transposed = parts.transposed
        self.activation = activation_name(activation) or None
        self.values = nn.Parameter(parts.values.detach().clone(memory_format=torch.contiguous_format))
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))
        self.register_buffer("crow_indices", parts.indices[0].to(torch.int64, copy=True))
        self.register_buffer("col_indices", parts.indices[1].to(torch.int64, copy=True))
        self.register_buffer("shape", torch.tensor(parts.shape, device=parts.values.device))
        if scales is not None:
            own_scales = scales.detach().to(self.values.device, torch.float32, copy=True)
            self._set_values(self.values, own_scales, torch.get_default_dtype() if bias is None else bias.dtype)
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._announce()

    def _announce(self) -> None:
        if type(self) is BlockSparseLinear and self.activation is None and not self.is_transposed:
            self.__class__ = _AsLinear
        for observe in observers:
            observe(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not is_stand_in(value) and not (isinstance(value, Weight) and value.is_whole and value.layer is self):
            raise NotImplementedError(
                "weight: a sparse layer cannot share a dense parameter; assign to `weight.data` to copy its values"
            )

    @classmethod
    def from_dense(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        block: tuple[int, int],
        density: float | None = None,
        activation: str | None = None,
    ) -> "BlockSparseLinear":
        """Keeps the blocks that are not all zero, or that share of all blocks with the largest sums of squares.

        The block shape need not divide the weight's. From a weight on the meta device it makes a layer with room for
        that share, for `load_state_dict` to fill.
        """
        expect_tensors(weight=weight)
        if weight.dim() != 2:
            raise ValueError(f"weight: expected 2 axes [out_features, in_features], got shape {list(weight.shape)}")
        expect_pruning(block, density)
        return cls(by_magnitude(weight.detach(), block, density), bias, activation=activation)

    def quantize(self) -> "BlockSparseLinear":
        """Rounds the stored blocks to `float8_e4m3fn`, with a float32 scale for each, and returns the layer.

        Inputs keep their type. The blocks no longer train, but gradients still reach the input and the bias.
        """
        if self.wide_dtype is None:
            self._expect_blocks_once()
            self._set_values(*quantize_blocks(self.values), self.values.dtype)
        return self

    def dequantize(self) -> "BlockSparseLinear":
        """Widens quantized blocks to the layer's type, and returns the layer. They stay frozen."""
        if self.wide_dtype is not None:
            self._set_values(self._parts(False).widened(self.wide_dtype).values, None, None)
        return self

    def _expect_blocks_once(self) -> None:
        if not self.col_indices.is_meta:
            places = self._parts(False).block_rows() * self._stored_shape()[1] + self.col_indices
            if len(places.unique()) < len(places):
                raise ValueError("col_indices: a layer that has a block twice cannot be quantized")

    def _set_values(self, values: Tensor, scales: Tensor | None, wide_dtype: torch.dtype | None) -> None:
        """Changes the format of its blocks. `values` stays the same parameter, as it does in `to`."""
        self.values.requires_grad_(False)
        self.values.grad = None
        self.values.data = values.detach()
        self.wide_dtype = wide_dtype
        if scales is None:
            del self.scales
        else:
            self.register_buffer(SCALES, scales)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BlockSparseLinear":
        if self.wide_dtype is None:
            return super()._apply(fn, recurse)
        super()._apply(without_casting(fn, self.values, self.scales), recurse)
        self.wide_dtype = fn(self.values.new_empty(0, dtype=self.wide_dtype)).dtype
        return self

    @property
    def weight_dtype(self) -> torch.dtype:
        """The type of `weight` and of the input."""
        return self.wide_dtype or self.values.dtype

    @property
    def weight(self) -> Tensor:
        """Stands in for that of a dense layer. It is made dense only for a function that needs its values."""
        if torch.compiler.is_dynamo_compiling():
            return self.dense_weight().as_subclass(TracedWeight)
        return self.dense_weight() if torch.compiler.is_compiling() else Weight.of(self, self._stored_shape())

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x, self.bias, self.activation or "")

    def to_dense(self) -> Tensor:
        """The weight as `[out_features, in_features]`, with zeros where no block is stored."""
        return self.dense_weight().mT if self.is_transposed else self.dense_weight()

    def dense_weight(self, values: Tensor | None = None) -> Tensor:
        """As `weight` lies, from its own values or from others of their shape."""
        parts = self._parts(False)
        parts = parts.widened(self.weight_dtype) if values is None else parts._replace(values=values, scales=None)
        return parts.to_dense()

    def blocks_in(self, weight: Tensor) -> Tensor:
        """What a dense tensor of the shape of `weight` has at its blocks."""
        blocks = blocks_of(weight, (self.values.shape[1], self.values.shape[2]))
        return blocks[self._parts(False).block_rows(), self.col_indices]

    def set_weight(self, weight: Tensor) -> None:
        """Takes the values of its blocks from a dense tensor of the shape of `weight`, and ignores the rest."""
        self._store(weight.to(self.values.device, self.weight_dtype), may_grow=False)

    def write_weight(self, weight: Tensor) -> None:
        """Makes `weight` equal to a dense tensor, in its type and on its device, with more blocks if it needs them."""
        self._store(weight, may_grow=True)

    @torch.no_grad()
    def _store(self, weight: Tensor, may_grow: bool) -> None:
        if tuple(weight.shape) != self._stored_shape():
            raise ValueError(f"weight: expected shape {list(self._stored_shape())}, got {list(weight.shape)}")
        if not weight.is_floating_point():
            raise TypeError(f"weight: expected floating-point values, got {weight.dtype}")
        if self.values.is_meta and weight.is_meta:
            return
        if self.wide_dtype is not None:
            warnings.warn("A quantized sparse layer was widened, to hold what was written to its weight.", stacklevel=1)
            with torch.inference_mode(self.values.is_inference()), torch.no_grad():
                self.dequantize()
        block = (self.values.shape[1], self.values.shape[2])
        blocks = blocks_of(weight, block)
        places = (self._parts(False).block_rows().to(weight.device), self.col_indices.to(weight.device))
        kept = torch.zeros(blocks.shape[:2], dtype=torch.bool, device=weight.device)
        kept[places] = True
        count = int(kept.sum())
        if may_grow:
            kept |= blocks.ne(0).any(dim=(2, 3))
        is_alike = weight.dtype == self.values.dtype and weight.device == self.values.device
        # A block that is given twice would get its values twice.
        if is_alike and int(kept.sum()) == count == len(self.values):
            self.values.detach().copy_(self.blocks_in(weight))
            return
        if int(kept.sum()) > count:
            warnings.warn(
                "A sparse layer gained blocks, to hold what was written to its weight. `flashcore.sparsify` prunes it "
                "again, and an optimizer that has stepped must be made anew.",
                stacklevel=1,
            )
        with torch.inference_mode(self.values.is_inference()), torch.no_grad():
            parts = parts_at(weight, block, kept)
            self.values.grad = None
            self.values.data = parts.values.contiguous()
            self.crow_indices, self.col_indices = (indices.contiguous() for indices in parts.indices)
            self.shape = self.shape.to(weight.device)

    def times_weight(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`."""
        return nn.functional.linear(x, self.dense_weight(), bias) if self.is_transposed else self._multiply(x, bias, "")

    def _stored_shape(self) -> tuple[int, int]:
        return (self.in_features, self.out_features) if self.is_transposed else (self.out_features, self.in_features)

    def _parts(self, transposed: bool) -> BsrParts:
        columns = self.col_indices
        if columns.is_cuda and not torch.compiler.is_compiling() and columns.is_inference():
            if not torch.cuda.is_current_stream_capturing():
                self._renew_indices()
                columns = self.col_indices
        scales = None if self.wide_dtype is None else self.scales
        return BsrParts(self.values, (self.crow_indices, columns), self._stored_shape(), transposed, None, scales)

    def _renew_indices(self) -> None:
        """Only ordinary tensors count their versions, by which the cache of patterns sees a change without a wait."""
        with torch.inference_mode(False):
            self.crow_indices = self.crow_indices.clone()
            self.col_indices = self.col_indices.clone()

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        if not isinstance(x, Tensor) or x.is_nested or x.shape[-1:] != (self.in_features,):
            expect_tensors(x=x)
            raise ValueError(f"x: expected shape [..., {self.in_features}], got {list(x.shape)}")
        parts = self._parts(not self.is_transposed)
        dtype = self.wide_dtype or parts.values.dtype
        if x.dtype != dtype and autocast(x).dtype != autocast(parts.values.new_empty(0, dtype=dtype)).dtype:
            raise TypeError(f"x: expected the layer's type {dtype}, got {x.dtype}")
        if x.dim() == 2:
            return multiply(parts, x, bias, sparse_first=False, activation=activation)
        leading = x.shape[:-1]
        out = multiply(
            parts, x.reshape(math.prod(leading), self.in_features), bias, sparse_first=False, activation=activation
        )
        return out.view(*leading, self.out_features)

    def _misfit(self, state: dict[str, Any], prefix: str) -> str | None:
        """Why a state is that of another layer. One from the first release has no `shape`."""
        for name in ("values", "crow_indices", "col_indices"):
            given = state.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != getattr(self, name).shape:
                return f"its {name} have shape {list(given.shape)}, not {list(getattr(self, name).shape)}"
        shape = state.get(prefix + "shape")
        if isinstance(shape, Tensor) and not shape.is_meta and shape.tolist() != list(self._stored_shape()):
            return f"its weight has shape {shape.tolist()}, not {list(self._stored_shape())}"
        columns = state.get(prefix + "col_indices")
        if isinstance(columns, Tensor) and not columns.is_meta and len(columns) > 0:
            if int(columns.max()) * self.values.shape[2] >= self._stored_shape()[1]:
                return f"it has blocks beyond column {self._stored_shape()[1]}"
        return None

    def _take_format_of(self, values: Tensor, scales: Tensor | None) -> None:
        """Makes room for a state's blocks, so that the layer is quantized just if the state is."""
        expect_matching_scales(values, scales)
        if scales is None:
            self.dequantize()
        elif self.wide_dtype is None:
            room = self.values.new_empty(len(values), dtype=torch.float32)
            self._set_values(torch.empty_like(self.values, dtype=E4M3), room, self.values.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._announce()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix:
            destination[prefix + "weight"] = new_stand_in(self.values, self.wide_dtype is not None, self.weight_dtype)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if misfit := self._misfit(state_dict, prefix):
            error_msgs.append(
                f"the state of {prefix[:-1] or 'the layer'} is that of a layer of another shape: {misfit}"
            )
            return
        weight = state_dict.pop(prefix + "weight", None)
        if is_stand_in(weight):
            expect_known_version(prefix + "weight", weight)
        elif isinstance(weight, Tensor):
            error_msgs.append(f"{prefix}weight is dense, and the layer is sparse: load the state before pruning")
            return
        if prefix + "values" in state_dict:
            self._take_format_of(state_dict[prefix + "values"], state_dict.get(prefix + SCALES))
            device = state_dict[prefix + "values"].device
            state_dict.setdefault(prefix + "shape", torch.tensor(self._stored_shape(), device=device))
        # A new address makes a compiled CUDA graph record again.
        self._renew_indices()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def extra_repr(self) -> str:
        count, height, width = self.values.shape
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        activation = f", activation={self.activation}" if self.activation else ""
        stored_as = "" if self.wide_dtype is None else " in E4M3"
        return f"{sizes}, blocks={count} of {height}x{width}{stored_as}, bias={self.bias is not None}{activation}"


class _AsLinear(BlockSparseLinear, nn.Linear):  # type: ignore[misc, override]
    """Libraries such as PEFT know a layer by its class, and from that what its `weight` means."""

    def _get_name(self) -> str:
        return BlockSparseLinear.__name__
