"""A pytest plugin, `-p on_cuda`, that runs tests which name no device on CUDA tensors."""

import torch

torch.set_default_device("cuda")
