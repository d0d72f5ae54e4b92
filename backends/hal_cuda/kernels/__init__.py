"""Triton kernels, each behind a launcher that takes tensors."""
