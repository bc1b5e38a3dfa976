"""Writes one small file of each format into a folder, for the fuzzer to start from."""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
from safetensors.numpy import save_file

folder = Path(sys.argv[1])
dense = np.array([[1, 0, 0, 2], [0, 0, 3, 0], [0, 3, 0, 0], [2, 0, 0, 4]], dtype=np.float32)
blocks = scipy.sparse.bsr_array(dense, blocksize=(2, 2))

np.save(folder / "rows.npy", dense)
np.save(folder / "columns.npy", np.asfortranarray(dense.astype(">i2")))
for layout in ("bsr", "csr", "csc", "coo"):
    scipy.sparse.save_npz(folder / f"{layout}.npz", blocks.asformat(layout), compressed=False)
scipy.io.mmwrite(folder / "array.mtx", dense)
scipy.io.mmwrite(folder / "general.mtx", blocks, symmetry="general")
scipy.io.mmwrite(folder / "pattern.mtx", blocks, field="pattern", symmetry="symmetric")
(folder / "wide.mtx").write_text((folder / "general.mtx").read_text(), encoding="utf-16")
(folder / "dlmc.smtx").write_text("2, 3, 3\n0 2 3\n0 2 1\n")
(folder / "tuning.tsv").write_text("flashcore-tuning 1\ndevice\tsources\tclass\tkernel\t1.5\n")

parts = {"crow_indices": blocks.indptr, "col_indices": blocks.indices, "values": blocks.data, "shape": np.array([4, 4])}
save_file(parts, folder / "blocks.safetensors")
save_file({"weight": dense}, folder / "dense.safetensors")

with tarfile.open(folder / "archive.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
    text = (folder / "general.mtx").read_bytes()
    entry = tarfile.TarInfo("m/m.mtx")
    entry.size = len(text)
    archive.addfile(entry, io.BytesIO(text))
