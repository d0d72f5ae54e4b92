"""Reading a checkpoint: its files, its tensors and its tokenizer. Nothing here knows a model."""
