"""Times unmodified models as they are, under `flashcore.install()`, and with attention that costs nothing."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import flashcore
import torch
import transformers
from flashcore._call import Call, hooks
from torch import Tensor, nn

# The switch should give this share of free attention's speed-up, but need not give more than the second figure.
TARGET_SHARE = 0.9
ENOUGH_SPEEDUP = 1.3

# A model, and its arguments by name.
Built = tuple[nn.Module, dict[str, Tensor]]


def vit() -> Built:
    return transformers.ViTModel(transformers.ViTConfig()), {"pixel_values": torch.randn(1, 3, 224, 224)}


def unet() -> Built:
    """Stable Diffusion's blocks, in two levels."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(160, 320),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=768,
    )
    text = torch.randn(1, 77, 768)
    return model, {"sample": torch.randn(1, 4, 32, 32), "timestep": torch.tensor([500]), "encoder_hidden_states": text}


def dit() -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12, sample_size=64)
    condition = {"timestep": torch.tensor([500]), "class_labels": torch.tensor([7])}
    return model, {"hidden_states": torch.randn(1, 4, 64, 64), **condition}


def whisper() -> Built:
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(50000, (1, 32))}
    return transformers.WhisperModel(transformers.WhisperConfig()), inputs


def encoder(is_padded: bool) -> Built:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True), 4)
    inputs = {"src": torch.randn(4, 512, 256)}
    if is_padded:
        inputs["src_key_padding_mask"] = torch.arange(512) >= torch.linspace(512, 64, 4)[:, None]
    return model, inputs


SWITCH_CASES: dict[str, Callable[[], Built]] = {
    "ViT-B/16, one image of 224²": vit,
    "Diffusers UNet, latents of 32²": unet,
    "Diffusers DiT-S/2, latents of 64²": dit,
    "Whisper tiny, 30 s and 32 tokens": whisper,
    "`nn.TransformerEncoder`, 4 × 512 tokens": partial(encoder, False),
    "`nn.TransformerEncoder`, the same with padding": partial(encoder, True),
}


@contextmanager
def free_attention() -> Iterator[None]:
    """Each call keeps its queries and loses its keys, so all that it does is write zeros."""

    def without_keys(call: Call) -> Call:
        if call.cu_seqlens_k is not None:
            return call._replace(cu_seqlens_k=torch.zeros_like(call.cu_seqlens_k))
        axis = 2 if call.heads_first else 1
        return call._replace(k=call.k.narrow(axis, 0, 0), v=call.v.narrow(axis, 0, 0), mask=None)

    hooks.append(without_keys)
    try:
        with flashcore.install():
            yield
    finally:
        hooks.remove(without_keys)


CONTENDERS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "stock": nullcontext,
    "switch": flashcore.install,
    "free": free_attention,
}


@dataclass
class SwitchResult:
    case: str
    dtype: str
    stock_ms: float
    switch_ms: float
    free_ms: float
    # Medians over the rounds, each of which sets neighbouring runs against each other.
    speedup: float
    free_speedup: float
    slowest_round: float
    fastest_round: float


def prepare(name: str, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    model, inputs = SWITCH_CASES[name]()
    # Diffusers' own `to` warns about layers that these models do not have.
    nn.Module.to(model, device, dtype).eval()
    inputs = {key: x.to(device, dtype if x.is_floating_point() else x.dtype) for key, x in inputs.items()}

    def run() -> Tensor:
        out = model(**inputs)
        return out if isinstance(out, Tensor) else out[0]

    return run


def expect_served(run: Callable[[], Tensor], tolerance: float) -> None:
    """It also warms both up."""
    stock = run().float()
    with flashcore.install(), flashcore.explain() as lines:
        difference = float((run().float() - stock).norm() / stock.norm())
    if not lines or any("left to PyTorch" in line for line in lines):
        raise SystemExit(f"The switch did not serve all of the model's attention: {lines}")
    if not difference <= tolerance:
        raise SystemExit(f"The switch changes the result by {difference:.1e} of its norm")


def race_switch(
    name: str, type_name: str, dtype: torch.dtype, tolerance: float, device: torch.device, rounds: int
) -> SwitchResult:
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    run = prepare(name, dtype, device)
    expect_served(run, tolerance)
    wait = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {contender: [] for contender in CONTENDERS}
    for round_index in range(rounds):
        for contender in reversed(CONTENDERS) if round_index % 2 else CONTENDERS:
            with CONTENDERS[contender]():
                wait()
                start = time.perf_counter()
                run()
                wait()
                times[contender].append(1e3 * (time.perf_counter() - start))

    speedups, bounds = ([a / b for a, b in zip(times["stock"], times[key], strict=True)] for key in ("switch", "free"))
    stock, switch, free, speedup, bound = map(statistics.median, (*times.values(), speedups, bounds))
    return SwitchResult(name, type_name, stock, switch, free, speedup, bound, min(speedups), max(speedups))


SWITCH_HEADER = (
    "| case | type | stock, ms | switch, ms | speed-up (range of rounds) | with free attention | target |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


def switch_row(result: SwitchResult) -> str:
    """A miss is in bold."""
    target = max(1.0, min(TARGET_SHARE * result.free_speedup, ENOUGH_SPEEDUP))
    speedup = f"{result.speedup:.2f}×" if result.speedup >= target else f"**{result.speedup:.2f}×**"
    cells = [result.case, result.dtype, f"{result.stock_ms:.0f}", f"{result.switch_ms:.0f}"]
    cells.append(f"{speedup} ({result.slowest_round:.2f} to {result.fastest_round:.2f})")
    cells += [f"{result.free_speedup:.2f}×", f"{target:.2f}×"]
    return f"| {' | '.join(cells)} |"
