"""Attention in OpenVINO, ONNX Runtime, ggml and unfused PyTorch, the fastest peers on a CPU.

Each function takes `[batch, heads, tokens, size]` tensors and returns the call to time, whose result has that layout.
A graph is built for its exact shapes, and no tensor is copied while it is timed.
"""

import functools
import os
from collections.abc import Callable
from ctypes import c_float
from dataclasses import dataclass
from typing import Any

import ggml
import torch
from peer import installed, require
from torch import Tensor

Shape = tuple[int, ...]
# The first with the standard Attention operator, and the file format that goes with it.
ONNX_OPSET = 23
ONNX_IR_VERSION = 11
CONTRIB = "com.microsoft"
# One case's graphs, which all copies of its inputs share.
KEPT_GRAPHS = 64
# An unfused form stores all scores. Past this many they leave the caches, and it is far behind the fused ones.
MOST_UNFUSED_SCORES = 1 << 23

# A benchmark reports to nobody.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@dataclass
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    # It is added to the scores.
    mask: Tensor | None
    # There are then as many queries as keys, and no mask.
    is_causal: bool

    def with_repeated_heads(self) -> tuple[Tensor, Tensor]:
        group = self.q.shape[1] // self.k.shape[1]
        return self.k.repeat_interleave(group, 1), self.v.repeat_interleave(group, 1)

    def whole_mask(self) -> Tensor | None:
        """For a peer that is not told of causality."""
        if self.is_causal:
            return self.q.new_full((1, 1, self.q.shape[2], self.k.shape[2]), -torch.inf).triu(1)
        return self.mask

    def require_few_scores(self) -> None:
        scores = self.q.shape[:3].numel() * self.k.shape[2]
        require(scores <= MOST_UNFUSED_SCORES, "it is raced unfused only while the scores fit in the caches")

    def new_output(self) -> Tensor:
        return self.q.new_empty(*self.q.shape[:3], self.v.shape[3])


def openvino_type(dtype: torch.dtype) -> Any:
    types = installed("openvino").Type
    return {torch.float32: types.f32, torch.bfloat16: types.bf16, torch.float16: types.f16}[dtype]


@functools.lru_cache(maxsize=KEPT_GRAPHS)
def openvino_model(shapes: tuple[Shape, ...], dtype: torch.dtype, is_causal: bool, is_spelled_out: bool) -> Any:
    library = installed("openvino")
    operators = installed("openvino.opset13")
    element = openvino_type(dtype)
    parameters = [operators.parameter(list(shape), element) for shape in shapes]
    if is_spelled_out:
        q, k, v, *masks = parameters
        scale = operators.convert(operators.constant(shapes[0][3] ** -0.5, library.Type.f32), element)
        scores = operators.multiply(operators.matmul(q, k, False, True), scale)
        for mask in masks:
            scores = operators.add(scores, mask)
        out = operators.matmul(operators.softmax(scores, 3), v, False, False)
    else:
        out = operators.scaled_dot_product_attention(*parameters, causal=is_causal)
    settings = {
        "INFERENCE_PRECISION_HINT": element,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        # It would pin the thread that the other peers run on too.
        "ENABLE_CPU_PINNING": False,
    }
    return library.Core().compile_model(library.Model([out], parameters), "CPU", settings)


