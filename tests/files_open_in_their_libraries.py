"""What `flashcore convert` writes opens in SciPy and PyTorch, and what they write opens in it."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
import torch
from safetensors.torch import load_file

warnings.simplefilter("ignore")
random = np.random.default_rng(1)
dense = random.standard_normal((12, 20)) * np.kron(random.random((6, 5)) < 0.4, np.ones((2, 4)))

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)

    def flashcore(*arguments):
        subprocess.run([Path(sys.argv[1]).resolve(), *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    np.save(folder / "a.npy", dense)
    for block, kind in [("2x4", "bsr"), ("1x1", "csr"), ("5x3", "csr")]:
        flashcore("convert", "a.npy", "--block", block, "-o", "a.npz")
        matrix = scipy.sparse.load_npz(folder / "a.npz")
        matrix.check_format()
        assert matrix.format == kind and np.array_equal(matrix.toarray(), dense)

    for file in ["a.mtx", "a.mtx.gz"]:
        flashcore("convert", "a.npy", "-o", file)
        assert np.array_equal(scipy.io.mmread(folder / file).toarray(), dense)

    flashcore("convert", "a.npy", "--block", "2x4", "--dtype", "bf16", "-o", "a.safetensors")
    parts = load_file(folder / "a.safetensors")
    indices = parts["crow_indices"], parts["col_indices"]
    tensor = torch.sparse_bsr_tensor(*indices, parts["values"], parts["shape"].tolist(), check_invariants=True)
    assert torch.equal(tensor.to_dense(), torch.from_numpy(dense).bfloat16())

    np.save(folder / "b.npy", np.eye(20, dtype=np.float32))
    for kind in ["bsr", "csr", "csc", "coo"]:
        scipy.sparse.save_npz(folder / "b.npz", scipy.sparse.csr_array(dense).asformat(kind))
        flashcore("spmm", "b.npz", "b.npy", "--device", "cpu", "-o", "c.npy")
        assert np.array_equal(np.load(folder / "c.npy"), dense.astype(np.float32))

print("files open in their libraries")
