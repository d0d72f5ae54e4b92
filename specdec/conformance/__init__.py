"""The conformance kit: hal's cases and the engine's, their report, and the pytest plugin."""

TIMEOUT = 600.0  # seconds for one case, which may have kernels to compile