def openvino(is_spelled_out: bool, inputs: Inputs) -> Callable[[], Tensor]:
    """Its attention operator, or two products and a softmax, which it fuses into a kernel for these shapes."""
    library = installed("openvino")
    mask = inputs.whole_mask() if is_spelled_out else inputs.mask
    caches = inputs.with_repeated_heads() if is_spelled_out else (inputs.k, inputs.v)
    tensors = [tensor.contiguous() for tensor in (inputs.q, *caches, mask) if tensor is not None]
    out = inputs.new_output()
    model = openvino_model(tuple(tensor.shape for tensor in tensors), out.dtype, inputs.is_causal, is_spelled_out)

    def shared(tensor: Tensor) -> Any:
        # NumPy has no bf16, so its bits go as f16.
        array = (tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return library.Tensor(array, list(tensor.shape), openvino_type(tensor.dtype))

    request = model.create_infer_request()
    for index, tensor in enumerate(tensors):
        request.set_input_tensor(index, shared(tensor))
    request.set_output_tensor(0, shared(out))

    def run(_kept_alive: list[Tensor] = tensors) -> Tensor:
        request.infer(share_outputs=True)
        return out

    return run


@dataclass(frozen=True)
class Node:
    """One ONNX operator. Each input and output is a name, a type and a shape; an input may be left out."""

    operator: str
    domain: str
    attributes: tuple[tuple[str, int], ...]
    inputs: tuple[tuple[str, Any, Shape] | None, ...]
    outputs: tuple[tuple[str, Any, Shape], ...]


@functools.lru_cache(maxsize=1)
def onnx_runtime() -> Any:
    """With one pool of threads for all its graphs, as a model would have."""
    require("ATEN_CPU_CAPABILITY" not in os.environ, "it cannot be held to narrower vectors")
    library = installed("onnxruntime")
    library.disable_telemetry_events()
    library.set_default_logger_severity(4)
    library.set_global_thread_pool_sizes(torch.get_num_threads(), 1)
    return library


@functools.lru_cache(maxsize=KEPT_GRAPHS)
def onnx_session(node: Node) -> Any:
    helper = installed("onnx.helper")

    def describe(name: str, dtype: Any, shape: Shape) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), list(shape))

    input_names = [value[0] if value else "" for value in node.inputs]
    output_names = [value[0] for value in node.outputs]
    operator = helper.make_node(node.operator, input_names, output_names, domain=node.domain, **dict(node.attributes))
    inputs = [describe(*value) for value in node.inputs if value]
    graph = helper.make_graph([operator], "attention", inputs, [describe(*value) for value in node.outputs])
    opsets = [helper.make_opsetid("", ONNX_OPSET), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ONNX_IR_VERSION)
    options = onnx_runtime().SessionOptions()
    options.use_per_session_threads = False
    return onnx_runtime().InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_call(
    operator: str, domain: str, inputs: list[Tensor | None], outputs: list[Tensor], result: Tensor, **attributes: int
) -> Callable[[], Tensor]:
    """`result` is a view of the first output."""
    require(result.dtype != torch.bfloat16, "it has no bf16 attention on a CPU")
    inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]

    def value(name: str, tensor: Tensor) -> tuple[str, Any, Shape]:
        return name, tensor.numpy().dtype, tuple(tensor.shape)

    input_values = tuple(None if tensor is None else value(f"in{at}", tensor) for at, tensor in enumerate(inputs))
    output_values = tuple(value(f"out{at}", tensor) for at, tensor in enumerate(outputs))
    session = onnx_session(Node(operator, domain, tuple(attributes.items()), input_values, output_values))
    binding = session.io_binding()
    for bind, values, tensors in [
        (binding.bind_input, input_values, inputs),
        (binding.bind_output, output_values, outputs),
    ]:
        for described, tensor in zip(values, tensors, strict=True):
            if described and tensor is not None:
                name, dtype, shape = described
                bind(name, "cpu", 0, dtype, list(shape), tensor.data_ptr())

    def run(_kept_alive: object = (inputs, outputs)) -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return run


def joined_heads(tensor: Tensor) -> Tensor:
    """As `[batch, tokens, heads · size]`."""
    return tensor.transpose(1, 2).flatten(2).contiguous()


