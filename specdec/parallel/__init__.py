"""Tensor parallelism: one model over several processes, each with a device and a share of the weights."""
