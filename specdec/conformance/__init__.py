"""The conformance kit: hal's cases and the engine's, their report, and the pytest plugin."""
