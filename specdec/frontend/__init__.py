"""Between users and the engine: prompts and images in, text and outputs out."""
