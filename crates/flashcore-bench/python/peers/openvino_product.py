"""OpenVINO's dense linear layer, whose weights it packs ahead of time."""

import torch
from peer import Call, installed
from torch import Tensor

TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
CAPABILITIES = {torch.float32: "FP32", torch.bfloat16: "BF16", torch.float16: "FP16"}


def linear(x: Tensor, weight: Tensor) -> Call:
    """`x @ weight.T`. On a CPU without their type, OpenVINO keeps the weights in it and computes in f32."""
    openvino = installed("openvino")
    ops = installed("openvino.opset13")
    core = openvino.Core()
    is_native = CAPABILITIES[weight.dtype] in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    x = x.contiguous() if is_native else x.float().contiguous()

    def shared(tensor: Tensor) -> object:
        kind = getattr(openvino.Type, TYPE_NAMES[tensor.dtype])
        return openvino.Tensor(tensor.view(torch.uint8).numpy(), list(tensor.shape), kind)

    given = ops.parameter(list(x.shape), getattr(openvino.Type, TYPE_NAMES[x.dtype]))
    constant = installed("openvino.op").Constant(shared(weight.contiguous()))
    if not is_native:
        constant = ops.convert(constant, openvino.Type.f32)
    model = openvino.Model([ops.matmul(given, constant, False, True)], [given])
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": TYPE_NAMES[x.dtype],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    out = x.new_empty(x.shape[0], weight.shape[0])
    request.set_input_tensor(shared(x))
    request.set_output_tensor(shared(out))

    def run() -> tuple[Tensor, Tensor]:
        request.infer(share_outputs=True)
        # The request does not keep its input alive.
        return out, x

    return Call(run, lambda result: result[0])
