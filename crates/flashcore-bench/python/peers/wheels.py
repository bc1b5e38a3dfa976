"""Prints the folders in which pip's wheels have cuBLASLt and cuSPARSE, one a line."""

import importlib.util
from pathlib import Path

# CUDA 13's wheels share one folder, and CUDA 12's have one each.
LIBRARIES = ["*/lib/libcublasLt.so.*", "*/lib/libcusparse.so.*"]

if __name__ == "__main__":
    spec = importlib.util.find_spec("nvidia")
    for root in spec.submodule_search_locations or [] if spec else []:
        folders = {library.parent for pattern in LIBRARIES for library in Path(root).glob(pattern)}
        for folder in sorted(folders):
            print(folder)
