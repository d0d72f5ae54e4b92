"""llama.cpp's GGUF files, which hold a model's config, tokenizer and weights together.

Only `paths` is imported with the engine. The rest, and the gguf package, wait until such a file is opened.
"""
