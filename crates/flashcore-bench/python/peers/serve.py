"""The worker that runs FlashCore's peers in Python. `src/race/protocol.rs` has its requests and replies."""

import functools
import importlib
import importlib.metadata
import json
import math
import os
import queue
import sys
import threading
import time
import timeit
import warnings
from pathlib import Path
from typing import Any

REPLY_MARK = "flashcore-reply "


def reply(answer: dict[str, Any]) -> None:
    print(REPLY_MARK + json.dumps(answer), flush=True)


try:
    import torch
except ModuleNotFoundError:
    reply({"Err": {"kind": "unavailable", "reason": f"{sys.executable} has no PyTorch"}})
    sys.exit()

from entrant import CaptureFailed, Entrant  # noqa: E402
from peer import Tensors, Unavailable, Way, require  # noqa: E402

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i32": torch.int32, "bool": torch.bool}
DTYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
DTYPES |= {"e2m1x2": torch.uint8, "e8m0": torch.uint8}
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
PACKAGES = {
    "SciPy": "scipy",
    "FlashAttention-4": "flash-attn-4",
    "Flash Linear Attention": "fla-core",
    "Transformers": "transformers",
    "xFormers": "xformers",
    "OpenVINO": "openvino",
    "ONNX Runtime": "onnxruntime",
}
# Of a peer's ways, each is judged by the best of this many trials.
TRIALS_OF_A_WAY = 3
# A way that takes this many times as long as another gets no further trial.
FAR_BEHIND = 3
REASON_CHARACTERS = 200
# The process is idle once it uses less than this share of a core for a look. It is looked at for a second at most.
IDLE_SHARE = 0.1
LOOK_SECONDS = 0.01
MOST_LOOKS = 100


class WrongResult(Exception):
    pass


@functools.cache
def usable_cpu_types() -> tuple[torch.dtype, ...]:
    """f32, and the types in which this CPU multiplies at least half as fast as in its fastest."""
    seconds = {}
    for dtype in FLOAT_TYPES:
        matrix = torch.ones(256, 256, dtype=dtype)
        seconds[dtype] = min(timeit.repeat(functools.partial(matrix.mm, matrix), repeat=5, number=1))
    return tuple(dtype for dtype in seconds if dtype == torch.float32 or seconds[dtype] < 2 * min(seconds.values()))


def wait_until_idle() -> None:
    """A peer's threads spin on after its last call, and would take cores from the next contender."""
    for _ in range(MOST_LOOKS):
        used = time.process_time()
        time.sleep(LOOK_SECONDS)
        if time.process_time() - used < IDLE_SHARE * LOOK_SECONDS:
            return


def best_seconds(entrant: Entrant, to_beat: float) -> float:
    seconds = math.inf
    for _ in range(TRIALS_OF_A_WAY):
        seconds = min(seconds, entrant.device_seconds())
        if seconds > FAR_BEHIND * to_beat:
            break
    return seconds