def joined_output(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """An output with joined heads, and its view with them apart."""
    out = joined_heads(inputs.new_output())
    return out, out.unflatten(2, (inputs.q.shape[1], -1)).transpose(1, 2)


def mask_for_each_query(inputs: Inputs) -> Tensor | None:
    return None if inputs.mask is None else inputs.mask.expand(-1, -1, inputs.q.shape[2], -1)


def onnx_attention(inputs: Inputs) -> Callable[[], Tensor]:
    out = inputs.new_output()
    tensors = [inputs.q, inputs.k, inputs.v, mask_for_each_query(inputs)]
    return onnx_call("Attention", "", tensors, [out], out, is_causal=int(inputs.is_causal))


def onnx_multi_head(inputs: Inputs) -> Callable[[], Tensor]:
    out, result = joined_output(inputs)
    tensors = [joined_heads(inputs.q), *inputs.with_repeated_heads(), None, None, mask_for_each_query(inputs)]
    attributes = {"num_heads": inputs.q.shape[1], "unidirectional": int(inputs.is_causal)}
    return onnx_call("MultiHeadAttention", CONTRIB, tensors, [out], result, **attributes)


def onnx_grouped_query(inputs: Inputs) -> Callable[[], Tensor]:
    """It writes the last keys into its cache again in each call, in place, and is always causal."""
    batch, heads, queries, _ = inputs.q.shape
    _, kv_heads, keys, _ = inputs.k.shape
    require(inputs.mask is None and (inputs.is_causal or queries == 1), "it is always causal")
    out, result = joined_output(inputs)
    caches = [inputs.k.contiguous(), inputs.v.contiguous()]
    new = [joined_heads(tensor[:, :, -queries:]) for tensor in (inputs.q, *caches)]
    lengths = [torch.full([batch], keys - 1, dtype=torch.int32), torch.tensor(keys, dtype=torch.int32)]
    attributes = {"num_heads": heads, "kv_num_heads": kv_heads}
    return onnx_call("GroupQueryAttention", CONTRIB, [*new, *caches, *lengths], [out, *caches], result, **attributes)


def ggml_mask(graph: ggml.Graph, inputs: Inputs) -> Any:
    """It is in f16, and has a row for each query."""
    mask = inputs.whole_mask()
    if mask is None:
        return ggml.NO_TENSOR
    return graph.tensor(mask.expand(-1, -1, inputs.q.shape[2], -1).half(), ggml.KINDS[torch.float16])


def ggml_attention(is_fused: bool, inputs: Inputs) -> Callable[[], Tensor]:
    """The two forms that llama.cpp has. Queries and results are f32, and the cache has the case's type."""
    if not is_fused:
        inputs.require_few_scores()
    batch, heads, queries, size = inputs.q.shape
    graph = ggml.Graph()
    q = graph.tensor(inputs.q.float())
    k, v = (graph.tensor(x, ggml.KINDS[x.dtype]) for x in (inputs.k, inputs.v if is_fused else inputs.v.mT))
    mask_and_scale = (ggml_mask(graph, inputs), c_float(size**-0.5))
    no_alibi = no_softcap = c_float(0.0)
    if is_fused:
        compute = graph.computing(graph.apply("flash_attn_ext", q, k, v, *mask_and_scale, no_alibi, no_softcap)).run
        return lambda: compute().view(batch, queries, heads, -1).transpose(1, 2)
    weights = graph.apply("soft_max_ext", graph.apply("mul_mat", k, q), *mask_and_scale, no_alibi)
    compute = graph.computing(graph.apply("mul_mat", v, weights)).run
    return lambda: compute().view(batch, heads, queries, -1)


def by_matmul(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def pytorch_unfused(inputs: Inputs) -> Callable[[], Tensor]:
    inputs.require_few_scores()
    caches = (inputs.k, inputs.v) if inputs.q.shape[1] == inputs.k.shape[1] else inputs.with_repeated_heads()
    return functools.partial(by_matmul, inputs.q, *caches, inputs.whole_mask())


Engine = Callable[[Inputs], Callable[[], Tensor]]
# Each peer's ways, by their details.
ENGINES: dict[str, dict[str, Engine]] = {
    "OpenVINO": {"its operator": functools.partial(openvino, False), "spelled out": functools.partial(openvino, True)},
    "ONNX Runtime": {
        "Attention": onnx_attention,
        "MultiHeadAttention": onnx_multi_head,
        "GroupQueryAttention": onnx_grouped_query,
    },
    "ggml": {"fused": functools.partial(ggml_attention, True), "unfused": functools.partial(ggml_attention, False)},
    "PyTorch matmul": {"unfused": pytorch_unfused},
}
