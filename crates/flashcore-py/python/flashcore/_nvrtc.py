"""Finds the NVRTC that PyTorch or the `cuda` extra installed."""

import importlib.util
import os
from pathlib import Path

import torch

_LIBRARIES = {"13": "cu13/lib/libnvrtc.so.13", "12": "cuda_nvrtc/lib/libnvrtc.so.12"}


def point_at_installed_wheel() -> None:
    """Sets FLASHCORE_NVRTC, unless the user has."""
    spec = importlib.util.find_spec("nvidia")
    if os.environ.get("FLASHCORE_NVRTC") or spec is None:
        return
    # The driver is known to run the CUDA version of PyTorch, so that one comes first.
    ours = (torch.version.cuda or "").partition(".")[0]
    for major in sorted(_LIBRARIES, key=lambda major: major != ours):
        for folder in spec.submodule_search_locations or []:
            if (library := Path(folder, _LIBRARIES[major])).is_file():
                os.environ["FLASHCORE_NVRTC"] = str(library)
                return
