"""Numba kernels over raw pointers, each behind a plain function that takes tensors and checks their shapes."""