def read_tensor(file: Path, dtype: str, shape: list[int], device: torch.device) -> torch.Tensor:
    """The file holds one period of its elements."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=DTYPES[dtype], device=device)
    period = torch.frombuffer(bytearray(file.read_bytes()), dtype=DTYPES[dtype]).to(device)
    return period.repeat(math.ceil(count / len(period)))[:count].view(shape)


class Server:
    """Its public methods are the requests."""

    on_gpu = False

    def start(self, device: dict[str, Any], peers: bool) -> dict[str, str]:
        versions = {"PyTorch": str(torch.__version__)}
        if device["gpu"]:
            require(torch.cuda.is_available(), "this PyTorch sees no GPU")
            versions["cuDNN"] = str(torch.backends.cudnn.version())
        else:
            torch.set_num_threads(device["threads"])
        for name, package in PACKAGES.items():
            for distribution in importlib.metadata.distributions(name=package):
                versions.setdefault(name, distribution.version)
        self.on_gpu = device["gpu"]
        self.device = torch.device("cuda:0" if self.on_gpu else "cpu")
        return versions

    def load(self, case: str, folder: str) -> dict[str, list[str]]:
        self.entrants: dict[str, Entrant] = {}
        self.tensors: Tensors = {}
        if self.on_gpu:
            # The native worker shares the GPU's memory.
            torch.cuda.empty_cache()
        self.case = json.loads(Path(folder, "case.json").read_text())
        for name, tensor in self.case["tensors"].items():
            self.tensors[name] = read_tensor(Path(folder, name), tensor["dtype"], tensor["shape"], self.device)
        self.peers = importlib.import_module(self.case["module"]).peers(self.case["settings"], self.on_gpu)
        return {"contenders": list(self.peers)}

    def prepare(self, name: str) -> dict[str, Any]:
        """Takes the peer's fastest way, and on a CPU the fastest type that it may have, converted beforehand."""
        choices = [(way, dtype) for way in self.peers[name] for dtype in self._types(way)]
        least = math.inf
        first_error = None
        for way, dtype in choices:
            try:
                with way.context():
                    entrant, ready = self._enter(way, dtype)
                    seconds = best_seconds(entrant, least) if choices[1:] else 0.0
            except Exception as error:  # Another way may still serve.
                if self.failure_kind(error) == "fault":
                    raise
                first_error = first_error or error
                continue
            if seconds < least:
                least = seconds
                self.entrants[name] = entrant
                best = ready
        if first_error and least == math.inf:
            raise first_error
        return best

    def time(self, name: str, trials: int) -> dict[str, list[float]]:
        entrant = self.entrants[name]
        with entrant.way.context():
            on_device = [entrant.device_seconds() for _ in range(trials)]
            eager = [entrant.call_seconds() for _ in range(trials)] if self.on_gpu else []
        if not self.on_gpu:
            wait_until_idle()
        return {"device": on_device, "eager": eager}

    def _types(self, way: Way) -> tuple[torch.dtype | None, ...]:
        if self.on_gpu or way.cpu_types == ():
            return (None,)
        if way.cpu_types:
            return way.cpu_types
        if all(tensor.dtype != torch.float16 for tensor in self.tensors.values()):
            return (None,)
        # Where memory is the bound, a narrow type may win however slowly the CPU multiplies it.
        types = FLOAT_TYPES if self.case["is_cold"] or way.has_own_f16 else usable_cpu_types()
        return tuple(dtype for dtype in types if way.may_narrow or dtype != torch.bfloat16)

    def _copy(self, dtype: torch.dtype | None) -> Tensors:
        is_rotated = self.case["copies"] > 1
        return {
            name: tensor.to(dtype or tensor.dtype, copy=is_rotated) if tensor.is_floating_point() else tensor
            for name, tensor in self.tensors.items()
        }

    def _enter(self, way: Way, dtype: torch.dtype | None) -> tuple[Entrant, dict[str, Any]]:
        calls = [way.make(self._copy(dtype)) for _ in range(self.case["copies"])]
        result = calls[0].finish(calls[0].run())
        if not result.isfinite().all():
            raise WrongResult
        places = torch.tensor(self.case["places"], dtype=torch.long, device=result.device)
        sample = result.reshape(-1)[places].float().tolist()
        entrant = Entrant(way, calls, self.on_gpu)
        if self.on_gpu:
            entrant.capture(self.case["launches"])
        detail = ", ".join(filter(None, [way.detail, str(result.dtype).removeprefix("torch.")]))
        return entrant, {"detail": detail, "sample": sample}

    def failure_kind(self, error: Exception) -> str:
        if isinstance(error, Unavailable):
            return "unavailable"
        if isinstance(error, CaptureFailed | WrongResult):
            return "fault"
        try:
            if self.on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            return "fault"
        return "error"


def reason_of(error: Exception) -> str:
    if isinstance(error, WrongResult):
        return "its result is wrong"
    first_line = str(error).strip().partition("\n")[0][:REASON_CHARACTERS]
    return first_line if isinstance(error, Unavailable) else f"{type(error).__name__}: {first_line}"


def read_requests(requests: "queue.Queue[str]") -> None:
    """A thread of its own reads them, so that the process ends with its parent even while a kernel hangs."""
    # Not sys.stdin: a child that a library forks closes that, and would wait for the lock that this thread holds.
    with open(os.dup(sys.stdin.fileno())) as lines:
        for line in lines:
            requests.put(line)
    os._exit(0)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    requests: queue.Queue[str] = queue.Queue()
    threading.Thread(target=read_requests, args=[requests], daemon=True).start()
    server = Server()
    while True:
        request = json.loads(requests.get())
        try:
            reply({"Ok": getattr(server, request.pop("do"))(**request)})
        except Exception as error:  # Whatever stops a peer is reported as its reason.
            reply({"Err": {"kind": server.failure_kind(error), "reason": reason_of(error)}})


if __name__ == "__main__":
    main()
