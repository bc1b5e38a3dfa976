"""Tells the runtime where PyTorch or the `cuda` extra installed NVRTC."""

import importlib.util
import os
from pathlib import Path

_SEARCH_PATH = "FLASHCORE_NVRTC_PATH"
# Where the wheels of CUDA 13 and of CUDA 12 have their libraries.
_FOLDERS = ("cu13/lib", "cuda_nvrtc/lib")


def point_at_installed_wheel() -> None:
    """Adds this interpreter's wheels to the folders among which the runtime picks the soundest NVRTC."""
    spec = importlib.util.find_spec("nvidia")
    if spec is None:
        return
    packages = spec.submodule_search_locations or []
    wheels = [Path(package, folder).absolute() for package in packages for folder in _FOLDERS]
    folders = os.environ.get(_SEARCH_PATH, "").split(os.pathsep) + [str(wheel) for wheel in wheels if wheel.is_dir()]
    os.environ[_SEARCH_PATH] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
