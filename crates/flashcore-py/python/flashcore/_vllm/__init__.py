"""FlashCore as an attention back end of vLLM, which finds `register` through the package's entry point."""

NAME = "FLASHCORE"


def register() -> None:
    """vLLM calls it in each of its processes. It only adds a name that `--attention-backend` takes."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.backend.FlashCoreBackend")
