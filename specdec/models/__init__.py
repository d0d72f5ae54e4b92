"""Reading checkpoints, and running their models on HAL ops."""
