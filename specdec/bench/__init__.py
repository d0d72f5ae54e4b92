"""Timing plain and speculative decoding against the floor that memory bandwidth sets."""
