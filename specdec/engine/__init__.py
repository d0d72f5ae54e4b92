"""The host's side: which requests run in each step, and who holds the cache. It has no tensors."""
