"""The device's tables of running requests, and the batches that models read from them."""
