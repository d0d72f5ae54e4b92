"""Damaged checkpoints and full disks."""

import resource
import shutil
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from tests.support import eagle


def with_nan(source, folder, name, at):
    tensor = load_file(source / "model.safetensors")[name].clone()
    tensor[at] = torch.nan
    return eagle.edit_tensors(shutil.copytree(source, folder, dirs_exist_ok=True), {name: tensor})


@contextmanager
def files_limited_to(size):
    """A write past `size` bytes fails halfway, as it does when a disk fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
