"""Finding graph bugs without a device, by tracing what a function asks of PyTorch."""
