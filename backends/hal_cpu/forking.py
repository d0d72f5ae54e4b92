"""Keeping torch's threads usable in a forked child.

GNU OpenMP keeps a pool of threads for each thread that calls it. A child inherits the pool without its threads, and
its first parallel op waits for them for ever.
"""

import ctypes
import os
from functools import partial

import torch

_SOFT_PAUSE = 1  # omp_pause_soft: the threads end, and start again when they are next needed


def guard_forks() -> None:
    """For every later fork of this process."""
    if not hasattr(os, "register_at_fork"):
        return
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _SOFT_PAUSE), after_in_child=_renew_pool)
    else:  # before OpenMP 5, a child is safe only if it never calls on the pool
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def _renew_pool() -> None:
    """`set_num_threads` gives torch a second pool, which crashes a child's exit unless the child calls it too."""
    torch.set_num_threads(torch.get_num_threads())
