"""Lets vLLM's wheel for GPUs run on a CPU, and choose its back end as it does on a GPU."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

# The one operator of vLLM's build for CPUs that its worker cannot start without.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
_LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
_LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        settings = attn_selector_config._asdict()
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **settings):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, config):
        """For latent models, vLLM's own kernels for CPUs make it turn off what is to be tested."""
        scheduler, cache = config.scheduler_config, config.cache_config
        wanted = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = wanted
