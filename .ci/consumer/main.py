"""A user's script, which `.ci/installs` runs on each way of installing the package."""

import sys
from pathlib import Path

import flashcore
import torch

package = Path(flashcore.__file__).parent
assert package.parent == Path(sys.argv[1]) and (package / "py.typed").exists() and (package / "_native.pyi").exists()
q, v = torch.zeros(1, 1, 2, 1), torch.tensor([1.0, 3.0]).reshape(1, 1, 2, 1)
assert flashcore.scaled_dot_product_attention(q, q, v, is_causal=True).flatten().tolist() == [1, 2]
assert flashcore.bsr_matmul(torch.eye(4).to_sparse_bsr((2, 2)), torch.arange(4.0)).tolist() == [0, 1, 2, 3]
print(f"both operations are right from {package}")
