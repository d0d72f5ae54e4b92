"""Watching what a function asks of PyTorch, for the sanitizer and the CPU backend's recorder."""
